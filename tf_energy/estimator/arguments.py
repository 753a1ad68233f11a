"""Calling users' functions, which declare only the arguments that they want."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def declares(function: Callable[..., Any], name: str) -> bool:
    """Whether `function` has a parameter called `name`."""
    return name in inspect.signature(function).parameters


def call_with_declared(function: Callable[..., T], **offered: Any) -> T:
    """Calls `function` with those of the keyword arguments that it can take."""
    parameters = inspect.signature(function).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        offered = {name: value for name, value in offered.items() if name in parameters}
    return function(**offered)
