"""Matching categories inside a graph, as `Vocabulary` does in Python.

It uses constants instead of hash tables, so there is no resource to initialize, track in a
SavedModel or copy to other workers.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tf_energy._tables.categories import SPACES, Vocabulary

# Up to this many keys are compared one by one, which is as fast as a search and suits LiteRT.
_FEW_KEYS = 32


def look_up(values: tf.Tensor, vocabularies: Sequence[Vocabulary]) -> tf.Tensor:
    """Returns the int32 code of each of `(columns, batch)` values in its vocabulary, or -1.

    Args:
        values: Strings for vocabularies of text, and any numbers for the others.
        vocabularies: One for each column.
    """
    if values.dtype == tf.string:
        return _look_up_text(values, tuple(vocabularies))
    if not values.dtype.is_floating:
        return _find(tf.cast(values, tf.int64), *_number_keys(tuple(vocabularies), "int64"))
    values = values if values.dtype == tf.float32 else tf.cast(values, tf.float64)
    table = _number_keys(tuple(vocabularies), values.dtype.name)
    codes = _find(values, *table)
    if values.dtype == tf.float32:
        return codes
    rounded = _find(tf.cast(tf.cast(values, tf.float32), tf.float64), *table)
    return tf.where((codes < 0) & tf.not_equal(values, tf.floor(values)), rounded, codes)


def count_below(values: tf.Tensor, ordered: np.ndarray) -> tf.Tensor:
    """Returns how many of each row of `ordered` lie below each of `(columns, batch)` values."""
    if ordered.shape[1] > _FEW_KEYS:
        return tf.searchsorted(ordered, values)
    return tf.reduce_sum(tf.cast(values[:, None] > ordered[:, :, None], tf.int32), axis=1)


def _look_up_text(values: tf.Tensor, vocabularies: tuple[Vocabulary, ...]) -> tf.Tensor:
    keys, known = _text_keys(vocabularies)

    def find(text: tf.Tensor, column: tf.Tensor | np.ndarray) -> tf.Tensor:
        wanted = _fingerprint(text) + column
        return tf.reshape(_find(tf.reshape(wanted, [1, -1]), keys, known), tf.shape(text))

    codes = find(values, np.arange(len(vocabularies))[:, None])
    # Folding is many times slower than hashing, so only text that did not match is folded.
    missed = tf.where((codes < 0) & tf.not_equal(values, ""))
    ends = f"^[{SPACES}]+|[{SPACES}]+$"
    stripped = tf.strings.regex_replace(tf.gather_nd(values, missed), ends, "")
    close = find(tf.stack([stripped, tf.strings.lower(stripped, "utf-8")]), missed[:, 0])
    return tf.tensor_scatter_nd_update(codes, missed, tf.where(close[0] < 0, close[1], close[0]))


def _find(values: tf.Tensor, keys: np.ndarray, codes: np.ndarray) -> tf.Tensor:
    """The code of the key that equals each value, given `(columns, width)` sorted keys."""
    offsets = keys.shape[1] * np.arange(len(keys), dtype=np.int32)[:, None]
    found = tf.minimum(count_below(values, keys), keys.shape[1] - 1) + offsets
    matches = tf.equal(tf.gather(keys.ravel(), found), values)
    return tf.where(matches, tf.gather(codes.ravel(), found), -1)


def _fingerprint(text: tf.Tensor) -> tf.Tensor:
    # 62 bits stand for a string: comparing the strings too would double the time.
    return tf.strings.to_hash_bucket_fast(text, 2**62)


@functools.lru_cache(8)
def _text_keys(vocabularies: tuple[Vocabulary, ...]) -> tuple[np.ndarray, np.ndarray]:
    """One table for all columns: a key is a fingerprint plus its column's number."""
    table: dict[int, int] = {}
    with tf.init_scope():
        for column, vocabulary in enumerate(vocabularies):
            keys = _fingerprint(tf.constant(list(vocabulary.spellings))).numpy() + column
            table.update(zip(keys.tolist(), vocabulary.spellings.values(), strict=True))
    return _sorted([table], "int64")


@functools.lru_cache(8)
def _number_keys(vocabularies: tuple[Vocabulary, ...], dtype: str) -> tuple[np.ndarray, np.ndarray]:
    tables: list[dict] = [vocabulary.spellings for vocabulary in vocabularies]
    if dtype == "int64":  # Unsigned ids wrap around, as they do in the cast.
        tables = [
            {(int(key) + 2**63) % 2**64 - 2**63: code for key, code in t.items() if not key % 1}
            for t in tables
        ]
    return _sorted([table or {0: -1} for table in tables], dtype)


def _sorted(tables: Sequence[dict], dtype: str) -> tuple[np.ndarray, np.ndarray]:
    """Keys and codes, padded with the first entry. A search finds the first of equal keys."""
    width = max(map(len, tables))

    def padded(entries: list[float]) -> list[float]:
        return entries + entries[:1] * (width - len(entries))

    keys = np.array([padded(list(table)) for table in tables], dtype)
    codes = np.array([padded(list(table.values())) for table in tables], np.int32)
    order = np.argsort(keys, axis=1, kind="stable")
    return np.take_along_axis(keys, order, axis=1), np.take_along_axis(codes, order, axis=1)
