"""Changes of parameters that leave the distribution of the visible layer as it is.

The functions that convert a model to another kind return a new one. The others change the model
in place and return it. Each is a pure map of views, which training applies after every update.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from tf_energy._checks import check_number
from tf_energy.rbm import arrays
from tf_energy.rbm.data import Data, Source, WeightedStates
from tf_energy.rbm.energy import checked_gauge
from tf_energy.rbm.gradients import Gradient
from tf_energy.rbm.layers import Layer, Potts
from tf_energy.rbm.layers.base import per_unit
from tf_energy.rbm.model import RBM, CenteredRBM, Model, StandardizedRBM, check_model

# A saturated hidden unit has no variance, and a scale that followed it would reach zero.
_MIN_HIDDEN_VARIANCE = 1e-6


# Conversions.


def center(model: RBM, offset_v: ArrayLike = 0.0, offset_h: ArrayLike = 0.0) -> CenteredRBM:
    """Converts a model to one with offsets.

    >>> from tf_energy import rbm
    >>> model = rbm.center(rbm.BinaryRBM(1, 1, [[2.0]]), offset_v=0.5)
    >>> model.hidden.theta.numpy().tolist()  # The field makes up for the offset.
    [1.0]

    Args:
        model: A model of any kind.
        offset_v, offset_h: A number, or an array of the layer's shape.

    Returns:
        A new `CenteredRBM` with the distribution of `model`.
    """
    return recenter(CenteredRBM(unstandardize(model)), offset_v, offset_h)


def standardize(
    model: RBM,
    offset_v: ArrayLike = 0.0,
    offset_h: ArrayLike = 0.0,
    scale_v: ArrayLike = 1.0,
    scale_h: ArrayLike = 1.0,
) -> StandardizedRBM:
    """Converts a model to one with offsets and scales.

    >>> from tf_energy import rbm
    >>> model = rbm.standardize(rbm.BinaryRBM(1, 1, [[2.0]]), scale_v=0.5)
    >>> model.w.numpy().tolist(), model.plain_weights().numpy().tolist()
    ([[1.0]], [[2.0]])

    Args:
        model: A model of any kind.
        offset_v, offset_h: A number, or an array of the layer's shape.
        scale_v, scale_h: Likewise, and positive.

    Returns:
        A new `StandardizedRBM` with the distribution of `model`.
    """
    standardized = StandardizedRBM(unstandardize(model))
    return restandardize(standardized, offset_v, offset_h, scale_v, scale_h)


def unstandardize(model: RBM) -> RBM:
    """Converts a model to a plain one, without offsets or scales. `uncenter` is the same.

    >>> from tf_energy import rbm
    >>> model = rbm.unstandardize(rbm.CenteredBinaryRBM(1, 1, [[2.0]], offset_v=0.5))
    >>> type(model).__name__, model.hidden.theta.numpy().tolist()
    ('RBM', [-1.0])

    Args:
        model: A model of any kind.

    Returns:
        A new `RBM` with the distribution of `model`.
    """
    check_model(model, "a conversion")
    return model.plain().copy()


uncenter = unstandardize


# Offsets and scales, in place.


def recenter(model: Model, offset_v: ArrayLike = 0.0, offset_h: ArrayLike = 0.0) -> Model:
    """Gives a model other offsets.

    Args:
        model: A `CenteredRBM` or a `StandardizedRBM`.
        offset_v, offset_h: A number, or an array of the layer's shape.

    Returns:
        The same model, changed in place, with its distribution kept.
    """
    check_model(model, "recenter", CenteredRBM, StandardizedRBM)
    return _regauge(model, "recenter", offset_v=offset_v, offset_h=offset_h)


def restandardize(
    model: Model,
    offset_v: ArrayLike = 0.0,
    offset_h: ArrayLike = 0.0,
    scale_v: ArrayLike = 1.0,
    scale_h: ArrayLike = 1.0,
) -> Model:
    """Gives a model other offsets and scales.

    Args:
        model: A `StandardizedRBM`.
        offset_v, offset_h: A number, or an array of the layer's shape.
        scale_v, scale_h: Likewise, and positive.

    Returns:
        The same model, changed in place, with its distribution kept.
    """
    check_model(model, "restandardize", StandardizedRBM)
    offsets = {"offset_v": offset_v, "offset_h": offset_h}
    return _regauge(model, "standardize", **offsets, scale_v=scale_v, scale_h=scale_h)


def center_visible_from_data(
    model: Model, data: Source, sample_weight: ArrayLike | None = None
) -> Model:
    """Sets the visible offsets to the means of the data.

    >>> from tf_energy import rbm
    >>> model = rbm.center_visible_from_data(rbm.CenteredBinaryRBM(2, 1), [[1, 0], [1, 1]])
    >>> model.offset_v.numpy().tolist()
    [1.0, 0.5]

    Args:
        model: A `CenteredRBM`.
        data: Visible states `(n, *visible.shape)`, or anything else that `pcd` takes.
        sample_weight: Positive weights for the rows of an array, `(n,)`.

    Returns:
        The same model, changed in place, with its distribution kept.
    """
    rows = _open(model, data, sample_weight, "center_visible_from_data", CenteredRBM)
    return model.assign(fitted_to_visible(model, rows))


def center_hidden_from_data(
    model: Model, data: Source, sample_weight: ArrayLike | None = None, damping: float = 1.0
) -> Model:
    """Moves the hidden offsets toward the hidden units' means on the data.

    Args:
        model: A `CenteredRBM`.
        data: Visible states `(n, *visible.shape)`, or anything else that `pcd` takes.
        sample_weight: Positive weights for the rows of an array, `(n,)`.
        damping: The fraction of the way to move, from 0 to 1.

    Returns:
        The same model, changed in place, with its distribution kept.
    """
    rows = _open(model, data, sample_weight, "center_hidden_from_data", CenteredRBM)
    return model.assign(fitted_to_hidden(model, rows.states(), damping))


def center_from_data(model: Model, data: Source, sample_weight: ArrayLike | None = None) -> Model:
    """Sets the offsets of both layers to their means on the data.

    >>> from tf_energy import rbm
    >>> model = rbm.center_from_data(rbm.CenteredBinaryRBM(2, 1), [[1, 0], [1, 1]])
    >>> model.offset_v.numpy().tolist(), model.offset_h.numpy().tolist()
    ([1.0, 0.5], [0.5])

    Args:
        model: A `CenteredRBM`.
        data: Visible states `(n, *visible.shape)`, or anything else that `pcd` takes.
        sample_weight: Positive weights for the rows of an array, `(n,)`.

    Returns:
        The same model, changed in place, with its distribution kept.
    """
    rows = _open(model, data, sample_weight, "center_from_data", CenteredRBM)
    return model.assign(fitted_to_hidden(fitted_to_visible(model, rows), rows.states()))


def standardize_visible_from_data(
    model: Model, data: Source, sample_weight: ArrayLike | None = None, epsilon: float = 0.0
) -> Model:
    """Sets the visible offsets and scales to the means and standard deviations of the data.

    A unit that never varies gets the scale 1.

    Args:
        model: A `StandardizedRBM`.
        data: Visible states `(n, *visible.shape)`, or anything else that `pcd` takes.
        sample_weight: Positive weights for the rows of an array, `(n,)`.
        epsilon: Added to each variance before the root is taken.

    Returns:
        The same model, changed in place, with its distribution kept.
    """
    rows = _open(model, data, sample_weight, "standardize_visible_from_data", StandardizedRBM)
    return model.assign(fitted_to_visible(model, rows, epsilon))


def standardize_hidden_from_v(
    model: Model,
    v: Source,
    sample_weight: ArrayLike | None = None,
    damping: float = 1.0,
    epsilon: float = 0.0,
) -> Model:
    """Moves the hidden offsets and squared scales toward the units' means and variances on `v`.

    Args:
        model: A `StandardizedRBM`.
        v: Visible states `(n, *visible.shape)`, or anything else that `pcd` takes.
        sample_weight: Positive weights for the rows of an array, `(n,)`.
        damping: The fraction of the way to move, from 0 to 1.
        epsilon: Added to each variance before the root is taken.

    Returns:
        The same model, changed in place, with its distribution kept.
    """
    rows = _open(model, v, sample_weight, "standardize_hidden_from_v", StandardizedRBM)
    return model.assign(fitted_to_hidden(model, rows.states(), damping, epsilon))


def standardize_from_data(
    model: Model, data: Source, sample_weight: ArrayLike | None = None, epsilon: float = 0.0
) -> Model:
    """Sets the offsets and scales of both layers to their means and deviations on the data.

    >>> from tf_energy import rbm
    >>> model = rbm.standardize_from_data(rbm.BinaryStandardizedRBM(2, 1), [[1, 0], [0, 1]])
    >>> model.offset_v.numpy().tolist(), model.scale_v.numpy().tolist()
    ([0.5, 0.5], [0.5, 0.5])

    Args:
        model: A `StandardizedRBM`.
        data: Visible states `(n, *visible.shape)`, or anything else that `pcd` takes.
        sample_weight: Positive weights for the rows of an array, `(n,)`.
        epsilon: Added to each variance before the root is taken.

    Returns:
        The same model, changed in place, with its distribution kept.
    """
    rows = _open(model, data, sample_weight, "standardize_from_data", StandardizedRBM)
    fitted = fitted_to_visible(model, rows, epsilon)
    return model.assign(fitted_to_hidden(fitted, rows.states(), 1.0, epsilon))


# Potts colours and the scale of the hidden units, in place.


def zerosum(model: Model) -> Model:
    """Makes the plain model's fields and weights sum to zero over the colours of Potts layers.

    >>> from tf_energy import rbm
    >>> model = rbm.RBM(rbm.Potts([[1.0, 2.0, 6.0]]), rbm.Binary(shape=(1,)))
    >>> rbm.zerosum(model).visible.theta.numpy().tolist()
    [[-2.0, -1.0, 3.0]]

    Args:
        model: A model of any kind. One without a Potts layer stays as it is.

    Returns:
        The same model, changed in place, with its distribution kept.
    """
    check_model(model, "zerosum")
    return model.assign(in_zerosum_gauge(model.snapshot()))


def zerosum_gradient(gradient: Gradient, model: RBM) -> Gradient:
    """Removes the part of a gradient that would take a model out of the zero-sum gauge.

    Args:
        gradient: Such as `model.free_energy_gradient` returns.
        model: The model that it belongs to.

    Returns:
        A new gradient of the same shapes.
    """
    visible, hidden, w = gradient
    if isinstance(model.visible, Potts):
        visible = {**visible, "theta": _without_color_mean(visible["theta"])}
        scale = 1.0 if model.scale_v is None else model.along_visible(model.scale_v)
        w -= scale * tf.reduce_mean(w / scale, len(model.visible.shape) - 1, keepdims=True)
    if isinstance(model.hidden, Potts):
        hidden = {**hidden, "theta": _without_color_mean(hidden["theta"])}
        scale = 1.0 if model.scale_h is None else model.scale_h
        w -= scale * tf.reduce_mean(w / scale, -1, keepdims=True)
    return Gradient(visible, hidden, w)


def rescale_activations(layer: Layer, factor: ArrayLike) -> Layer:
    """Divides the units of a layer by a factor.

    >>> from tf_energy import rbm
    >>> layer = rbm.rescale_activations(rbm.Gaussian(theta=[6.0]), 2.0)
    >>> layer.mean_from_inputs().numpy().tolist()
    [3.0]

    Args:
        layer: Any layer. Discrete and `nsReLU` units have no scale, and stay as they are.
        factor: A positive number, or an array of the layer's shape.

    Returns:
        The same layer, changed in place.
    """
    factor = per_unit("factor", "rescale_activations", factor, layer, positive=True)
    return layer.assign(layer.rescaled(factor))


def rescale_hidden(model: Model, factor: ArrayLike) -> Model:
    """Divides the hidden units by a factor. `log Z` drops by the sum of `log(factor)`.

    Args:
        model: A model of any kind. Discrete and `nsReLU` hidden units stay as they are.
        factor: A positive number, or an array of the layer's shape.

    Returns:
        The same model, changed in place, with the distribution of `v` kept.
    """
    check_model(model, "rescale_hidden")
    factor = per_unit("factor", "rescale_hidden", factor, model.hidden, positive=True)
    return model.assign(with_hidden_divided(model.snapshot(), factor))


def rescale_weights(model: Model) -> Model:
    """Rescales the hidden units so that their `weight_norms()` are 1, or stay 0.

    >>> from tf_energy import rbm
    >>> model = rbm.rescale_weights(rbm.HopfieldRBM([0.0, 0.0], [[0.0], [4.0]]))
    >>> model.w.numpy().tolist(), model.hidden.gamma.numpy().tolist()
    ([[0.0], [1.0]], [0.0625])

    Args:
        model: A model of any kind. Discrete and `nsReLU` hidden units stay as they are.

    Returns:
        The same model, changed in place, with the distribution of `v` kept.
    """
    check_model(model, "rescale_weights")
    return rescale_hidden(model, unit_norm_factor(model))


def rescale_hidden_activations(model: Model) -> Model:
    """Rescales the hidden units so that `scale_h` is 1.

    Args:
        model: A `StandardizedRBM`. Discrete and `nsReLU` hidden units stay as they are.

    Returns:
        The same model, changed in place, with the distribution of `v` kept.
    """
    check_model(model, "rescale_hidden_activations", StandardizedRBM)
    return model.assign(with_hidden_divided(model.snapshot(), model.scale_h))


# The same, from views to views.


def with_visible_gauge(model: Model, offset: tf.Tensor, scale: tf.Tensor | None = None) -> Model:
    """Moves the visible offsets, and the scales if given."""
    moved = {"hidden": model.hidden.shifted(model.inputs_h_from_v(offset)), "offset_v": offset}
    if scale is not None:
        moved |= {"w": model.w * model.along_visible(scale / model.scale_v), "scale_v": scale}
    return model.replace(**moved)


def with_hidden_gauge(model: Model, offset: tf.Tensor, scale: tf.Tensor | None = None) -> Model:
    """Moves the hidden offsets, and the scales if given."""
    moved = {"visible": model.visible.shifted(model.inputs_v_from_h(offset)), "offset_h": offset}
    if scale is not None:
        moved |= {"w": model.w * (scale / model.scale_h), "scale_h": scale}
    return model.replace(**moved)


def toward_hidden_moments(
    model: Model,
    mean: tf.Tensor,
    var: tf.Tensor | None,
    damping: float | tf.Tensor,
    epsilon: float | tf.Tensor,
) -> Model:
    """Moves the hidden offsets, and any scales, the fraction `damping` toward these moments."""
    assert model.offset_h is not None
    offset = (1 - damping) * model.offset_h + damping * mean
    if var is None or model.scale_h is None:
        return with_hidden_gauge(model, offset)
    target = tf.maximum(var + epsilon, _MIN_HIDDEN_VARIANCE)
    scale = tf.sqrt((1 - damping) * tf.square(model.scale_h) + damping * target)
    return with_hidden_gauge(model, offset, scale)


def fitted_to_visible(model: Model, data: Data, epsilon: float = 0.0) -> Model:
    """Sets the visible offsets, and any scales, from data."""
    scale = np.sqrt(data.summary.var + check_number("epsilon", "standardization", epsilon, 0))
    scale = arrays.as_float(np.where(scale > 0, scale, 1), model.dtype)
    offset = arrays.as_float(data.summary.mean, model.dtype)
    return with_visible_gauge(model, offset, None if model.scale_v is None else scale)


def fitted_to_hidden(
    model: Model, blocks: Iterable[WeightedStates], damping: float = 1.0, epsilon: float = 0.0
) -> Model:
    """Moves the hidden offsets, and any scales, toward the moments of `h` on some rows."""
    damping = check_number("damping", "standardization", damping, 0, 1)
    epsilon = check_number("epsilon", "standardization", epsilon, 0)
    total, mean, var = 0.0, 0.0, 0.0
    for v, weights in blocks:
        moments = model.total_meanvar_h_from_v(v, weights)
        block_mean, block_var = (np.asarray(each, np.float64) for each in moments)
        total += weights.sum()
        share, gap = weights.sum() / total, block_mean - mean
        mean, var = mean + share * gap, (1 - share) * (var + share * gap**2) + share * block_var
    if not total:
        raise ValueError("`data` must have at least one row; got none.")
    mean, var = arrays.as_float(mean, model.dtype), arrays.as_float(var, model.dtype)
    return toward_hidden_moments(model, mean, var, damping, epsilon)


def in_zerosum_gauge(model: Model) -> Model:
    """See `zerosum`."""
    if isinstance(model.visible, Potts):
        model = _visible_in_zerosum_gauge(model)
    if isinstance(model.hidden, Potts):
        model = _visible_in_zerosum_gauge(model.mirrored()).mirrored()
    return model


def with_hidden_divided(model: Model, factor: tf.Tensor) -> Model:
    """See `rescale_hidden`."""
    if not model.hidden.scale_powers:
        return model
    changes: dict[str, Layer | tf.Tensor] = {"hidden": model.hidden.rescaled(factor)}
    if model.offset_h is not None:
        changes["offset_h"] = model.offset_h / factor
    if model.scale_h is not None:
        return model.replace(**changes, scale_h=model.scale_h / factor)
    return model.replace(**changes, w=model.w * factor)


def unit_norm_factor(model: RBM) -> tf.Tensor:
    """The factor of `rescale_hidden` that gives each hidden unit's weights the norm 1."""
    norms = model.weight_norms()
    return 1 / tf.where(norms == 0, tf.ones_like(norms), norms)


def _visible_in_zerosum_gauge(model: Model) -> Model:
    axis = len(model.visible.shape) - 1
    scale = 1.0 if model.scale_v is None else model.along_visible(model.scale_v)
    excess = tf.reduce_mean(model.w * (1 / scale), axis, keepdims=True)
    # A one-hot site passes `excess` on whatever its colour, so the hidden fields can take it over.
    passed = excess
    if model.offset_v is not None:
        passed *= 1 - tf.reduce_sum(model.along_visible(model.offset_v), axis, keepdims=True)
    shift = tf.reduce_sum(passed, list(range(axis + 1)))
    return model.replace(
        visible=model.visible.replace(theta=_without_color_mean(model.visible.theta)),
        hidden=model.hidden.shifted(shift if model.scale_h is None else shift / model.scale_h),
        w=model.w - excess * scale,
    )


def _without_color_mean(x: tf.Tensor) -> tf.Tensor:
    return x - tf.reduce_mean(x, -1, keepdims=True)


def _regauge(model: Model, owner: str, **gauge: ArrayLike) -> Model:
    values = checked_gauge(model, owner, **gauge)
    moved = with_visible_gauge(model, values["offset_v"], values.get("scale_v"))
    return model.assign(with_hidden_gauge(moved, values["offset_h"], values.get("scale_h")))


def _open(
    model: RBM, data: Source, sample_weight: ArrayLike | None, owner: str, kind: type[RBM]
) -> Data:
    check_model(model, owner, kind)
    return Data(model.visible, data, sample_weight, owner)
