"""A trained RBM inside a Keras model."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, NotRequired, Self, TypedDict

import keras
import tensorflow as tf

from tf_energy._checks import check_choice, invalid, stored_arguments
from tf_energy.rbm import files
from tf_energy.rbm.alphabets import Labels
from tf_energy.rbm.layers import Layer, Potts
from tf_energy.rbm.model import RBM, check_model

FORMAT_VERSION = 1
_STORED = "a stored KerasLayer"


class _LayerConfig(TypedDict):
    unit: str
    shape: list[int]
    alphabet: NotRequired[str]
    site_numbers: NotRequired[list[int] | None]


@keras.saving.register_keras_serializable(package="tf_energy")
class KerasLayer(keras.layers.Layer):
    """Gives the hidden means or the free energy of an RBM, whose parameters it copies.

    Inputs are `(batch, *visible.shape)`, or for a Potts layer also codes `(batch, *sites)`. A code
    that is no colour makes its row NaN.

    >>> import keras
    >>> from tf_energy import rbm
    >>> layer = rbm.KerasLayer(rbm.BinaryRBM(6, 2))
    >>> keras.Sequential([keras.Input((6,)), layer]).output_shape
    (None, 2)

    Args:
        model: The model.
        output: "hidden_mean", `(batch, *hidden.shape)`, or "free_energy", `(batch, 1)`.
        trainable: Whether `fit` may fine-tune the copy.
        **kwargs: Those of any layer. The dtype is by default that of the model.
    """

    def __init__(
        self, model: RBM, output: str = "hidden_mean", *, trainable: bool = False, **kwargs: Any
    ) -> None:
        check_model(model, "KerasLayer")
        check_choice("output", "KerasLayer", output, ("hidden_mean", "free_energy"))
        super().__init__(trainable=trainable, **{"dtype": model.dtype.name, **kwargs})
        self._result, self._view = output, model.structure().view
        # The hidden means do not depend on the visible layer's parameters, which come first.
        unused = len(model.visible.leaves()) if output == "hidden_mean" else 0
        for index, leaf in enumerate(model.leaves()):
            weight = self.add_weight(
                name=f"parameter_{index}",
                shape=tuple(leaf.shape),
                initializer="zeros",
                trainable=index >= unused and getattr(leaf, "trainable", True),
                constraint=getattr(leaf, "constraint", None),
                autocast=False,
            )
            weight.assign(tf.cast(leaf, weight.dtype))
            setattr(self, weight.name, weight)
        self._count = len(model.leaves())
        # Half precision would ruin the hidden units' arithmetic.
        self.autocast, self.built = False, True

    def to_rbm(self) -> RBM:
        """Returns a new model with the present parameters."""
        return self._model().copy()

    @tf.autograph.experimental.do_not_convert
    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        model = self._model()
        if self._takes_codes(inputs.shape):
            codes = tf.cast(inputs, model.dtype)[..., None]
            matches = codes == tf.range(model.visible.shape[-1], dtype=model.dtype)
            known = tf.reduce_any(matches, -1, keepdims=True)
            inputs = tf.where(known, tf.cast(matches, model.dtype), math.nan)
        if self._result == "free_energy":
            return tf.cast(model.free_energy(inputs)[:, None], self.compute_dtype)
        return tf.cast(model.mean_h_from_v(inputs), self.compute_dtype)

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        self._takes_codes(input_shape)
        shape = (1,) if self._result == "free_energy" else self._model().hidden.shape
        return (input_shape[0], *shape)

    def get_config(self) -> dict[str, object]:
        model = self._model()
        return super().get_config() | {
            "format_version": FORMAT_VERSION,
            "output": self._result,
            "kind": files.kind_name(model),
            "visible": _describe(model.visible),
            "hidden": _describe(model.hidden),
        }

    @classmethod
    def from_config(cls, config: dict[str, object]) -> Self:
        options = stored_arguments(_STORED, config, FORMAT_VERSION)
        kind = files.KINDS[check_choice("kind", _STORED, options.pop("kind"), files.KINDS)]
        layers = (options.pop(side) for side in ("visible", "hidden"))
        return super().from_config({"model": kind(*map(_blank, layers)), **options})

    def _model(self) -> RBM:
        weights = (getattr(self, f"parameter_{index}") for index in range(self._count))
        return self._view(map(tf.convert_to_tensor, weights))

    def _takes_codes(self, input_shape: tuple[int | None, ...]) -> bool:
        layer, row = self._model().visible, tuple(input_shape[1:])
        if row not in (layer.shape, layer.site_shape):
            codes = f", or codes of shape {layer.site_shape}" * isinstance(layer, Potts)
            raise invalid("inputs", "KerasLayer", f"rows of shape {layer.shape}{codes}", row)
        return row != layer.shape


def _describe(layer: Layer) -> dict[str, object]:
    files.check_storable(layer, "model", "KerasLayer")
    labels = dataclasses.asdict(layer.labels) if layer.labels else {}
    name = keras.saving.get_registered_name(type(layer))
    return {"unit": name, "shape": list(layer.shape), **labels}


def _blank(config: _LayerConfig) -> Layer:
    kind = keras.saving.get_registered_object(config["unit"], module_objects=files.UNIT_TYPES)
    if not (isinstance(kind, type) and issubclass(kind, Layer)):
        allowed = f"one of {', '.join(files.UNIT_TYPES)}, or a unit type in `custom_objects`"
        raise invalid("unit", _STORED, allowed, config["unit"])
    layer = kind(shape=config["shape"])
    if alphabet := config.get("alphabet"):
        layer.labels = Labels.checked(alphabet, config.get("site_numbers"), layer.shape, _STORED)
    return layer
