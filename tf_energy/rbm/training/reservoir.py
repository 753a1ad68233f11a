"""A frozen model with its `log Z` and equilibrium samples, which `ptt` trains against."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from scipy.optimize import brentq
from scipy.special import expit, logsumexp

from tf_energy._runtime.distribution import outside_strategy
from tf_energy.rbm import annealing, sampling
from tf_energy.rbm.energy import map_rows
from tf_energy.rbm.layers import Layer
from tf_energy.rbm.model import RBM
from tf_energy.rbm.streams import Streams
from tf_energy.rbm.training.update import Proposals

# Distances between models are standard deviations of the log ratio of their probabilities.
FINE_STEP, STEP, COARSE_STEP = 0.03, 0.1, 0.5
_SEGMENT = 2.0  # The distance between two looks at the weights.
_MOST_SEGMENTS = 500
_PROBED_SAMPLES = 1024
_LOWEST_EFFECTIVE_SHARE = 0.5
_CAUTION = 10  # Samples share their ancestors, and the model was trained on them.
_FEWEST_SHARED_SAMPLES = 20
_MOST_CHECKPOINTS = 64
_ANCHORS = 16, 32  # Blocks, and rows in each.


class Population(NamedTuple):
    """Weighted samples of a model, with its `log Z` and a cautious `variance` of that."""

    model: RBM
    samples: tf.Tensor
    log_weights: np.ndarray
    log_partition: float
    variance: float = 0.0

    @classmethod
    def independent(cls, like: RBM, visible: Layer | None, count: int, seed: Streams) -> Population:
        """Exact samples of a model without weights, which has this visible layer or its own."""
        model = annealing.path_from_independent(like, visible, "ptt")[0]
        model = model.replace(w=tf.zeros_like(like.w))
        samples = sampling.draw_independent(model.visible, count, seed)
        return cls(model, samples, _equal(count), float(model.log_partition_zero_weight()))

    def distance(self, model: RBM, rows: tf.Tensor | None = None) -> float:
        """How far `model` is from the one that was sampled.

        A mode can grow far from every sample, so the change at some `rows` of data counts too.
        """

        def change(v: tf.Tensor) -> np.ndarray:
            return (self.model.free_energy(v) - model.free_energy(v)).numpy()

        with np.errstate(all="ignore"):
            own = change(self.samples[:_PROBED_SAMPLES])
            unseen = 0 if rows is None else np.mean((change(rows) - own.mean()) ** 2) / 4
            return float(np.sqrt(np.maximum(own.var(), unseen)))

    def chosen(self, count: int, streams: Streams) -> np.ndarray:
        """The numbers of `count` samples, by systematic resampling."""
        marks = (np.arange(count) + float(streams.uniform((), tf.float64))) / count
        return np.searchsorted(np.exp(self.log_weights).cumsum()[:-1], marks)

    def annealed(
        self, model: RBM, anchors: tf.Tensor, step: float, streams: Streams
    ) -> Population | None:
        """Carries the samples to `model` by sequential Monte Carlo, a sweep for each `step`.

        Returns:
            The population of `model`, or None if that is out of reach, as when it has no `Z`.
        """
        start, end = annealing.path_ends(self.model, model, "ptt")
        count, log_z = len(self.log_weights), self.log_partition + float(self.model.delta_energy())
        now = self._replace(model=start, log_partition=log_z)
        for segment in range(_MOST_SEGMENTS):
            seeds, distance = streams.fold(segment), now.distance(end, anchors)
            if not math.isfinite(distance):
                break
            if np.exp(2 * now.log_weights).sum() * count > 1 / _LOWEST_EFFECTIVE_SHARE:
                samples = tf.gather(now.samples, now.chosen(count, seeds.fold(0)))
                now = now._replace(samples=samples, log_weights=_equal(count))
            share = _SEGMENT / max(distance, _SEGMENT)
            path = np.linspace(0, share, 2 + int(share * distance / step))
            rolled = tf.roll(anchors, int(seeds.fold(2).keys.numpy()) % anchors.shape[0], 0)
            samples, gains = annealing.walk(
                now.model, end, now.samples, path, seeds.fold(1), False, rolled
            )
            log_weights = now.log_weights + gains.numpy()
            if not np.isfinite(log_weights).all():
                break
            gain = float(logsumexp(log_weights))
            reached = annealing.interpolate(now.model, end, tf.constant(share, end.dtype))
            variance = now.variance + _CAUTION * float(np.var(gains)) / count
            log_z = now.log_partition + gain
            now = Population(reached, samples, log_weights - gain, log_z, variance)
            if share == 1:
                log_z -= float(model.delta_energy())
                return now._replace(model=model, log_partition=log_z)._corrected(anchors, seeds)
        return None

    def _corrected(self, anchors: tf.Tensor, streams: Streams) -> Population:
        """Blends in a direct estimate of `log Z`, so that errors do not pile up.

        It is Bennett's acceptance ratio between the samples and the proposals of `annealing.hop`,
        whose density is normalized. Where the two hardly overlap, it says nothing.
        """
        shape, weights = self.model.visible.shape, np.exp(self.log_weights)
        rows = tf.reshape(anchors, (-1, *shape))
        ratios = map_rows(_ratios, self.model, self.samples, shape, rows, streams=streams.fold(3))
        own, offered = (np.asarray(each, float) for each in ratios)

        def imbalance(log_z: float) -> float:
            return float(np.mean(expit(offered - log_z)) - weights @ expit(log_z - own))

        low, high = self.log_partition - 100, self.log_partition + 100
        if not imbalance(low) > 0 > imbalance(high):
            return self
        log_z = brentq(imbalance, low, high)
        overlap, effective = float(np.mean(expit(offered - log_z))), 1 / (weights @ weights)
        if overlap * effective < _FEWEST_SHARED_SAMPLES:
            return self
        noise = max(1 / overlap - 2, 0.01) / effective
        trust = self.variance / (self.variance + noise)
        blend = self.log_partition + trust * (log_z - self.log_partition)
        return self._replace(log_partition=blend, variance=(1 - trust) * self.variance)


class Checkpoint(NamedTuple):
    """A model that was frozen after `iteration` updates."""

    iteration: int
    model: RBM
    log_partition: float


@dataclasses.dataclass(frozen=True)
class Trajectory:
    """The model in training, and its checkpoints from the oldest on."""

    model: RBM
    checkpoints: list[Checkpoint] = dataclasses.field(default_factory=list)

    def view(self, leaves: Sequence[tf.Variable]) -> RBM:
        """Returns a view of the model with the present values of other variables."""
        return self.model.structure().view(leaves).snapshot()

    def add(self, iteration: int, values: RBM, log_partition: float) -> None:
        """Keeps a copy. Past the limit, drops one where they are densest on a log scale."""
        model = outside_strategy(lambda: self.model.copy().assign(values))
        kept = self.checkpoints
        if kept and kept[-1].iteration == iteration:
            kept.pop()
        kept.append(Checkpoint(iteration, model, log_partition))
        if len(kept) > _MOST_CHECKPOINTS:
            times = np.log1p([each.iteration for each in kept])
            del kept[1 + int(np.argmin(times[2:] - times[:-2]))]


class Reservoir(tf.Module):
    """The population of the last frozen model, in variables, and the earlier models.

    Attributes:
        anchors: Blocks of rows of the data, for `annealing.hop`.
        acceptance: How often chains have lately accepted the samples.
        step_factor: What the limit on a step of the optimizer is multiplied by.
        frozen_at: The update of the last freeze or return to the frozen model; -1 before any.
    """

    def __init__(self, model: RBM, size: int) -> None:
        def variable(shape: tuple[int, ...], dtype: tf.DType, value: int = 0) -> tf.Variable:
            return tf.Variable(tf.fill(shape, tf.cast(value, dtype)), trainable=False)

        super().__init__()
        self._model = [variable(leaf.shape, leaf.dtype) for leaf in model.leaves()]
        self._samples = variable((size, *model.visible.shape), model.dtype)
        self._log_weights = variable((size,), tf.float64)
        self._log_partition = variable((2,), tf.float64)  # With its variance.
        self._offered = variable((size,), tf.int32)
        self._energies = variable((size,), model.dtype)
        self.anchors = variable((*_ANCHORS, *model.visible.shape), model.dtype)
        self.acceptance = variable((), model.dtype, 1)
        self.step_factor = variable((), model.dtype, 1)
        self.frozen_at = variable((), tf.int64, -1)
        self.trajectory = Trajectory(model)

    @property
    def size(self) -> int:
        """The number of samples."""
        return int(self._samples.shape[0])

    def population(self) -> Population:
        """The frozen model, as a view, with its samples."""
        model = self.trajectory.view(self._model)
        log_z = self._log_partition.numpy().tolist()
        return Population(model, self._samples.read_value(), self._log_weights.numpy(), *log_z)

    def proposals(self) -> Proposals:
        """What the compiled update needs."""
        rest = self._samples, self._energies, self._offered, self.anchors
        return Proposals([x.read_value() for x in self._model], *(x.read_value() for x in rest))

    def freeze(self, population: Population, iteration: int, streams: Streams) -> None:
        """Takes a new population, and keeps its model as a checkpoint."""
        model = population.model
        for variable, value in [
            *zip(self._model, model.leaves(), strict=True),
            (self._energies, model.free_energy(population.samples)),
            (self._offered, population.chosen(self.size, streams).astype(np.int32)),
            (self._samples, population.samples),
            (self._log_weights, population.log_weights),
            (self._log_partition, np.array([population.log_partition, population.variance])),
        ]:
            variable.assign(value, read_value=False)
        self.restart(iteration)
        self.trajectory.add(iteration, model, population.log_partition)

    def restart(self, iteration: int) -> None:
        """Notes that the model in training is the frozen one."""
        self.acceptance.assign(1, read_value=False)
        self.frozen_at.assign(iteration, read_value=False)

    def named_variables(self) -> dict[str, tf.Variable]:
        """Returns every variable under its name in a file."""
        return {f"frozen_{index}": variable for index, variable in enumerate(self._model)} | {
            "frozen_log_partition": self._log_partition,
            "frozen_at": self.frozen_at,
            "reservoir": self._samples,
            "reservoir_log_weights": self._log_weights,
            "reservoir_energies": self._energies,
            "reservoir_offered": self._offered,
            "anchors": self.anchors,
            "acceptance": self.acceptance,
            "step_factor": self.step_factor,
        }


def default_size(model: RBM, chains: int) -> int:
    """Ten samples for each chain, and up to 4,096 where sweeps are cheap."""
    visible, hidden = model.visible.size, model.hidden.size
    affordable = 2**22 // (visible + hidden + visible * hidden // 128)
    return max(10 * chains, 2 ** min(affordable.bit_length() - 1, 12))


def _ratios(
    model: RBM, v: tf.Tensor, anchors: tf.Tensor, streams: Streams
) -> tuple[tf.Tensor, tf.Tensor]:
    h = sampling.draw_hidden(model, v, streams.fold(0))
    return annealing.propose_hop(model, h, anchors, streams.fold(1))[1:]


def _equal(count: int) -> np.ndarray:
    return np.full(count, -math.log(count))
