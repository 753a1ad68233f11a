"""Piecewise-linear curves, and means of shifted and scaled steps."""

from __future__ import annotations

import numpy as np
from keras import ops

from tf_energy.lattice.ops.backend import (
    Tensor,
    constant,
    count_up_to,
    gather,
    matmul,
    split,
    transposed,
)

# Up to this many keypoints, a product with every ramp beats looking for the right segment.
_MAX_RAMPS = 48
# The square of a gap, which a gradient divides by, must stay above zero.
_NARROWEST = 1e-18
# Each step with its height.
ACTIVATIONS = {"relu6": (ops.relu6, 6), "sigmoid": (ops.sigmoid, 1)}
REDUCTIONS = ("mean", "geometric_mean", "none")
_MAX_SUMMED_BY_PRODUCT = 32


def piecewise_linear(x: Tensor, keypoints: Tensor, heights: Tensor, finite: bool = False) -> Tensor:
    """Returns `(inputs, curves, batch)` outputs of curves that are flat beyond their ends.

    It adds up one clipped ramp a segment, which is monotone even after rounding. For a single
    input, that axis may be left out everywhere.

    Args:
        x: `(inputs, batch)`.
        keypoints: `(inputs or 1, keypoints)`, in the dtype of `x`. Padding repeats the last.
        heights: `(inputs, curves, keypoints)`: the first output, then the rise of each segment.
        finite: Whether all of `x` is. The first output is then one more ramp, always complete,
            which spares its gradient a pass over the batch.
    """
    starts, ends = keypoints[..., :-1, None], keypoints[..., 1:, None]
    # relu6 clips at both ends in one pass, hence the factor 6.
    slopes = 6 / ops.maximum(ends - starts, _NARROWEST)
    if finite:
        in_front = [[0, 0]] * (len(starts.shape) - 2) + [[1, 0], [0, 0]]
        starts = ops.pad(starts, in_front, constant_values=-np.inf)
        slopes = ops.pad(slopes, in_front, constant_values=1)
    ramps = ops.cast(ops.relu6((ops.expand_dims(x, -2) - starts) * slopes), heights.dtype)
    if finite:
        return matmul(heights / 6, ramps)
    first, rises = split(heights, [1, -1], axis=-1)
    return first + matmul(rises / 6, ramps)


def layer_curves(
    inputs: Tensor, heights: Tensor, keypoints: Tensor, extrapolate: bool = False
) -> Tensor:
    """Returns `(batch, curves)` outputs of curves that are stored as a layer stores them.

    Args:
        inputs: `(batch, curves)`, or `(batch, 1)` if the curves share them.
        heights: `(keypoints, curves)`.
        keypoints: `(curves or 1, keypoints)`.
        extrapolate: Whether the outer segments go on beyond the end keypoints.
    """
    count, curves = heights.shape
    if count > _MAX_RAMPS or keypoints.shape[0] > 1:
        outputs = _by_search(inputs, heights, keypoints)
    elif inputs.shape[1] == 1:
        x = ops.reshape(inputs, [-1])
        outputs = transposed(piecewise_linear(x, keypoints[0], transposed(heights)))
    else:
        by_input = ops.expand_dims(transposed(heights), 1)
        outputs = piecewise_linear(transposed(inputs), keypoints, by_input)
        outputs = transposed(ops.reshape(outputs, [curves, -1]))
    if not extrapolate:
        return outputs
    slopes = heights[1:] / ops.maximum(transposed(keypoints[:, 1:] - keypoints[:, :-1]), _NARROWEST)
    below, above = ops.relu(keypoints[:, 0] - inputs), ops.relu(inputs - keypoints[:, -1])
    return outputs - below * slopes[0] + above * slopes[-1]


def spaced(keypoints: Tensor, logits: Tensor) -> Tensor:
    """Returns `(curves, keypoints)` between the same ends, given the logits of their gaps."""
    first, last = keypoints[:, :1], keypoints[:, -1:]
    # Written out, because oneDNN is as slow to set up a softmax as a transpose.
    gaps = ops.exp(logits - ops.stop_gradient(ops.max(logits, 1, keepdims=True)))
    before = ops.cumsum(ops.pad(gaps[:, :-1], [[0, 0], [1, 0]]), axis=1)
    starts = ops.minimum(first + (last - first) * (before / ops.sum(gaps, 1, keepdims=True)), last)
    return ops.concatenate([starts, ops.broadcast_to(last, [logits.shape[0], 1])], axis=1)


def ramp_sums(inputs: Tensor, gaps: Tensor, heights: Tensor) -> Tensor:
    """Returns `(batch, curves)` outputs of curves that may differ from row to row.

    Args:
        inputs: `(batch, curves or 1)`, measured from the first keypoint.
        gaps: `(batch or 1, curves, keypoints - 1)` lengths of the segments. Zeros make steps.
        heights: `(batch or 1, curves, keypoints)`, as in `piecewise_linear`.
    """
    first, rises = split(heights, [1, -1], axis=2)
    into = inputs[..., None] - _sums_before(gaps)
    ramps = ops.relu6(into * (6 / (gaps + _NARROWEST)))
    return ops.squeeze(first, 2) + ops.sum(ramps * rises, axis=2) / 6


def is_missing(inputs: Tensor, sentinel: float | None) -> Tensor:
    """Returns where `inputs` are NaN or equal to `sentinel`."""
    missing = ops.isnan(inputs)
    return missing if sentinel is None else missing | (inputs == constant(sentinel, inputs))


def _sums_before(values: Tensor) -> Tensor:
    """The exclusive running sum along the last axis. For short rows a product is faster."""
    count = values.shape[-1]
    if count > _MAX_RAMPS:
        return ops.cumsum(values, axis=-1) - values
    return ops.matmul(values, constant(np.tri(count, k=-1).T, values))


def _by_search(inputs: Tensor, heights: Tensor, keypoints: Tensor) -> Tensor:
    """Looks up each input's segment. `keypoints` has one row, or one for each curve."""
    count, curves = heights.shape
    x = ops.maximum(ops.minimum(inputs, keypoints[:, -1]), keypoints[:, 0])
    rows = ops.reshape(transposed(x), [keypoints.shape[0], -1])
    segment = count_up_to(keypoints[:, 1:-1], rows) if count > 2 else ops.zeros_like(rows, "int32")
    segment = ops.transpose(ops.reshape(segment, [x.shape[1], -1]))
    points = ops.broadcast_to(transposed(keypoints), heights.shape)
    gaps = ops.maximum(points[1:] - points[:-1], _NARROWEST)
    table = ops.stack([points[:-1], gaps, ops.cumsum(heights[:-1], 0), heights[1:]], axis=-1)
    found = gather(ops.reshape(table, [-1, 4]), segment * curves + constant(range(curves), segment))
    start, gap, base, rise = ops.unstack(found, axis=-1)
    return base + rise * ((x - start) / gap)


def cdf(
    inputs: Tensor,
    locations: Tensor,
    scales: Tensor | None = None,
    *,
    activation: str,
    reduction: str,
    sparsity_factor: float,
    epsilon: float,
) -> Tensor:
    """Returns `(batch, units)`, or `(batch, inputs // sparsity_factor, units)` if not reduced.

    Args:
        inputs: `(batch, inputs)`.
        locations: `(batch or 1, inputs, steps, units // sparsity_factor)`.
        scales: One number, four axes that broadcast to `locations`, or `None` for 1.
        activation: A key of `ACTIVATIONS`.
        reduction: One of `REDUCTIONS`.
        sparsity_factor: Each unit sees one in this many inputs.
        epsilon: Added under the logarithm of a geometric mean.
    """
    step, height = ACTIVATIONS[activation]
    _, count, steps, width = locations.shape
    groups, units = round(count / sparsity_factor), round(width * sparsity_factor)
    # Steps and units share one long last axis, which keeps every loop contiguous.
    x, starts = inputs[..., None], ops.reshape(locations, [-1, count, steps * width])
    if scales is not None and len(scales.shape) < 4:
        scales = ops.reshape(scales, [1, 1, 1, 1])
    if scales is None:
        levels = step(x - starts)
    elif tuple(scales.shape[2:]) != (1, 1):
        spread = scales + constant(np.zeros((count, steps, width)), scales)
        levels = step((x - starts) * ops.reshape(spread, [-1, count, steps * width]))
    elif locations.shape[0] == scales.shape[0] == 1:
        levels = step(x * scales[..., 0] - starts * scales[..., 0])  # Spares a pass over the batch.
    else:
        levels = step((x - starts) * scales[..., 0])
    if reduction == "mean" and units % width == 0:
        totals = ops.sum(ops.reshape(levels, [-1, groups, steps * units]), axis=1)
        if width > _MAX_SUMMED_BY_PRODUCT:
            totals = ops.sum(ops.reshape(totals, [-1, steps, width]), axis=1)
        else:  # XLA would fuse the gradient of a second sum into a loop that it cannot vectorize.
            adder = constant(np.tile(np.eye(width), (steps, 1)), totals)
            totals = matmul(ops.reshape(totals, [-1, steps * width]), adder)
        return ops.reshape(totals, [-1, units]) / (groups * steps * height)
    totals = ops.sum(ops.reshape(levels, [-1, steps, width]), axis=1)
    shares = ops.reshape(totals, [-1, groups, units]) / (steps * height)
    if reduction == "geometric_mean":
        return ops.exp(ops.mean(ops.log(shares + epsilon), axis=1))
    return ops.mean(shares, axis=1) if reduction == "mean" else shares
