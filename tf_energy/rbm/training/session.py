"""One call of `pcd`: hands blocks of batches to the compiled program, and keeps what is finite."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_energy._runtime.distribution import Distribution
from tf_energy.rbm import arrays
from tf_energy.rbm.data import Data
from tf_energy.rbm.gradients import Gradient
from tf_energy.rbm.model import RBM
from tf_energy.rbm.training import engine, optimizers
from tf_energy.rbm.training.feed import Feed, Position
from tf_energy.rbm.training.replicas import Replicas
from tf_energy.rbm.training.start import switches_of
from tf_energy.rbm.training.state import TrainingState
from tf_energy.rbm.training.update import Chains, Knobs

# About a second of products on a small machine: the longest that Ctrl-C has to wait.
_MULTIPLICATIONS_A_CALL = 1e11


class DivergenceError(FloatingPointError):
    """Training stopped before an update that gave an infinity or NaN.

    Attributes:
        state: The state after the last finite update, whose parameters the model holds.
    """

    def __init__(self, message: str, state: TrainingState | None = None) -> None:
        super().__init__(message)
        self.state = state


class Pause(NamedTuple):
    """The last update before control came back: its batch, relative weights and gradient."""

    packed: Any
    weights: Any
    gradient: Gradient


class Session:
    """Advances a model and its state together."""

    def __init__(
        self,
        model: RBM,
        state: TrainingState,
        data: Data,
        batch_size: int,
        moments: Any,
        workers: Distribution,
    ) -> None:
        self.model, self.state = model, state
        self.replicas = Replicas(workers.strategy if workers.replicas > 1 else None)
        self.variables = engine.variables_of(model, state.optimizer)
        settings, dtype = state.settings, model.dtype
        wanted = data, batch_size, state.seed if settings.shuffle else None, state.position
        feed = state.feed
        if feed is None or (feed.data, feed.batch_size, feed.seed, feed.position) != wanted:
            feed = Feed(*wanted)
        self.feed, state.feed = feed, None if data.dataset is None else feed
        scale = workers.on_chief(lambda: optimizers.data_scale(state.optimizer, data))
        self.knobs = Knobs(
            tf.constant(state.seed, tf.uint64),
            tf.constant(settings.steps, tf.int32),
            arrays.as_float(settings.damping, dtype),
            arrays.as_float(settings.epsilon_h, dtype),
            {name: tf.constant(value, dtype) for name, value in settings.strengths().items()},
            moments,
            None if scale is None else arrays.as_float(scale, dtype),
        )
        rows = 2 * (settings.steps + 1) * max(batch_size, len(state.chains))
        work = rows * model.visible.size * model.hidden.size
        self.longest_call = math.ceil(_MULTIPLICATIONS_A_CALL / work)

    def run(self, until: int, periods: Sequence[int]) -> Iterator[Pause]:
        """Trains up to update `until`, pausing now and then, and at each multiple of a period."""
        state, program = self.state, None
        while (done := state.iteration) < until:
            block = self.feed.take(until - done)
            packed, weights = (
                tf.constant(block.packed),
                arrays.as_float(block.weights, self.model.dtype),
            )
            first = 0
            while first < len(block.positions):
                waits = (period - (done + first) % period for period in periods)
                last = min(first + min(self.longest_call, *waits, until), len(block.positions))
                job = engine.Job(
                    [tf.convert_to_tensor(variable) for variable in self.variables],
                    Chains(state.chains, state.hidden_chains),
                    packed,
                    weights,
                    tf.constant(done, tf.int64),
                    tf.constant(first),
                    tf.constant(last),
                    self.knobs,
                )
                program = program or engine.program_for(
                    job, self.model, state.optimizer, switches_of(state.settings), self.replicas
                )
                result = program(job)
                if result.finite:
                    self._keep(result.values, result.chains, done + last, block.positions[last - 1])
                    yield Pause(block.packed[last - 1], weights[last - 1], result.gradient)
                    first = last
                    continue
                self._keep(job.values, job.chains, done + first, state.position)
                if last - first == 1:
                    raise DivergenceError(
                        f"Training diverged in update {done + last}, and the model keeps the last "
                        "finite parameters. Lower the learning rate, add a penalty such as "
                        "`l2_weights`, or bring continuous data to a size near 1.",
                        state,
                    )
                # Updates repeat exactly, so bisection finds the first bad one.
                self.longest_call = (last - first) // 2

    def _keep(
        self, values: list[tf.Tensor], chains: Chains, iteration: int, position: Position
    ) -> None:
        def assign() -> None:
            for variable, value in zip(self.variables, values, strict=True):
                variable.assign(value, read_value=False)
            self.state.advance(chains, iteration, position)

        try:
            assign()
        except KeyboardInterrupt:
            assign()  # Never half a model.
            raise
