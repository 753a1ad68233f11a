"""Filling in what a feature's config leaves to the data."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from tf_energy._checks import check_choice, check_integer, invalid
from tf_energy._tables import (
    Category,
    Column,
    ColumnLike,
    Table,
    Vocabulary,
    check_finite,
    check_kind,
    count_categories,
    read,
    read_column,
)
from tf_energy._tables.columns import parse_numbers
from tf_energy.lattice.spec.feature_config import ColumnSummary, FeatureConfig
from tf_energy.lattice.spec.features import is_categorical, lone_default, special_codes
from tf_energy.lattice.spec.shapes import Monotonicity

# Amounts and dates as spreadsheets show them: "1,200", "USD 5", "12 kg", "2020-01", "1-Feb-2020".
_FORMATTED_NUMBER = re.compile(
    r"(?:USD|EUR|GBP|CHF|JPY)?[\s$€£¥(+\-−]*\d[\d.,'\s]*(?:[%$€£¥)\s]*|(?<!\.) [A-Za-z]{1,3})"  # noqa: RUF001
    r"|\d{4}-[01]\d|\d{1,4}([-/ ])(?:\d\d?|[A-Za-z]{3,9})\1\d{1,4}(?:[T\s].*)?"
)
_FEWEST_NUMERIC_ROWS = 0.9
_SUMMARY_QUANTILES = 32
_SUMMARY_CATEGORIES = 256


def resolve_configs(
    configs: Iterable[FeatureConfig],
    table: Table,
    weights: ArrayLike | None = None,
    weight_reduction: str = "mean",
) -> list[FeatureConfig]:
    """Returns copies with keypoints or a vocabulary, and a `training_column`. What is set stands.

    Args:
        configs: The features.
        table: Their columns, followed by those that flag gaps.
        weights: One weight a row.
        weight_reduction: As in `compute_keypoints`.
    """
    configs = [config.copy() for config in configs]
    columns = read(table, input_names(configs))
    for config in configs:
        column = columns[config.name]
        if flag := config.is_missing_name:
            column = column.without(abs(columns[flag].numbers().astype(float)) > 0)
        if config.training_column and not is_categorical(config):
            check_kind(column, config.training_column.kind)
        rule = config.pwl_calibration_input_keypoints
        if config.vocabulary_list is None and isinstance(rule, str):
            _find_categories(config, column)
            if not is_categorical(config):
                keypoints = keypoints_of(config, column, weights, weight_reduction)
                config.pwl_calibration_input_keypoints = keypoints.tolist()
        if config.training_column is None:
            config.training_column = summarize(config, column, weights)
            if flag:
                own = summarize(FeatureConfig(flag), columns[flag], weights)
                config.training_column.missing_flag = own
    return configs


def input_names(configs: Sequence[FeatureConfig]) -> list[str]:
    """Returns the columns that a model reads: its features, then those that flag gaps."""
    flags = (config.is_missing_name for config in configs if config.is_missing_name)
    return list(dict.fromkeys([*(config.name for config in configs), *flags]))


def keypoints_of(
    config: FeatureConfig,
    column: ColumnLike,
    weights: ArrayLike | None = None,
    weight_reduction: str = "mean",
) -> np.ndarray:
    """Returns the keypoints that a numeric feature's config lists, or asks for."""
    rule = config.pwl_calibration_input_keypoints
    if not isinstance(rule, str):
        return np.asarray(rule)
    return compute_keypoints(
        column,
        config.pwl_calibration_num_keypoints,
        rule,
        config.pwl_calibration_clip_min,
        config.pwl_calibration_clip_max,
        config.default_value,
        weights,
        weight_reduction,
        config.name,
    )


def compute_keypoints(
    values: ColumnLike,
    num_keypoints: int,
    keypoints: str = "quantiles",
    clip_min: float | None = None,
    clip_max: float | None = None,
    default_value: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    weight_reduction: str = "mean",
    feature_name: str = "",
) -> np.ndarray:
    """Returns between 2 and `num_keypoints` strictly increasing keypoints for a column.

    Args:
        values: The column. Gaps are left out.
        num_keypoints: The most keypoints to return.
        keypoints: `"quantiles"` of the distinct values, or `"uniform"` over their range.
        clip_min: The first keypoint.
        clip_max: The last keypoint.
        default_value: A value to leave out, or several.
        weights: One weight a row, for weighted quantiles.
        weight_reduction: Whether a distinct value weighs the `"mean"` or `"sum"` of its rows.
        feature_name: The name for error messages.

    Returns:
        The `(keypoints,)` values.

    >>> compute_keypoints([1, 2, 3, 50, 900, np.nan], 3).tolist()
    [1.0, 3.0, 900.0]
    """
    owner = f"feature {feature_name!r}"
    check_integer("num_keypoints", owner, num_keypoints, 2)
    check_choice("keypoints", owner, keypoints, ("quantiles", "uniform"))
    check_choice("weight_reduction", owner, weight_reduction, ("mean", "sum"))
    if clip_min is not None and clip_max is not None and clip_min >= clip_max:
        raise invalid("clip_min", owner, f"below clip_max ({clip_max})", clip_min)
    numbers = read_column(feature_name, values).numbers()
    kept = _is_ordinary(numbers, default_value)
    limits = [limit for limit in (clip_min, clip_max) if limit is not None]
    low, high = -np.inf if clip_min is None else clip_min, np.inf if clip_max is None else clip_max
    numbers = np.concatenate([np.clip(numbers[kept].astype(float), low, high), limits])
    if np.isinf(numbers).any():
        raise invalid(feature_name, "the input", "finite or missing", float("inf"))

    distinct = np.unique(numbers)
    if len(distinct) < 2:
        only = distinct[0] if len(distinct) else 0.0
        return np.array([only, only + max(1.0, abs(only))])
    if keypoints == "uniform":
        return np.unique(np.linspace(distinct[0], distinct[-1], num_keypoints))
    if len(distinct) <= num_keypoints:
        return distinct
    levels = np.linspace(0, 1, num_keypoints)
    if weights is None:
        return distinct[np.rint(levels * (len(distinct) - 1)).astype(int)]
    row_weights = check_finite("weights", owner, weights).reshape(-1)[kept]
    groups = np.searchsorted(distinct, numbers)
    mass = np.bincount(groups, np.concatenate([row_weights, np.zeros(len(limits))]))
    if weight_reduction == "mean":
        mass = np.divide(mass, np.bincount(groups))
    return distinct[_weighted_ranks(mass, levels)]


def _weighted_ranks(mass: np.ndarray, levels: np.ndarray) -> list[int]:
    """Distinct ranks nearest to the levels; a taken rank gives way to the nearest free one."""
    indices = np.arange(len(mass))
    wanted = np.rint(np.interp(levels, (np.cumsum(mass) - mass / 2) / mass.sum(), indices))
    ranks, counts = np.unique(wanted.astype(int), return_counts=True)
    free = np.ones(len(mass), bool)
    free[ranks] = False
    for rank in np.repeat(ranks, counts - 1):
        free[indices[free][np.argmin(abs(indices[free] - rank))]] = False
    return indices[~free].tolist()


def _is_ordinary(numbers: np.ndarray, default_value: ArrayLike | None) -> np.ndarray:
    """Marks the numbers that are no gap, default value or special code, in either precision."""
    codes = np.array([] if default_value is None else default_value, float).ravel()
    with np.errstate(over="ignore"):
        return ~np.isnan(numbers) & ~np.isin(numbers, np.r_[codes, codes.astype(np.float32)])


def _marks(config: FeatureConfig) -> list[Category | None]:
    """The values that are no measurement or category: the special codes, or the default value."""
    return [*special_codes(config)] or [lone_default(config)]


def _find_categories(config: FeatureConfig, column: Column) -> None:
    """Sets the vocabulary, if the column or the config says that there are categories."""
    declared = column.declared or isinstance(config.monotonicity, list)
    if config.num_buckets:
        is_new = column.kind == "text" and not column.gaps().all()
    else:
        is_new = declared or (column.kind == "text" and _holds_words(config, column))
    if not is_new:
        return
    owner, found = f"feature {config.name!r}", list(count_categories(column))
    if config.default_value is not None:  # Special codes join the vocabulary after all others.
        codes = set(map(Vocabulary(found).code, _marks(config)))
        found = [category for code, category in enumerate(found) if code not in codes]
    if column.ordered:
        pass
    elif isinstance(config.monotonicity, list):
        named = set(np.ravel(np.array(config.monotonicity, object)))
        named -= set(_marks(config))
        # A category that the order names may be absent from one sample of the data. Beside one
        # that the order leaves out, it is more likely misspelled, and the model refuses it.
        if set(found) <= named:
            found = sorted(named, key=lambda category: (isinstance(category, str), category))
    elif column.kind == "text" and Monotonicity.parse("monotonicity", owner, config.monotonicity):
        allowed = "a list of its categories from lowest to highest, as its column holds text"
        raise invalid("monotonicity", owner, allowed, config.monotonicity)
    elif column.kind == "duration":  # Their spellings do not sort as they do.
        found.sort(key=pd.Timedelta)
    config.vocabulary_list = found or [""]


def _holds_words(config: FeatureConfig, column: Column) -> bool:
    """Whether a text column holds words. If it is mostly like numbers, it could be either."""
    counts = count_categories(column)
    for code in _marks(config):
        counts.pop(str(code), None)
    distinct = np.array(list(counts), object)
    unread = distinct[parse_numbers(distinct)[1]].tolist()
    words = [entry for entry in unread if not _FORMATTED_NUMBER.fullmatch(entry)]
    numeric = sum(counts.values()) - sum(counts[word] for word in words)
    if unread and (2 * len(words) < len(distinct) or numeric / len(column) > _FEWEST_NUMERIC_ROWS):
        allowed = (
            "numbers, dates or words (convert these entries with `pd.to_datetime` or"
            " `pd.to_numeric`, or replace them with NaN; if they are categories, say so with"
            ' `astype("category")` or a `vocabulary_list`)'
        )
        raise invalid(config.name, "the input", allowed, unread)
    if not unread and any(isinstance(c, str) for c in _marks(config)):
        allowed = "a number, as its column holds numbers (replace that text with NaN)"
        raise invalid("default_value", f"feature {config.name!r}", allowed, config.default_value)
    return bool(unread)


def summarize(config: FeatureConfig, column: Column, weights: ArrayLike | None) -> ColumnSummary:
    """Returns the kind and the typical values of a feature's column."""
    mass: np.ndarray = np.ones(len(column))
    if weights is not None:
        mass = check_finite("weights", f"feature {config.name!r}", weights).ravel().astype(float)
    values: list[Category]
    if is_categorical(config):
        gaps, counts = column.gaps(), count_categories(column, mass)
        values = sorted(counts, key=counts.__getitem__, reverse=True)[:_SUMMARY_CATEGORIES]
        mass = np.array([counts[value] for value in values], float)
    else:
        numbers = column.numbers().astype(float)
        gaps, kept = np.isnan(numbers), _is_ordinary(numbers, config.default_value)
        kept &= np.isfinite(numbers)
        if weights is None:  # Counting needs only a sort, which is far faster than an argsort.
            points, mass = np.unique(numbers[kept], return_counts=True)
        else:
            points, groups = np.unique(numbers[kept], return_inverse=True)
            mass = np.bincount(groups, mass[kept])
        if len(points) > _SUMMARY_QUANTILES:
            levels = (np.arange(_SUMMARY_QUANTILES) + 0.5) / _SUMMARY_QUANTILES
            ranks = np.searchsorted(np.cumsum(mass), levels * mass.sum())
            points, mass = np.unique(points[ranks], return_counts=True)
        values = points.tolist()
    shares = (mass / (mass.sum() or 1)).tolist()
    kind = column.kind if is_categorical(config) else column.parsed_kind
    return ColumnSummary(None if gaps.all() else kind, bool(gaps.any()), values, shares)
