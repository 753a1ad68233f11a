"""The `Facts` of Keras's own layers and operations, but not of their subclasses."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_energy.lattice.certificate.facts import Facts
from tf_energy.lattice.certificate.intervals import affine_limits
from tf_energy.lattice.certificate.signals import Signal

# By class name, which layers and the operations behind `keras.ops` share.
_LINEAR = {
    *("Identity", "Dropout", "GaussianNoise", "GaussianDropout", "ActivityRegularization"),
    *("Concatenate", "Reshape", "Flatten", "Permute", "RepeatVector", "GetItem", "Split"),
    *("Stack", "Squeeze", "ExpandDims", "Transpose", "Tile", "Repeat", "Unstack"),
    *("Add", "Subtract", "Average", "Negative", "Mean", "Sum", "Rescaling", "Normalization"),
}
_LINEAR_IN_ONE = {"Multiply", "Divide", "TrueDivide", "Take"}
_INCREASING = {
    "linear",
    "relu",
    "relu6",
    "sigmoid",
    "tanh",
    "softplus",
    "softsign",
    "exponential",
    "exp",
}
_MAX_PROBES = 2048
# A power of two that is exact to divide by, and dwarfs any offset.
_PROBE = 2.0**60


def linear_map(
    operation: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    tensors: Sequence[Any],
    outputs: Sequence[Any],
) -> tuple[np.ndarray, np.ndarray] | None:
    """Returns `(outputs, inputs)` weights and a bias, if `operation` is linear in a row.

    The map is read off the operation's answers to one input at a time.

    Args:
        operation: A Keras layer or operation.
        args: Its arguments.
        kwargs: Its keyword arguments.
        tensors: The symbolic ones among both, flattened.
        outputs: Its symbolic outputs, flattened.
    """
    name = _builtin_name(operation)
    scales = (
        name in _LINEAR_IN_ONE
        and len(tensors) == 1
        and (name == "Multiply" or args[0] is tensors[0])
    )
    widens = name == "Cast" and outputs[0].dtype in ("float32", "float64")
    shapes = [tensor.shape for tensor in (*tensors, *outputs)]
    if not (name in _LINEAR or scales or widens) or kwargs.get("training"):
        return None
    if any(not shape or shape[0] is not None or None in shape[1:] for shape in shapes):
        return None
    sizes = [math.prod(tensor.shape[1:]) for tensor in tensors]
    if sum(sizes) > _MAX_PROBES:
        return None

    def answer(rows: np.ndarray) -> np.ndarray:
        parts = iter(np.split(rows, np.cumsum(sizes)[:-1], axis=1))

        def fill(value: Any) -> Any:
            if not keras.backend.is_keras_tensor(value):
                return value
            return tf.constant(
                next(parts).reshape(-1, *value.shape[1:]),
                "float64" if value.dtype == "float64" else "float32",
            )

        given, named = keras.tree.map_structure(fill, (tuple(args), dict(kwargs)))
        results = keras.tree.flatten(operation(*given, **named))
        return np.concatenate(
            [np.reshape(result, (len(result), -1)) for result in results], 1, dtype=float
        )

    probes = np.eye(sum(sizes) + 1, sum(sizes)) * _PROBE
    answers = answer(probes)
    alone = answer(probes[:1])
    # An operation that mixes or reorders the rows of a batch is no map of one row.
    if (
        len(answers) != len(probes)
        or not np.array_equal(alone, answers[:1])
        or not np.isfinite(answers).all()
    ):
        return None
    return (answers[:-1] - answers[-1]).T / _PROBE, answers[-1]


def linear_facts(weights: np.ndarray, bias: Any, inputs: Signal) -> Facts:
    """Returns the facts of `weights @ inputs + bias`."""
    low, high = affine_limits(weights, bias, inputs.low, inputs.high)
    return Facts((), np.sign(weights), declared=False, reaches=weights != 0, low=low, high=high)


def increasing_facts(operation: Any, inputs: Signal, tensors: int) -> Facts | None:
    """Returns the facts of an operation that increases in each input, or `None`."""
    name, count = _builtin_name(operation), len(inputs.low)
    activation: Any = getattr(operation, "activation", None)
    if name in ("Activation", "Dense") and not any(
        activation is keras.activations.get(known) for known in _INCREASING - {"exp"}
    ):
        return None
    if name == "Dense":
        # An unconstrained layer proves nothing, even while its weights happen to be positive.
        if (
            type(operation.kernel_constraint) is not keras.constraints.NonNeg
            or count != operation.kernel.shape[0]
        ):
            return None
        kernel = keras.ops.convert_to_numpy(operation.kernel).astype(float)
        if not np.isfinite(kernel).all():
            return None
        facts = linear_facts(kernel.T, operation.bias.numpy() if operation.use_bias else 0, inputs)
        low, high = (
            np.array(activation(tf.constant(end, tf.float64))) for end in (facts.low, facts.high)
        )
        return Facts(
            (), facts.directions, declared=False, reaches=facts.reaches, low=low, high=high
        )
    plain_relu = name == "ReLU" and getattr(operation, "threshold", 0) == 0
    if tensors == 1 and (
        name == "Activation" or plain_relu or (name != "ReLU" and name.lower() in _INCREASING)
    ):
        low, high = (
            np.array(operation(tf.constant(end[None], tf.float32)))[0]
            for end in (inputs.low, inputs.high)
        )
        return Facts((), 1, declared=False, reaches=np.eye(count, dtype=bool), low=low, high=high)
    return None


def _builtin_name(operation: Any) -> str:
    return type(operation).__name__ if type(operation).__module__.startswith("keras.") else ""
