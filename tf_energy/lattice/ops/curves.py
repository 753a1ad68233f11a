"""Piecewise-linear curves, and means of shifted and scaled steps."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from tf_energy.lattice.ops.backend import transposed

# Up to this many keypoints, a product with every ramp beats looking for the right segment.
_MAX_RAMPS = 48


def piecewise_linear(x: tf.Tensor, keypoints: tf.Tensor, heights: tf.Tensor) -> tf.Tensor:
    """Returns `(inputs, curves, batch)` outputs of curves that are flat beyond their ends.

    It adds up one clipped ramp a segment, which is monotone even after rounding.

    Args:
        x: `(inputs, batch)`.
        keypoints: `(inputs or 1, keypoints)`, in the dtype of `x`. Padding repeats the last.
        heights: `(inputs, curves, keypoints)`: the first output, then the rise of each segment.
    """
    first, rises = tf.split(heights, [1, -1], axis=2)
    starts, gaps = keypoints[:, :-1, None], (keypoints[:, 1:] - keypoints[:, :-1])[..., None]
    # relu6 clips at both ends in one pass, hence the factor 6.
    ramps = tf.nn.relu6((x[:, None] - starts) * (6 / tf.maximum(gaps, 1e-18)))
    return first + tf.matmul(rises / 6, tf.cast(ramps, heights.dtype))


def fixed_curve(inputs: tf.Tensor, heights: tf.Tensor, keypoints: tf.Tensor) -> tf.Tensor:
    """Returns `(batch, curves)` for `(batch, curves or 1)` inputs and a layer's kernel."""
    count, curves = heights.shape
    if count > _MAX_RAMPS:
        return _by_search(inputs, heights, keypoints)
    heights = tf.reshape(transposed(heights), [inputs.shape[1], -1, count])
    outputs = piecewise_linear(transposed(inputs), keypoints, heights)
    return transposed(tf.reshape(outputs, [curves, -1]))


def moving_curve(
    inputs: tf.Tensor, heights: tf.Tensor, logits: tf.Tensor, keypoints: tf.Tensor
) -> tf.Tensor:
    """Returns `piecewise_linear` for curves whose keypoints are `spaced` by their own logits."""
    return _by_search(inputs, heights, spaced(keypoints, logits))


def spaced(keypoints: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """Returns `(curves, keypoints)` between the same ends, given the logits of their gaps."""
    first, last = keypoints[:, :1], keypoints[:, -1:]
    # Written out, because oneDNN is as slow to set up a softmax as a transpose.
    gaps = tf.exp(logits - tf.stop_gradient(tf.reduce_max(logits, 1, keepdims=True)))
    shares = tf.cumsum(gaps, axis=1, exclusive=True) / tf.reduce_sum(gaps, 1, keepdims=True)
    starts = tf.minimum(first + (last - first) * shares, last)
    return tf.concat([starts, tf.tile(last, [logits.shape[0], 1])], axis=1)


def ramp_sums(inputs: tf.Tensor, gaps: tf.Tensor, heights: tf.Tensor) -> tf.Tensor:
    """Returns `(batch, curves)` outputs of curves that may differ from row to row.

    Args:
        inputs: `(batch, curves or 1)`, measured from the first keypoint.
        gaps: `(batch or 1, curves, keypoints - 1)` lengths of the segments. Zeros make steps.
        heights: `(batch or 1, curves, keypoints)`, as in `piecewise_linear`.
    """
    first, rises = tf.split(heights, [1, -1], axis=2)
    into = inputs[..., None] - _sums_before(gaps)
    # The addend keeps the square of a gap, which the gradient divides by, above zero.
    ramps = tf.nn.relu6(into * (6 / (gaps + 1e-18)))
    return tf.squeeze(first, 2) + tf.reduce_sum(ramps * rises, axis=2) / 6


def is_missing(inputs: tf.Tensor, sentinel: float | None) -> tf.Tensor:
    """Returns where `inputs` are NaN or equal to `sentinel`."""
    missing = tf.math.is_nan(inputs)
    return (
        missing
        if sentinel is None
        else missing | tf.equal(inputs, tf.constant(float(sentinel), inputs.dtype))
    )


def _sums_before(values: tf.Tensor) -> tf.Tensor:
    """The exclusive running sum along the last axis. For short rows a product is faster."""
    count = values.shape[-1]
    if count > _MAX_RAMPS:
        return tf.cumsum(values, axis=-1, exclusive=True)
    return tf.tensordot(values, tf.constant(np.tri(count, k=-1).T, values.dtype), 1)


def _by_search(inputs: tf.Tensor, heights: tf.Tensor, keypoints: tf.Tensor) -> tf.Tensor:
    """Looks up each input's segment. `keypoints` has one row, or one for each curve."""
    count, curves = heights.shape
    x = tf.maximum(tf.minimum(inputs, keypoints[:, -1]), keypoints[:, 0])
    rows = tf.reshape(transposed(x), [keypoints.shape[0], -1])
    segment = (
        tf.searchsorted(keypoints[:, 1:-1], rows, side="right")
        if count > 2
        else tf.zeros_like(rows, tf.int32)
    )
    segment = tf.transpose(tf.reshape(segment, [x.shape[1], -1]))
    points = tf.broadcast_to(transposed(keypoints), heights.shape)
    gaps = tf.maximum(points[1:] - points[:-1], 1e-18)
    table = tf.stack([points[:-1], gaps, tf.cumsum(heights[:-1]), heights[1:]], axis=-1)
    found = tf.gather(tf.reshape(table, [-1, 4]), segment * curves + tf.range(curves))
    start, gap, base, rise = tf.unstack(found, axis=-1)
    return tf.ensure_shape(base + rise * ((x - start) / gap), [None, curves])


# Each step with its height.
ACTIVATIONS = {"relu6": (tf.nn.relu6, 6), "sigmoid": (tf.sigmoid, 1)}
REDUCTIONS = ("mean", "geometric_mean", "none")
_MAX_SUMMED_BY_PRODUCT = 32


def cdf(
    inputs: tf.Tensor,
    locations: tf.Tensor,
    scales: tf.Tensor | None,
    activation: str,
    reduction: str,
    sparsity_factor: int,
    epsilon: float,
) -> tf.Tensor:
    """Returns `(batch, units)`, or `(batch, inputs // sparsity_factor, units)` if not reduced.

    Args:
        inputs: `(batch, inputs)`.
        locations: `(batch or 1, inputs, steps, units // sparsity_factor)`.
        scales: Four axes that broadcast to `locations`, or `None` for 1.
        activation: A key of `ACTIVATIONS`.
        reduction: One of `REDUCTIONS`.
        sparsity_factor: Each unit sees one in this many inputs.
        epsilon: Added under the logarithm of a geometric mean.
    """
    step, height = ACTIVATIONS[activation]
    _, count, steps, width = locations.shape
    groups, units = count // sparsity_factor, width * sparsity_factor
    # Steps and units share one long last axis, which keeps every loop contiguous.
    x, starts = inputs[..., None], tf.reshape(locations, [-1, count, steps * width])
    if scales is None:
        levels = step(x - starts)
    elif scales.shape[2:] != (1, 1):
        spread = scales + tf.zeros([count, steps, width], scales.dtype)
        levels = step((x - starts) * tf.reshape(spread, [-1, count, steps * width]))
    elif locations.shape[0] == scales.shape[0] == 1:
        levels = step(x * scales[..., 0] - starts * scales[..., 0])  # Spares a pass over the batch.
    else:
        levels = step((x - starts) * scales[..., 0])
    if reduction == "mean":
        totals = tf.reduce_sum(tf.reshape(levels, [-1, groups, steps * units]), axis=1)
        if width > _MAX_SUMMED_BY_PRODUCT:
            totals = tf.reduce_sum(tf.reshape(totals, [-1, steps, width]), axis=1)
        else:  # XLA would fuse the gradient of a second sum into a loop that it cannot vectorize.
            adder = tf.constant(np.tile(np.eye(width), (steps, 1)), totals.dtype)
            totals = tf.matmul(tf.reshape(totals, [-1, steps * width]), adder)
        return tf.reshape(totals, [-1, units]) / (groups * steps * height)
    totals = tf.reduce_sum(tf.reshape(levels, [-1, steps, width]), axis=1)
    shares = tf.reshape(totals, [-1, groups, units]) / (steps * height)
    if reduction == "geometric_mean":
        return tf.exp(tf.reduce_mean(tf.math.log(shares + epsilon), axis=1))
    return shares
