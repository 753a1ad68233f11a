"""Units with one quadratic potential: Gaussian on the line, ReLU on the half-line."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import ClassVar

import numpy as np
import tensorflow as tf

from tf_energy.rbm.layers.base import ExponentialFamily, Moments, Values
from tf_energy.rbm.streams import Noise
from tf_energy.rbm.truncated_normal import Excess, excess, excess_quantile


def half_line(field: tf.Tensor, precision: tf.Tensor) -> Excess:
    """The law with weight `exp(field x - precision x^2 / 2)` on `x >= 0`."""
    width = tf.math.rsqrt(precision)
    law = excess(-field * width)
    return Excess(law.log_mass + tf.math.log(width), law.mean * width, law.var * (width * width))


def sample_half_line(field: tf.Tensor, width: tf.Tensor, noise: Noise) -> tf.Tensor:
    """Draws from `half_line(field, 1 / width^2)`."""
    return width * excess_quantile(-field * width, noise.uniform())


class _Quadratic(ExponentialFamily):
    parameters: ClassVar[Mapping[str, float]] = {"theta": 0.0, "gamma": 1.0}
    scale_powers: ClassVar[Mapping[str, int]] = {"theta": 1, "gamma": 2}

    gamma: tf.Variable

    def _coefficients(self) -> Moments:
        return -self.theta, tf.abs(self.gamma) / 2


class Gaussian(_Quadratic):
    """Real units with energy `|gamma| x^2 / 2 - theta x`. Moment slots: `<x>`, `<x^2>`.

    >>> from tf_energy import rbm
    >>> mean, var = rbm.Gaussian(theta=[1.0], gamma=4.0).meanvar_from_inputs([1.0])
    >>> mean.numpy().tolist(), var.numpy().tolist()
    ([0.5], [0.25])

    Args:
        theta: The fields: a number, or an array of the layer's shape; zero by default.
        gamma: The precisions, likewise; 1 by default, and never zero.
        shape: The shape of one state; by default that of the parameters.
        dtype: float32 or float64; by default float64 if any parameter array is.
    """

    def _cgfs(self, inputs: tf.Tensor) -> tf.Tensor:
        spread = tf.math.log(2 * math.pi / tf.abs(self.gamma))
        return ((self.theta + inputs) * self._mean(inputs) + spread) / 2

    def _mean(self, inputs: tf.Tensor) -> tf.Tensor:
        return (self.theta + inputs) / tf.abs(self.gamma)

    def _var(self, inputs: tf.Tensor) -> tf.Tensor:
        return tf.ones_like(inputs) / tf.abs(self.gamma)

    def _mode(self, inputs: tf.Tensor) -> tf.Tensor:
        return self._mean(inputs)

    def _sample(self, inputs: tf.Tensor, noise: Noise) -> tf.Tensor:
        return self._mean(inputs) + noise.normal() * tf.math.rsqrt(tf.abs(self.gamma))

    def _matching(self, mean: np.ndarray, var: np.ndarray, epsilon: float) -> Values:
        return {"theta": mean / (var + epsilon), "gamma": 1 / (var + epsilon)}


class ReLU(_Quadratic):
    """Units `x >= 0` with energy `|gamma| x^2 / 2 - theta x`. Moment slots: `<x>`, `<x^2>`.

    >>> from tf_energy import rbm
    >>> rbm.ReLU(shape=(2,)).mode_from_inputs([-3.0, 3.0]).numpy().tolist()
    [0.0, 3.0]

    Args:
        theta: The fields: a number, or an array of the layer's shape; zero by default.
        gamma: The precisions, likewise; 1 by default, and never zero.
        shape: The shape of one state; by default that of the parameters.
        dtype: float32 or float64; by default float64 if any parameter array is.
    """

    domain = "finite and at least 0"

    def _law(self, inputs: tf.Tensor) -> Excess:
        return half_line(self.theta + inputs, tf.abs(self.gamma))

    def _energies(self, x: tf.Tensor) -> tf.Tensor:
        return tf.where(x < 0, tf.constant(math.inf, x.dtype), super()._energies(x))

    def _contains(self, x: tf.Tensor) -> tf.Tensor:
        return tf.math.is_finite(x) & (x >= 0)

    def _cgfs(self, inputs: tf.Tensor) -> tf.Tensor:
        return self._law(inputs).log_mass

    def _mean(self, inputs: tf.Tensor) -> tf.Tensor:
        return self._law(inputs).mean

    def _var(self, inputs: tf.Tensor) -> tf.Tensor:
        return self._law(inputs).var

    def _moments(self, inputs: tf.Tensor) -> Moments:
        law = self._law(inputs)
        return law.mean, law.var + law.mean * law.mean

    def _mode(self, inputs: tf.Tensor) -> tf.Tensor:
        return tf.nn.relu(self.theta + inputs) / tf.abs(self.gamma)

    def _sample(self, inputs: tf.Tensor, noise: Noise) -> tf.Tensor:
        return sample_half_line(self.theta + inputs, tf.math.rsqrt(tf.abs(self.gamma)), noise)

    def _matching(self, mean: np.ndarray, var: np.ndarray, epsilon: float) -> Values:
        # The precision of a Gaussian, and the field that gives the mean, by Newton's method.
        width = np.sqrt(var + epsilon)
        target = np.maximum(mean, epsilon) / width
        a = tf.constant(1 / target - target, tf.float64)
        for _ in range(6):
            law = excess(a)
            a += (law.mean - target) / law.var
        return {"theta": -a / width, "gamma": 1 / width**2}
