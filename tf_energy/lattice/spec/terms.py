"""The parts of a fitted model: curves, and the lattices on them."""

from __future__ import annotations

import dataclasses
import functools

import numpy as np
from numpy.typing import DTypeLike

from tf_energy.lattice.spec.kronecker_rules import KroneckerRules
from tf_energy.lattice.spec.shapes import count_vertices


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


@dataclasses.dataclass(frozen=True, eq=False)
class Factored:
    """Vertex values as a sum of products of one factor an axis. `np.asarray` multiplies them out.

    Attributes:
        factors: `(products, axes, size)`.
    """

    factors: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        """The vertices along each axis."""
        return (self.factors.shape[2],) * self.factors.shape[1]

    def kronecker_weights(self) -> tuple[np.ndarray, np.ndarray, float]:
        """Returns the factors, scales and bias that `KroneckerRules` takes."""
        products = len(self.factors)
        return self.factors.T, np.full(products, products), 0.0

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        count_vertices("the model", self.shape)
        products = (functools.reduce(np.multiply.outer, each) for each in self.factors)
        return np.asarray(sum(products), dtype)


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
        simplex: Whether the lattice blends `rank + 1` corners of a cell instead of all.
        ends: If a lone curve is a weighted calibrator with rules of its own, the term's values at
            that calibrator's lower and upper bound. Only certificates read them.
    """

    unit: int
    curves: tuple[Curve, ...]
    values: np.ndarray | Factored | None = None
    errors: np.ndarray | None = None
    simplex: bool = False
    ends: np.ndarray | None = None

    @property
    def features(self) -> tuple[int, ...]:
        """The feature on each axis."""
        return tuple(curve.feature for curve in self.curves)

    def limits(self) -> tuple[float, float]:
        """Returns a lower and an upper limit on its value, exact unless it is factored."""
        if isinstance(self.values, Factored):
            return KroneckerRules(()).limits(*self.values.kronecker_weights())
        curve = self.curves[0]
        values = np.r_[curve.outputs, curve.missing] if self.values is None else self.values
        return values.min(), values.max()

    def scaled(self, scale: float) -> Term:
        """Returns a curve by itself, or a lattice with all its vertices, times a number."""
        errors = None if self.errors is None else scale * self.errors
        if self.values is not None:
            return dataclasses.replace(self, values=scale * np.asarray(self.values), errors=errors)
        (curve,) = self.curves
        curve = Curve(curve.feature, curve.keypoints, scale * curve.outputs, scale * curve.missing)
        return dataclasses.replace(self, curves=(curve,), errors=errors)
