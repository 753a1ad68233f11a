"""The structure of an input's features, and fitting features to a model's inputs."""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import pandas as pd
import tensorflow as tf

from tf_energy._checks import check_columns, invalid
from tf_energy.estimator.inputs import Table


def without(features: Any, names: Collection[str]) -> Any:
    """Returns the features less some columns, such as the example weights."""
    if isinstance(features, Mapping):
        return {name: column for name, column in features.items() if name not in names}
    return features


def describe(features: Any, *others: Any) -> dict[str, Any]:
    """Returns the structure, row shapes and dtypes of some rows, as JSON.

    Args:
        features: A `(rows, ...)` array or tensor, or dicts and lists of them.
        *others: The same features from other rows. Axes on which they differ are left open.
    """
    if isinstance(features, Mapping):
        parts = {name: describe(features[name], *(o[name] for o in others)) for name in features}
        return {"dict": parts}
    if isinstance(features, list | tuple):
        return {"list": [describe(*parts) for parts in zip(features, *others, strict=True)]}
    axes = zip(*(column.shape[1:] for column in (features, *others)), strict=True)
    shape = [sizes[0] if len(set(sizes)) == 1 else None for sizes in axes]
    return {"shape": shape, "dtype": as_tensor(features).dtype.name}


def describe_sample(sample: Sequence[Table], weight_columns: Collection[str]) -> dict[str, Any]:
    """Describes the features of the first tables of an input."""
    return describe(*(without(table.features, weight_columns) for table in sample))


def layer_name(text: str) -> str:
    """Returns a user's text as a name that Keras and TensorFlow accept."""
    return re.sub(r"^[^A-Za-z0-9]|[^A-Za-z0-9_.-]", ".", str(text))


def placeholders(description: Mapping[str, Any], name: str = "features") -> Any:
    """Returns `keras.Input`s in the structure that `describe` recorded."""
    if "dict" in description:
        made: dict[str, Any] = {}
        for key, part in description["dict"].items():
            plain = layer_name(key)
            made[key] = placeholders(part, plain if plain == key else f"column{len(made)}.{plain}")
        return made
    if "list" in description:
        return [placeholders(part, f"{name}_{i}") for i, part in enumerate(description["list"])]
    return keras.Input(description["shape"], dtype=description["dtype"], name=name)


def as_tensor(column: Any) -> tf.Tensor:
    """Returns a column as a tensor. Among text, a gap becomes the empty string."""
    if isinstance(column, np.ndarray) and column.dtype == object:
        is_text = pd.api.types.infer_dtype(column.ravel()) in ("string", "bytes", "empty")
        column = np.where(pd.isna(column), "" if is_text else np.nan, column)
        column = column if is_text else column.astype(np.float32)
    return tf.convert_to_tensor(column)


def conform(features: Any, wanted: Any, name: str = "features") -> Any:
    """Returns the features that the `keras.Input`s in `wanted` stand for, in their dtypes."""
    if isinstance(wanted, Mapping):
        columns = _select(features, wanted)
        return {key: conform(columns[key], part, key) for key, part in wanted.items()}
    if isinstance(wanted, list | tuple):
        if not isinstance(features, list | tuple) or len(features) != len(wanted):
            raise invalid(name, "the input", f"a list of {len(wanted)} arrays", type(features))
        return [conform(*pair, name) for pair in zip(features, wanted, strict=True)]
    if tf.nest.is_nested(features):
        raise invalid(name, "the input", f"one array of shape {wanted.shape}", type(features))
    column = features if keras.backend.is_keras_tensor(features) else as_tensor(features)
    shape, dtype = tuple(column.shape[1:]), tf.as_dtype(column.dtype)
    if shape != wanted.shape[1:] and {shape, wanted.shape[1:]} == {(), (1,)}:
        column = keras.ops.expand_dims(column, 1) if shape == () else keras.ops.squeeze(column, 1)
    elif not tf.TensorShape(shape).is_compatible_with(wanted.shape[1:]):
        raise invalid(name, "the input", f"of shape {wanted.shape}", (None, *shape))
    if dtype == wanted.dtype:
        return column
    is_known = isinstance(column, tf.Tensor) and not tf.is_symbolic_tensor(column)
    values = column.numpy() if is_known else None
    if "string" in (dtype.name, wanted.dtype):
        # pandas reads a text column that has only gaps as floats.
        if values is not None and dtype.is_floating and np.isnan(values).all():
            return tf.fill(values.shape, "")
        raise invalid(name, "the input", f"of dtype {wanted.dtype}", dtype.name)
    cast = keras.ops.cast(column, wanted.dtype)
    if values is None or tf.as_dtype(wanted.dtype).is_floating:
        return cast
    if (changed := values[cast.numpy() != values]).size:
        allowed = f"values that fit {wanted.dtype}, its dtype in the model (else train on floats)"
        raise invalid(name, "the input", allowed, changed[0].item())
    return cast


def _select(features: Any, names: Collection[str]) -> dict[str, Any]:
    present = features if isinstance(features, Mapping) else {}
    check_columns(names, present)
    return {name: present[name] for name in names}


def arrange_for(model: keras.Model, features: Any, names: Collection[str] = ()) -> Any:
    """Returns the features as `model` takes them.

    Named inputs get the columns of those names. A lone input with another name, and a
    `Sequential` model without one, get columns side by side, in order of name: those in `names`,
    or by default all.
    """
    known = getattr(model, "inputs", None)
    if not known:
        return _side_by_side(features, names) if isinstance(model, keras.Sequential) else features
    wanted = known[0] if isinstance(model, keras.Sequential) else model.input
    if isinstance(features, Mapping) and not isinstance(wanted, Mapping):
        if len(known) > 1 or known[0].name in features:
            columns = conform(features, {tensor.name: tensor for tensor in known})
            return keras.tree.pack_sequence_as(wanted, list(columns.values()))
        features = _side_by_side(features, names)
    if len(known) == 1 and not tf.nest.is_nested(features):
        features = keras.tree.pack_sequence_as(wanted, [features])
    return conform(features, wanted)


def _side_by_side(features: Any, names: Collection[str]) -> Any:
    if names and isinstance(features, Mapping):
        features = _select(features, names)
    columns = tf.nest.flatten(features)
    columns = [c if keras.backend.is_keras_tensor(c) else as_tensor(c) for c in columns]
    if len(columns) == 1:
        return columns[0] if len(columns[0].shape) > 1 else keras.ops.expand_dims(columns[0], 1)
    if any(column.dtype == "string" for column in columns):
        allowed = "numbers, or go to inputs of the model that are named after them"
        raise invalid("features", "the input", allowed, "text")
    return keras.ops.concatenate([as_matrix(column) for column in columns], axis=1)


def as_matrix(column: Any) -> Any:
    """Returns a numeric `(batch, ...)` column as `(batch, width)` floats."""
    if len(column.shape) != 2:
        column = keras.ops.reshape(column, (-1, math.prod(column.shape[1:])))
    floatx = keras.config.floatx()
    return column if column.dtype == floatx else keras.ops.cast(column, floatx)


def functional(inputs: Any, outputs: Any, name: str | None = None) -> keras.Model:
    """Returns `keras.Model(inputs, outputs)`, where a column's name need not suit a layer."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "When providing `inputs` as a dict")
        return keras.Model(inputs, outputs, name=name)
