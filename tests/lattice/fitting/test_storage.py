import json
import zipfile
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
from sklearn import base, model_selection

from tf_energy import lattice
from tf_energy.lattice.configs import FeatureConfig

FIXTURES = Path(__file__).parents[1] / "fixtures"


def policies(rows):
    """A table that needs no random generator, so that the fixture's rows never change."""
    at = np.arange(rows)
    table = pd.DataFrame({"age": np.where(at % 11, 18 + at * 7 % 60, np.nan), "wait": at * 5 % 9})
    table["wait"] = pd.to_timedelta(table["wait"], "D")
    return table.assign(zone=np.array(["a", "b'", "c"])[at % 3], exposure=np.log(1 + at % 4))


def classifier():
    table = policies(240)
    bad = (table.age > 40) ^ (table.zone == "c") ^ (table.wait.dt.days > 4)
    labels = pd.Categorical.from_codes(1 * bad, ["good", "bad"], ordered=True)
    model = lattice.LatticeClassifier(
        {1: "increasing"},
        cv=model_selection.KFold(3, shuffle=True, random_state=1),
        class_weight={"bad": 2},
        offset="exposure",
        feature_configs=[FeatureConfig("age", default_value=-1)],
        max_steps=3,
        random_state=0,
    )
    return model.fit(table, labels)


def test_a_classifier_comes_back_whole(tmp_path):
    model, table = classifier(), policies(50)
    model.save(tmp_path / "model.keras")
    loaded = lattice.load(tmp_path / "model.keras")
    np.testing.assert_array_equal(loaded.predict_proba(table), model.predict_proba(table))
    np.testing.assert_array_equal(loaded.predict(table), model.predict(table))
    assert repr(loaded) == repr(model) and loaded.validation_loss_ == model.validation_loss_
    assert str(lattice.certify(loaded)) == str(lattice.certify(model))
    assert list(loaded.feature_names_in_) == list(table) and base.clone(loaded).cv.n_splits == 3
    with pytest.raises(ValueError, match=r"wait.*durations"):
        loaded.predict(table.assign(wait=1))
    bare = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(-bare.predict(table)[:, 0], model.decision_function(table), 1e-4)


def test_a_regressor_keeps_its_link(tmp_path):
    x = np.random.default_rng(0).random((100, 2))
    model = lattice.LatticeRegressor([1, 0], loss="poisson").fit(x, np.floor(5 * x[:, 0]))
    model.save(tmp_path / "model.keras")
    np.testing.assert_array_equal(
        lattice.load(tmp_path / "model.keras").predict(x), model.predict(x)
    )


@pytest.mark.parametrize("unit", ["s", "ns"])
def test_dates_as_classes_are_weighed_stored_and_exported(tmp_path, unit):
    x = np.random.default_rng(0).random((200, 1))
    days = pd.Series(pd.date_range("2024-05-01", periods=3, unit=unit)[(3 * x[:, 0]).astype(int)])
    model = lattice.LatticeClassifier(class_weight=1 / days.value_counts(), random_state=0)
    model.fit(x, days).save(tmp_path / "model.keras")
    loaded = lattice.load(tmp_path / "model.keras")
    assert (loaded.predict(x) == days).mean() > 0.9
    assert "probability_2024-05-03" in lattice.to_sql(loaded, "orders")
    balanced = model.set_params(class_weight="balanced").fit(x, days)
    np.testing.assert_allclose(loaded.predict_proba(x), balanced.predict_proba(x), atol=1e-5)


def test_the_first_format_opens():
    model = lattice.load(FIXTURES / "estimator_v1.keras")
    expected = json.loads((FIXTURES / "estimator_v1.json").read_text())
    np.testing.assert_allclose(model.predict_proba(policies(12))[:, 0], expected, rtol=1e-6)
    assert list(model.classes_) == ["bad", "good"] and model.class_weight == {"bad": 2}


def test_a_failed_save_keeps_the_old_file_and_bad_files_are_named(tmp_path, monkeypatch):
    model, path = classifier(), tmp_path / "model.keras"
    model.save(path)
    whole = path.read_bytes()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(zipfile.ZipFile, "writestr", lambda *_: 1 / 0)
        model.save(path)
    assert path.read_bytes() == whole and len(list(tmp_path.iterdir())) == 1
    path.write_bytes(whole[: len(whole) // 2])
    with pytest.raises(ValueError, match="truncated"):
        lattice.load(path)
    model.model_.save(path)
    with pytest.raises(ValueError, match="load_model"):
        lattice.load(path)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("estimator.json", '{"format_version": 99}')
    with pytest.raises(ValueError, match="upgrade"):
        lattice.load(path)
