"""Choosing keypoints from data."""

from __future__ import annotations

from typing import Any

import numpy as np

from tf_energy._checks import check_choice, check_integer, invalid
from tf_energy.lattice.features.columns import as_numbers, check_finite


def compute_keypoints(
    values: Any,
    num_keypoints: int,
    keypoints: str = "quantiles",
    clip_min: float | None = None,
    clip_max: float | None = None,
    default_value: float | None = None,
    weights: Any = None,
    weight_reduction: str = "mean",
    feature_name: str = "",
) -> np.ndarray:
    """Returns between 2 and `num_keypoints` strictly increasing keypoints for a column.

    Args:
        values: The column. Gaps are left out.
        num_keypoints: The most keypoints to return.
        keypoints: `"quantiles"` of the distinct values, or `"uniform"` over their range.
        clip_min: The first keypoint.
        clip_max: The last keypoint.
        default_value: A value to leave out.
        weights: One weight a row, for weighted quantiles.
        weight_reduction: Whether a distinct value weighs the `"mean"` or `"sum"` of its rows.
        feature_name: The name for error messages.
    """
    owner = f"feature {feature_name!r}"
    check_integer("num_keypoints", owner, num_keypoints, 2)
    check_choice("keypoints", owner, keypoints, ("quantiles", "uniform"))
    check_choice("weight_reduction", owner, weight_reduction, ("mean", "sum"))
    if clip_min is not None and clip_max is not None and clip_min >= clip_max:
        raise invalid("clip_min", owner, f"below clip_max ({clip_max})", clip_min)
    numbers = as_numbers(feature_name, values)
    kept = ~np.isnan(numbers) & (numbers != default_value)
    limits = [limit for limit in (clip_min, clip_max) if limit is not None]
    low, high = -np.inf if clip_min is None else clip_min, np.inf if clip_max is None else clip_max
    numbers = np.concatenate([np.clip(numbers[kept].astype(float), low, high), limits])
    if np.isinf(numbers).any():
        raise invalid(feature_name, "the input", "finite or missing", float("inf"))

    distinct = np.unique(numbers)
    if len(distinct) < 2:
        only = distinct[0] if len(distinct) else 0.0
        return np.array([only, only + max(1.0, abs(only))])
    if keypoints == "uniform":
        return np.unique(np.linspace(distinct[0], distinct[-1], num_keypoints))
    if len(distinct) <= num_keypoints:
        return distinct
    levels = np.linspace(0, 1, num_keypoints)
    if weights is None:
        return np.quantile(distinct, levels, method="nearest")
    row_weights = check_finite("weights", owner, weights).reshape(-1)[kept]
    groups = np.searchsorted(distinct, numbers)
    mass = np.bincount(groups, np.concatenate([row_weights, np.zeros(len(limits))]))
    if weight_reduction == "mean":
        mass = np.divide(mass, np.bincount(groups))
    return distinct[_weighted_ranks(mass, levels)]


def _weighted_ranks(mass: np.ndarray, levels: np.ndarray) -> list[int]:
    """Distinct ranks nearest to the levels; a taken rank gives way to the nearest free one."""
    indices = np.arange(len(mass))
    wanted = np.rint(np.interp(levels, (np.cumsum(mass) - mass / 2) / mass.sum(), indices))
    ranks, counts = np.unique(wanted.astype(int), return_counts=True)
    free = np.ones(len(mass), bool)
    free[ranks] = False
    for rank in np.repeat(ranks, counts - 1):
        free[indices[free][np.argmin(abs(indices[free] - rank))]] = False
    return indices[~free].tolist()
