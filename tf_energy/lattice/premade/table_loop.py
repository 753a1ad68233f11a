"""Keras steps on a table in memory, many in one compiled call and without `tf.data`.

On a small model, Keras would spend longer on its input pipeline than on the steps.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_energy._checks import check_integer, check_number, invalid

_NUMBERS_PER_BLOCK = 2**22


class Batches:
    """The row numbers of each batch of some arrays, epoch after epoch.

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
        self.arrays = keras.tree.map_structure(np.ascontiguousarray, arrays)
        self._rows, self._seed = count_rows(owner, arrays), seed
        self.size = 32 if batch_size is None else check_integer("batch_size", owner, batch_size)
        self.steps = min(math.ceil(self._rows / self.size), most or self._rows)

    def rows(self) -> Iterator[np.ndarray]:
        """Yields without end."""
        random = np.random.default_rng(self._seed)
        while True:
            order = np.arange(self._rows) if self._seed is None else random.permutation(self._rows)
            starts = range(0, self._rows, self.size)[: self.steps]
            yield from (order[start : start + self.size] for start in starts)


class TableLoop:
    """A Keras `train_function` or `test_function` that ignores Keras's iterator.

    Args:
        step: Takes a batch and updates the model's metrics.
        results: Returns those metrics.
    """

    def __init__(self, step: Callable[[Any], Any], results: Callable[[], Any]) -> None:
        self._step, self._results = step, results
        self._functions: dict[str, list[Any]] = {}

    def paced(self, per_call: int, limit: int, batches: Batches) -> Callable[[Any], Any]:
        """Returns the function for epochs of `limit` steps."""
        stream = batches.rows()
        counts = itertools.cycle(min(per_call, limit - at) for at in range(0, limit, per_call))
        width = sum(array[0].size for array in keras.tree.flatten(batches.arrays))
        capacity = max(1, min(per_call, _NUMBERS_PER_BLOCK // (batches.size * width)))

        def function(_: Any) -> Any:
            for size, equal in itertools.groupby(itertools.islice(stream, next(counts)), len):
                # XLA compiles once for each shape, so blocks are padded to one of two.
                room = capacity if size == batches.size else 1
                while rows := list(itertools.islice(equal, room)):
                    index = np.array(rows + rows[:1] * (room - len(rows)))
                    take = functools.partial(np.take, indices=index, axis=0)
                    logs = self._run(keras.tree.map_structure(take, batches.arrays), len(rows))
            return logs

        return function

    def _run(self, block: Any, count: int) -> Any:
        specs = keras.tree.map_structure(
            lambda array: tf.TensorSpec([None, None, *array.shape[2:]], array.dtype), block
        )
        if (key := str(specs)) not in self._functions:
            signature = specs, tf.TensorSpec([], tf.int32)
            graph = tf.function(self._loop, autograph=False).get_concrete_function(*signature)
            compiled = tf.function(lambda *a: graph(*a), jit_compile=True, autograph=False)
            self._functions[key] = [compiled.get_concrete_function(*signature), graph]
        functions, arguments = (
            self._functions[key],
            tf.nest.map_structure(tf.constant, (block, count)),
        )
        try:
            return functions[0](*arguments)
        except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError):
            # XLA refuses a loss or metric before it changes anything. A real fault shows again.
            functions[0] = functions[1]
            return functions[0](*arguments)

    def _loop(self, block: Any, count: tf.Tensor) -> Any:
        def body(index: tf.Tensor) -> tuple[tf.Tensor]:
            self._step(keras.tree.map_structure(lambda tensor: tensor[index], block))
            return (index + 1,)

        tf.while_loop(lambda index: index < count, body, (0,), parallel_iterations=1)
        return self._results()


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
