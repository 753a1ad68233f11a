"""Piecewise-linear curves that are flat beyond their end keypoints."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from tf_energy.lattice.maths.layout import transposed

# Up to this many keypoints, a product with every ramp beats looking for the right segment.
_MAX_RAMPS = 48


def piecewise_linear(inputs: tf.Tensor, heights: tf.Tensor, keypoints: tf.Tensor) -> tf.Tensor:
    """Returns the outputs of some curves, `(batch, curves)`.

    Args:
        inputs: `(batch, curves)`, or `(batch, 1)` if the curves share them.
        heights: `(keypoints, curves)`: the first output, then the rise of each segment.
        keypoints: `(1, keypoints)`.
    """
    count, curves = heights.shape
    if count > _MAX_RAMPS:
        return _by_search(inputs, heights, keypoints)
    first, rises = tf.split(heights, [1, -1])
    # relu6 clips at both ends in one pass, hence the factor 6.
    starts, slopes = keypoints[:, :-1], 6 / (keypoints[:, 1:] - keypoints[:, :-1])
    if inputs.shape[1] == 1:
        ramps = tf.nn.relu6((transposed(inputs) - transposed(starts)) * transposed(slopes))
        return first + transposed(tf.matmul(rises / 6, ramps, transpose_a=True))
    ramps = tf.nn.relu6((transposed(inputs)[:, None] - starts[..., None]) * slopes[..., None])
    sums = tf.matmul(transposed(rises / 6)[:, None], ramps)
    return first + transposed(tf.reshape(sums, [curves, -1]))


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
