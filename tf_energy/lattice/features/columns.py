"""Picking named columns out of a table, and reading one column as numbers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf

from tf_energy._checks import brief, check_columns, invalid


def column_names(table: Any) -> list[Any] | None:
    """Returns the names in a dict or DataFrame; `None` for a table that goes by position."""
    if isinstance(table, pd.DataFrame):
        if table.columns.has_duplicates:
            repeated = list(table.columns[table.columns.duplicated()])
            raise invalid("columns", "the input table", "free of repeated names", repeated)
        return None if isinstance(table.columns, pd.RangeIndex) else list(table.columns)
    return list(table) if isinstance(table, Mapping) else None


def select_columns(table: Any, names: Sequence[str]) -> list[Any]:
    """Returns the columns for `names`, in that order.

    Args:
        table: A dict or DataFrame, whose other columns are ignored; a list of columns; or a
            `(rows, features)` matrix.
        names: The features of the model.
    """
    if (present := column_names(table)) is not None:
        if names[0] not in table and all(f"tfl_input_{name}" in table for name in names):
            names = [f"tfl_input_{name}" for name in names]  # TensorFlow Lattice's input names.
        check_columns(names, dict.fromkeys(present))
        return [table[name] for name in names]
    if isinstance(table, list | tuple):
        if len(table) != len(names):
            allowed = f"a list of {len(names)} columns, for {brief(list(names))}"
            raise invalid("inputs", "the model", allowed, len(table))
        return list(table)
    if isinstance(table, pd.DataFrame):
        return select_columns([column for _, column in table.items()], names)
    matrix = as_matrix(table, names)
    return tf.unstack(matrix, len(names), axis=1) if tf.is_tensor(matrix) else list(matrix.T)


def as_matrix(table: Any, names: Sequence[str]) -> Any:
    """Returns an array or tensor as `(rows, features)`. One feature may come as `(rows,)`."""
    matrix = table if tf.is_tensor(table) else np.asarray(table)
    if len(matrix.shape) == 1 and len(names) == 1:
        return matrix[:, None]
    if len(matrix.shape) != 2 or matrix.shape[1] not in (None, len(names)):
        allowed = f"of shape (rows, {len(names)}), for {brief(list(names))}"
        raise invalid("inputs", "the model", allowed, tuple(matrix.shape))
    return matrix


def as_column(name: str, column: Any) -> np.ndarray:
    """Returns a `(rows,)` or `(rows, 1)` column as a flat array. Times stay NumPy times."""
    if isinstance(getattr(column, "dtype", None), pd.DatetimeTZDtype):
        column = pd.DatetimeIndex(column).tz_convert(None)
    elif isinstance(getattr(column, "dtype", None), pd.PeriodDtype):
        column = pd.PeriodIndex(column).to_timestamp()
    elif isinstance(getattr(column, "dtype", None), pd.CategoricalDtype):
        column = pd.Categorical(column).rename_categories(category_names(column.dtype))
    # NumPy would spell a NaN among strings as the text "nan".
    values = np.asarray(column, dtype=object if isinstance(column, list | tuple) else None)
    check_column_shape(name, values.shape)
    return values.reshape(-1)


def category_names(dtype: pd.CategoricalDtype) -> list[Any]:
    """Returns the categories as numbers or text. Others, such as intervals, are spelled out."""
    categories = dtype.categories
    return categories.tolist() if categories.dtype.kind in "fiub" else list(map(str, categories))


def check_column_shape(name: str, shape: Sequence[int | None]) -> None:
    """Refuses a column with more than one value a row."""
    if not len(shape) or tuple(shape[1:]) not in ((), (1,), (None,)):
        hint = "" if len(shape) else " (batch a dataset, and give one row as lists of one value)"
        raise invalid(name, "the input", f"of shape (rows,) or (rows, 1){hint}", tuple(shape))


def parse_numbers(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns a flat column as numbers, and the entries that are neither a number nor a gap.

    Gaps become NaN, and times become seconds since 1970.
    """
    if values.dtype.kind in "fiub":
        return values, values[:0]
    if values.dtype == object and pd.api.types.infer_dtype(values) in ("date", "datetime"):
        values = pd.to_datetime(values, utc=True).tz_convert(None).to_numpy()
    if values.dtype.kind in "mM":
        since = values - np.datetime64(0, "s") if values.dtype.kind == "M" else values
        return since / np.timedelta64(1, "s"), values[:0]
    parsed = pd.to_numeric(pd.Series(values, dtype=object), errors="coerce")
    numbers = parsed.to_numpy(float, na_value=np.nan)
    unread = values[np.isnan(numbers)]
    return numbers, unread[~is_gap(unread)]


def as_numbers(name: str, column: Any) -> np.ndarray:
    """Returns a column as numbers with NaN for gaps. Other text is an error."""
    numbers, text = parse_numbers(as_column(name, column))
    if len(text):
        raise invalid(name, "the input", "numbers or gaps", pd.unique(text.astype(object)).tolist())
    return numbers


def is_gap(values: np.ndarray) -> np.ndarray:
    """Marks the entries that are NaN, `None`, NA or blank text."""
    blank = [isinstance(value, str | bytes) and not value.strip() for value in values.tolist()]
    return pd.isna(values) | np.array(blank, bool)


def check_finite(argument: str, owner: str, values: Any) -> np.ndarray:
    """Returns labels or sample weights as a numeric array, refusing gaps and infinities."""
    array = np.asarray(values)
    numbers = as_numbers(argument, array.reshape(-1)).reshape(array.shape)
    if not (finite := np.isfinite(numbers)).all():
        place = tuple(np.argwhere(~finite)[0])
        allowed = f"finite, with no NaN or gap (see row {place[0]})"
        raise invalid(argument, owner, allowed, float(numbers[place]))
    return numbers
