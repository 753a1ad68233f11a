"""A function of a set: lattices on each item, a mean, and a lattice on the means."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_energy._checks import check_integer, invalid
from tf_energy.lattice.configs import AggregateFunctionConfig
from tf_energy.lattice.premade.findings import Finding
from tf_energy.lattice.premade.lattice_body import Design, LatticeBody
from tf_energy.lattice.premade.regularization import Amounts, model_amounts
from tf_energy.lattice.spec.features import Feature, learns_keypoints
from tf_energy.lattice.spec.relations import Relations
from tf_energy.lattice.spec.shapes import Monotonicity


class SetBody(keras.layers.Layer):
    """Maps a ragged `(batch, items, features)` to `(units, batch)`. An empty set scores 0."""

    def __init__(
        self,
        features: Sequence[Feature],
        relations: Relations,
        design: Design,
        amounts: Amounts,
        random: np.random.Generator,
        config: AggregateFunctionConfig,
        **kwargs: Any,
    ) -> None:
        super().__init__(autocast=False, **kwargs)
        self.features, self.relations, self.design = tuple(features), relations, design
        width = check_integer("middle_dimension", type(config).__name__, config.middle_dimension)
        scoring = Design(
            design.lattices, width, (-0.5, 0.5), 2.0, config.aggregation_lattice_interpolation
        )
        self.items = LatticeBody(features, relations, scoring, amounts, random, dtype=self.dtype)
        self.calibrators = self.items.calibrators
        score = _score(config, monotone=any(feature.monotone for feature in features))
        curves = {n: a for n, a in model_amounts(config, width).by_name.items() if "calib_" in n}
        self.middle = LatticeBody(
            [dataclasses.replace(score, name=f"score {index}") for index in range(width)],
            Relations(),
            dataclasses.replace(
                design, lattices=[range(width)], interpolation=config.middle_lattice_interpolation
            ),
            Amounts(curves if config.middle_calibration else {}, width),
            random,
            dtype=self.dtype,
        )
        self.row_cost = self.items.row_cost
        self.built = True

    def call(self, items: tf.Tensor, owners: tf.Tensor, sets: tf.Tensor) -> tf.Tensor:
        """Takes `(features, items)`, the set that owns each item, and the number of sets."""
        scores = tf.math.unsorted_segment_mean(tf.transpose(self.items(items)), owners, sets)
        return self.middle(tf.transpose(scores))

    def findings(self) -> Iterator[Finding]:
        """Yields how well each part obeys each of its rules."""
        yield from self.items.findings()
        for finding in self.middle.findings():
            yield dataclasses.replace(finding, part=f"the middle {finding.part}", names=())


def _score(config: AggregateFunctionConfig, monotone: bool) -> Feature:
    """A mean score, as a feature of the middle lattice."""
    owner = type(config).__name__
    size = check_integer("middle_lattice_size", owner, config.middle_lattice_size, 2)
    given = config.middle_monotonicity
    direction = Monotonicity.parse(
        "middle_monotonicity", owner, int(monotone) if given is None else given
    )
    if not config.middle_calibration:
        if direction < 0:
            raise invalid("middle_monotonicity", owner, "set with `middle_calibration`", given)
        # Two clamped keypoints make a fixed map from the scores' range onto the axis.
        ends = np.array([-0.5, 0.5])
        return Feature("", ends, size, monotone=True, direction=1, clamps=(True, True))
    if monotone and direction != 1:
        allowed = "'increasing' or None, or else the monotone features would not be"
        raise invalid("middle_monotonicity", owner, allowed, given)
    argument = "middle_calibration_num_keypoints"
    keypoints = np.linspace(-0.5, 0.5, check_integer(argument, owner, getattr(config, argument), 2))
    argument = "middle_calibration_input_keypoints_type"
    learned = learns_keypoints(argument, owner, getattr(config, argument))
    return Feature(
        "", keypoints, size, monotone=True, direction=direction, learned_keypoints=learned
    )
