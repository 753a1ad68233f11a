"""Keras steps, many in one compiled call, inside Keras's own `fit` and `evaluate`.

On a small model, Keras would spend longer on each call than on the step.
"""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_energy._runtime import jit
from tf_energy.lattice.premade.batches import NUMBERS_PER_CALL, Batches, count_rows

STEPS_PER_CALL = 64
# Their batch hooks do nothing while they save once an epoch.
_SAVERS = (keras.callbacks.ModelCheckpoint, keras.callbacks.BackupAndRestore)
_BATCH_HOOKS = [
    f"on_{phase}batch_{end}" for phase in ("", "train_", "test_") for end in ("begin", "end")
]


def steps_per_call(callbacks: Any, dividing: int | None = None) -> int:
    """Returns how many steps can run at once, if that must divide a number, unseen by callbacks."""
    if isinstance(callbacks, keras.callbacks.CallbackList):
        callbacks = callbacks.callbacks
    watched = any(
        getattr(getattr(callback, hook), "__func__", None)
        is not getattr(keras.callbacks.Callback, hook)
        for callback in keras.tree.flatten(callbacks or [])
        if type(callback) not in _SAVERS or callback.save_freq != "epoch"
        for hook in _BATCH_HOOKS
    )
    most = 1 if watched else STEPS_PER_CALL
    return next(steps for steps in range(most, 0, -1) if not (dividing or 0) % steps)


class StepLoop:
    """A compiled loop around a model's `train_step` or `test_step`.

    Args:
        step: Takes a batch and updates the model's metrics.
        results: Returns those metrics.
    """

    def __init__(self, step: Callable[[Any], Any], results: Callable[[], Any]) -> None:
        self._step, self._results = step, results
        self._functions: dict[str, Any] = {}

    def run(self, batches: Batches, usual_size: int, per_call: int) -> Any:
        """Takes a step on each batch, and returns the metrics."""
        width = sum(array[:1].size for array in tf.nest.flatten(batches.arrays))
        capacity = max(1, min(per_call, NUMBERS_PER_CALL // max(1, usual_size * width)))
        for size, equal in itertools.groupby(batches.rows, len):
            # XLA compiles once for each shape, so blocks are padded to one of two.
            room = capacity if size == usual_size else 1
            while rows := list(itertools.islice(equal, room)):
                index = np.array(rows + rows[:1] * (room - len(rows)))
                take = functools.partial(np.take, indices=index, axis=0)
                logs = self._run_block(tf.nest.map_structure(take, batches.arrays), len(rows))
        return logs

    def run_one(self, iterator: Any) -> Any:
        """The function that `train_on_batch` and `test_on_batch` call."""
        batch = tuple(part for part in next(iterator) if part is not None)
        count_rows("a batch", batch)
        return self._run_block(tf.nest.map_structure(lambda x: np.asarray(x)[None], batch), 1)

    def _run_block(self, block: Any, count: int) -> Any:
        key = str(tf.nest.map_structure(lambda array: (array.dtype.char, array.shape[2:]), block))
        if key not in self._functions:
            specs = tf.nest.map_structure(
                lambda array: tf.TensorSpec([None, None, *array.shape[2:]], array.dtype), block
            )
            self._functions[key] = jit(self._loop, differentiable=False).trace(
                specs, tf.TensorSpec([], tf.int32)
            )
        return self._functions[key](*tf.nest.map_structure(tf.constant, (block, count)))

    def _loop(self, block: Any, count: tf.Tensor) -> Any:
        def body(index: tf.Tensor) -> tuple[tf.Tensor]:
            self._step(tf.nest.map_structure(lambda tensor: tensor[index], block))
            return (index + 1,)

        tf.while_loop(lambda index: index < count, body, (0,), parallel_iterations=1)
        return self._results()


class Epochs:
    """A Keras `train_function` or `test_function`. Keras's own overshoots the end of an epoch.

    Args:
        loop: Takes the steps.
        read: Maps Keras's iterator and a count to up to that many batches.
        per_call: The steps that Keras counts for each call.
        limit: The steps in an epoch, if not as many as the data has.

    Attributes:
        shortfall: How many of the steps that Keras counted for the latest call were not taken.
    """

    def __init__(
        self, loop: StepLoop, read: Callable[[Any, int], Batches], per_call: int, limit: int | None
    ) -> None:
        self._loop, self._read, self._per_call, self._limit = loop, read, per_call, limit
        self._position = self._usual_size = self.shortfall = 0
        self._source, self._ready = None, Batches((), [])

    def __call__(self, iterator: Any) -> Any:
        """Takes the next steps, and returns the metrics."""
        left = self._limit - self._position if self._limit else sys.maxsize
        wanted, done = min(self._per_call, left), 0
        while done < wanted and (batches := self._take(iterator, wanted - done, left - done)).rows:
            self._usual_size = max(self._usual_size, *map(len, batches.rows))
            logs = self._loop.run(batches, self._usual_size, self._per_call)
            done += len(batches.rows)
        self._position = (self._position + wanted) % self._limit if done and self._limit else 0
        if not done:
            raise StopIteration
        self.shortfall = self._per_call - done
        return logs

    def _take(self, iterator: Any, count: int, left: int) -> Batches:
        """Up to `count` batches. It reads ahead, but not past the `left` of this epoch."""
        if iterator is not self._source or not self._ready.rows:
            ahead = min(max(count, STEPS_PER_CALL), left)
            self._source, self._ready = iterator, self._read(iterator, ahead)
        arrays, rows = self._ready
        self._ready = Batches(arrays, rows[count:])
        return Batches(arrays, rows[:count])


class StepsBar(keras.callbacks.ProgbarLogger):
    """Keras's progress bar, less the steps that the last call of an epoch did not take."""

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        super().on_train_batch_end(batch - self.model.train_function.shortfall, logs)

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        super().on_test_batch_end(batch - self.model.test_function.shortfall, logs)
