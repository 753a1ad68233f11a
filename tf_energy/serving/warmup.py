"""Requests that TensorFlow Serving replays before it puts a version into service."""

import importlib.util
from collections.abc import Mapping
from pathlib import Path

import tensorflow as tf

from tf_energy.serving.signatures import TracedSignature


def write(assets: Path, signatures: Mapping[str, TracedSignature]) -> None:
    """Writes one request for each signature, if the `serving` extra is installed."""
    if importlib.util.find_spec("tensorflow_serving") is None:
        return
    from tensorflow_serving.apis import prediction_log_pb2

    with tf.io.TFRecordWriter(str(assets / "tf_serving_warmup_requests")) as writer:
        for name, signature in signatures.items():
            log = prediction_log_pb2.PredictionLog()
            if signature.method == tf.saved_model.PREDICT_METHOD_NAME:
                request = log.predict_log.request
                for key, rows in signature.example.items():
                    request.inputs[key].CopyFrom(tf.make_tensor_proto(rows.numpy(), rows.dtype))
            else:
                classifies = signature.method == tf.saved_model.CLASSIFY_METHOD_NAME
                request = (log.classify_log if classifies else log.regress_log).request
                for serialized in signature.example["inputs"].numpy():
                    request.input.example_list.examples.add().ParseFromString(serialized)
            request.model_spec.signature_name = name
            writer.write(log.SerializeToString())
