"""Smoothness penalties: `l1 * sum(|t|) + l2 * sum(t ** 2)` over finite differences `t`.

Amounts are NumPy constants, so a term whose amounts are all zero costs nothing.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np
from keras import ops
from numpy.typing import ArrayLike

from tf_energy.lattice.ops.backend import (
    Tensor,
    constant,
    model_constant,
)

# The order of the differences of a curve's outputs that each penalty takes.
CURVE_ORDERS = {"laplacian": 1, "hessian": 2, "wrinkle": 3}


def curve_penalty(
    outputs: Tensor,
    order: int,
    l1: ArrayLike,
    l2: ArrayLike,
    lengths: np.ndarray | None = None,
    cyclic: bool = False,
) -> Tensor:
    """Returns the summed penalty of some curves.

    Args:
        outputs: `(keypoints, curves)`.
        order: A value of `CURVE_ORDERS`.
        l1: A scalar or `(curves,)`.
        l2: Likewise.
        lengths: The `(curves,)` real keypoints of padded curves. Padding is not penalized.
        cyclic: Whether the first output follows the last. Not for padded curves.
    """
    terms = outputs
    for _ in range(order):
        terms = ops.concatenate([terms, terms[:1]], 0) if cyclic else terms
        terms = terms[1:] - terms[:-1]
    real = True if lengths is None else np.arange(terms.shape[0])[:, None] + order < lengths
    return _penalty(terms, np.multiply(l1, real), np.multiply(l2, real))


def laplacian(kernel: Tensor, sizes: Sequence[int], l1: ArrayLike, l2: ArrayLike) -> Tensor:
    """Returns the penalty on the difference along every edge.

    Args:
        kernel: `(vertices, lattices)`.
        sizes: The shape of a lattice.
        l1: A scalar, `(axes, 1)` or `(axes, lattices)`.
        l2: Likewise.
    """
    first, second = (np.ones((len(sizes), 1)) * np.asarray(amount) for amount in (l1, l2))
    total = constant(0, kernel)
    for axis in range(len(sizes)):
        if first[axis].any() or second[axis].any():
            total = total + _penalty(_differences(kernel, sizes, [axis]), first[axis], second[axis])
    return total


def torsion(kernel: Tensor, sizes: Sequence[int], l1: ArrayLike, l2: ArrayLike) -> Tensor:
    """Returns the penalty on the twist of every face.

    Args:
        kernel: `(vertices, lattices)`.
        sizes: The shape of a lattice.
        l1: A scalar, which weighs every pair of axes; or `(axes, 1)` or `(axes, lattices)`, and
            then a pair weighs the product of its two amounts.
        l2: Likewise.
    """
    total = constant(0, kernel)
    for a, b in itertools.combinations(range(len(sizes)), 2):
        first, second = (x[a] * x[b] if x.ndim else x for x in map(np.asarray, (l1, l2)))
        if first.any() or second.any():
            total = total + _penalty(_differences(kernel, sizes, [a, b]), first, second)
    return total


def _differences(kernel: Tensor, sizes: Sequence[int], axes: Sequence[int]) -> Tensor:
    """Differences along each of the increasing `axes` in turn, with the lattices last."""
    shape = list(sizes)
    for axis in axes:
        lines = ops.reshape(kernel, [math.prod(shape[:axis]), shape[axis], -1, kernel.shape[-1]])
        if shape[axis] == 2:
            low, high = ops.split(lines, 2, axis=1)
        else:
            low, high = lines[:, :-1], lines[:, 1:]
        kernel = high - low
        shape[axis] -= 1
    return kernel


def _penalty(terms: Tensor, l1: np.ndarray, l2: np.ndarray) -> Tensor:
    total = constant(0, terms)
    for amount, size in ((l1, ops.abs), (l2, ops.square)):
        if np.any(amount):
            total = total + ops.sum(size(terms) * model_constant(amount, terms))
    return total
