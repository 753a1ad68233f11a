"""Reading scikit-learn's `X` and the `monotonicity` shorthand."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils import check_array

from tf_energy._checks import brief, invalid
from tf_energy.lattice.configs import FeatureConfig
from tf_energy.lattice.features.columns import column_names


def own_names(table: Any) -> list[str] | None:
    """Returns the table's column names, as text, unless they are just positions."""
    names = column_names(table) if isinstance(table, pd.DataFrame) else None
    if names is None and isinstance(table, pd.DataFrame):
        names = list(table.columns)
    if not names or names == list(range(len(names))):
        return None
    if len({isinstance(name, str) for name in names}) > 1:
        raise invalid("columns", "X", "all text or all numbers", names)
    return list(map(str, names))


def as_columns(table: Any) -> list[Any]:
    """Returns the columns of a DataFrame or a two-dimensional array, with their own dtypes."""
    if isinstance(table, pd.DataFrame) and table.size:
        return [column for _, column in table.items()]
    if isinstance(table, list) and any(isinstance(x, str) for x in np.array(table, object).flat):
        table = np.array(table, object)  # NumPy would turn the numbers beside text into text.
    columns = list(check_array(table, dtype=None, ensure_all_finite=False, input_name="X").T)
    return [
        column.astype(float) if pd.api.types.infer_dtype(column) == "mixed" else column
        for column in columns
    ]


def refuse_infinities(columns: Mapping[str, Any]) -> None:
    """An infinity is usually a division by zero upstream, not a very large value."""
    for name, column in columns.items():
        values = np.asarray(column)
        if values.dtype.kind == "f":
            found = np.isinf(values)
        else:
            found = pd.Series(values).isin([np.inf, -np.inf]) if values.dtype == object else False
        if np.any(found):
            raise invalid(name, "X", f"finite or missing (see row {np.argmax(found)})", np.inf)


def feature_configs(
    owner: str, names: Sequence[str], given: Sequence[FeatureConfig] | None, monotonicity: Any
) -> list[FeatureConfig]:
    """Returns a config for each feature: the given or a default one, plus `monotonicity`."""
    configs = {config.name: config.copy() for config in given or ()}
    if unknown := [name for name in configs if name not in names]:
        raise invalid("feature_configs", owner, f"about the columns {brief(names)}", unknown[0])
    if isinstance(monotonicity, pd.Series):
        monotonicity = monotonicity.to_dict()
    if monotonicity is not None and not isinstance(monotonicity, Mapping):
        if isinstance(monotonicity, str) or len(monotonicity) != len(names):
            allowed = f"a dict by column, or one direction for each of the {len(names)} columns"
            raise invalid("monotonicity", owner, allowed, monotonicity)
        monotonicity = dict(zip(names, monotonicity, strict=True))
    for key, rule in (monotonicity or {}).items():
        # Where the columns are labelled by numbers, a number is a label and not a position.
        key = str(key) if all(name.isdecimal() for name in names) else key
        if key not in names and key not in range(len(names)):
            raise invalid("monotonicity", owner, f"about the columns {brief(names)}", key)
        name = key if isinstance(key, str) else names[key]
        config = configs.setdefault(name, FeatureConfig(name))
        wanted = FeatureConfig(name, monotonicity=rule).copy().monotonicity
        if config.monotonicity not in (None, 0, "none", wanted):
            allowed = f"{config.monotonicity!r} for {name!r}, as in its FeatureConfig"
            raise invalid("monotonicity", owner, allowed, rule)
        config.monotonicity = wanted
    flags = {config.is_missing_name for config in configs.values()} - set(configs)
    return [configs.get(name) or FeatureConfig(name) for name in names if name not in flags]
