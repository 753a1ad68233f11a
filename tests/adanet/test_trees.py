import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import xgboost
from sklearn import base

from tests.estimator.problems import PLAIN
from tf_energy import adanet, estimator, lattice
from tf_energy.adanet.trees import Trees

random = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "size": np.where(random.random(600) < 0.1, np.nan, random.normal(size=600)),
        "town": pd.Categorical(random.choice([*"abcdefg", None], 600)),
        "floor": pd.Categorical(random.choice([5, 7, 90], 600)),
    }
)
SIGNAL = (np.sin(2 * TABLE["size"].fillna(2)) + TABLE.town.cat.codes % 3).to_numpy()
SIGNAL = SIGNAL + (TABLE.floor == 7).to_numpy()


def pool_of(head, pool, **options):
    return adanet.AutoEnsembleEstimator(head, pool, 2, config=PLAIN, seed=0, **options)


def predicted(search, table, key):
    return next(search.predict(estimator.Arrays(table), None, False))[key]


@pytest.mark.parametrize(
    ("model", "labels", "head", "key"),
    [
        (xgboost.XGBClassifier, SIGNAL > 1, estimator.BinaryClassHead(), "probabilities"),
        (
            xgboost.XGBClassifier,
            np.digitize(SIGNAL, [1, 2]),
            estimator.MultiClassHead(3),
            "probabilities",
        ),
        (xgboost.XGBRegressor, SIGNAL + 1, estimator.RegressionHead(), "predictions"),
    ],
)
def test_fitted_trees_predict_as_xgboost_does(model, labels, head, key):
    options = {"objective": "count:poisson"} if key == "predictions" else {}
    model = model(
        n_estimators=30, early_stopping_rounds=2, enable_categorical=True, n_jobs=1, **options
    )
    model.fit(TABLE[:400], labels[:400], eval_set=[(TABLE[400:], labels[400:])], verbose=0)
    search = pool_of(head, [model], max_iterations=1).train(estimator.Arrays(TABLE, labels))
    expected = getattr(model, "predict_proba", model.predict)(TABLE).reshape(600, -1)
    np.testing.assert_allclose(predicted(search, TABLE[TABLE.columns[::-1]], key), expected, 1e-4)


def test_boosters_are_averaged_and_infinities_are_no_gaps():
    x = random.normal(size=(200, 2)).astype("float32")
    x[::7, 0] = np.nan
    rows = xgboost.DMatrix(x, np.nan_to_num(x, nan=3).sum(axis=1))
    boosters = [xgboost.train({"max_depth": d, "nthread": 1}, rows, 3 * d) for d in (1, 4)]
    x[:2] = [[np.inf, -np.inf], [-np.inf, np.inf]]
    expected = np.mean([booster.inplace_predict(np.clip(x, -9, 9)) for booster in boosters], 0)
    np.testing.assert_allclose(Trees.from_xgboost(boosters, [0, 0])(x)[:, 0], expected, atol=1e-5)


def test_unfitted_trees_are_weighed_on_rows_that_they_have_not_seen(tmp_path, served):
    """These trees learn the noise by heart, so their training rows would give them all the vote."""
    table = TABLE.assign(town=TABLE.town.cat.rename_categories({"a": "Ås"}))
    labels = SIGNAL + 2 * np.random.default_rng(1).normal(size=600)
    mean = keras.Sequential([keras.layers.Dense(1, kernel_initializer="zeros")])
    pool = {"trees": xgboost.XGBRegressor(n_estimators=40, n_jobs=1), "mean": mean}
    options = {"max_iterations": 2, "model_dir": tmp_path / "run"}
    columns = {
        name: np.array(column.astype(object).fillna("") if name == "town" else column)
        for name, column in table.items()
    }
    rows = tf.data.Dataset.from_tensor_slices((columns, labels)).repeat().batch(4)
    search = pool_of(estimator.RegressionHead(), pool, **options).train(rows)
    weights = {
        name: w for (_, name), w in zip(search.architecture, search.mixture_weights, strict=True)
    }
    assert 0.05 < weights["trees"] < 0.6 and sum(weights.values()) == pytest.approx(1)
    assert not pool["trees"].__sklearn_is_fitted__()
    expected = predicted(search, table, "predictions")
    reopened = pool_of(estimator.RegressionHead(), pool, **options)
    version = reopened.export_saved_model(export_dir_base=tmp_path / "export")
    np.testing.assert_allclose(served.predict(version, columns)["predictions"], expected, 1e-5)


@pytest.mark.parametrize(
    ("town", "head", "message"),
    [
        ("Ås", estimator.RegressionHead(), "`town`.*ASCII"),
        ("As", estimator.RegressionHead(loss="poisson"), "the head's link"),
    ],
)
def test_trees_that_would_be_misread_are_refused(town, head, message):
    table = TABLE.assign(town=TABLE.town.cat.rename_categories({"a": town}))
    model = xgboost.XGBRegressor(n_estimators=2, enable_categorical=True).fit(table, SIGNAL)
    with pytest.raises(ValueError, match=message):
        pool_of(head, [model], max_iterations=1).train(estimator.Arrays(table, SIGNAL + 1))


def stored_search(folder):
    pool = {
        "linear": keras.Sequential([keras.layers.Dense(1)]),
        "trees": xgboost.XGBRegressor(n_estimators=3, max_depth=2),
    }
    options = {"ensemblers": [adanet.ensemble.MeanEnsembler()], "max_iterations": 1}
    strategies = [adanet.ensemble.AllStrategy()]
    head = estimator.RegressionHead()
    return pool_of(head, pool, ensemble_strategies=strategies, model_dir=folder, **options)


def test_a_stored_search_and_its_model_predict_as_they_did(tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("fixtures") / "version_2", tmp_path / "run")
    stored = json.loads((folder / "predictions.json").read_text())
    columns = {name: tf.constant(column) for name, column in stored["columns"].items()}
    found = predicted(stored_search(folder), stored["columns"], "predictions")
    np.testing.assert_allclose(found, stored["predictions"], 1e-5)
    found = keras.saving.load_model(folder / "model.keras")(columns)
    np.testing.assert_allclose(found, stored["predictions"], 1e-5)


def test_lattice_estimators_keep_their_link_and_their_order_of_classes():
    counts = np.random.default_rng(0).poisson(np.exp(SIGNAL / 2))
    model = lattice.LatticeRegressor(loss="poisson", interactions="none").fit(TABLE, counts)
    search = pool_of(estimator.RegressionHead(loss="tweedie"), [model], max_iterations=1)
    found = predicted(search.train(estimator.Arrays(TABLE, counts)), TABLE, "predictions")
    np.testing.assert_allclose(found[:, 0], model.predict(TABLE), 1e-4)

    labels = pd.Categorical.from_codes(1 * (SIGNAL > 1), ["low", "high"], ordered=True)
    head = estimator.BinaryClassHead(label_vocabulary=["high", "low"])
    model = lattice.LatticeClassifier(interactions="none")
    pool = {"unfitted": model, "fitted": base.clone(model).fit(TABLE, labels)}
    search = pool_of(head, pool, max_iterations=1).train(estimator.Arrays(TABLE, labels))
    assert search.history["loss"].max() < 0.4
