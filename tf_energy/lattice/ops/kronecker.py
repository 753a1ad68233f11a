"""Kronecker-factored lattices: `mean over terms of scale * product over axes of factor(x)`.

The factors are `(size, axes, terms, lattices)` and the scales `(terms, lattices)`. Points are as
in `interpolation`. The caller adds the bias, which is `fixed_bias` if the output is bounded.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import keras
import numpy as np
from keras import ops

from tf_energy.lattice.ops.backend import (
    Tensor,
    clip,
    constant,
    matmul,
    split,
    transposed,
    widened,
)
from tf_energy.lattice.ops.monotone import pool_grid

Bounds = tuple[float, float]


def kronecker(factors: Tensor, scale: Tensor, point: Sequence[Tensor]) -> Tensor:
    """Returns the outputs without their bias, `(lattices, batch)`."""
    size, _, terms, _ = factors.shape
    x = ops.stack(point)
    if size == 2:
        starts, ends = ops.unstack(factors[..., None])
        products = _product(starts + (ends - starts) * x[:, None])
        return ops.sum(products * (scale[..., None] / terms), axis=0)
    tables = transposed(factors, [1, 3, 2, 0])
    # At a tie the first argument gets the gradient, so a vertex has the slope of the cell above.
    tops = constant([[1]] * (size - 2) + [[np.inf]], factors)
    into = x[:, :, None] - constant(np.arange(size - 1)[:, None], x)
    ramps = ops.minimum(tops, ops.maximum(into, 0))
    products = _product(tables[..., :1] + matmul(tables[..., 1:] - tables[..., :-1], ramps))
    return ops.sum(products * (transposed(scale)[..., None] / terms), axis=1)


def fixed_bias(bounds: Bounds) -> float:
    """Returns the middle of two bounds, the only one, or 0."""
    return float(np.mean([bound for bound in bounds if math.isfinite(bound)] or [0]))


def scale_limits(bounds: Bounds) -> Bounds:
    """Returns the range of scales that keeps the output inside `bounds`."""
    return bounds[0] - fixed_bias(bounds), bounds[1] - fixed_bias(bounds)


def initial_signs(terms: int, bounds: Bounds) -> np.ndarray:
    """Returns alternating signs for the scales, or the one sign that a single bound allows."""
    low, high = scale_limits(bounds)
    return (-1.0) ** np.arange(terms) if low and high else np.full(terms, np.sign(low + high))


def project_scale(scale: Tensor, bounds: Bounds) -> Tensor:
    """Returns `scale` inside `scale_limits`."""
    return clip(scale, *scale_limits(bounds))


def project_factors(
    factors: Tensor, scale: Tensor, increasing: np.ndarray, bounds: Bounds
) -> Tensor:
    """Returns factors with which each lattice is monotone and bounded.

    Args:
        factors: `(size, axes, terms, lattices)`.
        scale: `(terms, lattices)`, before or after `project_scale`. Only its signs matter.
        increasing: Booleans `(axes, lattices)`, or `(axes, 1)` if the lattices agree.
        bounds: The range of the output, infinite where it is open.
    """
    size, axes, terms, lattices = factors.shape
    increasing = np.asarray(increasing, bool)
    finite = np.isfinite(bounds)
    if increasing.any():
        # With one bound a scale has a fixed sign, even while it rests at zero.
        falling = float(finite[1]) if finite.sum() == 1 else ops.cast(scale < 0, factors.dtype)
        signs = 1 - 2 * falling
        each = np.broadcast_to(increasing[:, None], (axes, terms, lattices)).reshape(1, -1)
        pooled = pool_grid(ops.reshape(signs * factors, [size, -1]), [size], each)
        factors = signs * ops.reshape(pooled, factors.shape)
    signed = increasing.any(axis=0) | (finite.sum() == 1)
    if signed.any():
        factors = ops.where(signed, ops.relu(factors), factors)
    if finite.all():
        # The margin keeps the roundings of many axes from adding up to more than 1e-6.
        wide = widened(factors)
        excess = ops.mean(ops.log(ops.max(ops.abs(wide), axis=0)), axis=0)
        dtypes = [keras.backend.standardize_dtype(x.dtype) for x in (factors, wide, wide)]
        margin = sum(float(np.finfo(dtype).eps) for dtype in dtypes)
        shrink = ops.exp(-excess) * (1 - margin)
        factors = ops.cast(ops.where(excess > 0, wide * shrink, wide), factors.dtype)
    return factors


def _product(values: Tensor) -> Tensor:
    """The product over axis 0, by halves: XLA would repeat a chain for each factor's gradient."""
    while values.shape[0] > 1:
        count = values.shape[0]
        first, second, *odd = split(values, [count // 2] * 2 + [1] * (count % 2))
        values = ops.concatenate([first * second, *odd], axis=0)
    return ops.squeeze(values, 0)
