"""What a known person, firm or place adds to a prediction: a shrunken intercept and one slope.

Folds that keep a group's rows together teach the candidates to predict for new groups. These are
the random effects of a mixed model, fitted to what the candidates leave over.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import numpy as np
import pandas as pd
import tensorflow as tf

from tf_energy._losses import Link, PointwiseLoss
from tf_energy.automl.folds import mean_loss
from tf_energy.automl.model import GroupEffects, group_keys

# Ridges, in rows: of the intercept, then of a slope for each standard deviation.
_RIDGES, _SLOPE_RIDGES = (0.03, 0.1, 0.3, 1, 3, 10), (0.1, 0.5, 2.5)
_CHOOSING_ROWS, _MOST_SLOPES, _NEWTON_STEPS = 10_000, 30, 6
# The share of the leave-one-out loss that effects, and then a slope, must save.
_GAIN = 0.01
# The share of groups that a column must be constant in, and that such columns must tell apart.
_NEARLY_ALL = 0.95


class Lines(NamedTuple):
    """The `(groups, 2, units)` intercepts and slopes, and their leave-one-out loss."""

    values: np.ndarray
    loss: float


@dataclasses.dataclass(frozen=True, eq=False)
class Residuals:
    """Training rows with the ensemble's scores.

    Attributes:
        encoded: `(rows, features)`, as the model reads them.
        codes: `(rows, features)` scaled numbers, and 0 for gaps and categories.
        labels: `(rows, units)`.
        scores: `(rows, units)`, offsets included.
        weights: `(rows,)`.
        groups: `(rows,)` numbers from 0.
    """

    encoded: np.ndarray
    codes: np.ndarray
    labels: np.ndarray
    scores: np.ndarray
    weights: np.ndarray
    groups: np.ndarray

    def fit_effects(self, loss: PointwiseLoss, dtype: str) -> GroupEffects | None:
        """Returns the effects, unless no columns name the groups or they would gain too little."""
        by_group = pd.DataFrame(self.encoded[:, : self.codes.shape[1]]).groupby(self.groups)
        is_fixed = by_group.nunique(dropna=False)[by_group.size() > 1].eq(1).mean() >= _NEARLY_ALL
        columns = np.flatnonzero(is_fixed)
        if not len(columns):
            return None
        keys, groups = np.unique(
            group_keys(tf.constant(self.encoded), columns), return_inverse=True
        )
        # An id that was too rare to keep reads as a gap, as every new one will.
        names = pd.DataFrame(self.encoded[:, columns])
        is_named = names[names.nunique().idxmax()].notna().to_numpy()
        named, expected = (np.unique(each[is_named]) for each in (groups, self.groups))
        if len(named) < max(2, _NEARLY_ALL * len(expected)):
            return None  # New groups would pass for known ones.
        rows = dataclasses.replace(self, groups=groups)
        some = groups < len(keys) * _CHOOSING_ROWS / len(groups)
        sample = Residuals(*(each[some] for each in vars(rows).values()))
        lowest, ridge = min((sample.lines(loss, each).loss, each) for each in _RIDGES)
        if not lowest < (1 - _GAIN) * mean_loss(loss, sample.labels, sample.scores, sample.weights):
            return None
        trends = np.flatnonzero(~is_fixed & self.codes.any(axis=0))[:_MOST_SLOPES].tolist()
        tried = (
            (sample.lines(loss, ridge, column, each).loss / (1 - _GAIN), column, each)
            for column in trends
            for each in _SLOPE_RIDGES
        )
        _, trend, slope_ridge = min([(lowest, 0, np.inf), *tried])
        values = rows.lines(loss, ridge, trend, slope_ridge).values[named]
        layer = GroupEffects(columns.tolist(), trend, values.shape[::2], dtype=dtype)
        layer.set_weights([keys[named], values])
        return layer

    def _sums(self, values: np.ndarray) -> np.ndarray:
        """The weighted `(groups, units)` sums of `(rows, units)` values."""
        return np.array([np.bincount(self.groups, each * self.weights) for each in values.T]).T

    def lines(
        self, loss: PointwiseLoss, ridge: float, trend: int = 0, slope_ridge: float = np.inf
    ) -> Lines:
        """Returns the ridge fits of all groups, by Newton steps on each one's two numbers."""
        groups, x = self.groups, self.codes[:, trend, None].astype(float)
        middles = self._sums(x) / self._sums(np.ones_like(x))
        x = x - middles[groups]
        spread = x.std() or 1.0
        x, scores = x / spread, self.scores
        row = np.mean(loss.derivatives(self.labels, scores)[1] * self.weights[:, None])
        ridge, slope_ridge = row * ridge, row * min(slope_ridge, 1e12)
        intercepts, slopes = lines = np.zeros((2, len(middles), scores.shape[1]))
        limit = np.inf if loss.link is Link.IDENTITY else 1
        for _ in range(1 if loss.name == "squared_error" else _NEWTON_STEPS):
            gradient, curvature = loss.derivatives(self.labels, scores)
            curvature *= 1 + (loss.link is Link.SOFTMAX)  # Two classes would each make up a gap.
            a, b, c = (self._sums(curvature * x**power) for power in range(3))
            a, c = a + ridge, c + slope_ridge
            first = self._sums(gradient) + ridge * intercepts
            second = self._sums(gradient * x) + slope_ridge * slopes
            step = np.array([c * first - b * second, a * second - b * first]) / (a * c - b * b)
            lines -= step / np.maximum(1, abs(step).sum(axis=0) / limit)
            scores = self.scores + intercepts[groups] + slopes[groups] * x
        # One more Newton step, without a row, gives that row's leave-one-out score.
        a, b, c = a[groups], b[groups], c[groups]
        reach = self.weights[:, None] * (c - 2 * b * x + a * x**2) / (a * c - b * b)
        gradient = loss.derivatives(self.labels, scores)[0]
        left_out = scores + gradient * reach / (1 - curvature * reach)
        values = np.stack([intercepts - slopes * middles / spread, slopes / spread], axis=1)
        return Lines(values, mean_loss(loss, self.labels, left_out, self.weights))
