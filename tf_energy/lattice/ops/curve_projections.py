"""Making curves obey their rules, whether they are stored as outputs or as heights."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tf_energy.lattice.ops.gradients import NormalComponent, normal_component
from tf_energy.lattice.ops.monotone import min_max, monotone_grid, pool_grid, simplex_threshold
from tf_energy.lattice.ops.products import Transform
from tf_energy.lattice.ops.solvers import DEFAULT_EFFORT, DenseSolver, System, clip, on_columns
from tf_energy.lattice.spec.calibrator_rules import CurveRules
from tf_energy.lattice.spec.inequalities import as_matrix

# The solver works on dense matrices. Longer curves get the repair alone.
_MAX_DENSE_KEYPOINTS = 1024
# Up to this many keypoints, running sums are a product, which XLA does faster than a scan.
_MAX_SUMMED_BY_PRODUCT = 64


def curve_projection(rules: Sequence[CurveRules], effort: int = DEFAULT_EFFORT) -> Transform:
    """Returns a function that makes `(keypoints, curves)` outputs obey their rules.

    Shorter curves are padded, coming and going, by repeating their last output. Curves without
    convexity take one pass. The others are projected as heights, where their rules are far better
    conditioned, so training needs `curve_normal_component`.

    Args:
        rules: One for each curve, or a single one for all.
        effort: How hard to look for the nearest feasible outputs. Any value gives feasible ones.
    """
    bent, chosen = _bent(rules)
    if not chosen:
        return lambda outputs: _order(rules, outputs)
    length, approach = max(len(rule.keypoints) for rule in chosen), _approach(chosen, effort)

    def bend(outputs: tf.Tensor) -> tf.Tensor:
        close = _sums(tf.cast(approach(_rises(outputs[:length])), tf.float64))
        exact = _sums(_hull(chosen, _order(chosen, _pad(chosen, close, length))))
        return _pad(chosen, tf.cast(exact, outputs.dtype), outputs.shape[0])

    bend_chosen = on_columns(bent, bend)
    return lambda outputs: _order(rules, bend_chosen(outputs))


def curve_normal_component(rules: Sequence[CurveRules], every: bool) -> NormalComponent | None:
    """Returns the steering that suits `curve_projection`, if any curve needs one.

    Args:
        rules: One for each curve.
        every: Whether curves that are monotone but not convex are steered too.
    """
    bent, chosen = _bent(rules)
    parts: list[tuple[list[bool], NormalComponent]] = []
    if chosen:
        length = max(len(rule.keypoints) for rule in chosen)
        in_heights = normal_component(_approach(chosen, DEFAULT_EFFORT), offset_rows=1)

        def bend(outputs: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
            part = in_heights(_rises(outputs[:length]), _sums(gradient[:length], backwards=True))
            return tf.pad(_rises(part, backwards=True), [[0, outputs.shape[0] - length], [0, 0]])

        parts.append((bent, bend))
    plain = [every and bool(r.monotonicity) and not b for r, b in zip(rules, bent, strict=True)]
    if any(plain):
        parts.append((plain, normal_component(_pooling(list(itertools.compress(rules, plain))))))

    def blocked(outputs: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
        found = []
        for marks, part in parts:
            columns = np.flatnonzero(marks)
            own = part(tf.gather(outputs, columns, axis=1), tf.gather(gradient, columns, axis=1))
            spread = tf.gather(own, np.maximum(np.cumsum(marks) - 1, 0), axis=1)
            found.append(spread * np.array(marks, float))
        return tf.add_n(found)

    return blocked if parts else None


def heights_projection(rules: CurveRules, effort: int = DEFAULT_EFFORT) -> Transform:
    """Returns the projection of a `(keypoints, curves)` kernel of a first output and then rises."""
    box = _heights_box([rules], len(rules.keypoints))
    if not _is_coupled(rules):
        return lambda kernel: clip(kernel, *box)
    approach = _approach([rules], effort)

    def project(kernel: tf.Tensor) -> tf.Tensor:
        outputs = _sums(clip(tf.cast(approach(kernel), tf.float64), *box))
        outputs = clip(outputs, *_box([rules], len(rules.keypoints)))
        heights = _hull([rules], outputs) if rules.convexity else _rises(outputs)
        return tf.cast(clip(heights, *box), kernel.dtype)

    return project


def heights_normal_component(
    rules: CurveRules, effort: int = DEFAULT_EFFORT
) -> NormalComponent | None:
    """Returns the steering that suits `heights_projection`, unless that is a mere clip."""
    if not _is_coupled(rules):
        return None
    return normal_component(_approach([rules], effort), offset_rows=1)


def _bent(rules: Sequence[CurveRules]) -> tuple[list[bool], list[CurveRules]]:
    """Which curves have a convexity that binds, and their rules: once if they agree."""
    bent = [_bends(rule) for rule in rules]
    chosen = [rule for rule, is_bent in zip(rules, bent, strict=True) if is_bent]
    return bent, chosen[:1] if len(set(chosen)) == 1 else chosen


def _is_coupled(rules: CurveRules) -> bool:
    """Whether a rule joins heights. A bound at the start of a monotone curve binds just one."""
    far = [rules.output_min] * (rules.monotonicity <= 0) + [rules.output_max] * (
        rules.monotonicity >= 0
    )
    return _bends(rules) or any(map(math.isfinite, far))


def _bends(rules: CurveRules) -> bool:
    return bool(rules.convexity) and len(rules.keypoints) > 2


def _approach(rules: Sequence[CurveRules], effort: int) -> Transform:
    """Moves coupled heights towards the nearest feasible ones. Several curves must all bend."""
    if rules[0].monotonicity and not _bends(rules[0]):
        return _within_budget(rules[0])
    length = max(len(rule.keypoints) for rule in rules)
    if length > _MAX_DENSE_KEYPOINTS:
        return lambda heights: clip(heights, *_heights_box(rules, length))
    return DenseSolver([_system(rule, length) for rule in rules], effort)


def _within_budget(rules: CurveRules) -> Transform:
    """The nearest heights of a monotone curve with a bound at its far end.

    All heights give up the same amount, as far as their own limits allow.
    """
    sign, (low, high) = rules.monotonicity, _heights_box([rules], len(rules.keypoints))
    # Mirrored, a decreasing curve is an increasing one.
    start, end = (sign * bound for bound in (rules.output_min, rules.output_max)[::sign])
    clamps = (rules.clamp_min, rules.clamp_max)[::sign]

    def project(heights: tf.Tensor) -> tf.Tensor:
        first, rises = tf.split(sign * heights, [1, -1])
        if math.isinf(start):
            amount = simplex_threshold(rises, end - first[0], unlimited=1)
        else:
            amount = simplex_threshold(
                rises if clamps[0] else tf.concat([first - start, rises], 0), end - start
            )
        return clip(heights - sign * (amount if clamps[1] else tf.nn.relu(amount)), low, high)

    return project


def _pooling(rules: Sequence[CurveRules]) -> Transform:
    """The nearest outputs of monotone curves. Their padding stays as it is."""
    signs = np.array([rule.monotonicity for rule in rules], float)

    def pool(outputs: tf.Tensor) -> tf.Tensor:
        length = outputs.shape[0]
        real = np.arange(length)[:, None] < [len(rule.keypoints) for rule in rules]
        rising = tf.where(real, signs * outputs, tf.reduce_max(signs * outputs, axis=0))
        pooled = signs * pool_grid(rising, [length], np.ones((1, 1), bool))
        return tf.where(real, clip(pooled, *_box(rules, length)), outputs)

    return pool


def _system(rules: CurveRules, length: int) -> System:
    """The rules on `length` heights, less those that the others imply."""
    count = len(rules.keypoints)
    low, high = (limits[:, 0] for limits in _box([rules], count))
    # Some shapes are extreme only at their ends.
    if rules.monotonicity or rules.convexity < 0:
        low[1:-1] = -np.inf
    if rules.monotonicity or rules.convexity > 0:
        high[1:-1] = np.inf
    shapes = [as_matrix([rule], length)[0].toarray() for rule in rules.inequalities() if rule.axes]
    if rules.monotonicity:  # It bends, so one end has the least slope.
        shapes[0] = shapes[0][[0 if rules.monotonicity == rules.convexity else -1]]
    bounded = np.isfinite(low) | np.isfinite(high)
    matrix = np.concatenate([*shapes, np.eye(count, length)[bounded]])
    zeros = np.zeros(len(matrix) - bounded.sum())
    return matrix @ np.tri(length), np.r_[zeros, low[bounded]], np.r_[zeros + np.inf, high[bounded]]


def _heights_box(rules: Sequence[CurveRules], length: int) -> tuple[np.ndarray, np.ndarray]:
    """The `(length, curves)` limits on each height alone."""
    signs = np.tile([rule.monotonicity for rule in rules], (length, 1))
    low, high = np.where(signs > 0, 0, -np.inf), np.where(signs < 0, 0, np.inf)
    low[0], high[0] = (bounds[0] for bounds in _box(rules, length))
    return low, high


def _sums(heights: tf.Tensor, backwards: bool = False) -> tf.Tensor:
    """Running sums down the rows. `backwards` gives the transposed map, for gradients."""
    if heights.shape[0] > _MAX_SUMMED_BY_PRODUCT:
        return tf.cumsum(heights, reverse=backwards)
    lower = np.tri(heights.shape[0])
    return tf.matmul(tf.constant(lower.T if backwards else lower, heights.dtype), heights)


def _rises(outputs: tf.Tensor, backwards: bool = False) -> tf.Tensor:
    """The inverse of `_sums`."""
    if backwards:
        return outputs - tf.pad(outputs[1:], [[0, 1], [0, 0]])
    return outputs - tf.pad(outputs[:-1], [[1, 0], [0, 0]])


def _box(rules: Sequence[CurveRules], length: int) -> tuple[np.ndarray, np.ndarray]:
    """The `(length, curves)` limits that bounds and clamps put on each output."""
    low = np.tile([rule.output_min for rule in rules], (length, 1)).astype(float)
    high = np.tile([rule.output_max for rule in rules], (length, 1)).astype(float)
    for curve, rule in enumerate(rules):
        for keypoint, bound in rule.pinned.items():
            rows = slice(keypoint, None if keypoint else 1)
            low[rows, curve] = high[rows, curve] = bound
    return low, high


def _order(rules: Sequence[CurveRules], outputs: tf.Tensor) -> tf.Tensor:
    """Enforces monotonicity, bounds and clamps in one pass."""
    length = outputs.shape[0]
    outputs = clip(outputs, *_box(rules, length))
    directions = np.array([rule.monotonicity for rule in rules], int)
    if not directions.any():
        return outputs
    signs = tf.constant(np.where(directions < 0, -1, 1), outputs.dtype)
    return signs * monotone_grid(signs * outputs, [length], (directions != 0)[None])


def _hull(rules: Sequence[CurveRules], outputs: tf.Tensor) -> tf.Tensor:
    """The heights of the greatest convex curve below, or the least concave one above.

    It keeps the ends, the order and the range.
    """
    length = outputs.shape[0]
    inputs = np.stack(
        [np.pad(r.keypoints, (0, length - len(r.keypoints)), "edge") for r in rules], 1
    )
    signs = np.array([rule.convexity for rule in rules], float)
    runs = inputs[None, 1:] - inputs[:-1, None]
    chords = signs * (outputs[None, 1:] - outputs[:-1, None]) / np.where(runs > 0, runs, 1)
    heights = signs * min_max(chords) * np.diff(inputs, axis=0)
    return tf.concat([outputs[:1], heights], axis=0)


def _pad(rules: Sequence[CurveRules], outputs: tf.Tensor, length: int) -> tf.Tensor:
    """Repeats the last real output of each curve up to `length` rows."""
    last = np.array([len(rule.keypoints) - 1 for rule in rules])
    if last.min() == length - 1:
        return outputs
    rows = np.broadcast_to(np.minimum(np.arange(length)[:, None], last), (length, outputs.shape[1]))
    return tf.gather(tf.reshape(outputs, [-1]), rows * rows.shape[1] + np.arange(rows.shape[1]))
