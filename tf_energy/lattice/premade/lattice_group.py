"""All lattices of one shape in one variable."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_energy.lattice.maths.envelopes import monotone_grid
from tf_energy.lattice.maths.interpolation import INTERPOLATIONS, count_vertices
from tf_energy.lattice.maths.projection import Projection


class LatticeGroup(keras.layers.Layer):
    """Lattices of one shape, each monotone along its own axes. They start inside `[-1/2, 1/2]`.

    Args:
        sizes: The shape of each lattice.
        increasing: Booleans `(axes, lattices)`.
        interpolation: `"hypercube"` or `"simplex"`.
        bounds: The range of the vertices.
        random: The source of initial slopes.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        increasing: np.ndarray,
        interpolation: str,
        bounds: tuple[float, float],
        random: np.random.Generator,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.sizes, self.increasing, self.bounds = tuple(sizes), increasing, bounds
        self._interpolate = INTERPOLATIONS[interpolation]
        lattices = increasing.shape[1]
        vertices = count_vertices("the model", sizes, lattices)
        # Free axes start with a slight tilt, so that their calibrators get a gradient.
        slopes = random.uniform(0.5, 1, increasing.shape)
        slopes *= np.where(increasing, 1, random.choice([-0.25, 0.25], increasing.shape))
        slopes /= abs(slopes).sum(axis=0)
        initial = np.zeros((1, lattices))
        for size, slope in zip(sizes, slopes, strict=True):
            ramp = np.linspace(-0.5, 0.5, size)[:, None] * slope
            initial = (initial[:, None] + ramp).reshape(-1, lattices)
        self.kernel = self.add_weight(
            name="kernel",
            shape=(vertices, lattices),
            initializer=keras.initializers.Constant(np.clip(initial, *bounds)),
            constraint=Projection(self._project),
        )
        self.built = True

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        """Maps `(axes, lattices, batch)` coordinates to `(lattices, batch)`."""
        return self._interpolate(tf.convert_to_tensor(self.kernel), tf.unstack(inputs), self.sizes)

    def _project(self, kernel: tf.Tensor) -> tf.Tensor:
        return monotone_grid(tf.clip_by_value(kernel, *self.bounds), self.sizes, self.increasing)
