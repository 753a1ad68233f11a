"""Layers that apply others: one to each column, or a model to each element of a set."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
from keras import ops

from tf_energy._checks import invalid
from tf_energy._runtime.compiler import Nested
from tf_energy.lattice.certificate import Facts, certify, signals
from tf_energy.lattice.certificate.signals import Signal
from tf_energy.lattice.layers import base
from tf_energy.lattice.layers.base import Shape, Shapes, Spans, Tensors
from tf_energy.lattice.ops.backend import (
    Tensor,
    ragged_mean,
)
from tf_energy.lattice.serialization import Configurable, register

# How `certify` sends signals through a layer.
_Through = Callable[[keras.Layer, Nested[Signal]], Nested[Signal]]


@register
class ParallelCombination(Configurable, keras.layers.Layer):
    """Sends each column of a `(batch, columns)` tensor, or each of a list, through its own layer.

    Args:
        calibration_layers: One layer a column. More can be appended before the first call.
        single_output: Whether the outputs are joined into one tensor, or returned as a list.

    >>> from tf_energy.lattice.layers import CategoricalCalibration, PWLCalibration
    >>> both = ParallelCombination([PWLCalibration([0, 10]), CategoricalCalibration(3)])
    >>> both(keras.Input((2,))).shape
    (None, 2)
    """

    def __init__(
        self,
        calibration_layers: Sequence[keras.Layer | Mapping[str, object]] | None = None,
        single_output: bool = True,
        **kwargs: Any,
    ) -> None:
        # Each layer casts its own column, so that ids and float64 values arrive intact.
        super().__init__(**{"autocast": False, **kwargs})
        self.single_output, self._count = single_output, 0
        for layer in calibration_layers or []:
            self.append(keras.layers.deserialize(layer) if isinstance(layer, Mapping) else layer)

    @property
    def calibration_layers(self) -> list[keras.Layer]:
        """The layers, in the order of their columns."""
        return [getattr(self, f"layer_{index}") for index in range(self._count)]

    def append(self, calibration_layer: keras.Layer) -> None:
        """Adds the layer of one more column, before the first call.

        Args:
            calibration_layer: A Keras layer that takes `(batch, 1)` inputs.
        """
        if self.built or not isinstance(calibration_layer, keras.Layer):
            allowed = "a Keras layer, added before the first call"
            raise invalid("calibration_layer", type(self).__name__, allowed, calibration_layer)
        # One attribute each: `tf.train.Checkpoint` silently skips a Keras layer's lists.
        setattr(self, f"layer_{self._count}", calibration_layer)
        self._count += 1

    def build(self, input_shape: Shapes) -> None:
        """Builds the layers."""
        shapes = self._column_shapes(input_shape)
        for layer, shape in zip(self.calibration_layers, shapes, strict=True):
            if not layer.built:
                layer(keras.KerasTensor(shape, layer.compute_dtype))

    def call(self, inputs: Tensors) -> Tensors:
        """Returns the outputs of the layers."""
        self._column_shapes(base.shapes_of(inputs))
        columns = inputs if isinstance(inputs, list | tuple) else ops.split(inputs, self._count, 1)
        outputs = [layer(x) for layer, x in zip(self.calibration_layers, columns, strict=True)]
        if not self.single_output:
            return outputs
        return ops.concatenate(keras.tree.flatten(outputs), axis=1)

    def compute_output_spec(self, inputs: Tensors) -> Nested[keras.KerasTensor]:
        """Returns the symbolic outputs."""
        shapes = self._column_shapes(base.shapes_of(inputs))
        outputs = [
            layer.compute_output_spec(keras.KerasTensor(shape, layer.compute_dtype))
            for layer, shape in zip(self.calibration_layers, shapes, strict=True)
        ]
        if not self.single_output:
            return outputs
        parts = keras.tree.flatten(outputs)
        shape = shapes[0][0], sum(part.shape[1] for part in parts), *parts[0].shape[2:]
        return keras.KerasTensor(shape, parts[0].dtype)

    def compute_output_shape(self, input_shape: Shapes) -> Shapes:
        """Returns the shape of the output, or a list of them."""
        columns = [keras.KerasTensor(shape) for shape in self._column_shapes(input_shape)]
        outputs = self.compute_output_spec(columns)
        return keras.tree.map_structure(lambda tensor: tensor.shape, outputs)

    def shape_facts(self, inputs: Spans) -> Facts:
        """Gives `certify` the verdicts of the layers."""
        return Facts([e for layer in self.calibration_layers for e in certify(layer).entries])

    def shape_flow(self, inputs: Signal | Sequence[Signal], through: _Through) -> Nested[Signal]:
        """Does to the signals of `certify` what `call` does to tensors."""
        columns = inputs.columns() if isinstance(inputs, Signal) else inputs
        outputs = [through(*pair) for pair in zip(self.calibration_layers, columns, strict=True)]
        return signals.join(keras.tree.flatten(outputs)) if self.single_output else outputs

    def _column_shapes(self, shapes: Shapes) -> list[Shape]:
        columns = base.shape_list(shapes)
        if base.is_one_shape(shapes):
            (whole,) = columns
            columns = [(whole[0], 1)] * (whole[1] or 0) if len(whole) == 2 else []
        if not columns or len(columns) != self._count:
            allowed = f"of shape (batch, {self._count}), or a list of {self._count} tensors"
            raise invalid("inputs", type(self).__name__, allowed, shapes)
        return columns


@register
class Aggregation(Configurable, keras.layers.Layer):
    """Applies a model to each element of each row's set, and averages over the set.

    The inputs are structured like the model's, with one more axis after the batch for the set:
    ragged tensors with equal row lengths, or dense ones with an optional Keras mask. The output is
    `(batch, outputs)`, and NaN for an empty set.

    Args:
        model: A Keras model with one output.

    >>> from tf_energy.lattice.layers import Lattice
    >>> mean = Aggregation(keras.Sequential([keras.Input((1,)), Lattice([2])]))
    >>> float(mean(ops.array([[[0.0], [0.5], [1.0]]]))[0, 0])  # One set of three elements.
    0.5
    """

    def __init__(self, model: keras.Model | Mapping[str, object], **kwargs: Any) -> None:
        super().__init__(**{"autocast": False, **kwargs})
        if isinstance(model, Mapping):
            model = keras.saving.deserialize_keras_object(model)
        if not isinstance(model, keras.Model):
            raise invalid("model", type(self).__name__, "a Keras model", model)
        self.model = model

    def build(self, input_shape: Nested[Shape]) -> None:
        """Builds the model, if it needs it."""
        if not self.model.built:
            self.compute_output_shape(input_shape)

    def call(self, x: Nested[Tensor], mask: Nested[Tensor] = None) -> Tensor:
        """Returns the mean output over each set."""
        if (means := ragged_mean(self._at_elements, x)) is not None:
            return means
        masks = [ops.reshape(part, [-1]) for part in keras.tree.flatten(mask) if part is not None]
        present = functools.reduce(ops.logical_and, masks) if masks else None

        def elements(part: Tensor) -> Tensor:
            part = ops.reshape(part, [-1, *part.shape[2:]])
            if present is None or keras.backend.standardize_dtype(part.dtype) == "string":
                return part
            # Padding may hold anything, such as NaN, which training would refuse.
            shown = ops.reshape(present, [-1, *[1] * (len(part.shape) - 1)])
            return ops.where(shown, part, ops.zeros_like(part))

        outputs = self._at_elements(keras.tree.map_structure(elements, x))
        sets = ops.shape(keras.tree.flatten(x)[0])[:2]
        outputs = ops.reshape(outputs, [*sets, outputs.shape[-1]])
        if present is None:
            return ops.mean(outputs, axis=1)
        present = ops.reshape(present, [*sets, 1])
        total = ops.sum(ops.where(present, outputs, 0.0), axis=1)
        return total / ops.sum(ops.cast(present, total.dtype), axis=1)

    def compute_mask(self, inputs: object, previous_mask: object) -> None:
        """The mask ends here, with the axis that it describes."""
        return None

    def compute_output_shape(self, input_shape: Nested[Shape]) -> Shape:
        """Returns `(batch, outputs)`."""
        sets = keras.tree.map_shape_structure(keras.KerasTensor, input_shape)
        return self.compute_output_spec(sets).shape

    def compute_output_spec(
        self, x: Nested[Tensor], mask: Nested[Tensor] = None
    ) -> keras.KerasTensor:
        """Returns the symbolic output."""
        elements = keras.tree.map_structure(
            lambda part: keras.KerasTensor((None, *(part.shape[2:] or [1])), part.dtype), x
        )
        (output,) = keras.tree.flatten(self.model(elements))
        batch = keras.tree.flatten(x)[0].shape[0]
        return keras.KerasTensor((batch, *output.shape[1:]), output.dtype)

    def shape_facts(self, inputs: Spans) -> Facts:
        """Gives `certify` the verdicts of the model, which a mean keeps."""
        return Facts(certify(self.model).entries)

    def shape_flow(self, inputs: Nested[Signal], through: _Through) -> Nested[Signal]:
        """Does to the signals of `certify` what `call` does to tensors."""
        return through(self.model, keras.tree.map_structure(lambda s: s.any_element(), inputs))

    def _at_elements(self, elements: Nested[Tensor]) -> Tensor:
        columns = keras.tree.map_structure(
            lambda part: part[:, None] if len(part.shape) == 1 else part, elements
        )
        return keras.tree.flatten(self.model(columns))[0]
