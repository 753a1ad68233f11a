"""What happens before the first update of a run."""

from __future__ import annotations

import math
import numbers
from typing import Any

import tensorflow as tf

from tf_energy._checks import check_integer, invalid
from tf_energy.rbm import arrays, gauges, sampling
from tf_energy.rbm.data import Data, Rows
from tf_energy.rbm.initialization import with_random_weights
from tf_energy.rbm.model import RBM
from tf_energy.rbm.streams import Seed, Streams
from tf_energy.rbm.training import optimizers, update
from tf_energy.rbm.training.replicas import beside
from tf_energy.rbm.training.settings import Settings
from tf_energy.rbm.training.state import TrainingState
from tf_energy.rbm.training.update import Chains, Switches

# The first hidden offsets need only be near, since every update moves them.
_ROWS_FOR_OFFSETS = 4096


def switches_of(settings: Settings) -> Switches:
    """Returns the part of the settings that is compiled in."""
    return Switches(*(getattr(settings, name) for name in Switches._fields))


def begin(
    model: RBM,
    data: Data,
    chains: Any,
    optimizer: Any,
    settings: Settings,
    seed: Seed,
    learning: bool,
) -> tuple[RBM, TrainingState]:
    """Returns a view of the parameters to start from, and a new state. Changes nothing."""
    streams = Streams.from_seed(seed)
    first = _prepared(model, data, settings, streams, learning)
    states, built = _first_chains(first, chains, streams), optimizers.built(optimizer, model)
    run_seed = int(streams.fold(2).keys.numpy()) >> 1
    return first, beside(None, lambda: TrainingState(states, built, run_seed, settings))


def with_distinct_units(model: RBM, data: Data, seed: Seed) -> RBM:
    """Draws all-zero weights anew: equal hidden units get equal gradients, and never come apart."""
    return model if tf.reduce_any(model.w != 0) else with_random_weights(model, data, seed)


def _prepared(model: RBM, data: Data, settings: Settings, streams: Streams, learning: bool) -> RBM:
    """Returns a view of the model in the gauge of the run."""
    model = model.snapshot()
    if learning:
        model = with_distinct_units(model, data, streams)
    if model.offset_v is not None:
        packed, weights = next(data.windows())
        stride = math.ceil(len(weights) / _ROWS_FOR_OFFSETS)
        model = gauges.fitted_to_visible(model, data, settings.epsilon_v)
        sample = Rows(packed[::stride], weights[::stride])
        model = gauges.fitted_to_hidden(model, [sample], 1.0, settings.epsilon_h)
    return update.in_gauge(model, switches_of(settings))[0]


def _first_chains(model: RBM, chains: Any, streams: Streams) -> Chains:
    """Returns chains from visible states, or from a number of draws of the visible layer alone."""
    layer = model.visible
    if isinstance(chains, numbers.Integral):
        count = check_integer("chains", "pcd", chains)
        v = layer.sample_from_inputs(tf.zeros((count, *layer.shape)), streams.fold(0).split(count))
    else:
        v = arrays.as_float(chains, model.dtype)
        if v.shape[1:] != layer.shape or not v.shape.rank or not len(v):
            raise invalid("chains", "pcd", f"a number, or rows of shape {layer.shape}", v.shape)
        layer.check_domain(v, "chains", "pcd")
    return Chains(v, sampling.draw_hidden(model, v, streams.fold(1).split(len(v))))
