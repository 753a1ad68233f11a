"""The energy of a model and what follows from it in closed form. Samplers build on this."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import ClassVar, Self

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from tf_energy._runtime import map_blocks, require_tensorflow
from tf_energy.rbm import arrays
from tf_energy.rbm.arrays import Array, Shape
from tf_energy.rbm.layers import Layer
from tf_energy.rbm.layers.base import States, per_unit
from tf_energy.rbm.streams import Streams
from tf_energy.rbm.views import Parametrized, T, run

MeanVar = tuple[tf.Tensor, tf.Tensor]

_PAIRS = {"visible": "hidden", "w": "w", "offset_v": "offset_h", "scale_v": "scale_h"}
_OPPOSITE = _PAIRS | {right: left for left, right in _PAIRS.items()}


class Energy(Parametrized):
    """Two layers and the weights between them: the part of an `RBM` that compiled kernels use."""

    visible: Layer
    hidden: Layer
    w: tf.Variable | tf.Tensor
    # A subclass holds variables in those that `gauge_names` lists. None saves the arithmetic.
    gauge_names: ClassVar[tuple[str, ...]] = ()
    offset_v: tf.Variable | tf.Tensor | None = None
    offset_h: tf.Variable | tf.Tensor | None = None
    scale_v: tf.Variable | tf.Tensor | None = None
    scale_h: tf.Variable | tf.Tensor | None = None

    @property
    def dtype(self) -> tf.DType:
        """float32 or float64."""
        return self.visible.dtype

    def check_parameters(self) -> None:
        """Raises unless every parameter is finite and within its range."""
        self.visible.check_parameters()
        self.hidden.check_parameters()
        owner = type(self).__name__
        arrays.finite_array("w", owner, self.w, self.w.shape, self.dtype)
        checked_gauge(self, owner, **{name: getattr(self, name) for name in self.gauge_names})

    # Energies.

    def standardized_v(self, v: States) -> tf.Tensor:
        """Returns `(v - offset_v) / scale_v`, which is what the weights see."""
        return _standardized(arrays.as_float(self._v(v), self.dtype), self.offset_v, self.scale_v)

    def standardized_h(self, h: States) -> tf.Tensor:
        """Returns `(h - offset_h) / scale_h`, which is what the weights see."""
        return _standardized(arrays.as_float(self._h(h), self.dtype), self.offset_h, self.scale_h)

    def inputs_h_from_v(self, v: States) -> tf.Tensor:
        """Returns the input that each hidden unit gets, `(*batch, *hidden.shape)`."""
        inputs = self._through_weights(self.standardized_v(v), self.visible, self.hidden, "")
        return _standardized(inputs, None, self.scale_h)

    def inputs_v_from_h(self, h: States) -> tf.Tensor:
        """Returns the input that each visible unit gets, `(*batch, *visible.shape)`."""
        inputs = self._through_weights(self.standardized_h(h), self.hidden, self.visible, "b")
        return _standardized(inputs, None, self.scale_v)

    def interaction_energy(self, v: States, h: States) -> tf.Tensor:
        """Returns the part of the energy that the weights carry. Batch axes broadcast."""
        centered = _standardized(arrays.as_float(self._h(h), self.dtype), self.offset_h, None)
        return -arrays.sum_last(self.inputs_h_from_v(v) * centered, len(self.hidden.shape))

    def energy(self, v: States, h: States) -> tf.Tensor:
        """Returns `E(v, h)`, `(*batch,)`. The batch axes of `v` and `h` broadcast."""
        return self.interaction_energy(v, h) + self.visible.energy(v) + self.hidden.energy(h)

    def free_energy(self, v: States) -> tf.Tensor:
        """Returns `F(v)`, minus the log of the sum of `exp(-E(v, h))` over `h`, `(*batch,)`."""
        return map_rows(_free_energy, self, self._v(v), self.visible.shape)

    def free_energy_from_inputs(self, v: tf.Tensor, inputs: tf.Tensor) -> tf.Tensor:
        """Returns `F(v)` where `inputs_h_from_v(v)` is known already."""
        free_energy = self.visible.energy(v) - self.hidden.cgf(inputs)
        if self.offset_h is None:
            return free_energy
        return free_energy + arrays.sum_last(inputs * self.offset_h, len(self.hidden.shape))

    def delta_energy(self) -> tf.Tensor:
        """Returns the constant by which the energy exceeds that of the equivalent plain model."""
        zeros = (tf.zeros(layer.shape, self.dtype) for layer in (self.visible, self.hidden))
        return self.interaction_energy(*zeros)

    def weight_norms(self) -> tf.Tensor:
        """Returns the norm of each hidden unit's weights in the plain model, `hidden.shape`."""
        axes = list(range(len(self.visible.shape)))
        return tf.sqrt(tf.reduce_sum(tf.square(self.plain_weights()), axes))

    # One layer given the other.

    def mean_h_from_v(self, v: States) -> tf.Tensor:
        """Returns the mean of `h` given `v`, `(*batch, *hidden.shape)`."""
        return self._h_given(v, "mean_from_inputs")

    def mean_v_from_h(self, h: States) -> tf.Tensor:
        """Returns the mean of `v` given `h`, `(*batch, *visible.shape)`."""
        return self._v_given(h, "mean_from_inputs")

    def var_h_from_v(self, v: States) -> tf.Tensor:
        """Returns the variance of `h` given `v`, `(*batch, *hidden.shape)`."""
        return self._h_given(v, "var_from_inputs")

    def var_v_from_h(self, h: States) -> tf.Tensor:
        """Returns the variance of `v` given `h`, `(*batch, *visible.shape)`."""
        return self._v_given(h, "var_from_inputs")

    def mode_h_from_v(self, v: States) -> tf.Tensor:
        """Returns the most probable `h` given `v`, `(*batch, *hidden.shape)`."""
        return self._h_given(v, "mode_from_inputs")

    def mode_v_from_h(self, h: States) -> tf.Tensor:
        """Returns the most probable `v` given `h`, `(*batch, *visible.shape)`."""
        return self._v_given(h, "mode_from_inputs")

    def total_mean_h_from_v(self, v: States, sample_weight: ArrayLike | None = None) -> tf.Tensor:
        """Returns the mean of `h` over a batch of `v`, `hidden.shape`."""
        return self.hidden.total_mean_from_inputs(self.inputs_h_from_v(v), sample_weight)

    def total_mean_v_from_h(self, h: States, sample_weight: ArrayLike | None = None) -> tf.Tensor:
        """Returns the mean of `v` over a batch of `h`, `visible.shape`."""
        return self.visible.total_mean_from_inputs(self.inputs_v_from_h(h), sample_weight)

    def total_var_h_from_v(self, v: States, sample_weight: ArrayLike | None = None) -> tf.Tensor:
        """Returns the variance of `h` over a batch of `v`, `hidden.shape`."""
        return self.total_meanvar_h_from_v(v, sample_weight)[1]

    def total_var_v_from_h(self, h: States, sample_weight: ArrayLike | None = None) -> tf.Tensor:
        """Returns the variance of `v` over a batch of `h`, `visible.shape`."""
        return self.total_meanvar_v_from_h(h, sample_weight)[1]

    def total_meanvar_h_from_v(self, v: States, sample_weight: ArrayLike | None = None) -> MeanVar:
        """Returns the mean and variance of `h` over a batch of `v`."""
        return self.hidden.total_meanvar_from_inputs(self.inputs_h_from_v(v), sample_weight)

    def total_meanvar_v_from_h(self, h: States, sample_weight: ArrayLike | None = None) -> MeanVar:
        """Returns the mean and variance of `v` over a batch of `h`."""
        return self.visible.total_meanvar_from_inputs(self.inputs_v_from_h(h), sample_weight)

    # Related models.

    def mirror(self) -> Self:
        """Returns a new model with the visible and hidden layers exchanged."""
        return self.mirrored().copy()

    def mirrored(self) -> Self:
        """Returns a view with the visible and hidden layers exchanged."""
        split, rank = len(self.visible.shape), len(self.w.shape)
        swapped = {name: getattr(self, _OPPOSITE[name]) for name in self._field_names()}
        swapped["w"] = tf.transpose(self.w, [*range(split, rank), *range(split)])
        return self.replace(**swapped)

    def plain(self) -> Energy:
        """Returns a view of the model without offsets and scales that has the same distribution."""
        visible, hidden = self.visible, self.hidden
        if self.offset_v is not None:
            visible = visible.shifted(self.inputs_v_from_h(tf.zeros_like(self.offset_h)))
            hidden = hidden.shifted(self.inputs_h_from_v(tf.zeros_like(self.offset_v)))
        return Energy.view(visible=visible, hidden=hidden, w=self.plain_weights())

    def plain_weights(self) -> tf.Tensor:
        """Returns `w / (scale_v scale_h)`, the weights of the plain model."""
        return self.unscaled(tf.convert_to_tensor(self.w))

    def unscaled(self, w: tf.Tensor) -> tf.Tensor:
        """Divides an array shaped like the weights by both scales."""
        if self.scale_v is None or self.scale_h is None:
            return w
        return w * self.along_visible(1 / self.scale_v) * (1 / self.scale_h)

    def along_visible(self, x: tf.Tensor) -> tf.Tensor:
        """Reshapes one value for each visible unit so that it broadcasts against the weights."""
        return tf.reshape(x, self.visible.shape + (1,) * len(self.hidden.shape))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.visible!r}, {self.hidden!r})"

    def _field_names(self) -> tuple[str, ...]:
        return "visible", "hidden", "w", *self.gauge_names

    def _variable(self, name: str, value: tf.Tensor) -> tf.Variable:
        return tf.Variable(value, name=name, trainable=name == "w")

    def _v(self, v: States) -> Array:
        return self.visible.check_shape(v, "v")

    def _h(self, h: States) -> Array:
        return self.hidden.check_shape(h, "h")

    def _h_given(self, v: States, method: str) -> tf.Tensor:
        return map_rows(_hidden_statistic, self, self._v(v), self.visible.shape, method=method)

    def _v_given(self, h: States, method: str) -> tf.Tensor:
        return map_rows(_visible_statistic, self, self._h(h), self.hidden.shape, method=method)

    def _through_weights(self, x: tf.Tensor, source: Layer, target: Layer, flip: str) -> tf.Tensor:
        # A view whose weights are bfloat16 asks for bfloat16 products.
        w = tf.reshape(self.w, (self.visible.size, self.hidden.size))
        rows = arrays.product(arrays.to_matrix(x, source.shape), w, w.dtype, flip)
        return arrays.from_rows(rows, arrays.batch_shape(x, source.shape), target.shape)


def checked_gauge(model: Energy, owner: str, **gauge: ArrayLike) -> dict[str, tf.Tensor]:
    """Returns finite offsets and positive scales, by name, as tensors of their layers' shapes."""
    layers = {"v": model.visible, "h": model.hidden}
    return {
        name: per_unit(name, owner, value, layers[name[-1]], positive=name.startswith("scale"))
        for name, value in gauge.items()
    }


@tf.autograph.experimental.do_not_convert
def map_rows(
    function: Callable[..., T],
    model: Energy,
    x: Array,
    shape: Shape,
    *arguments: Parametrized | tf.Tensor,
    streams: Streams | None = None,
    block: int | None = None,
    **static: Hashable,
) -> T:
    """Applies a row-wise function to any batch, compiled and a block of rows at a time.

    Args:
        function: Takes `(model, rows, *arguments, **static)`, with `rows` of shape `(n, *shape)`,
            and `streams=` if those are given. Returns one or more `(n, ...)` tensors.
        model: The model, which sets the dtype.
        x: An array or tensor, `(*batch, *shape)`.
        shape: The shape of one row.
        *arguments: Layers, models and tensors that all rows share.
        streams: One stream, of which row `i` gets sub-stream `i`. No gradient flows if given.
        block: The most rows in one call.
        **static: Without `streams`, hashable options; each value compiles anew.

    Returns:
        What `function` returns, with the axes `batch` in front.
    """
    require_tensorflow("An RBM")
    batch = arrays.batch_shape(x, shape)
    flat = len(x.shape) == len(shape) + 1
    if not flat:
        x = (tf if tf.is_tensor(x) else np).reshape(x, (-1, *shape))

    def call(rows: Array, first: int) -> T:
        rows = arrays.as_float(rows, model.dtype)
        if streams is None:
            return run(function, model, rows, *arguments, differentiable=True, **static)
        given = streams.keys, tf.constant(first, tf.int64), model, rows, *arguments
        return run(_with_streams, *given, differentiable=False, kernel=function)

    if tf.executing_eagerly():
        block = block or arrays.block_rows(model.visible.size + model.hidden.size)
        result = map_blocks(call, x, block)
    else:
        result = call(x, 0)
    if flat:
        return result
    return tf.nest.map_structure(lambda y: arrays.from_rows(y, batch, tuple(y.shape[1:])), result)


def _with_streams(
    key: tf.Tensor, first: tf.Tensor, model: Energy, *given: tf.Tensor, kernel: Callable[..., T]
) -> T:
    rows = given[0]
    streams = Streams(key).split(arrays.batch_shape(rows, tuple(rows.shape[1:]))[0], first)
    return kernel(model, *given, streams=streams)


def _standardized(x: tf.Tensor, offset: tf.Tensor | None, scale: tf.Tensor | None) -> tf.Tensor:
    x = x if offset is None else x - offset
    return x if scale is None else x * (1 / scale)


def _free_energy(model: Energy, v: tf.Tensor) -> tf.Tensor:
    return model.free_energy_from_inputs(v, model.inputs_h_from_v(v))


def _hidden_statistic(model: Energy, v: tf.Tensor, method: str) -> tf.Tensor:
    return getattr(model.hidden, method)(model.inputs_h_from_v(v))


def _visible_statistic(model: Energy, h: tf.Tensor, method: str) -> tf.Tensor:
    return getattr(model.visible, method)(model.inputs_v_from_h(h))
