"""Premade models behind `train`, `evaluate`, `predict` and `export_saved_model`."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

import keras
import numpy as np
import pandas as pd
import tensorflow as tf
from numpy.typing import DTypeLike

from tf_energy import estimator
from tf_energy._checks import check_choice, check_integer, check_list, invalid
from tf_energy._runtime.compiler import leaves
from tf_energy._runtime.internals import FeatureColumn
from tf_energy._runtime.records import State
from tf_energy._tables import Table
from tf_energy.estimator import inputs
from tf_energy.estimator.features import without
from tf_energy.estimator.heads import Label, LossFunction
from tf_energy.estimator.inputs import Examples, Input
from tf_energy.estimator.streams import Stream
from tf_energy.estimator.train_ops import OptimizerLike
from tf_energy.lattice.configs import AggregateFunctionConfig, ModelConfig
from tf_energy.lattice.premade.from_data import from_data, resolve_features
from tf_energy.lattice.premade.models import MODELS
from tf_energy.lattice.spec.features import MAX_BUCKETS
from tf_energy.lattice.spec.fitted import FittedModel

__all__ = ["CannedClassifier", "CannedEstimator", "CannedRegressor"]

SAMPLE_ROWS = 100_000
# A numeric column with no more values than this may be categorical, so all of them are kept.
_FEW_VALUES = 1_000
# Several, as the most extreme values may be special codes.
_EXTREMES = 8
_LEARNING_RATE = 0.01
_FEWEST_ENDLESS_BATCHES, _MOST_ENDLESS_BATCHES = 1024, 50_000


class CannedEstimator(estimator.Estimator):
    """A premade model under any single head. Its first `train` fits the model to the data.

    Args:
        head: The task.
        model_config: A linear, lattice or lattice ensemble config. It is not changed.
        feature_columns: The features to use, as names or `tf.feature_column`s. By default every
            feature of the input.
        feature_analysis_input_fn: One pass over the rows from which keypoints and vocabularies
            come. By default the training input: all of it, unless it never ends.
        feature_analysis_weight_column: A feature that weighs rows when keypoints are chosen.
        feature_analysis_weight_reduction: Whether a value weighs the `"mean"` or the `"sum"` of
            its rows.
        prefitting_input_fn: The rows in which Crystals looks for interactions. By default those
            of feature analysis.
        model_dir: The folder for the checkpoint and summaries. `None` keeps nothing on disk.
        optimizer: A Keras optimizer, its name, or a function that makes one. By default Adam at
            a rate of 0.01.
        prefitting_optimizer: The same for Crystals. By default a decaying Adam.
        prefitting_steps: How many batches of `prefitting_input_fn` to read; by default all.
        config: How to run.
        dtype: float32 or float64.
    """

    _sample_rows = SAMPLE_ROWS

    def __init__(
        self,
        head: estimator.Head,
        model_config: ModelConfig,
        feature_columns: Iterable[object] | None = None,
        feature_analysis_input_fn: Input | None = None,
        feature_analysis_weight_column: object = None,
        feature_analysis_weight_reduction: str = "mean",
        prefitting_input_fn: Input | None = None,
        model_dir: str | os.PathLike[str] | None = None,
        *,
        optimizer: OptimizerLike | None = None,
        prefitting_optimizer: OptimizerLike | None = None,
        prefitting_steps: int | None = None,
        config: estimator.RunConfig | None = None,
        dtype: tf.DType | DTypeLike = tf.float32,
    ) -> None:
        owner = type(self).__name__
        if type(model_config) not in MODELS or isinstance(model_config, AggregateFunctionConfig):
            allowed = "a calibrated linear, lattice or lattice ensemble config"
            raise invalid("model_config", owner, allowed, model_config)
        if isinstance(head, estimator.MultiHead):
            raise invalid("head", owner, "a single head", head)
        optimizer = optimizer or (lambda: keras.optimizers.Adam(_LEARNING_RATE))
        super().__init__(self._build, head, optimizer, model_dir=model_dir, config=config)
        self._uses_all_columns = feature_columns is None
        self._model_config = model_config.copy()
        if feature_columns is not None:
            columns = check_list("feature_columns", owner, feature_columns)
            self._model_config = _with_columns(model_config, columns, owner)
        self._configured = [feature.name for feature in model_config.feature_configs or ()]
        self._analysis_input = feature_analysis_input_fn
        self._prefitting_input = prefitting_input_fn
        self._prefitting_steps, self._prefitting_optimizer = prefitting_steps, prefitting_optimizer
        column = feature_analysis_weight_column
        self._analysis_weight = cast(str, getattr(column, "key", column))
        self._reduction = check_choice(
            "feature_analysis_weight_reduction",
            owner,
            feature_analysis_weight_reduction,
            ("mean", "sum"),
        )
        self._dtype = tf.as_dtype(dtype).name
        self._samples: list[Examples | None] = []

    def fitted(self) -> FittedModel:
        """Copies the trained model into NumPy arrays.

        Returns:
            A sum of curves and lattices, with the head's link and class labels.
        """
        classes = tuple(self.head.classes or ())
        return dataclasses.replace(self.model.fitted(), link=self.head.loss.link, classes=classes)

    def _before_reading(
        self, input_fn: Input, resumed: bool, limit: int | None, hooks: Sequence[estimator.Hook]
    ) -> None:
        # Reading a shuffled dataset advances its seed. So every worker reads these, and so does
        # a resumed run, for the training input to come out the same.
        if self._loop and not (resumed and self._position.stream is None):
            return
        if self._analysis_input is None:
            steps = _batches_to_analyse(input_fn, limit, bool(hooks))
            analysis = self._sample(input_fn, "train", steps)
        else:
            analysis = self._sample(self._analysis_input, "feature_analysis_input_fn", None)
        prefitting = None
        if self._prefitting_input and getattr(self._model_config, "lattices", None) == "crystals":
            source, steps = self._prefitting_input, self._prefitting_steps
            prefitting = self._sample(source, "prefitting_input_fn", steps)
        self._samples = [] if self._loop else [analysis, prefitting]

    def _sample(self, source: Input, owner: str, steps: int | None) -> Examples:
        data = inputs.open_input(source)
        if isinstance(data, estimator.Arrays):
            return data.first_rows(steps)
        tables = inputs.read_blocks(data, owner, steps)
        return representative_rows(self._with_progress("analysis", tables))

    def _design(self, stream: Stream) -> State:
        (analysis, prefitting), self._samples = self._samples, []
        first_rows = representative_rows(stream.sample)
        return self._distribution.on_chief(
            lambda: self._resolve(analysis or first_rows, prefitting, first_rows)
        )

    def _resolve(
        self, analysis: Examples, prefitting: Examples | None, training: Examples
    ) -> State:
        """Returns the config of the model that suits the data."""
        named = cast(dict, analysis.features) if isinstance(analysis.features, Mapping) else {}
        # `feature_columns` may leave a configured feature out, but not a misspelled one.
        for name in self._configured if named else ():
            check_choice("feature_configs", "the model", name, list(named))
        columns, weights = self._columns(analysis), None
        if self._analysis_weight is not None:
            argument = "feature_analysis_weight_column"
            weights = named[check_choice(argument, "train", self._analysis_weight, list(named))]
        labelled = training if analysis.labels is None else analysis
        labels = self.head.targets(labelled).labels if labelled is analysis else None
        known = np.full(analysis.rows, np.nan) if labels is None else labels
        config = resolve_features(self._model_config, columns, known, weights, self._reduction)
        is_multi_class = isinstance(self.head, estimator.MultiClassHead)
        features, labels, weights = self._examples(labelled)
        model = from_data(
            config,
            features,
            labels,
            sample_weight=weights,
            logits_output=self.head.classes is not None,
            num_classes=self.head.logits_dimension if is_multi_class else None,
            link="log" if self.head.loss.link == "log" else "identity",
            prefitting_data=self._examples(prefitting) if prefitting else None,
            prefitting_optimizer=self._prefitting_optimizer,
            dtype=self._dtype,
        )
        return model.get_config() | {"name": "canned"}

    def _columns(self, table: Examples) -> Table:
        """The features that the model may use."""
        columns = without(table.features, self.head.weight_columns | {self._analysis_weight})
        if self._uses_all_columns or not isinstance(columns, Mapping):
            return cast(Table, columns)
        configs = self._model_config.feature_configs or ()
        named = {name for feature in configs for name in (feature.name, feature.is_missing_name)}
        return {name: column for name, column in columns.items() if name in named}

    def _examples(self, table: Examples) -> tuple[Table, np.ndarray, np.ndarray]:
        labels, weights = self.head.targets(table)
        return self._columns(table), labels, weights

    def _build(self, schema: State | None) -> keras.Model:
        assert schema is not None
        return MODELS[type(self._model_config)].from_config(schema)

    def _describe(self) -> State:
        config = self._model_config
        own = {"kind": type(config).__name__, "config": config.get_config(), "dtype": self._dtype}
        return super()._describe() | own


class CannedClassifier(CannedEstimator):
    """A premade model that gives the logits of two or more classes.

    Args:
        model_config: A linear, lattice or lattice ensemble config. It is not changed.
        feature_columns: The features to use, as names or `tf.feature_column`s. By default all.
        feature_analysis_input_fn: One pass over the rows from which keypoints and vocabularies
            come. By default the training input.
        feature_analysis_weight_column: A feature that weighs rows when keypoints are chosen.
        feature_analysis_weight_reduction: A value weighs the `"mean"` or the `"sum"` of its rows.
        prefitting_input_fn: The rows in which Crystals looks for interactions.
        model_dir: The folder for the checkpoint and summaries. `None` keeps nothing on disk.
        n_classes: With more than 2, a monotone feature orders the classes: it never lowers the
            probability of "this class or a later one".
        weight_column: The feature that holds example weights.
        label_vocabulary: The labels, if they are not `0 .. n_classes - 1`.
        loss_fn: Maps `(labels, logits)` to a loss for each row, instead of cross-entropy.
        **options: `optimizer`, `config` and the other keywords of `CannedEstimator`.

    >>> from tf_energy import lattice
    >>> rows = estimator.Arrays({"debt": [0.1, 0.4, 0.6, 0.9]}, ["paid", "paid", "late", "late"])
    >>> config = lattice.configs.CalibratedLinearConfig()
    >>> model = CannedClassifier(config, label_vocabulary=["paid", "late"]).train(rows, steps=1)
    >>> model.fitted().classes
    ('paid', 'late')
    """

    def __init__(
        self,
        model_config: ModelConfig,
        feature_columns: Iterable[object] | None = None,
        feature_analysis_input_fn: Input | None = None,
        feature_analysis_weight_column: object = None,
        feature_analysis_weight_reduction: str = "mean",
        prefitting_input_fn: Input | None = None,
        model_dir: str | os.PathLike[str] | None = None,
        n_classes: int = 2,
        weight_column: str | None = None,
        label_vocabulary: Sequence[Label] | None = None,
        *,
        loss_fn: LossFunction | None = None,
        **options: Any,
    ) -> None:
        head: estimator.Head
        if check_integer("n_classes", "CannedClassifier", n_classes, 2) == 2:
            head = estimator.BinaryClassHead(
                weight_column, label_vocabulary=label_vocabulary, loss_fn=loss_fn
            )
        else:
            head = estimator.MultiClassHead(
                n_classes, weight_column, label_vocabulary, loss_fn=loss_fn
            )
        super().__init__(
            head,
            model_config,
            feature_columns,
            feature_analysis_input_fn,
            feature_analysis_weight_column,
            feature_analysis_weight_reduction,
            prefitting_input_fn,
            model_dir,
            **options,
        )


class CannedRegressor(CannedEstimator):
    """A premade model that predicts numbers.

    Args:
        model_config: A linear, lattice or lattice ensemble config. It is not changed.
        feature_columns: The features to use, as names or `tf.feature_column`s. By default all.
        feature_analysis_input_fn: One pass over the rows from which keypoints and vocabularies
            come. By default the training input.
        feature_analysis_weight_column: A feature that weighs rows when keypoints are chosen.
        feature_analysis_weight_reduction: A value weighs the `"mean"` or the `"sum"` of its rows.
        prefitting_input_fn: The rows in which Crystals looks for interactions.
        model_dir: The folder for the checkpoint and summaries. `None` keeps nothing on disk.
        label_dimension: How many numbers each row's label has.
        weight_column: The feature that holds example weights.
        loss: As for `estimator.RegressionHead`. A deviance gives the model a log link.
        power: That of the Tweedie deviance.
        loss_fn: Maps `(labels, predictions)` to a loss for each row, instead of squared error.
        **options: `optimizer`, `config` and the other keywords of `CannedEstimator`.

    >>> from tf_energy import lattice
    >>> age = lattice.configs.FeatureConfig("age", monotonicity="decreasing")
    >>> claims = CannedRegressor(lattice.configs.CalibratedLinearConfig([age]), loss="poisson")
    """

    def __init__(
        self,
        model_config: ModelConfig,
        feature_columns: Iterable[object] | None = None,
        feature_analysis_input_fn: Input | None = None,
        feature_analysis_weight_column: object = None,
        feature_analysis_weight_reduction: str = "mean",
        prefitting_input_fn: Input | None = None,
        model_dir: str | os.PathLike[str] | None = None,
        label_dimension: int = 1,
        weight_column: str | None = None,
        *,
        loss: str = "squared_error",
        power: float = 1.5,
        loss_fn: LossFunction | None = None,
        **options: Any,
    ) -> None:
        super().__init__(
            estimator.RegressionHead(
                label_dimension, weight_column, loss=loss, power=power, loss_fn=loss_fn
            ),
            model_config,
            feature_columns,
            feature_analysis_input_fn,
            feature_analysis_weight_column,
            feature_analysis_weight_reduction,
            prefitting_input_fn,
            model_dir,
            **options,
        )


def _batches_to_analyse(source: Input, limit: int | None, has_hooks: bool) -> int | None:
    """All of an input that ends. Of another, at least as many as training will take."""
    data = inputs.open_input(source)
    if isinstance(data, estimator.Arrays) or data.cardinality() >= 0:
        return None
    if inputs.is_endless(data):
        return min(max(limit or 0, _FEWEST_ENDLESS_BATCHES), _MOST_ENDLESS_BATCHES)
    # Without a limit or a hook, training too relies on an end.
    return max(limit or 0, _MOST_ENDLESS_BATCHES) if limit or has_hooks else None


def _with_columns(config: ModelConfig, columns: list[FeatureColumn], owner: str) -> ModelConfig:
    """Returns a copy of `config` whose features are exactly those of `columns`.

    Args:
        config: A feature keeps what its own `FeatureConfig` says.
        columns: Names, or numeric, vocabulary-list and identity columns of `tf.feature_column`.
        owner: For error messages.
    """
    copied = config.copy()
    features = []
    for column in columns:
        kinds = ("normalizer_fn", "vocabulary_list", "number_buckets")
        is_known = isinstance(column, str) or any(hasattr(column, kind) for kind in kinds)
        if not is_known or getattr(column, "normalizer_fn", None):
            allowed = "names, or plain numeric, vocabulary-list or identity columns"
            raise invalid("feature_columns", owner, allowed, column)
        feature = copied.feature_config_by_name(getattr(column, "key", column))
        if hasattr(column, "vocabulary_list") and feature.vocabulary_list is None:
            feature.vocabulary_list = list(column.vocabulary_list)
            feature.num_buckets = 0
        elif hasattr(column, "number_buckets"):
            feature.num_buckets = feature.num_buckets or column.number_buckets
        elif getattr(column, "normalizer_fn", False) is None and feature.default_value is None:
            feature.default_value = column.default_value and column.default_value[0]
        features.append(feature)
    if not features:
        raise invalid("feature_columns", owner, "None or at least one column", [])
    copied.feature_configs = features
    return copied.copy()


def representative_rows(tables: Iterable[Examples], size: int = SAMPLE_ROWS) -> Examples:
    """Returns all rows if there are at most `size`, and otherwise that many at random.

    The random rows are joined by one row for each category, and by each column's extremes.
    """
    random = np.random.default_rng(0)
    held: list[Examples] = []
    keys: list[np.ndarray] = []
    new_rows = 0
    for table in tables:
        held.append(table)
        keys.append(random.random(table.rows))
        new_rows += table.rows
        if new_rows > max(size, held[0].rows):
            sample, kept_keys = _subsample(held, keys, size)
            held, keys, new_rows = [sample], [kept_keys], 0
    return _subsample(held, keys, size)[0]


def _subsample(
    tables: list[Examples], keys: list[np.ndarray], size: int
) -> tuple[Examples, np.ndarray]:
    """Keeps the rows with the lowest random keys, which are a uniform sample of all so far."""
    if len(tables) == 1 and tables[0].rows <= size:
        return tables[0], keys[0]
    table, order = inputs.join_rows(tables), np.concatenate(keys)
    if table.rows <= size:
        return table, order
    kept = order <= np.partition(order, size - 1)[size - 1]
    for column in leaves(table):
        for values in column.reshape(table.rows, -1).T:
            kept[_rows_to_keep(values)] = True
    return table.take(kept), order[kept]


def _rows_to_keep(values: np.ndarray) -> np.ndarray:
    """The first row of each category, or of the lowest and the highest numbers."""
    distinct = pd.Series(values, dtype=values.dtype if values.dtype == object else None)
    distinct = distinct.dropna().drop_duplicates()
    if values.dtype.kind in "fiu" and len(distinct) > _FEW_VALUES:
        distinct = pd.concat([distinct.nsmallest(_EXTREMES), distinct.nlargest(_EXTREMES)])
    if len(distinct) > MAX_BUCKETS:
        allowed = f"free of text columns with more than {MAX_BUCKETS:,} categories"
        raise invalid("input_fn", "feature analysis", allowed, distinct.iloc[:3].tolist())
    return distinct.index.to_numpy()
