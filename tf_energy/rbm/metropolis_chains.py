"""Metropolis sampling, at other temperatures than the model's own."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_energy._checks import check_integer, check_number
from tf_energy.rbm import arrays
from tf_energy.rbm.compiler import repeat
from tf_energy.rbm.model import RBM, check_model
from tf_energy.rbm.sampling import finish_sweep, run_chains
from tf_energy.rbm.streams import Seed, Streams


def metropolis(model: RBM, v: Any, beta: Any = 1.0, steps: int = 1, seed: Seed = None) -> tf.Tensor:
    """Samples the law proportional to `exp(-beta F(v))`, with Gibbs sweeps as proposals.

    Args:
        model: The model.
        v: Where the chains start, `(*batch, *visible.shape)`.
        beta: The inverse temperature, at least 0. At 1 every proposal is accepted.
        steps: The number of proposals.
        seed: The same seed gives the same result.

    Returns:
        Where the chains end, shaped like `v`.
    """
    check_model(model, "metropolis")
    if not tf.is_tensor(beta):
        beta = check_number("beta", "metropolis", beta, 0)
    v, beta = model.visible.check_shape(v, "v"), arrays.as_float(beta, model.dtype)
    return run_chains(_metropolis, model, v, steps, seed, beta)


def metropolis_trajectory(
    model: RBM, v: Any, length: int, beta: Any = 1.0, steps: int = 1, seed: Seed = None
) -> tf.Tensor:
    """Returns `length` states of `metropolis` chains, `steps` apart: `(length, *v.shape)`.

    The first is `v` itself.
    """
    check_model(model, "metropolis_trajectory")
    streams = Streams.from_seed(seed)
    states = [arrays.as_float(model.visible.check_shape(v, "v"), model.dtype)]
    for index in range(1, check_integer("length", "metropolis_trajectory", length)):
        states.append(metropolis(model, states[-1], beta, steps, streams.fold(index)))
    return tf.stack(states)


def cold_metropolis(model: RBM, v: Any, steps: int = 1) -> tf.Tensor:
    """Moves `v` `steps` times to its mode given the mean of `h`, which never raises `F(v)`.

    This is deterministic, and ends in a local minimum of the free energy.
    """
    check_model(model, "cold_metropolis")
    return run_chains(_descend, model, model.visible.check_shape(v, "v"), steps, 0)


def _metropolis(
    model: RBM, v: tf.Tensor, steps: tf.Tensor, beta: tf.Tensor, streams: Streams
) -> tf.Tensor:
    def evaluated(v: tf.Tensor) -> tuple[tf.Tensor, ...]:
        inputs = model.inputs_h_from_v(v)
        return v, inputs, model.free_energy_from_inputs(v, inputs)

    def step(index: tf.Tensor, old: tuple[tf.Tensor, ...]) -> tuple[tf.Tensor, ...]:
        new = evaluated(finish_sweep(model, old[1], streams.fold(index).fold(0)))
        luck = streams.fold(index).fold(1).uniform((), model.dtype)
        # Written as a refusal, so that a start with infinite free energy is left at beta = 1.
        refused = tf.math.log(luck) > (1 - beta) * (new[2] - old[2])
        return tuple(
            tf.where(refused[(..., *[None] * (len(kept.shape) - 1))], kept, proposed)
            for kept, proposed in zip(old, new, strict=True)
        )

    return repeat(steps, step, evaluated(v))[0]


def _descend(model: RBM, v: tf.Tensor, steps: tf.Tensor, streams: Streams) -> tf.Tensor:
    return repeat(steps, lambda _, v: model.mode_v_from_h(model.mean_h_from_v(v)), v)
