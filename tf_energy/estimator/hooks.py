"""Hooks: Python code that runs between calls into the compiled loop."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np
import tensorflow as tf

from tf_energy._checks import check_choice, check_integer, check_number, invalid
from tf_energy._runtime.compiler import Nested
from tf_energy.estimator import checkpoints
from tf_energy.estimator.inputs import Input, Variable


@dataclasses.dataclass
class RunContext:
    """What a hook can see and do. A run is one `train` call, or one AdaNet iteration.

    Attributes:
        step: Steps that this model, or this iteration, has taken.
        global_step: Steps that the estimator has taken.
        iteration: The AdaNet iteration; otherwise 0.
        loss: The mean training loss since the hook last ran, of the subnetwork or ensemble that
            the hook belongs to. For a hook given to AdaNet's `train`, of the best candidate.
        losses: The same for everything that trains, by name.
        variables: The model variables in the hook's care.
        evaluate: Maps `(input_fn, steps=None)` to metrics, of the model that `loss` is about.
        stop_requested: Whether `request_stop` has been called.
        ends_search: Whether it was called with `search=True`.
    """

    step: int
    global_step: int
    iteration: int
    loss: float
    losses: Mapping[str, float]
    variables: Sequence[Variable]
    evaluate: Callable[..., dict[str, float]]
    stop_requested: bool = False
    ends_search: bool = False

    def request_stop(self, search: bool = False) -> None:
        """Stops what the hook belongs to: one subnetwork or ensemble, or else the run.

        Args:
            search: Whether AdaNet should also start no further iteration.
        """
        self.stop_requested = True
        self.ends_search |= search


class RunValues(NamedTuple):
    """The values, after the steps, of the variables that `before_run` asked for."""

    results: Nested[np.ndarray]


class Hook:
    """Subclass this and override what you need. The methods are those of a `SessionRunHook`.

    Attributes:
        every_n_steps: `before_run` and `after_run` enclose this many steps. The loop returns to
            Python for them, so 1 is the slowest choice.

    >>> class StopWhenGood(Hook):
    ...     every_n_steps = 100
    ...
    ...     def after_run(self, run_context, run_values):
    ...         if run_context.loss < 0.01:
    ...             run_context.request_stop()
    >>> hooks = [StopWhenGood()]  # For `train(input_fn, hooks)`.
    """

    every_n_steps: int = 1

    def begin(self) -> None:
        """Called when a run starts or resumes."""

    def before_run(self, run_context: RunContext) -> Nested[Variable] | None:
        """Called before each `every_n_steps` steps, and when a run resumes among them.

        Args:
            run_context: The state of the run.

        Returns:
            `None`, or variables in any nesting, whose values `after_run` then gets.
        """

    def after_run(self, run_context: RunContext, run_values: RunValues) -> None:
        """Called after each `every_n_steps` steps.

        Args:
            run_context: The state of the run, and the way to stop it.
            run_values: Its `results` are the values of what `before_run` returned.
        """

    def end(self, run_context: RunContext) -> None:
        """Called when a run ends without an error."""

    def get_state(self) -> object:
        """Returns dicts, lists, numbers, text and arrays to keep in checkpoints."""

    def set_state(self, state: object) -> None:
        """Called after `begin`, with what `get_state` gave, when a run resumes."""


class EarlyStopping(Hook):
    """Stops when a metric has not improved for `patience` checks.

    In an AdaNet search it ends the iteration, and starts afresh in the next one.

    Args:
        input_fn: Held-out data. Without it, the mean training loss is watched.
        metric_name: The result of `evaluate` to watch.
        objective: `"minimize"` or `"maximize"`.
        every_n_steps: Steps between checks.
        patience: Checks without improvement before stopping.
        min_delta: The least change that counts as an improvement.
        steps: Batches of `input_fn` to read; by default all.
        restore_best: Whether the run ends on the weights of its best check.

    Attributes:
        history: `(step, value)` of each check in the latest run.
        best_step: The step of the best check.
        best_value: The metric there.

    >>> import keras
    >>> from tf_energy import estimator
    >>> rows = estimator.Arrays(np.ones((8, 1)), np.zeros(8))
    >>> model = keras.Sequential([keras.layers.Dense(1, kernel_initializer="zeros")])
    >>> config = estimator.RunConfig(jit_compile=False)
    >>> perfect = estimator.Estimator(model, estimator.RegressionHead(), "sgd", config=config)
    >>> perfect.train(rows, [EarlyStopping(rows, every_n_steps=10, patience=2)]).global_step
    30
    """

    def __init__(
        self,
        input_fn: Input | None = None,
        metric_name: str = "average_loss",
        objective: str = "minimize",
        *,
        every_n_steps: int = 100,
        patience: int = 5,
        min_delta: float = 0.0,
        steps: int | None = None,
        restore_best: bool = True,
    ) -> None:
        owner = "EarlyStopping"
        self._sign = sign_of(objective, owner)
        if input_fn is None and (metric_name not in ("loss", "average_loss") or self._sign < 0):
            raise invalid("input_fn", owner, f"data on which to {objective} {metric_name}", None)
        self.every_n_steps = check_integer("every_n_steps", owner, every_n_steps)
        self._patience = check_integer("patience", owner, patience)
        self._min_delta = check_number("min_delta", owner, min_delta, 0)
        self._input_fn, self._metric_name, self._steps = input_fn, metric_name, steps
        self._restore_best = restore_best
        self.begin()

    def begin(self) -> None:
        """Forgets earlier runs."""
        self.history: list[tuple[int, float]] = []
        self.best_step, self.best_value = 0, self._sign * math.inf
        self._best_weights: list[np.ndarray] = []

    def after_run(self, run_context: RunContext, run_values: RunValues) -> None:
        """Checks the metric."""
        self._check(run_context)
        if sum(step > self.best_step for step, _ in self.history) >= self._patience:
            run_context.request_stop()

    def end(self, run_context: RunContext) -> None:
        """Goes back to the best weights, unless the steps since the last check beat them."""
        if self._best_weights:
            if self.history[-1][0] < run_context.step:
                self._check(run_context)
            checkpoints.assign("the best weights", run_context.variables, self._best_weights)

    def get_state(self) -> object:
        """Returns the checks so far and the best weights."""
        return [self.history, self.best_step, self.best_value, self._best_weights]

    def set_state(self, state: object) -> None:
        """Continues from `get_state`."""
        history, self.best_step, self.best_value, self._best_weights = cast(list, state)
        self.history = [tuple(check) for check in history]

    def _check(self, context: RunContext) -> None:
        value = context.loss
        if self._input_fn is not None:
            results = context.evaluate(self._input_fn, self._steps)
            check_choice("metric_name", "EarlyStopping", self._metric_name, results)
            value = results[self._metric_name]
        self.history.append((context.step, value))
        if self._sign * (self.best_value - value) > self._min_delta:
            self.best_step, self.best_value = context.step, value
            if self._restore_best:
                self._best_weights = checkpoints.values_of(context.variables)


def sign_of(objective: str, owner: str) -> int:
    """Returns the factor that turns a metric into something to minimize."""
    check_choice("objective", owner, objective, ("minimize", "maximize"))
    return 1 if objective == "minimize" else -1


class HookRunner:
    """Calls one hook, which may be any object with some of the methods of `Hook`.

    Attributes:
        task: The name of what the hook belongs to; `None` for the whole run.
        period: Steps between its calls; 0 if it does not watch steps.
        mark: The step and the loss totals when it last ran.
        lacks_before: Whether its `after_run` relies on a `before_run` that has not been called,
            as when a run resumes between the two.
    """

    def __init__(
        self, hook: object, task: str | None = None, chief_only: bool = False, is_chief: bool = True
    ) -> None:
        methods = {"begin", "before_run", "after_run", "end"}
        if not any(hasattr(hook, name) for name in methods) or isinstance(hook, type):
            raise invalid("hooks", "train", "instances of `tf_energy.estimator.Hook`", hook)
        watches = [_overrides(hook, name) for name in ("before_run", "after_run")]
        period = check_integer("every_n_steps", "a hook", getattr(hook, "every_n_steps", 1))
        self.period, self.lacks_before = period if any(watches) else 0, all(watches)
        self.task, self.chief_only = task, chief_only
        self.name = type(hook).__name__
        self.mark: tuple[int, np.ndarray | float] = (0, 0.0)
        self._hook = hook if is_chief or not chief_only else None
        self._fetches: object = None

    def call(self, method: str, *arguments: object) -> object:
        """Calls a method, if the hook has it and runs on this worker."""
        return getattr(self._hook, method)(*arguments) if hasattr(self._hook, method) else None

    def begin(self) -> None:
        """Calls what starts a run."""
        self.call("begin")
        self.call("after_create_session", None, None)

    def get_state(self) -> list[object]:
        """Returns its name, its mark and the hook's own state."""
        return [self.name, self.mark, self.call("get_state")]

    def before(self, context: RunContext) -> None:
        """Calls `before_run`, and notes what it asks for."""
        asked = self.call("before_run", context)
        self._fetches, self.lacks_before = getattr(asked, "fetches", asked), False

    def after(self, context: RunContext) -> None:
        """Calls `after_run` with what was asked for."""
        results = tf.nest.map_structure(
            lambda fetch: fetch.numpy() if hasattr(fetch, "numpy") else fetch, self._fetches
        )
        self.call("after_run", context, RunValues(results))


def _overrides(hook: object, name: str) -> bool:
    method = getattr(hook, name, None)
    return method is not None and getattr(method, "__func__", None) is not getattr(Hook, name)
