"""The rules of one calibrator: a piecewise-linear curve, or an output for each category."""

from __future__ import annotations

import dataclasses
import itertools
import math
import warnings
from collections.abc import Iterator
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from tf_energy._checks import check_integer, invalid
from tf_energy.lattice.spec.inequalities import (
    Inequalities,
    Measurement,
    bound_inequalities,
    measure,
    stencil,
)
from tf_energy.lattice.spec.shapes import (
    Convexity,
    Direction,
    Directions,
    Monotonicity,
    Pairs,
    close_order,
    parse_bounds,
    parse_pairs,
    per_input,
)


@dataclasses.dataclass(frozen=True)
class CurveRules:
    """What the outputs at a curve's keypoints must obey. Make one with `parse`.

    Attributes:
        keypoints: The increasing inputs. Only convexity depends on their spacing.
        monotonicity: 1, -1 or 0.
        convexity: 1 (convex), -1 or 0; or one for each segment, if they differ.
        clamp_min: Whether the lowest output equals `output_min`.
        clamp_max: Whether the highest output equals `output_max`.
        output_min: The lower bound, or -inf.
        output_max: The upper bound, or inf.
    """

    keypoints: tuple[float, ...]
    monotonicity: int = 0
    convexity: int | tuple[int, ...] = 0
    clamp_min: bool = False
    clamp_max: bool = False
    output_min: float = -math.inf
    output_max: float = math.inf

    @classmethod
    def parse(
        cls,
        owner: str,
        input_keypoints: ArrayLike,
        monotonicity: Direction = None,
        convexity: Directions = None,
        clamp_min: bool = False,
        clamp_max: bool = False,
        output_min: float | None = None,
        output_max: float | None = None,
    ) -> Self:
        """Reads the arguments of a `PWLCalibration` layer. Errors name `owner`."""
        points = parse_keypoints("input_keypoints", owner, input_keypoints)
        segments = len(points) - 1
        bends = per_input("convexity", owner, convexity, segments, Convexity.parse, "segments")
        rules = cls(
            points,
            Monotonicity.parse("monotonicity", owner, monotonicity),
            bends if len(set(bends)) > 1 else bends[0],
            bool(clamp_min) and output_min is not None,
            bool(clamp_max) and output_max is not None,
            *parse_bounds(owner, output_min, output_max),
        )
        for end, clamp, bound in (("min", clamp_min, output_min), ("max", clamp_max, output_max)):
            if clamp and bound is None:
                message = f"`clamp_{end}` of {owner} does nothing without `output_{end}`."
                warnings.warn(message, stacklevel=4)
            elif clamp and not rules.monotonicity:
                raise invalid(f"clamp_{end}", owner, "False unless `monotonicity` is set", clamp)
        return rules

    @property
    def pinned(self) -> dict[int, float]:
        """The output at each keypoint that a clamp fixes."""
        lowest, highest = (0, len(self.keypoints) - 1)[:: self.monotonicity or 1]
        ends = (self.clamp_min, lowest, self.output_min), (self.clamp_max, highest, self.output_max)
        return {keypoint: bound for clamped, keypoint, bound in ends if clamped}

    @property
    def convex_runs(self) -> list[tuple[int, int, int]]:
        """`(first, stop, sign)` for each run of segments with one convexity."""
        signs = np.broadcast_to(self.convexity, len(self.keypoints) - 1)
        edges = [0, *(np.flatnonzero(np.diff(signs)) + 1).tolist(), len(signs)]
        return [(a, b, int(signs[a])) for a, b in itertools.pairwise(edges) if signs[a]]

    def measure(self, weights: ArrayLike, tolerance: float | None = None) -> list[Measurement]:
        """Returns the worst violation of each rule by `(keypoints,)` outputs, padding aside."""
        outputs = np.asarray(weights)[: len(self.keypoints)]
        return measure(self.inequalities(), outputs, "keypoints", tolerance)

    def inequalities(self) -> Iterator[Inequalities]:
        """Yields each rule, the bounds and clamps included."""
        y = np.arange(len(self.keypoints))
        if sign := self.monotonicity:
            words = f"{Monotonicity(sign).name.lower()} in {{0}}"
            yield Inequalities("monotonicity", (0,), words, stencil(y[1:], y[:-1]), [sign, -sign])
        for first, stop, sign in self.convex_runs:
            # How far each output lies below the chord between its neighbours.
            at, gaps = y[first + 1 : stop], np.diff(self.keypoints[first : stop + 1])
            share = gaps[1:] / (gaps[1:] + gaps[:-1])
            chord = sign * np.c_[share, -np.ones_like(share), 1 - share]
            ends = f"{self.keypoints[first]:g} and {self.keypoints[stop]:g}"
            ends = ends if isinstance(self.convexity, tuple) else "its end keypoints"
            words = f"{Convexity(sign).name.lower()} in {{0}} between {ends}"
            yield Inequalities("convexity", (0,), words, stencil(at - 1, at, at + 1), chord)
        yield from bound_inequalities(len(y), self.output_min, self.output_max)
        for keypoint, bound in self.pinned.items():
            rule, sign = ("clamp_min", -1) if bound == self.output_min else ("clamp_max", 1)
            words = f"output reaches {bound:g}"
            yield Inequalities(rule, (), words, np.array([[keypoint]]), sign, sign * bound)


def parse_keypoints(argument: str, owner: str, keypoints: ArrayLike) -> tuple[float, ...]:
    """Returns at least two finite, strictly increasing numbers."""
    error = invalid(argument, owner, "at least two finite, strictly increasing numbers", keypoints)
    try:
        points = np.asarray(keypoints, float)
    except (TypeError, ValueError):
        raise error from None
    if points.ndim != 1 or len(points) < 2 or not np.isfinite(points).all():
        raise error
    if np.diff(points).min() <= 0:
        raise error
    return tuple(points.tolist())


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
        monotonicities: Pairs = None,
        output_min: float | None = None,
        output_max: float | None = None,
    ) -> Self:
        """Reads the arguments of a `CategoricalCalibration` layer. Errors name `owner`."""
        count = check_integer("num_buckets", owner, num_buckets)
        pairs = parse_pairs("monotonicities", owner, monotonicities, count)
        close_order("monotonicities", owner, pairs)
        return cls(count, pairs, *parse_bounds(owner, output_min, output_max))

    def measure(self, weights: ArrayLike) -> list[Measurement]:
        """Returns the worst violation of the order and the bounds by `(categories,)` outputs."""
        bounds = bound_inequalities(self.num_buckets, self.output_min, self.output_max)
        rules = itertools.chain(self.inequalities(), bounds)
        return measure(rules, np.asarray(weights), "categories")

    def inequalities(self) -> Iterator[Inequalities]:
        """Yields the order, if there is one."""
        if self.pairs:
            words = "increasing along the declared order of {0}"
            yield Inequalities("monotonicity", (0,), words, np.array(self.pairs), [-1, 1])
