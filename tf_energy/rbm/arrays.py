"""Turning what users pass into tensors, and moving between batch axes and unit axes."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike, DTypeLike

from tf_energy._checks import brief, check_integer, invalid

Shape = tuple[int, ...]
Array: TypeAlias = np.ndarray | tf.Tensor
DType: TypeAlias = tf.DType | DTypeLike | None

BLOCK_ENTRIES = 2**22
"""How many numbers the largest array of one compiled call should hold."""


def block_rows(width: int, minimum: int = 128) -> int:
    """The number of rows, a power of two, to process at once if each takes `width` numbers."""
    return max(minimum, 1 << (max(1, BLOCK_ENTRIES // width).bit_length() - 1))


def float_dtype(
    values: Sequence[object], requested: DType = None, owner: str = "a model"
) -> tf.DType:
    """Returns the requested dtype; by default float64 if any array is, and otherwise float32."""
    if requested is None:
        wide = any(getattr(value, "dtype", tf.float32) == tf.float64 for value in values)
        return tf.float64 if wide else tf.float32
    if requested not in (tf.float32, tf.float64):
        raise invalid("dtype", owner, "float32 or float64", requested)
    return tf.as_dtype(requested)


def as_array(x: object) -> Array:
    """Returns a tensor as it is and anything else as a NumPy array, without copying."""
    return tf.convert_to_tensor(x) if tf.is_tensor(x) else np.asarray(x)


def as_float(x: object, dtype: tf.DType | None = None) -> tf.Tensor:
    """Returns `x` as a tensor of `dtype`, with no detour through a narrower type."""
    dtype = dtype or float_dtype([x])
    if tf.is_tensor(x):
        return tf.cast(tf.convert_to_tensor(x), dtype)
    return tf.constant(np.asarray(x, dtype.as_numpy_dtype))


def finite_array(
    argument: str, owner: str, value: object, shape: Shape, dtype: tf.DType
) -> tf.Tensor:
    """Returns a number, or an array of exactly `shape`, as a finite tensor of that shape."""
    tensor = as_float(value, dtype)
    if tensor.shape not in ([], shape):
        raise invalid(argument, owner, f"a number or an array of shape {shape}", tensor.shape)
    require(argument, owner, "finite", tensor, tf.math.is_finite(tensor))
    return tensor if tensor.shape == shape else tf.broadcast_to(tensor, shape)


def require(argument: str, owner: str, allowed: str, values: tf.Tensor, valid: tf.Tensor) -> None:
    """Raises, showing the first offender, unless all are valid. Inside a graph it cannot tell."""
    if tf.executing_eagerly() and not valid.numpy().all():
        raise invalid(argument, owner, allowed, values.numpy()[~valid.numpy()][0].tolist())


def batch_shape(x: Array, shape: Shape) -> Shape | tf.Tensor:
    """The axes of `x` before the trailing `shape`: a tuple if known, else a tensor."""
    leading = tuple(x.shape[: len(x.shape) - len(shape)])
    return tf.shape(x)[: len(leading)] if None in leading else leading


def to_matrix(x: tf.Tensor, shape: Shape) -> tf.Tensor:
    """From `(*batch, *shape)` to `(rows, units)`."""
    return tf.reshape(x, (-1, math.prod(shape)))


def from_rows(rows: tf.Tensor, batch: Shape | tf.Tensor, shape: Shape) -> tf.Tensor:
    """From `(rows, ...)` to `(*batch, *shape)`."""
    if isinstance(batch, tuple):
        return tf.reshape(rows, (*batch, *shape))
    return tf.reshape(rows, tf.concat([batch, tf.constant(shape, tf.int32)], 0))


def sum_last(x: tf.Tensor, rank: int) -> tf.Tensor:
    """Sums the last `rank` axes."""
    return tf.reduce_sum(x, list(range(-rank, 0))) if rank else x


def weighted_sum(x: tf.Tensor, weights: tf.Tensor, shape: Shape) -> tf.Tensor:
    """Sums `(*batch, *shape)` over the batch, with weights `(rows,)`."""
    return tf.reshape(tf.matmul(weights[None], to_matrix(x, shape)), shape)


def product(a: tf.Tensor, b: tf.Tensor, precision: tf.DType, transpose: str = "") -> tf.Tensor:
    """The matrix product, in the dtype of `a`, of factors rounded to `precision`.

    `transpose` names the factors to transpose: "a", "b" or neither.
    """
    if precision == a.dtype:
        return tf.matmul(a, b, transpose_a=transpose == "a", transpose_b=transpose == "b")
    return tf.raw_ops.BatchMatMulV3(
        x=tf.cast(a, precision),
        y=tf.cast(b, precision),
        adj_x=transpose == "a",
        adj_y=transpose == "b",
        Tout=a.dtype,
    )


def positive_weights(sample_weight: ArrayLike, batch: Shape, owner: str) -> tf.Tensor:
    """Returns sample weights of shape `batch` as a float64 vector, if finite and positive."""
    weights = as_float(sample_weight, tf.float64)
    if not weights.shape.is_compatible_with(batch):
        raise invalid("sample_weight", owner, f"of shape {batch}, one a row", weights.shape)
    allowed = "finite and positive (drop the rows that should not count)"
    require("sample_weight", owner, allowed, weights, tf.math.is_finite(weights) & (weights > 0))
    return tf.reshape(weights, [-1])


def onehot_encode(
    x: ArrayLike, colors: int | Iterable[object], dtype: DType = tf.float32
) -> tf.Tensor:
    """Turns categories into the one-hot states of a Potts layer.

    >>> from tf_energy import rbm
    >>> rbm.onehot_encode(list("GA"), "ACGT").numpy().tolist()
    [[0.0, 0.0, 1.0, 0.0], [1.0, 0.0, 0.0, 0.0]]

    Args:
        x: The categories.
        colors: Either their number `q`, for codes `0 .. q - 1`, or their values in order,
            such as `"ACGT"`.
        dtype: The dtype of the result.

    Returns:
        The states, `(*x.shape, q)`.
    """
    if isinstance(colors, numbers.Integral):
        colors = range(check_integer("colors", "onehot_encode", colors))
    x, alphabet = np.asarray(x), np.array(list(colors))  # type: ignore[arg-type]
    if alphabet.dtype.kind == "U" and x.size and isinstance(x.flat[0], bytes):
        x = np.char.decode(x.astype(bytes))
    if len(np.unique(alphabet)) != len(alphabet):
        raise invalid("colors", "onehot_encode", "distinct", alphabet.tolist())
    matches = x[..., None] == alphabet
    if not (known := matches.any(-1)).all():
        allowed = f"among {brief(alphabet.tolist())}"
        raise invalid("x", "onehot_encode", allowed, x[~known][:1].tolist()[0])
    return tf.cast(matches, dtype)


def onehot_decode(x: ArrayLike) -> tf.Tensor:
    """Turns one-hot states into integer codes.

    >>> from tf_energy import rbm
    >>> rbm.onehot_decode([[0, 0, 1], [1, 0, 0]]).numpy().tolist()
    [2, 0]

    Args:
        x: One-hot states or probabilities, `(*batch, q)`.

    Returns:
        The int32 position of the largest entry along the last axis, `(*batch,)`.
    """
    return tf.argmax(x, -1, tf.int32)
