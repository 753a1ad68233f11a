"""A quantile function as a TensorFlow Probability distribution."""

from __future__ import annotations

import math

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
from numpy.typing import ArrayLike
from scipy import stats

from tf_energy.lattice.spec.quantiles import polyline


class QuantileDistribution(tfp.distributions.Distribution):
    """A float64 distribution whose quantiles are piecewise linear in the log-odds of their level.

    Its tails are therefore exponential. On the floor, `log_prob` is that of the mass there.

    Args:
        logits: `(knots,)` increasing log-odds of levels.
        knots: `(knots, rows)` increasing quantiles at those levels. The rows are the batch.
        floor: All that would lie below this value lies on it.
        name: For TensorFlow's operations.
    """

    def __init__(
        self,
        logits: ArrayLike,
        knots: ArrayLike,
        floor: float = -math.inf,
        name: str = "QuantileDistribution",
    ) -> None:
        parameters = {"logits": logits, "knots": knots, "floor": floor, "name": name}
        self._logits, self._floor = np.asarray(logits, float), floor
        self._knots = tf.convert_to_tensor(knots, tf.float64)
        super().__init__(
            dtype=tf.float64,
            reparameterization_type=tfp.distributions.FULLY_REPARAMETERIZED,
            validate_args=False,
            allow_nan_stats=True,
            parameters=parameters,
            name=name,
        )

    def _batch_shape(self) -> tf.TensorShape:
        return self._knots.shape[1:]

    def _event_shape(self) -> tf.TensorShape:
        return tf.TensorShape([])

    def _quantile(self, value: tf.Tensor) -> tf.Tensor:
        logits = tf.math.log(value) - tf.math.log1p(-value)
        return tf.maximum(polyline(logits, self._logits, self._knots, tf), self._floor)

    def _sample_n(self, n: tf.Tensor, seed: tf.Tensor | int | None = None) -> tf.Tensor:
        uniform = tfp.distributions.Uniform(tf.zeros_like(self._knots[0]) + 1e-300, 1)
        return self._quantile(uniform.sample(n, seed))

    def _cdf(self, value: tf.Tensor) -> tf.Tensor:
        chances = tf.sigmoid(polyline(value, self._knots, self._logits, tf))
        return tf.where(value < self._floor, tf.zeros_like(chances), chances)

    def _log_prob(self, value: tf.Tensor) -> tf.Tensor:
        logits, slopes = polyline(value, self._knots, self._logits, tf), self._slopes()
        slope = slopes[0] + tf.zeros_like(logits)
        for at in range(1, len(self._logits) - 1):
            slope = tf.where(logits >= self._logits[at], slopes[at], slope)
        mass = tf.math.log_sigmoid(logits)
        density = mass + tf.math.log_sigmoid(-logits) - tf.math.log(slope)
        on_floor = tf.where(value == self._floor, mass, -math.inf * tf.ones_like(mass))
        return tf.where(value > self._floor, density, on_floor)

    def _mean(self) -> tf.Tensor:
        """The median, plus the integral of the survival function above it, less the CDF's below."""
        start = polyline(
            tf.constant(max(self._floor, -1e300), tf.float64), self._knots, self._logits, tf
        )
        edges = tf.maximum(np.r_[-math.inf, self._logits[1:-1], math.inf][:, None], start)
        # An antiderivative of the survival function above 0, and of minus the CDF below it.
        areas = -tf.math.softplus(-abs(edges))
        median = self._quantile(tf.constant(0.5, tf.float64))
        return median + tf.reduce_sum((areas[1:] - areas[:-1]) * self._slopes(), axis=0)

    def _variance(self) -> tf.Tensor:
        logits = np.linspace(-25, 25, 1001)
        weights = stats.logistic.pdf(logits)
        values = tf.maximum(polyline(logits[:, None], self._logits, self._knots, tf), self._floor)
        return tf.tensordot(weights / weights.sum(), (values - self._mean()) ** 2, 1)

    def _slopes(self) -> tf.Tensor:
        return (self._knots[1:] - self._knots[:-1]) / np.diff(self._logits)[:, None]
