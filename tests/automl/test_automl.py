import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import base, metrics, model_selection

import tf_energy
from tf_energy import automl
from tf_energy.automl import search


def shop(rows, seed):
    """A table with gaps, text and times, and the mean of its label."""
    random = np.random.default_rng(seed)
    size, age, days = random.normal(size=(3, rows))
    town = random.choice(["Ås", "Bø", "Hå"], rows)
    mean = 5e4 + 1e3 * (size * age + (town == "Bø") * np.sign(days) + abs(size - age + days))
    table = pd.DataFrame({"size m²": size, "age": age, "town": town, "noise": random.random(rows)})
    table["sold"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(days.round(3), "D")
    table.loc[::20, ["town", "noise"]] = None
    return table, mean + 300 * random.normal(size=rows), mean


@pytest.fixture(scope="module")
def fitted():
    return automl.AdaNetRegressor(random_state=0, verbose=False).fit(*shop(600, 0)[:2])


def test_the_ensemble_beats_its_members_and_its_held_out_loss_is_honest(fitted):
    board = fitted.leaderboard_
    assert set(board.index) == set(search.CANDIDATES) and (board["weight"] > 0).sum() > 1
    assert board["weight"].sum() == pytest.approx(1)
    assert fitted.validation_loss_ < board["loss"].min()
    won = fitted.history_.query("outcome == 'won'")
    assert won["loss"].iloc[-1] == pytest.approx(fitted.validation_loss_)
    table, labels, _ = shop(3000, 1)
    error = metrics.mean_squared_error(labels, fitted.predict(table))
    assert 300**2 < error < 0.12 * labels.var()
    assert error == pytest.approx(fitted.validation_loss_, rel=0.3)


def test_it_is_saved_without_pickle_and_served_from_raw_columns(fitted, tmp_path, served):
    table = shop(30, 2)[0]
    table.loc[1, ["town", "age"]] = "new", np.nan
    expected = fitted.predict(table)
    fitted.save(tmp_path / "shop.keras")
    assert {
        name.split(".")[-1] for name in zipfile.ZipFile(tmp_path / "shop.keras").namelist()
    } == {"json", "h5"}
    loaded = automl.load(tmp_path / "shop.keras")
    np.testing.assert_allclose(loaded.predict(table[table.columns[::-1]]), expected, 1e-6)
    version = tf_energy.export(loaded, tmp_path / "export")
    answer = served.predict(version, loaded.model_.encoder.request(table))
    np.testing.assert_allclose(answer["predictions"][:, 0], expected, 1e-5)


def test_ctrl_c_leaves_a_model_of_the_candidates_so_far(monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setitem(search.CANDIDATES, "shallow_trees", interrupt)
    for name in ("lattices", "sharp_networks"):
        monkeypatch.delitem(search.CANDIDATES, name)
    x = np.random.default_rng(0).normal(size=(400, 2))
    order = ["low", "mid", "high"]
    labels = pd.Categorical.from_codes(np.digitize(x.sum(axis=1), [-1, 1]), order, ordered=True)
    model = automl.AdaNetClassifier(random_state=0, verbose=False)
    model.fit(x[:300], labels[:300], X_val=x[300:], y_val=labels[300:])
    assert set(model.leaderboard_.index) == {"deep_trees", "smooth_networks"}
    assert model.predict([[-2, -2], [0, 0], [2, 2]]).tolist() == order
    loss = metrics.log_loss(np.asarray(labels[300:]), model.predict_proba(x[300:]))
    assert loss == pytest.approx(model.validation_loss_, rel=0.05)


def test_time_runs_out_with_a_usable_model_of_counts():
    random = np.random.default_rng(0)
    x = random.normal(size=(500, 1))
    counts = random.poisson(40 * np.exp(x[:, 0] / 2))
    model = automl.AdaNetRegressor(0, loss="poisson", cv=model_selection.TimeSeriesSplit(3))
    model = pickle.loads(pickle.dumps(base.clone(model).fit(x, counts)))
    assert model.leaderboard_.index.tolist() == ["deep_trees"]
    predictions = model.predict(x)
    assert predictions.mean() == pytest.approx(counts.mean(), rel=0.1)
    assert np.corrcoef(predictions, counts)[0, 1] > 0.9


def test_a_bad_time_limit_is_refused():
    with pytest.raises(ValueError, match="`time_limit` of AdaNetRegressor"):
        automl.AdaNetRegressor(-1).fit([[0], [1]], [0, 1])


def test_a_stored_estimator_predicts_as_it_did():
    folder = Path(__file__).with_name("fixtures")
    expected = json.loads((folder / "predictions.json").read_text())
    np.testing.assert_allclose(
        automl.load(folder / "shop.keras").predict(shop(8, 2)[0]), expected, 1e-5
    )
