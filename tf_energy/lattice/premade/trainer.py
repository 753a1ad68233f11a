"""`fit` and `evaluate` with many steps in one compiled call.

On a small model, Keras's own loop spends longer on each call than on the step. This is a custom
loop as Keras documents it: around the model's `train_step` and `test_step`, its metrics and a
`CallbackList`.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from tf_energy._checks import check_integer, invalid
from tf_energy._runtime import internals, pad_rows
from tf_energy._runtime.batches import (
    BATCHES_PER_TABLE,
    Batches,
    DatasetReader,
    Feeder,
    array_batches,
    row_order,
)
from tf_energy._runtime.compiler import NestedTensors
from tf_energy._runtime.steps import ReplicaBatch, Steps, most_steps

Phase: TypeAlias = Literal["train", "test"]
Callbacks: TypeAlias = Sequence[keras.callbacks.Callback] | keras.callbacks.CallbackList | None
Logs: TypeAlias = dict[str, Any]
# The packed features, the labels and perhaps the weights.
EncodedRows: TypeAlias = tuple[Any, ...]

BAD_LABELS = (
    "`y` and `sample_weight` must be finite; a batch has a NaN or infinite label or weight."
)
# Their batch hooks do nothing while they save once an epoch.
_SAVERS = (keras.callbacks.ModelCheckpoint, keras.callbacks.BackupAndRestore)
_BATCH_HOOKS = [
    f"on_{phase}batch_{end}" for phase in ("", "train_", "test_") for end in ("begin", "end")
]


@dataclasses.dataclass
class BatchSource:
    """Training or test data: `read` yields one pass, of `steps` batches if that is known."""

    read: Callable[[], Iterator[Batches]]
    steps: int | None

    def repeated(self) -> BatchSource:
        """Returns pass after pass."""
        return BatchSource(lambda: (each for _ in itertools.count() for each in self.read()), None)


class CompiledLoop:
    """The compiled steps of one model, from one `compile` to the next."""

    def __init__(self, model: keras.Model) -> None:
        self._model, self._steps = model, dict[str, Steps]()
        self._reader = DatasetReader(self._encode)
        self._converted: tuple[Any, Any] = None, None

    def arrays(
        self, arrays: EncodedRows, batch_size: int | None, shuffle: bool = False
    ) -> BatchSource:
        """Returns the batches of an encoded table."""
        size = 32 if batch_size is None else check_integer("batch_size", "fit", batch_size)
        arrays, rows = keras.tree.map_structure(np.ascontiguousarray, arrays), len(arrays[1])
        random = None
        if shuffle:
            seed = [int(self._model.optimizer.iterations), abs(internals.global_seed() or 0)]
            random = np.random.default_rng(seed)

        def read() -> Iterator[Batches]:
            order = random.permutation(rows) if random else row_order(rows, None)
            return array_batches(arrays, order, size)

        return BatchSource(read, math.ceil(rows / size))

    def stream(
        self,
        x: tf.data.Dataset | Iterator[NestedTensors],
        class_weight: Mapping[int, float] | None = None,
    ) -> BatchSource:
        """Returns the batches of a dataset or generator, encoded and checked."""

        def checked(batches: Batches) -> Batches:
            if not batches.starts_table:
                return batches._replace(table=latest[0])
            table = tf.nest.map_structure(np.asarray, batches.table)
            if not all(np.isfinite(target).all() for target in tf.nest.flatten(table[1:])):
                raise ValueError(BAD_LABELS)
            latest[:] = [with_class_weights(table, class_weight)]
            return batches._replace(table=latest[0])

        latest: list[EncodedRows] = []
        if isinstance(x, tf.data.Dataset):
            length = int(x.cardinality())
            return BatchSource(
                lambda: map(checked, self._reader(x)), length if length >= 0 else None
            )
        return BatchSource(lambda: (checked(one_batch(self._encode(batch))) for batch in x), None)

    def fit(
        self,
        source: BatchSource,
        validate: Callable[..., Any] | None,
        *,
        epochs: int = 1,
        verbose: int | str = "auto",
        callbacks: Callbacks = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_freq: int | Collection[int] = 1,
    ) -> keras.callbacks.History:
        """Trains, with the arguments of `keras.Model.fit`."""
        model, logs = self._model, None
        listed = self._list(callbacks, verbose, epochs, steps_per_epoch or source.steps, True)
        feeder: Feeder = Feeder(())
        model.stop_training = False
        listed.on_train_begin()
        for epoch in range(internals.first_epoch(model) or initial_epoch, epochs):
            model.reset_metrics()
            listed.on_epoch_begin(epoch)
            if not steps_per_epoch or not feeder.peek(1):
                feeder = Feeder(source.read())
            logs = self._run_epoch("train", feeder, steps_per_epoch, listed)
            if isinstance(validation_freq, Collection):
                is_due = epoch + 1 in validation_freq
            else:
                is_due = (epoch + 1) % validation_freq == 0
            if validate and is_due:
                results = validate(callbacks=listed, return_dict=True)
                logs |= {f"val_{name}": value for name, value in results.items()}
            listed.on_epoch_end(epoch, logs)
            if model.stop_training:
                break
        if logs is not None:
            model.optimizer.finalize_variable_values(model.trainable_weights)
        listed.on_train_end(logs)
        return model.history

    def evaluate(
        self,
        source: BatchSource,
        *,
        verbose: int | str = "auto",
        steps: int | None = None,
        callbacks: Callbacks = None,
    ) -> Logs:
        """Returns the metrics, with the arguments of `keras.Model.evaluate`."""
        steps = min(filter(None, [steps, source.steps]), default=None)
        listed = self._list(callbacks, verbose, 1, steps, False)
        self._model.stop_evaluating = False
        listed.on_test_begin()
        self._model.reset_metrics()
        logs = self._run_epoch("test", Feeder(source.read()), steps, listed)
        listed.on_test_end(logs)
        return logs

    def run(self, phase: Phase, batches: Batches) -> Logs:
        """Takes a step on each batch, and returns the metrics."""
        if self._converted[0] is not batches.table:
            padded = lambda array: tf.constant(pad_rows(array, batches.capacity))  # noqa: E731
            self._converted = batches.table, tf.nest.map_structure(padded, batches.table)
        tables, model = {"": self._converted[1]}, self._model
        key = repr((phase, tf.nest.map_structure(lambda x: (x.dtype, x.shape[1:]), batches.table)))
        if key not in self._steps:
            take_step = model.train_step if phase == "train" else model.test_step
            # Variables made inside the step would have it traced twice.
            if phase == "train" and not model.optimizer.built:
                model.optimizer.build(model.trainable_variables)

            def step(rows: Mapping[str, ReplicaBatch]) -> list[tf.Tensor]:
                take_step(rows[""].columns)
                return []

            self._steps[key] = Steps(step, tables, results=model.get_metrics_result)
        results = self._steps[key](tables, {"": batches.indices})[1]
        return tf.nest.map_structure(lambda x: x.numpy() if x.shape else float(x), results)

    def _run_epoch(
        self,
        phase: Phase,
        feeder: Feeder,
        limit: int | None,
        callbacks: keras.callbacks.CallbackList,
    ) -> Logs:
        model, done, logs = self._model, 0, None
        per_call = model.steps_per_execution
        per_call = per_call if per_call > 1 else steps_per_call(callbacks.callbacks)
        while done != limit and (batches := feeder.peek(per_call)):
            count = min(len(batches.indices), most_steps(batches.indices.shape[1]))
            count = min(count, limit - done) if limit else count
            getattr(callbacks, f"on_{phase}_batch_begin")(done)
            logs = self.run(phase, batches._replace(indices=batches.indices[:count]))
            feeder.advance(count)
            done += count
            getattr(callbacks, f"on_{phase}_batch_end")(done - 1, logs)
            if model.stop_training if phase == "train" else model.stop_evaluating:
                return dict(logs)
        self._converted = None, None
        if logs is None:
            raise invalid("x", "the model", "at least one batch in every epoch", "none")
        if done < (limit or 0):
            message = f"Your input ran out of data after {done} of an epoch's {limit} steps."
            warnings.warn(message, stacklevel=4)
        return dict(logs)

    def _list(
        self,
        callbacks: Callbacks,
        verbose: int | str,
        epochs: int,
        steps: int | None,
        history: bool,
    ) -> keras.callbacks.CallbackList:
        if isinstance(callbacks, keras.callbacks.CallbackList):
            return callbacks
        return keras.callbacks.CallbackList(
            callbacks,
            history,
            verbose != 0,
            self._model,
            verbose=verbose,
            epochs=epochs,
            steps=steps,
        )

    def _encode(self, batch: NestedTensors) -> EncodedRows:
        x, *targets = keras.utils.unpack_x_y_sample_weight(batch)
        given = [t for t in targets if not isinstance(t, tf.experimental.Optional | None)]
        dtypes = [tf.convert_to_tensor(each).dtype.name for each in tf.nest.flatten(given)]
        if not given or "string" in dtypes:
            raise invalid(
                "y", "the dataset", "numbers, second in each (x, y) batch", dtypes or None
            )
        return self._model.encoder.pack(x), *given


def steps_per_call(callbacks: Collection[keras.callbacks.Callback]) -> int:
    """Returns how many steps can run at once without the callbacks seeing a difference."""
    watched = any(
        getattr(getattr(callback, hook), "__func__", None)
        is not getattr(keras.callbacks.Callback, hook)
        for callback in callbacks
        if type(callback) is not keras.callbacks.ProgbarLogger
        if type(callback) not in _SAVERS or callback.save_freq != "epoch"
        for hook in _BATCH_HOOKS
    )
    return 1 if watched else BATCHES_PER_TABLE


def count_rows(owner: str, arrays: EncodedRows) -> int:
    """Returns the number of rows that features, labels and weights all have."""
    rows = [array.shape[0] for array in keras.tree.flatten(arrays)]
    if min(rows) != max(rows) or not rows[0]:
        raise invalid("x`, `y` and `sample_weight", owner, "equally long and not empty", rows)
    return rows[0]


def one_batch(arrays: EncodedRows) -> Batches:
    """Returns all the rows as one batch."""
    rows = count_rows("a batch", arrays)
    return Batches(tf.nest.map_structure(np.asarray, arrays), row_order(rows, None)[None], rows)


def with_class_weights(
    arrays: EncodedRows, class_weight: Mapping[int, float] | None
) -> EncodedRows:
    """Returns the arrays with each row weighed by its class, as Keras does it."""
    if not class_weight:
        return arrays
    x, y, *weights = arrays
    if weights:
        raise invalid("class_weight", "fit", "None when there is a `sample_weight`", class_weight)
    labels = y.reshape(len(y), -1)
    classes = labels.argmax(axis=1) if labels.shape[1] > 1 else np.rint(labels[:, 0]).astype(int)
    return x, y, np.array([class_weight.get(c, 1.0) for c in classes.tolist()], np.float32)
