"""What an ensembler must do, and the plainest one, which averages."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import ClassVar

import keras
import tensorflow as tf

from tf_energy._checks import invalid
from tf_energy._runtime.compiler import Nested
from tf_energy.adanet.subnetwork import Ensemble, RequiredName, Subnetwork
from tf_energy.estimator import Loss, Summary, TrainOpSpec
from tf_energy.estimator.inputs import Symbolic, Variable
from tf_energy.estimator.train_ops import TrainOp


class Ensembler(abc.ABC):
    """Combines subnetworks, and says how the combination trains.

    One with a method `fit_ensemble`, as `ConvexEnsembler` has, sets its weights when an iteration
    ends, from the members' logits on the rows that choose the winner.

    Attributes:
        name: Unique among an estimator's ensemblers. An attribute or a property.
    """

    name: str = RequiredName()  # type: ignore[assignment]

    @abc.abstractmethod
    def build_ensemble(
        self,
        subnetworks: Sequence[Subnetwork],
        previous_ensemble_subnetworks: Sequence[Subnetwork] | None,
        features: Symbolic,
        labels: None,
        logits_dimension: int | Mapping[str, int],
        training: None,
        iteration_step: tf.Variable,
        summary: Summary,
        previous_ensemble: Ensemble | None,
        previous_iteration_checkpoint: tf.train.Checkpoint | None,
    ) -> Ensemble:
        """Applies Keras layers or operations to the subnetworks' symbolic tensors.

        Args:
            subnetworks: The new members; at least one.
            previous_ensemble_subnetworks: The members of `previous_ensemble` to keep.
            features: Symbolic tensors, structured as the input's features.
            labels: `None`: one graph serves training and prediction.
            logits_dimension: The width of the logits, or a dict of widths for a `MultiHead`.
            training: `None`. Layers such as `Dropout` learn the mode when they run.
            iteration_step: The steps taken in this iteration.
            summary: Collects this ensemble's TensorBoard summaries.
            previous_ensemble: The best ensemble so far, with its trained variables.
            previous_iteration_checkpoint: Holds that ensemble's own variables, as `variables`.

        Returns:
            The ensemble, as symbolic tensors.
        """

    @abc.abstractmethod
    def build_train_op(
        self,
        ensemble: Ensemble,
        loss: Loss,
        var_list: list[keras.Variable],
        labels: Callable[[], Nested[tf.Tensor]],
        iteration_step: tf.Variable,
        summary: Summary,
        previous_ensemble: Ensemble | None,
    ) -> TrainOp | TrainOpSpec:
        """Says how the ensemble's own variables train.

        Args:
            ensemble: What `build_ensemble` returned.
            loss: Called inside the step, the head's loss plus the ensemble's penalty.
            var_list: The ensemble's own trainable variables, without those of its members.
            labels: Called inside the step, the batch's labels.
            iteration_step: The steps taken in this iteration.
            summary: Collects this ensemble's TensorBoard summaries.
            previous_ensemble: The best ensemble so far.

        Returns:
            A Keras optimizer, a function that takes one step, `None`, or a `TrainOpSpec` of one.
        """


def all_members(
    new: Iterable[Subnetwork], kept: Iterable[Subnetwork] | None, owner: str
) -> tuple[list[Subnetwork], Sequence[str | None]]:
    """Returns the members, oldest first, and their sorted head names: `[None]` for one head."""
    if not (new := list(new)):
        raise invalid("subnetworks", owner, "at least one subnetwork", new)
    members = [*(kept or ()), *new]
    heads = [sorted(m.logits) if isinstance(m.logits, Mapping) else None for m in members]
    if any(own != heads[0] for own in heads):
        raise invalid("subnetworks", owner, "alike in the keys of their logits", heads)
    return members, heads[0] or [None]


def of_head(value: tf.Tensor, head: str | None) -> tf.Tensor:
    """Returns one head's part of a dict, or `value` itself where there is a single head."""
    return value if head is None else value[head]


def by_head(parts: Mapping[str | None, tf.Tensor]) -> Nested[tf.Tensor]:
    """Undoes `of_head`."""
    return parts[None] if None in parts else dict(parts)


@dataclasses.dataclass(frozen=True, eq=False)
class MeanEnsemble(Ensemble):
    """An ensemble whose logits are the mean of its members'.

    Attributes:
        logits: The mean, or a dict of means by head name.
        subnetworks: The members, oldest first.
        predictions: `mean_last_layer`, or `mean_last_layer_<head>` for each head, if asked for.
    """

    MEAN_LAST_LAYER: ClassVar[str] = "mean_last_layer"

    logits: Symbolic
    subnetworks: Sequence[Subnetwork] = ()
    predictions: Mapping[str, keras.KerasTensor] | None = None


class MeanEnsembler(Ensembler):
    """Averages the logits of the kept and the new members. Nothing trains.

    Args:
        name: By default `"mean"`.
        add_mean_last_layer_predictions: Whether to predict and export the mean of the members'
            last layers too, which must then have one shape.

    >>> logits = [keras.layers.Dense(1)(keras.Input((3,))) for _ in range(2)]
    >>> members = [Subnetwork(each, each, complexity=4.0) for each in logits]
    >>> MeanEnsembler().build_ensemble(members).logits.shape
    (None, 1)
    """

    def __init__(
        self, name: str | None = None, add_mean_last_layer_predictions: bool = False
    ) -> None:
        self.name = name or "mean"
        self.add_mean_last_layer_predictions = add_mean_last_layer_predictions

    def build_ensemble(
        self,
        subnetworks: Sequence[Subnetwork],
        previous_ensemble_subnetworks: Sequence[Subnetwork] | None = None,
        features: Symbolic | None = None,
        labels: object = None,
        logits_dimension: int | Mapping[str, int] | None = None,
        training: None = None,
        iteration_step: tf.Variable | None = None,
        summary: Summary | None = None,
        previous_ensemble: Ensemble | None = None,
        previous_iteration_checkpoint: tf.train.Checkpoint | None = None,
    ) -> MeanEnsemble:
        """Returns the mean ensemble. See `Ensembler.build_ensemble`."""
        members, heads = all_members(subnetworks, previous_ensemble_subnetworks, "MeanEnsembler")
        logits = by_head({head: _mean("logits", members, head) for head in heads})
        predictions = None
        if self.add_mean_last_layer_predictions:
            key = MeanEnsemble.MEAN_LAST_LAYER
            predictions = {
                key if head is None else f"{key}_{head}": _mean("last_layer", members, head)
                for head in heads
            }
        return MeanEnsemble(logits, members, predictions)

    def build_train_op(
        self,
        ensemble: Ensemble,
        loss: object = None,
        var_list: Sequence[Variable] = (),
        labels: object = None,
        iteration_step: tf.Variable | None = None,
        summary: Summary | None = None,
        previous_ensemble: Ensemble | None = None,
    ) -> TrainOpSpec:
        """Returns a spec that does nothing."""
        return TrainOpSpec(None)


def _mean(field: str, members: Sequence[Subnetwork], head: str | None) -> keras.KerasTensor:
    tensors = [of_head(getattr(member, field), head) for member in members]
    shapes = [tuple(tensor.shape) for tensor in tensors]
    if len({shape[1:] for shape in shapes}) > 1:
        raise invalid(field, "MeanEnsembler's subnetworks", "all of one shape", shapes)
    dtype = keras.backend.standardize_dtype(tensors[0].dtype)
    return keras.layers.Average(dtype=dtype if "float" in dtype else None)(tensors)
