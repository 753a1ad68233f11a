"""Choosing which features meet in a lattice, from the branches of boosted trees."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd
from sklearn.tree import DecisionTreeRegressor

from tf_energy.lattice.configs import FeatureConfig
from tf_energy.lattice.features.encoder import Encoder
from tf_energy.lattice.features.schema import parse_features
from tf_energy.lattice.scikit.problem import Problem

_MAX_ROWS = 8000
_RATE = 0.3


def screened_arrangement(
    problem: Problem, features: Sequence[FeatureConfig], count: int, rank: int
) -> list[list[int]]:
    """Returns, for each of `count` boosted trees, the features on which it gains most.

    Trees are quick, and those that follow the first few are after what an additive model misses.
    """
    random = np.random.default_rng(problem.seed)
    rows = random.permutation(problem.rows)[:_MAX_ROWS]
    encoder = Encoder(parse_features("the model", features), "float64")
    ranks = pd.DataFrame(encoder.encode(problem.columns)[rows, : len(features)]).rank().fillna(0)
    x, labels, weights = ranks.to_numpy("float32"), problem.labels[rows], problem.weights[rows]
    residuals = np.eye(problem.classes)[labels][:, 1:] if problem.classes else labels[:, None]
    residuals = (residuals - residuals.mean(axis=0)) / (residuals.std() or 1)
    arrangement = []
    for seed in random.integers(2**31, size=count):
        tree = DecisionTreeRegressor(
            max_leaf_nodes=2 * rank, min_samples_leaf=10, max_features=0.5, random_state=seed
        )
        residuals -= _RATE * tree.fit(x, residuals, weights).predict(x).reshape(residuals.shape)
        gains = tree.feature_importances_ + 1e-9 * random.random(len(features))
        arrangement.append(sorted(np.argsort(-gains)[:rank].tolist()))
    return arrangement
