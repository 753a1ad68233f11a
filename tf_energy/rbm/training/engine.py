"""Compiles a block of updates into one call, once for each kind of run.

The compiled function takes all values in and gives all values back. It thus serves any model of
the same structure, and when an update diverges, the values from before it are still at hand.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import keras
import tensorflow as tf

from tf_energy._checks import invalid
from tf_energy._runtime import cached, jit
from tf_energy._runtime.distribution import Distribution, outside_strategy
from tf_energy._runtime.steps import repeat_while
from tf_energy.rbm.gradients import Gradient
from tf_energy.rbm.model import RBM
from tf_energy.rbm.training import optimizers, update
from tf_energy.rbm.training.update import Chains, Hyperparameters, Proposals, StaticOptions, Update

LOWEST_ACCEPTANCE = 0.3
_CHAINS_FOR_AN_ACCEPTANCE = 256  # With fewer, the running rate spans several updates.
_LONGEST_STEP = 0.2  # In nats. Longer steps mostly add freezes.
_RECOVERY = 2 ** (1 / 50)  # Shortened steps double in 50 updates.


class Progress(NamedTuple):
    """What passes from one update to the next, besides the values of variables.

    Attributes:
        index: The next batch of the block.
        mean: The leaves of the averaged model, or none if the run does not average.
        count: The updates in that average.
        acceptance: The running rate at which chains accept proposals; 1 if there are none.
        step_factor: With proposals, what the limit on a step is multiplied by.
    """

    index: tf.Tensor
    chains: Chains
    mean: list[tf.Tensor]
    count: tf.Tensor
    acceptance: tf.Tensor
    step_factor: tf.Tensor


class Job(NamedTuple):
    """The arguments of one call, which stops before batch `last`, or at a low acceptance.

    Attributes:
        values: For `variables_of(model, optimizer)`.
        packed: The block's rows, `(capacity, batch_size, ...)`.
        weights: Their relative weights, `(capacity, batch_size)`.
        done: The number of updates before the block.
    """

    values: list[tf.Tensor]
    progress: Progress
    packed: tf.Tensor
    weights: tf.Tensor
    done: tf.Tensor
    last: tf.Tensor
    hyper: Hyperparameters
    proposals: Proposals | None


class JobResult(NamedTuple):
    """The values after a call, its last gradient, and whether all of that is finite."""

    values: list[tf.Tensor]
    progress: Progress
    gradient: Gradient
    finite: tf.Tensor


def variables_of(model: RBM, optimizer: keras.optimizers.Optimizer) -> list[tf.Variable]:
    """Every TensorFlow variable that an update changes."""
    return [*model.leaves(), *(variable.value for variable in optimizer.variables)]


def program_for(
    job: Job,
    model: RBM,
    optimizer: keras.optimizers.Optimizer,
    static: StaticOptions,
    replicas: Distribution,
) -> Callable[[Job], JobResult]:
    """Returns the function that runs jobs shaped like `job`, compiling it if it is new."""
    recipe = optimizers.recipe(optimizer)
    if recipe is None and replicas.strategy:
        allowed = "one of Keras's own, described in full by its config, to use several replicas"
        raise invalid("optimizer", "training", allowed, optimizer)
    # Without a recipe, the program works on this very optimizer and model.
    owner = recipe or (optimizer, *(leaf.ref() for leaf in model.leaves()))
    tensors = (x if x is None else (x.dtype, *x.shape) for x in tf.nest.flatten(job))
    layout = *tensors, *job.hyper.strengths
    key = model.structure(), model.w.device, owner, layout, static, replicas.strategy

    def trace() -> Callable[[Job], JobResult]:
        with tf.device(model.w.device):
            work_model = model.copy() if recipe else model
            work_optimizer = optimizers.clone(optimizer, work_model) if recipe else optimizer
        shapes = [variable.shape for variable in variables_of(work_model, work_optimizer)]
        if shapes != [value.shape for value in job.values]:
            raise invalid("optimizer", "training", "new, or built for this model", optimizer)
        program = _Program(work_model, work_optimizer, static, replicas)
        spec_of = tf.TensorSpec.from_tensor
        specs = tf.nest.map_structure(lambda x: x if x is None else spec_of(x), job)
        return jit(program.run, xla=not replicas.strategy, differentiable=False).trace(specs)

    return cached(key, lambda: outside_strategy(trace))


@dataclasses.dataclass(frozen=True, eq=False)
class _Program:
    """The loop, on working variables that each call fills before it reads them."""

    model: RBM
    optimizer: keras.optimizers.Optimizer
    static: StaticOptions
    replicas: Distribution

    def run(self, job: Job) -> JobResult:
        descend: Callable[..., tuple[Gradient, tf.Tensor, list[tf.Tensor]]]
        replicas, measure, descend = self.replicas, self._measure, self._descend
        if replicas.strategy:
            # Collectives cannot be compiled, so what lies between them is.
            measure, descend = lambda *given: jit(self._measure)(*given), jit(descend)
        variables = variables_of(self.model, self.optimizer)
        for variable, value in zip(variables, job.values, strict=True):
            variable.assign(value)

        def step(_: tf.Tensor, state: tuple[Progress, Gradient]) -> tuple[Progress, Gradient]:
            old = state[0]
            index, mean, count, acceptance = old.index, old.mean, old.count, old.acceptance
            weights = job.weights[index] / job.weights.shape[1]
            iteration = job.done + tf.cast(index, tf.int64)
            given = Update(iteration, job.packed[index], weights, job.hyper, job.proposals)
            leaves = self.model.snapshot().leaves()
            chains, measured = replicas.run(measure, old.chains, leaves, given)
            measured = replicas.sum(measured)
            gradient, factor, mean = descend(measured, given, old.step_factor, mean, count)
            hidden = replicas.run(lambda _, h, factor: h / factor, chains.hidden, factor)
            for accepted, offered in map(tf.unstack, measured.offers):
                span = max(job.progress.chains.visible.shape[0], _CHAINS_FOR_AN_ACCEPTANCE)
                acceptance += (accepted - offered * acceptance) / span
            chains = Chains(chains.visible, hidden)
            recovered = tf.minimum(old.step_factor * _RECOVERY, 1)
            return Progress(index + 1, chains, mean, count + 1, acceptance, recovered), gradient

        def goes_on(_: tf.Tensor, state: tuple[Progress, Gradient]) -> tf.Tensor:
            now = state[0]
            return (now.index < job.last) & (now.acceptance >= LOWEST_ACCEPTANCE)

        shares = Chains(*(replicas.run(replicas.share, states) for states in job.progress.chains))
        layers = self.model.visible, self.model.hidden
        zeros = [{name: tf.zeros(x.shape, x.dtype) for name in x.parameters} for x in layers]
        gradient = Gradient(zeros[0], zeros[1], tf.zeros(self.model.w.shape, self.model.dtype))
        start = job.progress._replace(chains=shares), gradient
        _, (progress, gradient) = repeat_while(goes_on, step, start)
        values = [variable.read_value() for variable in variables]
        progress = progress._replace(chains=replicas.join(progress.chains))
        floats = (x for x in tf.nest.flatten((values, progress)) if x.dtype.is_floating)
        finite = tf.reduce_all([tf.reduce_all(tf.math.is_finite(x)) for x in floats])
        return JobResult(values, progress, gradient, finite)

    def _measure(
        self, replica: int | tf.Tensor, chains: Chains, leaves: list[tf.Tensor], given: Update
    ) -> tuple[Chains, update.ReplicaSums]:
        model = self.model.structure().view(leaves)
        return update.measure(model, chains, given, self.static, self.replicas, replica)

    def _descend(
        self,
        measured: update.ReplicaSums,
        given: Update,
        step_factor: tf.Tensor,
        mean: list[tf.Tensor],
        count: tf.Tensor,
    ) -> tuple[Gradient, tf.Tensor, list[tf.Tensor]]:
        before, hyper, total = self.model.snapshot(), given.hyper, tf.reduce_sum(given.weights)
        offsets = update.implied_offsets(measured.hidden_sums, total, hyper)
        gradient = update.penalized(measured.gradient, before, offsets, hyper, self.static)
        scaled = [self.optimizer.scale_loss(leaf) for leaf in gradient.leaves(before)]
        self.optimizer.apply(scaled, optimizers.trainable(self.model))
        moved = self.model.snapshot()
        if hyper.data_scale is not None:
            moved = update.in_data_units(before, moved, hyper.data_scale, self.static)
        if hyper.first_updates is not None:
            started = hyper.first_updates < tf.cast(self.optimizer.iterations, tf.int64)
            moved = moved.replace(w=tf.where(started, moved.w, before.w))
        if hyper.field_rate is not None:
            rate = tf.cast(self.optimizer.learning_rate, moved.dtype)
            moved = update.with_faster_fields(before, moved, tf.maximum(hyper.field_rate / rate, 1))
        if offsets is not None:
            moved = update.centered(before, moved, *offsets)
        if given.proposals is not None:
            rows = given.proposals.block(given.iteration)
            moved = update.in_trust_region(before, moved, rows, _LONGEST_STEP * step_factor)
        moved = update.with_running_gauge(moved, measured.hidden_sums, total, hyper)
        moved, factor = update.in_gauge(moved, self.static)
        self.model.assign(moved)
        if mean:
            mean = update.averaged(moved.structure().view(mean), moved, count, self.static).leaves()
        return gradient, factor, mean
