"""Checking the arguments of the scikit-learn estimators."""

from __future__ import annotations

import itertools
import logging
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import special
from sklearn import model_selection
from sklearn.utils import check_array, column_or_1d

from tf_energy._checks import brief, invalid
from tf_energy._tables import Column, Table, check_finite, column_names, read, read_column
from tf_energy.lattice.fitting.problem import Problem
from tf_energy.lattice.fitting.splits import Splits
from tf_energy.lattice.spec.feature_config import FeatureConfig
from tf_energy.lattice.spec.fitted import FittedModel

Direction: TypeAlias = str | int | Sequence[object] | None
Directions: TypeAlias = (
    Mapping[str, Direction] | Mapping[int, Direction] | Sequence[Direction] | None
)
Splitter: TypeAlias = (
    int | model_selection.BaseCrossValidator | Iterable[tuple[ArrayLike, ArrayLike]]
)

_logger = logging.getLogger(__name__)

MAX_SPLITS = 200
# A label that lies beyond the others by this many times their range is capped, or refused.
_FAR, _ABSURD = 5, 100
# Exposures would differ by a factor of ten million million.
_WIDEST_LOG_OFFSET = 30
# A trend against a rule: its z-score, and the share of the remaining variance that it explains.
_SURE, _LARGE = 6, 0.02


def as_table(X: Table) -> Table:
    """Returns `X` with a list read as rows, and an array checked as scikit-learn checks it."""
    if column_names(X) is not None or (isinstance(X, pd.DataFrame) and X.size):
        return X
    if isinstance(X, list) and any(isinstance(x, str) for x in np.array(X, object).flat):
        X = np.array(X, object)  # NumPy would turn the numbers beside text into text.
    matrix = check_array(X, dtype=None, ensure_all_finite=False, input_name="X")
    if matrix.dtype == object and any(isinstance(x, dict) for x in matrix[:1].flat):
        matrix.astype(float)  # Raises the TypeError that scikit-learn's checks expect.
    return matrix


def refuse_infinities(columns: Mapping[str, Column]) -> None:
    """An infinity is usually a division by zero upstream, not a very large value."""
    for name, column in columns.items():
        if column.values.dtype.kind == "f" and np.isinf(column.values).any():
            row = np.argmax(np.isinf(column.numbers()))
            got = float(column.numbers()[row])
            raise invalid(name, "X", f"finite or missing (see row {row})", got)


def column_name(argument: str, owner: str, key: object, names: Sequence[str]) -> str:
    """Returns the name of the column that a name or a position stands for."""
    if pd.api.types.is_list_like(key):
        raise invalid(argument, owner, "the name or position of a column of `X`", key)
    # Where the columns are labelled by numbers, a number is a label and not a position.
    if key in names or (all(name.isdecimal() for name in names) and str(key) in names):
        return str(key)
    has_positions = not all(map(str.isdecimal, names))
    if has_positions and isinstance(key, int | np.integer) and 0 <= key < len(names):
        return names[int(key)]
    raise invalid(argument, owner, f"about the columns {brief(names)}", key)


def feature_configs(
    owner: str,
    names: Sequence[str],
    given: Sequence[FeatureConfig] | None,
    monotonicity: Directions,
    offset: str | None,
) -> list[FeatureConfig]:
    """Returns a config for each feature: the given or a default one, plus `monotonicity`."""
    configs = {config.name: config.copy() for config in given or ()}
    if unknown := [name for name in configs if name not in names]:
        raise invalid("feature_configs", owner, f"about the columns {brief(names)}", unknown[0])
    rules: Iterable[tuple[object, Direction]] = ()
    if isinstance(monotonicity, Mapping | pd.Series):
        rules = monotonicity.items()
    elif monotonicity is not None:
        if np.isscalar(monotonicity) or len(monotonicity) != len(names):
            allowed = f"a dict by column, or one direction for each of the {len(names)} columns"
            raise invalid("monotonicity", owner, allowed, monotonicity)
        rules = zip(names, monotonicity, strict=True)
    for key, rule in rules:
        name = column_name("monotonicity", owner, key, names)
        config = configs.setdefault(name, FeatureConfig(name))
        wanted = FeatureConfig(name, monotonicity=rule).copy().monotonicity
        if config.monotonicity not in (None, 0, "none", wanted):
            allowed = f"{config.monotonicity!r} for {name!r}, as in its FeatureConfig"
            raise invalid("monotonicity", owner, allowed, rule)
        config.monotonicity = wanted
    if offset in configs and configs[offset].monotonicity not in (None, 0, "none"):
        raise invalid("offset", owner, "a column without rules: its slope is always 1", offset)
    others = {config.is_missing_name for config in configs.values()} - set(configs) | {offset}
    if others.issuperset(names):
        raise invalid("X", owner, "a table with at least one feature", list(names))
    return [configs.get(name) or FeatureConfig(name) for name in names if name not in others]


def check_classes(argument: str, owner: str, y: ArrayLike) -> np.ndarray:
    """Returns `(rows,)` class labels without gaps. Intervals, as `pd.cut` gives, become text."""
    labels = column_or_1d(np.asarray(y), warn=True)
    if labels.dtype.kind != "c" and (gaps := read_column(argument, labels).gaps()).any():
        raise invalid(argument, owner, f"free of NaN and gaps (see row {gaps.argmax()})", np.nan)
    if labels.dtype.kind == "f":
        check_finite(argument, owner, labels)
    return _plain_labels(labels)


def declared_order(y: ArrayLike) -> np.ndarray | None:
    """Returns the categories of an ordered Categorical or an Enum, from lowest to highest."""
    if isinstance(y, np.ndarray | list | tuple) or not hasattr(y, "__len__"):
        return None
    column = next(iter(read(y).values())) if hasattr(y, "columns") else read_column("y", y)
    return _plain_labels(column.values) if column.ordered else None


def _plain_labels(labels: np.ndarray) -> np.ndarray:
    if labels.dtype != object:
        return labels
    if pd.api.types.infer_dtype(labels) == "interval":
        return labels.astype(str).astype(object)
    # Nullable booleans and integers arrive as objects.
    return pd.Series(labels, dtype=object).infer_objects().to_numpy()


def check_groups(owner: str, groups: ArrayLike, rows: int) -> np.ndarray:
    """Returns a number for each row's group. A row with a gap for an id is on its own."""
    codes = read_column("groups", groups).factorized()[1].astype(int)
    if len(codes) != rows:
        raise invalid("groups", owner, f"one id for each of the {rows} rows", len(codes))
    codes = np.where(codes < 0, codes.max() + 1 + np.arange(rows), codes)
    if not np.ptp(codes):
        raise invalid("groups", owner, "at least two different ids", groups)
    return codes


def check_offset(owner: str, column: Column) -> None:
    """Refuses an offset with a gap, which nothing could stand in for."""
    if column.kind != "number" or column.gaps().any():
        where = f"see row {column.gaps().argmax()}; " if column.gaps().any() else ""
        allowed = f"a column of numbers without gaps ({where}under a log link, the log of exposure)"
        raise invalid("offset", owner, allowed, column.name)


def check_log_offset(owner: str, column: Column, labels: np.ndarray, weights: np.ndarray) -> None:
    """Catches an exposure that was given in place of its logarithm."""
    offsets = column.numbers().astype(float)[weights > 0]
    if (span := np.ptp(offsets)) > _WIDEST_LOG_OFFSET:
        allowed = f"the logarithm of the exposure, but it spans {span:g}"
        raise invalid("offset", owner, allowed, column.name)
    if not 0 < offsets.min() < offsets.max() / 5:
        return
    # Under each reading, the log of each row's share of the expected total.
    weights, totals = weights[weights > 0], (weights * labels)[weights > 0]
    as_given, as_exposure = (
        each - special.logsumexp(each, b=weights) for each in (offsets, np.log(offsets))
    )
    gains = totals * (as_exposure - as_given)
    if gains.sum() > 3 * np.linalg.norm(gains):
        warnings.warn(
            f"`offset` of {owner} must be the logarithm of the exposure, but {column.name!r} "
            "looks like the exposure itself: it is always positive, and its logarithm fits the "
            "labels far better. If so, pass a column that holds `np.log` of it.",
            stacklevel=5,
        )


def check_directions(fitted: FittedModel, problem: Problem, scores: np.ndarray) -> None:
    """Logs each monotone feature along which the labels clearly go the other way.

    It is no Python warning, since a rule may be meant to overrule the data.

    Args:
        fitted: A model with one score.
        problem: Some of its training rows.
        scores: Their `(1, rows)` scores.
    """
    gradient, curvature = problem.derivatives(scores)
    noise = problem.dispersion(gradient, curvature)
    (gradient,), (curvature,) = gradient * problem.weights, curvature * problem.weights
    for column, feature in enumerate(fitted.features):
        if not feature.monotone or feature.categorical:
            continue
        (places,) = fitted.calibrate([problem.numberings[column]], problem.encoded)
        known = places <= (last := len(feature.keypoints) - 1)
        along = known * (places - np.average(places, weights=known * curvature + 1e-300))
        pull = feature.direction * gradient @ along
        if not pull > _SURE * np.linalg.norm(gradient * along):
            continue
        slope = pull / (curvature @ along**2)
        rise = sum(np.ptp(t.curves[0].outputs) for t in fitted.terms if t.features == (column,))
        if slope * last > 2 * rise and slope * pull > _LARGE * noise * problem.rows:
            _logger.warning(
                "The rule lets %s only %s with %r, but in the training rows it clearly %s. "
                "The model obeys the rule. Check its direction.",
                "the probability of the last class" if problem.has_classes else "the prediction",
                "rise" if feature.direction > 0 else "fall",
                feature.name,
                "falls" if feature.direction > 0 else "rises",
            )


def refuse_label_column(owner: str, columns: Mapping[str, Column], y: ArrayLike) -> None:
    """Refuses a table that still holds the column that `y` was taken from."""
    if isinstance(y, str):
        raise invalid("y", owner, "the labels themselves, such as `table[name]`", y)
    name = getattr(y, "name", None)
    if isinstance(name, str) and name in columns:
        (values, codes), (labels, label_codes) = (
            column.factorized() for column in (columns[name], read_column(name, y))
        )
        if np.array_equal(codes, label_codes) and np.array_equal(values, labels):
            raise invalid("X", owner, "a table without the label's own column", name)


def check_folds(
    owner: str,
    cv: Splitter,
    labels: np.ndarray,
    groups: np.ndarray | None,
    has_classes: bool,
    kept: np.ndarray,
) -> Splits:
    """Returns the user's folds of the `kept` rows, with equal weights."""
    if isinstance(cv, int | np.integer) and groups is not None:
        kind = model_selection.StratifiedGroupKFold if has_classes else model_selection.GroupKFold
        cv = kind(cv)
    splitter = model_selection.check_cv(cv, labels, classifier=has_classes)
    rows = np.arange(len(labels))
    drawn = itertools.islice(splitter.split(rows[:, None], labels, groups), MAX_SPLITS + 1)
    if len(folds := list(drawn)) > MAX_SPLITS:
        raise invalid("cv", owner, f"at most {MAX_SPLITS} splits", cv)
    marks = np.zeros((2, len(folds), len(rows)), bool)
    for fold, (train, test) in enumerate(folds):
        marks[0, fold, train] = marks[1, fold, test] = True
    trains, validates = marks = marks.compress(kept, axis=2)
    if not folds or not marks.any(axis=2).all() or (trains & validates).any():
        raise invalid("cv", owner, "splits into two non-empty sets of rows that do not overlap", cv)
    return Splits(~trains, validates.astype(float))


def without_stray_labels(
    owner: str, labels: np.ndarray, weights: np.ndarray, expected: np.ndarray | float
) -> np.ndarray:
    """Caps up to three labels that lie far beyond all others, and refuses absurd ones.

    Under a loss whose minimum is a mean, one mistyped label would outweigh the whole table. What
    counts is the distance from `expected`, and less so in a row of little weight.
    """
    kept, labels = weights > 0, labels.copy()
    shares = np.minimum(1, weights / np.median(weights[kept]))
    for sign in (1, -1) if kept.sum() >= 20 else ():
        pulls = np.where(kept, sign * shares * (labels - expected), np.nan)
        values, counts = np.unique(pulls[kept], return_counts=True)
        above = np.cumsum(counts[::-1])[::-1]
        # A few rows of any values, or more with the same one, such as a code for "unknown".
        at = np.flatnonzero((above <= 3) | (above == counts) & (above <= kept.sum() / 10))
        at = at[at >= 3]
        ranges = values[at - 1] - np.quantile(pulls[kept], 0.02, method="higher")
        jumps = (values[at] - values[at - 1]) / np.where(ranges > 0, ranges, np.inf)
        if not len(far := np.flatnonzero(jumps > np.where(above[at] <= 3, _FAR, _ABSURD))):
            continue
        last = values[at[far[0]] - 1]
        strays, advice = pulls > last, 'correct it, or use `loss="absolute_error"`'
        row = int(np.nanargmax(pulls))
        if jumps.max() > _ABSURD:
            allowed = f"free of labels far beyond all others (see row {row}: {advice})"
            raise invalid("y", owner, allowed, float(labels[row]))
        given = labels[row]
        labels[strays] -= sign * (pulls[strays] - last - ranges[far[0]]) / shares[strays]
        warnings.warn(
            f"The label {given:g} in row {row} lies far beyond all others, so {owner} counts it "
            f"as {labels[row]:g}: {advice}.",
            stacklevel=5,
        )
    return labels
