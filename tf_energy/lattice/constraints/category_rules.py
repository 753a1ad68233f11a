"""The rules of a table with one output a category, and their projection."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from tf_energy._checks import check_integer
from tf_energy.lattice.constraints import parsing, solver
from tf_energy.lattice.constraints.inequalities import (
    Inequalities,
    Measurement,
    bound_inequalities,
    measure,
)
from tf_energy.lattice.constraints.solver import DEFAULT_EFFORT, Transform, approach_on_members
from tf_energy.lattice.maths.envelopes import monotone_pairs
from tf_energy.lattice.maths.partial_order import close_order
from tf_energy.lattice.shapes import parse_bounds


@dataclasses.dataclass(frozen=True)
class CategoryRules:
    """What the outputs of categories must obey. Make one with `parse`.

    Attributes:
        num_buckets: The number of categories.
        pairs: `(low, high)` categories whose outputs are in that order.
        output_min: The lower bound, or -inf.
        output_max: The upper bound, or inf.
    """

    num_buckets: int
    pairs: tuple[tuple[int, ...], ...] = ()
    output_min: float = -math.inf
    output_max: float = math.inf

    @classmethod
    def parse(
        cls,
        owner: str,
        num_buckets: int,
        monotonicities: Any = None,
        output_min: Any = None,
        output_max: Any = None,
    ) -> Self:
        """Reads the arguments of a `CategoricalCalibration` layer. Errors name `owner`."""
        count = check_integer("num_buckets", owner, num_buckets)
        pairs = parsing.pairs("monotonicities", owner, monotonicities, count)
        close_order("monotonicities", owner, pairs)
        return cls(count, pairs, *parse_bounds(owner, output_min, output_max))

    def measure(self, weights: ArrayLike) -> list[Measurement]:
        """Returns the worst violation of the order and the bounds by `(categories,)` outputs."""
        bounds = bound_inequalities(self.num_buckets, self.output_min, self.output_max)
        rules = itertools.chain(self.inequalities(), bounds)
        return measure(rules, np.asarray(weights)[: self.num_buckets], "categories")

    def inequalities(self) -> Iterator[Inequalities]:
        """Yields the order, if there is one."""
        if self.pairs:
            words = "increasing along the declared order of {0}"
            yield Inequalities("monotonicity", (0,), words, np.array(self.pairs), [-1, 1])


def category_projection(rules: CategoryRules, effort: int = DEFAULT_EFFORT) -> Transform:
    """Returns a function that makes `(categories, units)` outputs obey `rules`."""
    if not rules.pairs:
        return lambda outputs: solver.clip(outputs, rules.output_min, rules.output_max)
    members, approach = np.unique(rules.pairs), order_approach(np.array(rules.pairs), effort)
    implied = np.searchsorted(members, close_order("", "", rules.pairs))

    def project(outputs: tf.Tensor) -> tf.Tensor:
        ordered = monotone_pairs(tf.gather(approach(outputs), members), implied)
        outputs = tf.tensor_scatter_nd_update(outputs, members[:, None], ordered)
        return solver.clip(outputs, rules.output_min, rules.output_max)

    return project


def order_approach(pairs: np.ndarray, effort: int = DEFAULT_EFFORT) -> Transform:
    """Returns a function that moves rows towards the nearest ones with each pair in order."""
    return approach_on_members([Inequalities("monotonicity", (), "", pairs, [-1, 1])], effort)
