"""Many training steps in one call, compiled by XLA, in one process or over a strategy."""

from __future__ import annotations

import contextlib
import functools
import math
import signal
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import tensorflow as tf

from tf_energy._runtime import internals
from tf_energy._runtime.compiler import REFUSALS, NestedTensors, Trace, jit
from tf_energy._runtime.distribution import (
    Distribution,
    end_to_end,
    outside_strategy,
    split_like,
)

T = TypeVar("T")
Tables = Mapping[str, NestedTensors]
Update = Callable[[list[tf.Tensor]], None]

MAX_STEPS_PER_CALL = 256
_MAX_ROWS_PER_CALL = 2**18
# What a plain graph spends on a CPU beyond a compiled one, fitted to dense, convolutional and
# lattice models. These are constants, not timings, so that a run takes the same way every time.
_SECONDS_PER_OPERATION, _SECONDS_PER_NUMBER, _SECONDS_TO_COMPILE = 0.75e-6, 1e-10, 0.5
_FREE_OPERATIONS = {"Const", "Identity", "Placeholder", "ReadVariableOp", "Reshape"}
# Even the smallest training step repays compiling over so many steps.
ALWAYS_REPAYS = 3000

_replica = threading.local()  # Each replica is traced in a thread of its own.


def repeat(
    count: int | tf.Tensor, step: Callable[[tf.Tensor, T], T], state: T, first: int | tf.Tensor = 0
) -> T:
    """Returns `state` after `state = step(index, state)` for each index in `[first, count)`."""
    return repeat_while(lambda index, _: index < count, step, state, first)[1]


def repeat_while(
    goes_on: Callable[[tf.Tensor, T], tf.Tensor],
    step: Callable[[tf.Tensor, T], T],
    state: T,
    first: int | tf.Tensor = 0,
) -> tuple[tf.Tensor, T]:
    """Repeats as long as `goes_on(index, state)`. Returns the next index too."""
    return tf.while_loop(
        goes_on,
        lambda index, state: (index + 1, step(index, state)),
        (tf.cast(first, tf.int32), state),
        parallel_iterations=1,
    )


def most_steps(batch_size: int) -> int:
    """Returns the most steps that one call takes on batches of that size."""
    return min(max(1, _MAX_ROWS_PER_CALL // batch_size), MAX_STEPS_PER_CALL)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds back Ctrl-C until the block has ended."""
    handler, held = signal.getsignal(signal.SIGINT), []
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, lambda *received: held.append(received))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if held:
        handler(*held[0])


def defer(update: Update, gradients: list[tf.Tensor]) -> bool:
    """Asks for `update` to be called on the replicas' summed gradients, once the step is over.

    Returns:
        Whether it will be. If not, the caller makes the update itself.
    """
    if (deferred := getattr(_replica, "deferred", None)) is not None:
        deferred.append((update, list(map(tf.convert_to_tensor, gradients))))
    return deferred is not None


class ReplicaBatch(NamedTuple):
    """One replica's rows of a table, and each row's part in the mean over all replicas."""

    columns: NestedTensors
    share: tf.Tensor


class Steps:
    """A traced loop around `step`. Each step gathers its rows from tables that the call is given.

    Args:
        step: Trains on one batch from each table, and returns `width` scalar losses.
        tables: Nested `(rows, ...)` tensors by name. Later calls may have other numbers of rows.
        width: How many losses.
        results: Computes what else a call returns, after its last step.
        counter: Goes up by one with each step.
        batch_sizes: The size of each table's batches, if it is always the same. The graph is then
            smaller, and quicker to trace and compile.
        xla: Whether to compile.
        distribution: Where the steps run.
        own_shards: The tables in which each worker has rows of its own.
        defers: Whether `step` makes all its updates through `defer`. Under a strategy it then runs
            as two compiled halves around one all-reduce, and otherwise as a plain graph.
    """

    def __init__(
        self,
        step: Callable[[Mapping[str, ReplicaBatch]], Sequence[tf.Tensor]],
        tables: Tables,
        width: int = 0,
        *,
        results: Callable[[], NestedTensors] = lambda: None,
        counter: tf.Variable | None = None,
        batch_sizes: Mapping[str, int] | None = None,
        xla: bool = True,
        distribution: Distribution | None = None,
        own_shards: Collection[str] = (),
        defers: bool = False,
    ) -> None:
        self._step, self._width, self._results, self._counter = step, width, results, counter
        self._distribution, self._own_shards = distribution or Distribution(), own_shards
        specs = tf.nest.map_structure(
            lambda column: tf.TensorSpec([None, *column.shape[1:]], column.dtype), tables
        )
        self._sizes = batch_sizes or dict.fromkeys(tables)
        self._operations: list[tf.Operation] = []
        self._specs, is_alone = specs, self._distribution.replicas == 1
        # Workers that took different ways would wait for ever in different collectives.
        xla = all(self._distribution.gather(bool(xla)))
        halves = self._halves() if defers and xla and not is_alone else None
        self._traces = halves or [self._whole(xla and is_alone)]

    @property
    def is_compiled(self) -> bool:
        """Whether XLA runs the steps."""
        return len(self._traces) > 1 or self._traces[0].xla

    def repays_compiling(self, steps: int, batch_size: int) -> bool:
        """Estimates whether XLA would save more over so many steps than it takes to compile."""
        work = [each for each in self._operations if each.type not in _FREE_OPERATIONS]
        is_opaque = any(each.type.endswith(("While", "Call")) for each in work)
        shapes = [output.shape for each in work for output in each.outputs if output.shape]
        numbers = sum(math.prod(size or batch_size for size in shape) for shape in shapes)
        saved = len(work) * _SECONDS_PER_OPERATION + numbers * _SECONDS_PER_NUMBER
        return is_opaque or steps * saved > _SECONDS_TO_COMPILE

    def variables(self) -> list[tf.Variable]:
        """Returns every variable that the steps use, in order of first use."""
        found = []
        for graph in (trace.graph for trace in self._traces):
            held = internals.variables_by_handle(graph)
            found += [held[id(each)] for each in graph.captured_inputs if id(each) in held]
        return found

    def __call__(
        self, tables: Tables, indices: Mapping[str, np.ndarray], xla: bool = True
    ) -> tuple[np.ndarray, NestedTensors]:
        """Runs each table's `(steps, batch)` rows. Returns `(steps, width)` losses, `results`."""
        count = min(map(len, indices.values()))
        if len(self._traces) > 1:
            losses = self._in_halves(tables, indices, count, xla)
            if losses is not None:
                return losses, self._results()
        padded = {}
        for name, each in indices.items():
            padded[name] = np.zeros((most_steps(each.shape[1]), each.shape[1]), np.int32)
            padded[name][:count] = each[:count]
        history, results = self._traces[0](tables, padded, np.int32(count), xla=xla)
        return history.numpy()[:count], results

    def _in_halves(
        self, tables: Tables, indices: Mapping[str, np.ndarray], count: int, xla: bool
    ) -> np.ndarray | None:
        measure, add_up, update = self._traces
        losses: list[np.ndarray] = []
        for index in range(count):
            rows = {name: each[index] for name, each in indices.items()}
            try:
                parts = measure(tables, rows, xla=xla)
            except REFUSALS as error:
                if index or measure.xla:
                    raise
                # Inside a plain graph, a compiled part cannot fall back by itself.
                measure.refuse(error.message)
                self._traces = [self._whole(xla=False)]
                return None
            losses.append(update(add_up(parts)).numpy())
        return np.array(losses)

    def _whole(self, xla: bool) -> Trace[tf.Tensor]:
        """The loop as one graph."""
        indices = {name: tf.TensorSpec([None, n], tf.int32) for name, n in self._sizes.items()}
        loop = jit(self._loop, xla=xla, differentiable=False)
        return loop.trace(self._specs, indices, tf.TensorSpec([], tf.int32))

    def _loop(self, tables: Tables, indices: Tables, count: tf.Tensor) -> tuple[tf.Tensor, object]:
        def step(index: tf.Tensor, history: tf.Tensor) -> tf.Tensor:
            rows = {name: tf.gather(each, index) for name, each in indices.items()}
            losses = self._distribution.sum(self._distribution.run(self._losses, tables, rows))
            self._count()
            self._operations = losses.graph.get_operations()
            if not self._width:
                return history
            return tf.where(
                tf.equal(np.arange(MAX_STEPS_PER_CALL, dtype=np.int32)[:, None], index),
                losses,
                history,
            )

        return repeat(count, step, tf.zeros([MAX_STEPS_PER_CALL, self._width])), self._results()

    def _halves(self) -> list[Trace[tf.Tensor]]:
        """The step up to its gradients, their all-reduce, and the rest; or nothing."""
        distribution, specs, traced = self._distribution, self._specs, {}

        def measure(number: tf.Tensor, tables: Tables, rows: Mapping[str, tf.Tensor]) -> tf.Tensor:
            deferred = _replica.deferred = []
            try:
                losses = self._losses(number, tables, rows)
            finally:
                del _replica.deferred
            traced["updates"] = [update for update, _ in deferred]
            traced["values"] = values = [losses, *(gradients for _, gradients in deferred)]
            return end_to_end(values)

        def update(total: tf.Tensor) -> tf.Tensor:
            losses, *gradients = split_like(total, traced["values"])
            for each, own in zip(traced["updates"], gradients, strict=True):
                each(own)
            self._count()
            return losses

        rows = {name: tf.TensorSpec([size], tf.int32) for name, size in self._sizes.items()}
        if distribution.local_replicas > 1:  # XLA takes one device at a time.
            own = lambda *given: jit(measure)(*given)  # noqa: E731
            each_replica = jit(functools.partial(distribution.local, own), xla=False)
        else:
            each_replica = jit(functools.partial(distribution.local, measure))
        try:
            first = each_replica.trace(specs, rows)
        except RuntimeError:  # The replicas meet inside the step, as projected gradients do.
            return []
        if any(name.startswith("Collective") for name in internals.operations(first.graph)):
            return []
        parts = [tf.TensorSpec.from_tensor(each) for each in first.graph.outputs]
        add_up = jit(distribution.all_reduce, xla=False).trace(parts)
        # Outside the strategy's scope, a Keras optimizer does not add up gradients again.
        last = jit(update, xla=distribution.local_replicas == 1)
        return [first, add_up, outside_strategy(lambda: last.trace(parts[0]))]

    def _count(self) -> None:
        if self._counter is not None:
            self._counter.assign_add(1)

    def _losses(
        self, number: int | tf.Tensor, tables: Tables, rows: Mapping[str, tf.Tensor]
    ) -> tf.Tensor:
        batches = {name: self._rows(name, tables[name], rows[name], number) for name in tables}
        return tf.convert_to_tensor([tf.cast(loss, tf.float32) for loss in self._step(batches)])

    def _rows(
        self, name: str, table: NestedTensors, rows: tf.Tensor, number: int | tf.Tensor
    ) -> ReplicaBatch:
        size = rows.shape[0] or tf.size(rows)
        share = 1 / size if tf.is_tensor(size) else tf.constant(1 / size, tf.float64)
        if (parts := self._distribution.replicas) > 1:
            if name in self._own_shards:
                parts = self._distribution.local_replicas
                share /= self._distribution.workers
            # A short batch is filled up with rows that count for nothing, so no replica is empty.
            places = tf.range((size + parts - 1) // parts) * parts + number % parts
            rows = tf.gather(rows, places % size)
            share = tf.cast(places < size, tf.float64) * share
        return ReplicaBatch(
            tf.nest.map_structure(lambda column: tf.gather(column, rows), table), share
        )
