"""From named features to one matrix of floats, with or without feature columns."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import keras
import tensorflow as tf

from tf_energy._checks import invalid
from tf_energy.estimator.features import as_matrix

_HASH_BUCKETS = 256


def input_layer(features: Any, feature_columns: Iterable[Any] | None = None) -> Any:
    """Returns symbolic features as `(batch, width)` floats.

    Args:
        features: Symbolic tensors.
        feature_columns: Names of features, or numeric, bucketized, categorical, indicator and
            embedding columns from `tf.feature_column`. By default all features. Text without a
            column is hashed into 256 indicators.
    """
    if feature_columns is None:
        parts = [_plain(tensor) for tensor in tf.nest.flatten(features)]
    else:
        parts = [_column(features, column) for column in feature_columns]
    return parts[0] if len(parts) == 1 else keras.layers.Concatenate()(parts)


def _plain(tensor: Any) -> Any:
    if tensor.dtype != "string":
        return as_matrix(tensor)
    return _indicators(keras.layers.Hashing(_HASH_BUCKETS)(tensor), _HASH_BUCKETS)


def _column(features: Any, column: Any) -> Any:
    if isinstance(column, str):
        return _plain(_feature(features, column))
    if hasattr(column, "normalizer_fn"):
        values = as_matrix(_feature(features, column.key))
        return keras.layers.Lambda(column.normalizer_fn)(values) if column.normalizer_fn else values
    ids, count = _ids(features, getattr(column, "categorical_column", column))
    if not hasattr(column, "dimension"):
        return _indicators(ids, count)
    embedded = keras.layers.Embedding(count, column.dimension)(ids)
    return embedded if len(ids.shape) == 1 else keras.ops.mean(embedded, axis=1)


def _ids(features: Any, column: Any) -> tuple[Any, int]:
    """A categorical column's ids, and how many there are."""
    if hasattr(column, "boundaries"):
        discretize = keras.layers.Discretization(list(column.boundaries))
        return discretize(_column(features, column.source_column)), len(column.boundaries) + 1
    if not hasattr(column, "key") or hasattr(column, "vocabulary_file"):
        allowed = "names, or numeric, bucketized, categorical, indicator and embedding columns"
        raise invalid("feature_columns", "simple_dnn", allowed, type(column).__name__)
    values = _feature(features, column.key)
    if hasattr(column, "hash_bucket_size"):
        return keras.layers.Hashing(column.hash_bucket_size)(values), column.hash_bucket_size
    vocabulary = list(getattr(column, "vocabulary_list", None) or range(column.num_buckets))
    lookup = keras.layers.StringLookup if values.dtype == "string" else keras.layers.IntegerLookup
    return lookup(vocabulary=vocabulary)(values), len(vocabulary) + 1


def _indicators(ids: Any, count: int) -> Any:
    return as_matrix(keras.ops.one_hot(ids, count))


def _feature(features: Any, name: str) -> Any:
    names = list(features) if isinstance(features, Mapping) else []
    if name not in names:
        raise invalid("feature_columns", "simple_dnn", f"among the features, {names}", name)
    return features[name]
