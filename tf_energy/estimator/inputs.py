"""What estimators read: datasets of batches, functions that return one, and arrays."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple, TypeAlias, TypeVar

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from tf_energy import _tables
from tf_energy._checks import check_integer, check_limit, invalid
from tf_energy._runtime import cached, internals
from tf_energy._runtime.batches import Batches, DatasetReader, map_tables
from tf_energy._runtime.compiler import Nested, NestedTensors, leaves
from tf_energy._runtime.distribution import Distribution
from tf_energy.estimator.user_code import call_with_declared

T = TypeVar("T")
# Raw `(rows, ...)` columns, and the `keras.Input`s that stand for them.
Features: TypeAlias = Nested[tf.Tensor | np.ndarray | _tables.Column]
Symbolic: TypeAlias = Nested[keras.KerasTensor]
# `(rows, width)`, or for a `MultiHead` a dict of them by head name.
Logits: TypeAlias = tf.Tensor | Mapping[str, tf.Tensor]
Variable: TypeAlias = keras.Variable | tf.Variable

# Inference runs on blocks of about this size, however the input is batched.
BLOCK_ROWS = 4096
_TABLE_BYTES = 2**23


class Examples(NamedTuple):
    """Rows in memory. Each array or tensor is `(rows, ...)`; labels and weights may be `None`."""

    features: Features
    labels: NestedTensors = None
    weights: NestedTensors = None

    @property
    def rows(self) -> int:
        """The number of rows. Whatever reads an input checks that all its arrays agree on it."""
        return leaves(self)[0].shape[0]

    @property
    def nbytes(self) -> int:
        """Roughly the memory that the table takes."""
        return 4 * sum(math.prod(column.shape) for column in leaves(self))

    def take(self, rows: slice | np.ndarray) -> Examples:
        """Returns a slice of the rows, or as arrays those at some indices or under a mask."""

        def take(column: tf.Tensor | None) -> tf.Tensor | None:
            if isinstance(column, tf.Tensor) and not isinstance(rows, slice):
                column = column.numpy()
            return None if column is None else column[rows]

        return tf.nest.map_structure(take, self)

    def blocks(self) -> Iterator[Examples]:
        """Yields the rows in pieces that are small enough to run a model on."""
        rows = self.rows
        size = max(1, min(BLOCK_ROWS, rows * _TABLE_BYTES // max(1, self.nbytes)))
        if rows <= 2 * size:
            yield self
        else:
            yield from (self.take(slice(at, at + size)) for at in range(0, rows, size))


def join_rows(parts: Iterable[T]) -> T:
    """Puts `(rows, ...)` arrays or tensors that are nested alike end to end, as arrays."""
    return tf.nest.map_structure(
        lambda *columns: None if columns[0] is None else np.concatenate(columns), *parts
    )


class FrameColumns(dict[str, np.ndarray]):
    """A DataFrame's labels or weights. A `MultiHead` reads them by name, any other in order."""


class Arrays:
    """Input that is already in memory. The fastest kind: batches are drawn inside the loop.

    Training batches all have `batch_size` rows and run on from one epoch into the next.
    `evaluate` and `predict` read each row once, in order.

    Args:
        features: A pandas, Polars or Arrow table, or an array, list or dict of arrays.
        labels: `(rows, ...)` or a DataFrame, or a dict of such arrays for a `MultiHead`.
        weights: `(rows,)` example weights.
        batch_size: Rows in a training step, on all replicas together.
        epochs: Passes over the rows before training input ends; `None` for no end.
        shuffle: Whether each epoch has a new order.
        seed: Seeds that order.

    >>> import pandas as pd
    >>> table = pd.DataFrame({"age": [31, 45, 27], "city": ["Oslo", "Lima", "Oslo"]})
    >>> rows = Arrays(table, [0, 1, 0], batch_size=2, epochs=10)
    """

    def __init__(
        self,
        features: _tables.Table,
        labels: _tables.Table | None = None,
        weights: _tables.Table | None = None,
        *,
        batch_size: int = 128,
        epochs: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
    ) -> None:
        self._given: dict[str, ArrayLike] = {}
        if (names := _tables.column_names(features)) is not None:
            self._given = dict(zip(names, _tables.select(features, names), strict=True))
            features = {name: _as_feature(name, column) for name, column in self._given.items()}
        elif isinstance(features, list | tuple):
            features = [np.asarray(column) for column in features]
        else:
            features = np.asarray(features)
        self.table = Examples(features, _as_targets(labels), _as_targets(weights))
        lengths = [column.shape[:1] for column in leaves(self.table)]
        if len(set(lengths)) > 1 or () in lengths:
            raise invalid("features`, `labels` and `weights", "Arrays", "equally long", lengths)
        if not lengths or not self.table.rows:
            raise invalid("features", "Arrays", "at least one row", 0)
        self.batch_size = min(check_integer("batch_size", "Arrays", batch_size), self.table.rows)
        self.epochs = check_limit("epochs", "Arrays", epochs)
        self.shuffle = shuffle
        self.seed = check_integer("seed", "Arrays", seed, 0)

    def first_rows(self, batches: int | None) -> Examples:
        """Returns the rows of so many batches from the top, or all the rows."""
        return self.table.take(slice(batches and batches * self.batch_size))

    def as_given(self) -> Examples:
        """Returns the table with each named column as NumPy converts the caller's own."""
        columns = {name: np.asarray(column) for name, column in self._given.items()}
        return self.table._replace(features=columns or self.table.features)


Input: TypeAlias = tf.data.Dataset | Arrays | Callable[..., tf.data.Dataset | Arrays]


def _as_feature(name: str, column: ArrayLike) -> np.ndarray | _tables.Column:
    """Plain numbers as an array. Text, categories and times keep what an array would lose."""
    # A column that cannot be read is refused only if a model asks for it.
    with contextlib.suppress(ValueError):
        if np.ndim(column[:1] if isinstance(column, list) else column) == 1:
            read = _tables.read_column(name, column)
            is_plain = read.codes is None and read.values.dtype.kind in "fiub"
            return read.values if is_plain else read
    return np.asarray(column)


def _as_targets(value: _tables.Table | None) -> Nested[np.ndarray] | None:
    if value is None:
        return None
    if isinstance(value, Mapping):
        return {name: np.asarray(column) for name, column in value.items()}
    if (names := _tables.column_names(value)) is None:
        return np.asarray(value)
    return FrameColumns(zip(names, map(np.asarray, _tables.select(value, names)), strict=True))


def open_input(source: Input, distribution: Distribution | None = None) -> tf.data.Dataset | Arrays:
    """Returns the dataset or arrays that `source` is or makes."""
    if callable(source):
        context = (distribution or Distribution()).input_context()
        source = call_with_declared(source, input_context=context)
    if not isinstance(source, tf.data.Dataset | Arrays):
        allowed = "a tf.data.Dataset of batches, `estimator.Arrays`, or a function that returns one"
        raise invalid("input_fn", "the estimator", allowed, type(source).__name__)
    for spec in tf.nest.flatten(getattr(source, "element_spec", ())):
        if isinstance(spec, tf.RaggedTensorSpec | tf.SparseTensorSpec):
            raise invalid("input_fn", "the estimator", "a dataset of dense tensors", spec)
    return source


def reads_own_shard(source: Input) -> bool:
    """Whether each worker gets different rows from `source`, as opposed to all the same."""
    return callable(source) and "input_context" in inspect.signature(source).parameters


def is_endless(data: tf.data.Dataset | Arrays) -> bool:
    """Whether one pass is known never to end. That over `Arrays` reads each row once."""
    return not isinstance(data, Arrays) and internals.is_endless(data)


def endless_error(owner: str, remedy: str) -> ValueError:
    """Returns the error for input that repeats for ever."""
    return ValueError(
        f"The input of {owner} never ends, so {owner} would never return. Make it finite "
        f"(`.repeat(count)`, `.take(batches)` or `Arrays(..., epochs=n)`){remedy}."
    )


def empty_error(owner: str) -> ValueError:
    """Returns the error for input without a row."""
    return ValueError(
        f"The input of {owner} is empty. Check its files and filters, and that "
        "`drop_remainder=True` does not drop its only batch."
    )


def read_batches(
    dataset: tf.data.Dataset, rows: int = 0, ahead: int = 1
) -> Iterator[Batches[Examples]]:
    """Yields one pass as batches of `Examples`. The arguments are those of `DatasetReader`."""
    reader = cached((DatasetReader, repr(dataset.element_spec)), DatasetReader)
    return map_tables(lambda batches: _as_table(batches.table), reader(dataset, rows, ahead))


def _as_table(element: NestedTensors) -> Examples:
    if type(element) is not tuple:
        return Examples(element)
    if len(element) > 3:
        allowed = "batches of features, (features, labels) or (features, labels, weights)"
        raise invalid("input_fn", "the estimator", allowed, f"a tuple of {len(element)}")
    return Examples(*element)


def read_blocks(
    source: Input,
    owner: str,
    steps: int | None = None,
    distribution: Distribution | None = None,
    needs_end: bool = True,
) -> Iterator[Examples]:
    """Yields this worker's share of one pass over `source`, or of its first `steps` batches."""
    data, steps = open_input(source, distribution), check_limit("steps", owner, steps)
    if isinstance(data, Arrays):
        tables = iter([data.first_rows(steps)])
    else:
        if needs_end and steps is None and is_endless(data):
            raise endless_error(owner, ", or pass `steps` where that is an argument")
        batches = read_batches(data if steps is None else data.take(steps), BLOCK_ROWS)
        tables = (each.table for each in batches if each.starts_table)
    if (first := next(tables, None)) is None:
        raise empty_error(owner)
    for table in itertools.chain([first], tables):
        yield from share_of(table, source, distribution)


def share_of(
    table: Examples, source: Input, distribution: Distribution | None
) -> Iterator[Examples]:
    """Yields the blocks of this worker's rows of a table that came from `source`."""
    if distribution and distribution.workers > 1 and not reads_own_shard(source):
        table = table.take(slice(distribution.index, None, distribution.workers))
    if table.rows:
        yield from table.blocks()
