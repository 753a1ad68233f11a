"""The lattice candidate: the lattice estimators' search, run on each fold by itself."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import time

import numpy as np

from tf_energy._losses import Link
from tf_energy._threads import thread_map
from tf_energy.automl.folds import Deadline, Folds
from tf_energy.lattice.fitting.search import SearchSettings, search
from tf_energy.lattice.fitting.task import Prepared
from tf_energy.lattice.premade import from_fitted
from tf_energy.lattice.premade.frozen import FrozenModel
from tf_energy.lattice.spec.fitted import FittedModel

# The whole search seldom takes more than this many times as long as its curves.
_COST_OF_LATTICES = 15
# About the seconds that a fold's curves take for each value of the table.
_COST_OF_CURVES = 5e-7


def fit_lattices(
    prepared: Prepared, folds: Folds, deadline: Deadline, seed: int, dtype: str
) -> tuple[FrozenModel, np.ndarray]:
    """Returns the mean of the folds' models, and their `(folds, rows, units)` scores.

    Unlike other candidates it reads the encoded table, adds the offset, and has the user's units.
    A search cannot stop halfway. So under a time limit curves alone come first, and the richest
    kind of model that all folds finish is kept.

    Raises:
        TimeoutError: If there is no time for any.
    """
    # One search for all folds would choose its terms on the rows that then judge them.
    owners, outline = folds.validated[0], prepared.problem.outline
    whole = dataclasses.replace(prepared, is_time_ordered=False)
    used = [fold for fold, share in enumerate(folds.shares) if share or fold in owners]
    if deadline.remaining < _COST_OF_CURVES * folds.codes.size * len(used):
        raise TimeoutError  # At once, so that the other candidates get the time.

    def search_all(interactions: str) -> list[FittedModel]:
        def search_fold(fold: int) -> FittedModel:
            settings = SearchSettings(interactions, None, seed + fold, deadline.check)
            return search(prepared.fold(fold) if fold in owners else whole, settings)[0]

        return thread_map(search_fold, used)

    start, is_limited = time.monotonic(), deadline.remaining < math.inf
    models = search_all("none" if is_limited else "auto")
    if is_limited:
        is_short = deadline.remaining < _COST_OF_LATTICES * (time.monotonic() - start)
        with contextlib.suppress(TimeoutError):
            for interactions in ("pairs", "auto") if is_short else ("auto",):
                models = search_all(interactions)

    scores = np.zeros((len(folds.shares), *folds.labels.shape))
    terms, intercept = [], np.zeros(len(folds.start))
    for fold, model in zip(used, models, strict=True):
        scores[fold], share = model.scores(prepared.problem.encoded), folds.shares[fold]
        terms += [term.scaled(share) for term in model.terms if share]
        intercept += share * model.intercept
    mean = dataclasses.replace(outline, terms=tuple(terms), intercept=intercept, link=Link.IDENTITY)
    mean = dataclasses.replace(mean, bounds=(prepared.problem.floor, np.inf))
    return from_fitted(mean, dtype=dtype), scores
