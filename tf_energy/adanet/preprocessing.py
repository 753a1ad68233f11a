"""What a search learns from its data ahead of training: scales, gap fills and vocabularies."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_energy._checks import invalid
from tf_energy._losses import Link
from tf_energy._runtime.distribution import Distribution
from tf_energy._runtime.records import State
from tf_energy.adanet.column_layers import ColumnCodes, Encoding, NetworkInput
from tf_energy.estimator import Arrays, DifferentModelError, Head, MultiHead
from tf_energy.estimator.features import as_matrix, conform
from tf_energy.estimator.heads import Targets
from tf_energy.estimator.inputs import Symbolic
from tf_energy.estimator.streams import Stream

_HASH_BUCKETS = 256


class Preprocessing:
    """Layers around a network that let it train on raw columns and labels.

    A builder gets this by declaring the argument `preprocessing`. Each statistic is learned from
    a sample of the training rows when first asked for, and is then kept in checkpoints.

    Args:
        head: The task.
        distribution: The chief's rows decide.
        learned: The statistics so far, as JSON. `None` leaves all numbers as they are, as in a
            checkpoint that was written without them.

    Attributes:
        stream: The training input, while the search trains.
    """

    def __init__(self, head: Head, distribution: Distribution, learned: State | None) -> None:
        self._head, self._distribution, self.learned = head, distribution, learned
        self.stream: Stream | None = None

    def inputs(
        self, features: Symbolic, columns: Iterable[object] | None = None
    ) -> keras.KerasTensor:
        """Joins raw columns: numbers scaled, gaps filled and marked, and text one-hot.

        Args:
            features: The symbolic features, as the builder got them.
            columns: Names of features, or numeric, bucketized, categorical, indicator and
                embedding columns from `tf.feature_column`. By default all features.

        Returns:
            The symbolic `(batch, width)` floats.
        """
        parts = (
            tf.nest.flatten(features)
            if columns is None
            else [_column(features, c) for c in columns]
        )
        raw = {id(tensor) for tensor in tf.nest.flatten(features)}
        if self.learned is None:
            parts = [_unscaled(part) for part in parts]
        elif plain := [part for part in parts if id(part) in raw]:
            encodings = [self._encoding(features, tensor) for tensor in plain]
            for tensor, encoding in zip(plain, encodings, strict=True):
                if tensor.dtype != "string" and "float" not in tensor.dtype and encoding.size == 1:
                    tensor.gap_value = encoding.center[0]
            scaled = NetworkInput(encodings)(ColumnCodes(encodings)(plain))
            parts = [scaled, *(part for part in parts if id(part) not in raw)]
        return parts[0] if len(parts) == 1 else keras.layers.Concatenate()(parts)

    def logits(self, outputs: keras.KerasTensor, head: str | None = None) -> keras.KerasTensor:
        """Moves a network's outputs, which start near 0, to the scale of a regression's labels.

        Args:
            outputs: `(batch, logits_dimension)`.
            head: For a `MultiHead`, the name of the head that reads them.

        Returns:
            The symbolic logits, of the same shape. For a classifier, `outputs` itself.
        """
        labels = None if isinstance(self._head, MultiHead) and head is None else self._labels(head)
        if labels is None:
            return outputs
        return keras.layers.Rescaling(labels["scale"], labels["center"])(outputs)

    def loss(self, loss: Callable[[], tf.Tensor]) -> Callable[[], tf.Tensor]:
        """Rescales a loss, so that one learning rate suits labels of any scale.

        Args:
            loss: The `loss` that `build_subnetwork_train_op` gets.

        Returns:
            A function that gives it relative to the loss of the best constant prediction. For a
            classifier, `loss` itself.
        """
        names = self._head.heads if isinstance(self._head, MultiHead) else [None]
        units = [labels["loss"] for labels in map(self._labels, names) if labels]
        return (lambda: loss() / sum(units)) if units else loss

    def kept(self, key: str, learn: Callable[[], State]) -> State:
        """Returns what `learn` gave the first time in this search: JSON values and arrays."""
        if self.learned is None or (key not in self.learned and self.stream is None):
            raise DifferentModelError(f"The checkpoint's search made no use of {key!r}.")
        if key not in self.learned:
            self.learned[key] = self._distribution.on_chief(learn)
        return self.learned[key]

    def _encoding(self, features: Symbolic, tensor: keras.KerasTensor) -> Encoding:
        wanted = features
        if isinstance(features, Mapping):  # So that no other column is converted.
            wanted = {
                k: v for k, v in features.items() if any(t is tensor for t in tf.nest.flatten(v))
            }
        place = [each is tensor for each in tf.nest.flatten(wanted)].index(True)

        def learn() -> State:
            assert self.stream is not None
            values = np.concatenate(
                [
                    tf.nest.flatten(conform(table.features, wanted))[place]
                    for table in self.stream.sample
                ]
            )
            return dataclasses.asdict(
                Encoding.of(values, not isinstance(self.stream.source, Arrays))
            )

        return Encoding(**self.kept(f"feature/{tensor.name}", learn))

    def _labels(self, name: str | None) -> State | None:
        if self.learned is None:
            return None
        (head,) = self._head.readers(name)
        if head.classes is not None or head.loss_fn is not None:
            return None

        def learn() -> State:
            assert self.stream is not None
            parts = [self._head.targets(table) for table in self.stream.sample]
            parts = parts if name is None else [each[name] for each in parts]
            return label_scale(head, Targets(*map(np.concatenate, zip(*parts, strict=True))))

        return self.kept(f"labels/{name or ''}", learn)


def label_scale(head: Head, targets: Targets) -> State:
    """Returns the `center` and `scale` of a regression's logits, and the `loss` at the center."""
    labels, weights = targets.labels.astype(float), targets.weights + 1e-30
    center = np.average(labels, axis=0, weights=weights)
    if head.loss.link is Link.LOG:
        center, scale = np.log(np.maximum(center, 1e-30)), np.ones_like(center)
    else:
        center = np.median(labels, axis=0) if head.loss.name == "absolute_error" else center
        spread = np.average(head.loss(labels, center), axis=0, weights=weights)
        scale = spread if head.loss.name == "absolute_error" else np.sqrt(spread)
        scale[scale <= 1e-9 * abs(center)] = 1
    loss = float(np.mean(head.loss(labels, center))) if np.ptp(labels) else 1.0
    return {"center": center.tolist(), "scale": scale.tolist(), "loss": loss}


def _unscaled(tensor: keras.KerasTensor) -> keras.KerasTensor:
    if tensor.dtype != "string":
        return as_matrix(tensor)
    return _indicators(keras.layers.Hashing(_HASH_BUCKETS)(tensor), _HASH_BUCKETS)


def _column(features: Symbolic, column: Any) -> keras.KerasTensor:
    """A feature itself if the column leaves it as it is, else the `(batch, width)` result."""
    if isinstance(column, str):
        return _feature(features, column)
    if hasattr(column, "normalizer_fn"):
        values, normalize = _feature(features, column.key), column.normalizer_fn
        return keras.layers.Lambda(normalize)(as_matrix(values)) if normalize else values
    ids, count = _ids(features, getattr(column, "categorical_column", column))
    if not hasattr(column, "dimension"):
        return _indicators(ids, count)
    embedded = keras.layers.Embedding(count, column.dimension)(ids)
    return embedded if len(ids.shape) == 1 else keras.ops.mean(embedded, axis=1)


def _ids(features: Symbolic, column: Any) -> tuple[keras.KerasTensor, int]:
    """A categorical column's ids, and how many there are."""
    if hasattr(column, "boundaries"):
        values = as_matrix(_column(features, column.source_column))
        discretize = keras.layers.Discretization(list(column.boundaries))
        return discretize(values), len(column.boundaries) + 1
    if not hasattr(column, "key") or hasattr(column, "vocabulary_file"):
        allowed = "names, or numeric, bucketized, categorical, indicator and embedding columns"
        raise invalid("feature_columns", "simple_dnn", allowed, type(column).__name__)
    values = _feature(features, column.key)
    if hasattr(column, "hash_bucket_size"):
        return keras.layers.Hashing(column.hash_bucket_size)(values), column.hash_bucket_size
    vocabulary = list(getattr(column, "vocabulary_list", None) or range(column.num_buckets))
    lookup = keras.layers.StringLookup if values.dtype == "string" else keras.layers.IntegerLookup
    return lookup(vocabulary=vocabulary)(values), len(vocabulary) + 1


def _indicators(ids: keras.KerasTensor, count: int) -> keras.KerasTensor:
    return as_matrix(keras.ops.one_hot(ids, count))


def _feature(features: Symbolic, name: str) -> keras.KerasTensor:
    named = features if isinstance(features, Mapping) else {}
    if name not in named:
        raise invalid("feature_columns", "simple_dnn", f"among the features, {list(named)}", name)
    return named[name]
