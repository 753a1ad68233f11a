"""The rows that every candidate learns from, fold by fold, and the time that it may take."""

from __future__ import annotations

import dataclasses
import functools
import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import keras
import numpy as np

from tf_energy._losses import Loss
from tf_energy.adanet.column_layers import Encoding


@dataclasses.dataclass(frozen=True, eq=False)
class Folds:
    """Checked rows, with labels on a scale of 1. A candidate trains one model a fold.

    Attributes:
        codes: `(rows, features)` scaled numbers and category codes, with NaN for gaps.
        encodings: What each feature's codes are.
        labels: `(rows, units)` numbers, or one-hot classes if there are more than two.
        training: `(folds, rows)` weights with which each fold trains; 0 on the rows it leaves out.
        judged: The fold and the row of each held-out prediction.
        weights: The weight of each.
        shares: `(folds,)` weights of the folds' models in the candidate.
        loss: What to minimize.
        start: `(units,)` scores that suit the average row.
    """

    codes: np.ndarray
    encodings: Sequence[Encoding]
    labels: np.ndarray
    training: np.ndarray
    judged: tuple[np.ndarray, np.ndarray]
    weights: np.ndarray
    shares: np.ndarray
    loss: Loss
    start: np.ndarray

    def loss_of(self, held_out: np.ndarray) -> float:
        """Returns the mean loss of `(judged, units)` held-out scores."""
        with np.errstate(all="ignore"):
            return float(
                self.weights @ self.loss(self._judged_labels, held_out)[:, 0] / self.weights.sum()
            )

    @functools.cached_property
    def _judged_labels(self) -> np.ndarray:
        return self.labels[self.judged[1]]


class Fitted(NamedTuple):
    """A layer from codes to the mean score of the folds, and `(judged, units)` held-out scores."""

    layer: keras.Layer
    held_out: np.ndarray


class Deadline:
    """When a fit must end: after some seconds, or once the user has interrupted it."""

    def __init__(self, seconds: float | None) -> None:
        self._end = math.inf if seconds is None else time.monotonic() + seconds

    @property
    def has_passed(self) -> bool:
        """Whether to stop now."""
        return time.monotonic() >= self._end

    def expire(self) -> None:
        """Makes it pass."""
        self._end = -math.inf
