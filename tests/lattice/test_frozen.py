"""From premade models to plain arrays, and from plain arrays to a Keras model."""

import dataclasses
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_energy
from tests.lattice.fitted_models import drawn_model, drawn_rows, summed
from tests.lattice.tables import credit, credit_config, scramble
from tf_energy import lattice
from tf_energy._losses import Link
from tf_energy.lattice import configs
from tf_energy.lattice.premade import from_data, from_fitted

KRONECKER = {"parameterization": "kronecker_factored"}


def table_of(encoded):
    table = dict(zip([f.name for f in drawn_model(0).features], encoded.T, strict=True))
    cities = np.array(["Oslo", "Lima", "Kōbe", "Pune"], object)
    return table | {"city": cities[np.nan_to_num(table["city"], nan=-1).astype(int)]}


@pytest.mark.parametrize(
    ("kind", "options", "outputs"),
    [
        (configs.CalibratedLinearConfig, {}, {"units": 2}),
        (configs.CalibratedLinearConfig, {"output_min": -1, "output_calibration": True}, {}),
        (configs.CalibratedLatticeConfig, {"interpolation": "simplex"}, {"num_classes": 3}),
        (configs.CalibratedLatticeConfig, KRONECKER, {"units": 2}),
        (
            configs.CalibratedLatticeEnsembleConfig,
            {
                "num_lattices": 4,
                "lattice_rank": 3,
                "use_linear_combination": True,
                "use_bias": True,
            },
            {"units": 2},
        ),
    ],
)
def test_the_plain_model_scores_as_the_premade_one(kind, options, outputs):
    (table, labels), features = credit(), credit_config().feature_configs
    features[1].pwl_calibration_input_keypoints_type = "learned_interior"
    features[1].default_value, features[2].is_missing_name = [20, 21], "flag"
    for feature in features if options is KRONECKER else ():
        feature.lattice_size = 5
    table["flag"] = np.arange(256) % 7 == 0
    model = scramble(from_data(kind(features, **options), table, labels, **outputs), 0.3)
    table.loc[::5, ["city", "tier"]] = ["Riga", 9]
    expected, fitted = model(table).numpy(), model.fitted()
    tolerance = 1e-5 * abs(expected).max()
    np.testing.assert_allclose(fitted.scores(model.encoder.encode(table)), expected, 0, tolerance)
    frozen = from_fitted(fitted, name=model.name)
    np.testing.assert_allclose(frozen(table), expected, 0, tolerance)
    assert lattice.certify(frozen) == lattice.certify(model)
    assert lattice.certify(frozen).ok
    assert frozen.learned_calibrators("age")[-1].equals(model.learned_calibrators("age")[-1])


def test_it_predicts_saves_and_exports_from_raw_columns(served, tmp_path):
    fitted, encoded = drawn_model(2, 40, link=Link.LOG, bounds=(-3.0, 3.0)), drawn_rows(2, 50)
    table, expected = table_of(encoded), np.exp(summed(fitted, encoded).clip(-3, 3))
    model = from_fitted(fitted)
    np.testing.assert_allclose(model.predict(table), expected, rtol=1e-5)
    model.save(tmp_path / "model.keras")
    loaded = pickle.loads(pickle.dumps(keras.saving.load_model(tmp_path / "model.keras")))
    np.testing.assert_array_equal(loaded.predict(table), model.predict(table))
    outputs = served.predict(
        tf_energy.export(loaded, tmp_path / "base"), model.encoder.request(table)
    )
    np.testing.assert_allclose(outputs["output"], expected, rtol=2e-5)


def test_new_weights_are_used_and_missing_ones_are_noticed():
    fitted, table = drawn_model(3), table_of(drawn_rows(3, 9))
    model = from_fitted(fitted)
    before, twin = model(table), type(model).from_config(model.get_config())
    with pytest.raises(ValueError, match="no weights"):
        twin.predict(table)
    raised = dataclasses.replace(fitted, intercept=fitted.intercept + 1)
    model.set_weights(from_fitted(raised).get_weights())
    np.testing.assert_allclose(model(table), before + 1, atol=1e-5)
    with pytest.raises(ValueError, match="frozen"):
        model.fit(table, np.zeros(9))


def test_evaluate_follows_new_weights():
    table, labels = {"x": np.arange(4.0)}, np.array([1.0, 2, 4, 8])
    fitted = from_data(configs.CalibratedLinearConfig(), table, labels).fitted()
    model = from_fitted(fitted)
    model.compile(loss="mse")
    model.evaluate(table, labels, verbose=0)
    moved = dataclasses.replace(fitted, intercept=fitted.intercept + 5)
    model.set_weights(from_fitted(moved).get_weights())
    expected = np.mean((model.predict(table)[:, 0] - labels) ** 2)
    assert model.evaluate(table, labels, verbose=0) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"vocabulary_list": [0, 1]},
        {"vocabulary_list": [1, 0]},
        {"vocabulary_list": [0, 2]},
        {"num_buckets": 2},
        {"num_buckets": 3, "default_value": -1},
        {"num_buckets": 2, "default_value": 0},
    ],
    ids=str,
)
def test_a_flag_of_gaps_may_be_a_categorical_feature_too(options):
    features = [
        configs.FeatureConfig("x", is_missing_name="lost"),
        configs.FeatureConfig("lost", **options),
    ]
    table = {"x": np.tile([0.0, 1.0], 5), "lost": np.repeat([0, 1, np.nan, -1, 0], 2)}
    model = scramble(from_data(configs.CalibratedLinearConfig(features), table, range(10)), 0.3)
    outputs = model.predict(table, verbose=0)[:, 0]
    assert (outputs[::2] == outputs[1::2]).tolist() == [False, True, False, True, False]
    tensors = keras.tree.map_structure(keras.ops.convert_to_tensor, table)
    for form in (model, from_fitted(model.fitted())):
        np.testing.assert_allclose(form(tensors)[:, 0], outputs, atol=1e-5)
        np.testing.assert_allclose(form(tf.stack([*table.values()], 1))[:, 0], outputs, atol=1e-5)
