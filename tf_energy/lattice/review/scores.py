"""One output of a fitted model, and its means over a background."""

from __future__ import annotations

import dataclasses
import functools
import math
import numbers
import weakref
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
from scipy import special

from tf_energy._checks import best_of_search, invalid
from tf_energy._losses import Link
from tf_energy._tables import Category, Table, canonical
from tf_energy.lattice.spec.features import encode
from tf_energy.lattice.spec.fitted import FittedModel, fitted_of, ordered_logits
from tf_energy.lattice.spec.moments import Moments, is_multilinear

# For a model that is not multilinear: the most mixed rows to score for each explained row, and the
# rows that stand for a table.
_MAX_MIXTURES = 2**15
_STAND_INS = 256
# So many values of terms a row are worth computing even if bounds will probably clip no mixture.
_QUICK_TERMS = 2**21
_NUMBERS_PER_CALL = 2**22


class Score:
    """One output of a model.

    Attributes:
        name: What it is, in words.
        place: Its position among the fitted model's classes or outputs.
        weights: `(units,)`: it is this sum of the model's units.
    """

    def __init__(self, model: object, output: Category | None) -> None:
        self.fitted = fitted = fitted_of("explain", model)
        self.names = [feature.name for feature in fitted.features]
        model = best_of_search("explain", model)
        self.inputs: Callable[[Table], Table] = getattr(model, "model_inputs", lambda table: table)
        units, classes = len(fitted.intercept), list(fitted.classes)
        picks = ordered_logits(units) if fitted.ordered else np.eye(units)
        if fitted.link is Link.SOFTMAX:  # Logits say something only beside one another.
            picks -= picks.mean(axis=0)
        elif classes:
            picks = np.r_[-picks, picks]
        place = _place(output, classes, getattr(model, "classes_", classes), len(picks))
        self.weights, self.place = picks[place], place
        if classes and fitted.link is not Link.SOFTMAX:
            self.name = f"log-odds of {classes[place]}"
        elif classes:
            self.name = f"logit of {classes[place]}"
        else:
            self.name = "log of the prediction" if fitted.link is Link.LOG else "output"
            self.name += f" {place}" * (len(picks) > 1)

    def encode(self, table: Table) -> np.ndarray:
        """Returns a raw table as the model's `(rows, features)` matrix."""
        return encode(self.fitted.features, self.inputs(table))

    def against(self, encoded: np.ndarray) -> Background:
        """Takes the moments of some rows, unless they are the last that this model was given."""
        if not len(encoded):
            raise invalid("background", "explain", "at least one row", 0)
        last = _LAST_BACKGROUND.get(self.fitted)
        if last is None or not np.array_equal(last.given.view(np.int64), encoded.view(np.int64)):
            last = _LAST_BACKGROUND[self.fitted] = Background(self.fitted, encoded)
        return last


class Background:
    """A model's means over some encoded rows.

    Attributes:
        model: The model on encoded rows, with a score for each unit.
        given: The rows as they came.
        rows: The same sorted by a hash: they have one order, and any stretch is a fair sample.
        moments: The exact means of the model's terms, if it is their sum.
    """

    def __init__(self, fitted: FittedModel, given: np.ndarray) -> None:
        self.model = dataclasses.replace(fitted, ordered=False)
        rows = np.where(np.isnan(given), np.nan, given)
        rows = rows[np.argsort(pd.util.hash_pandas_object(pd.DataFrame(rows), index=False).values)]
        self.given, self.rows, self.moments = given, rows, None
        if not fitted.output_curves and all(map(is_multilinear, fitted.terms)):
            self.moments = Moments(fitted.features, fitted.terms, rows)

    def shapley(self, rows: np.ndarray, weights: np.ndarray, samples: int = 64) -> np.ndarray:
        """Returns `(rows, features + 1)`: each feature's share, then the baseline."""
        mixtures = len(self.rows) << rows.shape[1]
        is_small = mixtures <= _MAX_MIXTURES
        is_quick = mixtures * len(self.model.terms) <= _QUICK_TERMS
        if self.moments and not (is_small and self._may_clip and (is_quick or self._is_clipped)):
            shares = self.moments.shapley(rows, weights)
            baseline = self.moments.mean(weights) + self.model.intercept @ weights
            if (offset := self.model.offset) is not None:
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

    def with_values(
        self, rows: np.ndarray, fixed: list[int], weights: np.ndarray, clipped: bool = True
    ) -> np.ndarray:
        """Returns the `(rows,)` mean scores of the background with each row's `fixed` features.

        Without `clipped`, a sum of multilinear terms is taken before its bounds. An offset must
        be zero in all rows.
        """
        if self.moments and not (clipped and self._is_clipped):
            return self.moments.with_values(rows, fixed, weights) + self.model.intercept @ weights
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
        return (self.model.scores(flat) @ weights).reshape(rows.shape[:-1])

    def _stand_ins(self, count: int, weights: np.ndarray) -> np.ndarray:
        """Rows at evenly spaced quantiles of the score."""
        return spread(self.rows[np.argsort(self._scores @ weights, kind="stable")], count)

    @functools.cached_property
    def _scores(self) -> np.ndarray:
        return self.model.scores(self.rows)

    @functools.cached_property
    def _may_clip(self) -> bool:
        """Whether the extremes of the terms add up to more than the bounds allow."""
        low, high = self.model.bounds
        if math.isinf(low) and math.isinf(high):
            return False
        ends = self.model.sum_limits()
        rounding = 1e-6 * abs(ends).max()
        return bool(ends.min() < low - rounding or ends.max() > high + rounding)

    @functools.cached_property
    def _is_clipped(self) -> bool:
        """Whether the bounds change a score of the background by more than rounding."""
        if not self._may_clip:
            return False
        free = dataclasses.replace(self.model, bounds=(-math.inf, math.inf)).scores(self.rows)
        return not np.allclose(free, self._scores, rtol=0, atol=1e-5 * abs(free).max())


_LAST_BACKGROUND: weakref.WeakKeyDictionary[FittedModel, Background] = weakref.WeakKeyDictionary()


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


def spread(rows: np.ndarray, count: int) -> np.ndarray:
    """Up to `count` evenly spaced rows."""
    count = min(count, len(rows))
    return rows[((np.arange(count) + 0.5) * len(rows) / count).astype(int)]
