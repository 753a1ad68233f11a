"""All lattices of one shape in one variable."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_energy.lattice.layers.constraints import Projection
from tf_energy.lattice.ops import penalties
from tf_energy.lattice.ops.gradients import normal_component, with_projected_gradient
from tf_energy.lattice.ops.interpolation import INTERPOLATIONS
from tf_energy.lattice.ops.lattice_projections import lattice_projection
from tf_energy.lattice.premade.regularization import Amounts
from tf_energy.lattice.spec.inequalities import Measurement
from tf_energy.lattice.spec.lattice_rules import LatticeRules
from tf_energy.lattice.spec.shapes import count_vertices


class LatticeGroup(keras.layers.Layer):
    """Lattices of one shape, each with its own rules. They start inside `[-1/2, 1/2]`.

    Args:
        rules: One for each lattice.
        columns: The `(axes, lattices)` features that they read.
        interpolation: `"hypercube"` or `"simplex"`.
        amounts: The penalties of all the model's features.
        scale: Output units in one unit of the kernel.
        random: The source of initial slopes.
        steers_all: Whether gradients are steered even if the rules are merely monotone.
    """

    def __init__(
        self,
        rules: Sequence[LatticeRules],
        columns: np.ndarray,
        interpolation: str,
        amounts: Amounts,
        scale: float,
        random: np.random.Generator,
        steers_all: bool,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.rules, self.sizes = tuple(rules), rules[0].sizes
        self._interpolate = INTERPOLATIONS[interpolation]
        self._scale = scale
        self._laplacian = amounts.of("laplacian")[:, columns]
        self._torsions = (amounts.of("torsion")[:, 0], amounts.of("pair_torsion")[:, columns])
        count_vertices("the model", self.sizes, len(rules))
        project = lattice_projection(rules)
        self._blocked = None
        if any((steers_all and any(r.monotonicities)) or not r.only_monotone for r in rules):
            self._blocked = normal_component(
                lattice_projection(rules, exact=False), least_spread=0.1
            )
        initial = np.clip(_ramps(rules, random), rules[0].output_min, rules[0].output_max)
        if any(rule.links for rule in rules):
            with tf.init_scope():
                initial = project(tf.constant(initial, self.dtype)).numpy()
        penalized = any(each.any() for each in (self._laplacian, *self._torsions))
        self.kernel = self.add_weight(
            name="kernel",
            shape=initial.shape,
            initializer=keras.initializers.Constant(initial),
            constraint=Projection(project),
            regularizer=self._penalty if penalized else None,
        )
        self.built = True

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        """Maps `(axes, lattices, batch)` coordinates to `(lattices, batch)`."""
        kernel = with_projected_gradient(self.kernel, self._blocked)
        return self._interpolate(kernel, tf.unstack(inputs), self.sizes)

    def grids(self) -> Iterator[np.ndarray]:
        """Yields the vertex values of each lattice."""
        return (column.reshape(self.sizes) for column in self.kernel.numpy().T)

    def measure(self) -> Iterator[list[Measurement]]:
        """Yields how well each lattice obeys its rules."""
        return (rule.measure(grid) for rule, grid in zip(self.rules, self.grids(), strict=True))

    def _penalty(self, kernel: Any) -> tf.Tensor:
        vertices = self._scale * with_projected_gradient(kernel, self._blocked)
        twists = [penalties.torsion(vertices, self.sizes, *each) for each in self._torsions]
        return tf.add_n([penalties.laplacian(vertices, self.sizes, *self._laplacian), *twists])


def _ramps(rules: Sequence[LatticeRules], random: np.random.Generator) -> np.ndarray:
    """Sums of one ramp an axis. Free axes tilt a little, so their calibrators get a gradient."""
    rising = np.array([rule.monotonicities for rule in rules]).T
    turning = np.array([rule.unimodalities for rule in rules]).T
    slopes = random.uniform(0.5, 1, rising.shape)
    slopes *= np.where(
        rising | turning, rising + turning, random.choice([-0.25, 0.25], rising.shape)
    )
    slopes /= abs(slopes).sum(axis=0)
    kernel = np.zeros((1, len(rules)))
    for size, slope, turns in zip(rules[0].sizes, slopes, turning, strict=True):
        steps = np.arange(size)[:, None]
        ramp = np.where(turns, abs(steps - size // 2) / (size // 2), steps / (size - 1)) - 0.5
        kernel = (kernel[:, None] + ramp * slope).reshape(-1, len(rules))
    return kernel
