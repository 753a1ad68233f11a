"""Keras layers from raw columns to one matrix, and from that to the input of a network."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from tf_energy import _tables
from tf_energy._checks import check_format_version
from tf_energy._tables.lookup import look_up

FORMAT_VERSION = 1
MAX_CATEGORIES = 256
_HASH_BUCKETS = 32
# Beyond this many standard deviations, a number grows as its logarithm.
_TAIL = 4.0


@dataclasses.dataclass(frozen=True)
class Encoding:
    """How one column of `size` values a row becomes numbers. Its fields are JSON.

    Attributes:
        center: For numbers, what is subtracted from each of the values.
        scale: What they are then divided by.
        gaps: The places among them that had a gap.
        categories: For categories, those known. Each becomes its position.
        buckets: How many further codes other text is hashed into. With none, it is a gap.
    """

    size: int = 1
    center: Sequence[float] = (0.0,)
    scale: Sequence[float] = (1.0,)
    gaps: Sequence[int] = ()
    categories: Sequence[_tables.Category] | None = None
    buckets: int = 0

    @classmethod
    def of(cls, values: np.ndarray, hashes: bool = False) -> Self:
        """Learns from the `(rows, ...)` values of a tensor, which are numbers or text."""
        if values.dtype != object:
            return cls.of_numbers(values)
        return cls.of_categories(
            _tables.read_column("text", values.ravel()), values[:1].size, hashes
        )

    @classmethod
    def of_numbers(cls, values: np.ndarray) -> Self:
        """Learns from `(rows, ...)` numbers. The pixels of an image share one scale."""
        rows = values.reshape(len(values), -1).astype(float)
        rows[np.isinf(rows)] = np.nan
        pooled = rows.reshape(-1, 1) if values.ndim > 2 else rows
        center, scale = np.resize(
            np.array(list(map(_center_and_scale, pooled.T))), (rows.shape[1], 2)
        ).T
        gaps = np.flatnonzero(np.isnan(rows).any(axis=0))
        return cls(rows.shape[1], center.tolist(), scale.tolist(), gaps.tolist())

    @classmethod
    def of_categories(cls, column: _tables.Column, size: int = 1, hashes: bool = False) -> Self:
        """Learns the commonest categories. `hashes` gives codes to text that it has not met."""
        counts = _tables.count_categories(column)
        common = sorted(counts, key=counts.__getitem__, reverse=True)
        if len(common) > MAX_CATEGORIES:
            common = [each for each in common[:MAX_CATEGORIES] if counts[each] > 1] or common[:1]
        kept = list(filter(set(common).__contains__, counts)) or [""]
        return cls(size, categories=kept, buckets=_HASH_BUCKETS * hashes)

    @property
    def codes(self) -> int:
        """How many codes its categories have; 0 for numbers."""
        return 0 if self.categories is None else len(self.categories) + self.buckets


def _center_and_scale(values: np.ndarray) -> tuple[float, float]:
    """The median, and a standard deviation that a few wild values do not inflate."""
    if not len(values := values[~np.isnan(values)]):
        return 0.0, 1.0
    low, median, high = np.quantile(values, [0.005, 0.5, 0.995], method="nearest")
    return median, (np.clip(values, low, high) if low < high else values - median).std() or 1.0


class _EncodingsLayer(keras.Layer):
    def __init__(self, encodings: Sequence[Encoding], **kwargs: Any) -> None:
        super().__init__(**kwargs | {"autocast": False})
        self.encodings = tuple(encodings)
        self.built = True

    def get_config(self) -> dict[str, Any]:
        """Returns the arguments of this layer."""
        encodings = list(map(dataclasses.asdict, self.encodings))
        return super().get_config() | {"format_version": FORMAT_VERSION, "encodings": encodings}

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """Returns the layer that `get_config` described."""
        arguments = keras.saving.deserialize_keras_object(dict(config))
        check_format_version(cls.__name__, arguments.pop("format_version"), FORMAT_VERSION)
        return cls([Encoding(**each) for each in arguments.pop("encodings")], **arguments)


@keras.saving.register_keras_serializable(package="tf_energy")
class ColumnCodes(_EncodingsLayer):
    """Maps a list of raw columns to `(batch, values)` scaled numbers and codes, NaN for a gap."""

    def __init__(self, encodings: Sequence[Encoding], **kwargs: Any) -> None:
        super().__init__(encodings, **kwargs)
        self._vocabularies = [_tables.Vocabulary(each.categories or ()) for each in encodings]

    def call(self, columns: Sequence[tf.Tensor]) -> tf.Tensor:
        """Columns of one kind are joined first, so the graph has a few operations a kind."""
        groups: dict[tuple[tf.DType, bool], list[int]] = {}
        for index, (column, encoding) in enumerate(zip(columns, self.encodings, strict=True)):
            groups.setdefault((column.dtype, bool(encoding.codes)), []).append(index)
        blocks, owners = [], []
        for (_, has_codes), indices in groups.items():
            sizes = [self.encodings[index].size for index in indices]
            parts = [tf.reshape(columns[i], [-1, n]) for i, n in zip(indices, sizes, strict=True)]
            owners += (own := np.repeat(indices, sizes).tolist())
            block = tf.concat(parts, axis=1)
            blocks.append(self._codes(block, own) if has_codes else self._scaled(block, indices))
        return tf.gather(tf.concat(blocks, axis=1), np.argsort(owners, kind="stable"), axis=1)

    def encode(self, columns: Sequence[_tables.Column]) -> np.ndarray:
        """Does as `call` in NumPy, for columns of one value a row and without buckets."""
        encoded = [
            known.encode(column)
            if own.codes
            else (column.numbers() - np.array(own.center)) / own.scale
            for column, own, known in zip(columns, self.encodings, self._vocabularies, strict=True)
        ]
        with np.errstate(over="ignore"):
            return np.stack(encoded, axis=1).astype(np.float32)

    def compute_output_spec(self, columns: Sequence[keras.KerasTensor]) -> keras.KerasTensor:
        """Returns the symbolic output."""
        return keras.KerasTensor((None, sum(each.size for each in self.encodings)), "float32")

    def _scaled(self, block: tf.Tensor, indices: Sequence[int]) -> tf.Tensor:
        center = np.concatenate([self.encodings[index].center for index in indices])
        scale = np.concatenate([self.encodings[index].scale for index in indices])
        return tf.cast((tf.cast(block, tf.float64) - center) / scale, tf.float32)

    def _codes(self, block: tf.Tensor, owners: Sequence[int]) -> tf.Tensor:
        codes = tf.transpose(look_up(tf.transpose(block), [self._vocabularies[i] for i in owners]))
        if (hashes := np.array([self.encodings[index].buckets > 0 for index in owners])).any():
            known = np.array(
                [len(self._vocabularies[index].categories) for index in owners], np.int32
            )
            hashed = tf.cast(tf.strings.to_hash_bucket_fast(block, _HASH_BUCKETS), tf.int32)
            codes = tf.where((codes < 0) & hashes & tf.not_equal(block, ""), known + hashed, codes)
        return tf.where(codes < 0, np.nan, tf.cast(codes, tf.float32))


@keras.saving.register_keras_serializable(package="tf_energy")
class NetworkInput(_EncodingsLayer):
    """Maps the output of `ColumnCodes` to finite numbers, marks for gaps, and one-hot categories.

    A gap becomes the typical value.
    """

    def __init__(self, encodings: Sequence[Encoding], **kwargs: Any) -> None:
        super().__init__(encodings, **kwargs)
        starts = itertools.accumulate((each.size for each in encodings), initial=0)
        placed = list(zip(starts, encodings, strict=False))
        values = [(start + at, each.codes) for start, each in placed for at in range(each.size)]
        self._numbers = np.array([place for place, codes in values if not codes], np.int32)
        self._gaps = np.array([start + at for start, each in placed for at in each.gaps], np.int32)
        pairs = [(place, code) for place, codes in values for code in range(codes)]
        self._coded, self._wanted = np.array(pairs, np.int32).reshape(-1, 2).T
        self.width = len(self._numbers) + len(self._gaps) + len(self._coded)

    def call(self, codes: tf.Tensor) -> tf.Tensor:
        """Returns the `(batch, width)` input."""
        numbers = tf.gather(codes, self._numbers, axis=1)
        numbers = tf.clip_by_value(tf.where(tf.math.is_nan(numbers), 0.0, numbers), -1e9, 1e9)
        inside = tf.clip_by_value(numbers, -_TAIL, _TAIL)
        parts = [
            inside + tf.sign(numbers) * tf.math.log1p(tf.abs(numbers - inside)),
            tf.math.is_nan(tf.gather(codes, self._gaps, axis=1)),
            tf.equal(tf.gather(codes, self._coded, axis=1), self._wanted.astype(np.float32)),
        ]
        return tf.concat([tf.cast(p, self.compute_dtype) for p in parts if p.shape[1]], axis=1)

    def compute_output_spec(self, codes: keras.KerasTensor) -> keras.KerasTensor:
        """Returns the symbolic output."""
        return keras.KerasTensor((None, self.width), self.compute_dtype)
