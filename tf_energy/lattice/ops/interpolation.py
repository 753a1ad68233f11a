"""Interpolation in many lattices of one shape at once.

A kernel is `(vertices, lattices)` with the vertices in C order. A point is one
`(lattices, batch)` tensor for each axis, inside `[0, size - 1]`. The batch comes last so that
every elementwise loop runs over contiguous memory.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from tf_energy.lattice.ops.backend import transposed

# Looking up a corner costs about as much as multiplying by this many vertices.
_VERTICES_PER_CORNER = 64
_MAX_DENSE_SIZE = 8


def hypercube(kernel: tf.Tensor, point: Sequence[tf.Tensor], sizes: Sequence[int]) -> tf.Tensor:
    """Returns the multilinear interpolation, `(lattices, batch)`.

    The trailing half of the axes is contracted by one batched matrix product, so no tensor has
    more than about `sqrt(vertices)` entries for each lattice and example. In a grid that is large
    beside a cell, only the corners of each point's cell are read.
    """
    if math.prod(sizes) > _VERTICES_PER_CORNER * 2 ** len(sizes) or max(sizes) > _MAX_DENSE_SIZE:
        return _from_corners(kernel, point, sizes)
    half = len(sizes) // 2
    matrix = tf.reshape(transposed(kernel), [kernel.shape[1], math.prod(sizes[:half]), -1])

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
    rank = len(sizes)

    # Written out, the gradient scatters once for each vertex of the simplex instead of twice.
    @tf.custom_gradient
    def interpolate(values: tf.Tensor, x: tf.Tensor) -> tuple[tf.Tensor, Callable[..., list]]:
        corner, offsets, strides = _locate(x, sizes)
        each = tf.unstack(offsets)
        # Ties go to the lower axis.
        wins = {(a, b): each[a] >= each[b] for a, b in itertools.combinations(range(rank), 2)}
        walked = [[corner + int(strides[a + 1 :].sum())] for a in range(rank)]
        for (a, b), first in wins.items():
            first = tf.cast(first, tf.int32)
            walked[b].append(first * strides[a])
            walked[a].append(first * -strides[b])
        before = tf.stack([tf.add_n(steps) for steps in walked])
        after = before + strides[:, None, None]
        rises = tf.gather(values, after) - tf.gather(values, before)

        def gradient(upstream: tf.Tensor) -> list[tf.Tensor]:
            # A vertex weighs the offset of the step that leads to it, less that of the next.
            later = tf.cast(after[None] > after[:, None], x.dtype)
            least = tf.reduce_min(offsets, axis=0)
            following = tf.reduce_max(later * (offsets - least), axis=1) + least
            following *= tf.cast(after < corner + int(strides.sum()), x.dtype)
            shares = tf.concat([1 - tf.reduce_max(offsets, 0, True), offsets - following], 0)
            places, amounts = tf.concat([corner[None], after], 0), upstream * shares
            return [_scatter(places, amounts, values.shape[0]), upstream * rises]

        return tf.gather(values, corner) + tf.reduce_sum(offsets * rises, axis=0), gradient

    return interpolate(tf.reshape(kernel, [-1]), tf.stack(point))


INTERPOLATIONS = {"hypercube": hypercube, "simplex": simplex}


def _locate(x: tf.Tensor, sizes: Sequence[int]) -> tuple[tf.Tensor, tf.Tensor, np.ndarray]:
    """For stacked points: the lowest corner in the flat kernel, offsets from it, and strides."""
    lattices = x.shape[1]
    strides = lattices * np.array([math.prod(sizes[a + 1 :]) for a in range(len(sizes))], np.int32)
    corner = tf.range(lattices)[:, None]
    if max(sizes) == 2:
        return tf.broadcast_to(corner, tf.shape(x)[1:]), x, strides
    # Clipping as integers keeps even a NaN's corner inside the kernel.
    cells = tf.clip_by_value(tf.cast(x, tf.int32), 0, np.array(sizes, np.int32)[:, None, None] - 2)
    return (
        corner + tf.reduce_sum(cells * strides[:, None, None], 0),
        x - tf.cast(cells, x.dtype),
        strides,
    )


def _from_corners(kernel: tf.Tensor, point: Sequence[tf.Tensor], sizes: Sequence[int]) -> tf.Tensor:
    @tf.custom_gradient
    def interpolate(values: tf.Tensor, x: tf.Tensor) -> tuple[tf.Tensor, Callable[..., list]]:
        corner, offsets, strides = _locate(x, sizes)
        steps = np.array(list(itertools.product((0, 1), repeat=len(sizes))), np.int32) @ strides
        places = corner[:, None] + steps[:, None]
        cell = tf.gather(values, places)
        weights = [[1 - offset, offset] for offset in tf.unstack(offsets)]

        def gradient(upstream: tf.Tensor) -> list[tf.Tensor]:
            slopes = _derivatives(cell, weights, [[-1.0, 1.0]] * len(sizes))
            return [
                _scatter(places, _outer([[upstream], *weights]), values.shape[0]),
                upstream * tf.stack(slopes),
            ]

        return _contract(cell, weights)[:, 0], gradient

    return interpolate(tf.reshape(kernel, [-1]), tf.stack(point))


def _scatter(places: tf.Tensor, amounts: tf.Tensor, size: int) -> tf.Tensor:
    return tf.scatter_nd(tf.reshape(places, [-1, 1]), tf.reshape(amounts, [-1]), [size])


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
