"""The layer that weighs and sums an ensemble's members."""

from __future__ import annotations

import enum
import functools
import operator
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_energy._checks import check_choice


class MixtureWeightType(enum.StrEnum):
    """The form of a member's weight `w`.

    Attributes:
        SCALAR: `w * logits`, with `w` of shape `()`.
        VECTOR: `w * logits`, with `w` of shape `(logits_dimension,)`.
        MATRIX: `last_layer @ w`, with `w` of shape `(width, logits_dimension)`.
    """

    SCALAR = "scalar"
    VECTOR = "vector"
    MATRIX = "matrix"

    @classmethod
    def parse(cls, value: str, owner: str) -> MixtureWeightType:
        """Returns the member with that value."""
        return cls(check_choice("mixture_weight_type", owner, value, [kind.value for kind in cls]))


@keras.saving.register_keras_serializable(package="tf_energy")
class Mixture(keras.Layer):
    """Maps a list of members' logits, or last layers for MATRIX, to `bias + sum(weighted)`.

    Args:
        logits_dimension: The width of the output.
        mixture_weight_type: The form of each weight.
        use_bias: Whether the bias is trainable.
        non_negative: Whether a constraint keeps every weight at or above 0.

    Attributes:
        mixture_weights: One variable a member. They start at `1 / members`, or 0 for MATRIX.
        bias: `(logits_dimension,)`.

    >>> Mixture(1)([keras.ops.ones((1, 1)), 3 * keras.ops.ones((1, 1))]).numpy().tolist()
    [[2.0]]
    """

    def __init__(
        self,
        logits_dimension: int,
        mixture_weight_type: str = MixtureWeightType.SCALAR,
        use_bias: bool = False,
        non_negative: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.logits_dimension = logits_dimension
        self.mixture_weight_type = MixtureWeightType.parse(mixture_weight_type, "Mixture")
        self.use_bias, self.non_negative = use_bias, non_negative

    def build(self, input_shape: Sequence[Sequence[int | None]]) -> None:
        """Makes the weights for a list of `(batch, ..., width)` shapes."""
        kind, width = self.mixture_weight_type, self.logits_dimension
        start = 0.0 if kind == MixtureWeightType.MATRIX else 1 / len(input_shape)
        self.mixture_weights = [
            self.add_weight(
                shape={"scalar": (), "vector": (width,), "matrix": (shape[-1], width)}[kind],
                initializer=keras.initializers.Constant(start),
                constraint=keras.constraints.NonNeg() if self.non_negative else None,
                name=f"weight_{index}",
            )
            for index, shape in enumerate(input_shape)
        ]
        self.bias = self.add_weight(
            shape=(width,), initializer="zeros", trainable=self.use_bias, name="bias"
        )

    def terms(self, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Returns each member's weighted `(batch, ..., logits_dimension)` term."""
        is_matrix = self.mixture_weight_type == MixtureWeightType.MATRIX
        weigh = operator.matmul if is_matrix else operator.mul
        weights = map(keras.ops.convert_to_tensor, self.mixture_weights)
        return [weigh(*pair) for pair in zip(inputs, weights, strict=True)]

    def call(self, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
        """Returns the `(batch, ..., logits_dimension)` logits."""
        return functools.reduce(operator.add, self.terms(inputs)) + self.bias

    def compute_output_shape(
        self, input_shape: Sequence[Sequence[int | None]]
    ) -> tuple[int | None, ...]:
        """Returns the shape of the logits."""
        return (*input_shape[0][:-1], self.logits_dimension)

    def get_config(self) -> dict[str, object]:
        """Returns the arguments of this layer."""
        return super().get_config() | {
            "logits_dimension": self.logits_dimension,
            "mixture_weight_type": self.mixture_weight_type.value,
            "use_bias": self.use_bias,
            "non_negative": self.non_negative,
        }


@keras.saving.register_keras_serializable(package="tf_energy")
class MixtureTerms(keras.Layer):
    """Gives the list of a `Mixture`'s terms, without their sum."""

    def __init__(self, mixture: Mixture, **kwargs: Any) -> None:
        super().__init__(**{"dtype": mixture.dtype} | kwargs)
        self.mixture = mixture

    def build(self, input_shape: Sequence[Sequence[int | None]]) -> None:
        """Builds the mixture, if it is new."""
        if not self.mixture.built:
            self.mixture.build(input_shape)

    def call(self, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Returns the terms."""
        return self.mixture.terms(inputs)

    def compute_output_shape(
        self, input_shape: Sequence[Sequence[int | None]]
    ) -> list[tuple[int | None, ...]]:
        """Returns their shapes."""
        return [self.mixture.compute_output_shape(input_shape)] * len(input_shape)

    def get_config(self) -> dict[str, object]:
        """Returns the arguments of this layer."""
        return super().get_config() | {"mixture": keras.saving.serialize_keras_object(self.mixture)}

    @classmethod
    def from_config(cls, config: dict[str, object]) -> MixtureTerms:
        """Returns the layer that `get_config` described."""
        arguments = dict(config)
        return cls(keras.saving.deserialize_keras_object(arguments.pop("mixture")), **arguments)
