"""Vocabulary look-up in the graph.

It uses constants and a binary search instead of hash tables, so there is no resource to
initialize, track in a SavedModel or copy to other workers.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf


def look_up(values: tf.Tensor, vocabularies: Sequence[Sequence[Any]]) -> tf.Tensor:
    """Returns the index of each of `(features, batch)` values in its vocabulary, or -1."""
    if values.dtype not in (tf.string, tf.float32):
        values = tf.cast(values, tf.float64)
    width = max(map(len, vocabularies))
    # Padding repeats the first category, and the search finds the first of equal keys.
    padded = [[*words, *[words[0]] * (width - len(words))] for words in vocabularies]
    with tf.init_scope():
        words = tf.constant(np.array(padded, values.dtype.as_numpy_dtype), values.dtype)
        keys = _key(words).numpy()
    codes = np.argsort(keys, axis=1, kind="stable").astype(np.int32)
    ordered, wanted = np.take_along_axis(keys, codes, axis=1), _key(values)
    offsets = width * np.arange(len(padded), dtype=np.int32)[:, None]
    found = tf.minimum(tf.searchsorted(ordered, wanted), width - 1) + offsets
    matches = tf.equal(tf.gather(ordered.ravel(), found), wanted)
    return tf.where(matches, tf.gather(codes.ravel(), found), -1)


def _key(values: tf.Tensor) -> tf.Tensor:
    # A 63-bit fingerprint stands for a string: comparing the strings too would double the time.
    if values.dtype == tf.string:
        return tf.strings.to_hash_bucket_fast(values, 2**63 - 1)
    return values
