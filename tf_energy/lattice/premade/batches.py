"""Many encoded batches at once, from a table in memory or from a `tf.data` iterator."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tf_energy._checks import check_integer, check_number, invalid

NUMBERS_PER_CALL = 2**22
BAD_LABELS = (
    "`y` and `sample_weight` must be finite; a batch has a NaN or infinite label or weight."
)


class Batches(NamedTuple):
    """Some batches: the packed features, labels and weights, and the row numbers of each."""

    arrays: Any
    rows: list[np.ndarray]


class TableBatches:
    """The batches of some arrays, epoch after epoch, without `tf.data`.

    Args:
        owner: Whose argument the arrays are.
        arrays: Packed features, labels and perhaps weights.
        batch_size: By default 32.
        seed: Seeds the shuffling. Without one, rows come in order.
        most: Ends each pass after this many batches.

    Attributes:
        steps: The batches in one pass.
    """

    def __init__(
        self,
        owner: str,
        arrays: Any,
        batch_size: int | None,
        seed: int | None,
        most: int | None = None,
    ) -> None:
        self._arrays = keras.tree.map_structure(np.ascontiguousarray, arrays)
        self._rows, self._seed = count_rows(owner, arrays), seed
        self._size = 32 if batch_size is None else check_integer("batch_size", owner, batch_size)
        self.steps = min(math.ceil(self._rows / self._size), most or self._rows)
        self._upcoming = self._row_numbers()

    def __call__(self, iterator: Any, count: int) -> Batches:
        """Returns the next `count` batches. Keras's `iterator` only counts steps."""
        return Batches(self._arrays, list(itertools.islice(self._upcoming, count)))

    def _row_numbers(self) -> Iterator[np.ndarray]:
        random = np.random.default_rng(self._seed)
        while True:
            order = np.arange(self._rows) if self._seed is None else random.permutation(self._rows)
            starts = range(0, self._rows, self._size)[: self.steps]
            yield from (order[start : start + self._size] for start in starts)


class DatasetBatches:
    """Reads and encodes batches in one graph loop, which XLA could not: they may hold text.

    Args:
        pack: Encodes the features of a batch.
        with_targets: Whether to keep labels and weights.
    """

    def __init__(self, pack: Callable[[Any], Any], with_targets: bool = True) -> None:
        self._pack, self._with_targets = pack, with_targets
        self._readers: dict[tf.TypeSpec, Any] = {}

    def __call__(self, iterator: tf.data.Iterator, count: int) -> Batches:
        """Returns up to `count` batches, and none only at the end of the data."""
        if (spec := tf.data.IteratorSpec(iterator.element_spec)) not in self._readers:
            reader = tf.function(self._read_batches, autograph=False)
            self._readers[spec] = reader.get_concrete_function(spec, tf.TensorSpec([], tf.int32))
        read = self._readers[spec](iterator, tf.constant(count))
        arrays, sizes = tf.nest.map_structure(np.asarray, read)
        if not all(np.isfinite(target).all() for target in tf.nest.flatten(arrays[1:])):
            raise ValueError(BAD_LABELS)
        if any(each.tolist() != sizes[0].tolist() for each in sizes):
            allowed = "equally long in every batch"
            raise invalid(
                "x`, `y` and `sample_weight", "the dataset", allowed, np.transpose(sizes).tolist()
            )
        ends = np.cumsum(sizes[0])
        return Batches(arrays, list(map(np.arange, ends - sizes[0], ends)))

    def _encode(self, batch: Any) -> tuple[Any, ...]:
        x, *targets = keras.utils.unpack_x_y_sample_weight(batch)
        if not self._with_targets:
            return (self._pack(x),)
        given = [t for t in targets if not isinstance(t, tf.experimental.Optional | None)]
        if not given or any(each.dtype == tf.string for each in tf.nest.flatten(given)):
            found = [each.dtype.name for each in tf.nest.flatten(given)]
            raise invalid("y", "the dataset", "numbers, second in each (x, y) batch", found or None)
        return self._pack(x), *given

    def _read_batches(self, iterator: tf.data.Iterator, count: tf.Tensor) -> tuple[Any, Any]:
        encode = tf.function(self._encode, autograph=False).get_concrete_function(
            iterator.element_spec
        )
        layout = encode.structured_outputs

        def attempt(done: Any, numbers: Any, _: Any, held: Any, sizes: Any) -> tuple[Any, ...]:
            batch = iterator.get_next_as_optional()

            def keep() -> tuple[Any, ...]:
                parts = tf.nest.flatten(encode(batch.get_value()))
                kept = [each.write(done, part) for each, part in zip(held, parts, strict=True)]
                lengths = sizes.write(done, tf.stack([tf.shape(part)[0] for part in parts]))
                return done + 1, numbers + tf.size(parts[0]), True, kept, lengths

            return tf.cond(batch.has_value(), keep, lambda: (done, numbers, False, held, sizes))

        def goes_on(done: Any, numbers: Any, has_more: Any, *_: Any) -> tf.Tensor:
            return has_more & (done < count) & (numbers < NUMBERS_PER_CALL)

        dtypes = [part.dtype for part in tf.nest.flatten(layout)]
        held = [tf.TensorArray(each, 0, dynamic_size=True, infer_shape=False) for each in dtypes]
        sizes = tf.TensorArray(tf.int32, 0, dynamic_size=True, element_shape=[len(held)])
        done, _, _, held, sizes = tf.while_loop(
            goes_on, attempt, (0, 0, True, held, sizes), parallel_iterations=1
        )
        joined = tf.cond(
            done > 0,
            lambda: [each.concat() for each in held],
            lambda: [tf.zeros(0, each) for each in dtypes],
        )
        return tf.nest.pack_sequence_as(layout, joined), tf.unstack(sizes.stack(), len(held), 1)


def count_rows(owner: str, arrays: Any) -> int:
    """Returns the number of rows that features, labels and weights all have."""
    rows = [array.shape[0] for array in keras.tree.flatten(arrays)]
    if min(rows) != max(rows) or not rows[0]:
        raise invalid("x`, `y` and `sample_weight", owner, "equally long and not empty", rows)
    return rows[0]


def split_off(arrays: Any, fraction: float) -> tuple[Any, Any]:
    """Returns the leading rows, and the trailing `fraction` of them."""
    check_number("validation_split", "fit", fraction, 0, 1)
    cut = math.floor(count_rows("fit", arrays) * (1 - fraction))
    head, tail = (
        keras.tree.map_structure(lambda array, part=part: array[part], arrays)
        for part in (slice(cut), slice(cut, None))
    )
    return head, tail


def with_class_weights(arrays: tuple[Any, ...], class_weight: dict[int, float]) -> tuple[Any, ...]:
    """Returns the arrays with each row weighed by its class, as Keras does it."""
    x, y, *weights = arrays
    if weights:
        raise invalid("class_weight", "fit", "None when there is a `sample_weight`", class_weight)
    labels = y.reshape(len(y), -1)
    classes = labels.argmax(axis=1) if labels.shape[1] > 1 else np.rint(labels[:, 0]).astype(int)
    return x, y, np.array([class_weight.get(c, 1.0) for c in classes.tolist()], y.dtype)
