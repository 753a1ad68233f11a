"""The `ServingSpec` of a Keras model that does not supply its own."""

from collections.abc import Callable, Iterator, Mapping

import keras
import numpy as np
import tensorflow as tf

from tf_energy import _logits
from tf_energy.serving.spec import Servable, ServingSpec, Tensors

_EXAMPLE_ROWS = 4
_EXAMPLE_LENGTH = 16  # Of any further open axis.


def serving_spec(model: keras.Model) -> ServingSpec:
    """Describes a functional or Sequential model, with inputs named as its `keras.Input`s."""
    if not getattr(model, "inputs", None):
        raise ValueError(
            f"`model` of export must have known inputs; got {model.name!r}, which has none. "
            "Wrap it: inputs = keras.Input(...); keras.Model(inputs, model(inputs))."
        )
    structure = model.inputs[0] if isinstance(model, keras.Sequential) else model.input
    placeholders = _by_name(structure, [tensor.name for tensor in model.inputs])
    inputs = {name: _input_spec(tensor) for name, tensor in placeholders.items()}
    parts = list(_parts(model, set()))

    def predict(columns: Tensors) -> Tensors:
        arguments = [
            tf.reshape(columns[name], [-1, 1]) if tensor.shape[1:] == (1,) else columns[name]
            for name, tensor in placeholders.items()
        ]
        outputs = model(keras.tree.pack_sequence_as(structure, arguments), training=False)
        count = len(keras.tree.flatten(outputs))
        return _by_name(outputs, ["output"] if count == 1 else getattr(model, "output_names", []))

    def check() -> None:
        for part in (part for part in parts if isinstance(part, Servable)):
            if not hasattr(part, "export_audit") and (nested_check := part.serving_spec().check):
                nested_check()

    # A layer's `export_audit(model)` checks the whole model, and returns files to publish. It
    # stands for the layer's own check, and equal ones run once.
    layers = [part for part in parts if isinstance(part, keras.Layer)]
    audits = dict.fromkeys(layer.export_audit for layer in layers if hasattr(layer, "export_audit"))
    lookup_tables = tf.saved_model.experimental.TrackableResource
    return ServingSpec(
        inputs=inputs,
        predict=predict,
        variables=[*model.variables, *(part for part in parts if isinstance(part, tf.Variable))],
        example={name: _made_up_rows(inputs[name], seed) for seed, name in enumerate(inputs)},
        check=check,
        resources=[part for part in parts if isinstance(part, lookup_tables)],
        assets={name: text for audit in audits for name, text in audit(model).items()},
    )


def class_scores(model: keras.Model, spec: ServingSpec) -> Callable[[Tensors], tf.Tensor] | None:
    """Returns outputs -> `(batch, classes)` probabilities, if the loss makes it a classifier."""
    loss = _logits.cross_entropy(getattr(model, "loss", None))
    shapes = [tensor.shape for tensor in getattr(model, "outputs", None) or []]
    if loss is None or len(shapes) > 1 or any(len(shape) > 2 for shape in shapes):
        return None
    is_bounded = all(tf.nest.flatten(_logits.bounded_outputs(model, spec.predict, spec.inputs)))

    def scores(outputs: Tensors) -> tf.Tensor:
        positive = _logits.probabilities(next(iter(outputs.values())), loss, is_bounded)
        if positive.shape[1:].num_elements() != 1:  # One score a class or label.
            return positive
        positive = tf.reshape(positive, [-1, 1])
        return tf.concat([1 - positive, positive], axis=1)

    return scores


def _by_name(structure: object, names: list[str]) -> dict[str, tf.Tensor | keras.KerasTensor]:
    """Flattens inputs or outputs in Keras' order, named by dict key, else `names`, else place."""
    tensors = keras.tree.flatten(structure)
    if isinstance(structure, Mapping):
        names = ["/".join(map(str, path)) for path, _ in keras.tree.flatten_with_path(structure)]
    if len(set(names)) != len(tensors):
        names = [f"output_{index}" for index in range(len(tensors))]
    return dict(zip(names, tensors, strict=True))


def _input_spec(tensor: keras.KerasTensor) -> tf.TensorSpec:
    row_shape = () if tensor.shape[1:] == (1,) else tensor.shape[1:]
    return tf.TensorSpec((None, *row_shape), tensor.dtype)


def _made_up_rows(spec: tf.TensorSpec, seed: int) -> np.ndarray:
    shape = (_EXAMPLE_ROWS, *(size or _EXAMPLE_LENGTH for size in spec.shape[1:]))
    if spec.dtype.is_floating:
        return np.random.default_rng(seed).uniform(size=shape)
    return np.full(shape, "" if spec.dtype == tf.string else 0)


def _parts(value: object, seen: set[int]) -> Iterator[object]:
    """Yields all that a model holds, at any depth. Keras lists no lookup tables itself."""
    if id(value) in seen:
        return
    seen.add(id(value))
    yield value
    if isinstance(value, keras.Layer | tf.Module):
        value = vars(value)
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for child in value:
            yield from _parts(child, seen)
