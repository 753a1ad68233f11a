"""What the scikit-learn estimators share: reading their arguments and tables, and their state."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Self

import keras
import numpy as np
from numpy.typing import ArrayLike
from sklearn import base
from sklearn.utils import Tags, check_consistent_length, check_random_state
from sklearn.utils.validation import check_is_fitted

from tf_energy._checks import check_choice, check_integer, check_number, invalid
from tf_energy._losses import Link, PointwiseLoss
from tf_energy._progress import progress_bar
from tf_energy._runtime.distribution import Distribution
from tf_energy._tables import Column, Table, column_names, read
from tf_energy._threads import one_blas_thread
from tf_energy.lattice.fitting import inputs, scaling, storage, tables
from tf_energy.lattice.fitting.configured import dtype_for, fit_config
from tf_energy.lattice.fitting.search import INTERACTIONS
from tf_energy.lattice.fitting.tables import Rows, Task
from tf_energy.lattice.premade import from_fitted
from tf_energy.lattice.spec.feature_config import FeatureConfig
from tf_energy.lattice.spec.features import encode
from tf_energy.lattice.spec.fitted import FittedModel
from tf_energy.lattice.spec.model_configs import ModelConfig

MAX_FEATURES = 2000
_PROGRESS_DELAY = 3

Learned = dict[str, object]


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
        owner, own = type(self).__name__, column_names(X)
        config = self._given_config()
        given = config.feature_configs if config else self.feature_configs
        columns = self._training_columns(X, given or ())
        names, offset = list(columns), self._offset_name(list(columns))
        declared = inputs.feature_configs(owner, names, given, self.monotonicity, offset)
        if y is None:
            raise ValueError(f"{owner} requires y to be passed, but the target y is None.")
        inputs.refuse_label_column(owner, columns, y)
        learned: Learned = {"n_features_in_": len(names), "_names": names}
        learned |= {"feature_names_in_": np.array(own, object)} if own else {}
        learned |= self._learn_labels(y, sample_weight, declared)
        rows, kept = self._rows("", columns, y, sample_weight, learned, offset)
        if len(rows.labels) < 2:
            raise invalid("X", owner, "at least 2 rows", f"n_samples = {len(rows.labels)}")
        validation = None
        if X_val is not None or y_val is not None or sample_weight_val is not None:
            if X_val is None or y_val is None or self.cv is not None:
                raise ValueError(f"{owner} needs `X_val` and `y_val` together, and then no `cv`.")
            held = _columns_named(owner, X_val, names, bool(own))
            validation = self._rows("_val", held, y_val, sample_weight_val, learned, offset)[0]
        codes = None if groups is None else inputs.check_groups(owner, groups, len(kept))
        classes, folds = len(np.asarray(learned.get("classes_", ()))), None
        if self.cv is not None:
            labels = self._labels("y", y, learned)
            folds = inputs.check_folds(owner, self.cv, labels, codes, bool(classes), kept)
        seed = int(check_random_state(self.random_state).randint(2**30))
        seed = Distribution.resolve().on_chief(lambda: seed)
        codes = None if codes is None else codes[kept]
        loss = self._loss(classes)
        task = Task(rows, declared, loss, classes, offset, validation, folds, codes, seed)
        learned |= self._fit_config(task, config) if config else self._search(task)
        if "held_out_scores_" in learned:  # Rows without weight were never scored.
            scores = np.asarray(learned["held_out_scores_"])[np.cumsum(kept) - 1]
            learned["held_out_scores_"] = np.where(kept[:, None], scores, np.nan)
        self._keep(learned)
        return self

    @functools.cached_property
    def model_(self) -> keras.Model:
        """The Keras model, from raw columns to logits or predictions. It is built on first use."""
        check_is_fitted(self)
        return keras_model(self.fitted_)

    def model_inputs(self, X: Table) -> dict[str, Column]:
        """Returns the columns of `X` under the names by which `model_` knows them."""
        check_is_fitted(self)
        owner, was_named = type(self).__name__, hasattr(self, "feature_names_in_")
        columns = _columns_named(owner, X, self._names, was_named)
        if (offset := self._offset_name(self._names)) is not None:
            inputs.check_offset(owner, columns[offset])
        return columns

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the whole estimator to a `.keras` file, which its package's `load` reads."""
        check_is_fitted(self)
        storage.save(self, self._stored_model(), path)

    def __sklearn_is_fitted__(self) -> bool:
        return "fitted_" in vars(self)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in super().__getstate__().items() if name != "model_"}

    def _scores(self, X: Table) -> np.ndarray:
        """The `(rows, outputs)` scores before the link."""
        columns = self.model_inputs(X)
        return self.fitted_.scores(encode(self.fitted_.features, columns))

    def _keep(self, learned: Learned) -> None:
        """Replaces what an earlier fit learned."""
        for name in [name for name in vars(self) if name.endswith("_") and name[0] != "_"]:
            delattr(self, name)
        for name, value in learned.items():
            setattr(self, name, value)

    def _given_config(self) -> ModelConfig | None:
        owner = type(self).__name__
        check_choice("interactions", owner, self.interactions, INTERACTIONS)
        if self.max_steps is not None:
            check_integer("max_steps", owner, self.max_steps)
        if self.model_config is None:
            return None
        if not isinstance(self.model_config, ModelConfig) or self.feature_configs:
            allowed = "a model config of `lattice.configs`, given without `feature_configs`"
            raise invalid("model_config", owner, allowed, self.model_config)
        if self.interactions != "auto":
            raise invalid("interactions", owner, "'auto' beside `model_config`", self.interactions)
        return self.model_config.copy()

    def _training_columns(self, X: Table, given: Sequence[FeatureConfig]) -> dict[str, Column]:
        """Unnamed columns take the names of the configs if there is one each, else x0, x1, ..."""
        columns = read(inputs.as_table(X))
        if len(columns) > MAX_FEATURES:
            allowed = f"at most {MAX_FEATURES:,} columns wide"
            raise invalid("X", type(self).__name__, allowed, len(columns))
        if not column_names(X) and len(given) == len(columns):
            columns = read(list(columns.values()), [config.name for config in given])
        inputs.refuse_infinities(columns)
        return columns

    def _offset_name(self, names: Sequence[str]) -> str | None:
        if self.offset is None:
            return None
        return inputs.column_name("offset", type(self).__name__, self.offset, names)

    def _rows(
        self,
        suffix: str,
        columns: Mapping[str, Column],
        y: ArrayLike,
        sample_weight: ArrayLike | None,
        learned: Learned,
        offset: str | None,
    ) -> tuple[Rows, np.ndarray]:
        """The checked rows that have some weight, and a mask of them."""
        owner, labels = type(self).__name__, self._labels(f"y{suffix}", y, learned)
        check_consistent_length(range(len(next(iter(columns.values())))), labels)
        weights = inputs.check_weights(f"sample_weight{suffix}", owner, sample_weight, len(labels))
        if offset is not None:
            inputs.check_offset(owner, columns[offset][weights > 0])
        rows = self._adjusted(Rows(columns, labels, weights), learned, offset, bool(suffix))
        kept = rows.weights > 0
        return rows if kept.all() else rows.take(kept), kept

    @contextlib.contextmanager
    def _searching(self) -> Iterator[Callable[[str], None]]:
        """Yields the function that the search tells of each piece of work."""
        bar = progress_bar("fit", None, bool(self.verbose), delay=_PROGRESS_DELAY)
        with bar, one_blas_thread():

            def report(stage: str) -> None:
                bar.set_postfix_str(stage, refresh=False)
                bar.update()

            yield report

    def _stored_model(self) -> keras.Model:
        """The Keras model that `save` writes."""
        return keras_model(self.fitted_)

    def _restore(self, model: keras.Model) -> None:
        """Takes back what `_stored_model` gave."""
        self.fitted_, self.model_ = model.fitted(), model

    def _search(self, task: Task) -> Learned:
        with self._searching() as report:
            prepared = tables.prepare(task)
            fitted, scores = scaling.search(
                prepared, self.interactions, self.max_steps, task.seed, report
            )
        first, scores = slice(scores.shape[2]), np.clip(scores, *fitted.bounds)
        problem, judging = prepared.problem.take(first), prepared.splits.judging
        losses = problem.losses(scores)
        if problem.units == 1:
            trained = ~prepared.splits.left_out[-1, first]
            inputs.check_directions(fitted, problem.take(trained), scores[-1][:, trained])
        learned: Learned = {"fitted_": fitted}
        learned["validation_loss_"] = float(np.average(losses, weights=judging[:, first]))
        learned["validation_method_"] = validation_method(
            task, len(judging), prepared.splits.group_size > 1
        )
        if task.folds is not None:
            held_out = np.full(prepared.problem.labels.T.shape, np.nan)
            outputs = problem.outputs(scores)
            folds, rows = np.nonzero(judging[:, first])
            held_out[rows] = outputs[folds, rows]
            learned["held_out_scores_"] = held_out[prepared.positions]
        return learned

    def _fit_config(self, task: Task, config: ModelConfig) -> Learned:
        rate = check_number("learning_rate", type(self).__name__, self.learning_rate, 1e-12)
        config.feature_configs = list(task.configs)
        model, held_out = fit_config(task, config, self.max_steps, rate, bool(self.verbose))
        fitted = task.with_offset(dataclasses.replace(model.fitted(), link=task.loss.link))
        scores = fitted.scores(encode(fitted.features, held_out.columns))
        losses = task.loss(task.targets(held_out.labels).T, scores)[:, 0]
        learned: Learned = {"fitted_": fitted}
        learned["validation_loss_"] = float(np.average(losses, weights=held_out.weights))
        learned["validation_method_"] = validation_method(task, 1, False)
        is_whole = task.offset is None and task.loss.link is not Link.LOG and not task.classes
        return learned | {"model_": model} if is_whole else learned

    def _learn_labels(
        self, y: ArrayLike, sample_weight: ArrayLike | None, features: Sequence[FeatureConfig]
    ) -> Learned:
        """The attributes that the training labels bring."""
        return {}

    def _labels(self, argument: str, y: ArrayLike, learned: Learned) -> np.ndarray:
        """Checked `(rows,)` labels, as numbers."""
        return inputs.check_numbers(argument, type(self).__name__, y)

    def _adjusted(self, rows: Rows, learned: Learned, offset: str | None, judges: bool) -> Rows:
        """The rows with the labels and weights that the loss should see."""
        return rows

    def _loss(self, classes: int) -> PointwiseLoss:
        raise NotImplementedError


def _columns_named(
    owner: str, X: Table, names: Sequence[str], was_named: bool
) -> dict[str, Column]:
    """Reads a later table by name if it and the training table have names, else by position."""
    present = column_names(X)
    if present is None or not (was_named or set(names) <= set(present)):
        X = list(read(inputs.as_table(X)).values())
        if len(X) != len(names):
            raise ValueError(
                f"X has {len(X)} features, but {owner} is expecting {len(names)} features as input."
            )
        if was_named:
            warnings.warn(
                f"X does not have valid feature names, but {owner} was fitted with feature names. "
                "Its columns are read in the order of `feature_names_in_`.",
                stacklevel=5,
            )
    columns = read(X, names)
    inputs.refuse_infinities(columns)
    return columns


def validation_method(task: Task, splits: int, are_grouped: bool) -> str:
    """Returns where `validation_loss_` comes from, in words."""
    rows = f"{len(task.rows.labels):,} training rows"
    if task.validation is not None:
        return f"{len(task.validation.labels):,} validation rows, given beside the {rows}"
    how = "as `cv` gave them" if task.folds is not None else "drawn at random"
    if task.groups is not None:
        how += ", with `groups` given"
    elif are_grouped and task.folds is None:
        how += ", with rows that look related kept together"
    return f"the held-out rows of {splits} split{'s' * (splits > 1)} of the {rows}, {how}"


def keras_model(fitted: FittedModel) -> keras.Model:
    """Returns the Keras form of a model, in the least precision that keeps its outputs."""
    values = (t.curves[0].outputs if t.values is None else t.values for t in fitted.terms)
    dtype = dtype_for(abs(fitted.intercept).max(), max(map(np.ptp, values), default=1))
    return from_fitted(fitted, dtype=dtype if fitted.link is Link.IDENTITY else "float32")
