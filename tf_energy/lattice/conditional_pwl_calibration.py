"""A piecewise-linear curve whose keypoints are tensors, such as another model's outputs."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np
from keras import ops

from tf_energy._checks import check_integer, check_number, invalid
from tf_energy.lattice.ops.backend import (
    Tensor,
    constant,
    in_one_call,
    split,
)
from tf_energy.lattice.ops.curves import is_missing, ramp_sums
from tf_energy.lattice.spec.calibrator_rules import parse_keypoints
from tf_energy.lattice.spec.shapes import (
    Direction,
    Monotonicity,
)
from tf_energy.lattice.symbolic import accepts_keras_tensors, as_floats

__all__ = [
    "default_keypoint_input_parameters",
    "default_keypoint_output_parameters",
    "pwl_calibration_fn",
]


@accepts_keras_tensors
def pwl_calibration_fn(
    inputs: Tensor,
    keypoint_input_parameters: Tensor | None,
    keypoint_output_parameters: Tensor,
    keypoint_input_min: float = 0.0,
    keypoint_input_max: float = 1.0,
    keypoint_output_min: float = 0.0,
    keypoint_output_max: float = 1.0,
    units: int = 1,
    monotonicity: Direction = "none",
    clamp_min: bool = False,
    clamp_max: bool = False,
    is_cyclic: bool = False,
    missing_input_value: float | None = None,
    missing_output_value: float | None = None,
    return_derived_parameters: bool = False,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """Applies curves that obey their rules whatever the values of the parameters.

    Parameters have the shape `(batch or 1, units or 1, n)` or `(batch or 1, n)`.

    Args:
        inputs: `(batch, units)` or `(batch, 1)`.
        keypoint_input_parameters: `n = keypoints - 2` logits of the gaps after the first, whose
            logit is 0. `None` means two keypoints.
        keypoint_output_parameters: `n = keypoints - clamp_min - clamp_max - is_cyclic` logits of
            the outputs or, if increasing, of the rises. One more is the learned missing output.
        keypoint_input_min: The first keypoint.
        keypoint_input_max: The last keypoint.
        keypoint_output_min: The lower bound of the outputs.
        keypoint_output_max: Their upper bound.
        units: The number of curves.
        monotonicity: `"none"` or `"increasing"`.
        clamp_min: Whether an increasing curve starts at the lower bound.
        clamp_max: Whether it ends at the upper bound.
        is_cyclic: Whether the last output equals the first.
        missing_input_value: The input that stands for "missing". NaN then does too.
        missing_output_value: The output for it. By default it is learned.
        return_derived_parameters: Whether to return the gaps and the heights too.

    Returns:
        `(batch, units)`; or a tuple of that, the `(batch or 1, units, keypoints - 1)` gaps, and
        `(batch or 1, units, keypoints)` heights: the first output, then each rise.

    >>> rises = np.zeros((1, 2))  # In a model, the outputs of another layer.
    >>> y = pwl_calibration_fn(np.array([[0.0], [1.0]]), None, rises, monotonicity="increasing")
    >>> np.array(y, float).ravel().round(2).tolist()
    [0.33, 0.67]
    """
    owner = "pwl_calibration_fn"
    x, gap_logits, logits = as_floats(inputs, keypoint_input_parameters, keypoint_output_parameters)
    check_integer("units", owner, units)
    increasing = _is_increasing(owner, monotonicity, clamp_min, clamp_max, is_cyclic)
    first = check_number("keypoint_input_min", owner, keypoint_input_min)
    last = check_number("keypoint_input_max", owner, keypoint_input_max, minimum=first)
    low = check_number("keypoint_output_min", owner, keypoint_output_min)
    high = check_number("keypoint_output_max", owner, keypoint_output_max, minimum=low)
    if missing_output_value is not None and missing_input_value is None:
        allowed = "None without a `missing_input_value`"
        raise invalid("missing_output_value", owner, allowed, missing_output_value)
    if len(x.shape) != 2 or x.shape[1] not in (1, units):
        raise invalid("inputs", owner, f"of shape (batch, 1) or (batch, {units})", tuple(x.shape))

    gap_logits = constant(np.zeros((1, 0)), x) if gap_logits is None else gap_logits
    gap_logits = _per_unit("keypoint_input_parameters", gap_logits, units)
    logits, count = _per_unit("keypoint_output_parameters", logits, units), gap_logits.shape[2] + 2
    learns_missing = missing_input_value is not None and missing_output_value is None
    expected = count - clamp_min - clamp_max - is_cyclic + learns_missing
    if logits.shape[2] != expected:
        allowed = f"{expected} long in its last axis, for {count} keypoints and these options"
        raise invalid("keypoint_output_parameters", owner, allowed, tuple(logits.shape))
    missing = (None if v is None else float(v) for v in (missing_input_value, missing_output_value))
    curve = _Curve(first, last, low, high, increasing, clamp_min, clamp_max, is_cyclic, *missing)
    outputs, gaps, heights = in_one_call(curve, by_row=True)(x, gap_logits, logits)
    return (outputs, gaps, heights) if return_derived_parameters else outputs


@dataclasses.dataclass(frozen=True)
class _Curve:
    """`pwl_calibration_fn` with its options checked."""

    first: float
    last: float
    low: float
    high: float
    increasing: bool
    clamp_min: bool
    clamp_max: bool
    is_cyclic: bool
    missing_input: float | None
    missing_output: float | None

    def __call__(self, x: Tensor, gap_logits: Tensor, logits: Tensor) -> tuple[Tensor, ...]:
        gaps, span = (self.last - self.first) * _shares(gap_logits), self.high - self.low
        imputed = self.missing_output
        if self.missing_input is not None and imputed is None:
            logits, imputed = logits[..., :-1], self.low + span * ops.sigmoid(logits[..., -1])
        if self.increasing:
            heights = span * _shares(logits)
            heights = _with_zero_first(heights) if self.clamp_min else heights
            heights = heights if self.clamp_max else _without_last(heights)
        else:
            levels = span * ops.sigmoid(logits)
            if self.is_cyclic:
                levels = ops.concatenate([levels, levels[..., :1]], axis=2)
            heights = levels - _with_zero_first(_without_last(levels))
        if self.low:
            heights = heights + constant(self.low * np.eye(1, heights.shape[2]), x)
        if self.missing_input is None:
            return ramp_sums(x - self.first, gaps, heights), gaps, heights
        missing = is_missing(x, self.missing_input)
        outputs = ramp_sums(ops.where(missing, 0.0, x - self.first), gaps, heights)
        return ops.where(missing, imputed, outputs), gaps, heights


def default_keypoint_input_parameters(
    num_keypoints: int | None = None, keypoints: Sequence[float] | None = None, units: int = 1
) -> Tensor:
    """Makes the `keypoint_input_parameters` that put the keypoints in given places.

    Args:
        num_keypoints: The number of evenly spaced keypoints, if `keypoints` are not given.
        keypoints: Increasing inputs. Only the ratios of their gaps count.
        units: The number of curves.

    Returns:
        `(1, units, keypoints - 2)` logits.

    >>> np.array(default_keypoint_input_parameters(4)).tolist()
    [[[0.0, 0.0]]]
    """
    owner = "default_keypoint_input_parameters"
    if keypoints is None:
        keypoints = range(check_integer("num_keypoints", owner, num_keypoints, 2))
    gaps = np.diff(parse_keypoints("keypoints", owner, keypoints))
    if num_keypoints not in (None, len(gaps) + 1):
        allowed = f"the length of `keypoints`, {len(gaps) + 1}"
        raise invalid("num_keypoints", owner, allowed, num_keypoints)
    repeats = (1, check_integer("units", owner, units), 1)
    return ops.convert_to_tensor(np.tile(np.log(gaps[1:] / gaps[0]), repeats), "float32")


def default_keypoint_output_parameters(
    num_keypoints: int,
    units: int = 1,
    monotonicity: Direction = "none",
    is_cyclic: bool = False,
    clamp_min: bool = False,
    clamp_max: bool = False,
    derived_missing_output: bool = False,
) -> Tensor:
    """Makes the `keypoint_output_parameters` of a flat curve or, if increasing, of equal rises.

    Args:
        num_keypoints: The number of keypoints.
        units: The number of curves.
        monotonicity: `"none"` or `"increasing"`.
        is_cyclic: Whether the last output equals the first.
        clamp_min: Whether the curve starts at its lower bound.
        clamp_max: Whether it ends at its upper bound.
        derived_missing_output: Whether the output for a missing input is learned.

    Returns:
        `(1, units, n)` zeros, with the `n` that `pwl_calibration_fn` expects for these options.

    >>> tuple(default_keypoint_output_parameters(5, monotonicity=1, clamp_min=True).shape)
    (1, 1, 4)
    """
    owner = "default_keypoint_output_parameters"
    _is_increasing(owner, monotonicity, clamp_min, clamp_max, is_cyclic)
    count = check_integer("num_keypoints", owner, num_keypoints, 2)
    count += derived_missing_output - clamp_min - clamp_max - is_cyclic
    return ops.zeros((1, check_integer("units", owner, units), count))


def _is_increasing(
    owner: str, monotonicity: Direction, clamp_min: bool, clamp_max: bool, is_cyclic: bool
) -> bool:
    direction = Monotonicity.parse("monotonicity", owner, monotonicity)
    if direction < 0:
        allowed = "'none' or 'increasing' (negate the inputs to reverse it)"
        raise invalid("monotonicity", owner, allowed, monotonicity)
    if direction and is_cyclic:
        raise invalid("is_cyclic", owner, "False when `monotonicity` is set", is_cyclic)
    if not direction and (clamp_min or clamp_max):
        argument = "clamp_min" if clamp_min else "clamp_max"
        raise invalid(argument, owner, "False unless `monotonicity` is set", True)
    return bool(direction)


def _per_unit(argument: str, parameters: Tensor, units: int) -> Tensor:
    shaped = parameters[:, None] if len(parameters.shape) == 2 else parameters
    if len(shaped.shape) != 3 or shaped.shape[1] not in (1, units) or shaped.shape[2] is None:
        allowed = f"of shape (batch or 1, {units}, n) or (batch or 1, n)"
        raise invalid(argument, "pwl_calibration_fn", allowed, tuple(parameters.shape))
    return shaped if shaped.shape[1] == units else ops.tile(shaped, [1, units, 1])


def _with_zero_first(values: Tensor) -> Tensor:
    return ops.pad(values, [[0, 0], [0, 0], [1, 0]])


def _without_last(values: Tensor) -> Tensor:
    # The gradient of a split is several times cheaper than that of a slice.
    return split(values, [-1, 1], axis=2)[0]


def _shares(logits: Tensor) -> Tensor:
    every = _with_zero_first(logits)
    return ops.softmax(every) if logits.shape[2] else every + 1
