"""Which rows judge a model that others trained, and which rows belong together."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np
import pandas as pd
from scipy import sparse, stats

from tf_energy.lattice.fitting.copies import row_keys

FOLDS = 5
# A fold that trains on less than this share of the rows says little about a fit on all of them.
SMALL_FOLD = 0.6
# Groups are larger than this on average only if they are kinds of row, not one person's rows.
_LARGEST_GROUP = 40
_FEWEST_GROUPS = 30
# Related rows differ in their labels by at most this share of what their neighbours do.
_RELATED = 0.35
# A key names a thing, such as a person with an age and a height, if its rows agree on whole columns
# this many times more often than chance allows. Fewer things, of any size, with less alike labels,
# may then count as groups.
_SURPRISE, _FEWEST_THINGS, _RELATED_THINGS = 30, 15, 0.7


@dataclasses.dataclass(frozen=True, eq=False)
class Splits:
    """The folds of a search.

    Attributes:
        left_out: `(folds, rows)` marks the rows that a fold does not train on.
        validation: `(folds, rows)` weights of the rows that judge it.
        group_size: The size of the average row's group.
        groups: Each row's group, if drawn folds keep some rows together.
        is_drawn: Whether the folds are random, not the user's.
    """

    left_out: np.ndarray
    validation: np.ndarray
    group_size: float = 1.0
    groups: np.ndarray | None = None
    is_drawn: bool = False

    @classmethod
    def drawn(
        cls, labels: np.ndarray, weights: np.ndarray, groups: np.ndarray | None, units: int
    ) -> Self:
        """Returns folds with like shares of each class or range of `(outputs, rows)` labels.

        The rows are shuffled. The larger the job, the fewer folds are trained, and the less each
        leaves out.
        """
        labels = np.arange(1, len(labels) + 1) @ labels
        groups = np.arange(len(labels)) if groups is None else pd.factorize(groups)[0]
        sizes = np.bincount(groups)
        means = np.bincount(groups, labels) / sizes
        work = len(labels) * units
        count, kept = (FOLDS, FOLDS) if work <= 12_000 else (6, 3) if work <= 50_000 else (8, 2)
        folds = (np.argsort(np.argsort(means, kind="stable")) % count)[groups]
        held_out = folds == np.arange(min(kept, len(sizes)))[:, None]
        left_out, shared = held_out & (len(sizes) > 1), groups if sizes.max() > 1 else None
        return cls(left_out, held_out * weights, group_size(groups), shared, is_drawn=True)

    @property
    def are_time_ordered(self) -> bool:
        """Whether the folds could follow one another in time, however the rows are sorted.

        They cannot if two of them each train on rows that judge the other.
        """
        trains_on = ~self.left_out @ self.validation.T > 0
        return not (trains_on & trains_on.T).any()

    def are_small(self, weights: np.ndarray) -> bool:
        """Whether some fold trains on too little of the `(rows,)` weights to stand for them all."""
        return bool((~self.left_out @ weights).min() < SMALL_FOLD * weights.sum())

    def take(self, rows: np.ndarray | slice) -> Self:
        """Returns the folds of some rows."""
        groups = None if self.groups is None else self.groups[rows]
        return dataclasses.replace(
            self,
            left_out=self.left_out[:, rows],
            validation=self.validation[:, rows],
            groups=groups,
        )


def group_size(groups: np.ndarray | None) -> float:
    """Returns the size of the average row's group, given each row's group number."""
    return 1.0 if groups is None else float(np.bincount(groups)[groups].mean())


def find_groups(
    encoded: np.ndarray, labels: np.ndarray, prefers_groups: bool = False
) -> np.ndarray | None:
    """Returns a group for each row if rows that share an id-like value share their labels too.

    The value may be that of one column, or of several that agree more often than chance allows,
    as one person's do from visit to visit.

    Args:
        encoded: `(rows, features)`, shuffled.
        labels: `(outputs, rows)`.
        prefers_groups: Whether less evidence is enough for a value that fixes several columns.
    """
    if len(encoded) < 2 * _FEWEST_GROUPS:
        return None
    codes = repeating_columns(encoded)
    ranks, best, lowest = stats.rankdata(labels, axis=1), None, 1.0
    for key in itertools.chain(_near_copies(encoded), _id_like(codes) if codes else ()):
        is_thing = prefers_groups and key.max() >= _FEWEST_THINGS and names_things(key, codes)
        if is_thing or (key.max() >= _FEWEST_GROUPS and group_size(key) <= _LARGEST_GROUP):
            order = np.argsort(key, kind="stable")
            differences = (np.diff(ranks[:, order]) ** 2).sum(axis=0)
            # Neighbouring values are the yardstick, so that a smooth effect does not count.
            within, across = (differences[(np.diff(key[order]) > 0) == new] for new in (0, 1))
            doubt = 3 * within.std() / np.sqrt(len(within))
            ratio = (within.mean() + doubt) / (across.mean() + 1e-300)
            if ratio < min(lowest, _RELATED_THINGS if is_thing else _RELATED):
                best, lowest = key, ratio
    return best


def repeating_columns(encoded: np.ndarray) -> list[np.ndarray]:
    """Returns the codes of the columns whose values repeat, those with most values first."""
    codes = [pd.factorize(column, True, use_na_sentinel=False)[0] for column in encoded.T]
    repeating = (each for each in codes if 1 <= each.max() < 0.8 * len(encoded))
    return sorted(repeating, key=lambda each: -each.max())[:24]


def names_things(key: np.ndarray, codes: Sequence[np.ndarray]) -> bool:
    """Whether rows that share a key agree on `repeating_columns` as one person's rows would."""
    (first, second), rows = _pairs_within(key)[:, :20_000], len(key)
    coarse: list[np.ndarray] = []
    chance, size = 1.0, group_size(key)
    for each in codes:
        if (each[first] == each[second]).mean() > 0.98:
            # A column that follows from another, as a square does, is no further coincidence.
            joint = (group_size(pd.factorize(other * rows + each)[0]) for other in coarse)
            if all(both < 0.9 * group_size(one) for both, one in zip(joint, coarse, strict=True)):
                chance *= group_size(each) / rows
                coarse += [each] if group_size(each) > 1.1 * size else []
    return size / rows > _SURPRISE * chance


def _pairs_within(key: np.ndarray) -> np.ndarray:
    """`(2, pairs)` rows: each one, and the next that has the same key."""
    order = np.argsort(key, kind="stable")
    return np.array([order[:-1], order[1:]])[:, np.diff(key[order]) == 0]


def _near_copies(encoded: np.ndarray) -> Iterator[np.ndarray]:
    """Groups of rows that share a cell of a fine grid, if they do so as copies with noise would."""
    rows, levels = len(encoded), np.linspace(0, 1, 98)[1:-1]
    edges = np.quantile(np.nan_to_num(encoded[:5000]), levels, axis=0).T
    if sum(len(np.unique(each)) == len(each) for each in edges) < 2:
        return
    cells = []
    for shift in range(3):  # Copies that one grid parts, a shifted one joins.
        pairs = zip(edges[:, shift::3], encoded.T, strict=True)
        bins = [np.searchsorted(*pair).astype(np.uint8) for pair in pairs]
        cells.append(pd.factorize(row_keys(bins, 0))[0])
        by_chance = rows * np.prod([group_size(each) / rows for each in bins])
        if group_size(cells[-1]) - 1 <= max(0.5, 10 * by_chance):
            return
    ends = np.tile(np.arange(rows), 3), np.concatenate(cells) + rows * np.repeat([1, 2, 3], rows)
    links = sparse.coo_array((np.ones(3 * rows, bool), ends), shape=(4 * rows,) * 2)
    yield pd.factorize(sparse.csgraph.connected_components(links, directed=False)[1][:rows])[0]


def _id_like(codes: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
    """The columns with most values, and combinations that rows share far more than by chance."""
    yield from codes[:8]
    rows = len(codes[0])
    chances = np.array([(group_size(each) - 1) / rows for each in codes])
    for start, key in enumerate(codes[:3]):
        unused = (np.arange(len(codes)) != start) & (chances < 0.6)
        expected = chances[start]
        for _ in range(6):
            pairs = _pairs_within(key)
            first, second = pairs[:, :: 1 + pairs.shape[1] // 20_000]
            agreement = np.array([(each[first] == each[second]).mean() for each in codes])
            surprise = (agreement - chances) * np.sqrt(len(first) / (chances * (1 - chances)))
            if (surprise := surprise * unused * (agreement < 1)).max() < 4:
                break
            unused[column := surprise.argmax()] = False
            key = pd.factorize(key * rows + codes[column], True)[0]
            expected *= chances[column]
            if key.max() > 0.6 * rows:
                break
            if group_size(key) - 1 > 3 * expected * rows:
                yield key
