"""A quick look at a table with cheap models, to see where a lattice model should spend detail.

Boosted trees show which features matter, which meet, and at which values. A coarse additive
regression shows how noisy the labels are, and which features act value by value.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.linear_model import Ridge
from sklearn.model_selection import cross_val_predict
from sklearn.tree import DecisionTreeRegressor

from tf_energy.lattice.premade.encoder import Encoder
from tf_energy.lattice.scikit.problem import Problem
from tf_energy.lattice.spec.features import Feature

_MAX_ROWS, _MAX_CELLS = 16_000, 400_000
_TREES, _LEAVES, _RATE = 40, 12, 0.3
_COARSE_KEYPOINTS = 8
# Standard deviations of a chi-square statistic. Smooth features stay below about 4.
_SPIKY = 6.0
# A feature with more categories is only additive: a table for each use would mostly hold noise.
_MAX_INTERACTING_CATEGORIES = 100


class Survey:
    """What cheap models find in the training rows.

    Args:
        problem: The data.
        features: Its features, with every keypoint that a model may use.

    Attributes:
        noise: The share of the labels' variance that an additive model leaves.
        spiky: `(features,)`, whether neighbouring values have unlike effects, as tariffs do.
        interacting: The features that lattices may combine.
    """

    def __init__(self, problem: Problem, features: Sequence[Feature]) -> None:
        self._features, self._seed = features, problem.seed
        count = np.clip(_MAX_CELLS // len(features), _MAX_ROWS // 16, _MAX_ROWS)
        rows = np.random.default_rng(problem.seed).permutation(problem.rows)[:count]
        encoded = Encoder(features, "float64").encode(
            {name: column[rows] for name, column in problem.columns.items()}
        )
        # A value's place among the keypoints. Gaps come before the first.
        self._places = np.stack([_places(*each) for each in zip(features, encoded.T, strict=True)])
        labels, self._weights = problem.labels[rows], problem.weights[rows]
        targets = np.eye(problem.classes)[labels][:, 1:] if problem.classes else labels[:, None]
        targets = targets - np.average(targets, 0, self._weights)
        targets /= np.sqrt(np.average(targets**2, 0, self._weights).mean()) or 1

        errors = targets - self._additive_fit(targets)
        self.noise = min(1.0, float(np.average(errors**2, 0, self._weights).mean()))
        self.spiky = np.array([self._is_spiky(column, errors) for column in range(len(features))])
        self.interacting = np.flatnonzero(
            [not f.categorical or len(f.keypoints) <= _MAX_INTERACTING_CATEGORIES for f in features]
        )
        self._gains = [np.zeros(len(feature.keypoints) - 1) for feature in features]
        self._importance = np.full(len(self.interacting), 1e-9)
        self._affinity = np.full((len(self.interacting),) * 2, 1e-9)
        if len(self.interacting):
            self._boost(targets)

    def keypoints(self, column: int, count: int, density: float, guidance: float) -> np.ndarray:
        """Returns about `count` of a numeric feature's keypoints.

        Args:
            column: The feature.
            count: How many.
            density: 0 spreads them over the distinct values, 1 over the rows.
            guidance: The share that goes where the trees split.
        """
        points, places, gains = (
            self._features[column].keypoints,
            self._places[column],
            self._gains[column],
        )
        rows = np.bincount(np.rint(places[places >= 0]).astype(int), minlength=len(points))
        mass = (1 + rows) ** float(density)
        mass = _shares(mass[1:] + mass[:-1])
        mass = (1 - guidance) * mass + guidance * (_shares(gains) if gains.any() else mass)
        return points[_quantiles(mass, count)]

    def arrangement(
        self, count: int, rank: int, focus: float, pairing: float, random: np.random.Generator
    ) -> list[list[int]]:
        """Draws the features of `count` lattices.

        Args:
            count: How many.
            rank: The features in each, at most as many as are `interacting`. A lattice with more
                than two vertices on an axis gets fewer, so that it is not much larger.
            focus: The power of its importance with which a feature is drawn.
            pairing: The power of its affinity to those drawn already.
            random: The source of chance.
        """
        prior, pull = self._importance**focus, self._affinity**pairing
        sizes = np.array(
            [self._features[column].lattice_size for column in self.interacting.tolist()]
        )
        lattices = []
        for _ in range(count):
            chosen: list[int] = []
            while len(chosen) < rank and math.prod(sizes[chosen].tolist()) < 2**rank:
                odds = prior * (pull[chosen] if chosen else pull).sum(axis=0)
                odds[chosen] = 0
                chosen.append(random.choice(len(odds), p=_shares(odds)))
            lattices.append(sorted(self.interacting[chosen].tolist()))
        return lattices

    def _additive_fit(self, targets: np.ndarray) -> np.ndarray:
        """Held-out predictions of a sum of coarse curves."""
        blocks = []
        for feature, places in zip(self._features, self._places, strict=True):
            size = len(feature.keypoints)
            knots = size if feature.categorical else min(size, _COARSE_KEYPOINTS)
            blocks.append(_hats(np.where(places < 0, -1, places * (knots - 1) / max(1, size - 1))))
        design, weights = sparse.hstack(blocks, "csr"), {"sample_weight": self._weights}
        fitted = cross_val_predict(
            Ridge(), design, targets, cv=min(3, len(targets)), params=weights
        )
        return fitted.reshape(targets.shape)

    def _is_spiky(self, column: int, errors: np.ndarray) -> bool:
        """Whether the errors of the rows at one keypoint agree more than chance allows."""
        if self._features[column].categorical:
            return False
        places = np.rint(self._places[column]).astype(int) + 1
        weighted = errors * self._weights[:, None]
        sums, squares = (
            np.array([np.bincount(places, each) for each in terms.T])
            for terms in (weighted, weighted**2)
        )
        # Errors are skewed when a class is rare, so a few rows that all lack it prove nothing.
        squares = np.maximum(squares, np.bincount(places) * (weighted**2).mean(0)[:, None] / 2)
        scores = sums[squares > 0] ** 2 / squares[squares > 0]
        return bool((scores - 1).sum() > _SPIKY * np.sqrt(2 * len(scores)))

    def _boost(self, targets: np.ndarray) -> None:
        """Credits each split of some boosted trees to its feature, its place and its ancestors."""
        features = [self._features[column] for column in self.interacting.tolist()]
        columns = self._places[self.interacting].astype("float32")
        for feature, places in zip(features, columns, strict=True):
            if feature.categorical:  # Trees need an order, and that of the mean label suits them.
                places[:] = pd.Series(targets[:, -1]).groupby(places).transform("mean")
        directions = [f.direction * f.monotone for f in features] if targets.shape[1] == 1 else None
        residuals, rows = targets.copy(), np.ascontiguousarray(columns.T)
        for index in range(_TREES):
            model = DecisionTreeRegressor(
                max_leaf_nodes=_LEAVES,
                min_samples_leaf=10,
                max_features=0.5,
                monotonic_cst=directions,
                random_state=self._seed + index,
            ).fit(rows, residuals, self._weights)
            residuals -= _RATE * model.predict(rows).reshape(residuals.shape)
            tree, above = model.tree_, {0: set[int]()}
            losses = tree.impurity * tree.weighted_n_node_samples
            for node in np.flatnonzero(tree.children_left >= 0).tolist():
                children = [tree.children_left[node], tree.children_right[node]]
                split, gain = tree.feature[node], max(0, losses[node] - losses[children].sum())
                above |= dict.fromkeys(children, above[node] | {split})
                self._importance[split] += gain
                self._affinity[split][list(above[node] - {split})] += np.sqrt(gain)
                if not features[split].categorical and tree.threshold[node] >= 0:
                    self._gains[self.interacting[split]][int(tree.threshold[node])] += np.sqrt(gain)
        self._affinity += self._affinity.T + 1e-3 * self._affinity.mean()


def _places(feature: Feature, values: np.ndarray) -> np.ndarray:
    places = np.interp(values, feature.keypoints, np.arange(len(feature.keypoints)))
    gaps = np.isnan(values) | (
        values < 0 if feature.categorical else values == feature.default_value
    )
    return np.where(gaps, -1, places)


def _hats(places: np.ndarray) -> sparse.csr_array:
    """The `(rows, knots)` weights of linear interpolation. The first knot is at -1."""
    fractions, lower = np.modf(places + 1)
    at = np.tile(np.arange(len(places)), 2), np.r_[lower, lower + 1].astype(int)
    return sparse.csr_array((np.r_[1 - fractions, fractions], at))


def _shares(mass: np.ndarray) -> np.ndarray:
    return mass / mass.sum()


def _quantiles(mass: np.ndarray, count: int) -> np.ndarray:
    """About `count` points with like mass between them, given the mass between all neighbours."""
    points, below = np.arange(len(mass) + 1), np.r_[0, np.cumsum(mass)]
    if len(points) <= count:
        return points
    # One heavy gap can swallow several levels, so ask for more until enough are distinct.
    for levels in range(count, 8 * count):
        chosen = np.unique(np.rint(np.interp(np.linspace(0, below[-1], levels), below, points)))
        if len(chosen) >= count:
            break
    return chosen.astype(int)
