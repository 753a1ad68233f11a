"""A lattice whose vertices are a sum of outer products."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf

from tf_energy._checks import check_integer
from tf_energy.lattice.certificate import Facts
from tf_energy.lattice.layers import factors, passes, points, wiring
from tf_energy.lattice.layers.base import ConstrainedLayer
from tf_energy.lattice.layers.initializers import factor_initializer, scale_initializer_for
from tf_energy.lattice.layers.lattice import vertex_frame
from tf_energy.lattice.ops.backend import transposed
from tf_energy.lattice.serialization import register
from tf_energy.lattice.spec.inequalities import Measurement
from tf_energy.lattice.spec.kronecker_rules import KroneckerRules
from tf_energy.lattice.spec.shapes import is_list, parse_bounds, parse_increasing, per_input


@register
class KroneckerFactoredLattice(ConstrainedLayer):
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
    """

    def __init__(
        self,
        lattice_sizes: int,
        units: int = 1,
        num_terms: int = 2,
        monotonicities: Any = None,
        output_min: float | None = None,
        output_max: float | None = None,
        clip_inputs: bool = True,
        kernel_initializer: Any = "kfl_random_monotonic_initializer",
        scale_initializer: Any = "scale_initializer",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        owner = type(self).__name__
        self.lattice_sizes = check_integer("lattice_sizes", owner, lattice_sizes, 2)
        self.units = check_integer("units", owner, units)
        self.num_terms = check_integer("num_terms", owner, num_terms)
        self.monotonicities, self.clip_inputs = monotonicities, clip_inputs
        self._directions(len(monotonicities) if is_list(monotonicities) else 1)
        self.output_min, self.output_max = output_min, output_max
        bounds = parse_bounds(owner, output_min, output_max)
        self.kernel_initializer = factor_initializer(kernel_initializer, monotonicities, bounds)
        self.scale_initializer = scale_initializer_for(scale_initializer, output_min, output_max)
        self._rank: int | None = None

    def build(self, input_shape: Any) -> None:
        """Creates the weights."""
        self._rank = self._layout(input_shape).rank
        self.rules = KroneckerRules(
            self._directions(self._rank), parse_bounds(self.name, self.output_min, self.output_max)
        )
        self._factors = made = factors.Factors.added_to(
            self,
            "kronecker_factored_lattice",
            self.rules,
            (self.lattice_sizes, self.units, self.num_terms),
            self.kernel_initializer,
            self.scale_initializer,
        )
        self.scale, self.bias, self.kernel = made.scale, made.bias, made.kernel

    def call(self, inputs: Any, training: bool | None = None) -> tf.Tensor:
        """Returns the interpolated outputs."""
        layout, x = (
            self._layout(points.shapes_of(inputs)),
            points.joined(inputs, self.compute_dtype),
        )
        edge = points.edge_of(self.clip_inputs, [self.lattice_sizes])
        weights = factors.joined([self._factors])
        outputs = passes.evaluate(
            _outputs, layout.flatten(x), weights, training, fuse=self.lattice_sizes > 2, edge=edge
        )
        return layout.restore(outputs, x)

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        """Returns `(batch, ..., units)`."""
        return self._layout(input_shape).output_shape

    def vertex_grid(self) -> np.ndarray:
        """Returns the output at every vertex, `(lattice_sizes, ..., lattice_sizes, units)`."""
        return self._factors.vertex_grid()

    def to_frame(self, names: Sequence[str] | None = None) -> pd.DataFrame:
        """Returns `vertex_grid`: a row a vertex, indexed by input `names`, and a column a unit."""
        return vertex_frame(self.vertex_grid(), names)

    def measure(self) -> list[Measurement]:
        """Returns the worst violation of each declared rule by the present weights."""
        return self._factors.measure()

    def shape_facts(self, inputs: Any) -> Facts:
        """Tells `certify` what the weights prove."""
        slots = None if inputs is None else wiring.point_slots(self.name, inputs, self.units)
        return wiring.on_grid(
            self._entries(),
            inputs,
            slots,
            [self.lattice_sizes],
            self.clip_inputs,
            self.rules.monotonicities,
            *self._factors.limits(),
        )

    def _directions(self, rank: int) -> tuple[int, ...]:
        return per_input(
            "monotonicities", type(self).__name__, self.monotonicities, rank, parse_increasing
        )

    def _layout(self, shapes: Any) -> points.Layout:
        return points.Layout.of(type(self).__name__, shapes, self.units, self._rank)


def _outputs(flat: tf.Tensor, *weights: tf.Tensor, edge: points.Edge) -> tf.Tensor:
    x = points.coordinates(flat, units=weights[0].shape[0])
    return transposed(factors.evaluate(weights, x, edge))
