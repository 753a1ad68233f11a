"""Compiles a block of updates into one call, once for each kind of run.

The compiled function takes all values in and gives all values back. It thus serves any model of
the same structure, and when an update diverges, the values from before it are still at hand.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_energy._checks import invalid
from tf_energy._runtime import cached, jit
from tf_energy.rbm.compiler import repeat
from tf_energy.rbm.data import unpack
from tf_energy.rbm.gradients import Gradient
from tf_energy.rbm.model import RBM
from tf_energy.rbm.streams import Streams
from tf_energy.rbm.training import optimizers, update
from tf_energy.rbm.training.replicas import Replicas, beside
from tf_energy.rbm.training.update import Chains, Knobs, Switches


class Job(NamedTuple):
    """The arguments of one call, which takes the batches `first` to `last - 1` of a block.

    Attributes:
        values: Those of `variables_of(model, optimizer)`.
        packed: The block's rows, `(capacity, batch_size, ...)`.
        weights: Their relative weights, `(capacity, batch_size)`.
        done: The number of updates before the block.
    """

    values: list[tf.Tensor]
    chains: Chains
    packed: tf.Tensor
    weights: tf.Tensor
    done: tf.Tensor
    first: tf.Tensor
    last: tf.Tensor
    knobs: Knobs


class Result(NamedTuple):
    """The values after a call, its last gradient, and whether all of that is finite."""

    values: list[tf.Tensor]
    chains: Chains
    gradient: Gradient
    finite: tf.Tensor


def variables_of(model: RBM, optimizer: keras.optimizers.Optimizer) -> list[Any]:
    """Every TensorFlow variable that an update changes."""
    return [*model.leaves(), *(variable.value for variable in optimizer.variables)]


def program_for(
    job: Job, model: RBM, optimizer: Any, switches: Switches, replicas: Replicas
) -> Callable[[Job], Result]:
    """Returns the function that runs jobs shaped like `job`, compiling it if it is new."""
    recipe = optimizers.recipe(optimizer)
    if recipe is None and replicas.strategy:
        allowed = (
            "one of Keras's own, described in full by its config, to train on several replicas"
        )
        raise invalid("optimizer", "pcd", allowed, optimizer)
    specs = tf.nest.map_structure(lambda x: x if x is None else tf.TensorSpec.from_tensor(x), job)
    # Without a recipe, the program works on this very optimizer and model.
    owner = recipe or (optimizer, *(leaf.ref() for leaf in model.leaves()))
    layout = tuple(tf.nest.flatten(specs)), tuple(job.knobs.strengths)
    key = model.structure(), model.w.device, owner, layout, switches, replicas

    def trace() -> Callable[..., Any]:
        with tf.device(model.w.device):
            work_model = model.copy() if recipe else model
            work_optimizer = optimizers.twin(optimizer, work_model) if recipe else optimizer
        program = _Program(work_model, work_optimizer, switches, replicas)
        if [v.shape for v in program.variables] != [value.shape for value in job.values]:
            raise invalid("optimizer", "pcd", "new, or built for this model", optimizer)
        return jit(program.run, xla=not replicas.strategy, differentiable=False).trace(specs)

    return cached(key, lambda: beside(None, trace))


class _Program:
    """The loop, on working variables that each call fills before it reads them."""

    def __init__(self, model: RBM, optimizer: Any, switches: Switches, replicas: Replicas) -> None:
        self.model, self.optimizer = model, optimizer
        self.switches, self.replicas = switches, replicas
        self.variables = variables_of(model, optimizer)

    def run(self, job: Job) -> Result:
        replicas, measure, descend = self.replicas, self._measure, self._descend
        if replicas.strategy:
            # Collectives cannot be compiled, so what lies between them is.
            measure, descend = (
                tf.function(part, jit_compile=True, autograph=False) for part in (measure, descend)
            )
        for variable, value in zip(self.variables, job.values, strict=True):
            variable.assign(value)

        def step(index: tf.Tensor, state: tuple[Chains, Gradient]) -> tuple[Chains, Gradient]:
            weights = job.weights[index] / job.weights.shape[1]
            streams = Streams(job.knobs.key).fold(job.done + tf.cast(index, tf.int64))
            shared = self.model.snapshot().leaves(), job.packed[index], weights, streams, job.knobs
            chains, measured = replicas.run(measure, state[0], *shared)
            gradient, factor = descend(replicas.sum(measured), tf.reduce_sum(weights), job.knobs)
            hidden = replicas.run(lambda _, h, factor: h / factor, chains.hidden, factor)
            return Chains(chains.visible, hidden), gradient

        shares = Chains(*(replicas.run(replicas.share, states) for states in job.chains))
        layers = self.model.visible, self.model.hidden
        zeros = [{name: tf.zeros(x.shape, x.dtype) for name in x.parameters} for x in layers]
        start = shares, Gradient(zeros[0], zeros[1], tf.zeros(self.model.w.shape, self.model.dtype))
        shares, gradient = repeat(job.last, step, start, job.first)
        values, chains = (
            [variable.read_value() for variable in self.variables],
            replicas.gather(shares),
        )
        floats = (x for x in (*values, *chains) if x.dtype.is_floating)
        finite = tf.reduce_all([tf.reduce_all(tf.math.is_finite(x)) for x in floats])
        return Result(values, chains, gradient, finite)

    def _measure(
        self,
        replica: Any,
        chains: Chains,
        leaves: list[tf.Tensor],
        packed: tf.Tensor,
        weights: tf.Tensor,
        streams: Streams,
        knobs: Knobs,
    ) -> tuple[Chains, update.Measurement]:
        model, replicas, count = (
            self.model.structure().view(leaves),
            self.replicas,
            chains.visible.shape[0],
        )
        return update.measure(
            model,
            chains,
            unpack(model.visible, replicas.share(replica, packed)),
            replicas.share(replica, weights),
            tf.reduce_sum(weights) / (count * replicas.count),
            # A chain's stream follows from its number, wherever it runs.
            streams.split(count, replica * count),
            knobs,
            self.switches,
        )

    def _descend(
        self, measured: update.Measurement, total: tf.Tensor, knobs: Knobs
    ) -> tuple[Gradient, tf.Tensor]:
        before = self.model.snapshot()
        gradient = update.completed(measured.gradient, before, knobs, self.switches)
        scaled = [self.optimizer.scale_loss(leaf) for leaf in gradient.leaves(before)]
        self.optimizer.apply(scaled, optimizers.trainable(self.model))
        moved = self.model.snapshot()
        if knobs.data_scale is not None:
            moved = update.in_data_units(before, moved, knobs.data_scale, self.switches)
        moved = update.following_hidden(moved, measured.hidden_sums, total, knobs)
        moved, factor = update.in_gauge(moved, self.switches)
        self.model.assign(moved)
        return gradient, factor
