"""XLA compilation that falls back on a plain graph, and that equal graphs share.

TensorFlow never frees what XLA compiles, tens of megabytes each time. A search that proposes the
same candidates again must not pay that again, so a graph is known by its structure, and the
variables of the new one are passed to the old executable.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

# A kept function holds on to the variables that it was first traced with.
_KEPT_FUNCTIONS = 3
_NAMING_ATTRIBUTES = {"_class", "_gradient_op_type", "_user_specified_name"}


class Compiled:
    """A function that is traced once, and runs under XLA unless XLA refuses it.

    Args:
        function: What to trace. No gradient flows through it.
        signature: The specs of its arguments.
        compiler: Shares executables between equal graphs.

    Attributes:
        graph: The concrete function, without XLA.
        can_compile: False once XLA has refused.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        signature: Sequence[Any],
        compiler: Compiler | None = None,
    ) -> None:
        self.graph = tf.function(function, autograph=False).get_concrete_function(*signature)
        self.can_compile = all(spec.dtype != tf.string for spec in tf.nest.flatten(signature))
        self._signature, self._compiler = signature, compiler or Compiler()

    def __call__(self, *arguments: Any, xla: bool = True) -> Any:
        """Runs the function on nested tensors."""
        if not (xla and self.can_compile):
            return self.graph(*arguments)
        executable = self._executable
        with contextlib.suppress(tf.errors.InvalidArgumentError, tf.errors.UnimplementedError):
            return executable(*arguments)
        # XLA refuses before it changes anything. A real fault shows again, and leaves XLA on.
        results = self.graph(*arguments)
        self.can_compile = False
        return results

    @functools.cached_property
    def _executable(self) -> Callable[..., Any]:
        return self._compiler.compile(self.graph, self._signature)


class Compiler:
    """Compiles traced graphs, and remembers the latest few."""

    def __init__(self) -> None:
        self._kept: list[_Executable] = []

    def compile(self, graph: Any, signature: Sequence[Any]) -> Callable[..., Any]:
        """Returns the concrete function `graph`, which takes `signature`, under XLA."""
        new = _Executable(graph, signature)
        used = next(filter(new.is_like, self._kept), new)
        self._kept = [*(each for each in self._kept if each is not used), used][-_KEPT_FUNCTIONS:]
        (function, order), captured = used.compiled, graph.captured_inputs
        captures = [captured[index] for index in order]
        return lambda *arguments: function.call_with_captures(arguments, {}, captures)


class _Executable:
    def __init__(self, graph: Any, signature: Sequence[Any]) -> None:
        self.graph, self.signature = graph, signature
        self.outline = repr(signature), len(graph.captured_inputs)

    def is_like(self, other: _Executable) -> bool:
        return self.outline == other.outline and self.structure == other.structure

    @functools.cached_property
    def structure(self) -> str:
        return structure_of(self.graph)

    @functools.cached_property
    def compiled(self) -> tuple[Any, list[int]]:
        """The function, and which of the graph's captured tensors it takes."""
        graph = self.graph
        wrapper = tf.function(lambda *given: graph(*given), jit_compile=True, autograph=False)
        concrete = wrapper.get_concrete_function(*self.signature)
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
