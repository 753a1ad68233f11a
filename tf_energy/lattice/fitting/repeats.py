"""Numbers that also name a group of rows, as a store's floor area or a county's income does.

The search sees such a column twice: as a number, and as a category. In the fitted model, a curve
on the category has a narrow step at each known value, and is level elsewhere. So a new value takes
nothing from the groups whose values happen to lie beside it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd

from tf_energy.lattice.fitting.newton import LinearFit
from tf_energy.lattice.fitting.problem import Problem
from tf_energy.lattice.fitting.splits import names_things, repeating_columns
from tf_energy.lattice.spec.features import Feature
from tf_energy.lattice.spec.fitted import Curve, Term

MOST_COLUMNS, FEWEST_VALUES, MOST_GROUPS = 3, 12, 2000
# In standard errors: how alike the errors of the rows with one value must be.
EVIDENCE = 4.0
# Half the width of a step, as a share of the distance to the nearest other value.
_STEP = 1e-3
_ID_ROWS = 10_000


@dataclasses.dataclass(frozen=True, eq=False)
class Repeats:
    """The `(groups,)` increasing values that a feature repeats, and half their steps' widths."""

    column: int
    values: np.ndarray
    margins: np.ndarray

    @classmethod
    def of(cls, problem: Problem, column: int) -> Repeats:
        """Finds them among the training rows."""
        feature, known = problem.outline.features[column], problem.places[column]
        known = (known < len(feature.keypoints) - 0.5) & (problem.weights > 0)
        values, counts = np.unique(problem.encoded[known, column], return_counts=True)
        gaps = np.diff(values, prepend=-np.inf, append=np.inf)
        nearest = np.minimum(gaps[1:], gaps[:-1])
        # A value that was rounded to float32 on its way to the model must stay on its step.
        is_exact = np.array_equal(values, values.astype(np.float32))
        margins = np.maximum(_STEP * nearest, 0 if is_exact else 2.0**-21 * abs(values))
        counts[5 * margins >= nearest] = 0
        kept = np.sort(np.argsort(-counts, kind="stable")[: min(MOST_GROUPS, (counts > 1).sum())])
        return cls(column, values[kept], margins[kept])

    def codes(self, problem: Problem) -> np.ndarray:
        """Returns each row's position among the values, or -1."""
        return pd.Index(self.values).get_indexer(problem.encoded[:, self.column])

    def is_id(self, problem: Problem) -> bool:
        """Whether rows that share a value share other features too, as one person's do."""
        codes = self.codes(problem)
        known = np.flatnonzero(codes >= 0)[:_ID_ROWS]
        return names_things(codes[known], repeating_columns(problem.encoded[known]))

    def as_steps(self, curve: Curve, feature: Feature) -> Curve:
        """Returns the curve on the number that equals one on the category."""
        (level,), differs = curve.missing, curve.outputs != curve.missing
        points = self.values[differs, None] + self.margins[differs, None] * [-2, -1, 1, 2]
        outputs = np.where([0, 1, 1, 0], curve.outputs[differs, None], level).ravel()
        if not differs.any():
            points, outputs = feature.keypoints[[0, -1]], np.full(2, level)
        missing = np.full(1 + len(feature.special_values), level)
        return Curve(self.column, points.ravel(), outputs, missing)


def find_repeats(fit: LinearFit, columns: Collection[int]) -> list[Repeats]:
    """Returns those of some numeric columns whose values tell what a fit has left over.

    Failing that, it returns an id, since the fit may have learned a few people by heart already.
    """
    problem = fit.problem
    found: list[Repeats] = []
    gradient, curvature = (each * problem.weights for each in problem.derivatives(fit.scores))
    each = (Repeats.of(problem, column) for column in columns)
    candidates = {one: one.codes(problem) for one in each if len(one.values) >= FEWEST_VALUES}
    most_valued = sorted(candidates, key=lambda one: -len(one.values))[:MOST_COLUMNS]
    while candidates and len(found) < MOST_COLUMNS:
        tests = {one: _likeness(gradient, codes) for one, codes in candidates.items()}
        if tests[best := max(tests, key=tests.__getitem__)] < EVIDENCE:
            break
        found.append(best)
        codes = candidates.pop(best) + 1
        for own, bend in zip(gradient, curvature, strict=True):
            means = np.bincount(codes, own) / (np.bincount(codes, bend) + 1e-12)
            own -= bend * means[codes] * (codes > 0)
        candidates = {one: codes for one, codes in candidates.items() if tests[one] > EVIDENCE}
    return found or [one for one in most_valued if one.is_id(problem)][:1]


def with_categories(problem: Problem, repeats: Sequence[Repeats]) -> Problem:
    """Returns the problem with a categorical feature for each of them, after the others."""
    features, codes = problem.outline.features, np.array([one.codes(problem) for one in repeats])
    more = (
        Feature(f"={features[one.column].name}", np.arange(len(one.values), dtype=float), 2, True)
        for one in repeats
    )
    outline = dataclasses.replace(problem.outline, features=(*features, *more))
    encoded = np.r_[problem.encoded.T, np.where(codes < 0, np.nan, codes)].T
    return dataclasses.replace(problem, outline=outline, encoded=encoded)


def on_numbers(
    terms: Sequence[Term], features: Sequence[Feature], repeats: Sequence[Repeats]
) -> list[Term]:
    """Returns the terms of that problem as terms on the first one's features."""
    moved = []
    for term in terms:
        # The added features join no lattice, so each is a term's only one.
        if (added := term.features[0] - len(features)) >= 0:
            own = repeats[added]
            term = Term(term.unit, (own.as_steps(term.curves[0], features[own.column]),))
        moved.append(term)
    return moved


def _likeness(gradient: np.ndarray, codes: np.ndarray) -> float:
    """The z-score of the products of `(units, rows)` errors over all pairs of rows in a group."""
    products, variance, sizes = 0.0, 1e-300, np.bincount(codes + 1)[1:]
    for own in gradient:
        sums, squares, fourths = (np.bincount(codes + 1, own**power)[1:] for power in (1, 2, 4))
        # Unweighted, the largest group would be all that counts.
        products += float((sums**2 - squares) @ sizes**-0.5)
        variance += 2 * float((squares**2 - fourths) @ (1 / sizes))
    return products / np.sqrt(abs(variance))
