"""Running the search on labels with a scale of 1, and returning its model in the user's units."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from tf_energy._checks import invalid
from tf_energy._losses import Link, PointwiseLoss
from tf_energy.lattice.fitting.problem import Problem
from tf_energy.lattice.fitting.search import Search
from tf_energy.lattice.fitting.tables import Prepared
from tf_energy.lattice.spec.fitted import FittedModel

MAX_KEYPOINTS = 1000


def search(
    prepared: Prepared,
    interactions: str,
    rounds: int | None,
    seed: int,
    report: Callable[[str], None],
) -> tuple[FittedModel, np.ndarray]:
    """Returns the model that the search finds, and `(folds, units, rows)` scores of the first rows.

    The search itself sees labels with a scale of 1, so that its priors suit any units.
    """
    for feature in prepared.problem.outline.features:
        if (count := len(feature.keypoints)) > MAX_KEYPOINTS and not feature.categorical:
            allowed = f"at most {MAX_KEYPOINTS:,} long, unless there is a `model_config`"
            raise invalid("pwl_calibration_input_keypoints", repr(feature.name), allowed, count)
    problem, center, scale = standardized(prepared.problem)
    result = Search(problem, prepared.splits, prepared.fixed, seed, report).run(
        interactions, rounds
    )
    terms = tuple(term.scaled(scale) for term in result.terms)
    model = dataclasses.replace(
        problem.outline, terms=terms, intercept=center + scale * result.intercept
    )
    model = dataclasses.replace(model, bounds=(floor_of(prepared.problem), math.inf))
    scores = center + scale * result.fold_scores
    # The folds above share their choice of terms, which all rows made. These choose their own.
    for fold in range(len(scores)) if prepared.is_time_ordered else ():
        alone = prepared.fold(fold, scores.shape[2])
        scores[fold, :, alone.positions] = search(alone, interactions, rounds, seed, report)[1][0].T
    return model, scores


def floor_of(problem: Problem) -> float:
    """Returns the least score to allow: 0 if the labels are amounts that are never negative."""
    outline = problem.outline
    is_amount = problem.loss.link is Link.IDENTITY and problem.labels.min() >= 0
    # A floor would break any rule on slopes but convexity.
    bends = outline.relations.all or any(feature.convexity < 0 for feature in outline.features)
    return 0.0 if is_amount and outline.offset is None and not bends else -math.inf


def standardized(problem: Problem) -> tuple[Problem, float, float]:
    """Returns a problem with a scale of 1, and the centre and scale that lead back from it."""
    if problem.has_classes:
        return problem, 0.0, 1.0
    if problem.loss.link is Link.LOG:
        shift = float(np.average(problem.offsets, weights=problem.weights))
        mean = float(np.average(problem.labels[0], weights=problem.weights)) or 1.0
        labels, offsets, center = problem.labels / mean, problem.offsets - shift, math.log(mean)
        return dataclasses.replace(problem, labels=labels, offsets=offsets), center - shift, 1.0
    labels = problem.labels[0] - problem.offsets
    center, scale = location_and_scale(labels, problem.weights, problem.loss)
    labels, offsets = (labels[None] - center) / scale, 0 * problem.offsets
    return dataclasses.replace(problem, labels=labels, offsets=offsets), center, scale


def location_and_scale(
    labels: np.ndarray, weights: np.ndarray, loss: PointwiseLoss
) -> tuple[float, float]:
    """Returns the best constant for a loss on the labels' scale, and the usual distance from it."""
    if loss.name != "squared_error":
        center = float(np.quantile(labels, 0.5, weights=weights, method="inverted_cdf"))
        distances = abs(labels - center)[weights > 0]
        scale = 1.5 * np.median(distances) or distances.mean()
    else:
        center = float(np.average(labels, weights=weights))
        largest = abs(labels - center).max() or 1
        scale = largest * np.average(((labels - center) / largest) ** 2, weights=weights) ** 0.5
    return center, float(scale if np.ptp(labels) and scale else 1e-6 * abs(center) or 1e-6)
