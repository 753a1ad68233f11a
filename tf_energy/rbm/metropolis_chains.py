"""Sampling other laws than the model's own: at other temperatures, or with units held fixed."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from tf_energy._checks import check_integer, check_number, invalid
from tf_energy._runtime.steps import repeat
from tf_energy.rbm import arrays, sampling
from tf_energy.rbm.energy import States
from tf_energy.rbm.layers import Layer, Potts, nsReLU
from tf_energy.rbm.likelihood import checked_states
from tf_energy.rbm.model import RBM, check_model
from tf_energy.rbm.sampling import choose, finish_sweep, run_chains
from tf_energy.rbm.streams import Seed, Streams


def metropolis(
    model: RBM, v: States, beta: float | tf.Tensor = 1.0, steps: int = 1, seed: Seed = None
) -> tf.Tensor:
    """Samples the law proportional to `exp(-beta F(v))`, with Gibbs sweeps as proposals.

    Args:
        model: The model.
        v: Where the chains start, `(*batch, *visible.shape)`.
        beta: The inverse temperature, at least 0. At 1 every proposal is accepted.
        steps: The number of proposals.
        seed: The same seed gives the same result.

    Returns:
        Where the chains end, shaped like `v`.

    Example:
        >>> from tf_energy import rbm
        >>> model = rbm.BinaryRBM([0, 0, 0], [-3, 0], [[2, 0], [2, 0], [2, 0]])
        >>> rbm.metropolis(model, [[0, 0, 0]], beta=10.0, steps=100, seed=0).numpy()
        array([[1., 1., 1.]], dtype=float32)
    """
    check_model(model, "metropolis")
    if not tf.is_tensor(beta):
        beta = check_number("beta", "metropolis", beta, 0)
    v, beta = model.visible.check_shape(v, "v"), arrays.as_float(beta, model.dtype)
    return run_chains(_metropolis, model, v, steps, seed, beta)


def sample_at_temperature(
    model: RBM, v: tf.Tensor, temperature: float, steps: int, streams: Streams
) -> tf.Tensor:
    """Samples `exp(-F(v) / temperature)`, also where `metropolis` would refuse every proposal.

    The proposals are sweeps of the model whose whole energy is divided by the temperature. Its law
    differs only through the entropy of the hidden units, which the last half of the steps corrects.
    """
    plain, beta = model.plain(), 1 / temperature
    # Dividing a unit that has no scale of its own by the root keeps its spread as it was.
    root = math.sqrt(beta) if isinstance(plain.hidden, nsReLU) else beta

    def scaled(layer: Layer, factor: float) -> Layer:
        linear = [name for name in layer.parameters if name not in ("eta", "xi")]
        return layer.replace(**{name: factor * getattr(layer, name) for name in linear})

    proposal = plain.replace(
        visible=scaled(plain.visible, beta), hidden=scaled(plain.hidden, root), w=root * plain.w
    )
    v = proposal.sample_v_from_v(v, steps // 2, streams.fold(0))
    arguments = tf.constant(beta, model.dtype), proposal
    return run_chains(_metropolis, plain, v, steps - steps // 2, streams.fold(1), *arguments)


def metropolis_trajectory(
    model: RBM,
    v: States,
    length: int,
    beta: float | tf.Tensor = 1.0,
    steps: int = 1,
    seed: Seed = None,
) -> tf.Tensor:
    """Runs `metropolis`, and keeps states along the way.

    Args:
        model: The model.
        v: Where the chains start, `(*batch, *visible.shape)`.
        length: The number of states to keep, the first of which is `v`.
        beta: The inverse temperature, at least 0.
        steps: The proposals between two kept states.
        seed: The same seed gives the same result.

    Returns:
        The states, `(length, *v.shape)`.

    Example:
        >>> from tf_energy import rbm
        >>> rbm.metropolis_trajectory(rbm.BinaryRBM(3, 2), [[0, 0, 0]], length=5).shape
        TensorShape([5, 1, 3])
    """
    check_model(model, "metropolis_trajectory")
    streams = Streams.from_seed(seed)
    states = [arrays.as_float(model.visible.check_shape(v, "v"), model.dtype)]
    for index in range(1, check_integer("length", "metropolis_trajectory", length)):
        states.append(metropolis(model, states[-1], beta, steps, streams.fold(index)))
    return tf.stack(states)


def cold_metropolis(model: RBM, v: States, steps: int = 1) -> tf.Tensor:
    """Descends to a local minimum of the free energy, without any randomness.

    Each step moves `v` to its mode given the mean of `h`, which never raises `F(v)`.

    Args:
        model: The model.
        v: Where to start, `(*batch, *visible.shape)`.
        steps: The number of steps.

    Returns:
        Where the descent ends, shaped like `v`.

    Example:
        >>> from tf_energy import rbm
        >>> model = rbm.BinaryRBM([0, 0, 0], [-3, 0], [[2, 0], [2, 0], [2, 0]])
        >>> rbm.cold_metropolis(model, [[1, 1, 0]]).numpy()
        array([[1., 1., 1.]], dtype=float32)
    """
    check_model(model, "cold_metropolis")
    return run_chains(_descend, model, model.visible.check_shape(v, "v"), steps, 0)


def _metropolis(
    model: RBM,
    v: tf.Tensor,
    steps: tf.Tensor,
    beta: tf.Tensor,
    proposal: RBM | None = None,
    *,
    streams: Streams,
) -> tf.Tensor:
    def evaluated(v: tf.Tensor) -> tuple[tf.Tensor, ...]:
        """Adds the proposal's inputs, and by how much the target's energy exceeds its own."""
        inputs = model.inputs_h_from_v(v)
        energy = model.free_energy_from_inputs(v, inputs)
        if proposal is None:
            return v, inputs, (beta - 1) * energy
        inputs = proposal.inputs_h_from_v(v)
        return v, inputs, beta * energy - proposal.free_energy_from_inputs(v, inputs)

    def step(index: tf.Tensor, old: tuple[tf.Tensor, ...]) -> tuple[tf.Tensor, ...]:
        new = evaluated(finish_sweep(proposal or model, old[1], streams.fold(index).fold(0)))
        uniform = streams.fold(index).fold(1).uniform((), model.dtype)
        # Written as a refusal, so that a start with infinite free energy is left at beta = 1.
        refused = tf.math.log(uniform) > old[2] - new[2]
        return tuple(choose(refused, *pair) for pair in zip(old, new, strict=True))

    return repeat(steps, step, evaluated(v))[0]


def _descend(model: RBM, v: tf.Tensor, steps: tf.Tensor, streams: Streams) -> tf.Tensor:
    return repeat(steps, lambda _, v: model.mode_v_from_h(model.mean_h_from_v(v)), v)


def sample_clamped(
    model: RBM,
    v: States,
    *,
    sites: ArrayLike | set[int] = (),
    hidden: Mapping[int, float] | None = None,
    steps: int = 100,
    seed: Seed = None,
) -> tf.Tensor:
    """Samples the visible layer given some of its own sites, some hidden units, or both.

    Sites and units are numbered from 0, as in a flattened `site_shape`.

    Args:
        model: The model.
        v: Where the chains start, `(*batch, *visible.shape)`.
        sites: The sites that keep their values in `v`: numbers, or a boolean mask.
        hidden: The value at which to hold each of some hidden units, such as `{3: 2.0}`. For a
            Potts site it is the number of a colour.
        steps: The number of Gibbs sweeps.
        seed: The same seed gives the same result.

    Returns:
        Where the chains end, shaped like `v`.

    Example:
        >>> from tf_energy import rbm
        >>> model = rbm.BinaryRBM([0, 0, 0], [-3, 0], [[2, 0], [2, 0], [2, 0]])
        >>> rbm.sample_clamped(model, [[0, 0, 0]], sites=[0], seed=0).numpy()[:, 0]
        array([0.], dtype=float32)
    """
    check_model(model, "sample_clamped")
    v, hidden = checked_states(model, v, "sample_clamped"), {} if hidden is None else hidden
    if not isinstance(hidden, Mapping):
        allowed = "a dict from the numbers of units to values"
        raise invalid("hidden", "sample_clamped", allowed, hidden)
    masks = _mask(model.visible, sites, "sites"), _mask(model.hidden, list(hidden), "hidden")
    values = _values(model.hidden, hidden)
    return run_chains(_clamped_sweeps, model, v, steps, seed, *masks, values)


def _mask(layer: Layer, sites: ArrayLike | set[int], argument: str) -> tf.Tensor:
    """Which sites are chosen, in a shape that broadcasts against states."""
    chosen = np.asarray(sorted(sites) if isinstance(sites, set) else sites)
    count = layer.num_sites
    if chosen.dtype != bool or chosen.shape != layer.site_shape:
        whole = chosen.dtype.kind in "iu" and chosen.ndim <= 1
        if chosen.size and not (whole and chosen.min() >= 0 and chosen.max() < count):
            allowed = f"numbered from 0 to {count - 1}"
            allowed += f", or a mask of shape {layer.site_shape}" if argument == "sites" else ""
            raise invalid(argument, "sample_clamped", allowed, sites)
        chosen = np.isin(np.arange(count), chosen).reshape(layer.site_shape)
    return tf.constant(chosen[..., None] if isinstance(layer, Potts) else chosen)


def _values(layer: Layer, given: Mapping[int, float]) -> tf.Tensor:
    """A state of the layer that has the given values."""
    values = np.full(layer.site_shape, getattr(layer, "values", [0])[0], float)
    for unit, value in given.items():
        values.flat[unit] = check_number("hidden", "sample_clamped", value)
    if isinstance(layer, Potts):
        if not np.isin(values, range(layer.colors)).all():
            allowed = f"colours from 0 to {layer.colors - 1}"
            raise invalid("hidden", "sample_clamped", allowed, given)
        return layer.encode(tf.constant(values.astype(np.int32)))
    state = tf.constant(values, layer.dtype)
    layer.check_domain(state, "hidden", "sample_clamped")
    return state


def _clamped_sweeps(
    model: RBM,
    v: tf.Tensor,
    steps: tf.Tensor,
    held_v: tf.Tensor,
    held_h: tf.Tensor,
    h: tf.Tensor,
    streams: Streams,
) -> tf.Tensor:
    # Given one layer the units of the other are independent, so the free ones keep their law.
    def sweep(index: tf.Tensor, v: tf.Tensor) -> tf.Tensor:
        drawn = tf.where(held_h, h, sampling.draw_hidden(model, v, streams.fold(index).fold(0)))
        return tf.where(held_v, v, sampling.draw_visible(model, drawn, streams.fold(index).fold(1)))

    return repeat(steps, sweep, v)
