"""Units with finitely many states."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import ClassVar, Self

import numpy as np
import tensorflow as tf

from tf_energy._checks import invalid
from tf_energy.rbm.alphabets import codes_for
from tf_energy.rbm.arrays import Array, Shape, sum_last
from tf_energy.rbm.layers.base import ExponentialFamily, Layer, Moments, States, Values
from tf_energy.rbm.streams import Noise

MAX_COLLECTED_ENTRIES = 2**28


class Discrete(Layer):
    """A layer whose sites each take one of a few states, which allows exact sums.

    Args:
        shape, dtype: As for `Layer`, after the parameters.

    Attributes:
        values: The values of a unit.
    """

    values: ClassVar[tuple[float, ...]]

    @property
    def colors(self) -> int:
        """The number of states of one site."""
        return len(self.values)

    @property
    def num_states(self) -> int:
        """The number of states of the layer."""
        return self.colors**self.num_sites

    def encode(self, codes: tf.Tensor) -> tf.Tensor:
        """From integers in `[0, colors)`, `(*batch, *site_shape)`, to states."""
        states = tf.constant(self.values[0], self.dtype)
        for code, value in enumerate(self.values[1:], 1):
            states = tf.where(codes == code, tf.constant(value, self.dtype), states)
        return states

    def decode(self, x: tf.Tensor) -> tf.Tensor:
        """From states to int32 codes, `(*batch, *site_shape)`."""
        codes = tf.cast(x == self.values[1], tf.int32)
        for code, value in enumerate(self.values[2:], 2):
            codes = tf.where(x == value, code, codes)
        return codes

    def numbered_states(self, numbers: tf.Tensor) -> tf.Tensor:
        """Returns the states with int64 `numbers`, `(n,)`. The last site varies fastest."""
        places = self.colors ** np.arange(self.num_sites, dtype=np.int64)[::-1]
        codes = tf.cast(numbers[:, None] // places % self.colors, tf.int32)
        return self.encode(tf.reshape(codes, (-1, *self.site_shape)))

    def collect_states(self) -> tf.Tensor:
        """Returns every state, `(num_states, *shape)`, if that is at most 2^28 numbers."""
        if self.num_states * self.size > MAX_COLLECTED_ENTRIES:
            raise ValueError(
                f"{self!r} has {self.colors}^{self.num_sites} states, too many to "
                f"collect: the result may hold at most {MAX_COLLECTED_ENTRIES:,} numbers."
            )
        return self.numbered_states(tf.range(self.num_states, dtype=tf.int64))

    def _contains(self, x: tf.Tensor) -> tf.Tensor:
        return functools.reduce(tf.logical_or, (x == value for value in self.values))


class _Fields(Discrete, ExponentialFamily):
    """Discrete units with energy `-theta x`."""

    parameters: ClassVar[Mapping[str, float]] = {"theta": 0.0}

    def _coefficients(self) -> Moments:
        return (-self.theta,)

    def _statistics(self, x: tf.Tensor) -> Moments:
        return (x,)

    def _moments(self, inputs: tf.Tensor) -> Moments:
        return (self._mean(inputs),)

    def _first_two(self, moments: Moments) -> Moments:
        return moments[0], moments[0]


class Binary(_Fields):
    """Units in {0, 1} with energy `-theta x`. The one moment slot is `<x>`.

    >>> from tf_energy import rbm
    >>> rbm.Binary(shape=(3,)).mean_from_inputs([-40.0, 0.0, 40.0]).numpy().round(3).tolist()
    [0.0, 0.5, 1.0]

    Args:
        theta: The fields, an array of the layer's shape; zero by default.
        shape: The shape of one state; by default that of the parameters.
        dtype: float32 or float64; by default float64 if any parameter array is.
    """

    values = (0.0, 1.0)
    domain = "0 or 1"

    def cgf_above(self, inputs: tf.Tensor, other: Self, other_inputs: tf.Tensor) -> tf.Tensor:
        if type(self)._cgfs is not Binary._cgfs:
            return super().cgf_above(inputs, other, other_inputs)
        own, factor = _softplus_parts(self.theta + inputs)
        theirs, divisor = _softplus_parts(other.theta + other_inputs)
        return sum_last(own - theirs + tf.math.log(factor / divisor), len(self.shape))

    def _cgfs(self, inputs: tf.Tensor) -> tf.Tensor:
        return tf.nn.softplus(self.theta + inputs)

    def _mean(self, inputs: tf.Tensor) -> tf.Tensor:
        return tf.sigmoid(self.theta + inputs)

    def _var(self, inputs: tf.Tensor) -> tf.Tensor:
        return _logistic_variance(self.theta + inputs)

    def _mode(self, inputs: tf.Tensor) -> tf.Tensor:
        return tf.cast(self.theta + inputs > 0, self.dtype)

    def _sample(self, inputs: tf.Tensor, noise: Noise) -> tf.Tensor:
        return tf.cast(noise.uniform() < self._mean(inputs), self.dtype)

    def _matching(self, mean: np.ndarray, var: np.ndarray, epsilon: float) -> Values:
        mean = np.clip(mean, epsilon, 1 - epsilon)
        return {"theta": np.log(mean / (1 - mean))}


class Spin(_Fields):
    """Units in {-1, 1} with energy `-theta x`. The one moment slot is `<x>`.

    >>> from tf_energy import rbm
    >>> rbm.Spin(theta=[1.0, -2.0]).mode_from_inputs().numpy().tolist()
    [1.0, -1.0]

    Args:
        theta: The fields, an array of the layer's shape; zero by default.
        shape: The shape of one state; by default that of the parameters.
        dtype: float32 or float64; by default float64 if any parameter array is.
    """

    values = (-1.0, 1.0)
    domain = "-1 or 1"

    def _cgfs(self, inputs: tf.Tensor) -> tf.Tensor:
        field = self.theta + inputs
        return tf.nn.softplus(2 * field) - field

    def _mean(self, inputs: tf.Tensor) -> tf.Tensor:
        return tf.tanh(self.theta + inputs)

    def _var(self, inputs: tf.Tensor) -> tf.Tensor:
        return 4 * _logistic_variance(2 * (self.theta + inputs))

    def _mode(self, inputs: tf.Tensor) -> tf.Tensor:
        return 2 * tf.cast(self.theta + inputs > 0, self.dtype) - 1

    def _sample(self, inputs: tf.Tensor, noise: Noise) -> tf.Tensor:
        return 2 * tf.cast(noise.uniform() < tf.sigmoid(2 * (self.theta + inputs)), self.dtype) - 1

    def _first_two(self, moments: Moments) -> Moments:
        return moments[0], tf.ones_like(moments[0])

    def _matching(self, mean: np.ndarray, var: np.ndarray, epsilon: float) -> Values:
        return {"theta": np.arctanh(np.clip(mean, epsilon - 1, 1 - epsilon))}


class Potts(_Fields):
    """Categorical sites, one-hot along the last axis, with energy `-theta . x`.

    Each site takes one of `q` colours. The one moment slot is `<x>`.

    >>> from tf_energy import rbm
    >>> layer = rbm.Potts(shape=(53, 21))  # 53 sites of 21 letters each.
    >>> layer.site_shape, layer.colors
    ((53,), 21)

    Args:
        theta: The fields, `(*sites, q)`; zero by default.
        shape: The shape of one state; by default that of the parameters.
        dtype: float32 or float64; by default float64 if any parameter array is.
    """

    domain = "one-hot along the last axis (a single 1 among 0s)"

    @property
    def site_shape(self) -> Shape:
        return self.shape[:-1]

    @property
    def colors(self) -> int:
        return self.shape[-1]

    def encode(self, codes: tf.Tensor) -> tf.Tensor:
        return tf.one_hot(codes, self.colors, dtype=self.dtype)

    def decode(self, x: tf.Tensor) -> tf.Tensor:
        return tf.argmax(x, -1, tf.int32)

    def check_shape(self, x: States, argument: str = "x") -> Array:
        codes = codes_for(x, self.labels, self.shape, "the model")
        if codes is None:
            return super().check_shape(x, argument)
        return np.eye(self.colors, dtype=np.uint8)[codes]

    def check_parameters(self) -> None:
        if not self.shape:
            raise invalid("shape", type(self).__name__, "(*sites, q)", self.shape)
        super().check_parameters()

    def _contains(self, x: tf.Tensor) -> tf.Tensor:
        return tf.reduce_all((x == 0) | (x == 1), -1) & (tf.reduce_sum(x, -1) == 1)

    def _cgfs(self, inputs: tf.Tensor) -> tf.Tensor:
        return tf.reduce_logsumexp(self.theta + inputs, -1)

    def _mean(self, inputs: tf.Tensor) -> tf.Tensor:
        return tf.nn.softmax(self.theta + inputs)

    def _var(self, inputs: tf.Tensor) -> tf.Tensor:
        mean = self._mean(inputs)
        # Only the top colour can be near 1, where the sum of the others beats `1 - mean`.
        top = self._mode(inputs)
        rest = tf.reduce_sum(mean * (1 - top), -1, keepdims=True)
        return mean * tf.where(top > 0, rest, 1 - mean)

    def _mode(self, inputs: tf.Tensor) -> tf.Tensor:
        return self.encode(self.decode(self.theta + inputs))

    def _sample(self, inputs: tf.Tensor, noise: Noise) -> tf.Tensor:
        logits = self.theta + inputs
        cumulative = _cumulative_sum(tf.exp(logits - tf.reduce_max(logits, -1, keepdims=True)))
        threshold = noise.uniform(1) * cumulative[..., -1:]
        return self.encode(tf.reduce_sum(tf.cast(cumulative < threshold, tf.int32), -1))

    def _matching(self, mean: np.ndarray, var: np.ndarray, epsilon: float) -> Values:
        return {"theta": np.log(np.clip(mean, epsilon, 1 - epsilon))}


class PottsGumbel(Potts):
    """Potts units sampled by the Gumbel-max trick: the same law, at one draw for each colour.

    Args:
        theta: The fields, `(*sites, q)`; zero by default.
        shape: The shape of one state; by default that of the parameters.
        dtype: float32 or float64; by default float64 if any parameter array is.
    """

    def _sample(self, inputs: tf.Tensor, noise: Noise) -> tf.Tensor:
        return self._mode(inputs - tf.math.log(-tf.math.log(noise.uniform(self.colors))))


def _softplus_parts(field: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """`softplus` is the first plus the log of the second. In a sum, `log1p` would only be slow."""
    rectified = tf.nn.relu(field)
    return rectified, 1 + tf.exp(field - 2 * rectified)


def _logistic_variance(field: tf.Tensor) -> tf.Tensor:
    odds = tf.exp(-tf.abs(field))
    return odds / tf.square(1 + odds)


def _cumulative_sum(x: tf.Tensor) -> tf.Tensor:
    colors = x.shape[-1]
    if colors > 256:
        return tf.cumsum(x, -1)
    # On a short axis, a product with a triangle of ones is the faster way.
    triangle = tf.constant(np.triu(np.ones((colors, colors))), x.dtype)
    return tf.reshape(tf.reshape(x, (-1, colors)) @ triangle, tf.shape(x))
