"""A Keras model that takes tables and runs on its fast path without being asked."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import pandas as pd
import tensorflow as tf

from tf_energy._checks import invalid
from tf_energy._weights import apply_constraints
from tf_energy.lattice.features.columns import check_finite
from tf_energy.lattice.features.encoder import Encoder
from tf_energy.lattice.premade.dataset_loop import DatasetLoop, steps_per_call
from tf_energy.lattice.premade.predictor import Predictor
from tf_energy.lattice.premade.table_loop import Batches, TableLoop, split_off, with_class_weights

# The steps of an epoch if they are limited, and its batches if they come from a table.
_Source = tuple[int | None, Batches | None]
_PLAIN_PREDICT_BATCH = 4096
_BAD_LABELS = (
    "`y` and `sample_weight` must be finite; a batch has a NaN or infinite label or weight."
)


class TableModel(keras.Model):
    """Encodes a table in front of a core that XLA compiles, and runs many steps a call.

    A table is a DataFrame, a dict of columns, a list of columns in config order, or a matrix.
    Subclasses implement `compute_outputs` and set `row_cost`.

    Attributes:
        encoder: Turns tables into the matrix that `compute_outputs` takes.
        row_cost: Roughly how many numbers the core holds at once for each row.
        units: The width of the output.
    """

    row_cost: int
    units: int
    steps_per_execution: int
    train_function: Any
    test_function: Any

    def __init__(self, encoder: Encoder, **kwargs: Any) -> None:
        # Without autocast, float64 columns reach the encoder intact.
        super().__init__(autocast=False, **kwargs)
        self.encoder = encoder
        self._plan = _Plan()
        self._is_distributed = tf.distribute.has_strategy()

    def compute_outputs(self, encoded: tf.Tensor) -> tf.Tensor:
        """Maps the encoded `(batch, features)` matrix to `(batch, units)`."""
        raise NotImplementedError

    @tf.autograph.experimental.do_not_convert
    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not any(map(keras.backend.is_keras_tensor, keras.tree.flatten(inputs))):
            inputs = self.encoder.pack(inputs)
        return super().__call__(inputs, *args, **kwargs)

    def call(self, inputs: Any) -> tf.Tensor:
        """Returns the `(batch, units)` outputs for a table."""
        encoded = self.encoder.encode(inputs)
        if not tf.executing_eagerly():
            return self.compute_outputs(encoded)
        if "eager" not in self._plan.traced:
            graph = tf.function(self.compute_outputs, autograph=False)
            self._plan.traced["eager"] = graph.get_concrete_function(self.encoder.encoded_spec)
        return self._plan.traced["eager"](tf.identity(encoded))

    def compute_output_spec(self, inputs: Any) -> keras.KerasTensor:
        """Returns the symbolic output."""
        rows = keras.tree.flatten(inputs)[0].shape[0]
        return keras.KerasTensor((rows, self.units), self.compute_dtype)

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """As `keras.Model.compile`, but XLA and `steps_per_execution` are on by default."""
        arguments = inspect.signature(super().compile).bind(*args, **kwargs).arguments
        plan = _Plan(arguments.pop("jit_compile", "auto"), arguments.get("steps_per_execution"))
        arguments["steps_per_execution"] = plan.steps_per_execution or 1
        # Keras would compile the string look-ups too, so the steps below apply XLA themselves.
        super().compile(jit_compile=False, **arguments)
        self._plan = plan

    def get_compile_config(self) -> dict[str, Any]:
        """Returns the arguments of `compile`, as the caller gave them."""
        config = super().get_compile_config()
        if config:
            config["jit_compile"] = self._plan.jit_compile
            config["steps_per_execution"] = self._plan.steps_per_execution
        return config

    def compile_from_config(self, config: dict[str, Any]) -> None:
        """Compiles a loaded model, with an optimizer that is ready for its stored state."""
        self.compile(**keras.saving.deserialize_keras_object(config))
        if self.optimizer is not None:
            self.optimizer.build(self.trainable_variables)

    def fit(self, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        """As `keras.Model.fit`. `x` is a table or a dataset of batched tables."""
        given = inspect.signature(super().fit).bind(*args, **kwargs).arguments
        training, held_out = self._arrays_in(given, "fit"), None
        if isinstance(given.get("validation_data"), list | tuple):
            held_out = self._arrays("validation_data", *given["validation_data"])
            given["validation_data"] = held_out
        trained = tested = None
        if self.compiled and self._uses_xla():
            size = given.get("batch_size")
            if training and given.get("validation_split") and given.get("validation_data") is None:
                training, held_out = split_off(training, given.pop("validation_split"))
            if training:
                if class_weight := given.pop("class_weight", None):
                    training = with_class_weights(training, class_weight)
                seed = int(self.optimizer.iterations) if given.get("shuffle", True) else None
                trained = Batches("fit", training, size, seed)
                given |= _placeholders(
                    steps_per_epoch=given.get("steps_per_epoch") or trained.steps
                )
                given["shuffle"] = False
            if held_out:
                size = given.pop("validation_batch_size", None) or size
                tested = Batches(
                    "validation_data", held_out, size, None, given.get("validation_steps")
                )
                given |= {"validation_data": _placeholders()["x"], "validation_steps": tested.steps}
        train, test = (
            (given.get("steps_per_epoch"), trained),
            (given.get("validation_steps"), tested),
        )
        with self._many_steps(given.get("callbacks"), train, test):
            history = super().fit(**given)
        if self.optimizer.use_ema:
            apply_constraints(self.trainable_variables)
        return history

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """As `keras.Model.evaluate`. `x` is a table or a dataset of batched tables."""
        given = inspect.signature(super().evaluate).bind(*args, **kwargs).arguments
        if from_fit := given.pop("kwargs", None):
            return super().evaluate(**given, **from_fit)
        arrays, tested = self._arrays_in(given, "evaluate"), None
        if arrays and self.compiled and self._uses_xla():
            tested = Batches("evaluate", arrays, given.get("batch_size"), None, given.get("steps"))
            given |= _placeholders(steps=tested.steps)
        with self._many_steps(given.get("callbacks"), (None, None), (given.get("steps"), tested)):
            return super().evaluate(**given)

    def train_on_batch(self, x: Any, y: Any, *args: Any, **kwargs: Any) -> Any:
        """As `keras.Model.train_on_batch`, for a table."""
        batch = self._arrays("train_on_batch", x, y)
        with _clear_label_errors():
            return super().train_on_batch(*batch, *args, **kwargs)

    def test_on_batch(self, x: Any, y: Any, *args: Any, **kwargs: Any) -> Any:
        """As `keras.Model.test_on_batch`, for a table."""
        batch = self._arrays("test_on_batch", x, y)
        with _clear_label_errors():
            return super().test_on_batch(*batch, *args, **kwargs)

    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: Any = "auto",
        steps: int | None = None,
        callbacks: Any = None,
    ) -> np.ndarray:
        """As `keras.Model.predict`. For a table, the model picks the batch size that is fastest."""
        if not _is_table(x):
            return super().predict(x, batch_size, verbose, steps, callbacks)
        if not self._uses_xla() and not (steps or callbacks or self._is_distributed):
            ((key, rows),) = self.encoder.pack(x).items()
            starts = range(0, max(1, rows.shape[0]), size := batch_size or _PLAIN_PREDICT_BATCH)
            return np.concatenate([self({key: rows[start : start + size]}) for start in starts])
        if steps or callbacks or not self._uses_xla():
            return super().predict(self.encoder.pack(x), batch_size, verbose, steps, callbacks)
        if "predict" not in self._plan.traced:
            self._plan.traced["predict"] = Predictor(self.compute_outputs, self.row_cost)
        return self._plan.traced["predict"](
            np.asarray(self.encoder.encode(x)), progress=verbose != 0
        )

    def predict_on_batch(self, x: Any) -> np.ndarray:
        """As `keras.Model.predict_on_batch`, for a table."""
        return self.predict(x, verbose=0)

    @tf.autograph.experimental.do_not_convert
    def train_step(self, data: Any) -> dict[str, tf.Tensor]:
        """Encodes and checks a batch, then runs the compiled Keras step."""
        if not self.optimizer.built:  # Variables made inside the step would have it traced twice.
            with tf.init_scope():
                self.optimizer.build(self.trainable_variables)
        return self._compiled_step("train", super().train_step, data)

    @tf.autograph.experimental.do_not_convert
    def test_step(self, data: Any) -> dict[str, tf.Tensor]:
        """Encodes and checks a batch, then runs the compiled Keras step."""
        return self._compiled_step("test", super().test_step, data)

    def _uses_xla(self) -> bool:
        distributed = self._is_distributed or tf.distribute.has_strategy()
        wanted = self._plan.jit_compile and self.supports_jit
        return bool(wanted) and not self.run_eagerly and not distributed

    def _arrays_in(self, given: dict[str, Any], owner: str) -> tuple[Any, ...] | None:
        """Checks and packs a table with its labels and weights, in a Keras method's arguments."""
        if not _is_table(given.get("x")):
            return None
        names = ("x", "y", "sample_weight")
        arrays = self._arrays(owner, *map(given.get, names))
        given.update(zip(names, arrays, strict=False))
        return arrays

    def _arrays(self, owner: str, x: Any, y: Any = None, weights: Any = None) -> tuple[Any, ...]:
        """Encodes a table once, and checks its labels before any weight changes."""
        if y is None:
            raise invalid("y", owner, "the labels of the table", y)
        targets = [check_finite("y", f"{owner} (the labels)", y)]
        if weights is not None:
            targets.append(check_finite("sample_weight", owner, weights))
        return self.encoder.pack(x), *(target.astype(self.dtype) for target in targets)

    def _compiled_step(self, kind: str, step: Callable[[Any], Any], data: Any) -> Any:
        if self._plan.is_in_table_loop:
            return step(data)
        x, *targets = keras.utils.unpack_x_y_sample_weight(data)
        floats = [t for t in keras.tree.flatten(targets) if tf.is_tensor(t) and t.dtype.is_floating]
        if floats:
            finite = functools.reduce(
                tf.logical_and, [tf.reduce_all(tf.math.is_finite(t)) for t in floats]
            )
            checks = [tf.raw_ops.Assert(condition=finite, data=[_BAD_LABELS])]
        if self._uses_xla():
            step = self._plan.traced.setdefault(
                kind, tf.function(step, jit_compile=True, autograph=False)
            )
        with tf.control_dependencies(checks if floats else []):
            return step((self.encoder.pack(x), *targets))

    @contextlib.contextmanager
    def _many_steps(self, callbacks: Any, train: _Source, test: _Source) -> Iterator[None]:
        """Has Keras run as many steps a call as it can without anyone seeing a difference."""
        outer = getattr(self, "steps_per_execution", 1), self.train_function, self.test_function
        if fast := self.compiled and self._uses_xla():
            steps = self._plan.steps_per_execution or steps_per_call(callbacks)
            self.steps_per_execution = steps
            self.train_function = self._paced(self.train_step, steps, *train)
            self.test_function = self._paced(self.test_step, steps, *test)
        try:
            with _clear_label_errors():
                yield
        finally:
            if fast:
                self.steps_per_execution, self.train_function, self.test_function = outer

    def _paced(self, step: Any, per_call: int, limit: Any, batches: Batches | None) -> Any:
        loops, results = self._plan.traced, self.get_metrics_result
        if batches is None:
            return loops.setdefault((step, "dataset"), DatasetLoop(step, results)).paced(
                per_call, limit
            )

        def checked_step(data: Any) -> Any:
            self._plan.is_in_table_loop = True
            try:
                return step(data)
            finally:
                self._plan.is_in_table_loop = False

        loop = loops.setdefault((step, "table"), TableLoop(checked_step, results))
        return loop.paced(per_call, limit, batches)


@dataclasses.dataclass
class _Plan:
    """What `compile` was asked for, and the functions traced since. Checkpoints skip it."""

    jit_compile: bool | str = "auto"
    steps_per_execution: int | None = None
    # Whether the step being traced gets checked, encoded batches, and is compiled from outside.
    is_in_table_loop: bool = False
    traced: dict[Any, Any] = dataclasses.field(default_factory=dict)


def _placeholders(**steps: int) -> dict[str, Any]:
    """The arguments that have Keras count steps while a `TableLoop` supplies the data."""
    ticks = tf.data.Dataset.from_tensors((0.0, 0.0)).repeat()
    return {"x": ticks, "y": None, "sample_weight": None, "batch_size": None, **steps}


def _is_table(x: Any) -> bool:
    return isinstance(x, Mapping | list | tuple | np.ndarray | pd.DataFrame | pd.Series | tf.Tensor)


@contextlib.contextmanager
def _clear_label_errors() -> Iterator[None]:
    try:
        yield
    except tf.errors.InvalidArgumentError as error:
        if _BAD_LABELS in error.message:
            raise ValueError(_BAD_LABELS) from None
        if "unsupported operations" in error.message:
            error.add_note("XLA cannot run this loss or metric: compile with `jit_compile=False`.")
        raise
