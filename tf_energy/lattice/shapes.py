"""Shape rules as enums. Users may spell them as words or as -1, 0 and 1."""

from __future__ import annotations

import enum
import math
import numbers
from typing import Any, Self

from tf_energy._checks import check_number, invalid


class _Rule(enum.IntEnum):
    @classmethod
    def parse(cls, argument: str, owner: str, value: Any) -> Self:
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


def parse_increasing(argument: str, owner: str, value: Any) -> Monotonicity:
    """Returns the direction of a lattice axis, which cannot be decreasing."""
    direction = Monotonicity.parse(argument, owner, value)
    if direction < 0:
        allowed = "'increasing' or 'none' (a decreasing calibrator in front reverses an input)"
        raise invalid(argument, owner, allowed, value)
    return direction


def parse_bounds(owner: str, output_min: Any, output_max: Any) -> tuple[float, float]:
    """Returns the output bounds, infinite where there is none."""
    low = -math.inf if output_min is None else check_number("output_min", owner, output_min)
    high = math.inf if output_max is None else check_number("output_max", owner, output_max)
    if low >= high:
        raise invalid("output_min", owner, f"below output_max ({high:g})", output_min)
    return low, high
