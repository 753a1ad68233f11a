"""How well predictions match labels, and what a table holds."""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy import optimize, special
from sklearn import metrics

from tf_energy._losses import PointwiseLoss, Tweedie
from tf_energy._tables import Column
from tf_energy.lattice.review.effects import as_raw
from tf_energy.lattice.spec.features import Feature
from tf_energy.lattice.spec.quantiles import pinball_losses

_GROUPS = 10


def of_events(events: np.ndarray, chances: np.ndarray, weights: np.ndarray) -> dict[str, float]:
    """Returns measures of `(rows,)` probabilities of events of 0 and 1."""
    chances = np.clip(chances, 1e-15, 1 - 1e-15)
    losses = -special.xlogy(events, chances) - special.xlogy(1 - events, 1 - chances)
    found = {
        "Log loss": np.average(losses, weights=weights),
        "Brier score": np.average((chances - events) ** 2, weights=weights),
    }
    if 0 < np.average(events, weights=weights) < 1:
        false, true, _ = metrics.roc_curve(events, chances, sample_weight=weights)
        area = metrics.auc(false, true)
        found |= {"AUC": area, "Gini": 2 * area - 1, "Kolmogorov-Smirnov": abs(true - false).max()}
    return found | {"Mean prediction": np.average(chances, weights=weights)}


def of_amounts(labels: np.ndarray, predicted: np.ndarray, weights: np.ndarray) -> dict[str, float]:
    """Returns measures of `(rows,)` predictions of numbers."""
    squares = np.average((predicted - labels) ** 2, weights=weights)
    spread = np.average((labels - np.average(labels, weights=weights)) ** 2, weights=weights)
    return {
        "Root mean squared error": np.sqrt(squares),
        "Mean absolute error": np.average(abs(predicted - labels), weights=weights),
        **({"R²": 1 - squares / spread} if spread else {}),
        "Mean prediction": np.average(predicted, weights=weights),
    }


def of_deviance(
    loss: Tweedie,
    reference: np.ndarray,
    labels: np.ndarray,
    predicted: np.ndarray,
    weights: np.ndarray,
) -> dict[str, float]:
    """Returns measures of positive `(rows,)` predictions, given a null model's as `reference`.

    R² is left out: on counts and costs, a few large labels or long exposures decide it.
    """
    means = np.maximum([predicted, reference], np.finfo(np.float32).tiny)
    own, null = np.average(loss(labels, np.log(means)), 1, weights)
    found = {"Mean deviance": own} | (
        {"Deviance explained": 1 - own / null} if np.ptp(labels) else {}
    )
    return found | {k: v for k, v in of_amounts(labels, predicted, weights).items() if k != "R²"}


def null_model(
    loss: PointwiseLoss, labels: np.ndarray, offsets: np.ndarray | None, weights: np.ndarray
) -> np.ndarray:
    """Returns the `(rows,)` predictions of the best constant, added to any offsets."""
    if offsets is None or not np.ptp(labels):
        return np.full(len(labels), np.average(labels, weights=weights))
    centred = offsets - offsets.mean()
    with np.errstate(over="ignore", invalid="ignore"):
        best = optimize.minimize_scalar(lambda constant: weights @ loss(labels, constant + centred))
    return loss.link.inverse(best.x + centred)


def by_prediction(labels: np.ndarray, predicted: np.ndarray, weights: np.ndarray) -> pd.DataFrame:
    """Returns up to ten groups of like weight, from the highest predictions down. Ties stay whole.

    The columns are `rows`, the means `predicted` and `observed`, the latter's standard `error`,
    `lift` over the mean label, and the cumulative shares `reached` of the weight and `captured` of
    the labels. `lift` and `captured` are NaN unless the labels are amounts with a positive sum.
    """
    tied = np.unique(-predicted, return_inverse=True)[1]
    mass = np.bincount(tied, weights)
    tenths = (_GROUPS * (np.cumsum(mass) - mass / 2) / mass.sum()).astype(int)
    groups = np.unique(tenths[tied], return_inverse=True)[1]
    totals, sums = np.bincount(groups, weights), np.bincount(groups, weights * labels)
    residuals = weights * (labels - (sums / totals)[groups])
    whole = sums.sum() if labels.min() >= 0 and sums.sum() else np.nan
    columns = {
        "rows": np.bincount(groups),
        "predicted": np.bincount(groups, weights * predicted) / totals,
        "observed": sums / totals,
        "error": np.sqrt(np.bincount(groups, residuals**2)) / totals,
        "lift": sums / totals * totals.sum() / whole,
        "reached": np.cumsum(totals) / totals.sum(),
        "captured": np.cumsum(sums) / whole,
    }
    return pd.DataFrame(columns)


def of_quantiles(
    labels: np.ndarray, quantiles: np.ndarray, levels: np.ndarray, weights: np.ndarray
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Judges `(rows, levels)` quantiles, whose levels are symmetric around a half.

    Returns:
        For each `level`, the shares of labels `below` and `at_most` its quantile, and the `pinball`
        loss. For each central interval's `coverage`, the share `inside` and the mean `width`. Both
        have the standard `error` of a share if the model is right.
    """

    def mean(values: np.ndarray) -> np.ndarray:
        return np.average(values, 0, weights)

    def error(shares: np.ndarray) -> np.ndarray:
        return np.sqrt(shares * (1 - shares) * (weights**2).sum()) / weights.sum()

    misses, half = labels[:, None] - quantiles, len(levels) // 2
    pinball = mean(pinball_losses(labels, quantiles, levels))
    shares = {"below": mean(misses < 0), "at_most": mean(misses <= 0), "error": error(levels)}
    lower, upper = np.arange(half)[::-1], np.arange(len(levels))[-half:]
    intervals = {
        "coverage": (coverage := levels[upper] - levels[lower]),
        "inside": mean((misses[:, lower] >= 0) & (misses[:, upper] <= 0)),
        "error": error(coverage),
        "width": mean(quantiles[:, upper] - quantiles[:, lower]),
    }
    return pd.DataFrame({"level": levels, **shares, "pinball": pinball}), pd.DataFrame(intervals)


def of_column(feature: Feature, column: Column) -> dict[str, object]:
    """Returns a column's typical values, and the counts of those that the model treats apart."""
    encoded, gaps = feature.encode(column), column.gaps()
    present = encoded[feature.is_ordinary(encoded)]
    unknown = int((np.isnan(encoded) & ~gaps).sum())
    found: dict[str, object] = {"name": feature.name, "gaps": int(gaps.sum())}
    found["had_gaps"] = feature.training_column and feature.training_column.has_gaps
    if feature.categorical:
        names = feature.vocabulary or range(len(feature.keypoints))
        counts = np.bincount(present.astype(int), minlength=len(names))[: len(names)]
        if feature.steps:  # These were read as the nearest category.
            unknown = int((np.isnan(feature.known.encode(column, warn=False)) & ~gaps).sum())
        commonest = (names[counts.argmax()], counts.max() / len(column)) if counts.any() else None
        return found | {
            "kind": "category",
            "unseen": unknown,
            "categories": len(names),
            "commonest": commonest,
        }
    found["kind"] = feature.kind or "number"
    found["special"] = unknown + int(np.isin(encoded, feature.special_values).sum())
    found["outside"] = int(
        ((present < feature.keypoints[0]) | (present > feature.keypoints[-1])).sum()
    )
    if len(present):
        middle = np.quantile(present.astype(float), [0, 0.5, 1], method="nearest")
        found |= {"range": list(as_raw(feature, middle)), "mean": present.mean()}
    return found
