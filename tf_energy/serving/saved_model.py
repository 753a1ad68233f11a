"""Writes signatures as a SavedModel that a stock TensorFlow Serving can run."""

import importlib.util
import keyword
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import keras
import tensorflow as tf
from tensorflow.core.framework import function_pb2, graph_pb2
from tensorflow.core.protobuf import meta_graph_pb2, saved_model_pb2

from tf_energy.serving.signatures import TracedSignature, agree
from tf_energy.serving.spec import Resource, Tensors, Variable

_PYTHON_OPS = {"EagerPyFunc", "PyFunc", "PyFuncStateless"}


def write(
    folder: Path,
    signatures: Mapping[str, TracedSignature],
    variables: Sequence[Variable],
    resources: Sequence[Resource],
) -> None:
    """Writes the signatures, with the variables and lookup tables that they read."""
    root = tf.Module()
    # A server restores only bare variables: one saved through its Keras wrapper stays unset.
    root.weights = [v.value if isinstance(v, keras.Variable) else v for v in variables]
    root.resources = list(resources)
    functions = {name: _flat_function(signature) for name, signature in signatures.items()}
    tf.saved_model.save(root, str(folder), functions)

    # tf.saved_model.save offers neither free input names nor method names, so set them after.
    path = folder / "saved_model.pb"
    saved = saved_model_pb2.SavedModel.FromString(path.read_bytes())
    (meta_graph,) = saved.meta_graphs
    for name, signature in signatures.items():
        meta_graph.signature_def[name].method_name = signature.method
        _restore_input_names(meta_graph, name, argument_names(signature.inputs))
    _prepare_for_server(meta_graph.graph_def)
    _forget_unsaved_gradients(meta_graph.graph_def.library)
    path.write_bytes(saved.SerializeToString(deterministic=True))
    (folder / "fingerprint.pb").unlink(missing_ok=True)  # Optional, and now out of date.


def verify(folder: Path, signatures: Mapping[str, TracedSignature]) -> None:
    """Reloads `folder` and raises unless each signature gives the model's own answers."""
    loaded = tf.saved_model.load(str(folder))
    for name, signature in signatures.items():
        arguments = argument_names(signature.inputs)
        feeds = {arguments[key]: rows for key, rows in signature.example.items()}
        outputs = loaded.signatures[name](**feeds)
        for key, answer in signature.answers.items():
            if not agree(outputs[key], answer):
                raise ValueError(
                    f"The export was not published: output {key!r} of signature {name!r} is\n"
                    f"{outputs[key]}\nwhere the model gives\n{answer}"
                )


def write_warm_up(assets: Path, signatures: Mapping[str, TracedSignature]) -> None:
    """Writes a request for each signature, if the `serving` extra is installed.

    Each has one row: a batching server refuses a version whose warm-up exceeds its batch size.
    """
    if importlib.util.find_spec("tensorflow_serving") is None:
        return
    from tensorflow_serving.apis import prediction_log_pb2

    with tf.io.TFRecordWriter(str(assets / "tf_serving_warmup_requests")) as writer:
        for name, signature in signatures.items():
            log = prediction_log_pb2.PredictionLog()
            if signature.method == tf.saved_model.PREDICT_METHOD_NAME:
                request = log.predict_log.request
                for key, rows in signature.example.items():
                    request.inputs[key].CopyFrom(tf.make_tensor_proto(rows[:1].numpy(), rows.dtype))
            else:
                classifies = signature.method == tf.saved_model.CLASSIFY_METHOD_NAME
                request = (log.classify_log if classifies else log.regress_log).request
                serialized = signature.example["inputs"][0].numpy()
                request.input.example_list.examples.add().ParseFromString(serialized)
            request.model_spec.signature_name = name
            writer.write(log.SerializeToString())


def argument_names(names: Iterable[str]) -> dict[str, str]:
    """Maps each input name to one that is valid, and distinct, in both Python and a graph."""
    arguments = {}
    taken = {"self", *(word.lower() for word in keyword.kwlist)}
    for name in names:
        argument = re.sub(r"\W", "_", name, flags=re.ASCII)
        if not argument[:1].isalpha():
            argument = f"tensor_{argument}"
        while argument.lower() in taken:  # Graphs ignore case.
            argument += "_"
        taken.add(argument.lower())
        arguments[name] = argument
    return arguments


def _flat_function(signature: TracedSignature) -> tf.types.experimental.ConcreteFunction:
    arguments = argument_names(signature.inputs)
    ranks = {spec.shape.rank or 1 for spec in signature.inputs.values()}

    def serve(*columns: tf.Tensor) -> Tensors:
        # A server checks no shapes, and clients send a scalar a row as [B] or as [B, 1].
        batch = tf.concat([tf.shape(columns[0]), [1]], 0)[:1]
        # Through one axis more: the graph optimizer drops a reshape to the declared shape.
        longer = {rank: tf.concat([batch, [1] * rank], 0) for rank in ranks}
        shaped = [
            tf.squeeze(tf.reshape(column, longer[column.shape.rank]), -1)
            if column.shape[1:].num_elements() == 1
            else column
            for column in columns
        ]
        return signature.function(dict(zip(arguments, shaped, strict=True)))

    specs = [tf.TensorSpec.from_spec(signature.inputs[key], arg) for key, arg in arguments.items()]
    return tf.function(serve, autograph=False).get_concrete_function(*specs)


def _restore_input_names(
    meta_graph: meta_graph_pb2.MetaGraphDef, signature: str, arguments: Mapping[str, str]
) -> None:
    """Renames the inputs both for a server and for `tf.saved_model.load`."""
    inputs = meta_graph.signature_def[signature].inputs
    tensors = {name: inputs[argument].SerializeToString() for name, argument in arguments.items()}
    inputs.clear()
    for name, tensor in tensors.items():
        inputs[name].ParseFromString(tensor)

    nodes = meta_graph.object_graph_def.nodes
    node = nodes[0]
    for step in ("signatures", signature):
        node = next(nodes[child.node_id] for child in node.children if child.local_name == step)
    names = {argument: name for name, argument in arguments.items()}
    keywords = node.bare_concrete_function.argument_keywords
    keywords[:] = [names[argument] for argument in keywords]


def _prepare_for_server(graph: graph_pb2.GraphDef) -> None:
    """The stock server has neither XLA nor Python: drops the first, and refuses the second."""
    functions = graph.library.function
    nodes = [*graph.node, *(node for function in functions for node in function.node_def)]
    for item in (*functions, *nodes):
        if "_XlaMustCompile" in item.attr:
            del item.attr["_XlaMustCompile"]
    if any(node.op in _PYTHON_OPS for node in nodes):
        raise ValueError(
            "`model` of export must consist of TensorFlow ops; got one that calls tf.py_function "
            "or tf.numpy_function, which a server cannot run."
        )


def _forget_unsaved_gradients(library: function_pb2.FunctionDefLibrary) -> None:
    """TensorFlow saves no custom gradient inside another, and would warn of it in every load."""
    saved = {gradient.registered_op_type for gradient in library.registered_gradients}
    for node in (node for function in library.function for node in function.node_def):
        mark = node.attr["_gradient_op_type"].s.decode() if "_gradient_op_type" in node.attr else ""
        if mark.startswith("CustomGradient") and mark not in saved:
            del node.attr["_gradient_op_type"]
