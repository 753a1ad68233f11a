"""One table in the forms that users bring it in. Each must mean the same to a model."""

import decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
from hypothesis import strategies as st

WORDS = ["own", "Rent", "Überlassen", "12"]
RATES = [0.1, 0.2, 0.7]
IDS = [2**60 + 1, 2**60 + 2, 2**60 + 3]
MONTHS = pd.to_datetime(["2024-01-01", "2024-02-01", "2024-03-01"])
CATEGORICAL = {"home": WORDS, "rate": RATES, "id": IDS, "month": MONTHS, "rooms": [1, 2, 5]}


def sample(rows, seed=0):
    """Returns a frame with every kind of column, and labels that depend on all of them."""
    random = np.random.default_rng(seed)
    codes = {name: random.integers(-1, len(levels), rows) for name, levels in CATEGORICAL.items()}
    days = random.integers(0, 300, (3, rows))
    table = pd.DataFrame(
        {
            "size": np.where(random.random(rows) < 0.2, np.nan, random.integers(0, 99, rows) / 4),
            "count": random.integers(0, 9, rows),
            "flag": random.random(rows) < 0.5,
            "day": pd.Timestamp("2020-01-01") + pd.to_timedelta(days[0], "D"),
            "moment": pd.Timestamp("2020-01-01", tz="UTC") + pd.to_timedelta(days[1], "h"),
            "wait": pd.to_timedelta(days[2], "min"),
            **{n: pd.Categorical.from_codes(codes[n], CATEGORICAL[n]) for n in CATEGORICAL},
        }
    )
    return table, days.sum(axis=0) / 100 + sum(codes.values()) + table["count"] + table["flag"]


def _objects(change=lambda value: value):
    def retype(column):
        values = [None if pd.isna(value) else change(value) for value in column.astype(object)]
        return pd.Series(values, dtype=object)

    return retype


def _as(dtype):
    return lambda column: _objects()(column).astype(dtype)


def _reordered(column):
    return column.cat.reorder_categories(column.cat.categories[::-1])


# These leave a column that Arrow can hold.
RETYPINGS = {
    "size": [_as("float32"), _as("Float64"), _as("double[pyarrow]"), _objects(str)],
    "count": [_as("uint8"), _as(float), _as("Int64"), _as("category"), _objects(decimal.Decimal)],
    "flag": [_as("boolean"), _as(int), _objects(), _as("bool[pyarrow]")],
    "day": [
        *(_objects(pd.Timestamp.date), _as("datetime64[ns]"), _as("date32[pyarrow]")),
        *(_objects(str), lambda column: column.dt.strftime("%Y-%m-%d")),
    ],
    "moment": [
        *(lambda column: column.dt.tz_convert("Asia/Tokyo"), _objects()),
        _objects(lambda moment: moment.tz_convert("Europe/Paris").isoformat()),
    ],
    "wait": [_as("timedelta64[ms]"), _objects(pd.Timedelta.to_pytimedelta)],
    "home": [
        *(_objects(), _as("string"), _objects(str.upper), _objects(str.encode), _reordered),
        _objects(lambda word: f"\u00a0{word.lower()} \t"),
        lambda column: _objects()(column).fillna(" "),
    ],
    "rate": [_as("float32"), _as(float), _objects(str), _objects(lambda r: float(np.float32(r)))],
    "id": [_as("Int64"), _objects(), _objects(str), _as("int64[pyarrow]")],
    "month": [_as("datetime64[s]"), _objects(pd.Timestamp.date), _objects(pd.Timestamp.isoformat)],
    "rooms": [_as(float), _as("Int8"), _objects(lambda rooms: f"{rooms}.0"), _reordered],
}


def _polars(frame):
    # Polars has categories of text only.
    plain = {n: _objects()(c) for n, c in frame.items() if n != "home" and c.dtype == "category"}
    return pl.from_arrow(pa.table(frame.assign(**plain)))


def _lists(frame):
    return {name: column.astype(object).tolist() for name, column in frame.items()}


CONTAINERS = [
    lambda frame: frame.set_axis(frame.index[::-1]),
    dict,
    _lists,
    lambda frame: [
        dict(zip(frame, row, strict=True)) for row in zip(*_lists(frame).values(), strict=True)
    ],
    pa.table,
    pa.RecordBatch.from_pandas,
    _polars,
    lambda frame: _polars(frame).lazy(),
    lambda frame: _polars(frame).to_dict(),
]


@st.composite
def forms(draw, names=tuple(RETYPINGS)):
    """Draws a function that rewrites `sample`: other dtypes for `names`, order and container."""
    retypings = {name: draw(st.sampled_from([pd.Series.copy, *RETYPINGS[name]])) for name in names}
    order, container = draw(st.permutations(list(RETYPINGS))), draw(st.sampled_from(CONTAINERS))

    def rewrite(table):
        changed = table.assign(**{n: f(table[n]) for n, f in retypings.items() if n in table})
        return container(changed[[name for name in order if name in table]].assign(extra="?"))

    return rewrite
