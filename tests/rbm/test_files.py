import json
import shutil
import tempfile
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from tests.rbm import oracles
from tests.rbm.oracles import KINDS, UNITS, random_model
from tf_energy import rbm

# Written by earlier versions. Every later release must read them; never write them again.
FIXTURES = Path(__file__).with_name("fixtures")
shapes = st.sampled_from([(), (2,), (3, 2)])


@given(
    st.sampled_from(UNITS),
    st.sampled_from(UNITS),
    st.sampled_from(KINDS),
    st.tuples(shapes, shapes),
    st.sampled_from(["float32", "float64"]),
)
def test_round_trip(visible, hidden, kind, sites, dtype):
    model = random_model(visible, hidden, kind, sites, dtype=dtype)
    with tempfile.TemporaryDirectory() as folder:
        rbm.save(model, f"{folder}/modèle 1.h5")
        loaded = rbm.load(f"{folder}/modèle 1.h5")
    assert loaded.structure() == model.structure() and loaded.dtype == dtype
    assert oracles.unchanged(loaded, oracles.values(model))


def test_the_layout_is_julias(tmp_path):
    """Column-major arrays of shapes (q, L, M), (1, q, L) and (4, M), and fixed-length strings."""
    rng = np.random.default_rng(0)
    julia = {
        "weights": rng.normal(size=(3, 5, 2)),
        "visible_par": rng.normal(size=(1, 3, 5)),
        "hidden_par": rng.normal(size=(4, 2)),
        "offset_v": rng.normal(size=(3, 5)),
        "offset_h": rng.normal(size=2),
    }
    texts = {"rbm_hdf5_file_format_version": "1.0.0", "rbm_type": "CenteredRBM"}
    texts |= {"visible_type": "Potts", "hidden_type": "xReLU"}
    with h5py.File(tmp_path / "julia.h5", "w") as file:
        file.update({key: value.T for key, value in julia.items()})
        file.update({key: np.bytes_(value) for key, value in texts.items()})
    model = rbm.load(tmp_path / "julia.h5")
    assert_array_equal(model.w, np.einsum("qlm->lqm", julia["weights"]))
    assert_array_equal(model.visible.theta, julia["visible_par"][0].T)
    hidden = model.hidden
    assert_array_equal([hidden.theta, hidden.gamma, hidden.delta, hidden.xi], julia["hidden_par"])

    rbm.save(model, tmp_path / "ours.h5")
    with h5py.File(tmp_path / "ours.h5") as file:
        assert set(file) == {*julia, *texts}
        assert all(np.array_equal(file[key], value.T) for key, value in julia.items())
        assert {key: file[key].asstr()[()] for key in texts} == texts


def test_stored_files_keep_their_predictions(tmp_path):
    expected = json.loads((FIXTURES / "expected.json").read_text())
    for file, record in expected.items():
        got = rbm.load(FIXTURES / file).free_energy(record["v"])
        assert_allclose(got, record["free_energy"], rtol=1e-5)

    record, model = expected["checkpoint.h5"], rbm.CenteredBinaryRBM(3, 2)
    path = shutil.copy(FIXTURES / "checkpoint.h5", tmp_path)
    # Version 1 does not record its options, so the call names those that it was trained with.
    adam = keras.optimizers.Adam(keras.optimizers.schedules.InverseTimeDecay(5e-3, 1000, 1.0))
    rbm.pcd(model, record["v"], iters=20, steps=1, optimizer=adam, checkpoint=path, progress=False)
    assert_allclose(model.w, record["w_after_20_updates"], atol=1e-5)

    path = shutil.copy(FIXTURES / "checkpoint.h5", tmp_path)
    assert rbm.pcd(model, record["v"], iters=0, checkpoint=path, progress=False).iteration > 0
    assert_array_equal(model.w, rbm.load(FIXTURES / "checkpoint.h5").w)


@pytest.mark.parametrize("train", [rbm.pcd, rbm.ptt], ids=oracles.name)
def test_version_2_of_the_training_state_resumes(train, tmp_path, eager_updates):
    name, model = f"{train.__name__}_v2.h5", rbm.CenteredBinaryRBM(3, 2)
    record = json.loads((FIXTURES / "expected.json").read_text())[name]
    path = shutil.copy(FIXTURES / name, tmp_path)
    options = {"reservoir": 16} if train is rbm.ptt else {}
    options |= {"steps": 1, "checkpoint": path, "progress": False}
    # A finished run opens only at the learning rate that it had.
    rate = keras.optimizers.schedules.PolynomialDecay(0.04, 8000, 5e-5, power=2)
    stored = {"optimizer": keras.optimizers.Adam(rate)} if train is rbm.ptt else {}
    state = train(model, record["v"], iters=8, **options, **stored)
    assert_allclose(model.free_energy(record["v"]), record["free_energy"], rtol=1e-5)
    with h5py.File(FIXTURES / name) as file:
        for key, variable in state.named_variables().items():
            if key != "anchors":  # Each call draws them from its data.
                assert_array_equal(variable, rbm.files.read_array(file["training_state"], key), key)
    assert train(model, record["v"], iters=12, **options).iteration == 12
    if train is rbm.pcd:  # The defaults of `ptt` have changed since.
        assert_allclose(model.w, record["w_after_12_updates"], atol=1e-5)


def test_saving_never_loses_the_old_file(tmp_path, monkeypatch):
    path, old, new = tmp_path / "model.h5", rbm.BinaryRBM(3, 2), rbm.SpinRBM(4, 2)
    rbm.save(old, path)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        rbm.save(new, path)
    with monkeypatch.context() as patch:
        patch.setattr(rbm.files, "write_array", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            rbm.save(new, path, overwrite=True)
    assert repr(rbm.load(path)) == repr(old) and list(tmp_path.iterdir()) == [path]
    rbm.save(new, path, overwrite=True)
    assert repr(rbm.load(path)) == repr(new)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("rbm_hdf5_file_format_version", "2.0.0", "upgrade.*'2.0.0'"),
        ("rbm_hdf5_file_format_version", None, "another kind"),
        ("weights", None, "no dataset 'weights'"),
        ("weights", np.zeros((3, 2)), r"`weights`.*\(2, 3\)"),
        ("weights", np.full((2, 3), np.nan), "finite"),
        ("weights", "text", "numeric"),
        ("weights", h5py.SoftLink("/hidden_par"), "no dataset"),
        ("hidden_par", np.zeros((2, 4)), "`hidden_par`"),
        ("hidden_type", "Poisson", "one of Binary"),
        ("rbm_type", 3, "a string"),
    ],
)
def test_foreign_and_newer_files(tmp_path, key, value, message):
    rbm.save(rbm.BinaryRBM(3, 2), tmp_path / "model.h5")
    with h5py.File(tmp_path / "model.h5", "a") as file:
        del file[key]
        if value is not None:
            file[key] = value
    with pytest.raises(ValueError, match=rf"model\.h5.*{message}"):
        rbm.load(tmp_path / "model.h5")


def test_truncated_damaged_and_absent_files(tmp_path):
    path, w = tmp_path / "model.h5", np.full((3, 2), 1.25)
    with pytest.raises(FileNotFoundError):
        rbm.load(path)
    rbm.save(rbm.BinaryRBM(3, 2, w), path)
    whole = path.read_bytes()
    flipped = whole.replace(w.tobytes(), np.arange(6.0).tobytes())
    for contents in (b"", b"a,b\n1,2\n", whole[:100], whole[:-1], flipped):
        path.write_bytes(contents)
        with pytest.raises(ValueError, match="truncated, damaged or not HDF5"):
            rbm.load(path)


def test_tensorflow_checkpoints(tmp_path):
    model, other = (random_model(rbm.Potts, rbm.nsReLU, KINDS[2], seed=seed) for seed in (0, 1))
    other = other.mirror().mirror()
    path = tf.train.Checkpoint(model=model).save(tmp_path / "model")
    tf.train.Checkpoint(model=other).restore(path).assert_consumed()
    assert oracles.unchanged(other, oracles.values(model))
