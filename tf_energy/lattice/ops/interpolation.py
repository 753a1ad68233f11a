"""Interpolation in many lattices of one shape at once.

A kernel is `(vertices, lattices)` with the vertices in C order. A point is one
`(lattices, batch)` tensor for each axis, inside `[0, size - 1]`. The batch comes last so that
every elementwise loop runs over contiguous memory.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
from keras import ops

from tf_energy.lattice.ops.backend import (
    Gradient,
    Tensor,
    add_all,
    clip,
    constant,
    custom_gradient,
    gather,
    matmul,
    transposed,
)

# Looking up a corner costs about as much as multiplying by this many vertices.
_VERTICES_PER_CORNER = 64
_MAX_DENSE_SIZE = 8

# Outside its grid a lattice stays flat, falls to 0 within one step, or continues its outer cells.
Edge = Literal["clip", "fade", "extrapolate"]


def hypercube(kernel: Tensor, point: Sequence[Tensor], sizes: Sequence[int]) -> Tensor:
    """Returns the multilinear interpolation, `(lattices, batch)`.

    The trailing half of the axes is contracted by one batched matrix product, so no tensor has
    more than about `sqrt(vertices)` entries for each lattice and example. In a grid that is large
    beside a cell, only the corners of each point's cell are read.
    """
    if math.prod(sizes) > _VERTICES_PER_CORNER * 2 ** len(sizes) or max(sizes) > _MAX_DENSE_SIZE:
        return _from_corners(kernel, point, sizes)
    half = len(sizes) // 2
    matrix = ops.reshape(transposed(kernel), [kernel.shape[1], math.prod(sizes[:half]), -1])

    # Written out, the gradient takes half the time of the derived one under XLA.
    @custom_gradient
    def interpolate(matrix: Tensor, *point: Tensor) -> tuple[Tensor, Gradient]:
        point = tuple(ops.expand_dims(x, 1) for x in point)
        weights = [_axis_weights(x, size) for x, size in zip(point, sizes, strict=True)]
        trailing = _outer(weights[half:])
        partial = matmul(matrix, trailing)

        def gradient(upstream: Tensor) -> tuple[Tensor, ...]:
            slopes = [_axis_slopes(x, size) for x, size in zip(point, sizes, strict=True)]
            leading = _outer([[upstream[:, None]], *weights[:half]])
            other = matmul(matrix, leading, transpose_a=True)
            return (
                matmul(leading, trailing, transpose_b=True),
                *(upstream * d for d in _derivatives(partial, weights[:half], slopes[:half])),
                *_derivatives(other, weights[half:], slopes[half:]),
            )

        return _contract(partial, weights[:half])[:, 0], gradient

    return interpolate(matrix, *point)


def simplex(kernel: Tensor, point: Sequence[Tensor], sizes: Sequence[int]) -> Tensor:
    """Returns the simplex interpolation, `(lattices, batch)`.

    The walk from a cell's lowest corner steps along the axes in order of falling offset.
    Comparing all pairs of offsets places each step without a sort.
    """
    rank = len(sizes)

    # Written out, the gradient scatters once for each vertex of the simplex instead of twice.
    @custom_gradient
    def interpolate(values: Tensor, x: Tensor) -> tuple[Tensor, Gradient]:
        corner, offsets, strides = _locate(x, sizes)
        each = ops.unstack(offsets)
        # Ties go to the lower axis.
        wins = {(a, b): each[a] >= each[b] for a, b in itertools.combinations(range(rank), 2)}
        walked = [[corner + int(strides[a + 1 :].sum())] for a in range(rank)]
        for (a, b), first in wins.items():
            first = ops.cast(first, "int32")
            walked[b].append(first * int(strides[a]))
            walked[a].append(first * -int(strides[b]))
        before = ops.stack([add_all(steps) for steps in walked])
        after = before + constant(strides[:, None, None], before)
        rises = gather(values, after) - gather(values, before)

        def gradient(upstream: Tensor) -> tuple[Tensor, ...]:
            # A vertex weighs the offset of the step that leads to it, less that of the next.
            later = ops.cast(after[None] > after[:, None], x.dtype)
            least = ops.min(offsets, axis=0)
            following = ops.max(later * (offsets - least), axis=1) + least
            following = following * ops.cast(after < corner + int(strides.sum()), x.dtype)
            at_corner = 1 - ops.max(offsets, 0, keepdims=True)
            shares = ops.concatenate([at_corner, offsets - following], 0)
            places, amounts = ops.concatenate([corner[None], after], 0), upstream * shares
            return _scatter(places, amounts, values.shape[0]), upstream * rises

        return gather(values, corner) + ops.sum(offsets * rises, axis=0), gradient

    return interpolate(ops.reshape(kernel, [-1]), ops.stack(point))


INTERPOLATIONS = {"hypercube": hypercube, "simplex": simplex}


def within_grid(
    interpolate: Callable[[Sequence[Tensor]], Tensor], x: Tensor, sizes: Sequence[int], edge: Edge
) -> Tensor:
    """Applies an interpolation to `(rank, lattices, batch)` coordinates that may lie anywhere."""
    top = sizes[0] - 1 if len(set(sizes)) == 1 else np.array(sizes)[:, None, None] - 1
    inside = x if edge == "extrapolate" else clip(x, 0, top)
    outputs = interpolate(ops.unstack(inside))
    if edge == "fade":
        return math.prod(ops.unstack(ops.relu(1 - ops.abs(x - inside))), start=outputs)
    return outputs


def _locate(x: Tensor, sizes: Sequence[int]) -> tuple[Tensor, Tensor, np.ndarray]:
    """For stacked points: the lowest corner in the flat kernel, offsets from it, and strides."""
    lattices = x.shape[1]
    strides = lattices * np.array([math.prod(sizes[a + 1 :]) for a in range(len(sizes))], np.int32)
    corner = ops.convert_to_tensor(np.arange(lattices, dtype=np.int32)[:, None])
    if max(sizes) == 2:
        return ops.broadcast_to(corner, ops.shape(x)[1:]), x, strides
    # Clipping as integers keeps even a NaN's corner inside the kernel.
    cells = clip(ops.cast(x, "int32"), 0, np.array(sizes)[:, None, None] - 2)
    corner = corner + ops.sum(cells * constant(strides[:, None, None], cells), 0)
    return corner, x - ops.cast(cells, x.dtype), strides


def _from_corners(kernel: Tensor, point: Sequence[Tensor], sizes: Sequence[int]) -> Tensor:
    @custom_gradient
    def interpolate(values: Tensor, x: Tensor) -> tuple[Tensor, Gradient]:
        corner, offsets, strides = _locate(x, sizes)
        steps = np.array(list(itertools.product((0, 1), repeat=len(sizes))), np.int32) @ strides
        places = corner[:, None] + constant(steps[:, None], corner)
        cell = gather(values, places)
        weights = [[1 - offset, offset] for offset in ops.unstack(offsets[:, :, None])]

        def gradient(upstream: Tensor) -> tuple[Tensor, ...]:
            slopes = _derivatives(cell, weights, [[-1.0, 1.0]] * len(sizes))
            amounts = _outer([[upstream[:, None]], *weights])
            return _scatter(places, amounts, values.shape[0]), upstream * ops.stack(slopes)

        return _contract(cell, weights)[:, 0], gradient

    return interpolate(ops.reshape(kernel, [-1]), ops.stack(point))


def _scatter(places: Tensor, amounts: Tensor, size: int) -> Tensor:
    return ops.scatter(ops.reshape(places, [-1, 1]), ops.reshape(amounts, [-1]), [size])


def _axis_weights(x: Tensor, size: int) -> list[Tensor]:
    if size == 2:
        return [1 - x, x]
    return [ops.relu(1 - ops.abs(x - vertex)) for vertex in range(size)]


def _axis_slopes(x: Tensor, size: int) -> list[Tensor]:
    if size == 2:
        return [-1.0, 1.0]
    # The last vertex closes the last cell.
    cell = clip(ops.floor(ops.stop_gradient(x)), 0, size - 2)
    inside = [0.0, *(ops.cast(cell == low, x.dtype) for low in range(size - 1)), 0.0]
    return [inside[vertex] - inside[vertex + 1] for vertex in range(size)]


def _outer(weights: Sequence[Sequence[Tensor]]) -> Tensor:
    """`(lattices, combinations, batch)` products of a `(lattices, 1, batch)` weight an axis."""
    product = ops.concatenate(weights[-1], axis=1)
    for axis in reversed(weights[:-1]):
        product = ops.concatenate([weight * product for weight in axis], axis=1)
    return product


def _contract(grid: Tensor, weights: Sequence[Sequence[Tensor]]) -> Tensor:
    """Sums out the leading axes that are flattened into `(lattices, vertices, batch)`."""
    for axis in weights:
        parts = ops.split(grid, len(axis), axis=1)
        terms = [part * weight for part, weight in zip(parts, axis, strict=True)]
        grid = sum(terms[1:], terms[0])
    return grid


def _derivatives(
    grid: Tensor, weights: Sequence[Sequence[Tensor]], slopes: Sequence[Sequence[Tensor]]
) -> list[Tensor]:
    """The derivative of the full contraction along each axis."""
    derivatives = []
    for axis, slope in enumerate(slopes):
        derivatives.append(_contract(grid, [slope, *weights[axis + 1 :]])[:, 0])
        grid = _contract(grid, weights[axis : axis + 1])
    return derivatives
