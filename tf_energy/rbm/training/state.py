"""What training needs, besides the model, to go on exactly where it stopped."""

from __future__ import annotations

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_energy._checks import invalid
from tf_energy.rbm import files
from tf_energy.rbm.model import RBM
from tf_energy.rbm.training.feed import Feed, Position
from tf_energy.rbm.training.settings import Settings
from tf_energy.rbm.training.update import Chains

FORMAT_VERSION = "1"
_GROUP = "training_state"


class TrainingState(tf.Module):
    """What `pcd` returns. Pass it back as `state=` to go on; it is then advanced in place.

    `tf.train.Checkpoint(model=model, state=state)` saves all of it but the settings.

    Attributes:
        optimizer: The Keras optimizer.
        given_rate: Its constant learning rate before any callback changed it; 0 for a schedule.
        settings: The options of the last call, which are the defaults of the next.
    """

    def __init__(
        self, chains: Chains, optimizer: keras.optimizers.Optimizer, seed: int, settings: Settings
    ) -> None:
        super().__init__()
        self.optimizer, self.settings = optimizer, settings
        self.given_rate = _constant_rate(optimizer)
        self.feed: Feed | None = None  # Kept for a dataset, whose own order may not repeat.
        self._visible = tf.Variable(chains.visible, trainable=False, name="visible")
        self._hidden = tf.Variable(chains.hidden, trainable=False, name="hidden")
        self._seed = tf.Variable(seed, trainable=False, name="seed", dtype=tf.int64)
        self._progress = tf.Variable([0, 0, 0], trainable=False, name="progress", dtype=tf.int64)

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
        return int(self._progress.numpy()[0])

    @property
    def position(self) -> Position:
        """The epoch, from 0, and how many of its rows have been used."""
        _, epoch, used = self._progress.numpy().tolist()
        return epoch, used

    @property
    def seed(self) -> int:
        """Together with `iteration` and `position`, this fixes every random number to come."""
        return int(self._seed.numpy())

    def advance(self, chains: Chains, iteration: int, position: Position) -> None:
        """Records the outcome of some updates."""
        self._visible.assign(chains.visible, read_value=False)
        self._hidden.assign(chains.hidden, read_value=False)
        self._progress.assign(np.array([iteration, *position], np.int64), read_value=False)

    def named_variables(self) -> dict[str, Any]:
        """Returns every variable, the optimizer's included, under its name in a file."""
        slots = enumerate(self.optimizer.variables)
        return {
            "visible": self._visible,
            "hidden": self._hidden,
            "seed": self._seed,
            "progress": self._progress,
            **{f"optimizer_{index}": variable.value for index, variable in slots},
        }


def write_checkpoint(path: files.Path, model: RBM, state: TrainingState) -> None:
    """Replaces `path` by a model file that also holds the state."""
    with files.writing(path) as file:
        files.write_model(file, model)
        group = file.create_group(_GROUP)
        group["format_version"] = FORMAT_VERSION
        group["optimizer_type"] = type(state.optimizer).__name__
        group.attrs["given_rate"] = state.given_rate
        for name, variable in state.named_variables().items():
            files.write_array(group, name, variable.numpy())


def read_checkpoint(path: files.Path, model: RBM, state: TrainingState) -> RBM:
    """Fills a new state from `path`, and returns the stored model, which must be like `model`."""
    with files.reading(path) as file:
        stored = files.read_model(file, (type(model.visible), type(model.hidden)))
        if _GROUP not in file:
            raise ValueError("it holds a model but no training state, and will not be overwritten.")
        if _description(stored) != _description(model):
            raise invalid("model", "pcd", f"the stored {stored.dtype.name} {stored!r}", model)
        group, variables = file[_GROUP], state.named_variables()
        files.check_version(group, "format_version", FORMAT_VERSION)
        kind = files.read_text(group, "optimizer_type")
        names = set(group) - {"format_version", "optimizer_type"}
        if kind != type(state.optimizer).__name__ or names != set(variables):
            raise invalid("optimizer", "pcd", f"set up like the stored {kind}", state.optimizer)
        rate_is_new = group.attrs.get("given_rate", state.given_rate) != state.given_rate
        values = {name: files.read_array(group, name) for name in variables}
        for name, value in values.items():
            if value.shape != variables[name].shape:
                allowed = f"of shape {variables[name].shape}, for this `batch_size` and optimizer"
                raise invalid(name, "the stored state", allowed, value.shape)
    for name, value in values.items():
        variables[name].assign(value)
    if rate_is_new and state.given_rate:  # As after the advice of a `DivergenceError`.
        state.optimizer.learning_rate = state.given_rate
    return stored


def _description(model: RBM) -> tuple[Any, ...]:
    layers = type(model.visible), type(model.hidden)
    return layers, model.dtype, [tuple(leaf.shape) for leaf in model.leaves()]


def _constant_rate(optimizer: keras.optimizers.Optimizer) -> float:
    rates = (float(v.numpy()) for v in optimizer.variables if v.name == "learning_rate")
    return next(rates, 0.0)
