"""Reading scikit-learn's `X` and the `monotonicity` shorthand."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils import check_array

from tf_energy._checks import brief, invalid
from tf_energy._tables import Column, Table, column_names
from tf_energy.lattice.configs import FeatureConfig


def as_table(X: Table) -> Table:
    """Returns `X` with a list read as rows, and an array checked as scikit-learn checks it."""
    if column_names(X) is not None or (isinstance(X, pd.DataFrame) and X.size):
        return X
    if isinstance(X, list) and any(isinstance(x, str) for x in np.array(X, object).flat):
        X = np.array(X, object)  # NumPy would turn the numbers beside text into text.
    matrix = check_array(X, dtype=None, ensure_all_finite=False, input_name="X")
    if matrix.dtype == object and any(isinstance(x, dict) for x in matrix[:1].flat):
        matrix.astype(float)  # Raises the TypeError that scikit-learn's checks expect.
    return matrix


def refuse_infinities(columns: Mapping[str, Column]) -> None:
    """An infinity is usually a division by zero upstream, not a very large value."""
    for name, column in columns.items():
        if column.values.dtype.kind == "f" and np.isinf(column.values).any():
            row = np.argmax(np.isinf(column.numbers()))
            raise invalid(name, "X", f"finite or missing (see row {row})", np.inf)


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
