"""Tracing, compiling with XLA, and the cache of what has been compiled.

Graphs that differ only in their variables share one executable, so the second model of a shape is
traced but not compiled. When the cache is full it is emptied, and XLA's memory goes with it.
"""

from __future__ import annotations

import collections
import ctypes
import functools
import gc
import hashlib
import logging
import os
import re
import sys
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Generic, TypeAlias, TypeVar, Union, cast

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from tf_energy._runtime import internals

T = TypeVar("T")
# One value, or dicts and lists of them, as `tf.nest` walks.
Nested: TypeAlias = Union[T, Mapping[str, "Nested[T]"], Sequence["Nested[T]"]]  # noqa: UP007
NestedTensors: TypeAlias = Nested[tf.Tensor | np.ndarray]

# The cache is full at this many compiled operations, which take some 120 MB. Its largest
# executable is not counted, or a job with a very large one would empty it midway.
_MAX_OPERATIONS = 10_000
_OPERATIONS_OF_ANY_EXECUTABLE = 100
_MAX_ENTRIES = 256
# So many of the latest entries outlive a full cache, as the running job will ask for them again.
_RECENT_ENTRIES = 8
# TensorFlow writes a tensor into the graph as a constant unless it has this many numbers.
_CAPTURED_SIZE = 129
_NAMING_ATTRIBUTES = {"_class", "_gradient_op_type", "_user_specified_name"}
REFUSALS = (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError)

logger = logging.getLogger("tf_energy")


class Function(Generic[T]):
    """A function of nested tensors and arrays, traced once for each layout. See `jit`."""

    def __init__(
        self, function: Callable[..., T], xla: bool, any_rows: bool, differentiable: bool
    ) -> None:
        self.function, self.xla, self.differentiable = function, xla, differentiable
        self._any_rows = any_rows
        self._traces: dict[Hashable, Trace[T]] = {}

    def __call__(self, *arguments: object) -> T:
        """Runs the function: eagerly, or as one call in the graph that is being built."""
        if tf.config.functions_run_eagerly():
            return self.function(*tf.nest.map_structure(_tensor_or_none, arguments))
        tensors = _tensors_in(arguments)
        is_flat = all(isinstance(each, tf.Tensor | np.ndarray) for each in arguments)
        layout = is_flat or repr(tf.nest.map_structure(lambda leaf: leaf is None, arguments))
        shapes = [tuple(tensor.shape) for tensor in tensors]
        if self._any_rows:
            shapes = [shape and (None, *shape[1:]) for shape in shapes]
        key = layout, *shapes, *[tensor.dtype for tensor in tensors]
        if (trace := self._traces.get(key)) is None:
            specs = map(tf.TensorSpec, shapes, (tensor.dtype for tensor in tensors))
            trace = self._traces[key] = Trace(self, packed(arguments, list(specs)))
        return trace.run(tensors)

    def trace(self, *specs: Nested[tf.TensorSpec]) -> Trace[T]:
        """Returns the function for arguments that fit nested `tf.TensorSpec`s."""
        return Trace(self, specs)

    def __deepcopy__(self, memo: dict[int, object]) -> Function[T]:
        return self


def jit(
    function: Callable[..., T],
    *,
    xla: bool = True,
    any_rows: bool = False,
    differentiable: bool = True,
) -> Function[T]:
    """Returns `function` as a graph, compiled by XLA. An export must hold none that is.

    What XLA refuses runs as a plain graph, and the reason is logged once.

    Args:
        function: Maps nested tensors, among which may be `None`, to the same. It may use variables.
        xla: Without it, a plain graph.
        any_rows: Whether one trace serves all lengths of the arguments' first axes. XLA still
            compiles for each: see `padded_size`.
        differentiable: Whether an open gradient tape sees the call.
    """
    return Function(function, xla, any_rows, differentiable)


def as_input(values: np.ndarray) -> np.ndarray | tf.Tensor:
    """Returns constant `values` in a form that lets functions with others share an executable.

    Outside XLA, as in an export, they are returned as they are.
    """
    if not internals.under_xla():
        return values
    flat = np.ravel(values)
    with tf.init_scope():
        captured = tf.constant(np.pad(flat, (0, max(0, _CAPTURED_SIZE - flat.size))))
    return tf.reshape(captured[: flat.size], np.shape(values))


def cached(key: Hashable, make: Callable[[], T]) -> T:
    """Returns what `make` gave for `key`, for as long as the cache keeps it."""
    with _cache.lock:
        found = _cache.entries.pop(key, None)
    if found is None:
        found = make()
    with _cache.lock:
        _cache.entries[key] = found
        if len(_cache.entries) > _MAX_ENTRIES:
            del _cache.entries[next(iter(_cache.entries))]
    return cast(T, found)


def release(keep: int = 0) -> bool:
    """Empties the cache but for the `keep` latest entries, and returns whether it could.

    It cannot while another thread is inside TensorFlow. TensorFlow frees all executables or none,
    so those still in use are compiled again.
    """
    if not internals.free_executables():
        return False
    with _cache.lock:
        _cache.entries = dict(collections.deque(_cache.entries.items(), keep))
        _cache.operations = _cache.largest = 0
    gc.collect()  # Graphs are cycles, and too few objects for Python to hurry.
    return True


def check_process() -> None:
    """Refuses to use TensorFlow in a process where it would wait for ever."""
    if _cache.is_forked:
        raise RuntimeError(
            "This process was forked from one in which TensorFlow had started, and TensorFlow's "
            "threads do not survive a fork. Start workers with "
            "`multiprocessing.get_context('spawn')`, or load the model after the fork (with "
            "Gunicorn, leave out `--preload`)."
        )


def require_tensorflow(what: str) -> None:
    """Refuses to run `what` where it cannot: on another Keras back end, or after a fork."""
    check_process()
    if (backend := keras.backend.backend()) != "tensorflow":
        raise RuntimeError(
            f"{what} runs only on Keras's TensorFlow back end, not on {backend}. Set "
            "KERAS_BACKEND=tensorflow before importing Keras."
        )


class Trace(Generic[T]):
    """One graph of a `Function`.

    Attributes:
        graph: The concrete function. Its arguments are flat, which keeps users' column names out
            of the names of nodes.
        layout: How its results are nested.
        xla: Whether XLA runs it. False once XLA has refused.
    """

    def __init__(self, owner: Function[T], specs: Sequence[Nested[tf.TensorSpec]]) -> None:
        check_process()
        self._function, self._differentiable = owner.function, owner.differentiable
        self._specs, self._flat_specs = specs, leaves(specs)
        self._is_open = not all(spec.shape.is_fully_defined() for spec in self._flat_specs)
        self.xla = owner.xla
        if self.xla and any(spec.dtype == tf.string for spec in self._flat_specs):
            self.refuse("it reads text")
        self.graph, self._traced_for_xla = self._traced(self.xla), self.xla
        self._executable: _Executable | None = None

    def __call__(self, *arguments: object, xla: bool = True) -> T:
        """Runs the graph on nested tensors or arrays; with `xla=False`, uncompiled this once."""
        return self.run(_tensors_in(arguments), xla)

    def run(self, tensors: list[tf.Tensor], xla: bool = True) -> T:
        """Runs the graph on flat tensors."""
        check_process()
        if not (xla and self.xla):
            return self._packed(self._call(self._plain, tensors))
        try:
            return self._packed(self._run_compiled(tensors))
        except REFUSALS as error:
            message = error.message
        # XLA refuses before it changes anything. A real fault shows again, and leaves XLA on.
        outputs = self._call(self._plain, tensors)
        self.refuse(message)
        return self._packed(outputs)

    @functools.cached_property
    def _plain(self) -> internals.ConcreteFunction:
        return self._traced(False) if self._traced_for_xla else self.graph

    def _traced(self, xla: bool) -> internals.ConcreteFunction:
        def flat(*tensors: tf.Tensor) -> list[tf.Tensor]:
            outputs = self._function(*packed(self._specs, tensors))
            self.layout = tf.nest.map_structure(lambda y: None if y is None else 0, outputs)
            internals.own_custom_gradients()
            return _tensors_in(outputs)

        # As a partial it has no code object, by which TensorFlow would count it as retraced.
        traced = tf.function(functools.partial(flat), jit_compile=xla or None, autograph=False)
        return traced.get_concrete_function(*self._flat_specs)

    def _call(self, graph: internals.ConcreteFunction, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        if self._is_watched():
            return graph(*tensors)
        # The bare function spares binding the arguments, which takes longer than a small batch.
        return graph.inference_fn.call_flat(*tensors, *graph.captured_inputs)

    def _is_watched(self) -> bool:
        return not tf.executing_eagerly() or (self._differentiable and internals.is_recording())

    def _run_compiled(self, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        if not tf.executing_eagerly() and internals.under_xla():  # The caller is what compiles.
            return self.graph(*tensors)
        if self._executable is None:
            self._captures = self.graph.captured_inputs
            own = _Executable(self.graph)
            # One without captures belongs to no model, so its callers share it by a key.
            self._executable = cached(own, lambda: own) if self._captures else own
        executable = self._executable
        shapes = tuple([tuple(tensor.shape) for tensor in tensors]) if self._is_open else ()
        if is_new := shapes not in executable.shapes:
            executable.shapes.add(shapes)
            _cache.make_room(executable)
        if self._is_watched():
            return self.graph(*tensors)
        outputs = executable.function.call_flat(*tensors, *self._captures)
        if is_new:
            _return_free_memory()
        return outputs

    def _packed(self, outputs: list[tf.Tensor]) -> T:
        return outputs[0] if self.layout == 0 else cast(T, packed(self.layout, outputs))

    def refuse(self, message: str) -> None:
        """Gives up XLA, and logs the line of its error that says why."""
        self.xla = False
        found = re.search(r"(?:Detected unsupported|No registered).*", message)
        reason = found[0] if found else message.strip().splitlines()[-1]
        logger.warning("XLA cannot compile a step, which will run slower: %s", reason[:300])


class _Executable:
    """A compiled function that holds on to no model. It equals any with the same operations."""

    def __init__(self, graph: internals.ConcreteFunction) -> None:
        self._definitions = internals.definitions(graph)
        self._signature = graph.inference_fn.function_type
        self.operations = sum(len(each.node_def) for each in self._definitions)
        self.shapes: set[Hashable] = set()
        held = internals.variables_by_handle(graph)
        inputs = [*graph.inputs, *(held.get(id(x), x) for x in graph.captured_inputs)]
        self._outline = self.operations, repr([(x.dtype, x.shape) for x in inputs])

    @functools.cached_property
    def function(self) -> internals.RuntimeFunction:
        return internals.from_definitions(self._definitions, self._signature)

    @functools.cached_property
    def _structure(self) -> str:
        return _structure_of(self._definitions)

    def __hash__(self) -> int:
        return hash(self._outline)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Executable) or self._outline != other._outline:
            return False
        return self._structure == other._structure


class _Cache:
    def __init__(self) -> None:
        self.entries: dict[Hashable, object] = {}
        self.lock = threading.RLock()
        self.operations = self.largest = 0
        self.is_forked = False

    def make_room(self, executable: _Executable) -> None:
        """Counts a compilation that is about to happen, and first starts afresh if need be."""
        if self.operations - self.largest > _MAX_OPERATIONS and release(_RECENT_ENTRIES):
            cached(executable, lambda: executable)
        self.operations += executable.operations + _OPERATIONS_OF_ANY_EXECUTABLE
        self.largest = max(self.largest, executable.operations)

    def note_fork(self) -> None:
        self.is_forked, self.lock = internals.has_started(), threading.RLock()


_cache = _Cache()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_cache.note_fork)


def _return_free_memory() -> None:
    """Compiling borrows several times what it keeps, which glibc would not give back unasked."""
    if sys.platform == "linux" and hasattr(library := ctypes.CDLL(None), "malloc_trim"):
        library.malloc_trim(0)


def leaves(structure: object) -> list[tf.Tensor]:
    """Returns what is in nested dicts, lists and tuples, other than `None`."""
    return [leaf for leaf in tf.nest.flatten(structure) if leaf is not None]


def _tensor_or_none(leaf: ArrayLike | tf.Tensor | None) -> tf.Tensor | None:
    if isinstance(leaf, np.ndarray):  # The general conversion takes longer than a small batch.
        return tf.constant(leaf)
    return leaf if leaf is None or isinstance(leaf, tf.Tensor) else tf.convert_to_tensor(leaf)


def _tensors_in(structure: object) -> list[tf.Tensor]:
    if type(structure) is tuple and all(type(each) is np.ndarray for each in structure):
        return list(map(tf.constant, structure))
    return list(map(_tensor_or_none, leaves(structure)))


def packed(layout: T, values: Sequence[object]) -> T:
    """Returns `layout` with `values` in place of its leaves, other than `None`."""
    remaining = iter(values)
    return tf.nest.map_structure(lambda leaf: None if leaf is None else next(remaining), layout)


def _structure_of(functions: Sequence[internals.FunctionDef]) -> str:
    """A digest of a function's operations, constants and shapes, and those that it calls."""
    library = {function.signature.name: function for function in functions}

    @functools.cache
    def called(name: str) -> str:
        return digest(library[name]) if name in library else name

    def attribute(value: internals.AttrValue) -> list[str] | bytes:
        names = [function.name for function in (value.func, *value.list.func) if function.name]
        return [called(name) for name in names] or value.SerializeToString(deterministic=True)

    def digest(function: internals.FunctionDef) -> str:
        arguments, nodes = function.signature.input_arg, function.node_def
        number = {each.name: index for index, each in enumerate((*arguments, *nodes))}

        def edge(text: str) -> tuple[int, str]:
            name, _, port = text.partition(":")
            return number[name], port

        parts: list[object] = [[argument.type for argument in arguments]]
        for node in nodes:
            data = [edge(text) for text in node.input if not text.startswith("^")]
            control = sorted(number[text[1:]] for text in node.input if text.startswith("^"))
            names = sorted(set(node.attr) - _NAMING_ATTRIBUTES)
            attributes = [(name, attribute(node.attr[name])) for name in names]
            parts.append((called(node.op), node.device, data, control, attributes))
        parts.append([edge(function.ret[output.name]) for output in function.signature.output_arg])
        parts.append(sorted(number[name] for name in function.control_ret.values()))
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    return digest(functions[0])
