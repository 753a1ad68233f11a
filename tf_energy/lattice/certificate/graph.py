"""The certificate of a Keras model: following directions and limits through its graph."""

from __future__ import annotations

import dataclasses
import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import keras
import numpy as np
from numpy.typing import ArrayLike

from tf_energy._runtime import internals
from tf_energy._runtime.compiler import Nested
from tf_energy._runtime.internals import Node
from tf_energy.lattice.certificate import signals
from tf_energy.lattice.certificate.records import Entry, Facts, Scope, Status, facts_of
from tf_energy.lattice.certificate.signals import Claims, Signal, affine_limits
from tf_energy.lattice.ops.backend import Tensor

_FULL_PRECISION = ("float32", "float64")
# By class name, which layers and the operations behind `keras.ops` share.
_NOISE = {"Dropout", "GaussianNoise", "GaussianDropout"}
_JOINS = {"Concatenate", "Stack"}
_COPIES = {
    *("Identity", "ActivityRegularization", "Reshape", "Flatten", "Permute", "RepeatVector"),
    *("GetItem", "Split", "Squeeze", "ExpandDims", "Transpose", "Tile", "Repeat", "Unstack"),
    *("Take", *_JOINS),
}
_SUMS = {"Add", "Subtract", "Average"}
_CONVERTS = {"Cast", "Rescaling", "Normalization"}
_LINEAR = {"Negative", "Mean", "Sum", "Multiply", "Divide", "TrueDivide"}
_LINEAR |= _NOISE | _COPIES | _SUMS | _CONVERTS
_INCREASING = ("linear", "relu", "relu6", "sigmoid", "tanh", "softplus", "softsign", "exponential")
# What a subclass may redefine without changing what it predicts.
_HARMLESS = {
    *("__init__", "get_config", "from_config", "compile", "fit", "evaluate", "metrics"),
    *("train_step", "test_step", "compute_loss", "compute_metrics", "reset_metrics", "summary"),
}
_MAX_PROBES = 2048
# A power of two that is exact to divide by, and dwarfs any offset.
_PROBE = 2.0**60
# A layer with more links is not followed.
_MAX_LINKS = 2**24


class GraphWalk:
    """Walks the graph of one model, and hands what each call can tell to its `Claims`."""

    def __init__(self, model: keras.Layer) -> None:
        self._model, self._claims = model, Claims()
        self._met_rules = False
        # Keras hands the `training` of one call on to all later calls, in any branch.
        nodes = list(_all_calls(model))
        self._sets_training = any(_sets_training(node) for node in nodes)
        self._may_train = self._sets_training or any(_is_own_code(n.operation) for n in nodes)
        # The raw inputs on which a Keras mask may depend.
        self._masking: np.ndarray | bool = False

    def entries(self) -> Sequence[Entry]:
        """Returns the verdicts."""
        model, obstacle = self._model, _obstacle_in(self._model)
        if not obstacle and (facts := facts_of(model, None)) is not None:
            return facts.entries
        if obstacle or not _has_graph(model):
            self._report_inside(model, obstacle)
            entries = self._claims.entries
        else:
            raw = self._claims.raw_signals([(t.name, _row(t), t.dtype) for t in model.inputs])
            entries = self._claims.verdicts(model.name, self._follow(model, raw))
        if self._met_rules:
            return entries
        verdict = Status.UNPROVEN, Scope.END_TO_END, 0.0, "it has no shape-constrained layer"
        return [Entry("shape", "any shape rule", model.name, *verdict)]

    def through(self, layer: keras.Layer, inputs: Nested[Signal]) -> Nested[Signal]:
        """Returns the signals after `layer`, for a layer that holds it and has `shape_flow`."""
        symbolic = keras.tree.map_structure(lambda s: keras.KerasTensor((None, *s.shape)), inputs)
        outputs = layer.compute_output_spec(symbolic)
        results = self._apply(layer, inputs, keras.tree.flatten(outputs))
        return keras.tree.pack_sequence_as(outputs, results)

    def _follow(self, model: keras.Model, inputs: Sequence[Signal]) -> list[Signal]:
        known = {id(tensor): signal for tensor, signal in zip(model.inputs, inputs, strict=True)}
        for node in internals.in_order(model):
            if not all(id(tensor) in known for tensor in node.outputs):
                outputs = self._call(node, [known[id(tensor)] for tensor in node.input_tensors])
                known.update(zip(map(id, node.outputs), outputs, strict=True))
        return [known[id(tensor)] for tensor in model.outputs]

    def _call(self, node: Node, given: list[Signal]) -> list[Signal]:
        operation, kwargs = node.operation, node.arguments.kwargs
        obstacle = _obstacle_at(node) or _obstacle_in(operation)
        is_noise = _builtin_name(operation) in _NOISE
        if is_noise and self._may_train and kwargs.get("training") is not False:
            obstacle = "may run in training mode (call it with `training=False`)"
        if obstacle:
            return self._unknown(operation, given, node.outputs, obstacle)
        if linear := _linear_map(node):
            result = self._linear(operation.name, signals.join(given), *linear)
            return signals.divide(result, [_row(tensor) for tensor in node.outputs])
        first = next(iter((*node.arguments.args, *kwargs.values())))
        if list(map(id, keras.tree.flatten(first))) != list(map(id, node.input_tensors)):
            return self._unknown(operation, given, node.outputs)
        return self._apply(operation, keras.tree.pack_sequence_as(first, given), node.outputs)

    def _apply(
        self, layer: keras.Operation, inputs: Nested[Signal], outputs: Sequence[keras.KerasTensor]
    ) -> list[Signal]:
        given, shapes = keras.tree.flatten(inputs), [_row(tensor) for tensor in outputs]
        count = sum(map(math.prod, shapes))
        obstacle = _obstacle_in(layer)
        reads_mask = "mask" in inspect.signature(layer.call).parameters
        if reads_mask and not _builtin_name(layer) and np.any(self._masking):
            return self._unknown(layer, given, outputs, "may be given a mask", self._masking)
        if obstacle or sum(len(signal.low) for signal in given) * count > _MAX_LINKS:
            return self._unknown(layer, given, outputs, obstacle)
        if hasattr(layer, "shape_flow") and type(layer).call.__module__.startswith("tf_energy."):
            return keras.tree.flatten(layer.shape_flow(inputs, self.through))
        facts = facts_of(layer, keras.tree.map_structure(lambda signal: signal.span, inputs))
        self._met_rules |= facts is not None
        if facts is None and _has_graph(layer) and (matched := self._matched(layer, inputs)):
            return self._follow(layer, matched)
        joined = signals.join(given)
        facts = facts or _increasing_facts(layer, joined, len(given))
        if facts is None:
            return self._unknown(layer, given, outputs)
        return signals.divide(self._claims.transfer(layer.name, facts, joined, count), shapes)

    def _matched(self, model: keras.Model, inputs: Nested[Signal]) -> list[Signal] | None:
        """The signal at each input of a nested model. Keras matches a dict by key or by name."""
        given = keras.tree.flatten(inputs)
        if isinstance(inputs, Mapping):
            wanted = getattr(model, "input", None)
            paths = [(tensor.name,) for tensor in model.inputs]
            if isinstance(wanted, Mapping):
                paths = [path for path, _ in keras.tree.flatten_with_path(wanted)]
            given = list(map(dict(keras.tree.flatten_with_path(inputs)).get, paths))
        if len(given) != len(model.inputs):
            return None
        matched = []
        for signal, tensor in zip(given, model.inputs, strict=True):
            shape, dtype = _row(tensor), tensor.dtype
            if signal is None or len(signal.low) != math.prod(shape):
                return None
            if dtype not in _FULL_PRECISION and not self._claims.is_raw(signal, dtype):
                why = f"{model.name!r} converts it to {dtype}"
                signal = self._claims.unknown([signal], shape, why, False)
            matched.append(dataclasses.replace(signal, shape=shape))
        return matched

    def _linear(self, name: str, inputs: Signal, weights: np.ndarray, bias: np.ndarray) -> Signal:
        selects = (np.count_nonzero(weights, axis=1) == 1) & (weights.max(axis=1) == 1)
        if selects.all() and not bias.any():
            return inputs.take(weights.argmax(axis=1))
        facts = _linear_facts(weights, bias, inputs)
        return self._claims.transfer(name, facts, inputs, len(bias))

    def _unknown(
        self,
        layer: keras.Operation,
        inputs: Sequence[Signal],
        outputs: Sequence[keras.KerasTensor],
        obstacle: str | None = None,
        also: np.ndarray | bool = False,
    ) -> list[Signal]:
        """Anything may come out of a call that is not modelled."""
        self._report_inside(layer, obstacle)
        why = f"the unconstrained layer {layer.name!r} lies on the path"
        why = f"{layer.name!r} lies on the path and {obstacle}" if obstacle else why
        # Noise makes two predictions differ, whichever input was changed between them.
        is_random = any("seed_generator" in v.path for v in getattr(layer, "variables", ()))
        also = also | (is_random and self._sets_training)
        results = [self._claims.unknown(inputs, _row(tensor), why, also) for tensor in outputs]
        if isinstance(layer, keras.Layer):
            makes_mask = type(layer).compute_mask is not keras.Layer.compute_mask
            if makes_mask or _is_own_code(layer) or internals.sublayers(layer):
                self._masking = self._masking | results[0].sources
        return results

    def _report_inside(self, layer: keras.Operation, obstacle: str | None) -> None:
        """Checks the weights of a layer, or of those inside it, that cannot be followed."""
        entries = [dataclasses.replace(e, scope=Scope.PART) for e in self._entries_inside(layer)]
        self._claims.entries += entries
        if any(entry.rule == "monotonicity" for entry in entries):
            why = f"it {obstacle}" if obstacle else "it is no Sequential or functional model"
            statement = "the monotonicity of its parts reaches its output"
            self._claims.unproven(statement, layer.name, f"{why}, so it cannot be followed")

    def _entries_inside(self, layer: keras.Operation) -> Iterator[Entry]:
        facts = facts_of(layer, None) if getattr(layer, "built", False) else None
        self._met_rules |= facts is not None
        if facts is not None:
            yield from facts.entries
        elif isinstance(layer, keras.Layer):
            for part in internals.sublayers(layer):
                yield from self._entries_inside(part)


def _has_graph(model: object) -> bool:
    is_functional = isinstance(model, keras.Function | keras.Sequential)
    return is_functional and bool(getattr(model, "inputs", None))


def _all_calls(layer: object) -> Iterator[Node]:
    """Yields the calls in the graphs of a layer and of all those inside it."""
    if _has_graph(layer):
        yield from internals.in_order(layer)
    for part in internals.sublayers(layer) if isinstance(layer, keras.Layer) else ():
        yield from _all_calls(part)


def _sets_training(node: Node) -> bool:
    training = node.arguments.kwargs.get("training")
    return training is not None and training is not False


def _is_own_code(layer: object) -> bool:
    """Whether a layer runs a user's code, which may call other layers in any way."""
    return isinstance(layer, keras.layers.Lambda) or bool(_replaced_method(layer))


def _row(tensor: keras.KerasTensor) -> tuple[int, ...]:
    return tuple(size or 1 for size in tensor.shape[1:])


def _builtin_name(operation: object) -> str:
    """Returns the class name of one of Keras's own layers or operations, else nothing."""
    return type(operation).__name__ if type(operation).__module__.startswith("keras.") else ""


def _replaced_method(layer: object) -> str | None:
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


def _obstacle_in(layer: object) -> str | None:
    """Returns why a layer does not compute what its class stands for, if that may be so."""
    if not isinstance(layer, keras.Layer):
        return None
    if method := _replaced_method(layer):
        return f"has a `{method}` of its own"
    if layer.compute_dtype not in _FULL_PRECISION or layer.dtype_policy.quantization_mode:
        return f"has the dtype policy {layer.dtype_policy.name!r}"
    return None


def _obstacle_at(node: Node) -> str | None:
    """Returns what about the arguments or outputs of one call is not modelled, if anything."""
    for tensor in node.outputs:
        if "float" in tensor.dtype and tensor.dtype not in _FULL_PRECISION:
            return f"computes in {tensor.dtype}"
    if isinstance(node.operation, keras.Layer):
        arguments = [*enumerate(node.arguments.args), *node.arguments.kwargs.items()]
        for name, value in arguments[1:]:
            is_absent = all(part is None for part in keras.tree.flatten(value))
            if not is_absent and not (name == "training" and value is False):
                return f"is called with the argument {name!r}"
    return None


def _linear_map(node: Node) -> tuple[np.ndarray, np.ndarray] | None:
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
    answers, longer = answer(probes), answer(np.r_[probes, probes[-1:]])
    # An operation that mixes or reorders the rows of a batch is no map of one row.
    is_by_row = len(answers) == len(probes) and np.array_equal(longer[:-1], answers)
    if not is_by_row or not np.isfinite(answers).all():
        return None
    return (answers[:-1] - answers[-1]).T / _PROBE, answers[-1]


def _linear_facts(weights: np.ndarray, bias: ArrayLike, inputs: Signal) -> Facts:
    """Returns the facts of `weights @ inputs + bias`."""
    low, high = affine_limits(weights, bias, inputs.low, inputs.high)
    return Facts((), np.sign(weights), declared=False, reaches=weights != 0, low=low, high=high)


def _increasing_facts(operation: keras.Operation, inputs: Signal, tensors: int) -> Facts | None:
    """Returns the facts of an operation that increases in each input, or `None`."""
    name, count = _builtin_name(operation), len(inputs.low)
    if name in ("Activation", "Dense"):
        rises = any(operation.activation is keras.activations.get(known) for known in _INCREASING)
    elif name == "ReLU":
        rises = operation.threshold == 0 and operation.negative_slope >= 0
    else:
        rises = name.lower() in (*_INCREASING, "exp")
    if not rises or tensors != 1:
        return None
    if name != "Dense":
        low, high = _ends(operation, (inputs.low, inputs.high))
        return Facts((), 1, declared=False, reaches=np.eye(count, dtype=bool), low=low, high=high)
    # An unconstrained layer proves nothing, even while its weights happen to be positive.
    kernel = _numpy(operation.kernel)
    is_ruled = type(operation.kernel_constraint) is keras.constraints.NonNeg
    if not is_ruled or count != len(kernel) or not np.isfinite(kernel).all():
        return None
    facts = _linear_facts(kernel.T, _numpy(operation.bias) if operation.use_bias else 0, inputs)
    low, high = _ends(operation.activation, (facts.low, facts.high))
    return dataclasses.replace(facts, low=low, high=high)


def _is_linear(node: Node) -> bool:
    name, tensors = _builtin_name(node.operation), node.input_tensors
    if name not in _LINEAR:
        return False
    # Of a quotient or a selection, only the first argument may vary.
    is_first = name == "Multiply" or any(a is tensors[0] for a in node.arguments.args[:1])
    if name not in _JOINS | _SUMS and not (len(tensors) == 1 and is_first):
        return False
    # Arithmetic on integers wraps around. A layer's symbolic output does not show its dtype.
    reads_floats = isinstance(node.operation, keras.Layer) and name not in _CONVERTS
    computed = tensors if reads_floats else node.outputs
    return name in _COPIES or all(tensor.dtype in _FULL_PRECISION for tensor in computed)


def _ends(function: Callable[[Tensor], Tensor], limits: Sequence[ArrayLike]) -> np.ndarray:
    return _numpy(function(keras.ops.convert_to_tensor(np.array(limits), "float32")))


def _numpy(tensor: Tensor) -> np.ndarray:
    return np.asarray(keras.ops.convert_to_numpy(tensor), float)
