"""Turns a `ServingSpec` into Predict, Classify and Regress signatures."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tf_energy._checks import invalid
from tf_energy.serving import tf_examples
from tf_energy.serving.spec import ServingSpec, Signature, Tensors

PREDICT = tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY
CLASSIFY = "classify"
REGRESS = "regress"


@dataclasses.dataclass(frozen=True)
class TracedSignature:
    """A signature that is ready to be written and verified.

    Attributes:
        inputs: Input name to spec.
        function: The graph function, from a dict of inputs to a dict of outputs.
        example: Input name to a `(rows, ...)` tensor.
        answers: What the model itself, run eagerly, gives on `example`.
        method: The TensorFlow Serving API that the signature is for.
    """

    inputs: Mapping[str, tf.TensorSpec]
    function: Callable[[Tensors], Tensors]
    example: Tensors
    answers: Tensors
    method: str = tf.saved_model.PREDICT_METHOD_NAME


def signatures_of(spec: ServingSpec) -> dict[str, TracedSignature]:
    """Returns every signature of `spec`, by name."""
    if reserved := {PREDICT, CLASSIFY, REGRESS} & set(spec.signatures):
        raise invalid("signatures", "ServingSpec", "free of the standard names", sorted(reserved))
    declared = {PREDICT: Signature(spec.inputs, spec.predict, spec.example), **spec.signatures}
    traced = {name: _trace(name, signature) for name, signature in declared.items()}
    if all(column.shape[1:].is_fully_defined() for column in spec.inputs.values()):
        traced |= _example_signatures(spec, traced[PREDICT])
    return traced


def _trace(name: str, signature: Signature) -> TracedSignature:
    # Unnamed specs keep users' text out of the graph's node names.
    inputs = {key: tf.TensorSpec(spec.shape, spec.dtype) for key, spec in signature.inputs.items()}
    example = {key: _example_rows(signature.example, key, spec) for key, spec in inputs.items()}
    try:
        answers = signature.function(dict(example))
    except tf.errors.OpError as error:
        raise ValueError(
            f"The model fails on the example rows of signature {name!r}. Pass rows that it "
            f"accepts: export(model, base_dir, example=...). {error.message}"
        ) from error

    def model(*columns: tf.Tensor) -> Tensors:
        return signature.function(dict(zip(inputs, columns, strict=True)))

    graph = tf.function(model, autograph=False).get_concrete_function(*inputs.values())
    for key, tensor in (*inputs.items(), *graph.structured_outputs.items()):
        if tensor.shape.rank is not None and tensor.shape.as_list()[:1] != [None]:
            raise ValueError(
                f"{key!r} of signature {name!r} must have an open batch axis first; "
                f"got shape {tensor.shape}."
            )
    return TracedSignature(
        inputs, lambda columns: graph(*(columns[key] for key in inputs)), example, answers
    )


def _example_rows(example: Mapping[str, Any], name: str, spec: tf.TensorSpec) -> tf.Tensor:
    if name not in example:
        raise invalid("example", "export", f"a mapping with the input {name!r}", list(example))
    rows = np.asarray(example[name], spec.dtype.as_numpy_dtype)
    if spec.shape.rank == 1 and rows.shape[1:] == (1,):
        rows = rows[:, 0]
    if not rows.size or not spec.shape[1:].is_compatible_with(rows.shape[1:]):
        raise invalid("example", "export", f"rows of shape {spec.shape} for {name!r}", rows.shape)
    return tf.constant(rows, spec.dtype)


def _example_signatures(spec: ServingSpec, predict: TracedSignature) -> dict[str, TracedSignature]:
    """Classify and Regress, where the outputs allow them."""
    serialized = {"inputs": tf_examples.serialize(predict.example)}
    answers = spec.predict(tf_examples.as_stored(predict.example))

    def signature(head: Callable[[Tensors], Tensors], method: str) -> TracedSignature:
        def function(request: Tensors) -> Tensors:
            columns = tf_examples.parse(request["inputs"], predict.inputs, spec.missing)
            return head(predict.function(columns))

        inputs = {"inputs": tf.TensorSpec([None], tf.string)}
        return TracedSignature(inputs, function, serialized, head(answers), method)

    def regress(outputs: Tensors) -> Tensors:
        values = spec.regress(outputs) if spec.regress else next(iter(outputs.values()))
        return {"outputs": tf.reshape(tf.cast(values, tf.float32), [-1])}

    def classify(outputs: Tensors) -> Tensors:
        assert spec.classify is not None
        scores = tf.cast(spec.classify(outputs), tf.float32)
        labels = range(scores.shape[1]) if spec.classes is None else spec.classes
        classes = tf.tile([[str(label) for label in labels]], [tf.shape(scores)[0], 1])
        return {"classes": classes, "scores": tf.ensure_shape(scores, classes.shape)}

    signatures = {}
    if spec.regress or _is_one_float_a_row(answers):
        signatures[REGRESS] = signature(regress, tf.saved_model.REGRESS_METHOD_NAME)
    if spec.classify:
        signatures[CLASSIFY] = signature(classify, tf.saved_model.CLASSIFY_METHOD_NAME)
    return signatures


def _is_one_float_a_row(outputs: Tensors) -> bool:
    first, *others = outputs.values()
    return not others and first.dtype.is_floating and first.shape[1:].num_elements() == 1
