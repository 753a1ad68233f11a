"""What all estimators share: `train`, `evaluate`, `predict`, export, and resuming."""

from __future__ import annotations

import abc
import dataclasses
import itertools
import math
import os
import random
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, Self

import keras
import numpy as np
import tensorflow as tf

from tf_energy import serving
from tf_energy._checks import check_limit, check_list, check_number, invalid
from tf_energy._files import local_folder
from tf_energy._progress import progress_bar
from tf_energy._runtime import check_process, require_tensorflow
from tf_energy._runtime.distribution import Distribution, check_role
from tf_energy._runtime.records import State
from tf_energy._runtime.steps import uninterrupted
from tf_energy.estimator import checkpoints, features, inputs
from tf_energy.estimator.evaluation import MetricFunction, Metrics, Outputs
from tf_energy.estimator.heads import Head, PredictionKey, with_head
from tf_energy.estimator.hooks import Hook, HookRunner, RunContext
from tf_energy.estimator.inputs import Examples, Features, Input
from tf_energy.estimator.streams import InputPosition, Stream
from tf_energy.estimator.summaries import Summary, folder_name


@dataclasses.dataclass(frozen=True)
class RunConfig:
    """Options that all estimators share.

    Attributes:
        model_dir: The local folder for the checkpoint and TensorBoard summaries. `None` keeps
            nothing on disk.
        tf_random_seed: Seeds the weights and dropout of whatever the estimator builds.
        save_summary_steps: The least number of steps between summaries; `None` for none.
        save_checkpoints_steps: Steps between checkpoints.
        save_checkpoints_secs: The longest time between checkpoints. One is also written at the
            end of `train` and of each AdaNet iteration.
        train_distribute: The `tf.distribute` strategy. By default the one in scope when the
            estimator is made, else the workers that `TF_CONFIG` lists, else none.
        jit_compile: Whether XLA compiles the steps. Those that it cannot run as a plain graph.
            `"auto"` compiles, except in AdaNet iterations that are too short to repay it.
        progress: Whether to show a progress bar once a job has taken a second.

    >>> config = RunConfig(model_dir="runs/first", save_checkpoints_steps=1000)
    >>> config.save_checkpoints_secs
    60
    """

    model_dir: str | os.PathLike[str] | None = None
    tf_random_seed: int | None = None
    save_summary_steps: int | None = 100
    save_checkpoints_steps: int | None = None
    save_checkpoints_secs: float | None = 60
    train_distribute: tf.distribute.Strategy | None = None
    jit_compile: bool | Literal["auto"] = "auto"
    progress: bool = True

    def __post_init__(self) -> None:
        if self.jit_compile not in (True, False, "auto"):
            raise invalid("jit_compile", "RunConfig", "True, False or 'auto'", self.jit_compile)
        check_limit("tf_random_seed", "RunConfig", self.tf_random_seed, 0)
        check_limit("save_summary_steps", "RunConfig", self.save_summary_steps, 0)
        check_limit("save_checkpoints_steps", "RunConfig", self.save_checkpoints_steps)
        if self.save_checkpoints_secs is not None:
            check_number("save_checkpoints_secs", "RunConfig", self.save_checkpoints_secs, 0)


class NotTrainedError(ValueError):
    """Raised when an estimator is asked for its model before it has trained.

    >>> import keras
    >>> from tf_energy import estimator
    >>> estimator.Estimator(keras.Sequential(), estimator.RegressionHead()).model
    Traceback (most recent call last):
    tf_energy.estimator.base.NotTrainedError: The estimator has no model yet: ...
    """

    def __init__(self) -> None:
        super().__init__(
            "The estimator has no model yet: call `train` first, or give it the `model_dir` of "
            "an earlier run."
        )


class DivergedError(FloatingPointError):
    """Raised when the training loss becomes NaN or infinite.

    The estimator keeps its last healthy model, so it can still be evaluated and exported.
    """

    def __init__(self, what: str, kept: str) -> None:
        advice = "Lower the learning rate, scale the features, and check them for NaN."
        super().__init__(f"{what} diverged: the loss is NaN or infinite. {advice} {kept}".strip())


@dataclasses.dataclass
class Training:
    """One `train` call in progress.

    Attributes:
        stream: Its input.
        hooks: Its hooks.
        first_step: The global step at which it began, before any crash.
        last_step: The global step at which it ends, if it has a limit.
        is_resumed: Whether it continues an interrupted call.
    """

    stream: Stream
    hooks: Sequence[Hook]
    first_step: int
    last_step: int | None
    is_resumed: bool


class BaseEstimator(abc.ABC):
    """A model with a head, trained by the one loop.

    Args:
        head: The task.
        model_dir: Overrides `config.model_dir`.
        config: How to run.
        seed: Overrides `config.tf_random_seed`.
        metric_fn: Takes any of `features`, `labels` and `predictions`, and returns further
            metrics by name: Keras metrics updated on those rows, or values to average.
    """

    # How many training rows `Stream.sample` should hold.
    _sample_rows = 1

    def __init__(
        self,
        head: Head,
        model_dir: str | os.PathLike[str] | None,
        config: RunConfig | None,
        seed: int | None,
        metric_fn: MetricFunction | None = None,
    ) -> None:
        owner = type(self).__name__
        require_tensorflow(owner)
        if not isinstance(head, Head):
            raise invalid("head", owner, "a head from `tf_energy.estimator`", head)
        if not isinstance(config, RunConfig | None):
            raise invalid("config", owner, "a `tf_energy.estimator.RunConfig`", config)
        config = config or RunConfig()
        folder = config.model_dir if model_dir is None else model_dir
        seed = config.tf_random_seed if seed is None else seed
        self.config = dataclasses.replace(config, model_dir=folder, tf_random_seed=seed)
        self.head = head
        self._folder = (
            None if folder is None else local_folder("model_dir", owner, folder).absolute()
        )
        self._distribution = Distribution.resolve(self.config.train_distribute, trains=False)
        self._metric_fn = metric_fn
        self._seed = random.getrandbits(31) if seed is None else int(seed)
        self._schema: features.Schema | None = None
        self._is_open = False
        self._checksums: list[int] | None = None
        self._unfinished: State | None = None
        self._position = InputPosition(self._distribution, self._sample_rows)
        self._saved_at = time.monotonic()

    @property
    def model_dir(self) -> str | None:
        """The folder that holds the checkpoint, if any."""
        return None if self._folder is None else str(self._folder)

    @property
    def global_step(self) -> int:
        """The number of training steps so far."""
        self._open()
        return self._steps_taken()

    @property
    def model(self) -> keras.Model:
        """The trained Keras model, from features to logits."""
        self._open()
        return self._model()

    def train(
        self,
        input_fn: Input,
        hooks: Iterable[Hook] | None = None,
        steps: int | None = None,
        max_steps: int | None = None,
    ) -> Self:
        """Trains until a step limit, the end of the input, or a hook stops it.

        After a crash, the same call resumes from the checkpoint in `model_dir`. Ctrl-C writes one.

        Args:
            input_fn: Batches of `(features, labels)` or `(features, labels, weights)`.
            hooks: `Hook`s, such as `EarlyStopping`.
            steps: How many more steps to take.
            max_steps: The global step at which to stop. Give at most one of the two.

        Returns:
            The estimator itself.
        """
        if steps is not None and max_steps is not None:
            raise invalid("max_steps", "train", "None when `steps` is given", max_steps)
        request = [
            check_limit("steps", "train", steps),
            check_limit("max_steps", "train", max_steps),
        ]
        hooks = check_list("hooks", "train", hooks)
        check_role()
        first_step = self._saved_step = self.global_step
        resumed = self._unfinished is not None and self._unfinished["request"] == request
        if resumed and self._unfinished:
            first_step = self._unfinished["first_step"]
        last_step = max_steps if steps is None else first_step + steps
        if not resumed and self._is_done(last_step):
            return self
        self._distribution.on_chief(
            lambda: checkpoints.check_unchanged(self._folder, self._checksums)
        )
        self._before_reading(input_fn, resumed, steps or max_steps, hooks)
        stream = self._position.open(input_fn, resumed)
        training = Training(stream, hooks, first_step, last_step, resumed)
        if stream.is_endless and last_step is None and not self._ends_by_itself(training):
            raise inputs.endless_error("train", ", or set a limit such as `max_steps`")
        self._position.stream = stream
        self._unfinished = {"request": request, "first_step": first_step}
        total = self._expected_steps(training)
        with progress_bar("train", total, self._shows_progress) as self._bar:
            self._bar.update(self._steps_taken() - first_step)
            try:
                self._train(training)
            except KeyboardInterrupt:
                if self._steps_taken() > self._saved_step:
                    self._save()
                raise
        self._unfinished = None
        self._save()
        self._distribution.gather(None)  # No worker leaves before the checkpoint is written.
        return self

    def evaluate(
        self,
        input_fn: Input,
        steps: int | None = None,
        name: str | None = None,
        *,
        hooks: Iterable[Hook] | None = None,
    ) -> Metrics:
        """Measures the model on one pass of `input_fn`, or on its first `steps` batches.

        Args:
            input_fn: Batches as for `train`.
            steps: Needed if the input never ends.
            name: Keeps this evaluation's summaries apart from others, in `eval_<name>`.
            hooks: `Hook`s, for which each block of rows is a step.

        Returns:
            The head's metrics, those of `metric_fn`, and `global_step`, by name.
        """
        blocks = inputs.read_blocks(input_fn, "evaluate", steps, self._distribution)
        blocks = self._watched(blocks, hooks, self.model)
        results = self._evaluate(self._with_progress("evaluate", blocks))
        summary = self._summary(f"eval_{name}" if name else "eval")
        summary.write(self._steps_taken(), results)
        summary.close()
        return results | {"global_step": self._steps_taken()}

    def predict(
        self,
        input_fn: Input,
        predict_keys: Sequence[PredictionKey] | None = None,
        yield_single_examples: bool = True,
        *,
        hooks: Iterable[Hook] | None = None,
    ) -> Iterator[dict[PredictionKey, np.ndarray]]:
        """Yields a dict of predictions for each row, in order.

        Args:
            input_fn: Batches of features. Labels are ignored.
            predict_keys: The predictions to keep; by default all.
            yield_single_examples: If false, each dict holds `(rows, ...)` arrays for many rows.
            hooks: `Hook`s, for which each block of rows is a step.

        Returns:
            An iterator of dicts from the names of the head's predictions to NumPy arrays.
        """
        blocks = inputs.read_blocks(input_fn, "predict", needs_end=False)
        blocks = self._watched(blocks, hooks, self.model)
        wanted = [predict_keys] if isinstance(predict_keys, str) else predict_keys

        def generate() -> Iterator[dict[PredictionKey, np.ndarray]]:
            for table in blocks:
                found = self._outputs(table.features).predictions(self.head)
                if any(key not in found for key in wanted or ()):
                    raise invalid("predict_keys", "predict", f"among {list(found)}", predict_keys)
                block = {key: np.asarray(found[key]) for key in wanted or found}
                if yield_single_examples:
                    rows = zip(*block.values(), strict=True)
                    yield from map(dict, map(zip, itertools.repeat(tuple(block)), rows))
                else:
                    yield block

        return generate()

    def export_saved_model(
        self,
        base_dir: str | os.PathLike[str] | None = None,
        *,
        export_dir_base: str | os.PathLike[str] | None = None,
    ) -> str:
        """Writes the next version for TensorFlow Serving. Among workers, only the chief writes.

        Args:
            base_dir: The folder of versions.
            export_dir_base: The same, under `tf.estimator`'s name. Give one of the two.

        Returns:
            The folder of the new version.
        """
        folder = base_dir or export_dir_base
        if folder is None or (base_dir and export_dir_base):
            given = [base_dir, export_dir_base]
            raise invalid("base_dir", "export_saved_model", "given once", given)
        self._open()
        return self._distribution.on_chief(lambda: serving.export(self, folder))

    def serving_spec(self) -> serving.ServingSpec:
        """Tells `tf_energy.export` to serve the head's predictions from raw features."""
        model = self.model
        spec, layout = self._logits_spec()

        def predictions(outputs: dict[str, tf.Tensor]) -> dict[PredictionKey, tf.Tensor]:
            logits, extras = tf.nest.pack_sequence_as(layout, list(outputs.values()))
            return Outputs(self.head.logits_from(model, logits), extras).predictions(self.head)

        return with_head(spec, self.head, predictions)

    @abc.abstractmethod
    def _steps_taken(self) -> int:
        """The global step."""

    @abc.abstractmethod
    def _model(self) -> keras.Model:
        """The model, or `NotTrainedError`."""

    @abc.abstractmethod
    def _outputs(self, features: Features) -> Outputs:
        """Runs the model on raw features, in inference mode."""

    @abc.abstractmethod
    def _evaluate(self, tables: Iterable[Examples]) -> Metrics:
        """The results of `evaluate`, but for the global step."""

    @abc.abstractmethod
    def _logits_spec(self) -> tuple[serving.ServingSpec, object]:
        """A spec whose outputs, in order, fill the returned `(logits, extras)` structure."""

    @abc.abstractmethod
    def _train(self, training: Training) -> None:
        """Trains, passing `_report` to the loop."""

    @abc.abstractmethod
    def _get_state(self) -> State:
        """The subclass's part of a checkpoint."""

    @abc.abstractmethod
    def _set_state(self, state: State) -> None:
        """Rebuilds the model from `_get_state`, or raises `DifferentModelError`."""

    @abc.abstractmethod
    def _describe(self) -> State:
        """What, besides the head, a checkpoint must agree on before anything is built."""

    def _before_reading(  # noqa: B027
        self, input_fn: Input, resumed: bool, limit: int | None, hooks: Sequence[Hook]
    ) -> None:
        """Called by `train`, with its step limit, just before it opens its input."""

    def _is_done(self, last_step: int | None) -> bool:
        return last_step is not None and self._steps_taken() >= last_step

    def _ends_by_itself(self, training: Training) -> bool:
        return any(hasattr(hook, "after_run") for hook in training.hooks)

    def _expected_steps(self, training: Training) -> int | None:
        if training.last_step is None:
            return training.stream.length
        return training.last_step - training.first_step

    @property
    def _shows_progress(self) -> bool:
        return self.config.progress and self._distribution.is_chief

    def _with_progress(self, title: str, tables: Iterable[Examples]) -> Iterator[Examples]:
        with progress_bar(title, None, self._shows_progress, "row") as bar:
            for table in tables:
                yield table
                bar.update(table.rows)

    def _watched(
        self, tables: Iterable[Examples], hooks: Iterable[Hook] | None, model: keras.Model
    ) -> Iterator[Examples]:
        """Yields the tables if they suit the model, with hooks called around the work on each."""
        runners = [HookRunner(hook) for hook in check_list("hooks", "a run", hooks)]
        variables = model.variables if runners else ()
        context = RunContext(0, self._steps_taken(), 0, math.nan, {}, variables, self.evaluate)
        for runner in runners:
            runner.begin()
        for table in tables:
            features.check_kinds(table.features, self._schema)
            for runner in runners:
                runner.before(context)
            yield table
            context.step += 1
            for runner in runners:
                runner.after(context)
            if context.stop_requested:
                break
        for runner in runners:
            runner.call("end", context)

    def _summary(self, *path: str) -> Summary:
        if self._folder and self._distribution.is_chief and self.config.save_summary_steps:
            return Summary(self._folder.joinpath(*map(folder_name, path)))
        return Summary()

    def _open(self) -> None:
        """Takes up the checkpoint, if there is one. Only the chief needs to see the folder."""
        check_process()
        folder = self._folder
        # Opening is collective, so several workers do it only once.
        may_reopen = self._position.stream is None and self._distribution.workers == 1
        if self._is_open and (self._steps_taken() or not may_reopen):
            return
        checksums = checkpoints.checksums(folder) if self._distribution.is_chief else None
        if self._is_open and checksums == self._checksums:
            return
        self._is_open = False
        state, self._seed = self._distribution.on_chief(
            lambda: (checkpoints.load(folder) if folder else None, self._seed)
        )
        if state is not None:
            checkpoints.check_same("estimator", state["estimator"], self._describe())
            checkpoints.check_same("head", state["head"], self.head.describe())
            self._seed = state["seed"]
            self._set_state(state["state"])
            self._unfinished, self._position.stored = state["unfinished"], state["input"]
        self._is_open, self._checksums = True, checksums

    def _report(self, steps: int) -> None:
        """Shows progress, and writes a checkpoint if one is due."""
        self._bar.update(steps)
        period, seconds = self.config.save_checkpoints_steps, self.config.save_checkpoints_secs
        by_steps = period and self._steps_taken() % period == 0
        by_time = seconds is not None and time.monotonic() - self._saved_at >= seconds
        if steps and (by_steps or by_time):
            self._save()

    def _save(self) -> None:
        if self._folder is not None and self._distribution.is_chief:
            state = {
                "estimator": self._describe(),
                "head": self.head.describe(),
                "seed": self._seed,
                "unfinished": self._unfinished,
                "input": self._position.get_state(),
                "state": self._get_state(),
            }
            with uninterrupted():
                self._checksums = checkpoints.save(self._folder, state, self._checksums)
        self._saved_at, self._saved_step = time.monotonic(), self._steps_taken()
