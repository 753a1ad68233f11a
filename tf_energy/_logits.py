"""Whether a model's outputs are logits or probabilities, for heads, losses and exports alike.

An output is a probability if it cannot leave `[0, 1]`, or if the loss that trains it says so.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import keras
import numpy as np
import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tf_energy._checks import invalid
from tf_energy._losses import Link
from tf_energy._runtime.compiler import Nested

Limits: TypeAlias = tuple[float, float]

_UNBOUNDED = (-math.inf, math.inf)
_RANGES = {
    **dict.fromkeys(("Sigmoid", "Softmax"), (0.0, 1.0)),
    **dict.fromkeys(("Tanh", "Erf", "Softsign"), (-1.0, 1.0)),
    **dict.fromkeys(("Softplus", "Square", "Abs"), (0.0, math.inf)),
    "LogSoftmax": (-math.inf, 0.0),
}
# Operations whose results lie between the values of their first input.
_PASSES = {
    *("Identity", "Reshape", "Squeeze", "ExpandDims", "Transpose", "EnsureShape", "Cast"),
    *("StridedSlice", "Slice", "GatherV2", "Unpack", "SplitV", "StopGradient"),
    *("Mean", "Max", "Min"),
}
# Operations that are extreme where their inputs are.
_ELEMENTWISE: dict[str, Callable[..., np.ndarray]] = {
    "AddV2": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "RealDiv": np.divide,
    "Reciprocal": np.reciprocal,
    "Neg": np.negative,
    "Exp": np.exp,
    "Minimum": np.minimum,
    "Maximum": np.maximum,
    "ClipByValue": np.clip,
    "Relu": lambda x: np.maximum(x, 0),
    "Relu6": lambda x: np.clip(x, 0, 6),
}
_MAX_DEPTH = 64
_ROUNDING = 1e-6


class CrossEntropy(NamedTuple):
    """A Keras cross-entropy: the link of its classes, and whether it takes logits."""

    link: Link
    from_logits: bool


def cross_entropy(loss: object) -> CrossEntropy | None:
    """Describes the `loss` of `keras.Model.compile`, if it is one output's cross-entropy."""
    if isinstance(loss, list | tuple | dict) and len(flat := keras.tree.flatten(loss)) == 1:
        (loss,) = flat
    loss = keras.losses.get(loss) if isinstance(loss, str) else loss
    name = getattr(getattr(loss, "fn", loss), "__name__", type(loss).__name__).lower()
    if not name.endswith("crossentropy"):
        return None
    link = Link.SOFTMAX if "categorical" in name else Link.LOGIT
    # The sparse loss has `from_logits` in its config alone.
    config = loss.get_config() if isinstance(loss, keras.Loss) else {}
    return CrossEntropy(link, bool(getattr(loss, "from_logits", config.get("from_logits"))))


def bounded_outputs(
    model: object,
    run: Callable[..., Nested[tf.Tensor]],
    inputs: Nested[keras.KerasTensor | tf.TensorSpec] | None,
) -> Nested[bool]:
    """Returns, in the structure of a model's outputs, whether each stays inside `[0, 1]`.

    Declared output bounds tell, or else the last operations of the traced graph, so a sigmoid is
    found inside a `Lambda` or a subclass, and when it is written out by hand.

    Args:
        model: The model.
        run: Calls it on tensors.
        inputs: The argument of `run`, as symbolic tensors or `tf.TensorSpec`s, if they are known.
    """
    is_declared = _inside_unit(_declared_limits(model))
    if inputs is None or hasattr(model, "model_config"):  # A premade model has no other bounds.
        return is_declared
    specs = tf.nest.map_structure(lambda each: tf.TensorSpec(each.shape, each.dtype), inputs)
    traced = tf.function(lambda given: run(given), autograph=False).get_concrete_function(specs)
    definition = traced.graph.as_graph_def()
    graph = _Intervals(definition.node, {f.signature.name: f for f in definition.library.function})
    bounded = [is_declared or _inside_unit(graph.limits(output.name)) for output in traced.outputs]
    return tf.nest.pack_sequence_as(traced.structured_outputs, bounded)


def probabilities(outputs: tf.Tensor, loss: CrossEntropy, is_bounded: bool) -> tf.Tensor:
    """Returns the probabilities that some outputs stand for, under the loss that trained them."""
    if loss.from_logits and not is_bounded:
        return loss.link.inverse(outputs, keras.ops)
    # As the loss reads them.
    if loss.link is Link.SOFTMAX:
        outputs = keras.ops.divide_no_nan(outputs, keras.ops.sum(outputs, -1, keepdims=True))
    return keras.ops.clip(outputs, 0, 1)


def to_logits(chances: keras.KerasTensor, link: Link) -> keras.KerasTensor:
    """Undoes a sigmoid or a softmax."""
    safe = keras.ops.clip(chances, 1e-7, 1 - 1e-7)
    return keras.ops.log(safe / (1 - safe) if link is Link.LOGIT else safe)


def check_loss(model: keras.Model, loss: object) -> None:
    """Refuses a cross-entropy that misreads a model whose only bounds are its declared ones."""
    found, is_bounded = cross_entropy(loss), _inside_unit(_declared_limits(model))
    if found and found.from_logits == is_bounded:
        allowed = (
            "one without `from_logits`, as the output is a probability, bounded by 0 and 1"
            if is_bounded
            else "a Keras loss with `from_logits=True`, as the output is a logit (for a "
            "probability, give the config `output_min=0, output_max=1`)"
        )
        raise invalid("loss", f"{type(model).__name__}.compile", allowed, loss)


def _inside_unit(limits: Limits) -> bool:
    return -_ROUNDING <= limits[0] < limits[1] <= 1 + _ROUNDING


def _declared_limits(layer: object) -> Limits:
    """The `output_min` and `output_max` of a model's config or of its last layer."""
    if isinstance(layer, keras.Sequential) and layer.layers:
        return _declared_limits(layer.layers[-1])
    if isinstance(layer, keras.Function) and len(layer.outputs) == 1:
        return _declared_limits(layer.operations[-1])
    holder = getattr(layer, "model_config", layer)
    low, high = (getattr(holder, name, None) for name in ("output_min", "output_max"))
    return _UNBOUNDED if low is None or high is None else (low, high)


class _Intervals:
    """Interval arithmetic on the `NodeDef`s of a graph or function, backwards from an output."""

    def __init__(self, nodes: Sequence[NodeDef], functions: Mapping[str, FunctionDef]) -> None:
        self._nodes, self._functions = {node.name: node for node in nodes}, functions
        self._known: dict[str, Limits] = {}

    def limits(self, tensor: str, depth: int = 0) -> Limits:
        """Returns limits on all entries of the tensor of that name."""
        if tensor not in self._known:
            with np.errstate(all="ignore"):
                ends = self._ends(tensor, depth + 1) if depth < _MAX_DEPTH else ()
            is_known = len(ends) and not np.isnan(ends).any()
            self._known[tensor] = (min(ends), max(ends)) if is_known else _UNBOUNDED
        return self._known[tensor]

    def _ends(self, tensor: str, depth: int) -> Sequence[float]:
        name, *place = tensor.split(":")
        if (node := self._nodes.get(name)) is None:
            return ()
        kind, inputs = node.op, [each for each in node.input if not each.startswith("^")]
        if kind == "Const":
            values = tf.make_ndarray(node.attr["value"].tensor)
            return (values.min(), values.max()) if values.size and values.dtype != object else ()
        if kind.endswith("PartitionedCall"):
            body = self._functions[node.attr["f"].func.name]
            output = body.signature.output_arg[int(place[-1]) if place else 0].name
            return _Intervals(body.node_def, self._functions).limits(body.ret[output], depth)
        joins = {"Split": inputs[1:], "ConcatV2": inputs[:-1], "Pack": inputs}
        if parts := inputs[:1] if kind in _PASSES else joins.get(kind):
            return [end for part in parts for end in self.limits(part, depth)]
        if kind not in _ELEMENTWISE:
            return _RANGES.get(kind, ())
        given = [self.limits(each, depth) for each in inputs]
        if kind in ("RealDiv", "Reciprocal") and given[-1][0] <= 0:
            divisor = self._nodes.get(inputs[-1].split(":")[0])
            is_share = divisor and divisor.op == "Sum" and divisor.input[0] == inputs[0]
            return (0, 1) if is_share and given[0][0] >= 0 else ()
        return _ELEMENTWISE[kind](*np.meshgrid(*np.array(given, float))).ravel().tolist()
