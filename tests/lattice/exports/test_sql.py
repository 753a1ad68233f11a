"""Queries in real engines. PostgreSQL is skipped where its server is not installed."""

import contextlib
import dataclasses
import glob
import os
import shutil
import socket
import sqlite3
import subprocess
import tempfile
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import psycopg
import pytest

from tests.lattice.exports import drawn
from tf_energy import lattice
from tf_energy._losses import Link
from tf_energy.lattice.configs import FeatureConfig
from tf_energy.lattice.spec.analysis import resolve_configs
from tf_energy.lattice.spec.features import parse_features
from tf_energy.lattice.spec.fitted import Curve, FittedModel, Term

TYPES = {"f": "DOUBLE PRECISION", "i": "BIGINT", "b": "BOOLEAN", "m": "INTERVAL", "O": "TEXT"}
TYPES |= {"M": "TIMESTAMP", "Z": "TIMESTAMPTZ"}
TABLE = 'my "loans".x'


@contextlib.contextmanager
def postgres():
    """A connection to a new server on the loopback address."""
    found = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default="")
    if not found:
        pytest.skip("PostgreSQL is not installed")
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    user = "nobody" if os.geteuid() == 0 else None  # The server refuses to run as root.
    with tempfile.TemporaryDirectory() as folder:

        def run(program, *arguments):
            command = [Path(found).with_name(program), "-D", f"{folder}/data", *arguments]
            subprocess.run(command, check=True, user=user, cwd=folder, stdout=subprocess.DEVNULL)

        if user:
            shutil.chown(folder, user)
        run("initdb", "--no-sync", "--locale=C", "--encoding=UTF8", "--auth=trust", "-U", "tests")
        run("pg_ctl", "start", "-l", "log", "-o", f"-h 127.0.0.1 -p {port} -k '' -F")
        try:
            address = f"host=127.0.0.1 port={port} user=tests dbname=postgres"
            with psycopg.connect(
                address, autocommit=True, cursor_factory=psycopg.RawCursor
            ) as link:
                yield link
        finally:
            run("pg_ctl", "stop", "-m", "immediate")


class Engine:
    def __init__(self, dialect, connection):
        self.dialect, self.connection = dialect, connection

    def store(self, table):
        def quoted(name):
            return '"' + name.replace('"', '""') + '"'

        def stored(value):
            if isinstance(value, pd.Timestamp | pd.Timedelta):
                return str(value).replace("0 days ", "")
            return None if pd.isna(value) else value

        kinds = ["Z" if hasattr(dtype, "tz") else dtype.kind for dtype in table.dtypes]
        columns = [f"{quoted(n)} {TYPES[kind]}" for n, kind in zip(table, kinds, strict=True)]
        self.connection.execute(f"DROP TABLE IF EXISTS {quoted(TABLE)}")
        self.connection.execute(f"CREATE TABLE {quoted(TABLE)} ({', '.join(columns)})")
        values = [stored(value) for value in table.astype(object).to_numpy().ravel()]
        marks = ["?" if self.dialect == "sqlite" else f"${n + 1}" for n in range(len(values))]
        rows = ", ".join(f"({', '.join(row)})" for row in np.reshape(marks, table.shape))
        self.connection.execute(f"INSERT INTO {quoted(TABLE)} VALUES {rows}", values)

    def score(self, model, table):
        """Returns the columns that the query adds to the table."""
        self.store(table)
        cursor = self.connection.execute(lattice.to_sql(model, TABLE, self.dialect))
        answer = pd.DataFrame(cursor.fetchall(), columns=[each[0] for each in cursor.description])
        assert list(answer)[: table.shape[1]] == list(table)
        return answer.iloc[:, table.shape[1] :]


@pytest.fixture(scope="module", params=["duckdb", "sqlite", "postgres"])
def engine(request):
    connect = {
        "duckdb": duckdb.connect,
        "sqlite": lambda: contextlib.closing(sqlite3.connect(":memory:")),
        "postgres": postgres,
    }
    with connect[request.param]() as connection:
        yield Engine(request.param, connection)


@pytest.mark.parametrize("variant", drawn.VARIANTS)
def test_raw_rows_score_as_in_python(variant, engine):
    fitted, table = drawn.model(**drawn.VARIANTS[variant]), drawn.rows(100, 1, later=True)
    added, expected = engine.score(fitted, table), drawn.predict(fitted, table)
    names = {"two classes": ["probability"], "calibrated": ["prediction_0", "prediction_1"]}
    if fitted.link is Link.SOFTMAX:
        likeliest = [fitted.classes[index] for index in expected.argmax(axis=1)]
        assert added.pop("prediction").tolist() == likeliest
        names[variant] = [f"probability_{label}" for label in fitted.classes]
    assert list(added) == names.get(variant, ["prediction"])
    np.testing.assert_allclose(added, expected, rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize("kind", ["search", "counts", "premade"])
def test_the_column_is_that_of_the_models_own_method(kind, engine):
    model, table, expected = drawn.estimator(kind)
    added, expected = engine.score(model, table[:50]), expected.reshape(len(table), -1)[:50, ::-1]
    np.testing.assert_allclose(added, expected, rtol=1e-5, atol=1e-5)
    if kind == "search":  # Its labels rank "late" last, though it sorts first.
        assert list(added) == ["probability", "probability_late"]
        assert lattice.to_sql(model, "t").startswith('-- The probability of "paid"')


def one_curve(column, **fields):
    """A model whose score goes from 0 to 1 over the keypoints or categories of a column, `x`."""
    configs = resolve_configs([FeatureConfig("x")], pd.DataFrame({"x": column}), None)
    (feature,) = parse_features("the test", configs)
    curve = Curve(0, feature.keypoints, np.linspace(0, 1, len(feature.keypoints)), -np.ones(1))
    return FittedModel((feature,), (Term(0, (curve,)),), np.zeros(1), **fields)


def test_what_stands_for_a_gap_in_a_column_of_numbers(engine):
    engine.store(pd.DataFrame({"x": [0.5]}))
    gap = "''" if engine.dialect == "sqlite" else "CAST('NaN' AS DOUBLE PRECISION)"
    engine.connection.execute(f'INSERT INTO "my ""loans"".x" VALUES ({gap})')
    query = lattice.to_sql(one_curve([0.0, 2.0]), TABLE, engine.dialect)
    inside = f"SELECT prediction FROM ({query}) AS scored ORDER BY 1"
    assert engine.connection.execute(inside).fetchall() == [(-1,), (0.25,)]


@pytest.mark.parametrize("time", ["", " 00:00:00", "T01:00+01:00"])
def test_dates_in_text(engine, time):
    model = one_curve([f"2024-01-01{time}", f"2024-01-05{time}"])
    added = engine.score(model, pd.DataFrame({"x": [f"2024-01-02{time}", None]}, dtype=object))
    assert added["prediction"].tolist() == [0.25, -1]


def test_durations(engine):
    model = one_curve(pd.to_timedelta([0, 2], "D"))
    table = pd.DataFrame({"x": pd.to_timedelta(["12h", None])})
    if engine.dialect == "sqlite":
        with pytest.raises(ValueError, match="durations, as 'x'"):
            engine.score(model, table)
    else:
        assert engine.score(model, table)["prediction"].tolist() == pytest.approx([0.25, -1])


def test_an_extreme_or_absent_offset(engine):
    model = one_curve([0.0, 1.0], link=Link.LOGIT, offset=0)
    added = engine.score(model, pd.DataFrame({"x": [-1e4, 1e4, np.nan]}))
    np.testing.assert_allclose(added["probability"], [0, 1, np.nan], atol=1e-12)


def test_an_absent_column_is_an_error(engine):
    with pytest.raises((duckdb.Error, sqlite3.Error, psycopg.Error), match="column"):
        engine.score(one_curve(["a", "b"]), pd.DataFrame({"y": ["a"]}, dtype=object))


def test_refusals():
    model = one_curve([0.0, 1.0])
    large = Term(0, model.terms[0].curves * 3, np.zeros((50, 50, 50)))
    with pytest.raises(ValueError, match=r'too large for a query.*interactions="pairs"'):
        lattice.to_sql(dataclasses.replace(model, terms=(large,)), "t")
    with pytest.raises(ValueError, match="`dialect`"):
        lattice.to_sql(model, "t", "oracle")
    with pytest.raises(ValueError, match="`table`"):
        lattice.to_sql(model, pd.DataFrame())
    with pytest.raises(ValueError, match="NUL"):
        lattice.to_sql(model, "a\0")
    renamed = dataclasses.replace(model.features[0], name="Prediction")
    with pytest.raises(ValueError, match="named as an output"):
        lattice.to_sql(dataclasses.replace(model, features=(renamed,)), "t")
    twins = (*model.features, dataclasses.replace(model.features[0], name="X"))
    with pytest.raises(ValueError, match="differ only in case"):
        lattice.to_sql(dataclasses.replace(model, features=twins), "t")
    assert 'FROM "a"."b.c"' in lattice.to_sql(model, ("a", "b.c"))
