"""The training loop: feeds a program, runs its hooks, and can stop and resume at any call."""

from __future__ import annotations

import dataclasses
import enum
import math
import time
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Protocol

import numpy as np
import tensorflow as tf

from tf_energy._runtime.batches import Batches
from tf_energy._runtime.compiler import NestedTensors
from tf_energy._runtime.distribution import Distribution
from tf_energy._runtime.padding import concatenate, pad_rows
from tf_energy._runtime.records import State
from tf_energy._runtime.steps import (
    ALWAYS_REPAYS,
    MAX_STEPS_PER_CALL,
    ReplicaBatch,
    Steps,
    uninterrupted,
)
from tf_energy.estimator import checkpoints, graphs, inputs
from tf_energy.estimator.base import RunConfig
from tf_energy.estimator.evaluation import Metrics
from tf_energy.estimator.heads import Head
from tf_energy.estimator.hooks import Hook, HookRunner, RunContext
from tf_energy.estimator.inputs import Examples, Features, Symbolic, Variable
from tf_energy.estimator.streams import Stream
from tf_energy.estimator.summaries import Summary
from tf_energy.estimator.train_ops import Batch, Minimize, TrainOpSpec

MAIN_STREAM = ""

# XLA compiles once for each shape of batch. Beyond this many shapes, a plain graph is quicker.
_MAX_COMPILED_SHAPES = 6
# Progress, checkpoints and Ctrl-C get their turn about this often.
_SECONDS_PER_CALL = 0.5
# When steps are quick, summaries are thinned out to take this share of the time.
_SUMMARY_SHARE = 0.02


@dataclasses.dataclass(eq=False)
class TrainingTask:
    """One thing that trains, and can be stopped, by itself.

    Attributes:
        name: Unique in its program.
        spec: Its train op and hooks.
        variables: Its model's variables, trainable or not.
        summary: Where its loss is written.
        leads: Whether the run goes on for its sake.
        competes: Whether it may be the model that the run yields.
        stream: The name of the stream that it trains on.
    """

    name: str
    spec: TrainOpSpec
    variables: Sequence[Variable]
    summary: Summary
    leads: bool = True
    competes: bool = True
    stream: str = MAIN_STREAM


class Program(Protocol):
    """Tasks that train side by side.

    Attributes:
        counter: The int64 number of steps taken, for train ops to read.
        constants: Model variables that steps may read but never train.
        features: The symbolic features, if summaries may be computed from them.
    """

    head: Head
    tasks: Sequence[TrainingTask]
    counter: tf.Variable
    constants: Sequence[Variable]
    features: Symbolic

    def preprocess(self, features: Features) -> NestedTensors:
        """Maps raw features to the tensors that `step` reads, row by row and outside XLA."""

    def step(self, batches: Mapping[str, Batch], active: Collection[str]) -> Sequence[tf.Tensor]:
        """Trains the `active` tasks on one batch, and returns the loss of every task."""

    def evaluate(
        self, tables: Iterable[Examples], distribution: Distribution, task: str | None
    ) -> Metrics:
        """Returns the metrics of one task, or of the best one that competes."""


class Ending(enum.StrEnum):
    """Why a task or a run ended."""

    LIMIT = "limit"
    INPUT = "input"
    HOOK = "hook"
    SEARCH = "search"
    DIVERGED = "diverged"


@dataclasses.dataclass
class Run:
    """One stretch of training.

    Attributes:
        streams: The input, by the names that tasks use.
        hooks: The hooks of the whole run.
        until: The loop's step at which to stop, if any.
        input_start: The loop's step from which one pass of input is counted.
        global_offset: The global step less the loop's step.
        report: Called with the number of new steps whenever the state is fit for a checkpoint.
        iteration: The AdaNet iteration.
    """

    streams: Mapping[str, Stream]
    hooks: Sequence[Hook]
    until: int | None
    input_start: int
    global_offset: int
    report: Callable[[int], None]
    iteration: int = 0


class Loop:
    """Trains a program. How its steps are grouped into calls never changes the result.

    Args:
        program: What to train.
        config: How to run.
        distribution: Where to run.
        max_steps: The most steps that it will ever take; 0 if unknown. A few may not repay XLA.

    Attributes:
        step: Steps taken.
        ended: Task name to why it no longer trains.
        recent: Task name to its mean loss over the latest call.
    """

    def __init__(
        self,
        program: Program,
        config: RunConfig,
        distribution: Distribution,
        max_steps: int = 0,
    ) -> None:
        self.program, self._config, self._distribution = program, config, distribution
        self._tasks = {task.name: task for task in program.tasks}
        self.step = 0
        self.ended: dict[str, str] = {}
        self.recent = dict.fromkeys(self._tasks, math.nan)
        self._ending: str | None = None
        self._loss_totals = np.zeros(len(self._tasks))
        is_one_cpu = distribution.replicas == 1 and not tf.config.get_visible_devices("GPU")
        may_skip_xla = config.jit_compile == "auto" and is_one_cpu
        # If not 0, the first call decides whether XLA pays over so many steps.
        self._few_steps = max_steps if may_skip_xla and 0 < max_steps < ALWAYS_REPAYS else 0
        self._xla = bool(config.jit_compile) and not self._few_steps
        self._compiled_shapes: list[str] = []
        self._traces: dict[Hashable, Steps] = {}
        self._prepared: dict[str, tuple[Examples, NestedTensors]] = {}
        self._hooks: list[HookRunner] = []
        self._hook_states: list[list] = []
        self._steps_per_call = 16
        self._summarized, self._next_summary_at = 0, 0.0
        self._slots = checkpoints.Slots()

    @property
    def has_diverged(self) -> bool:
        """Whether no task that competes has a finite loss any more."""
        return self._ending == Ending.DIVERGED

    def get_state(self) -> State:
        """Returns all that a later `run` depends on, except the input's position."""
        return {
            "step": self.step,
            "ended": dict(self.ended),
            "ending": self._ending,
            "recent": dict(self.recent),
            "loss_totals": self._loss_totals,
            "compiled_shapes": list(self._compiled_shapes),
            "weights": [checkpoints.values_of(task.variables) for task in self._tasks.values()],
            **self._slots.get_state(),
            "hooks": [hook.get_state() for hook in self._hooks] or self._hook_states,
        }

    def set_state(self, state: State) -> None:
        """Continues from `get_state`."""
        for task, values in zip(self._tasks.values(), state["weights"], strict=True):
            checkpoints.assign(f"the weights of {task.name}", task.variables, values)
        self.step = self._summarized = state["step"]
        self.program.counter.assign(self.step)
        self.ended, self._ending = dict(state["ended"]), state["ending"]
        self.recent, self._loss_totals = dict(state["recent"]), state["loss_totals"]
        self._compiled_shapes = list(state["compiled_shapes"])
        self._hooks, self._hook_states = [], state["hooks"]
        self._slots.set_state(state)

    def restart(self) -> None:
        """Lets a run that has ended go on, with hooks that start afresh."""
        self.ended, self._ending, self._hook_states = {}, None, []

    def run(self, run: Run) -> Ending:
        """Trains until the step limit, the end of the input, a hook or divergence stops it."""
        try:
            self._begin(run)
            while self._ending is None and (run.until is None or self.step < run.until):
                run.report(self._call(run))
            if not self.has_diverged:
                self._end(run)
            return Ending(self._ending or Ending.LIMIT)
        finally:
            self._hook_states = [hook.get_state() for hook in self._hooks]
            self._hooks, self._prepared = [], {}
            for task in self._tasks.values():
                task.summary.close()

    def _begin(self, run: Run) -> None:
        hooks, is_chief = [HookRunner(hook) for hook in run.hooks], self._distribution.is_chief
        for name, task in self._tasks.items():
            hooks += [HookRunner(hook, name) for hook in task.spec.hooks or ()]
            hooks += [
                HookRunner(hook, name, True, is_chief) for hook in task.spec.chief_hooks or ()
            ]
        if run.until is None and not hooks and all(s.is_endless for s in run.streams.values()):
            raise inputs.endless_error("train", ", or set `max_iteration_steps`")
        resumes = [hook.name for hook in hooks] == [state[0] for state in self._hook_states]
        for index, hook in enumerate(hooks):
            hook.begin()
            hook.mark = self.step, self._loss_totals
            if resumes:
                _, hook.mark, state = self._hook_states[index]
                if state is not None:
                    hook.call("set_state", state)
        self._hooks = hooks
        self._distribution.synchronize(self._variables(None))

    def _end(self, run: Run) -> None:
        if self.step and self._slots.variables is None:
            # It was resumed after its last step, so no call has restored its moving averages.
            sample = run.streams[MAIN_STREAM].sample[0]
            table = self._prepare(MAIN_STREAM, sample, sample.rows)
            self._find_slots({MAIN_STREAM: table}, None, run)
        with self._distribution.scope():
            for task in self._tasks.values():
                if self.step and isinstance(task.spec.train_op, Minimize):
                    task.spec.train_op.finish()
        for hook in self._hooks:
            hook.call("end", self._context(hook, run))
        # Batch statistics differ between replicas, and a chief's hook may have changed weights.
        self._distribution.synchronize(self._variables(None))
        self._summarize(run)

    def _call(self, run: Run) -> int:
        """Makes one call into the compiled steps, with the hooks around it. Returns its steps."""
        batches, count = self._next_batches(run)
        if self._ending is not None:
            return 0
        watching = [hook for hook in self._hooks if hook.period and hook.task not in self.ended]
        starting = [hook for hook in watching if hook.mark[0] == self.step or hook.lacks_before]
        self._run_hooks(starting, HookRunner.before, run)
        if self._ending is not None:
            return 0
        self._train(batches, count, run)
        diverged = [name for name, loss in self.recent.items() if not math.isfinite(loss)]
        self._stop(dict.fromkeys(diverged, Ending.DIVERGED))
        if self._ending is None:
            due = [h for h in watching if self.step % h.period == 0 and h.task not in self.ended]
            self._run_hooks(due, HookRunner.after, run)
            for hook in due:
                hook.mark = self.step, self._loss_totals
        is_due = self.step - self._summarized >= (self._config.save_summary_steps or math.inf)
        if is_due and (started := time.perf_counter()) >= self._next_summary_at:
            self._summarize(run)
            took = time.perf_counter() - started
            self._next_summary_at = started + min(took / _SUMMARY_SHARE, 1.0)
        return count

    def _next_batches(self, run: Run) -> tuple[dict[str, Batches[Examples]], int]:
        """The batches of each stream that is still needed, and how many steps to run on them."""
        needed = sorted({MAIN_STREAM} | {self._tasks[name].stream for name in self._active()})
        found = {name: run.streams[name].peek(self.step - run.input_start) for name in needed}
        limits = [self._steps_per_call, math.inf if run.until is None else run.until - self.step]
        limits += [h.period - self.step % h.period for h in self._hooks if h.period]
        if period := self._config.save_checkpoints_steps:
            limits.append(period - (self.step + run.global_offset) % period)
        counts = [0 if each is None else min(len(each.indices), *limits) for each in found.values()]
        agreed = dict(zip(needed, np.min(self._distribution.gather(counts), axis=0), strict=True))
        if not agreed[MAIN_STREAM]:
            self._ending = Ending.INPUT
            return {}, 0
        self._stop({n: Ending.INPUT for n in self._active() if not agreed[self._tasks[n].stream]})
        batches = {name: each for name, each in found.items() if each and agreed[name]}
        return batches, int(min(agreed[name] for name in batches))

    def _train(self, batches: Mapping[str, Batches[Examples]], count: int, run: Run) -> None:
        tables = {name: self._prepare(name, b.table, b.capacity) for name, b in batches.items()}
        indices = {name: each.indices[:count] for name, each in batches.items()}
        sizes = {name: rows.shape[1] for name, rows in indices.items()}
        # Where a short batch has come or will come, one trace serves all sizes.
        # Workers must trace alike, though their shards may differ.
        is_even = self._distribution.workers == 1 and all(run.streams[n].is_even for n in batches)
        fixed = sizes if is_even else None
        if self._few_steps:
            # A resumed run must go on as it began, because XLA rounds differently.
            xla = bool(self._compiled_shapes)
            if not self.step:
                plain = self._trace(self._active(), tables, fixed, run)
                xla = plain.repays_compiling(self._few_steps, sizes[MAIN_STREAM])
            self._xla, self._few_steps = xla, 0
        if self._slots.variables is None:
            self._find_slots(tables, fixed, run)
        steps = self._trace(self._active(), tables, fixed, run)
        shapes = (column.shape.as_list() for column in tf.nest.flatten(tables))
        shape = str([list(sizes.values()), *shapes])
        has_room = self._xla and len(self._compiled_shapes) < _MAX_COMPILED_SHAPES
        if has_room and shape not in self._compiled_shapes:
            self._compiled_shapes.append(shape)
        started = time.perf_counter()
        with uninterrupted():  # Ctrl-C must find the weights, the step and the input in agreement.
            losses, _ = steps(tables, indices, shape in self._compiled_shapes)
            self.step += count
            for name in batches:
                run.streams[name].advance(count)
            with np.errstate(invalid="ignore"):
                sums = losses.sum(axis=0, dtype=np.float64)
                self._loss_totals = self._loss_totals + sums
            self.recent = dict(zip(self._tasks, (sums / count).tolist(), strict=True))
        affordable = int(count * _SECONDS_PER_CALL / (time.perf_counter() - started))
        self._steps_per_call = min(max(1, affordable), MAX_STEPS_PER_CALL)

    def _prepare(self, stream: str, table: Examples, capacity: int) -> NestedTensors:
        """A table's preprocessed features and checked targets, made once for all its batches."""
        if stream not in self._prepared or self._prepared[stream][0] is not table:
            targets = self.program.head.targets(table)
            blocks = [self.program.preprocess(block.features) for block in table.blocks()]
            prepared = tf.nest.map_structure(
                lambda column: tf.convert_to_tensor(pad_rows(column, capacity)),
                (concatenate(blocks), targets),
            )
            self._prepared[stream] = table, prepared
        return self._prepared[stream][1]

    def _trace(
        self,
        active: Sequence[str],
        tables: Mapping[str, NestedTensors],
        sizes: Mapping[str, int] | None,
        run: Run,
    ) -> Steps:
        layout = [(column.dtype, *column.shape[1:]) for column in tf.nest.flatten(tables)]
        shards = {name for name in tables if run.streams[name].is_own_shard}
        key = tuple(active), tuple(tables), tuple(layout), frozenset(shards), str(sizes), self._xla
        if key not in self._traces:
            program, ops = self.program, [self._tasks[name].spec.train_op for name in active]

            def step(parts: Mapping[str, ReplicaBatch]) -> Sequence[tf.Tensor]:
                batches = {name: Batch._make([*x, share]) for name, (x, share) in parts.items()}
                return program.step(batches, active)

            self._traces[key] = Steps(
                step,
                tables,
                len(self._tasks),
                counter=program.counter,
                batch_sizes=sizes,
                xla=self._xla,
                distribution=self._distribution,
                own_shards=shards,
                defers=all(isinstance(op, Minimize | None) for op in ops),
            )
        return self._traces[key]

    def _find_slots(
        self, tables: Mapping[str, NestedTensors], sizes: Mapping[str, int] | None, run: Run
    ) -> None:
        """Finds the variables of all train ops, stopped ones too, and restores their values."""
        tables = {name: tables.get(name, tables[MAIN_STREAM]) for name in run.streams}
        sizes = sizes and {name: sizes.get(name, sizes[MAIN_STREAM]) for name in run.streams}
        ops = [task.spec.train_op for task in self._tasks.values()]
        found = [v for op in ops if isinstance(op, Minimize) for v in op.optimizer.variables]
        found += self._trace(list(self._tasks), tables, sizes, run).variables()
        known = [*self._variables(None), *self.program.constants, self.program.counter]
        self._slots.find(found, known)

    def _run_hooks(
        self, hooks: Sequence[HookRunner], method: Callable[..., None], run: Run
    ) -> None:
        if not hooks:
            return
        requests = []
        for hook in hooks:
            method(hook, context := self._context(hook, run))
            if context.stop_requested:
                requests.append((hook.task, context.ends_search))
        requests = [request for own in self._distribution.gather(requests) for request in own]
        self._stop({task: Ending.HOOK for task, _ in requests if task is not None})
        if any(ends_search for _, ends_search in requests):
            self._ending = Ending.SEARCH
        elif any(task is None for task, _ in requests):
            self._ending = Ending.HOOK

    def _context(self, hook: HookRunner, run: Run) -> RunContext:
        losses = self.recent
        if steps := self.step - hook.mark[0]:
            with np.errstate(invalid="ignore"):
                means = (self._loss_totals - hook.mark[1]) / steps
            losses = dict(zip(self._tasks, means.tolist(), strict=True))
        competing = [losses[task.name] for task in self._tasks.values() if task.competes]
        best = min(filter(math.isfinite, competing), default=math.nan)
        distribution = Distribution() if hook.chief_only else self._distribution

        def evaluate(input_fn: inputs.Input, steps: int | None = None) -> Metrics:
            tables = inputs.read_blocks(input_fn, "a hook's evaluation", steps, distribution)
            return self.program.evaluate(tables, distribution, hook.task)

        return RunContext(
            self.step,
            self.step + run.global_offset,
            run.iteration,
            best if hook.task is None else losses[hook.task],
            losses,
            self._variables(hook.task),
            evaluate,
        )

    def _stop(self, reasons: Mapping[str, Ending]) -> None:
        """Stops some tasks, and the run if that leaves it no purpose."""
        if not reasons:
            return
        self.ended |= reasons
        tasks: Iterable[TrainingTask] = self._tasks.values()
        if all(self.ended.get(task.name) == Ending.DIVERGED for task in tasks if task.competes):
            self._ending = Ending.DIVERGED
        elif all(task.name in self.ended for task in tasks if task.leads):
            self._ending = Ending.HOOK

    def _summarize(self, run: Run) -> None:
        if not self._config.save_summary_steps or self.step <= self._summarized:
            return
        self._summarized = self.step
        for name, task in self._tasks.items():
            values = task.summary.values
            if task.summary.folder and graphs.symbolic(values):
                rows = run.streams[MAIN_STREAM].sample[0].take(slice(128))
                values = graphs.Inference(self.program.features, values, traced=False)(
                    rows.features
                )
            task.summary.write(self.step + run.global_offset, {"loss": self.recent[name]}, values)

    def _active(self) -> list[str]:
        return [name for name in self._tasks if name not in self.ended]

    def _variables(self, task: str | None) -> list[Variable]:
        tasks = self._tasks.values() if task is None else [self._tasks[task]]
        return [variable for each in tasks for variable in each.variables]
