"""Initial weights that obey the simpler rules."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import keras
import numpy as np
from keras import ops
from numpy.typing import ArrayLike

from tf_energy._checks import check_number, invalid
from tf_energy.lattice.layers.base import Identifier
from tf_energy.lattice.ops.backend import (
    Tensor,
    uniform,
)
from tf_energy.lattice.ops.kronecker import fixed_bias, initial_signs, scale_limits
from tf_energy.lattice.serialization import Configurable, register
from tf_energy.lattice.spec.calibrator_rules import parse_keypoints
from tf_energy.lattice.spec.lattice_rules import LatticeRules, parse_joint_unimodalities
from tf_energy.lattice.spec.shapes import (
    Direction,
    Directions,
    JointUnimodalities,
    Monotonicity,
    Unimodality,
    parse_bounds,
    parse_increasing,
    per_input,
)


class _Initializer(Configurable, keras.initializers.Initializer):
    def __call__(self, shape: Sequence[int], dtype: str | None = None, **_: object) -> Tensor:
        return _tensor(self._values(tuple(shape)), shape, dtype)

    def _values(self, shape: tuple[int, ...]) -> ArrayLike:
        raise NotImplementedError


@register
class LinearInitializer(_Initializer):
    """Starts a `(vertices, units)` lattice kernel as a sum of ramps, valleys and peaks.

    Each constrained input gets an equal share of the range. If there is none, all inputs ramp.

    Args:
        lattice_sizes: The number of vertices along each input.
        monotonicities: For each input `"increasing"` or `"none"`.
        output_min: The least initial output.
        output_max: The greatest.
        unimodalities: For each input `"valley"`, `"peak"` or `"none"`.

    >>> np.array(LinearInitializer([2, 2], [1, 1], 0, 1)((4, 1))).ravel().tolist()
    [0.0, 0.5, 0.5, 1.0]
    """

    def __init__(
        self,
        lattice_sizes: Sequence[int],
        monotonicities: Directions,
        output_min: float,
        output_max: float,
        unimodalities: Directions = None,
    ) -> None:
        owner = type(self).__name__
        self._rules = LatticeRules.parse(owner, lattice_sizes, monotonicities, unimodalities)
        self.lattice_sizes = lattice_sizes
        self.monotonicities, self.unimodalities = monotonicities, unimodalities
        self.output_min, self.output_max = _check_range(owner, output_min, output_max)

    def _values(self, shape: tuple[int, ...]) -> ArrayLike:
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
    """Starts a `(vertices, units)` lattice kernel at random values that rise along every input.

    All units start alike.

    Args:
        lattice_sizes: The number of vertices along each input.
        output_min: The least initial output.
        output_max: The greatest.
        unimodalities: For each input `"valley"`, `"peak"` or `"none"`. Such an input rises away
            from its valley, or towards its peak.

    >>> grid = np.array(RandomMonotonicInitializer([3, 3], 0, 1)((9, 1))).reshape(3, 3)
    >>> bool((np.diff(grid, axis=0) >= 0).all() and (np.diff(grid, axis=1) >= 0).all())
    True
    """

    def __init__(
        self,
        lattice_sizes: Sequence[int],
        output_min: float,
        output_max: float,
        unimodalities: Directions = None,
    ) -> None:
        owner = type(self).__name__
        self._rules = LatticeRules.parse(owner, lattice_sizes, None, unimodalities)
        self.lattice_sizes, self.unimodalities = lattice_sizes, unimodalities
        self.output_min, self.output_max = _check_range(owner, output_min, output_max)

    def _values(self, shape: tuple[int, ...]) -> ArrayLike:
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
    """Starts a `(keypoints, units)` calibrator kernel as a curve that spans a range.

    Args:
        output_min: The least initial output.
        output_max: The greatest.
        monotonicity: `"decreasing"` makes the curve fall. Otherwise it rises.
        keypoints: If given, the curve is a straight line over them. Otherwise its rises are equal.

    >>> np.array(UniformOutputInitializer(0, 1, "increasing", [0, 1, 4])((3, 1))).ravel().tolist()
    [0.0, 0.25, 0.75]
    """

    def __init__(
        self,
        output_min: float,
        output_max: float,
        monotonicity: Direction,
        keypoints: ArrayLike | None = None,
    ) -> None:
        owner = type(self).__name__
        self.output_min, self.output_max = _check_range(owner, output_min, output_max)
        self.monotonicity = Monotonicity.parse("monotonicity", owner, monotonicity)
        self.keypoints = (
            None if keypoints is None else parse_keypoints("keypoints", owner, keypoints)
        )

    def _values(self, shape: tuple[int, ...]) -> ArrayLike:
        gaps = np.diff(self.keypoints[: shape[0]]) if self.keypoints else np.ones(shape[0] - 1)
        start, end = (self.output_min, self.output_max)[:: self.monotonicity or 1]
        return np.r_[start, (end - start) * gaps / gaps.sum()][:, None]


@register
class KFLRandomMonotonicInitializer(Configurable, keras.initializers.Initializer):
    """Starts the factors of a Kronecker-factored lattice at random, sorted along monotone inputs.

    Args:
        monotonicities: For each input `"increasing"` or `"none"`.
        init_min: The least value of a factor.
        init_max: The greatest.
        seed: Seeds the draws, together with `keras.utils.set_random_seed`.

    >>> factors = KFLRandomMonotonicInitializer(["increasing"])((1, 4, 1, 1), scale=np.ones((1, 1)))
    >>> bool((np.diff(np.ravel(factors)) >= 0).all())
    True
    """

    def __init__(
        self,
        monotonicities: Directions,
        init_min: float = 0.5,
        init_max: float = 1.5,
        seed: int | None = None,
    ) -> None:
        self.monotonicities, self.seed = monotonicities, seed
        self.init_min, self.init_max = _check_range(type(self).__name__, init_min, init_max, "init")

    def __call__(
        self, shape: Sequence[int], scale: Tensor, dtype: str | None = None, **_: object
    ) -> Tensor:
        """Returns `(1, size, units * inputs, terms)` factors for `(units, terms)` scales."""
        signs = np.where(ops.convert_to_numpy(scale) < 0, -1, 1)[:, None]
        units, _, terms = signs.shape
        owner, rank = type(self).__name__, shape[2] // units
        rising = per_input("monotonicities", owner, self.monotonicities, rank, parse_increasing)
        draws = uniform((shape[1], units, rank, terms), self.seed)
        draws = np.where(np.array(rising)[:, None], signs * np.sort(signs * draws, axis=0), draws)
        values = self.init_min + (self.init_max - self.init_min) * draws.reshape(shape)
        return _tensor(values, shape, dtype)


class _FromBounds(_Initializer):
    def __init__(self, output_min: float | None, output_max: float | None) -> None:
        self.output_min, self.output_max = output_min, output_max
        self._bounds = parse_bounds(type(self).__name__, output_min, output_max)


@register
class ScaleInitializer(_FromBounds):
    """Starts `(units, terms)` Kronecker scales with alternating signs, as large as bounds allow.

    With a single bound they all take the one sign that it allows.

    Args:
        output_min: A lower bound on the output, or `None`.
        output_max: An upper bound, or `None`.

    >>> np.array(ScaleInitializer(0, 1)((1, 3))).tolist()
    [[0.5, -0.5, 0.5]]
    """

    def _values(self, shape: tuple[int, ...]) -> ArrayLike:
        _, high = scale_limits(self._bounds)
        return initial_signs(shape[1], self._bounds) * (high if 0 < high < math.inf else 1)


@register
class BiasInitializer(_FromBounds):
    """Starts a `(units,)` Kronecker bias in the middle of two bounds, at a single one, or at 0.

    Args:
        output_min: A lower bound on the output, or `None`.
        output_max: An upper bound, or `None`.

    >>> np.array(BiasInitializer(0, 1)((2,))).tolist()
    [0.5, 0.5]
    """

    def _values(self, shape: tuple[int, ...]) -> ArrayLike:
        return fixed_bias(self._bounds)


def lattice_initializer(
    kernel_initializer_id: Identifier,
    lattice_sizes: Sequence[int],
    monotonicities: Directions,
    output_min: float | None,
    output_max: float | None,
    unimodalities: Directions = None,
    joint_unimodalities: JointUnimodalities = None,
    init_min: float | None = None,
    init_max: float | None = None,
) -> keras.Initializer:
    """Finds the kernel initializer that a `Lattice` with these arguments would use.

    Args:
        kernel_initializer_id: A `kernel_initializer` as `Lattice` takes it.
        lattice_sizes: The number of vertices along each input.
        monotonicities: For each input `"increasing"` or `"none"`.
        output_min: A lower bound on the output, or `None`.
        output_max: An upper bound, or `None`.
        unimodalities: For each input `"valley"`, `"peak"` or `"none"`.
        joint_unimodalities: `(inputs, "valley" or "peak")` tuples.
        init_min: With `init_max`, the range of the initial weights, in place of the default one.
        init_max: See `init_min`.

    Returns:
        A Keras initializer of `(vertices, units)` kernels.

    >>> lattice_initializer("linear_initializer", [2, 2], [1, 0], 0, 5).output_max
    5.0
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
    kernel_initializer_id: Identifier,
    monotonicities: Directions,
    output_min: float | None,
    output_max: float | None,
    init_min: float | None = None,
    init_max: float | None = None,
) -> keras.Initializer:
    """Finds the kernel initializer that a `KroneckerFactoredLattice` would use.

    Args:
        kernel_initializer_id: A `kernel_initializer` as that layer takes it.
        monotonicities: For each input `"increasing"` or `"none"`.
        output_min: A lower bound on the output, or `None`.
        output_max: An upper bound, or `None`.
        init_min: With `init_max`, the range of the initial weights, in place of the default one.
        init_max: See `init_min`.

    Returns:
        A Keras initializer. Ours draws from `[0, 1]` if there is a bound, else from `[0.5, 1.5]`.

    >>> factor_initializer("kfl_random_monotonic_initializer", [1, 0], None, None).init_min
    0.5
    """
    ends = (0.5, 1.5) if output_min is None and output_max is None else (0.0, 1.0)
    if (init_min, init_max) != (None, None):
        ends = _check_range("create_kernel_initializer", init_min, init_max, "init")
    names = "kflrandommonotonicinitializer", "randommonotonicinitializer"
    if _spelling(kernel_initializer_id) in names:
        return KFLRandomMonotonicInitializer(monotonicities, *ends)
    return keras.initializers.get(kernel_initializer_id)


def create_scale_initializer(
    scale_initializer_id: Identifier, output_min: float | None, output_max: float | None
) -> keras.Initializer:
    """Finds the scale initializer that a `KroneckerFactoredLattice` would use.

    Args:
        scale_initializer_id: `"scale_initializer"`, or a Keras initializer or its name.
        output_min: A lower bound on the output, or `None`.
        output_max: An upper bound, or `None`.

    Returns:
        A Keras initializer of `(units, terms)` scales.

    >>> np.array(create_scale_initializer("scale_initializer", 0, None)((1, 2))).tolist()
    [[1.0, 1.0]]
    """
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


def _spelling(identifier: Identifier) -> str | None:
    """One spelling for `"linear_initializer"` and `"LinearInitializer"`."""
    return identifier.lower().replace("_", "") if isinstance(identifier, str) else None


def _check_range(
    owner: str, low: float | None, high: float | None, prefix: str = "output"
) -> tuple[float, float]:
    low = check_number(f"{prefix}_min", owner, low)
    high = check_number(f"{prefix}_max", owner, high)
    if low > high:
        raise invalid(f"{prefix}_min", owner, f"at most {prefix}_max ({high:g})", low)
    return low, high


def _tensor(values: ArrayLike, shape: Sequence[int], dtype: str | None) -> Tensor:
    values = np.broadcast_to(values, tuple(shape))
    return ops.convert_to_tensor(values, dtype or keras.config.floatx())
