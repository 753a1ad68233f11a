"""Calibrators, lattices and their combination: the one implementation behind every structure."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_energy._checks import check_choice, check_integer, invalid
from tf_energy.lattice.ops.interpolation import INTERPOLATIONS
from tf_energy.lattice.premade.calibrators import Calibrators, Range, initial_outputs
from tf_energy.lattice.premade.combination import Combination
from tf_energy.lattice.premade.findings import Finding
from tf_energy.lattice.premade.kronecker_group import KroneckerGroup
from tf_energy.lattice.premade.lattice_group import LatticeGroup
from tf_energy.lattice.premade.regularization import Amounts
from tf_energy.lattice.premade.routing import cut, rearrange
from tf_energy.lattice.spec.features import Feature
from tf_energy.lattice.spec.relations import Relations


@dataclasses.dataclass(frozen=True)
class Design:
    """How lattices are built. The options are those of `CalibratedLatticeEnsembleConfig`.

    Attributes:
        lattices: The feature positions of each lattice of one output.
        units: The number of outputs. They share no weights.
        bounds: The range of the outputs.
        scale: Output units in one unit of the vertices, for penalties and reports.
    """

    lattices: Sequence[Sequence[int]]
    units: int
    bounds: Range
    scale: float
    interpolation: str = "hypercube"
    parameterization: str = "all_vertices"
    num_terms: int = 2
    separate_calibrators: bool = True
    use_linear_combination: bool = False
    use_bias: bool = False


@dataclasses.dataclass(frozen=True)
class Member:
    """One lattice: its output, its place in `Design.lattices`, and its axes' calibrators."""

    unit: int
    index: int
    columns: tuple[int, ...]
    uses: tuple[int, ...]


class LatticeBody(keras.layers.Layer):
    """Maps `(features, batch)` to `(units, batch)`.

    Lattices are stored shape by shape, then output by output. Their axes are sorted by size, which
    makes for fewer shapes.

    Attributes:
        members: The lattices, in that order.
    """

    def __init__(
        self,
        features: Sequence[Feature],
        relations: Relations,
        design: Design,
        amounts: Amounts,
        random: np.random.Generator,
        **kwargs: Any,
    ) -> None:
        super().__init__(autocast=False, **kwargs)
        self.features, self.relations, self.design = tuple(features), relations, design
        shapes = _place(features, design)
        self.members = tuple(itertools.chain(*shapes.values()))
        uses = np.zeros(len(features), int)
        for member in self.members:
            np.maximum.at(uses, list(member.columns), np.add(member.uses, 1))
        spans = [(0.0, feature.lattice_size - 1.0) for feature in features]
        initial = [
            initial_outputs(*each, random) for each in zip(features, uses, spans, strict=True)
        ]
        # An ensemble that is merely monotone is spared the cost of steering its gradients.
        self._steers_all = len(design.lattices) == 1
        self.calibrators = Calibrators(
            features,
            uses.tolist(),
            spans,
            initial,
            amounts.under("calib_"),
            self._steers_all,
            dtype=self.dtype,
        )
        routes = []
        for index, members in enumerate(shapes.values()):
            columns = np.array([member.columns for member in members]).T
            routes.append(self.calibrators.rows(columns, np.array([m.uses for m in members]).T))
            # One attribute each: `tf.train.Checkpoint` silently skips a Keras layer's lists.
            setattr(self, f"lattices_{index}", self._make_group(columns, amounts, random))
        self._route = np.concatenate([route.ravel() for route in routes]).astype(np.int32)
        self._route_shapes = tuple(route.shape for route in routes)
        self.combination = Combination(
            len(design.lattices),
            design.units,
            learned=design.use_linear_combination,
            normalized=bool(np.isfinite(design.bounds).any()),
            use_bias=design.use_bias,
            dtype=self.dtype,
        )
        factored = design.parameterization != "all_vertices"
        self.row_cost = len(self._route) + sum(
            len(members)
            * (design.num_terms if factored else min(math.isqrt(math.prod(sizes)), 4096))
            for sizes, members in shapes.items()
        )
        self.built = True

    @property
    def groups(self) -> list[Any]:
        """The lattices, one layer for each shape."""
        return [getattr(self, f"lattices_{index}") for index in range(len(self._route_shapes))]

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        """Maps `(features, batch)` to `(units, batch)`."""
        return self.combination(self.lattice_outputs(inputs))

    def lattice_outputs(self, inputs: tf.Tensor) -> tf.Tensor:
        """Maps `(features, batch)` to `(units, lattices, batch)`, in the order of `members`."""
        gather = rearrange if self.design.separate_calibrators else tf.gather
        points = cut(gather(self.calibrators(inputs), self._route), list(self._route_shapes))
        units, batch = self.design.units, tf.shape(inputs)[1]
        outputs = [
            tf.reshape(group(point), [units, point.shape[1] // units, batch])
            for group, point in zip(self.groups, points, strict=True)
        ]
        return tf.concat(outputs, axis=1)

    def grids(self) -> Iterator[tuple[Member, np.ndarray]]:
        """Yields each lattice with its vertex values."""
        grids = itertools.chain(*(group.grids() for group in self.groups))
        return zip(self.members, grids, strict=True)

    def set_grids(self, grid_of: Callable[[Member], np.ndarray]) -> None:
        """Sets the vertex values of each lattice."""
        members = iter(self.members)
        for group in self.groups:
            own = itertools.islice(members, len(group.rules))
            group.kernel.assign(np.stack([grid_of(member).ravel() for member in own], axis=1))

    def findings(self) -> Iterator[Finding]:
        """Yields how well each part obeys each of its rules."""
        yield from self.calibrators.findings()
        measured = itertools.chain(*(group.measure() for group in self.groups))
        for member, measurements in zip(self.members, measured, strict=True):
            names = tuple(self.features[column].name for column in member.columns)
            output = f" of output {member.unit}" if self.design.units > 1 else ""
            part = f"lattice {member.index}{output} on {', '.join(names)}"
            yield from (Finding(each, part, names, self.design.scale) for each in measurements)
        yield from self.combination.findings()

    def _make_group(
        self, columns: np.ndarray, amounts: Amounts, random: np.random.Generator
    ) -> Any:
        design, owner = self.design, "the model"
        check_choice("interpolation", owner, design.interpolation, INTERPOLATIONS)
        kinds = ("all_vertices", "kronecker_factored")
        if check_choice("parameterization", owner, design.parameterization, kinds) == kinds[0]:
            low, high = design.bounds
            rules = {
                axes: dataclasses.replace(
                    self.relations.rules(self.features, axes), output_min=low, output_max=high
                )
                for axes in dict.fromkeys(map(tuple, columns.T.tolist()))
            }
            each = [rules[tuple(axes)] for axes in columns.T.tolist()]
            return LatticeGroup(
                each,
                columns,
                design.interpolation,
                amounts,
                design.scale,
                random,
                self._steers_all,
                dtype=self.dtype,
            )
        sizes = {self.features[column].lattice_size for column in columns.flat}
        obstacles = {
            "unequal lattice sizes": len(sizes) > 1,
            "simplex interpolation": design.interpolation == "simplex",
            "unimodality": any(feature.unimodality for feature in self.features),
            "trust or dominance": self.relations.all,
            "a lattice regularizer": {"laplacian", "torsion", "pair_torsion"}
            & set(amounts.by_name),
        }
        if found := [obstacle for obstacle, present in obstacles.items() if present]:
            raise invalid("parameterization", owner, f"{kinds[0]!r} with {found[0]}", kinds[1])
        increasing = np.array([feature.monotone for feature in self.features])[columns]
        terms = check_integer("num_terms", owner, design.num_terms)
        return KroneckerGroup(
            sizes.pop(), increasing, terms, design.bounds, random, dtype=self.dtype
        )


def axis_order(features: Sequence[Feature], lattice: Sequence[int]) -> list[int]:
    """Returns the order in which a lattice's axes are stored."""
    return sorted(range(len(lattice)), key=lambda axis: features[lattice[axis]].lattice_size)


def _place(features: Sequence[Feature], design: Design) -> dict[tuple[int, ...], list[Member]]:
    """The lattices of each shape. A feature's calibrators are numbered in order of use."""
    shapes: dict[tuple[int, ...], list[Member]] = {}
    counters = [itertools.count() for _ in features]
    for unit, (index, lattice) in itertools.product(
        range(design.units), enumerate(design.lattices)
    ):
        columns = tuple(lattice[axis] for axis in axis_order(features, lattice))
        uses = tuple(next(counters[c]) if design.separate_calibrators else unit for c in columns)
        sizes = tuple(features[column].lattice_size for column in columns)
        shapes.setdefault(sizes, []).append(Member(unit, index, columns, uses))
    return shapes
