"""The smooth losses on which a conditional distribution is fitted."""

from __future__ import annotations

import dataclasses
from types import ModuleType

import numpy as np
from scipy import special

from tf_energy._losses import Array, PointwiseLoss


@dataclasses.dataclass(frozen=True)
class Huber(PointwiseLoss):
    """Half the squared error up to a `width`, and then the absolute error, with no corner."""

    width: float
    name = "huber"
    nats = 1.0

    def __call__(self, labels: Array, scores: Array, xp: ModuleType = np) -> Array:
        return self.width * (xp.hypot(scores - labels, self.width) - self.width)

    def derivatives(self, labels: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        shares = self.width / np.hypot(errors := scores - labels, self.width)
        # The true curvature, the cube, vanishes so fast that Newton's steps would not converge.
        return errors * shares, np.maximum(shares**3, shares / 2)


@dataclasses.dataclass(frozen=True, eq=False)
class Pinball(PointwiseLoss):
    """The loss whose minimum is a quantile, with its corner rounded by `(rows, 1)` widths."""

    level: float
    widths: np.ndarray
    name = "pinball"
    nats = 1.0

    def __call__(self, labels: Array, scores: Array, xp: ModuleType = np) -> Array:
        errors = scores - labels
        return self.widths * xp.logaddexp(0, errors / self.widths) - self.level * errors

    def derivatives(self, labels: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        below = special.expit((scores - labels) / self.widths)
        return below - self.level, (np.mean(below * (1 - below)) + 1e-4) / self.widths


@dataclasses.dataclass(frozen=True)
class Censored(PointwiseLoss):
    """The logistic negative log-likelihood, where the least label means "at most this much"."""

    scale: float
    name = "censored"
    nats = 1.0

    def __call__(self, labels: Array, scores: Array, xp: ModuleType = np) -> Array:
        errors, is_exact = (scores - labels) / self.scale, labels > labels.min()
        return xp.logaddexp(0, errors) + is_exact * (xp.logaddexp(0, -errors) + np.log(self.scale))

    def derivatives(self, labels: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        above, is_exact = special.expit((scores - labels) / self.scale), labels > labels.min()
        curvature = np.where(is_exact, 1 / 3, above * (1 - above))
        return (above + is_exact * (above - 1)) / self.scale, curvature / self.scale**2
