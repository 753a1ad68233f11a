"""The standard normal restricted to `(a, inf)`, accurate at any `a`, also in float32.

For `t >= 0` everything follows, without cancellation, from one tail of Laplace's continued
fraction, `s(t) = 2 / (t + 3 / (t + 4 / ...))`: the mean exceeds `t` by `r = 1 / (t + s)`, the
variance is `r (s - r)`, and the Mills ratio is `1 / (t + r)`. Formulas built on `erfcx` or
`log_ndtr` subtract nearly equal numbers instead, and lose every digit of the variance by `a = 100`.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from tf_energy.rbm.arrays import as_float
from tf_energy.rbm.streams import Seed, Streams

_ROOT_TWO_PI = math.sqrt(2 * math.pi)
_PIVOT = 4.0  # The `t` that lands in the middle of the polynomial's range.
_DEGREE = {tf.float32: 13, tf.float64: 25}
_CORRECTIONS = {tf.float32: 1, tf.float64: 2}


class Excess(NamedTuple):
    """The law of `x = z - a` given `z > a`, whose weight is `exp(-x^2 / 2 - a x)` on `x >= 0`."""

    log_mass: tf.Tensor
    mean: tf.Tensor
    var: tf.Tensor


def excess(a: tf.Tensor) -> Excess:
    """Returns the log of the total weight, the mean and the variance, each shaped like `a`."""
    above, depth = _sides(a)
    t = tf.where(above, a, depth)
    s, r = _fraction(t)
    mills = 1 / (t + r)
    height = tf.exp(-0.5 * depth * depth)
    mass = _ROOT_TWO_PI - height * mills
    hazard = height / mass
    return Excess(
        tf.math.log(tf.where(above, mills, mass)) + 0.5 * depth * depth,
        tf.where(above, r, depth + hazard),
        tf.where(above, r * (s - r), 1 - hazard * (depth + hazard)),
    )


def excess_quantile(a: tf.Tensor, survival: tf.Tensor) -> tf.Tensor:
    """Returns the `x >= 0` that is exceeded with probability `survival`: a sampler with no loop."""
    above, depth = _sides(a)
    t = tf.where(above, a, depth)
    r = _fraction(t)[1]
    # Below zero, find which half of the normal the point is in, and solve for a half-normal.
    cut = tf.exp(-0.5 * depth * depth) / (_ROOT_TWO_PI * (t + r))
    right, left = survival * (1 - cut), cut + (1 - survival) * (1 - cut)
    target = -tf.math.log(tf.where(above, survival, 2 * tf.minimum(right, left)))
    start = tf.nn.relu(a)
    r = tf.where(above, r, tf.constant(2 / _ROOT_TWO_PI, a.dtype))
    hazard = start + r

    def step(gap: tf.Tensor, hazard: tf.Tensor, r: tf.Tensor) -> tf.Tensor:
        # -log survival has slope `hazard` and curvature `hazard * r`: solve that parabola.
        return 2 * gap / (hazard * (1 + tf.sqrt(1 + 2 * gap * r / hazard)))

    x = step(target, hazard, r)
    for _ in range(_CORRECTIONS[a.dtype]):
        r = _fraction(start + x)[1]
        reached = x * (start + 0.5 * x) + tf.math.log((start + x + r) / hazard)
        x += step(target - reached, start + x + r, r)
    return tf.nn.relu(depth + tf.where(above | (right < left), x, -x))


def truncated_normal_meanvar(a: ArrayLike) -> tuple[tf.Tensor, tf.Tensor]:
    """Gives the moments of a standard normal that exceeds `a`, accurately at any `a`.

    >>> from tf_energy import rbm
    >>> [round(float(each), 3) for each in rbm.truncated_normal_meanvar(0.0)]
    [0.798, 0.363]

    Args:
        a: Lower bounds, of any shape.

    Returns:
        The mean and the variance, each shaped like `a`.
    """
    bound = as_float(a)
    law = excess(bound)
    # Below zero `a + law.mean` cancels, while the mean is also the inverse of the total weight.
    return tf.where(bound >= 0, bound + law.mean, tf.exp(-law.log_mass)), law.var


def sample_truncated_normal(a: ArrayLike, seed: Seed = None) -> tf.Tensor:
    """Draws standard normals that exceed `a`, with no rejection loop.

    >>> from tf_energy import rbm
    >>> (rbm.sample_truncated_normal([-1.0, 50.0], seed=0).numpy() > [-1, 50]).tolist()
    [True, True]

    Args:
        a: Lower bounds, of any shape.
        seed: The same seed gives the same draws.

    Returns:
        One draw for each bound, shaped like `a`.
    """
    # The draw is within ten deviations of zero, so a lower bound only costs digits.
    bound = tf.maximum(as_float(a), -10)
    survival = Streams.from_seed(seed).split(tf.size(bound)).uniform((), bound.dtype)
    return bound + excess_quantile(bound, tf.reshape(survival, tf.shape(bound)))


def _sides(a: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Whether `a >= 0`, and `max(-a, 0)`. Unlike `abs`, this keeps gradients right at zero."""
    above = a >= 0
    return above, tf.where(above, tf.zeros_like(a), -a)


def _fraction(t: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """`s(t)` and `r(t)` for `t >= 0`."""
    inverse = 1 / (t + _PIVOT)
    y = 1 - 2 * _PIVOT * inverse
    s = inverse * tf.math.polyval(
        [tf.constant(c, t.dtype) for c in _coefficients(_DEGREE[t.dtype])], y
    )
    return s, 1 / (t + s)


@functools.cache
def _coefficients(degree: int) -> list[float]:
    """Interpolates `(t + pivot) s(t)` in `y = (t - pivot) / (t + pivot)`, highest power first."""

    def scaled_tail(y: float) -> float:
        t = _PIVOT * (1 + y) / (1 - y)
        if t < 0.5:  # The fraction converges slowly here, where erfc loses nothing.
            hazard = 2 * math.exp(-t * t / 2) / (_ROOT_TWO_PI * math.erfc(t / math.sqrt(2)))
            return (t + _PIVOT) * (1 / (hazard - t) - t)
        return (t + _PIVOT) * functools.reduce(lambda s, k: k / (t + s), range(2000, 1, -1), 0.0)

    series = np.polynomial.chebyshev.chebinterpolate(np.vectorize(scaled_tail), degree)
    return np.polynomial.chebyshev.cheb2poly(series)[::-1].tolist()
