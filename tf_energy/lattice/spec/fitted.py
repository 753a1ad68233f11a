"""A fitted lattice model as plain arrays."""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from tf_energy._losses import Link
from tf_energy.lattice.features.schema import Feature


@dataclasses.dataclass(frozen=True, eq=False)
class Curve:
    """A calibrator: linear between its keypoints and flat beyond them. Terms may share one.

    Attributes:
        feature: The feature's position in `FittedModel.features`.
        keypoints: `(keypoints,)` increasing inputs; for a categorical feature, all its codes.
        outputs: `(keypoints,)` outputs.
        missing: The output for a gap or an unseen category, then one for each special value.
    """

    feature: int
    keypoints: np.ndarray
    outputs: np.ndarray
    missing: np.ndarray

    def __call__(self, encoded: np.ndarray) -> np.ndarray:
        """Returns the `(rows,)` outputs for `(rows, features)` encoded rows."""
        column = encoded[:, self.feature]
        known = np.interp(column, self.keypoints, self.outputs)
        return np.where(np.isnan(column), self.missing[0], known)


@dataclasses.dataclass(frozen=True, eq=False)
class Term:
    """One summand of one output: a curve by itself, or a lattice on some curves.

    Attributes:
        unit: The output that it adds to.
        curves: One for each axis. Their outputs are coordinates in `[0, size - 1]`.
        values: The vertex values, with an axis for each curve. `None` for a curve by itself, whose
            outputs are then the term's.
        errors: Standard errors, if known: of `values`, or of a lone curve's `outputs` followed by
            its `missing`.
    """

    unit: int
    curves: tuple[Curve, ...]
    values: np.ndarray | None = None
    errors: np.ndarray | None = None

    def __call__(self, encoded: np.ndarray) -> np.ndarray:
        """Returns the `(rows,)` values for `(rows, features)` encoded rows."""
        if self.values is None:
            return self.curves[0](encoded)
        values = self.values[..., None]
        for curve in self.curves:
            weights = np.maximum(0, 1 - abs(curve(encoded) - np.arange(len(values))[:, None]))
            values = sum(weight * face for weight, face in zip(weights, values, strict=True))
        return values


@dataclasses.dataclass(frozen=True, eq=False)
class FittedModel:
    """Everything that scoring, proofs, explanations and exports need to know of a model.

    A row's score is `intercept` plus the terms, clipped to `bounds`, plus the offset column. With
    `ordered`, the scores are the log-odds of each class against the one before. The link turns
    scores into predictions.

    Attributes:
        features: The input columns and the rules on them. The offset column is one of them.
        terms: The summands.
        intercept: `(units,)`.
        bounds: The lowest and highest score.
        link: From predictions to scores. With `"logit"`, the score is the log-odds of `classes[1]`.
        offset: The position of a feature that is added to the score as it is.
        classes: The labels, in the order in which the rules rank them. Empty for a regression.
        ordered: Whether there is one score fewer than there are classes, as above.
    """

    features: tuple[Feature, ...]
    terms: tuple[Term, ...]
    intercept: np.ndarray
    bounds: tuple[float, float] = (-math.inf, math.inf)
    link: Link = Link.IDENTITY
    offset: int | None = None
    classes: tuple[str | int | float | bool, ...] = ()
    ordered: bool = False

    def scores(self, encoded: np.ndarray) -> np.ndarray:
        """Maps `(rows, features)` encoded rows to `(rows, outputs)` before the link."""
        scores = np.tile(self.intercept.astype(float), (len(encoded), 1))
        for term in self.terms:
            scores[:, term.unit] += term(encoded)
        scores = np.clip(scores, *self.bounds)
        if self.offset is not None:
            scores += encoded[:, self.offset, None]
        return np.cumsum(np.pad(scores, [(0, 0), (1, 0)]), axis=1) if self.ordered else scores

    def predict(self, encoded: np.ndarray) -> np.ndarray:
        """Maps encoded rows to `(rows, outputs)` means, or probabilities of `classes[-outputs:]`."""
        return self.link.inverse(self.scores(encoded))
