"""The moving averages that a Keras optimizer with `use_ema=True` keeps of the weights."""

from __future__ import annotations

import inspect
from collections.abc import Sequence

import keras


def moving_averages(weights: Sequence[object]) -> list[object] | None:
    """For a constraint: the averages of some weights, if the optimizer that called it keeps any.

    Keras averages the weights as they are before their constraints, and has no hook for this or
    for the callbacks that put the averages in their place. Nor is a constraint told who calls it,
    so the optimizer is looked up in the stack. A weight that it does not average stands for itself.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        caller = frame.f_locals.get("self") if frame.f_code.co_name == "apply" else None
        if isinstance(caller, keras.optimizers.Optimizer):
            if not caller.use_ema:
                return None
            pairs = zip(
                caller._trainable_variables, caller._model_variables_moving_average, strict=True
            )
            averages = {id(weight): average for weight, average in pairs if average is not None}
            return [averages.get(id(weight), weight) for weight in weights]
    return None
