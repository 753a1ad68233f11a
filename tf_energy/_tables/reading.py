"""From any table to named columns.

pandas is read directly, which is five times faster on a few rows; other frames through Narwhals.
"""

from __future__ import annotations

import dataclasses
import datetime
import decimal
import enum
import math
import numbers
import uuid
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias, TypeVar, cast

import narwhals as nw
import numpy as np
import pandas as pd
from narwhals.typing import IntoFrame
from numpy.typing import ArrayLike

from tf_energy._checks import brief, check_columns, invalid
from tf_energy._tables.columns import FEW_ROWS, Column, ColumnLike, Kind

if TYPE_CHECKING:
    import pyarrow as pa

T = TypeVar("T")
Table: TypeAlias = IntoFrame | Mapping[str, ColumnLike] | Sequence[ColumnLike] | ArrayLike

_KINDS: dict[str, Kind] = {
    "f": "number",
    "i": "number",
    "u": "number",
    "b": "flag",
    "M": "time",
    "m": "duration",
}
_NUMBERS = ("floating", "integer", "mixed-integer-float", "decimal", "boolean", "empty")
_TIMES = ("date", "datetime", "datetime64")
_SCALARS = (
    *(str, bytes, numbers.Real, np.bool_, decimal.Decimal, enum.Enum, uuid.UUID),
    *(datetime.date, datetime.timedelta, np.datetime64, pd.Period, pd.Interval),
)
_LARGEST_EXACT_FLOAT = 2**53
# With so many more categories than rows, it pays to drop the unused ones.
_SPARE_CATEGORIES = 256


def read(table: Table, names: Sequence[str] | None = None) -> dict[str, Column]:
    """Returns equally long columns by name. The result is a table too, and is read at no cost.

    Args:
        table: A pandas, Polars or Arrow table, a dict of columns, a list of dicts or a record
            array, all read by name. Or a matrix or a list of columns, read by position.
        names: The columns to read, in this order. By default all; unnamed ones are x0, x1, ...
    """
    table = _opened(table)
    if names is None and (names := column_names(table)) is None:
        if isinstance(table, list | tuple):
            width = len(table)
        elif len(shape := np.shape(cast(ArrayLike, table))) in (1, 2):
            width = math.prod(shape[1:])
        else:
            allowed = "a DataFrame, a dict or list of columns, or a dense matrix"
            raise invalid("features", "the input", allowed, table)
        names = [f"x{index}" for index in range(width)]
    columns = list(map(read_column, names, select(table, names)))
    for column in columns:
        if len(column) != len(columns[0]):
            allowed = f"as long as {names[0]!r}, which has {len(columns[0])} rows"
            raise invalid(column.name, "the input", allowed, len(column))
    return dict(zip(names, columns, strict=True))


def is_table(value: object) -> bool:
    """Whether `value` holds rows in memory, as opposed to a dataset or a generator."""
    kinds = Mapping | list | tuple | np.ndarray | pd.DataFrame | pd.Series
    return isinstance(value, kinds) or isinstance(_opened(value), nw.DataFrame | nw.LazyFrame)


def column_names(table: Table) -> list[str] | None:
    """Returns the names of a table's columns, as text; `None` if they go by position."""
    table = _opened(table)
    if isinstance(table, pd.DataFrame):
        if (labels := table.columns.tolist()) == list(range(len(labels))):
            return None
    elif isinstance(table, nw.DataFrame | nw.LazyFrame):
        labels = table.columns if isinstance(table, nw.DataFrame) else table.collect_schema()
    elif isinstance(table, Mapping):
        labels = table
    else:
        return None
    names = list(map(str, labels))
    if len(set(names)) < len(names):
        repeated = [name for name, count in Counter(names).items() if count > 1]
        raise invalid("columns", "the input table", "free of repeated names", repeated)
    return names


def select(table: Table, names: Sequence[str]) -> list[ArrayLike]:
    """Returns the columns for `names` as the table holds them, tensors included."""
    table = _opened(table)
    if (present := column_names(table)) is None:
        if isinstance(table, pd.DataFrame):
            table = [column for _, column in table.items()]
        if not isinstance(table, list | tuple):
            matrix = as_matrix(table, names)
            return [matrix[:, index] for index in range(len(names))]
        if len(table) != len(names):
            allowed = f"a list of {len(names)} columns, for {brief(list(names))}"
            raise invalid("inputs", "the model", allowed, len(table))
        return list(table)
    places = {name: place for place, name in enumerate(present)}
    if not all(map(places.__contains__, names)):
        if not all(f"tfl_input_{name}" in places for name in names):
            check_columns(names, places)
        names = [f"tfl_input_{name}" for name in names]  # TensorFlow Lattice's input names.
    if isinstance(table, nw.LazyFrame):
        table = table.select(nw.nth(*(places[name] for name in names))).collect()
    if isinstance(table, nw.DataFrame):
        return [table.get_column(name) for name in names]
    if isinstance(table, pd.DataFrame) and len(present) > 2 * len(names):
        return [table[table.columns[places[name]]] for name in names]
    columns = [column for _, column in cast(Mapping, table).items()]
    return [columns[places[name]] for name in names]


def as_matrix(table: Table, names: Sequence[str]) -> np.ndarray:
    """Returns `(rows, features)`: an array, or a tensor as such. One feature may be flat."""
    is_jax_or_torch = hasattr(table, "aval") or hasattr(table, "requires_grad")
    is_tensor = is_jax_or_torch or hasattr(getattr(table, "shape", None), "rank")
    is_kept = is_tensor or np.ma.isMaskedArray(table)
    matrix = cast(np.ndarray, table) if is_kept else np.asarray(table)
    if len(matrix.shape) == 1 and len(names) == 1:
        return matrix[:, None]
    if len(matrix.shape) != 2 or matrix.shape[1] not in (None, len(names)):
        allowed = f"a dense matrix of shape (rows, {len(names)}), for {brief(list(names))}"
        raise invalid("inputs", "the model", allowed, tuple(matrix.shape) or table)
    return matrix


def read_column(name: str, column: ColumnLike) -> Column:
    """Returns a `(rows,)` or `(rows, 1)` series, array or list as a `Column`."""
    if type(column) is np.ndarray:  # First, since the other tests take longer than reading it.
        return _from_numpy(name, column)
    if isinstance(column, Column):
        return column if column.name == name else dataclasses.replace(column, name=name)
    if isinstance(column, pd.Series | pd.Index):
        is_plain = isinstance(column.dtype, np.dtype)
        return _from_numpy(name, column.values) if is_plain else _from_pandas(name, column.array)
    if isinstance(column, pd.api.extensions.ExtensionArray):
        return _from_pandas(name, column)
    if isinstance(column, list | tuple):  # NumPy would spell a NaN among strings as "nan".
        return _from_numpy(name, np.array(column, object))
    if np.ma.isMaskedArray(column):
        return _from_numpy(name, np.array(np.ma.asarray(column).tolist(), object))
    series = nw.from_native(column, pass_through=True, allow_series=True)
    if isinstance(series, nw.Series):
        return _from_narwhals(name, series)
    if series is column and hasattr(column, "__arrow_c_array__"):  # One chunk of an Arrow column.
        return _from_arrow(name, column)
    return _from_numpy(name, np.asarray(column))


def check_column_shape(name: str, shape: Sequence[int | None]) -> None:
    """Refuses a column with more than one value a row."""
    if not len(shape) or tuple(shape[1:]) not in ((), (1,), (None,)):
        hint = "" if len(shape) else " (batch a dataset, and give one row as lists of one value)"
        raise invalid(name, "the input", f"of shape (rows,) or (rows, 1){hint}", tuple(shape))


def check_finite(argument: str, owner: str, values: ArrayLike) -> np.ndarray:
    """Returns labels or sample weights as a numeric array, refusing gaps and infinities."""
    array = values if np.ma.isMaskedArray(values) else np.asarray(values)
    parsed = read_column(argument, np.ravel(array)).numbers(owner, "numbers").reshape(array.shape)
    if not (finite := np.isfinite(parsed)).all():
        place = tuple(np.argwhere(~np.atleast_1d(finite))[0])
        allowed = f"finite, with no NaN or gap (see row {place[0]})"
        raise invalid(argument, owner, allowed, float(np.atleast_1d(parsed)[place]))
    return parsed


def check_weights(argument: str, owner: str, weights: ArrayLike | None, rows: int) -> np.ndarray:
    """Returns `(rows,)` sample weights, which are ones by default."""
    checked = np.ones(rows) if weights is None else check_finite(argument, owner, weights)
    if checked.shape != (rows,) or (checked < 0).any() or not checked.any():
        allowed = f"a non-negative weight for each of {rows} rows, not all zero"
        raise invalid(argument, owner, allowed, weights)
    return checked


def _opened(table: T) -> T | pd.DataFrame | dict:
    """The table as a pandas or Narwhals frame or a dict if it has names, else as it came."""
    if isinstance(table, pd.DataFrame | Mapping | nw.DataFrame | nw.LazyFrame):
        return table
    if isinstance(table, np.ndarray):
        return {name: table[name] for name in table.dtype.names} if table.dtype.names else table
    if isinstance(table, list | tuple):
        if not table or not all(isinstance(row, Mapping) for row in table):
            return table
        names = dict.fromkeys(name for row in table for name in row)
        return {name: [row.get(name) for row in table] for name in names}
    frame = nw.from_native(table, pass_through=True)
    if frame is table and hasattr(table, "schema") and hasattr(table, "__arrow_c_stream__"):
        return nw.from_arrow(table, backend="pyarrow")
    return frame


def _from_arrow(name: str, array: pa.Array | pa.ChunkedArray) -> Column:
    """Reads Arrow directly, as Narwhals would fill the gaps among categories."""
    if not hasattr(array.type, "index_type"):
        return read_column(name, array.to_pandas(integer_object_nulls=True))
    array = array.combine_chunks() if hasattr(array, "combine_chunks") else array
    codes, levels = array.indices.cast("int32").fill_null(-1).to_numpy(), array.dictionary
    if str(levels.type).endswith("string") and len(levels) <= _SPARE_CATEGORIES + len(codes):
        words = levels.to_numpy(zero_copy_only=False)
        return Column(name, "text", words, codes, True, array.type.ordered)
    categories = pd.Categorical.from_codes(codes, levels.to_pandas(), array.type.ordered)
    return read_column(name, categories)


def _from_numpy(name: str, values: np.ndarray) -> Column:
    if values.ndim != 1:
        check_column_shape(name, values.shape)
        values = values.reshape(-1)
    if kind := _KINDS.get(values.dtype.kind):
        return Column(name, kind, values)
    values = values.astype(object, copy=False)
    if pd.api.types.infer_dtype(values) in ("string", "bytes"):
        return Column(name, "text", values)
    present = ~pd.isna(values)
    column = _from_objects(name, values[present])
    return column if present.all() else _spread(column, present)


def _from_objects(name: str, values: np.ndarray) -> Column:
    """Python objects without a gap, in the NumPy type that holds them exactly."""
    held = pd.api.types.infer_dtype(values)
    if held in _NUMBERS:
        floats = values.astype(float)
        if held != "floating" and (abs(floats) >= _LARGEST_EXACT_FLOAT).any():
            return Column(name, "number", values)
        if held == "boolean":
            return Column(name, "flag", floats > 0)
        return Column(name, "number", floats.astype(np.int64) if held == "integer" else floats)
    if held in _TIMES:
        zoned = {getattr(value, "tzinfo", None) is not None for value in pd.unique(values)}
        if len(zoned) > 1:
            raise invalid(name, "the input", "times that all have a time zone, or none", values)
        times = pd.to_datetime(values, utc=True).tz_convert(None).to_numpy()
        return Column(name, "zoned time" if zoned.pop() else "time", times)
    if held in ("timedelta", "timedelta64"):
        return Column(name, "duration", pd.to_timedelta(values).to_numpy())
    for held_type in set(map(type, values)):
        if not issubclass(held_type, _SCALARS):
            allowed = "one number, word, flag, date or duration a row"
            value = next(value for value in values if type(value) is held_type)
            hint = " (give a time of day as a number)" * isinstance(value, datetime.time)
            raise invalid(name, "the input", allowed + hint, value)
    return Column(name, "time" if held == "period" else "text", values)


def _spread(column: Column, present: np.ndarray) -> Column:
    """A column without gaps, spread over the rows that `present` marks."""
    values, known = column.factorized()
    codes = np.full(len(present), -1)
    codes[present] = known
    return Column(column.name, column.kind, values, codes)


def _from_pandas(name: str, array: pd.api.extensions.ExtensionArray) -> Column:
    dtype = array.dtype
    if isinstance(dtype, pd.StringDtype):
        if len(array) < FEW_ROWS:
            return Column(name, "text", np.asarray(array, object))
        codes, words = array.factorize()
        return Column(name, "text", np.asarray(words, object), codes)
    if isinstance(array, pd.Categorical):
        if not array.ordered and len(array.categories) > _SPARE_CATEGORIES + len(array):
            array = array.remove_unused_categories()
        categories = array.categories
        if categories.dtype == object and categories.inferred_type in ("time", "mixed"):
            categories = categories.map(str)
        levels = read_column(name, categories)
        return Column(name, levels.kind, np.asarray(levels), array.codes, True, bool(array.ordered))
    if isinstance(dtype, pd.ArrowDtype):
        return read_column(name, array.__arrow_array__())
    if isinstance(dtype, pd.DatetimeTZDtype):
        return Column(name, "zoned time", np.asarray(array.tz_convert(None)))
    if isinstance(dtype, pd.PeriodDtype | pd.IntervalDtype):
        codes, values = array.factorize()
        kind: Kind = "time" if isinstance(dtype, pd.PeriodDtype) else "text"
        return Column(name, kind, np.asarray(values, object), codes)
    if dtype.kind in "iub" and (gaps := np.asarray(array.isna())).any():
        return _spread(_from_numpy(name, np.asarray(array[~gaps])), ~gaps)
    return _from_numpy(name, np.asarray(array))


def _from_narwhals(name: str, series: nw.Series) -> Column:
    if series.implementation.is_pyarrow():
        # Categories may be of any type, and an extension type holds periods or intervals.
        held = series.to_native().type
        if hasattr(held, "index_type") or getattr(held, "extension_name", "").startswith("pandas."):
            return _from_arrow(name, series.to_native())
    dtype = series.dtype
    kind, is_small = type(dtype), len(series) < FEW_ROWS
    if dtype.is_float() or kind in (nw.Date, nw.Datetime, nw.Duration):
        column = _from_numpy(name, series.to_numpy())
        if getattr(dtype, "time_zone", None):
            column.kind = "zoned time"
        return column
    if (dtype.is_integer() and kind is not nw.Int128) or kind is nw.Boolean:
        if not series.null_count():
            return _from_numpy(name, series.to_numpy())
        series = series.alias("column")  # Polars would read a name like "*" as a pattern.
        whole = _from_numpy(name, series.drop_nulls().to_numpy())
        return _spread(whole, ~series.is_null().to_numpy())
    is_declared = kind in (nw.Categorical, nw.Enum)
    if kind is not nw.Enum and (is_small or not (is_declared or kind is nw.String)):
        column = _from_numpy(name, np.fromiter(series.to_list(), object, len(series)))
        column.declared = is_declared
        return column
    text = series.alias("column").cast(nw.String)
    levels = (
        dtype.categories if isinstance(dtype, nw.Enum) else text.unique().drop_nulls().to_list()
    )
    words, is_ordered = list(levels), kind is nw.Enum
    codes = np.full(len(series), -1)
    if words:
        present = ~text.is_null().to_numpy() if text.null_count() else slice(None)
        places = list(range(len(words)))
        codes[present] = (
            text.drop_nulls().replace_strict(words, places, return_dtype=nw.Int32).to_numpy()
        )
    return Column(name, "text", np.array(words, object), codes, is_declared, is_ordered)
