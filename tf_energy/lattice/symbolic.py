"""Calling the package's tensor functions on symbolic Keras tensors."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

import keras
import numpy as np
from keras import ops

from tf_energy._checks import check_choice
from tf_energy.lattice.ops.backend import (
    VARIABLES,
    Tensor,
    as_tensor,
    without_autograph,
)
from tf_energy.lattice.serialization import Configurable, register

P = ParamSpec("P")
T = TypeVar("T")

# A saved model can name these functions and no others.
_FUNCTIONS: dict[str, Callable[..., object]] = {}


def accepts_keras_tensors(function: Callable[P, T]) -> Callable[P, T]:
    """Makes `function` add a layer to the model when an argument is symbolic."""
    _FUNCTIONS[function.__name__] = function

    @functools.wraps(function)
    @without_autograph
    def dispatch(*args: P.args, **kwargs: P.kwargs) -> T:
        if not any(map(keras.backend.is_keras_tensor, [*args, *kwargs.values()])):
            return function(*args, **kwargs)
        given = inspect.signature(function).bind(*args, **kwargs).arguments
        symbolic = {k: v for k, v in given.items() if keras.backend.is_keras_tensor(v)}
        variables = {k: v for k, v in given.items() if isinstance(v, VARIABLES)}
        constants = {k: v for k, v in given.items() if k not in symbolic | variables}
        return FunctionCall(function.__name__, constants, variables)(symbolic)

    return dispatch


def as_floats(*values: Tensor) -> list[Tensor]:
    """Returns tensors in the dtype of the first float tensor among them. `None` stays `None`."""
    typed = [v for v in values if ops.is_tensor(v) or isinstance(v, keras.Variable)]
    typed += [v for v in values if isinstance(v, np.ndarray)]
    floats = (v.dtype for v in typed if keras.backend.is_float_dtype(v.dtype))
    dtype = keras.backend.result_type(next(floats, "float32"))
    return [None if v is None else as_tensor(ops.convert_to_tensor(v, dtype)) for v in values]


@register
class FunctionCall(Configurable, keras.layers.Layer):
    """One call of a function, inside a functional model.

    Args:
        function: The name of a function that `accepts_keras_tensors`.
        constants: Its fixed arguments.
        variables: Its arguments that are variables, or a description of each. They become weights.
    """

    def __init__(
        self,
        function: str,
        constants: Mapping[str, object],
        variables: Mapping[str, keras.Variable | Mapping[str, object]],
        **kwargs: Any,
    ) -> None:
        super().__init__(autocast=False, **kwargs)
        self.function = check_choice("function", "FunctionCall", function, _FUNCTIONS)
        self.constants = dict(constants)
        self._held = sorted(variables)
        for name in self._held:
            variable = variables[name]
            if isinstance(variable, Mapping):
                variable = keras.Variable("zeros", **variable)
            elif not isinstance(variable, keras.Variable):
                trains = getattr(variable, "trainable", getattr(variable, "requires_grad", None))
                variable = keras.Variable(variable, dtype=variable.dtype, trainable=trains)
            setattr(self, name, variable)

    def call(self, inputs: Mapping[str, Tensor]) -> object:
        """Applies the function to the symbolic arguments, given by name."""
        held = {name: getattr(self, name) for name in self._held}
        return _FUNCTIONS[self.function](**inputs, **held, **self.constants)

    def _argument(self, name: str) -> object:
        if name != "variables":
            return super()._argument(name)
        held = {name: getattr(self, name) for name in self._held}
        return {
            k: {"shape": tuple(v.shape), "dtype": v.dtype, "trainable": v.trainable}
            for k, v in held.items()
        }
