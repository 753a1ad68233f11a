"""The last stage of the search: small lattices, boosted on all folds at once.

Each axis of a lattice is a ramp on one feature, so a lattice is like a decision tree that asks the
same questions on every branch, and whose answers change gradually.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

import numpy as np

from tf_energy._losses import Link
from tf_energy.lattice.fitting.newton import CrossValidated, LinearFit
from tf_energy.lattice.fitting.problem import Problem
from tf_energy.lattice.fitting.ramps import LEVELS, Ramps, common_categories
from tf_energy.lattice.fitting.splits import Splits
from tf_energy.lattice.spec.fitted import Term

# The share of the held-out loss that the lattices must save.
LATTICE_GAIN = 0.002
ROUNDS, PATIENCE = 200, 10
# Fewer rows than this could not tell a gain from luck.
BOOSTING_ROWS = 60
# Boosting starts from this share of the curves and pairs, so that it errs in other ways than they.
KEPT = 0.55
# Classes are smoothed as by this many rows, or a few easy ones would drive the logits ever higher.
SMOOTHING_ROWS = 2

RANK = 5
# The ramps that a round chooses among, and the share of them drawn regardless of past use.
CANDIDATES, EXPLORATION = 96, 0.6
# The rows that choose: a share of all, up to a number.
SAMPLE, LARGEST_SAMPLE = 0.6, 6000
# The rate grows and the ridges shrink by this many rounds: a table that gains for long is precise.
RATE, TOP_RATE, GROWTH_ROUNDS = 0.2, 0.7, 60
# The candidates and the rows that choose grow with them, up to this factor.
TOP_EFFORT = 2.0
# In rows: of the vertex values, and of the slopes that judge a ramp.
RIDGE, SLOPE_RIDGE = 2.0, 5.0
# The prior correlation of neighbouring vertices.
CORRELATION = 0.3
# A round fits as many lattices at once as have this many weights of corners on the rows.
_NUMBERS_PER_BATCH = 2**20


@dataclasses.dataclass(frozen=True, eq=False)
class Result:
    """A model, with its `(units, rows)` scores on the first rows, and those of each fold."""

    terms: list[Term]
    intercept: np.ndarray
    scores: np.ndarray
    fold_scores: np.ndarray


def blend_with_lattices(
    base: CrossValidated,
    splits: Splits,
    ramps: Ramps,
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
        ramps: The candidates for axes.
        rounds: The most rounds of boosting.
        random: The source of all choices.
        report: Called after each round.
    """
    fit, problem = base.fit, _smoothed(base.fit.problem)
    if len(set(ramps.columns)) < 2 or problem.rows < BOOSTING_ROWS:
        return None
    left_out, values, kept = splits.left_out, base.values, slice(None)
    if splits.are_small(problem.weights):
        # Folds this small, as in a time-ordered split, only judge. One more has all rows.
        left_out, kept = np.r_[left_out, left_out[:1] & False], slice(-1, None)
        values = np.r_[values, fit.values[None]]
    shares = _starting_shares(fit, ramps.features)

    def start(each: np.ndarray) -> np.ndarray:
        return fit.evaluate(shares * (fit.structure.to_terms @ each.T).T)

    starts, weights = np.array([start(each) for each in values]), problem.weights * ~left_out
    booster = Booster(problem.take(slice(None), np.float32), ramps, starts, weights, random)
    folds, rows = np.nonzero(splits.validation)
    validated, weights = problem.take(rows), splits.validation[folds, rows]
    before = base.scores[folds, :, rows].T

    def loss(scores: np.ndarray, share: float) -> float:
        blend = before + share * (scores[folds, :, rows].T - before)
        return float(validated.losses(blend) @ weights / weights.sum())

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
    # The base chose its terms on the validation rows too, so they favour it.
    share = min(1.0, 1.2 * share + 0.15)
    final = booster.on_all_rows(kept, length, start(fit.values))
    terms, intercept = fit.terms(1 - share * (1 - shares))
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


def _starting_shares(fit: LinearFit, free: set[int]) -> np.ndarray:
    """The share of each vertex value that boosting starts from.

    It is 1 for what boosting could not learn again, and near 1 if there is little noise.
    """
    problem = fit.problem
    gradient, curvature = problem.derivatives(fit.scores)
    centred = fit.scores - fit.scores.mean(axis=1, keepdims=True)
    signal = (curvature**2 * centred**2 @ problem.weights).sum() + 1e-300
    share = max(KEPT, 1 - np.sqrt((gradient**2 @ problem.weights).sum() / signal))
    shares = np.ones(fit.values.shape[1])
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


class Booster:
    """Adds a lattice to each unit of each fold's model in a round.

    Args:
        problem: The rows, in float32.
        ramps: The candidates for axes.
        scores: `(folds, units, rows)` to start from.
        weights: `(folds, rows)`, with 0 for the rows that a fold leaves out.
        random: The source of candidates and of the rows that choose among them.
    """

    def __init__(
        self,
        problem: Problem,
        ramps: Ramps,
        scores: np.ndarray,
        weights: np.ndarray,
        random: np.random.Generator,
    ) -> None:
        self._problem, self._ramps, self._random = problem, ramps, random
        self.scores = scores.astype(np.float32, order="C")
        self._weights = weights[:, None, None].astype(np.float32)
        self._rank = min(RANK, len(ramps.curves))
        neighbours = np.array([[1, CORRELATION], [CORRELATION, 1]])
        self._penalty = np.linalg.inv(functools.reduce(np.kron, [neighbours] * self._rank))
        self._counts = np.bincount(ramps.columns)[ramps.columns]
        self._uses = np.zeros(len(ramps.curves))
        self._rounds: list[tuple[np.ndarray, np.ndarray]] = []
        batch = max(1, _NUMBERS_PER_BATCH // (2**self._rank * problem.rows))
        self._corners = np.empty((2, batch, 2**self._rank, problem.rows), np.float32)

    def step(self, chosen: np.ndarray | None = None) -> None:
        """Adds a round, on the best `(lattices, rank)` ramps unless they are given."""
        problem, growth = self._problem, 1 + len(self._rounds) / GROWTH_ROUNDS
        derivatives = np.stack(problem.derivatives(self.scores), axis=2) * self._weights
        derivatives = derivatives.reshape(-1, 2, problem.rows)
        row = (0.2 if problem.has_classes else float(derivatives[:, 1].mean())) / growth
        if chosen is None:
            chosen = self._choose(derivatives, SLOPE_RIDGE * row, min(growth, TOP_EFFORT))
        monotone, size = self._ramps.monotone[chosen], self._corners.shape[1]
        scores, values = self.scores.reshape(len(chosen), -1), []
        for start in range(0, len(chosen), size):
            batch = slice(start, start + size)
            corners, weighted = self._corners[:, : len(chosen[batch])]
            corners[:, 0] = 1
            for level, ramp in enumerate(chosen[batch].T):
                _split(corners, 2**level, self._ramps.outputs[ramp, None] * np.float32(1 / LEVELS))
            np.multiply(corners, derivatives[batch, 1:], out=weighted)
            grams = weighted @ corners.swapaxes(1, 2) + RIDGE * row / growth * self._penalty
            own = -np.linalg.solve(grams, corners @ derivatives[batch, 0, :, None])[..., 0]
            if problem.loss.link is not Link.IDENTITY:  # The quadratic model reaches no further.
                own = np.clip(own, -3, 3)
            own *= min(TOP_RATE, RATE * growth)
            _make_rising(own, abs(grams.sum(axis=2)), monotone[batch], monotone.sum(axis=1).max())
            scores[batch] += (own[:, None].astype(np.float32) @ corners)[:, 0]
            values.append(own)
        self._rounds.append((chosen, np.concatenate(values)))

    def on_all_rows(self, folds: slice, rounds: int, start: np.ndarray) -> Booster:
        """Returns some folds' first rounds, refitted on all rows from `(units, rows)` scores."""
        problem, count = self._problem, len(self.scores[folds])
        starts, weights = np.tile(start, (count, 1, 1)), np.tile(problem.weights, (count, 1))
        other = Booster(problem, self._ramps, starts, weights, self._random)
        for chosen, _ in self._rounds[:rounds]:
            other.step(chosen.reshape(len(self.scores), -1)[folds].reshape(-1, self._rank))
        return other

    def terms(self, scale: float) -> list[Term]:
        """Returns the lattices of the mean of the folds, times `scale`."""
        units, curves, scale = self._problem.units, self._ramps.curves, scale / len(self.scores)
        return [
            Term(
                position % units,
                tuple(curves[ramp] for ramp in ramps[::-1]),
                scale * values[position].reshape([2] * self._rank),
            )
            for chosen, values in self._rounds
            for position, ramps in enumerate(chosen)
        ]

    def _candidates(self, count: int) -> np.ndarray:
        """Draws ramps, more often those that were chosen lately or whose feature was."""
        columns, even = self._ramps.columns, self._counts**-0.6
        uses = self._uses + np.bincount(columns, self._uses)[columns] / self._counts
        chances = EXPLORATION * even / even.sum() + (1 - EXPLORATION) * uses / (uses.sum() or 1)
        return np.argsort(self._random.exponential(size=len(chances)) / chances)[:count]

    def _choose(self, derivatives: np.ndarray, ridge: float, effort: float) -> np.ndarray:
        """Returns `(lattices, rank)` ramps, each the best on a sample, given those before it."""
        lattices, _, rows = derivatives.shape
        tried = self._candidates(int(CANDIDATES * effort))
        size = int(min(effort * LARGEST_SAMPLE, min(SAMPLE * effort**2, 0.95) * rows + 1))
        sample = np.sort(self._random.choice(rows, size, replace=False))
        # A last row of ones gives each cell's totals.
        outputs = np.ones((len(tried) + 1, size), np.float32)
        np.multiply(
            self._ramps.outputs[tried].take(sample, 1), np.float32(1 / LEVELS), outputs[:-1]
        )
        means, squares = outputs[:-1].mean(axis=1), np.vecdot(outputs[:-1], outputs[:-1]) / size
        # A gradual ramp varies less than a step with the same mean.
        spread = (squares - means**2) / (means * (1 - means) + 1e-6)
        lowest = np.where(self._ramps.monotone[tried], 0, -np.inf).astype(np.float32)
        cells = np.empty((lattices, 2 ** (self._rank - 1), 2, size), np.float32)
        cells[:, 0] = derivatives.take(sample, 2)
        chosen = np.empty((lattices, self._rank), int)
        for level in range(self._rank):
            sums = cells[:, : 2**level].reshape(lattices, -1, size) @ outputs.T
            gradient, curvature = sums[:, 0::2], sums[:, 1::2]
            share = np.clip(curvature[..., :-1] / (abs(curvature[..., -1:]) + 1e-6), 0, 1)
            slopes = np.maximum(share * gradient[..., -1:] - gradient[..., :-1], lowest)
            gains = slopes**2 / (abs(spread * curvature[..., :-1] * (1 - share)) + ridge)
            gains = gains.sum(axis=1)
            np.put_along_axis(gains, chosen[:, :level], -1, 1)
            chosen[:, level] = gains.argmax(axis=1)
            if level + 1 < self._rank:
                _split(cells, 2**level, outputs[chosen[:, level], None, None])
        self._uses = 0.97 * self._uses + np.bincount(tried[chosen].ravel(), None, len(self._uses))
        return tried[chosen]


def _split(cells: np.ndarray, count: int, ramp: np.ndarray) -> None:
    """Divides the first `count` cells along axis 1 between the two ends of a ramp."""
    np.multiply(cells[:, :count], ramp, out=cells[:, count : 2 * count])
    cells[:, :count] -= cells[:, count : 2 * count]


def _make_rising(values: np.ndarray, mass: np.ndarray, monotone: np.ndarray, passes: int) -> None:
    """Makes `(lattices, vertices)` values rise along the marked `(lattices, rank)` axes.

    Neighbours that fall are pooled, in up to three `passes`. That can undo another axis, so a last
    pass only raises.
    """
    for pools in [True] * min(3, passes) + [False]:
        for level in np.flatnonzero(monotone.any(axis=0)):
            grid, weights = (each.reshape(len(values), -1, 2, 2**level) for each in (values, mass))
            low, high = grid[:, :, 0], grid[:, :, 1]
            falls = (low > high) & monotone[:, level, None, None]
            if pools:
                np.copyto(low, (grid * weights).sum(axis=2) / weights.sum(axis=2), where=falls)
            np.copyto(high, low, where=falls)
