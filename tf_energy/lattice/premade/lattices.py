"""The lattices of a model, in one variable for each shape, and their combination."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from tf_energy._checks import check_integer, invalid
from tf_energy.lattice.layers.constraints import Projection
from tf_energy.lattice.ops import backend, kronecker, penalties
from tf_energy.lattice.ops.backend import Tensor, as_tensor
from tf_energy.lattice.ops.gradients import normal_component, with_projected_gradient
from tf_energy.lattice.ops.interpolation import INTERPOLATIONS
from tf_energy.lattice.ops.lattice_projections import lattice_projection
from tf_energy.lattice.ops.monotone import simplex_threshold
from tf_energy.lattice.premade.calibrators import add_weight
from tf_energy.lattice.premade.design import LATTICE_PENALTIES, Design
from tf_energy.lattice.spec.lattice_rules import LatticeRules
from tf_energy.lattice.spec.shapes import count_vertices
from tf_energy.lattice.spec.terms import Factored

# A fitted model holds a Kronecker-factored lattice of up to this many vertices multiplied out.
_MAX_MULTIPLIED_OUT = 4096


class LatticeGroup(keras.layers.Layer):
    """Lattices of one shape, each with its own rules. They start inside `[-1/2, 1/2]`.

    Args:
        design: That of the body.
        columns: The `(axes, lattices)` features that they read.
        random: The source of initial slopes.
    """

    def __init__(
        self, design: Design, columns: np.ndarray, random: np.random.Generator, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)

        @functools.cache
        def rules_on(*axes: int) -> LatticeRules:
            unbounded, (low, high) = design.relations.rules(design.features, axes), design.bounds
            return dataclasses.replace(unbounded, output_min=low, output_max=high)

        rules, amounts = [rules_on(*axes) for axes in columns.T.tolist()], design.amounts
        self.sizes, self._scale = rules[0].sizes, design.scale
        self._interpolate = INTERPOLATIONS[design.interpolation]
        self._laplacian = amounts.of("laplacian")[:, columns]
        self._torsions = (amounts.of("torsion")[:, 0], amounts.of("pair_torsion")[:, columns])
        count_vertices("the model", self.sizes, len(rules))
        project, self._normal = lattice_projection(rules), None
        if any(
            (design.projects_all and any(r.monotonicities)) or not r.only_monotone for r in rules
        ):
            rough = lattice_projection(rules, exact=False)
            self._normal = normal_component(rough, least_spread=0.1)
        initial = np.clip(_ramps(rules, random), *design.bounds)
        if any(rule.links for rule in rules):
            with backend.untraced():
                initial = ops.convert_to_numpy(project(as_tensor(initial.astype(self.dtype))))
        penalized = any(each.any() for each in (self._laplacian, *self._torsions))
        penalty = self._penalty if penalized else None
        self.kernel = add_weight(
            self, "kernel", initial, constraint=Projection(project), regularizer=penalty
        )
        self.built = True

    def call(self, inputs: Tensor) -> Tensor:
        """Maps `(axes, lattices, batch)` coordinates to `(lattices, batch)`."""
        kernel = with_projected_gradient(self.kernel, self._normal)
        return self._interpolate(kernel, ops.unstack(inputs), self.sizes)

    def grids(self, weights: np.ndarray) -> list[np.ndarray | Factored]:
        """Returns the vertex values of each lattice, times its weight."""
        return list((self.kernel.numpy() * weights).T.reshape(-1, *self.sizes))

    def _penalty(self, kernel: keras.Variable) -> Tensor:
        vertices = with_projected_gradient(kernel, self._normal)
        vertices *= backend.model_constant(self._scale, vertices)
        twists = [penalties.torsion(vertices, self.sizes, *each) for each in self._torsions]
        edges = penalties.laplacian(vertices, self.sizes, *self._laplacian)
        return backend.add_all([edges, *twists])


class KroneckerGroup(keras.layers.Layer):
    """Lattices that are each a mean of products of one curve an axis. Arguments are as above."""

    def __init__(
        self, design: Design, columns: np.ndarray, random: np.random.Generator, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        size, *other_sizes = {design.features[column].lattice_size for column in columns.flat}
        obstacles = {
            "unequal lattice sizes": other_sizes,
            "simplex interpolation": design.interpolation == "simplex",
            "unimodality": any(feature.unimodality for feature in design.features),
            "trust or dominance": design.relations.all,
            "a lattice regularizer": LATTICE_PENALTIES & set(design.amounts.by_name),
        }
        if found := [obstacle for obstacle, present in obstacles.items() if present]:
            allowed = f"'all_vertices' with {found[0]}"
            raise invalid("parameterization", "the model", allowed, design.parameterization)
        terms = check_integer("num_terms", "the model", design.num_terms)
        increasing = np.array([feature.monotone for feature in design.features])[columns]
        (axes, lattices), bounds = columns.shape, design.bounds
        signs = kronecker.initial_signs(terms, bounds)
        scale = np.clip(np.tile(signs[:, None], lattices), *kronecker.scale_limits(bounds))
        project = functools.partial(kronecker.project_scale, bounds=bounds)
        self.scale = add_weight(self, "scale", scale, constraint=Projection(project))
        # Factors near 1 keep the product of many axes from vanishing.
        factors = random.uniform(max(0.0, 1 - 2 / axes), 1, (size, axes, terms, lattices))
        ordered = signs[:, None] * np.sort(signs[:, None] * factors, axis=0)
        factors = np.where(increasing[:, None], ordered, factors)
        project = functools.partial(kronecker.project_factors, increasing=increasing, bounds=bounds)
        constraint = Projection(project, [self.scale])
        self.factors = add_weight(self, "factors", factors, constraint=constraint)
        bias = np.full((lattices, 1), kronecker.fixed_bias(bounds))
        self.bias = add_weight(self, "bias", bias, trainable=not design.is_bounded)
        self.built = True

    def call(self, inputs: Tensor) -> Tensor:
        """Maps `(axes, lattices, batch)` coordinates to `(lattices, batch)`."""
        factors, scale = as_tensor(self.factors), as_tensor(self.scale)
        return kronecker.kronecker(factors, scale, ops.unstack(inputs)) + self.bias

    def grids(self, weights: np.ndarray) -> list[np.ndarray | Factored]:
        """Returns the vertex values of each lattice, times its weight. Its bias is a product."""
        factors, scale = self.factors.numpy().T.astype(float), self.scale.numpy().T.astype(float)
        factors = np.concatenate([factors, np.ones_like(factors[:, :1])], axis=1)
        scale = np.c_[scale / scale.shape[1], self.bias.numpy()] * weights[:, None]
        factors[:, :, 0] *= scale[..., None]
        is_small = factors.shape[3] ** factors.shape[2] <= _MAX_MULTIPLIED_OUT
        return [np.asarray(grid) if is_small else grid for grid in map(Factored, factors)]


class Combination(keras.layers.Layer):
    """The mean of the lattices, each times a non-negative weight.

    Weights start at 1 instead of `1 / lattices`, so one learning rate suits any ensemble size.
    Under a bound they keep a mean of 1. If they are not trained, they are not stored.
    """

    def __init__(self, design: Design, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.kernel = self.bias = None
        if design.use_linear_combination:
            ones = np.ones((design.units, len(design.lattices)))
            constraint = Projection(_onto_mean_one if design.is_bounded else ops.relu)
            self.kernel = add_weight(self, "kernel", ones, constraint=constraint)
        if design.use_bias:
            self.bias = add_weight(self, "bias", np.zeros((design.units, 1)))
        self.built = True

    def call(self, inputs: Tensor) -> Tensor:
        """Maps `(units, lattices, batch)` to `(units, batch)`."""
        weighted = inputs if self.kernel is None else inputs * ops.expand_dims(self.kernel, 2)
        outputs = ops.mean(weighted, axis=1)
        return outputs if self.bias is None else outputs + self.bias


def _onto_mean_one(weights: Tensor) -> Tensor:
    """The nearest non-negative `(units, count)` weights with a mean of 1 in each row."""
    count = weights.shape[1]
    # Shifting first keeps the threshold accurate after a huge step.
    shifted = ops.maximum(weights - ops.max(weights, 1, keepdims=True), -count)
    kept = ops.relu(shifted - simplex_threshold(ops.transpose(shifted), count)[:, None])
    return kept / ops.mean(kept, 1, keepdims=True)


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
