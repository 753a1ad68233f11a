"""`fit` and `evaluate` with many steps in one compiled call.

On a small model, Keras's own loop spends longer on each call than on the step. This is a custom
loop as Keras documents it: around the model's `train_step` and `test_step`, its metrics and a
`CallbackList`.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Literal, TypeAlias

import keras
import numpy as np
import pandas as pd
import tensorflow as tf

from tf_energy._checks import check_integer, check_number, invalid
from tf_energy._runtime import internals, pad_rows
from tf_energy._runtime.batches import (
    BATCHES_PER_TABLE,
    Batches,
    DatasetReader,
    Feeder,
    array_batches,
    map_tables,
    row_order,
)
from tf_energy._runtime.compiler import NestedTensors, leaves
from tf_energy._runtime.steps import ReplicaBatch, Steps

Phase: TypeAlias = Literal["train", "test"]
Callbacks: TypeAlias = Sequence[keras.callbacks.Callback] | keras.callbacks.CallbackList | None
Logs: TypeAlias = dict[str, float]
Results: TypeAlias = float | list[float] | Logs
Stream: TypeAlias = tf.data.Dataset | Iterator[NestedTensors]
# The packed features, the labels and perhaps the weights.
EncodedRows: TypeAlias = tuple[tf.Tensor, ...]

BAD_LABELS = (
    "`y` and `sample_weight` must be finite; a batch has a NaN or infinite label or weight."
)
BAD_CLASSES = "`y` of binary cross-entropy must be from 0 to 1; a batch has a label outside that."
_ROUNDING = 1e-6
# Their batch hooks do nothing while they save once an epoch.
_SAVERS = (keras.callbacks.ModelCheckpoint, keras.callbacks.BackupAndRestore)
_BATCH_HOOKS = [
    f"on_{phase}batch_{end}" for phase in ("", "train_", "test_") for end in ("begin", "end")
]


class CompiledLoop:
    """The compiled steps of one model, from one `compile` to the next.

    `fit` and `evaluate` have the arguments of `keras.Model`'s, with tables packed already.
    """

    def __init__(self, model: keras.Model) -> None:
        self._model, self._steps = model, dict[object, Steps]()
        self._reader = DatasetReader(self._encode)

    def fit(
        self,
        x: NestedTensors | Stream,
        y: np.ndarray | None = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: int | str = "auto",
        callbacks: Callbacks = None,
        validation_split: float = 0.0,
        validation_data: EncodedRows | Stream | None = None,
        shuffle: bool = True,
        class_weight: Mapping[int, float] | None = None,
        sample_weight: np.ndarray | None = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_batch_size: int | None = None,
        validation_freq: int | Collection[int] = 1,
    ) -> keras.callbacks.History:
        """Trains the model."""
        model, logs = self._model, None
        feeder: Feeder = Feeder(())
        data = keras.utils.pack_x_y_sample_weight(x, y, sample_weight)
        if validation_split and validation_data is None:
            data, validation_data = _split(data, validation_split)
        one_pass, steps = self._passes(data, batch_size, shuffle, class_weight)
        if steps_per_epoch is not None:
            steps = steps_per_epoch = _check_steps("steps_per_epoch", "fit", steps_per_epoch)
        if validation_steps:
            _check_steps("validation_steps", "fit", validation_steps)
        if not isinstance(validation_freq, Collection):
            validation_freq = range(0, epochs + 1, validation_freq)
        listed = self._listed(callbacks, verbose, add_history=True, epochs=epochs, steps=steps)
        model.stop_training = False
        listed.on_train_begin()
        for epoch in range(internals.first_epoch(model) or initial_epoch, epochs):
            model.reset_metrics()
            listed.on_epoch_begin(epoch)
            if not steps_per_epoch or not feeder.peek(1):
                # An epoch of a given length runs on through the end of a table.
                passes = itertools.count() if steps_per_epoch and y is not None else [0]
                feeder = Feeder(batches for _ in passes for batches in one_pass())
            logs = self._run_epoch("train", feeder, steps_per_epoch, listed)
            if validation_data is not None and epoch + 1 in validation_freq:
                val_x, val_y, val_weights = keras.utils.unpack_x_y_sample_weight(validation_data)
                results = model.evaluate(
                    x=val_x,
                    y=val_y,
                    sample_weight=val_weights,
                    batch_size=validation_batch_size or batch_size,
                    steps=validation_steps,
                    callbacks=listed,
                    return_dict=True,
                )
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
        x: NestedTensors | Stream,
        y: np.ndarray | None = None,
        batch_size: int | None = None,
        verbose: int | str = "auto",
        sample_weight: np.ndarray | None = None,
        steps: int | None = None,
        callbacks: Callbacks = None,
        return_dict: bool = False,
    ) -> Results:
        """Returns the loss and the metrics."""
        data = keras.utils.pack_x_y_sample_weight(x, y, sample_weight)
        one_pass, limit = self._passes(data, batch_size)
        if steps:
            limit = min(_check_steps("steps", "evaluate", steps), limit or int(steps))
        listed = self._listed(callbacks, verbose, epochs=1, steps=limit)
        self._model.stop_evaluating = False
        listed.on_test_begin()
        self._model.reset_metrics()
        logs = self._run_epoch("test", Feeder(one_pass()), limit, listed)
        listed.on_test_end(logs)
        return _as_asked(logs, return_dict)

    def on_batch(self, phase: Phase, arrays: EncodedRows, return_dict: bool) -> Results:
        """Takes one step on all the rows, and returns its loss and metrics."""
        self._model.reset_metrics()
        (batch,) = self._as_tensors([_one_batch(arrays)])
        return _as_asked(self._run(phase, batch), return_dict)

    def _passes(
        self,
        data: EncodedRows | Stream,
        batch_size: int | None,
        shuffle: bool = False,
        class_weight: Mapping[int, float] | None = None,
    ) -> tuple[Callable[[], Iterator[Batches]], int | None]:
        """A function that yields one pass over the data, and its number of steps if known."""
        if isinstance(data, tf.data.Dataset):
            steps = max(int(data.cardinality()), 0) or None
            return lambda: self._as_tensors(self._reader(data), class_weight), steps
        if not isinstance(data, tuple):
            batches = map(_one_batch, map(self._encode, data))
            return lambda: self._as_tensors(batches, class_weight), None
        size = 32 if batch_size is None else check_integer("batch_size", "fit", batch_size)
        arrays = with_class_weights(data, class_weight)
        arrays, rows = keras.tree.map_structure(np.ascontiguousarray, arrays), len(arrays[1])
        random = None
        if shuffle:
            seed = internals.global_seed() if self._model.takes_global_seed else 0
            random = np.random.default_rng([int(self._model.optimizer.iterations), abs(seed or 0)])

        def one_pass() -> Iterator[Batches]:
            order = random.permutation(rows) if random else row_order(rows, None)
            return self._as_tensors(array_batches(arrays, order, size))

        return one_pass, math.ceil(rows / size)

    def _as_tensors(
        self, source: Iterable[Batches], class_weight: Mapping[int, float] | None = None
    ) -> Iterator[Batches]:
        """Checks, weighs and pads each table once, for all the batches that are cut from it."""

        def prepare(batches: Batches) -> NestedTensors:
            arrays = tf.nest.map_structure(np.asarray, batches.table)
            check_targets(self._model.loss, *arrays[1:])
            arrays = with_class_weights(arrays, class_weight)
            padded = [pad_rows(array, batches.capacity) for array in tf.nest.flatten(arrays)]
            return tf.nest.pack_sequence_as(arrays, list(map(tf.constant, padded)))

        return map_tables(prepare, source)

    def _run(self, phase: Phase, batches: Batches) -> Logs:
        """Takes a step on each batch, and returns the metrics."""
        tables, model = {"": batches.table}, self._model
        key = phase, *((part.dtype, *tuple(part.shape)[1:]) for part in tf.nest.flatten(tables))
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
        return tf.nest.map_structure(lambda x: x.numpy() if x.shape.rank else float(x), results)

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
        last = limit or sys.maxsize
        while done < last and (batches := feeder.peek(min(per_call, last - done))):
            getattr(callbacks, f"on_{phase}_batch_begin")(done)
            logs = self._run(phase, batches)
            feeder.advance(len(batches.indices))
            done += len(batches.indices)
            getattr(callbacks, f"on_{phase}_batch_end")(done - 1, logs)
            if model.stop_training if phase == "train" else model.stop_evaluating:
                return dict(logs)
        if logs is None:
            raise invalid("x", "the model", "at least one batch in every epoch", "none")
        if done < (limit or 0):
            message = f"Your input ran out of data after {done} of an epoch's {limit} steps."
            warnings.warn(message, stacklevel=4)
        return dict(logs)

    def _listed(
        self, callbacks: Callbacks, verbose: int | str, **options: int | None
    ) -> keras.callbacks.CallbackList:
        if isinstance(callbacks, keras.callbacks.CallbackList):
            return callbacks
        return keras.callbacks.CallbackList(
            callbacks, add_progbar=verbose != 0, model=self._model, verbose=verbose, **options
        )

    def _encode(self, batch: NestedTensors) -> EncodedRows:
        x, *targets = keras.utils.unpack_x_y_sample_weight(batch)
        given = [t for t in targets if not isinstance(t, tf.experimental.Optional | None)]
        dtypes = [tf.convert_to_tensor(each).dtype.name for each in tf.nest.flatten(given)]
        if not given or "string" in dtypes:
            allowed = "numbers, second in each (x, y) batch"
            raise invalid("y", "the dataset", allowed, dtypes or None)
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


def check_targets(loss: object, y: NestedTensors, weights: NestedTensors = None) -> None:
    """Refuses gaps, and classes such as 1 and 2, on which binary cross-entropy has no minimum."""
    if not all(np.isfinite(part).all() for part in leaves([y, weights])):
        raise ValueError(BAD_LABELS)
    if _is_binary(loss) and isinstance(y, np.ndarray):
        if isinstance(weights, np.ndarray):
            y = y[weights.reshape(len(y), -1).all(axis=1)]
        if ((y < -_ROUNDING) | (y > 1 + _ROUNDING)).any():
            raise invalid("y", "binary cross-entropy", "from 0 to 1", np.unique(y).tolist())


def assert_targets(
    loss: object, y: NestedTensors = None, weights: NestedTensors = None
) -> list[tf.Operation]:
    """Returns `check_targets` as operations, for a dataset that Keras's own loop reads."""
    floats = [
        part for part in leaves([y, weights]) if tf.is_tensor(part) and part.dtype.is_floating
    ]
    checks = [(tf.math.is_finite(part), BAD_LABELS) for part in floats]
    if _is_binary(loss) and isinstance(y, tf.Tensor):
        outside = abs(tf.cast(y, tf.float64) - 0.5) > 0.5 + _ROUNDING
        if isinstance(weights, tf.Tensor):  # Transposed, so that one weight covers a row's labels.
            outside = tf.transpose(outside) & tf.transpose(tf.cast(weights, tf.bool))
        checks.append((~outside, BAD_CLASSES))
    return [tf.raw_ops.Assert(condition=tf.reduce_all(ok), data=[text]) for ok, text in checks]


def _is_binary(loss: object) -> bool:
    kinds = [each if isinstance(each, str) else type(each) for each in leaves(loss)]
    return kinds in (["binary_crossentropy"], [keras.losses.BinaryCrossentropy])


def check_class_weights(owner: str, given: object) -> dict[int, float] | None:
    """Returns a weight by class number. As in Keras, a number may be text, as JSON makes it."""
    if given is None:
        return None
    if isinstance(given, Mapping | pd.Series):
        with contextlib.suppress(TypeError, ValueError):
            pairs = [(float(key), float(weight)) for key, weight in given.items()]
            if all(key.is_integer() and 0 <= weight < math.inf for key, weight in pairs):
                return {int(key): weight for key, weight in pairs}
    raise invalid("class_weight", owner, "a dict of non-negative weights by class number", given)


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


def _check_steps(argument: str, owner: str, steps: float) -> int:
    """Takes a whole float too, as `np.ceil(rows / batch_size)` gives one."""
    is_whole = isinstance(steps, float | np.floating) and float(steps).is_integer()
    return check_integer(argument, owner, int(steps) if is_whole else steps)


def _split(arrays: EncodedRows, fraction: float) -> tuple[EncodedRows, EncodedRows]:
    """The leading rows, and the trailing `fraction` of them."""
    check_number("validation_split", "fit", fraction, 0, 1)
    cut = math.floor(len(arrays[1]) * (1 - fraction))
    if not 0 < cut < len(arrays[1]):
        raise invalid("validation_split", "fit", "such that both parts have rows", fraction)
    return (
        keras.tree.map_structure(lambda array: array[:cut], arrays),
        keras.tree.map_structure(lambda array: array[cut:], arrays),
    )


def _one_batch(arrays: EncodedRows) -> Batches:
    rows = count_rows("a batch", arrays)
    return Batches(arrays, row_order(rows, None)[None], rows)


def _as_asked(logs: Logs, return_dict: bool) -> Results:
    values = list(logs.values())
    return logs if return_dict else values[0] if len(values) == 1 else values
