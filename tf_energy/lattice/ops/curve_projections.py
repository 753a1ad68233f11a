"""Making curves obey their rules, whether they are stored as outputs or as heights."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np
from keras import ops

from tf_energy.lattice.ops.backend import (
    Tensor,
    Transform,
    add_all,
    clip,
    constant,
    gather,
    matmul,
    split,
    widened,
)
from tf_energy.lattice.ops.gradients import (
    LONG_REACH,
    SHORT_REACH,
    NormalComponent,
    normal_component,
)
from tf_energy.lattice.ops.monotone import envelope_mean, min_max, pool_grid, simplex_threshold
from tf_energy.lattice.ops.solvers import DEFAULT_EFFORT, DenseSolver, System, on_columns
from tf_energy.lattice.spec.calibrator_rules import CurveRules
from tf_energy.lattice.spec.inequalities import as_matrix

# The solver works on dense matrices. Longer curves get the repair alone.
_MAX_DENSE_KEYPOINTS = 1024
# Up to this many keypoints, running sums are a product, which XLA does faster than a scan.
_MAX_SUMMED_BY_PRODUCT = 64
# Neighbouring rows of a convexity nearly oppose each other, and settle sooner with more weight.
_CONVEX_PENALTY = 3


def curve_projection(rules: Sequence[CurveRules]) -> Transform:
    """Returns a function that makes `(keypoints, curves)` outputs obey their rules.

    Shorter curves are padded, coming and going, by repeating their last output. Curves without
    convexity take one pass. The others are projected as heights, where their rules are far better
    conditioned, so training needs `curve_normal_component`.

    Args:
        rules: One for each curve, or a single one for all.
    """
    bent, chosen = _bent(rules)
    if not chosen:
        return lambda outputs: _order(rules, outputs)
    length, approach = max(len(rule.keypoints) for rule in chosen), _approach(chosen)

    def bend(outputs: Tensor) -> Tensor:
        close = _sums(widened(approach(_rises(outputs[:length]))))
        exact = _sums(_hull(chosen, _order(chosen, _pad(chosen, close, length))))
        return _pad(chosen, ops.cast(exact, outputs.dtype), outputs.shape[0])

    bend_chosen = on_columns(bent, bend)
    return lambda outputs: _order(rules, bend_chosen(outputs))


def curve_normal_component(rules: Sequence[CurveRules], every: bool) -> NormalComponent | None:
    """Returns the normal component that suits `curve_projection`, if any curve needs one.

    Args:
        rules: One for each curve.
        every: Whether curves that are monotone but not convex get one too.
    """
    bent, chosen = _bent(rules)
    parts: list[tuple[list[bool], NormalComponent]] = []
    if chosen:
        length = max(len(rule.keypoints) for rule in chosen)
        in_heights = normal_component(_approach(chosen), offset_rows=1)

        def bend(outputs: Tensor, gradient: Tensor) -> Tensor:
            part = in_heights(_rises(outputs[:length]), _sums(gradient[:length], backwards=True))
            return ops.pad(_rises(part, backwards=True), [[0, outputs.shape[0] - length], [0, 0]])

        parts.append((bent, bend))
    plain = [every and bool(r.monotonicity) and not b for r, b in zip(rules, bent, strict=True)]
    if any(plain):
        parts.append((plain, normal_component(_pooling(list(itertools.compress(rules, plain))))))

    def normal(outputs: Tensor, gradient: Tensor) -> Tensor:
        found = []
        for marks, part in parts:
            columns = np.flatnonzero(marks)
            own = part(gather(outputs, columns, axis=1), gather(gradient, columns, axis=1))
            spread = gather(own, np.maximum(np.cumsum(marks) - 1, 0), axis=1)
            found.append(spread * constant(marks, spread))
        return add_all(found)

    return normal if parts else None


def heights_projection(rules: CurveRules, effort: int = DEFAULT_EFFORT) -> Transform:
    """Returns the projection of a `(keypoints, curves)` kernel of a first output and then rises."""
    box = _heights_box([rules], len(rules.keypoints))
    if not _is_coupled(rules):
        return lambda kernel: clip(kernel, *box)
    approach = _approach([rules], effort)

    def project(kernel: Tensor) -> Tensor:
        outputs = _sums(clip(widened(approach(kernel)), *box))
        outputs = clip(outputs, *_box([rules], len(rules.keypoints)))
        heights = _hull([rules], outputs) if _bends(rules) else _rises(outputs)
        return ops.cast(clip(heights, *box), kernel.dtype)

    return project


def heights_normal_component(
    rules: CurveRules, effort: int = DEFAULT_EFFORT
) -> NormalComponent | None:
    """Returns the normal component that suits `heights_projection`, unless that is a mere clip."""
    if not _is_coupled(rules):
        return None
    # A free curve has a bound at every keypoint, and each height moves all the later ones.
    crowded = not (rules.monotonicity or _bends(rules))
    reach = LONG_REACH if crowded or _bends(rules) else SHORT_REACH
    return normal_component(_approach([rules], effort), 1, reach=reach, crowded=crowded)


def _bent(rules: Sequence[CurveRules]) -> tuple[list[bool], list[CurveRules]]:
    """Which curves have a convexity that binds, and their rules: once if they agree."""
    bent = [_bends(rule) for rule in rules]
    chosen = [rule for rule, is_bent in zip(rules, bent, strict=True) if is_bent]
    return bent, chosen[:1] if len(set(chosen)) == 1 else chosen


def _is_coupled(rules: CurveRules) -> bool:
    """Whether a rule joins heights. A bound at the start of a monotone curve binds just one."""
    meets_min = rules.monotonicity <= 0 and math.isfinite(rules.output_min)
    meets_max = rules.monotonicity >= 0 and math.isfinite(rules.output_max)
    return _bends(rules) or meets_min or meets_max


def _bends(rules: CurveRules) -> bool:
    return any(stop > first + 1 for first, stop, _ in rules.convex_runs)


def _approach(rules: Sequence[CurveRules], effort: int = DEFAULT_EFFORT) -> Transform:
    """Moves coupled heights towards the nearest feasible ones. Several curves must all bend."""
    if rules[0].monotonicity and not _bends(rules[0]):
        return _within_budget(rules[0])
    length = max(len(rule.keypoints) for rule in rules)
    if length > _MAX_DENSE_KEYPOINTS:
        return lambda heights: clip(heights, *_heights_box(rules, length))
    penalty = _CONVEX_PENALTY if _bends(rules[0]) else 1
    return DenseSolver([_system(rule, length) for rule in rules], effort, penalty)


def _within_budget(rules: CurveRules) -> Transform:
    """The nearest heights of a monotone curve with a bound at its far end.

    All heights give up the same amount, as far as their own limits allow.
    """
    sign, (low, high) = rules.monotonicity, _heights_box([rules], len(rules.keypoints))
    # Mirrored, a decreasing curve is an increasing one.
    start, end = (sign * bound for bound in (rules.output_min, rules.output_max)[::sign])
    clamps = (rules.clamp_min, rules.clamp_max)[::sign]

    def project(heights: Tensor) -> Tensor:
        first, rises = split(sign * heights, [1, -1])
        if math.isinf(start):
            amount = simplex_threshold(rises, end - first[0], unlimited=1)
        else:
            parts = rises if clamps[0] else ops.concatenate([first - start, rises], 0)
            amount = simplex_threshold(parts, end - start)
        return clip(heights - sign * (amount if clamps[1] else ops.relu(amount)), low, high)

    return project


def _pooling(rules: Sequence[CurveRules]) -> Transform:
    """The nearest outputs of monotone curves. Their padding stays as it is."""

    def pool(outputs: Tensor) -> Tensor:
        length = outputs.shape[0]
        real = np.arange(length)[:, None] < [len(rule.keypoints) for rule in rules]
        signs = constant([rule.monotonicity for rule in rules], outputs)
        rising = ops.where(real, signs * outputs, ops.max(signs * outputs, axis=0))
        pooled = signs * pool_grid(rising, [length], np.ones((1, 1), bool))
        return ops.where(real, clip(pooled, *_box(rules, length)), outputs)

    return pool


def _system(rules: CurveRules, length: int) -> System:
    """The rules on `length` heights, less those that the others imply."""
    count = len(rules.keypoints)
    low, high = (limits[:, 0] for limits in _box([rules], count))
    # Some shapes are extreme only at their ends.
    if rules.monotonicity or rules.convexity == -1:
        low[1:-1] = -np.inf
    if rules.monotonicity or rules.convexity == 1:
        high[1:-1] = np.inf
    shapes = [as_matrix([rule], length)[0].toarray() for rule in rules.inequalities() if rule.axes]
    if rules.monotonicity and rules.convexity in (1, -1):  # One end has the least slope.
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


def _sums(heights: Tensor, backwards: bool = False) -> Tensor:
    """Running sums down the rows. `backwards` gives the transposed map, for gradients."""
    if heights.shape[0] > _MAX_SUMMED_BY_PRODUCT:
        sums = ops.cumsum(ops.flip(heights, 0) if backwards else heights, 0)
        return ops.flip(sums, 0) if backwards else sums
    lower = np.tri(heights.shape[0])
    return matmul(constant(lower.T if backwards else lower, heights), heights)


def _rises(outputs: Tensor, backwards: bool = False) -> Tensor:
    """The inverse of `_sums`."""
    if backwards:
        return outputs - ops.pad(outputs[1:], [[0, 1], [0, 0]])
    return outputs - ops.pad(outputs[:-1], [[1, 0], [0, 0]])


def _box(rules: Sequence[CurveRules], length: int) -> tuple[np.ndarray, np.ndarray]:
    """The `(length, curves)` limits that bounds and clamps put on each output."""
    low = np.tile([rule.output_min for rule in rules], (length, 1)).astype(float)
    high = np.tile([rule.output_max for rule in rules], (length, 1)).astype(float)
    for curve, rule in enumerate(rules):
        for keypoint, bound in rule.pinned.items():
            rows = slice(keypoint, None if keypoint else 1)
            low[rows, curve] = high[rows, curve] = bound
    return low, high


def _order(rules: Sequence[CurveRules], outputs: Tensor) -> Tensor:
    """Enforces monotonicity, bounds and clamps in one pass."""
    outputs = clip(outputs, *_box(rules, outputs.shape[0]))
    directions = np.array([rule.monotonicity for rule in rules])
    if not directions.any():
        return outputs
    signs = constant(directions, outputs)
    return ops.where(directions != 0, signs * envelope_mean(signs * outputs), outputs)


def _hull(rules: Sequence[CurveRules], outputs: Tensor) -> Tensor:
    """The heights of the greatest convex curve below, or the least concave one above.

    Each run of segments has its own hull, which keeps the ends, the order and the range.
    """
    length = outputs.shape[0]
    padded = [np.pad(rule.keypoints, (0, length - len(rule.keypoints)), "edge") for rule in rules]
    inputs = np.stack(padded, axis=1)
    signs, labels = np.ones((length - 1, len(rules))), np.indices((length - 1, len(rules)))[0]
    for curve, rule in enumerate(rules):
        for start, stop, sign in rule.convex_runs:
            signs[start:stop, curve], labels[start:stop, curve] = sign, start
    spans = inputs[None, 1:] - inputs[:-1, None]
    per_span = constant(signs / np.where(spans > 0, spans, 1), outputs)
    chords = (outputs[None, 1:] - outputs[:-1, None]) * per_span
    heights = min_max(chords, labels) * constant(signs * np.diff(inputs, axis=0), outputs)
    return ops.concatenate([outputs[:1], heights], axis=0)


def _pad(rules: Sequence[CurveRules], outputs: Tensor, length: int) -> Tensor:
    """Repeats the last real output of each curve up to `length` rows."""
    last = np.array([len(rule.keypoints) - 1 for rule in rules])
    if last.min() == length - 1:
        return outputs
    rows = np.broadcast_to(np.minimum(np.arange(length)[:, None], last), (length, outputs.shape[1]))
    return gather(ops.reshape(outputs, [-1]), rows * rows.shape[1] + np.arange(rows.shape[1]))
