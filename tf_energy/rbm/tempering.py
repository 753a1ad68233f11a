"""Parallel tempering, along temperatures or along the checkpoints of a training run.

Both place a ladder of models on a path from independent units to the target. The path is straight,
or it passes through the checkpoints (Béreux et al., arXiv:2405.15376).
"""

from __future__ import annotations

import dataclasses
import logging
import math
import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from tqdm import tqdm

from tf_energy._checks import check_integer, invalid
from tf_energy._progress import progress_bar
from tf_energy._runtime.steps import repeat
from tf_energy.rbm import annealing, files
from tf_energy.rbm.arrays import BLOCK_ENTRIES
from tf_energy.rbm.layers import Layer
from tf_energy.rbm.model import RBM
from tf_energy.rbm.sampling import choose
from tf_energy.rbm.streams import Seed, Streams
from tf_energy.rbm.views import run

_logger = logging.getLogger(__name__)

_FIRST_RUNGS, _MOST_RUNGS = 12, 96
_LOWEST_MEAN_SWAP_RATE = 0.45  # Round trips cost least when about half of all swaps succeed.
_TUNING_SHARES = (0.04, 0.04, 0.06, 0.08, 0.1, 0.18)  # Of the warm-up. The rest only equilibrates.
_MOST_DRAWS_A_CALL = 64


@dataclasses.dataclass(frozen=True)
class TemperedSamples:
    """What tempering returns.

    Attributes:
        samples: Draws from the model, `(draws, chains, *visible.shape)`.
        positions: Where the rungs lie on the path, from 0 to 1, `(rungs,)`.
        swap_rates: How often each rung swapped with the next, `(rungs - 1,)`.
        round_trips: How many replicas went from independent units to the model and back during
            the draws, `(chains,)`. Many are needed, but they do not prove that every mode was
            found.
    """

    samples: tf.Tensor = dataclasses.field(repr=False)
    positions: np.ndarray
    swap_rates: np.ndarray
    round_trips: np.ndarray

    def __str__(self) -> str:
        draws, chains = self.samples.shape[:2]
        return (
            f"{draws:,} draws of {chains:,} chains on {len(self.positions)} rungs: swap rates "
            f"{self.swap_rates.min():.2f} to {self.swap_rates.max():.2f}, "
            f"{self.round_trips.sum():,} round trips"
        )


def parallel_tempering(
    model: RBM,
    draws: int = 1000,
    *,
    chains: int = 16,
    steps: int = 1,
    warmup: int = 1000,
    rungs: int | None = None,
    init: Layer | None = None,
    seed: Seed = None,
    progress: bool = True,
) -> TemperedSamples:
    """Samples a model whose modes trap Gibbs sampling, by exchanging states with hotter models.

    The rungs lie on the path of `aise`. The first half of the warm-up moves them until all pairs
    swap equally often. They then stay put, so the draws have the law of the model.

    Args:
        model: The model.
        draws: The number of draws from each chain.
        chains: The number of independent ladders.
        steps: The sweeps between two draws. Swaps are offered before every sweep.
        warmup: The sweeps before the first draw.
        rungs: The number of models in a ladder. By default 12, doubled during the warm-up, up to
            96, while fewer than 45% of swaps succeed.
        init: The visible layer of the first rung, as for `aise`.
        seed: The same seed gives the same result.
        progress: Whether a long run shows a progress bar.

    Returns:
        The draws, `(draws, chains, *visible.shape)`, with the swap rates and round trips.

    Example:
        >>> from tf_energy import rbm
        >>> result = rbm.parallel_tempering(rbm.BinaryRBM(3, 2), draws=10, warmup=10, seed=0)
        >>> result.samples.shape
        TensorShape([10, 16, 3])
    """
    owner = "parallel_tempering"
    path = _path([model], init, owner)
    return _temper(path, draws, chains, steps, warmup, rungs, seed, progress, owner)


def trajectory_tempering(
    checkpoints: Iterable[RBM | files.Path],
    draws: int = 1000,
    *,
    chains: int = 16,
    steps: int = 1,
    warmup: int = 1000,
    rungs: int | None = None,
    seed: Seed = None,
    progress: bool = True,
) -> TemperedSamples:
    """Samples the last of some checkpoints, by exchanging states with the earlier ones.

    Training grows a model's modes gradually, where heating can destroy them abruptly, and then few
    replicas get past that point. The rungs lie at and between the checkpoints, wherever the
    warm-up finds them needed.

    Args:
        checkpoints: Models or their files, from the start of training to the model to sample,
            such as `History.models`.
        draws: The number of draws from each chain.
        chains: The number of independent ladders.
        steps: The sweeps between two draws.
        warmup: The sweeps before the first draw, the first half of which place the rungs.
        rungs: The number of models in a ladder, as for `parallel_tempering`.
        seed: The same seed gives the same result.
        progress: Whether a long run shows a progress bar.

    Returns:
        The draws, `(draws, chains, *visible.shape)`, with the swap rates and round trips.

    Example:
        >>> from tf_energy import rbm
        >>> checkpoints = [rbm.BinaryRBM([0] * 3, [0] * 2, [[w, w]] * 3) for w in (0.5, 1)]
        >>> rbm.trajectory_tempering(checkpoints, draws=10, warmup=10).samples.shape
        TensorShape([10, 16, 3])
    """
    owner = "trajectory_tempering"
    if not isinstance(checkpoints, Iterable) or isinstance(checkpoints, str):
        raise invalid("checkpoints", owner, "a list of models or of their files", checkpoints)
    models = [files.load(x) if isinstance(x, str | os.PathLike) else x for x in checkpoints]
    if not models:
        raise invalid("checkpoints", owner, "at least one model", models)
    path = _path(models, None, owner)
    return _temper(path, draws, chains, steps, warmup, rungs, seed, progress, owner)


def _path(models: Sequence[RBM], init: Layer | None, owner: str) -> list[RBM]:
    """Plain views: independent units, then each of the models."""
    start, end = annealing.path_from_independent(models[0], init, owner)
    later = [annealing.path_ends(models[0], model, owner, "checkpoints")[1] for model in models[1:]]
    for model in models:
        model.check_parameters()
    return [start.replace(w=tf.zeros_like(end.w)), end, *later]


def _temper(
    path: list[RBM],
    draws: int,
    chains: int,
    steps: int,
    warmup: int,
    rungs: int | None,
    seed: Seed,
    progress: bool,
    owner: str,
) -> TemperedSamples:
    draws, chains = check_integer("draws", owner, draws), check_integer("chains", owner, chains)
    steps, warmup = check_integer("steps", owner, steps), check_integer("warmup", owner, warmup, 0)
    count = _FIRST_RUNGS if rungs is None else check_integer("rungs", owner, rungs, 2)
    with progress_bar("Tempering", warmup + draws * steps, progress, "sweep") as bar:
        ladder = _Ladder(path, count, chains, Streams.from_seed(seed), bar)
        for share in _TUNING_SHARES if warmup >= 2 / _TUNING_SHARES[0] else ():
            ladder.draw(1, int(share * warmup))
            rates = ladder.swap_rates()
            crowded = rates.mean() < _LOWEST_MEAN_SWAP_RATE and count < _MOST_RUNGS
            count *= 2 if crowded and rungs is None else 1
            ladder.move(_equalized(ladder.positions, rates, count))
        ladder.draw(1, warmup - ladder.sweeps)
        ladder.move(ladder.positions)
        samples = ladder.draw(draws, steps)
    trips = ladder.replicas.trips.numpy()
    # A shorter run may well end before the first replica is back.
    if not trips.any() and draws * steps >= 20 * count:
        _logger.warning(
            "No replica of %s made a round trip, so the weights of modes may be wrong. Raise "
            "`warmup`, `steps` or `rungs`.",
            owner,
        )
    return TemperedSamples(samples, ladder.positions, ladder.swap_rates(), trips)


def _equalized(positions: np.ndarray, swap_rates: np.ndarray, count: int) -> np.ndarray:
    """Returns `count` positions that share the refusals evenly."""
    barrier = np.concatenate([[0], np.cumsum(1.001 - np.nan_to_num(swap_rates))])
    return np.interp(np.linspace(0, barrier[-1], count), barrier, positions)


class _Ladder:
    """Replicas on rungs that can be moved along a path."""

    def __init__(
        self, path: list[RBM], count: int, chains: int, streams: Streams, bar: tqdm
    ) -> None:
        self._path, self._key, self._bar = path, streams.fold(0).keys, bar
        self.positions, self.sweeps = np.linspace(0, 1, count), 0
        layer = path[0].visible
        starts = streams.fold(1).split(chains).split(count)
        inputs = tf.zeros((chains, count, *layer.shape))
        self.replicas = _starting_from(layer.sample_from_inputs(inputs, starts))
        self._capacity = min(_MOST_DRAWS_A_CALL, math.ceil(BLOCK_ENTRIES / (chains * layer.size)))
        self.move(self.positions)

    def move(self, positions: np.ndarray) -> None:
        """Gives each new rung the states of the nearest old one, and empties the tallies."""
        nearest = abs(positions[:, None] - self.positions).argmin(1)
        self.replicas = _starting_from(tf.gather(self.replicas.v, nearest, axis=1))
        self.positions, self._moved_at = positions, self.sweeps
        rungs = [self._model_at(position).leaves() for position in positions]
        self._models = self._path[0].structure().view(map(tf.stack, zip(*rungs, strict=True)))

    def draw(self, count: int, steps: int) -> tf.Tensor:
        """Returns `count` draws from the last rung, `steps` sweeps apart."""
        parts, block = [], max(1, min(self._capacity, 256 // max(steps, 1)))
        for first in range(0, count, block):
            size = min(block, count - first)
            arguments = self._key, self.sweeps, size, steps, *self.replicas
            self.replicas, part = run(_draw, self._models, *arguments, capacity=self._capacity)
            parts.append(part[:size])
            self.sweeps += size * steps
            self._bar.update(size * steps)
        return tf.concat(parts, 0)

    def swap_rates(self) -> np.ndarray:
        """The mean chance of a swap since the last move; NaN for a pair that was offered none."""
        parities = np.bincount(np.arange(self._moved_at, self.sweeps) % 2, minlength=2)
        offers = np.resize(parities, len(self.positions) - 1)
        return self.replicas.acceptance.numpy()[:-1] / np.where(offers, offers, np.nan)

    def _model_at(self, position: float) -> RBM:
        whole, part = divmod(position * (len(self._path) - 1), 1)
        if not part:
            return self._path[int(whole)]
        start, end = self._path[int(whole) : int(whole) + 2]
        return annealing.interpolate(start, end, tf.constant(part, end.dtype))


class LadderState(NamedTuple):
    """The state of all ladders, and their tallies.

    A ladder of `K` plain models is one view whose leaves have an axis of rungs in front.

    Attributes:
        v: `(chains, K, *visible.shape)`. The last rung is the model to sample.
        stage: How far each replica is on its round trip, `(chains, K)`: 0 before it has been on
            the first rung, 1 on its way up from there, and 2 on its way back from the last.
        trips: The round trips completed, `(chains,)`.
        acceptance: The summed probability of swapping each rung with the next, `(K,)`.
    """

    v: tf.Tensor
    stage: tf.Tensor
    trips: tf.Tensor
    acceptance: tf.Tensor


def _starting_from(v: tf.Tensor) -> LadderState:
    """Returns replicas in the states `v`, with empty tallies."""
    chains, rungs = v.shape[:2]
    stage, trips = tf.zeros((chains, rungs), tf.int32), tf.zeros(chains, tf.int32)
    return LadderState(v, stage, trips, tf.zeros(rungs, tf.float64))


def _draw(
    ladder: RBM,
    key: tf.Tensor,
    first: tf.Tensor,
    count: tf.Tensor,
    steps: tf.Tensor,
    *state: tf.Tensor,
    capacity: int,
) -> tuple[LadderState, tf.Tensor]:
    """Makes `count` draws, `steps` sweeps apart, after the `first` sweeps that are done already.

    Returns:
        The replicas, and the draws from the last rung, `(capacity, chains, *visible.shape)`.
    """
    replicas = LadderState(*state)
    top = replicas.v[:, -1]
    streams = Streams(key).split(top.shape[0])
    draws = tf.TensorArray(top.dtype, capacity, element_shape=top.shape)

    def sweep(index: tf.Tensor, replicas: LadderState) -> LadderState:
        return _swap_and_sweep(ladder, replicas, index, streams.fold(index))

    def record(
        index: tf.Tensor, both: tuple[LadderState, tf.TensorArray]
    ) -> tuple[LadderState, tf.TensorArray]:
        done = first + index * steps
        replicas = repeat(done + steps, sweep, both[0], done)
        return replicas, both[1].write(index, replicas.v[:, -1])

    replicas, draws = repeat(count, record, (replicas, draws))
    return replicas, draws.stack()


def _swap_and_sweep(
    ladder: RBM, old: LadderState, index: tf.Tensor, streams: Streams
) -> LadderState:
    """Offers swaps to the even pairs of rungs and the odd ones in turn, then sweeps every rung.

    A replica then keeps its direction until a swap is refused, and does not diffuse.
    """
    chains, count = old.stage.shape
    visible, hidden, rungs = ladder.visible, ladder.hidden, tf.range(count)
    w = tf.reshape(ladder.w, (count, visible.size // count, hidden.size // count))
    partners = tf.clip_by_value(rungs + 1 - 2 * ((rungs + index) % 2), 0, count - 1)

    def through(equation: str, x: tf.Tensor, shape: tuple[int, ...]) -> tf.Tensor:
        return tf.reshape(
            tf.einsum(equation, tf.reshape(x, (x.shape[0], count, -1)), w), (-1, *shape)
        )

    def by_rung(x: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(tf.reshape(x, (chains, count, -1)), 2)

    def of_partner(x: tf.Tensor) -> tf.Tensor:
        return tf.gather(x, partners, axis=1)

    offered = of_partner(old.v)
    both = through("ckn,knm->ckm", tf.concat([old.v, offered], 0), hidden.shape)
    own, theirs = tf.split(both, 2)
    gain = by_rung(hidden.cgfs(theirs) - hidden.cgfs(own))
    gain += by_rung(visible.energies(old.v) - visible.energies(offered))
    chance = tf.exp(tf.minimum(gain + of_partner(gain), 0))
    uniform = streams.fold(2).uniform((count,), ladder.dtype)
    # One rung of a pair decides for both, so rounding cannot make them differ.
    swapped = tf.gather(uniform < chance, tf.minimum(rungs, partners), axis=1)

    inputs = choose(swapped, theirs, own)
    h = hidden.sample_from_inputs(inputs, streams.fold(0))
    v = visible.sample_from_inputs(through("ckm,knm->ckn", h, visible.shape), streams.fold(1))

    stage = tf.where(swapped, of_partner(old.stage), old.stage)
    trips = old.trips + tf.cast(stage[:, 0] == 2, tf.int32)
    stage = tf.where(rungs == 0, 1, tf.where((rungs == count - 1) & (stage == 1), 2, stage))
    tried = tf.cast(partners > rungs, tf.float64)
    acceptance = old.acceptance + tried * tf.cast(tf.reduce_mean(chance, 0), tf.float64)
    return LadderState(v, stage, trips, acceptance)
