"""The structure of an input's features, and fitting features to a model's inputs."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import TypeAlias, cast

import keras
import numpy as np
import tensorflow as tf

from tf_energy._checks import check_columns, invalid
from tf_energy._runtime.compiler import NestedTensors, leaves
from tf_energy._runtime.records import State
from tf_energy._tables import TIMES, Column, as_text, check_kind, read_column
from tf_energy._tables.categories import as_ids
from tf_energy.estimator.inputs import Examples, Features, Symbolic

# The structure, row shapes and dtypes of an input's features, as `describe` gives them.
Schema: TypeAlias = State


def without(features: Features, names: Collection[str]) -> Features:
    """Returns the features less some columns, such as the example weights."""
    if isinstance(features, Mapping):
        return {name: column for name, column in features.items() if name not in names}
    return features


def describe(features: Features, *others: Features, name: str = "features") -> Schema:
    """Returns the structure, row shapes and dtypes of some rows, as JSON.

    Args:
        features: A `(rows, ...)` array or tensor, or dicts and lists of them.
        *others: The same features from other rows. Axes on which they differ are left open.
        name: For error messages.
    """
    if isinstance(features, Mapping):
        alike = cast(Sequence[Mapping[str, Features]], others)
        parts = {k: describe(features[k], *(each[k] for each in alike), name=k) for k in features}
        return {"dict": parts, "order": list(map(str, parts))}
    if isinstance(features, list | tuple):
        return {"list": [describe(*parts) for parts in zip(features, *others, strict=True)]}
    axes = zip(*(column.shape[1:] for column in leaves([features, others])), strict=True)
    shape = [sizes[0] if len(set(sizes)) == 1 else None for sizes in axes]
    described = {"shape": shape, "dtype": as_tensor(features, name).dtype.name}
    if isinstance(features, Column) and not features.gaps().all():
        return described | {"kind": features.kind}
    return described if isinstance(features, Column) else described | {"kind": "number"}


def column_order(schema: Schema) -> list[str]:
    """Returns the described columns as the table had them; by name in a version 1 checkpoint."""
    return schema.get("order") or sorted(schema.get("dict", ()))


def check_kinds(features: Features, schema: Schema | None) -> None:
    """Refuses columns that were times in training and are numbers now, and the like."""
    for name, part in (schema or {}).get("dict", {}).items():
        column = features.get(name) if isinstance(features, Mapping) else None
        is_checked = isinstance(column, Column) or (
            part.get("kind") in TIMES and isinstance(column, np.ndarray)
        )
        if is_checked and column is not None and part.get("dtype") != "string":
            check_kind(read_column(name, column), part.get("kind"))


def schema_of(sample: Sequence[Examples], weight_columns: Collection[str]) -> Schema:
    """Describes the features of the first tables of an input."""
    return describe(*(without(table.features, weight_columns) for table in sample))


def layer_name(text: str) -> str:
    """Returns a user's text as a name that Keras and TensorFlow accept."""
    return re.sub(r"^[^A-Za-z0-9]|[^A-Za-z0-9_.-]", ".", str(text))


def placeholders(schema: Schema, name: str = "features") -> Symbolic:
    """Returns `keras.Input`s in the structure that `describe` recorded."""
    if "dict" in schema:
        made: dict[str, keras.KerasTensor] = {}
        for key, part in schema["dict"].items():
            plain = layer_name(key)
            made[key] = placeholders(part, plain if plain == key else f"column{len(made)}.{plain}")
        for position, key in enumerate(column_order(schema)):
            if key in made and not tf.nest.is_nested(made[key]):
                made[key].table_position = position
        return made
    if "list" in schema:
        return [placeholders(part, f"{name}_{i}") for i, part in enumerate(schema["list"])]
    return keras.Input(schema["shape"], dtype=schema["dtype"], name=name)


def as_tensor(
    column: tf.Tensor | np.ndarray | Column, name: str = "features", wanted: str | None = None
) -> tf.Tensor:
    """Returns a column as a tensor: times as seconds, and a gap as NaN or the empty string.

    Args:
        column: An array, a tensor or a `Column`. A symbolic tensor passes through.
        name: For error messages.
        wanted: The dtype that a model takes, which decides for dates and for numbers in text.
    """
    if keras.backend.is_keras_tensor(column):
        return column
    is_typed = isinstance(column, np.ndarray) and column.dtype.kind in "OMm"
    if not (is_typed or isinstance(column, Column)):
        return tf.convert_to_tensor(column)
    read = read_column(name, column if isinstance(column, Column) else np.ravel(column))
    is_text = read.kind == "text" or (read.declared and read.kind in TIMES)
    if wanted is not None:
        is_text = wanted == "string" and read.kind not in ("number", "flag")
    elif not is_text and not read.declared and len(read) and not len(read.values):
        is_text = True  # Nothing but `None`.
    if is_text:
        values = as_text(read)
    elif read.values.dtype.kind in "iub" and not read.gaps().any():
        values = np.asarray(read)
    else:
        values = read.numbers()
        is_exact = wanted == "int64" or (wanted is None and read.declared)
        if is_exact and read.values.dtype.kind != "f" and (abs(values) >= 2**53).any():
            values = as_ids(read)  # Floats would merge them.
    return tf.convert_to_tensor(values.reshape(np.shape(column)))


def as_arrays(features: Features) -> NestedTensors:
    """Returns features for a user's function: arrays and tensors only."""
    return tf.nest.map_structure(lambda c: np.asarray(c) if isinstance(c, Column) else c, features)


def conform(features: Features, wanted: Symbolic, name: str = "features") -> NestedTensors:
    """Returns the features that the `keras.Input`s in `wanted` stand for, in their dtypes."""
    if isinstance(wanted, Mapping):
        columns = _select(features, wanted)
        return {key: conform(columns[key], part, key) for key, part in wanted.items()}
    if isinstance(wanted, list | tuple):
        if not isinstance(features, list | tuple) or len(features) != len(wanted):
            raise invalid(name, "the input", f"a list of {len(wanted)} arrays", type(features))
        return [conform(*pair, name) for pair in zip(features, wanted, strict=True)]
    return _conform_column(features, wanted, name)


def _conform_column(raw: tf.Tensor, wanted: keras.KerasTensor, name: str) -> tf.Tensor:
    if tf.nest.is_nested(raw):
        raise invalid(name, "the input", f"one array of shape {wanted.shape}", type(raw))
    column = as_tensor(raw, name, wanted.dtype)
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
    # A layer that treats an integer input as a quantity may name its typical value.
    if values is not None and dtype.is_floating and hasattr(wanted, "gap_value"):
        column = values = np.where(np.isnan(values), wanted.gap_value, values)
    cast = keras.ops.cast(column, wanted.dtype)
    if values is None or tf.as_dtype(wanted.dtype).is_floating:
        return cast
    if (changed := values[cast.numpy() != values]).size:
        allowed = f"values that fit {wanted.dtype}, its dtype in the model (else train on floats)"
        raise invalid(name, "the input", allowed, changed[0].item())
    return cast


def _select(features: Features, names: Collection[str]) -> dict[str, Features]:
    present = features if isinstance(features, Mapping) else {}
    check_columns(names, present)
    return {name: present[name] for name in names}


def arrange_for(
    model: keras.Model, features: Features, names: Collection[str] = ()
) -> NestedTensors:
    """Returns the features as `model` takes them.

    Named inputs get the columns of those names. A lone input with another name, and a
    `Sequential` model without one, get columns side by side: those in `names`, or by default all
    of some `placeholders`, in the order of the training table.
    """
    known = getattr(model, "inputs", None)
    if not known:
        return _side_by_side(features, names) if isinstance(model, keras.Sequential) else features
    wanted = known[0] if isinstance(model, keras.Sequential) else model.input
    if isinstance(features, Mapping) and not isinstance(wanted, Mapping):
        if len(known) > 1 or known[0].name in features:
            columns = _select(features, [tensor.name for tensor in known])
            conformed = [conform(columns[tensor.name], tensor, tensor.name) for tensor in known]
            return keras.tree.pack_sequence_as(wanted, conformed)
        features = _side_by_side(features, names)
    if len(known) == 1 and not tf.nest.is_nested(features):
        features = keras.tree.pack_sequence_as(wanted, [features])
    return conform(features, wanted)


def _side_by_side(features: Features, names: Collection[str]) -> tf.Tensor:
    if not isinstance(features, Mapping):
        features = {"features": features}
    elif names:
        features = _select(features, names)
    else:
        order = sorted(features, key=lambda n: (getattr(features[n], "table_position", 0), n))
        features = _select(features, order)
    named = [
        (name, as_tensor(column, name))
        for name, part in features.items()
        for column in tf.nest.flatten(part)
    ]
    columns = [column for _, column in named]
    if len(columns) == 1:
        return columns[0] if len(columns[0].shape) > 1 else keras.ops.expand_dims(columns[0], 1)
    if text := [name for name, column in named if column.dtype == "string"]:
        allowed = "numbers, or go to a `keras.Input` of that name with a lookup layer"
        raise invalid("`, `".join(text), "the input", allowed, "text")
    return keras.ops.concatenate([as_matrix(column) for column in columns], axis=1)


def as_matrix(column: tf.Tensor) -> tf.Tensor:
    """Returns a numeric `(batch, ...)` column as `(batch, width)` floats."""
    if len(column.shape) != 2:
        column = keras.ops.reshape(column, (-1, math.prod(column.shape[1:])))
    floatx = keras.config.floatx()
    return column if column.dtype == floatx else keras.ops.cast(column, floatx)
