"""Spreading the compiled loop over the replicas of a `tf.distribute` strategy."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import tensorflow as tf

from tf_energy._runtime.distribution import Distribution

T = TypeVar("T")


def distribution_of(variable: Any) -> Distribution:
    """Returns the workers of the strategy that made `variable`, or else of the present one."""
    mirrored = isinstance(variable, tf.distribute.DistributedValues)
    return Distribution.resolve(variable.distribute_strategy if mirrored else None)


def beside(variable: Any, create: Callable[[], T]) -> T:
    """Calls `create` in the scope that made `variable`. For None, outside of every scope."""
    if isinstance(variable, tf.distribute.DistributedValues):
        with variable.distribute_strategy.scope():
            return create()
    if not tf.distribute.has_strategy():
        return create()
    # A scope belongs to its thread, and there is no other public way out of one.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(create).result()


@dataclasses.dataclass(frozen=True)
class Replicas:
    """Graph operations over all replicas of a strategy, or over one if `strategy` is None."""

    strategy: tf.distribute.Strategy | None

    @property
    def count(self) -> int:
        """The number of replicas on all workers."""
        return self.strategy.num_replicas_in_sync if self.strategy else 1

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        """Calls `function(replica number, *arguments)` on each replica."""
        if not self.strategy:
            return function(0, *arguments)

        def on_replica(*arguments: Any) -> T:
            number = tf.distribute.get_replica_context().replica_id_in_sync_group
            return function(tf.cast(number, tf.int32), *arguments)

        return self.strategy.run(tf.autograph.experimental.do_not_convert(on_replica), arguments)

    def share(self, number: Any, x: tf.Tensor) -> tf.Tensor:
        """Returns the rows of `x` that belong to replica `number`."""
        return tf.reshape(x, (self.count, -1, *x.shape[1:]))[number] if self.strategy else x

    def sum(self, values: T) -> T:
        """Adds up a nest of values over the replicas."""
        if not self.strategy:
            return values
        strategy = self.strategy
        return tf.nest.map_structure(lambda value: strategy.reduce("SUM", value, None), values)

    def gather(self, values: T) -> T:
        """Undoes `share` on a nest of values."""
        if not self.strategy:
            return values
        strategy = self.strategy
        return tf.nest.map_structure(lambda value: strategy.gather(value, 0), values)
