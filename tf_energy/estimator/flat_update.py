"""One optimizer update for many small variables.

A Keras optimizer adds dozens of operations to the graph for each variable, and tracing and
compiling those takes longer than training a small network. An optimizer that treats every number
by itself gives the same result on all the variables laid end to end.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_energy._weights import apply_constraints

_ELEMENTWISE = ("Adadelta", "Adagrad", "Adam", "Adamax", "RMSprop", "SGD")
_PER_VARIABLE_OPTIONS = ("clipnorm", "weight_decay", "use_ema", "gradient_accumulation_steps")
# Beyond this many numbers, copying them in each step would cost more than is saved.
_MAX_NUMBERS = 2**16


class FlatVariables:
    """Stands in for `variables` before an optimizer.

    Attributes:
        variable: The one `(numbers,)` variable that the optimizer sees.
    """

    def __init__(self, variables: Sequence[keras.Variable]) -> None:
        self._variables = variables
        self._sizes = [math.prod(variable.shape) for variable in variables]
        self.variable = keras.Variable(
            keras.initializers.Zeros(), (sum(self._sizes),), variables[0].dtype, name="flat"
        )

    @staticmethod
    def suit(optimizer: keras.optimizers.Optimizer, variables: Sequence[Any]) -> bool:
        """Whether the update would be the same, and quicker."""
        return (
            any(type(optimizer) is getattr(keras.optimizers, name) for name in _ELEMENTWISE)
            and not optimizer.built
            and not any(getattr(optimizer, option) for option in _PER_VARIABLE_OPTIONS)
            and len(variables) > 1
            and all(isinstance(variable, keras.Variable) for variable in variables)
            and len({variable.dtype for variable in variables}) == 1
            and sum(math.prod(variable.shape) for variable in variables) <= _MAX_NUMBERS
        )

    def load(self, gradients: Sequence[Any]) -> tf.Tensor:
        """Takes up the variables' values, and returns their gradients end to end."""
        self.variable.assign(_joined([variable.value for variable in self._variables]))
        pairs = zip(gradients, self._variables, strict=True)
        return _joined([tf.zeros(v.shape, v.dtype) if g is None else g for g, v in pairs])

    def store(self) -> None:
        """Hands the updated values back, through the variables' constraints."""
        pieces = tf.split(self.variable.value, self._sizes)
        for variable, piece in zip(self._variables, pieces, strict=True):
            variable.value.assign(tf.reshape(piece, variable.shape))
        apply_constraints(self._variables)


def _joined(values: Sequence[Any]) -> tf.Tensor:
    return tf.concat([tf.reshape(tf.convert_to_tensor(value), [-1]) for value in values], 0)
