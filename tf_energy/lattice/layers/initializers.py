"""Initial weights that obey the simpler rules."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from tf_energy._checks import check_number, invalid
from tf_energy.lattice.ops.backend import (
    Tensor,
    uniform,
)
from tf_energy.lattice.ops.kronecker import fixed_bias, scale_limits
from tf_energy.lattice.serialization import Configurable, register
from tf_energy.lattice.spec.calibrator_rules import parse_keypoints
from tf_energy.lattice.spec.lattice_rules import LatticeRules, parse_joint_unimodalities
from tf_energy.lattice.spec.shapes import (
    Monotonicity,
    Unimodality,
    parse_bounds,
    parse_increasing,
    per_input,
)


class _Initializer(Configurable, keras.initializers.Initializer):
    def __call__(self, shape: Sequence[int], dtype: Any = None, **_: Any) -> Tensor:
        return _tensor(self._values(tuple(shape)), shape, dtype)

    def _values(self, shape: tuple[int, ...]) -> Any:
        raise NotImplementedError


@register
class LinearInitializer(_Initializer):
    """A lattice kernel that spans a range with one ramp, valley or peak a constrained input.

    If no input is constrained, all of them ramp.
    """

    def __init__(
        self,
        lattice_sizes: Sequence[int],
        monotonicities: Any,
        output_min: float,
        output_max: float,
        unimodalities: Any = None,
    ) -> None:
        owner = type(self).__name__
        self._rules = LatticeRules.parse(owner, lattice_sizes, monotonicities, unimodalities)
        self.lattice_sizes, self.monotonicities, self.unimodalities = (
            lattice_sizes,
            monotonicities,
            unimodalities,
        )
        self.output_min, self.output_max = _check_range(owner, output_min, output_max)

    def _values(self, shape: tuple[int, ...]) -> Any:
        rules, profiles = self._rules, []
        constrained = np.count_nonzero(rules.monotonicities + rules.unimodalities)
        for size, rises, turn in zip(
            rules.sizes, rules.monotonicities, rules.unimodalities, strict=True
        ):
            if turn:
                valley = np.floor(abs(np.arange(size) - (size - 1) / 2)) / ((size - 1) // 2)
                profiles.append(valley if turn > 0 else 1 - valley)
            else:
                profiles.append(np.linspace(0, float(rises or not constrained), size))
        grid = functools.reduce(np.add.outer, profiles) / (constrained or len(profiles))
        return self.output_min + (self.output_max - self.output_min) * grid.reshape(-1, 1)


@register
class RandomMonotonicInitializer(_Initializer):
    """A random lattice kernel that increases along every axis, the same for all units.

    Along an axis with a unimodality it increases away from the valley, or towards the peak.
    """

    def __init__(
        self,
        lattice_sizes: Sequence[int],
        output_min: float,
        output_max: float,
        unimodalities: Any = None,
    ) -> None:
        owner = type(self).__name__
        self._rules = LatticeRules.parse(owner, lattice_sizes, None, unimodalities)
        self.lattice_sizes, self.unimodalities = lattice_sizes, unimodalities
        self.output_min, self.output_max = _check_range(owner, output_min, output_max)

    def _values(self, shape: tuple[int, ...]) -> Any:
        steps = [
            turn * abs(np.arange(size) - size // 2) if turn else np.arange(size)
            for size, turn in zip(self._rules.sizes, self._rules.unimodalities, strict=True)
        ]
        level = functools.reduce(np.add.outer, steps).ravel()
        draws, ties = uniform((2, len(level)))
        values = np.empty(len(level))
        values[np.lexsort((ties, level))] = np.sort(draws)
        return self.output_min + (self.output_max - self.output_min) * values[:, None]


@register
class UniformOutputInitializer(_Initializer):
    """A calibrator kernel that spans a range in equal rises, or straight over `keypoints`."""

    def __init__(
        self, output_min: float, output_max: float, monotonicity: Any, keypoints: Any = None
    ) -> None:
        owner = type(self).__name__
        self.output_min, self.output_max = _check_range(owner, output_min, output_max)
        self.monotonicity = Monotonicity.parse("monotonicity", owner, monotonicity)
        self.keypoints = (
            None if keypoints is None else parse_keypoints("keypoints", owner, keypoints)
        )

    def _values(self, shape: tuple[int, ...]) -> Any:
        gaps = np.diff(self.keypoints[: shape[0]]) if self.keypoints else np.ones(shape[0] - 1)
        start, end = (self.output_min, self.output_max)[:: self.monotonicity or 1]
        return np.r_[start, (end - start) * gaps / gaps.sum()][:, None]


@register
class KFLRandomMonotonicInitializer(_Initializer):
    """Uniform Kronecker factors, sorted along monotone inputs as the sign of each scale needs."""

    def __init__(
        self,
        monotonicities: Any,
        init_min: float = 0.5,
        init_max: float = 1.5,
        seed: int | None = None,
    ) -> None:
        self.monotonicities, self.seed = monotonicities, seed
        self.init_min, self.init_max = _check_range(type(self).__name__, init_min, init_max, "init")

    def __call__(self, shape: Sequence[int], scale: Any, dtype: Any = None, **_: Any) -> Tensor:  # type: ignore[override]
        """Returns `(1, size, units * inputs, terms)` factors for `(units, terms)` scales."""
        signs = np.where(ops.convert_to_numpy(scale) < 0, -1, 1)[:, None]
        units, _, terms = signs.shape
        rank = shape[2] // units
        rising = per_input(
            "monotonicities", type(self).__name__, self.monotonicities, rank, parse_increasing
        )
        draws = uniform((shape[1], units, rank, terms), self.seed)
        draws = np.where(np.array(rising)[:, None], signs * np.sort(signs * draws, axis=0), draws)
        return _tensor(
            self.init_min + (self.init_max - self.init_min) * draws.reshape(shape), shape, dtype
        )


class _FromBounds(_Initializer):
    def __init__(self, output_min: float | None, output_max: float | None) -> None:
        self.output_min, self.output_max = output_min, output_max
        self._bounds = parse_bounds(type(self).__name__, output_min, output_max)


@register
class ScaleInitializer(_FromBounds):
    """Kronecker scales of alternating sign, or of the one sign that a single bound allows."""

    def _values(self, shape: tuple[int, ...]) -> Any:
        low, high = scale_limits(self._bounds)
        if low == 0 or high == 0:
            return 1.0 if low == 0 else -1.0
        return (-1.0) ** np.arange(shape[1]) * (high if math.isfinite(high) else 1)


@register
class BiasInitializer(_FromBounds):
    """A Kronecker bias in the middle of two bounds, at a single one, or at 0."""

    def _values(self, shape: tuple[int, ...]) -> Any:
        return fixed_bias(self._bounds)


def lattice_initializer(
    kernel_initializer_id: Any,
    lattice_sizes: Sequence[int],
    monotonicities: Any,
    output_min: float | None,
    output_max: float | None,
    unimodalities: Any = None,
    joint_unimodalities: Any = None,
    init_min: float | None = None,
    init_max: float | None = None,
) -> keras.Initializer:
    """Returns the initializer that a `Lattice` with these arguments would use.

    `init_min` and `init_max`, given together, replace the bounds as its range.
    """
    owner, rank = "create_kernel_initializer", len(lattice_sizes)
    low, high = _default_range(*parse_bounds(owner, output_min, output_max))
    if (init_min, init_max) != (None, None):
        low, high = _check_range(owner, init_min, init_max, "init")
    turns = list(per_input("unimodalities", owner, unimodalities, rank, Unimodality.parse))
    joint = parse_joint_unimodalities(owner, joint_unimodalities, rank)
    for axes, direction in joint:
        for axis in axes:
            turns[axis] = Unimodality(direction)
    name = _spelling(kernel_initializer_id)
    if name == "randomuniformorlinearinitializer" and [len(axes) for axes, _ in joint] == [rank]:
        return keras.initializers.RandomUniform(low, high)
    if name in ("linearinitializer", "randomuniformorlinearinitializer"):
        return LinearInitializer(lattice_sizes, monotonicities, low, high, turns)
    if name == "randommonotonicinitializer":
        return RandomMonotonicInitializer(lattice_sizes, low, high, turns)
    return keras.initializers.get(kernel_initializer_id)


def factor_initializer(
    kernel_initializer_id: Any,
    monotonicities: Any,
    output_min: float | None,
    output_max: float | None,
    init_min: float | None = None,
    init_max: float | None = None,
) -> keras.Initializer:
    """Returns the kernel initializer that a `KroneckerFactoredLattice` would use."""
    ends = (0.5, 1.5) if output_min is None and output_max is None else (0.0, 1.0)
    if (init_min, init_max) != (None, None):
        ends = _check_range("create_kernel_initializer", init_min, init_max, "init")
    names = "kflrandommonotonicinitializer", "randommonotonicinitializer"
    if _spelling(kernel_initializer_id) in names:
        return KFLRandomMonotonicInitializer(monotonicities, *ends)
    return keras.initializers.get(kernel_initializer_id)


def create_scale_initializer(
    scale_initializer_id: Any, output_min: float | None, output_max: float | None
) -> keras.Initializer:
    """Returns the scale initializer that a `KroneckerFactoredLattice` would use."""
    if _spelling(scale_initializer_id) == "scaleinitializer":
        return ScaleInitializer(output_min, output_max)
    return keras.initializers.get(scale_initializer_id)


def _default_range(low: float, high: float) -> tuple[float, float]:
    """The bounds, with an open end at 0 or 1 or, if that leaves no room, 1 from the other."""
    if math.isinf(low):
        low = 0.0 if high > 0 else high - 1
    if math.isinf(high):
        high = 1.0 if low < 1 else low + 1
    return low, high


def _spelling(identifier: Any) -> str | None:
    """One spelling for `"linear_initializer"` and `"LinearInitializer"`."""
    return identifier.lower().replace("_", "") if isinstance(identifier, str) else None


def _check_range(owner: str, low: Any, high: Any, prefix: str = "output") -> tuple[float, float]:
    low, high = (
        check_number(f"{prefix}_min", owner, low),
        check_number(f"{prefix}_max", owner, high),
    )
    if low > high:
        raise invalid(f"{prefix}_min", owner, f"at most {prefix}_max ({high:g})", low)
    return low, high


def _tensor(values: Any, shape: Sequence[int], dtype: Any) -> Tensor:
    return ops.convert_to_tensor(
        np.broadcast_to(values, tuple(shape)), dtype or keras.config.floatx()
    )
