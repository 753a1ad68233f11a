"""A learned mean of steps."""

from __future__ import annotations

from typing import Any

import keras
import numpy as np

from tf_energy._checks import check_choice, check_integer, check_number, invalid
from tf_energy.lattice.certificate import Facts
from tf_energy.lattice.conditional_cdf import check_inputs, check_options
from tf_energy.lattice.layers import constraints, wiring
from tf_energy.lattice.layers.base import ConstrainedLayer, Identifier, Shape, Spans, joined
from tf_energy.lattice.ops.backend import (
    Tensor,
    as_tensor,
)
from tf_energy.lattice.ops.curves import cdf
from tf_energy.lattice.serialization import register
from tf_energy.lattice.spec.inequalities import Inequalities, Measurement, measure
from tf_energy.lattice.spec.shapes import (
    Direction,
    parse_increasing,
)

_EPSILON = 1e-3
_SCALINGS = ("fixed", "learned_shared", "learned_per_input")


@register
class CDF(ConstrainedLayer):
    """Averages `activation(scaling * (input - location))` over learned locations, then inputs.

    Inputs are `(batch, input_dim)`, best scaled to `[0, 1]`. Outputs are `(batch, units)`, or
    `(batch, input_dim // sparsity_factor, units)` with no reduction.

    Args:
        num_keypoints: The number of locations for each input and unit.
        units: The number of outputs.
        activation: `"relu6"` or `"sigmoid"`.
        reduction: How the inputs are combined: `"mean"`, `"geometric_mean"` or `"none"`.
        input_scaling_init: The first scaling. By default `num_keypoints`.
        input_scaling_type: `"fixed"`, `"learned_shared"` or `"learned_per_input"`.
        input_scaling_monotonicity: `"increasing"` keeps the scaling non-negative, and so the layer
            increasing in every input; `"none"` frees it.
        sparsity_factor: Each unit sees one in this many inputs. Divides `input_dim` and `units`.
        kernel_initializer: `"random_uniform"`, here on `[0, 1]`, or a Keras initializer.

    Attributes:
        kernel: The locations, `(1, input_dim, num_keypoints, units // sparsity_factor)`.
        input_scaling: A constant, or a weight of shape `(1,)` or `(1, input_dim, 1, 1)`.

    >>> steps = CDF(4, activation="sigmoid", kernel_initializer="zeros")
    >>> np.array(steps(np.array([[-9.0], [0.0], [9.0]]))).ravel().round(3).tolist()
    [0.0, 0.5, 1.0]
    """

    def __init__(
        self,
        num_keypoints: int,
        units: int = 1,
        activation: str = "relu6",
        reduction: str = "mean",
        input_scaling_init: float | None = None,
        input_scaling_type: str = "fixed",
        input_scaling_monotonicity: Direction = "increasing",
        sparsity_factor: float = 1,
        kernel_initializer: Identifier = "random_uniform",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        owner = type(self).__name__
        check_options(owner, units, activation, reduction, sparsity_factor)
        self.num_keypoints = check_integer("num_keypoints", owner, num_keypoints)
        self.units, self.sparsity_factor = int(units), sparsity_factor
        self.activation, self.reduction = activation, reduction
        self.input_scaling_type = check_choice(
            "input_scaling_type", owner, input_scaling_type, _SCALINGS
        )
        self.input_scaling_monotonicity = parse_increasing(
            "input_scaling_monotonicity", owner, input_scaling_monotonicity
        )
        first = num_keypoints if input_scaling_init is None else input_scaling_init
        self.input_scaling_init = check_number("input_scaling_init", owner, first)
        if self.input_scaling_monotonicity and self.input_scaling_init < 0:
            allowed = "non-negative unless `input_scaling_monotonicity` is 'none'"
            raise invalid("input_scaling_init", owner, allowed, input_scaling_init)
        self.kernel_initializer = create_kernel_initializer(kernel_initializer)

    def build(self, input_shape: tuple[int, int]) -> None:
        """Creates the weights."""
        check_inputs(type(self).__name__, input_shape, self.sparsity_factor)
        count = input_shape[1]
        self.input_spec = keras.InputSpec(ndim=2, axes={1: count})
        self.kernel = self.add_weight(
            name="kernel",
            shape=(1, count, self.num_keypoints, int(self.units // self.sparsity_factor)),
            initializer=self.kernel_initializer,
        )
        if self.input_scaling_type == "fixed":
            self.input_scaling = np.array(self.input_scaling_init, self.dtype)
        else:
            self.input_scaling = self.add_weight(
                name="input_scaling",
                shape=(1,) if self.input_scaling_type == "learned_shared" else (1, count, 1, 1),
                initializer=keras.initializers.Constant(self.input_scaling_init),
                constraint=constraints.NaiveBoundsConstraints(0)
                if self.input_scaling_monotonicity
                else None,
            )

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        """Returns the means."""
        return self._evaluate(
            cdf,
            joined(inputs, self.compute_dtype),
            [as_tensor(self.kernel), as_tensor(self.input_scaling)],
            training,
            activation=self.activation,
            reduction=self.reduction,
            sparsity_factor=self.sparsity_factor,
            epsilon=_EPSILON,
        )

    def compute_output_shape(self, input_shape: tuple[int | None, int]) -> Shape:
        """Returns the shape of the outputs."""
        kept = [int(input_shape[1] // self.sparsity_factor)] if self.reduction == "none" else []
        return (input_shape[0], *kept, self.units)

    def measure(self) -> list[Measurement]:
        """Returns by how much the scaling is negative, if it must not be."""
        if not self.input_scaling_monotonicity:
            return []
        scales = keras.ops.convert_to_numpy(self.input_scaling).ravel()
        every = np.arange(len(scales))[:, None]
        rule = Inequalities("monotonicity", (), "increasing in every input", every, 1)
        return measure([rule], scales, "input scaling", tolerance=0)

    def shape_facts(self, inputs: Spans) -> Facts:
        """Tells `certify` what the weights prove."""
        if inputs is None:
            return Facts(self._entries())
        _, count, _, width = self.kernel.shape
        sources = np.repeat(np.arange(count), width).reshape(-1, self.units)
        slots = sources.reshape(-1, 1) if self.reduction == "none" else sources.T
        top = 1 + _EPSILON * (self.reduction == "geometric_mean")
        facts = Facts(self._entries(), int(self.input_scaling_monotonicity), low=0, high=top)
        return wiring.wired(facts, inputs, slots)


def create_kernel_initializer(kernel_initializer_id: Identifier) -> keras.Initializer:
    """Finds the kernel initializer that a `CDF` layer would use.

    Args:
        kernel_initializer_id: A Keras initializer or its name.

    Returns:
        The initializer. `"random_uniform"` draws from `[0, 1]`, not from Keras's small range.
    """
    if kernel_initializer_id in ("random_uniform", "RandomUniform"):
        return keras.initializers.RandomUniform(0.0, 1.0)
    return keras.initializers.get(kernel_initializer_id)
