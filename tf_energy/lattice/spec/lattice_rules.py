"""The rules of one lattice.

Apart from the bounds, the rules form a cone. Each is blind to the axes that it does not name, so
the cone is studied on one group of linked axes at a time, whatever the size of the whole grid.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from tf_energy._checks import check_integer, invalid
from tf_energy.lattice.spec.inequalities import (
    TIGHT,
    Inequalities,
    Measurement,
    as_matrix,
    bound_inequalities,
    cone_interior,
    measure,
    nearest_solution,
    stencil,
)
from tf_energy.lattice.spec.shapes import (
    Directions,
    JointUnimodalities,
    Pairs,
    TrustDirection,
    Trusts,
    Tuples,
    Unimodality,
    close_order,
    count_vertices,
    is_list,
    parse_bounds,
    parse_increasing,
    parse_pairs,
    per_input,
    positions,
    records,
)

# The most vertices that one group of linked axes may span.
_MAX_LINKED_VERTICES = 2**15


@dataclasses.dataclass(frozen=True)
class LatticeRules:
    """What a lattice must obey. Make one with `parse`; `dataclasses.replace` rescales bounds.

    Attributes:
        sizes: The vertices along each axis.
        monotonicities: For each axis 1 (increasing) or 0.
        unimodalities: For each axis 1 (valley), -1 (peak) or 0.
        edgeworth_trusts: `(main, conditional, direction)` triples.
        trapezoid_trusts: `(main, conditional, direction)` triples.
        monotonic_dominances: `(dominant, weak)` pairs.
        range_dominances: `(dominant, weak)` pairs.
        joint_monotonicities: Pairs of axes.
        joint_unimodalities: `(axes, direction)` pairs.
        output_min: The lower bound, or -inf.
        output_max: The upper bound, or inf.
    """

    sizes: tuple[int, ...]
    monotonicities: tuple[int, ...]
    unimodalities: tuple[int, ...]
    edgeworth_trusts: Tuples = ()
    trapezoid_trusts: Tuples = ()
    monotonic_dominances: Tuples = ()
    range_dominances: Tuples = ()
    joint_monotonicities: Tuples = ()
    joint_unimodalities: tuple[tuple[tuple[int, ...], int], ...] = ()
    output_min: float = -math.inf
    output_max: float = math.inf

    @classmethod
    def parse(
        cls,
        owner: str,
        lattice_sizes: Sequence[int],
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
        *,
        names: Sequence[str] | None = None,
    ) -> Self:
        """Reads the arguments of a `Lattice` layer.

        Errors name `owner`, and call the axes by their `names` if these are given.

        Raises:
            ValueError: An argument is malformed, or the rules contradict each other.
        """
        if not is_list(lattice_sizes) or not len(lattice_sizes):
            allowed = "a list with a size for each input"
            raise invalid("lattice_sizes", owner, allowed, lattice_sizes)
        sizes = tuple(check_integer("lattice_sizes", owner, size, 2) for size in lattice_sizes)
        count_vertices(owner, sizes)
        rank = len(sizes)
        rules = cls(
            sizes,
            per_input("monotonicities", owner, monotonicities, rank, parse_increasing),
            per_input("unimodalities", owner, unimodalities, rank, Unimodality.parse),
            _trusts("edgeworth_trusts", owner, edgeworth_trusts, rank),
            _trusts("trapezoid_trusts", owner, trapezoid_trusts, rank),
            parse_pairs("monotonic_dominances", owner, monotonic_dominances, rank),
            parse_pairs("range_dominances", owner, range_dominances, rank),
            parse_pairs("joint_monotonicities", owner, joint_monotonicities, rank),
            parse_joint_unimodalities(owner, joint_unimodalities, rank),
            *parse_bounds(owner, output_min, output_max),
        )
        names = names or [f"input {axis}" for axis in range(rank)]
        refuse_contradictions(owner, rules, names)
        if not rules.only_monotone:
            _refuse_idle_axes(owner, rules, names)
        return rules

    @property
    def only_monotone(self) -> bool:
        """Whether there is nothing but monotonicity and bounds."""
        return not (any(self.unimodalities) or self.links)

    @property
    def links(self) -> list[tuple[int, ...]]:
        """The axes of each rule that names several."""
        paired = self.edgeworth_trusts + self.trapezoid_trusts + self.monotonic_dominances
        paired += self.range_dominances + self.joint_monotonicities
        return [rule[:2] for rule in paired] + [axes for axes, _ in self.joint_unimodalities]

    @property
    def linked_axes(self) -> list[tuple[int, ...]]:
        """The constrained axes, grouped so that no rule spans two groups."""
        alone = np.flatnonzero(np.logical_or(self.monotonicities, self.unimodalities))
        groups = [{int(axis)} for axis in alone]
        for link in map(set, self.links):
            joined = link.union(*(group for group in groups if group & link))
            groups = [group for group in groups if not group & link] + [joined]
        return sorted(tuple(sorted(group)) for group in groups)

    def interior_point(self) -> np.ndarray:
        """Returns a grid in `[0, 1]` at which every inequality that can hold strictly does."""
        parts = (_group_interior(self, axes) for axes in self.linked_axes)
        grid = sum(parts, np.zeros(self.sizes))
        return (grid - grid.min()) / (np.ptp(grid) or 1)

    def measure(self, weights: ArrayLike) -> list[Measurement]:
        """Returns the worst violation of each rule, and of the bounds, by `(vertices,)` weights."""
        grid = np.reshape(weights, self.sizes)
        bounds = bound_inequalities(grid.size, self.output_min, self.output_max)
        return measure(itertools.chain(self.inequalities(), bounds), grid, "vertices")

    def inequalities(self, within: Sequence[int] | None = None) -> Iterator[Inequalities]:
        """Yields each rule but the bounds, or those of the smaller lattice on the axes `within`."""
        kept = range(len(self.sizes)) if within is None else within
        shape = [size if axis in kept else 1 for axis, size in enumerate(self.sizes)]
        grid = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
        declared: list[tuple[Callable[..., _Stencil], tuple[int, ...], int]] = [
            *((_monotonicity, (a,), sign) for a, sign in enumerate(self.monotonicities) if sign),
            *((_unimodality, (a,), sign) for a, sign in enumerate(self.unimodalities) if sign),
            *((_edgeworth_trust, trust[:2], trust[2]) for trust in self.edgeworth_trusts),
            *((_trapezoid_trust, trust[:2], trust[2]) for trust in self.trapezoid_trusts),
            *((_monotonic_dominance, pair, 1) for pair in self.monotonic_dominances),
            *((_range_dominance, pair, 1) for pair in self.range_dominances),
            *((_joint_monotonicity, pair, 1) for pair in self.joint_monotonicities),
            *((_joint_unimodality, axes, sign) for axes, sign in self.joint_unimodalities),
        ]
        for describe, axes, sign in declared:
            if axes[0] in kept:
                rule, turned = describe.__name__[1:], np.moveaxis(grid, axes, range(len(axes)))
                template, index, factors = describe(turned, sign, len(axes))
                yield Inequalities(rule, axes, template, index, np.multiply(sign, factors))


# The words of the rules that a weighted sum has too.
MONOTONIC_DOMINANCE = "the slope in {0} is at least that in {1}"
RANGE_DOMINANCE = "the range over {0} is at least that over {1}"
# Each rule gets the vertex numbers with its own axes first, and gives its words and its stencil.
_Stencil = tuple[str, np.ndarray, ArrayLike]


def _monotonicity(w: np.ndarray, *_: int) -> _Stencil:
    return "increasing in {0}", stencil(w[1:], w[:-1]), [1, -1]


def _unimodality(w: np.ndarray, sign: int, _: int) -> _Stencil:
    turn = len(w) // 2
    index = np.r_[stencil(w[:turn], w[1 : turn + 1]), stencil(w[turn + 1 :], w[turn:-1])]
    return f"a {Unimodality(sign).name.lower()} in {{0}}", index, [1, -1]


def _edgeworth_trust(w: np.ndarray, sign: int, _: int) -> _Stencil:
    words = f"the slope in {{0}} {'grows' if sign > 0 else 'shrinks'} with {{1}}"
    return words, stencil(w[1:, 1:], w[:-1, 1:], w[1:, :-1], w[:-1, :-1]), [1, -1, -1, 1]


def _trapezoid_trust(w: np.ndarray, sign: int, _: int) -> _Stencil:
    words = f"the range over {{0}} {'widens' if sign > 0 else 'narrows'} at both ends with {{1}}"
    return words, np.r_[stencil(w[0, :-1], w[0, 1:]), stencil(w[-1, 1:], w[-1, :-1])], [1, -1]


def _monotonic_dominance(w: np.ndarray, *_: int) -> _Stencil:
    low, high = w[:-1, :-1], w[1:, 1:]
    index = np.r_[stencil(w[1:, :-1], low, high), stencil(w[:-1, 1:], low, high)]
    factors = np.repeat([[1, -0.5, -0.5], [-1, 0.5, 0.5]], low.size, axis=0)
    return MONOTONIC_DOMINANCE, index, factors


def _range_dominance(w: np.ndarray, *_: int) -> _Stencil:
    index = stencil(w[-1:], w[:1], w[:, -1:], w[:, :1])
    return RANGE_DOMINANCE, index, [1, -1, -1, 1]


def _joint_monotonicity(w: np.ndarray, *_: int) -> _Stencil:
    sides = w[1:, :-1], w[:-1, 1:]
    index = np.r_[stencil(w[1:, 1:], *sides), stencil(w[:-1, :-1], *sides)]
    factors = np.repeat([[1, -0.5, -0.5], [-1, 0.5, 0.5]], sides[0].size, axis=0)
    return "increasing when {0} and {1} grow together", index, factors


def _joint_unimodality(w: np.ndarray, sign: int, rank: int) -> _Stencil:
    """In each cell around each vertex, the slope away from the centre."""
    shape = np.array(w.shape[:rank])
    vertices = np.indices(w.shape[:rank]).reshape(rank, -1).T
    w = w.reshape(len(vertices), -1)
    strides = np.array([shape[axis + 1 :].prod() for axis in range(rank)])
    indices, factors = [], []
    for signs in itertools.product((-1, 1), repeat=rank):
        away = vertices - shape // 2
        steps = np.where(away != 0, signs, 0)
        inside = ((vertices + steps >= 0) & (vertices + steps < shape)).all(axis=1)
        # An axis at its centre takes no step, so only one of its two signs is kept.
        once = (away.astype(bool) | np.equal(signs, 1)).all(axis=1)
        chosen = np.flatnonzero(inside & away.any(axis=1) & once)
        slopes = (away * steps)[chosen] / abs(away[chosen]).sum(axis=1, keepdims=True)
        indices.append(stencil(w[chosen], *w[chosen + (steps[chosen] * strides).T]))
        factors.append(np.repeat(np.c_[-slopes.sum(axis=1), slopes], w.shape[1], axis=0))
    inputs = ", ".join(f"{{{axis}}}" for axis in range(rank))
    words = f"a joint {Unimodality(sign).name.lower()} in {inputs}"
    return words, np.concatenate(indices), np.concatenate(factors)


def _trusts(argument: str, owner: str, value: object, rank: int) -> Tuples:
    trusts = [
        (
            *positions(argument, owner, axes, rank),
            TrustDirection.parse(argument, owner, sign),
        )
        for *axes, sign in records(argument, owner, value, "main", "conditional", "direction")
    ]
    return tuple(dict.fromkeys(trusts))


def parse_joint_unimodalities(
    owner: str, value: object, rank: int
) -> tuple[tuple[tuple[int, ...], int], ...]:
    """Returns `(axes, direction)` pairs."""
    argument = "joint_unimodalities"
    rules = [
        (positions(argument, owner, axes, rank), Unimodality.parse(argument, owner, sign))
        for axes, sign in records(argument, owner, value, "inputs", "direction")
    ]
    if not all(sign for _, sign in rules):
        raise invalid(argument, owner, "given the direction 'valley' or 'peak'", value)
    return tuple(dict.fromkeys(rules))


def refuse_contradictions(owner: str, rules: LatticeRules, names: Sequence[str]) -> None:
    """Raises for rules that are plainly at odds. It makes no grid, so any rank will do."""
    close_order("monotonic_dominances", owner, rules.monotonic_dominances)
    close_order("range_dominances", owner, rules.range_dominances)
    turning = [("unimodalities", axis) for axis, sign in enumerate(rules.unimodalities) if sign]
    turning += [("joint_unimodalities", a) for axes, _ in rules.joint_unimodalities for a in axes]
    for argument, axis in turning:
        if rules.sizes[axis] < 3:
            allowed = "on inputs with a lattice size of 3 or more"
            raise invalid(argument, owner, allowed, names[axis])
        if rules.monotonicities[axis]:
            raise invalid(argument, owner, "on inputs that have no `monotonicities`", names[axis])

    for argument, count in (
        ("edgeworth_trusts", 1),
        ("trapezoid_trusts", 1),
        ("monotonic_dominances", 2),
        ("range_dominances", 2),
    ):
        for axis in (axis for rule in getattr(rules, argument) for axis in rule[:count]):
            if rules.monotonicities[axis] != 1:
                which = "main inputs" if count == 1 else "inputs"
                allowed = f"on {which} with increasing `monotonicities`"
                raise invalid(argument, owner, allowed, names[axis])

    trusts = rules.edgeworth_trusts + rules.trapezoid_trusts
    for argument in ("edgeworth_trusts", "trapezoid_trusts"):
        for main, conditional, sign in getattr(rules, argument):
            if (main, conditional, -sign) in trusts:
                allowed = "in one direction for a pair of inputs, in both kinds of trust"
                raise invalid(argument, owner, allowed, (names[main], names[conditional]))
            if any(main == other for _, other, _ in trusts):
                allowed = "such that no input is main in one trust and conditional in another"
                raise invalid(argument, owner, allowed, names[main])

    for strong, weak in rules.range_dominances:
        if (weak, strong) in rules.monotonic_dominances:
            allowed = "in the same direction as `monotonic_dominances`"
            raise invalid("range_dominances", owner, allowed, (names[strong], names[weak]))


def _refuse_idle_axes(owner: str, rules: LatticeRules, names: Sequence[str]) -> None:
    """Raises if the rules leave only lattices that ignore an input, which nobody asks for."""
    for group in rules.linked_axes:
        if (vertices := math.prod(rules.sizes[axis] for axis in group)) > _MAX_LINKED_VERTICES:
            allowed = (
                f"such that inputs linked by trusts, dominances and joint rules span at most "
                f"{_MAX_LINKED_VERTICES:,} vertices, not {vertices:,} (use an ensemble)"
            )
            raise invalid("lattice_sizes", owner, allowed, [rules.sizes[axis] for axis in group])
        if (axis := _idle_axis(rules, group)) is not None:
            kinds = dict.fromkeys(each.rule for each in rules.inequalities(group))
            plurals = ", ".join(f"`{re.sub('y$', 'ie', kind)}s`" for kind in kinds)
            raise ValueError(
                f"{plurals} of {owner} contradict each other: together they leave "
                f"{names[axis]} with no effect. Drop one of the rules on "
                f"{', '.join(names[member] for member in group)}."
            )


def _idle_axis(rules: LatticeRules, group: tuple[int, ...]) -> int | None:
    """The first axis of `group` along which the rules force every lattice to be flat, if any."""
    point = _group_interior(rules, group)
    matrix, _ = as_matrix(rules.inequalities(group), point.size)
    solutions = nearest_solution(matrix[matrix @ point.ravel() <= TIGHT])
    generic = (solutions @ np.random.default_rng(0).normal(size=point.size)).reshape(point.shape)
    return next((axis for axis in group if np.ptp(generic, axis=axis).max() < TIGHT), None)


@functools.lru_cache(maxsize=256)
def _group_interior(rules: LatticeRules, group: tuple[int, ...]) -> np.ndarray:
    shape = [size if axis in group else 1 for axis, size in enumerate(rules.sizes)]
    inequalities = list(rules.inequalities(group))
    if [each.rule for each in inequalities] == ["monotonicity"]:
        return np.linspace(0, 1, math.prod(shape)).reshape(shape)
    matrix, _ = as_matrix(inequalities, math.prod(shape))
    return len(group) * cone_interior(matrix).reshape(shape)
