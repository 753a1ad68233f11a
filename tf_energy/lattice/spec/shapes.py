"""Reading the arguments that declare rules. Directions are words or -1, 0 and 1."""

from __future__ import annotations

import enum
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Self, TypeAlias, TypeGuard, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from tf_energy._checks import check_number, invalid

T = TypeVar("T")

# Rules as users write them. One bare tuple stands for a list of one.
Direction: TypeAlias = str | int | None
Directions: TypeAlias = Direction | Sequence[Direction]
Pairs: TypeAlias = Sequence[int] | Sequence[Sequence[int]] | None
Trusts: TypeAlias = Sequence[int | str] | Sequence[Sequence[int | str]] | None
_Joint: TypeAlias = tuple[Sequence[int], Direction]
JointUnimodalities: TypeAlias = _Joint | Sequence[_Joint] | None
Limits: TypeAlias = float | Sequence[float | str | None] | None
# Parsed rules, each a tuple of positions and perhaps a direction.
Tuples: TypeAlias = tuple[tuple[int, ...], ...]

MAX_VERTICES = 2**26


class _Rule(enum.IntEnum):
    @classmethod
    def parse(cls, argument: str, owner: str, value: object) -> Self:
        """Returns the member that a word, a number or `None` stands for."""
        if value is None and "NONE" in cls.__members__:
            return cls(0)
        if isinstance(value, str) and value.upper() in cls.__members__:
            return cls[value.upper()]
        if isinstance(value, numbers.Real) and value in list(cls):
            return cls(int(float(value)))
        spellings = ", ".join(f"{member.name.lower()!r} ({member.value})" for member in cls)
        raise invalid(argument, owner, f"one of {spellings}", value)


class Monotonicity(_Rule):
    """The direction in which an output may move as an input grows."""

    DECREASING = -1
    NONE = 0
    INCREASING = 1


class Convexity(_Rule):
    """The way in which a curve may bend."""

    CONCAVE = -1
    NONE = 0
    CONVEX = 1


class Unimodality(_Rule):
    """Whether an output falls and then rises, or rises and then falls."""

    PEAK = -1
    NONE = 0
    VALLEY = 1


class TrustDirection(_Rule):
    """Whether a main input counts more or less as a conditional one grows."""

    NEGATIVE = -1
    POSITIVE = 1


def parse_increasing(argument: str, owner: str, value: object) -> Monotonicity:
    """Returns the direction of a lattice axis, which cannot be decreasing."""
    direction = Monotonicity.parse(argument, owner, value)
    if direction < 0:
        allowed = "'increasing' or 'none' (a decreasing calibrator in front reverses an input)"
        raise invalid(argument, owner, allowed, value)
    return direction


def parse_bounds(
    owner: str, low: object, high: object, names: tuple[str, str] = ("output_min", "output_max")
) -> tuple[float, float]:
    """Returns two bounds, infinite where there is none."""
    least = -math.inf if low is None else check_number(names[0], owner, low)
    most = math.inf if high is None else check_number(names[1], owner, high)
    if least >= most:
        raise invalid(names[0], owner, f"below {names[1]} ({most:g})", low)
    return least, most


def is_list(value: object) -> TypeGuard[Sequence[object]]:
    """Returns whether `value` is a list in any of its usual spellings."""
    return isinstance(value, list | tuple | range) or np.ndim(cast(ArrayLike, value)) > 0


def per_input(
    argument: str,
    owner: str,
    value: object,
    count: int,
    parse: Callable[[str, str, object], T],
    noun: str = "inputs",
) -> tuple[T, ...]:
    """Returns one parsed value an input. A single value, or none, stands for all of them."""
    if not is_list(value) or not len(value):
        return (parse(argument, owner, None if is_list(value) else value),) * count
    if len(value) != count:
        raise invalid(argument, owner, f"a list with an entry for each of {count} {noun}", value)
    return tuple(parse(argument, owner, entry) for entry in value)


def records(argument: str, owner: str, value: object, *fields: str) -> list[tuple[object, ...]]:
    """Returns a list of tuples with the given fields. One bare tuple is a list of one."""
    if value is None or (is_list(value) and not len(value)):
        return []
    given = value if is_list(value) and is_list(value[-1]) else [value]
    entries = [tuple(entry) for entry in given if is_list(entry) and len(entry) == len(fields)]
    if len(entries) < len(given):
        raise invalid(argument, owner, f"a list of ({', '.join(fields)}) tuples", value)
    return entries


def positions(argument: str, owner: str, values: object, count: int) -> tuple[int, ...]:
    """Returns distinct positions below `count`."""
    given = values if is_list(values) else ()
    known = [int(v) for v in given if isinstance(v, numbers.Integral) and 0 <= int(v) < count]
    if not known or len(set(known)) < len(given):
        raise invalid(argument, owner, f"made of distinct indices from 0 to {count - 1}", values)
    return tuple(known)


def parse_pairs(argument: str, owner: str, value: object, count: int) -> Tuples:
    """Returns pairs of distinct positions below `count`, each once."""
    entries = records(argument, owner, value, "index", "index")
    return tuple(dict.fromkeys(positions(argument, owner, entry, count) for entry in entries))


def close_order(argument: str, owner: str, pairs: Sequence[Sequence[int]]) -> np.ndarray:
    """Returns every `(low, high)` that `pairs` imply, as `(pairs, 2)`. A cycle is an error."""
    if not len(pairs):
        return np.zeros((0, 2), np.int32)
    members, edges = np.unique(np.ravel(pairs), return_inverse=True)
    low, high = edges.reshape(-1, 2).T
    graph = sparse.csr_matrix((np.ones(len(low)), (low, high)), shape=(len(members),) * 2)
    below = np.isfinite(sparse.csgraph.shortest_path(graph, unweighted=True))
    np.fill_diagonal(below, False)
    if (below & below.T).any():
        raise invalid(argument, owner, "an order without a cycle", [tuple(p) for p in pairs])
    return members[np.argwhere(below)].astype(np.int32)


def count_vertices(owner: str, sizes: Sequence[int], lattices: int = 1) -> int:
    """Returns the vertices of one lattice, refusing grids that would not fit in memory."""
    vertices = math.prod(sizes)
    if vertices * lattices > MAX_VERTICES:
        allowed = (
            f"small enough for {MAX_VERTICES:,} vertices in all, not {vertices * lattices:,} (use"
            " fewer inputs a lattice, an ensemble, or the Kronecker-factored parameterization)"
        )
        raise invalid("lattice_sizes", owner, allowed, list(sizes))
    return vertices
