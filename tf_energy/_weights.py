"""Keeping variables inside their constraints when something other than a step moves them."""

from __future__ import annotations

from collections.abc import Iterable

import keras


def apply_constraints(variables: Iterable[keras.Variable]) -> None:
    """Applies each variable's constraint.

    An optimizer with `use_ema` averages the weights as they are before their constraints, so the
    averages that it puts in place when training ends can break them.
    """
    for variable in variables:
        if variable.constraint is not None:
            variable.assign(variable.constraint(variable))
