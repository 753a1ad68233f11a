"""Explanations for a model review, for premade models and the scikit-learn estimators.

All are in the model's own output units, which for a classifier are logits, less their mean if there
are several. They change a feature
in real rows and average over those rows, so they show what the model does, not what the data say.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from tf_energy._checks import check_choice, check_integer, invalid
from tf_energy.lattice.premade import AggregateFunction, PremadeModel
from tf_energy.lattice.spec.features import Feature
from tf_energy.lattice.spec.shapes import close_order

_NUMBERS_PER_CALL = 2**22
_MAX_CATEGORIES = 15


def partial_dependence(
    model: Any, table: Any, features: str | Sequence[str], *, output: int = -1, points: int = 100
) -> pd.Series:
    """Returns the mean output as one or two features take each value, indexed by those values.

    Args:
        model: A premade model or a fitted estimator.
        table: Rows to average over. At most 256 are used.
        features: One name, or several.
        output: Which of several outputs or classes; by default the last.
        points: The most values of a number. They are quantiles of its distinct values. Of the
            categories, the 15 commonest are shown.
    """
    view = _View(model, output)
    names = [features] if isinstance(features, str) else list(features)
    columns = [view.names.index(check_choice("features", "explain", n, view.names)) for n in names]
    encoded = view.encode(table)
    grids = [_grid(view.features[column], encoded[:, column], points) for column in columns]
    labels = [
        pd.to_datetime(shown, unit="s") if view.holds_dates(table, name) else shown
        for name, (_, shown) in zip(names, grids, strict=True)
    ]
    rows = _sample(encoded, 256)
    values = np.array(list(itertools.product(*(codes for codes, _ in grids))))
    means = []
    for chunk in np.array_split(values, 1 + len(values) * rows.size // _NUMBERS_PER_CALL):
        varied = np.repeat(rows[None], len(chunk), axis=0)
        varied[..., columns] = chunk[:, None]
        means.append(view.predict(varied).mean(axis=1))
    index = pd.MultiIndex.from_product(labels, names=names)
    return pd.Series(np.concatenate(means), index if len(names) > 1 else index.get_level_values(0))


def contributions(
    model: Any, rows: Any, background: Any, *, output: int = -1, samples: int = 64
) -> pd.DataFrame:
    """Returns each feature's share of each row's output. A row's entries add up to that output.

    These are sampled Shapley values: starting from a background row, features take the explained
    row's values one at a time in a random order, and each is credited with the change.

    Args:
        model: A premade model or a fitted estimator.
        rows: The table to explain.
        background: The rows to compare with, such as the training table.
        output: Which of several outputs or classes; by default the last.
        samples: How many background rows to draw. Each is walked in two opposite orders.

    Returns:
        A column for each feature, then `"(baseline)"`, the mean output on the background.
    """
    view = _View(model, output)
    starts = _sample(view.encode(background), check_integer("samples", "explain", samples))
    shares = _shapley(view, view.encode(rows), starts)
    index = rows.index if isinstance(rows, pd.DataFrame) else None
    return pd.DataFrame(shares, index, [*view.names, "(baseline)"])


def importance(model: Any, table: Any, *, output: int = -1) -> pd.Series:
    """Returns how far each feature moves the output from row to row, largest first.

    It is the mean absolute deviation of the feature's contributions, on up to 128 rows.
    """
    view = _View(model, output)
    rows = _sample(view.encode(table), 128)
    starts = rows[: max(4, min(32, 1024 // len(view.names)))]
    shares = pd.DataFrame(_shapley(view, rows, starts)[:, :-1], columns=view.names)
    return (shares - shares.mean()).abs().mean().sort_values(ascending=False)


def _shapley(view: _View, targets: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """The `(rows, features + 1)` mean changes along walks from each start, and the mean start."""
    count = len(view.names)
    turns = np.random.default_rng(0).permuted(np.tile(np.arange(count), (len(starts), 1)), axis=1)
    totals = np.zeros((len(targets), count + 1))
    rows_per_call = max(1, _NUMBERS_PER_CALL // (count * (count + 1)))
    for start, turn in zip(np.r_[starts, starts], np.r_[turns, count - 1 - turns], strict=True):
        taken = turn < np.arange(count + 1)[:, None]
        for at in range(0, len(targets), rows_per_call):
            rows = slice(at, at + rows_per_call)
            walks = view.predict(np.where(taken, targets[rows, None], start))
            totals[rows] += np.c_[np.diff(walks)[:, turn], walks[:, 0]]
    return totals / (2 * len(starts))


class _View:
    """One output of a premade model, as a function of encoded rows."""

    def __init__(self, model: Any, output: int) -> None:
        self._estimator = model if hasattr(model, "model_inputs") else None
        self.model = premade_of(model)
        self.features, self.names = self.model.encoder.features, list(self.model.encoder.names)
        # An estimator may list its classes in another order than its model, or flip a logit.
        arrange = model.arrange_outputs if self._estimator else np.asarray
        units = self.model.units
        picks = arrange(np.eye(units, dtype="float32")).astype(float)
        if self.model.num_classes:  # Logits say something only beside one another.
            picks -= 1 / units
        elif len(getattr(model, "classes_", ())) == 2:
            picks = np.c_[-picks, picks]
        count = picks.shape[1]
        self._pick = picks[:, check_choice("output", "explain", output, range(-count, count))]

    def encode(self, table: Any) -> np.ndarray:
        table = self._estimator.model_inputs(table) if self._estimator else table
        encoded = np.asarray(self.model.encoder.encode(table))
        if not len(encoded):
            raise invalid("table", "explain", "at least one row", 0)
        return encoded

    def holds_dates(self, table: Any, name: str) -> bool:
        return isinstance(table, pd.DataFrame) and name in table and table[name].dtype.kind == "M"

    def predict(self, encoded: np.ndarray) -> np.ndarray:
        packed = self.model.encoder.wrap(encoded.reshape(-1, len(self.names)))
        outputs = self.model.predict(packed, verbose=0).astype(float) @ self._pick
        return outputs.reshape(encoded.shape[:-1])


def premade_of(model: Any) -> PremadeModel:
    """Returns the premade model that `model` is or holds."""
    inner = getattr(model, "model_", None) or getattr(model, "model", model)
    if not isinstance(inner, PremadeModel) or isinstance(inner, AggregateFunction):
        allowed = "a premade model on plain tables, or a fitted estimator with one"
        raise invalid("model", "explain", allowed, type(model).__name__)
    return inner


def _sample(rows: np.ndarray, count: int) -> np.ndarray:
    return rows[np.random.default_rng(0).permutation(len(rows))[:count]]


def _grid(feature: Feature, column: np.ndarray, points: int) -> tuple[np.ndarray, Any]:
    """Encoded values of a feature that occur in a column, and their labels."""
    present = column[np.isfinite(column)]
    if feature.categorical:
        codes, counts = np.unique(
            present[(present >= 0) & (present < len(feature.keypoints))], return_counts=True
        )
        codes = codes[np.argsort(-counts, kind="stable")[:_MAX_CATEGORIES]].astype(int)
        below = np.bincount(
            close_order("", "", feature.pairs)[:, 1], minlength=len(feature.keypoints)
        )
        codes = codes[np.lexsort((codes, below[codes]))]
        names = [*feature.vocabulary, *range(len(feature.vocabulary), len(feature.keypoints))]
        return codes, [str(names[code]) for code in codes]
    distinct = np.unique(present[present != feature.default_value])
    distinct = distinct if len(distinct) else feature.keypoints
    values = np.unique(np.quantile(distinct, np.linspace(0, 1, points), method="nearest"))
    return values, values
