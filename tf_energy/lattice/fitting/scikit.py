"""`LatticeClassifier` and `LatticeRegressor`."""

from __future__ import annotations

import dataclasses
import os
import warnings
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn import base
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets

from tf_energy import estimator
from tf_energy._checks import check_number, invalid
from tf_energy._losses import Link, LogLoss, PointwiseLoss, SoftmaxLoss, regression_loss
from tf_energy._tables import Table, canonical
from tf_energy.estimator.heads import with_head
from tf_energy.lattice.configs import ModelConfig
from tf_energy.lattice.fitting import inputs, storage
from tf_energy.lattice.fitting.base import LatticeEstimator
from tf_energy.lattice.fitting.quantile_regressor import LatticeQuantileRegressor
from tf_energy.lattice.fitting.task import Rows
from tf_energy.lattice.spec.feature_config import FeatureConfig
from tf_energy.lattice.spec.fitted import FittedModel
from tf_energy.serving import ServingSpec

MAX_CLASSES = 100


@dataclasses.dataclass(eq=False, repr=False)
class LatticeRegressor(base.RegressorMixin, LatticeEstimator):
    """Predicts a number with a model that provably obeys shape rules.

    Args:
        monotonicity: By column name or position: `"increasing"`, `"decreasing"`, or a list of
            categories from lowest to highest. Or one of 1, -1 and 0 for each column.
        loss: `"squared_error"`, `"absolute_error"`, or with a log link `"poisson"`, `"gamma"` or
            `"tweedie"`.
        power: Of the Tweedie loss, from 1 to 2.
        interactions: `"none"` gives one curve a feature. `"pairs"` adds a few two-feature
            lattices. `"auto"` also adds higher lattices if held-out rows gain from them.
        cv: A number of folds, a scikit-learn splitter or a list of splits. By default the folds
            are random, with related rows kept together.
        offset: A column of `X` that is added before the link, such as the log of the exposure.
        feature_configs: Further rules and options for some features.
        model_config: A premade model to train as it is, instead of the default search.
        max_steps: The most rounds of higher lattices, or optimizer steps of a `model_config`.
        learning_rate: Of Adam, for a `model_config`.
        random_state: Seeds the folds and the higher lattices.
        verbose: Whether a fit that takes more than a few seconds shows its progress.

    Attributes:
        fitted_: The model as plain arrays.
        model_: The same as a Keras model, from raw columns to predictions.
        validation_loss_: The mean loss on held-out rows. They also made the search's choices, so
            it is a little optimistic.
        validation_method_: Which rows those were, in words.
        held_out_scores_: With a `cv`, each row's `(rows, 1)` score before the link, from the fold
            that left it out. NaN if none did.
        n_features_in_: The number of columns.
        feature_names_in_: Their names, if they had any. Otherwise they are called x0, x1, ...

    >>> table = {"area": np.arange(20.0, 120.0)}
    >>> model = LatticeRegressor({"area": "increasing"}).fit(table, 3 * table["area"])
    >>> model.predict({"area": [50.0]}).round().tolist()
    [150.0]
    """

    monotonicity: inputs.Directions = None
    loss: str = "squared_error"
    power: float = 1.5
    interactions: str = "auto"
    cv: inputs.Splitter | None = None
    offset: str | int | None = None
    _: dataclasses.KW_ONLY
    feature_configs: Sequence[FeatureConfig] | None = None
    model_config: ModelConfig | None = None
    max_steps: int | None = None
    learning_rate: float = 0.04
    random_state: int | np.random.RandomState | None = None
    verbose: bool = True

    def predict(self, X: Table) -> np.ndarray:
        """Returns the `(rows,)` predictions for a table: means, or medians for absolute error."""
        scores = self._scores(X)
        return self.fitted_.link.inverse(scores[:, 0])

    def serving_spec(self) -> ServingSpec:
        """Tells `tf_energy.export` to serve this estimator's predictions from raw columns."""
        head = estimator.RegressionHead()
        return with_head(self.model_.serving_spec(), head, lambda y: head.predictions(y["output"]))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = self.loss in ("poisson", "gamma", "tweedie")
        return tags

    def _loss(self) -> PointwiseLoss:
        return regression_loss(self._owner, self.loss, self.power)

    def _adjusted(self, rows: Rows, is_validation: bool) -> Rows:
        owner, offset, is_log = self._owner, self._offset, self._loss().link is Link.LOG
        if is_log and offset is not None:
            inputs.check_log_offset(owner, rows.columns[offset], rows.labels, rows.weights)
        if is_validation or self.loss == "absolute_error":
            return rows
        if is_log and not rows.labels @ rows.weights:
            raise invalid("y", owner, "above 0 in some row, under a log link", 0)
        offsets = rows.offsets(offset)
        expected = 0.0 if is_log else offsets + np.nanmedian(rows.labels - offsets)
        labels = inputs.without_stray_labels(owner, rows.labels, rows.weights, expected)
        return dataclasses.replace(rows, labels=labels)


@dataclasses.dataclass(eq=False, repr=False)
class LatticeClassifier(base.ClassifierMixin, LatticeEstimator):
    """Classifies with a model that provably obeys shape rules.

    An increasing feature never lowers the probability of "this class or a later one": in the
    order of `classes_`, or in that of the labels if they are an ordered Categorical.

    Args:
        monotonicity: By column name or position: `"increasing"`, `"decreasing"`, or a list of
            categories from lowest to highest. Or one of 1, -1 and 0 for each column.
        interactions: `"none"` gives one curve a feature. `"pairs"` adds a few two-feature
            lattices. `"auto"` also adds higher lattices if held-out rows gain from them.
        cv: A number of folds, a scikit-learn splitter or a list of splits. By default the folds
            are random, with related rows kept together.
        class_weight: A weight for the rows of each label, or `"balanced"`.
        offset: A column of `X` that is added to the log-odds. It needs two classes.
        feature_configs: Further rules and options for some features.
        model_config: A premade model to train as it is, instead of the default search.
        max_steps: The most rounds of higher lattices, or optimizer steps of a `model_config`.
        learning_rate: Of Adam, for a `model_config`.
        random_state: Seeds the folds and the higher lattices.
        verbose: Whether a fit that takes more than a few seconds shows its progress.

    Attributes:
        classes_: The labels, sorted.
        fitted_: The model as plain arrays.
        model_: The same as a Keras model, from raw columns to logits.
        validation_loss_: The log loss on held-out rows. They also made the search's choices, so it
            is a little optimistic.
        validation_method_: Which rows those were, in words.
        held_out_scores_: With a `cv`, each row's `(rows, 1)` log-odds or `(rows, classes)` logits,
            from the fold that left it out. NaN if none did.
        n_features_in_: The number of columns.
        feature_names_in_: Their names, if they had any. Otherwise they are called x0, x1, ...

    >>> table = {"debt": np.arange(100.0)}
    >>> labels = np.where(table["debt"] > 70, "unpaid", "paid")
    >>> model = LatticeClassifier({"debt": "increasing"}).fit(table, labels)
    >>> model.predict({"debt": [10.0, 95.0]}).tolist()
    ['paid', 'unpaid']
    """

    monotonicity: inputs.Directions = None
    interactions: str = "auto"
    cv: inputs.Splitter | None = None
    class_weight: Mapping[object, float] | pd.Series | str | None = None
    offset: str | int | None = None
    _: dataclasses.KW_ONLY
    feature_configs: Sequence[FeatureConfig] | None = None
    model_config: ModelConfig | None = None
    max_steps: int | None = None
    learning_rate: float = 0.04
    random_state: int | np.random.RandomState | None = None
    verbose: bool = True

    def decision_function(self, X: Table) -> np.ndarray:
        """Returns `(rows,)` log-odds of the second of `classes_`, or `(rows, classes)` logits."""
        logits = self.arrange_outputs(self._scores(X))
        return logits[:, 0] if len(self.classes_) == 2 else logits

    def predict_proba(self, X: Table) -> np.ndarray:
        """Returns the `(rows, classes)` probabilities, in the order of `classes_`."""
        logits = self.arrange_outputs(self._scores(X))
        if len(self.classes_) == 2:
            return Link.LOGIT.inverse(np.concatenate([-logits, logits], axis=1))
        return Link.SOFTMAX.inverse(logits)

    def predict(self, X: Table) -> np.ndarray:
        """Returns the `(rows,)` most probable labels."""
        likeliest = self.predict_proba(X).argmax(axis=1)
        return self.classes_[likeliest]

    def arrange_outputs(self, outputs: np.ndarray) -> np.ndarray:
        """Maps `(rows, outputs)` from the order of `fitted_.classes` to that of `classes_`."""
        if len(self._ranks) == 2:
            return -outputs if self._ranks[0] else outputs
        return outputs @ np.eye(len(self._ranks), dtype="float32")[:, self._ranks]

    def serving_spec(self) -> ServingSpec:
        """Tells `tf_energy.export` to serve this estimator's predictions from raw columns."""
        spec, count = self.model_.serving_spec(), len(self.classes_)
        head: estimator.Head = estimator.BinaryClassHead(label_vocabulary=list(self.classes_[:2]))
        if count > 2:
            head = estimator.MultiClassHead(count, label_vocabulary=list(self.classes_))
        return with_head(spec, head, lambda y: head.predictions(self.arrange_outputs(y["output"])))

    def _loss(self) -> PointwiseLoss:
        if len(self.classes_) > 2 and self.offset is not None:
            raise invalid("offset", self._owner, "None for over two classes", self.offset)
        return SoftmaxLoss() if len(self.classes_) > 2 else LogLoss()

    def _learn_labels(self, y: ArrayLike, features: Sequence[FeatureConfig]) -> np.ndarray:
        owner = self._owner
        labels = inputs.check_classes("y", owner, y)
        check_classification_targets(labels)
        classes = np.unique(labels)
        if not 2 <= len(classes) <= MAX_CLASSES:
            allowed = f"of 2 to {MAX_CLASSES} classes"
            raise invalid("y", owner, allowed, f"{len(classes)} class" + "es" * (len(classes) != 1))
        ranks = np.arange(len(classes))
        if (order := inputs.declared_order(y)) is not None:
            ranks = pd.Index(order).get_indexer(classes).argsort().argsort()
        elif (
            len(classes) > 2
            and labels.dtype.kind in "OU"
            and any(feature.monotonicity not in (None, 0, "none") for feature in features)
        ):
            warnings.warn(
                f"The monotone features order the classes as {classes.tolist()}. For another "
                "order, pass `y` as an ordered Categorical.",
                stacklevel=3,
            )
        self.classes_, self._ranks = classes, ranks
        return ranks[pd.Index(classes).get_indexer(labels)]

    def _labels(self, argument: str, y: ArrayLike) -> np.ndarray:
        labels = inputs.check_classes(argument, self._owner, y)
        codes = pd.Index(self.classes_).get_indexer(labels)
        if (codes < 0).any():
            allowed = f"among the training labels {self.classes_.tolist()}"
            raise invalid(argument, self._owner, allowed, labels[codes < 0].tolist()[0])
        return self._ranks[codes]

    def _adjusted(self, rows: Rows, is_validation: bool) -> Rows:
        if not is_validation:
            self._class_weights = self._weights_by_rank(rows)
        return dataclasses.replace(rows, weights=rows.weights * self._class_weights[rows.labels])

    def _weights_by_rank(self, rows: Rows) -> np.ndarray:
        given = {} if self.class_weight is None else self.class_weight
        if isinstance(given, str) and given == "balanced":
            totals = np.bincount(rows.labels, rows.weights)
            return np.divide(1, totals, np.zeros(len(totals)), where=totals > 0)
        if not isinstance(given, Mapping | pd.Series):
            raise invalid("class_weight", self._owner, "a dict by label or 'balanced'", given)
        labels, weights = list(map(canonical, self.classes_)), np.ones(len(self.classes_))
        for label, weight in given.items():
            if canonical(label) not in labels:
                raise invalid("class_weight", self._owner, f"about the labels {labels}", label)
            rank = self._ranks[labels.index(canonical(label))]
            weights[rank] = check_number("class_weight", self._owner, weight, 0)
        return weights

    def _keep(self, fitted: FittedModel) -> None:
        ranked = self.classes_[self._ranks.argsort()]
        # Files and exports spell dates and durations as text.
        classes = map(canonical, ranked) if ranked.dtype.kind in "mM" else ranked.tolist()
        self.fitted_ = dataclasses.replace(fitted, classes=tuple(classes))
        if hasattr(self, "held_out_scores_"):
            self.held_out_scores_ = self.arrange_outputs(self.held_out_scores_)


def load(path: str | os.PathLike[str]) -> LatticeEstimator:
    """Reads an estimator that its `save` wrote. No code from the file is run.

    Args:
        path: The `.keras` file.

    Returns:
        The fitted estimator, with its parameters, classes and kinds of column.
    """
    kinds = LatticeClassifier, LatticeRegressor, LatticeQuantileRegressor
    return storage.restore(path, kinds)
