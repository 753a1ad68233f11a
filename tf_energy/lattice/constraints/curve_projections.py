"""Making curves obey their rules, whether they are stored as outputs or as heights."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from scipy import sparse

from tf_energy.lattice.constraints import solver
from tf_energy.lattice.constraints.curve_rules import CurveRules
from tf_energy.lattice.constraints.inequalities import as_matrix
from tf_energy.lattice.constraints.solver import DEFAULT_EFFORT, Solver, Transform
from tf_energy.lattice.maths.envelopes import monotone_grid
from tf_energy.lattice.maths.isotonic import max_min

# Bounds on running sums of heights form a dense matrix. Longer curves get the repair alone.
_MAX_DENSE_KEYPOINTS = 1024


def curve_projection(rules: Sequence[CurveRules], effort: int = DEFAULT_EFFORT) -> Transform:
    """Returns a function that makes `(keypoints, curves)` outputs obey their rules.

    Shorter curves are padded, coming and going, by repeating their last output. Curves without
    convexity take one pass. The others take an iteration that is slow outside XLA.

    Args:
        rules: One for each curve, or a single one for all.
        effort: How hard to look for the nearest feasible outputs. Any value gives feasible ones.
    """
    bent = [bool(rule.convexity) and len(rule.keypoints) > 2 for rule in rules]
    if not any(bent):
        return lambda outputs: _order(rules, outputs)
    chosen = [rule for rule, is_bent in zip(rules, bent, strict=True) if is_bent]
    chosen = chosen[:1] if len(set(chosen)) == 1 else chosen
    length = max(len(rule.keypoints) for rule in chosen)
    systems = [as_matrix((i for i in rule.inequalities() if i.axes), length) for rule in chosen]
    approach = Solver(systems, *_box(chosen, length), effort)

    def bend(outputs: tf.Tensor) -> tf.Tensor:
        close = _pad(chosen, approach(outputs[:length]), length)
        return _pad(chosen, _hull(chosen, _order(chosen, close)), outputs.shape[0])

    bend_chosen = solver.on_columns(bent, solver.in_float64(bend))
    return lambda outputs: _order(rules, bend_chosen(outputs))


def heights_projection(
    rules: CurveRules, effort: int = DEFAULT_EFFORT, exact: bool = True
) -> Transform:
    """Returns the same for a `(keypoints, curves)` kernel of a first output and then rises.

    The optimizer steps in these coordinates, so distance is measured in them too. For `exact`,
    see `lattice_projection`.
    """
    length, sign = len(rules.keypoints), rules.monotonicity
    low, high = np.full((2, length, 1), [[[-np.inf]], [[np.inf]]])
    if sign:
        (low if sign > 0 else high)[1:] = 0
    low[0], high[0] = (bounds[0] for bounds in _box([rules], length))
    coupled = []
    for rule in rules.inequalities():
        if rule.rule == "convexity":
            coupled.append(rule)
        elif not rule.axes and rule.index[-1, 0] > 0:
            # The box covers the first output, and a monotone curve is extreme at its ends.
            coupled.append(dataclasses.replace(rule, index=rule.index[-1 if sign else 1 :]))
    if not any(len(rule.index) for rule in coupled):
        return lambda kernel: solver.clip(kernel, low, high)
    approach = None
    if length <= _MAX_DENSE_KEYPOINTS:
        matrix, floors = as_matrix(coupled, length)
        on_heights = matrix @ np.tri(length)
        on_heights[abs(on_heights) < 1e-15] = 0
        system = sparse.csr_array(on_heights), floors
        approach = Solver([system], low, high, effort, accuracy=1e-2, most=max(5, length // 4))
        if not exact:
            return solver.in_float64(approach)

    def project(kernel: tf.Tensor) -> tf.Tensor:
        outputs = _order([rules], tf.cumsum(approach(kernel) if approach else kernel))
        if rules.convexity:
            outputs = _hull([rules], outputs)
        return solver.clip(tf.concat([outputs[:1], outputs[1:] - outputs[:-1]], 0), low, high)

    return solver.in_float64(project)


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
    outputs = solver.clip(outputs, *_box(rules, length))
    directions = np.array([rule.monotonicity for rule in rules], int)
    if not directions.any():
        return outputs
    signs = tf.constant(np.where(directions < 0, -1, 1), outputs.dtype)
    return signs * monotone_grid(signs * outputs, [length], (directions != 0)[None])


def _hull(rules: Sequence[CurveRules], outputs: tf.Tensor) -> tf.Tensor:
    """The greatest convex curve below, or concave one above. It keeps ends, order and range."""
    length = outputs.shape[0]
    inputs = np.stack(
        [np.pad(r.keypoints, (0, length - len(r.keypoints)), "edge") for r in rules], 1
    )
    signs = np.array([rule.convexity for rule in rules], float)
    runs = inputs[None, 1:] - inputs[:-1, None]
    chords = signs * (outputs[None, 1:] - outputs[:-1, None]) / np.where(runs > 0, runs, 1)
    heights = signs * max_min(chords) * np.diff(inputs, axis=0)
    return tf.cumsum(tf.concat([outputs[:1], heights], axis=0))


def _pad(rules: Sequence[CurveRules], outputs: tf.Tensor, length: int) -> tf.Tensor:
    """Repeats the last real output of each curve up to `length` rows."""
    last = np.array([len(rule.keypoints) - 1 for rule in rules])
    if last.min() == length - 1:
        return outputs
    rows = np.broadcast_to(np.minimum(np.arange(length)[:, None], last), (length, outputs.shape[1]))
    return tf.gather(tf.reshape(outputs, [-1]), rows * rows.shape[1] + np.arange(rows.shape[1]))
