"""Many Keras steps on a dataset in one call, stopping exactly at the end of an epoch."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

_STEPS_PER_CALL = 64
_BATCH_HOOKS = [
    f"on_{phase}batch_{end}" for phase in ("", "train_", "test_") for end in ("begin", "end")
]


def steps_per_call(callbacks: Any) -> int:
    """Returns how many steps can run at once without any callback missing a batch."""
    if isinstance(callbacks, keras.callbacks.CallbackList):
        callbacks = callbacks.callbacks
    watched = any(
        getattr(getattr(callback, hook), "__func__", None)
        is not getattr(keras.callbacks.Callback, hook)
        for callback in keras.tree.flatten(callbacks or [])
        for hook in _BATCH_HOOKS
    )
    return 1 if watched else _STEPS_PER_CALL


class DatasetLoop:
    """A Keras `train_function` or `test_function`. Keras's own overshoots `steps_per_epoch`.

    Args:
        step: Takes a batch and updates the model's metrics.
        results: Returns those metrics.
    """

    def __init__(self, step: Callable[[Any], Any], results: Callable[[], Any]) -> None:
        self._step, self._results = step, results
        # As a partial, it is not blamed for the traces of other models in retracing warnings.
        self._run = tf.function(
            functools.partial(self._run_steps), autograph=False, reduce_retracing=True
        )

    def paced(self, per_call: int, limit: int | None) -> Callable[[Any], Any]:
        """Returns the function for epochs of `limit` steps, or as many as the data has."""
        position = 0

        def function(iterator: Any) -> Any:
            nonlocal position
            wanted = min(per_call, limit - position) if limit else per_call
            done, logs = self._run(iterator, tf.constant(wanted))
            if not done:
                position = 0
                raise StopIteration
            position = (position + wanted) % limit if limit else 0
            return logs

        return function

    def _run_steps(self, iterator: Any, wanted: tf.Tensor) -> tuple[tf.Tensor, Any]:
        def attempt(done: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            batch = iterator.get_next_as_optional()

            def step() -> tf.Tensor:
                self._step(batch.get_value())
                return done + 1

            return tf.cond(more := batch.has_value(), step, lambda: done), more

        done, _ = tf.while_loop(
            lambda done, more: more & (done < wanted), attempt, (0, True), parallel_iterations=1
        )
        return done, self._results()
