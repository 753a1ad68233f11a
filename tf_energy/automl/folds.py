"""The rows that every candidate learns from, fold by fold, and the time that it may take."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tf_energy import estimator
from tf_energy._losses import PointwiseLoss
from tf_energy.adanet.preprocessing import Encoding
from tf_energy.estimator.heads import PredictionKey


@dataclasses.dataclass(frozen=True, eq=False)
class Folds:
    """Checked rows, with labels on a scale of 1. A candidate trains one model a fold.

    Attributes:
        codes: `(rows, features)` scaled numbers and category codes, with NaN for gaps.
        encodings: What each feature's codes are.
        labels: `(rows, units)` numbers, or the shares of the classes if there are more than two.
        offsets: `(rows,)`, added to a candidate's scores before the loss.
        training: `(folds, rows)` weights with which each fold trains; 0 on the rows it leaves out.
        validated: The fold and the row of each held-out prediction.
        weights: The weight of each.
        shares: `(folds,)` weights of the folds' models in the candidate.
        loss: What to minimize.
        start: `(units,)` scores that suit the average row.
        base: `(folds, rows, units)` scores that trees add to, beside `start`, if they are to
            correct another model.
    """

    codes: np.ndarray
    encodings: Sequence[Encoding]
    labels: np.ndarray
    offsets: np.ndarray
    training: np.ndarray
    validated: tuple[np.ndarray, np.ndarray]
    weights: np.ndarray
    shares: np.ndarray
    loss: PointwiseLoss
    start: np.ndarray
    base: np.ndarray | None = None

    @functools.cached_property
    def quantiles(self) -> np.ndarray:
        """`(features, 17)` evenly spaced quantiles of the training rows' codes, with 0 for gaps."""
        codes = np.nan_to_num(self.codes[self.training.any(axis=0)])
        return np.quantile(codes, np.linspace(0, 1, 17), axis=0, method="nearest").T

    def loss_of(self, held_out: np.ndarray) -> float:
        """Returns the mean loss of `(validated, units)` held-out scores."""
        labels, offsets = self._validated_rows
        return mean_loss(self.loss, labels, held_out + offsets, self.weights)

    @functools.cached_property
    def _validated_rows(self) -> tuple[np.ndarray, np.ndarray]:
        return self.labels[self.validated[1]], self.offsets[self.validated[1], None]


def mean_loss(
    loss: PointwiseLoss, labels: np.ndarray, scores: np.ndarray, weights: np.ndarray
) -> float:
    """Returns the weighted mean loss of `(rows, units)` scores; infinity if they overflow."""
    with np.errstate(all="ignore"):
        mean = np.average(loss(labels, scores)[:, 0], weights=weights)
    return math.inf if np.isnan(mean) else float(mean)


class LossHead(estimator.Head):
    """Any loss of checked `(rows, units)` labels, which may be the shares of several classes."""

    def __init__(self, loss: PointwiseLoss, width: int) -> None:
        super().__init__(width)
        self.loss = loss

    def predictions(self, logits: tf.Tensor) -> dict[PredictionKey, tf.Tensor]:
        """Returns the scores as they are."""
        return {"logits": logits}

    def _encode_labels(self, labels: np.ndarray) -> np.ndarray:
        return labels


class Fitted(NamedTuple):
    """A layer from codes to the folds' mean score, and `(validated, units)` held-out scores."""

    layer: keras.Layer
    held_out: np.ndarray


class Deadline:
    """When a fit must end: after some seconds, or once the user has interrupted it.

    Args:
        seconds: From now, or `None` for no limit.
        within: The deadline of a larger piece of work, which ends this one too.
    """

    def __init__(self, seconds: float | None, within: Deadline | None = None) -> None:
        self._end = math.inf if seconds is None else time.monotonic() + seconds
        self._within = within

    @property
    def remaining(self) -> float:
        """The seconds left."""
        own = max(0.0, self._end - time.monotonic())
        return min(own, self._within.remaining) if self._within else own

    @property
    def has_passed(self) -> bool:
        """Whether to stop now."""
        return not self.remaining

    def check(self, stage: str = "") -> None:
        """Raises `TimeoutError` if it has passed."""
        if self.has_passed:
            raise TimeoutError(stage)

    @contextlib.contextmanager
    def ended_by_ctrl_c(self) -> Iterator[None]:
        """Within the block, the first Ctrl-C only makes the deadline pass. A second one raises."""
        usual = signal.getsignal(signal.SIGINT)
        is_main = threading.current_thread() is threading.main_thread()
        if usual is not signal.default_int_handler or not is_main:
            yield
            return

        def expire(*received: object) -> None:
            if self._end == -math.inf:
                raise KeyboardInterrupt
            self._end = -math.inf

        signal.signal(signal.SIGINT, expire)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, usual)
