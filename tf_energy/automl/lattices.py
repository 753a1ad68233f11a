"""The lattice candidate: the lattice estimators' search, run on each fold by itself."""

from __future__ import annotations

import dataclasses

import numpy as np

from tf_energy._losses import Link
from tf_energy.automl.folds import Deadline, Fitted, Folds
from tf_energy.lattice.fitting import tables
from tf_energy.lattice.premade import from_fitted


def fit_lattices(
    prepared: tables.Prepared, folds: Folds, deadline: Deadline, seed: int, dtype: str
) -> Fitted:
    """Returns the mean of the folds' models. It reads the encoded table, and has the user's units.

    One search for all folds would choose its terms on the rows that then judge them.

    Raises:
        TimeoutError: If the deadline passes first.
    """

    def check_time(stage: str) -> None:
        if deadline.has_passed:
            raise TimeoutError

    (owners, rows), outline = folds.judged, prepared.problem.outline
    held_out = np.zeros((len(rows), len(folds.start)))
    terms, intercept = [], np.zeros(len(folds.start))
    for fold, share in enumerate(folds.shares):
        task = dataclasses.replace(prepared, is_time_ordered=False)
        if (own := owners == fold).any():
            task = prepared.fold(fold)
        elif not share:
            continue
        model = tables.search(task, "auto", None, seed + fold, check_time)[0]
        held_out[own] = model.scores(prepared.problem.encoded[rows[own]])
        terms += [term.scaled(share) for term in model.terms if share]
        intercept += share * model.intercept
    mean = dataclasses.replace(outline, terms=tuple(terms), intercept=intercept, link=Link.IDENTITY)
    mean = dataclasses.replace(mean, bounds=(tables.floor_of(prepared.problem), np.inf))
    return Fitted(from_fitted(mean, dtype=dtype), held_out)
