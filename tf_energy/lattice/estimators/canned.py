"""Estimators that build a premade model from their data."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import DTypeLike

from tf_energy import estimator
from tf_energy._checks import check_choice, check_integer, check_list, invalid
from tf_energy._runtime.distribution import Distribution
from tf_energy._runtime.records import State
from tf_energy._tables import Table
from tf_energy.estimator import inputs
from tf_energy.estimator.features import without
from tf_energy.estimator.heads import Label, LossFunction
from tf_energy.estimator.inputs import Examples, Input
from tf_energy.estimator.streams import Stream
from tf_energy.estimator.train_ops import OptimizerLike
from tf_energy.lattice.configs import AggregateFunctionConfig, ModelConfig
from tf_energy.lattice.estimators.sampling import SAMPLE_ROWS, representative_rows
from tf_energy.lattice.premade.from_data import from_data, resolve_features
from tf_energy.lattice.premade.models import MODELS
from tf_energy.lattice.spec.fitted import FittedModel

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
    _limit: int | None = None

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
        self._model_config: Any = model_config.copy()
        if feature_columns is not None:
            self._model_config = _with_columns(model_config, list(feature_columns), owner)
        self._configured = [feature.name for feature in model_config.feature_configs or ()]
        self._analysis_input, self._prefitting_input = (
            feature_analysis_input_fn,
            prefitting_input_fn,
        )
        self._prefitting_steps, self._prefitting_optimizer = prefitting_steps, prefitting_optimizer
        weight_column = feature_analysis_weight_column
        self._analysis_weight: Any = getattr(weight_column, "key", weight_column)
        self._reduction = check_choice(
            "feature_analysis_weight_reduction",
            owner,
            feature_analysis_weight_reduction,
            ("mean", "sum"),
        )
        self._dtype = tf.as_dtype(dtype).name
        self._samples: list[Examples | None] = []

    def train(
        self,
        input_fn: Input,
        hooks: Iterable[object] | None = None,
        steps: int | None = None,
        max_steps: int | None = None,
    ) -> Self:
        """Trains the model. The first call reads the analysis input, and builds the model from it.

        Args:
            input_fn: `Arrays`, a dataset of `(features, labels)` batches, or a function for one.
            hooks: As for `estimator.Estimator.train`.
            steps: How many more batches to train on. By default, until the input ends.
            max_steps: The step to stop at, counting earlier calls.

        Returns:
            This estimator.
        """
        hooks = check_list("hooks", "train", hooks)
        limit = steps or max_steps
        self._limit = check_integer("steps", "train", limit) if limit else 0 if hooks else None
        return super().train(input_fn, hooks, steps, max_steps)

    def fitted(self) -> FittedModel:
        """Copies the trained model into NumPy arrays.

        Returns:
            A sum of curves and lattices, with the head's link and class labels.
        """
        classes = tuple(self.head.classes or ())
        return dataclasses.replace(self.model.fitted(), link=self.head.loss.link, classes=classes)

    def _batches_to_analyse(self, source: Input) -> int | None:
        """All of an input that ends. Of another, at least as many as training will take."""
        data = inputs.open_input(source, Distribution())
        if isinstance(data, estimator.Arrays) or data.cardinality() >= 0:
            return None
        if inputs.is_endless(data):
            return min(max(self._limit or 0, _FEWEST_ENDLESS_BATCHES), _MOST_ENDLESS_BATCHES)
        # Without a limit or a hook, training too relies on an end.
        return None if self._limit is None else max(self._limit, _MOST_ENDLESS_BATCHES)

    def _open_stream(self, input_fn: Input, resumed: bool) -> Stream:
        # Reading a shuffled dataset advances its seed. So every worker reads these, and so does
        # a resumed run, for the training input to come out the same.
        if self._loop is None or (resumed and self._position.stream is None):
            source, steps = self._analysis_input, None
            if source is None:
                source, steps = input_fn, self._batches_to_analyse(input_fn)
            is_crystals = getattr(self._model_config, "lattices", None) == "crystals"
            prefitting = self._prefitting_input if is_crystals else None
            samples = [
                self._sample(
                    source, "feature_analysis_input_fn" if self._analysis_input else "train", steps
                ),
                self._sample(prefitting, "prefitting_input_fn", self._prefitting_steps),
            ]
            self._samples = samples if self._loop is None else []
        return super()._open_stream(input_fn, resumed)

    def _sample(self, source: Input | None, owner: str, steps: int | None) -> Examples | None:
        if source is None:
            return None
        data = inputs.open_input(source, Distribution())
        if isinstance(data, estimator.Arrays):
            return data.table.take(slice(steps and steps * data.batch_size))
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
        if isinstance(analysis.features, Mapping):
            # `feature_columns` may leave a configured feature out, but not a misspelled one.
            for name in self._configured:
                check_choice("feature_configs", "the model", name, list(analysis.features))
        columns, weights = self._columns(analysis), None
        if self._analysis_weight is not None:
            names = list(analysis.features)
            key = check_choice(
                "feature_analysis_weight_column", "train", self._analysis_weight, names
            )
            weights = analysis.features[key]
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

    def _columns(self, table: Examples) -> Any:
        """The features that the model may use."""
        columns = without(table.features, self.head.weight_columns | {self._analysis_weight})
        if self._uses_all_columns or not isinstance(columns, Mapping):
            return columns
        configs = self._model_config.feature_configs
        named = {name for feature in configs for name in (feature.name, feature.is_missing_name)}
        return {name: column for name, column in columns.items() if name in named}

    def _examples(self, table: Examples) -> tuple[Table, np.ndarray, np.ndarray]:
        labels, weights = self.head.targets(table)
        return self._columns(table), labels, weights

    def _build(self, blueprint: Any) -> keras.Model:
        return MODELS[type(self._model_config)].from_config(blueprint)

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


def _with_columns(config: ModelConfig, columns: Iterable[Any], owner: str) -> ModelConfig:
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
