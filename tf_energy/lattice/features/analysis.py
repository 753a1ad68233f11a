"""Filling in what a feature's config leaves to the data."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
import pandas as pd

from tf_energy._checks import invalid
from tf_energy.lattice.configs import FeatureConfig
from tf_energy.lattice.features.columns import as_column, category_names, is_gap, parse_numbers
from tf_energy.lattice.features.keypoints import compute_keypoints
from tf_energy.lattice.features.schema import is_categorical
from tf_energy.lattice.spec.shapes import Monotonicity

# Amounts and dates as spreadsheets show them: "1,200", "USD 5", "12 kg", "2020-01", "1-Feb-2020".
_FORMATTED_NUMBER = re.compile(
    r"(?:USD|EUR|GBP|CHF|JPY)?[\s$€£¥(+\-−]*\d[\d.,'\s]*(?:[%$€£¥)\s]*|(?<!\.) [A-Za-z]{1,3})"  # noqa: RUF001
    r"|\d{4}-[01]\d|\d{1,4}([-/ ])(?:\d\d?|[A-Za-z]{3,9})\1\d{1,4}(?:[T\s].*)?"
)
_FEWEST_NUMERIC_ROWS = 0.9


def resolve_feature(config: FeatureConfig, column: Any, weights: Any = None) -> None:
    """Sets the keypoints or the vocabulary of `config` from its column, unless they are set."""
    rule = config.pwl_calibration_input_keypoints
    if config.vocabulary_list is not None or not isinstance(rule, str):
        return
    values = as_column(config.name, column)
    dtype = getattr(column, "dtype", None)
    declared = isinstance(dtype, pd.CategoricalDtype) or isinstance(config.monotonicity, list)
    if values.dtype.kind in "OUS" or declared:
        distinct = pd.unique(values.astype(object))
        distinct = distinct[~is_gap(distinct)]
        distinct = distinct[distinct != config.default_value]
        has_text = any(isinstance(value, str | bytes) for value in distinct)
        if is_categorical(config):
            if has_text:
                _set_vocabulary(config, distinct, dtype)
        elif declared or _is_text(config, values, distinct):
            _set_vocabulary(config, distinct, dtype)
    if not is_categorical(config):
        config.pwl_calibration_input_keypoints = keypoints_of(config, values, weights).tolist()


def keypoints_of(
    config: FeatureConfig, column: Any, weights: Any = None, weight_reduction: str = "mean"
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


def _is_text(config: FeatureConfig, values: np.ndarray, distinct: np.ndarray) -> bool:
    """Whether a column holds words. If it is mostly like numbers, it could be either."""
    _, unread = parse_numbers(distinct)
    words = [entry for entry in unread if not _FORMATTED_NUMBER.fullmatch(str(entry))]
    numeric_rows = pd.Series(values).isin(set(distinct) - set(words)).mean()
    if len(unread) and (2 * len(words) < len(distinct) or numeric_rows > _FEWEST_NUMERIC_ROWS):
        allowed = (
            "numbers, dates or words (convert these entries or replace them with NaN; if they are"
            ' categories, say so with `astype("category")` or a `vocabulary_list`)'
        )
        raise invalid(config.name, "the input", allowed, unread.tolist())
    if isinstance(config.default_value, str) and not len(unread):
        allowed = "a number, as its column holds numbers (replace that text with NaN)"
        raise invalid("default_value", f"feature {config.name!r}", allowed, config.default_value)
    return bool(len(unread))


def _set_vocabulary(config: FeatureConfig, distinct: np.ndarray, dtype: Any) -> None:
    owner = f"feature {config.name!r}"
    found = {value.decode() if isinstance(value, bytes) else value for value in distinct.tolist()}
    found.discard(config.default_value)
    if len({isinstance(value, str) for value in found}) > 1:
        raise invalid(config.name, "the input", "all text or all numbers", list(found))
    if getattr(dtype, "ordered", False):
        config.vocabulary_list = [c for c in category_names(dtype) if c != config.default_value]
        return
    is_text = any(isinstance(value, str) for value in found)
    if isinstance(config.monotonicity, list):
        named = set(np.ravel(np.array(config.monotonicity, object))) - {config.default_value}
        # A category that the order names may be absent from one sample of the data. Beside one
        # that the order leaves out, it is more likely misspelled, and the model refuses it.
        if found <= named:
            found = named
    elif is_text and Monotonicity.parse("monotonicity", owner, config.monotonicity):
        allowed = "a list of its categories from lowest to highest, as its column holds text"
        raise invalid("monotonicity", owner, allowed, config.monotonicity)
    config.vocabulary_list = sorted(found) or [""]
