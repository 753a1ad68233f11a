"""A Keras model's way to the `(rows, features)` matrix, from tables and from tensors."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeGuard

import keras
import numpy as np
import pandas as pd
import tensorflow as tf

from tf_energy._checks import invalid
from tf_energy._tables import (
    TIMES,
    Column,
    ColumnLike,
    Table,
    as_matrix,
    as_text,
    read,
    read_column,
    select,
)
from tf_energy._tables.categories import ABSENT_ID
from tf_energy._tables.lookup import count_below, look_up
from tf_energy._tables.reading import check_column_shape
from tf_energy.lattice.ops.backend import ON_TENSORFLOW, Tensor
from tf_energy.lattice.spec.features import Feature, encode
from tf_energy.lattice.spec.shapes import is_list

# No feature has an empty name, so this key cannot be mistaken for a column.
ENCODED = ""
SET_SIZE = "set_size"
_TENSORS = (tf.Tensor, tf.Variable, keras.Variable)


class Encoder:
    """Encodes tables with NumPy and tensors in the graph.

    Strings and pandas types end here, so all that follows can be compiled by XLA. In the graph,
    default values are left to the calibrators, and an unseen category is -1.

    Attributes:
        dtype: float32, unless the model or one of its features needs float64.
    """

    def __init__(self, features: Sequence[Feature], model_dtype: str) -> None:
        self.features = tuple(features)
        self.names = tuple(feature.name for feature in features)
        self._model_dtype = model_dtype
        self._precise = [f.name for f in features if f.needs_float64 and not f.categorical]
        self.dtype = "float64" if self._precise else model_dtype
        self._flags = {f.missing_flag for f in features if f.missing_flag}
        self._takes_raw_matrix = not (self._flags or any(f.vocabulary for f in features))

    @property
    def encoded_spec(self) -> tf.TypeSpec:
        """What `encode` returns."""
        return tf.TensorSpec([None, len(self.names)], self.dtype)

    def input_specs(self) -> dict[str, tf.TensorSpec]:
        """Returns what an exported model takes for each feature."""
        return {f.name: tf.TensorSpec([None], self._served_dtype(f)) for f in self.features}

    def _served_dtype(self, feature: Feature) -> str:
        """The dtype in which the training rows can be sent."""
        if feature.is_text:
            return "string"
        if feature.kind == "flag" and not _had_gaps(feature):
            return "bool"
        if feature.categorical and all(float(c).is_integer() for c in feature.vocabulary):
            largest = max((abs(int(category)) for category in feature.vocabulary), default=0)
            if not _had_gaps(feature) or largest >= 2**53:
                return "int64" if largest < 2**63 else "uint64"
        # Times always, so that a refit with other keypoints does not change what clients send.
        is_wide = feature.needs_float64 or feature.categorical or feature.kind in TIMES
        return "float64" if is_wide else self._model_dtype

    def request(self, table: Table) -> dict[str, np.ndarray]:
        """Returns a table's columns as a client sends them to the exported model."""
        pairs = zip(self.features, read(table, self.names).values(), strict=True)
        return {
            f.name: _as_sent(f, column, tf.as_dtype(self._served_dtype(f))) for f, column in pairs
        }

    def read_example(self, table: Table) -> dict[str, Column]:
        """Reads a raw table, or columns as a client sends them, with times as seconds."""
        columns = read(table, self.names)
        for feature, (name, column) in zip(self.features, columns.items(), strict=True):
            if column.kind == "number" and feature.kind in TIMES and not feature.categorical:
                columns[name] = dataclasses.replace(column, kind=feature.kind)
            elif column.kind == "number" and feature.categorical:
                columns[name] = column.without(column.numbers() == ABSENT_ID)
        return columns

    def example(self, rows: int = 8) -> dict[str, np.ndarray]:
        """Returns rows that span each feature's keypoints or categories, and hold its gaps."""
        example, specs = {}, self.input_specs()
        for feature in self.features:
            spec = specs[feature.name]
            values = np.array(feature.vocabulary or feature.keypoints, spec.dtype.as_numpy_dtype)
            example[feature.name] = values[np.linspace(0, len(values) - 1, rows).astype(int)]
            if feature.is_text or (_had_gaps(feature) and spec.dtype.is_floating):
                example[feature.name][rows // 2] = "" if feature.is_text else np.nan
        return example

    def from_served(self, columns: dict[str, tf.Tensor]) -> Table:
        """Returns the table that the inputs of an exported model stand for."""
        return columns

    def pack(self, table: Table | Tensor) -> dict[str, Tensor]:
        """Returns the encoded table in a form that Keras can batch and `encode` recognizes."""
        return table if is_packed(table) else self.wrap(self.encode(table))

    def wrap(self, matrix: Tensor) -> dict[str, Tensor]:
        """Packs a matrix that is encoded already."""
        if self.dtype != "float64":
            return {ENCODED: matrix}
        if keras.config.x64_mode() == "off":
            raise RuntimeError(
                f"The model needs float64 for {self._precise or 'its weights'}, and Keras "
                "computes in 32 bits on this back end. Set KERAS_X64_MODE=explicit_x64 before "
                "importing Keras."
            )
        # Keras casts float arrays to float32, and JAX narrows 64-bit integers too.
        return {ENCODED: _viewed(matrix, "int64" if ON_TENSORFLOW else "int32")}

    def encode(self, table: Table | Tensor) -> Tensor:
        """Returns the `(rows, features)` matrix: a tensor if the table holds any, else an array."""
        if is_packed(table):
            matrix = table[ENCODED]
            return _viewed(matrix, self.dtype) if self.dtype == "float64" else matrix
        if not ON_TENSORFLOW and any(map(keras.ops.is_tensor, _parts(table))):
            return self._encode_foreign(table)
        if not any(isinstance(part, _TENSORS) for part in _parts(table)):
            return encode(self.features, table, self.dtype)
        if isinstance(table, _TENSORS) and self._takes_raw_matrix and table.dtype != tf.string:
            return tf.cast(as_matrix(table, self.names), self.dtype)
        return self._encode_tensors(select(table, self.names))

    def _encode_foreign(self, table: Table) -> Tensor:
        """JAX's and PyTorch's tensors of numbers keep their gradients. The host reads the rest."""
        if self._takes_raw_matrix and keras.ops.is_tensor(table):
            return keras.ops.cast(as_matrix(table, self.names), self.dtype)
        ops, columns = keras.ops, []
        given: list[Tensor] = select(table, self.names)
        for feature, column in zip(self.features, given, strict=True):
            is_tensor = ops.is_tensor(column)
            if is_tensor and not feature.vocabulary:
                check_column_shape(feature.name, column.shape)
            else:
                column = ops.convert_to_numpy(column) if is_tensor else column
                column = feature.encode(read_column(feature.name, column)).astype(self.dtype)
            columns.append(ops.reshape(ops.convert_to_tensor(column, self.dtype), [-1]))
        for at, feature in enumerate(self.features):
            if name := feature.missing_flag:
                flag = given[self.names.index(name)]
                flag = flag if ops.is_tensor(flag) else read_column(name, flag).numbers()
                is_set = ops.abs(ops.cast(flag, self.dtype)) > 0
                columns[at] = ops.where(ops.reshape(is_set, [-1]), np.nan, columns[at])
        return ops.stack(columns, axis=1)

    def _encode_tensors(self, columns: Sequence[Tensor]) -> tf.Tensor:
        # Columns of one kind are stacked first, so the graph has a few ops for each kind.
        groups: dict[tuple[tf.DType, bool], dict[int, tf.Tensor]] = {}
        is_set: dict[str | None, tf.Tensor] = {}
        for index, (feature, column) in enumerate(zip(self.features, columns, strict=True)):
            if not isinstance(column, _TENSORS):
                dtype = tf.string if feature.is_text else tf.float64
                column = _as_sent(feature, read_column(feature.name, column), dtype)
            tensor = tf.convert_to_tensor(column)
            if tensor.shape.rank is not None:
                check_column_shape(feature.name, tensor.shape)
            is_text = tensor.dtype == tf.string
            if is_text and not feature.is_text:
                raise invalid(feature.name, "the input", "a tensor of numbers", tensor.dtype.name)
            if feature.is_text and not is_text and not feature.takes_codes:
                allowed = f"text, such as {feature.vocabulary[0]!r}"
                raise invalid(feature.name, "the input", allowed, "numbers")
            flat = tensor if tensor.shape.rank == 1 else tf.reshape(tensor, [-1])
            if feature.name in self._flags:
                is_set[feature.name] = _is_set(feature, flat)
            looked_up = bool(feature.vocabulary) and is_text == feature.is_text
            if feature.is_text and not is_text:  # Calibrators know no default beside a vocabulary.
                flat = tf.cast(flat, self.dtype)
                flat = tf.where(_is_default(feature, flat), tf.constant(-1, self.dtype), flat)
            groups.setdefault((flat.dtype, looked_up), {})[index] = flat
        blocks = []
        for (_, looked_up), members in groups.items():
            block = tf.stack(list(members.values()))
            if looked_up:
                block = _codes(block, [self.features[index] for index in members])
            blocks.append(tf.cast(block, self.dtype))
        order = np.argsort([index for members in groups.values() for index in members])
        rows = blocks[0] if len(blocks) == 1 else tf.gather(tf.concat(blocks, 0), order)
        if is_set:
            unset = tf.zeros_like(rows[0], tf.bool)
            flagged = tf.stack([is_set.get(f.missing_flag, unset) for f in self.features])
            rows = tf.where(flagged, tf.constant(np.nan, self.dtype), rows)
        return tf.transpose(rows)


def is_packed(table: object) -> TypeGuard[dict[str, Tensor]]:
    """Whether `table` came from `pack`."""
    return isinstance(table, Mapping) and len(table) == 1 and ENCODED in table


def _had_gaps(feature: Feature) -> bool:
    return feature.training_column is not None and feature.training_column.has_gaps


def _parts(table: Table) -> Iterable[object]:
    """The columns of a dict or a list, and any other table by itself."""
    if isinstance(table, Mapping):
        return table.values()
    return table if isinstance(table, list | tuple) else [table]


def _viewed(matrix: Tensor, dtype: str) -> Tensor:
    """The same bits as another dtype."""
    if isinstance(matrix, np.ndarray):
        return (matrix if ON_TENSORFLOW else np.ascontiguousarray(matrix)).view(dtype)
    if not tf.is_tensor(matrix):
        return keras.ops.view(matrix, dtype)
    bits = tf.bitcast(matrix, dtype)  # A narrower dtype adds an axis.
    return bits if ON_TENSORFLOW else tf.reshape(bits, [-1, 2 * matrix.shape[1]])


def _codes(block: tf.Tensor, features: Sequence[Feature]) -> tf.Tensor:
    """The bucket codes of `(features, batch)` categories, as `Feature.encode` finds them."""
    codes = look_up(block, [feature.known for feature in features])
    if not any(feature.steps for feature in features):
        return codes
    rows = tf.unstack(codes)
    for row, feature in enumerate(features):
        if feature.steps:
            midpoints, ranked = feature.steps
            sizes = tf.cast(block[row], tf.float64)
            below = count_below(sizes[None], midpoints[None])[0]
            unseen = (rows[row] < 0) & tf.equal(sizes, sizes) & tf.not_equal(sizes, ABSENT_ID)
            unseen &= ~_is_default(feature, sizes)
            nearest = tf.gather(ranked.astype(np.int32), below)
            rows[row] = tf.where(unseen, nearest, rows[row])
    return tf.stack(rows)


def _is_set(flag: Feature, values: tf.Tensor) -> tf.Tensor:
    """Marks the raw values of a flag that are neither zero nor a gap."""
    if values.dtype == tf.string:
        codes, zero = look_up(values[None], [flag.known])[0], flag.known.code(0)
        return (codes >= 0) & tf.not_equal(codes, -1 if zero is None else zero)
    numbers = tf.cast(values, tf.float32)
    return (tf.abs(numbers) > 0) & tf.not_equal(numbers, float(ABSENT_ID))


def _is_default(feature: Feature, values: tf.Tensor) -> tf.Tensor:
    """Marks the floats that are the feature's `default_value`, in either precision."""
    default = np.nan if isinstance(feature.default_value, str | None) else feature.default_value
    return tf.equal(values, float(default)) | tf.equal(values, float(np.float32(default)))


def _as_sent(feature: Feature, column: Column, dtype: tf.DType) -> np.ndarray:
    """A column in the dtype of an export's input, with what stands for a gap there."""
    codes = np.nan_to_num(feature.encode(column), nan=-1)
    if dtype == tf.string:
        if pd.api.types.infer_dtype(column.values) in ("string", "bytes"):
            return as_text(column)
        return np.array([*feature.vocabulary, ""], object)[codes.astype(int)]
    if feature.vocabulary and column.kind == "text":
        column = read_column(feature.name, np.array([*feature.vocabulary, None])[codes.astype(int)])
    if dtype.is_floating:
        return column.numbers().astype(dtype.as_numpy_dtype)
    if dtype == tf.bool:
        if not np.isin(column.numbers(), (0, 1)).all():
            allowed = "true or false in every row, as in training, for an export to take it"
            raise invalid(feature.name, "the input", allowed, np.asarray(column).tolist())
        return column.numbers().astype(bool)
    absent = ABSENT_ID % 2**64 if dtype.is_unsigned else ABSENT_ID
    ids = [*(feature.vocabulary or range(len(feature.keypoints))), absent]
    sent = np.array(ids, dtype.as_numpy_dtype)[codes.astype(int)]
    if feature.vocabulary and column.kind == "number":
        # An unseen whole number is sent as it is, since it may be another feature's flag.
        numbers = column.numbers()
        unseen = (codes < 0) & (abs(numbers) < 2**53) & (numbers == np.round(numbers))
        sent[unseen] = numbers[unseen].astype(np.int64)
    return sent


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
        items = {name: each.reshape(rows, 2) for name, each in super().example(2 * rows).items()}
        return {**items, SET_SIZE: 1 + np.arange(rows) % 2}

    def from_served(self, columns: dict[str, tf.Tensor]) -> Table:
        """Cuts off the padding."""
        sizes = columns[SET_SIZE]
        return [tf.RaggedTensor.from_tensor(columns[name], sizes) for name in self.names]

    def pack(self, table: Table) -> dict[str, Tensor]:
        """Returns the encoded table in a form that Keras can batch and `encode` recognizes."""
        if is_packed(table):
            return table
        values, sizes = zip(*map(flatten_sets, self.names, select(table, self.names)), strict=True)
        for name, own in zip(self.names, sizes, strict=True):
            message = f"`{name}` must have as many items as {self.names[0]!r} in every example."
            tf.debugging.assert_equal(own, sizes[0], message)
        stored = self.wrap(super().encode(values))[ENCODED]
        return {ENCODED: tf.RaggedTensor.from_row_lengths(stored, sizes[0], validate=False)}

    def encode(self, table: Table) -> Tensor:
        """Returns the ragged `(batch, items, features)`."""
        sets = self.pack(table)[ENCODED]
        return sets.with_values(tf.bitcast(sets.values, self.dtype))


def flatten_sets(name: str, column: Tensor) -> tuple[ColumnLike, Tensor]:
    """Returns the values of all items in one flat column, and the number in each set.

    As in TensorFlow Lattice, a column that is flat already holds sets of one item.
    """
    if isinstance(column, tf.Tensor | tf.RaggedTensor):
        if len(column.shape) == 1:
            return column, tf.ones_like(column, tf.int64)
        if len(column.shape) > 1:
            sets = tf.RaggedTensor.from_tensor(column) if isinstance(column, tf.Tensor) else column
            return sets.flat_values, tf.cast(sets.row_lengths(), tf.int64)
    elif not any(map(is_list, column)):
        return column, np.ones(len(column), np.int64)
    elif all(map(is_list, column)):
        return list(itertools.chain(*column)), np.array(list(map(len, column)), np.int64)
    raise invalid(name, "the input", "a list of values for each example, one an item", column)
