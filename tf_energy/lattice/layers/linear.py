"""A weighted sum with rules on its weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import pandas as pd
from keras import ops
from numpy.typing import ArrayLike

from tf_energy._checks import check_integer
from tf_energy.lattice.certificate import Facts, affine_limits
from tf_energy.lattice.layers import constraints, points, wiring
from tf_energy.lattice.layers.base import Identifier, Regularizers, Shapes, Spans
from tf_energy.lattice.layers.regularizers import parse_regularizers
from tf_energy.lattice.ops.backend import (
    Tensor,
    add_all,
    as_tensor,
    clip,
    constant,
    matmul,
    transposed,
)
from tf_energy.lattice.serialization import register
from tf_energy.lattice.spec.linear_rules import LinearRules
from tf_energy.lattice.spec.shapes import (
    Directions,
    Limits,
    Pairs,
)


@register
class Linear(points.PointLayer):
    """A weighted sum. Inputs and outputs are shaped as for `Lattice`.

    Args:
        num_input_dims: The number of inputs.
        units: The number of sums.
        monotonicities: `"increasing"` (1), `"decreasing"` (-1) or `"none"` (0), for each input or
            for all.
        monotonic_dominances: `(dominant, weak)` tuples: the first has the larger weight.
        range_dominances: `(dominant, weak)` tuples: the first moves the output further between its
            `input_min` and `input_max`.
        input_min: For each input, a value to clip it to from below, or `None`.
        input_max: Likewise from above.
        use_bias: Whether a bias is added.
        normalization_order: If set, the weights of each unit keep a norm of 1 in this order,
            unless they start as zeros and no step has moved them.
        kernel_initializer: A Keras initializer.
        bias_initializer: A Keras initializer.
        kernel_regularizer: One or a list of Keras regularizers.
        bias_regularizer: Likewise.

    Attributes:
        kernel: `(num_input_dims, units)`.
        bias: `(units,)`, or a scalar for one unit.
        rules: The parsed rules.

    >>> total = Linear(2, monotonicities=[1, -1], use_bias=False, kernel_initializer="ones")
    >>> float(total(np.array([[5.0, 2.0]]))[0, 0])
    3.0
    """

    def __init__(
        self,
        num_input_dims: int,
        units: int = 1,
        monotonicities: Directions = None,
        monotonic_dominances: Pairs = None,
        range_dominances: Pairs = None,
        input_min: Limits = None,
        input_max: Limits = None,
        use_bias: bool = True,
        normalization_order: float | None = None,
        kernel_initializer: Identifier = "random_uniform",
        bias_initializer: Identifier = "random_uniform",
        kernel_regularizer: Regularizers = None,
        bias_regularizer: Regularizers = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        owner = type(self).__name__
        self.monotonic_dominances, self.range_dominances = monotonic_dominances, range_dominances
        self.input_min, self.input_max = input_min, input_max
        self.use_bias, self.normalization_order = use_bias, normalization_order
        self.num_input_dims = self._rank = check_integer("num_input_dims", owner, num_input_dims)
        self.rules = self._parsed(LinearRules.parse, monotonicities=monotonicities)
        self.monotonicities = list(self.rules.monotonicities)
        self.units = check_integer("units", owner, units)
        self.kernel_initializer = keras.initializers.get(kernel_initializer)
        self.bias_initializer = keras.initializers.get(bias_initializer)
        self.kernel_regularizer = parse_regularizers(owner, kernel_regularizer)
        self.bias_regularizer = parse_regularizers(owner, bias_regularizer, "bias_regularizer")
        self._projection = constraints.for_linear(self.rules)

    def build(self, input_shape: Shapes) -> None:
        """Creates the weights."""
        super().build(input_shape)
        self.kernel = self._add_kernel("linear_layer_kernel", self._rank, self._initial_kernel)
        if self.use_bias:
            self.bias = self.add_weight(
                name="linear_layer_bias",
                shape=(self.units,) if self.units > 1 else (),
                initializer=self.bias_initializer,
                regularizer=self._bias_penalty if self.bias_regularizer else None,
            )

    def to_frame(self, names: Sequence[str] | None = None) -> pd.DataFrame:
        """Tabulates the learned weights.

        Args:
            names: A name for each input.

        Returns:
            A row for each input and a column for each unit.
        """
        return self._kernel_frame(names, "input", "inputs")

    def shape_facts(self, inputs: Spans) -> Facts:
        """Tells `certify` what the weights prove."""
        if inputs is None:
            return Facts(self._entries())
        rules, slots = self.rules, self._slots(inputs)
        ends = np.clip(wiring.limits(inputs)[:, slots], rules.input_min, rules.input_max)
        weights = np.resize(self.kernel.numpy().T, slots.shape)
        bias = np.resize(self.bias.numpy(), len(slots)) if self.use_bias else 0
        low, high = affine_limits(weights, bias, *ends)
        # The signs of a weighted average are there to carry bounds over, whatever its inputs.
        insists = not rules.normalization_order
        facts = Facts(self._entries(), rules.monotonicities, low=low, high=high, insists=insists)
        return wiring.wired(facts, inputs, slots)

    def _at_points(self, x: Tensor, training: bool | None, listed: bool) -> Tensor:
        weights = [self._read(self.kernel, training)]
        weights += [as_tensor(self.bias)] if self.use_bias else []
        low, high = self.rules.input_min, self.rules.input_max
        if not training:  # So few operations are quicker one by one than as a graph.
            return _sums(x, *weights, low=low, high=high)
        return self._evaluate(_sums, x, weights, training, low=low, high=high)

    def _initial_kernel(self, shape: Sequence[int], dtype: str) -> Tensor:
        """The initializer's values. A monotone input whose weight has the wrong sign is flipped."""
        values = ops.cast(self.kernel_initializer(shape, dtype=dtype), dtype)
        signs = np.array(self.rules.monotonicities, dtype)[:, None]
        values = ops.where(signs != 0, constant(signs, values) * ops.abs(values), values)
        order = self.rules.normalization_order
        return ops.divide_no_nan(values, ops.norm(values, order, axis=0)) if order else values

    def _bias_penalty(self, bias: keras.Variable) -> Tensor:
        return add_all([regularizer(bias) for regularizer in self.bias_regularizer])


def _sums(
    x: Tensor, kernel: Tensor, bias: Tensor | None = None, *, low: ArrayLike, high: ArrayLike
) -> Tensor:
    x = clip(x, low, high)
    outputs = ops.sum(x * transposed(kernel), -1) if len(x.shape) == 3 else matmul(x, kernel)
    return outputs if bias is None else outputs + bias
