import h5py
import keras
import numpy as np
import pytest

from tests.lattice.tables import credit, credit_config, credit_model, scramble
from tf_energy import lattice
from tf_energy.lattice.premade import CalibratedLatticeEnsemble

TABLE, LABELS = credit()


@pytest.fixture(scope="module")
def saved():
    return scramble(credit_model())


@pytest.fixture(scope="module", params=["model.weights.h5", "model.keras", "model.h5"])
def path(request, saved, tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / request.param
    (saved.save_weights if "weights" in path.name else saved.save)(path, overwrite=False)
    return path


def changed(model, feature, **fields):
    config = model.model_config.copy()
    vars(config.feature_config_by_name(feature) if feature else config).update(fields)
    return CalibratedLatticeEnsemble(config)


def test_a_model_from_the_same_rows_takes_the_weights(saved, path):
    keypoints = saved.model_config.feature_config_by_name("noise").pwl_calibration_input_keypoints
    for model in (
        credit_model(),
        changed(saved, "noise", pwl_calibration_input_keypoints=np.float32(keypoints)),
        changed(saved, "noise", default_value=np.nan),
        changed(saved, "", random_seed=7),
    ):
        model.load_weights(path)
        np.testing.assert_allclose(model.predict(TABLE), saved.predict(TABLE), atol=1e-4)


def test_weights_that_would_mean_something_else_are_refused(saved, path):
    others = {
        "keypoints` of feature 'Débt": lattice.premade.from_data(credit_config(), *credit(seed=1)),
        "`vocabulary_list` of feature 'city'": changed(saved, "city", vocabulary_list=[*"abcd"]),
        "`lattices`": changed(saved, "", lattices=saved.model_config.lattices[::-1]),
        "`output_initialization`": changed(saved, "", output_initialization=[0, 100]),
        "`feature_configs`": changed(
            saved, "", feature_configs=saved.model_config.feature_configs[::-1]
        ),
    }
    for message, model in others.items():
        before = model.get_weights()
        with pytest.raises(ValueError, match=message):
            model.load_weights(path)
        np.testing.assert_equal(model.get_weights(), before)


def test_skip_mismatch_takes_whatever_fits(saved, path):
    model = changed(saved, "city", vocabulary_list=[*"abcd"])
    model.load_weights(path, skip_mismatch=True)
    np.testing.assert_equal(model.get_weights(), saved.get_weights())


def test_a_file_without_a_config_loads_whole_or_not_at_all(saved, tmp_path):
    saved.save_weights(path := tmp_path / "earlier.weights.h5")
    with h5py.File(path, "r+") as file:
        del file.attrs["tf_energy_model_config"]
    same, wider = credit_model(), changed(saved, "city", vocabulary_list=[*"abcde"])
    same.load_weights(path)
    np.testing.assert_equal(same.get_weights(), saved.get_weights())
    before = wider.get_weights()
    with pytest.raises(ValueError, match="could not be loaded"):
        wider.load_weights(path)
    np.testing.assert_equal(wider.get_weights(), before)


def test_a_backup_resumes_a_fit(tmp_path):
    def fit(*callbacks):
        model = credit_model()
        model.compile(keras.optimizers.Adam(0.01), "mse")
        history = model.fit(TABLE, LABELS, epochs=3, shuffle=False, verbose=0, callbacks=callbacks)
        return model, history.epoch

    crash = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, logs: 1 / (2 - epoch))
    with pytest.raises(ZeroDivisionError):
        fit(keras.callbacks.BackupAndRestore(str(tmp_path)), crash)
    resumed, epochs = fit(keras.callbacks.BackupAndRestore(str(tmp_path)))
    assert epochs == [2]
    np.testing.assert_allclose(resumed.predict(TABLE), fit()[0].predict(TABLE), atol=1e-5)
