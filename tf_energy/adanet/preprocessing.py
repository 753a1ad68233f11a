"""From raw columns to a network's input: scales, gap fills, vocabularies, and their layers."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self, cast

import keras
import numpy as np
import tensorflow as tf

from tf_energy import _tables
from tf_energy._checks import invalid, stored_arguments
from tf_energy._losses import Link
from tf_energy._runtime.distribution import Distribution
from tf_energy._runtime.internals import FeatureColumn
from tf_energy._runtime.records import State
from tf_energy._tables.lookup import look_up
from tf_energy.estimator import Arrays, DifferentModelError, Head, MultiHead, graphs
from tf_energy.estimator.features import as_matrix, conform
from tf_energy.estimator.heads import Targets
from tf_energy.estimator.inputs import Symbolic, join_rows
from tf_energy.estimator.streams import Stream

FORMAT_VERSION = 1
MAX_CATEGORIES = 256
_HASH_BUCKETS = 32
# For text, in a search that learns nothing from its data.
_UNLEARNED_BUCKETS = 256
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
        column = _tables.read_column("text", values.ravel())
        return cls.of_categories(column, values[:1].size, hashes)

    @classmethod
    def of_numbers(cls, values: np.ndarray) -> Self:
        """Learns from `(rows, ...)` numbers. The pixels of an image share one scale."""
        rows = values.reshape(len(values), -1).astype(float)
        rows[np.isinf(rows)] = np.nan
        pooled = rows.reshape(-1, 1) if values.ndim > 2 else rows
        center, scale = np.resize(list(map(_center_and_scale, pooled.T)), (rows.shape[1], 2)).T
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

    def get_config(self) -> State:
        """Returns the arguments of this layer."""
        encodings = list(map(dataclasses.asdict, self.encodings))
        return super().get_config() | {"format_version": FORMAT_VERSION, "encodings": encodings}

    @classmethod
    def from_config(cls, config: State) -> Self:
        """Returns the layer that `get_config` described."""
        arguments = stored_arguments(cls.__name__, config, FORMAT_VERSION)
        arguments = keras.saving.deserialize_keras_object(arguments)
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
        vocabularies = [self._vocabularies[index] for index in owners]
        codes = tf.transpose(look_up(tf.transpose(block), vocabularies))
        if (hashes := np.array([self.encodings[index].buckets > 0 for index in owners])).any():
            known = tf.constant([len(vocabulary.categories) for vocabulary in vocabularies])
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
        parts = tf.nest.flatten(features)
        raw = set(map(id, parts))
        if columns is not None:
            parts = [_column(features, column) for column in columns]
        if self.learned is None:
            parts = [_unscaled(part) for part in parts]
        elif plain := [part for part in parts if id(part) in raw]:
            encodings = self._encodings(features, plain)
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

    def _encodings(self, features: Symbolic, tensors: list[keras.KerasTensor]) -> list[Encoding]:
        @functools.cache
        def sample(stream: Stream) -> dict[int, np.ndarray]:
            wanted = graphs.used_inputs(features, tensors)  # So that no other column is converted.
            rows = join_rows(conform(table.features, wanted) for table in stream.sample)
            return graphs.bind(wanted, rows)

        def learn(tensor: keras.KerasTensor) -> State:
            assert self.stream is not None
            is_dataset = not isinstance(self.stream.source, Arrays)
            return dataclasses.asdict(Encoding.of(sample(self.stream)[id(tensor)], is_dataset))

        kept = (self.kept(f"feature/{t.name}", functools.partial(learn, t)) for t in tensors)
        return [Encoding(**each) for each in kept]

    def _labels(self, name: str | None) -> State | None:
        if self.learned is None:
            return None
        (head,) = self._head.readers(name)
        if head.classes is not None or head.loss_fn is not None:
            return None

        def learn() -> State:
            assert self.stream is not None
            targets = join_rows(map(self._head.targets, self.stream.sample))
            return label_scale(head, targets if name is None else cast(dict, targets)[name])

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
    loss = float(np.mean(head.loss(labels, center))) if np.ptp(labels, axis=0).any() else 1.0
    return {"center": center.tolist(), "scale": scale.tolist(), "loss": loss}


def _unscaled(tensor: keras.KerasTensor) -> keras.KerasTensor:
    if tensor.dtype != "string":
        return as_matrix(tensor)
    return _indicators(keras.layers.Hashing(_UNLEARNED_BUCKETS)(tensor), _UNLEARNED_BUCKETS)


def _column(features: Symbolic, column: FeatureColumn) -> keras.KerasTensor:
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


def _ids(features: Symbolic, column: FeatureColumn) -> tuple[keras.KerasTensor, int]:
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
