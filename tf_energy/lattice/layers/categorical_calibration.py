"""A learned output for each category."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import keras
import numpy as np
import pandas as pd
from keras import ops

from tf_energy._checks import check_integer, check_number, invalid
from tf_energy.lattice.certificate import Facts
from tf_energy.lattice.layers import base, constraints, wiring
from tf_energy.lattice.layers.base import Identifier, Regularizers, Shape, Shapes, Spans, Tensors
from tf_energy.lattice.layers.regularizers import parse_regularizers
from tf_energy.lattice.ops.backend import (
    Tensor,
    can_raise,
    constant,
    gather,
    refusing,
)
from tf_energy.lattice.serialization import register
from tf_energy.lattice.spec.calibrator_rules import CategoryRules
from tf_energy.lattice.spec.shapes import (
    Pairs,
)


@register
class CategoricalCalibration(base.ConstrainedLayer):
    """Maps category ids to learned outputs.

    Inputs are `(batch, units)`, or `(batch, 1)` for all units; floats are truncated. An id out of
    range, or NaN, goes to the default bucket if there is one, and otherwise gives NaN. Training
    refuses it.

    Args:
        num_buckets: The number of categories.
        units: The number of outputs.
        output_min: A lower bound on the output.
        output_max: An upper bound.
        monotonicities: `(low, high)` pairs of categories whose outputs are in that order.
        kernel_initializer: `"uniform"` or `"constant"`, which use the bounds if both are set, or a
            Keras initializer.
        kernel_regularizer: One or a list of Keras regularizers.
        default_input_value: An id that goes to the last bucket, making it the default bucket.
        split_outputs: Whether several units are returned as a list of `(batch, 1)` tensors.

    Attributes:
        kernel: `(num_buckets, units)`.
        rules: The parsed rules.

    >>> grade = CategoricalCalibration(3, default_input_value=-1)
    >>> grade.build((None, 1))
    >>> grade.set_weights([np.array([[1.0], [2.0], [5.0]])])
    >>> np.array(grade(np.array([[1], [0], [-1]]))).ravel().tolist()
    [2.0, 1.0, 5.0]
    """

    _reads_nan = True  # As an unknown id.

    def __init__(
        self,
        num_buckets: int,
        units: int = 1,
        output_min: float | None = None,
        output_max: float | None = None,
        monotonicities: Pairs = None,
        kernel_initializer: Identifier = "uniform",
        kernel_regularizer: Regularizers = None,
        default_input_value: float | None = None,
        split_outputs: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"autocast": False, **kwargs})
        owner = type(self).__name__
        self.rules = CategoryRules.parse(owner, num_buckets, monotonicities, output_min, output_max)
        self.num_buckets, self.units = self.rules.num_buckets, check_integer("units", owner, units)
        self.output_min, self.output_max = output_min, output_max
        self.monotonicities = monotonicities
        self.kernel_initializer = _initializer(kernel_initializer, self.rules)
        self.kernel_regularizer = parse_regularizers(owner, kernel_regularizer)
        if default_input_value is not None:
            check_number("default_input_value", owner, default_input_value)
        self.default_input_value, self.split_outputs = default_input_value, split_outputs
        self._projection = constraints.for_categories(self.rules)

    def build(self, input_shape: Shape) -> None:
        """Creates the kernel."""
        self.compute_output_shape(input_shape)
        name = "categorical_calibration_kernel"
        self.kernel = self._add_kernel(name, self.num_buckets, self.kernel_initializer)

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensors:
        """Returns the output of each category."""
        self.compute_output_shape(inputs.shape)
        default = self.default_input_value
        if training and default is None and can_raise(inputs):
            message = (
                f"The ids given to {type(self).__name__} {self.name!r} in training must be from 0 "
                f"to {self.num_buckets - 1}. With a `default_input_value`, others go to the last."
            )
            inputs = refusing(inputs, ~_is_known(inputs, self.num_buckets), message)
        table = self._read(self.kernel, training)
        outputs = self._evaluate(_look_up, inputs, [table], training, default=default)
        return base.unit_outputs(outputs, self.split_outputs)

    def compute_output_shape(self, input_shape: Shape) -> Shapes:
        """Returns `(batch, units)`, or a list of `(batch, 1)`."""
        if tuple(input_shape)[1:] not in ((1,), (self.units,)):
            allowed = "of shape (batch, 1) or (batch, units)"
            raise invalid("inputs", type(self).__name__, allowed, input_shape)
        return base.unit_shapes(input_shape[0], self.units, self.split_outputs)

    def to_frame(self, names: Sequence[Hashable] | None = None) -> pd.DataFrame:
        """Tabulates the learned outputs.

        Args:
            names: A name for each category.

        Returns:
            A row for each category and a column for each unit.
        """
        return self._kernel_frame(names, "category", "categories")

    def shape_facts(self, inputs: Spans) -> Facts:
        """Tells `certify` what the weights prove."""
        entries, kernel, pairs = self._entries(["its input"]), self.kernel.numpy(), self.rules.pairs
        if inputs is None:
            return Facts(entries)
        width, low, high = wiring.limits(inputs).shape[1], kernel.min(axis=0), kernel.max(axis=0)
        orders = dict.fromkeys(range(width), pairs) if pairs else {}
        facts = Facts(entries, int(bool(pairs)), low=low, high=high, orders=orders)
        return wiring.wired(facts, inputs, np.arange(self.units)[:, None] % width)


def _initializer(identifier: Identifier, rules: CategoryRules) -> keras.Initializer:
    bounds = rules.output_min, rules.output_max
    bounded = np.isfinite(bounds).all()
    if identifier == "uniform":
        return keras.initializers.RandomUniform(*bounds if bounded else ())
    if identifier == "constant" and bounded:
        return keras.initializers.Constant(sum(bounds) / 2)
    return keras.initializers.get(identifier)


def _is_known(ids: Tensor, buckets: int) -> Tensor:
    if not keras.backend.is_float_dtype(ids.dtype):
        ids = ops.cast(ids, keras.backend.result_type("int64"))
    return (ids > -1) & (ids < buckets)


def _look_up(ids: Tensor, table: Tensor, default: float | None) -> Tensor:
    """With no `default`, an unknown id gives NaN."""
    (buckets, units), rows = table.shape, ops.cast(ids, "int32")
    known = _is_known(ids, buckets)
    if default is None:
        table = ops.concatenate([table, constant([[np.nan] * units], table)], axis=0)
    elif 0 <= default < buckets:
        known = known & (rows != int(default))
    rows = ops.where(known, rows, table.shape[0] - 1)
    # Both lookups read a reshaped table, which makes the kernel's gradient dense.
    if ids.shape[1] == 1:
        return gather(ops.reshape(table, [-1, units]), rows[:, 0])
    return gather(ops.reshape(table, [-1]), rows * units + constant(range(units), rows))
