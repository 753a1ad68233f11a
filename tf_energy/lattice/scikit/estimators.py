"""`LatticeClassifier` and `LatticeRegressor`."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import expit, softmax
from sklearn import base
from sklearn.utils import Tags, check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from tf_energy import estimator
from tf_energy._checks import check_integer, check_number, invalid
from tf_energy._losses import Link
from tf_energy._runtime.distribution import Distribution
from tf_energy._tables import check_finite, column_names, read
from tf_energy.estimator.features import layer_name
from tf_energy.estimator.head_serving import with_head
from tf_energy.lattice.configs import FeatureConfig, ModelConfig
from tf_energy.lattice.scikit import inputs, search
from tf_energy.lattice.scikit.problem import Problem
from tf_energy.lattice.spec.fitted import FittedModel
from tf_energy.serving import ServingSpec

MAX_CLASSES = 100
MAX_FEATURES = 2000


class LatticeEstimator(base.BaseEstimator):
    """A model that provably obeys shape rules, with its settings chosen from the training data.

    Args:
        monotonicity: By column name or position: `"increasing"`, `"decreasing"`, or a list of
            categories from lowest to highest. Or one of 1, -1 and 0 for each column.
        feature_configs: Further rules and options for some features.
        model_config: A premade model to train as it is, instead of the default search.
        max_steps: The most optimizer steps. By default 1,500 to 6,000, by the number of rows.
        learning_rate: Of Adam.
        random_state: Seeds the folds, the structure and the batches.
        verbose: Whether `fit` shows a progress bar.

    Attributes:
        model_: The premade Keras model, from raw columns to logits or predictions.
        validation_loss_: The log loss or mean squared error on rows that training left out. They
            also chose when to stop, so it is a little optimistic.
        n_features_in_: The number of columns.
        feature_names_in_: Their names, if they had any. Otherwise they are called x0, x1, ...
    """

    def __init__(
        self,
        monotonicity: Any = None,
        *,
        feature_configs: Sequence[FeatureConfig] | None = None,
        model_config: ModelConfig | None = None,
        max_steps: int | None = None,
        learning_rate: float = 0.04,
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        self.monotonicity = monotonicity
        self.feature_configs = feature_configs
        self.model_config = model_config
        self.max_steps = max_steps
        self.learning_rate = learning_rate
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learns from a DataFrame or array. If it fails, an earlier fit stays as it was.

        Args:
            X: `(rows, features)` numbers, text, categories, flags or dates, with any gaps.
            y: `(rows,)` labels.
            sample_weight: `(rows,)` non-negative weights. Only their ratios matter.
        """
        owner = type(self).__name__
        own, columns = column_names(X), list(read(inputs.as_table(X)).values())
        if len(columns) > MAX_FEATURES:
            raise invalid("X", owner, f"at most {MAX_FEATURES:,} columns wide", len(columns))
        config = self._given_config()
        given = config.feature_configs if config else self.feature_configs
        named = [feature.name for feature in given or ()]
        names = own or (
            named if len(named) == len(columns) else [f"x{i}" for i in range(len(columns))]
        )
        declared = inputs.feature_configs(owner, names, given, self.monotonicity)
        if y is None:
            raise ValueError(f"{owner} requires y to be passed, but the target y is None.")
        labels, learned = self._encode_labels(y, declared)
        problem = self._problem(read(columns, names), labels, sample_weight, learned)
        if config:
            config.feature_configs = declared
            model, loss = search.fit_config(problem, config)
        else:
            model, loss = search.search(problem, declared)
        if "classes_" in learned:  # Certificates show the name, and need it to tell the direction.
            order = learned["classes_"][learned["_ranks"].argsort()]
            model.name = layer_name(f"log_odds_of_{order[-1]}_against_{order[0]}")
        self.__dict__.pop("feature_names_in_", None)
        self.__dict__.update(
            learned, model_=model, validation_loss_=loss, n_features_in_=len(names)
        )
        self._names = names
        if own:
            self.feature_names_in_ = np.array(own, object)
        return self

    def serving_spec(self) -> ServingSpec:
        """Tells `tf_energy.export` to serve this estimator's predictions from raw columns."""
        check_is_fitted(self)
        head = self._head()
        return with_head(
            self.model_.serving_spec(),
            head,
            lambda outputs: head.predictions(self.arrange_outputs(outputs["output"])),
        )

    def fitted(self) -> FittedModel:
        """Returns the model as plain arrays, with the labels of its classes."""
        check_is_fitted(self)
        fitted = self.model_.fitted()
        if not hasattr(self, "classes_"):
            return fitted
        link = Link.LOGIT if len(self.classes_) == 2 else Link.SOFTMAX
        classes = tuple(self.classes_[self._ranks.argsort()].tolist())
        return dataclasses.replace(fitted, link=link, classes=classes)

    def model_inputs(self, X: Any) -> dict[str, Any]:
        """Returns the columns of `X` under the names by which `model_` knows them."""
        check_is_fitted(self)
        is_named, was_named = column_names(X) is not None, hasattr(self, "feature_names_in_")
        if not (is_named and (was_named or set(self._names) <= set(column_names(X) or ()))):
            X = list(read(inputs.as_table(X)).values())
            if len(X) != len(self._names):
                raise ValueError(
                    f"X has {len(X)} features, but {type(self).__name__} is expecting "
                    f"{len(self._names)} features as input."
                )
            if was_named:
                warnings.warn(
                    f"X does not have valid feature names, but {type(self).__name__} was fitted "
                    "with feature names. Its columns are read in the order of `feature_names_in_`.",
                    stacklevel=4,
                )
        table = read(X, self._names)
        inputs.refuse_infinities(table)
        return table

    def arrange_outputs(self, outputs: Any) -> Any:
        """Returns the `(rows, units)` outputs of `model_` as this estimator reports them."""
        return outputs

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _given_config(self) -> Any:
        if self.model_config is None:
            return None
        if not isinstance(self.model_config, ModelConfig) or self.feature_configs:
            allowed = "a model config of `lattice.configs`, given without `feature_configs`"
            raise invalid("model_config", type(self).__name__, allowed, self.model_config)
        return self.model_config.copy()

    def _problem(
        self,
        columns: dict[str, Any],
        labels: np.ndarray,
        sample_weight: Any,
        learned: dict[str, Any],
    ) -> Problem:
        owner = type(self).__name__
        inputs.refuse_infinities(columns)
        weights = np.ones(len(labels)) if sample_weight is None else sample_weight
        weights = check_finite("sample_weight", owner, weights).astype(float)
        if weights.shape != labels.shape or (weights < 0).any() or not weights.any():
            allowed = f"{len(labels)} non-negative weights that are not all zero"
            raise invalid("sample_weight", owner, allowed, sample_weight)
        check_consistent_length(range(len(next(iter(columns.values())))), labels)
        if (kept := weights > 0).sum() < 2:
            raise invalid("X", owner, "at least 2 rows", f"n_samples = {kept.sum()}")
        if not kept.all():
            columns = {name: column[kept] for name, column in columns.items()}
        seed = int(check_random_state(self.random_state).randint(2**30))
        distribution = Distribution.resolve()
        return Problem(
            columns,
            labels[kept],
            weights[kept] / weights[kept].mean(),
            len(learned.get("classes_", ())),
            None if self.max_steps is None else check_integer("max_steps", owner, self.max_steps),
            check_number("learning_rate", owner, self.learning_rate, 1e-12),
            distribution.on_chief(lambda: seed),
            bool(self.verbose),
            distribution,
        )

    def _outputs(self, X: Any) -> np.ndarray:
        table = self.model_inputs(X)
        return self.arrange_outputs(self.model_.predict(table, verbose=0))

    def _encode_labels(self, y: Any, features: Sequence[FeatureConfig]) -> tuple[np.ndarray, dict]:
        """The labels as numbers, and the attributes that they bring."""
        raise NotImplementedError

    def _head(self) -> estimator.Head:
        raise NotImplementedError


class LatticeRegressor(base.RegressorMixin, LatticeEstimator):
    """Predicts a number with a model that provably obeys shape rules.

    Arguments and attributes are those of `LatticeEstimator`.
    """

    def predict(self, X: Any) -> np.ndarray:
        """Returns `(rows,)` predictions."""
        return self._outputs(X)[:, 0]

    def _encode_labels(self, y: Any, features: Sequence[FeatureConfig]) -> tuple[np.ndarray, dict]:
        labels = check_finite("y", type(self).__name__, column_or_1d(np.asarray(y), warn=True))
        return labels.astype(float), {}

    def _head(self) -> estimator.Head:
        return estimator.RegressionHead()


class LatticeClassifier(base.ClassifierMixin, LatticeEstimator):
    """Classifies with a model that provably obeys shape rules.

    Arguments and attributes are those of `LatticeEstimator`. An increasing feature never lowers
    the probability of "this class or a later one": in the order of `classes_`, or in that of the
    labels if they are an ordered pandas Categorical.

    Attributes:
        classes_: The labels, sorted.
    """

    def decision_function(self, X: Any) -> np.ndarray:
        """Returns `(rows,)` log-odds of the second class, or `(rows, classes)` logits."""
        logits = self._outputs(X)
        return logits[:, 0] if len(self.classes_) == 2 else logits

    def predict_proba(self, X: Any) -> np.ndarray:
        """Returns `(rows, classes)` probabilities."""
        logits = self._outputs(X)
        return expit(np.c_[-logits, logits]) if len(self.classes_) == 2 else softmax(logits, axis=1)

    def predict(self, X: Any) -> np.ndarray:
        """Returns the `(rows,)` most probable labels."""
        likeliest = self.predict_proba(X).argmax(axis=1)
        return self.classes_[likeliest]

    def _encode_labels(self, y: Any, features: Sequence[FeatureConfig]) -> tuple[np.ndarray, dict]:
        owner = type(self).__name__
        labels = column_or_1d(np.asarray(y), warn=True)
        if (gaps := pd.isna(labels)).any():
            raise invalid("y", owner, f"free of NaN and gaps (see row {gaps.argmax()})", np.nan)
        if labels.dtype == object:  # Nullable booleans and integers arrive as objects.
            labels = pd.Series(labels, dtype=object).infer_objects().to_numpy()
        if labels.dtype.kind == "f":
            check_finite("y", owner, labels)
        check_classification_targets(labels)
        classes, codes = np.unique(labels, return_inverse=True)
        if not 2 <= len(classes) <= MAX_CLASSES:
            allowed = f"of 2 to {MAX_CLASSES} classes"
            raise invalid("y", owner, allowed, f"{len(classes)} class" + "es" * (len(classes) != 1))
        ranks = np.arange(len(classes))
        if getattr(getattr(y, "dtype", None), "ordered", False):
            ranks = y.dtype.categories.get_indexer(classes).argsort().argsort()
        elif (
            len(classes) > 2
            and labels.dtype.kind in "OU"
            and any(feature.monotonicity not in (None, 0, "none") for feature in features)
        ):
            warnings.warn(
                f"The monotone features order the classes as {classes.tolist()}. For another "
                "order, pass `y` as an ordered pandas Categorical.",
                stacklevel=3,
            )
        return ranks[codes], {"classes_": classes, "_ranks": ranks}

    def arrange_outputs(self, outputs: Any) -> Any:
        """From the order in which the rules rank the classes to that of `classes_`."""
        if len(self._ranks) == 2:
            return -outputs if self._ranks[0] else outputs
        return outputs @ np.eye(len(self._ranks), dtype="float32")[:, self._ranks]

    def _head(self) -> estimator.Head:
        if len(self.classes_) == 2:
            return estimator.BinaryClassHead(label_vocabulary=self.classes_)
        return estimator.MultiClassHead(len(self.classes_), label_vocabulary=self.classes_)
