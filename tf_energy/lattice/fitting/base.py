"""What the scikit-learn estimators share: reading their arguments and tables, and their state."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import warnings
from collections.abc import Iterator, Sequence
from typing import Self

import keras
import numpy as np
from numpy.typing import ArrayLike
from sklearn import base
from sklearn.utils import Tags, check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.validation import check_is_fitted

from tf_energy._checks import check_choice, check_limit, check_number, invalid
from tf_energy._losses import Link, PointwiseLoss
from tf_energy._progress import progress_bar
from tf_energy._runtime.distribution import Distribution
from tf_energy._tables import Column, Table, check_finite, check_weights, column_names, read
from tf_energy._threads import one_blas_thread
from tf_energy.lattice.configs import ModelConfig
from tf_energy.lattice.fitting import inputs, storage
from tf_energy.lattice.fitting.configured import dtype_for, fit_config
from tf_energy.lattice.fitting.search import INTERACTIONS, SearchSettings, search
from tf_energy.lattice.fitting.task import Rows, Task, prepare
from tf_energy.lattice.premade import from_fitted
from tf_energy.lattice.spec.feature_config import FeatureConfig
from tf_energy.lattice.spec.features import encode
from tf_energy.lattice.spec.fitted import FittedModel

MAX_FEATURES = 2000
_PROGRESS_DELAY = 3


class LatticeEstimator(base.BaseEstimator):
    """The base of the estimators. Each takes these attributes as arguments."""

    monotonicity: inputs.Directions
    interactions: str
    cv: inputs.Splitter | None
    offset: str | int | None
    feature_configs: Sequence[FeatureConfig] | None
    model_config: ModelConfig | None = None
    max_steps: int | None
    learning_rate: float
    random_state: int | np.random.RandomState | None
    verbose: bool

    fitted_: FittedModel
    held_out_scores_: np.ndarray
    _names: list[str]

    def fit(
        self,
        X: Table,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        groups: ArrayLike | None = None,
        X_val: Table | None = None,
        y_val: ArrayLike | None = None,
        sample_weight_val: ArrayLike | None = None,
    ) -> Self:
        """Learns from a table. If it fails, an earlier fit stays as it was.

        Args:
            X: `(rows, features)` numbers, text, categories, flags or dates, with any gaps.
            y: `(rows,)` labels.
            sample_weight: `(rows,)` non-negative weights. Only their ratios matter.
            groups: `(rows,)` ids. Rows that share one stay in the same fold.
            X_val: Rows that judge the model in place of folds, and never train it.
            y_val: Their labels.
            sample_weight_val: Their weights.

        Returns:
            The estimator.
        """
        # A copy learns, and this estimator takes over its attributes when all has gone well.
        new, owner = object.__new__(type(self)), self._owner
        new.__dict__ = {name: each for name, each in vars(self).items() if not _is_learned(name)}
        config = self._given_config()
        given = config.feature_configs if config else self.feature_configs
        columns = new._learn_columns(X, given or ())
        features = inputs.feature_configs(owner, new._names, given, self.monotonicity, new._offset)
        if y is None:
            raise ValueError(f"{owner} requires y to be passed, but the target y is None.")
        inputs.refuse_label_column(owner, columns, y)
        labels = new._learn_labels(y, features)
        rows, kept = new._rows(columns, labels, sample_weight, is_validation=False)
        if len(rows.labels) < 2:
            raise invalid("X", owner, "at least 2 rows", f"n_samples = {len(rows.labels)}")
        validation = folds = None
        if X_val is not None or y_val is not None or sample_weight_val is not None:
            if X_val is None or y_val is None or self.cv is not None:
                raise ValueError(f"{owner} needs `X_val` and `y_val` together, and then no `cv`.")
            held, truth = new._columns(X_val), new._labels("y_val", y_val)
            validation, _ = new._rows(held, truth, sample_weight_val, is_validation=True)
        codes = None if groups is None else inputs.check_groups(owner, groups, len(kept))
        classes = len(getattr(new, "classes_", ()))
        if self.cv is not None:
            folds = inputs.check_folds(owner, self.cv, labels, codes, bool(classes), kept)
        seed = int(check_random_state(self.random_state).randint(2**30))
        seed = Distribution.resolve().on_chief(lambda: seed)
        codes = None if codes is None else codes[kept]
        task = Task(
            rows, features, new._loss(), classes, new._offset, validation, folds, codes, seed
        )
        if config:
            new._fit_config(task, config)
        else:
            new._search(task)
        if hasattr(new, "held_out_scores_"):  # Rows without weight were never scored.
            scores = new.held_out_scores_[np.cumsum(kept) - 1]
            new.held_out_scores_ = np.where(kept[:, None], scores, np.nan)
        self.__dict__ = new.__dict__
        return self

    @functools.cached_property
    def model_(self) -> keras.Model:
        """The Keras model, from raw columns to logits or predictions. It is built on first use."""
        check_is_fitted(self)
        return keras_model(self.fitted_)

    def model_inputs(self, X: Table) -> dict[str, Column]:
        """Returns the columns of `X` under the names by which `model_` knows them."""
        check_is_fitted(self)
        columns = self._columns(X)
        if self._offset is not None:
            inputs.check_offset(self._owner, columns[self._offset])
        return columns

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the whole estimator to a `.keras` file, which its package's `load` reads."""
        check_is_fitted(self)
        storage.save(self, self._stored_model(), path)

    def __sklearn_is_fitted__(self) -> bool:
        return "n_features_in_" in vars(self)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in super().__getstate__().items() if name != "model_"}

    @property
    def _owner(self) -> str:
        return type(self).__name__

    @property
    def _offset(self) -> str | None:
        """The name of the offset's column."""
        if self.offset is None:
            return None
        return inputs.column_name("offset", self._owner, self.offset, self._names)

    def _scores(self, X: Table) -> np.ndarray:
        """The `(rows, outputs)` scores before the link."""
        columns = self.model_inputs(X)
        return self.fitted_.scores(encode(self.fitted_.features, columns))

    def _given_config(self) -> ModelConfig | None:
        owner = self._owner
        check_choice("interactions", owner, self.interactions, INTERACTIONS)
        check_limit("max_steps", owner, self.max_steps)
        if self.model_config is None:
            return None
        if not isinstance(self.model_config, ModelConfig) or self.feature_configs:
            allowed = "a model config of `lattice.configs`, given without `feature_configs`"
            raise invalid("model_config", owner, allowed, self.model_config)
        if self.interactions != "auto":
            raise invalid("interactions", owner, "'auto' beside `model_config`", self.interactions)
        return self.model_config.copy()

    def _learn_columns(self, X: Table, given: Sequence[FeatureConfig]) -> dict[str, Column]:
        """Unnamed columns take the names of the configs if there is one each, else x0, x1, ..."""
        columns = read(inputs.as_table(X))
        if len(columns) > MAX_FEATURES:
            raise invalid("X", self._owner, f"at most {MAX_FEATURES:,} columns wide", len(columns))
        if column_names(X):
            self.feature_names_in_ = np.array(list(columns), object)
        elif len(given) == len(columns):
            columns = read(list(columns.values()), [config.name for config in given])
        inputs.refuse_infinities(columns)
        self.n_features_in_, self._names = len(columns), list(columns)
        return columns

    def _columns(self, X: Table) -> dict[str, Column]:
        """Reads a later table by name if it and the training table have names, else by position."""
        present, was_named = column_names(X), hasattr(self, "feature_names_in_")
        if present is None or not (was_named or set(self._names) <= set(present)):
            X = list(read(inputs.as_table(X)).values())
            if len(X) != len(self._names):
                raise ValueError(
                    f"X has {len(X)} features, but {self._owner} is expecting {len(self._names)} "
                    "features as input."
                )
            if was_named:
                warnings.warn(
                    f"X does not have valid feature names, but {self._owner} was fitted with "
                    "feature names. Its columns are read in the order of `feature_names_in_`.",
                    stacklevel=5,
                )
        columns = read(X, self._names)
        inputs.refuse_infinities(columns)
        return columns

    def _rows(
        self,
        columns: dict[str, Column],
        labels: np.ndarray,
        given: ArrayLike | None,
        is_validation: bool,
    ) -> tuple[Rows, np.ndarray]:
        """The checked rows to which the `given` weights leave some weight, and a mask of them."""
        check_consistent_length(range(len(columns[self._names[0]])), labels)
        argument = "sample_weight_val" if is_validation else "sample_weight"
        weights = check_weights(argument, self._owner, given, len(labels))
        weights = weights / weights.max()
        if self._offset is not None:
            inputs.check_offset(self._owner, columns[self._offset][weights > 0])
        rows = self._adjusted(Rows(columns, labels, weights), is_validation)
        kept = rows.weights > 0
        return rows if kept.all() else rows.take(kept), kept

    @contextlib.contextmanager
    def _searching(self, seed: int) -> Iterator[SearchSettings]:
        """Yields the settings of a search that shows its progress."""
        bar = progress_bar("fit", None, bool(self.verbose), delay=_PROGRESS_DELAY)
        with bar, one_blas_thread():

            def report(stage: str) -> None:
                bar.set_postfix_str(stage, refresh=False)
                bar.update()

            yield SearchSettings(self.interactions, self.max_steps, seed, report)

    def _stored_model(self) -> keras.Model:
        """The Keras model that `save` writes."""
        return keras_model(self.fitted_)

    def _restore(self, model: keras.Model) -> None:
        """Takes back what `_stored_model` gave."""
        self.fitted_, self.model_ = model.fitted(), model

    def _search(self, task: Task) -> None:
        with self._searching(task.seed) as settings:
            prepared = prepare(task)
            fitted, scores = search(prepared, settings)
        first, scores = slice(scores.shape[2]), np.clip(scores, *fitted.bounds)
        problem, weights = prepared.problem.take(first), prepared.splits.validation[:, first]
        if problem.units == 1:
            trained = ~prepared.splits.left_out[-1, first]
            inputs.check_directions(fitted, problem.take(trained), scores[-1][:, trained])
        self.validation_loss_ = float(np.average(problem.losses(scores), weights=weights))
        self.validation_method_ = task.validation_method(prepared.splits)
        if task.folds:
            held_out = np.full(prepared.problem.labels.T.shape, np.nan)
            folds, rows = np.nonzero(weights)
            held_out[rows] = problem.outputs(scores)[folds, rows]
            self.held_out_scores_ = held_out[prepared.positions]
        self._keep(fitted)

    def _fit_config(self, task: Task, config: ModelConfig) -> None:
        rate = check_number("learning_rate", self._owner, self.learning_rate, 1e-12)
        config.feature_configs = list(task.configs)
        model, held_out = fit_config(task, config, self.max_steps, rate, bool(self.verbose))
        fitted = task.with_offset(dataclasses.replace(model.fitted(), link=task.loss.link))
        scores = fitted.scores(encode(fitted.features, held_out.columns))
        losses = task.loss(task.targets(held_out.labels).T, scores)[:, 0]
        self.validation_loss_ = float(np.average(losses, weights=held_out.weights))
        self.validation_method_ = task.validation_method()
        if task.offset is None and task.loss.link is Link.IDENTITY:
            self.model_ = model
        self._keep(fitted)

    def _keep(self, fitted: FittedModel) -> None:
        """Takes the model that a fit ends with."""
        self.fitted_ = fitted

    def _learn_labels(self, y: ArrayLike, features: Sequence[FeatureConfig]) -> np.ndarray:
        """As `_labels`, for the training rows."""
        return self._labels("y", y)

    def _labels(self, argument: str, y: ArrayLike) -> np.ndarray:
        """Checked `(rows,)` labels, as numbers."""
        labels = check_finite(argument, self._owner, column_or_1d(np.asarray(y), warn=True))
        self._loss().check_labels(argument, self._owner, labels)
        return labels.astype(float)

    def _adjusted(self, rows: Rows, is_validation: bool) -> Rows:
        """The rows with the labels and weights that the loss should see."""
        return rows

    def _loss(self) -> PointwiseLoss:
        raise NotImplementedError


def _is_learned(attribute: str) -> bool:
    return attribute.endswith("_") and not attribute.startswith("_")


def keras_model(fitted: FittedModel) -> keras.Model:
    """Returns the Keras form of a model, in the least precision that keeps its outputs."""
    values = (t.curves[0].outputs if t.values is None else t.values for t in fitted.terms)
    dtype = dtype_for(abs(fitted.intercept).max(), max(map(np.ptp, values), default=1))
    return from_fitted(fitted, dtype=dtype if fitted.link is Link.IDENTITY else "float32")
