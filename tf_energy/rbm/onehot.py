"""Between categories and one-hot arrays, with the colours on the last axis."""

from __future__ import annotations

import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from tf_energy._checks import brief, check_integer, invalid


def onehot_encode(x: Any, colors: int | Iterable[Any], dtype: Any = tf.float32) -> tf.Tensor:
    """Returns categories of any shape as a one-hot tensor, `(*x.shape, q)`.

    Args:
        x: The categories.
        colors: Either their number `q`, for codes `0 .. q - 1`, or their values in order,
            such as `"ACGT"`.
        dtype: The dtype of the result.
    """
    if isinstance(colors, numbers.Integral):
        colors = range(check_integer("colors", "onehot_encode", colors))
    x, alphabet = np.asarray(x), np.array(list(colors))  # type: ignore[arg-type]
    if (
        x.dtype.kind in "OS"
        and alphabet.dtype.kind == "U"
        and x.size
        and isinstance(x.flat[0], bytes)
    ):
        x = np.char.decode(x.astype(bytes))
    if len(np.unique(alphabet)) != len(alphabet):
        raise invalid("colors", "onehot_encode", "distinct", alphabet.tolist())
    matches = x[..., None] == alphabet
    if not (known := matches.any(-1)).all():
        allowed = f"among {brief(alphabet.tolist())}"
        raise invalid("x", "onehot_encode", allowed, x[~known][:1].tolist()[0])
    return tf.cast(matches, dtype)


def onehot_decode(x: Any) -> tf.Tensor:
    """Returns the int32 position of the largest entry along the last axis, `x.shape[:-1]`."""
    return tf.argmax(x, -1, tf.int32)
