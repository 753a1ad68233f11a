"""A point well inside a lattice's rules, and the equalities that the rules imply.

Apart from the bounds, the rules form a cone. Each is blind to the axes that it does not name, so
the cone is studied on one group of linked axes at a time, whatever the size of the whole grid.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Protocol

import numpy as np
from scipy import linalg, optimize, sparse

from tf_energy.lattice.spec.inequalities import Inequalities, as_matrix

# The slack, on a range of 1, below which an inequality is taken to be an equality.
TIGHT = 1e-8
# The most vertices that one group of linked axes may span.
MAX_LINKED_VERTICES = 2**15


class Cone(Hashable, Protocol):
    """The rules of a lattice, less its bounds. `LatticeRules` documents the members."""

    @property
    def sizes(self) -> tuple[int, ...]: ...
    @property
    def linked_axes(self) -> list[tuple[int, ...]]: ...
    def inequalities(self, within: Sequence[int] | None = None) -> Iterator[Inequalities]: ...


def interior_point(rules: Cone) -> np.ndarray:
    """Returns a grid in `[0, 1]` at which every inequality that can hold strictly does."""
    grid = np.zeros(rules.sizes)
    for axes in rules.linked_axes:
        grid = grid + _group_interior(rules, axes)
    return (grid - grid.min()) / (np.ptp(grid) or 1)


def idle_axes(rules: Cone) -> Iterator[tuple[int, tuple[int, ...]]]:
    """Yields each axis along which the rules force every lattice to be flat, with its group."""
    for axes in rules.linked_axes:
        point = _group_interior(rules, axes)
        matrix, _ = as_matrix(rules.inequalities(axes), point.size)
        equalities = matrix[matrix @ point.ravel() <= TIGHT]
        if equalities.shape[0]:
            generic = nearest_solution(equalities) @ np.random.default_rng(0).normal(
                size=point.size
            )
            for axis in axes:
                if np.ptp(generic.reshape(point.shape), axis=axis).max() < TIGHT:
                    yield axis, axes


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


@functools.lru_cache(maxsize=256)
def _group_interior(rules: Cone, axes: tuple[int, ...]) -> np.ndarray:
    shape = [size if axis in axes else 1 for axis, size in enumerate(rules.sizes)]
    inequalities = list(rules.inequalities(axes))
    if [each.rule for each in inequalities] == ["monotonicity"]:
        return np.linspace(0, 1, math.prod(shape)).reshape(shape)
    matrix, _ = as_matrix(inequalities, math.prod(shape))
    point = _deepest(matrix, np.ones(matrix.shape[0], bool))
    if (matrix @ point).min() < TIGHT:
        point = _deepest(matrix, _can_be_strict(matrix))
    return len(axes) * point.reshape(shape)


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


def _maximize(gains: np.ndarray, blocks: list, bounds: object) -> np.ndarray:
    """Maximizes `gains @ x` subject to `hstack(blocks) @ x >= 0`."""
    matrix = sparse.hstack([sparse.csr_array(block) for block in blocks])
    result = optimize.linprog(
        -gains, -matrix, np.zeros(matrix.shape[0]), bounds=bounds, method="highs-ipm"
    )
    if not result.success:
        raise RuntimeError(f"The shape rules could not be analysed: {result.message}")
    return result.x
