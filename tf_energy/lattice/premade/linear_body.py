"""Calibrators and a weighted sum."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_energy._checks import invalid
from tf_energy.lattice.layers.constraints import Projection
from tf_energy.lattice.ops.gradients import normal_component, with_projected_gradient
from tf_energy.lattice.ops.linear_projections import linear_projection
from tf_energy.lattice.premade.calibrators import Calibrators, initial_outputs
from tf_energy.lattice.premade.findings import Finding
from tf_energy.lattice.premade.lattice_body import Design
from tf_energy.lattice.premade.regularization import Amounts, warn_unused
from tf_energy.lattice.premade.routing import rearrange
from tf_energy.lattice.spec.features import Feature
from tf_energy.lattice.spec.linear_rules import LinearRules
from tf_energy.lattice.spec.relations import Relations


class LinearBody(keras.layers.Layer):
    """Maps `(features, batch)` to `(units, batch)`. With a bound, the sum is a weighted average.

    Of the design it reads the one list of features, `units`, `bounds`, `scale` and `use_bias`.
    """

    def __init__(
        self,
        features: Sequence[Feature],
        relations: Relations,
        design: Design,
        amounts: Amounts,
        random: np.random.Generator,
        **kwargs: Any,
    ) -> None:
        super().__init__(autocast=False, **kwargs)
        _refuse_lattice_rules(features, relations, amounts)
        self.features, self.relations, self.design = tuple(features), relations, design
        count, units = len(design.lattices[0]), design.units
        uses = [units * (column < count) for column in range(len(features))]
        # Weights rank features only if their calibrators share a finite range. Clamps need one too.
        ranked = {column for pair in relations.dominances for column in pair}
        finite = np.where(np.isfinite(design.bounds), design.bounds, (-0.5, 0.5))
        bounds = [
            tuple(np.where(np.logical_or(c in ranked, feature.clamps), finite, design.bounds))
            for c, feature in enumerate(features)
        ]
        initial = [
            initial_outputs(f, n, tuple(np.where(f.clamps, finite, (-0.5, 0.5))), random)
            for f, n in zip(features, uses, strict=True)
        ]
        penalties = amounts.under("calib_").scaled(design.scale)
        self.calibrators = Calibrators(features, uses, bounds, initial, penalties, dtype=self.dtype)
        self._route = self.calibrators.rows(*np.indices((count, units))).ravel().astype(np.int32)
        average = bool(np.isfinite(design.bounds).any())
        self.rules = LinearRules.parse(
            "the model",
            count,
            [int(average or f.monotone or bool(f.convexity)) for f in features[:count]],
            relations.dominances,
            normalization_order=1 if average else None,
        )
        project = linear_projection([self.rules] * units)
        self._blocked = normal_component(project) if self.rules.coupled else None
        self.kernel = self.add_weight(
            name="kernel",
            shape=(count, units),
            initializer=keras.initializers.Constant(1 / count),
            constraint=Projection(project),
        )
        self.bias = None
        if design.use_bias and not average:
            self.bias = self.add_weight(name="bias", shape=(units, 1), initializer="zeros")
        self.row_cost = count * units
        self.built = True

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        """Maps `(features, batch)` to `(units, batch)`."""
        calibrated = rearrange(self.calibrators(inputs), self._route)
        kernel = with_projected_gradient(self.kernel, self._blocked)
        terms = tf.reshape(calibrated, [*kernel.shape, -1]) * kernel[..., None]
        outputs = tf.reduce_sum(terms, axis=0)
        return outputs if self.bias is None else outputs + self.bias

    def findings(self) -> Iterator[Finding]:
        """Yields how well each part obeys each of its rules."""
        yield from self.calibrators.findings()
        names = tuple(feature.name for feature in self.features)
        for weights in self.kernel.numpy().T:
            for measurement in self.rules.measure(weights):
                if measurement.rule == "monotonicity":  # Bounds and convexity rest on signs too.
                    measurement = dataclasses.replace(measurement, axes=(), template="a sign")
                yield Finding(measurement, "the linear weights", names)


def _refuse_lattice_rules(
    features: Sequence[Feature], relations: Relations, amounts: Amounts
) -> None:
    for argument, columns in (
        ("unimodality", [c for c, feature in enumerate(features) if feature.unimodality]),
        ("reflects_trust_in", [trust[1] for trust in relations.edgeworth + relations.trapezoid]),
    ):
        if columns:
            allowed = "unset, since it needs a lattice"
            raise invalid(argument, "a linear model", allowed, features[columns[0]].name)
    for name in {"laplacian", "torsion", "pair_torsion"} & set(amounts.by_name):
        warn_unused(name.removeprefix("pair_"), "a linear model")
