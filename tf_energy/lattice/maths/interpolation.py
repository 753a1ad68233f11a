"""Interpolation in many lattices of one shape at once.

A kernel is `(vertices, lattices)` with the vertices in C order. A point is one
`(lattices, batch)` tensor for each axis, inside `[0, size - 1]`. The batch comes last so that
every elementwise loop runs over contiguous memory.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from tf_energy._checks import invalid

MAX_VERTICES = 2**26


def count_vertices(owner: str, sizes: Sequence[int], lattices: int = 1) -> int:
    """Returns the vertices of one lattice, refusing grids that would not fit in memory."""
    vertices = math.prod(sizes)
    if vertices * lattices > MAX_VERTICES:
        allowed = (
            f"small enough for {MAX_VERTICES:,} vertices in all, not {vertices * lattices:,} (use"
            " fewer inputs a lattice, an ensemble, or the Kronecker-factored parameterization)"
        )
        raise invalid("lattice_sizes", owner, allowed, list(sizes))
    return vertices


def hypercube(kernel: tf.Tensor, point: Sequence[tf.Tensor], sizes: Sequence[int]) -> tf.Tensor:
    """Returns the multilinear interpolation, `(lattices, batch)`.

    The trailing half of the axes is contracted by one batched matrix product, so no tensor has
    more than about `sqrt(vertices)` entries for each lattice and example.
    """
    half = len(sizes) // 2
    matrix = tf.reshape(tf.transpose(kernel), [kernel.shape[1], math.prod(sizes[:half]), -1])

    # Written out, the gradient takes half the time of the derived one under XLA.
    @tf.custom_gradient
    def interpolate(matrix: tf.Tensor, *point: tf.Tensor) -> tuple[tf.Tensor, Callable[..., list]]:
        weights = [_axis_weights(x, size) for x, size in zip(point, sizes, strict=True)]
        trailing = _outer(weights[half:])
        partial = tf.matmul(matrix, trailing)

        def gradient(upstream: tf.Tensor) -> list[tf.Tensor]:
            slopes = [_axis_slopes(x, size) for x, size in zip(point, sizes, strict=True)]
            leading = _outer([[upstream], *weights[:half]])
            other = tf.matmul(matrix, leading, transpose_a=True)
            return [
                tf.matmul(leading, trailing, transpose_b=True),
                *(upstream * d for d in _derivatives(partial, weights[:half], slopes[:half])),
                *_derivatives(other, weights[half:], slopes[half:]),
            ]

        return _contract(partial, weights[:half])[:, 0], gradient

    return interpolate(matrix, *point)


def simplex(kernel: tf.Tensor, point: Sequence[tf.Tensor], sizes: Sequence[int]) -> tf.Tensor:
    """Returns the simplex interpolation, `(lattices, batch)`.

    The walk from a cell's lowest corner steps along the axes in order of falling offset.
    Comparing all pairs of offsets places each step without a sort.
    """
    vertices, lattices = kernel.shape
    values = tf.reshape(tf.transpose(kernel), [-1])
    strides = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
    cells = [_cell(x, size) for x, size in zip(point, sizes, strict=True)]
    offsets = tf.stack([x - cell for x, cell in zip(point, cells, strict=True)])
    corner = tf.range(lattices)[:, None] * vertices
    corner += tf.add_n([tf.cast(c, tf.int32) * s for c, s in zip(cells, strides, strict=True)])

    step = np.array(strides, np.int32)[:, None, None]
    before = corner
    for axis, offset in enumerate(tf.unstack(offsets)):
        wins_ties = (np.arange(len(sizes)) > axis)[:, None, None]
        earlier = (offset > offsets) | (wins_ties & tf.equal(offset, offsets))
        before += tf.cast(earlier, tf.int32) * strides[axis]
    rises = tf.gather(values, before + step) - tf.gather(values, before)
    return tf.gather(values, corner) + tf.reduce_sum(offsets * rises, axis=0)


INTERPOLATIONS = {"hypercube": hypercube, "simplex": simplex}


def hat_weights(x: tf.Tensor, size: int) -> tf.Tensor:
    """Returns the weight of each vertex of one axis, `(lattices, size, batch)`."""
    vertices = tf.range(size, dtype=x.dtype)[:, None]
    cell = _cell(x, size)
    offset, above = (x - cell)[:, None], vertices - cell[:, None]
    return (
        tf.cast(tf.equal(above, 0), x.dtype) * (1 - offset)
        + tf.cast(tf.equal(above, 1), x.dtype) * offset
    )


def _cell(x: tf.Tensor, size: int) -> tf.Tensor:
    """The lower vertex of the interval that holds `x`; the last vertex closes the last one."""
    if size == 2:
        return tf.zeros_like(x)
    return tf.stop_gradient(tf.clip_by_value(tf.floor(x), 0, size - 2))


def _axis_weights(x: tf.Tensor, size: int) -> list[tf.Tensor]:
    if size == 2:
        return [1 - x, x]
    return [tf.nn.relu(1 - tf.abs(x - vertex)) for vertex in range(size)]


def _axis_slopes(x: tf.Tensor, size: int) -> list[tf.Tensor]:
    if size == 2:
        return [-1.0, 1.0]
    cell = _cell(x, size)
    inside = [0.0, *(tf.cast(tf.equal(cell, low), x.dtype) for low in range(size - 1)), 0.0]
    return [inside[vertex] - inside[vertex + 1] for vertex in range(size)]


def _outer(weights: Sequence[Sequence[tf.Tensor]]) -> tf.Tensor:
    """The products of one weight from each axis, `(lattices, combinations, batch)`."""
    product = tf.stack(weights[-1], axis=1)
    for axis in reversed(weights[:-1]):
        product = tf.concat([weight[:, None] * product for weight in axis], axis=1)
    return product


def _contract(grid: tf.Tensor, weights: Sequence[Sequence[tf.Tensor]]) -> tf.Tensor:
    """Sums out the leading axes that are flattened into `(lattices, vertices, batch)`."""
    for axis in weights:
        terms = [
            part * (tf.expand_dims(weight, 1) if tf.is_tensor(weight) else weight)
            for part, weight in zip(tf.split(grid, len(axis), axis=1), axis, strict=True)
        ]
        grid = sum(terms[1:], terms[0])
    return grid


def _derivatives(
    grid: tf.Tensor, weights: Sequence[Sequence[tf.Tensor]], slopes: Sequence[Sequence[tf.Tensor]]
) -> list[tf.Tensor]:
    """The derivative of the full contraction along each axis."""
    derivatives = []
    for axis, slope in enumerate(slopes):
        derivatives.append(_contract(grid, [slope, *weights[axis + 1 :]])[:, 0])
        grid = _contract(grid, weights[axis : axis + 1])
    return derivatives
