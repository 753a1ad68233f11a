"""The default search: curves, then pairs, then higher lattices, each only if held-out rows gain."""

from __future__ import annotations

import copy
import dataclasses
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from tf_energy.lattice.fitting import bases
from tf_energy.lattice.fitting.bases import Axis, Basis
from tf_energy.lattice.fitting.boosting import Booster
from tf_energy.lattice.fitting.newton import LinearFit
from tf_energy.lattice.fitting.pairs import rank_pairs
from tf_energy.lattice.fitting.problem import Problem
from tf_energy.lattice.fitting.ramps import Ramps, common_categories
from tf_energy.lattice.fitting.rules import Structure
from tf_energy.lattice.fitting.splits import Splits
from tf_energy.lattice.spec.fitted import Term

INTERACTIONS = ("none", "pairs", "auto")
# The rows that choose the terms and train the higher lattices. Curves and pairs learn from all.
SEARCH_ROWS = 100_000
# The pairs that may join in each round, and the features among which interactions are sought.
PAIRS = (8, 8)
INTERACTING_FEATURES = 150
# The share of the held-out loss that pairs, and that higher lattices, must save.
PAIR_GAIN, LATTICE_GAIN = 0.001, 0.002
ROUNDS, PATIENCE = 200, 10
# Fewer rows than this could not tell a gain from luck.
BOOSTING_ROWS = 60
# Boosting starts from this share of the curves and pairs, so that it errs in other ways than they.
KEPT = 0.55


@dataclasses.dataclass(frozen=True, eq=False)
class Result:
    """A model, with its `(units, rows)` scores on the first rows, and those of each fold."""

    terms: list[Term]
    intercept: np.ndarray
    scores: np.ndarray
    fold_scores: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class _Judged:
    """A fit on all rows, the same on each fold's, and their held-out loss."""

    fit: LinearFit
    values: np.ndarray
    scores: np.ndarray
    loss: float


class Search:
    """Chooses and fits the terms of a model.

    Args:
        problem: The rows.
        splits: Their folds.
        fixed: The features whose keypoints the user chose.
        seed: Seeds the boosting.
        report: Called with the name of the stage after each piece of work.
    """

    def __init__(
        self,
        problem: Problem,
        splits: Splits,
        fixed: Collection[int],
        seed: int,
        report: Callable[[str], None],
    ) -> None:
        self._all, self._fixed, self._report = problem, fixed, report
        self._problem = problem.take(slice(SEARCH_ROWS))
        self._splits = splits.take(slice(SEARCH_ROWS))
        self._random = np.random.default_rng(seed)
        self._turns: Mapping[int, int] = {}
        self._ids: list[Basis] = []
        self._features, self._relations = problem.outline.features, problem.outline.relations

    def run(self, interactions: str, rounds: int | None = None) -> Result:
        """Returns the best model with such interactions, boosted for at most so many rounds."""
        best = curves = self._curves()
        own = self._interacting(curves.fit)
        if interactions != "none":
            best = self._with_pairs(curves, own)
        if self._all.rows > SEARCH_ROWS:
            self._absorb_all_rows(best.fit)
        result = self._boosted(best, own, rounds or ROUNDS) if interactions == "auto" else None
        result = result or Result(*self._terms(best.fit), best.fit.scores, best.scores)
        return dataclasses.replace(result, terms=result.terms + self._id_terms(result.scores))

    def _fit(
        self, terms: Sequence[Basis], inflation: float, start: LinearFit | None = None
    ) -> LinearFit:
        structure = Structure(self._problem.outline, [bases.INTERCEPT, *terms], self._turns)
        self._report("pairs" if start else "curves")
        return LinearFit(self._problem, structure, inflation, start).fit()

    def _judge(self, fit: LinearFit) -> _Judged:
        values, scores = [], []
        for rows in self._splits.left_out:
            self._report("folds")
            fold = fit.without(rows, self._splits.is_strict)
            values.append(fold.values)
            scores.append(fold.scores)
        stacked = np.array(scores)
        loss = np.average(self._problem.losses(stacked), weights=self._splits.judging)
        return _Judged(fit, np.array(values), stacked, float(loss))

    def _curves(self) -> _Judged:
        """One curve a feature. Related rows count for less if held-out groups say so."""
        columns = [c for c in range(len(self._features)) if c != self._problem.outline.offset]
        curves = {column: bases.curve_basis(self._problem, column) for column in columns}
        # A trapezoid trust leaves its conditional feature no effect outside their lattice.
        absent = {column for column, curve in curves.items() if not curve.priors}
        absent |= {conditional for _, conditional, _ in self._relations.trapezoid}
        while dominated := {b for a, b in self._relations.dominances if a in absent} - absent:
            absent |= dominated
        self._own = {column: curve.axes[0] for column, curve in curves.items() if curve.priors}
        terms = [curve for column, curve in curves.items() if column not in absent]
        fit = self._fit(terms, 1.0)
        if turns := fit.structure.turning_points(fit.values):
            self._turns = turns
            fit = self._fit(terms, 1.0)
        best, size = self._judge(fit), self._splits.group_size
        if size < 1.5:
            return best
        ids = [term for term in terms if self._is_id(term)]
        rest = [term for term in terms if term not in ids]
        for inflation in sorted({max(2, size / 3), size, 2 * size} | ({1} if ids else set())):
            other = self._judge(self._fit(rest, inflation))
            # Leaving ids to the end costs the rest some precision, which new ids would not show.
            if other.loss < best.loss * (0.99 if ids and not self._ids else 1):
                best, self._ids = other, ids
        return best

    def _is_id(self, curve: Basis) -> bool:
        """Whether a feature's categories hardly occur on both sides of a split."""
        feature = self._features[curve.columns[0]]
        codes, splits = self._problem.encoded[:, curve.columns[0]], self._splits
        shared = np.isin(codes[splits.judging[0] > 0], codes[~splits.left_out[0]])
        return feature.categorical and not feature.monotone and shared.mean() < 0.1

    def _id_terms(self, scores: np.ndarray) -> list[Term]:
        """Each known id adds what the other terms leave over. A new one adds nothing."""
        if not self._ids:
            return []
        rest = dataclasses.replace(self._problem, offsets=self._problem.offsets + scores)
        fit = LinearFit(rest, Structure(rest.outline, [bases.INTERCEPT, *self._ids], {})).fit()
        terms = []
        for (unit, values), curve in itertools.product(enumerate(fit.values), self._ids):
            outputs = values[fit.structure.indices[curve]] + values[0] / len(self._ids)
            outputs[len(curve.axes[0].curve.keypoints) :] = 0
            terms.append(Term(unit, (bases.with_outputs(curve.axes[0], outputs),)))
        return terms

    def _interacting(self, fit: LinearFit) -> dict[Axis, np.ndarray]:
        """The axes and `(units, vertices)` effects of the features that may join any lattice."""
        structure, bound = fit.structure, self._problem.outline.shaped_features
        values = [structure.term_values(each) for each in fit.values]
        effects = {
            curve.axes[0]: np.array([each[curve] for each in values])
            for column, curve in structure.curves.items()
            if column not in bound
        }
        largest = sorted(effects, key=lambda axis: -(effects[axis] ** 2 @ axis.mass).sum())
        return {axis: effects[axis] for axis in largest[:INTERACTING_FEATURES]}

    def _has_own_shape(self, column: int) -> bool:
        """Whether a rule holds only if the feature's curve is its one term."""
        return bool(self._features[column].convexity or self._features[column].unimodality)

    def _with_pairs(self, curves: _Judged, own: Mapping[Axis, np.ndarray]) -> _Judged:
        fit, problem = curves.fit, self._problem
        terms = [*fit.structure.curves.values(), *self._trusted_pairs(fit)]
        if len(terms) > len(fit.structure.curves):
            fit = self._fit(terms, fit.inflation, fit)
        axes = [bases.pair_axis(problem, axis, each.sum(axis=0)) for axis, each in own.items()]
        axes = [axis for axis in axes if axis.priors]
        for most in PAIRS if len(axes) > 1 else ():
            taken = {term.axes for term in terms}
            if not (new := [pair for pair in rank_pairs(fit, axes) if pair not in taken][:most]):
                break
            terms += [bases.pair_basis(*pair) for pair in new]
            fit = self._fit(terms, fit.inflation, fit)
        paired = curves if fit is curves.fit else self._judge(fit)
        return paired if paired.loss < (1 - PAIR_GAIN) * curves.loss else curves

    def _trusted_pairs(self, fit: LinearFit) -> list[Basis]:
        """A lattice for each trust. Without one, a trust holds because nothing interacts."""
        structure, relations, pairs = fit.structure, self._relations, []
        effects = structure.term_values(fit.values.sum(axis=0))
        weak = {column for _, column in relations.dominances}

        def axis(column: int) -> Axis:
            own = self._own[column]
            effect = effects.get(structure.curves.get(column, bases.INTERCEPT), 0 * own.mass)
            return bases.pair_axis(self._problem, own, effect)

        trusts = [trust[:2] for trust in relations.edgeworth + relations.trapezoid]
        for main, conditional in dict.fromkeys(trusts):
            both = {main, conditional}
            shares_effect = sum(c == conditional for _, c in set(trusts)) > 1
            has_curve = conditional in structure.curves
            if both & weak or any(map(self._has_own_shape, both)) or not both <= self._own.keys():
                continue
            if has_curve or not shares_effect:
                pairs.append(bases.pair_basis(axis(main), axis(conditional), not has_curve))
        return [pair for pair in pairs if pair.priors]

    def _absorb_all_rows(self, fit: LinearFit) -> None:
        starts = range(0, self._all.rows, SEARCH_ROWS // 2)
        for _ in range(fit.absorbing_steps):
            self._report("all rows")
            parts = (self._all.take(slice(start, start + starts.step)) for start in starts)
            fit.absorb(parts, self._all.weights.sum() / self._problem.weights.sum())

    def _boosted(self, base: _Judged, own: Mapping[Axis, np.ndarray], rounds: int) -> Result | None:
        """A blend of `base` and the mean of boosted folds, unless that gains too little."""
        problem, splits, fit = self._problem, self._splits, base.fit
        ramps = Ramps(problem, own, self._fixed, self._random)
        if len(set(ramps.columns)) < 2 or problem.rows < BOOSTING_ROWS:
            return None
        left_out, values, kept = splits.left_out, base.values, list(range(len(base.values)))
        if (~left_out @ problem.weights).min() < 0.6 * problem.weights.sum():
            # Folds this small, as in a time-ordered split, only judge. One more has all rows.
            left_out, kept = np.r_[left_out, left_out[:1] & False], [len(values)]
            values = np.r_[values, fit.values[None]]
        shares = self._starting_shares(base, own)

        def start(each: np.ndarray) -> np.ndarray:
            return fit.evaluate(shares * (fit.structure.to_terms @ each.T).T)

        starts = np.array([start(each) for each in values])
        booster = Booster(
            problem.take(slice(None), np.float32),
            ramps,
            starts,
            problem.weights * ~left_out,
            self._random,
        )
        folds, rows = np.nonzero(splits.judging)
        judged, weights = problem.take(rows), splits.judging[folds, rows]
        before = base.scores[folds, :, rows].T

        def loss(scores: np.ndarray, share: float) -> float:
            blend = before + share * (scores[folds, :, rows].T - before)
            return float(judged.losses(blend) @ weights / weights.sum())

        lowest, length, best = np.inf, 0, starts
        for done in range(1, rounds + 1):
            self._report("lattices")
            booster.step()
            # The mean of the folds is less noisy than each, as is a blend with the base.
            if (latest := loss(booster.scores, 0.65)) < lowest * (1 - 5e-5):
                lowest, length, best = latest, done, booster.scores.copy()
            if done - length > max(PATIENCE, length // 4):
                break
        lowest, share = min((loss(best, each), each) for each in np.linspace(0, 1, 11))
        if not lowest < (1 - LATTICE_GAIN) * base.loss:
            return None
        # The base chose its terms on the judging rows too, so they favour it.
        share = min(1.0, 1.2 * share + 0.15)
        if splits.is_strict:  # The lattices correct their folds' fits, whose priors may differ.
            fit = copy.copy(fit)
            fit.values = values[kept].mean(axis=0)
            fit.scores = fit.evaluate(fit.values)
        terms, intercept = self._terms(fit, 1 - share * (1 - shares))
        terms += booster.terms(kept, length, share / len(kept))
        boosted = start(fit.values) + (best - starts)[kept].mean(axis=0)
        scores = fit.scores + share * (boosted - fit.scores)
        shift = self._recentring(fit.scores, scores) * (not splits.is_strict)
        fold_scores = base.scores + share * (best[: len(base.scores)] - base.scores)
        return Result(terms, intercept + shift, scores + shift[:, None], fold_scores)

    def _starting_shares(self, base: _Judged, own: Collection[Axis]) -> np.ndarray:
        """The share of each vertex value that boosting starts from.

        It is 1 for what boosting could not learn again, and near 1 if there is little noise.
        """
        problem, fit = self._problem, base.fit
        gradient, curvature = problem.derivatives(fit.scores)
        centred = fit.scores - fit.scores.mean(axis=1, keepdims=True)
        signal = (curvature**2 * centred**2 @ problem.weights).sum() + 1e-300
        share = max(KEPT, 1 - np.sqrt((gradient**2 @ problem.weights).sum() / signal))
        shares, free = np.ones(fit.values.shape[1]), {axis.curve.feature for axis in own}
        for basis, index in fit.structure.indices.items():
            if basis.axes and free.issuperset(basis.columns) and not basis.is_diagonal:
                feature = self._features[basis.columns[0]]
                if len(basis.axes) == 1 and feature.monotone:
                    index = index[: len(feature.keypoints)]
                elif len(basis.axes) == 1 and feature.categorical:
                    index = index[common_categories(basis.axes[0], problem.rows)]
                shares[index] = share
        return shares

    def _recentring(self, base: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """The `(units,)` shift that gives `scores` the same mean error as the base has."""
        problem, shift = self._problem, np.zeros((len(scores), 1))
        wanted = problem.derivatives(base)[0] @ problem.weights
        damping = problem.coupled_units
        for _ in range(5 * damping):
            gradient, curvature = (d @ problem.weights for d in problem.derivatives(scores + shift))
            shift[:, 0] -= np.clip((gradient - wanted) / (curvature + 1e-12), -1, 1) / damping
        return shift[:, 0]

    def _terms(
        self, fit: LinearFit, shares: np.ndarray | None = None
    ) -> tuple[list[Term], np.ndarray]:
        """The curves and pairs, with each vertex value times its share, and the intercept."""
        structure, terms, intercept = fit.structure, [], fit.values[:, 0].copy()
        for unit, values in enumerate(fit.values):
            # Beside higher lattices, a term is only a part of its features' effect.
            errors = fit.errors(unit) if shares is None else None
            for basis, grid in structure.term_values(values).items():
                index = structure.indices[basis]
                grid = grid if shares is None else grid * shares[index].reshape(basis.shape)
                own = None if errors is None else errors[index].reshape(basis.shape)
                if len(basis.axes) > 1:
                    terms.append(Term(unit, tuple(axis.curve for axis in basis.axes), grid, own))
                    continue
                (axis,) = basis.axes
                intercept[unit] += (mean := grid @ axis.mass)
                curve = bases.with_outputs(axis, bases.met(axis, grid - mean))
                terms.append(Term(unit, (curve,), None, own))
        return terms, intercept
