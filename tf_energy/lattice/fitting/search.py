"""The default search: curves, then pairs, then higher lattices, each only if held-out rows gain."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from tf_energy._checks import invalid
from tf_energy.lattice.fitting import bases, repeats
from tf_energy.lattice.fitting.bases import Axis, Basis
from tf_energy.lattice.fitting.boosting import Result, blend_with_lattices
from tf_energy.lattice.fitting.newton import CrossValidated, LinearFit
from tf_energy.lattice.fitting.pairs import rank_pairs
from tf_energy.lattice.fitting.ramps import Ramps
from tf_energy.lattice.fitting.rules import Structure
from tf_energy.lattice.fitting.task import Prepared
from tf_energy.lattice.spec.fitted import FittedModel, Term

INTERACTIONS = ("none", "pairs", "auto")
MAX_KEYPOINTS = 1000
# The rows that choose the terms and train the higher lattices. Curves and pairs learn from all.
SEARCH_ROWS = 100_000
# The pairs that may join in each round, and the features among which interactions are sought.
PAIRS = (8, 8)
INTERACTING_FEATURES = 150
# The share of the held-out loss that pairs, repeated values, and the effects of ids must save.
PAIR_GAIN, REPEAT_GAIN, ID_GAIN = 0.001, 0.003, 0.04


@dataclasses.dataclass(frozen=True)
class SearchSettings:
    """How to search.

    Attributes:
        interactions: One of `INTERACTIONS`.
        rounds: The most rounds of boosting.
        seed: Seeds the boosting.
        report: Called with the name of the stage after each piece of work.
        is_strict: Whether the size of the held-out errors matters, not only which model has less.
    """

    interactions: str
    rounds: int | None
    seed: int
    report: Callable[[str], None]
    is_strict: bool = False


def search(prepared: Prepared, settings: SearchSettings) -> tuple[FittedModel, np.ndarray]:
    """Returns the model that the search finds, and `(folds, units, rows)` scores of the first rows.

    The search itself sees labels with a scale of 1, so that its priors suit any units.
    """
    for feature in prepared.problem.outline.features:
        if (count := len(feature.keypoints)) > MAX_KEYPOINTS and not feature.categorical:
            allowed = f"at most {MAX_KEYPOINTS:,} long, unless there is a `model_config`"
            raise invalid("pwl_calibration_input_keypoints", repr(feature.name), allowed, count)
    problem, center, scale = prepared.problem.standardized()
    result = Search(dataclasses.replace(prepared, problem=problem), settings).run()
    model = dataclasses.replace(
        problem.outline,
        terms=tuple(term.scaled(scale) for term in result.terms),
        intercept=center + scale * result.intercept,
        bounds=(prepared.problem.floor, math.inf),
    )
    scores = center + scale * result.fold_scores
    # The folds above share their choice of terms, which all rows made. These choose their own.
    for fold in range(len(scores)) if prepared.is_time_ordered else ():
        alone = prepared.fold(fold, scores.shape[2])
        scores[fold, :, alone.positions] = search(alone, settings)[1][0].T
    return model, scores


class Search:
    """Chooses and fits the terms of a model. The features in `alone` get no interactions."""

    def __init__(
        self, prepared: Prepared, settings: SearchSettings, alone: Collection[int] = ()
    ) -> None:
        self._all, self._settings, self._alone = prepared, settings, alone
        self._problem = problem = prepared.problem.take(slice(SEARCH_ROWS))
        self._splits = prepared.splits.take(slice(SEARCH_ROWS))
        self._random = np.random.default_rng(settings.seed)
        self._turns: Mapping[int, int] = {}
        self._ids: list[Basis] = []
        self._features, self._relations = problem.outline.features, problem.outline.relations

    def run(self) -> Result:
        """Returns the best model."""
        best = self._linear()
        return self._with_repeats(best) or self._finish(best)

    def _linear(self) -> CrossValidated:
        """The curves, and any pairs."""
        curves = self._curves()
        self._effects = self._interacting(curves.fit)
        return curves if self._settings.interactions == "none" else self._with_pairs(curves)

    def _with_repeats(self, plain: CrossValidated) -> Result | None:
        """The model in which some numbers are also categories, if held-out rows prefer it."""
        if self._settings.interactions != "auto" or self._settings.is_strict:
            return None
        features = self._features
        columns = sorted({axis.curve.feature for axis in self._effects} - self._all.fixed)
        free = [c for c in columns if not (features[c].categorical or features[c].monotone)]
        if not (found := repeats.find_repeats(plain.fit, free)):
            return None
        added = range(len(features), len(features) + len(found))
        problem = repeats.with_categories(self._all.problem, found)
        settings = dataclasses.replace(self._settings, seed=int(self._random.integers(2**30)))
        wider = Search(dataclasses.replace(self._all, problem=problem), settings, added)
        best = wider._linear()
        ids = [c for c, one in zip(added, found, strict=True) if one.is_id(self._problem)]
        effects = best.fold_effects(ids)
        # Folds that share ids cannot tell their effects from curves that know them by heart.
        has_ids = self._held_out_loss(best.scores - effects) > (1 + ID_GAIN) * best.loss
        needed = 1 + ID_GAIN / 2 if has_ids else 1 - REPEAT_GAIN
        # Nor can grouped folds see what the effect of an id gains.
        if best.loss >= needed * plain.loss and len(wider._ids) <= len(self._ids):
            return None
        result = wider._finish(best)
        # Like grouped folds, drawn ones should speak of new ids.
        fold_scores = result.fold_scores - effects * self._splits.is_drawn
        terms = repeats.on_numbers(result.terms, features, found)
        return dataclasses.replace(result, terms=terms, fold_scores=fold_scores)

    def _finish(self, best: CrossValidated) -> Result:
        """Adds the rows beyond the sample, any higher lattices, and the effects of known ids."""
        result, settings = None, self._settings
        if self._all.problem.rows > SEARCH_ROWS:
            best.fit.absorb(self._all.problem, settings.report)
        if settings.interactions == "auto":
            ramps = Ramps(self._problem, self._effects, self._all.fixed, self._random)
            result = blend_with_lattices(
                best, self._splits, ramps, settings.rounds, self._random, settings.report
            )
        result = result or Result(*best.fit.terms(), best.fit.scores, best.scores)
        return dataclasses.replace(result, terms=result.terms + self._id_terms(result.scores))

    def _fit(
        self, terms: Sequence[Basis], inflation: float, start: LinearFit | None = None
    ) -> LinearFit:
        structure = Structure(self._problem.outline, [bases.INTERCEPT, *terms], self._turns)
        self._settings.report("pairs" if start else "curves")
        return LinearFit(self._problem, structure, inflation, start).fit()

    def _cross_validate(self, fit: LinearFit) -> CrossValidated:
        values, scores = [], []
        for rows in self._splits.left_out:
            self._settings.report("folds")
            fold = fit.without(rows, self._settings.is_strict)
            values.append(fold.values)
            scores.append(fold.scores)
        stacked = np.array(scores)
        return CrossValidated(fit, np.array(values), stacked, self._held_out_loss(stacked))

    def _held_out_loss(self, scores: np.ndarray) -> float:
        return float(np.average(self._problem.losses(scores), weights=self._splits.validation))

    def _curves(self) -> CrossValidated:
        """One curve a feature. Related rows count for less if held-out groups say so."""
        columns = [c for c in range(len(self._features)) if c != self._problem.outline.offset]
        curves = {column: bases.curve_basis(self._problem, column) for column in columns}
        # A trapezoid trust leaves its conditional feature no effect outside their lattice.
        absent = {column for column, curve in curves.items() if not curve.priors}
        absent |= {conditional for _, conditional, _ in self._relations.trapezoid}
        while dominated := {b for a, b in self._relations.dominances if a in absent} - absent:
            absent |= dominated
        self._axes = {column: curve.axes[0] for column, curve in curves.items() if curve.priors}
        terms = [curve for column, curve in curves.items() if column not in absent]
        fit = self._fit(terms, 1.0)
        if turns := fit.structure.turning_points(fit.values):
            self._turns = turns
            fit = self._fit(terms, 1.0)
        best, size = self._cross_validate(fit), self._splits.group_size
        if size < 1.5:
            return best
        ids = [term for term in terms if self._is_id(term)]
        rest = [term for term in terms if term not in ids]
        for inflation in sorted({max(2, size / 3), size, 2 * size} | ({1} if ids else set())):
            other = self._cross_validate(self._fit(rest, inflation))
            # Leaving ids to the end costs the rest some precision, which new ids would not show.
            if other.loss < best.loss * (0.99 if ids and not self._ids else 1):
                best, self._ids = other, ids
        return best

    def _is_id(self, curve: Basis) -> bool:
        """Whether a feature's categories hardly occur on both sides of a split."""
        feature = self._features[curve.columns[0]]
        codes, splits = self._problem.encoded[:, curve.columns[0]], self._splits
        shared = np.isin(codes[splits.validation[0] > 0], codes[~splits.left_out[0]])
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
            if column not in bound and column not in self._alone
        }
        largest = sorted(effects, key=lambda axis: -(effects[axis] ** 2 @ axis.mass).sum())
        return {axis: effects[axis] for axis in largest[:INTERACTING_FEATURES]}

    def _has_own_shape(self, column: int) -> bool:
        """Whether a rule holds only if the feature's curve is its one term."""
        return bool(self._features[column].convexity or self._features[column].unimodality)

    def _with_pairs(self, curves: CrossValidated) -> CrossValidated:
        fit, problem = curves.fit, self._problem
        terms = [*fit.structure.curves.values(), *self._trusted_pairs(fit)]
        if len(terms) > len(fit.structure.curves):
            fit = self._fit(terms, fit.inflation, fit)
        axes = [bases.pair_axis(problem, a, each.sum(axis=0)) for a, each in self._effects.items()]
        axes = [axis for axis in axes if axis.priors]
        for most in PAIRS if len(axes) > 1 else ():
            taken = {term.axes for term in terms}
            if not (new := [pair for pair in rank_pairs(fit, axes) if pair not in taken][:most]):
                break
            terms += [bases.pair_basis(*pair) for pair in new]
            fit = self._fit(terms, fit.inflation, fit)
        paired = curves if fit is curves.fit else self._cross_validate(fit)
        return paired if paired.loss < (1 - PAIR_GAIN) * curves.loss else curves

    def _trusted_pairs(self, fit: LinearFit) -> list[Basis]:
        """A lattice for each trust. Without one, a trust holds because nothing interacts."""
        structure, relations, pairs = fit.structure, self._relations, []
        effects = structure.term_values(fit.values.sum(axis=0))
        weak = {column for _, column in relations.dominances}

        def axis(column: int) -> Axis:
            own = self._axes[column]
            effect = effects.get(structure.curves.get(column, bases.INTERCEPT), 0 * own.mass)
            return bases.pair_axis(self._problem, own, effect)

        trusts = [trust[:2] for trust in relations.edgeworth + relations.trapezoid]
        for main, conditional in dict.fromkeys(trusts):
            both = {main, conditional}
            shares_effect = sum(c == conditional for _, c in set(trusts)) > 1
            has_curve = conditional in structure.curves
            if both & weak or any(map(self._has_own_shape, both)) or not both <= self._axes.keys():
                continue
            if has_curve or not shares_effect:
                pairs.append(bases.pair_basis(axis(main), axis(conditional), not has_curve))
        return [pair for pair in pairs if pair.priors]
