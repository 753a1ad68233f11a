"""Argument checks with one error format: the argument, its owner, what is allowed, what came."""

from __future__ import annotations

import importlib.util
import math
import numbers
import reprlib
from collections.abc import Collection, Iterable, Mapping
from typing import TypeVar

T = TypeVar("T")

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 80
_brief.maxlist = _brief.maxtuple = 12


def brief(value: object) -> str:
    """Returns a repr that stays short for a long list or text."""
    return _brief.repr(value)


def invalid(argument: str, owner: str, allowed: str, received: object) -> ValueError:
    """Returns the error to raise for a bad argument."""
    return ValueError(f"`{argument}` of {owner} must be {allowed}; got {brief(received)}.")


def check_choice(argument: str, owner: str, value: T, choices: Collection[T]) -> T:
    """Returns `value` if it is one of `choices`."""
    if not any(isinstance(value, type(choice)) and value == choice for choice in choices):
        raise invalid(argument, owner, "one of " + ", ".join(map(repr, choices)), value)
    return value


def check_integer(argument: str, owner: str, value: object, minimum: int = 1) -> int:
    """Returns `value` as an int if it is an integer of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise invalid(argument, owner, f"an integer of at least {minimum}", value)
    return int(value)


def check_limit(argument: str, owner: str, value: object, minimum: int = 1) -> int | None:
    """As `check_integer`, but lets `None` pass."""
    return None if value is None else check_integer(argument, owner, value, minimum)


def check_number(
    argument: str, owner: str, value: object, minimum: float = -math.inf, maximum: float = math.inf
) -> float:
    """Returns `value` as a float if it is finite and lies in `[minimum, maximum]`."""
    number = float(value) if isinstance(value, numbers.Real) else math.nan
    if not math.isfinite(number) or not minimum <= number <= maximum:
        unbounded = (minimum, maximum) == (-math.inf, math.inf)
        within = "" if unbounded else f" in [{minimum:g}, {maximum:g}]"
        raise invalid(argument, owner, f"a finite number{within}", value)
    return number


def check_list(argument: str, owner: str, values: Iterable[T] | None) -> list[T]:
    """Returns some objects as a list, and `None` as an empty one. Classes and text are refused."""
    items = list(values) if isinstance(values, Iterable) else []
    is_list = isinstance(values, Iterable | None) and not isinstance(values, str)
    if not is_list or any(isinstance(item, type) for item in items):
        raise invalid(argument, owner, "a list of instances", values)
    return items


def check_columns(names: Collection[object], present: Collection[object]) -> None:
    """Refuses a table that lacks some of the columns `names`."""
    if absent := [name for name in names if name not in present]:
        unused = [name for name in present if name not in names]
        others = (
            f"other columns are {brief(unused)}"
            if unused
            else f"columns are {brief(list(present))}"
        )
        raise ValueError(f"The input has no column for the features {brief(absent)}. Its {others}.")


def best_of_search(owner: str, model: object) -> object:
    """Returns the model that a search such as `GridSearchCV` refitted, and any other as it is."""
    while hasattr(model, "refit") or hasattr(model, "best_estimator_"):
        if not hasattr(model, "best_estimator_"):
            raise invalid("model", owner, "a search that was fitted, with refit=True", model)
        model = model.best_estimator_
    return model


def refuse_pipeline(owner: str, model: object) -> None:
    """Raises for a scikit-learn `Pipeline`, whose earlier steps cannot be read or exported."""
    if hasattr(model, "named_steps"):
        raise TypeError(
            f"`model` of {owner} must not be a Pipeline, whose other steps are Python code. "
            "Pass its last step, `pipeline[-1]`, and give that the transformed columns."
        )


def require_extra(owner: str, extra: str, *modules: str) -> None:
    """Says how to install the optional `modules` if one is missing."""
    for module in modules:
        if not importlib.util.find_spec(module):
            message = f'{owner} needs {module}: pip install "tf_energy[{extra}]"'
            raise ModuleNotFoundError(message, name=module)


def check_format_version(owner: str, version: object, current: int | str) -> None:
    """Refuses a stored file or config of another version than `current`."""
    if version != current:
        allowed = f"{current!r} (if the file is newer, upgrade tf_energy)"
        raise invalid("format_version", owner, allowed, version)


def stored_arguments(owner: str, config: Mapping[str, object], current: int) -> dict:
    """Returns a Keras config without its format version, which must be `current`."""
    arguments = dict(config)
    check_format_version(owner, arguments.pop("format_version", 1), current)
    return arguments
