"""An interpolated look-up table."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from tf_energy._checks import check_choice, check_integer
from tf_energy.lattice.certificate import Facts
from tf_energy.lattice.layers import constraints, points, wiring
from tf_energy.lattice.layers.base import Identifier, Regularizers, Shapes, Spans, labels
from tf_energy.lattice.layers.initializers import lattice_initializer
from tf_energy.lattice.layers.regularizers import lattice_regularizers
from tf_energy.lattice.ops.backend import (
    Tensor,
    transposed,
)
from tf_energy.lattice.ops.interpolation import INTERPOLATIONS, Edge, within_grid
from tf_energy.lattice.serialization import register
from tf_energy.lattice.spec.lattice_rules import LatticeRules
from tf_energy.lattice.spec.shapes import (
    Directions,
    JointUnimodalities,
    Pairs,
    Trusts,
    count_vertices,
)

# With more inputs a matrix product is most of a pass, and compiling it gains nothing.
_MAX_FUSED_RANK = 12


@register
class Lattice(points.PointLayer):
    """Interpolates learned outputs on a grid. Input `d` runs over `[0, lattice_sizes[d] - 1]`.

    Inputs are `(batch, ..., inputs)`, or `(batch, ..., units, inputs)` for several units, or a
    list with one `(..., 1)` tensor an input. Several units share a `(batch, inputs)` matrix or a
    unit axis of 1. Outputs are `(batch, ..., units)`.

    Args:
        lattice_sizes: The number of vertices along each input, at least 2.
        units: The number of lattices.
        monotonicities: For each input `"increasing"` (1) or `"none"` (0).
        unimodalities: For each input `"valley"` (1), `"peak"` (-1) or `"none"` (0). The turn is at
            vertex `size // 2`.
        edgeworth_trusts: `(main, conditional, direction)` tuples: the slope in `main` grows
            (`"positive"`, 1) or shrinks (`"negative"`, -1) with `conditional`.
        trapezoid_trusts: Likewise: the range over `main` widens, or narrows, at both ends.
        monotonic_dominances: `(dominant, weak)` tuples: the first has the greater slope.
        range_dominances: `(dominant, weak)` tuples: the first has the greater range.
        joint_monotonicities: Pairs of inputs. The output increases when both grow together.
        joint_unimodalities: `(inputs, "valley" or "peak")` tuples, turning at the centre.
        output_min: A lower bound on the output.
        output_max: An upper bound.
        num_projection_iterations: Scales the search for the nearest feasible kernel under rules
            beyond monotonicity and bounds. The kernel is feasible for any value.
        monotonic_at_every_step: False permits violations during training. None occur either way.
        clip_inputs: Whether inputs are clipped to the grid.
        interpolation: `"hypercube"`, over a cell's `2 ** inputs` corners, or `"simplex"`, over
            `inputs + 1` of them.
        kernel_initializer: `"linear_initializer"`, `"random_monotonic_initializer"` or a Keras
            initializer. The default is linear unless one joint unimodality spans all inputs.
        kernel_regularizer: One or a list of `("laplacian" or "torsion", l1, l2)` tuples and Keras
            regularizers.

    Attributes:
        kernel: `(vertices, units)`, with the last input varying fastest.
        rules: The parsed rules.

    >>> body = Lattice([2, 2], monotonicities=["increasing", "increasing"])
    >>> float(body(np.array([[1.0, 0.5]]))[0, 0])
    0.75
    """

    def __init__(
        self,
        lattice_sizes: Sequence[int],
        units: int = 1,
        monotonicities: Directions = None,
        unimodalities: Directions = None,
        edgeworth_trusts: Trusts = None,
        trapezoid_trusts: Trusts = None,
        monotonic_dominances: Pairs = None,
        range_dominances: Pairs = None,
        joint_monotonicities: Pairs = None,
        joint_unimodalities: JointUnimodalities = None,
        output_min: float | None = None,
        output_max: float | None = None,
        num_projection_iterations: int = 10,
        monotonic_at_every_step: bool = True,
        clip_inputs: bool = True,
        interpolation: str = "hypercube",
        kernel_initializer: Identifier = "random_uniform_or_linear_initializer",
        kernel_regularizer: Regularizers = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        owner = type(self).__name__
        self.monotonicities, self.unimodalities = monotonicities, unimodalities
        self.edgeworth_trusts, self.trapezoid_trusts = edgeworth_trusts, trapezoid_trusts
        self.monotonic_dominances, self.range_dominances = monotonic_dominances, range_dominances
        self.joint_monotonicities = joint_monotonicities
        self.joint_unimodalities = joint_unimodalities
        self.output_min, self.output_max = output_min, output_max
        self.rules = rules = self._parsed(LatticeRules.parse, lattice_sizes=lattice_sizes)
        self.lattice_sizes, self._rank = list(rules.sizes), len(rules.sizes)
        self.units = check_integer("units", owner, units)
        self._vertices = count_vertices(owner, rules.sizes, self.units)
        self.num_projection_iterations = check_integer(
            "num_projection_iterations", owner, num_projection_iterations, 0
        )
        self.monotonic_at_every_step, self.clip_inputs = monotonic_at_every_step, clip_inputs
        self.interpolation = check_choice("interpolation", owner, interpolation, INTERPOLATIONS)
        self.kernel_initializer = lattice_initializer(
            kernel_initializer,
            rules.sizes,
            rules.monotonicities,
            output_min,
            output_max,
            rules.unimodalities,
            rules.joint_unimodalities,
        )
        self.kernel_regularizer = lattice_regularizers(owner, kernel_regularizer, rules.sizes)
        self._projection = constraints.for_lattices((rules,), self.num_projection_iterations)

    def build(self, input_shape: Shapes) -> None:
        """Creates the kernel."""
        super().build(input_shape)
        self.kernel = self._add_kernel("lattice_kernel", self._vertices, self.kernel_initializer)

    def vertex_grid(self) -> np.ndarray:
        """Returns the learned outputs as an array of shape `(*lattice_sizes, units)`."""
        return self.kernel.numpy().reshape(*self.rules.sizes, self.units)

    def to_frame(self, names: Sequence[str] | None = None) -> pd.DataFrame:
        """Tabulates the learned outputs.

        Args:
            names: A name for each input.

        Returns:
            A row for each vertex, indexed by its place along each input, and a column a unit.
        """
        return vertex_frame(self.vertex_grid(), names)

    def shape_facts(self, inputs: Spans) -> Facts:
        """Tells `certify` what the weights prove."""
        rules, kernel = self.rules, self.kernel.numpy()
        slots, absorbs = None, []
        if inputs is not None:
            slots = self._slots(inputs)
            free = [a for group in rules.linked_axes for a in group if not rules.monotonicities[a]]
            absorbs = slots[:, sorted(free)].ravel().tolist()
        low, high = kernel.min(axis=0), kernel.max(axis=0)
        facts = Facts(self._entries(), rules.monotonicities, low=low, high=high, absorbs=absorbs)
        return wiring.on_grid(facts, inputs, slots, rules.sizes, self.clip_inputs)

    def _at_points(self, x: Tensor, training: bool | None, listed: bool) -> Tensor:
        sizes, method = self.rules.sizes, self.interpolation
        return self._evaluate(
            _outputs,
            x,
            [self._read(self.kernel, training)],
            training,
            fuse=method == "simplex" or (self.units > 1 and len(sizes) <= _MAX_FUSED_RANK),
            sizes=sizes,
            method=method,
            edge=points.edge_of(self.clip_inputs, sizes, listed),
        )


def interpolate(kernel: Tensor, x: Tensor, sizes: Sequence[int], method: str, edge: Edge) -> Tensor:
    """Maps `(rank, units, points)` coordinates to `(units, points)`. A simplex never fades."""
    edge = "extrapolate" if edge == "fade" and method == "simplex" else edge
    return within_grid(lambda point: INTERPOLATIONS[method](kernel, point, sizes), x, sizes, edge)


def _outputs(x: Tensor, kernel: Tensor, sizes: Sequence[int], method: str, edge: Edge) -> Tensor:
    coordinates = points.coordinates(x, kernel.shape[1])
    return transposed(interpolate(kernel, coordinates, sizes, method, edge))


def vertex_frame(grid: np.ndarray, names: Sequence[str] | None) -> pd.DataFrame:
    """Labels a `(*sizes, units)` array."""
    *sizes, units = grid.shape
    levels = list(labels(names, [f"input {axis}" for axis in range(len(sizes))], "inputs"))
    index = pd.MultiIndex.from_product([range(size) for size in sizes], names=levels)
    return pd.DataFrame(grid.reshape(-1, units), index, pd.RangeIndex(units, name="unit"))
