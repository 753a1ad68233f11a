"""The one description of a rule, shared by projections and certificates."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

# A rule holds if it is off by no more than this share of the range, plus the weights' rounding.
TOLERANCE = 1e-6


@dataclasses.dataclass(frozen=True, eq=False)
class Inequalities:
    """One declared rule: `sum(coefficients * weights[index], axis=1) >= floor` in every row.

    Attributes:
        rule: Its kind, such as `"monotonicity"` or `"edgeworth_trust"`.
        axes: The inputs that it names.
        template: The rule in words, with `{0}`, `{1}`, ... for those inputs.
        index: `(rows, terms)` positions in the flat weights.
        coefficients: Broadcasts to `(rows, terms)`. Scaled so that rows are in output units.
        floor: The least value of a row.
    """

    rule: str
    axes: tuple[int, ...]
    template: str
    index: np.ndarray
    coefficients: ArrayLike
    floor: float = 0.0

    def slack(self, weights: np.ndarray) -> np.ndarray:
        """Returns by how much each row holds, for flat weights."""
        return (weights[self.index] * self.coefficients).sum(axis=1) - self.floor


@dataclasses.dataclass(frozen=True)
class Measurement:
    """How well some weights obey one rule.

    Attributes:
        rule: As in `Inequalities`.
        axes: As in `Inequalities`.
        template: As in `Inequalities`.
        violation: The most by which an inequality fails; 0 if none does; inf for NaN weights.
        tolerance: The violation that counts as rounding.
        place: The weights in that inequality, in words. Empty if none fails.
    """

    rule: str
    axes: tuple[int, ...]
    template: str
    violation: float
    tolerance: float
    place: str = ""

    @property
    def holds(self) -> bool:
        """Whether the violation is no more than rounding."""
        return self.violation <= self.tolerance

    def statement(self, names: Sequence[str] | None = None) -> str:
        """Returns the rule in words, given a name for each input."""
        return self.template.format(*(names[a] if names else f"input {a}" for a in self.axes))


def stencil(*corners: np.ndarray) -> np.ndarray:
    """Returns the `(rows, terms)` index whose columns are `corners`, broadcast and flattened."""
    return np.stack(np.broadcast_arrays(*corners), axis=-1).reshape(-1, len(corners))


def bound_inequalities(count: int, low: float, high: float) -> Iterator[Inequalities]:
    """Yields the rules that keep `count` weights inside the finite ones of two bounds."""
    for rule, word, sign, bound in (
        ("output_min", "least", 1, low),
        ("output_max", "most", -1, high),
    ):
        if math.isfinite(bound):
            index = np.arange(count)[:, None]
            yield Inequalities(rule, (), f"output at {word} {bound:g}", index, sign, sign * bound)


def as_matrix(rules: Iterable[Inequalities], count: int) -> tuple[sparse.csr_array, np.ndarray]:
    """Returns `A` and `b` of `A @ weights >= b`, for `count` weights."""
    blocks, floors = [sparse.csr_array((0, count))], [np.zeros(0)]
    for rule in rules:
        rows, terms = rule.index.shape
        values = np.broadcast_to(rule.coefficients, (rows, terms)).astype(float).ravel()
        places = (np.repeat(np.arange(rows), terms), rule.index.ravel())
        blocks.append(sparse.csr_array((values, places), shape=(rows, count)))
        floors.append(np.full(rows, rule.floor))
    matrix = sparse.vstack(blocks, format="csr")
    matrix.eliminate_zeros()
    return matrix, np.concatenate(floors)


def rounding_tolerance(weights: np.ndarray, extent: float | None = None) -> float:
    """Returns the violation that counts as rounding, given the range that `weights` span."""
    finite = weights[np.isfinite(weights)]
    if not finite.size:
        return 0.0
    extent = float(finite.max()) - float(finite.min()) if extent is None else extent
    return TOLERANCE * extent + 2 * float(np.spacing(abs(finite).max()))


def measure(
    rules: Iterable[Inequalities], weights: np.ndarray, noun: str, tolerance: float | None = None
) -> list[Measurement]:
    """Returns the worst violation of each rule.

    Args:
        rules: The rules, which index the flattened `weights`.
        weights: In the dtype that they are stored in, and the shape that places refer to.
        noun: What to call them in a place, such as `"vertices"`.
        tolerance: By default the `rounding_tolerance` of the weights.
    """
    tolerance = rounding_tolerance(weights) if tolerance is None else tolerance
    flat = np.where(np.isfinite(weights), weights, np.nan).astype(float).ravel()
    measurements = []
    for rule in rules:
        failures = np.nan_to_num(-rule.slack(flat), nan=np.inf)
        violation, place = max(0.0, float(failures.max(initial=0))), ""
        if violation:
            members = np.unique(rule.index[failures.argmax()])
            spots = np.transpose(np.unravel_index(members, weights.shape)).tolist()
            place = f"{noun} " + ", ".join(str(tuple(s) if len(s) > 1 else s[0]) for s in spots)
        measurements.append(
            Measurement(rule.rule, rule.axes, rule.template, violation, tolerance, place)
        )
    return measurements
