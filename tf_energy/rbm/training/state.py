"""What training needs, besides the model, to go on exactly where it stopped."""

from __future__ import annotations

import dataclasses
from typing import ClassVar, TypeVar

import keras
import numpy as np
import pandas as pd
import tensorflow as tf
from numpy.typing import ArrayLike

from tf_energy._checks import check_choice, check_integer, check_number
from tf_energy.rbm import annealing
from tf_energy.rbm.data import Data, Feed, Position, Source
from tf_energy.rbm.gradients import Penalties
from tf_energy.rbm.model import RBM
from tf_energy.rbm.streams import Seed, Streams
from tf_energy.rbm.training.reservoir import COARSE_STEP, STEP, Population, Reservoir
from tf_energy.rbm.training.update import Chains, StaticOptions
from tf_energy.rbm.views import assign_all

State = TypeVar("State", bound="TrainingState")

_SWEEPS_TO_PART_COPIES = 20
_ANNEALING_STREAM = 2**62  # Each update has the stream of its own number.


@dataclasses.dataclass(frozen=True)
class Settings(Penalties):
    """The defaults of `pcd`, which describes each field."""

    regularize_unstandardized: bool = True
    batch_size: int = 128
    steps: int = 5
    shuffle: bool = True
    zerosum: bool = True
    rescale: bool = True
    damping: float = 0.01
    epsilon_v: float = 0.0
    epsilon_h: float = 0.0
    bfloat16: bool = False
    average: bool | None = None

    def check(self, owner: str) -> None:
        """Raises unless every field is in its range."""
        self.strengths(owner)
        check_integer("batch_size", owner, self.batch_size)
        check_integer("steps", owner, self.steps, 1 if owner == "ptt" else 0)
        check_number("damping", owner, self.damping, 0, 1)
        check_number("epsilon_v", owner, self.epsilon_v, 0)
        check_number("epsilon_h", owner, self.epsilon_h, 0)
        check_choice("average", owner, self.average, (True, False, None))
        for flag in ("shuffle", *StaticOptions._fields):
            check_choice(flag, owner, getattr(self, flag), (True, False))

    def static(self) -> StaticOptions:
        """Returns the part that is compiled in."""
        return StaticOptions(*(getattr(self, name) for name in StaticOptions._fields))


@dataclasses.dataclass(frozen=True)
class Weighting:
    """What a call gave besides its rows, and the next must not lose.

    Attributes:
        rows: Stands for the rows: a checksum of an array, or the dataset itself.
        weighted: Whether the rows had unequal weights.
    """

    rows: int | tf.data.Dataset | None = None
    weighted: bool = False
    sample_weight: np.ndarray | None = None
    moments: tf.Tensor | None = None


class Average(tf.Module):
    """The two sets of parameters of a run that averages, each in the order of `model.leaves()`.

    Attributes:
        latest: Those that the optimizer moves and the chains follow.
        mean: Their running average, which the model holds.
        count: How many updates the average counts as having seen.
    """

    def __init__(self, model: RBM) -> None:
        super().__init__()
        values = model.snapshot().leaves()
        self.latest = [tf.Variable(value, trainable=False) for value in values]
        self.mean = [tf.Variable(value, trainable=False) for value in values]
        self.count = tf.Variable(0.0, trainable=False, dtype=tf.float64)

    def differs_from(self, model: RBM) -> bool:
        """Whether something other than training has changed the model."""
        pairs = zip(self.mean, model.leaves(), strict=True)
        # Reading by `value` is quicker than by `numpy`, which shows in a short call.
        return not all(np.array_equal(mean.value(), leaf.value()) for mean, leaf in pairs)

    def restart(self, model: RBM) -> None:
        """Goes on from `model`, and forgets the updates before."""
        assign_all([*self.latest, *self.mean], 2 * model.snapshot().leaves())
        self.count.assign(0, read_value=False)

    def named_variables(self) -> dict[str, tf.Variable]:
        """Returns every variable under its name in a file."""
        sets = {"latest": self.latest, "mean": self.mean}
        named = {f"average_{k}_{i}": x for k, each in sets.items() for i, x in enumerate(each)}
        return named | {"average_count": self.count}


class TrainingState(tf.Module):
    """What `pcd` returns. Pass it back as `state=` to go on; it is then advanced in place.

    `tf.train.Checkpoint(model=model, state=state)` saves all of it but the call's arguments.

    Args:
        model: The model in training. A later call must bring one with the same layers.
        chains: The first visible and hidden states of the persistent chains.
        optimizer: The Keras optimizer.
        seed: The seed of every random number of the run.
        settings: The options of the last call, which are the defaults of the next.

    Attributes:
        given_rate: The constant learning rate before any callback changed it; 0 for a schedule.
    """

    method: ClassVar[str] = "pcd"

    def __init__(
        self,
        model: RBM,
        chains: Chains,
        optimizer: keras.optimizers.Optimizer,
        seed: int,
        settings: Settings,
    ) -> None:
        super().__init__()
        self.optimizer, self.settings = optimizer, settings
        self.given_rate = _constant_rate(optimizer)
        self.layers = self.layers_of(model)
        self.weighting = Weighting()
        self.feed: Feed | None = None  # Kept for a dataset, whose own order may not repeat.
        self.average: Average | None = None
        self._visible = tf.Variable(chains.visible, trainable=False, name="visible")
        self._hidden = tf.Variable(chains.hidden, trainable=False, name="hidden")
        self._seed = tf.Variable(seed, trainable=False, name="seed", dtype=tf.int64)
        self._progress = tf.Variable([0, 0, 0], trainable=False, name="progress", dtype=tf.int64)

    @staticmethod
    def layers_of(model: RBM) -> str:
        """Describes the layers, which a model that goes on from this state must share."""
        return f"{model.dtype.name} {model.visible!r} and {model.hidden!r}"

    @property
    def chains(self) -> tf.Tensor:
        """The persistent visible states of all replicas, `(chains, *visible.shape)`."""
        return self._visible.read_value()

    @property
    def hidden_chains(self) -> tf.Tensor:
        """The hidden states that go with them, `(chains, *hidden.shape)`."""
        return self._hidden.read_value()

    @property
    def iteration(self) -> int:
        """The number of updates so far."""
        return int(self._progress.value().numpy()[0])

    @property
    def position(self) -> Position:
        """The epoch, from 0, and how many of its rows have been used."""
        _, epoch, used = self._progress.value().numpy().tolist()
        return epoch, used

    @property
    def seed(self) -> int:
        """Together with `iteration` and `position`, this fixes every random number to come."""
        return int(self._seed.value())

    def advance(self, chains: Chains, iteration: int, position: Position) -> None:
        """Records the outcome of some updates."""
        self._visible.assign(chains.visible, read_value=False)
        self._hidden.assign(chains.hidden, read_value=False)
        self._progress.assign(np.array([iteration, *position], np.int64), read_value=False)

    def named_variables(self) -> dict[str, tf.Variable]:
        """Returns every variable, the optimizer's included, under its name in a file."""
        slots = enumerate(self.optimizer.variables)
        return {
            "visible": self._visible,
            "hidden": self._hidden,
            "seed": self._seed,
            "progress": self._progress,
            **{f"optimizer_{index}": variable.value for index, variable in slots},
            **(self.average.named_variables() if self.average else {}),
        }


class PTTState(TrainingState):
    """What `ptt` returns: a `TrainingState` that also knows `log Z` and equilibrium samples.

    Both belong to the model as training left it. Asking for them does not change the run.

    Args:
        model, chains, optimizer, seed, settings: As for `TrainingState`.
    """

    method = "ptt"
    reservoir: Reservoir

    @property
    def log_partition(self) -> float:
        """The `log Z` of the model, from a few sweeps of the reservoir.

        With hundreds of hidden units it can be several nats too low: check it with `evidence`.
        """
        return float(self._population(COARSE_STEP, self.streams()).log_partition)

    @property
    def checkpoints(self) -> list[RBM]:
        """Up to 64 of the models that were frozen on the way, oldest first."""
        return [each.model.copy() for each in self.reservoir.trajectory.checkpoints]

    def likelihood_curve(self, data: Source, sample_weight: ArrayLike | None = None) -> pd.Series:
        """Scores data under each checkpoint and the present model, whose `log Z` are known.

        Args:
            data: Rows, in the forms that `ptt` takes.
            sample_weight: For an array, `(n,)` finite and positive weights.

        Returns:
            The mean log-likelihood, by the number of updates.
        """
        models = {each.iteration: each[1:] for each in self.reservoir.trajectory.checkpoints}
        models[self.iteration] = self._model(), self.log_partition
        rows = Data(self._model().visible, data, sample_weight, "likelihood_curve")
        total = rows.summary.rows * rows.summary.mean_weight
        curve = -np.array([log_z for _, log_z in models.values()])
        for v, weights in rows.states():
            curve -= [weights @ each.free_energy(v).numpy() / total for each, _ in models.values()]
        return pd.Series(curve, pd.Index(list(models), name="updates"), name="log-likelihood")

    def sample(self, count: int = 1000, seed: Seed = None) -> tf.Tensor:
        """Draws from the model with each mode in its share, however high the barriers.

        Args:
            count: The number of samples.
            seed: The same seed gives the same result.

        Returns:
            Visible states, `(count, *visible.shape)`.
        """
        count, streams = check_integer("count", "sample", count), Streams.from_seed(seed)
        population = self._population(STEP, streams.fold(0))
        order = np.argsort(streams.fold(1).uniform((count,), tf.float64))
        v = tf.gather(population.samples, population.chosen(count, streams.fold(2))[order])
        plain, path = population.model.plain(), np.ones(1 + _SWEEPS_TO_PART_COPIES)
        anchors = self.reservoir.anchors.read_value()
        return annealing.walk(plain, plain, v, path, streams.fold(3), False, anchors)[0]

    def streams(self) -> Streams:
        """The random stream for annealing the reservoir after this update."""
        return Streams.from_seed(self.seed).fold(_ANNEALING_STREAM + self.iteration)

    def named_variables(self) -> dict[str, tf.Variable]:
        return super().named_variables() | self.reservoir.named_variables()

    def _model(self) -> RBM:
        assert self.average is not None
        return self.reservoir.trajectory.view(self.average.mean)

    def _population(self, step: float, streams: Streams) -> Population:
        frozen = self.reservoir.population()
        population = frozen.annealed(self._model(), self.reservoir.anchors, step, streams)
        if population is None:
            raise FloatingPointError("Annealing overflowed, so the model may have no finite Z.")
        return population


def _constant_rate(optimizer: keras.optimizers.Optimizer) -> float:
    rates = (float(v.numpy()) for v in optimizer.variables if v.name == "learning_rate")
    return next(rates, 0.0)
