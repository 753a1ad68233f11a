"""A bounded sample of a stream that keeps what keypoints and vocabularies depend on."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import pandas as pd
import tensorflow as tf
from numpy.typing import ArrayLike

from tf_energy._checks import invalid
from tf_energy.estimator.inputs import Examples
from tf_energy.lattice.spec.features import MAX_BUCKETS

SAMPLE_ROWS = 100_000
# A numeric column with no more values than this may be categorical, so all of them are kept.
_FEW_VALUES = 1_000
# Several, as the most extreme values may be special codes.
_EXTREMES = 8


def representative_rows(tables: Iterable[Examples], size: int = SAMPLE_ROWS) -> Examples:
    """Returns all rows if there are at most `size`, and otherwise that many at random.

    The random rows are joined by one row for each category, and by each column's extremes.
    """
    random = np.random.default_rng(0)
    held: list[Examples] = []
    keys: list[np.ndarray] = []
    unsifted = 0
    for table in tables:
        held.append(table)
        keys.append(random.random(table.rows))
        unsifted += table.rows
        if unsifted > max(size, held[0].rows):
            sifted, kept_keys = _sift(held, keys, size)
            held, keys, unsifted = [sifted], [kept_keys], 0
    return _sift(held, keys, size)[0]


def _sift(tables: list[Examples], keys: list[np.ndarray], size: int) -> tuple[Examples, np.ndarray]:
    """Keeps the rows with the lowest random keys, which are a uniform sample of all so far."""
    if len(tables) == 1 and tables[0].rows <= size:
        return tables[0], keys[0]
    parts = [(table.features, table.labels, table.weights) for table in tables]
    table = Examples(*tf.nest.map_structure(_join, *parts))
    order = np.concatenate(keys)
    if table.rows <= size:
        return table, order
    kept = order <= np.partition(order, size - 1)[size - 1]
    for column in table.columns:
        for values in column.reshape(table.rows, -1).T:
            kept[_witnesses(values)] = True
    return table.take(kept), order[kept]


def _join(*columns: ArrayLike | None) -> np.ndarray | None:
    return None if columns[0] is None else np.concatenate(list(map(np.asarray, columns)))


def _witnesses(values: np.ndarray) -> np.ndarray:
    """The first row of each category, or of the lowest and the highest numbers."""
    distinct = pd.Series(values, dtype=values.dtype if values.dtype == object else None)
    distinct = distinct.dropna().drop_duplicates()
    if values.dtype.kind in "fiu" and len(distinct) > _FEW_VALUES:
        distinct = pd.concat([distinct.nsmallest(_EXTREMES), distinct.nlargest(_EXTREMES)])
    if len(distinct) > MAX_BUCKETS:
        allowed = f"free of text columns with more than {MAX_BUCKETS:,} categories"
        raise invalid("input_fn", "feature analysis", allowed, distinct.iloc[:3].tolist())
    return distinct.index.to_numpy()
