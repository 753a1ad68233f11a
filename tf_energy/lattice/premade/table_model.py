"""A Keras model that takes tables and runs on its fast path without being asked."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from tf_energy import _logits
from tf_energy._checks import invalid
from tf_energy._files import atomic_path
from tf_energy._progress import progress_bar
from tf_energy._runtime import Function, check_process, jit, map_blocks
from tf_energy._runtime.batches import DatasetReader
from tf_energy._runtime.compiler import Nested, NestedTensors, Trace
from tf_energy._tables import Table, check_finite, is_table
from tf_energy._weights import apply_constraints
from tf_energy.lattice.ops.backend import ON_TENSORFLOW
from tf_energy.lattice.premade import trainer
from tf_energy.lattice.premade.encoder import Encoder, is_packed
from tf_energy.lattice.premade.trainer import CompiledLoop, EncodedRows, Logs, Results

# A block's intermediate values should about fit the processor's cache.
_NUMBERS_PER_BLOCK = 2**22
_MAX_BLOCK = 4096


class TableModel(keras.Model):
    """Encodes a table in front of a core that XLA compiles, and runs many steps a call.

    A table is a DataFrame, a dict of columns, a list of columns in config order, or a matrix.
    Subclasses implement `compute_outputs` and set `row_cost`. Under a strategy, on another back
    end, or with a subclass's own step, the table is encoded and Keras runs its own loop.

    Attributes:
        encoder: Turns tables into the matrix that `compute_outputs` takes.
        row_cost: Roughly how many numbers the core holds at once for each row.
        units: The width of the output.
        takes_global_seed: Whether `keras.utils.set_random_seed` seeds the compiled loop's shuffle.
    """

    row_cost: int
    units: int
    takes_global_seed = True
    _is_loading = False

    def __init__(self, encoder: Encoder, **kwargs: Any) -> None:
        # Without autocast, float64 columns reach the encoder intact.
        super().__init__(autocast=False, **kwargs)
        self.encoder = encoder
        self._graphs = _Graphs(self)
        self._is_distributed = tf.distribute.has_strategy()

    def compute_outputs(self, encoded: tf.Tensor) -> tf.Tensor:
        """Maps the encoded `(batch, features)` matrix to `(batch, units)`."""
        raise NotImplementedError

    @tf.autograph.experimental.do_not_convert
    def __call__(self, inputs: Table, *args: object, **kwargs: Any) -> tf.Tensor:
        if not any(map(keras.backend.is_keras_tensor, keras.tree.flatten(inputs))):
            check_process()
            inputs = self.encoder.pack(inputs)
        return super().__call__(inputs, *args, **kwargs)

    def call(self, inputs: Table) -> tf.Tensor:
        """Returns the `(batch, units)` outputs for a table."""
        encoded = self.encoder.encode(inputs)
        if not ON_TENSORFLOW or not tf.executing_eagerly():
            return self.compute_outputs(encoded)
        return self._graphs.eager(*tf.nest.flatten(encoded, expand_composites=True))

    def compute_output_spec(self, inputs: Nested[keras.KerasTensor]) -> keras.KerasTensor:
        """Returns the symbolic output."""
        rows = keras.tree.flatten(inputs)[0].shape[0]
        return keras.KerasTensor((rows, self.units), self.compute_dtype)

    def compile(self, *args: object, **kwargs: Any) -> None:
        """As `keras.Model.compile`, but XLA and many steps a call are on by default."""
        given = inspect.signature(super().compile).bind(*args, **kwargs).arguments
        if not self._is_loading:  # A stored model opens whatever its loss.
            _logits.check_loss(self, given.get("loss"))
        graphs = _Graphs(self, given.get("jit_compile", "auto"))
        given["steps_per_execution"] = given.get("steps_per_execution") or 1
        if ON_TENSORFLOW:  # Keras would compile the string look-ups too.
            given["jit_compile"] = False
        super().compile(**given)
        self._graphs = graphs

    def get_compile_config(self) -> dict[str, object]:
        """Returns the arguments of `compile`, as the caller gave them."""
        config = super().get_compile_config()
        return config and config | {"jit_compile": self._graphs.jit_compile}

    def compile_from_config(self, config: Mapping[str, object]) -> None:
        """Compiles a loaded model, with an optimizer that is ready for its stored state."""
        self._is_loading = True
        self.compile(**keras.saving.deserialize_keras_object(config))
        self._is_loading = False
        if self.optimizer is not None:
            self.optimizer.build(self.trainable_variables)

    def fit(self, *args: object, **kwargs: Any) -> keras.callbacks.History:
        """As `keras.Model.fit`. `x` is a table or a dataset of batched tables."""
        given = inspect.signature(super().fit).bind(*args, **kwargs).arguments
        given |= self._encoded("fit", given)
        given["class_weight"] = trainer.check_class_weights("fit", given.get("class_weight"))
        held_out = given.get("validation_data")
        if isinstance(held_out, list | tuple) and len(held_out) in (2, 3):
            given["validation_data"] = self._arrays("validation_data", *held_out)
        elif _is_table(held_out):
            allowed = "(x, y), (x, y, sample_weight) or a dataset"
            raise invalid("validation_data", "fit", allowed, held_out)
        else:
            given["validation_data"] = self._for_keras(held_out)
        fit = self._graphs.loop.fit if self._has_own_loop() and _suits_loop(given) else super().fit
        with _clear_label_errors():
            history = fit(**given)
        self._restore_rules()
        return history

    def evaluate(self, *args: object, **kwargs: Any) -> Results:
        """As `keras.Model.evaluate`. `x` is a table or a dataset of batched tables."""
        given = inspect.signature(super().evaluate).bind(*args, **kwargs).arguments
        given |= self._encoded("evaluate", given)
        others = given.pop("kwargs", {})  # Keras's own `fit` passes some.
        if not others and self._has_own_loop() and _suits_loop(given):
            return self._graphs.loop.evaluate(**given)
        with _clear_label_errors():
            return super().evaluate(**given, **others)

    def train_on_batch(
        self,
        x: Table,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        class_weight: Mapping[int, float] | None = None,
        return_dict: bool = False,
    ) -> Results:
        """As `keras.Model.train_on_batch`, for a table."""
        arrays = self._arrays("train_on_batch", x, y, sample_weight)
        class_weight = trainer.check_class_weights("train_on_batch", class_weight)
        arrays = trainer.with_class_weights(arrays, class_weight)
        if not self._has_own_loop():
            return super().train_on_batch(*arrays, return_dict=return_dict)
        return self._graphs.loop.on_batch("train", arrays, return_dict)

    def test_on_batch(
        self,
        x: Table,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        return_dict: bool = False,
    ) -> Results:
        """As `keras.Model.test_on_batch`, for a table."""
        arrays = self._arrays("test_on_batch", x, y, sample_weight)
        if not self._has_own_loop():
            return super().test_on_batch(*arrays, return_dict=return_dict)
        return self._graphs.loop.on_batch("test", arrays, return_dict)

    def predict(
        self,
        x: Table | tf.data.Dataset,
        batch_size: int | None = None,
        verbose: int | str = "auto",
        steps: int | None = None,
        callbacks: trainer.Callbacks = None,
    ) -> np.ndarray:
        """As `keras.Model.predict`. For a table, the model picks the batch size that is fastest."""
        check_process()
        is_plain = self._inherits("__call__", "call", "predict_step")
        is_free = is_plain and not (steps or callbacks or self._is_distributed)
        if is_free and self._uses_xla() and (_is_table(x) or isinstance(x, tf.data.Dataset)):
            return self._predict_compiled(x, verbose != 0)
        if not _is_table(x):
            batches = self._for_keras(x, labelled=False)
            return super().predict(batches, batch_size, verbose, steps, callbacks)
        packed = self.encoder.pack(x)
        if not is_free or not ON_TENSORFLOW:
            size = batch_size or (_MAX_BLOCK if is_free else None)
            return super().predict(packed, size, verbose, steps, callbacks)
        ((key, rows),) = packed.items()
        starts = range(0, max(1, rows.shape[0]), size := batch_size or _MAX_BLOCK)
        return np.concatenate([self({key: rows[start : start + size]}) for start in starts])

    def predict_on_batch(self, x: Table) -> np.ndarray:
        """As `keras.Model.predict_on_batch`, for a table."""
        return self.predict(x, verbose=0)

    def save(self, filepath: str | os.PathLike[str], *args: object, **kwargs: Any) -> None:
        """As `keras.Model.save`. If it fails, a file that was there stays as it was."""
        self._write(super().save, filepath, *args, **kwargs)

    def save_weights(self, filepath: str | os.PathLike[str], *args: object, **kwargs: Any) -> None:
        """As `keras.Model.save_weights`. If it fails, a file that was there stays as it was."""
        self._write(super().save_weights, filepath, *args, **kwargs)

    def load_weights(
        self, filepath: str | os.PathLike[str], skip_mismatch: bool = False, **kwargs: object
    ) -> None:
        """As `keras.Model.load_weights`. If it fails, the model stays as it was."""
        variables = [*self.variables, *getattr(getattr(self, "optimizer", None), "variables", ())]
        values = [np.array(variable.numpy()) for variable in variables]
        try:
            super().load_weights(filepath, skip_mismatch, **kwargs)
        except BaseException:
            for variable, value in zip(variables, values, strict=True):
                variable.assign(value)
            raise

    @tf.autograph.experimental.do_not_convert
    def train_step(self, *arguments: NestedTensors) -> Logs:
        """Encodes and checks a batch, then runs the Keras step."""
        return super().train_step(*arguments[:-1], self._checked(arguments[-1]))

    @tf.autograph.experimental.do_not_convert
    def test_step(self, *arguments: NestedTensors) -> Logs:
        """Encodes and checks a batch, then runs the Keras step."""
        return super().test_step(*arguments[:-1], self._checked(arguments[-1]))

    def _uses_xla(self) -> bool:
        distributed = self._is_distributed or tf.distribute.has_strategy()
        wanted = ON_TENSORFLOW and self._graphs.jit_compile and self.supports_jit
        return bool(wanted) and not self.run_eagerly and not distributed

    def _has_own_loop(self) -> bool:
        # A subclass's own step may return logs, which the compiled loop would drop.
        return self.compiled and self._inherits("train_step", "test_step") and self._uses_xla()

    def _inherits(self, *methods: str) -> bool:
        """Whether a user's subclass leaves these methods as they are."""
        modules = (getattr(type(self), method).__module__ for method in methods)
        return all(module.startswith(("tf_energy.", "keras.")) for module in modules)

    def _predict_compiled(self, x: Table | tf.data.Dataset, progress: bool) -> np.ndarray:
        block = min(1 << max(1, _NUMBERS_PER_BLOCK // self.row_cost).bit_length() - 1, _MAX_BLOCK)
        predictor, rows = self._graphs.predictor, None

        def run(part: np.ndarray, _: int) -> np.ndarray:
            return predictor(part.T).numpy()

        if _is_table(x):
            matrix = np.asarray(self.encoder.encode(x))
            if (rows := len(matrix)) <= block:
                return map_blocks(run, matrix, block, block)
            matrices = iter(np.split(matrix, range(16 * block, rows, 16 * block)))
        else:
            tables = (each.table for each in self._graphs.reader(x, 4 * block) if each.starts_table)
            matrices = map(np.asarray, tables)
        outputs = [np.zeros((0, self.units), self.dtype)]
        with progress_bar("predict", rows, progress, "row") as bar:
            for matrix in matrices:
                outputs.append(map_blocks(run, matrix, block, block))
                bar.update(len(matrix))
        return np.concatenate(outputs)

    def _encoded(self, owner: str, given: Mapping[str, np.ndarray]) -> dict[str, object]:
        """What takes the place of the data among a Keras method's arguments."""
        check_process()
        if not _is_table(given.get("x")):
            return {"x": self._for_keras(given.get("x"))}
        arrays = self._arrays(owner, given["x"], given.get("y"), given.get("sample_weight"))
        return dict(zip(("x", "y", "sample_weight"), arrays, strict=False))

    def _arrays(
        self, owner: str, x: Table, y: ArrayLike | None = None, weights: ArrayLike | None = None
    ) -> EncodedRows:
        """Encodes a table once, and checks its labels before any weight changes."""
        if y is None:
            raise invalid("y", owner, "the labels of the table", y)
        targets = [check_finite("y", f"{owner} (the labels)", y)]
        if weights is not None:
            targets.append(check_finite("sample_weight", owner, weights))
        arrays = self.encoder.pack(x), *(target.astype(self.dtype) for target in targets)
        trainer.count_rows(owner, arrays)
        trainer.check_targets(getattr(self, "loss", None), *targets)
        return arrays

    def _for_keras(self, x: object, labelled: bool = True) -> object:
        """Encodes what Keras cannot read: a `PyDataset`'s tables, and text on other back ends."""
        if isinstance(x, keras.utils.PyDataset):
            check = functools.partial(trainer.check_targets, getattr(self, "loss", None))
            return _EncodedPyDataset(x, self.encoder, check if labelled else None)
        if ON_TENSORFLOW or not isinstance(x, tf.data.Dataset):
            return x
        return x.map(lambda *batch: self._checked(batch if labelled else batch[:1], True))

    def _checked(self, batch: NestedTensors, is_tensorflow: bool = ON_TENSORFLOW) -> NestedTensors:
        x, *targets = keras.utils.unpack_x_y_sample_weight(batch)
        if is_packed(x) or not is_tensorflow:  # Whatever packed it has checked its labels.
            return batch
        with tf.control_dependencies(trainer.assert_targets(getattr(self, "loss", None), *targets)):
            x = tf.nest.map_structure(tf.identity, self.encoder.pack(x))
        return keras.utils.pack_x_y_sample_weight(x, *targets)

    def _restore_rules(self) -> None:
        """An optimizer's averages, and Keras's way of swapping them in, are off by rounding."""
        optimizer = getattr(self, "optimizer", None)
        if getattr(getattr(optimizer, "inner_optimizer", optimizer), "use_ema", False):
            apply_constraints(self.trainable_variables)

    def _write(
        self,
        write: Callable[..., None],
        filepath: str | os.PathLike[str],
        overwrite: object = True,
        *args: object,
        **kwargs: Any,
    ) -> None:
        self._restore_rules()
        is_one_file = not (args or kwargs.get("max_shard_size") or kwargs.get("zipped") is False)
        is_one_file &= os.fspath(filepath).endswith((".keras", ".h5", ".hdf5"))
        # Keras asks before it replaces a file without `overwrite`, and handles remote paths itself.
        asks = not overwrite and os.path.exists(filepath)
        if not is_one_file or asks or "://" in os.fspath(filepath):
            write(filepath, overwrite, *args, **kwargs)
            return
        with atomic_path(os.path.realpath(filepath)) as partial:
            write(partial, **kwargs)
            self._complete_file(partial)

    def _complete_file(self, path: Path) -> None:
        """Adds what Keras leaves out to a file that is about to take its place."""


@dataclasses.dataclass(eq=False)
class _Graphs:
    """What has been traced since the last `compile`. Keras and checkpoints do not look inside."""

    model: TableModel
    jit_compile: bool | str = "auto"

    @functools.cached_property
    def loop(self) -> CompiledLoop:
        return CompiledLoop(self.model)

    @functools.cached_property
    def eager(self) -> Function[tf.Tensor]:
        """The core as one graph, since eager operations cost more to start than to run."""
        spec, core = self.model.encoder.encoded_spec, self.model.compute_outputs
        return jit(
            lambda *parts: core(tf.nest.pack_sequence_as(spec, parts, expand_composites=True)),
            xla=False,
            any_rows=True,
        )

    @functools.cached_property
    def predictor(self) -> Trace[tf.Tensor]:
        # Tables and the core both hold a feature's values side by side, so they travel that way.
        spec, core = self.model.encoder.encoded_spec, self.model.compute_outputs
        function = jit(lambda columns: core(tf.transpose(columns)), differentiable=False)
        return function.trace(tf.TensorSpec([spec.shape[1], None], spec.dtype))

    @functools.cached_property
    def reader(self) -> DatasetReader:
        encode = self.model.encoder.encode
        return DatasetReader(lambda batch: encode(keras.utils.unpack_x_y_sample_weight(batch)[0]))


class _EncodedPyDataset(keras.utils.PyDataset):
    def __init__(
        self, source: keras.utils.PyDataset, encoder: Encoder, check: Callable[..., None] | None
    ) -> None:
        super().__init__(source.workers, source.use_multiprocessing, source.max_queue_size)
        self._source, self._encoder, self._check = source, encoder, check
        self.on_epoch_begin, self.on_epoch_end = source.on_epoch_begin, source.on_epoch_end

    @property
    def num_batches(self) -> int | None:
        return self._source.num_batches

    def __getitem__(self, index: int) -> NestedTensors:
        batch = self._source[index]
        x, *targets = batch if isinstance(batch, tuple | list) else [batch]
        targets = keras.tree.map_structure(np.asarray, [t for t in targets if t is not None])
        if self._check and targets:
            self._check(*targets)
        return self._encoder.pack(x), *targets


def _is_table(x: object) -> bool:
    return isinstance(x, tf.Tensor) or is_table(x)


def _suits_loop(given: Mapping[str, object]) -> bool:
    """Whether `x` is a table, or gives batches without an argument that Keras refuses for those."""
    is_alone = given.get("y") is None and given.get("sample_weight") is None
    is_stream = isinstance(given["x"], tf.data.Dataset | Iterator)
    return is_packed(given["x"]) or (is_stream and is_alone and not given.get("validation_split"))


@contextlib.contextmanager
def _clear_label_errors() -> Iterator[None]:
    try:
        yield
    except tf.errors.InvalidArgumentError as error:
        for message in (trainer.BAD_LABELS, trainer.BAD_CLASSES):
            if message in error.message:
                raise ValueError(message) from None
        raise
