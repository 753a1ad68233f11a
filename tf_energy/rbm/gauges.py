"""Changes of parameters that leave the distribution of the visible layer as it is.

The functions that convert a model to another kind return a new one. The others change the model
in place and return it. Each is a pure map of views, which training applies after every update.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from tf_energy._checks import check_number
from tf_energy.rbm import arrays
from tf_energy.rbm.data import Data, Rows, unpack
from tf_energy.rbm.gradients import Gradient
from tf_energy.rbm.layers import Layer, Potts
from tf_energy.rbm.model import RBM, CenteredRBM, StandardizedRBM, check_model

Model = TypeVar("Model", bound=RBM)

# A saturated hidden unit has no variance, and a scale that followed it would reach zero.
_MIN_HIDDEN_VARIANCE = 1e-6


# Conversions.


def center(model: RBM, offset_v: Any = 0.0, offset_h: Any = 0.0) -> CenteredRBM:
    """Returns a new centered model with these offsets and the distribution of `model`."""
    plain = unstandardize(model)
    return recenter(CenteredRBM(plain.visible, plain.hidden, plain.w), offset_v, offset_h)


def standardize(
    model: RBM, offset_v: Any = 0.0, offset_h: Any = 0.0, scale_v: Any = 1.0, scale_h: Any = 1.0
) -> StandardizedRBM:
    """Returns a new standardized model with this gauge and the distribution of `model`."""
    plain = unstandardize(model)
    standardized = StandardizedRBM(plain.visible, plain.hidden, plain.w)
    return restandardize(standardized, offset_v, offset_h, scale_v, scale_h)


def unstandardize(model: RBM) -> RBM:
    """Returns a new plain model with the distribution of `model`, whatever its kind."""
    check_model(model, "a conversion")
    return model.plain().copy()


uncenter = unstandardize


# Offsets and scales, in place.


def recenter(model: Model, offset_v: Any = 0.0, offset_h: Any = 0.0) -> Model:
    """Gives a centered or standardized model these offsets."""
    check_model(model, "recenter", CenteredRBM, StandardizedRBM)
    return _regauge(model, "recenter", offset_v=offset_v, offset_h=offset_h)


def restandardize(
    model: Model, offset_v: Any = 0.0, offset_h: Any = 0.0, scale_v: Any = 1.0, scale_h: Any = 1.0
) -> Model:
    """Gives a standardized model these offsets and scales."""
    check_model(model, "restandardize", StandardizedRBM)
    offsets = {"offset_v": offset_v, "offset_h": offset_h}
    return _regauge(model, "standardize", **offsets, scale_v=scale_v, scale_h=scale_h)


def center_visible_from_data(model: Model, data: Any, sample_weight: Any = None) -> Model:
    """Sets the visible offsets to the mean of `data`, which takes the forms that `pcd` takes."""
    rows = _open(model, data, sample_weight, "center_visible_from_data", CenteredRBM)
    return model.assign(fitted_to_visible(model, rows))


def center_hidden_from_data(
    model: Model, data: Any, sample_weight: Any = None, damping: float = 1.0
) -> Model:
    """Moves the hidden offsets the fraction `damping` of the way to the mean of `h` on `data`."""
    rows = _open(model, data, sample_weight, "center_hidden_from_data", CenteredRBM)
    return model.assign(fitted_to_hidden(model, rows.blocks(), damping))


def center_from_data(model: Model, data: Any, sample_weight: Any = None) -> Model:
    """Sets the offsets of both layers to their means on `data`."""
    rows = _open(model, data, sample_weight, "center_from_data", CenteredRBM)
    return model.assign(fitted_to_hidden(fitted_to_visible(model, rows), rows.blocks()))


def standardize_visible_from_data(
    model: Model, data: Any, sample_weight: Any = None, epsilon: float = 0.0
) -> Model:
    """Sets the visible offsets to the mean and the scales to `sqrt(var + epsilon)`, or 1 for 0."""
    rows = _open(model, data, sample_weight, "standardize_visible_from_data", StandardizedRBM)
    return model.assign(fitted_to_visible(model, rows, epsilon))


def standardize_hidden_from_v(
    model: Model, v: Any, sample_weight: Any = None, damping: float = 1.0, epsilon: float = 0.0
) -> Model:
    """Moves the hidden offsets and squared scales to the mean and `var + epsilon` of `h` on `v`.

    They go the fraction `damping` of the way.
    """
    rows = _open(model, v, sample_weight, "standardize_hidden_from_v", StandardizedRBM)
    return model.assign(fitted_to_hidden(model, rows.blocks(), damping, epsilon))


def standardize_from_data(
    model: Model, data: Any, sample_weight: Any = None, epsilon: float = 0.0
) -> Model:
    """Sets the offsets and scales of both layers from `data`."""
    rows = _open(model, data, sample_weight, "standardize_from_data", StandardizedRBM)
    fitted = fitted_to_visible(model, rows, epsilon)
    return model.assign(fitted_to_hidden(fitted, rows.blocks(), 1.0, epsilon))


# Potts colours and the scale of the hidden units, in place.


def zerosum(model: Model) -> Model:
    """Makes the plain model's fields and weights sum to zero over the colours of Potts layers."""
    check_model(model, "zerosum")
    return model.assign(in_zerosum_gauge(model.snapshot()))


def zerosum_gradient(gradient: Gradient, model: RBM) -> Gradient:
    """Returns `gradient` less the part that would take `model` out of the zero-sum gauge."""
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


def rescale_activations(layer: Layer, factor: Any) -> Layer:
    """Divides the units of a layer by the positive `factor`, if they have a scale."""
    return layer.assign(layer.rescaled(_positive("factor", "rescale_activations", factor, layer)))


def rescale_hidden(model: Model, factor: Any) -> Model:
    """Divides the hidden units by the positive `factor`, if they have a scale.

    `log Z` then drops by the sum of `log(factor)`.
    """
    check_model(model, "rescale_hidden")
    factor = _positive("factor", "rescale_hidden", factor, model.hidden)
    return model.assign(with_hidden_divided(model.snapshot(), factor))


def rescale_weights(model: Model) -> Model:
    """Rescales hidden units that have a scale so that `weight_norms()` are 1, or stay 0."""
    check_model(model, "rescale_weights")
    return rescale_hidden(model, unit_norm_factor(model))


def rescale_hidden_activations(model: Model) -> Model:
    """Absorbs `scale_h` into hidden units that have a scale, which leaves it at 1."""
    check_model(model, "rescale_hidden_activations", StandardizedRBM)
    return rescale_hidden(model, model.scale_h)


# The same, from views to views.


def with_visible_gauge(model: Model, offset: tf.Tensor, scale: Any = None) -> Model:
    """Moves the visible offsets, and the scales if given."""
    moved = {"hidden": model.hidden.shifted(model.inputs_h_from_v(offset)), "offset_v": offset}
    if scale is not None:
        moved |= {"w": model.w * model.along_visible(scale / model.scale_v), "scale_v": scale}
    return model.replace(**moved)


def with_hidden_gauge(model: Model, offset: tf.Tensor, scale: Any = None) -> Model:
    """Moves the hidden offsets, and the scales if given."""
    moved = {"visible": model.visible.shifted(model.inputs_v_from_h(offset)), "offset_h": offset}
    if scale is not None:
        moved |= {"w": model.w * (scale / model.scale_h), "scale_h": scale}
    return model.replace(**moved)


def toward_hidden_moments(model: Model, mean: Any, var: Any, damping: Any, epsilon: Any) -> Model:
    """Moves the hidden offsets, and any scales, the fraction `damping` toward these moments."""
    offset = (1 - damping) * model.offset_h + damping * mean
    if model.scale_h is None:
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
    model: Model, blocks: Iterable[Rows], damping: float = 1.0, epsilon: float = 0.0
) -> Model:
    """Moves the hidden offsets, and any scales, toward the moments of `h` on some rows."""
    damping = check_number("damping", "standardization", damping, 0, 1)
    epsilon = check_number("epsilon", "standardization", epsilon, 0)
    total, mean, var = 0.0, 0.0, 0.0
    for packed, weights in blocks:
        moments = model.total_meanvar_h_from_v(unpack(model.visible, packed), weights)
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
    changes: dict[str, Any] = {"hidden": model.hidden.rescaled(factor)}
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


def _regauge(model: Model, owner: str, **gauge: Any) -> Model:
    values = {}
    for name, value in gauge.items():
        layer = model.visible if name.endswith("_v") else model.hidden
        if name.startswith("scale"):
            values[name] = _positive(name, owner, value, layer)
        else:
            values[name] = arrays.finite_array(name, owner, value, layer.shape, layer.dtype)
    moved = with_visible_gauge(model, values["offset_v"], values.get("scale_v"))
    return model.assign(with_hidden_gauge(moved, values["offset_h"], values.get("scale_h")))


def _positive(argument: str, owner: str, value: Any, layer: Layer) -> tf.Tensor:
    values = arrays.finite_array(argument, owner, value, layer.shape, layer.dtype)
    arrays.require(argument, owner, "positive", values, values > 0)
    return values


def _open(model: RBM, data: Any, sample_weight: Any, owner: str, kind: type[RBM]) -> Data:
    check_model(model, owner, kind)
    return Data(model.visible, data, sample_weight, owner)
