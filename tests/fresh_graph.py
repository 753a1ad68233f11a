"""Runs exports as TensorFlow Serving does: in a fresh graph and Session, by SignatureDef.

The `served` fixture starts this script once and calls its functions over a pipe.
"""

import functools
import pickle
import sys
import traceback

import numpy as np
import tensorflow as tf
from tensorflow_serving.apis import predict_pb2, prediction_log_pb2


@functools.lru_cache(maxsize=4)
def _load(version):
    session = tf.compat.v1.Session(graph=tf.Graph())
    with session.graph.as_default():
        meta_graph = tf.compat.v1.saved_model.load(session, ["serve"], version)
    assert b"_XlaMustCompile" not in meta_graph.SerializeToString()
    return session, meta_graph.signature_def


def _run(version, name, method, feeds):
    session, definitions = _load(version)
    assert name in definitions, f"no signature {name}"
    signature = definitions[name]
    assert signature.method_name == f"tensorflow/serving/{method}"
    assert set(feeds) == set(signature.inputs)
    return session.run(
        {key: tensor.name for key, tensor in signature.outputs.items()},
        {signature.inputs[key].name: value for key, value in feeds.items()},
    )


def _answer_predict(version, request):
    name = request.model_spec.signature_name
    for key, tensor in request.inputs.items():
        assert tensor.dtype == _load(version)[1][name].inputs[key].dtype
    feeds = {key: tf.make_ndarray(tensor) for key, tensor in request.inputs.items()}
    return _run(version, name, "predict", feeds)


def _answer_examples(version, name, method, examples):
    return _run(version, name, method, {"inputs": [e.SerializeToString() for e in examples]})


def _examples(rows):
    lists = {float: "float_list", int: "int64_list", bytes: "bytes_list"}
    for row in rows:
        example = tf.train.Example()
        for key, values in row.items():
            for value in values if isinstance(values, list) else [values]:
                value = value.encode() if isinstance(value, str) else value
                getattr(example.features.feature[key], lists[type(value)]).value.append(value)
        yield example


def signatures(version):
    """Signature name -> "inputs" and "outputs" -> name -> (dtype name, shape with None)."""

    def describe(tensors):
        return {
            key: (tf.as_dtype(info.dtype).name, tf.TensorShape(info.tensor_shape).as_list())
            for key, info in tensors.items()
        }

    return {
        name: {"inputs": describe(signature.inputs), "outputs": describe(signature.outputs)}
        for name, signature in _load(version)[1].items()
        if not name.startswith("__")
    }


def predict(version, columns, signature="serving_default"):
    """Outputs by name for a PredictRequest of `columns`, cast as the REST API casts them."""
    inputs = signatures(version)[signature]["inputs"]
    request = predict_pb2.PredictRequest()
    request.model_spec.signature_name = signature
    for key, column in columns.items():
        dtype = tf.as_dtype(inputs[key][0])
        values = np.asarray(column, dtype.as_numpy_dtype)
        request.inputs[key].CopyFrom(tf.make_tensor_proto(values, dtype))
    return _answer_predict(version, request)


def regress(version, rows):
    """The (batch,) values for rows given as dicts of Python floats, ints, strings or lists."""
    outputs = _answer_examples(version, "regress", "regress", _examples(rows))
    assert set(outputs) == {"outputs"}
    assert outputs["outputs"].dtype == "float32"
    return outputs["outputs"]


def classify(version, rows):
    """The (batch, C) classes and scores, for rows as `regress` takes them."""
    outputs = _answer_examples(version, "classify", "classify", _examples(rows))
    assert set(outputs) == {"classes", "scores"}
    assert outputs["scores"].dtype == "float32"
    return outputs["classes"], outputs["scores"]


def warm_up(version):
    """Replays the warm-up file, and returns the names of the signatures that it ran."""
    names = []
    for record in tf.data.TFRecordDataset(f"{version}/assets.extra/tf_serving_warmup_requests"):
        log = prediction_log_pb2.PredictionLog.FromString(record.numpy())
        kind = log.WhichOneof("log_type")
        request = getattr(log, kind).request
        names.append(request.model_spec.signature_name)
        if kind == "predict_log":
            _answer_predict(version, request)
        else:
            examples = request.input.example_list.examples
            _answer_examples(version, names[-1], kind.removesuffix("_log"), examples)
    return names


def main():
    sys.modules["tf_energy"] = None  # Any import of it fails.
    replies, sys.stdout = sys.stdout.buffer, sys.stderr
    while sys.stdin.buffer.peek(1):
        function, args, kwargs = pickle.load(sys.stdin.buffer)
        try:
            reply = globals()[function](*args, **kwargs), None
        except Exception:
            reply = None, traceback.format_exc()
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    main()
