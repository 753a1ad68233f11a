"""Copies of a user's Keras model, to train without touching the original."""

from __future__ import annotations

from typing import Any

import keras

from tf_energy.estimator import graphs


def copy_layers(model: keras.Model) -> keras.Model:
    """Returns a model of the same structure with new weights, which may not be built yet."""
    if not isinstance(model, keras.Sequential | keras.Function):
        return type(model).from_config(model.get_config())
    copied = keras.models.clone_model(model, clone_function=_copy_layer)
    if not model.trainable:
        copied.trainable = False
    return copied


def copy_weights(original: keras.Model, copied: keras.Model, trainable_too: bool) -> None:
    """Gives a built copy the weights that do not train, such as frozen layers' or else all."""
    if original.built:
        for source, target in zip(original.weights, copied.weights, strict=True):
            if source is not target and (trainable_too or not source.trainable):
                target.assign(source.numpy())


def final_activation(output: keras.KerasTensor | None) -> str | None:
    """Returns the name of the activation that made a symbolic output, if it is known."""
    if output is None:
        return None
    node = graphs.node_of(output)
    operation = node.operation
    if inner := getattr(operation, "outputs", None):
        return final_activation(inner[[id(own) for own in node.outputs].index(id(output))])
    activation = getattr(operation, "activation", type(operation))
    return getattr(activation, "__name__", "").lower()


def _copy_layer(layer: Any) -> Any:
    if isinstance(layer, keras.Model):
        return copy_layers(layer)
    # These hold what `adapt` found, or a Python function, and never train. So they are shared.
    layers = keras.layers
    fixed = layers.Lambda | layers.Normalization | layers.Discretization | layers.TextVectorization
    if isinstance(layer, fixed | layers.StringLookup | layers.IntegerLookup):
        return layer
    return type(layer).from_config(layer.get_config())
