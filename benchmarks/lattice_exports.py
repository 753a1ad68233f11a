"""ONNX Runtime and DuckDB on exported models, beside the estimator's own `predict`.

Run `python -m benchmarks.lattice_exports FOLDER [TABLE ...]`, with the tables of the accuracy
benchmark in FOLDER.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import duckdb
import numpy as np
import onnxruntime
import pandas as pd
from sklearn.datasets import make_classification

from benchmarks.harness import median_seconds, seconds
from benchmarks.tables import CLASSES, FILES, SQUARED, Table
from tf_energy import lattice

ROWS = 20_000


def measure(model: lattice.LatticeClassifier | lattice.LatticeRegressor, x: pd.DataFrame) -> str:
    """Returns the cells of one row of the table."""
    with tempfile.TemporaryDirectory() as folder:
        export = seconds(lambda: lattice.to_onnx(model, f"{folder}/model.onnx"))
        session = onnxruntime.InferenceSession(f"{folder}/model.onnx")
    columns = {
        each.name: x[each.name].fillna("").astype(str).to_numpy(object)
        if each.type == "tensor(string)"
        else x[each.name].to_numpy(float)
        for each in session.get_inputs()
    }
    row = {name: column[:1] for name, column in columns.items()}
    predict = model.predict_proba if isinstance(model, lattice.LatticeClassifier) else model.predict
    cells = [
        f"{len(model.fitted_.terms):,}",
        f"{export:.1f} s",
        f"{1e6 * median_seconds(lambda: session.run(None, row), 0.2):.0f} µs",
        f"{1e3 * median_seconds(lambda: predict(x), 0.3):.1f} ms",
        f"{1e3 * median_seconds(lambda: session.run(None, columns), 0.3):.1f} ms",
        f"{np.abs(session.run(None, columns)[0] - predict(x)).max():.0e}",
    ]
    try:
        query = lattice.to_sql(model, "scored")
    except ValueError:
        return " | ".join([*cells, "too large"])
    with duckdb.connect() as database:
        database.from_df(x).create("scored")
        return " | ".join([*cells, f"{seconds(lambda: database.execute(query).df()):.2f} s"])


def main() -> None:
    """Prints a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("tables", nargs="*", default=["adult", "credit", "wine", "generated"])
    arguments = parser.parse_args()
    print("| Table | `interactions` | Terms | `to_onnx` | ONNX, 1 row ", end="")
    print("| `predict` | ONNX | Largest difference | DuckDB |\n" + "|---" * 9 + "|")
    for name in arguments.tables:
        if name == "generated":  # Its many interactions take as many lattices as a fit allows.
            x, y = make_classification(
                10_000, n_informative=10, n_clusters_per_class=8, random_state=0
            )
            x = test = pd.DataFrame(x).add_prefix("x")
            table = Table("generated", CLASSES)
        else:
            table = FILES[name]
            x, test, y, _ = table.load(arguments.folder)
        kind = lattice.LatticeRegressor if table.loss == SQUARED else lattice.LatticeClassifier
        rows = test.sample(ROWS, replace=True, random_state=0, ignore_index=True)
        for interactions in ("pairs", "auto"):
            model = kind(
                table.monotonicity, interactions=interactions, random_state=0, verbose=False
            )
            model.fit(x, y)
            title = f"{name}, {x.shape[1]} columns"
            print(f"| {title} | `{interactions}` | {measure(model, rows)} |", flush=True)


if __name__ == "__main__":
    main()
