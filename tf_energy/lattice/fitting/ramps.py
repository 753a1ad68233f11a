"""The curves from 0 to 1 that may serve as the axes of boosted lattices."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

import numpy as np

from tf_energy.lattice.fitting.bases import Axis, commonest, distinct_ranks, read_off, with_outputs
from tf_energy.lattice.fitting.problem import Problem
from tf_energy.lattice.spec.fitted import Curve

# The outputs on the rows are kept in this many steps, so that each takes one byte.
LEVELS = 255
# How much of a feature's range of ranks a ramp spans: a step, a bend and a slope.
WIDTHS = (0.02, 0.15, 0.5)
# With at most this many values, as for the day of a month, each also gets a peak of its own.
FEW_VALUES = 40
# Of a feature with more categories than the first, only those with so many rows may interact.
_FEW_CATEGORIES, _CATEGORY_ROWS, _COMMON_CATEGORIES = 20, 20, 100


class Ramps:
    """Ramps on numbers and sets of categories, with their outputs on the rows.

    Args:
        problem: The rows.
        effects: The axis of each feature's own curve, and its `(units, vertices)` values.
        fixed: The features whose own keypoints are the only ones allowed.
        random: The source of sets of categories.

    Attributes:
        features: The positions of those in `effects`.
        curves: Those of a monotone feature rise with the score.
        outputs: `(curves, rows)`, times `LEVELS`.
        columns: `(curves,)` the feature of each.
        monotone: `(curves,)` whether a lattice must rise along each.
    """

    def __init__(
        self,
        problem: Problem,
        effects: Mapping[Axis, np.ndarray],
        fixed: Collection[int],
        random: np.random.Generator,
    ) -> None:
        features, outputs = problem.outline.features, []
        self.features = {axis.curve.feature for axis in effects}
        self.curves: list[Curve] = []
        for axis, effect in effects.items():
            feature = features[axis.curve.feature]
            if feature.categorical:
                sets = (
                    _ordered_sets(axis, effect)
                    if feature.monotone
                    else _sets(axis, effect, problem.rows, random)
                )
                curves = [with_outputs(axis, each) for each in sets]
                own = iter([(curve, read_off(curve, problem.places)) for curve in curves])
            else:
                own = _numeric(problem, axis, axis.curve.feature in fixed)
            for curve, values in own:
                self.curves.append(curve)
                outputs.append((LEVELS * values + 0.5).astype(np.uint8))
        self.outputs = np.array(outputs).reshape(-1, problem.rows)
        self.columns = np.array([curve.feature for curve in self.curves], int)
        self.monotone = np.array([features[column].monotone for column in self.columns], bool)


def _numeric(problem: Problem, axis: Axis, is_fixed: bool) -> Iterator[tuple[Curve, np.ndarray]]:
    column = axis.curve.feature
    feature, gaps = problem.outline.features[column], np.eye(len(axis.curve.missing))
    count, ends = len(feature.keypoints), feature.keypoints[[0, -1]]
    places, raw = problem.places[column], np.clip(problem.encoded[:, column], *ends)
    known = places < count - 0.5
    points, ranks = distinct_ranks(raw[known & (problem.weights > 0)])
    if is_fixed:
        points, ranks = feature.keypoints, np.linspace(0, 1, count)
    if len(points) > 1:
        unknown, way = np.flatnonzero(~known), feature.direction or 1
        for low, high in _spans(ranks, 64 if problem.rows > 5000 else 32):
            ramp = np.clip((raw - points[low]) / (points[high] - points[low]), 0, 1)
            ramp = ramp if way > 0 else 1 - ramp
            ramp[unknown] = typical = ramp[known].mean() if len(unknown) else ramp.mean()
            outputs = np.array([0.0, 1.0])[::way]
            yield Curve(column, points[[low, high]], outputs, np.full(len(gaps), typical)), ramp
    if feature.monotone:
        return
    if 3 < len(points) <= FEW_VALUES and not is_fixed:
        for at in range(1, len(points) - 1):
            peak = known & (raw == points[at])
            typical = np.full(len(gaps), share := peak[known].mean())
            curve = Curve(column, points[at - 1 : at + 2], np.array([0.0, 1, 0]), typical)
            yield curve, np.where(known, peak, share)
    for gap in np.flatnonzero(axis.mass[count:]):
        yield Curve(column, ends, np.zeros(2), gaps[gap]), 1.0 * (np.rint(places) == count + gap)


def _spans(ranks: np.ndarray, most: int) -> list[tuple[int, int]]:
    """The positions among some values at which ramps of each width start and end."""
    spans = set()
    for width in WIDTHS:
        count = min(most, int(3 / width))
        centres = (np.arange(count) + 0.5) / count
        low = np.maximum(np.searchsorted(ranks, centres - width / 2, "right") - 1, 0)
        high = np.minimum(np.searchsorted(ranks, centres + width / 2), len(ranks) - 1)
        spans |= set(zip(low.tolist(), high.tolist(), strict=True))
    return sorted(spans)


def _ordered_sets(axis: Axis, effects: np.ndarray) -> np.ndarray:
    """The categories above each effect, which respect the order since the effects do."""
    count = len(axis.curve.keypoints)
    above = np.concatenate([each >= np.unique(each)[1:, None] for each in effects[:3, :count]])
    above = np.unique(above, axis=0)[:: 1 + len(above) // 64]
    return np.c_[above, np.full((len(above), len(axis.curve.missing)), np.nan)]


def common_categories(axis: Axis, rows: int) -> np.ndarray:
    """Returns the categories that sets may hold. Sets of rare ones would fit their noise."""
    common = commonest(axis)
    if len(common) > _FEW_CATEGORIES:
        common = common[axis.mass[common] * rows >= _CATEGORY_ROWS]
    return common[:_COMMON_CATEGORIES]


def _sets(axis: Axis, effects: np.ndarray, rows: int, random: np.random.Generator) -> np.ndarray:
    """Single categories, those above some effect or place in the vocabulary, and random halves."""
    if len(common := common_categories(axis, rows)) < 2:
        return np.zeros((0, len(axis.mass)))
    members = [np.eye(len(common), dtype=bool)[:32]]
    if len(common) > 3:
        levels = np.linspace(0, 1, min(len(common), 10) + 1)[1:-1, None]
        members += [each > np.quantile(each, levels) for each in (*effects[:3, common], common)]
        members.append(random.random((min(len(common), 24), len(common))) < 0.5)
    both = np.concatenate(members)
    distinct = np.unique(both ^ both[:, :1], axis=0)  # A set and the rest make the same axis.
    distinct = distinct[distinct.any(axis=1)]
    sets = np.full((len(distinct), len(axis.mass)), np.nan)
    sets[:, common] = distinct
    return sets
