"""A score split into a baseline, a curve for each feature and a grid for each pair of features."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from tf_energy._checks import check_choice
from tf_energy._losses import Link
from tf_energy._tables import Category, Table
from tf_energy.lattice.review.scores import Score, spread
from tf_energy.lattice.spec.features import Feature
from tf_energy.lattice.spec.fitted import Factored, Term
from tf_energy.lattice.spec.quantiles import QuantileModel
from tf_energy.lattice.spec.shapes import close_order

# Past so many keypoints, a grid has quantiles of the rows instead.
_CURVE_POINTS, _PAIR_POINTS = 300, 16
_PAIR_CATEGORIES = 200
_FAN_POINTS, _FAN_ROWS = 60, 256
# Among higher lattices, so many pairs are tried, and so many of them are kept.
_TRIED_PAIRS, _KEPT_PAIRS = 20, 6


@dataclasses.dataclass(frozen=True)
class Grid:
    """Some encoded values of one feature.

    Attributes:
        feature: The feature.
        column: Its position.
        values: Increasing numbers or some codes, then any special values and NaN for a gap.
        ordinary: How many come before those.
        seen: Its `(rows,)` encoded values in the table.
    """

    feature: Feature
    column: int
    values: np.ndarray
    ordinary: int
    seen: np.ndarray

    @property
    def labels(self) -> pd.Index:
        """The values as the table has them."""
        feature, values = self.feature, self.values[: self.ordinary]
        if feature.categorical:
            names = [*feature.vocabulary, *range(len(feature.vocabulary), len(feature.keypoints))]
            labels = pd.Index([str(names[int(code)]) for code in values])
        else:
            labels = as_raw(feature, values)
        others = self.values[self.ordinary :]
        return pd.Index([*labels, *others], object) if len(others) else labels

    @functools.cached_property
    def places(self) -> np.ndarray:
        """`(rows,)`: the position of the value that is nearest to each row's, or -1."""
        places = pd.Index(self.values).get_indexer(self.seen)
        if self.feature.categorical:
            return places
        points = self.values[: self.ordinary]
        nearest = np.searchsorted((points[1:] + points[:-1]) / 2, self.seen)
        return np.where(self.feature.is_ordinary(self.seen) & (places < 0), nearest, places)


@dataclasses.dataclass(frozen=True)
class Effect:
    """What one feature adds to the baseline, or two to their curves.

    Attributes:
        grids: The values of each feature.
        scores: The effect, with an axis for each grid.
        errors: Its standard errors, or NaN.
    """

    grids: tuple[Grid, ...]
    scores: np.ndarray
    errors: np.ndarray

    @functools.cached_property
    def shares(self) -> np.ndarray:
        """The share of the rows that is nearest to each entry."""
        places = np.array([grid.places for grid in self.grids])
        counts = np.zeros(self.scores.shape)
        np.add.at(counts, tuple(places[:, (places >= 0).all(axis=0)]), 1)
        return counts / places.shape[1]

    def frame(self) -> pd.DataFrame:
        """Returns a row for each entry."""
        columns = {}
        for suffix, grid, at in zip(
            ["", "_2"], self.grids, np.indices(self.scores.shape), strict=False
        ):
            columns[f"feature{suffix}"] = np.full(at.size, grid.feature.name, object)
            columns[f"value{suffix}"] = grid.labels.to_numpy(object)[at.ravel()]
        numbers = {"effect": self.scores, "error": self.errors, "share": self.shares}
        return pd.DataFrame(columns | {name: each.ravel() for name, each in numbers.items()})


class Effects:
    """The effects of a score, averaged over a table. They add up to a sum of curves and pairs.

    An offset is not learned, so it counts as zero: under a log link, effects are on the rate.

    Attributes:
        score: The output that is explained.
        name: What the effects add up to, in words.
    """

    def __init__(self, model: object, table: Table, output: Category | None = None) -> None:
        self.score = score = Score(model, output)
        rows, offset, self.name = score.encode(table), score.fitted.offset, score.name
        if offset is not None:
            is_rate = score.fitted.link is Link.LOG
            self.name = "log of the rate" if is_rate else f"{score.name} less the offset"
            rows[:, offset] = 0
        self._background = score.against(rows)
        self._features, self._rows = score.fitted.features, self._background.rows
        self._columns = {name: at for at, name in enumerate(score.names) if at != offset}
        self._terms = [term for term in score.fitted.terms if score.weights[term.unit]]

    def columns(self, argument: str, owner: str, names: str | Iterable[str]) -> list[int]:
        """Returns the positions of the one or more features that a user named."""
        listed = [names] if isinstance(names, str) else names
        return [self._columns[check_choice(argument, owner, n, [*self._columns])] for n in listed]

    @functools.cached_property
    def baseline(self) -> float:
        """The mean score."""
        return float(self._at(self._rows[:1], [])[0])

    @functools.cached_property
    def importance(self) -> pd.Series:
        """The mean absolute deviation of each feature's Shapley values, largest first."""
        score, background = self.score, self._background
        if background.moments:
            shares = background.shapley(spread(self._rows, 2048), score.weights)[:, :-1]
        else:
            samples = max(4, min(32, 1024 // len(score.names)))
            shares = background.sampled(spread(self._rows, 128), score.weights, samples)
        sizes = abs(shares - shares.mean(axis=0)).mean(axis=0)
        learned = pd.Series(sizes, score.names, name=self.name)[[*self._columns]]
        return learned.sort_values(ascending=False, kind="stable")

    @property
    def is_whole(self) -> bool:
        """Whether the model is nothing but curves and pairs."""
        return bool(self._background.moments) and all(len({*t.features}) <= 2 for t in self._terms)

    def curves(self) -> list[Effect]:
        """Returns each feature's curve, the most important first."""
        return [self.curve(self._columns[name]) for name in self.importance.index]

    def curve(self, column: int) -> Effect:
        """Returns one feature's curve."""
        terms = [term for term in self._terms if column in term.features]
        grids = (self._grid(column, terms, _CURVE_POINTS, None),)
        return Effect(grids, self.means(grids) - self.baseline, self._errors(grids))

    def fan(
        self, column: int, model: QuantileModel, levels: np.ndarray
    ) -> tuple[Effect, np.ndarray]:
        """Returns the median's effect, and `(levels, values)` quantiles averaged over some rows."""
        grid = self.quantiles(column, _FAN_POINTS, _FAN_POINTS)
        grid = dataclasses.replace(
            grid, values=np.r_[grid.values, grid.feature.special_values, np.nan]
        )
        mixed = np.tile(spread(self._rows, _FAN_ROWS), (len(grid.values), 1, 1))
        mixed[..., column] = grid.values[:, None]
        quantiles = model.quantiles(model.parts.scores(np.concatenate(mixed)), levels)
        median = Effect((grid,), self.means([grid]) - self.baseline, self._errors([grid]))
        return median, quantiles.reshape(*mixed.shape[:2], -1).mean(axis=1).T

    def pairs(self) -> list[Effect]:
        """Returns the grid of every pair, strongest first; of higher lattices, only a few."""
        return list(map(self._pair, self._strongest_pairs))

    def explained(self) -> tuple[float, float]:
        """Returns the share of the score's variance in the curves, and in them with the pairs."""
        left = self._at(self._sample, list(range(len(self._features)))) - self.baseline
        after_curves = left - self._sampled_curves.sum(axis=0)
        after_pairs = after_curves - sum(self._strongest_pairs.values())
        total = left.var() or 1
        return max(0, 1 - after_curves.var() / total), max(0, 1 - after_pairs.var() / total)

    def quantiles(self, column: int, points: int, categories: int | None) -> Grid:
        """Returns quantiles of a feature's distinct numbers, or its commonest categories."""
        feature, seen = self._features[column], self._rows[:, column]
        present = seen[feature.is_ordinary(seen)]
        if feature.categorical:
            counts = np.bincount(present.astype(int), minlength=len(feature.keypoints))
            codes = np.argsort(-counts, kind="stable")[:categories]
            pairs = close_order("monotonicity", feature.name, feature.pairs)
            below = np.bincount(pairs[:, 1], minlength=len(counts))
            values = codes[np.lexsort((codes, below[codes]))].astype(float)
        else:
            distinct = np.unique(present) if len(present) else feature.keypoints
            values = np.unique(np.quantile(distinct, np.linspace(0, 1, points), method="nearest"))
        return Grid(feature, column, values, len(values), seen)

    def means(self, grids: Sequence[Grid], clipped: bool = False) -> np.ndarray:
        """Returns the mean score at every combination of values, with an axis for each grid."""
        fixed = [grid.column for grid in grids]
        means = self._background.with_values(self._mesh(grids), fixed, self.score.weights, clipped)
        return means.reshape([len(grid.values) for grid in grids])

    def _mesh(self, grids: Sequence[Grid]) -> np.ndarray:
        values = np.reshape(
            np.meshgrid(*(g.values for g in grids), indexing="ij"), (len(grids), -1)
        )
        rows = np.tile(self._rows[0], (values.shape[1], 1))
        rows[:, [grid.column for grid in grids]] = values.T
        return rows

    def _at(self, rows: np.ndarray, fixed: list[int]) -> np.ndarray:
        return self._background.with_values(rows, fixed, self.score.weights, clipped=False)

    def _grid(
        self, column: int, terms: Sequence[Term], points: int, categories: int | None
    ) -> Grid:
        """The values at which some terms bend if there are few, then those outside the order."""
        grid = self.quantiles(column, min(points, 100), categories)
        feature, values = grid.feature, grid.values
        bends = [c.keypoints for term in terms for c in term.curves if c.feature == column]
        is_linear = not feature.categorical and bends
        if is_linear and (len(joined := np.unique(np.hstack(bends))) <= points or self.is_whole):
            values = joined
        others = [*feature.special_values, np.nan]
        return Grid(feature, column, np.r_[values, others], len(values), grid.seen)

    def _pair(self, columns: tuple[int, int]) -> Effect:
        terms = [term for term in self._terms if set(columns) <= set(term.features)]
        grids = tuple(self._grid(c, terms, _PAIR_POINTS, _PAIR_CATEGORIES) for c in columns)
        curves = np.add.outer(self.means(grids[:1]), self.means(grids[1:]))
        return Effect(grids, self.means(grids) - curves + self.baseline, self._errors(grids))

    def _errors(self, grids: Sequence[Grid]) -> np.ndarray:
        """Those of the terms on just these features, taken as independent between outputs."""
        columns, shape = {grid.column for grid in grids}, [len(grid.values) for grid in grids]
        terms = [t for t in self._terms if t.errors is not None and set(t.features) == columns]
        if not terms:
            return np.full(shape, np.nan)
        model = self._background.model
        errors = model.term_values(list(map(_errors_as_term, terms)), self._mesh(grids))
        weights = self.score.weights[[term.unit for term in terms]]
        return np.sqrt(weights**2 @ errors**2).reshape(shape)

    @functools.cached_property
    def _sample(self) -> np.ndarray:
        return spread(self._rows, 1024 if self._background.moments else 128)

    @functools.cached_property
    def _sampled_curves(self) -> np.ndarray:
        return (
            np.array([self._at(self._sample, [c]) for c in range(len(self._features))])
            - self.baseline
        )

    @functools.cached_property
    def _strongest_pairs(self) -> dict[tuple[int, int], np.ndarray]:
        """The effect of each pair on the sampled rows."""
        sizes: dict[tuple[int, int], float] = collections.defaultdict(float)
        importance = self.importance.reindex(self.score.names, fill_value=0).to_numpy()
        for term in self._terms:
            columns = sorted(set(term.features))
            size = 1 if isinstance(term.values, Factored | None) else np.ptp(term.values)
            for a, b in itertools.combinations(columns, 2):
                sizes[a, b] += size / len(columns) ** 2 * (importance[a] * importance[b]) ** 0.25
        tried = sorted(sizes, key=sizes.__getitem__, reverse=True)
        effects = {
            (a, b): self._at(self._sample, [a, b])
            - self._sampled_curves[[a, b]].sum(axis=0)
            - self.baseline
            for a, b in (tried if self.is_whole else tried[:_TRIED_PAIRS])
        }
        ranked = sorted(effects, key=lambda pair: -effects[pair].std())
        return {pair: effects[pair] for pair in (ranked if self.is_whole else ranked[:_KEPT_PAIRS])}


def as_raw(feature: Feature, numbers: np.ndarray) -> pd.Index:
    """Returns a numeric feature's encoded values as numbers, times or durations."""
    if feature.kind in ("time", "zoned time"):
        return pd.to_datetime(numbers, unit="s", utc=feature.kind == "zoned time")
    return pd.to_timedelta(numbers, "s") if feature.kind == "duration" else pd.Index(numbers)


def _errors_as_term(term: Term) -> Term:
    """A term whose values are another's standard errors."""
    errors, curve = np.asarray(term.errors), term.curves[0]
    if term.values is not None:
        return Term(term.unit, term.curves, errors)
    outputs, missing = np.split(errors, [len(curve.outputs)])
    return Term(term.unit, (dataclasses.replace(curve, outputs=outputs, missing=missing),))
