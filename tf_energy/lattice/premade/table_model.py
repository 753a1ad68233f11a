"""A Keras model that takes tables and runs on its fast path without being asked."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import keras
import numpy as np
import tensorflow as tf

from tf_energy import _logits
from tf_energy._checks import invalid
from tf_energy._progress import progress_bar
from tf_energy._tables import check_finite, is_table
from tf_energy._weights import apply_constraints
from tf_energy.lattice.premade.batches import (
    BAD_LABELS,
    DatasetBatches,
    TableBatches,
    split_off,
    with_class_weights,
)
from tf_energy.lattice.premade.encoder import ENCODED, Encoder, is_packed
from tf_energy.lattice.premade.predictor import Predictor
from tf_energy.lattice.premade.step_loop import Epochs, StepLoop, StepsBar, steps_per_call

T = TypeVar("T")

_PLAIN_PREDICT_BATCH = 4096
_PREDICTED_BATCHES = 1024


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
    _is_loading = False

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
        graph = self._plan.kept(
            "eager",
            lambda: tf.function(self.compute_outputs, autograph=False).get_concrete_function(
                self.encoder.encoded_spec
            ),
        )
        return graph(tf.identity(encoded))

    def compute_output_spec(self, inputs: Any) -> keras.KerasTensor:
        """Returns the symbolic output."""
        rows = keras.tree.flatten(inputs)[0].shape[0]
        return keras.KerasTensor((rows, self.units), self.compute_dtype)

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """As `keras.Model.compile`, but XLA and `steps_per_execution` are on by default."""
        arguments = inspect.signature(super().compile).bind(*args, **kwargs).arguments
        if not self._is_loading:  # A stored model opens whatever its loss.
            _logits.check_loss(self, arguments.get("loss"))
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
        self._is_loading = True
        self.compile(**keras.saving.deserialize_keras_object(config))
        self._is_loading = False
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
        dividing = _steps_to_divide(given.get("x"), given.get("steps_per_epoch"))
        if self._runs_own_loop():
            size = given.get("batch_size")
            if training and given.get("validation_split") and given.get("validation_data") is None:
                training, held_out = split_off(training, given.pop("validation_split"))
            if training:
                if class_weight := given.pop("class_weight", None):
                    training = with_class_weights(training, class_weight)
                seed = int(self.optimizer.iterations) if given.get("shuffle", True) else None
                trained = TableBatches("fit", training, size, seed)
                given |= _placeholders(
                    steps_per_epoch=given.get("steps_per_epoch") or trained.steps
                )
                given["shuffle"] = False
            if held_out:
                size = given.pop("validation_batch_size", None) or size
                tested = TableBatches(
                    "validation_data", held_out, size, None, given.get("validation_steps")
                )
                given |= {"validation_data": _placeholders()["x"], "validation_steps": tested.steps}
        train = given.get("steps_per_epoch"), trained
        test = given.get("validation_steps"), tested
        with self._many_steps(given, dividing, train=train, test=test):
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
        if arrays and self._runs_own_loop():
            tested = TableBatches(
                "evaluate", arrays, given.get("batch_size"), None, given.get("steps")
            )
            given |= _placeholders(steps=tested.steps)
        with self._many_steps(given, None, test=(given.get("steps"), tested)):
            return super().evaluate(**given)

    def train_on_batch(
        self, x: Any, y: Any = None, sample_weight: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        """As `keras.Model.train_on_batch`, for a table."""
        batch = *self._arrays("train_on_batch", x, y, sample_weight), None
        with self._keras_uses(train_function=self._loop("train").run_one):
            return super().train_on_batch(*batch[:3], *args, **kwargs)

    def test_on_batch(
        self, x: Any, y: Any = None, sample_weight: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        """As `keras.Model.test_on_batch`, for a table."""
        batch = *self._arrays("test_on_batch", x, y, sample_weight), None
        with self._keras_uses(test_function=self._loop("test").run_one):
            return super().test_on_batch(*batch[:3], *args, **kwargs)

    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: Any = "auto",
        steps: int | None = None,
        callbacks: Any = None,
    ) -> np.ndarray:
        """As `keras.Model.predict`. For a table, the model picks the batch size that is fastest."""
        is_free = not (steps or callbacks or self._is_distributed)
        if is_free and self._uses_xla():
            predictor = self._plan.kept(
                "predict", lambda: Predictor(self.compute_outputs, self.row_cost)
            )
            if _is_table(x):
                return predictor(np.asarray(self.encoder.encode(x)), progress=verbose != 0)
            if isinstance(x, tf.data.Dataset):
                return self._predict_dataset(predictor, x, progress=verbose != 0)
        if not _is_table(x):
            return super().predict(x, batch_size, verbose, steps, callbacks)
        if not is_free:
            return super().predict(self.encoder.pack(x), batch_size, verbose, steps, callbacks)
        rows = self.encoder.pack(x)[ENCODED]
        starts = range(0, max(1, rows.shape[0]), size := batch_size or _PLAIN_PREDICT_BATCH)
        return np.concatenate([self({ENCODED: rows[start : start + size]}) for start in starts])

    def predict_on_batch(self, x: Any) -> np.ndarray:
        """As `keras.Model.predict_on_batch`, for a table."""
        return self.predict(x, verbose=0)

    @tf.autograph.experimental.do_not_convert
    def train_step(self, data: Any) -> dict[str, tf.Tensor]:
        """Encodes and checks a batch, then runs the Keras step."""
        if not self.optimizer.built:  # Variables made inside the step would have it traced twice.
            with tf.init_scope():
                self.optimizer.build(self.trainable_variables)
        return self._checked_step(super().train_step, data)

    @tf.autograph.experimental.do_not_convert
    def test_step(self, data: Any) -> dict[str, tf.Tensor]:
        """Encodes and checks a batch, then runs the Keras step."""
        return self._checked_step(super().test_step, data)

    def _uses_xla(self) -> bool:
        distributed = self._is_distributed or tf.distribute.has_strategy()
        wanted = self._plan.jit_compile and self.supports_jit
        return bool(wanted) and not self.run_eagerly and not distributed

    def _runs_own_loop(self) -> bool:
        # A subclass's own step may return logs, which the compiled loop would drop.
        steps = ("train_step", "test_step")
        is_plain = all(getattr(type(self), step) is getattr(TableModel, step) for step in steps)
        return self.compiled and is_plain and self._uses_xla()

    def _predict_dataset(self, predictor: Predictor, x: tf.data.Dataset, progress: bool) -> Any:
        read = self._plan.kept("features", lambda: DatasetBatches(self.encoder.pack, False))
        outputs, iterator = [np.zeros((0, self.units), self.dtype)], iter(x)
        with progress_bar("predict", None, progress, "row") as bar:
            while (batches := read(iterator, _PREDICTED_BATCHES)).rows:
                outputs.append(predictor(self.encoder.encode(batches.arrays[0]), progress=False))
                bar.update(len(outputs[-1]))
        return np.concatenate(outputs)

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

    def _checked_step(self, step: Callable[[Any], Any], data: Any) -> Any:
        x, *targets = keras.utils.unpack_x_y_sample_weight(data)
        if is_packed(x):  # Whatever packed it has checked its labels.
            return step(data)
        checks = [
            tf.raw_ops.Assert(condition=tf.reduce_all(tf.math.is_finite(target)), data=[BAD_LABELS])
            for target in keras.tree.flatten(targets)
            if tf.is_tensor(target) and target.dtype.is_floating
        ]
        with tf.control_dependencies(checks):
            return step((self.encoder.pack(x), *targets))

    def _loop(self, kind: str) -> StepLoop:
        step = getattr(self, f"{kind}_step")
        return self._plan.kept(kind, lambda: StepLoop(step, self.get_metrics_result))

    def _many_steps(
        self,
        given: dict[str, Any],
        dividing: int | None,
        **phases: tuple[int | None, TableBatches | None],
    ) -> contextlib.AbstractContextManager[None]:
        """Has Keras run as many steps a call as it can without anyone seeing a difference.

        Args:
            given: The arguments for Keras. A progress bar is added to their callbacks.
            dividing: What the steps in a call must divide, if anything.
            **phases: For `train` and `test`, the steps of an epoch if they are limited, and its
                batches if they come from a table.
        """
        if not self._runs_own_loop():
            return _clear_label_errors()
        callbacks = given.get("callbacks")
        steps = self._plan.steps_per_execution or steps_per_call(callbacks, dividing)
        if steps > 1 and given.get("verbose") != 0 and isinstance(callbacks, list | tuple | None):
            given["callbacks"] = [*(callbacks or ()), StepsBar()]
        read = self._plan.kept("batches", lambda: DatasetBatches(self.encoder.pack))
        functions = {
            f"{kind}_function": Epochs(self._loop(kind), table or read, steps, limit)
            for kind, (limit, table) in phases.items()
        }
        return self._keras_uses(steps_per_execution=steps, **functions)

    @contextlib.contextmanager
    def _keras_uses(self, **attributes: Any) -> Iterator[None]:
        """Replaces some of Keras's attributes for a while, unless Keras runs its own loop."""
        outer = {name: getattr(self, name) for name in attributes if self._runs_own_loop()}
        self.__dict__.update({name: attributes[name] for name in outer})
        try:
            yield
        finally:
            self.__dict__.update(outer)


@dataclasses.dataclass
class _Plan:
    """What `compile` was asked for, and the functions traced since. Checkpoints skip it."""

    jit_compile: bool | str = "auto"
    steps_per_execution: int | None = None
    traced: dict[str, Any] = dataclasses.field(default_factory=dict)

    def kept(self, name: str, make: Callable[[], T]) -> T:
        """Returns what `make` gave when `name` was first asked for."""
        if name not in self.traced:
            self.traced[name] = make()
        return self.traced[name]


def _placeholders(**steps: int) -> dict[str, Any]:
    """The arguments that have Keras count steps while `TableBatches` supply the data."""
    ticks = tf.data.Dataset.from_tensors((0.0, 0.0)).repeat()
    return {"x": ticks, "y": None, "sample_weight": None, "batch_size": None, **steps}


def _is_table(x: Any) -> bool:
    return isinstance(x, tf.Tensor) or is_table(x)


def _steps_to_divide(x: Any, steps_per_epoch: int | None) -> int | None:
    """What the steps in a call must divide, as Keras counts whole calls to the data's end."""
    if not steps_per_epoch or _is_table(x) or isinstance(x, Iterator):
        return None
    length = int(x.cardinality()) if isinstance(x, tf.data.Dataset) else 0
    if length == tf.data.INFINITE_CARDINALITY:
        return None
    return 1 if length == tf.data.UNKNOWN_CARDINALITY else steps_per_epoch


@contextlib.contextmanager
def _clear_label_errors() -> Iterator[None]:
    try:
        yield
    except tf.errors.InvalidArgumentError as error:
        if BAD_LABELS in error.message:
            raise ValueError(BAD_LABELS) from None
        raise
