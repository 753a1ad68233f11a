"""Kronecker-factored lattices: `mean over terms of scale * product over axes of factor(x)`.

The factors are `(size, axes, terms, lattices)` and the scales `(terms, lattices)`. Points are as
in `interpolation`. The caller adds the bias, which is `fixed_bias` if the output is bounded.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tf_energy.lattice.ops.backend import transposed
from tf_energy.lattice.ops.monotone import pool_grid

Bounds = tuple[float, float]


def kronecker(factors: tf.Tensor, scale: tf.Tensor, point: Sequence[tf.Tensor]) -> tf.Tensor:
    """Returns the outputs without their bias, `(lattices, batch)`."""
    size, _, terms, _ = factors.shape
    x = tf.stack(point)
    if size == 2:
        starts, ends = tf.unstack(factors[..., None])
        products = _product(starts + (ends - starts) * x[:, None])
        return tf.reduce_sum(products * (scale[..., None] / terms), axis=0)
    tables = transposed(factors, [1, 3, 2, 0])
    # At a tie the first argument gets the gradient, so a vertex has the slope of the cell above.
    tops = tf.constant([[1]] * (size - 2) + [[np.inf]], factors.dtype)
    into = x[:, :, None] - tf.range(size - 1, dtype=factors.dtype)[:, None]
    ramps = tf.minimum(tops, tf.maximum(into, 0))
    products = _product(tables[..., :1] + tf.matmul(tables[..., 1:] - tables[..., :-1], ramps))
    return tf.reduce_sum(products * (transposed(scale)[..., None] / terms), axis=1)


def fixed_bias(bounds: Bounds) -> float:
    """Returns the middle of two bounds, the only one, or 0."""
    return float(np.mean([bound for bound in bounds if math.isfinite(bound)] or [0]))


def scale_limits(bounds: Bounds) -> Bounds:
    """Returns the range of scales that keeps the output inside `bounds`."""
    return bounds[0] - fixed_bias(bounds), bounds[1] - fixed_bias(bounds)


def project_scale(scale: tf.Tensor, bounds: Bounds) -> tf.Tensor:
    """Returns `scale` inside `scale_limits`."""
    return tf.clip_by_value(scale, *scale_limits(bounds))


def project_factors(
    factors: tf.Tensor, scale: tf.Tensor, increasing: np.ndarray, bounds: Bounds
) -> tf.Tensor:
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
        falling = np.array(finite[1]) if finite.sum() == 1 else scale < 0
        signs = 1 - 2 * tf.cast(falling, factors.dtype)
        each = np.broadcast_to(increasing[:, None], (axes, terms, lattices)).reshape(1, -1)
        pooled = pool_grid(tf.reshape(signs * factors, [size, -1]), [size], each)
        factors = signs * tf.reshape(pooled, factors.shape)
    signed = increasing.any(axis=0) | (finite.sum() == 1)
    if signed.any():
        factors = tf.where(signed, tf.nn.relu(factors), factors)
    if finite.all():
        # In float64, so that the roundings of many axes do not add up to more than 1e-6.
        wide = tf.cast(factors, tf.float64)
        excess = tf.reduce_mean(tf.math.log(tf.reduce_max(tf.abs(wide), axis=0)), axis=0)
        shrink = tf.exp(-excess) * (1 - np.finfo(factors.dtype.as_numpy_dtype).eps.astype(float))
        factors = tf.cast(tf.where(excess > 0, wide * shrink, wide), factors.dtype)
    return factors


def _product(values: tf.Tensor) -> tf.Tensor:
    """The product over axis 0, by halves: XLA would repeat a chain for each factor's gradient."""
    while values.shape[0] > 1:
        count = values.shape[0]
        first, second, *odd = tf.split(values, [count // 2] * 2 + [1] * (count % 2))
        values = tf.concat([first * second, *odd], axis=0)
    return tf.squeeze(values, 0)
