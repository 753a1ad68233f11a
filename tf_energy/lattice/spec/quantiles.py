"""A fitted conditional distribution as plain arrays."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from tf_energy._checks import invalid
from tf_energy.lattice.spec.fitted import FittedModel
from tf_energy.lattice.spec.scorer import Array

T = TypeVar("T")


@dataclasses.dataclass(frozen=True, eq=False)
class QuantileModel:
    """A few anchor functions, put in order, with each quantile a fixed blend of two of them.

    Maxima, minima and blends of monotone functions are monotone. So every quantile obeys the rules
    that the anchors do, and quantiles cannot cross.

    Attributes:
        parts: Its first output is shared by all anchors. Each further one is an anchor's own.
        slopes: `(anchors,)` multiples of the shared part, at least 0. The middle one is the median.
        shifts: `(anchors,)` increasing constants, added after the anchors are put in order.
        logits: `(knots,)` increasing log-odds of levels. Quantiles are linear between and beyond.
        positions: `(knots,)` where each level lies among the anchors, which are 0, 1, ...
        tails: How far a quantile moves for each position below the anchors, and above them.
        floor: The least quantile. All that would lie below it is a mass there.
    """

    parts: FittedModel
    slopes: np.ndarray
    shifts: np.ndarray
    logits: np.ndarray
    positions: np.ndarray
    tails: np.ndarray
    floor: float = -math.inf

    @property
    def mixing(self) -> np.ndarray:
        """The `(anchors, parts)` matrix that gives the anchors before they are put in order."""
        return np.c_[self.slopes, np.eye(len(self.slopes))]

    def blend(self, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the `(levels, anchors)` weights and `(levels, 1)` constants for some log-odds."""
        positions, last = polyline(logits, self.logits, self.positions), len(self.slopes) - 1
        inside = np.clip(positions, 0, last)
        weights = np.maximum(0, 1 - abs(inside[:, None] - np.arange(last + 1)))
        beyond = (positions - inside) * self.tails[1 * (positions > 0)]
        return weights, (weights @ self.shifts + beyond)[:, None]

    def anchors(self, parts: Array, xp: ModuleType = np) -> Array:
        """Maps the `(rows, parts)` scores to `(anchors, rows)` in order, less the shifts."""
        mixed = xp.matmul(self.mixing, xp.transpose(parts))
        rows = [mixed[anchor] for anchor in range(len(self.slopes))]
        return xp.stack(in_order(rows, xp.minimum, xp.maximum))

    def quantiles(self, parts: Array, levels: np.ndarray, xp: ModuleType = np) -> Array:
        """Maps the `(rows, parts)` float64 scores to `(rows, levels)` quantiles."""
        weights, constants = self.blend(special.logit(levels))
        values = xp.matmul(weights, self.anchors(parts, xp)) + constants
        return xp.transpose(xp.maximum(values, self.floor))

    def knots(self, parts: np.ndarray) -> np.ndarray:
        """Returns the `(knots, rows)` quantiles at `logits`, before the floor."""
        weights, constants = self.blend(self.logits)
        return weights @ self.anchors(parts) + constants

    def median(self) -> FittedModel:
        """Returns the median as a model by itself, which nothing reorders."""
        middle = len(self.slopes) // 2
        scales = {0: self.slopes[middle], 1 + middle: 1.0}
        terms = [term.scaled(scales[term.unit]) for term in self.parts.terms if term.unit in scales]
        return dataclasses.replace(
            self.parts,
            terms=tuple(dataclasses.replace(term, unit=0) for term in terms),
            intercept=self.mixing[[middle]] @ self.parts.intercept + self.shifts[middle],
            bounds=(self.floor, math.inf),
        )


def check_levels(owner: str, levels: ArrayLike) -> np.ndarray:
    """Returns one level or several as `(levels,)`."""
    checked = np.atleast_1d(np.asarray(levels))
    is_flat = checked.ndim == 1 and checked.size and checked.dtype.kind == "f"
    if not is_flat or not ((checked > 0) & (checked < 1)).all():
        raise invalid("levels", owner, "numbers between 0 and 1, such as [0.05, 0.95]", levels)
    return checked.astype(float)


def in_order(
    anchors: Sequence[T], minimum: Callable[[T, T], T], maximum: Callable[[T, T], T]
) -> list[T]:
    """Returns the anchors with running minima below the middle one, and running maxima above."""
    middle = len(anchors) // 2
    lower = list(itertools.accumulate(anchors[middle::-1], minimum))
    return [*lower[:0:-1], *itertools.accumulate(anchors[middle:], maximum)]


def polyline(x: Array, xs: Array, ys: Array, xp: ModuleType = np) -> Array:
    """Returns the line through some points at `x`, continued beyond both ends.

    The points run along the first axis of `xs` and `ys`, whose other axes broadcast against `x`.
    Swapping the two gives the inverse.
    """
    total, last = ys[0], len(xs) - 2
    for at in range(last + 1):
        share = (x - xs[at]) / xp.maximum(xs[at + 1] - xs[at], 1e-300)
        share = share if at == 0 else xp.maximum(share, 0.0)
        share = share if at == last else xp.minimum(share, 1.0)
        total = total + share * (ys[at + 1] - ys[at])
    return total


def pinball_losses(labels: np.ndarray, quantiles: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Returns the `(rows, levels)` losses of `(rows, levels)` quantiles for `(rows,)` labels."""
    errors = labels[:, None] - quantiles
    return np.maximum(levels * errors, (levels - 1) * errors)
