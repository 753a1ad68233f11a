"""Starts a run, hands blocks of batches to the compiled program, and keeps what is finite."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from tf_energy._checks import check_integer, invalid
from tf_energy._runtime.distribution import Distribution, outside_strategy
from tf_energy._runtime.steps import uninterrupted
from tf_energy.rbm import arrays, gauges, sampling
from tf_energy.rbm.data import Data, Feed, Position, unpack
from tf_energy.rbm.gradients import Gradient
from tf_energy.rbm.initialization import independent_units, with_random_weights
from tf_energy.rbm.layers import ExponentialFamily
from tf_energy.rbm.model import RBM
from tf_energy.rbm.streams import Seed, Streams
from tf_energy.rbm.training import engine, optimizers, update
from tf_energy.rbm.training.reservoir import FINE_STEP, STEP, Population
from tf_energy.rbm.training.state import Average, PTTState, Settings, State, TrainingState
from tf_energy.rbm.training.update import Chains, Hyperparameters
from tf_energy.rbm.views import assign_all

# About a second of products on a small machine: the longest that Ctrl-C has to wait.
_MULTIPLICATIONS_A_CALL = 1e11
# The first hidden offsets need only be near, since every update moves them.
_ROWS_FOR_OFFSETS = 4096

_FIELD_RATE = 0.003  # Where the default rate of `ptt` stops falling for the hidden fields.
# How `ptt` responds when the model outruns a frozen one soon after the freeze.
_REJECT_WITHIN = 3  # Rounds of swaps.
_SLOW_DOWN_WITHIN = 40  # Updates.
_FARTHEST_FREEZE = 8.0  # An acceptance of 0.3 means a distance near 1.5.
_NEAR_ENOUGH = 1.0
# A model that trains against the same samples for long learns their errors.
_UPDATES_BETWEEN_FREEZES = 250
# An average of distant models has other weights of modes than any of them. So a freeze shortens
# the average, unless the model has hardly moved.
_AVERAGE_KEPT, _HARDLY_MOVED = 0.9, 0.2
# Streams apart from those of the updates and of the annealing.
_FIRST, _CHOICE, _HIDDEN, _ANCHORS = range(2**61, 2**61 + 4)


class DivergenceError(FloatingPointError):
    """Training stopped before an update that gave an infinity or NaN.

    Attributes:
        state: The state after the last finite update, whose parameters the model holds.
    """

    def __init__(self, message: str, state: TrainingState | None = None) -> None:
        super().__init__(message)
        self.state = state


class LastUpdate(NamedTuple):
    """The update before control came back: its batch, relative weights and gradient."""

    packed: np.ndarray
    weights: tf.Tensor
    gradient: Gradient


def begin(
    kind: type[State],
    model: RBM,
    data: Data,
    chains: int | ArrayLike,
    optimizer: keras.optimizers.Optimizer,
    settings: Settings,
    seed: Seed,
    learning: bool,
) -> tuple[RBM, State]:
    """Returns a view of the parameters to start from, and a new state. Changes nothing."""
    streams, first = Streams.from_seed(seed), model.snapshot()
    if learning:
        first = with_distinct_units(first, data, streams)
    if first.offset_v is not None:
        packed, weights = data.first_window()
        stride = math.ceil(len(weights) / _ROWS_FOR_OFFSETS)
        first = gauges.fitted_to_visible(first, data, settings.epsilon_v)
        sample = unpack(model.visible, packed[::stride]), weights[::stride]
        first = gauges.fitted_to_hidden(first, [sample], 1.0, settings.epsilon_h)
    first = update.in_gauge(first, settings.static())[0]
    states = _first_chains(first, chains, streams, kind.method)
    run_seed = int(streams.fold(2).keys.numpy()) >> 1
    return first, outside_strategy(lambda: kind(model, states, optimizer, run_seed, settings))


def with_distinct_units(model: RBM, data: Data, seed: Seed) -> RBM:
    """Draws all-zero weights anew: equal hidden units get equal gradients, and never come apart."""
    return model if tf.reduce_any(model.w != 0) else with_random_weights(model, data, seed)


def prepare_average(model: RBM, state: TrainingState) -> None:
    """Gives the state room for an average if it needs that. `ptt` always does, to see changes."""
    if not (_averages(state) or isinstance(state, PTTState)):
        state.average = None
    elif state.average is None or len(state.average.mean) != len(model.leaves()):
        state.average = outside_strategy(lambda: Average(model))


def _averages(state: TrainingState) -> bool:
    wanted = state.settings.average
    return optimizers.is_default(state.optimizer) if wanted is None else wanted


def _first_chains(model: RBM, chains: int | ArrayLike, streams: Streams, owner: str) -> Chains:
    """Returns chains from visible states, or from a number of draws of the visible layer alone."""
    layer = model.visible
    if isinstance(chains, numbers.Integral):
        count = check_integer("chains", owner, chains)
        v = sampling.draw_independent(layer, count, streams.fold(0))
    else:
        v = arrays.as_float(chains, model.dtype)
        if v.shape[1:] != layer.shape or not v.shape.rank or not len(v):
            raise invalid("chains", owner, f"a number, or rows of shape {layer.shape}", v.shape)
        layer.check_domain(v, "chains", owner)
    return Chains(v, sampling.draw_hidden(model, v, streams.fold(1).split(len(v))))


class PCDTrainer:
    """Advances a model and its state together, for one call of `pcd`."""

    def __init__(
        self, model: RBM, state: TrainingState, data: Data, batch_size: int, workers: Distribution
    ) -> None:
        self.model, self.state, self.data = model, state, data
        self.replicas = workers if workers.replicas > 1 else Distribution()
        self.variables = engine.variables_of(model, state.optimizer)
        if state.average:
            self.variables[: len(model.leaves())] = state.average.latest
        settings, dtype = state.settings, model.dtype
        wanted = data, batch_size, state.seed if settings.shuffle else None, state.position
        feed = state.feed
        if feed is None or (feed.data, feed.batch_size, feed.seed, feed.position) != wanted:
            feed = Feed(*wanted)
        self.feed, state.feed = feed, None if data.dataset is None else feed
        scale, mean = workers.on_chief(
            lambda: optimizers.scale_and_mean(state.optimizer, model, data)
        )
        is_default_ptt = isinstance(state, PTTState) and optimizers.is_default(state.optimizer)
        self.hyper = Hyperparameters(
            key=tf.constant(state.seed, tf.uint64),
            steps=tf.constant(settings.steps, tf.int32),
            damping=arrays.as_float(settings.damping, dtype),
            epsilon=arrays.as_float(settings.epsilon_h, dtype),
            strengths={name: tf.constant(x, dtype) for name, x in settings.strengths().items()},
            moments=self._visible_moments(),
            data_scale=None if scale is None else arrays.as_float(scale, dtype),
            data_mean=None if mean is None else arrays.as_float(mean, dtype),
            field_rate=tf.constant(_FIELD_RATE, dtype) if is_default_ptt else None,
            first_updates=optimizers.first_updates(model.hidden) if is_default_ptt else None,
        )
        rows = 2 * (settings.steps + 1) * max(batch_size, len(state.chains))
        work = rows * model.visible.size * model.hidden.size
        self.longest_call = math.ceil(_MULTIPLICATIONS_A_CALL / work)

    def run(self, until: int, periods: Sequence[int]) -> Iterator[LastUpdate]:
        """Trains up to update `until`, pausing now and then, and at each multiple of a period."""
        state, program = self.state, None
        self._take_changes()
        while (done := state.iteration) < until:
            block = self.feed.take(until - done)
            packed = tf.constant(block.packed)
            weights = arrays.as_float(block.weights, self.model.dtype)
            while (first := state.iteration - done) < len(block.positions):
                waits = (period - (done + first) % period for period in periods)
                last = min(first + min(self.longest_call, *waits, until), len(block.positions))
                job = engine.Job(
                    [variable.value() for variable in self.variables],
                    self._progress(first),
                    packed,
                    weights,
                    tf.constant(done, tf.int64),
                    tf.constant(last),
                    self.hyper,
                    self._proposals(),
                )
                program = program or engine.program_for(
                    job, self.model, state.optimizer, state.settings.static(), self.replicas
                )
                result = program(job)
                if result.finite:
                    last = int(result.progress.index)
                    self._keep(result.values, result.progress, done, block.positions[last - 1])
                    self._after_updates()
                    yield LastUpdate(block.packed[last - 1], weights[last - 1], result.gradient)
                    if periods:  # Otherwise there is no callback that could change the model.
                        self._take_changes()
                    continue
                self._keep(job.values, job.progress, done, state.position)
                if last - first == 1:
                    raise DivergenceError(
                        f"Training diverged in update {done + last}, and the model keeps the last "
                        "finite parameters. Lower the learning rate, add a penalty such as "
                        "`l2_weights`, or bring continuous data to a size near 1.",
                        state,
                    )
                # Updates repeat exactly, so bisection finds the first bad one.
                self.longest_call = (last - first) // 2

    def _visible_moments(self) -> tf.Tensor | None:
        """The moments for the visible gradient, or None where each batch has to supply its own."""
        given = self.state.weighting.moments
        if given is not None or self.data.endless:
            return given
        linear = isinstance(self.model.visible, ExponentialFamily)
        return arrays.as_float(self.data.summary.moments, self.model.dtype) if linear else None

    def _take_changes(self) -> bool:
        """Goes on from the model if a caller has changed it, and returns whether that was so."""
        average = self.state.average
        if average is None or not average.differs_from(self.model):
            return False
        average.restart(self.model)
        return True

    def _after_updates(self) -> None:
        pass

    def _proposals(self) -> update.Proposals | None:
        return None

    def _progress(self, index: int) -> engine.Progress:
        state, average = self.state, self.state.average
        return engine.Progress(
            index=tf.constant(index),
            chains=Chains(state.chains, state.hidden_chains),
            mean=[x.read_value() for x in average.mean] if average and _averages(state) else [],
            count=average.count.read_value() if average else tf.constant(0, tf.float64),
            acceptance=tf.constant(1, self.model.dtype),
            step_factor=tf.constant(1, self.model.dtype),
        )

    def _keep(
        self, values: list[tf.Tensor], progress: engine.Progress, done: int, position: Position
    ) -> None:
        with uninterrupted():
            self._assign(values, progress)
            self.state.advance(progress.chains, done + int(progress.index), position)

    def _assign(self, values: list[tf.Tensor], progress: engine.Progress) -> None:
        assign_all(self.variables, values)
        if average := self.state.average:
            mean = progress.mean or values[: len(average.mean)]
            variables = *average.mean, *self.model.leaves(), average.count
            assign_all(variables, [*mean, *mean, progress.count])


class PTTTrainer(PCDTrainer):
    """Also keeps the frozen model near the one in training."""

    state: PTTState

    def run(self, until: int, periods: Sequence[int]) -> Iterator[LastUpdate]:
        reservoir = self.state.reservoir
        # One more pass over a dataset might change the order of the next.
        if self.data.dataset is None or reservoir.frozen_at.numpy() < 0:
            shape = reservoir.anchors.shape
            streams = Streams.from_seed(self.state.seed).fold(_ANCHORS)
            rows = self.data.draw(shape[0] * shape[1], streams)
            reservoir.anchors.assign(tf.reshape(rows, shape), read_value=False)
        return super().run(until, [*periods, _UPDATES_BETWEEN_FREEZES])

    def _take_changes(self) -> bool:
        changed, reservoir = super()._take_changes(), self.state.reservoir
        model, streams = self.model.snapshot(), self.state.streams()
        if reservoir.frozen_at.numpy() < 0:
            visible = independent_units(self.data)
            start = Population.independent(model, visible, reservoir.size, streams.fold(_FIRST))
        elif not changed or (start := reservoir.population()).distance(model) < _NEAR_ENOUGH:
            self._after_updates()  # Ctrl-C may have cut that short.
            return changed
        population = start.annealed(model, reservoir.anchors, FINE_STEP, streams)
        if population is None:
            allowed = "one with a finite Z that annealing can reach, as after `initialize`"
            raise invalid("model", "ptt", allowed, self.model)
        reservoir.freeze(population, self.state.iteration, streams.fold(_CHOICE))
        return changed

    def _after_updates(self) -> None:
        """On schedule or if few swaps succeed, freezes the model or goes back to the frozen one."""
        state, reservoir, average = self.state, self.state.reservoir, self.state.average
        lasted = state.iteration - int(reservoir.frozen_at.numpy())
        outrun = reservoir.acceptance.numpy() < engine.LOWEST_ACCEPTANCE
        if not outrun and (state.iteration % _UPDATES_BETWEEN_FREEZES or not lasted):
            return
        assert average is not None
        frozen, latest = reservoir.population(), reservoir.trajectory.view(average.latest)
        swaps = lasted / update.updates_between_swaps(state.settings.steps)
        streams, sudden = state.streams(), outrun and swaps <= _REJECT_WITHIN
        distance = math.inf if sudden else frozen.distance(latest)
        near = distance < _FARTHEST_FREEZE
        population = frozen.annealed(latest, reservoir.anchors, STEP, streams) if near else None
        with uninterrupted():
            if population is None:
                self._go_back(frozen, streams)
            else:
                reservoir.freeze(population, state.iteration, streams.fold(_CHOICE))
                if distance > _HARDLY_MOVED:
                    average.count.assign(average.count * _AVERAGE_KEPT)
            if population is None or (outrun and lasted < _SLOW_DOWN_WITHIN):
                reservoir.step_factor.assign(reservoir.step_factor / 2)

    def _go_back(self, frozen: Population, streams: Streams) -> None:
        state, count = self.state, len(self.state.chains)
        assert state.average is not None
        v = tf.gather(frozen.samples, frozen.chosen(count, streams.fold(_CHOICE)))
        h = sampling.draw_hidden(frozen.model, v, streams.fold(_HIDDEN).split(count))
        state.average.restart(self.model.assign(frozen.model))
        state.advance(Chains(v, h), state.iteration, state.position)
        for variable in state.optimizer.variables:
            if variable.name.endswith("momentum"):
                variable.assign(tf.zeros_like(variable))
        state.reservoir.restart(state.iteration)

    def _proposals(self) -> update.Proposals:
        return self.state.reservoir.proposals()

    def _progress(self, index: int) -> engine.Progress:
        reservoir = self.state.reservoir
        acceptance, factor = reservoir.acceptance.read_value(), reservoir.step_factor.read_value()
        return super()._progress(index)._replace(acceptance=acceptance, step_factor=factor)

    def _assign(self, values: list[tf.Tensor], progress: engine.Progress) -> None:
        super()._assign(values, progress)
        self.state.reservoir.acceptance.assign(progress.acceptance, read_value=False)
        self.state.reservoir.step_factor.assign(progress.step_factor, read_value=False)
