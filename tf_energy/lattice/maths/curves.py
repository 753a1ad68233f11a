"""Piecewise-linear curves that are flat beyond their end keypoints."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

# Up to this many keypoints, a product with every ramp beats looking for the right segment.
_MAX_RAMPS = 48


def piecewise_linear(
    inputs: tf.Tensor, keypoints: np.ndarray | tf.Tensor, heights: tf.Tensor
) -> tf.Tensor:
    """Returns the outputs of some curves, `(batch, curves)`.

    Args:
        inputs: `(batch, curves)`, or `(batch, 1)` if the curves share them.
        keypoints: `(curves, keypoints)`, or `(1, keypoints)` if the curves share them.
        heights: `(keypoints, curves)`: the first output, then the rise of each segment.
    """
    count, curves = heights.shape
    if count > _MAX_RAMPS or not isinstance(keypoints, np.ndarray):
        return _by_search(inputs, tf.convert_to_tensor(keypoints, inputs.dtype), heights)
    first, rises = tf.split(heights, [1, -1])
    starts = keypoints[:, :-1].astype(inputs.dtype.as_numpy_dtype)
    # relu6 clips at both ends in one pass, hence the factor 6.
    slopes = (6 / np.diff(keypoints)).astype(starts.dtype)
    if inputs.shape[1] == len(keypoints) == 1:
        return first + tf.matmul(tf.nn.relu6((inputs - starts) * slopes), rises / 6)
    ramps = tf.nn.relu6((tf.transpose(inputs)[:, None] - starts[..., None]) * slopes[..., None])
    sums = tf.matmul(tf.transpose(rises / 6)[:, None], ramps)
    return first + tf.transpose(tf.reshape(sums, [curves, -1]))


def ramp_sums(inputs: tf.Tensor, gaps: tf.Tensor, heights: tf.Tensor) -> tf.Tensor:
    """Returns `(batch, curves)` outputs of curves that may differ from row to row.

    Args:
        inputs: `(batch, curves or 1)`, measured from the first keypoint.
        gaps: `(batch or 1, curves, keypoints - 1)` lengths of the segments. Zeros make steps.
        heights: `(batch or 1, curves, keypoints)`, as in `piecewise_linear`.
    """
    first, rises = tf.split(heights, [1, -1], axis=2)
    into = inputs[..., None] - _sums_before(gaps)
    # The floor keeps the square of a gap, which the gradient divides by, above zero.
    ramps = tf.nn.relu6(into * (6 / tf.maximum(gaps, 1e-18)))
    return first[..., 0] + tf.reduce_sum(ramps * rises, axis=2) / 6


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


def _by_search(inputs: tf.Tensor, keypoints: tf.Tensor, heights: tf.Tensor) -> tf.Tensor:
    count, curves = heights.shape
    x = tf.clip_by_value(inputs + tf.zeros_like(keypoints[:, 0]), keypoints[:, 0], keypoints[:, -1])
    rows = tf.reshape(tf.transpose(x), [keypoints.shape[0], -1])
    segment = (
        tf.searchsorted(keypoints[:, 1:-1], rows, side="right")
        if count > 2
        else tf.zeros_like(rows, tf.int32)
    )
    segment = tf.transpose(tf.reshape(segment, [x.shape[1], -1]))

    def at_segment(*tables: tf.Tensor) -> list[tf.Tensor]:
        """Looks up `(segments, columns)` tables with a single gather."""
        columns = tables[0].shape[1]
        rows = tf.reshape(tf.stack(tables, axis=-1), [-1, len(tables)])
        return tf.unstack(tf.gather(rows, segment * columns + tf.range(columns)), axis=-1)

    points = tf.transpose(keypoints)
    start, gap = at_segment(points[:-1], points[1:] - points[:-1])
    base, rise = at_segment(tf.cumsum(heights[:-1]), heights[1:])
    return tf.ensure_shape(base + rise * ((x - start) / tf.maximum(gap, 1e-18)), [None, curves])
