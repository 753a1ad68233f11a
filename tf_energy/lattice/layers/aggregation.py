"""The mean of a model over the elements of a set."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import keras
import tensorflow as tf

from tf_energy._checks import invalid
from tf_energy.lattice.certificate import Facts, certify
from tf_energy.lattice.serialization import Configurable, register


@register
class Aggregation(Configurable, keras.layers.Layer):
    """Applies a model to each element of each row's set, and averages over the set.

    The inputs are structured like the model's, with one more axis after the batch for the set:
    ragged tensors with equal row lengths, or dense ones with an optional Keras mask. The output is
    `(batch, outputs)`, and NaN for an empty set.

    Args:
        model: A Keras model with one output.
    """

    def __init__(self, model: Any, **kwargs: Any) -> None:
        super().__init__(**{"autocast": False, **kwargs})
        if isinstance(model, Mapping):
            model = keras.saving.deserialize_keras_object(model)
        if not isinstance(model, keras.Model):
            raise invalid("model", type(self).__name__, "a Keras model", model)
        self.model = model

    def build(self, input_shape: Any) -> None:
        """Builds the model, if it needs it."""
        if not self.model.built:
            self.compute_output_shape(input_shape)

    def call(self, x: Any, mask: Any = None) -> tf.Tensor:
        """Returns the mean output over each set."""
        first = keras.tree.flatten(x)[0]
        if isinstance(first, tf.RaggedTensor):
            # Comparing the row splits turns sets of unequal lengths into an error.
            outputs = tf.ragged.map_flat_values(self._apply, x)
            return tf.reduce_mean(outputs, axis=1)
        elements = keras.tree.map_structure(lambda part: tf.reshape(part, [-1, *part.shape[2:]]), x)
        outputs = self._apply(elements)
        outputs = tf.reshape(outputs, [tf.shape(first)[0], tf.shape(first)[1], outputs.shape[-1]])
        masks = [part for part in keras.tree.flatten(mask) if part is not None]
        if not masks:
            return tf.reduce_mean(outputs, axis=1)
        present = tf.reduce_all(masks, axis=0)[..., None]
        total = tf.reduce_sum(tf.where(present, outputs, tf.zeros_like(outputs)), axis=1)
        return total / tf.reduce_sum(tf.cast(present, total.dtype), axis=1)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        """The mask ends here, with the axis that it describes."""
        return None

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        """Returns `(batch, outputs)`."""
        sets = keras.tree.map_shape_structure(keras.KerasTensor, input_shape)
        return self.compute_output_spec(sets).shape

    def compute_output_spec(self, x: Any, mask: Any = None) -> keras.KerasTensor:
        """Returns the symbolic output."""
        elements = keras.tree.map_structure(
            lambda part: keras.KerasTensor((None, *(part.shape[2:] or [1])), part.dtype), x
        )
        (output,) = keras.tree.flatten(self.model(elements))
        return keras.KerasTensor(
            (keras.tree.flatten(x)[0].shape[0], *output.shape[1:]), output.dtype
        )

    def shape_facts(self, inputs: Any) -> Facts:
        """Gives `certify` the verdicts of the model, which a mean keeps."""
        return Facts(certify(self.model).entries)

    def shape_flow(self, inputs: Any, through: Callable[[keras.Layer, Any], Any]) -> Any:
        """Does to the signals of `certify` what `call` does to tensors."""
        return through(self.model, keras.tree.map_structure(lambda s: s.any_element(), inputs))

    def _apply(self, elements: Any) -> tf.Tensor:
        columns = keras.tree.map_structure(
            lambda part: part[:, None] if part.shape.rank == 1 else part, elements
        )
        return keras.tree.flatten(self.model(columns))[0]
