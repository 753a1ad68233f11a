"""This process's place in a `tf.distribute` strategy, and how workers come to agree."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from tf_energy._checks import invalid
from tf_energy._runtime import records

T = TypeVar("T")

_SHORT_MESSAGE = 1024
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
        self._exchanges: dict[int, Any] = {}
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
    def resolve(cls, strategy: tf.distribute.Strategy | None = None) -> Distribution:
        """Uses `strategy`, else the one in scope, else the workers that `TF_CONFIG` lists."""
        if strategy is None and tf.distribute.has_strategy():
            strategy = tf.distribute.get_strategy()
        if strategy is None:
            resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
            jobs, roles = resolver.cluster_spec().as_dict(), ("chief", "worker")
            if resolver.task_type in roles and sum(len(jobs.get(role, ())) for role in roles) > 1:
                strategy = _strategy_from_tf_config()
        return cls(strategy)

    @property
    def is_chief(self) -> bool:
        """Whether this is the one process that writes files and shows progress."""
        return self.index == 0

    def scope(self) -> contextlib.AbstractContextManager[Any]:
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
        return [records.loads(each[8:end]) for each, end in zip(received, ends, strict=True)]

    def on_chief(self, function: Callable[[], T]) -> T:
        """Runs `function` on the chief alone. All workers get its result, or all raise."""
        try:
            result = function() if self.is_chief else None
        except Exception as error:
            self.gather({"error": f"{type(error).__name__}: {error}"})
            raise
        reply: dict[str, Any] = self.gather({"result": result})[0]
        if "error" in reply:
            raise RuntimeError(f"The chief worker failed with {reply['error']}")
        return reply["result"]

    def synchronize(self, variables: Sequence[Any]) -> None:
        """Gives every replica the first replica's values."""
        if self.replicas > 1:
            values = self.on_chief(lambda: [variable.numpy() for variable in variables])
            for variable, value in zip(variables, values, strict=True):
                variable.assign(value)

    def _exchange(self, message: bytes, size: int) -> list[bytes]:
        """Returns every worker's message, cut or padded to `size`. A collective has one shape."""
        strategy = self.strategy
        assert strategy is not None
        words = tf.constant(np.frombuffer(message[:size].ljust(size, b"\0"), np.int32)[None])
        if size not in self._exchanges:

            def exchange(own: tf.Tensor) -> tf.Tensor:
                return strategy.gather(strategy.run(tf.identity, (own,)), axis=0)

            traced = tf.function(exchange, autograph=False)
            self._exchanges[size] = traced.get_concrete_function(words)
        rows = self._exchanges[size](words).numpy()
        return [row.tobytes() for row in rows[:: self.local_replicas]]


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
