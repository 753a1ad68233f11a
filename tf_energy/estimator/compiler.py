"""XLA compilation that equal graphs share.

TensorFlow never frees what XLA compiles, tens of megabytes each time. A search that proposes the
same candidates again must not pay that again, so a graph is known by its structure, and the
variables of the new one are passed to the old executable.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

# A kept function holds on to the variables that it was first traced with.
_KEPT_FUNCTIONS = 3
_NAMING_ATTRIBUTES = {"_class", "_gradient_op_type", "_user_specified_name"}


class Compiler:
    """Compiles traced graphs, and remembers the latest few."""

    def __init__(self) -> None:
        self._kept: dict[str, tuple[Any, list[int]]] = {}

    def compile(self, graph: Any, signature: Sequence[Any]) -> Callable[..., Any]:
        """Returns the concrete function `graph`, which takes `signature`, under XLA."""
        key = repr(signature) + structure_of(graph)
        function, order = self._kept.pop(key) if key in self._kept else _wrap(graph, signature)
        self._kept = dict([*self._kept.items(), (key, (function, order))][-_KEPT_FUNCTIONS:])
        captures = [graph.captured_inputs[index] for index in order]
        return lambda *arguments: function.call_with_captures(arguments, {}, captures)


def _wrap(graph: Any, signature: Sequence[Any]) -> tuple[Any, list[int]]:
    """The compiled function, and which of the graph's captured tensors it takes."""
    wrapper = tf.function(lambda *arguments: graph(*arguments), jit_compile=True, autograph=False)
    concrete = wrapper.get_concrete_function(*signature)
    place = {id(tensor): index for index, tensor in enumerate(graph.captured_inputs)}
    return concrete.inference_fn, [place[id(tensor)] for tensor in concrete.captured_inputs]


def structure_of(graph: Any) -> str:
    """Returns a digest of a concrete function's operations, constants and shapes, without names."""
    functions = graph.graph.as_graph_def(add_shapes=True).library.function
    library = {function.signature.name: function for function in functions}

    @functools.cache
    def called(name: str) -> str:
        return digest(library[name]) if name in library else name

    def attribute(value: Any) -> Any:
        names = [function.name for function in (value.func, *value.list.func) if function.name]
        return [called(name) for name in names] or value.SerializeToString(deterministic=True)

    def digest(function: Any) -> str:
        arguments, nodes = function.signature.input_arg, function.node_def
        number = {each.name: index for index, each in enumerate((*arguments, *nodes))}

        def edge(text: str) -> tuple[int, str]:
            name, _, port = text.partition(":")
            return number[name], port

        parts: list[Any] = [[argument.type for argument in arguments]]
        for node in nodes:
            data = [edge(text) for text in node.input if not text.startswith("^")]
            control = sorted(number[text[1:]] for text in node.input if text.startswith("^"))
            names = sorted(set(node.attr) - _NAMING_ATTRIBUTES)
            attributes = [(name, attribute(node.attr[name])) for name in names]
            parts.append((called(node.op), node.device, data, control, attributes))
        parts.append([edge(function.ret[output.name]) for output in function.signature.output_arg])
        parts.append(sorted(number[name] for name in function.control_ret.values()))
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    return digest(graph.function_def)
