"""Which features each lattice of an ensemble reads.

Crystals, after Canini et al., "Fast and Flexible Monotonic Functions with Ensembles of Lattices"
(2016), puts features that interact into the same lattices. A throwaway ensemble that holds every
pair of features shows how far each pair twists its lattices.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np
import pandas as pd

from tf_energy._checks import brief, check_choice, check_integer, invalid
from tf_energy.lattice.configs import CalibratedLatticeEnsembleConfig
from tf_energy.lattice.spec.arrangement import random_arrangement, rtl_arrangement

# The last two compare all pairs of lattices, and Crystals trains on all pairs of features.
MAX_LATTICES = {"random": 100_000, "rtl_layer": 5000, "crystals": 1000}
MAX_CRYSTALS_FEATURES = 300
# How much less a pair is worth each time that it meets again.
_DISCOUNT = 0.5
# How much a feature's own slope counts towards its number of uses, beside its interactions.
_SLOPE_WEIGHT = 6.0


def resolve_lattices(
    config: CalibratedLatticeEnsembleConfig, names: Sequence[str]
) -> list[list[str]]:
    """Returns the feature names of each lattice, drawing them unless the config lists them."""
    owner = type(config).__name__
    if not isinstance(config.lattices, str):
        return _check_explicit(owner, config.lattices, names)
    if config.lattices == "crystals":
        allowed = "resolved from data: use `lattice.premade.from_data`"
        raise invalid("lattices", owner, allowed, config.lattices)
    count, rank = ensemble_shape(config, len(names))
    if config.lattices == "rtl_layer":
        arrangement = rtl_arrangement(range(len(names)), count, rank, config.random_seed)
    else:
        arrangement = random_arrangement(len(names), count, rank, config.random_seed)
    return [[names[index] for index in lattice] for lattice in arrangement]


def ensemble_shape(config: CalibratedLatticeEnsembleConfig, features: int) -> tuple[int, int]:
    """Returns the checked number and rank of the lattices to be chosen."""
    owner = type(config).__name__
    check_choice("lattices", owner, config.lattices, MAX_LATTICES)
    count = check_integer("num_lattices", owner, config.num_lattices)
    rank = check_integer("lattice_rank", owner, config.lattice_rank)
    if count > (most := MAX_LATTICES[str(config.lattices)]):
        raise invalid("num_lattices", owner, f"at most {most:,} for {config.lattices!r}", count)
    if config.lattices == "crystals" and features > MAX_CRYSTALS_FEATURES:
        allowed = f"'random' for more than {MAX_CRYSTALS_FEATURES} features"
        raise invalid("lattices", owner, allowed, config.lattices)
    if count * rank < features:
        allowed = f"at least the number of features ({features}), so that each is used"
        raise invalid("num_lattices * lattice_rank", owner, allowed, count * rank)
    if rank > features and config.lattices != "rtl_layer":
        raise invalid("lattice_rank", owner, f"at most the number of features ({features})", rank)
    return count, rank


def _check_explicit(
    owner: str, lattices: Sequence[Sequence[str]], names: Sequence[str]
) -> list[list[str]]:
    if not lattices or not all(isinstance(members, list) and members for members in lattices):
        raise invalid("lattices", owner, "a list of non-empty lists of feature names", lattices)
    known = set(names)
    if unknown := [name for members in lattices for name in members if name not in known]:
        raise invalid("lattices", owner, f"made of the features {brief(list(names))}", unknown[0])
    return [list(members) for members in lattices]


def prefitting_config(
    config: CalibratedLatticeEnsembleConfig, names: Sequence[str]
) -> CalibratedLatticeEnsembleConfig:
    """Returns the throwaway ensemble: two vertices an axis, and every pair in some lattice."""
    if config.lattices != "crystals":
        raise invalid("lattices", type(config).__name__, "'crystals'", config.lattices)
    _, rank = ensemble_shape(config, len(names))
    trial = config.copy()
    cover = _cover_pairs(len(names), max(rank, 2), np.random.default_rng(config.random_seed))
    trial.lattices = [[names[index] for index in lattice] for lattice in cover]
    trial.parameterization = "all_vertices"
    for name in names:
        feature = trial.feature_config_by_name(name)
        feature.lattice_size, feature.unimodality = 2, "none"
        feature.dominates = feature.reflects_trust_in = None
    return trial


def grow_crystals(
    config: CalibratedLatticeEnsembleConfig, names: Sequence[str], trained: Sequence[pd.Series]
) -> list[list[str]]:
    """Returns the lattices, given the `learned_lattices` of the trained throwaway ensemble."""
    count, rank = ensemble_shape(config, len(names))
    slopes, twists = _measure(names, trained)
    uses = _share_uses(_SLOPE_WEIGHT * slopes + twists.sum(axis=1), count, rank)
    holds = _place(uses, twists, count, rank)
    _improve_by_swaps(holds, twists)
    return [[names[index] for index in np.flatnonzero(row).tolist()] for row in holds]


def _cover_pairs(features: int, rank: int, random: np.random.Generator) -> list[list[int]]:
    """Greedy: each lattice grows by the feature that makes the most new pairs."""
    unmet = 1 - np.eye(features)
    cover: list[list[int]] = []
    while unmet.any() or not cover:
        lattice = [int(np.argmax(unmet.sum(axis=1) + random.random(features)))]
        while len(lattice) < min(rank, features):
            gains = unmet[lattice].sum(axis=0) + random.random(features)
            gains[lattice] = -1
            lattice.append(int(gains.argmax()))
        unmet[np.ix_(lattice, lattice)] = 0
        cover.append(lattice)
    return cover


def _measure(names: Sequence[str], trained: Sequence[pd.Series]) -> tuple[np.ndarray, np.ndarray]:
    """Each feature's mean squared slope, and each pair's mean squared twist."""
    position = {name: index for index, name in enumerate(names)}
    totals, counts = np.zeros((2, len(names), len(names)))
    for vertices in trained:
        grid = vertices.to_numpy().reshape(vertices.index.levshape)
        columns = [position[name] for name in vertices.index.names]
        for a, b in itertools.product(range(grid.ndim), repeat=2):
            slope = np.diff(grid, axis=a)
            change = slope if a == b else np.diff(slope, axis=b)
            totals[columns[a], columns[b]] += np.mean(change**2)
            counts[columns[a], columns[b]] += 1
    means = totals / np.maximum(counts, 1)
    return np.diag(means), means - np.diag(np.diag(means))


def _share_uses(importance: np.ndarray, count: int, rank: int) -> np.ndarray:
    """One use each, then the rest in proportion to importance, at most one a lattice."""
    uses = np.ones(len(importance), int)
    for _ in range(count * rank - len(uses)):
        uses[np.argmax(np.where(uses < count, (importance + 1e-30) / (uses + 0.5), -1))] += 1
    return uses


def _place(uses: np.ndarray, twists: np.ndarray, count: int, rank: int) -> np.ndarray:
    """`(lattices, features)` flags. Each lattice in turn takes the features that add the most."""
    holds, left = np.zeros((count, len(uses)), int), uses.copy()
    for index, row in enumerate(holds):
        worth = twists * _DISCOUNT ** (holds.T @ holds)
        # A feature with a use left for every remaining lattice cannot skip this one.
        row[left == count - index] = 1
        while row.sum() < rank:
            available = (left > 0) & (row == 0)
            gains = row @ worth if row.any() else (worth * available).max(axis=1)
            row[np.argmax(np.where(available, gains, -1))] = 1
        left -= row
    return holds


def _improve_by_swaps(holds: np.ndarray, twists: np.ndarray, passes: int = 10) -> None:
    """Swaps features between lattices while that raises the discounted sum of twists."""
    met = holds.T @ holds
    for _ in range(passes):
        improved = False
        for first, second in itertools.combinations(holds, 2):
            a, b = np.flatnonzero(first > second), np.flatnonzero(second > first)
            if not len(a):
                continue
            # A mover leaves its own lattice's other movers and joins those of the other lattice.
            both = np.r_[a, b]
            gain = twists[np.ix_(both, both)] * _DISCOUNT ** met[np.ix_(both, both)]
            side = np.arange(len(both)) < len(a)
            change = np.where(side[:, None] == side, -gain / _DISCOUNT, gain).sum(axis=1)
            score = change[side, None] + change[~side] - 2 * gain[np.ix_(side, ~side)]
            i, j = np.unravel_index(score.argmax(), score.shape)
            if score[i, j] > 1e-9 * twists.max():
                met -= np.outer(first, first) + np.outer(second, second)
                first[[a[i], b[j]]], second[[a[i], b[j]]] = (0, 1), (1, 0)
                met += np.outer(first, first) + np.outer(second, second)
                improved = True
        if not improved:
            return
