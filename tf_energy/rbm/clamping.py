"""Gibbs sampling with some units held fixed."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tf_energy._checks import check_number, invalid
from tf_energy.rbm import sampling
from tf_energy.rbm.compiler import repeat
from tf_energy.rbm.layers import Layer, Potts
from tf_energy.rbm.likelihood import checked_states
from tf_energy.rbm.model import RBM, check_model
from tf_energy.rbm.streams import Seed, Streams

_OWNER = "sample_clamped"


def sample_clamped(
    model: RBM,
    v: Any,
    *,
    sites: Any = (),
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
    """
    check_model(model, _OWNER)
    v, hidden = checked_states(model, v, _OWNER), {} if hidden is None else hidden
    if not isinstance(hidden, Mapping):
        raise invalid("hidden", _OWNER, "a dict from the numbers of units to values", hidden)
    masks = _mask(model.visible, sites, "sites"), _mask(model.hidden, list(hidden), "hidden")
    values = _values(model.hidden, hidden)
    return sampling.run_chains(_gibbs, model, v, steps, seed, *masks, values)


def _mask(layer: Layer, sites: Any, argument: str) -> tf.Tensor:
    """Which sites are chosen, in a shape that broadcasts against states."""
    chosen = np.asarray(sorted(sites) if isinstance(sites, set) else sites)
    count = math.prod(layer.site_shape)
    if chosen.dtype != bool or chosen.shape != layer.site_shape:
        whole = chosen.dtype.kind in "iu" and chosen.ndim <= 1
        if chosen.size and not (whole and chosen.min() >= 0 and chosen.max() < count):
            allowed = f"numbered from 0 to {count - 1}"
            allowed += f", or a mask of shape {layer.site_shape}" if argument == "sites" else ""
            raise invalid(argument, _OWNER, allowed, sites)
        chosen = np.isin(np.arange(count), chosen).reshape(layer.site_shape)
    return tf.constant(chosen[..., None] if isinstance(layer, Potts) else chosen)


def _values(layer: Layer, given: Mapping[int, float]) -> tf.Tensor:
    """A state of the layer that has the given values."""
    values = np.full(layer.site_shape, getattr(layer, "values", [0])[0], float)
    for unit, value in given.items():
        values.flat[unit] = check_number("hidden", _OWNER, value)
    if isinstance(layer, Potts):
        if not np.isin(values, range(layer.colors)).all():
            raise invalid("hidden", _OWNER, f"colours from 0 to {layer.colors - 1}", given)
        return layer.encode(tf.constant(values.astype(np.int32)))
    state = tf.constant(values, layer.dtype)
    layer.check_domain(state, "hidden", _OWNER)
    return state


def _gibbs(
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
