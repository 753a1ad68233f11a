"""The canonical form of a category, and matching a column against a vocabulary."""

from __future__ import annotations

import contextlib
import datetime
import decimal
import functools
import itertools
import math
import numbers
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TypeAlias

import numpy as np
import pandas as pd

from tf_energy._checks import brief, invalid
from tf_energy._tables.columns import TIMES, Column

Category: TypeAlias = str | int | float

# Stripped from both ends of text that matches no category as it stands.
SPACES = " \t\n\r\v\f\u00a0\u2009\u202f\u3000\ufeff"
# Stands for a gap where a graph takes integers. It is nobody's category.
ABSENT_ID = -(2**62)
# A batch with this many values, none of them known, is more likely misread than new.
_SIZEABLE_BATCH = 20
_NUMBER = r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?|[+-]?inf"
_IS_NUMBER = re.compile(_NUMBER).fullmatch
_IS_INTERVAL = re.compile(rf"([(\[])({_NUMBER}), ({_NUMBER})([)\]])").fullmatch
_IS_TIME = re.compile(r"\d{4}-\d\d-\d\d(?:[ T]\d\d:\d\d:\d\d[\d.]*(?:Z|[+-]\d\d:\d\d)?)?").fullmatch
_FLAGS = {"true": 1, "false": 0}


def canonical(value: object) -> Category:
    """Returns the form in which a category is stored: text, an int, or a float with a fraction.

    >>> [canonical(v) for v in (b"own", np.float32(0.1), 2.0, datetime.date(2024, 1, 31))]
    ['own', 0.1, 2, '2024-01-31']
    >>> canonical(pd.Interval(0.0, 2.5))
    '(0, 2.5]'
    """
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, datetime.timedelta | np.timedelta64):
        return str(pd.Timedelta(value))
    if isinstance(value, numbers.Real | decimal.Decimal):
        if math.isfinite(value) and value == (whole := int(value)):  # type: ignore[arg-type]
            return whole
        return float(str(value) if isinstance(value, np.floating) else value)
    if isinstance(value, datetime.date | np.datetime64):
        time = pd.Timestamp(value)
        return str(time.tz_convert("UTC")) if time.tz else str(time).removesuffix(" 00:00:00")
    if isinstance(value, pd.Interval) and isinstance(value.left, int | float | np.number):
        opening, closing = "[" if value.closed_left else "(", "]" if value.closed_right else ")"
        return f"{opening}{canonical(value.left)}, {canonical(value.right)}{closing}"
    return str(value)


def count_categories(column: Column, weights: np.ndarray | None = None) -> dict[Category, float]:
    """Returns the rows, or the weight, of each category. If some are text, so are all.

    They are sorted, unless the column is ordered: then all that it declares come in its order.
    """
    values, codes = column.factorized()
    counts = np.bincount(codes + np.intp(1), minlength=len(values) + 1)[1:]
    kept = ((counts > 0) | column.ordered) & ~Column("", column.kind, values).gaps()
    if weights is not None:
        counts = np.bincount(codes + np.intp(1), weights, len(values) + 1)[1:]
    found = [canonical(value) for value in _entries(values[kept], column.kind)]
    if any(isinstance(category, str) for category in found):
        found = list(map(str, found))
    totals: Counter[Category] = Counter()
    for category, count in zip(found, counts[kept].tolist(), strict=True):
        totals[category] += count
    return dict(totals if column.ordered else sorted(totals.items()))


def as_text(column: Column) -> np.ndarray:
    """Returns the rows as a graph takes them: canonical text, bytes as they are, "" for a gap."""
    values, codes = column.factorized()
    entries = _entries(values, column.kind)
    words = [each if isinstance(each, str | bytes) else str(canonical(each)) for each in entries]
    return np.array([*words, ""], object)[codes]


def as_ids(column: Column) -> np.ndarray:
    """Returns a column of whole numbers as int64 without rounding any, `ABSENT_ID` for a gap."""
    values, codes = column.factorized()
    ids = [_parse(str(canonical(value))) for value in values.tolist()]
    known = [ABSENT_ID if each is None else each for each in (*ids, None)]
    if not all(isinstance(each, int) and abs(each) < 2**63 for each in known):
        raise invalid(column.name, "the input", "integers of at most 63 bits", values.tolist())
    return np.array(known, np.int64)[codes]


class Vocabulary:
    """Known categories, and every spelling that stands for one.

    Text is looked up in `spellings` as it is, then without `SPACES` at its ends, then also in
    lower case. A number is looked up as it is and then, if it has a fraction, rounded to float32.

    Args:
        categories: All text, or all numbers. A category's code is its position.

    Attributes:
        is_text: Whether the categories are text.
    """

    def __init__(self, categories: Iterable[Category]) -> None:
        self.categories = tuple(categories)
        self.is_text = bool(self.categories) and isinstance(self.categories[0], str)

    @functools.cached_property
    def spellings(self) -> dict[Category, int]:
        """The code of each spelling. A category wins over any other's variant."""
        spellings = {category: code for code, category in enumerate(self.categories)}
        variants = [_variants(category) for category in self.categories]
        for tier in itertools.zip_longest(*variants):
            for code, variant in enumerate(tier):
                if variant is not None:
                    spellings.setdefault(variant, code)
        return spellings

    def code(self, value: object) -> int | None:
        """Returns the code of one value in any form, or `None`."""
        category, known = canonical(value), self.spellings
        if isinstance(value, pd.Period) and category not in known:
            category = canonical(value.start_time)
        if self.is_text:
            text = str(category)
            stripped = text.strip(SPACES)
            found = (known[each] for each in (text, stripped, stripped.lower()) if each in known)
            return next(found, None if isinstance(category, str) else self._parsed.get(category))
        if isinstance(category, str):
            if (number := _parse(category)) is None:
                return None
            category = number
        if category in known or not isinstance(category, float):
            return known.get(category)
        return known.get(_as_float32(category))

    def encode(self, column: Column, warn: bool = True) -> np.ndarray:
        """Returns the `(rows,)` codes as floats, with NaN for gaps and unseen categories.

        Args:
            column: The values.
            warn: Whether to warn about a sizeable column in which no value is known.
        """
        got_numbers = self.is_text and any(self.categories) and column.kind in ("number", "flag")
        if got_numbers and not self._parsed and not column.gaps().all():
            allowed = f"text, such as {self.categories[0]!r}"
            raise invalid(column.name, "the input", allowed, "numbers")
        gap = self.spellings.get("", np.nan)
        codes = column.map(lambda values: self._codes(column, values, gap), gap)
        if len(codes) >= _SIZEABLE_BATCH and warn and np.isnan(codes).all():
            self._warn_of_no_match(column[~column.gaps()])
        return codes

    @functools.cached_property
    def _parsed(self) -> dict[Category, int]:
        """The text categories that a CSV reader may have turned into numbers or flags."""
        parsed = [_parse(str(category)) for category in self.categories]
        counts = Counter(parsed)
        return {n: code for code, n in enumerate(parsed) if n is not None and counts[n] == 1}

    def _codes(self, column: Column, values: np.ndarray, gap: float) -> np.ndarray:
        entries = _entries(values, column.kind)
        codes: list[float | None] = list(map(self.spellings.get, entries))  # type: ignore[arg-type]
        if None in codes:
            for index, is_gap in enumerate(pd.isna(values).tolist()):
                if codes[index] is None:
                    codes[index] = gap if is_gap else self.code(entries[index])
        found = np.array(codes, float)
        if values.dtype.kind == "f" and not self.is_text and self._largest > 2**11:
            self._match_rounded(column.name, values, found)
        return found

    @functools.cached_property
    def _largest(self) -> float:
        return max(abs(float(category)) for category in self.categories)

    def _match_rounded(self, name: str, values: np.ndarray, codes: np.ndarray) -> None:
        """Matches floats so large that each stands for several integers."""
        long = np.flatnonzero(abs(values) >= 2.0 ** (np.finfo(values.dtype).nmant + 1))
        if not len(long):
            return
        with np.errstate(over="ignore"):
            keys = np.array(self.categories, values.dtype).astype(float)
        rounded = pd.Series(range(len(keys)), keys)
        if (merged := np.isin(values[long], rounded.index[rounded.index.duplicated()])).any():
            allowed = f"integers, as {values.dtype} merges its ids (with gaps, use the dtype Int64)"
            raise invalid(name, "the input", allowed, values[long][merged].tolist())
        codes[long] = rounded[~rounded.index.duplicated()].reindex(values[long].astype(float))

    def _warn_of_no_match(self, present: Column) -> None:
        if len(present) >= _SIZEABLE_BATCH and len(self.categories) > 1:
            warnings.warn(
                f"No value of the column {present.name!r} is a category that the model knows, so"
                f" all count as missing. It has {brief(list(count_categories(present))[:5])}; the"
                f" model knows {brief(list(self.categories[:5]))}.",
                stacklevel=3,
            )


def _entries(values: np.ndarray, kind: str) -> list[object]:
    """The values as objects that `canonical` spells in full."""
    if kind == "zoned time":
        return list(pd.DatetimeIndex(values, tz="UTC"))
    return list(values) if kind in TIMES or values.dtype == np.float32 else values.tolist()


def _variants(category: Category) -> Iterator[Category]:
    """Other spellings of a category, the closest first."""
    if not isinstance(category, str):
        if category % 1:
            yield _as_float32(category)
        return
    yield (text := category.strip(SPACES))
    yield text.lower()
    if not text.isascii():  # An accent may be part of its letter, or follow it.
        for form in ("NFC", "NFD"):
            yield from (unicodedata.normalize(form, each) for each in (text, text.lower()))
    if not text or text[0] not in "0123456789-([":
        return
    if re.fullmatch(r"-?(0|[1-9]\d*)(\.0)?", text):
        yield text.removesuffix(".0") if "." in text else f"{text}.0"
    elif interval := _IS_INTERVAL(text):
        opening, left, right, closing = interval.groups()
        yield f"{opening}{canonical(float(left))}, {canonical(float(right))}{closing}"
        yield f"{opening}{float(left)}, {float(right)}{closing}"
    elif _IS_TIME(text):
        with contextlib.suppress(ValueError):
            time = pd.Timestamp(text)
            yield from (canonical(time), str(time), iso := time.isoformat().lower())
            yield iso.replace("+00:00", "z")
    elif re.fullmatch(r"[12]\d{3}(-0[1-9]|-1[0-2]|Q[1-4])", text):  # A period stands for its start.
        with contextlib.suppress(ValueError):  # pandas 2 has only the years 1677 to 2262.
            yield canonical(pd.Period(text).start_time)
    elif text.endswith(" days 00:00:00"):
        yield text.removesuffix(" 00:00:00")


def _parse(text: str) -> Category | None:
    """The number or flag that some text spells."""
    text = text.strip(SPACES)
    return canonical(decimal.Decimal(text)) if _IS_NUMBER(text) else _FLAGS.get(text.lower())


def _as_float32(number: float) -> float:
    return float(np.float32(number)) if abs(number) < 1e38 else number
