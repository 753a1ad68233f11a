"""Explanations for a model review, for premade models and all lattice estimators.

All are on the scale of the score, before any link: the log-odds of one class, its logit less the
mean logit if there are more than two, or the prediction (its logarithm under a log link). They
change features in real rows and average over those rows, so they show what the model does, not what
the data say. The order of the rows never matters.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import numbers
import weakref
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
from scipy import special

from tf_energy._checks import best_of_search, check_choice, check_integer, invalid
from tf_energy._losses import Link
from tf_energy._tables import Category, Column, Table, canonical, read
from tf_energy.lattice.spec.features import Feature, encode
from tf_energy.lattice.spec.fitted import FittedModel, fitted_of
from tf_energy.lattice.spec.moments import Moments, is_multilinear
from tf_energy.lattice.spec.shapes import close_order

BASELINE = "(baseline)"
_MAX_CATEGORIES = 15
_IMPORTANCE_ROWS = 2048
# For a model that is not multilinear: the most mixed rows to score for each explained row, and the
# rows that stand for a table.
_MAX_MIXTURES = 2**15
_STAND_INS = 256
# So many values of terms a row are worth computing even if bounds will probably clip no mixture.
_QUICK_TERMS = 2**21
_NUMBERS_PER_CALL = 2**22


def contributions(
    model: object,
    rows: Table,
    background: Table,
    *,
    output: Category | None = None,
    samples: int = 64,
) -> pd.DataFrame:
    """Returns each feature's share of each row's score. A row's entries add up to that score.

    These are exact interventional Shapley values against the whole background: starting from a
    background row, features take the explained row's values one at a time, and each is credited
    with the change, averaged over all orders and all background rows.

    Args:
        model: A premade model or a fitted estimator.
        rows: The table to explain.
        background: The rows to compare with, such as the training table.
        output: A class's label, or as an int, its position in `classes_` or among several outputs.
            By default the class that the rules and the certificate speak of, or the last output.
        samples: Only for a model with simplex interpolation, output calibration or a lattice on
            over 13 features, and a background too large to mix in every way: how many of its rows
            to start from. The entries then still add up, from the true baseline.

    Returns:
        A column for each feature, then `"(baseline)"`, the mean score on the background. The name
        of the columns says what the score is.

    >>> from tf_energy import lattice
    >>> table = {"rooms": [1, 2, 3], "age": [30, 10, 20]}
    >>> config = lattice.configs.CalibratedLinearConfig()
    >>> model = lattice.premade.from_data(config, table, [2, 4, 6])
    >>> contributions(model, table, background=table).round(2).iloc[0].tolist()
    [-1.0, 1.0, 4.0]
    """
    score = _Score(model, output)
    check_integer("samples", "contributions", samples)
    shares = score.against(background).shapley(score.encode(rows), score.weights, samples)
    return pd.DataFrame(shares, _index(rows), pd.Index([*score.names, BASELINE], name=score.name))


def reasons(
    model: object,
    X: Table,
    background: Table,
    top: int = 4,
    *,
    output: Category | None = None,
    adverse: str = "high",
) -> pd.DataFrame:
    """Returns the features that count most against each row, with their values.

    Args:
        model: A premade model or a fitted estimator.
        X: The table to explain.
        background: The rows to compare with, such as the accepted applicants.
        top: The most reasons a row.
        output: As in `contributions`.
        adverse: Whether a `"high"` or a `"low"` score is the bad outcome.

    Returns:
        A row for each of `X`, with the columns `reason_1`, `value_1`, `contribution_1`, `reason_2`
        and so on: a feature's name, its value in `X`, and its share of the score. They are missing
        where a row has fewer adverse features. The name of the columns says what the score is.
    """
    check_integer("top", "reasons", top)
    sign = 1 if check_choice("adverse", "reasons", adverse, ("high", "low")) == "high" else -1
    score = _Score(model, output)
    columns = read(score.inputs(X), score.names)
    encoded = encode(score.fitted.features, columns)
    shares = score.against(background).shapley(encoded, score.weights)[:, :-1]
    values = np.column_stack([_shown(column) for column in columns.values()])
    # Rounding leaves a trace where the true share is zero.
    is_adverse = sign * shares > 1e-6 * abs(shares).max(axis=1, keepdims=True, initial=1e-6)
    ranked, rows = np.argsort(-sign * shares, kind="stable"), np.arange(len(shares))
    table: dict[str, np.ndarray] = {}
    for rank, chosen in enumerate(ranked.T[:top], 1):
        kept = is_adverse[rows, chosen]
        table[f"reason_{rank}"] = np.array([*score.names, None])[np.where(kept, chosen, -1)]
        table[f"value_{rank}"] = np.where(kept, values[rows, chosen], np.nan)
        table[f"contribution_{rank}"] = np.where(kept, shares[rows, chosen], np.nan)
    return pd.DataFrame(table, _index(X)).rename_axis(columns=score.name)


def importance(model: object, table: Table, *, output: Category | None = None) -> pd.Series:
    """Returns how far each feature moves the score from row to row, largest first.

    It is the mean absolute deviation of the feature's contributions against the whole table, on
    up to 2,048 of its rows. The arguments are those of `contributions`.
    """
    score = _Score(model, output)
    background = score.against(table)
    if background.moments:
        rows = _spread(background.rows, _IMPORTANCE_ROWS)
        shares = background.shapley(rows, score.weights)
    else:
        samples = max(4, min(32, 1024 // len(score.names)))
        shares = background.sampled(_spread(background.rows, 128), score.weights, samples)
    shares = shares[:, : len(score.names)]
    sizes = pd.Series(abs(shares - shares.mean(axis=0)).mean(axis=0), score.names, name=score.name)
    return sizes.sort_values(ascending=False, kind="stable")


def partial_dependence(
    model: object,
    table: Table,
    features: str | Sequence[str],
    *,
    output: Category | None = None,
    points: int = 100,
) -> pd.Series:
    """Returns the mean score as one or two features take each value, indexed by those values.

    Args:
        model: A premade model or a fitted estimator.
        table: The rows to average over: all of them, or 256 for a model that is not multilinear.
        features: One name, or several.
        output: As in `contributions`.
        points: The most values of a number. They are quantiles of its distinct values. Of the
            categories, the 15 commonest are shown.
    """
    score = _Score(model, output)
    names = [features] if isinstance(features, str) else list(features)
    fixed = [score.names.index(check_choice("features", "explain", n, score.names)) for n in names]
    check_integer("points", "partial_dependence", points)
    background = score.against(table)
    grids = [_grid(score.fitted.features[at], background.rows[:, at], points) for at in fixed]
    rows = np.tile(background.rows[0], (math.prod(len(values) for values, _ in grids), 1))
    combinations = itertools.product(*(values for values, _ in grids))
    rows[:, fixed] = np.reshape(list(combinations), (-1, len(fixed)))
    index = pd.MultiIndex.from_product([labels for _, labels in grids], names=names)
    means = background.with_values(rows, fixed, score.weights)
    return pd.Series(means, index if len(names) > 1 else index.get_level_values(0), name=score.name)


class _Score:
    """One output of a model.

    Attributes:
        name: What it is, in words.
        weights: `(units,)`: it is this sum of the model's units.
    """

    def __init__(self, model: object, output: Category | None) -> None:
        self.fitted = fitted = fitted_of("explain", model)
        self.names = [feature.name for feature in fitted.features]
        model = best_of_search("explain", model)
        self.inputs: Callable[[Table], Table] = getattr(model, "model_inputs", lambda table: table)
        units, classes = len(fitted.intercept), list(fitted.classes)
        picks = np.tri(units + 1, units, -1) if fitted.ordered else np.eye(units)
        if fitted.link is Link.SOFTMAX:  # Logits say something only beside one another.
            picks -= picks.mean(axis=0)
        elif classes:
            picks = np.r_[-picks, picks]
        place = _place(output, classes, getattr(model, "classes_", classes), len(picks))
        self.weights = picks[place]
        if classes and fitted.link is not Link.SOFTMAX:
            self.name = f"log-odds of {classes[place]}"
        elif classes:
            self.name = f"logit of {classes[place]}"
        else:
            self.name = "log of the prediction" if fitted.link is Link.LOG else "output"
            self.name += f" {place}" * (len(picks) > 1)

    def encode(self, table: Table) -> np.ndarray:
        return encode(self.fitted.features, self.inputs(table))

    def against(self, table: Table) -> _Background:
        """Reads a background, unless it is the last that this model has read."""
        rows = np.ascontiguousarray(self.encode(table))
        if not len(rows):
            raise invalid("background", "explain", "at least one row", 0)
        # Sorted by a hash, the rows have one order, and any stretch of them is a fair sample.
        rows[np.isnan(rows)] = np.nan
        rows = rows[np.argsort(pd.util.hash_pandas_object(pd.DataFrame(rows), index=False).values)]
        last = _LAST_BACKGROUND.get(self.fitted)
        if last is None or last.rows.tobytes() != rows.tobytes():
            last = _LAST_BACKGROUND[self.fitted] = _Background(self.fitted, rows)
        return last


class _Background:
    """A model's means over some encoded rows.

    Attributes:
        moments: The exact means of the model's terms, if it is their sum.
    """

    def __init__(self, fitted: FittedModel, rows: np.ndarray) -> None:
        # Encoding has applied the flags of gaps, so a gap is credited to its own feature.
        features = tuple(dataclasses.replace(f, missing_flag=None) for f in fitted.features)
        self._model = dataclasses.replace(fitted, features=features, ordered=False)
        self.rows, self.moments = rows, None
        if not fitted.output_curves and all(map(is_multilinear, fitted.terms)):
            self.moments = Moments(features, fitted.terms, rows)

    def shapley(self, rows: np.ndarray, weights: np.ndarray, samples: int = 64) -> np.ndarray:
        """Returns `(rows, features + 1)`: each feature's share, then the baseline."""
        mixtures = len(self.rows) << rows.shape[1]
        is_small = mixtures <= _MAX_MIXTURES
        is_quick = mixtures * len(self._model.terms) <= _QUICK_TERMS
        if self.moments and not (is_small and self._may_clip and (is_quick or self._is_clipped)):
            shares = self.moments.shapley(rows, weights)
            baseline = self.moments.mean(weights) + self._model.intercept @ weights
            if (offset := self._model.offset) is not None:
                mean = self.rows[:, offset].mean()
                shares[:, offset] += (rows[:, offset] - mean) * weights.sum()
                baseline += mean * weights.sum()
            if not self._may_clip:
                return np.c_[shares, np.full(len(rows), baseline)]
        elif is_small:
            shares = self._enumerated(rows, weights)
        else:
            shares = self.sampled(rows, weights, samples)
        # What clipping or sampling leaves unexplained is shared in proportion.
        baseline = self._scores.mean(axis=0) @ weights
        left = self._score(rows, weights) - baseline - shares.sum(axis=1)
        totals = abs(shares).sum(axis=1)
        shares += abs(shares) * (left / np.where(totals > 0, totals, 1))[:, None]
        return np.c_[shares, np.full(len(rows), baseline)]

    def with_values(self, rows: np.ndarray, fixed: list[int], weights: np.ndarray) -> np.ndarray:
        """Returns the `(rows,)` mean scores of the background with each row's `fixed` features."""
        if self.moments and not self._is_clipped:
            means = self.moments.with_values(rows, fixed, weights) + self._model.intercept @ weights
            if (offset := self._model.offset) is not None:
                column = rows[:, offset] if offset in fixed else self.rows[:, offset].mean()
                means += column * weights.sum()
            return means
        taken = np.isin(np.arange(rows.shape[1]), fixed)
        return self._mixed(rows, taken, self._stand_ins(_STAND_INS, weights), weights).mean(axis=1)

    def sampled(self, rows: np.ndarray, weights: np.ndarray, samples: int) -> np.ndarray:
        """Returns the mean changes on walks from some background rows, in two opposite orders."""
        count, starts = rows.shape[1], self._stand_ins(samples, weights)
        turns = np.random.default_rng(0).permuted(np.tile(range(count), (len(starts), 1)), axis=1)
        totals = np.zeros(rows.shape)
        for start, turn in zip(np.r_[starts, starts], np.r_[turns, count - 1 - turns], strict=True):
            walks = self._mixed(rows, turn < np.arange(count + 1)[:, None], start, weights)
            totals += np.diff(walks)[:, turn]
        return totals / (2 * len(starts))

    def _enumerated(self, rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The Shapley values by their definition."""
        count = rows.shape[1]
        taken = (np.arange(2**count)[:, None] >> np.arange(count)) & 1
        others = taken.sum(axis=1, keepdims=True) - taken
        effects = (2 * taken - 1) * special.beta(others + 1, count - others)
        means = [self._mixed(r[None], taken[:, None], self.rows, weights).mean(-1) for r in rows]
        return np.reshape(means, (len(rows), len(taken))) @ effects

    def _mixed(
        self, rows: np.ndarray, taken: np.ndarray, others: np.ndarray, weights: np.ndarray
    ) -> np.ndarray:
        """The `(rows, ...)` scores of `np.where(taken, row, others)`."""
        shape = np.broadcast_shapes(taken.shape, others.shape)
        chunks = np.array_split(rows, 1 + len(rows) * math.prod(shape) // _NUMBERS_PER_CALL)
        scores = [
            self._score(
                np.where(taken, np.expand_dims(chunk, tuple(range(1, len(shape)))), others), weights
            )
            for chunk in chunks
        ]
        return np.concatenate(scores)

    def _score(self, rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
        flat = rows.reshape(-1, rows.shape[-1])
        return (self._model.scores(flat) @ weights).reshape(rows.shape[:-1])

    def _stand_ins(self, count: int, weights: np.ndarray) -> np.ndarray:
        """Rows at evenly spaced quantiles of the score."""
        return _spread(self.rows[np.argsort(self._scores @ weights, kind="stable")], count)

    @functools.cached_property
    def _scores(self) -> np.ndarray:
        return self._model.scores(self.rows)

    @functools.cached_property
    def _may_clip(self) -> bool:
        """Whether the extremes of the terms add up to more than the bounds allow."""
        low, high = self._model.bounds
        if math.isinf(low) and math.isinf(high):
            return False
        ends = np.c_[self._model.intercept, self._model.intercept]
        for term in self._model.terms:
            curve, grid = term.curves[0], term.values
            values = np.append(curve.outputs, curve.missing) if grid is None else np.asarray(grid)
            ends[term.unit] += values.min(), values.max()
        rounding = 1e-6 * abs(ends).max()
        return bool(ends.min() < low - rounding or ends.max() > high + rounding)

    @functools.cached_property
    def _is_clipped(self) -> bool:
        """Whether the bounds change a score of the background by more than rounding."""
        if not self._may_clip:
            return False
        free = dataclasses.replace(self._model, bounds=(-math.inf, math.inf)).scores(self.rows)
        return not np.allclose(free, self._scores, rtol=0, atol=1e-5 * abs(free).max())


_LAST_BACKGROUND: weakref.WeakKeyDictionary[FittedModel, _Background] = weakref.WeakKeyDictionary()


def _place(
    output: Category | None, classes: list[Category], listed: Sequence[Category], count: int
) -> int:
    """The position of an output among a fitted model's, whose `classes` users see as `listed`."""
    if output is None:
        return count - 1
    is_position = isinstance(output, numbers.Integral) and not isinstance(output, bool)
    if is_position and -count <= (position := int(output)) < count:
        if not classes:
            return position % count
        output = listed[position]
    labels = list(map(canonical, classes))
    if canonical(output) not in labels:
        allowed = f"a position below {count}" + f", or one of {classes}" * bool(classes)
        raise invalid("output", "explain", allowed, output)
    return labels.index(canonical(output))


def _spread(rows: np.ndarray, count: int) -> np.ndarray:
    """Up to `count` evenly spaced rows."""
    count = min(count, len(rows))
    return rows[((np.arange(count) + 0.5) * len(rows) / count).astype(int)]


def _index(table: Table) -> pd.Index | None:
    return table.index if isinstance(table, pd.DataFrame) else None


def _shown(column: Column) -> np.ndarray:
    """A column's rows as objects that print as the user wrote them."""
    series = pd.Series(np.asarray(column))
    return (series.dt.tz_localize("UTC") if column.kind == "zoned time" else series).to_numpy(
        object
    )


def _grid(feature: Feature, column: np.ndarray, points: int) -> tuple[np.ndarray, pd.Index]:
    """Encoded values of a feature that occur in a column, and their labels."""
    present = column[np.isfinite(column) & ~np.isin(column, feature.special_values)]
    present = present if len(present) else feature.keypoints
    if feature.categorical:
        codes, counts = np.unique(present.astype(int), return_counts=True)
        codes = codes[np.argsort(-counts, kind="stable")[:_MAX_CATEGORIES]]
        pairs = close_order("monotonicity", feature.name, feature.pairs)
        below = np.bincount(pairs[:, 1], minlength=len(feature.keypoints))
        codes = codes[np.lexsort((codes, below[codes]))]
        names = [*feature.vocabulary, *range(len(feature.vocabulary), len(feature.keypoints))]
        return codes, pd.Index([str(names[code]) for code in codes])
    values = np.unique(np.quantile(np.unique(present), np.linspace(0, 1, points), method="nearest"))
    if feature.kind in ("time", "zoned time"):
        return values, pd.to_datetime(values, unit="s", utc=feature.kind == "zoned time")
    return values, pd.to_timedelta(values, "s") if feature.kind == "duration" else pd.Index(values)
