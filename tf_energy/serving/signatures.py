"""Turns a `ServingSpec` into Predict, Classify and Regress signatures."""

import dataclasses
import logging
from collections.abc import Callable, Mapping
from typing import cast

import numpy as np
import tensorflow as tf

from tf_energy._checks import invalid
from tf_energy.serving.spec import NamedArrays, ServingSpec, Signature, Tensors

PREDICT = tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY
CLASSIFY = "classify"
REGRESS = "regress"
_LISTS = {tf.float32: "float_list", tf.int64: "int64_list", tf.string: "bytes_list"}
_MISSING = {tf.float32: np.nan, tf.int64: None, tf.string: ""}


@dataclasses.dataclass(frozen=True)
class TracedSignature:
    """A signature that is ready to be written and verified.

    Attributes:
        inputs: Input name to spec.
        function: The graph function, from a dict of inputs to a dict of outputs.
        example: Input name to a `(rows, ...)` tensor.
        answers: What the model itself gives in Python on `example`.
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
    request = spec.request(spec.example) if spec.request else cast(NamedArrays, spec.example)
    declared = {PREDICT: Signature(spec.inputs, spec.predict, request), **spec.signatures}
    traced = {name: _trace(name, signature) for name, signature in declared.items()}
    if spec.reference:
        eager, reference = traced[PREDICT].answers, spec.reference(spec.example)
        answers = {key: tf.cast(value, eager[key].dtype) for key, value in reference.items()}
        traced[PREDICT] = dataclasses.replace(traced[PREDICT], answers=eager | answers)
    if all(column.shape[1:].is_fully_defined() for column in spec.inputs.values()):
        traced |= _example_signatures(spec, traced[PREDICT])
    return traced


def agree(exported: tf.Tensor, answer: tf.Tensor) -> bool:
    """Whether two outputs are equal but for rounding."""
    if exported.shape != answer.shape:
        return False
    if not answer.dtype.is_floating:
        return np.array_equal(exported, answer)
    # Graph optimizations fuse and reorder sums, so rounding differs from the eager run.
    tolerance = 1e-4 if answer.dtype.size >= 4 else 3e-2
    got, wanted = (tensor.numpy().astype(np.float64) for tensor in (exported, answer))
    scale = np.abs(wanted).max(initial=1.0, where=np.isfinite(wanted))
    return np.allclose(got, wanted, rtol=0, atol=tolerance * scale, equal_nan=True)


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
        inputs,
        lambda columns: graph(*(columns[key] for key in inputs)),
        example,
        {key: tf.convert_to_tensor(answer) for key, answer in answers.items()},
    )


def _example_rows(example: NamedArrays, name: str, spec: tf.TensorSpec) -> tf.Tensor:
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
    serialized = {"inputs": serialize_examples(predict.example)}
    answers = predict.answers
    if any(rows.dtype == tf.float64 for rows in predict.example.values()):
        answers = spec.predict(_as_stored(predict.example))

    def signature(head: Callable[[Tensors], Tensors], method: str) -> TracedSignature:
        def function(request: Tensors) -> Tensors:
            columns = parse_examples(request["inputs"], predict.inputs, spec.missing)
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
    if signatures and not all(agree(answers[key], predict.answers[key]) for key in answers):
        logging.getLogger(__name__).warning(
            "A tf.Example holds float32, which is too coarse for one of the inputs %s, so %s "
            "will not answer as the model does. Send requests to Predict.",
            [name for name, rows in predict.example.items() if rows.dtype == tf.float64],
            " and ".join(signatures),
        )
    return signatures


def _is_one_float_a_row(outputs: Tensors) -> bool:
    first, *others = outputs.values()
    return not others and first.dtype.is_floating and first.shape[1:].num_elements() == 1


def parse_examples(
    serialized: tf.Tensor,
    inputs: Mapping[str, tf.TensorSpec],
    missing: Mapping[str, float | int | str | None],
) -> Tensors:
    """Returns a `(batch, ...)` column for each of `inputs` from `(batch,)` serialized examples."""
    features = {}
    for name, spec in inputs.items():
        shape, stored = spec.shape[1:], _stored_dtype(spec.dtype)
        value = missing.get(name, _MISSING[stored])
        default = None if value is None else np.full(shape, value, stored.as_numpy_dtype)
        features[name] = tf.io.FixedLenFeature(shape, stored, default)
    parsed = tf.io.parse_example(serialized, features)
    return {name: tf.cast(parsed[name], spec.dtype) for name, spec in inputs.items()}


def serialize_examples(columns: Tensors) -> tf.Tensor:
    """Returns `(rows,)` serialized examples, one for each row of the `(rows, ...)` columns."""
    examples = [tf.train.Example() for _ in next(iter(columns.values()))]
    for name, column in columns.items():
        stored = _stored_dtype(column.dtype)
        rows = tf.cast(column, stored).numpy().reshape(len(examples), -1).tolist()
        for example, row in zip(examples, rows, strict=True):
            getattr(example.features.feature[name], _LISTS[stored]).value.extend(row)
    return tf.constant([example.SerializeToString() for example in examples])


def _as_stored(columns: Tensors) -> Tensors:
    """Returns the columns rounded as a `tf.Example` rounds them: it holds no float64."""
    return {
        name: tf.cast(tf.cast(column, _stored_dtype(column.dtype)), column.dtype)
        for name, column in columns.items()
    }


def _stored_dtype(dtype: tf.DType) -> tf.DType:
    if dtype == tf.string:
        return tf.string
    return tf.float32 if dtype.is_floating else tf.int64
