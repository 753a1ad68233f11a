"""The batch feeder. Every input becomes tables and row numbers, so one loop serves them all."""

from __future__ import annotations

import collections
import concurrent.futures
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np
import tensorflow as tf

from tf_energy._checks import invalid
from tf_energy._runtime.compiler import (
    Nested,
    NestedTensors,
    Trace,
    check_process,
    jit,
    leaves,
    packed,
)
from tf_energy._runtime.steps import MAX_STEPS_PER_CALL, most_steps

T = TypeVar("T")
U = TypeVar("U")

# A table that is made for one call holds about this many batches and numbers at most.
BATCHES_PER_TABLE = 64
NUMBERS_PER_TABLE = 2**21
# What `_read_table` returns.
_Read: TypeAlias = tuple[list[tf.Tensor], tf.Tensor, tf.Tensor]
_Encoder: TypeAlias = Callable[[NestedTensors], NestedTensors]


class Batches(NamedTuple, Generic[T]):
    """Consecutive batches of one size.

    Attributes:
        table: Their rows: nested `(rows, ...)` arrays or tensors.
        indices: `(steps, batch)` row numbers.
        capacity: The number of rows to pad the table to, so that XLA meets few shapes.
    """

    table: T
    indices: np.ndarray
    capacity: int

    @property
    def starts_table(self) -> bool:
        """Whether these are the first batches that a `DatasetReader` cut from their table."""
        return not self.indices[0, 0]


class Feeder(Generic[T]):
    """Hands out the batches of a source, as many at a time as are wanted."""

    def __init__(self, source: Iterable[Batches[T]]) -> None:
        self._source = iter(source)
        self._ready: Batches[T] | None = None

    def peek(self, most: int = MAX_STEPS_PER_CALL) -> Batches[T] | None:
        """Returns the next batches, up to `most` and to what one call takes; `None` at the end."""
        self._ready = self._ready or next(self._source, None)
        if self._ready is None:
            return None
        indices = self._ready.indices
        return self._ready._replace(indices=indices[: min(most, most_steps(indices.shape[1]))])

    def advance(self, steps: int) -> None:
        """Marks the first `steps` of the batches that `peek` gave as used."""
        assert self._ready is not None
        rest = self._ready.indices[steps:]
        self._ready = self._ready._replace(indices=rest) if len(rest) else None


def map_tables(
    function: Callable[[Batches[T]], U], source: Iterable[Batches[T]]
) -> Iterator[Batches[U]]:
    """Yields a reader's batches, with each table made anew by `function` from its first ones."""
    for batches in source:
        if batches.starts_table:
            table = function(batches)
        yield Batches(table, batches.indices, batches.capacity)


def row_order(rows: int, seed: Sequence[int] | None) -> np.ndarray:
    """Returns the row numbers, shuffled if there is a seed."""
    order = np.arange(rows, dtype=np.int32)
    if seed is not None:
        np.random.default_rng(seed).shuffle(order)
    return order


def in_batches(orders: Iterable[np.ndarray], size: int, steps: int) -> Iterator[np.ndarray]:
    """Cuts row numbers, end to end, into `(<= steps, size)` pieces and at last a short batch."""
    held: list[np.ndarray] = []
    count, wanted = 0, steps * size
    for order in orders:
        held.append(order)
        if (count := count + len(order)) >= wanted:
            rows, used = np.concatenate(held), count - count % wanted
            yield from rows[:used].reshape(-1, steps, size)
            held, count = [rows[used:]], count - used
    if whole := count - count % size:
        yield np.concatenate(held)[:whole].reshape(-1, size)
    if whole < count:
        yield np.concatenate(held)[None, whole:]


def array_batches(table: Nested[np.ndarray], order: np.ndarray, size: int) -> Iterator[Batches]:
    """Yields nested arrays in that order, copied into tables whose shape depends only on `size`."""
    steps = _batches_per_table(size * sum(array[:1].size for array in leaves(table)))
    for indices in in_batches([order], size, steps):
        capacity = steps * size if indices.shape[1] == size else indices.size
        rows = np.resize(indices, capacity)
        part = packed(table, [array.take(rows, axis=0) for array in leaves(table)])
        yield Batches(part, row_order(indices.size, None).reshape(indices.shape), capacity)


class DatasetReader:
    """Reads many batches of a dataset in one graph loop, which XLA could not: they may hold text.

    Args:
        encode: Maps an element to the nested tensors that are wanted of it.
    """

    def __init__(self, encode: _Encoder = lambda element: element) -> None:
        self._encode = encode
        self._traces: dict[str, tuple[Trace[_Read], object]] = {}

    def __call__(
        self, dataset: tf.data.Dataset, rows: int = 0, ahead: int = 1
    ) -> Iterator[Batches]:
        """Yields one pass. The next tables are read while the caller works, or compiles.

        Args:
            dataset: Batches of any sizes.
            rows: If given, tables end at about this many rows, and may hold more batches.
            ahead: How many tables to read ahead, if they are small.
        """
        check_process()
        if dataset.options().autotune.enabled is None:
            # Closing an iterator waits for its tuning thread, which may be asleep for many seconds.
            options = tf.data.Options()
            options.autotune.enabled = False
            dataset = dataset.with_options(options)
        trace, layout = self._trace(dataset.element_spec)
        iterator = iter(dataset)
        most = [BATCHES_PER_TABLE * (4 if rows else 1), rows or 2**31 - 1, NUMBERS_PER_TABLE]
        limits = tf.constant(most)

        def read() -> tuple[list[Batches], bool]:
            parts, shapes, has_more = trace.run([*_flat(iterator), limits])
            return list(_cut(layout, parts, shapes.numpy())), bool(has_more)

        found, has_more = read()  # A short dataset needs no thread.
        reader = concurrent.futures.ThreadPoolExecutor(1)
        upcoming: collections.deque[concurrent.futures.Future] = collections.deque()
        try:
            while has_more:
                numbers = sum(math.prod(x.shape) for each in found for x in leaves(each.table))
                wanted = np.clip(2 * NUMBERS_PER_TABLE // max(1, numbers), 1, ahead)
                upcoming.extend(reader.submit(read) for _ in range(wanted - len(upcoming)))
                yield from found
                found, has_more = upcoming.popleft().result()
        finally:
            reader.shutdown(wait=False, cancel_futures=True)
        yield from found

    def _trace(self, element_spec: Nested[tf.TypeSpec]) -> tuple[Trace[_Read], object]:
        if (key := repr(element_spec)) not in self._traces:
            spec = tf.data.IteratorSpec(element_spec)
            encoder = jit(lambda *flat: self._encode(_nested(element_spec, flat)), xla=False)
            encode = encoder.trace(*_flat(element_spec))

            def read(handles: list[tf.Tensor], limits: tf.Tensor) -> _Read:
                return _read_table(_nested(spec, handles), encode, limits)

            trace = jit(read, xla=False).trace(_flat(spec), tf.TensorSpec([3], tf.int32))
            self._traces[key] = trace, encode.layout
        return self._traces[key]


_flat = functools.partial(tf.nest.flatten, expand_composites=True)
_nested = functools.partial(tf.nest.pack_sequence_as, expand_composites=True)


def _read_table(iterator: tf.data.Iterator, encode: Trace, limits: tf.Tensor) -> _Read:
    """Reads up to some numbers of batches, rows and values.

    Returns:
        Each encoded part end to end, flat if its rows may differ in shape; for each batch the
        parts' shapes and then their ranks; and whether the iterator may have more.
    """
    outputs = encode.graph.outputs
    rows = [x.shape[1:] if x.shape.rank and None not in x.shape[1:] else None for x in outputs]

    def attempt(_: tf.Tensor, sizes: tf.Tensor, held: list[tf.TensorArray]) -> tuple[object, ...]:
        batch = iterator.get_next_as_optional()

        def keep() -> tuple[object, ...]:
            parts = leaves(encode(_flat(batch.get_value())))
            shapes = tf.concat([*map(tf.shape, parts), list(map(tf.rank, parts))], 0)
            pairs = zip(parts, rows, strict=True)
            parts = [tf.reshape(part, [-1]) if row is None else part for part, row in pairs]
            done = sizes[0]
            kept = [each.write(done, x) for each, x in zip(held, [*parts, shapes], strict=True)]
            return True, sizes + tf.stack([1, shapes[0], tf.add_n([*map(tf.size, parts)])]), kept

        return tf.cond(batch.has_value(), keep, lambda: (False, sizes, held))

    kinds = zip([*(x.dtype for x in outputs), tf.int32], [*rows, None], strict=True)
    array = functools.partial(tf.TensorArray, size=0, dynamic_size=True, infer_shape=False)
    held = [array(dtype, element_shape=[None, *(row or ())]) for dtype, row in kinds]
    has_more, sizes, held = tf.while_loop(
        lambda has_more, sizes, _: has_more & tf.reduce_all(sizes < limits),
        attempt,
        (True, tf.zeros(3, tf.int32), held),
        parallel_iterations=1,
    )
    *parts, shapes = (each.concat() for each in held)
    count = sizes[0]
    return parts, tf.reshape(shapes, [count, tf.size(shapes) // tf.maximum(count, 1)]), has_more


def _cut(layout: object, parts: list[tf.Tensor], shapes: np.ndarray) -> Iterator[Batches]:
    """Makes a table of each run of batches whose rows are alike."""
    if not len(shapes):
        return
    ranks = shapes[0, -len(parts) :]
    starts = np.cumsum(ranks) - ranks
    lengths = shapes[:, starts]
    if (bad := (lengths != lengths[:, :1]).any(axis=1) | (not ranks.all())).any():
        found = np.split(shapes[bad.argmax()], np.cumsum(ranks))[:-1]
        allowed = "batches whose arrays are equally long (use `.batch(size)`)"
        raise invalid("elements", "the dataset", allowed, [tuple(s.tolist()) for s in found])
    shapes[:, starts] = 0
    offsets = [0] * len(parts)
    pairs = zip(shapes.tolist(), lengths[:, 0].tolist(), strict=True)
    for shape, run in itertools.groupby((pair for pair in pairs if pair[1]), lambda pair: pair[0]):
        sizes, columns, width = [size for _, size in run], [], 0
        for index, (part, start, rank) in enumerate(zip(parts, starts, ranks, strict=True)):
            row = shape[start + 1 : start + rank]
            # A flat part is counted in numbers, and any other in rows.
            first, count = offsets[index], sum(sizes) * math.prod(row[part.ndim - 1 :])
            values = part if count == len(part) else part[first : first + count]
            columns.append(values if part.ndim == rank else tf.reshape(values, [sum(sizes), *row]))
            offsets[index], width = first + count, width + math.prod(row)
        capacity = max(_batches_per_table(max(sizes) * width) * max(sizes), sum(sizes))
        table, first = packed(layout, columns), 0
        for size, equal in itertools.groupby(sizes):
            end = first + size * len(list(equal))
            yield Batches(table, np.arange(first, end, dtype=np.int32).reshape(-1, size), capacity)
            first = end


def _batches_per_table(numbers_per_batch: int) -> int:
    return min(math.ceil(NUMBERS_PER_TABLE / max(1, numbers_per_batch)), BATCHES_PER_TABLE)
