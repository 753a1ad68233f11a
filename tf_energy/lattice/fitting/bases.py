"""Curves and two-feature lattices on fixed keypoints, which are linear in their vertex values.

Each has a Gaussian prior: a sum of components, such as a straight line and a rough walk, whose
variances are learned.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np
from scipy import sparse

from tf_energy.lattice.fitting.problem import Problem
from tf_energy.lattice.spec.features import Feature
from tf_energy.lattice.spec.fitted import Curve

# Up to so many values each get a keypoint, if they have so many rows on average.
MOST_VALUES, ROWS_A_VALUE = 128, 100
PAIR_KEYPOINTS = 7
PAIR_CATEGORIES = 10
# With more categories than this, a dense prior would cost more than all the rest.
MANY_CATEGORIES = 120
# Correlation lengths, as shares of a feature's range of ranks.
SMOOTH_LENGTH, ROUGH_LENGTH = 0.6, 0.3
# A line goes on through this share of the rows at each end only if they bear it out.
TAIL = 0.005

Priors = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True, eq=False)
class Axis:
    """A feature mapped to the vertices of one axis.

    Attributes:
        curve: From the feature to coordinates. It has all the feature's keypoints.
        mass: `(vertices,)` shares of the training rows.
        priors: `(vertices, vertices)` covariances by name, each of a function with a mean of 0
            over those rows. For very many categories, there is one, and it is a diagonal.
    """

    curve: Curve
    mass: np.ndarray
    priors: Priors


@dataclasses.dataclass(frozen=True, eq=False)
class Basis:
    """One curve or one pair's lattice. Without axes it is the intercept, or a slack of a rule."""

    axes: tuple[Axis, ...]
    priors: Priors

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        """The vertices along each axis."""
        return tuple(len(axis.mass) for axis in self.axes)

    @functools.cached_property
    def components(self) -> np.ndarray:
        """The priors, stacked."""
        return np.array(list(self.priors.values()))

    @functools.cached_property
    def slacks(self) -> list[Basis]:
        """For each axis, a value for each cell along it."""
        return [Basis((), {"slack": np.eye(size - 1)}) for size in self.shape]

    @property
    def size(self) -> int:
        """The number of vertices."""
        return self.components.shape[1]

    @property
    def is_diagonal(self) -> bool:
        """Whether it is a curve of very many categories."""
        return self.components.ndim == 2

    @property
    def columns(self) -> tuple[int, ...]:
        """The positions of its features."""
        return tuple(axis.curve.feature for axis in self.axes)


INTERCEPT = Basis((), {"intercept": np.ones((1, 1))})


def distinct_ranks(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the distinct values, and their ranks from 0 to 1.

    A rank counts half by rows and half by distinct values, so that one common value does not take
    up the whole range.
    """
    points, counts = np.unique(values, return_counts=True)
    if len(points) < 2:
        return points, np.zeros(len(points))
    rows = np.cumsum(counts) - counts / 2
    return points, ((rows - rows[0]) / np.ptp(rows) + np.linspace(0, 1, len(points))) / 2


def choose_keypoints(values: np.ndarray, feature: Feature) -> np.ndarray:
    """Returns some of the values, within the feature's ends. More rows get more keypoints."""
    ends = feature.keypoints[[0, -1]]
    points, ranks = distinct_ranks(np.r_[np.clip(values, *ends), ends])
    count = int(np.clip(32 * (len(values) / 4000) ** 0.25, 12, 40))
    # Values that each come often may act one by one, as those of a tariff do.
    if len(points) <= max(1.4 * count, min(MOST_VALUES, len(values) / ROWS_A_VALUE)):
        return points
    # They lie closer in the tails, where values are far apart.
    even = np.linspace(0, 1, count)
    levels = 0.6 * even + 0.2 * (1 - np.cos(np.pi * even))
    return np.unique(np.r_[points[np.searchsorted(ranks, levels[:-1])], ends])


def vertex_outputs(curve: Curve) -> np.ndarray:
    """Returns the outputs at the keypoints, then for a gap and each special value."""
    return np.r_[curve.outputs, curve.missing]


def with_outputs(axis: Axis, outputs: np.ndarray) -> Curve:
    """Returns a feature's curve with other `vertex_outputs`. NaN stands for the mean row's."""
    known = ~np.isnan(outputs)
    filled = np.where(known, outputs, np.average(outputs[known], weights=axis.mass[known] + 1e-12))
    count = len(axis.curve.keypoints)
    return dataclasses.replace(axis.curve, outputs=filled[:count], missing=filled[count:])


def without_unseen(axis: Axis, outputs: np.ndarray) -> np.ndarray:
    """Returns `vertex_outputs` with NaN for each kind of gap that training never met."""
    is_gap = np.arange(len(outputs)) >= len(axis.curve.keypoints)
    return np.where(is_gap & (axis.mass == 0), np.nan, outputs)


def read_off(curve: Curve, places: np.ndarray) -> np.ndarray:
    """Returns the outputs of a curve on all of a feature's keypoints, at `Problem.places`."""
    return interpolate(vertex_outputs(curve), places[curve.feature])


def interpolate(outputs: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
    """Returns the values between `outputs` at 0, 1, ..., which is `np.interp` without a search."""
    lower = coordinates.astype(np.intp)
    rises = np.diff(outputs, append=outputs[-1])
    return outputs.take(lower) + (coordinates - lower) * rises.take(lower)


def design_matrix(bases: Sequence[Basis], places: np.ndarray) -> sparse.csr_array:
    """Returns the `(rows, vertices)` interpolation weights of all bases, side by side."""
    rows = places.shape[1]
    cells = functools.cache(lambda axis: _cells(read_off(axis.curve, places), len(axis.mass)))
    indices, weights, start = [], [], 0
    for basis in bases:
        if basis.axes:
            corners = cells(basis.axes[0])
        else:
            corners = [(np.zeros(rows, np.int32), np.full(rows, float(basis is INTERCEPT)))]
        for axis in basis.axes[1:]:
            corners = [
                (index * len(axis.mass) + vertex, weight * share)
                for index, weight in corners
                for vertex, share in cells(axis)
            ]
        indices += [index + start for index, _ in corners]
        weights += [weight for _, weight in corners]
        start += basis.size
    pointers = len(indices) * np.arange(rows + 1, dtype=np.int32)
    entries = np.array(weights).T.ravel(), np.array(indices).T.ravel(), pointers
    return sparse.csr_array(entries, shape=(rows, start))


def curve_basis(problem: Problem, column: int) -> Basis:
    """Returns a vertex for each keypoint or category, a gap, and each special value."""
    feature, curve = problem.outline.features[column], problem.numberings[column]
    count, size = len(curve.outputs), len(vertex_outputs(curve))
    mass = _mass(problem.places[column, problem.weights > 0], size)
    if not feature.categorical:
        priors = _numeric_priors(feature.keypoints, _ranks(mass[:count]))
        if count > 8 and mass[:count].any():
            quantiles = np.cumsum(mass[:count]) / mass[:count].sum()
            ends = np.interp([TAIL, 1 - TAIL], quantiles, feature.keypoints)
            inner = _line(np.clip(feature.keypoints, *ends), np.ptp(feature.keypoints))
            priors |= {"line": inner, "tail": priors["line"]}
        is_tariff = 8 < count <= problem.rows / ROWS_A_VALUE and not feature.monotone
        if is_tariff and _is_on_keypoints(problem.places[column]):
            priors["value"] = np.eye(count)
        priors["gap"] = np.diag(1.0 * (np.arange(size) >= count))
    elif count > MANY_CATEGORIES and not (feature.pairs or feature.unimodality):
        priors = {"category": np.ones(size)}
        return Basis((Axis(curve, mass, priors),), priors)
    else:
        priors = {"category" if count > 2 else "line": np.eye(size)}
        if count > 3:
            priors["order"] = _walk(np.linspace(0, 1, count))
    priors = _standardized(priors, mass)
    return Basis((Axis(curve, mass, priors),), priors)


def pair_axis(problem: Problem, own: Axis, effect: np.ndarray) -> Axis:
    """Returns a coarser axis for lattices, given the vertex values of the feature's own curve.

    A monotone feature's coordinate follows that curve, so a lattice is flat wherever the curve
    is, and rises with the score.
    """
    feature = problem.outline.features[own.curve.feature]
    count = len(feature.keypoints)
    coordinates = np.full(len(own.mass), np.nan)
    if feature.categorical:
        if feature.monotone:
            ranks = np.unique(effect[:count], return_inverse=True)[1]
            coordinates[:count] = np.rint(
                ranks * min(1, (PAIR_CATEGORIES - 1) / (ranks.max() or 1))
            )
        else:
            common, rare = np.split(commonest(own), [PAIR_CATEGORIES - 1])
            coordinates[np.sort(common)], coordinates[rare] = np.arange(len(common)), len(common)
        size = max(2, int(np.nanmax(coordinates)) + 1)
        priors = {"smooth" if size > 2 else "line": np.eye(size)}
    else:
        ranks = _ranks(own.mass[:count])
        knots = np.unique(abs(ranks - np.linspace(0, 1, PAIR_KEYPOINTS)[:, None]).argmin(axis=1))
        size, path = len(knots), feature.keypoints - feature.keypoints[0]
        if feature.monotone:
            path = feature.direction * (effect[:count] - effect[0])
            path += 1e-6 * (path[-1] or 1) * np.linspace(0, 1, count)
        way = feature.direction or 1
        coordinates[:count] = np.interp(path, path[knots], np.arange(size)[::way])
        priors = _numeric_priors(feature.keypoints[knots[::way]], ranks[knots[::way]])
        priors.pop("rough", None)
        if not feature.direction and own.mass[count:].sum() > 0.03:
            coordinates[count:][own.mass[count:] > 0] = size
            priors = {name: np.pad(prior, (0, 1)) for name, prior in priors.items()}
            priors["smooth"] = np.diag(np.r_[np.zeros(size), 1]) + priors.get("smooth", 0.0)
            size += 1
    curve = with_outputs(own, coordinates)
    mass = _mass(read_off(curve, problem.places)[problem.weights > 0], size)
    return Axis(curve, mass, _standardized(priors, mass))


def pair_basis(first: Axis, second: Axis, holds_second: bool = False) -> Basis:
    """Returns a lattice. Its prior leaves each feature's own effect to that feature's curve.

    With `holds_second`, the second feature has no curve, so the lattice holds its effect too.
    """
    level = {"level": np.ones((len(first.mass),) * 2)} if holds_second else {}
    priors = {
        f"{a} by {b}": np.kron(one, other)
        for a, one in (first.priors | level).items()
        for b, other in second.priors.items()
    }
    return Basis((first, second), priors)


def commonest(axis: Axis) -> np.ndarray:
    """Returns the vertices that have rows, the commonest first."""
    return np.argsort(-axis.mass, kind="stable")[: np.count_nonzero(axis.mass)]


def _cells(coordinates: np.ndarray, size: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """The vertices on either side of each coordinate, and their weights."""
    if _is_on_keypoints(coordinates):
        return [(np.rint(coordinates).astype(np.int32), np.ones(len(coordinates)))]
    lower = np.minimum(coordinates.astype(np.int32), size - 2)
    upper = coordinates - lower
    return [(lower, 1 - upper), (lower + 1, upper)]


def _is_on_keypoints(coordinates: np.ndarray) -> bool:
    return abs(np.rint(coordinates) - coordinates).max() < 1e-9


def _mass(coordinates: np.ndarray, size: int) -> np.ndarray:
    counts = [np.bincount(*cell, size) for cell in _cells(coordinates, size)]
    return np.sum(counts, axis=0).round(8) / len(coordinates)


def _ranks(mass: np.ndarray) -> np.ndarray:
    """Where keypoints lie in `[0, 1]`: halfway between their quantiles and even steps."""
    quantiles = np.cumsum(mass + 1e-12) - mass / 2
    return (np.linspace(0, 1, len(mass)) + (quantiles - quantiles[0]) / np.ptp(quantiles)) / 2


def _numeric_priors(keypoints: np.ndarray, ranks: np.ndarray) -> Priors:
    priors = {"line": _line(keypoints, np.ptp(keypoints))}
    if len(keypoints) > 2:  # Matérn 5/2.
        distances = math.sqrt(5) * abs(ranks - ranks[:, None]) / SMOOTH_LENGTH
        priors["smooth"] = (1 + distances + distances**2 / 3) * np.exp(-distances)
    if len(keypoints) > 4:
        priors["rough"] = _walk(ranks)
    return priors


def _line(points: np.ndarray, extent: float) -> np.ndarray:
    line = (points - np.median(points)) / extent
    return np.outer(line, line)


def _walk(ranks: np.ndarray) -> np.ndarray:
    return np.exp(-abs(ranks - ranks[:, None]) / ROUGH_LENGTH)


def _standardized(priors: Priors, mass: np.ndarray) -> Priors:
    """Centred and scaled on the rows. A component that they do not vary is left out."""
    kept = {}
    for name, prior in priors.items():
        if gaps := len(mass) - len(prior):  # In this component, gaps act like the mean row.
            known = mass[:-gaps] / (mass[:-gaps].sum() or 1)
            spread = np.r_[np.eye(len(prior)), np.tile(known, (gaps, 1))]
            prior = spread @ prior @ spread.T
        means = prior @ mass
        centred = prior - means - means[:, None] + mass @ means
        if (variance := mass @ np.diag(centred)) > 1e-9 * prior.max():
            # A rare flag is not scaled up until its effect is free.
            kept[name] = centred / max(variance, 0.1 * np.diag(centred)[mass > 0].max())
    return kept
