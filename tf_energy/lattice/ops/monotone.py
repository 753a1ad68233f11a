"""Exact projections in closed form: isotonic regression, monotone envelopes and the simplex.

The nearest non-decreasing sequence is `min over j >= k of max over i <= j of mean(values[i..j])`.
Raising a value never lowers that result, so pooling one axis of a grid keeps the order along the
others, and one pass over the axes is enough. It pools values at their mean, which lets training
settle at the constrained optimum.

Envelopes are cheaper. The least monotone function above some values and the greatest one below
them are both monotone, so their mean is too. It stays inside the range of the values and leaves
monotone values alone.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np
from keras import ops
from scipy import sparse

from tf_energy.lattice.ops.backend import (
    Tensor,
    Transform,
    as_tensor,
    constant,
    gather,
    matmul,
    model_constant,
    widened,
)
from tf_energy.lattice.ops.products import column_sums
from tf_energy.lattice.ops.solvers import stack_padded

# Pooling a line takes time for the square of its length. Past this, an envelope stands in.
_MAX_MEANS = 2**24
_MAX_UNROLLED, _MAX_WINDOWS = 6, 32
# `order_pooling` lists the subsets of each group of linked rows.
_MAX_ORDERED, _MAX_LINKED = 64, 6
# Up to this many rows, comparing all pairs is faster under XLA than a sort.
_MAX_PAIRED = 128


def pool_grid(kernel: Tensor, sizes: Sequence[int], increasing: np.ndarray) -> Tensor:
    """Returns `kernel` made exactly non-decreasing along some axes of each grid.

    Args:
        kernel: `(vertices, grids)`, with the vertices in C order.
        sizes: The shape of a grid.
        increasing: Booleans `(axes, grids)`, or `(axes, 1)` if the grids agree.
    """
    shape = kernel.shape
    for axis, size in enumerate(sizes):
        chosen = np.asarray(increasing[axis], bool)
        if chosen.any():
            lines = ops.reshape(kernel, [math.prod(sizes[:axis]), size, -1, shape[1]])
            pooled = _pool(lines)
            kernel = pooled if chosen.all() else ops.where(model_constant(chosen), pooled, lines)
    return ops.reshape(kernel, shape)


def min_max(means: Tensor, runs: np.ndarray) -> Tensor:
    """Returns `min over j >= k of max over i <= j of means[i, j]`; `(n, n, m)` to `(n, m)`.

    Only indices with the same label in the `(n, m or 1)` array `runs` are compared.
    """
    upper = np.tri(len(runs), dtype=bool).T[..., None] & (runs[:, None] == runs)
    most = ops.max(ops.where(upper, means, -np.inf), axis=0)
    return ops.min(ops.where(upper.swapaxes(0, 1), most[:, None], np.inf), axis=0)


def _pool(lines: Tensor) -> Tensor:
    """Isotonic regression along axis 1 of a tensor with four axes."""
    size = lines.shape[1]
    if size <= _MAX_UNROLLED:
        return ops.concatenate(_pool_short(ops.split(lines, size, axis=1)), axis=1)
    turned = ops.transpose(lines, [1, 0, 2, 3])
    values = ops.reshape(turned, [size, -1])
    if size * math.prod(lines.shape) > _MAX_MEANS:
        pooled = envelope_mean(values)
    else:
        most = ops.cast(_greatest_means(widened(values)), lines.dtype)
        pooled = -ops.flip(_running_max(-ops.flip(most, 0)), 0)
    return ops.transpose(ops.reshape(pooled, turned.shape), [1, 0, 2, 3])


def _greatest_means(values: Tensor) -> Tensor:
    """For each row, the greatest mean of a window of rows that ends there."""
    size = values.shape[0]
    padded = ops.concatenate([ops.full_like(values, -np.inf), values], 0)

    # Sums, not differences of running sums: rounding then keeps the order of two lines.
    def widen(width: Tensor, total: Tensor, most: Tensor) -> tuple[Tensor, ...]:
        total = total + ops.slice(padded, [size - width, 0], tuple(values.shape))
        return width + 1, total, ops.maximum(most, total / ops.cast(width + 1, total.dtype))

    state: tuple[Tensor, ...] = 1, values, values
    if size > _MAX_WINDOWS:
        return ops.while_loop(lambda width, *_: width < size, widen, state)[2]
    for _ in range(size - 1):
        state = widen(*state)
    return state[2]


def _pool_short(values: list[Tensor]) -> list[Tensor]:
    """The same with min and max swapped, written out so that it fuses into one elementwise loop."""
    pooled: list[Tensor] = []
    for start in range(len(values)):
        means, total = [values[start]], values[start]
        for value in values[start + 1 :]:
            total = total + value
            means.append(total / (len(means) + 1))
        for end in reversed(range(len(means) - 1)):
            means[end] = ops.minimum(means[end], means[end + 1])
        pooled[start:] = map(ops.maximum, pooled[start:], means) if start else means
    return pooled


def envelope_mean(values: Tensor) -> Tensor:
    """Returns `(rows, columns)` values made non-decreasing down each column."""
    # Reversing the rows and the sign turns the lower envelope into an upper one.
    both = _running_max(ops.concatenate([values, -ops.flip(values, 0)], axis=1))
    upper, mirrored = ops.split(both, 2, axis=1)
    return 0.5 * upper - 0.5 * ops.flip(mirrored, 0)


def monotone_pairs(values: Tensor, pairs: np.ndarray) -> Tensor:
    """Returns `values` with `values[low] <= values[high]` for each row of `pairs`.

    Args:
        values: `(entries, ...)`.
        pairs: `(pairs, 2)` indices, closed under transitivity.
    """
    low, high = pairs.T

    def greatest(values: Tensor, sources: np.ndarray, targets: np.ndarray) -> Tensor:
        return ops.segment_max(gather(values, sources), as_tensor(targets), values.shape[0])

    upper = ops.maximum(values, greatest(values, low, high))
    lower = ops.minimum(values, -greatest(-values, high, low))
    return 0.5 * upper + 0.5 * lower


def order_pooling(pairs: np.ndarray) -> Transform | None:
    """Returns isotonic regression under a partial order, unless it links too many rows.

    Row `k` becomes the max over upper sets `U` of the min over lower sets `L`, both holding `k`,
    of the mean over `U & L`. Rows in order compare the same means, so rounding keeps their order.

    Args:
        pairs: `(pairs, 2)` rows of a `(rows, columns)` tensor, each `(low, high)`.
    """
    members, edges = np.unique(pairs, return_inverse=True)
    low, high = edges.reshape(-1, 2).T
    graph = sparse.coo_array((np.ones(len(low)), (low, high)), shape=(len(members),) * 2)
    _, labels = sparse.csgraph.connected_components(graph)
    if len(members) > _MAX_ORDERED or np.bincount(labels).max() > _MAX_LINKED:
        return None
    blocks = []
    for row, label in enumerate(labels):
        linked = labels == label
        sets = np.zeros((2 ** linked.sum(), len(members)), bool)
        sets[:, linked] = list(itertools.product((False, True), repeat=linked.sum()))
        sets = sets[sets[:, row]]
        uppers, lowers = (
            sets[(sets[:, a] <= sets[:, b]).all(axis=1)] for a, b in ((low, high), (high, low))
        )
        blocks.append(uppers[:, None] & lowers)
    padded = stack_padded(blocks, axis=2, padding="edge")
    sets, index = np.unique(padded.reshape(-1, len(members)), axis=0, return_inverse=True)
    index = index.reshape(padded.shape[:3]).astype(np.int32)
    shares = sets / sets.sum(axis=1, keepdims=True)

    def pool(values: Tensor) -> Tensor:
        means = matmul(constant(shares, values), gather(values, members))
        pooled = ops.max(ops.min(gather(means, index), axis=1), axis=0)
        return ops.scatter_update(values, members[:, None], pooled)

    return pool


def _running_max(values: Tensor) -> Tensor:
    """Returns the running maximum down the rows, in a logarithmic number of steps."""
    shift = 1
    while shift < values.shape[0]:
        values = ops.maximum(values, ops.concatenate([values[:shift], values[:-shift]], axis=0))
        shift *= 2
    return values


def simplex_threshold(values: Tensor, total: float | Tensor, unlimited: int = 0) -> Tensor:
    """Returns each column's `t` with `sum(relu(values - t)) - unlimited * t == total`.

    The values that give up `t` are those at which that sum is still within `total`.

    Args:
        values: `(rows, columns)`.
        total: A scalar or `(columns,)`.
        unlimited: How many further values give up `t` however small they are.
    """
    rows = values.shape[0]
    if rows > _MAX_PAIRED:
        values = -ops.sort(-values, axis=0)
        above = ops.cumsum(values, 0) - values * constant(np.arange(1, rows + 1)[:, None], values)
    else:
        above = column_sums(ops.relu(values[:, None] - values))
    giving = ops.cast((above - unlimited * values if unlimited else above) <= total, values.dtype)
    return (column_sums(giving * values) - total) / (column_sums(giving) + unlimited)
