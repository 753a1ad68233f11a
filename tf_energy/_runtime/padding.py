"""The padding rule. XLA compiles once for each shape, so rows are padded to a few numbers."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import tensorflow as tf

T = TypeVar("T")
ArrayT = TypeVar("ArrayT", np.ndarray, tf.Tensor)

# Powers of two up to 64, then four sizes in each octave, which waste at most a fifth.
_SIZES = [*(2**n for n in range(7)), *(k * 2**n for n in range(4, 28) for k in (5, 6, 7, 8))]
_SMALL_BATCH = 128
_TENSORS = (tf.Tensor, tf.Variable)  # `tf.is_tensor` is slow to say no.


def padded_size(rows: int | tf.Tensor, free: int = 0) -> int | tf.Tensor:
    """Returns the number of rows to pad to.

    Args:
        rows: How many there are: an int, or in a graph an int32 scalar.
        free: Up to this many rows cost too little to be worth a compilation each, so they are
            padded to 1, 128 or this number.
    """
    sizes = _SIZES
    if free:
        sizes = [1, min(_SMALL_BATCH, free), free, *sizes[bisect.bisect(sizes, free) :]]
    if isinstance(rows, _TENSORS):
        return tf.gather(sizes, tf.searchsorted(sizes, [rows])[0])
    return sizes[bisect.bisect_left(sizes, rows)]


def pad_rows(x: ArrayT, size: int | tf.Tensor) -> ArrayT:
    """Returns `(rows, ...)` values followed by zeros, `(size, ...)`."""
    if isinstance(size, int) and x.shape[0] == size:
        return x
    if isinstance(x, _TENSORS):
        missing = size - (x.shape[0] or tf.shape(x)[0])
        return tf.pad(x, [[0, missing], *[[0, 0]] * (len(x.shape) - 1)])
    padded = np.zeros_like(x, shape=(size, *x.shape[1:]))
    padded[: len(x)] = x
    return padded


def map_blocks(function: Callable[[ArrayT, int], T], x: ArrayT, block: int, free: int = 0) -> T:
    """Applies a row-wise function to any number of rows, in padded blocks.

    Args:
        function: Takes a block and the number of its first row. Returns nested `(rows, ...)`
            arrays or tensors.
        x: `(rows, ...)`.
        block: The most rows in one call.
        free: As in `padded_size`.
    """
    parts = []
    for first in range(0, max(len(x), 1), block):
        rows = x if len(x) <= block else x[first : first + block]
        count, size = len(rows), padded_size(len(rows), free)
        if first and free:
            size = block  # It has been compiled already.
        part = function(pad_rows(rows, size), first)
        if size > count:
            part = tf.nest.map_structure(functools.partial(_head, count=count), part)
        parts.append(part)
    return concatenate(parts)


def concatenate(parts: list[T]) -> T:
    """Puts `(rows, ...)` arrays or tensors that are nested alike end to end."""
    return parts[0] if len(parts) == 1 else tf.nest.map_structure(_joined, *parts)


def _head(x: ArrayT, count: int) -> ArrayT:
    # A split starts much faster than a slice.
    return tf.split(x, [count, len(x) - count])[0] if isinstance(x, _TENSORS) else x[:count]


def _joined(*parts: ArrayT) -> ArrayT:
    return tf.concat(parts, 0) if isinstance(parts[0], _TENSORS) else np.concatenate(parts)
