"""The three kinds of model, on one implementation of the energy."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import tensorflow as tf

from tf_energy._checks import invalid
from tf_energy.rbm import arrays, likelihood, pseudolikelihood, sampling, serving
from tf_energy.rbm.compiler import map_rows, sum_rows
from tf_energy.rbm.gradients import Gradient, summed_free_energy_gradient
from tf_energy.rbm.layers import Layer
from tf_energy.rbm.module import Parametrized
from tf_energy.rbm.streams import Seed, Streams

if TYPE_CHECKING:
    from tf_energy.serving import ServingSpec

MeanVar = tuple[tf.Tensor, tf.Tensor]


def _or_from_model(initializer: Callable[..., None]) -> Callable[..., None]:
    """Lets a model stand for the first three arguments, `visible`, `hidden` and `w`."""

    @functools.wraps(initializer)
    def initialize(self: RBM, *args: Any, **kwargs: Any) -> None:
        if args and isinstance(model := args[0], RBM):
            args = model.visible, model.hidden, model.w, *args[1:]
        initializer(self, *args, **kwargs)

    return initialize


class RBM(Parametrized):
    """A restricted Boltzmann machine: `E(v, h) = U(v) + U(h) - v w h`.

    `v` has shape `(*batch, *visible.shape)` and `h` has shape `(*batch, *hidden.shape)`, as arrays
    or tensors of any numeric dtype. Results are tensors of the model's dtype.

    In each kind of model, another model may stand for the first three arguments, as in
    `CenteredRBM(model, offset_v, offset_h)`. The two then share their layers and weights.

    Args:
        visible: The visible layer. The model holds it, not a copy.
        hidden: The hidden layer, of the same dtype.
        w: The weights, `(*visible.shape, *hidden.shape)`; zero by default. A variable is shared.
    """

    # The subclasses that have these hold variables here. None saves the arithmetic.
    offset_v: Any = None
    offset_h: Any = None
    scale_v: Any = None
    scale_h: Any = None

    @_or_from_model
    def __init__(self, visible: Layer, hidden: Layer, w: Any = None) -> None:
        super().__init__()
        owner = type(self).__name__
        for argument, layer in (("visible", visible), ("hidden", hidden)):
            if not isinstance(layer, Layer):
                raise invalid(argument, owner, "a layer, such as Binary(shape=(100,))", layer)
        if hidden is visible:
            raise invalid("hidden", owner, "a layer other than `visible`", hidden)
        visible.settle_dtype(hidden)
        hidden.settle_dtype(visible)
        if hidden.dtype != visible.dtype:
            allowed = f"{visible.dtype.name} like `visible` (layers take `dtype=`)"
            raise invalid("hidden", owner, allowed, hidden.dtype.name)
        self.visible, self.hidden = visible, hidden
        shape = visible.shape + hidden.shape
        values = arrays.finite_array("w", owner, 0.0 if w is None else w, shape, visible.dtype)
        shared = isinstance(w, tf.Variable) and (w.dtype, w.shape) == (values.dtype, values.shape)
        self.w = w if shared else self._variable("w", values)

    @property
    def dtype(self) -> tf.DType:
        """float32 or float64."""
        return self.visible.dtype

    def check_parameters(self) -> None:
        """Raises unless every parameter is finite and within its range."""
        self.visible.check_parameters()
        self.hidden.check_parameters()
        for name in self._field_names()[2:]:
            value, owner = tf.convert_to_tensor(getattr(self, name)), type(self).__name__
            arrays.require(name, owner, "finite", value, tf.math.is_finite(value))
            if name.startswith("scale"):
                arrays.require(name, owner, "positive", value, value > 0)

    # Energies.

    def standardized_v(self, v: Any) -> tf.Tensor:
        """Returns `(v - offset_v) / scale_v`, which is what the weights see."""
        return _standardized(arrays.as_float(self._v(v), self.dtype), self.offset_v, self.scale_v)

    def standardized_h(self, h: Any) -> tf.Tensor:
        """Returns `(h - offset_h) / scale_h`, which is what the weights see."""
        return _standardized(arrays.as_float(self._h(h), self.dtype), self.offset_h, self.scale_h)

    def inputs_h_from_v(self, v: Any) -> tf.Tensor:
        """Returns the input that each hidden unit gets, `(*batch, *hidden.shape)`."""
        inputs = self._through_weights(self.standardized_v(v), self.visible, self.hidden, "")
        return _standardized(inputs, None, self.scale_h)

    def inputs_v_from_h(self, h: Any) -> tf.Tensor:
        """Returns the input that each visible unit gets, `(*batch, *visible.shape)`."""
        inputs = self._through_weights(self.standardized_h(h), self.hidden, self.visible, "b")
        return _standardized(inputs, None, self.scale_v)

    def interaction_energy(self, v: Any, h: Any) -> tf.Tensor:
        """Returns the part of the energy that the weights carry. Batch axes broadcast."""
        centered = _standardized(arrays.as_float(self._h(h), self.dtype), self.offset_h, None)
        return -arrays.sum_last(self.inputs_h_from_v(v) * centered, len(self.hidden.shape))

    def energy(self, v: Any, h: Any) -> tf.Tensor:
        """Returns `E(v, h)`, `(*batch,)`. The batch axes of `v` and `h` broadcast."""
        return self.interaction_energy(v, h) + self.visible.energy(v) + self.hidden.energy(h)

    def free_energy(self, v: Any) -> tf.Tensor:
        """Returns `F(v)`, minus the log of the sum of `exp(-E(v, h))` over `h`, `(*batch,)`."""
        return map_rows(_free_energy, self, self._v(v), self.visible.shape)

    def free_energy_from_inputs(self, v: tf.Tensor, inputs: tf.Tensor) -> tf.Tensor:
        """Returns `F(v)` where `inputs_h_from_v(v)` is known already."""
        free_energy = self.visible.energy(v) - self.hidden.cgf(inputs)
        if self.offset_h is None:
            return free_energy
        return free_energy + arrays.sum_last(inputs * self.offset_h, len(self.hidden.shape))

    def free_energy_gradient(self, v: Any, sample_weight: Any = None) -> Gradient:
        """Returns the gradient of the mean free energy of `v` with respect to the parameters."""
        v = arrays.as_float(self._v(v), self.dtype)
        weights = self.visible.batch_weights(v, sample_weight)
        v = tf.reshape(v, (-1, *self.visible.shape))
        return sum_rows(_free_energy_gradient, self, v, weights)

    def delta_energy(self) -> tf.Tensor:
        """Returns the constant by which the energy exceeds that of the equivalent plain model."""
        zeros = (tf.zeros(layer.shape, self.dtype) for layer in (self.visible, self.hidden))
        return self.interaction_energy(*zeros)

    def weight_norms(self) -> tf.Tensor:
        """Returns the norm of each hidden unit's weights in the plain model, `hidden.shape`."""
        axes = list(range(len(self.visible.shape)))
        return tf.sqrt(tf.reduce_sum(tf.square(self.plain_weights()), axes))

    # One layer given the other.

    def mean_h_from_v(self, v: Any) -> tf.Tensor:
        """Returns the mean of `h` given `v`."""
        return self._h_given(v, "mean_from_inputs")

    def mean_v_from_h(self, h: Any) -> tf.Tensor:
        """Returns the mean of `v` given `h`."""
        return self._v_given(h, "mean_from_inputs")

    def var_h_from_v(self, v: Any) -> tf.Tensor:
        """Returns the variance of `h` given `v`."""
        return self._h_given(v, "var_from_inputs")

    def var_v_from_h(self, h: Any) -> tf.Tensor:
        """Returns the variance of `v` given `h`."""
        return self._v_given(h, "var_from_inputs")

    def mode_h_from_v(self, v: Any) -> tf.Tensor:
        """Returns the most probable `h` given `v`."""
        return self._h_given(v, "mode_from_inputs")

    def mode_v_from_h(self, h: Any) -> tf.Tensor:
        """Returns the most probable `v` given `h`."""
        return self._v_given(h, "mode_from_inputs")

    def total_mean_h_from_v(self, v: Any, sample_weight: Any = None) -> tf.Tensor:
        """Returns the mean of `h` over a batch of `v`, `hidden.shape`."""
        return self.hidden.total_mean_from_inputs(self.inputs_h_from_v(v), sample_weight)

    def total_mean_v_from_h(self, h: Any, sample_weight: Any = None) -> tf.Tensor:
        """Returns the mean of `v` over a batch of `h`, `visible.shape`."""
        return self.visible.total_mean_from_inputs(self.inputs_v_from_h(h), sample_weight)

    def total_var_h_from_v(self, v: Any, sample_weight: Any = None) -> tf.Tensor:
        """Returns the variance of `h` over a batch of `v`, `hidden.shape`."""
        return self.total_meanvar_h_from_v(v, sample_weight)[1]

    def total_var_v_from_h(self, h: Any, sample_weight: Any = None) -> tf.Tensor:
        """Returns the variance of `v` over a batch of `h`, `visible.shape`."""
        return self.total_meanvar_v_from_h(h, sample_weight)[1]

    def total_meanvar_h_from_v(self, v: Any, sample_weight: Any = None) -> MeanVar:
        """Returns the mean and variance of `h` over a batch of `v`."""
        return self.hidden.total_meanvar_from_inputs(self.inputs_h_from_v(v), sample_weight)

    def total_meanvar_v_from_h(self, h: Any, sample_weight: Any = None) -> MeanVar:
        """Returns the mean and variance of `v` over a batch of `h`."""
        return self.visible.total_meanvar_from_inputs(self.inputs_v_from_h(h), sample_weight)

    # Sampling. Each row is its own chain, and the same seed gives the same result.

    def sample_h_from_v(self, v: Any, seed: Seed = None) -> tf.Tensor:
        """Draws `h` given `v`."""
        streams = Streams.from_seed(seed)
        return map_rows(sampling.draw_hidden, self, self._v(v), self.visible.shape, streams=streams)

    def sample_v_from_h(self, h: Any, seed: Seed = None) -> tf.Tensor:
        """Draws `v` given `h`."""
        streams = Streams.from_seed(seed)
        return map_rows(sampling.draw_visible, self, self._h(h), self.hidden.shape, streams=streams)

    def sample_v_from_v(self, v: Any, steps: int = 1, seed: Seed = None) -> tf.Tensor:
        """Returns `v` after `steps` Gibbs sweeps `v -> h -> v`."""
        return sampling.run_chains(sampling.gibbs, self, self._v(v), steps, seed)

    def sample_h_from_h(self, h: Any, steps: int = 1, seed: Seed = None) -> tf.Tensor:
        """Returns `h` after `steps` Gibbs sweeps `h -> v -> h`."""
        return self.mirrored().sample_v_from_v(self._h(h), steps, seed)

    def reconstruction_error(self, v: Any, steps: int = 1, seed: Seed = None) -> tf.Tensor:
        """Returns the mean absolute change of `v` in `steps` Gibbs sweeps, `(*batch,)`."""
        return sampling.run_chains(sampling.reconstruction_error, self, self._v(v), steps, seed)

    # Likelihood.

    def log_partition(self, max_states: int = likelihood.MAX_STATES) -> tf.Tensor:
        """Returns the exact `log Z`, a scalar.

        This sums over the discrete layer that has fewer states, in bounded memory. A
        Gaussian-Gaussian model has a closed form, which is infinite if the integral diverges.

        Raises:
            ValueError: Neither way applies, or the sum has more than `max_states` terms.
        """
        return likelihood.log_partition(self, max_states)

    def log_partition_zero_weight(self) -> tf.Tensor:
        """Returns the `log Z` that the model would have with `w = 0`."""
        return self.visible.cgf() + self.hidden.cgf()

    def log_likelihood(self, v: Any, log_partition: Any = None) -> tf.Tensor:
        """Returns `log p(v)`, `(*batch,)`, from the given `log Z` or else the exact one."""
        v = likelihood.checked_states(self, v, "log_likelihood")
        log_z = self.log_partition() if log_partition is None else log_partition
        return -self.free_energy(v) - arrays.as_float(log_z, self.dtype)

    def log_pseudolikelihood(self, v: Any, exact: bool = False, seed: Seed = None) -> tf.Tensor:
        """Returns the mean over sites of `log p(v_i | the other sites)`, `(*batch,)`.

        Unless `exact`, one random site stands for the mean in each row. The visible layer must be
        discrete.
        """
        return pseudolikelihood.log_pseudolikelihood(self, v, exact, seed)

    def log_pseudolikelihood_sites(self, v: Any, sites: Any) -> tf.Tensor:
        """Returns `log p(v_i | the other sites)` at one site for each row, `(*batch,)`.

        `sites`, `(*batch,)`, numbers the sites as in a flattened `visible.site_shape`.
        """
        return pseudolikelihood.log_pseudolikelihood_sites(self, v, sites)

    def serving_spec(self) -> ServingSpec:
        """Describes the export. `for_serving` adds log-probabilities and sets the sweeps."""
        return serving.for_serving(self).serving_spec()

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

    def plain(self) -> RBM:
        """Returns a view of the model without offsets and scales that has the same distribution."""
        visible, hidden = self.visible, self.hidden
        if self.offset_v is not None:
            visible = visible.shifted(self.inputs_v_from_h(tf.zeros_like(self.offset_h)))
            hidden = hidden.shifted(self.inputs_h_from_v(tf.zeros_like(self.offset_v)))
        return RBM.view(visible=visible, hidden=hidden, w=self.plain_weights())

    def plain_weights(self) -> tf.Tensor:
        """Returns `w / (scale_v scale_h)`, the weights of the plain model."""
        return self.unscaled(tf.convert_to_tensor(self.w))

    def unscaled(self, w: tf.Tensor) -> tf.Tensor:
        """Divides an array shaped like the weights by both scales."""
        if self.scale_v is None:
            return w
        return w * self.along_visible(1 / self.scale_v) * (1 / self.scale_h)

    def along_visible(self, x: tf.Tensor) -> tf.Tensor:
        """Reshapes one value for each visible unit so that it broadcasts against the weights."""
        return tf.reshape(x, self.visible.shape + (1,) * len(self.hidden.shape))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.visible!r}, {self.hidden!r})"

    def _field_names(self) -> tuple[str, ...]:
        return "visible", "hidden", "w"

    def _variable(self, name: str, value: tf.Tensor) -> tf.Variable:
        return tf.Variable(value, name=name, trainable=name == "w")

    def _add_gauge(self, name: str, value: Any, layer: Layer) -> None:
        values = arrays.finite_array(name, type(self).__name__, value, layer.shape, self.dtype)
        setattr(self, name, self._variable(name, values))

    def _v(self, v: Any) -> Any:
        return self.visible.check_shape(v, "v")

    def _h(self, h: Any) -> Any:
        return self.hidden.check_shape(h, "h")

    def _h_given(self, v: Any, method: str) -> tf.Tensor:
        return map_rows(_hidden_statistic, self, self._v(v), self.visible.shape, method=method)

    def _v_given(self, h: Any, method: str) -> tf.Tensor:
        return map_rows(_visible_statistic, self, self._h(h), self.hidden.shape, method=method)

    def _through_weights(self, x: tf.Tensor, source: Layer, target: Layer, flip: str) -> tf.Tensor:
        # A view whose weights are bfloat16 asks for bfloat16 products.
        w = tf.reshape(self.w, (self.visible.size, self.hidden.size))
        rows = arrays.product(arrays.to_matrix(x, source.shape), w, w.dtype, flip)
        return arrays.from_rows(rows, arrays.batch_shape(x, source.shape), target.shape)


class CenteredRBM(RBM):
    """An RBM whose weights couple `v - offset_v` and `h - offset_h`.

    The offsets are taken as they are. To keep the distribution of a model, use `center`.
    """

    @_or_from_model
    def __init__(
        self, visible: Layer, hidden: Layer, w: Any = None, offset_v: Any = 0.0, offset_h: Any = 0.0
    ) -> None:
        super().__init__(visible, hidden, w)
        self._add_gauge("offset_v", offset_v, visible)
        self._add_gauge("offset_h", offset_h, hidden)

    def _field_names(self) -> tuple[str, ...]:
        return (*super()._field_names(), "offset_v", "offset_h")


class StandardizedRBM(RBM):
    """An RBM whose weights couple `(v - offset_v) / scale_v` and `(h - offset_h) / scale_h`.

    These are taken as they are. To keep the distribution of a model, use `standardize`.
    """

    @_or_from_model
    def __init__(
        self,
        visible: Layer,
        hidden: Layer,
        w: Any = None,
        offset_v: Any = 0.0,
        offset_h: Any = 0.0,
        scale_v: Any = 1.0,
        scale_h: Any = 1.0,
    ) -> None:
        super().__init__(visible, hidden, w)
        self._add_gauge("offset_v", offset_v, visible)
        self._add_gauge("offset_h", offset_h, hidden)
        self._add_gauge("scale_v", scale_v, visible)
        self._add_gauge("scale_h", scale_h, hidden)
        self.check_parameters()

    def _field_names(self) -> tuple[str, ...]:
        return (*super()._field_names(), "offset_v", "offset_h", "scale_v", "scale_h")


def mirror(model: RBM) -> RBM:
    """Returns `model.mirror()`."""
    check_model(model, "mirror")
    return model.mirror()


def check_model(model: Any, owner: str, *kinds: type[RBM]) -> None:
    """Raises unless `model` is an RBM, and of one of `kinds` if any are given."""
    if not isinstance(model, kinds or RBM):
        allowed = " or ".join(f"a {kind.__name__}" for kind in kinds) or "an RBM"
        raise invalid("model", owner, allowed, model)


_PAIRS = {"visible": "hidden", "w": "w", "offset_v": "offset_h", "scale_v": "scale_h"}
_OPPOSITE = _PAIRS | {right: left for left, right in _PAIRS.items()}


def _standardized(x: tf.Tensor, offset: Any, scale: Any) -> tf.Tensor:
    x = x if offset is None else x - offset
    return x if scale is None else x * (1 / scale)


def _free_energy(model: RBM, v: tf.Tensor) -> tf.Tensor:
    return model.free_energy_from_inputs(v, model.inputs_h_from_v(v))


def _free_energy_gradient(model: RBM, v: tf.Tensor, weights: tf.Tensor) -> Gradient:
    return summed_free_energy_gradient(model, v, model.inputs_h_from_v(v), weights)


def _hidden_statistic(model: RBM, v: tf.Tensor, method: str) -> tf.Tensor:
    return getattr(model.hidden, method)(model.inputs_h_from_v(v))


def _visible_statistic(model: RBM, h: tf.Tensor, method: str) -> tf.Tensor:
    return getattr(model.visible, method)(model.inputs_v_from_h(h))
