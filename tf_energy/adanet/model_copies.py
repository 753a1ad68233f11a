"""Copies of a user's Keras model, to train without touching the original."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import keras

from tf_energy._losses import Link
from tf_energy.estimator import Head, graphs

_RESHAPING = (keras.layers.Flatten, keras.layers.Reshape, keras.layers.Identity)
_LINKS = {"sigmoid": Link.LOGIT, "softmax": Link.SOFTMAX}


def copy_layers(model: keras.Model, linear: Collection[Any] = ()) -> keras.Model:
    """Returns a model of the same structure with new weights, which may not be built yet.

    The copies of the layers and operations in `linear` lose their activation.
    """
    if not isinstance(model, keras.Sequential | keras.Function):
        return type(model).from_config(model.get_config())
    copied = keras.models.clone_model(model, clone_function=lambda own: _copy_layer(own, linear))
    if not model.trainable:
        copied.trainable = False
    return copied


def copy_weights(original: keras.Model, copied: keras.Model, trainable_too: bool) -> None:
    """Gives a built copy the weights that do not train, such as frozen layers' or else all."""
    if original.built:
        for source, target in zip(original.weights, copied.weights, strict=True):
            if source is not target and (trainable_too or not source.trainable):
                target.assign(source.numpy())


def final_activations(model: keras.Model) -> dict[str | None, tuple[Any, Link | None]]:
    """Returns the last call behind each output, and its link if it is a sigmoid or softmax.

    The key is the output's name, or `None` for a lone output.
    """
    found = _last_in(model)
    is_named = isinstance(model, keras.Function) and isinstance(model.output, Mapping)
    keys = sorted(model.output) if is_named else [None]
    names = [getattr(getattr(op, "activation", type(op)), "__name__", "").lower() for op in found]
    finals = zip(found, map(_LINKS.get, names), strict=True)
    return dict(zip(keys, finals, strict=True)) if len(keys) == len(found) else {}


def needless_activations(model: keras.Model, head: Head) -> list[Any]:
    """Returns the sigmoids and softmaxes to leave out. If undone, saturated ones never train."""
    finals = final_activations(model)
    nodes = graphs.walk(getattr(model, "outputs", None))[0]
    read = [t for n in nodes if not isinstance(n.operation, _RESHAPING) for t in n.input_tensors]
    return [
        operation
        for output, (operation, link) in finals.items()
        if link
        and "logits" not in finals
        and {own.classes is not None for own in head.readers(output)} == {True}
        and not isinstance(operation, keras.layers.RNN)
        and all(_behind(tensor) is not operation for tensor in read)
    ]


def _last_in(operation: Any) -> list[Any]:
    if isinstance(operation, keras.Sequential):
        layers = [layer for layer in operation.layers if not isinstance(layer, _RESHAPING)]
        return _last_in(layers[-1]) if layers else []
    if isinstance(operation, keras.Function):
        return [_behind(output) for output in operation.outputs]
    return [operation]


def _behind(tensor: keras.KerasTensor) -> Any:
    node = graphs.node_of(tensor)
    if isinstance(node.operation, _RESHAPING):
        return _behind(node.input_tensors[0])
    found = dict(zip(map(id, node.outputs), _last_in(node.operation), strict=False))
    return found.get(id(tensor), node.operation)


def _copy_layer(layer: Any, linear: Collection[Any]) -> Any:
    if isinstance(layer, keras.Model):
        return copy_layers(layer, linear)
    if layer in linear:
        if not hasattr(layer, "activation"):
            return keras.layers.Activation("linear", name=layer.name)
        if "activation" in (config := layer.get_config()):
            return type(layer).from_config(config | {"activation": "linear"})
    # These hold what `adapt` found, or a Python function, and never train. So they are shared.
    layers = keras.layers
    fixed = layers.Lambda | layers.Normalization | layers.Discretization | layers.TextVectorization
    if isinstance(layer, fixed | layers.StringLookup | layers.IntegerLookup):
        return layer
    return type(layer).from_config(layer.get_config())
