"""Test loss and fit time of the scikit-learn estimators beside monotone XGBoost and LightGBM.

Ours runs with its defaults. Each peer picks a depth of 2, 4 or 6 by 5-fold cross-validation with
early stopping at a rate of 0.08, and averages the five models. No choice sees the test split.
Needs `pip install xgboost lightgbm`.
"""

import argparse
import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn import metrics, model_selection

from benchmarks.tables import TABLES, Table

Predict = Callable[[pd.DataFrame], np.ndarray]


def loss(table: Table, labels: Any, predictions: np.ndarray) -> float:
    return (metrics.mean_squared_error if table.regression else metrics.log_loss)(
        labels, predictions
    )


def fit_ours(table: Table, x: pd.DataFrame, y: pd.Series, seed: int) -> Predict:
    from tf_energy import lattice

    if table.regression:
        return lattice.LatticeRegressor(table.monotonicity, random_state=seed).fit(x, y).predict
    model = lattice.LatticeClassifier(table.monotonicity, random_state=seed).fit(x, y)
    return lambda rows: model.predict_proba(rows)[:, 1]


def fit_adanet(table: Table, x: pd.DataFrame, y: pd.Series, seed: int) -> Predict:
    """Monotone AdaNet, with a fifth of the training rows to stop members and choose winners."""
    from tf_energy import adanet, estimator, lattice

    x_fit, x_held, y_fit, y_held = model_selection.train_test_split(
        x, y, test_size=0.2, random_state=seed
    )
    features = [
        lattice.configs.FeatureConfig(
            name, monotonicity=table.monotonicity.get(name), pwl_calibration_num_keypoints=16
        )
        for name in x
    ]
    config = lattice.configs.CalibratedLatticeEnsembleConfig(
        features, num_lattices=24, lattice_rank=3, random_seed=seed
    )
    held_out = estimator.Arrays(x_held, y_held)
    search = adanet.Estimator(
        estimator.RegressionHead() if table.regression else estimator.BinaryClassHead(),
        lattice.subnetworks.Generator(config, x_fit, y_fit),
        max_iteration_steps=1500,
        ensemblers=[adanet.ensemble.ComplexityRegularizedEnsembler("adam", non_negative=True)],
        evaluator=adanet.Evaluator(held_out),
        max_iterations=3,
        config=estimator.RunConfig(tf_random_seed=seed, progress=False),
    )
    stopping = estimator.EarlyStopping(held_out, every_n_steps=25, patience=8)
    search.train(estimator.Arrays(x_fit, y_fit, batch_size=256, seed=seed), [stopping])

    def predict(rows: pd.DataFrame) -> np.ndarray:
        key = "predictions" if table.regression else "logits"
        outputs = np.array([row[key][0] for row in search.predict(estimator.Arrays(rows))])
        return outputs if table.regression else expit(outputs)

    return predict


def fit_trees(library: str, table: Table, x: pd.DataFrame, y: pd.Series, seed: int) -> Predict:
    import lightgbm
    import xgboost

    text = {
        n: pd.CategoricalDtype(x[n].dropna().unique()) for n in x if x[n].dtype.kind not in "fiub"
    }
    x, signs = x.astype(text), [table.monotonicity.get(name, 0) for name in x]
    shared = {"learning_rate": 0.08, "n_estimators": 3000, "random_state": seed}

    def fit(depth: int, train: np.ndarray, held: np.ndarray) -> Any:
        rows, held_out = (x.iloc[train], y.iloc[train]), [(x.iloc[held], y.iloc[held])]
        if library == "XGBoost":
            kind: Any = xgboost.XGBRegressor if table.regression else xgboost.XGBClassifier
            options = {"enable_categorical": True, "early_stopping_rounds": 30}
            model = kind(max_depth=depth, monotone_constraints=tuple(signs), **shared, **options)
            return model.fit(*rows, eval_set=held_out, verbose=False)
        kind = lightgbm.LGBMRegressor if table.regression else lightgbm.LGBMClassifier
        model = kind(max_depth=depth, monotone_constraints=signs, verbose=-1, **shared)
        return model.fit(
            *rows, eval_set=held_out, callbacks=[lightgbm.early_stopping(30, verbose=False)]
        )

    def predict(model: Any, rows: pd.DataFrame) -> np.ndarray:
        return model.predict(rows) if table.regression else model.predict_proba(rows)[:, 1]

    folds = list(model_selection.KFold(5, shuffle=True, random_state=seed).split(x))
    best = min(
        ([fit(depth, *fold) for fold in folds] for depth in (2, 4, 6)),
        key=lambda models: sum(
            loss(table, y.iloc[held], predict(model, x.iloc[held]))
            for model, (_, held) in zip(models, folds, strict=True)
        ),
    )
    return lambda rows: np.mean([predict(model, rows.astype(text)) for model in best], axis=0)


METHODS: dict[str, Callable[..., Predict]] = {
    "tf_energy": fit_ours,
    "XGBoost": functools.partial(fit_trees, "XGBoost"),
    "LightGBM": functools.partial(fit_trees, "LightGBM"),
    "AdaNet": fit_adanet,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the files that benchmarks/tables.py names")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS)[:3])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument(
        "--validate", action="store_true", help="score on a fifth of the training split"
    )
    arguments = parser.parse_args()
    print("| |", " | ".join(arguments.methods), "|\n|---|" + "---|" * len(arguments.methods))
    for name in arguments.tables:
        table, cells = TABLES[name], []
        (x, y), (x_test, y_test) = table.load(arguments.folder)
        if arguments.validate:
            x, x_test, y, y_test = model_selection.train_test_split(
                x, y, test_size=0.2, random_state=9
            )
        for method in arguments.methods:
            results = []
            for seed in range(arguments.seeds):
                start = time.perf_counter()
                predict = METHODS[method](table, x, y, seed)
                results.append((time.perf_counter() - start, loss(table, y_test, predict(x_test))))
            seconds, score = np.mean(results, axis=0)
            cells.append(f"{score:.4f} in {seconds:.1f} s")
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
