"""Trains a monotone lattice ensemble, checks it and exports it: `python -m tf_energy.demo`.

The data is Breast Cancer Wisconsin (Diagnostic), by Wolberg, Street and Mangasarian, as shipped
with scikit-learn.
"""

import argparse
import tempfile
import time
from collections.abc import Mapping

import numpy as np
import pandas as pd
import tensorflow as tf
from sklearn import compose, datasets, impute, metrics, pipeline, preprocessing
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split

import tf_energy
from tf_energy import lattice

ROUNDING = 1e-4  # In logits, computed in float32.


def run(
    train: pd.DataFrame,
    test: pd.DataFrame,
    label: str,
    monotonicity: Mapping[str, str],
    base_dir: str | None = None,
) -> None:
    """Trains, scores, checks and exports a binary classifier, and prints each result.

    Args:
        train: Numeric and string feature columns, gaps allowed, and the label column.
        test: Held-out rows with the same columns.
        label: The column of 0/1 labels.
        monotonicity: Feature name to "increasing" or "decreasing".
        base_dir: Where to keep the export. By default it is removed at the end.

    Raises:
        SystemExit: Monotonicity fails, or the export disagrees with the model.
    """
    x, y, x_test = train.drop(columns=label), train[label], test.drop(columns=label)
    print(f"{len(x):,} training rows, {len(x_test):,} held out, {x.shape[1]} features")

    start = time.perf_counter()
    model = lattice.LatticeClassifier(monotonicity, random_state=0, verbose=True).fit(x, y)
    print(f"Built, compiled and trained in {time.perf_counter() - start:.1f} s\n")

    probabilities = {
        "monotone lattice ensemble": model.predict_proba(x_test)[:, 1],
        "logistic regression": baseline().fit(x, y).predict_proba(x_test)[:, 1],
    }
    print(f"{'Held out':<28}log loss     AUC  accuracy")
    for name, p in probabilities.items():
        loss, auc = metrics.log_loss(test[label], p), metrics.roc_auc_score(test[label], p)
        print(f"{name:<28}{loss:8.4f}{auc:8.4f}{np.mean((p > 0.5) == test[label]):10.4f}")

    moves = np.concatenate([sweep(model, x_test, *item) for item in monotonicity.items()])
    violations = np.count_nonzero(~(moves >= -ROUNDING))
    print(
        f"\nMonotonicity: {violations} violations in {moves.size:,} moves "
        f"along {len(monotonicity)} constrained features"
    )
    print(certificate := lattice.certify(model), end="\n\n")
    if violations or not certificate.ok:
        raise SystemExit("The model is not monotone.")

    with tempfile.TemporaryDirectory() as scratch:
        version = tf_energy.export(model, base_dir or scratch)
        reloaded = predict_with_export(version, x_test, model.serving_spec().inputs)
    difference = np.abs(reloaded[:, 0] - model.decision_function(x_test)).max()
    print(f"Exported to {version}" + ("" if base_dir else " (temporary; --export-dir keeps it)"))
    print(f"Reloaded export: largest difference from the model is {difference:.1e}")
    if not difference <= ROUNDING:
        raise SystemExit("The export disagrees with the model.")


def baseline() -> pipeline.Pipeline:
    """Logistic regression on standardized numbers and one-hot categories."""
    numbers = pipeline.make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler())
    columns = compose.make_column_transformer(
        (numbers, compose.make_column_selector(dtype_include="number")),
        remainder=preprocessing.OneHotEncoder(handle_unknown="ignore"),
    )
    return pipeline.make_pipeline(columns, LogisticRegression(max_iter=1000))


def sweep(
    model: lattice.LatticeClassifier, x: pd.DataFrame, name: str, direction: str
) -> np.ndarray:
    """Walks one feature across its range in each of some rows, with the others held still.

    Returns:
        The `(rows, moves)` changes of the output. A negative one goes against `direction`.
    """
    rows, grid = x.iloc[:200], np.linspace(x[name].min(), x[name].max(), 21)
    swept = rows.iloc[np.repeat(np.arange(len(rows)), len(grid))].copy()
    swept[name] = np.tile(grid, len(rows))
    moves = np.diff(model.decision_function(swept).reshape(len(rows), -1))
    return moves if direction == "increasing" else -moves


def predict_with_export(
    version: str, x: pd.DataFrame, inputs: Mapping[str, tf.TensorSpec]
) -> np.ndarray:
    """Returns `(rows, 1)` outputs from the saved files. A gap is sent as NaN or ""."""
    loaded = tf.saved_model.load(version)
    feeds = {}
    for name, spec in inputs.items():
        column = x[name].fillna("") if spec.dtype == tf.string else x[name]
        feeds[name] = tf.constant(column.to_numpy(spec.dtype.as_numpy_dtype))
    return loaded.signatures["serving_default"](**feeds)["logits"].numpy()


def main(argv: list[str] | None = None) -> None:
    """Runs the demo on tumour measurements, where larger and rougher must never look safer."""
    parser = argparse.ArgumentParser(prog="python -m tf_energy.demo", description=__doc__)
    parser.add_argument("--export-dir", help="keep the exported model in this folder")
    arguments = parser.parse_args(argv)

    table = datasets.load_breast_cancer(as_frame=True).frame
    table.columns = table.columns.str.replace(" ", "_")
    table["malignant"] = 1 - table.pop("target")
    train, test = train_test_split(table, stratify=table["malignant"], random_state=0)
    measures = ("radius", "perimeter", "area", "texture", "concavity", "concave_points")
    rising = [f"{summary}_{measure}" for summary in ("mean", "worst") for measure in measures]
    print("Breast Cancer Wisconsin: the risk may only rise with size, texture and concavity")
    run(train, test, "malignant", dict.fromkeys(rising, "increasing"), arguments.export_dir)


if __name__ == "__main__":
    main()
