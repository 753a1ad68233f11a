"""The weights of Kronecker-factored lattices, as the two layers that have them store them."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_energy.lattice.layers import constraints, points
from tf_energy.lattice.layers.base import worst_of_units
from tf_energy.lattice.layers.constraints import Projection, _as_factors, kernel_projection
from tf_energy.lattice.layers.initializers import BiasInitializer
from tf_energy.lattice.ops import kronecker
from tf_energy.lattice.ops.backend import transposed
from tf_energy.lattice.spec.inequalities import Measurement
from tf_energy.lattice.spec.kronecker_rules import KroneckerRules
from tf_energy.lattice.spec.shapes import count_vertices


@dataclasses.dataclass(frozen=True, eq=False)
class Factors:
    """Some units with the same rules.

    Attributes:
        rules: What each obeys.
        scale: `(units, terms)`.
        bias: `(units,)`. Frozen if there is a bound.
        kernel: `(1, size, units * inputs, terms)`, with the inputs varying fastest.
    """

    rules: KroneckerRules
    scale: keras.Variable
    bias: keras.Variable
    kernel: keras.Variable

    @classmethod
    def added_to(
        cls,
        layer: keras.Layer,
        prefix: str,
        rules: KroneckerRules,
        shape: tuple[int, int, int],
        kernel_initializer: Callable[..., Any],
        scale_initializer: Callable[..., Any],
    ) -> Factors:
        """Adds feasible weights for `shape = (size, units, terms)` to `layer`."""
        size, units, terms = shape
        bounded = np.isfinite(rules.bounds).any()
        limit = constraints.for_bounds(*kronecker.scale_limits(rules.bounds))
        with tf.init_scope():
            first_scale = limit(
                tf.cast(scale_initializer((units, terms), dtype=layer.dtype), layer.dtype)
            )
        scale = layer.add_weight(
            name=f"{prefix}_scale",
            shape=(units, terms),
            initializer=keras.initializers.Constant(first_scale.numpy()),
            constraint=limit if bounded else None,
        )
        bias = layer.add_weight(
            name=f"{prefix}_bias",
            shape=(units,),
            initializer=BiasInitializer(*(b if math.isfinite(b) else None for b in rules.bounds)),
            trainable=not bounded,
        )
        if "scale" in inspect.signature(kernel_initializer).parameters:
            kernel_initializer = functools.partial(kernel_initializer, scale=first_scale)
        project = kernel_projection(rules)
        kernel = layer.add_weight(
            name=f"{prefix}_kernel",
            shape=(1, size, units * len(rules.monotonicities), terms),
            initializer=constraints.feasible_start(
                kernel_initializer,
                lambda _: False,
                lambda values: project.python_function(values, first_scale),
            ),
            constraint=Projection(lambda values: project(values, tf.convert_to_tensor(scale)))
            if bounded or any(rules.monotonicities)
            else None,
        )
        return cls(rules, scale, bias, kernel)

    def units(self) -> list[tuple[np.ndarray, np.ndarray, float]]:
        """Returns the `(size, inputs, terms)` factors, `(terms,)` scale and bias of each unit."""
        factors = np.split(self.kernel.numpy()[0], self.scale.shape[0], axis=1)
        return list(zip(factors, self.scale.numpy(), self.bias.numpy(), strict=True))

    def vertex_grid(self) -> np.ndarray:
        """Returns the output at every vertex, `(size, ..., size, units)`."""
        count_vertices(
            "a grid of vertices",
            [self.kernel.shape[1]] * len(self.rules.monotonicities),
            self.scale.shape[0],
        )
        grids = []
        for factors, scale, bias in self.units():
            terms = np.stack([functools.reduce(np.multiply.outer, term) for term in factors.T], -1)
            grids.append(bias + terms @ scale / len(scale))
        return np.stack(grids, axis=-1)

    def measure(self) -> list[Measurement]:
        """Returns the worst violation of each rule."""
        return worst_of_units(lambda unit: self.rules.measure(*unit), self.units())

    def limits(self) -> np.ndarray:
        """Returns `(2, units)` lower and upper limits on the outputs inside the grid."""
        return np.transpose([self.rules.limits(*unit) for unit in self.units()])


def joined(groups: Sequence[Factors]) -> list[tf.Tensor]:
    """Returns the scale, bias and kernel of all the groups' units."""
    return [
        tf.concat([tf.convert_to_tensor(getattr(group, name)) for group in groups], axis)
        for name, axis in (("scale", 0), ("bias", 0), ("kernel", 2))
    ]


def evaluate(weights: Sequence[tf.Tensor], x: tf.Tensor, edge: points.Edge) -> tf.Tensor:
    """Maps `(inputs, units, points)` coordinates to `(units, points)`, given `joined` weights."""
    scale, bias, kernel = weights
    interpolate = functools.partial(
        kronecker.kronecker, _as_factors(kernel, scale), transposed(scale)
    )
    return bias[:, None] + points.within_grid(interpolate, x, [kernel.shape[1]], edge)
