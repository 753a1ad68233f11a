"""Many training steps in one call: compiled by XLA, or spread over a strategy's replicas."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_energy._runtime import jit
from tf_energy._runtime.distribution import Distribution
from tf_energy.estimator.streams import MAX_STEPS_PER_CALL, most_steps
from tf_energy.estimator.train_ops import Batch

Step = Callable[[Mapping[str, Batch]], Sequence[tf.Tensor]]


class Steps:
    """A traced loop around `step`. Each step gathers its rows from tables that the call is given.

    Args:
        step: Trains on one batch from each stream, and returns `width` scalar losses.
        width: How many losses.
        tables: Stream name to `(inputs, targets)`, nested `(rows, ...)` tensors. Later calls may
            have other numbers of rows.
        own_shards: The streams in which each worker has rows of its own.
        counter: Goes up by one with each step.
        distribution: Where the steps run.
    """

    def __init__(
        self,
        step: Step,
        width: int,
        tables: Mapping[str, Any],
        own_shards: set[str],
        counter: tf.Variable,
        distribution: Distribution,
    ) -> None:
        self._step, self._width, self._counter = step, width, counter
        self._own_shards, self._distribution = own_shards, distribution
        specs = tf.nest.map_structure(
            lambda column: tf.TensorSpec([None, *column.shape[1:]], column.dtype), tables
        )
        indices = dict.fromkeys(tables, tf.TensorSpec([None, None], tf.int32))
        # One trace serves every batch size, with and without XLA.
        self._run = jit(self._loop, xla=distribution.strategy is None, differentiable=False).trace(
            specs, indices, tf.TensorSpec([], tf.int32)
        )

    def variables(self) -> list[tf.Variable]:
        """Returns every variable that the steps use, in order of first use."""
        strategy = self._distribution.strategy or tf.distribute.get_strategy()
        by_handle = {
            id(part.handle): strategy.extended.value_container(part)
            for variable in self._run.graph.variables
            for part in strategy.experimental_local_results(variable)
        }
        captured = map(id, self._run.graph.captured_inputs)
        return [by_handle[handle] for handle in captured if handle in by_handle]

    def __call__(
        self, tables: Mapping[str, Any], indices: Mapping[str, np.ndarray], count: int, xla: bool
    ) -> np.ndarray:
        """Runs the first `count` of each stream's `(steps, batch)` rows; gives `(count, width)`."""
        padded = {}
        for name, rows in indices.items():
            padded[name] = np.zeros((most_steps(rows.shape[1]), rows.shape[1]), np.int32)
            padded[name][:count] = rows[:count]
        arguments = tables, tf.nest.map_structure(tf.constant, padded), tf.constant(count)
        return self._run(*arguments, xla=xla).numpy()[:count]

    def _loop(self, tables: Any, indices: Any, count: tf.Tensor) -> tf.Tensor:
        strategy = self._distribution.strategy

        @tf.autograph.experimental.do_not_convert
        def replica_step(rows: Mapping[str, tf.Tensor]) -> tf.Tensor:
            batches = {name: self._batch(name, tables[name], rows[name]) for name in tables}
            return tf.stack([tf.cast(loss, tf.float32) for loss in self._step(batches)])

        def body(index: tf.Tensor, history: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            rows = {name: tf.gather(all_rows, index) for name, all_rows in indices.items()}
            if strategy is None:
                losses = replica_step(rows)
            else:
                losses = strategy.reduce("SUM", strategy.run(replica_step, (rows,)), axis=None)
            self._counter.assign_add(1)
            return index + 1, tf.tensor_scatter_nd_update(history, [[index]], [losses])

        start = tf.constant(0), tf.zeros([MAX_STEPS_PER_CALL, self._width])
        return tf.while_loop(lambda index, _: index < count, body, start, parallel_iterations=1)[1]

    def _batch(self, name: str, table: Any, rows: tf.Tensor) -> Batch:
        size = tf.size(rows)
        share = 1 / tf.cast(size, tf.float64)
        if (parts := self._distribution.replicas) > 1:
            replica = tf.distribute.get_replica_context().replica_id_in_sync_group
            if name in self._own_shards:
                parts = self._distribution.local_replicas
                share /= self._distribution.workers
            # A short batch is filled up with rows that count for nothing, so no replica is empty.
            places = tf.range((size + parts - 1) // parts) * parts + replica % parts
            rows = tf.gather(rows, places % size)
            share *= tf.cast(places < size, tf.float64)
        inputs, targets = tf.nest.map_structure(lambda column: tf.gather(column, rows), table)
        return Batch(inputs, targets, share)
