"""Interval arithmetic."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike


def affine_limits(
    weights: np.ndarray, bias: ArrayLike, low: np.ndarray, high: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the range of `sum(weights * x, axis=1) + bias` for `x` in `[low, high]`."""
    with np.errstate(invalid="ignore"):
        ends = np.where(weights == 0, 0, [weights * low, weights * high])
        return ends.min(axis=0).sum(axis=1) + bias, ends.max(axis=0).sum(axis=1) + bias
