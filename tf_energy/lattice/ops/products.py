"""Products with constant sparse matrices, which XLA lacks, from operations that it fuses."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
from keras import ops
from scipy import sparse

from tf_energy.lattice.ops.backend import (
    Tensor,
    Transform,
    add_all,
    constant,
    gather,
    matmul,
)

_MAX_UNROLLED, _MAX_REDUCED = 48, 2048
# Up to this many values, starting a kernel costs XLA more than its work, so fewer are better.
_FEW_VALUES, _FEW_ROWS, _MAX_AXIS = 4096, 256, 32
# A dense product wins if it takes under this many times the multiplications: for a few columns,
# and for many.
_DENSE_WASTE, _MANY_COLUMNS = (4, 32), 64
# From this many weights on, a diagonal that is this full is worth slicing: faster than a gather,
# but slower to compile.
_MIN_SLICED, _MIN_FILL = 1024, 0.25


def multiplier(matrices: Sequence[sparse.sparray]) -> Transform:
    """Returns the function that multiplies each column by its matrix, or all by the only one."""
    rows = max(matrix.shape[0] for matrix in matrices)
    if len(matrices) > 1:
        whole = _by_gathers(_interleaved([taller(matrix, rows) for matrix in matrices]))
        return lambda x: ops.reshape(whole(ops.reshape(x, [-1, 1])), [rows, len(matrices)])
    matrix = sparse.csr_array(matrices[0])
    size = min(matrix.shape)
    if size < _MIN_SLICED or rows > size * _MAX_UNROLLED or _is_dense(matrix):
        return _by_gathers(matrix)
    blocks = [_by_diagonals(matrix[start : start + size]) for start in range(0, rows, size)]
    return lambda x: ops.concatenate([block(x) for block in blocks], axis=0)


def on_diagonals(matrix: sparse.csr_array) -> sparse.csr_array:
    """Returns the `(new rows, rows)` matrix that rearranges rows to suit `multiplier`.

    Rows that repeat one stencil all over a grid move to a square block of their own, each to the
    place of its first column, which lines their entries up on a few diagonals.
    """
    rows, size = matrix.shape
    if size < _MIN_SLICED:
        return sparse.eye_array(rows, format="csr")
    index, values = _padded(matrix.sorted_indices())
    first = index[:, 0]
    stencils = pd.DataFrame(np.where(values != 0, index - first[:, None], -1))
    # Rows with the same stencil in the same place need separate blocks.
    stencils["copy"] = stencils.groupby([*stencils, first]).cumcount()
    group = stencils.groupby(list(stencils)).ngroup().to_numpy()
    common = np.bincount(group) >= _MIN_FILL * size
    places = (np.cumsum(common) - 1)[group] * size + first
    rare = ~common[group]
    places[rare] = common.sum() * size + np.arange(rare.sum())
    shape = common.sum() * size + rare.sum(), rows
    return sparse.csr_array((np.ones(rows), (places, np.arange(rows))), shape)


def column_sums(values: Tensor) -> Tensor:
    """Returns the sum of each column."""
    return _reduced(values, ops.sum, ops.add, 0)


def column_maxima(values: Tensor) -> Tensor:
    """Returns the greatest value of each column."""
    return _reduced(values, ops.max, ops.maximum, -np.inf)


def column_peaks(values: Tensor) -> Tensor:
    """Returns the greatest value of each column, or 0 if that is more."""
    return ops.relu(column_maxima(values))


def taller(matrix: sparse.sparray, rows: int) -> sparse.csr_array:
    """Returns `matrix` with zeros below it."""
    padding = sparse.csr_array((rows - matrix.shape[0], matrix.shape[1]))
    return sparse.vstack([matrix, padding], format="csr")


def _interleaved(matrices: Sequence[sparse.csr_array]) -> sparse.csr_array:
    """The one matrix that does their work on flattened columns."""
    down, across = (
        np.arange(size * len(matrices)).reshape(-1, size).T.ravel() for size in matrices[0].shape
    )
    return sparse.block_diag(matrices, format="csr")[down][:, across]


def _is_dense(matrix: sparse.csr_array, columns: int = 1) -> bool:
    waste = _DENSE_WASTE[columns >= _MANY_COLUMNS]
    return waste * np.diff(matrix.indptr).max(initial=1) > matrix.shape[1]


def _padded(matrix: sparse.csr_array) -> tuple[np.ndarray, np.ndarray]:
    """The `(rows, width)` columns and values of each row's entries, then zeros."""
    lengths = np.diff(matrix.indptr)
    filled = np.arange(lengths.max(initial=1)) < lengths[:, None]
    index, values = np.zeros(filled.shape, np.int32), np.zeros(filled.shape)
    index[filled], values[filled] = matrix.indices, matrix.data
    return index, values


def _by_gathers(matrix: sparse.csr_array) -> Transform:
    index, values = _padded(matrix)

    def multiply(x: Tensor) -> Tensor:
        if _is_dense(matrix, x.shape[1]):
            return matmul(constant(matrix.toarray(), x), x)
        if index.shape[1] > _MAX_UNROLLED or index.size * x.shape[1] <= _FEW_VALUES:
            return ops.sum(gather(x, index) * constant(values[..., None], x), axis=1)
        terms = zip(index.T, values.T, strict=True)
        return add_all([gather(x, at) * constant(value[:, None], x) for at, value in terms])

    return multiply


def _by_diagonals(matrix: sparse.csr_array) -> Transform:
    (rows, columns), entries = matrix.shape, matrix.tocoo()
    offsets, which, counts = np.unique(
        entries.col - entries.row, return_inverse=True, return_counts=True
    )
    full = counts >= _MIN_FILL * rows
    if not full.any():
        return _by_gathers(matrix)
    diagonals = {int(at): np.zeros((rows, 1)) for at in offsets[full]}
    for at, values in diagonals.items():
        own = offsets[which] == at
        values[entries.row[own], 0] = entries.data[own]
    entries.data = entries.data * ~full[which]
    entries.eliminate_zeros()
    rest = [_by_gathers(sparse.csr_array(entries))] if entries.nnz else []
    before, after = max(0, -min(diagonals)), max(0, max(diagonals) + rows - columns)

    def multiply(x: Tensor) -> Tensor:
        padded = ops.pad(x, [[before, after], [0, 0]])
        terms = [
            padded[before + at :][:rows] * constant(values, x) for at, values in diagonals.items()
        ]
        return add_all(terms + [part(x) for part in rest])

    return multiply


def _reduced(
    values: Tensor, reduce: Callable[..., Tensor], combine: Callable[..., Tensor], fill: float
) -> Tensor:
    """Reduces axis 0 in blocks of rows.

    XLA splits the reduction of an axis over `_MAX_AXIS` into several kernels, and wakes other
    threads for more than `_MAX_REDUCED` values. For few values, both cost more than the work.
    """
    rows, *rest = values.shape
    size = math.prod(values.shape)
    is_small = rows <= _FEW_ROWS and size <= _FEW_VALUES
    blocks = math.ceil(rows / _MAX_AXIS if is_small else size / _MAX_REDUCED)
    if 1 < blocks <= min(rows, _MAX_UNROLLED):
        if rows % blocks:
            values = ops.pad(values, [[0, -rows % blocks]] + [[0, 0]] * len(rest), "constant", fill)
        values = functools.reduce(combine, ops.split(values, blocks))
    return reduce(values, axis=0)
