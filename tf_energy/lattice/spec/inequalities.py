"""The one description of a rule, shared by projections and certificates."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy import linalg, optimize, sparse

# A rule holds if it is off by no more than this share of the range, plus the weights' rounding.
TOLERANCE = 1e-6
# The slack, on a range of 1, below which an inequality is taken to be an equality.
TIGHT = 1e-8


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


def rounding_tolerance(weights: np.ndarray) -> float:
    """Returns the violation that counts as rounding, for the range that `weights` span."""
    finite = weights[np.isfinite(weights)]
    if not finite.size:
        return 0.0
    extent = float(finite.max()) - float(finite.min())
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


def nearest_solution(equalities: sparse.csr_array) -> sparse.csr_array:
    """Returns the orthogonal projector onto the solutions of `equalities @ x == 0`.

    Mostly it averages tied vertices. It is block diagonal, one block a set of linked vertices.
    """
    count, columns = equalities.shape[1], equalities.tocsc()
    tied = np.flatnonzero(np.diff(columns.indptr))
    if not len(tied):
        return sparse.eye_array(count, format="csr")
    part = columns[:, tied]
    _, labels = sparse.csgraph.connected_components(abs(part).T @ abs(part))
    gram, order = sparse.csr_array(part.T @ part), np.argsort(labels, kind="stable")
    blocks = [sparse.eye_array(count - len(tied))]
    for members in np.split(order, np.cumsum(np.bincount(labels))[:-1]):
        basis = linalg.null_space(gram[members][:, members].toarray(), rcond=1e-11)
        blocks.append(sparse.coo_array(basis @ basis.T))
    restore = np.argsort(np.r_[np.setdiff1d(np.arange(count), tied), tied[order]])
    return sparse.csr_array(sparse.block_diag(blocks))[restore][:, restore]


def cone_interior(matrix: sparse.csr_array) -> np.ndarray:
    """Returns a point of the unit box at which each row of `A @ x >= 0` is strict that can be."""
    point = _deepest(matrix, np.ones(matrix.shape[0], bool))
    return point if (matrix @ point).min() >= TIGHT else _deepest(matrix, _can_be_strict(matrix))


def _deepest(matrix: sparse.csr_array, strict: np.ndarray) -> np.ndarray:
    """The point of the unit box with the most slack in the worst of the `strict` rows."""
    count = matrix.shape[1]
    return _maximize(np.r_[np.zeros(count), 1], [matrix, -1.0 * strict[:, None]], (0, 1))[:count]


def _can_be_strict(matrix: sparse.csr_array) -> np.ndarray:
    """Marks the rows that some point of the cone satisfies strictly; one point does for all."""
    rows, count = matrix.shape
    gains = np.r_[np.zeros(count), np.ones(rows)]
    bounds = [(None, None)] * count + [(0, 1)] * rows
    return _maximize(gains, [matrix, -sparse.eye_array(rows)], bounds)[count:] > 0.5


def _maximize(gains: np.ndarray, blocks: Sequence[ArrayLike], bounds: object) -> np.ndarray:
    """Maximizes `gains @ x` subject to `hstack(blocks) @ x >= 0`."""
    matrix = sparse.hstack([sparse.csr_array(block) for block in blocks])
    result = optimize.linprog(
        -gains, -matrix, np.zeros(matrix.shape[0]), bounds=bounds, method="highs-ipm"
    )
    if not result.success:
        raise RuntimeError(f"The shape rules could not be analysed: {result.message}")
    return result.x
