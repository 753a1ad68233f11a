"""The premade models, and what they share with one that is built from a fitted model."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self, cast

import keras
import numpy as np
import pandas as pd
import tensorflow as tf
from keras import ops
from numpy.typing import DTypeLike

from tf_energy._checks import check_choice, check_integer, invalid, stored_arguments
from tf_energy._losses import Link
from tf_energy._runtime import require_tensorflow
from tf_energy._runtime.compiler import Nested
from tf_energy._tables import TIMES, Table, is_table, read_column, select
from tf_energy.lattice import configs
from tf_energy.lattice.certificate import Facts, Span, certify_for_export, terms
from tf_energy.lattice.ops.backend import Tensor, constant, matmul
from tf_energy.lattice.premade import weight_files
from tf_energy.lattice.premade.bodies import LatticeBody, LinearBody, OutputStage, SetBody
from tf_energy.lattice.premade.design import Design, feature_amounts
from tf_energy.lattice.premade.encoder import ABSENT_ID, Encoder, SetEncoder, is_packed
from tf_energy.lattice.premade.structure import resolve_lattices
from tf_energy.lattice.premade.table_model import TableModel
from tf_energy.lattice.serialization import register
from tf_energy.lattice.spec.feature_config import ColumnSummary
from tf_energy.lattice.spec.features import Feature, parse_features
from tf_energy.lattice.spec.fitted import FittedModel, ordered_logits
from tf_energy.lattice.spec.relations import Relations
from tf_energy.serving import ServingSpec

FORMAT_VERSION = 1


class LatticeModel(TableModel):
    """A Keras model on tables that is certified, inspected and exported through `fitted`."""

    # Found by `tf_energy.export` when this model is part of another.
    export_audit = staticmethod(certify_for_export)

    def fitted(self) -> FittedModel:
        """Returns the model, with its present weights, as plain arrays."""
        raise NotImplementedError

    def learned_calibrators(self, feature: str) -> list[pd.Series]:
        """Reads a feature's calibrators off the weights.

        Args:
            feature: Its name.

        Returns:
            A series for each use of the feature: lattice coordinates, or terms of the output. It
            is indexed by keypoint or category, then by any special code, and by NaN for a gap.
        """
        check_choice("feature", "learned_calibrators", feature, self.encoder.names)
        column = self.encoder.names.index(feature)
        f, series = self.encoder.features[column], []
        for use, curve in enumerate(c for c in self._stages()[0].curves if c.feature == column):
            inputs = [*f.vocabulary, *curve.keypoints[len(f.vocabulary) :], *f.special_values]
            outputs = np.r_[curve.outputs, np.roll(curve.missing, -1)]
            series.append(pd.Series(outputs, pd.Index([*inputs, np.nan], name=feature), name=use))
        return series

    def learned_lattices(self) -> list[pd.Series]:
        """Reads the lattices off the weights.

        Returns:
            A series of vertex values for each lattice, output by output. Its index has a level
            for each feature, which counts the vertices along that axis.
        """
        series = []
        for number, columns, grid in self._lattices():
            names = [self.encoder.names[column] for column in columns]
            index = pd.MultiIndex.from_product(list(map(range, grid.shape)), names=names)
            series.append(pd.Series(grid.ravel(), index, name=number))
        return series

    def shape_facts(self, inputs: Nested[Span] | None) -> Facts:
        """Tells `lattice.certify` what the weights prove."""
        first, *later = stages = self._stages()
        features: list[Feature | None] = list(self.encoder.features)
        columns = [] if inputs is None else keras.tree.flatten(inputs)
        if isinstance(inputs, Mapping) and not is_packed(inputs):
            read = dict(zip(select(cast(Table, inputs), self.encoder.names), features, strict=True))
            features = [read.get(column) for column in columns]
        if len(columns) == len(features):
            # A column of a set model has an entry for each item.
            features = [f for f, span in zip(features, columns, strict=True) for _ in span.low.flat]
        numeric = {at: f for at, f in enumerate(features) if f and not f.categorical}
        last = stages[-1]
        limits = last.bounds if last.offset is None and not last.ordered else (-np.inf, np.inf)
        low, high = np.exp(limits) if last.link is Link.LOG else limits
        return Facts(
            terms.entries(first, self.name, *later),
            np.array([[f.monotone * (f.direction or 1) if f else 0 for f in features]]),
            reaches=[feature is not None for feature in features],
            low=low,
            high=high,
            orders={at: f.pairs for at, f in enumerate(features) if f and f.pairs},
            sentinels={
                at: codes
                for at, f in numeric.items()
                if (codes := f.special_values if f.default_value is None else (f.default_value,))
            },
        )

    def serving_spec(self) -> ServingSpec:
        """Tells `tf_energy.export` the inputs, outputs and certificate of this model."""
        inputs, read = self.encoder.input_specs(), self.encoder.read_example
        spec = ServingSpec(
            inputs=inputs,
            predict=lambda columns: {"output": self(self.encoder.from_served(columns))},
            variables=self.weights,
            example=self.encoder.example(),
            missing={name: ABSENT_ID for name, spec in inputs.items() if spec.dtype.is_integer},
            assets=certify_for_export(self),
        )
        if isinstance(self.encoder, SetEncoder):
            return spec
        return dataclasses.replace(
            spec,
            request=lambda table: self.encoder.request(read(table)),
            reference=lambda table: {"output": self(read(table))},
        )

    def export(self, *args: object, **kwargs: Any) -> None:
        """As `keras.Model.export`, given an `input_signature`. `tf_energy.export` needs none."""
        if len(args) < 4 and kwargs.get("input_signature") is None:
            allowed = "given. For a SavedModel, `tf_energy.export(model, base_dir)` needs none"
            raise invalid("input_signature", f"{type(self).__name__}.export", allowed, None)
        super().export(*args, **kwargs)

    def _stages(self) -> list[FittedModel]:
        """The fitted model; for a set model, that of an item and that of the set."""
        return [self.fitted()]

    def _lattices(self) -> list[tuple[int, Sequence[int], np.ndarray]]:
        """The number, the features and the vertex values of each lattice."""
        lattices = [term for term in self.fitted().terms if term.values is not None]
        lattices.sort(key=lambda term: term.unit)
        return [(at, term.features, np.asarray(term.values)) for at, term in enumerate(lattices)]


class PremadeModel(LatticeModel):
    """A Keras model whose rules hold from construction and after every optimizer step.

    Args:
        model_config: The model, with keypoints and vocabularies given. `from_data` finds them.
        dtype: float32 or float64.
        units: The number of outputs. Each obeys every rule, with weights of its own.
        num_classes: Makes the outputs the logits of that many classes. The rules then bind the
            log-odds of each class against the one before, so an increasing feature never lowers
            the probability of "this class or a later one".
        link: With `"log"`, the output is `exp` of what the lattices add up to, as suits counts and
            costs. The config's bounds and `output_initialization` are on the output's scale.

    Attributes:
        model_config: A copy of the config, with the features of each lattice listed.
    """

    config_class: ClassVar[type[configs.ModelConfig]]
    encoder_class: ClassVar[type[Encoder]] = Encoder

    def __init__(
        self,
        model_config: configs.ModelConfig | None = None,
        dtype: tf.DType | DTypeLike = tf.float32,
        *,
        units: int = 1,
        num_classes: int | None = None,
        link: str = "identity",
        **kwargs: Any,
    ) -> None:
        owner = type(self).__name__
        if not isinstance(model_config, self.config_class):
            raise invalid("model_config", owner, f"a {self.config_class.__name__}", model_config)
        config = model_config.copy()
        dtype = check_choice("dtype", owner, tf.as_dtype(dtype).name, ("float32", "float64"))
        features = parse_features(owner, config.feature_configs)
        super().__init__(self.encoder_class(features, dtype), dtype=dtype, **kwargs)
        self.model_config = config
        self.units, self.num_classes = check_integer("units", owner, units), num_classes
        self.link = Link(check_choice("link", owner, link, ("identity", "log")))
        if num_classes is not None:
            if (units, config.output_min, config.output_max, link) != (1, None, None, "identity"):
                allowed = "None when there are `units`, output bounds or a `link`"
                raise invalid("num_classes", owner, allowed, num_classes)
            self.units = check_integer("num_classes", owner, num_classes, 2)
        # Classes have an order, and so one function fewer, only if a rule needs one.
        functions = self.units - bool(num_classes and any(f.has_rule for f in features))

        relations = Relations.parse(config.feature_configs or (), features)
        seed = check_integer("random_seed", owner, getattr(config, "random_seed", 0), 0)
        self.output_stage = stage = OutputStage(config, functions, self.link, dtype=dtype)
        options = {field.name for field in dataclasses.fields(Design)} - {"lattices"}
        design = Design(
            tuple(features),
            relations,
            feature_amounts(config, features),
            [range(len(config.feature_configs or ()))],
            functions,
            stage.body_bounds,
            stage.body_scale,
            **{name: value for name, value in vars(config).items() if name in options},
        )
        self.body = self._make_body(design, np.random.default_rng(seed))
        self.row_cost = self.body.row_cost
        self.built = True

    def compute_outputs(self, encoded: Tensor) -> Tensor:
        """Maps the encoded table to `(batch, units)`."""
        outputs = ops.transpose(self.output_stage(self._run_body(encoded)))
        if (steps := self.body.design.units) == self.units:
            return outputs
        return matmul(outputs, constant(ordered_logits(steps).T, outputs))

    def fitted(self) -> FittedModel:
        """Copies the model, with its present weights, into NumPy arrays.

        Returns:
            A sum of curves and lattices, whose `predict` gives this model's outputs. With
            `num_classes`, its `scores` do.
        """
        fitted = self._with_outputs(self.body.fitted())
        return dataclasses.replace(fitted, features=self.encoder.features)

    def fit(
        self, x: Table | tf.data.Dataset = None, *args: object, **kwargs: Any
    ) -> keras.callbacks.History:
        """Trains the model, with the arguments of `keras.Model.fit`.

        Args:
            x: A table, or a dataset of batched tables.
            *args: The `(rows,)` or `(rows, units)` labels, and the further arguments.
            **kwargs: The same by name.

        Returns:
            The `History` of the epochs.
        """
        history = super().fit(x, *args, **kwargs)
        if is_table(x) and not is_packed(x) and not isinstance(self.encoder, SetEncoder):
            self._record_kinds(x)
        return history

    def load_weights(
        self, filepath: str | os.PathLike[str], skip_mismatch: bool = False, **kwargs: object
    ) -> None:
        """Loads the weights of a model with the same features, keypoints, categories and lattices.

        Args:
            filepath: What `save` or `save_weights` wrote.
            skip_mismatch: Whether to take all weights whose shapes fit, from any model.
            **kwargs: The further arguments of `keras.Model.load_weights`.
        """
        if not skip_mismatch:
            weight_files.check_config(filepath, self.model_config)
        super().load_weights(filepath, skip_mismatch, **kwargs)

    def get_config(self) -> dict[str, object]:
        """Returns the JSON-safe arguments of this model."""
        return {
            "format_version": FORMAT_VERSION,
            "model_config": self.model_config.get_config(),
            "units": 1 if self.num_classes else self.units,
            "num_classes": self.num_classes and self.units,
            "link": self.link.value,
            "dtype": self.dtype,
            "name": self.name,
            "trainable": self.trainable,
        }

    @classmethod
    def from_config(
        cls, config: Mapping[str, object], custom_objects: Mapping[str, type] | None = None
    ) -> Self:
        """Returns an untrained model with the arguments that `get_config` gave."""
        arguments = stored_arguments(cls.__name__, config, FORMAT_VERSION)
        described = arguments.pop("model_config")
        return cls(cls.config_class.from_config(described, custom_objects), **arguments)

    def _make_body(self, design: Design, random: np.random.Generator) -> keras.Layer:
        """Builds the body, given the design of one lattice on all features."""
        return LatticeBody(design, random, dtype=self.dtype)

    def _complete_file(self, path: Path) -> None:
        if path.name.endswith(".weights.h5"):
            weight_files.record_config(path, self.model_config)

    def _record_kinds(self, table: Table) -> None:
        """Notes whether given keypoints are numbers or times, so that a swap is refused later."""
        features = list(self.encoder.features)
        configs = self.model_config.feature_configs or ()  # A flag's column has none.
        unknown = [at for at, f in enumerate(features) if not (f.categorical or f.training_column)]
        columns = select(table, self.encoder.names) if unknown else []
        for at in unknown:
            if at >= len(configs) or keras.ops.is_tensor(columns[at]) or tf.is_tensor(columns[at]):
                continue
            if (column := read_column(configs[at].name, columns[at])).kind in ("number", *TIMES):
                summary = ColumnSummary(column.kind, bool(column.gaps().any()), [], [])
                configs[at].training_column = summary
                features[at] = dataclasses.replace(features[at], training_column=summary)
        self.encoder.features = tuple(features)

    def _run_body(self, encoded: Tensor) -> Tensor:
        return self.body(ops.transpose(encoded))

    def _with_outputs(self, body: FittedModel) -> FittedModel:
        fitted = self.output_stage.after(body)
        if not self.num_classes:
            return fitted
        classes, ordered = tuple(range(self.units)), len(body.intercept) < self.units
        return dataclasses.replace(fitted, link=Link.SOFTMAX, classes=classes, ordered=ordered)

    def _lattices(self) -> list[tuple[int, Sequence[int], np.ndarray]]:
        """In output units before they are averaged, or in `[0, 1]` if more layers follow."""
        stage, body = self.output_stage, getattr(self.body, "items", self.body)
        is_inner = body is not self.body or stage.calibrators is not None
        center, scale = (0.5, 1.0) if is_inner else (stage.center, stage.scale)
        grids = body.grids(scale) if isinstance(body, LatticeBody) else []
        return [(each.index, each.columns, center + np.asarray(grid)) for each, grid in grids]


@register
class CalibratedLinear(PremadeModel):
    """A weighted sum of calibrated features, as a Keras model.

    Args:
        model_config: A `CalibratedLinearConfig` with keypoints and vocabularies.
            `from_data` finds those, and builds the model for you.
        dtype: float32 or float64.
        units: The number of outputs. The model maps a table to `(rows, units)`.
        num_classes: Makes the outputs the logits of that many classes, as in `PremadeModel`.
        link: `"identity"`, or `"log"` for counts and costs.

    >>> features = [configs.FeatureConfig(n, pwl_calibration_input_keypoints=[0, 9]) for n in "ab"]
    >>> config = configs.CalibratedLinearConfig(features, output_initialization=[0, 1])
    >>> CalibratedLinear(config).learned_calibrators("a")[0].index.tolist()
    [0.0, 9.0, nan]
    """

    config_class = configs.CalibratedLinearConfig

    def _make_body(self, design: Design, random: np.random.Generator) -> LinearBody:
        return LinearBody(design, random, dtype=self.dtype)


@register
class CalibratedLattice(PremadeModel):
    """One lattice on calibrated features, as a Keras model.

    Args:
        model_config: A `CalibratedLatticeConfig` with keypoints and vocabularies.
            `from_data` finds those, and builds the model for you.
        dtype: float32 or float64.
        units: The number of outputs. The model maps a table to `(rows, units)`.
        num_classes: Makes the outputs the logits of that many classes, as in `PremadeModel`.
        link: `"identity"`, or `"log"` for counts and costs.

    >>> features = [configs.FeatureConfig(n, pwl_calibration_input_keypoints=[0, 9]) for n in "ab"]
    >>> config = configs.CalibratedLatticeConfig(features, output_initialization=[0, 1])
    >>> CalibratedLattice(config).learned_lattices()[0].index.tolist()
    [(0, 0), (0, 1), (1, 0), (1, 1)]
    """

    config_class = configs.CalibratedLatticeConfig


@register
class CalibratedLatticeEnsemble(PremadeModel):
    """Many small lattices on calibrated features, as a Keras model.

    Args:
        model_config: A `CalibratedLatticeEnsembleConfig` with keypoints and vocabularies.
            `from_data` finds those, and builds the model for you.
        dtype: float32 or float64.
        units: The number of outputs. The model maps a table to `(rows, units)`.
        num_classes: Makes the outputs the logits of that many classes, as in `PremadeModel`.
        link: `"identity"`, or `"log"` for counts and costs.

    >>> features = [configs.FeatureConfig(n, pwl_calibration_input_keypoints=[0, 9]) for n in "abc"]
    >>> config = configs.CalibratedLatticeEnsembleConfig(
    ...     features, [["a", "b"], ["b", "c"]], output_initialization=[0, 1]
    ... )
    >>> len(CalibratedLatticeEnsemble(config).learned_lattices())
    2
    """

    config_class = configs.CalibratedLatticeEnsembleConfig
    model_config: configs.CalibratedLatticeEnsembleConfig

    def _make_body(self, design: Design, random: np.random.Generator) -> LatticeBody:
        config = self.model_config
        if config.use_bias and (design.is_bounded or not config.use_linear_combination):
            allowed = "False, unless a linear combination has no output bound or calibration"
            raise invalid("use_bias", type(config).__name__, allowed, config.use_bias)
        names = [feature.name for feature in config.feature_configs or ()]
        position = {name: column for column, name in enumerate(names)}
        lattices = [[position[name] for name in each] for each in resolve_lattices(config, names)]
        if config.fix_ensemble_for_2d_constraints:
            lattices = [design.relations.complete(lattice) for lattice in lattices]
        config.lattices = [[names[column] for column in lattice] for lattice in lattices]
        return super()._make_body(dataclasses.replace(design, lattices=lattices), random)


@register
class AggregateFunction(PremadeModel):
    """A function of a set of items, whatever their order, as a Keras model.

    Each column holds one list of values for each example: a `tf.RaggedTensor`, nested lists, or a
    `(batch, items)` array. A flat column holds sets of one item.

    Args:
        model_config: An `AggregateFunctionConfig` with keypoints and vocabularies.
            `from_data` finds those, and builds the model for you.
        dtype: float32 or float64.
        units: The number of outputs. The model maps a table to `(rows, units)`.
        num_classes: Makes the outputs the logits of that many classes, as in `PremadeModel`.
        link: `"identity"`, or `"log"` for counts and costs.

    >>> from tf_energy import lattice
    >>> baskets = {"price": [[2.0, 5.0], [9.0], [1.0, 1.0, 4.0]]}
    >>> config = configs.AggregateFunctionConfig([configs.FeatureConfig("price", monotonicity=1)])
    >>> type(lattice.premade.from_data(config, baskets, [7, 9, 6])).__name__
    'AggregateFunction'
    """

    config_class = configs.AggregateFunctionConfig
    encoder_class = SetEncoder
    model_config: configs.AggregateFunctionConfig

    def fitted(self) -> FittedModel:
        """Refuses: a function of a set is not a sum of terms on one row."""
        raise invalid("model", "fitted", "a model of rows, not of sets", type(self).__name__)

    def _stages(self) -> list[FittedModel]:
        return [self.body.items.fitted(), self._with_outputs(self.body.middle.fitted())]

    def _make_body(self, design: Design, random: np.random.Generator) -> SetBody:
        require_tensorflow("AggregateFunction")  # Only it has ragged tensors.
        self.supports_jit = False  # XLA would compile anew for each number of items in a batch.
        return SetBody(design, random, self.model_config, dtype=self.dtype)

    def _run_body(self, encoded: tf.RaggedTensor) -> tf.Tensor:
        return self.body(tf.transpose(encoded.values), encoded.value_rowids(), encoded.nrows())


MODELS: dict[type, type[PremadeModel]] = {
    model.config_class: model
    for model in (CalibratedLinear, CalibratedLattice, CalibratedLatticeEnsemble, AggregateFunction)
}


def model_class(argument: str, owner: str, config: object) -> type[PremadeModel]:
    """Returns the premade model for that kind of config."""
    if type(config) not in MODELS:
        raise invalid(argument, owner, "one of the model configs of `lattice.configs`", config)
    return MODELS[type(config)]
