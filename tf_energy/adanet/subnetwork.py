"""The search space: subnetworks and their ensembles, builders, reports and generators."""

from __future__ import annotations

import abc
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf

from tf_energy._checks import invalid
from tf_energy._runtime.compiler import Nested
from tf_energy.estimator import Loss, Summary, TrainOpSpec, graphs
from tf_energy.estimator.inputs import Input, Symbolic
from tf_energy.estimator.train_ops import TrainOp

__all__ = [
    "Builder",
    "Generator",
    "MaterializedReport",
    "Report",
    "SimpleGenerator",
    "Subnetwork",
    "TrainOpSpec",
]
Scalar = bool | int | float | str


@dataclasses.dataclass(frozen=True, eq=False)
class Subnetwork:
    """One member of an ensemble, as symbolic Keras tensors.

    Attributes:
        last_layer: `(batch, width)`, which MATRIX mixture weights multiply. For a `MultiHead`,
            a dict by head name, if `logits` is.
        logits: `(batch, logits_dimension)`, or a dict by head name.
        complexity: The number r(h) in the ensemble's penalty.
        persisted_tensors: An older name for `shared`.
        shared: Anything that later iterations should see, symbolic tensors included.
        local_init_ops: Unused: Keras layers initialize themselves.
        name: The builder's name. The search sets this and the next two.
        iteration_number: The iteration that built it.
        features: The symbolic features that it was built on.

    >>> hidden = keras.layers.Dense(8, "relu")(keras.Input((3,)))
    >>> Subnetwork(hidden, keras.layers.Dense(1)(hidden), complexity=1.0).logits.shape
    (None, 1)
    """

    last_layer: Symbolic
    logits: Symbolic
    complexity: tf.Tensor | float
    persisted_tensors: object = None
    shared: object = None
    local_init_ops: object = None
    _: dataclasses.KW_ONLY
    name: str = ""
    iteration_number: int = 0
    features: Symbolic = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        for required in ("last_layer", "logits", "complexity"):
            if getattr(self, required) is None:
                raise invalid(required, "Subnetwork", "given", None)
        keys = [set(x) if isinstance(x, Mapping) else None for x in (self.logits, self.last_layer)]
        if keys[0] != keys[1]:
            allowed = "a dict with the keys of `logits`, or a tensor if `logits` is one"
            raise invalid("last_layer", "Subnetwork", allowed, self.last_layer)
        if keras.backend.is_keras_tensor(self.complexity):
            allowed = "a number or a variable, which does not depend on the batch"
            raise invalid("complexity", "Subnetwork", allowed, self.complexity)

    @functools.cached_property
    def model(self) -> keras.Model:
        """This subnetwork alone, from features to logits. It shares the ensemble's weights."""
        return graphs.model_of(self.features, self.logits)

    @property
    def tensors(self) -> list[keras.KerasTensor]:
        """Every symbolic tensor that it offers."""
        return graphs.symbolic([self.logits, self.last_layer, self.shared, self.persisted_tensors])


class Ensemble:
    """An ensemble of subnetworks. Subclasses give these as attributes or properties.

    Attributes:
        logits: Symbolic `(batch, logits_dimension)` logits, or a dict of them by head name.
        subnetworks: The members, oldest first.
        predictions: Further symbolic `(batch, ...)` predictions, to predict and export by name.

    An ensemble may also have a `complexity_regularization`, a scalar or a function that returns
    one. It is added to the loss, once, in training and in selection.
    """

    logits: Symbolic
    subnetworks: Sequence[Subnetwork]
    predictions: Mapping[str, keras.KerasTensor] | None = None


@dataclasses.dataclass(frozen=True)
class Report:
    """Facts to record once a subnetwork has trained.

    Attributes:
        hparams: Name to a number, bool or string.
        attributes: Name to such a value, or to a scalar tensor, a variable or a function without
            arguments, which is read after training.
        metrics: Name to a symbolic tensor, which is averaged over the data; or to a Keras metric
            or a function, either of which is given `(labels, logits)`.

    >>> report = Report({"units": 8}, {}, {"error": keras.metrics.MeanAbsoluteError()})
    """

    hparams: Mapping[str, Scalar]
    attributes: Mapping[str, Scalar | tf.Tensor | Callable[[], object]]
    metrics: Mapping[str, keras.KerasTensor | keras.Metric | Callable[..., tf.Tensor]]

    def __post_init__(self) -> None:
        for value in self.hparams.values():
            if not isinstance(value, Scalar | np.generic):
                raise invalid("hparams", "Report", "numbers, bools or strings", value)
        for metric in self.metrics.values():
            if not callable(metric) and not keras.backend.is_keras_tensor(metric):
                allowed = "symbolic tensors, Keras metrics or functions of (labels, logits)"
                raise invalid("metrics", "Report", allowed, metric)


@dataclasses.dataclass(frozen=True)
class MaterializedReport:
    """A `Report` with plain values.

    Attributes:
        iteration_number: The iteration that built the subnetwork.
        name: Its builder's name.
        hparams: As reported.
        attributes: As read after training.
        metrics: As measured on the data.
        included_in_final_ensemble: Whether it was in the winner of its iteration.
    """

    iteration_number: int
    name: str
    hparams: Mapping[str, Scalar]
    attributes: Mapping[str, Scalar]
    metrics: Mapping[str, float]
    included_in_final_ensemble: bool = False


class RequiredName:
    """Declares `name` on a base class, without becoming the default of a dataclass's field."""

    def __set_name__(self, owner: type, attribute: str) -> None:
        self._owner = owner

    def __get__(self, instance: object, owner: type) -> object:
        if instance is None and owner is self._owner:
            return self
        raise AttributeError(f"{owner.__name__} must set a `name`.")


class Builder(abc.ABC):
    """Makes one subnetwork and says how it trains. Declare only the arguments that you use.

    Attributes:
        name: Unique within an iteration. An attribute or a property.
        train_input_fn: Input of its own, for bagging. By default it trains on the shared input.

    >>> class Linear(Builder):
    ...     name = "linear"
    ...
    ...     def build_subnetwork(self, features, logits_dimension):
    ...         logits = keras.layers.Dense(logits_dimension)(features["x"])
    ...         return Subnetwork(features["x"], logits, complexity=0.0)
    ...
    ...     def build_subnetwork_train_op(self):
    ...         return keras.optimizers.Adam(0.01)
    >>> Linear().build_subnetwork({"x": keras.Input((3,))}, 2).logits.shape
    (None, 2)
    """

    name: str = RequiredName()  # type: ignore[assignment]
    train_input_fn: Input | None = None

    @abc.abstractmethod
    def build_subnetwork(
        self,
        features: Symbolic,
        labels: None,
        logits_dimension: int | Mapping[str, int],
        training: None,
        iteration_step: tf.Variable,
        summary: Summary,
        previous_ensemble: Ensemble | None = None,
    ) -> Subnetwork:
        """Applies Keras layers to the features. Called once an iteration.

        It may also declare `config`, the `RunConfig`, and `preprocessing`, a `Preprocessing`.

        Args:
            features: Symbolic tensors, structured as the input's features.
            labels: `None`: one graph serves training and prediction.
            logits_dimension: The width of the logits, or a dict of widths for a `MultiHead`.
            training: `None`. Layers such as `Dropout` learn the mode when they run.
            iteration_step: The steps taken in this iteration.
            summary: Collects this subnetwork's TensorBoard summaries.
            previous_ensemble: The best `Ensemble` so far. Its tensors may be read; they are frozen.

        Returns:
            The subnetwork, as symbolic tensors.
        """

    @abc.abstractmethod
    def build_subnetwork_train_op(
        self,
        subnetwork: Subnetwork,
        loss: Loss,
        var_list: list[keras.Variable],
        labels: Callable[[], Nested[tf.Tensor]],
        iteration_step: tf.Variable,
        summary: Summary,
        previous_ensemble: Ensemble | None,
    ) -> TrainOp | TrainOpSpec:
        """Says how the subnetwork trains.

        Args:
            subnetwork: What `build_subnetwork` returned.
            loss: Called inside the step, the head's loss on this subnetwork's own logits, plus
                its layers' regularizers.
            var_list: Its trainable variables.
            labels: Called inside the step, the batch's labels.
            iteration_step: The steps taken in this iteration.
            summary: Collects this subnetwork's TensorBoard summaries.
            previous_ensemble: The best `Ensemble` so far.

        Returns:
            A Keras optimizer, a function that takes one step, `None`, or a `TrainOpSpec` of one.
        """

    def build_subnetwork_report(self) -> Report | None:
        """Returns what generators should learn about the trained subnetwork, if anything."""
        return None


class Generator(abc.ABC):
    """Proposes the builders of each iteration.

    Resuming calls it again for past iterations, so equal arguments must give equal builders.
    It may draw from `random` and `np.random`, which are seeded for the call.

    >>> from tf_energy.adanet import simple_dnn
    >>> class Widen(Generator):
    ...     def generate_candidates(self, iteration_number):
    ...         space = simple_dnn.Generator(layer_size=16 * 2**iteration_number)
    ...         return space.generate_candidates(None, iteration_number, [], [])
    >>> Widen().generate_candidates(2)[1].layer_size
    64
    """

    @abc.abstractmethod
    def generate_candidates(
        self,
        previous_ensemble: Ensemble | None,
        iteration_number: int,
        previous_ensemble_reports: Sequence[MaterializedReport],
        all_reports: Sequence[MaterializedReport],
    ) -> Sequence[Builder]:
        """Proposes an iteration's subnetworks. Declare `config` as well to get the `RunConfig`.

        Args:
            previous_ensemble: The best `Ensemble` so far; `None` at first.
            iteration_number: 0, 1, ...
            previous_ensemble_reports: The reports of its members.
            all_reports: The reports of every subnetwork so far.

        Returns:
            At least one builder, each with a name of its own.
        """


class SimpleGenerator(Generator):
    """Proposes the same builders in every iteration.

    Args:
        subnetwork_builders: The builders, each with a name of its own.
    """

    def __init__(self, subnetwork_builders: Iterable[Builder]) -> None:
        self._builders = list(subnetwork_builders)

    def generate_candidates(
        self,
        previous_ensemble: Ensemble | None,
        iteration_number: int,
        previous_ensemble_reports: Sequence[MaterializedReport],
        all_reports: Sequence[MaterializedReport],
    ) -> Sequence[Builder]:
        """Returns the builders."""
        return list(self._builders)


def penalty_of(ensemble: Ensemble) -> tf.Tensor | float:
    """Returns an ensemble's `complexity_regularization`, or 0."""
    penalty = getattr(ensemble, "complexity_regularization", None)
    return 0.0 if penalty is None else penalty() if callable(penalty) else penalty


def as_rows(tensor: keras.KerasTensor) -> keras.KerasTensor:
    """Returns a `(batch,)` tensor as `(batch, 1)`, and anything else as it is."""
    return keras.ops.expand_dims(tensor, 1) if len(getattr(tensor, "shape", ())) == 1 else tensor
