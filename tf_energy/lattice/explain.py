"""Explanations for a model review, for premade models and all lattice estimators.

All are on the scale of the score, before any link: the log-odds of one class, its logit less the
mean logit if there are more than two, or the prediction (its logarithm under a log link). They
change features in real rows and average over those rows, so they show what the model does, not what
the data say. The order of the rows never matters. Only `contributions` credits an offset. The
others take it as zero, so that a model of counts with an exposure is shown as one of rates.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Sequence

import numpy as np
import pandas as pd

from tf_energy._checks import check_choice, check_integer
from tf_energy._tables import Category, Column, Table, read
from tf_energy.lattice.review.effects import Effects
from tf_energy.lattice.review.scores import Score, spread
from tf_energy.lattice.spec.features import encode
from tf_energy.lattice.spec.fitted import FittedModel

BASELINE = "(baseline)"
_MAX_CATEGORIES = 15
_ROWS_FOR_SHARES = 1000
_BAD_OUTCOME = re.compile(
    r"(?:.*\bnot|non|un) ?(?:paid|approved)|bad|poor|late|denied|declined|rejected|charged off"
    r"|default(?:ed|er)?|delinquent|fraud(?:ulent)?|churn(?:ed)?|failed|dead|died|yes|y|true|1"
)
_GOOD_OUTCOME = re.compile(r"(?:fully |re)?paid|good|approved|accepted|alive|survived")


def contributions(
    model: object,
    rows: Table,
    background: Table,
    *,
    output: Category | None = None,
    samples: int = 64,
) -> pd.DataFrame:
    """Returns each feature's share of each row's score. A row's entries add up to that score.

    These are exact interventional Shapley values against the whole background: starting from a
    background row, features take the explained row's values one at a time, and each is credited
    with the change, averaged over all orders and all background rows.

    Args:
        model: A premade model or a fitted estimator.
        rows: The table to explain.
        background: The rows to compare with, such as the training table.
        output: A class's label, or as an int, its position in `classes_` or among several outputs.
            By default the class that the rules and the certificate speak of, or the last output.
        samples: Only for a model with simplex interpolation, output calibration or a lattice on
            over 13 features, and a background too large to mix in every way: how many of its rows
            to start from. The entries then still add up, from the true baseline.

    Returns:
        A column for each feature, then `"(baseline)"`, the mean score on the background. The name
        of the columns says what the score is.

    >>> from tf_energy import lattice
    >>> table = {"rooms": [1, 2, 3], "age": [30, 10, 20]}
    >>> config = lattice.configs.CalibratedLinearConfig()
    >>> model = lattice.premade.from_data(config, table, [2, 4, 6])
    >>> contributions(model, table, background=table).round(2).iloc[0].tolist()
    [-1.0, 1.0, 4.0]
    """
    score = Score(model, output)
    check_integer("samples", "contributions", samples)
    means = score.against(score.encode(background))
    shares = means.shapley(score.encode(rows), score.weights, samples)
    return pd.DataFrame(shares, _index(rows), pd.Index([*score.names, BASELINE], name=score.name))


def reasons(
    model: object,
    X: Table,
    background: Table,
    top: int = 4,
    *,
    output: Category | None = None,
    adverse: str | None = None,
) -> pd.DataFrame:
    """Returns the features that count most against each row, with their values.

    Args:
        model: A premade model or a fitted estimator.
        X: The table to explain.
        background: The rows to compare with, such as the accepted applicants.
        top: The most reasons a row.
        output: The class that is the bad outcome, as in `contributions`. Of labels that are words,
            the default is one such as `"default"`, `"denied"` or `"yes"`, or the opposite of one
            such as `"paid"`. Failing that, it is the last in a declared order, or else the least
            likely in the background, which a warning names.
        adverse: Whether a `"high"` score is the bad outcome, or a `"low"` one. If it is given, the
            default `output` is that of `contributions`.

    Returns:
        A row for each of `X`, with the columns `reason_1`, `value_1`, `contribution_1`, `reason_2`
        and so on: a feature's name, its value in `X`, and its share of the score. They are missing
        where a row has fewer adverse features. The name of the columns says what the score is.

    >>> from tf_energy import lattice
    >>> table = {"rooms": [1, 2, 3], "age": [30, 10, 20]}
    >>> config = lattice.configs.CalibratedLinearConfig()
    >>> model = lattice.premade.from_data(config, table, [2, 4, 6])
    >>> reasons(model, {"rooms": [3], "age": [10]}, background=table, top=1).round(2)
    output reason_1 value_1  contribution_1
    0         rooms       3             1.0
    """
    check_integer("top", "reasons", top)
    way = check_choice("adverse", "reasons", adverse or "high", ("high", "low"))
    sign, score = 1 if way == "high" else -1, Score(model, output)
    compared = score.against(score.encode(background))
    if output is None and adverse is None:
        score = Score(model, _bad_outcome(score.fitted, compared.rows))
    columns = read(score.inputs(X), score.names)
    encoded = encode(score.fitted.features, columns)
    shares = compared.shapley(encoded, score.weights)[:, :-1]
    if score.fitted.offset is not None:  # An exposure is no fault of the row's.
        shares[:, score.fitted.offset] = 0
    values = np.column_stack([_shown(column) for column in columns.values()])
    # Rounding leaves a trace where the true share is zero.
    is_adverse = sign * shares > 1e-6 * abs(shares).max(axis=1, keepdims=True, initial=1e-6)
    ranked, rows = np.argsort(-sign * shares, kind="stable"), np.arange(len(shares))
    table: dict[str, np.ndarray] = {}
    for rank, chosen in enumerate(ranked.T[:top], 1):
        kept = is_adverse[rows, chosen]
        table[f"reason_{rank}"] = np.where(kept, np.array(score.names, object)[chosen], np.nan)
        table[f"value_{rank}"] = np.where(kept, values[rows, chosen], np.nan)
        table[f"contribution_{rank}"] = np.where(kept, shares[rows, chosen], np.nan)
    return pd.DataFrame(table, _index(X)).rename_axis(columns=score.name)


def importance(model: object, table: Table, *, output: Category | None = None) -> pd.Series:
    """Returns how far each feature moves the score from row to row, largest first.

    Args:
        model: A premade model or a fitted estimator.
        table: The background, and the rows to explain: up to 2,048 of them.
        output: As in `contributions`.

    Returns:
        The mean absolute deviation of each feature's contributions, indexed by its name. An offset
        is not learned, and is left out.

    >>> from tf_energy import lattice
    >>> table = {"rooms": [1, 2, 3], "age": [30, 10, 20]}
    >>> config = lattice.configs.CalibratedLinearConfig()
    >>> model = lattice.premade.from_data(config, table, [2, 4, 6])
    >>> importance(model, table).round(2).sort_index().to_dict()
    {'age': 0.67, 'rooms': 0.67}
    """
    return Effects(model, table, output).importance


def partial_dependence(
    model: object,
    table: Table,
    features: str | Sequence[str],
    *,
    output: Category | None = None,
    points: int = 100,
) -> pd.Series:
    """Returns the mean score as one or two features take each value, indexed by those values.

    Args:
        model: A premade model or a fitted estimator.
        table: The rows to average over: all of them, or 256 for a model that is not multilinear.
        features: One name, or several.
        output: As in `contributions`.
        points: The most values of a number. They are quantiles of its distinct values. Of the
            categories, the 15 commonest are shown.

    Returns:
        The mean scores, indexed by the feature's values, or by their product for several features.

    >>> from tf_energy import lattice
    >>> table = {"rooms": [1, 2, 3], "age": [30, 10, 20]}
    >>> config = lattice.configs.CalibratedLinearConfig()
    >>> model = lattice.premade.from_data(config, table, [2, 4, 6])
    >>> partial_dependence(model, table, "rooms").round(2).to_dict()
    {1.0: 3.0, 2.0: 4.0, 3.0: 5.0}
    """
    check_integer("points", "partial_dependence", points)
    whole = Effects(model, table, output)
    fixed = whole.columns("features", "partial_dependence", features)
    grids = [whole.quantiles(column, points, _MAX_CATEGORIES) for column in fixed]
    names = [grid.feature.name for grid in grids]
    index = pd.MultiIndex.from_product([grid.labels for grid in grids], names=names)
    means = whole.means(grids, clipped=True).ravel()
    return pd.Series(means, index if len(names) > 1 else index.get_level_values(0), name=whole.name)


def effects(model: object, table: Table, *, output: Category | None = None) -> pd.DataFrame:
    """Returns the model as a table: a baseline, a curve for each feature, and a grid for each pair.

    A curve is the mean score over `table` as one feature takes each value, less the baseline. A
    pair's grid is what two features add to their curves. With `interactions` of `"none"` or
    `"pairs"` this is the whole model before any bound: a row's score is the sum of its effects,
    which are linear between the values listed and flat beyond them. Of a model with higher
    lattices, it has the six pairs that interact most.

    Args:
        model: A premade model or a fitted estimator.
        table: The rows to average over.
        output: As in `contributions`.

    Returns:
        The columns `feature` and `value`, `feature_2` and `value_2` for a pair, `effect`, its
        standard `error` if the fit gave one, and the `share` of the rows that are nearest. A
        missing value stands for gaps and unseen categories.

    >>> from tf_energy import lattice
    >>> table = {"rooms": [1, 2, 3], "age": [30, 10, 20]}
    >>> config = lattice.configs.CalibratedLinearConfig()
    >>> model = lattice.premade.from_data(config, table, [2, 4, 6])
    >>> effects(model, table).query("feature == 'rooms' and value == 3")["effect"].round(2).item()
    1.0
    """
    whole = Effects(model, table, output)
    parts = [pd.DataFrame({"feature": [BASELINE], "effect": whole.baseline, "share": 1.0})]
    parts += [effect.frame() for effect in (*whole.curves(), *whole.pairs())]
    columns = ["feature", "value", "feature_2", "value_2", "effect", "error", "share"]
    joined = pd.concat(parts, ignore_index=True).reindex(columns=columns)
    return joined.rename_axis(columns=whole.name)


def _bad_outcome(fitted: FittedModel, background: np.ndarray) -> str | None:
    """The label that reasons count towards by default, or `None` for the last output."""
    labels = [label for label in fitted.classes if isinstance(label, str)]
    words = {label: " ".join(re.findall(r"[^\W_]+", label.lower())) for label in labels}
    bad = [label for label in labels if _BAD_OUTCOME.fullmatch(words[label])]
    not_good = [label for label in labels if not _GOOD_OUTCOME.fullmatch(words[label])]
    for named in (bad, not_good):
        if len(named) == 1:
            return named[0]
    if not labels or labels != sorted(labels):
        return None
    chances = fitted.predict(spread(background, _ROWS_FOR_SHARES)).mean(axis=0)
    label = labels[np.argmin(chances if len(chances) > 1 else np.r_[1 - chances, chances])]
    warnings.warn(
        f"These reasons count towards {label!r}, the least likely of the labels {labels}. "
        "Pass `output=` to name the bad outcome.",
        stacklevel=3,
    )
    return label


def _index(table: Table) -> pd.Index | None:
    return table.index if isinstance(table, pd.DataFrame) else None


def _shown(column: Column) -> np.ndarray:
    """A column's rows as objects that print as the user wrote them."""
    series = pd.Series(np.asarray(column))
    return (series.dt.tz_localize("UTC") if column.kind == "zoned time" else series).to_numpy(
        object
    )
