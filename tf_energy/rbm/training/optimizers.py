"""Keras optimizers as values, so that a new one of the same kind needs no new compilation."""

from __future__ import annotations

import json

import keras
import numpy as np
import tensorflow as tf

from tf_energy._checks import invalid
from tf_energy._runtime import internals
from tf_energy._runtime.distribution import in_scope_of, outside_strategy
from tf_energy.rbm.data import Data
from tf_energy.rbm.layers import Layer
from tf_energy.rbm.model import RBM

_DEFAULT_NAME = "pcd_default"
_LAST_START = 300


def default_optimizer(method: str = "pcd") -> keras.optimizers.Optimizer:
    """Adam, at a rate that falls to 0.00005 in 8,000 updates.

    At a higher rate, updates drive the chains out of narrow modes, which then get too much weight
    once training stops. Averaging does not remove that bias, only the noise.

    `ptt` limits each step, so it can afford the higher rates that deep modes need to converge.
    More momentum would make the weights of its modes swing, which uses up that limit.
    """
    first, power, momentum = (0.04, 1, 0.5) if method == "ptt" else (5e-3, 2, 0.9)
    rate = keras.optimizers.schedules.PolynomialDecay(first, 8000, 5e-5, power=power)
    return keras.optimizers.Adam(rate, beta_1=momentum, name=_DEFAULT_NAME)


def is_default(optimizer: keras.optimizers.Optimizer) -> bool:
    """Whether `default_optimizer` made it."""
    return bool(optimizer.name == _DEFAULT_NAME)


def scale_and_mean(
    optimizer: keras.optimizers.Optimizer, model: RBM, data: Data
) -> tuple[np.ndarray | None, np.ndarray | None]:
    """The size and the mean of each visible unit, where the default optimizer adapts to them."""
    if not is_default(optimizer):
        return None, None
    mean, var = data.summary.mean, data.summary.var
    scale = np.sqrt(np.maximum(var + mean**2, 1)) if model.visible.scale_powers else None
    return scale, mean if model.offset_v is None else None


def first_updates(hidden: Layer) -> tf.Tensor:
    """When the default optimizer of `ptt` starts each hidden unit, broadcastable to `hidden.shape`.

    Units that start together all saturate on the data's main split, and none is left to tell the
    smaller clusters apart. One that starts later learns what the earlier ones have left.
    """
    count = hidden.num_sites
    shape = hidden.site_shape + (1,) * (len(hidden.shape) - len(hidden.site_shape))
    return tf.constant(np.arange(count).reshape(shape) * _LAST_START // count, tf.int64)


def trainable(model: RBM) -> list[tf.Variable]:
    """The variables that the optimizer moves, in the order of `Gradient.leaves`."""
    variables = [*model.visible.leaves(), *model.hidden.leaves(), model.w]
    for variable in variables:
        variable.path = variable.name.partition(":")[0]  # Muon expects this of a Keras variable.
    return variables


def built(
    optimizer: keras.optimizers.Optimizer | str | None, model: RBM
) -> keras.optimizers.Optimizer:
    """Returns the optimizer, given itself, its name or None, with its variables made."""
    if optimizer is None or isinstance(optimizer, str):
        name = optimizer
        optimizer = outside_strategy(lambda: keras.optimizers.get(name) or default_optimizer())
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        raise invalid("optimizer", "training", "a Keras optimizer or its name", optimizer)
    if optimizer.use_ema:
        allowed = "without `use_ema`: gauge moves between updates make such an average meaningless"
        raise invalid("optimizer", "training", allowed, optimizer)
    if not optimizer.built:
        # Keras wants both made in one scope. Its slots only store values here, so a copy will do.
        home = optimizer.variables[0].value
        alike = type(home) is type(model.w)
        in_scope_of(home, lambda: optimizer.build(trainable(model if alike else model.copy())))
    return optimizer


def recipe(optimizer: keras.optimizers.Optimizer) -> tuple[object, ...] | None:
    """Returns what optimizers with the same program share, or None if that cannot be told.

    A constant learning rate is a variable, and so no part of it.
    """
    schedule = internals.schedule_of(optimizer)
    constant = any(variable.name == "learning_rate" for variable in optimizer.variables)
    # Exclusions from weight decay, like a subclass's own arguments, are missing from a config.
    complete = _stock(optimizer) and not internals.has_decay_exclusions(optimizer)
    if not complete or not (constant or schedule) or hasattr(optimizer, "inner_optimizer"):
        return None
    try:
        config = optimizer.get_config() | {"name": None}
    except NotImplementedError:
        return None
    if constant:
        del config["learning_rate"]
    text = json.dumps(config, sort_keys=True, default=repr)
    return type(optimizer), text, None if constant or _stock(schedule) else schedule


def clone(optimizer: keras.optimizers.Optimizer, model: RBM) -> keras.optimizers.Optimizer:
    """Returns an optimizer with the same recipe, built on another model."""
    config, schedule = optimizer.get_config(), internals.schedule_of(optimizer)
    if schedule is not None:
        # A stock schedule is shared by recipe, so later changes to this one must not show.
        copied = type(schedule).from_config(schedule.get_config()) if _stock(schedule) else schedule
        config["learning_rate"] = copied
    return built(type(optimizer)(**config), model)


def carry_state_over(old: keras.optimizers.Optimizer, new: keras.optimizers.Optimizer) -> None:
    """Lets an unused optimizer go on from one with the same recipe, at its own constant rate."""
    if new is not old and not int(new.iterations) and recipe(new) and recipe(new) == recipe(old):
        for source, target in zip(old.variables, new.variables, strict=True):
            if target.name != "learning_rate":
                target.assign(source)


def _stock(instance: object) -> bool:
    return type(instance).__module__.startswith("keras.")
