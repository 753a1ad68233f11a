"""Real units with quadratic energies.

A Gaussian has one on the line, and a ReLU on the half-line. The dReLU family has one on each side
of zero: a single law, in four sets of coordinates.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import ClassVar, NamedTuple, Self

import numpy as np
import tensorflow as tf

from tf_energy._checks import invalid
from tf_energy.rbm.arrays import require
from tf_energy.rbm.layers.base import ExponentialFamily, Layer, Moments, Parameters, Values
from tf_energy.rbm.streams import Noise
from tf_energy.rbm.truncated_normal import Excess, excess, excess_quantile

_ETA_LIMIT = 0.9999  # Training keeps the `eta` of a pReLU layer within this of zero.


def _half_line(field: tf.Tensor, precision: tf.Tensor) -> Excess:
    """The law with weight `exp(field x - precision x^2 / 2)` on `x >= 0`."""
    width = tf.math.rsqrt(precision)
    law = excess(-field * width)
    return Excess(law.log_mass + tf.math.log(width), law.mean * width, law.var * (width * width))


def _sample_half_line(field: tf.Tensor, width: tf.Tensor, noise: Noise) -> tf.Tensor:
    """Draws from `_half_line(field, 1 / width^2)`."""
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
        return _half_line(self.theta + inputs, tf.abs(self.gamma))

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
        return _sample_half_line(self.theta + inputs, tf.math.rsqrt(tf.abs(self.gamma)), noise)

    def _matching(self, mean: np.ndarray, var: np.ndarray, epsilon: float) -> Values:
        # The precision of a Gaussian, and the field that gives the mean, by Newton's method.
        width = np.sqrt(var + epsilon)
        target = np.maximum(mean, epsilon) / width
        a = tf.constant(1 / target - target, tf.float64)
        for _ in range(6):
            law = excess(a)
            a += (law.mean - target) / law.var
        return {"theta": -a / width, "gamma": 1 / width**2}


class Sides(NamedTuple):
    """The fields and the positive precisions on each side of zero."""

    theta_p: tf.Tensor
    theta_n: tf.Tensor
    gamma_p: tf.Tensor
    gamma_n: tf.Tensor


class DoubleReLU(ExponentialFamily):
    """Real units with a quadratic energy on each side of zero.

    The moment slots are `<xp>`, `<xn>`, `<xp^2>`, `<xn^2>`, with `xp = max(x, 0)` and
    `xn = min(x, 0)`.
    """

    def _sides(self) -> Sides:
        raise NotImplementedError

    @classmethod
    def _from_sides(cls, sides: Sides) -> Parameters:
        raise NotImplementedError

    @classmethod
    def from_layer(cls, layer: Layer) -> Self:
        """Returns a layer with the same energy as a Gaussian or any layer of this family."""
        if isinstance(layer, Gaussian):
            sides = Sides(layer.theta, layer.theta, tf.abs(layer.gamma), tf.abs(layer.gamma))
        elif isinstance(layer, DoubleReLU):
            sides = layer._sides()
        else:
            allowed = "a Gaussian, dReLU, pReLU, xReLU or nsReLU layer"
            raise invalid("layer", f"{cls.__name__}.from_layer", allowed, layer)
        return cls(**cls._from_sides(sides))

    def _coefficients(self) -> Moments:
        sides = self._sides()
        return -sides.theta_p, -sides.theta_n, sides.gamma_p / 2, sides.gamma_n / 2

    def _statistics(self, x: tf.Tensor) -> Moments:
        positive = tf.nn.relu(x)
        negative = x - positive
        return positive, negative, positive * positive, negative * negative

    def _first_two(self, moments: Moments) -> Moments:
        return moments[0] + moments[1], moments[2] + moments[3]

    def _halves(self, inputs: tf.Tensor) -> tuple[Excess, Excess, tf.Tensor]:
        """The laws of `x` given `x > 0` and of `-x` given `x < 0`, and the log odds of `x > 0`."""
        sides = self._sides()
        up = _half_line(sides.theta_p + inputs, sides.gamma_p)
        down = _half_line(-(sides.theta_n + inputs), sides.gamma_n)
        return up, down, up.log_mass - down.log_mass

    def _cgfs(self, inputs: tf.Tensor) -> tf.Tensor:
        up, down, odds = self._halves(inputs)
        # Not `maximum` and `abs`, whose gradients disagree where the sides tie.
        larger = tf.where(odds >= 0, up.log_mass, down.log_mass)
        return larger + tf.nn.softplus(tf.where(odds >= 0, -odds, odds))

    def _moments(self, inputs: tf.Tensor) -> Moments:
        up, down, odds = self._halves(inputs)
        p, q = tf.sigmoid(odds), tf.sigmoid(-odds)
        above, below = p * up.mean, q * down.mean
        return above, -below, p * up.var + above * up.mean, q * down.var + below * down.mean

    def _mean(self, inputs: tf.Tensor) -> tf.Tensor:
        return self._first_two(self._moments(inputs))[0]

    def _var(self, inputs: tf.Tensor) -> tf.Tensor:
        up, down, odds = self._halves(inputs)
        p, q, gap = tf.sigmoid(odds), tf.sigmoid(-odds), up.mean + down.mean
        return p * up.var + q * down.var + (p * gap) * (q * gap)

    def _mode(self, inputs: tf.Tensor) -> tf.Tensor:
        sides = self._sides()
        up, down = tf.nn.relu(sides.theta_p + inputs), tf.nn.relu(-(sides.theta_n + inputs))
        positive = up * tf.math.rsqrt(sides.gamma_p) >= down * tf.math.rsqrt(sides.gamma_n)
        return tf.where(positive, up / sides.gamma_p, -down / sides.gamma_n)

    def _sample(self, inputs: tf.Tensor, noise: Noise) -> tf.Tensor:
        sides = self._sides()
        positive = noise.uniform() < tf.sigmoid(self._halves(inputs)[2])
        field = tf.where(positive, sides.theta_p + inputs, -(sides.theta_n + inputs))
        width = tf.where(positive, tf.math.rsqrt(sides.gamma_p), tf.math.rsqrt(sides.gamma_n))
        size = _sample_half_line(field, width, noise)
        return tf.where(positive, size, -size)

    def _matching(self, mean: np.ndarray, var: np.ndarray, epsilon: float) -> Values:
        theta, gamma = tf.constant(mean / (var + epsilon)), tf.constant(1 / (var + epsilon))
        return self._from_sides(Sides(theta, theta, gamma, gamma))


class dReLU(DoubleReLU):
    """Real units with a quadratic energy on each side of zero.

    The energy is `|gamma_p| x^2 / 2 - theta_p x` above zero, and the same with `_n` below. Such a
    unit can learn to be Gaussian, sparse or bimodal.

    >>> from tf_energy import rbm
    >>> layer = rbm.dReLU(theta_p=-1.0, theta_n=1.0, shape=(1,))  # Ignores inputs from -1 to 1.
    >>> layer.mode_from_inputs([[-3.0], [0.5], [3.0]]).numpy().tolist()
    [[-2.0], [0.0], [2.0]]

    Args:
        theta_p, theta_n: The fields above and below zero: a number, or an array of the layer's
            shape; zero by default.
        gamma_p, gamma_n: The precisions, likewise; 1 by default, and never zero.
        shape: The shape of one state; by default that of the parameters.
        dtype: float32 or float64; by default float64 if any parameter array is.
    """

    parameters: ClassVar[Mapping[str, float]] = {
        "theta_p": 0.0,
        "theta_n": 0.0,
        "gamma_p": 1.0,
        "gamma_n": 1.0,
    }
    field_names = ("theta_p", "theta_n")
    scale_powers: ClassVar[Mapping[str, int]] = {
        "theta_p": 1,
        "theta_n": 1,
        "gamma_p": 2,
        "gamma_n": 2,
    }

    theta_p: tf.Variable
    theta_n: tf.Variable
    gamma_p: tf.Variable
    gamma_n: tf.Variable

    def _sides(self) -> Sides:
        return Sides(self.theta_p, self.theta_n, tf.abs(self.gamma_p), tf.abs(self.gamma_n))

    @classmethod
    def _from_sides(cls, sides: Sides) -> Parameters:
        return sides._asdict()


class _SharedScale(DoubleReLU):
    """Coordinates in which the sides share `theta` and `gamma`, and differ by `delta` and `eta`."""

    scale_powers: ClassVar[Mapping[str, int]] = {"theta": 1, "gamma": 2, "delta": 1}

    gamma: tf.Variable
    delta: tf.Variable
    xi: tf.Variable

    def _stiffness(self) -> tuple[tf.Tensor, tf.Tensor]:
        """`1 / (1 + eta)` and `1 / (1 - eta)`, here for `eta = xi / (1 + |xi|)`."""
        above = tf.nn.relu(self.xi)
        below = above - self.xi  # Not a second relu: the gradient at zero must come from one side.
        size = 1 + above + below
        return size / (1 + 2 * above), size / (1 + 2 * below)

    def _sides(self) -> Sides:
        up, down = self._stiffness()
        gamma = tf.abs(self.gamma)
        return Sides(
            self.theta + self.delta * up, self.theta - self.delta * down, gamma * up, gamma * down
        )

    @classmethod
    def _from_sides(cls, sides: Sides) -> Parameters:
        theta_p, theta_n, gamma_p, gamma_n = sides
        total = gamma_p + gamma_n
        gamma = 2 * gamma_p * (gamma_n / total)
        coordinates = {
            "theta": theta_p * (gamma_n / total) + theta_n * (gamma_p / total),
            "gamma": gamma,
            "delta": gamma * (theta_p - theta_n) / total,
            "eta": (gamma_n - gamma_p) / total,
            "xi": (gamma_n - gamma_p) / (2 * tf.minimum(gamma_p, gamma_n)),
        }
        if "gamma" not in cls.parameters:
            allowed = "1, so rescale the units first"
            require("gamma", f"a layer made {cls.__name__}", allowed, gamma, abs(gamma - 1) < 1e-6)
        return {name: coordinates[name] for name in cls.parameters}


class pReLU(_SharedScale):
    """A dReLU with sides `gamma / (1 +- eta)` and `theta +- delta / (1 +- eta)`, `|eta| < 1`.

    >>> from tf_energy import rbm
    >>> layer = rbm.pReLU.from_layer(rbm.dReLU(gamma_p=[1.0], gamma_n=[3.0]))
    >>> layer.gamma.numpy().tolist(), layer.eta.numpy().tolist()
    ([1.5], [0.5])

    Args:
        theta: The fields: a number, or an array of the layer's shape; zero by default.
        gamma: The precisions, likewise; 1 by default, and never zero.
        delta: How the fields of the sides differ, likewise; zero by default.
        eta: How their precisions differ, strictly inside (-1, 1); zero by default.
        shape: The shape of one state; by default that of the parameters.
        dtype: float32 or float64; by default float64 if any parameter array is.
    """

    parameters: ClassVar[Mapping[str, float]] = {
        "theta": 0.0,
        "gamma": 1.0,
        "delta": 0.0,
        "eta": 0.0,
    }

    eta: tf.Variable

    def check_parameters(self) -> None:
        super().check_parameters()
        eta = tf.convert_to_tensor(self.eta)
        require("eta", "pReLU", "strictly inside (-1, 1); xReLU has no bound", eta, abs(eta) < 1)

    def _stiffness(self) -> tuple[tf.Tensor, tf.Tensor]:
        return 1 / (1 + self.eta), 1 / (1 - self.eta)

    def _variable(self, name: str, value: tf.Tensor) -> tf.Variable:
        return tf.Variable(value, name=name, constraint=_clip_eta if name == "eta" else None)


class xReLU(_SharedScale):
    """A pReLU with `eta = xi / (1 + |xi|)`, so that no parameter is bounded.

    >>> from tf_energy import rbm
    >>> rbm.xReLU.from_layer(rbm.dReLU(gamma_p=[1.0], gamma_n=[3.0])).xi.numpy().tolist()
    [1.0]

    Args:
        theta: The fields: a number, or an array of the layer's shape; zero by default.
        gamma: The precisions, likewise; 1 by default, and never zero.
        delta: How the fields of the sides differ, likewise; zero by default.
        xi: How their precisions differ, likewise; zero by default.
        shape: The shape of one state; by default that of the parameters.
        dtype: float32 or float64; by default float64 if any parameter array is.
    """

    parameters: ClassVar[Mapping[str, float]] = {
        "theta": 0.0,
        "gamma": 1.0,
        "delta": 0.0,
        "xi": 0.0,
    }


class nsReLU(_SharedScale):
    """An xReLU with `gamma = 1`, which leaves no freedom of scale between units and weights.

    Args:
        theta: The fields: a number, or an array of the layer's shape; zero by default.
        delta: How the fields of the sides differ, likewise; zero by default.
        xi: How their precisions differ, likewise; zero by default.
        shape: The shape of one state; by default that of the parameters.
        dtype: float32 or float64; by default float64 if any parameter array is.
    """

    parameters: ClassVar[Mapping[str, float]] = {"theta": 0.0, "delta": 0.0, "xi": 0.0}
    scale_powers: ClassVar[Mapping[str, int]] = {}

    @property
    def gamma(self) -> tf.Tensor:
        """Ones."""
        return tf.ones_like(self.theta)

    def _matching(self, mean: np.ndarray, var: np.ndarray, epsilon: float) -> Values:
        return {"theta": mean}


def _clip_eta(eta: tf.Tensor) -> tf.Tensor:
    return tf.clip_by_value(eta, -_ETA_LIMIT, _ETA_LIMIT)
