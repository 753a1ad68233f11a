"""Named columns to and from serialized `tf.Example`s."""

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from tf_energy.serving.spec import Tensors

_LISTS = {tf.float32: "float_list", tf.int64: "int64_list", tf.string: "bytes_list"}
_MISSING = {tf.float32: np.nan, tf.int64: None, tf.string: ""}


def parse(
    serialized: tf.Tensor,
    inputs: Mapping[str, tf.TensorSpec],
    missing: Mapping[str, float | int | str | None],
) -> Tensors:
    """Returns a `(batch, ...)` column for each of `inputs` from `(batch,)` serialized examples."""
    features = {}
    for name, spec in inputs.items():
        shape, stored = spec.shape[1:], _stored_dtype(spec.dtype)
        value = missing.get(name, _MISSING[stored])
        default = None if value is None else np.full(shape, value, stored.as_numpy_dtype)
        features[name] = tf.io.FixedLenFeature(shape, stored, default)
    parsed = tf.io.parse_example(serialized, features)
    return {name: tf.cast(parsed[name], spec.dtype) for name, spec in inputs.items()}


def serialize(columns: Tensors) -> tf.Tensor:
    """Returns `(rows,)` serialized examples, one for each row of the `(rows, ...)` columns."""
    examples = [tf.train.Example() for _ in next(iter(columns.values()))]
    for name, column in columns.items():
        stored = _stored_dtype(column.dtype)
        rows = tf.cast(column, stored).numpy().reshape(len(examples), -1).tolist()
        for example, row in zip(examples, rows, strict=True):
            getattr(example.features.feature[name], _LISTS[stored]).value.extend(row)
    return tf.constant([example.SerializeToString() for example in examples])


def as_stored(columns: Tensors) -> Tensors:
    """Returns the columns rounded as a `tf.Example` rounds them: it holds no float64."""
    return {
        name: tf.cast(tf.cast(column, _stored_dtype(column.dtype)), column.dtype)
        for name, column in columns.items()
    }


def _stored_dtype(dtype: tf.DType) -> tf.DType:
    if dtype == tf.string:
        return tf.string
    return tf.float32 if dtype.is_floating else tf.int64
