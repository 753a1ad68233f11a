"""All that we use of TensorFlow and Keras beyond their public interfaces.

A new release of either may break what is here, and should break nothing else.
"""

from __future__ import annotations

import copy
import inspect
import re
import sys
import threading
import traceback
import weakref
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, TypeAlias

import keras
import tensorflow as tf
from tensorflow.core.framework import attr_value_pb2, function_pb2, tensor_pb2
from tensorflow.python.eager import context, record
from tensorflow.python.eager.polymorphic_function.atomic_function import AtomicFunction
from tensorflow.python.framework import ops

if TYPE_CHECKING:
    from keras.src.ops.node import Node as KerasNode
    from tensorflow.python.feature_column import feature_column_v2_types

ConcreteFunction: TypeAlias = tf.types.experimental.ConcreteFunction
FunctionType: TypeAlias = tf.types.experimental.FunctionType
FunctionDef: TypeAlias = function_pb2.FunctionDef
AttrValue: TypeAlias = attr_value_pb2.AttrValue
# A function as TensorFlow's runtime holds it. `call_flat` takes its arguments, then its captures.
RuntimeFunction: TypeAlias = AtomicFunction
# One call of a Keras layer or operation on symbolic tensors.
Node: TypeAlias = "KerasNode"
# What the functions of `tf.feature_column` return.
FeatureColumn: TypeAlias = "feature_column_v2_types.FeatureColumn"

# How TensorFlow identifies `DeviceCompiler<xla::LocalExecutable, xla::LocalClient>`, the class of
# its store of executables: its `Hash64` of the mangled name.
_DEVICE_COMPILER = 0x6B406BD7CBE180FF
_NEVER_ENDS_ITS_INPUT = re.compile(
    r"_(Parallel|Padded|Flat)?"
    r"(Batch|Filter|Interleave|Map|Options|Prefetch|Rebatch|Shard|Shuffle|Skip|Unbatch)Dataset"
)


def under_xla() -> bool:
    """Returns whether the function being traced is, or is part of, one that XLA compiles."""
    return tf.__internal__.get_enclosing_xla_context() is not None


def is_recording() -> bool:
    """Returns whether a gradient tape is open."""
    return record.could_possibly_record()


def has_started() -> bool:
    """Returns whether TensorFlow has run anything, and so has started its threads."""
    current = context.context_safe()
    return current is not None and current._initialized


def global_seed() -> int | None:
    """Returns the seed that `keras.utils.set_random_seed` or `tf.random.set_seed` was given."""
    return context.global_seed()


def own_custom_gradients() -> None:
    """Makes the graph that is being traced the owner of its custom gradients.

    Each `tf.custom_gradient` leaves a closure in a global registry, and with it the graph and
    often the model. Afterwards the registry only refers to them, so they can be freed.
    """
    graph = ops.get_default_graph()
    # Control flow belongs to this graph. A function that it calls may outlive it.
    bodies = [f.definition for f in graph._functions.values() if not f.name.startswith(b"__")]
    nodes = [op.node_def for op in graph.get_operations() if op.type == "IdentityN"]
    nodes += [node for body in bodies for node in body.node_def if node.op == "IdentityN"]
    graph.custom_gradients = []
    # Reading an absent attribute would add an empty one, which TensorFlow then cannot parse.
    for node in (node for node in nodes if "_gradient_op_type" in node.attr):
        entry = ops._gradient_registry._registry.get(node.attr["_gradient_op_type"].s.decode())
        if entry and type(entry["type"]) not in weakref.ProxyTypes:
            graph.custom_gradients.append(entry["type"])
            entry["type"] = weakref.proxy(entry["type"])


def definitions(concrete: ConcreteFunction) -> list[FunctionDef]:
    """Returns the definition of a function, and then of each that it calls."""
    found = {concrete.inference_fn.name: concrete.inference_fn}
    for each in (pending := [concrete.inference_fn]):
        pending += [found.setdefault(f.name, f) for f in each.children if f.name not in found]
    return [each.definition for each in found.values()]


def from_definitions(functions: Sequence[FunctionDef], signature: FunctionType) -> RuntimeFunction:
    """Registers what `definitions` gave under new names, with no graph, variable or traceback.

    XLA copies the Python traceback of each operation that it compiles, and TensorFlow never frees
    those copies. They take some 12 KB an operation, several times as much as the executable.
    """
    names = {each.signature.name: f"{each.signature.name}_{ops.uid()}" for each in functions}
    runtime = context.context()
    for function in map(copy.deepcopy, functions):
        function.signature.name = names[function.signature.name]
        for node in function.node_def:
            node.op = names.get(node.op, node.op)
            for called in (f for each in node.attr.values() for f in (each.func, *each.list.func)):
                if called.name in names:
                    called.name = names[called.name]
        runtime.add_function_def(function)
    first, *others = names.values()
    # Each is unregistered when its object is freed.
    children = [AtomicFunction(name, runtime, None) for name in others]
    return AtomicFunction(first, runtime, signature, children)


def variables_by_handle(concrete: ConcreteFunction) -> dict[int, tf.Variable]:
    """Returns a function's variables by the `id` of the tensors through which it captures them."""
    return {
        id(part.handle): getattr(part.handle, "_distributed_container", lambda whole=part: whole)()
        for variable in concrete.variables
        for part in getattr(variable, "_values", [variable])
    }


def operations(concrete: ConcreteFunction) -> list[str]:
    """Returns the type of each operation in a function and in those that it calls."""
    return [node.op for each in definitions(concrete) for node in each.node_def]


def free_executables() -> bool:
    """Frees all that XLA has compiled for the CPU. What is called again is compiled again.

    TensorFlow keeps executables in one resource of the device until the process ends, and does
    not guard one that is running. So this does nothing, and returns False, while another thread
    is inside TensorFlow.
    """
    proto = tensor_pb2.TensorProto(dtype=tf.resource.as_datatype_enum)
    with tf.init_scope(), tf.device("CPU:0"):
        device = tf.constant(0).device
        proto.resource_handle_val.add(
            device=device,
            container="localhost",
            name="xla_device_compiler",
            hash_code=_DEVICE_COMPILER,
        )
        handle = tf.raw_ops.ParseTensor(serialized=proto.SerializeToString(), out_type=tf.resource)
        for thread, top in sys._current_frames().items():
            modules = (each.f_globals.get("__name__", "") for each, _ in traceback.walk_stack(top))
            if thread != threading.get_ident() and any(
                module.startswith(("tensorflow.", "keras.")) for module in modules
            ):
                return False
        tf.raw_ops.DestroyResourceOp(resource=handle, ignore_lookup_error=True)
    return True


def is_endless(dataset: tf.data.Dataset) -> bool:
    """Returns whether a dataset is known never to end."""
    # TensorFlow loses count after a filter and the like, so look at what feeds it.
    while dataset.cardinality() == tf.data.UNKNOWN_CARDINALITY:
        if not _NEVER_ENDS_ITS_INPUT.fullmatch(type(dataset).__name__):
            return False
        (dataset,) = dataset._inputs()
    return bool(dataset.cardinality() == tf.data.INFINITE_CARDINALITY)


def schedule_of(
    optimizer: keras.optimizers.Optimizer,
) -> keras.optimizers.schedules.LearningRateSchedule | None:
    """Returns the optimizer's learning-rate schedule, if it has one."""
    rate = optimizer._learning_rate
    return rate if isinstance(rate, keras.optimizers.schedules.LearningRateSchedule) else None


def has_decay_exclusions(optimizer: keras.optimizers.Optimizer) -> bool:
    """Returns whether `exclude_from_weight_decay` was used, which a config does not show."""
    names = ("_exclude_from_weight_decay", "_exclude_from_weight_decay_pattern")
    return any(getattr(optimizer, name, None) for name in names)


def first_epoch(model: keras.Model) -> int | None:
    """Returns the epoch from which `BackupAndRestore` wants a fit to go on."""
    return model._initial_epoch


def node_of(tensor: keras.KerasTensor) -> Node:
    """Returns the call that made `tensor`."""
    operation, index, _ = tensor._keras_history
    return operation._inbound_nodes[index]


def in_order(model: keras.Model) -> list[Node]:
    """Returns the calls in a model's graph, inputs first."""
    by_depth = keras.Function(model.inputs, model.outputs)._nodes_by_depth
    return [node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth]]


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    """Returns the layers that a layer holds directly."""
    return layer._flatten_layers(include_self=False, recursive=False)


def follow_mode(nodes: Iterable[Node]) -> None:
    """Makes layers that were called with `training=None` follow the mode of the whole model."""
    for node in nodes:
        if node.arguments.kwargs.get("training", False) is None:
            del node.arguments.kwargs["training"]


def forget_calls(sources: Iterable[keras.KerasTensor], kept: Iterable[Node]) -> None:
    """Unlinks all but the `kept` calls from `sources`, so that their layers can be freed."""
    kept = set(kept)
    for operation in {node.operation for node in (*kept, *map(node_of, sources))}:
        operation._outbound_nodes[:] = [node for node in operation._outbound_nodes if node in kept]


def moving_averages(weights: Sequence[object]) -> list[object] | None:
    """For a constraint: the averages of some weights, if the optimizer that called it keeps any.

    Keras averages the weights as they are before their constraints, and has no hook for this or
    for the callbacks that put the averages in their place. Nor is a constraint told who calls it,
    so the optimizer is looked up in the stack. A weight that it does not average stands for itself.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        caller = frame.f_locals.get("self") if frame.f_code.co_name == "apply" else None
        if isinstance(caller, keras.optimizers.Optimizer):
            if not caller.use_ema:
                return None
            pairs = zip(
                caller._trainable_variables, caller._model_variables_moving_average, strict=True
            )
            averages = {id(weight): average for weight, average in pairs if average is not None}
            return [averages.get(id(weight), weight) for weight in weights]
    return None
