"""From a user's checked table to what the search takes: features, distinct rows and folds."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Mapping, Sequence

import numpy as np

from tf_energy._checks import invalid
from tf_energy._losses import PointwiseLoss
from tf_energy._tables import Category, Column
from tf_energy.lattice.fitting import copies
from tf_energy.lattice.fitting.bases import choose_keypoints
from tf_energy.lattice.fitting.problem import Problem
from tf_energy.lattice.fitting.splits import Splits, find_groups, group_size
from tf_energy.lattice.spec.analysis import resolve_configs
from tf_energy.lattice.spec.feature_config import FeatureConfig
from tf_energy.lattice.spec.features import (
    Feature,
    encode,
    is_categorical,
    parse_features,
    special_codes,
)
from tf_energy.lattice.spec.fitted import FittedModel
from tf_energy.lattice.spec.relations import Relations

# Rarer categories share the output for unseen ones.
MAX_CATEGORIES = 2000


@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    """Checked columns with their `(rows,)` labels or class numbers, and positive weights."""

    columns: Mapping[str, Column]
    labels: np.ndarray
    weights: np.ndarray

    def take(self, rows: np.ndarray) -> Rows:
        """Returns some of the rows."""
        columns = {name: column[rows] for name, column in self.columns.items()}
        return Rows(columns, self.labels[rows], self.weights[rows])

    def offsets(self, column: str | None) -> np.ndarray:
        """Returns the numbers in the offset's column, or zeros if there is none."""
        if column is None:
            return np.zeros(len(self.labels))
        return self.columns[column].numbers().astype(float)


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    """What an estimator was asked to fit.

    Attributes:
        rows: The training rows.
        configs: The features as declared, less the offset.
        loss: What to minimize.
        classes: How many there are; 0 for a regression.
        offset: The column that is added to the score.
        validation: Rows that only judge.
        folds: Those that the user gave.
        groups: `(rows,)` numbers that are equal for related rows.
        seed: Seeds all choices.
    """

    rows: Rows
    configs: Sequence[FeatureConfig]
    loss: PointwiseLoss
    classes: int
    offset: str | None
    validation: Rows | None
    folds: Splits | None
    groups: np.ndarray | None
    seed: int

    def targets(self, labels: np.ndarray) -> np.ndarray:
        """Returns `(outputs, rows)` labels, which are one-hot for more than two classes."""
        return np.eye(self.classes)[:, labels] if self.classes > 2 else labels[None].astype(float)

    def with_offset(self, model: FittedModel) -> FittedModel:
        """Returns a model with the offset column after its features."""
        if self.offset is None:
            return model
        ends = np.quantile(self.rows.offsets(self.offset), [0, 1]) + np.array([0, 1])
        features = (*model.features, Feature(self.offset, ends))
        return dataclasses.replace(model, features=features, offset=len(model.features))

    def validation_method(self, splits: Splits | None = None) -> str:
        """Returns in words the validation rows: those of `splits`, or else of a single split."""
        rows = f"{len(self.rows.labels):,} training rows"
        count = len(splits.validation) if splits else 1
        if self.validation:
            return f"{len(self.validation.labels):,} validation rows, given beside the {rows}"
        how = "as `cv` gave them" if self.folds else "drawn at random"
        if self.groups is not None:
            how += ", with `groups` given"
        elif splits and splits.group_size > 1:
            how += ", with rows that look related kept together"
        return f"the held-out rows of {count} split{'s' * (count > 1)} of the {rows}, {how}"


@dataclasses.dataclass(frozen=True, eq=False)
class Prepared:
    """A task in the form that the search takes.

    Attributes:
        problem: The distinct rows, shuffled, with labels in the user's units.
        splits: Their folds.
        positions: For each of the task's training rows, where it or a copy of it is.
        fixed: The features whose keypoints the user chose.
        is_time_ordered: Whether no fold may learn anything from the rows that it leaves out.
    """

    problem: Problem
    splits: Splits
    positions: np.ndarray
    fixed: frozenset[int]
    is_time_ordered: bool

    def fold(self, index: int, among: int | None = None) -> Prepared:
        """Returns one fold as a task of its own, in which the held-out rows only validate.

        Its `positions` are those of its rows in this task, all `among` the first so many.
        """
        left_out, validation = self.splits.left_out[index], self.splits.validation[index]
        rows = np.flatnonzero((~left_out | (validation > 0))[:among])
        problem = dataclasses.replace(self.problem, weights=self.problem.weights * ~left_out)
        splits = dataclasses.replace(
            self.splits, left_out=left_out[None], validation=validation[None]
        )
        return Prepared(problem.take(rows), splits.take(rows), rows, self.fixed, False)

    def relabelled(self, labels: np.ndarray, loss: PointwiseLoss) -> Prepared:
        """Returns the same rows and folds with other `(outputs, rows)` labels and another loss."""
        problem = dataclasses.replace(self.problem, labels=labels, loss=loss)
        return dataclasses.replace(self, problem=problem)


def prepare(task: Task, prefers_groups: bool = False) -> Prepared:
    """Chooses keypoints and categories, merges copies of rows, and draws the folds.

    `prefers_groups` is that of `find_groups`.
    """
    configs = resolve_configs(task.configs, task.rows.columns, task.rows.weights)
    features = _outline(task, configs).features
    rows, encoded = _merged(task, encode(features, task.rows.columns))
    fixed = frozenset(c for c, config in enumerate(task.configs) if _sets_keypoints(config))
    for column, (config, declared) in enumerate(zip(configs, task.configs, strict=True)):
        feature, values = features[column], encoded[:, column]
        if feature.categorical:
            if not (is_categorical(declared) or feature.pairs or special_codes(config)):
                config.vocabulary_list, encoded[:, column] = _common_categories(feature, values)
        elif column not in fixed:
            ordinary = values[feature.is_ordinary(values)]
            config.pwl_calibration_input_keypoints = choose_keypoints(ordinary, feature).tolist()
    outline = _outline(task, configs)
    # The rounding makes them the same however they were added up.
    weights = (rows.weights / rows.weights.mean()).astype(np.float32).astype(float)
    offsets = np.zeros(len(weights)) if outline.offset is None else encoded[:, outline.offset]
    problem = Problem(outline, encoded, rows.labels, weights, offsets, task.loss)
    groups, positions = None if task.groups is None else task.groups[rows.origins], rows.positions
    if task.validation:
        problem, validation, order = _with_validation(problem, task, task.validation)
        splits = Splits(validation > 0, validation, group_size(groups))
        positions = np.argsort(order)[positions]
    elif task.folds:
        given = task.folds.take(rows.origins)
        validated = given.validation.any(axis=1)  # Not if its rows are all copies of training rows.
        validation = given.validation[validated] * weights
        splits = Splits(given.left_out[validated], validation, group_size(groups))
        if given.left_out.all(axis=1).any() or not validated.any():
            raise invalid("cv", "the estimator", "splits whose sides are not copies", "copies")
    else:
        if groups is None and not rows.are_dealt:
            groups = find_groups(encoded, rows.labels, prefers_groups)
        splits = Splits.drawn(rows.labels, weights, groups, problem.units)
    return Prepared(
        problem, splits, positions, fixed, bool(task.folds and task.folds.are_time_ordered)
    )


def _merged(task: Task, encoded: np.ndarray) -> tuple[copies.Merged, np.ndarray]:
    """The rows that stand for the training rows, and their part of `encoded`."""
    rows = task.rows
    keys = [rows.labels] if task.groups is None else [rows.labels, task.groups]
    origins, weights, positions = copies.merge_copies(encoded, keys, rows.weights, task.seed)
    merged = copies.Merged(origins, task.targets(rows.labels[origins]), weights, positions)
    if task.classes and not task.folds and np.ptp(weights):
        merged = copies.merge_cells(merged, encoded[origins], task.classes, task.seed)
    return merged, encoded.T.take(merged.origins, 1).T


def _with_validation(
    problem: Problem, task: Task, held: Rows
) -> tuple[Problem, np.ndarray, np.ndarray]:
    """The problem with rows that only judge, their `(1, rows)` weights, and the rows' new order."""
    encoded, labels = encode(problem.outline.features, held.columns), task.targets(held.labels)
    if (share := copies.share_of_copies(problem.encoded, problem.labels, encoded, labels)) > 0.5:
        warnings.warn(
            f"{share:.0%} of the rows of `X_val` are training rows too, so the model will overfit "
            "and `validation_loss_` will be too low. Pass other rows, or no `X_val`.",
            stacklevel=5,
        )
    # They are spread evenly, so that the first rows of a large table have their share.
    places = [np.linspace(0, 1, len(each)) for each in (problem.weights, held.weights)]
    places[1] = np.random.default_rng(task.seed).permutation(places[1])
    order = np.argsort(np.concatenate(places), kind="stable")
    both = dataclasses.replace(
        problem,
        encoded=np.r_[problem.encoded, encoded],
        labels=np.c_[problem.labels, labels],
        weights=np.r_[problem.weights, 0 * held.weights],
        offsets=np.r_[problem.offsets, held.offsets(task.offset)],
    )
    return both.take(order), np.r_[0 * problem.weights, held.weights][None, order], order


def _outline(task: Task, configs: Sequence[FeatureConfig]) -> FittedModel:
    """The model without any terms: its features, rules and link."""
    features = parse_features("the model", configs)
    relations = Relations.parse(configs, features)
    # Clamps, and calibrators that rise without a rule, matter only in front of a premade lattice.
    trusted = {conditional for _, conditional, _ in relations.edgeworth + relations.trapezoid}
    features = [
        dataclasses.replace(
            feature,
            direction=feature.direction * (feature.monotone or column in trusted),
            clamps=(False, False),
            learned_keypoints=False,
        )
        for column, feature in enumerate(features)
    ]
    ordered = task.classes > 2 and any(feature.has_rule for feature in features)
    intercept = np.zeros(task.classes - ordered if task.classes > 2 else 1)
    outline = FittedModel(
        tuple(features), (), intercept, link=task.loss.link, ordered=ordered, relations=relations
    )
    return task.with_offset(outline)


def _sets_keypoints(config: FeatureConfig) -> bool:
    default = FeatureConfig(config.name)
    options = ("pwl_calibration_num_keypoints", "pwl_calibration_input_keypoints")
    return any(not np.array_equal(getattr(config, o), getattr(default, o)) for o in options)


def _common_categories(feature: Feature, values: np.ndarray) -> tuple[list[Category], np.ndarray]:
    """The vocabulary without its rare categories, and the codes in it of encoded `values`."""
    codes = np.nan_to_num(values, nan=-1).astype(int)
    counts = np.bincount(codes + 1, minlength=len(feature.vocabulary) + 1)[1:]
    commonest = np.argsort(-counts, kind="stable")[:MAX_CATEGORIES]
    kept = np.sort(commonest[: max(1, (counts > 1).sum())])
    renumbered = np.full(len(counts) + 1, np.nan)
    renumbered[kept] = np.arange(len(kept))
    return [feature.vocabulary[code] for code in kept], renumbered[codes]
