"""Cutting a symbolic Keras graph into sections that run apart."""

from __future__ import annotations

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Generic, TypeVar

import keras
import tensorflow as tf

from tf_energy._runtime import jit
from tf_energy._runtime.compiler import NestedTensors
from tf_energy._runtime.internals import Node, node_of
from tf_energy._runtime.records import State
from tf_energy.estimator.features import conform
from tf_energy.estimator.inputs import Features, Symbolic, Variable
from tf_energy.serving import ServingSpec, keras_models

T = TypeVar("T")

_LOOKUPS = (keras.layers.IntegerLookup, keras.layers.Hashing, keras.layers.HashedCrossing)
# A wider look-up, one-hot over a large vocabulary, is too big to hold for many batches at once.
_MAX_LOOKUP_WIDTH = 1024


def symbolic(structure: object) -> list[keras.KerasTensor]:
    """Returns the symbolic tensors in nested dicts, lists and tuples."""
    if isinstance(structure, Mapping):
        structure = list(structure.values())
    if isinstance(structure, list | tuple):
        return [tensor for part in structure for tensor in symbolic(part)]
    return [structure] if keras.backend.is_keras_tensor(structure) else []


def distinct(tensors: Iterable[T]) -> list[T]:
    """Returns each tensor or variable once, in order."""
    return list({id(tensor): tensor for tensor in tensors}.values())


def walk(
    outputs: object, stop: Callable[[Node], bool] = lambda node: False
) -> tuple[list[Node], list[keras.KerasTensor]]:
    """Returns the calls behind `outputs`, and the inputs or tensors of `stop` nodes they read."""
    nodes: dict[Node, None] = {}
    sources: dict[int, keras.KerasTensor] = {}
    pending = symbolic(outputs)
    while pending:
        node = node_of(tensor := pending.pop())
        if node.is_input or stop(node):
            sources[id(tensor)] = tensor
        elif node not in nodes:
            nodes[node] = None
            pending += node.input_tensors
    return list(nodes), list(sources.values())


def variables_of(nodes: Iterable[Node]) -> list[Variable]:
    """Returns the variables of the layers that were called, and those given as arguments."""
    found = [
        candidate
        for node in nodes
        for candidate in (
            *getattr(node.operation, "variables", ()),
            *tf.nest.flatten((node.arguments.args, node.arguments.kwargs)),
        )
        if isinstance(candidate, keras.Variable | tf.Variable)
    ]
    return distinct(found)


def used_inputs(inputs: Symbolic, outputs: object) -> Symbolic:
    """Returns `inputs`; if that is a dict, only the entries on which `outputs` depend."""
    if not isinstance(inputs, Mapping):
        return inputs
    used = set(map(id, walk(outputs)[1]))
    return {key: part for key, part in inputs.items() if used & set(map(id, symbolic(part)))}


def model_of(inputs: Symbolic, outputs: Symbolic, name: str | None = None) -> keras.Model:
    """Returns the Keras model from the `used_inputs` to `outputs`."""
    with warnings.catch_warnings():  # A column's name need not suit a layer.
        warnings.filterwarnings("ignore", "When providing `inputs` as a dict")
        return keras.Model(used_inputs(inputs, outputs), outputs, name=name)


def serving_spec(inputs: Symbolic, outputs: Symbolic) -> ServingSpec:
    """Returns the spec that serves `outputs`."""
    spec = keras_models.serving_spec(model_of(inputs, outputs))
    # A Keras model does not list the variables that were given straight to `keras.ops`.
    variables = distinct([*spec.variables, *variables_of(walk(outputs)[0])])
    return dataclasses.replace(spec, variables=variables)


def is_lookup(node: Node) -> bool:
    """Whether a call reads text or a table, which XLA cannot, and can run ahead of training."""
    reads_text = any(tensor.dtype == "string" for tensor in node.input_tensors)
    if not reads_text and not isinstance(node.operation, _LOOKUPS):
        return False
    widths = [tf.TensorShape(tensor.shape[1:]).num_elements() for tensor in node.outputs]
    if any(width is None or width > _MAX_LOOKUP_WIDTH for width in widths):
        return False
    return not variables_of(walk(node.outputs)[0])


def describe(layer: keras.Layer) -> State:
    """Returns a layer's class and plain options, or those of a model's layers, as JSON."""
    options, parts = {}, []
    if isinstance(layer, keras.Sequential | keras.Function):
        parts = layer.layers
    else:
        with contextlib.suppress(NotImplementedError):  # Custom layers need not have a config.
            options = layer.get_config()
    plain = {
        key: value
        for key, value in options.items()
        if isinstance(value, bool | int | str) and key not in ("name", "trainable", "seed")
    }
    layers = [describe(part) for part in parts]
    return {"class": type(layer).__name__, "options": plain, "layers": layers}


class Section(keras.Layer):
    """The part of a graph between `outputs` and its inputs or `stop` nodes.

    Attributes:
        sources: The symbolic tensors that it reads.
        layers: Its layers, from first to last.
    """

    def __init__(
        self, outputs: Sequence[keras.KerasTensor], stop: Callable[[Node], bool] = lambda _: False
    ) -> None:
        super().__init__(autocast=False, name="section")
        outputs = distinct(outputs)
        nodes, sources = walk(outputs, stop)
        function = keras.Function(sources, outputs)
        self.sources = tuple(sources)
        self._run, self._keys = function.call, tuple(map(id, outputs))
        own = {node.operation for node in nodes if isinstance(node.operation, keras.Layer)}
        self.layers = [operation for operation in function.operations if operation in own]
        self.built = True

    def call(self, inputs: Sequence[tf.Tensor], training: bool | None = None) -> list[tf.Tensor]:
        """Maps the values of `sources` to those of the outputs."""
        return self._run(list(inputs))

    def compute(
        self, values: Mapping[int, tf.Tensor], training: bool = False
    ) -> dict[int, tf.Tensor]:
        """Maps values to the outputs' values, both keyed by the `id` of their symbolic tensor."""
        outputs = self([values[id(source)] for source in self.sources], training=training)
        return dict(zip(self._keys, outputs, strict=True))


class Inference(Generic[T]):
    """Computes symbolic tensors from raw features, in inference mode.

    Args:
        inputs: The symbolic features.
        outputs: Symbolic tensors in any nesting. Other values pass through.
        traced: Whether to trace a graph, which pays off beyond a few calls.
    """

    def __init__(self, inputs: Symbolic, outputs: T, traced: bool = True) -> None:
        self._inputs, self._outputs = used_inputs(inputs, outputs), outputs
        self._tensors = distinct(symbolic(outputs))
        self._section = Section(self._tensors)
        self._run = jit(self._compute, xla=False, any_rows=True) if traced else self._compute

    def __call__(self, raw: Features) -> T:
        """Returns the outputs for `(rows, ...)` features."""
        values = self._run(conform(raw, self._inputs))
        return fill(self._outputs, bind(self._tensors, values))

    def _compute(self, columns: NestedTensors) -> list[tf.Tensor]:
        return list(self._section.compute(bind(self._inputs, columns)).values())


def bind(placeholders: Symbolic, values: NestedTensors) -> dict[int, tf.Tensor]:
    """Returns `values` keyed by the `id` of their symbolic tensors, which are nested alike."""
    return dict(zip(map(id, tf.nest.flatten(placeholders)), tf.nest.flatten(values), strict=True))


def fill(structure: T, values: Mapping[int, tf.Tensor]) -> T:
    """Returns `structure` with each symbolic tensor replaced by its value."""
    return tf.nest.map_structure(
        lambda leaf: values[id(leaf)] if keras.backend.is_keras_tensor(leaf) else leaf, structure
    )
