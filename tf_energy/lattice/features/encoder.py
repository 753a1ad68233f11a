"""Turning a table into one `(rows, features)` matrix of numbers and bucket codes."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import pandas as pd
import tensorflow as tf

from tf_energy._checks import invalid
from tf_energy.lattice.features import columns as table_columns
from tf_energy.lattice.features.lookup import look_up
from tf_energy.lattice.features.schema import Feature

# No feature has an empty name, so this key cannot be mistaken for a column.
ENCODED = ""


class Encoder:
    """Encodes arrays with NumPy and tensors in the graph, to the same matrix.

    Strings and pandas types end here, so all that follows can be compiled by XLA.

    Attributes:
        dtype: float32, unless the model or one of its features needs float64.
    """

    def __init__(self, features: Sequence[Feature], model_dtype: str) -> None:
        self.features = tuple(features)
        self.names = tuple(feature.name for feature in features)
        self._model_dtype = model_dtype
        precise = any(f.needs_float64 and not f.categorical for f in features)
        self.dtype = "float64" if precise else model_dtype
        self._takes_raw_matrix = not any(f.vocabulary for f in features)

    @property
    def encoded_spec(self) -> tf.TypeSpec:
        """What `encode` returns."""
        return tf.TensorSpec([None, len(self.names)], self.dtype)

    def input_specs(self) -> dict[str, tf.TensorSpec]:
        """Returns what an exported model takes for each feature."""

        def dtype(feature: Feature) -> str:
            if feature.is_text:
                return "string"
            if feature.categorical and all(float(c).is_integer() for c in feature.vocabulary):
                return "int64"
            return "float64" if feature.needs_float64 or feature.categorical else self._model_dtype

        return {f.name: tf.TensorSpec([None], dtype(f)) for f in self.features}

    def example(self, rows: int = 8) -> dict[str, np.ndarray]:
        """Returns rows that span each feature's keypoints or categories."""
        example = {}
        specs = self.input_specs()
        for feature in self.features:
            spec = specs[feature.name]
            values = np.array(feature.vocabulary or feature.keypoints, spec.dtype.as_numpy_dtype)
            example[feature.name] = values[np.linspace(0, len(values) - 1, rows).astype(int)]
        return example

    def from_served(self, columns: dict[str, tf.Tensor]) -> Any:
        """Returns the table that the inputs of an exported model stand for."""
        return columns

    def pack(self, table: Any) -> dict[str, Any]:
        """Returns the encoded table in a form that Keras can batch and `encode` recognizes."""
        return table if is_packed(table) else self.wrap(self.encode(table))

    def wrap(self, matrix: Any) -> dict[str, Any]:
        """Packs a matrix that is encoded already."""
        if self.dtype == "float64":  # Keras casts float arrays to float32, but not integers.
            matrix = tf.bitcast(matrix, tf.int64) if tf.is_tensor(matrix) else matrix.view("int64")
        return {ENCODED: matrix}

    def encode(self, table: Any) -> Any:
        """Returns the `(rows, features)` matrix: a tensor if the table holds any, else an array."""
        if is_packed(table):
            matrix = table[ENCODED]
            if self.dtype != "float64":
                return matrix
            return (
                tf.bitcast(matrix, self.dtype) if tf.is_tensor(matrix) else matrix.view(self.dtype)
            )
        if self._takes_raw_matrix:
            if isinstance(table, np.ndarray) and table.dtype.kind in "fiub":
                return table_columns.as_matrix(table, self.names).astype(self.dtype, copy=False)
            if tf.is_tensor(table) and table.dtype != tf.string:
                return tf.cast(table_columns.as_matrix(table, self.names), self.dtype)
        columns = table_columns.select_columns(table, self.names)
        if any(isinstance(column, tf.Tensor | tf.Variable | keras.Variable) for column in columns):
            return self._encode_tensors(columns)
        return self._encode_arrays(columns)

    def _encode_arrays(self, columns: Sequence[Any]) -> np.ndarray:
        encoded = [_encode_column(*pair) for pair in zip(self.features, columns, strict=True)]
        for name, values in zip(self.names, encoded, strict=True):
            if len(values) != len(encoded[0]):
                allowed = f"as long as {self.names[0]!r}, which has {len(encoded[0])} rows"
                raise invalid(name, "the input", allowed, len(values))
        with np.errstate(over="ignore"):  # Beyond the keypoints, infinity is as good as any value.
            return np.array(encoded, self.dtype).T

    def _encode_tensors(self, columns: Sequence[Any]) -> tf.Tensor:
        # Columns of one kind are stacked first, so the graph has a few ops for each kind.
        groups: dict[tuple[tf.DType, bool], dict[int, tf.Tensor]] = {}
        for index, (feature, column) in enumerate(zip(self.features, columns, strict=True)):
            tensor = tf.convert_to_tensor(column)
            if tensor.shape.rank is not None:
                table_columns.check_column_shape(feature.name, tensor.shape)
            is_text = tensor.dtype == tf.string
            if is_text and not feature.is_text:
                raise invalid(feature.name, "the input", "a tensor of numbers", tensor.dtype.name)
            flat = tensor if tensor.shape.rank == 1 else tf.reshape(tensor, [-1])
            groups.setdefault((tensor.dtype, _is_looked_up(feature, is_text)), {})[index] = flat
        blocks = []
        for (_, looked_up), members in groups.items():
            block = tf.stack(list(members.values()))
            if looked_up:
                block = look_up(block, [self.features[index].vocabulary for index in members])
            blocks.append(tf.cast(block, self.dtype))
        order = np.argsort([index for members in groups.values() for index in members])
        return tf.transpose(
            blocks[0] if len(blocks) == 1 else tf.gather(tf.concat(blocks, 0), order)
        )


def is_packed(table: Any) -> bool:
    """Whether `table` came from `pack`."""
    return isinstance(table, Mapping) and len(table) == 1 and ENCODED in table


def _is_looked_up(feature: Feature, column_is_text: bool) -> bool:
    """Whether a column holds categories to look up, as opposed to numbers or codes."""
    if feature.is_text and not column_is_text:
        if not feature.takes_codes:
            allowed = f"text, such as {feature.vocabulary[0]!r}"
            raise invalid(feature.name, "the input", allowed, "numbers")
        return False
    return bool(feature.vocabulary)


def _encode_column(feature: Feature, column: Any) -> np.ndarray:
    if not feature.is_text:
        values = table_columns.as_numbers(feature.name, column)
        if not feature.vocabulary:
            return values
    else:
        values = table_columns.as_column(feature.name, column)
        starts_with_text = len(values) and isinstance(values[0], str | bytes)
        if not starts_with_text and pd.api.types.infer_dtype(values) in _NUMBERS:
            numbers = table_columns.as_numbers(feature.name, values)
            if np.isnan(numbers).all() or not _is_looked_up(feature, column_is_text=False):
                return numbers
    codes = map(feature.codes.get, values.tolist(), itertools.repeat(-1))
    return np.fromiter(codes, np.int32, len(values))


_NUMBERS = ("integer", "floating", "integer-na", "mixed-integer-float", "boolean")
