"""Counter-based random numbers, with one stream for each row.

The generator is SplitMix64 (Steele, Lea and Flood, 2014) in plain integer ops. A row's numbers
are thus the same eagerly, under XLA and in a server, however rows are batched or spread over
replicas; TensorFlow's stateless ops promise none of this, and take over twice as long under XLA.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf

from tf_energy._checks import invalid

_INCREMENT = 0x9E3779B97F4A7C15


class Streams(NamedTuple):
    """An array of independent random streams.

    Attributes:
        keys: One uint64 key for each stream.
    """

    keys: tf.Tensor

    @classmethod
    def from_seed(cls, seed: Seed) -> Streams:
        """Returns one stream. Without a seed, it is drawn from TensorFlow's global generator."""
        if isinstance(seed, Streams):
            return seed
        if seed is None:
            return cls(tf.cast(tf.random.uniform([], 0, 2**63 - 1, tf.int64), tf.uint64))
        if isinstance(seed, numbers.Integral):
            return cls(_uint64(int(seed) % 2**64))
        try:
            words = tf.convert_to_tensor(seed)
        except (TypeError, ValueError):
            words = None
        if words is None or not words.dtype.is_integer or words.shape not in ([], [2]):
            raise invalid("seed", "a sampler", "None, an integer or a pair of integers", seed)
        words = tf.cast(tf.cast(words, tf.int64), tf.uint64)
        return cls(cls(words[0]).fold(0).keys + words[1] if words.shape.rank else words)

    def fold(self, index: int | tf.Tensor) -> Streams:
        """Returns the sub-streams numbered `index`, which broadcasts against the keys."""
        counter = _uint64(index) if isinstance(index, int) else tf.cast(index, tf.uint64)
        bits = self.keys + (counter + _uint64(1)) * _uint64(_INCREMENT)
        bits = _xor_shift(bits, 30) * _uint64(0xBF58476D1CE4E5B9)
        bits = _xor_shift(bits, 27) * _uint64(0x94D049BB133111EB)
        return Streams(_xor_shift(bits, 31))

    def split(self, count: int | tf.Tensor, first: int | tf.Tensor = 0) -> Streams:
        """Returns `count` sub-streams of each stream, numbered from `first`, on a new last axis."""
        numbered = tf.cast(tf.range(count), tf.int64) + tf.cast(first, tf.int64)
        return Streams(self.keys[..., None]).fold(numbered)

    def uniform(self, shape: tuple[int, ...], dtype: tf.DType) -> tf.Tensor:
        """Returns numbers strictly between 0 and 1, `(*keys.shape, *shape)`."""
        digits, integer = (52, tf.int64) if dtype == tf.float64 else (23, tf.int32)
        keys = self.keys[(..., *[None] * len(shape))]
        bits = Streams(keys).fold(tf.reshape(tf.range(math.prod(shape)), shape)).keys
        grid = tf.cast(tf.bitwise.right_shift(bits, _uint64(64 - digits)), integer)
        return (tf.cast(grid, dtype) + 0.5) * 2.0**-digits


# A tensor or array holds integers, and has shape () or (2,).
Seed: TypeAlias = int | np.integer | Sequence[int] | np.ndarray | tf.Tensor | Streams | None


class Noise:
    """What a layer samples from: each call gives fresh numbers, `(*batch, *site_shape)`."""

    def __init__(self, streams: Streams, shape: tuple[int, ...], dtype: tf.DType) -> None:
        self._streams, self._shape, self._dtype = streams, shape, dtype
        self._calls = 0

    def uniform(self, *extra_axes: int) -> tf.Tensor:
        """Returns numbers strictly between 0 and 1, with any further axes at the end."""
        self._calls += 1
        return self._streams.fold(self._calls).uniform((*self._shape, *extra_axes), self._dtype)

    def normal(self) -> tf.Tensor:
        """Returns standard normal numbers."""
        return math.sqrt(2) * tf.math.erfinv(2 * self.uniform() - 1)


def _uint64(value: int) -> tf.Tensor:
    return tf.constant(value, tf.uint64)


def _xor_shift(bits: tf.Tensor, places: int) -> tf.Tensor:
    return tf.bitwise.bitwise_xor(bits, tf.bitwise.right_shift(bits, _uint64(places)))
