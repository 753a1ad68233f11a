"""Calling users' functions: with the arguments that they declare, and repeatably."""

from __future__ import annotations

import contextlib
import inspect
import random
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np

T = TypeVar("T")


def call_with_declared(function: Callable[..., T], **offered: object) -> T:
    """Calls `function` with those of the keyword arguments that it can take."""
    parameters = inspect.signature(function).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        offered = {name: value for name, value in offered.items() if name in parameters}
    return function(**offered)


@contextlib.contextmanager
def seeded(*key: object) -> Iterator[None]:
    """Seeds Python's and NumPy's global generators from `key`, and puts them back afterwards.

    Keras draws the seeds of new layers from Python's.
    """
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    random.seed(repr(key))
    np.random.seed(random.getrandbits(32))  # noqa: NPY002
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002
