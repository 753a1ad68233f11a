"""Rows that are equal: copies of a row, and the rows that count the cases of one cell."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

_DESIGN_LEVELS = 30
# A cell's cases are dealt into at most so many rows, and those of all cells into so many.
_PARTS, _ALL_PARTS = 10, 20_000
_CASES_A_PART, _LEVELS = 4, 100


@dataclasses.dataclass(frozen=True, eq=False)
class Merged:
    """The rows that stand for those of a table, shuffled.

    Attributes:
        origins: `(rows,)` the table's row that has the features of each.
        labels: `(outputs, rows)`.
        weights: `(rows,)`.
        positions: For each of the table's rows, the one that stands for it.
        are_dealt: Whether several rows share a cell's cases, which makes them alike but unrelated.
    """

    origins: np.ndarray
    labels: np.ndarray
    weights: np.ndarray
    positions: np.ndarray
    are_dealt: bool = False


def row_keys(columns: Iterable[np.ndarray], seed: int) -> np.ndarray:
    """Returns a random number for each row that is the same for equal rows."""
    keys = np.full(1, seed, np.uint64)
    for column in columns:
        # Adding 0 makes the two zeros one, and NaN has many spellings too.
        bits = np.where(np.isnan(column), np.inf, column + 0.0).view(np.uint64)
        keys = pd.util.hash_array(keys ^ bits, categorize=False) + np.uint64(1)
    return keys


def merge_copies(
    encoded: np.ndarray, keys: Sequence[np.ndarray], weights: np.ndarray, seed: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the rows to keep, shuffled; their weights; and where among them each row went.

    A copy adds its weight to the first row like it, unless chance could have made them equal, as
    it does in a table of a few coarse columns. The order of the rows makes no difference.

    Args:
        encoded: `(rows, features)`.
        keys: Further columns on which copies agree, such as the labels.
        weights: `(rows,)`.
        seed: Seeds the shuffle.
    """
    _, first, kinds, counts = np.unique(row_keys([*encoded.T, *keys], seed), True, True, True)
    totals, kept = np.bincount(kinds, weights), np.ones(len(first), int)
    if len(first) < len(kinds):
        matches = np.full(len(first), np.log(len(first)))
        for column in encoded.T:
            codes = pd.factorize(column[first], use_na_sentinel=False)[0]
            matches += np.log(np.bincount(codes)[codes] / len(first))
        # If every row comes twice, even those that chance repeats come twice too often.
        repeats = np.gcd.reduce(counts) if len(first) >= 100 else 1
        # A few rows that each come often are the levels of a design.
        is_design = len(first) <= _DESIGN_LEVELS and np.median(counts) >= 10
        kept = np.where((matches > np.log(0.02)) | is_design, counts // repeats, 1)
    members, starts = np.argsort(kinds, kind="stable"), np.cumsum(counts) - counts
    rows = members[np.arange(len(kinds)) - starts[kinds[members]] < kept[kinds[members]]]
    rows = np.random.default_rng(seed).permutation(rows)
    positions = np.empty(len(kinds), int)
    positions[rows] = np.arange(len(rows))
    is_kept = np.isin(np.arange(len(kinds)), rows, kind="table")
    return rows, (totals / kept)[kinds[rows]], np.where(is_kept, positions, positions[first[kinds]])


def merge_cells(rows: Merged, encoded: np.ndarray, classes: int, seed: int) -> Merged:
    """Returns each cell's shares of the classes, if the rows are one for each class of a cell.

    Their weights then count cases, so a cell tells far more than one label would. Whole counts are
    dealt at random into several rows. Else a fold would lack whole cells, and could confirm no
    interaction that a few cells show.

    Args:
        rows: Without copies.
        encoded: Their `(rows, features)`.
        classes: How many there are.
        seed: Seeds the dealing.
    """
    weights = rows.weights
    _, first, cells, sizes = np.unique(row_keys(encoded.T, 0), True, True, True)
    if sizes.max() > classes or weights @ (sizes[cells] > 1) <= weights.sum() / 2:
        return rows
    counts, parts, random = _whole_counts(weights), 1, np.random.default_rng(seed)
    # The rows of a fine table are single cases with uncertain labels, which must not be dealt.
    levels = np.array([len(np.unique(column)) for column in encoded.T], float)
    is_coarse = levels.max() <= _LEVELS and np.log(len(first) / 0.02) > np.log(levels).sum()
    if counts is not None and is_coarse:
        parts = min(_PARTS, _ALL_PARTS // len(first), counts.sum() // len(first) // _CASES_A_PART)
    if counts is None or parts < 2:
        parts, dealt = 1, weights[:, None]
    else:
        dealt = random.multinomial(counts, np.full(parts, 1 / parts))
    targets = (parts * cells[:, None] + np.arange(parts)).ravel()
    totals = np.bincount(targets, dealt.ravel())
    sums = np.array([np.bincount(targets, (each[:, None] * dealt).ravel()) for each in rows.labels])
    kept = random.permutation(np.flatnonzero(totals))
    positions = np.unique(kept // parts, return_index=True)[1][cells[rows.positions]]
    origins = rows.origins[first[kept // parts]]
    return Merged(origins, sums[:, kept] / totals[kept], totals[kept], positions, parts > 1)


def share_of_copies(
    encoded: np.ndarray, labels: np.ndarray, other: np.ndarray, other_labels: np.ndarray
) -> float:
    """Returns the share of other rows that copy one of the first, less what chance would give."""
    keys, others = row_keys([*encoded.T, *labels], 0), row_keys([*other.T, *other_labels], 0)
    return float(np.isin(others, keys).mean() - pd.Series(keys).duplicated(keep=False).mean())


def _whole_counts(weights: np.ndarray) -> np.ndarray | None:
    """The smallest whole numbers in the ratios of the weights, if the least is under 10,000."""
    ratios = weights / weights.min()
    multiples = np.arange(1, 10_000)[:, None] * ratios[:50]
    least = 1 + (abs(multiples - multiples.round()) < 1e-6).all(axis=1).argmax()
    counts = np.rint(least * ratios)
    is_whole = abs(counts - least * ratios).max() < 1e-6 and counts.max() < 1e9
    return counts.astype(int) if is_whole else None
