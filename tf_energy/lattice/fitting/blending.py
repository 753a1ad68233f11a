"""The last stage of the search: boosted lattices, blended with the curves and pairs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping

import numpy as np

from tf_energy.lattice.fitting.bases import Axis
from tf_energy.lattice.fitting.boosting import Booster
from tf_energy.lattice.fitting.newton import LinearFit
from tf_energy.lattice.fitting.problem import Problem
from tf_energy.lattice.fitting.ramps import Ramps, common_categories
from tf_energy.lattice.fitting.results import Judged, Result, terms_of
from tf_energy.lattice.fitting.splits import Splits

# The share of the held-out loss that the lattices must save.
LATTICE_GAIN = 0.002
ROUNDS, PATIENCE = 200, 10
# Fewer rows than this could not tell a gain from luck.
BOOSTING_ROWS = 60
# Boosting starts from this share of the curves and pairs, so that it errs in other ways than they.
KEPT = 0.55
# Classes are smoothed as by this many rows, or a few easy ones would drive the logits ever higher.
SMOOTHING_ROWS = 2


def blend_with_lattices(
    base: Judged,
    splits: Splits,
    effects: Mapping[Axis, np.ndarray],
    fixed: Collection[int],
    rounds: int | None,
    random: np.random.Generator,
    report: Callable[[str], None],
) -> Result | None:
    """Returns a blend of `base` and boosted lattices, unless held-out rows gain too little.

    Each fold chooses its own lattices, and says when to stop. Their values are then learned again
    from all rows, and the folds are averaged.

    Args:
        base: The curves and pairs.
        splits: The folds of their rows.
        effects: The axis and `(units, vertices)` curve of each feature that may join a lattice.
        fixed: The features whose keypoints the user chose.
        rounds: The most rounds of boosting.
        random: The source of all choices.
        report: Called after each round.
    """
    fit, problem = base.fit, _smoothed(base.fit.problem)
    ramps = Ramps(problem, effects, fixed, random)
    if len(set(ramps.columns)) < 2 or problem.rows < BOOSTING_ROWS:
        return None
    left_out, values, kept = splits.left_out, base.values, slice(None)
    if splits.are_small(problem.weights):
        # Folds this small, as in a time-ordered split, only judge. One more has all rows.
        left_out, kept = np.r_[left_out, left_out[:1] & False], slice(-1, None)
        values = np.r_[values, fit.values[None]]
    shares = _starting_shares(fit, effects)

    def start(each: np.ndarray) -> np.ndarray:
        return fit.evaluate(shares * (fit.structure.to_terms @ each.T).T)

    starts, weights = np.array([start(each) for each in values]), problem.weights * ~left_out
    booster = Booster(problem.take(slice(None), np.float32), ramps, starts, weights, random)
    folds, rows = np.nonzero(splits.judging)
    judged, weights = problem.take(rows), splits.judging[folds, rows]
    before = base.scores[folds, :, rows].T

    def loss(scores: np.ndarray, share: float) -> float:
        blend = before + share * (scores[folds, :, rows].T - before)
        return float(judged.losses(blend) @ weights / weights.sum())

    lowest, length, best = np.inf, 0, starts
    for done in range(1, (rounds or ROUNDS) + 1):
        report("lattices")
        booster.step()
        # The mean of the folds is less noisy than each, as is a blend with the base.
        if (latest := loss(booster.scores, 0.65)) < lowest * (1 - 5e-5):
            lowest, length, best = latest, done, booster.scores.copy()
        if done - length > max(PATIENCE, length // 4):
            break
    lowest, share = min((loss(best, each), each) for each in np.linspace(0, 1, 11))
    if not lowest < (1 - LATTICE_GAIN) * loss(best, 0):
        return None
    # The base chose its terms on the judging rows too, so they favour it.
    share = min(1.0, 1.2 * share + 0.15)
    final = booster.on_all_rows(kept, length, start(fit.values))
    terms, intercept = terms_of(fit, 1 - share * (1 - shares))
    scores = fit.scores + share * (final.scores.mean(axis=0) - fit.scores)
    shift = _recentring(fit.problem, fit.scores, scores)
    fold_scores = base.scores + share * (best[: len(base.scores)] - base.scores)
    terms += final.terms(share)
    return Result(terms, intercept + shift, scores + shift[:, None], fold_scores)


def _smoothed(problem: Problem) -> Problem:
    if not problem.has_classes:
        return problem
    shares = np.average(problem.labels, axis=1, weights=problem.weights, keepdims=True)
    labels = problem.labels + SMOOTHING_ROWS / problem.rows * (shares - problem.labels)
    return dataclasses.replace(problem, labels=labels)


def _starting_shares(fit: LinearFit, own: Collection[Axis]) -> np.ndarray:
    """The share of each vertex value that boosting starts from.

    It is 1 for what boosting could not learn again, and near 1 if there is little noise.
    """
    problem = fit.problem
    gradient, curvature = problem.derivatives(fit.scores)
    centred = fit.scores - fit.scores.mean(axis=1, keepdims=True)
    signal = (curvature**2 * centred**2 @ problem.weights).sum() + 1e-300
    share = max(KEPT, 1 - np.sqrt((gradient**2 @ problem.weights).sum() / signal))
    shares, free = np.ones(fit.values.shape[1]), {axis.curve.feature for axis in own}
    for basis, index in fit.structure.indices.items():
        if basis.axes and free.issuperset(basis.columns) and not basis.is_diagonal:
            feature = problem.outline.features[basis.columns[0]]
            if len(basis.axes) == 1 and feature.monotone:
                index = index[: len(feature.keypoints)]
            elif len(basis.axes) == 1 and feature.categorical:
                index = index[common_categories(basis.axes[0], problem.rows)]
            shares[index] = share
    return shares


def _recentring(problem: Problem, base: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """The `(units,)` shift that gives `scores` the same mean error as the base has."""
    shift = np.zeros((len(scores), 1))
    wanted = problem.derivatives(base)[0] @ problem.weights
    damping = problem.coupled_units
    for _ in range(5 * damping):
        gradient, curvature = (d @ problem.weights for d in problem.derivatives(scores + shift))
        shift[:, 0] -= np.clip((gradient - wanted) / (curvature + 1e-12), -1, 1) / damping
    return shift[:, 0]
