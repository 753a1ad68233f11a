"""Encoding tables in which each example is a set of items."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
import tensorflow as tf

from tf_energy._checks import invalid
from tf_energy.lattice.features.columns import select_columns
from tf_energy.lattice.features.encoder import ENCODED, Encoder, is_packed

SET_SIZE = "set_size"


class SetEncoder(Encoder):
    """Encodes to a ragged `(batch, items, features)`.

    A server takes no ragged input, so an export takes `(batch, items)` columns with any padding,
    and each example's `set_size`.
    """

    @property
    def encoded_spec(self) -> tf.TypeSpec:
        """What `encode` returns."""
        return tf.RaggedTensorSpec([None, None, len(self.names)], self.dtype, ragged_rank=1)

    def input_specs(self) -> dict[str, tf.TensorSpec]:
        """Returns what an exported model takes."""
        if SET_SIZE in self.names:
            raise invalid("name", "a feature of an exported set model", "anything else", SET_SIZE)
        padded = {n: tf.TensorSpec([None, None], s.dtype) for n, s in super().input_specs().items()}
        return {**padded, SET_SIZE: tf.TensorSpec([None], tf.int64)}

    def example(self, rows: int = 8) -> dict[str, np.ndarray]:
        """Returns sets of one or two items."""
        items = {
            name: values.reshape(rows, 2) for name, values in super().example(2 * rows).items()
        }
        return {**items, SET_SIZE: 1 + np.arange(rows) % 2}

    def from_served(self, columns: dict[str, tf.Tensor]) -> Any:
        """Cuts off the padding."""
        return [
            tf.RaggedTensor.from_tensor(columns[name], columns[SET_SIZE]) for name in self.names
        ]

    def pack(self, table: Any) -> dict[str, Any]:
        """Returns the encoded table in a form that Keras can batch and `encode` recognizes."""
        if is_packed(table):
            return table
        split = [flatten_sets(column) for column in select_columns(table, self.names)]
        sizes = split[0][1]
        for name, (_, own) in zip(self.names, split, strict=True):
            message = f"`{name}` must have as many items as {self.names[0]!r} in every example."
            tf.debugging.assert_equal(own, sizes, message)
        items = Encoder.encode(self, [values for values, _ in split])
        stored = tf.bitcast(items, tf.int64) if self.dtype == "float64" else items
        return {ENCODED: tf.RaggedTensor.from_row_lengths(stored, sizes, validate=False)}

    def encode(self, table: Any) -> Any:
        """Returns the ragged `(batch, items, features)`."""
        sets = self.pack(table)[ENCODED]
        return sets.with_values(tf.bitcast(sets.values, self.dtype))


def flatten_sets(column: Any) -> tuple[Any, Any]:
    """Returns the values of all items in one flat column, and the number in each set."""
    if isinstance(column, tf.Tensor):
        column = tf.RaggedTensor.from_tensor(column)
    if isinstance(column, tf.RaggedTensor):
        return column.flat_values, tf.cast(column.row_lengths(), tf.int64)
    return list(itertools.chain(*column)), np.array([len(items) for items in column], np.int64)
