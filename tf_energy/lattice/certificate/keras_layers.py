"""Which calls in a Keras graph the proofs model, and the `Facts` of Keras's own layers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import keras
import numpy as np
from numpy.typing import ArrayLike

from tf_energy.estimator import graphs
from tf_energy.lattice.certificate.facts import Facts, affine_limits, facts_of
from tf_energy.lattice.certificate.signals import Signal
from tf_energy.lattice.ops.backend import Tensor

FULL_PRECISION = ("float32", "float64")
# By class name, which layers and the operations behind `keras.ops` share.
NOISE = {"Dropout", "GaussianNoise", "GaussianDropout"}
_JOINS = {"Concatenate", "Stack"}
_COPIES = {
    *("Identity", "ActivityRegularization", "Reshape", "Flatten", "Permute", "RepeatVector"),
    *("GetItem", "Split", "Squeeze", "ExpandDims", "Transpose", "Tile", "Repeat", "Unstack"),
    *("Take", *_JOINS),
}
_SUMS = {"Add", "Subtract", "Average"}
_CONVERTS = {"Cast", "Rescaling", "Normalization"}
_LINEAR = {"Negative", "Mean", "Sum", "Multiply", "Divide", "TrueDivide"}
_LINEAR |= NOISE | _COPIES | _SUMS | _CONVERTS
_INCREASING = ("linear", "relu", "relu6", "sigmoid", "tanh", "softplus", "softsign", "exponential")
# What a subclass may redefine without changing what it predicts.
_HARMLESS = {
    *("__init__", "get_config", "from_config", "compile", "fit", "evaluate", "metrics"),
    *("train_step", "test_step", "compute_loss", "compute_metrics", "reset_metrics", "summary"),
}
_MAX_PROBES = 2048
# A power of two that is exact to divide by, and dwarfs any offset.
_PROBE = 2.0**60


def builtin_name(operation: object) -> str:
    """Returns the class name of one of Keras's own layers or operations, else nothing."""
    return type(operation).__name__ if type(operation).__module__.startswith("keras.") else ""


def replaced_method(layer: object) -> str | None:
    """Returns a method that a user has replaced below the class that the proofs know, if any."""
    if "call" in vars(layer):
        return "call"
    classes = type(layer).__mro__
    for place, cls in enumerate(classes):
        is_known = cls.__module__.startswith(("tf_energy.", "keras.")) or cls in facts_of.registry
        if is_known or "shape_facts" in vars(cls):
            break
        for name, value in sorted(vars(cls).items(), key=lambda item: item[0] != "call"):
            is_code = callable(value) or isinstance(value, property | classmethod | staticmethod)
            is_inherited = any(name in vars(base) for base in classes[place + 1 :])
            if is_code and is_inherited and name not in _HARMLESS:
                return name
    return None


def obstacle_in(layer: object) -> str | None:
    """Returns why a layer does not compute what its class stands for, if that may be so."""
    if not isinstance(layer, keras.Layer):
        return None
    if method := replaced_method(layer):
        return f"has a `{method}` of its own"
    if layer.compute_dtype not in FULL_PRECISION or layer.dtype_policy.quantization_mode:
        return f"has the dtype policy {layer.dtype_policy.name!r}"
    return None


def obstacle_at(node: graphs.Node) -> str | None:
    """Returns what about the arguments or outputs of one call is not modelled, if anything."""
    for tensor in node.outputs:
        if "float" in tensor.dtype and tensor.dtype not in FULL_PRECISION:
            return f"computes in {tensor.dtype}"
    if isinstance(node.operation, keras.Layer):
        arguments = [*enumerate(node.arguments.args), *node.arguments.kwargs.items()]
        for name, value in arguments[1:]:
            is_absent = all(part is None for part in keras.tree.flatten(value))
            if not is_absent and not (name == "training" and value is False):
                return f"is called with the argument {name!r}"
    return None


def linear_map(node: graphs.Node) -> tuple[np.ndarray, np.ndarray] | None:
    """Returns `(outputs, inputs)` weights and a bias, if a call is linear in a row.

    The map is read off the operation's answers to one input at a time.
    """
    tensors, arguments = node.input_tensors, (node.arguments.args, node.arguments.kwargs)
    shapes = [tensor.shape for tensor in (*tensors, *node.outputs)]
    if not _is_linear(node) or any(not s or s[0] is not None or None in s[1:] for s in shapes):
        return None
    sizes = [math.prod(tensor.shape[1:]) for tensor in tensors]
    if sum(sizes) > _MAX_PROBES:
        return None

    def answer(rows: np.ndarray) -> np.ndarray:
        parts = iter(np.split(rows, np.cumsum(sizes)[:-1], axis=1))

        def fill(value: keras.KerasTensor) -> Tensor:
            if not keras.backend.is_keras_tensor(value):
                return value
            dtype = "float64" if value.dtype == "float64" else "float32"
            return keras.ops.convert_to_tensor(next(parts).reshape(-1, *value.shape[1:]), dtype)

        given, named = keras.tree.map_structure(fill, arguments)
        results = map(_numpy, keras.tree.flatten(node.operation(*given, **named)))
        return np.concatenate([result.reshape(len(result), -1) for result in results], axis=1)

    probes = np.eye(sum(sizes) + 1, sum(sizes)) * _PROBE
    answers, alone = answer(probes), answer(probes[:1])
    # An operation that mixes or reorders the rows of a batch is no map of one row.
    is_by_row = len(answers) == len(probes) and np.array_equal(alone, answers[:1])
    if not is_by_row or not np.isfinite(answers).all():
        return None
    return (answers[:-1] - answers[-1]).T / _PROBE, answers[-1]


def linear_facts(weights: np.ndarray, bias: ArrayLike, inputs: Signal) -> Facts:
    """Returns the facts of `weights @ inputs + bias`."""
    low, high = affine_limits(weights, bias, inputs.low, inputs.high)
    return Facts((), np.sign(weights), declared=False, reaches=weights != 0, low=low, high=high)


def increasing_facts(operation: keras.Operation, inputs: Signal, tensors: int) -> Facts | None:
    """Returns the facts of an operation that increases in each input, or `None`."""
    name, count = builtin_name(operation), len(inputs.low)
    if name in ("Activation", "Dense"):
        if not any(operation.activation is keras.activations.get(known) for known in _INCREASING):
            return None
    elif name == "ReLU":
        if operation.threshold != 0 or operation.negative_slope < 0:
            return None
    elif name.lower() not in (*_INCREASING, "exp"):
        return None
    if name != "Dense":
        low, high = _ends(operation, (inputs.low, inputs.high))
        facts = Facts((), 1, declared=False, reaches=np.eye(count, dtype=bool), low=low, high=high)
        return facts if tensors == 1 else None
    # An unconstrained layer proves nothing, even while its weights happen to be positive.
    kernel = _numpy(operation.kernel)
    is_ruled = type(operation.kernel_constraint) is keras.constraints.NonNeg
    if not is_ruled or count != len(kernel) or not np.isfinite(kernel).all():
        return None
    facts = linear_facts(kernel.T, _numpy(operation.bias) if operation.use_bias else 0, inputs)
    low, high = _ends(operation.activation, (facts.low, facts.high))
    return Facts((), facts.directions, declared=False, reaches=facts.reaches, low=low, high=high)


def _is_linear(node: graphs.Node) -> bool:
    name, tensors = builtin_name(node.operation), node.input_tensors
    if name not in _LINEAR:
        return False
    # Of a quotient or a selection, only the first argument may vary.
    is_first = name == "Multiply" or any(a is tensors[0] for a in node.arguments.args[:1])
    if name not in _JOINS | _SUMS and not (len(tensors) == 1 and is_first):
        return False
    # Arithmetic on integers wraps around. A layer's symbolic output does not show its dtype.
    reads_floats = isinstance(node.operation, keras.Layer) and name not in _CONVERTS
    computed = tensors if reads_floats else node.outputs
    return name in _COPIES or all(tensor.dtype in FULL_PRECISION for tensor in computed)


def _ends(function: Callable[[Tensor], Tensor], limits: Sequence[ArrayLike]) -> np.ndarray:
    return _numpy(function(keras.ops.convert_to_tensor(np.array(limits), "float32")))


def _numpy(tensor: Tensor) -> np.ndarray:
    return np.asarray(keras.ops.convert_to_numpy(tensor), float)
