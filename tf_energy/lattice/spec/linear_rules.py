"""The rules of a weighted sum."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Iterator
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from tf_energy._checks import check_integer, check_number, invalid
from tf_energy.lattice.spec.inequalities import (
    TOLERANCE,
    Inequalities,
    Measurement,
    measure,
    rounding_tolerance,
)
from tf_energy.lattice.spec.lattice_rules import MONOTONIC_DOMINANCE, RANGE_DOMINANCE
from tf_energy.lattice.spec.shapes import (
    Directions,
    Limits,
    Monotonicity,
    Pairs,
    Tuples,
    close_order,
    parse_pairs,
    per_input,
)


@dataclasses.dataclass(frozen=True)
class LinearRules:
    """What the weights of a sum must obey. Make one with `parse`.

    Attributes:
        monotonicities: The sign of each weight, or 0 if it is free.
        monotonic_dominances: `(dominant, weak)` pairs, ordered by weight.
        range_dominances: `(dominant, weak)` pairs, ordered by weight times input range.
        input_min: The least value of each input, or -inf.
        input_max: The greatest, or inf.
        normalization_order: The order of the norm that is kept at 1, if any.
    """

    monotonicities: tuple[int, ...]
    monotonic_dominances: Tuples
    range_dominances: Tuples
    input_min: tuple[float, ...]
    input_max: tuple[float, ...]
    normalization_order: float | None = None

    @classmethod
    def parse(
        cls,
        owner: str,
        num_input_dims: int,
        monotonicities: Directions = None,
        monotonic_dominances: Pairs = None,
        range_dominances: Pairs = None,
        input_min: Limits = None,
        input_max: Limits = None,
        normalization_order: float | str | None = None,
    ) -> Self:
        """Reads the arguments of a `Linear` layer. Errors name `owner`."""
        count = check_integer("num_input_dims", owner, num_input_dims)
        order = 2 if normalization_order == "euclidean" else normalization_order
        if order is not None and not (isinstance(order, numbers.Real) and float(order) > 0):
            raise invalid("normalization_order", owner, "None or a positive number", order)
        rules = cls(
            per_input("monotonicities", owner, monotonicities, count, Monotonicity.parse),
            parse_pairs("monotonic_dominances", owner, monotonic_dominances, count),
            parse_pairs("range_dominances", owner, range_dominances, count),
            per_input("input_min", owner, input_min, count, _limit),
            per_input("input_max", owner, input_max, count, _limit),
            None if order is None else float(order),
        )
        if np.greater(rules.input_min, rules.input_max).any():
            raise invalid("input_min", owner, "at most `input_max`", input_min)
        signs, spans = rules.monotonicities, np.subtract(rules.input_max, rules.input_min)
        for argument in ("monotonic_dominances", "range_dominances"):
            close_order(argument, owner, getattr(rules, argument))
            for pair in getattr(rules, argument):
                if not signs[pair[0]] or signs[pair[0]] != signs[pair[1]]:
                    raise invalid(argument, owner, "on inputs with the same `monotonicities`", pair)
        for pair in rules.range_dominances:
            if not all(0 < spans[axis] < math.inf for axis in pair):
                allowed = "on inputs with an `input_min` below their `input_max`"
                raise invalid("range_dominances", owner, allowed, pair)
            if np.isin(pair, rules.monotonic_dominances).any():
                allowed = "on other inputs than `monotonic_dominances`"
                raise invalid("range_dominances", owner, allowed, pair)
        return rules

    @property
    def coupled(self) -> bool:
        """Whether a rule joins several weights."""
        return bool(self.monotonic_dominances or self.range_dominances or self.normalization_order)

    @property
    def scales(self) -> np.ndarray:
        """What each weight is multiplied by before dominances compare it."""
        ranged = np.isin(np.arange(len(self.monotonicities)), self.range_dominances)
        spans = np.where(ranged, np.subtract(self.input_max, self.input_min), 1)
        return spans * np.where(np.less(self.monotonicities, 0), -1, 1)

    def measure(self, weights: ArrayLike) -> list[Measurement]:
        """Returns the worst violation of each rule by `(inputs,)` weights."""
        weights = np.asarray(weights)
        tolerance = rounding_tolerance(np.append(weights, weights.dtype.type(0)))
        measurements = measure(self.inequalities(), weights, "weights", tolerance)
        if order := self.normalization_order:
            error = np.nan_to_num(abs(np.linalg.norm(weights.astype(float), order) - 1), nan=np.inf)
            words = f"weights have a {order:g}-norm of 1"
            if not weights.any():
                error, words = 0, "weights are all zero, with no direction to normalize"
            measurements.append(
                Measurement("normalization", (), words, float(error), TOLERANCE, "all weights")
            )
        return measurements

    def inequalities(self) -> Iterator[Inequalities]:
        """Yields each rule but the norm."""
        for axis, sign in enumerate(self.monotonicities):
            if sign:
                words = f"{Monotonicity(sign).name.lower()} in {{0}}"
                yield Inequalities("monotonicity", (axis,), words, np.array([[axis]]), sign)
        for rule, words, pairs in (
            ("monotonic_dominance", MONOTONIC_DOMINANCE, self.monotonic_dominances),
            ("range_dominance", RANGE_DOMINANCE, self.range_dominances),
        ):
            for pair in pairs:
                scales = self.scales[list(pair)]
                factors = scales * [1, -1] / abs(scales).max()
                yield Inequalities(rule, pair, words, np.array([pair]), factors)


def _limit(argument: str, owner: str, value: object) -> float:
    unlimited = -math.inf if argument == "input_min" else math.inf
    if value is None or value == unlimited or (isinstance(value, str) and value.lower() == "none"):
        return unlimited
    return check_number(argument, owner, value)
