"""Every interface reads a table alike."""

import datetime

import keras
import numpy as np
import pandas as pd
import polars as pl
import pytest
import tensorflow as tf
from hypothesis import given, settings

import tf_energy
from tests.estimator.problems import PLAIN
from tests.lattice.tables import scramble
from tests.tables.forms import IDS, forms, sample
from tf_energy import adanet, estimator, lattice
from tf_energy._tables import read_column
from tf_energy.estimator.features import conform
from tf_energy.lattice.premade import encoder

TRAINING, LABELS = sample(200)
TABLE = sample(40, seed=1)[0]
LINEAR = lattice.configs.CalibratedLinearConfig()
NUMERIC = ["wait", "count", "flag"]


def outputs_of(trained):
    def predict(table):
        return [row["predictions"] for row in trained.predict(estimator.Arrays(table))]

    return predict


def one_input(width):
    model = keras.Sequential([keras.Input((width,)), keras.layers.Dense(1)])
    model.set_weights([10.0 ** np.arange(width)[:, None], np.zeros(1)])
    model.trainable = False
    return model


@pytest.fixture(scope="module")
def premade():
    return scramble(lattice.premade.from_data(LINEAR, TRAINING, LABELS), 0.3)


@pytest.fixture(scope="module")
def version(premade, tmp_path_factory):
    return tf_energy.export(premade, tmp_path_factory.mktemp("export"), example=TABLE)


@pytest.fixture(scope="module")
def interfaces(premade, version, served):
    rows, head = estimator.Arrays(TRAINING, LABELS), estimator.RegressionHead()
    numeric = estimator.Arrays(TRAINING[NUMERIC], LABELS)
    canned = lattice.estimators.CannedRegressor(LINEAR, config=PLAIN).train(rows, steps=3)
    plain = estimator.Estimator(one_input(3), head, config=PLAIN).train(numeric, steps=1)
    generator = adanet.simple_dnn.Generator(initial_num_layers=1)
    search = adanet.Estimator(head, generator, 2, max_iterations=1, config=PLAIN).train(rows)
    scikit = lattice.LatticeRegressor({"count": 1}, model_config=LINEAR, max_steps=20)
    found = {
        "premade": premade,
        "scikit-learn": scikit.fit(TRAINING, LABELS).predict,
        "canned": outputs_of(canned),
        "Keras": outputs_of(plain),
        "AdaNet": outputs_of(search),
        "explain": lambda table: lattice.explain.contributions(premade, table, table),
        "export": lambda table: served.predict(version, premade.encoder.request(table))["output"],
    }
    return {name: (predict, np.asarray(predict(TABLE))) for name, predict in found.items()}


@settings(max_examples=8)
@given(forms())
def test_every_form_of_a_table_gives_the_same_predictions(interfaces, rewrite):
    for name, (predict, expected) in interfaces.items():
        assert np.isfinite(expected).all() and len(np.unique(expected)) > 30, name
        np.testing.assert_allclose(predict(rewrite(TABLE)), expected, 1e-5, 1e-5, err_msg=name)


def test_no_interface_takes_numbers_for_durations(interfaces):
    for predict, _ in interfaces.values():
        with pytest.raises(ValueError, match=r"`wait`.*durations"):
            predict(TABLE.assign(wait=TABLE["wait"].dt.seconds))


def test_adanet_reads_a_new_gap_among_integers_as_the_median(interfaces):
    predict = interfaces["AdaNet"][0]
    typical = TABLE.assign(count=np.quantile(TRAINING["count"], 0.5, method="nearest"))
    np.testing.assert_array_equal(predict(TABLE.assign(count=np.nan)), predict(typical))


def test_long_ids_beside_a_gap_reach_a_keras_input_whole():
    for ids in (pd.array([*IDS, None], "Int64"), [*map(str, IDS), ""]):
        found = conform(read_column("id", ids), keras.Input((), dtype="int64"))
        assert found.numpy().tolist() == [*IDS, -(2**62)]


def test_an_export_takes_rows_as_they_were_trained(interfaces, version, served):
    np.testing.assert_allclose(interfaces["export"][1], interfaces["premade"][1], 1e-5, 1e-5)
    inputs = served.signatures(version)["serving_default"]["inputs"]
    dtypes = {name: inputs[name][0] for name in ("flag", "rooms", "id", "month")}
    assert dtypes == {"flag": "bool", "rooms": "float64", "id": "int64", "month": "string"}


def test_a_tf_example_holds_float_categories_and_other_spellings(premade, version, served):
    rows = [{"rate": rate, "home": " RENT", "flag": 1} for rate in (0.1, 0.2, 0.7)]
    table = {name: [row.get(name) for row in rows] for name in TABLE} | {"home": ["Rent"] * 3}
    np.testing.assert_allclose(served.regress(version, rows), premade(table)[:, 0], 1e-5)


@pytest.mark.parametrize("flags", [[0, 1, 2, -3], pd.array([0, 1, 2, None], "Int64")])
def test_a_request_keeps_an_unseen_category_that_flags_a_gap(flags):
    features = [
        lattice.configs.FeatureConfig("x", is_missing_name="lost"),
        lattice.configs.FeatureConfig("lost", vocabulary_list=[0, 1]),
    ]
    config, rows = lattice.configs.CalibratedLinearConfig(features), np.arange(8)
    model = scramble(lattice.premade.from_data(config, {"x": rows, "lost": rows % 2}, rows), 0.3)
    spec, table = model.serving_spec(), pd.DataFrame({"x": 7.0, "lost": flags})
    sent = {name: tf.constant(column) for name, column in spec.request(table).items()}
    np.testing.assert_allclose(spec.predict(sent)["output"], model.predict(table), atol=1e-5)


def test_an_export_that_misreads_a_raw_table_is_not_published(tmp_path, monkeypatch):
    model = scramble(lattice.premade.from_data(LINEAR, TRAINING[["rate", "wait"]], LABELS), 0.3)
    tf_energy.export(model, tmp_path, example={"rate": [0.1], "wait": [60.0]})  # As it is sent.
    monkeypatch.setattr(encoder, "look_up", lambda values, _: tf.fill(tf.shape(values), -1))
    with pytest.raises(ValueError, match="not published"):
        tf_energy.export(model, tmp_path, example=TABLE)


def test_a_gap_that_training_never_met_is_the_typical_row():
    income = np.random.default_rng(0).lognormal(size=2000).round(1)
    table = pd.DataFrame({"income": income, "home": np.where(income < 3, "rent", "own")})
    model = lattice.premade.from_data(LINEAR, table, 2 * income)
    outputs, gaps = model(table).numpy(), model({"income": [None], "home": [None]}).numpy()
    assert abs(gaps.item() - outputs.mean()) < 0.05 * outputs.std()


def test_a_lone_input_gets_the_training_tables_order_even_after_reopening(tmp_path):
    table, head = pl.DataFrame({"b": [1.0, 1.0], "a": [2.0, 2.0]}), estimator.RegressionHead()
    rows = estimator.Arrays(table, [0, 0])

    def alone():
        return estimator.Estimator(one_input(2), head, model_dir=tmp_path / "a", config=PLAIN)

    def pooled():
        pool = {"m": adanet.AutoEnsembleSubestimator(one_input(2), prediction_only=True)}
        return adanet.AutoEnsembleEstimator(head, pool, 1, model_dir=tmp_path / "b", config=PLAIN)

    for make in (alone, pooled):
        make().train(rows, steps=1)
        assert outputs_of(make())(table["a", "b"])[0] == pytest.approx(21)


@pytest.mark.parametrize("value", ["text", [1, 2], datetime.time(9)])
def test_a_column_that_a_keras_model_cannot_take_is_named(value):
    rows = estimator.Arrays(pd.DataFrame({"a": [1.0, 2.0], "odd": [value] * 2}), [0, 1])
    with pytest.raises(ValueError, match="`odd`"):
        estimator.Estimator(one_input(2), estimator.RegressionHead()).train(rows, steps=1)


def test_a_canned_estimator_analyses_all_of_a_sorted_input_of_unknown_length():
    day = np.arange(1500, dtype="float32")
    columns = {"day": day, "city": np.where(day < 1499, "early", "late")}
    rows = tf.data.Dataset.from_tensor_slices((columns, day**0.5)).batch(1).filter(lambda *_: True)
    canned = lattice.estimators.CannedRegressor(LINEAR, config=PLAIN).train(rows, steps=1)
    found = canned.model.model_config.feature_config_by_name
    assert found("day").pwl_calibration_input_keypoints[-1] == 1499
    assert found("city").vocabulary_list == ["early", "late"]
