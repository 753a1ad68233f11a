"""Readers for the arguments that several kinds of rules share."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from tf_energy._checks import invalid

T = TypeVar("T")


def is_list(value: Any) -> bool:
    """Returns whether `value` is a list in any of its usual spellings."""
    return isinstance(value, list | tuple | range) or np.ndim(value) > 0


def per_input(
    argument: str, owner: str, value: Any, count: int, parse: Callable[[str, str, Any], T]
) -> tuple[T, ...]:
    """Returns one parsed value an input. A single value, or none, stands for all of them."""
    if not is_list(value) or not len(value):
        return (parse(argument, owner, None if is_list(value) else value),) * count
    if len(value) != count:
        raise invalid(argument, owner, f"a list with an entry for each of {count} inputs", value)
    return tuple(parse(argument, owner, entry) for entry in value)


def records(argument: str, owner: str, value: Any, *fields: str) -> list[tuple[Any, ...]]:
    """Returns a list of tuples with the given fields. One bare tuple is a list of one."""
    if value is None or (is_list(value) and not len(value)):
        return []
    entries = [value] if not is_list(value) or not is_list(value[-1]) else value
    if not all(is_list(entry) and len(entry) == len(fields) for entry in entries):
        raise invalid(argument, owner, f"a list of ({', '.join(fields)}) tuples", value)
    return [tuple(entry) for entry in entries]


def positions(argument: str, owner: str, values: Any, count: int) -> tuple[int, ...]:
    """Returns distinct positions below `count`."""
    known = is_list(values) and all(
        isinstance(value, numbers.Integral) and 0 <= int(value) < count for value in values
    )
    if not known or not len(values) or len(set(values)) < len(values):
        raise invalid(argument, owner, f"made of distinct indices from 0 to {count - 1}", values)
    return tuple(map(int, values))


def pairs(argument: str, owner: str, value: Any, count: int) -> tuple[tuple[int, ...], ...]:
    """Returns pairs of distinct positions below `count`, each once."""
    entries = records(argument, owner, value, "index", "index")
    return tuple(dict.fromkeys(positions(argument, owner, entry, count) for entry in entries))
