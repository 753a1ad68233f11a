"""Starting values for training."""

from __future__ import annotations

import math
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from tf_energy._checks import check_number
from tf_energy.rbm import gauges
from tf_energy.rbm.data import Data, Source, take_labels
from tf_energy.rbm.energy import checked_gauge
from tf_energy.rbm.layers import Discrete, Layer
from tf_energy.rbm.model import RBM, Model, check_model
from tf_energy.rbm.streams import Noise, Seed, Streams

Module = TypeVar("Module", bound=RBM | Layer)

# Keeps the weights apart from what another function draws with the same seed.
_WEIGHT_STREAM = 2**40
_MIN_ROWS_TO_IMITATE = 20


def initialize(
    model: Module,
    data: Source | None = None,
    sample_weight: ArrayLike | None = None,
    *,
    epsilon: float = 1e-6,
    seed: Seed = None,
) -> Module:
    """Gives a model or a layer the parameters from which training should start.

    The visible layer, alone, then matches the mean of each unit in `data`, and its variance where
    it can. The hidden layer gets default parameters, and the weights are small and random. Offsets
    and scales are set from the data, and Potts layers are put in the zero-sum gauge.

    >>> from tf_energy import rbm
    >>> model = rbm.initialize(rbm.BinaryRBM(2, 3), [[1, 0], [1, 0], [1, 1], [0, 1]], seed=0)
    >>> model.visible.mean_from_inputs().numpy().round(2).tolist()
    [0.75, 0.5]

    Args:
        model: A model or a layer.
        data: An array or a dataset, as `pcd` takes them. Without it, all units get defaults.
        sample_weight: `(n,)` finite and positive weights for an array.
        epsilon: Keeps means off the ends of their range, and is added to variances.
        seed: The same seed gives the same weights.

    Returns:
        The same model or layer, changed in place.
    """
    epsilon = check_number("epsilon", "initialize", epsilon, 0, 0.5)
    if not isinstance(model, Layer):
        check_model(model, "initialize")
    layer = model.visible if isinstance(model, RBM) else model
    take_labels(layer, data, reset=True)
    rows = None if data is None else Data(layer, data, sample_weight, "initialize")
    mean, var = (None, None) if rows is None else (rows.summary.mean, rows.summary.var)
    visible = layer.initialized(mean, var, epsilon)
    if not isinstance(model, RBM):
        return model.assign(visible)
    fresh = model.replace(visible=visible, hidden=model.hidden.initialized())
    neutral = {name: float(name.startswith("scale")) for name in model.gauge_names}
    fresh = fresh.replace(**checked_gauge(model, "initialize", **neutral))
    fresh = gauges.in_zerosum_gauge(with_random_weights(fresh, rows, seed, epsilon=epsilon))
    if rows is not None and fresh.offset_v is not None:
        fresh = gauges.fitted_to_hidden(gauges.fitted_to_visible(fresh, rows), rows.states())
    return model.assign(fresh)


def initialize_w(
    model: Model,
    data: Source | None = None,
    sample_weight: ArrayLike | None = None,
    *,
    scale: float = 0.1,
    epsilon: float = 1e-6,
    seed: Seed = None,
) -> Model:
    """Draws small random weights, and leaves the layers as they are.

    Args:
        model: A model of any kind.
        data: An array or a dataset, as `pcd` takes them; by default the visible layer alone stands
            for the data.
        sample_weight: Positive weights for the rows of an array, `(n,)`.
        scale: About how large the inputs to the hidden units will be on the data.
        epsilon: Added to the mean squared size of a row, so that zeros give finite weights.
        seed: The same seed gives the same weights.

    Returns:
        The same model, changed in place.
    """
    check_model(model, "initialize_w")
    scale = check_number("scale", "initialize_w", scale, 0)
    epsilon = check_number("epsilon", "initialize_w", epsilon, 0)
    rows = None if data is None else Data(model.visible, data, sample_weight, "initialize_w")
    return model.assign(with_random_weights(model, rows, seed, scale, epsilon))


def independent_units(data: Data) -> Layer | None:
    """Returns a view of a visible layer that imitates the data, if there is enough of it."""
    summary = data.summary
    if summary.rows < _MIN_ROWS_TO_IMITATE:
        return None
    if isinstance(data.layer, Discrete):
        return data.layer.initialized(summary.mean, summary.var, 1 / summary.rows)
    return data.layer.initialized(summary.mean, summary.var) if summary.var.all() else None


def with_random_weights(
    model: Model, data: Data | None, seed: Seed, scale: float = 0.1, epsilon: float = 1e-6
) -> Model:
    """Returns a view with the weights of `initialize_w`."""
    if data is None:
        mean, var = (each.numpy() for each in model.visible.meanvar_from_inputs())
    else:
        mean, var = data.summary.mean, data.summary.var
    square = var + mean**2
    if model.offset_v is not None:
        square = var + (mean - np.asarray(model.offset_v)) ** 2
    if model.scale_v is not None:
        square = square / np.square(model.scale_v)
    streams = Streams.from_seed(seed).fold(_WEIGHT_STREAM)
    w = Noise(streams, tuple(model.w.shape), model.dtype).normal()
    w *= scale / math.sqrt(np.sum(square) + epsilon)
    return model.replace(w=w if model.scale_h is None else w * model.scale_h)
