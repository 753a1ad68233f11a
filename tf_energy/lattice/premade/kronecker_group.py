"""Kronecker-factored lattices of one shape."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_energy.lattice.layers.constraints import Projection
from tf_energy.lattice.ops import kronecker
from tf_energy.lattice.spec.inequalities import Measurement
from tf_energy.lattice.spec.kronecker_rules import KroneckerRules
from tf_energy.lattice.spec.shapes import count_vertices


class KroneckerGroup(keras.layers.Layer):
    """Lattices that are each a mean of products of one curve an axis.

    Args:
        size: Vertices along every axis.
        increasing: Booleans `(axes, lattices)`.
        terms: Products in each lattice.
        bounds: The range of the outputs.
        random: The source of initial factors.
    """

    def __init__(
        self,
        size: int,
        increasing: np.ndarray,
        terms: int,
        bounds: tuple[float, float],
        random: np.random.Generator,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        axes, lattices = increasing.shape
        self.sizes, self._increasing, self._bounds = (size,) * axes, increasing, bounds
        limits = kronecker.scale_limits(bounds)
        signs = (
            np.where(np.arange(terms) % 2, -1, 1) if all(limits) else np.sign([sum(limits)] * terms)
        )
        scale = np.clip(np.tile(signs[:, None], lattices), *limits)
        # Factors near 1 keep the product of many axes from vanishing.
        factors = random.uniform(max(0.0, 1 - 2 / axes), 1, (size, axes, terms, lattices))
        ordered = signs[:, None] * np.sort(signs[:, None] * factors, axis=0)
        self.scale = self.add_weight(
            name="scale",
            shape=scale.shape,
            initializer=keras.initializers.Constant(scale),
            constraint=Projection(functools.partial(kronecker.project_scale, bounds=bounds)),
        )
        self.factors = self.add_weight(
            name="factors",
            shape=factors.shape,
            initializer=keras.initializers.Constant(
                np.where(increasing[:, None], ordered, factors)
            ),
            constraint=Projection(self._project_factors),
        )
        self.bias = self.add_weight(
            name="bias",
            shape=(lattices, 1),
            initializer=keras.initializers.Constant(kronecker.fixed_bias(bounds)),
            trainable=bool(np.isinf(bounds).all()),
        )
        self.built = True

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        """Maps `(axes, lattices, batch)` coordinates to `(lattices, batch)`."""
        factors, scale = tf.convert_to_tensor(self.factors), tf.convert_to_tensor(self.scale)
        return kronecker.kronecker(factors, scale, tf.unstack(inputs)) + self.bias

    def grids(self) -> Iterator[np.ndarray]:
        """Yields the vertex values of each lattice, multiplied out."""
        count_vertices("the model", self.sizes)
        for factors, scale, bias in zip(
            self.factors.numpy().T, self.scale.numpy().T, self.bias.numpy(), strict=True
        ):
            products = [functools.reduce(np.multiply.outer, term) for term in factors]
            yield bias + np.tensordot(scale, products, 1) / len(scale)

    def measure(self) -> Iterator[list[Measurement]]:
        """Yields how well each lattice obeys its rules."""
        factors, scale, bias = self.factors.numpy(), self.scale.numpy(), self.bias.numpy()
        for index, rising in enumerate(self._increasing.T):
            rules = KroneckerRules(tuple(map(int, rising)), self._bounds)
            yield rules.measure(factors[..., index], scale[:, index], bias[index, 0])

    def _project_factors(self, factors: tf.Tensor) -> tf.Tensor:
        scale = tf.convert_to_tensor(self.scale)
        return kronecker.project_factors(factors, scale, self._increasing, self._bounds)
