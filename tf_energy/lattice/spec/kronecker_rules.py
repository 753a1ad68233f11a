"""The rules of one Kronecker-factored lattice. `ops.kronecker` enforces them."""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from tf_energy.lattice.spec.inequalities import Measurement, bound_inequalities, rounding_tolerance


@dataclasses.dataclass(frozen=True)
class KroneckerRules:
    """Monotonicity and bounds, proved term by term from the range of each factor.

    The proof is sufficient, not necessary: weights from elsewhere may fail it and still obey.
    Methods take `(size, inputs, terms)` factors, `(terms,)` scales and a scalar bias.

    Attributes:
        monotonicities: For each input 1 (increasing) or 0.
        bounds: The range of the output, infinite where it is open.
    """

    monotonicities: tuple[int, ...]
    bounds: tuple[float, float] = (-math.inf, math.inf)

    def limits(self, factors: np.ndarray, scale: np.ndarray, bias: float) -> tuple[float, float]:
        """Returns a lower and an upper limit on the output inside the grid."""
        low, high = _term_ranges(factors.astype(float), scale).sum(axis=1) + float(bias)
        return low, high

    def measure(self, factors: np.ndarray, scale: np.ndarray, bias: float) -> list[Measurement]:
        """Returns, for each rule, a limit on how far the output can break it."""
        ends = self.limits(factors, scale, bias)
        with np.errstate(over="ignore"):
            tolerance = rounding_tolerance(np.array(ends, factors.dtype))
        found = []

        def report(rule: str, axes: tuple[int, ...], words: str, excess: float, place: str) -> None:
            size = math.inf if math.isnan(excess) else max(0.0, float(excess))
            found.append(Measurement(rule, axes, words, size, tolerance, place if size else ""))

        wide = factors.astype(float)
        for axis in np.flatnonzero(self.monotonicities).tolist():
            others = _term_ranges(np.delete(wide, axis, axis=1), scale)
            falls = -(others[:, None] * np.diff(wide[:, axis], axis=0)).min(axis=0)
            worst = np.maximum(falls, 0).sum(axis=1)
            step = int(worst.argmax())
            place = f"vertices {step}, {step + 1} of term {falls[step].argmax()}"
            report("monotonicity", (axis,), "increasing in {0}", worst[step], place)
        for bound in bound_inequalities(2, *self.bounds):
            excess = -bound.slack(np.array(ends)).min()
            report(bound.rule, (), bound.template, excess, "the extremes of the terms")
        return found


def _term_ranges(factors: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """The `(2, terms)` least and greatest share of each term in the output."""
    ends = np.tile(scale.astype(float) / len(scale), (2, 1))
    for factor in factors.transpose(1, 0, 2):
        products = ends[:, None] * factor
        ends = np.array([products.min(axis=(0, 1)), products.max(axis=(0, 1))])
    return ends
