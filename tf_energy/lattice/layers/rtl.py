"""Random tiny lattices."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import pandas as pd
from keras import ops

from tf_energy._checks import check_choice, check_integer, check_number, invalid
from tf_energy._runtime.compiler import Nested
from tf_energy.lattice.certificate import Facts
from tf_energy.lattice.layers import base, constraints, initializers, points, wiring
from tf_energy.lattice.layers.base import Identifier, Regularizers, Shape, Shapes, Spans
from tf_energy.lattice.layers.kronecker_factored_lattice import Factors, factored
from tf_energy.lattice.layers.lattice import interpolate, vertex_frame
from tf_energy.lattice.layers.regularizers import lattice_regularizers
from tf_energy.lattice.ops.backend import (
    Tensor,
    as_tensor,
    clip,
    gather,
    transposed,
)
from tf_energy.lattice.ops.interpolation import INTERPOLATIONS, Edge
from tf_energy.lattice.serialization import register
from tf_energy.lattice.spec.arrangement import rtl_arrangement
from tf_energy.lattice.spec.inequalities import Measurement
from tf_energy.lattice.spec.kronecker_rules import KroneckerRules
from tf_energy.lattice.spec.lattice_rules import LatticeRules
from tf_energy.lattice.spec.shapes import (
    count_vertices,
    parse_bounds,
)

_KINDS = ("increasing", "unconstrained")
_InputShapes = Shapes | Mapping[str, Shapes]


@register
class RTL(base.ConstrainedLayer):
    """Many small lattices, each on a random choice of the inputs, evaluated together.

    The input is a `(batch, n)` tensor, or a dict with the keys `"increasing"` and
    `"unconstrained"`. A value is one tensor, whose columns are unrelated, or a list of tensors,
    each a group of related columns such as the units of one calibrator. The output is
    `(batch, num_lattices)`, with the lattices that have no increasing input first.

    Args:
        num_lattices: The number of lattices.
        lattice_rank: The number of inputs of each.
        lattice_size: The number of vertices along each input.
        output_min: A lower bound on the output.
        output_max: An upper bound.
        init_min: With `init_max`, the range of the initial weights.
        init_max: See `init_min`.
        separate_outputs: Whether the output is a dict like the input, ready for another RTL.
        random_seed: Seeds the arrangement.
        num_projection_iterations: As for `Lattice`. Monotonicity and bounds need a single pass.
        monotonic_at_every_step: As for `Lattice`.
        clip_inputs: Whether inputs are clipped to the grid.
        interpolation: `"hypercube"` or `"simplex"`.
        parameterization: `"all_vertices"` or `"kronecker_factored"`.
        num_terms: The number of products of a Kronecker-factored lattice.
        avoid_intragroup_interaction: Whether to keep a group from meeting itself in a lattice.
        kernel_initializer: As for `Lattice` or `KroneckerFactoredLattice`.
        kernel_regularizer: As for `Lattice`. Not for Kronecker-factored lattices.
        average_outputs: Whether the output is the `(batch, 1)` mean of the lattices.

    Attributes:
        lattices: `(num_lattices, lattice_rank)`: the input columns of each output, counting the
            increasing columns first.

    >>> ensemble = RTL(num_lattices=4, lattice_rank=2)
    >>> inputs = {"increasing": keras.Input((2,)), "unconstrained": keras.Input((3,))}
    >>> ensemble(inputs).shape, ensemble.lattices.shape
    ((None, 4), (4, 2))
    """

    def __init__(
        self,
        num_lattices: int,
        lattice_rank: int,
        lattice_size: int = 2,
        output_min: float | None = None,
        output_max: float | None = None,
        init_min: float | None = None,
        init_max: float | None = None,
        separate_outputs: bool = False,
        random_seed: int = 42,
        num_projection_iterations: int = 10,
        monotonic_at_every_step: bool = True,
        clip_inputs: bool = True,
        interpolation: str = "hypercube",
        parameterization: str = "all_vertices",
        num_terms: int = 2,
        avoid_intragroup_interaction: bool = True,
        kernel_initializer: Identifier = "random_monotonic_initializer",
        kernel_regularizer: Regularizers = None,
        average_outputs: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        owner = type(self).__name__
        self.num_lattices = check_integer("num_lattices", owner, num_lattices)
        self.lattice_rank = check_integer("lattice_rank", owner, lattice_rank)
        self.lattice_size = check_integer("lattice_size", owner, lattice_size, 2)
        self.output_min, self.output_max = output_min, output_max
        self._bounds = parse_bounds(owner, output_min, output_max)
        self.init_min, self.init_max = init_min, init_max
        self.separate_outputs, self.average_outputs = separate_outputs, average_outputs
        self.random_seed = check_integer("random_seed", owner, random_seed, 0)
        self.num_projection_iterations = check_integer(
            "num_projection_iterations", owner, num_projection_iterations, 0
        )
        self.monotonic_at_every_step, self.clip_inputs = monotonic_at_every_step, clip_inputs
        self.interpolation = check_choice("interpolation", owner, interpolation, INTERPOLATIONS)
        self.parameterization = check_choice(
            "parameterization", owner, parameterization, ("all_vertices", "kronecker_factored")
        )
        self.num_terms = check_integer("num_terms", owner, num_terms)
        self.avoid_intragroup_interaction = avoid_intragroup_interaction
        self.kernel_initializer, self.kernel_regularizer = kernel_initializer, kernel_regularizer
        self._factored = parameterization == "kronecker_factored"
        self._check_options(owner)

    def build(self, input_shape: _InputShapes) -> None:
        """Arranges the lattices, and creates weights for each pattern of monotone inputs."""
        widths = _widths(input_shape)
        (self.lattices, self._increasing), self._widths = self._arrange(widths), repr(widths)
        counts = np.unique(self._increasing.sum(axis=1), return_counts=True)[1].tolist()
        patterns = self._increasing[np.cumsum(counts) - 1].astype(int).tolist()
        add = self._add_factors if self._factored else self._add_vertices
        self._groups = [
            add("rtl_" + "".join(map(str, p)), tuple(p), n)
            for p, n in zip(patterns, counts, strict=True)
        ]
        # One attribute each: `tf.train.Checkpoint` silently skips a Keras layer's lists.
        for weight in self.weights:
            setattr(self, weight.name, weight)
        if not self._factored:
            each = tuple(
                group.rules for group in self._groups for _ in range(group.kernel.shape[1])
            )
            self._projection = constraints.for_lattices(each, self.num_projection_iterations)

    def call(self, x: Nested[Tensor], training: bool | None = None) -> Tensor | dict[str, Tensor]:
        """Returns the outputs of the lattices."""
        widths = _widths(keras.tree.map_structure(lambda tensor: tuple(tensor.shape), x))
        if repr(widths) != self._widths:
            allowed = f"as wide as at the first call, {self._widths}"
            raise invalid("inputs", type(self).__name__, allowed, widths)
        if self._factored:
            weights = [self._joined("scale", 0), self._joined("bias", 0), self._joined("kernel", 2)]
        else:
            weights = [self._read(self._joined("kernel", 1), training)]
        outputs = self._evaluate(
            _outputs,
            base.joined(x, self.compute_dtype),
            weights,
            training,
            [as_tensor(self.lattices.T)],
            fuse=self.interpolation == "simplex",
            sizes=self._sizes,
            method="factored" if self._factored else self.interpolation,
            clips=bool(self.clip_inputs),
            average=bool(self.average_outputs),
        )
        if self.separate_outputs:
            return {kind: outputs[:, part] for kind, part in _split(self._increasing).items()}
        return outputs

    def compute_output_shape(self, input_shape: _InputShapes) -> Shape | dict[str, Shape]:
        """Returns the shape of the output, or a dict of them."""
        widths = _widths(input_shape)
        kinds = input_shape.values() if isinstance(input_shape, Mapping) else [input_shape]
        batch = base.shape_list(next(given for given in kinds if len(given)))[0][0]
        if self.separate_outputs:
            rows = _split(self._increasing if self.built else self._arrange(widths)[1])
            return {kind: (batch, part.stop - part.start) for kind, part in rows.items()}
        return (batch, 1 if self.average_outputs else self.num_lattices)

    def to_frame(self) -> pd.DataFrame:
        """Returns the learned outputs: a row a vertex and a column a lattice, as in `lattices`."""
        grids = [group.vertex_grid() for group in self._groups]
        names = [f"axis {axis}" for axis in range(self.lattice_rank)]
        return vertex_frame(np.concatenate(grids, axis=-1), names).rename_axis(columns="lattice")

    def measure(self) -> list[Measurement]:
        """Returns the worst violation of each rule, for each pattern of monotone inputs."""
        found, first = [], 0
        for group in self._groups:
            last = first + group.limits().shape[1] - 1
            for m in group.measure():
                words = m.template.format(*(f"axis {axis}" for axis in m.axes))
                words += f" for lattices {first} to {last}"
                found.append(dataclasses.replace(m, template=words))
            first = last + 1
        return found

    def shape_facts(self, inputs: Spans) -> Facts:
        """Tells `certify` what the weights prove."""
        low, high = np.concatenate([group.limits() for group in self._groups], axis=1)
        order = np.arange(self.num_lattices)
        if self.separate_outputs:
            order = np.concatenate([order[rows] for rows in _split(self._increasing).values()])
        facts = Facts(self._entries(), self._increasing[order], low=low[order], high=high[order])
        slots = None if inputs is None else self.lattices[order]
        facts = wiring.on_grid(facts, inputs, slots, self._sizes, self.clip_inputs)
        if not self.average_outputs or inputs is None:
            return facts
        low, high = np.mean(np.asarray([facts.low, facts.high]), axis=1)
        return Facts(facts.entries, np.max(facts.directions, axis=0), low=low, high=high)

    @property
    def _sizes(self) -> tuple[int, ...]:
        return (self.lattice_size,) * self.lattice_rank

    def _joined(self, name: str, axis: int) -> Tensor:
        return ops.concatenate([as_tensor(getattr(group, name)) for group in self._groups], axis)

    def _initializer(self, pattern: tuple[int, ...] | None) -> keras.Initializer:
        bounds, ends = (self.output_min, self.output_max), (self.init_min, self.init_max)
        if self._factored:
            return initializers.factor_initializer(self.kernel_initializer, pattern, *bounds, *ends)
        return initializers.lattice_initializer(
            self.kernel_initializer, self._sizes, pattern, *bounds, None, None, *ends
        )

    def _check_options(self, owner: str) -> None:
        if (self.init_min, self.init_max) != (None, None):
            least = check_number("init_min", owner, self.init_min)
            check_number("init_max", owner, self.init_max, least)
        if self.average_outputs and self.separate_outputs:
            raise invalid("average_outputs", owner, "False with `separate_outputs`", True)
        if not self._factored:
            count_vertices(owner, self._sizes, self.num_lattices)
            lattice_regularizers(owner, self.kernel_regularizer, self._sizes)
        elif self.kernel_regularizer:
            allowed = "None for Kronecker-factored lattices"
            raise invalid("kernel_regularizer", owner, allowed, self.kernel_regularizer)
        elif self.interpolation != "hypercube":
            allowed = "'hypercube' for Kronecker-factored lattices"
            raise invalid("interpolation", owner, allowed, self.interpolation)
        self._initializer(None)

    def _arrange(self, widths: Mapping[str, list[int]]) -> tuple[np.ndarray, np.ndarray]:
        """The inputs of each lattice and which of them increase, sorted by the latter."""
        each = [width for kind in widths.values() for width in kind]
        groups = np.repeat(np.arange(len(each)), each).tolist()
        slots = self.num_lattices * self.lattice_rank
        if slots < len(groups):
            allowed = f"enough for `num_lattices * lattice_rank` to cover {len(groups)} inputs"
            raise invalid("num_lattices", type(self).__name__, allowed, self.num_lattices)
        if not self.avoid_intragroup_interaction:
            groups = [0] * len(groups)  # No swap can part a single group.
        arranged = rtl_arrangement(
            groups, self.num_lattices, self.lattice_rank, self.random_seed, thorough=False
        )
        rising = sum(widths.get("increasing", []))
        arranged = [sorted(lattice, key=lambda column: column < rising) for lattice in arranged]
        arranged.sort(key=lambda lattice: sum(column < rising for column in lattice))
        return np.array(arranged, np.int32), np.array(arranged) < rising

    def _add_vertices(self, name: str, pattern: tuple[int, ...], units: int) -> _Vertices:
        (low, high), no_turns = self._bounds, (0,) * len(pattern)
        rules = LatticeRules(self._sizes, pattern, no_turns, output_min=low, output_max=high)
        projection = constraints.for_lattices((rules,), self.num_projection_iterations)
        regularizers = lattice_regularizers(self.name, self.kernel_regularizer, self._sizes)
        kernel = self.add_weight(
            name=f"{name}_kernel",
            shape=(self.lattice_size**self.lattice_rank, units),
            initializer=base.feasible(self._initializer(pattern), projection, rules.measure),
            regularizer=self._penalty(regularizers, projection),
            constraint=projection,
        )
        return _Vertices(rules, kernel)

    def _add_factors(self, name: str, pattern: tuple[int, ...], units: int) -> Factors:
        return Factors.added_to(
            self,
            name,
            KroneckerRules(pattern, self._bounds),
            (self.lattice_size, units, self.num_terms),
            self._initializer(pattern),
            initializers.ScaleInitializer(self.output_min, self.output_max),
        )


@dataclasses.dataclass(frozen=True, eq=False)
class _Vertices:
    """The counterpart of `Factors` for lattices that store every vertex."""

    rules: LatticeRules
    kernel: keras.Variable

    def vertex_grid(self) -> np.ndarray:
        return self.kernel.numpy().reshape(*self.rules.sizes, -1)

    def measure(self) -> list[Measurement]:
        return base.worst_of_units(self.rules.measure, self.kernel.numpy().T)

    def limits(self) -> np.ndarray:
        return np.array([self.kernel.numpy().min(axis=0), self.kernel.numpy().max(axis=0)])


def _outputs(
    x: Tensor, *tensors: Tensor, sizes: Sequence[int], method: str, clips: bool, average: bool
) -> Tensor:
    """Takes the weights, then the `(rank, lattices)` columns that the lattices read."""
    *weights, wires = tensors
    columns = transposed(x)
    if clips:  # Before the columns are repeated.
        columns = clip(columns, 0, sizes[0] - 1)
    point = gather(columns, wires)
    edge: Edge = "extrapolate" if clips else points.edge_of(False, sizes)
    if method == "factored":
        outputs = factored(weights, point, edge)
    else:
        outputs = interpolate(weights[0], point, sizes, method, edge)
    return ops.mean(outputs, axis=0)[:, None] if average else transposed(outputs)


def _widths(shapes: _InputShapes) -> dict[str, list[int]]:
    """The number of columns in each group of each kind of input."""
    kinds = shapes if isinstance(shapes, Mapping) else {"unconstrained": shapes}
    if not set(kinds) <= set(_KINDS):
        raise invalid("inputs", "RTL", "keyed by 'increasing' and 'unconstrained'", list(kinds))
    widths = {}
    for kind, given in sorted(kinds.items()):
        parts = base.shape_list(given) if len(given) else []
        found = [int(part[1]) for part in parts if len(part) == 2 and part[1]]
        if len(found) < len(parts):
            raise invalid("inputs", "RTL", "tensors of shape (batch, columns)", parts)
        widths[kind] = [1] * sum(found) if base.is_one_shape(given) else found
    return widths


def _split(increasing: np.ndarray) -> dict[str, slice]:
    """The lattices of each kind of output that has any."""
    free = int((~increasing.any(axis=1)).sum())
    parts = zip(_KINDS, (slice(free, len(increasing)), slice(0, free)), strict=True)
    return {kind: rows for kind, rows in parts if rows.stop > rows.start}
