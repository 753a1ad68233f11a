"""Losses and their links, for the estimator heads and the one-call fits alike.

Scores and labels are `(rows, units)`. What takes `xp` runs on `numpy` and on `keras.ops`.
"""

from __future__ import annotations

import dataclasses
import enum
from types import ModuleType
from typing import ClassVar, TypeVar

import numpy as np
from scipy import special

from tf_energy._checks import check_choice, check_number, invalid

Array = TypeVar("Array", bound=np.ndarray)


class Link(enum.StrEnum):
    """How a mean or a probability becomes an unbounded score."""

    IDENTITY = "identity"
    LOG = "log"
    LOGIT = "logit"
    SOFTMAX = "softmax"

    def inverse(self, scores: Array, xp: ModuleType = np) -> Array:
        """Returns the means or probabilities for some scores."""
        if self is Link.IDENTITY:
            return scores
        if self is Link.LOG:
            return xp.exp(scores)
        if self is Link.LOGIT:
            return special.expit(scores) if xp is np else xp.sigmoid(scores)
        return (special if xp is np else xp).softmax(scores, axis=-1)


@dataclasses.dataclass(frozen=True)
class PointwiseLoss:
    """The squared error, and the base of the other losses."""

    name: ClassVar[str] = "squared_error"
    link: ClassVar[Link] = Link.IDENTITY
    # The negative log-likelihood in one unit of loss: a deviance is twice it.
    nats: ClassVar[float] = 0.5

    def __call__(self, labels: Array, scores: Array, xp: ModuleType = np) -> Array:
        """Returns the `(rows, units)` losses, or `(rows, 1)` over several classes."""
        return xp.square(scores - labels)

    def derivatives(self, labels: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the gradient of the negative log-likelihood, and its expected curvature."""
        return scores - labels, np.ones_like(scores)

    def check_labels(self, argument: str, owner: str, labels: np.ndarray) -> None:
        """Refuses labels on which this loss is not defined."""


class AbsoluteError(PointwiseLoss):
    """Its minimum is the median."""

    name = "absolute_error"
    nats = 1.0

    def __call__(self, labels: Array, scores: Array, xp: ModuleType = np) -> Array:
        return xp.abs(scores - labels)

    def derivatives(self, labels: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Those of a parabola that lies above the loss, with its corner rounded."""
        errors = scores - labels
        sizes = abs(errors)
        rounding = 0.1 * (np.median(sizes) or sizes.mean()) or 1.0
        curvature = 1 / np.maximum(sizes, rounding)
        return errors * curvature, curvature


@dataclasses.dataclass(frozen=True)
class Tweedie(PointwiseLoss):
    """The deviance with a log link: Poisson at a `power` of 1, and gamma at 2."""

    power: float = 1.5
    name = "tweedie"
    link = Link.LOG

    def __call__(self, labels: Array, scores: Array, xp: ModuleType = np) -> Array:
        p = self.power
        if p in (1, 2):
            excess = xp.log(xp.where(labels > 0, labels, 1.0)) - scores
            if p == 2:
                return 2 * (xp.expm1(excess) - excess)
            return 2 * (labels * (excess - 1) + xp.exp(scores))
        best = xp.power(labels, 2 - p) / ((1 - p) * (2 - p))
        cross = labels * xp.exp((1 - p) * scores) / (1 - p)
        return 2 * (best - cross + xp.exp((2 - p) * scores) / (2 - p))

    def derivatives(self, labels: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        curvature = np.exp((2 - self.power) * scores)
        return curvature - labels * np.exp((1 - self.power) * scores), curvature

    def check_labels(self, argument: str, owner: str, labels: np.ndarray) -> None:
        wrong = labels <= 0 if self.power == 2 else labels < 0
        if wrong.any():
            place = tuple(np.argwhere(wrong)[0])
            sign = "positive" if self.power == 2 else "at least 0"
            allowed = f"{sign} for this loss (see row {place[0]})"
            raise invalid(argument, owner, allowed, float(labels[place]))


class LogLoss(PointwiseLoss):
    """Of labels in `[0, 1]`, given logits."""

    name = "log_loss"
    link = Link.LOGIT
    nats = 1.0

    def __call__(self, labels: Array, scores: Array, xp: ModuleType = np) -> Array:
        return (np.logaddexp(0, scores) if xp is np else xp.softplus(scores)) - labels * scores

    def derivatives(self, labels: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        chances = self.link.inverse(scores)
        return chances - labels, chances * (1 - chances)


class SoftmaxLoss(LogLoss):
    """Of one-hot labels, given a logit for each class."""

    link = Link.SOFTMAX

    def __call__(self, labels: Array, scores: Array, xp: ModuleType = np) -> Array:
        logs = (special if xp is np else xp).log_softmax(scores, axis=-1)
        return -xp.sum(labels * logs, axis=-1, keepdims=True)


def regression_loss(owner: str, loss: str, power: float = 1.5) -> PointwiseLoss:
    """Returns the loss that a user named. `power` matters to `"tweedie"` alone."""
    losses = {
        "squared_error": PointwiseLoss(),
        "absolute_error": AbsoluteError(),
        "poisson": Tweedie(1),
        "gamma": Tweedie(2),
    }
    if check_choice("loss", owner, loss, [*losses, "tweedie"]) == "tweedie":
        return Tweedie(check_number("power", owner, power, 1, 2))
    return losses[loss]
