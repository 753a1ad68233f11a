"""One column in NumPy arrays, whichever library it came from."""

from __future__ import annotations

import dataclasses
import re
import statistics
from collections.abc import Callable
from typing import Literal, TypeAlias

import numpy as np
import pandas as pd
from narwhals.typing import IntoSeries
from numpy.typing import ArrayLike, DTypeLike

from tf_energy._checks import invalid

Kind: TypeAlias = Literal["number", "flag", "text", "time", "zoned time", "duration"]
TIMES = ("time", "zoned time", "duration")
_PLURALS = {
    "number": "numbers",
    "flag": "flags",
    "text": "text",
    "time": "dates or times without a time zone",
    "zoned time": "times with a time zone",
    "duration": "durations",
}
# Below this many rows, finding the distinct values costs more than it saves.
FEW_ROWS = 32
_ISO_TIME = re.compile(
    r"\s*\d{4}-\d\d-\d\d"
    r"(?:[ T]\d\d:\d\d(?::\d\d(?:\.\d+)?)?(?P<zone>Z| ?[+-]\d\d(?::?\d\d)?)?)?\s*"
)


@dataclasses.dataclass(eq=False, slots=True)
class Column:
    """The values of one column. `np.asarray` gives them row by row.

    Attributes:
        name: For error messages.
        kind: What the values are. Anything mixed with text is text.
        values: Numbers, NumPy times (in UTC if they had a zone) or objects.
        codes: The position in `values` of each row, -1 for a gap. `None` if `values` are the rows.
        declared: Whether its dtype says that it holds categories.
        ordered: Whether the dtype ranks them, in the order of `values`.
    """

    name: str
    kind: Kind
    values: np.ndarray
    codes: np.ndarray | None = None
    declared: bool = False
    ordered: bool = False

    def __len__(self) -> int:
        return len(self.values if self.codes is None else self.codes)

    @property
    def shape(self) -> tuple[int]:
        """`(rows,)`, as for an array."""
        return (len(self),)

    @property
    def parsed_kind(self) -> Kind:
        """What `numbers` takes the rows for: `kind`, except that ISO 8601 text is times."""
        return _kind_of_text(self.factorized()[0]) if self.kind == "text" else self.kind

    def __getitem__(self, rows: np.ndarray | slice) -> Column:
        if self.codes is None:
            return dataclasses.replace(self, values=self.values[rows])
        return dataclasses.replace(self, codes=self.codes[rows])

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        rows = self.values
        if self.codes is not None:
            if (self.codes < 0).any():
                gap = np.array([None]).astype(rows.dtype if rows.dtype.kind in "fmM" else object)
                rows = np.append(rows, gap)
            rows = rows[self.codes]
        return np.array(rows, dtype, copy=copy or None)

    def factorized(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns distinct values, and the position among them of each row or -1."""
        if self.codes is not None:
            return self.values, self.codes
        codes, values = pd.factorize(self.values)
        return values, codes

    def map(self, function: Callable[[np.ndarray], np.ndarray], gap: float = np.nan) -> np.ndarray:
        """Returns an elementwise `function` of the rows, computed once for each distinct value."""
        if self.codes is None and len(self.values) < FEW_ROWS:
            return function(self.values)
        values, codes = self.factorized()
        return np.concatenate([function(values), [gap]])[codes]

    def gaps(self) -> np.ndarray:
        """Marks the rows that are NaN, `None`, NA, NaT or blank text."""
        if self.codes is None and self.values.dtype != object:
            return pd.isna(self.values)
        return self.map(_is_gap, gap=True)

    def without(self, rows: np.ndarray) -> Column:
        """Returns the column with gaps in the rows that a mask marks."""
        values, codes = self.factorized()
        return dataclasses.replace(self, values=values, codes=np.where(rows, -1, codes))

    def numbers(self, owner: str = "the input", allowed: str = "numbers or gaps") -> np.ndarray:
        """Returns the rows as numbers: NaN for a gap, seconds for a time. Words are an error."""
        if self.codes is None and self.values.dtype != object:
            return parse_numbers(self.values)[0]

        def parse(values: np.ndarray) -> np.ndarray:
            numbers, unread = parse_numbers(values)
            if unread.any() and self.codes is not None:  # A declared category may have no rows.
                unread &= np.isin(np.arange(len(values)), self.codes)
            if unread.any():
                kind = _kind_of_text(values)
                wanted = allowed if kind == "text" else f"{_PLURALS[kind]}, or gaps"
                raise invalid(self.name, owner, wanted, pd.unique(values[unread]).tolist())
            return numbers

        return self.map(parse)


ColumnLike: TypeAlias = Column | ArrayLike | IntoSeries


def check_kind(column: Column, trained: str | None) -> None:
    """Refuses times where training had numbers or times of another kind, and the reverse."""
    if trained is None or (kind := column.parsed_kind) == trained:
        return
    if (trained in TIMES or kind in TIMES) and not column.gaps().all():
        allowed = f"{_PLURALS[trained]}, as in training"
        if trained in TIMES and kind == "text":
            allowed += f" (use `pd.to_{'timedelta' if trained == 'duration' else 'datetime'}`)"
        raise invalid(column.name, "the input", allowed, _PLURALS[kind])


def parse_numbers(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns values as numbers, and a mask of those that are neither a number nor a gap."""
    if values.dtype.kind in "fiub":
        return values, np.zeros(len(values), bool)
    if values.dtype.kind in "mM":
        since = values - np.datetime64(0, "s") if values.dtype.kind == "M" else values
        return since / np.timedelta64(1, "s"), np.zeros(len(values), bool)
    if pd.api.types.infer_dtype(values) == "period":
        return parse_numbers(pd.DatetimeIndex([each.start_time for each in values]).to_numpy())
    if (kind := _kind_of_text(values)) == "text":
        numbers = np.asarray(pd.to_numeric(values, errors="coerce"), float)
    else:
        texts = [each.strip() if _spelled_kind(each) == kind else None for each in values.tolist()]
        times = pd.to_datetime(texts, format="ISO8601", utc=True, errors="coerce")
        numbers = parse_numbers(times.tz_convert(None).to_numpy())[0]
    unread = np.isnan(numbers)
    unread[unread] = ~_is_gap(values[unread])
    return numbers, unread


def _kind_of_text(values: np.ndarray) -> Kind:
    """The kind that most of the first few distinct values spell."""
    first = values[:FEW_ROWS]
    return statistics.mode(map(_spelled_kind, first[~_is_gap(first)].tolist() or [""]))


def _spelled_kind(value: object) -> Kind:
    if not isinstance(value, str) or not (match := _ISO_TIME.fullmatch(value)):
        return "text"
    return "zoned time" if match["zone"] else "time"


def _is_gap(values: np.ndarray) -> np.ndarray:
    if values.dtype != object:
        return pd.isna(values)
    blank = [isinstance(value, str | bytes) and not value.strip() for value in values.tolist()]
    return pd.isna(values) | np.array(blank, bool)
