"""The training data of a search, and its loss as a function of the model's scores."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Self

import numpy as np

from tf_energy._losses import Link, PointwiseLoss
from tf_energy.lattice.spec.fitted import Curve, FittedModel


@dataclasses.dataclass(frozen=True, eq=False)
class Problem:
    """Checked rows in a random order. Scores are `(..., units, rows)`, without the offset.

    Attributes:
        outline: The features and their rules, as a model without terms.
        encoded: `(rows, features)` numbers and category codes, with NaN for gaps.
        labels: `(outputs, rows)` numbers, or one-hot classes if there are more than two.
        weights: `(rows,)`, with 0 for rows that only validate.
        offsets: `(rows,)`, added to every score.
        loss: What to minimize.
    """

    outline: FittedModel
    encoded: np.ndarray
    labels: np.ndarray
    weights: np.ndarray
    offsets: np.ndarray
    loss: PointwiseLoss

    @property
    def rows(self) -> int:
        """The number of rows."""
        return len(self.weights)

    @property
    def units(self) -> int:
        """The number of scores of a row."""
        return len(self.labels) - self.outline.ordered

    @property
    def coupled_units(self) -> int:
        """How many times the curvature along all units at once may exceed that along each."""
        return self.units if self.outline.ordered else min(2, self.units)

    @property
    def has_classes(self) -> bool:
        """Whether the labels are classes, or their shares."""
        return self.loss.link in (Link.LOGIT, Link.SOFTMAX)

    @property
    def floor(self) -> float:
        """The least score to allow: 0 if the labels are amounts that are never negative."""
        outline = self.outline
        is_amount = self.loss.link is Link.IDENTITY and self.labels.min() >= 0
        # A floor would break any rule on slopes but convexity.
        bends = outline.relations.all or any(feature.convexity < 0 for feature in outline.features)
        return 0.0 if is_amount and outline.offset is None and not bends else -math.inf

    @functools.cached_property
    def numberings(self) -> list[Curve]:
        """For each feature, the curve that numbers its keypoints, a gap and its special values."""
        curves = []
        for column, feature in enumerate(self.outline.features):
            count = len(feature.keypoints)
            numbers = np.arange(count + 1.0 + len(feature.special_values))
            curves.append(Curve(column, feature.keypoints, numbers[:count], numbers[count:]))
        return curves

    @functools.cached_property
    def places(self) -> np.ndarray:
        """The `(features, rows)` outputs of those curves."""
        return self.outline.calibrate(self.numberings, self.encoded)

    def take(self, rows: np.ndarray | slice, dtype: type = float) -> Self:
        """Returns the problem on some rows, with its labels and weights in `dtype`."""
        return dataclasses.replace(
            self,
            encoded=self.encoded[rows],
            labels=np.ascontiguousarray(self.labels[:, rows], dtype),
            weights=self.weights[rows].astype(dtype),
            offsets=self.offsets[rows].astype(dtype),
        )

    def standardized(self) -> tuple[Self, float, float]:
        """Returns the problem with a scale of 1, and the centre and scale that lead back."""
        if self.has_classes:
            return self, 0.0, 1.0
        if self.loss.link is Link.LOG:
            shift = float(np.average(self.offsets, weights=self.weights))
            mean = float(np.average(self.labels[0], weights=self.weights)) or 1.0
            labels, offsets, center = self.labels / mean, self.offsets - shift, math.log(mean)
            return dataclasses.replace(self, labels=labels, offsets=offsets), center - shift, 1.0
        labels = self.labels[0] - self.offsets
        center, scale = location_and_scale(labels, self.weights, self.loss)
        labels, offsets = (labels[None] - center) / scale, 0 * self.offsets
        return dataclasses.replace(self, labels=labels, offsets=offsets), center, scale

    def losses(self, scores: np.ndarray) -> np.ndarray:
        """Returns the `(..., rows)` unweighted losses."""
        return self.loss(self.labels.T, self.outputs(scores))[..., 0]

    def derivatives(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the unweighted gradient and curvature, each shaped like `scores`."""
        pair = self.loss.derivatives(self.labels.T, self.outputs(scores))
        gradient, curvature = (each.swapaxes(-1, -2) for each in pair)
        if self.outline.ordered:  # A score raises the logits of all later classes.
            chances, gradient = (
                np.cumsum(each[..., :0:-1, :], axis=-2)[..., ::-1, :]
                for each in (gradient + self.labels, gradient)
            )
            curvature = abs(chances * (1 - chances))
        return gradient, curvature

    def dispersion(self, gradient: np.ndarray, curvature: np.ndarray, degrees: float = 0) -> float:
        """Returns the variance of a weighted row's gradient, in units of its curvature.

        Args:
            gradient: As `derivatives` gives it.
            curvature: Likewise.
            degrees: The degrees of freedom that the scores have used up.
        """
        if self.has_classes and not (self.labels[:, :1000] % 1).any():
            return float(self.weights @ self.weights / self.weights.sum())
        variance = (gradient**2 @ self.weights**2).sum() / (curvature @ self.weights).sum()
        return max(float(variance), 1e-9) / max(0.05, 1 - degrees / np.count_nonzero(self.weights))

    def constant(self) -> np.ndarray:
        """Returns `(units,)` scores that suit the average row."""
        if self.loss.link is Link.IDENTITY:
            return np.zeros(1)
        totals = self.labels @ self.weights + 1e-3
        if self.loss.link is Link.LOG:
            return np.log(totals / (np.exp(self.offsets) @ self.weights))
        if self.loss.link is Link.LOGIT:
            odds = totals / ((1 - self.labels) @ self.weights + 1e-3)
            return np.log(odds) - self.offsets @ self.weights / self.weights.sum()
        return np.diff(np.log(totals)) if self.outline.ordered else np.log(totals / totals.sum())

    def outputs(self, scores: np.ndarray) -> np.ndarray:
        """Returns the `(..., rows, outputs)` values that the link takes."""
        outputs = scores + self.offsets
        if self.outline.ordered:
            first = np.zeros_like(outputs[..., :1, :])
            outputs = np.concatenate([first, np.cumsum(outputs, axis=-2)], axis=-2)
        return outputs.swapaxes(-1, -2)


def location_and_scale(
    labels: np.ndarray, weights: np.ndarray, loss: PointwiseLoss
) -> tuple[float, float]:
    """Returns the best constant for a loss on the labels' scale, and the usual distance from it."""
    if loss.name != "squared_error":
        center = float(np.quantile(labels, 0.5, weights=weights, method="inverted_cdf"))
        distances = abs(labels - center)[weights > 0]
        scale = 1.5 * np.median(distances) or distances.mean()
    else:
        center = float(np.average(labels, weights=weights))
        largest = abs(labels - center).max() or 1
        scale = largest * np.average(((labels - center) / largest) ** 2, weights=weights) ** 0.5
    return center, float(scale if np.ptp(labels) and scale else 1e-6 * abs(center) or 1e-6)
