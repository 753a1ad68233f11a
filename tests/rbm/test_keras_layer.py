import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

import tf_energy
from tests.rbm import oracles
from tf_energy import adanet, estimator, rbm

FIXTURE = Path(__file__).with_name("fixtures") / "keras_layer_v1.keras"
CODES = np.random.default_rng(0).integers(0, 3, (64, 3))


def stored_rbm():
    return oracles.random_model(rbm.Potts, rbm.pReLU, rbm.StandardizedRBM, dtype="float32")


def network(output, **options):
    return keras.Sequential([keras.Input((3,)), rbm.KerasLayer(stored_rbm(), output, **options)])


def test_outputs_survive_saving_and_export(tmp_path, served):
    expected = oracles.free_energy(stored_rbm(), np.eye(3)[CODES])[:, None]
    model = network("free_energy")
    model.save(tmp_path / "model.keras")
    for path in (tmp_path / "model.keras", FIXTURE):
        loaded = keras.saving.load_model(path)
        np.testing.assert_allclose(loaded.predict(CODES, verbose=0), expected, atol=1e-5)
        assert not loaded.trainable_weights
        assert oracles.unchanged(loaded.layers[0].to_rbm(), oracles.values(stored_rbm()))
    version, name = tf_energy.export(model, tmp_path / "served"), model.inputs[0].name
    answer = served.predict(version, {name: CODES.astype("float32")})["output"]
    np.testing.assert_allclose(np.ravel(answer), expected[:, 0], atol=1e-5)


def test_importing_the_package_is_enough_to_load_a_model():
    script = f"import keras, tf_energy; keras.saving.load_model({str(FIXTURE)!r})"
    root = Path(tf_energy.__file__).parent.parent
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=root)
    assert done.returncode == 0, done.stderr


def test_inputs_are_states_or_codes(eager):
    layer, v = rbm.KerasLayer(stored_rbm()), np.eye(3)[CODES]
    for inputs in (v, CODES):
        np.testing.assert_allclose(layer(inputs), stored_rbm().mean_h_from_v(v), atol=1e-6)
    assert np.isnan(layer(np.array([[0, 1, 3], [0, 1, 2]]))).tolist() == [[True] * 2, [False] * 2]
    with pytest.raises(ValueError, match=r"rows of shape \(3, 3\), or codes"):
        layer(keras.Input((9,)))
    with pytest.raises(ValueError, match="upgrade"):
        rbm.KerasLayer.from_config(layer.get_config() | {"format_version": 2})


def test_fine_tuning_moves_the_parameters_but_not_the_gauge():
    model = network("hidden_mean", trainable=True)
    model.compile("adam", "mse")
    model.fit(CODES, np.ones((64, 2)), verbose=0)
    tuned, original = model.layers[0].to_rbm(), stored_rbm()
    assert not np.allclose(tuned.w, original.w)
    np.testing.assert_array_equal(tuned.scale_v, original.scale_v)


def test_an_adanet_builder_learns_from_the_frozen_features():
    source = stored_rbm()

    class OnFeatures(adanet.subnetwork.Builder):
        name = "rbm"

        def build_subnetwork(self, features, logits_dimension):
            hidden = rbm.KerasLayer(source)(features["codes"])
            return adanet.Subnetwork(hidden, keras.layers.Dense(logits_dimension)(hidden), 1.0)

        def build_subnetwork_train_op(self):
            return keras.optimizers.Adam(0.05)

    labels = source.mean_h_from_v(np.eye(3)[CODES]).numpy() @ [1.0, -2.0]
    data = estimator.Arrays({"codes": CODES}, labels)
    generator = adanet.subnetwork.SimpleGenerator([OnFeatures()])
    search = adanet.Estimator(estimator.RegressionHead(), generator, 400, max_iterations=1)
    assert search.train(data).evaluate(data)["average_loss"] < 0.01 * labels.var()
