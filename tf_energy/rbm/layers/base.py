"""What every layer can do, derived from the few methods that a unit type defines."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import ClassVar, Self, TypeAlias

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from tf_energy._checks import check_integer, invalid
from tf_energy.rbm import arrays
from tf_energy.rbm.alphabets import Labels, Sequences
from tf_energy.rbm.arrays import Array, DType, Shape
from tf_energy.rbm.streams import Noise, Seed, Streams
from tf_energy.rbm.views import Parametrized, T

Parameters = dict[str, tf.Tensor]
Moments = Sequence[tf.Tensor]
Values = Mapping[str, ArrayLike]
States: TypeAlias = ArrayLike | tf.Tensor | Sequences


class Layer(Parametrized):
    """An array of independent units. Under input `I`, a unit has weight `exp(-U(x) + I x)`.

    Build one from parameters, `Gaussian(theta=a, gamma=b)`, or from a shape,
    `Gaussian(shape=(100,))`. Each parameter becomes a variable of the layer's shape.

    In all methods, the states `x` or `data` have shape `(*batch, *shape)`, and `inputs` broadcast
    to that shape. `sample_weight` has a positive number for each row, `(*batch,)`.

    A unit type declares `parameters` and defines `_energies`, `_cgfs` and `_sample`. Means,
    variances and gradients then follow by automatic differentiation.

    Args:
        *values: The parameters in order, each a number or an array of the layer's shape.
        shape: The shape of one state; by default that of the parameters.
        dtype: float32 or float64; by default float64 if any parameter array is.
        **named: The parameters by name. Those left out take their defaults.

    Attributes:
        parameters: The name and default value of each parameter, in order.
        field_names: The parameters to which a constant input adds.
        scale_powers: The power of `k` that multiplies each parameter when the units are divided
            by `k`. Empty for units without a scale.
        domain: The values that the units take, in words.
        labels: The letters and residue numbers of a Potts layer that models sequences.
    """

    parameters: ClassVar[Mapping[str, float]]
    field_names: ClassVar[tuple[str, ...]] = ("theta",)
    scale_powers: ClassVar[Mapping[str, int]] = {}
    domain: ClassVar[str] = "finite numbers"

    theta: tf.Variable
    labels: Labels | None = None
    _dtype_is_open = False

    def __init__(
        self,
        *values: ArrayLike,
        shape: tf.TensorShape | Sequence[int] | int | None = None,
        dtype: DType = None,
        **named: ArrayLike,
    ) -> None:
        super().__init__()
        owner, names = type(self).__name__, list(self.parameters)
        given = dict(zip(names, values, strict=False))
        if len(values) > len(names) or not set(named) <= set(names) - set(given):
            raise TypeError(f"{owner} takes each of {names} once; got {[*given, *named]}.")
        given |= named
        if shape is None and (not given or (len(values) == 1 and looks_like_shape(values[0]))):
            raise TypeError(f"{owner} needs parameter arrays or a shape: {owner}(shape=(100,)).")
        if shape is None:
            shape = max((np.shape(value) for value in given.values()), key=len)
        sizes = shape if isinstance(shape, Iterable) else [shape]
        shape = tuple(check_integer("shape", owner, size) for size in sizes)
        self._dtype_is_open = not given and dtype is None
        dtype = arrays.float_dtype(list(given.values()), dtype, owner)
        for name, default in self.parameters.items():
            value = arrays.finite_array(name, owner, given.get(name, default), shape, dtype)
            setattr(self, name, self._variable(name, value))
        self.check_parameters()

    def settle_dtype(self, partner: Layer) -> None:
        """Lets a layer made from a shape alone take the float64 of its first model's other one."""
        if self._dtype_is_open and partner.dtype == tf.float64:
            for name in self.parameters:
                setattr(self, name, self._variable(name, tf.cast(getattr(self, name), tf.float64)))
        self._dtype_is_open = False

    # What a unit type defines. Arguments are tensors of the layer's dtype.

    def _energies(self, x: tf.Tensor) -> tf.Tensor:
        """`U(x)` for each unit."""
        raise NotImplementedError(f"{type(self).__name__} must define _energies(x).")

    def _cgfs(self, inputs: tf.Tensor) -> tf.Tensor:
        """The log of the sum or integral of `exp(-U(x) + inputs x)`, for each site."""
        raise NotImplementedError(f"{type(self).__name__} must define _cgfs(inputs).")

    def _sample(self, inputs: tf.Tensor, noise: Noise) -> tf.Tensor:
        """One draw for each unit."""
        raise NotImplementedError(f"{type(self).__name__} must define _sample(inputs, noise).")

    def _mode(self, inputs: tf.Tensor) -> tf.Tensor:
        raise NotImplementedError(f"{type(self).__name__} must define _mode(inputs) to give modes.")

    def _mean(self, inputs: tf.Tensor) -> tf.Tensor:
        return _derivative(self._cgfs, inputs)

    def _var(self, inputs: tf.Tensor) -> tf.Tensor:
        return _derivative(self._mean, inputs)

    def _statistics(self, x: tf.Tensor) -> Moments:
        """The functions of `x` whose averages are the moments."""
        return x, x * x

    def _moments(self, inputs: tf.Tensor) -> Moments:
        mean = self._mean(inputs)
        return mean, self._var(inputs) + mean * mean

    def _first_two(self, moments: Moments) -> Moments:
        """The averages of `x` and `x^2`."""
        return moments

    def _contains(self, x: tf.Tensor) -> tf.Tensor:
        """Whether each site is in the domain."""
        return tf.math.is_finite(x)

    def _matching(self, mean: np.ndarray, var: np.ndarray, epsilon: float) -> Values:
        """Parameters that imitate data. Those left out take their defaults."""
        return {}

    def check_parameters(self) -> None:
        """Raises unless the parameters describe a distribution."""
        owner = type(self).__name__
        for name, value in self._fields():
            value = per_unit(name, owner, value, self)
            if self.scale_powers.get(name) == 2:
                arrays.require(name, owner, "nonzero", value, value != 0)

    # Shape.

    @property
    def shape(self) -> Shape:
        """The shape of one state."""
        return tuple(self._first_parameter.shape)

    @property
    def site_shape(self) -> Shape:
        """The shape without the colour axis of a Potts layer."""
        return self.shape

    @property
    def num_sites(self) -> int:
        """The number of units, counting a Potts site as one."""
        return math.prod(self.site_shape)

    @property
    def size(self) -> int:
        """The number of entries in one state."""
        return math.prod(self.shape)

    @property
    def dtype(self) -> tf.DType:
        """float32 or float64."""
        return self._first_parameter.dtype

    def batch_shape(self, x: States) -> Shape:
        """Returns the batch axes of states `x`."""
        x = self.check_shape(x)
        return tuple(x.shape[: len(x.shape) - len(self.shape)])

    def check_shape(self, x: States, argument: str = "x") -> Array:
        """Returns `x` as an array or tensor, if it has the shape `(*batch, *shape)`."""
        x, shape = arrays.as_array(x), self.shape
        if tuple(x.shape[max(0, len(x.shape) - len(shape)) :]) != shape:
            hint = "" if shape == self.site_shape else " (onehot_encode expands integer codes)"
            allowed = f"an array whose shape ends in {shape}{hint}"
            raise invalid(argument, repr(self), allowed, tuple(x.shape))
        return x

    def check_domain(self, x: tf.Tensor, argument: str = "x", owner: str | None = None) -> None:
        """Raises, naming the expected values, unless the tensor `x` holds states of this layer."""
        allowed = f"{self.domain}, as {type(self).__name__} units are"
        arrays.require(argument, owner or repr(self), allowed, x, self._contains(x))

    def contains(self, x: States) -> tf.Tensor:
        """Returns whether each row of `x` is a state of this layer, `(*batch,)`."""
        return tf.reduce_all(self._contains(self._states(x)), list(range(-len(self.site_shape), 0)))

    # The distribution.

    def energies(self, x: States) -> tf.Tensor:
        """Returns the energy of each unit, `(*batch, *shape)`."""
        return self._energies(self._states(x))

    def energy(self, x: States) -> tf.Tensor:
        """Returns the energy of the layer, `(*batch,)`."""
        return arrays.sum_last(self.energies(x), len(self.shape))

    def energy_above(self, other: Self, x: tf.Tensor) -> tf.Tensor:
        """Returns `energy(x) - other.energy(x)`, accurately even where the layers are close."""
        return arrays.sum_last(self._energies(x) - other._energies(x), len(self.shape))

    def cgf_above(self, inputs: tf.Tensor, other: Self, other_inputs: tf.Tensor) -> tf.Tensor:
        """Returns `cgf(inputs) - other.cgf(other_inputs)`, accurately even where they are close."""
        return arrays.sum_last(self._cgfs(inputs) - other._cgfs(other_inputs), len(self.site_shape))

    def cgfs(self, inputs: ArrayLike = 0.0) -> tf.Tensor:
        """Returns the log of each site's total weight, `(*batch, *site_shape)`."""
        return self._cgfs(self._inputs(inputs))

    def cgf(self, inputs: ArrayLike = 0.0) -> tf.Tensor:
        """Returns the log of the layer's total weight, `(*batch,)`."""
        return arrays.sum_last(self.cgfs(inputs), len(self.site_shape))

    def mean_from_inputs(self, inputs: ArrayLike = 0.0) -> tf.Tensor:
        """Returns the mean of each unit, `(*batch, *shape)`."""
        return self._mean(self._inputs(inputs))

    def var_from_inputs(self, inputs: ArrayLike = 0.0) -> tf.Tensor:
        """Returns the variance of each unit, `(*batch, *shape)`."""
        return self._var(self._inputs(inputs))

    def std_from_inputs(self, inputs: ArrayLike = 0.0) -> tf.Tensor:
        """Returns the standard deviation of each unit, `(*batch, *shape)`."""
        return tf.sqrt(self.var_from_inputs(inputs))

    def meanvar_from_inputs(self, inputs: ArrayLike = 0.0) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the mean and the variance of each unit."""
        return self.mean_from_inputs(inputs), self.var_from_inputs(inputs)

    def mode_from_inputs(self, inputs: ArrayLike = 0.0) -> tf.Tensor:
        """Returns the most probable state, `(*batch, *shape)`."""
        return self._mode(self._inputs(inputs))

    def sample_from_inputs(self, inputs: ArrayLike = 0.0, seed: Seed = None) -> tf.Tensor:
        """Draws one state for each row of `inputs`, `(*batch, *shape)`."""
        inputs = self._inputs(inputs)
        if not isinstance(seed, Streams):
            batch = arrays.batch_shape(inputs, self.shape)
            rows = Streams.from_seed(seed).split(tf.size(inputs) // self.size)
            seed = Streams(arrays.from_rows(rows.keys, batch, ()))
        return tf.stop_gradient(self._sample(inputs, Noise(seed, self.site_shape, self.dtype)))

    # Statistics over a batch. `sample_weight` has shape `batch`, and is finite and positive.

    def batch_weights(self, x: States, sample_weight: ArrayLike | None = None) -> tf.Tensor:
        """Returns one weight for each row of `x`, `(rows,)`, summing to one."""
        if sample_weight is None:
            weights = tf.ones(tf.size(self.check_shape(x)) // self.size, tf.float64)
        else:
            weights = arrays.positive_weights(sample_weight, self.batch_shape(x), repr(self))
            weights /= tf.reduce_max(weights)
        return tf.cast(weights / tf.reduce_sum(weights), self.dtype)

    def batch_mean(self, x: States, sample_weight: ArrayLike | None = None) -> tf.Tensor:
        """Returns the mean of each unit over the batch, `shape`."""
        x = self._states(x)
        return arrays.weighted_sum(x, self.batch_weights(x, sample_weight), self.shape)

    def batch_var(
        self, x: States, sample_weight: ArrayLike | None = None, mean: ArrayLike | None = None
    ) -> tf.Tensor:
        """Returns the variance of each unit over the batch, with no `n - 1` correction."""
        return self.batch_mean(tf.square(self._deviations(x, sample_weight, mean)), sample_weight)

    def batch_std(
        self, x: States, sample_weight: ArrayLike | None = None, mean: ArrayLike | None = None
    ) -> tf.Tensor:
        """Returns the standard deviation of each unit over the batch, `shape`."""
        return tf.sqrt(self.batch_var(x, sample_weight, mean))

    def batch_cov(
        self, x: States, sample_weight: ArrayLike | None = None, mean: ArrayLike | None = None
    ) -> tf.Tensor:
        """Returns the covariance of each pair of units over the batch, `(*shape, *shape)`."""
        deviations = self._deviations(x, sample_weight, mean)
        weights = self.batch_weights(deviations, sample_weight)
        rows = arrays.to_matrix(deviations, self.shape)
        covariance = tf.matmul(rows, weights[:, None] * rows, transpose_a=True)
        return tf.reshape(covariance, 2 * self.shape)

    def total_mean_from_inputs(
        self, inputs: ArrayLike = 0.0, sample_weight: ArrayLike | None = None
    ) -> tf.Tensor:
        """Returns the mean of each unit over both the batch and the unit's own noise, `shape`."""
        return self.batch_mean(self.mean_from_inputs(inputs), sample_weight)

    def total_var_from_inputs(
        self, inputs: ArrayLike = 0.0, sample_weight: ArrayLike | None = None
    ) -> tf.Tensor:
        """Returns the mean of the variances plus the variance of the means, `shape`."""
        return self.total_meanvar_from_inputs(inputs, sample_weight)[1]

    def total_meanvar_from_inputs(
        self, inputs: ArrayLike = 0.0, sample_weight: ArrayLike | None = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the total mean and the total variance of each unit."""
        means, variances = self.meanvar_from_inputs(inputs)
        mean = self.batch_mean(means, sample_weight)
        return mean, self.batch_mean(variances + tf.square(means - mean), sample_weight)

    # Moments, `(*batch, slots, *shape)`. The class of the layer says what its slots are.

    def moments_from_inputs(self, inputs: ArrayLike = 0.0) -> tf.Tensor:
        """Returns the moments under each row of `inputs`, `(*batch, slots, *shape)`."""
        return tf.stack(self._moments(self._inputs(inputs)), -1 - len(self.shape))

    def moments_from_samples(
        self, data: States, sample_weight: ArrayLike | None = None
    ) -> tf.Tensor:
        """Returns the moments of a batch of states, `(slots, *shape)`."""
        statistics = self._statistics(self._states(data))
        weights = self.batch_weights(statistics[0], sample_weight)
        return tf.stack([arrays.weighted_sum(each, weights, self.shape) for each in statistics])

    def batch_mean_moments(
        self, moments: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> tf.Tensor:
        """Averages moments over their batch axes, `(slots, *shape)`."""
        return tf.stack([self.batch_mean(slot, sample_weight) for slot in self._slots(moments)])

    def mean_from_moments(self, moments: ArrayLike) -> tf.Tensor:
        """Returns the mean of each unit, `(*batch, *shape)`."""
        return self._first_two(self._slots(moments))[0]

    def var_from_moments(self, moments: ArrayLike) -> tf.Tensor:
        """Returns the variance of each unit, `(*batch, *shape)`."""
        first, second = self._first_two(self._slots(moments))
        return second - first * first

    # Gradients, as dicts by parameter name.

    def energy_gradient(self, data: States, sample_weight: ArrayLike | None = None) -> Parameters:
        """Returns the gradient of the mean energy of `data`, each of shape `shape`."""
        data = self._states(data)
        weights = self.batch_weights(data, sample_weight)
        return self.summed_energy_gradient(tf.reshape(data, (-1, *self.shape)), weights)

    def cgf_gradient(
        self, inputs: ArrayLike = 0.0, sample_weight: ArrayLike | None = None
    ) -> Parameters:
        """Returns the gradient of the mean cgf over the batch, each of shape `shape`."""
        inputs = self._inputs(inputs)
        weights = self.batch_weights(inputs, sample_weight)
        return self.summed_cgf_gradient(tf.reshape(inputs, (-1, *self.shape)), weights)

    def cgfs_gradient(self, inputs: ArrayLike = 0.0) -> Parameters:
        """Returns the gradient of the cgf under each row of `inputs`, `(*batch, *shape)`."""
        inputs = self._inputs(inputs)
        return self._spread_over(inputs)._gradient(lambda layer: layer._cgfs(inputs))

    def summed_energy_gradient(self, x: tf.Tensor, weights: tf.Tensor) -> Parameters:
        """Returns the gradient of `weights @ energy(x)`, for `(rows,)` weights of either sign."""
        return self._gradient(lambda layer: weights * layer.energy(x))

    def summed_cgf_gradient(self, inputs: tf.Tensor, weights: tf.Tensor) -> Parameters:
        """Returns the gradient of `weights @ cgf(inputs)`, for `(rows,)` weights of either sign."""
        return self._gradient(lambda layer: weights * layer.cgf(inputs))

    # Views of related layers. `copy()` turns one into a layer with variables.

    def shifted(self, inputs: tf.Tensor) -> Self:
        """Returns a view of the layer that feels a further constant input."""
        return self.replace(**{name: getattr(self, name) + inputs for name in self.field_names})

    def rescaled(self, factor: tf.Tensor) -> Self:
        """Returns a view of the layer whose units are divided by `factor`, if they have a scale."""
        powers = self.scale_powers.items()
        return self.replace(**{name: getattr(self, name) * factor**k for name, k in powers})

    def initialized(
        self, mean: np.ndarray | None = None, var: np.ndarray | None = None, epsilon: float = 1e-6
    ) -> Self:
        """Returns a view with default parameters, or ones that imitate data with these moments."""
        matching = {} if mean is None or var is None else self._matching(mean, var, epsilon)
        values, owner = {**self.parameters, **matching}, f"{self!r} fitted to data"
        return self.replace(**{name: per_unit(name, owner, values[name], self) for name in values})

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={self.shape})"

    def _field_names(self) -> tuple[str, ...]:
        return tuple(self.parameters)

    def _constants(self) -> dict[str, Hashable]:
        public = (item for item in vars(self).items() if not item[0].startswith("_"))
        return {name: value for name, value in public if name not in self.parameters}

    @property
    def _first_parameter(self) -> tf.Variable:
        return getattr(self, next(iter(self.parameters)))

    def _states(self, x: States) -> tf.Tensor:
        return arrays.as_float(self.check_shape(x), self.dtype)

    def _inputs(self, inputs: ArrayLike) -> tf.Tensor:
        tensor, shape = arrays.as_float(inputs, self.dtype), self.shape
        trailing = tuple(tensor.shape[max(0, len(tensor.shape) - len(shape)) :])
        if trailing == shape:
            return tensor
        sizes = zip(trailing[::-1], shape[::-1], strict=False)
        if any(got not in (1, wanted) for got, wanted in sizes):
            raise invalid("inputs", repr(self), f"broadcastable to {shape}", tuple(tensor.shape))
        return tensor + tf.zeros(shape, self.dtype)

    def _slots(self, moments: ArrayLike) -> Moments:
        stacked, count = self._states(moments), len(self._statistics(tf.zeros((), self.dtype)))
        axis = -1 - len(self.shape)
        if len(stacked.shape) < -axis or stacked.shape[axis] != count:
            allowed = f"an array whose shape ends in {(count, *self.shape)}"
            raise invalid("moments", repr(self), allowed, tuple(stacked.shape))
        return tf.unstack(stacked, axis=axis)

    def _deviations(
        self, x: States, sample_weight: ArrayLike | None, mean: ArrayLike | None
    ) -> tf.Tensor:
        x = self._states(x)
        return x - (self.batch_mean(x, sample_weight) if mean is None else self._inputs(mean))

    def _spread_over(self, x: tf.Tensor) -> Self:
        """A view with separate parameters for each row, so that each row gets its own gradient."""
        return self.replace(**{name: value + tf.zeros_like(x) for name, value in self._fields()})

    def _gradient(self, function: Callable[[Self], tf.Tensor]) -> Parameters:
        def total(values: list[tf.Tensor]) -> tf.Tensor:
            return function(self.structure().view(values))

        return dict(zip(self.parameters, _derivative(total, self.snapshot().leaves()), strict=True))


class ExponentialFamily(Layer):
    """A layer whose energy is linear in its statistics, so that moments determine gradients.

    A subclass defines `_statistics` and `_coefficients` in place of `_energies`. Training then
    takes the visible gradient from the moments of all data, not of one batch.

    Args:
        shape, dtype: As for `Layer`, after the parameters.
    """

    def _coefficients(self) -> Moments:
        """What multiplies each statistic in the energy."""
        raise NotImplementedError

    def _energies(self, x: tf.Tensor) -> tf.Tensor:
        return self._linear_energies(self._statistics(x))

    def energy_above(self, other: Self, x: tf.Tensor) -> tf.Tensor:
        pairs = zip(self._coefficients(), other._coefficients(), strict=True)
        terms = [(a - b) * slot for (a, b), slot in zip(pairs, self._statistics(x), strict=True)]
        return arrays.sum_last(tf.add_n(terms), len(self.shape))

    def energy_gradient_from_moments(self, moments: ArrayLike) -> Parameters:
        """Returns the gradient of the mean energy, each of shape `(*batch, *shape)`."""
        return self._gradient_at(self._slots(moments))

    def cgfs_gradient(self, inputs: ArrayLike = 0.0) -> Parameters:
        return self._gradient_at([-slot for slot in self._moments(self._inputs(inputs))])

    def summed_energy_gradient(self, x: tf.Tensor, weights: tf.Tensor) -> Parameters:
        return self._summed_gradient(self._statistics(x), weights)

    def summed_cgf_gradient(self, inputs: tf.Tensor, weights: tf.Tensor) -> Parameters:
        return self._summed_gradient(self._moments(inputs), -weights)

    def _summed_gradient(self, moments: Moments, weights: tf.Tensor) -> Parameters:
        return self._gradient_at([arrays.weighted_sum(m, weights, self.shape) for m in moments])

    def _gradient_at(self, moments: Moments) -> Parameters:
        return self._spread_over(moments[0])._gradient(lambda unit: unit._linear_energies(moments))

    def _linear_energies(self, moments: Moments) -> tf.Tensor:
        return tf.add_n([c * m for c, m in zip(self._coefficients(), moments, strict=True)])


def _derivative(function: Callable[[T], tf.Tensor], at: T) -> T:
    """The gradient of the sum of `function`."""
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(at)
        value = function(at)
    return tape.gradient(value, at, unconnected_gradients=tf.UnconnectedGradients.ZERO)


def per_unit(
    argument: str, owner: str, value: object, layer: Layer, positive: bool = False
) -> tf.Tensor:
    """Returns a number, or an array of the layer's shape, as a finite tensor of that shape."""
    values = arrays.finite_array(argument, owner, value, layer.shape, layer.dtype)
    if positive:
        arrays.require(argument, owner, "positive", values, values > 0)
    return values


def looks_like_shape(value: object) -> bool:
    """Whether `value` is a positive integer or a tuple of them."""
    sizes = value if isinstance(value, tuple) else (value,)
    return all(isinstance(size, numbers.Integral) and int(size) > 0 for size in sizes)
