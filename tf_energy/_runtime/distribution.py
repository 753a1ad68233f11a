"""This process's place in a `tf.distribute` strategy, and how workers come to agree."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, cast

import numpy as np
import tensorflow as tf

from tf_energy._checks import invalid
from tf_energy._runtime import records
from tf_energy._runtime.compiler import Nested, check_process, jit

T = TypeVar("T")

_SHORT_MESSAGE = 1024
_TRAINERS = ("chief", "worker")
_STRATEGIES = (
    tf.distribute.MirroredStrategy,
    tf.distribute.MultiWorkerMirroredStrategy,
    tf.distribute.OneDeviceStrategy,
)


class Distribution:
    """One process, or one of several workers that all run the same program.

    `gather`, `on_chief` and `synchronize` are collective: every worker must call them, in the
    same order. They carry dicts, lists, JSON scalars and numeric arrays.

    Args:
        strategy: `None` for a plain process. `Distribution.resolve` also looks for one.

    Attributes:
        replicas: The number of replicas on all workers together.
        local_replicas: The number in this process.
        workers: The number of processes.
        index: This process's number; the chief is 0.
    """

    def __init__(self, strategy: tf.distribute.Strategy | None = None) -> None:
        self.strategy = strategy
        self.replicas = self.local_replicas = 1
        self.index = 0
        self._gathered = jit(self._gather_words, xla=False)
        if strategy is not None:
            if not isinstance(strategy, _STRATEGIES):
                allowed = "a MirroredStrategy, MultiWorkerMirroredStrategy or OneDeviceStrategy"
                raise invalid("strategy", "training", allowed, strategy)
            ids = strategy.experimental_local_results(
                strategy.experimental_distribute_values_from_function(
                    lambda context: context.replica_id_in_sync_group
                )
            )
            self.replicas, self.local_replicas = strategy.num_replicas_in_sync, len(ids)
            self.index = int(ids[0]) // len(ids)
        self.workers = self.replicas // self.local_replicas

    @classmethod
    def resolve(
        cls, strategy: tf.distribute.Strategy | None = None, trains: bool = True
    ) -> Distribution:
        """Uses `strategy`, else the one in scope, else the workers that `TF_CONFIG` lists.

        Args:
            strategy: The user's choice, if any.
            trains: Whether to `check_role` now.
        """
        check_process()
        if trains:
            check_role()
        if strategy is None and tf.distribute.has_strategy():
            strategy = tf.distribute.get_strategy()
        if strategy is None:
            resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
            jobs = resolver.cluster_spec().as_dict()
            trains = resolver.task_type in _TRAINERS and not jobs.keys() - {*_TRAINERS, "evaluator"}
            if trains and sum(len(jobs.get(role, ())) for role in _TRAINERS) > 1:
                strategy = _strategy_from_tf_config()
        return cls(strategy)

    @classmethod
    def of(cls, variable: tf.Variable) -> Distribution:
        """Uses the strategy that made `variable`, or else as `resolve`."""
        is_mirrored = isinstance(variable, tf.distribute.DistributedValues)
        return cls.resolve(variable.distribute_strategy if is_mirrored else None)

    @property
    def is_chief(self) -> bool:
        """Whether this is the one process that writes files and shows progress."""
        return self.index == 0

    def scope(self) -> contextlib.AbstractContextManager[object]:
        """Returns the scope in which to create variables and optimizers."""
        return contextlib.nullcontext() if self.strategy is None else self.strategy.scope()

    def input_context(self) -> tf.distribute.InputContext:
        """Returns what an input function needs to read only this worker's shard."""
        return tf.distribute.InputContext(self.workers, self.index, self.replicas)

    def gather(self, value: T) -> list[T]:
        """Returns every worker's `value`, the chief's first."""
        if self.strategy is None or self.workers == 1:
            return [value]
        data = records.dumps(value)
        message = len(data).to_bytes(8) + data
        received = self._exchange(message, _SHORT_MESSAGE)
        ends = [8 + int.from_bytes(each[:8]) for each in received]
        if max(ends) > _SHORT_MESSAGE:
            received = self._exchange(message, 1 << max(ends).bit_length())
        pairs = zip(received, ends, strict=True)
        return [cast(T, records.loads(each[8:end])) for each, end in pairs]

    def on_chief(self, function: Callable[[], T]) -> T:
        """Runs `function` on the chief alone. All workers get its result, or all raise."""
        try:
            result = function() if self.is_chief else None
        except Exception as error:
            self.gather({"error": f"{type(error).__name__}: {error}"})
            raise
        reply: records.State = self.gather({"result": result})[0]
        if "error" in reply:
            raise RuntimeError(f"The chief worker failed with {reply['error']}")
        return reply["result"]

    def synchronize(self, variables: Sequence[tf.Variable]) -> None:
        """Gives every replica the first replica's values."""
        if self.replicas > 1:
            values = self.on_chief(lambda: [variable.numpy() for variable in variables])
            for variable, value in zip(variables, values, strict=True):
                variable.assign(value)

    def _exchange(self, message: bytes, size: int) -> list[bytes]:
        """Returns every worker's message, cut or padded to `size`. A collective has one shape."""
        words = tf.constant(np.frombuffer(message[:size].ljust(size, b"\0"), np.int32)[None])
        rows = self._gathered(words).numpy()
        return [row.tobytes() for row in rows[:: self.local_replicas]]

    def _gather_words(self, words: tf.Tensor) -> tf.Tensor:
        return self.join(self.run(lambda _: tf.identity(words)))

    def run(self, function: Callable[..., T], *arguments: object) -> T:
        """In a graph, calls `function(replica number, *arguments)` on each local replica."""
        if self.strategy is None:
            return function(0, *arguments)

        @tf.autograph.experimental.do_not_convert
        def on_replica(*arguments: object) -> T:
            number = tf.distribute.get_replica_context().replica_id_in_sync_group
            return function(tf.cast(number, tf.int32), *arguments)

        return self.strategy.run(on_replica, arguments)

    def local(self, function: Callable[..., T], *arguments: object) -> list[T]:
        """As `run`, but returns a list of the local replicas' results."""
        assert self.strategy is not None
        return list(self.strategy.experimental_local_results(self.run(function, *arguments)))

    def sum(self, values: T) -> T:
        """Adds up the nested floats that `run` returned, over all replicas, in one all-reduce."""
        if self.strategy is None:
            return values
        total = self.strategy.reduce("SUM", self.run(lambda _, own: end_to_end(own), values), None)
        first = tf.nest.map_structure(
            lambda x: self.strategy.experimental_local_results(x)[0], values
        )
        return split_like(total, first)

    def all_reduce(self, parts: Sequence[tf.Tensor]) -> tf.Tensor:
        """Adds up the tensors that `local` returned, over all replicas."""
        assert self.strategy is not None
        values = self.strategy.experimental_distribute_values_from_function(
            lambda context: parts[context.replica_id_in_sync_group % self.local_replicas]
        )
        return self.strategy.reduce("SUM", self.run(lambda _, own: tf.identity(own), values), None)

    def share(self, number: int | tf.Tensor, x: tf.Tensor) -> tf.Tensor:
        """Returns the rows of `x` that belong to replica `number`."""
        return x if self.replicas == 1 else tf.reshape(x, (self.replicas, -1, *x.shape[1:]))[number]

    def join(self, values: T) -> T:
        """Joins the nested `(rows, ...)` tensors that `run` returned, over all replicas."""
        if (strategy := self.strategy) is None:
            return values
        return tf.nest.map_structure(lambda value: strategy.gather(value, 0), values)


def end_to_end(values: Nested[tf.Tensor]) -> tf.Tensor:
    """Returns nested floats as one vector."""
    parts = tf.nest.flatten(values)
    dtype = max((part.dtype for part in parts), key=lambda each: (each.size, each.is_floating))
    parts = [tf.cast(part, dtype) for part in parts]
    if all(part.shape.rank == 0 for part in parts):
        return tf.stack(parts)
    return tf.concat(
        [part if part.shape.rank == 1 else tf.reshape(part, [-1]) for part in parts], 0
    )


def split_like(vector: tf.Tensor, values: T) -> T:
    """Undoes `end_to_end`, for tensors with the nesting, shapes and dtypes of `values`."""
    parts = tf.nest.flatten(values)
    if all(part.shape.rank == 0 for part in parts):
        pieces = tf.unstack(vector)
    else:
        pieces = tf.split(vector, [math.prod(part.shape) for part in parts])
    shaped = [
        tf.cast(piece if piece.shape == part.shape else tf.reshape(piece, part.shape), part.dtype)
        for piece, part in zip(pieces, parts, strict=True)
    ]
    return tf.nest.pack_sequence_as(values, shaped)


def in_scope_of(variable: object, create: Callable[[], T]) -> T:
    """Calls `create` in the scope of the strategy that made `variable`, if one did."""
    if not isinstance(variable, tf.distribute.DistributedValues):
        return outside_strategy(create)
    with variable.distribute_strategy.scope():
        return create()


def outside_strategy(create: Callable[[], T]) -> T:
    """Calls `create` outside the scope of any strategy."""
    if not tf.distribute.has_strategy():
        return create()
    # A scope belongs to its thread, and there is no other public way out of one.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(create).result()


def check_role() -> None:
    """Refuses to train under a `TF_CONFIG` whose tasks would each act as a lone chief."""
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    role, jobs = resolver.task_type or "chief", resolver.cluster_spec().as_dict()
    tasks = [name for name in jobs if name != "evaluator" for _ in jobs[name]]
    if role == "master" and len(tasks) <= 1:
        return
    if unknown := sorted({role, *tasks} - set(_TRAINERS)):
        raise ValueError(
            f"TF_CONFIG has the role {unknown[0]!r}, but only a 'chief' and 'worker's train, in "
            "step and without parameter servers. Call the 'master' 'chief', drop 'ps' tasks, and "
            "have an 'evaluator' call `evaluate` on the `model_dir` instead of training."
        )


@functools.cache  # A process can join its cluster only once.
def _strategy_from_tf_config() -> tf.distribute.Strategy:
    try:
        return tf.distribute.MultiWorkerMirroredStrategy()
    except RuntimeError as error:
        raise RuntimeError(
            "TF_CONFIG lists several workers, but TensorFlow has already started without them. "
            "Create `strategy = tf.distribute.MultiWorkerMirroredStrategy()` first in your "
            "program, before any tensor or dataset, and work inside `strategy.scope()`."
        ) from error
