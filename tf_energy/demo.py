"""Fits a monotone model, checks it and exports it: `python -m tf_energy.demo`.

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
from scipy import stats
from sklearn import compose, datasets, impute, metrics, pipeline, preprocessing
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split

import tf_energy
from tf_energy import lattice

ROUNDING = 1e-4  # In logits, computed in float32.
NEXT = """
Where to go next, in a checkout
  docs/lattice/estimators.md   the same on your own table, with text columns and gaps
  docs/lattice/exports.md      scoring without TensorFlow: ONNX, SQL and LiteRT
  docs/rbm/README.md           restricted Boltzmann machines, from spins to protein families
  docs/adanet/search.md        ensembles that grow themselves
  tutorials/                   notebooks on each"""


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
    model = lattice.LatticeClassifier(monotonicity, random_state=0).fit(x, y)
    print(f"Fitted in {time.perf_counter() - start:.1f} s\n")

    losses, broken, truth = [], [], test[label].to_numpy()
    models = {"LatticeClassifier": model, "logistic regression": baseline().fit(x, y)}
    print(f"{'Held out':<22}log loss     AUC  accuracy  rules broken")
    for name, each in models.items():
        p = each.predict_proba(x_test)[:, 1]
        losses.append(np.logaddexp(0, np.where(truth, -1, 1) * each.decision_function(x_test)))
        moves = [sweep(each, x_test, *rule) for rule in monotonicity.items()]
        broken.append(sum(not (move >= -ROUNDING).all() for move in moves))
        print(
            f"{name:<22}{losses[-1].mean():8.4f}{metrics.roc_auc_score(truth, p):8.4f}"
            f"{np.mean((p > 0.5) == truth):10.4f}{f'{broken[-1]} of {len(moves)}':>14}"
        )
    print(verdict(*losses))

    print("\nSweeping rows can find a broken rule. The certificate proves them, for all inputs:")
    print(certificate := lattice.certify(model), end="\n\n")
    if broken[0] or not certificate.ok:
        raise SystemExit("The model is not monotone.")

    with tempfile.TemporaryDirectory() as scratch:
        version = tf_energy.export(model, base_dir or scratch)
        reloaded = predict_with_export(version, x_test, model.serving_spec().inputs)
    difference = np.abs(reloaded[:, 0] - model.decision_function(x_test)).max()
    place = f"to {version}" if base_dir else "(--export-dir keeps the files)"
    print(f"Exported for TensorFlow Serving {place}")
    print(f"Reloaded, it differs from the model by at most {difference:.1e}")
    if not difference <= ROUNDING:
        raise SystemExit("The export disagrees with the model.")


def verdict(ours: np.ndarray, theirs: np.ndarray) -> str:
    """Says whether two models' `(rows,)` losses differ by more than two standard errors."""
    gap, error = np.mean(ours - theirs), stats.sem(ours - theirs)
    winner = "logistic regression" if gap > 0 else "LatticeClassifier"
    size = "more" if abs(gap) > 2 * error else "no more"
    return f"{winner} has the lower loss, by {abs(gap):.3f} +/- {error:.3f}: {size} than chance."


def baseline() -> pipeline.Pipeline:
    """Logistic regression on standardized numbers and one-hot categories."""
    numbers = pipeline.make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler())
    columns = compose.make_column_transformer(
        (numbers, compose.make_column_selector(dtype_include="number")),
        remainder=preprocessing.OneHotEncoder(handle_unknown="ignore"),
    )
    return pipeline.make_pipeline(columns, LogisticRegression(max_iter=1000))


def sweep(
    model: lattice.LatticeClassifier | pipeline.Pipeline, x: pd.DataFrame, name: str, direction: str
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
    print(NEXT)


if __name__ == "__main__":
    main()
