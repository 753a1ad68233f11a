"""Where the curves and ramps of the default search may bend."""

from __future__ import annotations

import numpy as np

from tf_energy.lattice.spec.features import Feature

MOST_VALUES, ROWS_A_VALUE = 128, 100


def distinct_ranks(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the distinct values, and their ranks from 0 to 1.

    A rank counts half by rows and half by distinct values, so that one common value does not take
    up the whole range.
    """
    points, counts = np.unique(values, return_counts=True)
    if len(points) < 2:
        return points, np.zeros(len(points))
    rows = np.cumsum(counts) - counts / 2
    return points, ((rows - rows[0]) / np.ptp(rows) + np.linspace(0, 1, len(points))) / 2


def choose_keypoints(values: np.ndarray, feature: Feature) -> np.ndarray:
    """Returns some of the values, within the feature's ends. More rows get more keypoints."""
    ends = feature.keypoints[[0, -1]]
    points, ranks = distinct_ranks(np.r_[np.clip(values, *ends), ends])
    count = int(np.clip(32 * (len(values) / 4000) ** 0.25, 12, 40))
    # Values that each come often may act one by one, as those of a tariff do.
    if len(points) <= max(1.4 * count, min(MOST_VALUES, len(values) / ROWS_A_VALUE)):
        return points
    # They lie closer in the tails, where values are far apart.
    even = np.linspace(0, 1, count)
    levels = 0.6 * even + 0.2 * (1 - np.cos(np.pi * even))
    return np.unique(np.r_[points[np.searchsorted(ranks, levels[:-1])], ends])
