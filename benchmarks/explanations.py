"""Time to explain 100 rows, beside XGBoost's `pred_contribs`, and to encode a table.

Ours is exact against the whole training table. XGBoost's values follow the trees' paths and take no
background. It has 300 trees of depth 6. Needs `pip install xgboost polars pyarrow`.
"""

import argparse
import functools
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import xgboost

from benchmarks.harness import Metric, median_seconds, report, seconds
from benchmarks.tables import FILES, SQUARED
from tf_energy import lattice
from tf_energy.lattice.spec.analysis import resolve_configs
from tf_energy.lattice.spec.features import encode, parse_features

FIRST, LATER = "first call on a background", "later calls"


def explain(name: str, folder: Path) -> None:
    table = FILES[name]
    x, fresh, y, _ = table.load(folder)
    kind = lattice.LatticeRegressor if table.loss == SQUARED else lattice.LatticeClassifier
    model = kind(table.monotonicity, random_state=0).fit(x, y)
    ours = functools.partial(lattice.explain.contributions, model, fresh[:100], x)
    figures = {FIRST: seconds(ours), LATER: median_seconds(ours, 0.2)}

    coded = x.apply(lambda c: c if c.dtype.kind in "fiub" else c.astype("category"))
    options = {"objective": "reg:squarederror" if table.loss == SQUARED else "binary:logistic"}
    labels = y if table.loss == SQUARED else pd.factorize(y)[0]
    rows = functools.partial(xgboost.DMatrix, enable_categorical=True)
    trees = xgboost.train(options | {"eta": 0.08}, rows(coded, labels), 300)
    theirs = median_seconds(lambda: trees.predict(rows(coded[:100]), pred_contribs=True), 0.2)
    title = f"{name}: {len(x):,} background rows, {len(model.fitted_.terms):,} terms"
    metrics = [Metric(each, "ms") for each in figures]
    report(title, metrics, figures, {"XGBoost": dict.fromkeys(figures, theirs)})


def read() -> None:
    """14 columns of numbers, 4 of text and 2 categorical ones."""
    random, rows = np.random.default_rng(0), 100_000
    words = pd.DataFrame(random.integers(30, size=(rows, 6))).map("word {}".format)
    parts = [
        pd.DataFrame(random.random((rows, 14))),
        words.astype(dict.fromkeys([4, 5], "category")),
    ]
    frame = pd.concat(parts, axis=1, ignore_index=True).add_prefix("x")
    configs = resolve_configs(map(lattice.configs.FeatureConfig, frame), frame)
    encoded = functools.partial(encode, parse_features("read", configs))
    print("\n| Table | 1 row | 100,000 rows |\n|---|---|---|")
    forms = {"pandas": frame, "Polars": pl.from_pandas(frame), "Arrow": pa.table(frame)}
    for name, table in forms.items():
        times = [median_seconds(functools.partial(encoded, t), 0.2) for t in (table[:1], table)]
        print(f"| {name} | {times[0] * 1e3:.2g} ms | {times[1] * 1e3:.2g} ms |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the files that benchmarks/tables.py names")
    parser.add_argument("--tables", nargs="*", choices=FILES, default=["wine", "adult"])
    arguments = parser.parse_args()
    for chosen in arguments.tables:
        explain(chosen, arguments.folder)
    read()
