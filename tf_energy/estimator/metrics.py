"""Totals that add up over batches and workers, in bounded memory."""

from __future__ import annotations

import numpy as np

from tf_energy._runtime.records import State

# The area under the curve is exact up to this many distinct scores, and within 1e-5 beyond.
MAX_SCORES = 2**20

# Numbers, arrays and lists of `ranking` pieces, in nested dicts. Workers exchange them.
Totals = State


def add(totals: Totals, more: Totals) -> Totals:
    """Adds `more` into `totals`. Numbers and arrays sum; lists are `ranking` pieces, and join."""
    for key, value in more.items():
        if isinstance(value, dict):
            add(totals.setdefault(key, {}), value)
        elif isinstance(value, list):
            pieces = totals[key] = totals.get(key, []) + value
            if sum(piece.shape[1] for piece in pieces) > 2 * MAX_SCORES:
                totals[key] = [_merge(pieces)]
        else:
            totals[key] = totals.get(key, 0.0) + value
    return totals


def ranking(scores: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> list[np.ndarray]:
    """Returns what `areas` needs to know about `(rows,)` scores, labels in [0, 1] and weights."""
    return [np.stack([scores, weights * labels, weights * (1 - labels)])]


def areas(pieces: list[np.ndarray]) -> tuple[float, float]:
    """Returns the area under the ROC curve and the average precision; NaN if undefined."""
    scores, positive, negative = _merge(pieces)[:, ::-1]
    if np.isnan(scores).any():
        return np.nan, np.nan
    hits, alarms = np.cumsum(positive), np.cumsum(negative)
    precision = np.divide(hits, hits + alarms, out=np.zeros_like(hits), where=hits > 0)
    roc = ratio(negative @ (hits - positive / 2), hits[-1] * alarms[-1])
    return roc, ratio(positive @ precision, hits[-1])


def ratio(numerator: float, denominator: float, undefined: float = np.nan) -> float:
    """Divides, giving `undefined` for a zero denominator."""
    return float(numerator / denominator) if denominator else undefined


def _merge(pieces: list[np.ndarray]) -> np.ndarray:
    """`(3, distinct)`: rising scores, and the positive and negative weight at each."""
    scores, positive, negative = np.concatenate(pieces, axis=1)
    distinct, group = np.unique(scores, return_inverse=True)
    stride = -(-len(distinct) // MAX_SCORES)
    group //= stride
    return np.stack([distinct[::stride], *(np.bincount(group, w) for w in (positive, negative))])
