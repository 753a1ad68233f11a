"""Copies of a user's Keras model, to train without touching the original."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import keras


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
