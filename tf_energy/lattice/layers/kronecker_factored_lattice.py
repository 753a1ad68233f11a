"""A lattice whose vertices are a sum of outer products."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import pandas as pd
from keras import ops

from tf_energy._checks import check_integer
from tf_energy.lattice.certificate import Facts
from tf_energy.lattice.layers import constraints, initializers, points, wiring
from tf_energy.lattice.layers.base import Identifier, Shapes, Spans, worst_of_units
from tf_energy.lattice.layers.lattice import vertex_frame
from tf_energy.lattice.ops.backend import (
    Tensor,
    as_tensor,
    transposed,
    untraced,
)
from tf_energy.lattice.ops.gradients import with_projected_gradient
from tf_energy.lattice.ops.interpolation import Edge, within_grid
from tf_energy.lattice.ops.kronecker import fixed_bias, kronecker
from tf_energy.lattice.serialization import register
from tf_energy.lattice.spec.inequalities import Measurement
from tf_energy.lattice.spec.kronecker_rules import KroneckerRules
from tf_energy.lattice.spec.shapes import (
    Directions,
    count_vertices,
    parse_bounds,
    parse_increasing,
    per_input,
)


@register
class KroneckerFactoredLattice(points.PointLayer):
    """`bias + mean over terms of scale * product over inputs of a piecewise-linear factor`.

    Its size and time grow linearly with the inputs. They are shaped as for `Lattice`.

    Args:
        lattice_sizes: The number of vertices along every input, at least 2.
        units: The number of lattices.
        num_terms: The number of products.
        monotonicities: For each input `"increasing"` (1) or `"none"` (0).
        output_min: A lower bound on the output.
        output_max: An upper bound.
        clip_inputs: Whether inputs are clipped to the grid.
        kernel_initializer: `"kfl_random_monotonic_initializer"` or a Keras initializer.
        scale_initializer: `"scale_initializer"` or a Keras initializer.

    Attributes:
        scale: `(units, num_terms)`.
        bias: `(units,)`. Frozen if there is a bound.
        kernel: `(1, lattice_sizes, units * inputs, num_terms)`.

    >>> body = KroneckerFactoredLattice(3, num_terms=2)
    >>> body(keras.Input((20,))).shape, body.count_params()  # A `Lattice` would need 3 ** 20.
    ((None, 1), 123)
    """

    def __init__(
        self,
        lattice_sizes: int,
        units: int = 1,
        num_terms: int = 2,
        monotonicities: Directions = None,
        output_min: float | None = None,
        output_max: float | None = None,
        clip_inputs: bool = True,
        kernel_initializer: Identifier = "kfl_random_monotonic_initializer",
        scale_initializer: Identifier = "scale_initializer",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        owner = type(self).__name__
        self.lattice_sizes = check_integer("lattice_sizes", owner, lattice_sizes, 2)
        self.units = check_integer("units", owner, units)
        self.num_terms = check_integer("num_terms", owner, num_terms)
        self.monotonicities, self.clip_inputs = monotonicities, clip_inputs
        self._directions(np.array(monotonicities, object).size or 1)
        self.output_min, self.output_max = output_min, output_max
        self._bounds = parse_bounds(owner, output_min, output_max)
        self.kernel_initializer = initializers.factor_initializer(
            kernel_initializer, monotonicities, output_min, output_max
        )
        self.scale_initializer = initializers.create_scale_initializer(
            scale_initializer, output_min, output_max
        )

    def build(self, input_shape: Shapes) -> None:
        """Creates the weights."""
        super().build(input_shape)
        self.rules = KroneckerRules(self._directions(self._rank), self._bounds)
        self._factors = made = Factors.added_to(
            self,
            "kronecker_factored_lattice",
            self.rules,
            (self.lattice_sizes, self.units, self.num_terms),
            self.kernel_initializer,
            self.scale_initializer,
        )
        self.scale, self.bias, self.kernel = made.scale, made.bias, made.kernel
        self._normal = constraints.factors_normal(self.rules)

    def vertex_grid(self) -> np.ndarray:
        """Returns the output at every vertex, `(lattice_sizes, ..., lattice_sizes, units)`."""
        return self._factors.vertex_grid()

    def to_frame(self, names: Sequence[str] | None = None) -> pd.DataFrame:
        """Tabulates the output at every vertex.

        Args:
            names: A name for each input.

        Returns:
            A row for each vertex, indexed by its place along each input, and a column a unit.
        """
        return vertex_frame(self.vertex_grid(), names)

    def measure(self) -> list[Measurement]:
        """Returns the worst violation of each declared rule by the present weights."""
        return self._factors.measure()

    def shape_facts(self, inputs: Spans) -> Facts:
        """Tells `certify` what the weights prove."""
        low, high = self._factors.limits()
        facts = Facts(self._entries(), self.rules.monotonicities, low=low, high=high)
        slots = None if inputs is None else self._slots(inputs)
        return wiring.on_grid(facts, inputs, slots, [self.lattice_sizes], self.clip_inputs)

    def _at_points(self, x: Tensor, training: bool | None, listed: bool) -> Tensor:
        scale, normal = as_tensor(self.scale), self._normal if training else None
        weights = scale, as_tensor(self.bias), with_projected_gradient(self.kernel, normal, scale)
        edge = points.edge_of(self.clip_inputs, [self.lattice_sizes])
        return self._evaluate(
            _outputs, x, weights, training, fuse=self.lattice_sizes > 2, edge=edge
        )

    def _directions(self, rank: int) -> tuple[int, ...]:
        owner = type(self).__name__
        return per_input("monotonicities", owner, self.monotonicities, rank, parse_increasing)


@dataclasses.dataclass(frozen=True, eq=False)
class Factors:
    """Some units with the same rules.

    Attributes:
        rules: What each obeys.
        scale: `(units, terms)`.
        bias: `(units,)`. Frozen if there is a bound.
        kernel: `(1, size, units * inputs, terms)`, with the inputs varying fastest.
    """

    rules: KroneckerRules
    scale: keras.Variable
    bias: keras.Variable
    kernel: keras.Variable

    @classmethod
    def added_to(
        cls,
        layer: keras.Layer,
        prefix: str,
        rules: KroneckerRules,
        shape: tuple[int, int, int],
        kernel_initializer: Callable[..., Tensor],
        scale_initializer: Callable[..., Tensor],
    ) -> Factors:
        """Adds feasible weights for `shape = (size, units, terms)` to `layer`."""
        size, units, terms = shape
        bounds = [bound if np.isfinite(bound) else None for bound in rules.bounds]
        bounded, limit = bounds != [None, None], constraints.ScaleConstraints(*bounds)
        with untraced():
            first = ops.cast(scale_initializer((units, terms), dtype=layer.dtype), layer.dtype)
            first = limit(first)
        if "scale" in inspect.signature(kernel_initializer).parameters:
            kernel_initializer = functools.partial(kernel_initializer, scale=first)

        def feasible(shape: Sequence[int], dtype: str) -> Tensor:
            with untraced():
                values = ops.cast(kernel_initializer(shape, dtype=dtype), dtype)
                return constraints.project_kernel(rules, values, first)

        scale = layer.add_weight(
            name=f"{prefix}_scale",
            shape=(units, terms),
            initializer=keras.initializers.Constant(ops.convert_to_numpy(first)),
            constraint=limit if bounded else None,
        )
        bias = layer.add_weight(
            name=f"{prefix}_bias",
            shape=(units,),
            initializer=keras.initializers.Constant(fixed_bias(rules.bounds)),
            trainable=not bounded,
        )
        project = constraints.KroneckerFactoredLatticeConstraints(
            units, scale, rules.monotonicities, *bounds
        )
        kernel = layer.add_weight(
            name=f"{prefix}_kernel",
            shape=(1, size, units * len(rules.monotonicities), terms),
            initializer=feasible,
            constraint=project if bounded or any(rules.monotonicities) else None,
        )
        return cls(rules, scale, bias, kernel)

    def units(self) -> list[tuple[np.ndarray, np.ndarray, float]]:
        """Returns the `(size, inputs, terms)` factors, `(terms,)` scale and bias of each unit."""
        factors = np.split(self.kernel.numpy()[0], self.scale.shape[0], axis=1)
        return list(zip(factors, self.scale.numpy(), self.bias.numpy(), strict=True))

    def vertex_grid(self) -> np.ndarray:
        """Returns the output at every vertex, `(size, ..., size, units)`."""
        sizes = [self.kernel.shape[1]] * len(self.rules.monotonicities)
        count_vertices("a grid of vertices", sizes, self.scale.shape[0])
        grids = []
        for factors, scale, bias in self.units():
            terms = np.stack([functools.reduce(np.multiply.outer, term) for term in factors.T], -1)
            grids.append(bias + terms @ scale / len(scale))
        return np.stack(grids, axis=-1)

    def measure(self) -> list[Measurement]:
        """Returns the worst violation of each rule."""
        return worst_of_units(lambda unit: self.rules.measure(*unit), self.units())

    def limits(self) -> np.ndarray:
        """Returns `(2, units)` lower and upper limits on the outputs inside the grid."""
        return np.transpose([self.rules.limits(*unit) for unit in self.units()])


def factored(weights: Sequence[Tensor], x: Tensor, edge: Edge) -> Tensor:
    """Maps `(inputs, units, points)` to `(units, points)`, given the scale, bias and kernel."""
    scale, bias, kernel = weights
    interpolate = functools.partial(
        kronecker, constraints.as_factors(kernel, scale), transposed(scale)
    )
    return bias[:, None] + within_grid(interpolate, x, [kernel.shape[1]], edge)


def _outputs(flat: Tensor, *weights: Tensor, edge: Edge) -> Tensor:
    return transposed(factored(weights, points.coordinates(flat, weights[0].shape[0]), edge))
