"""Files that format version 1 wrote. Every later release must open them as they are."""

import json
from pathlib import Path

import keras
import numpy as np
import pytest

from tf_energy import lattice

FIXTURES = Path(__file__).with_name("fixtures")
EXPECTED = json.loads((FIXTURES / "expected.json").read_text("utf-8"))


@pytest.mark.parametrize("name", EXPECTED)
def test_a_stored_model_gives_its_recorded_outputs_and_is_still_certified(name):
    if name == "sets" and keras.backend.backend() != "tensorflow":
        pytest.skip("Only TensorFlow has ragged tensors.")
    if name == "frozen" and keras.backend.backend() != "tensorflow":
        pytest.skip("A frozen model needs TensorFlow.")
    model, recorded = keras.saving.load_model(FIXTURES / f"{name}.keras"), EXPECTED[name]
    inputs = recorded["inputs"]
    outputs = keras.ops.convert_to_numpy(
        model(inputs if isinstance(inputs, dict) else np.array(inputs, "float32"))
    )
    np.testing.assert_allclose(outputs, recorded["outputs"], rtol=1e-5, atol=1e-5)
    assert not lattice.certify(model).violations


def test_a_stored_config_builds_the_same_model():
    described = json.loads((FIXTURES / "config.json").read_text("utf-8"))
    config = lattice.configs.CalibratedLatticeEnsembleConfig.from_config(described)
    model = lattice.premade.CalibratedLatticeEnsemble(config)
    model.load_weights(FIXTURES / "ensemble.keras")
    recorded = EXPECTED["ensemble"]
    outputs = keras.ops.convert_to_numpy(model(recorded["inputs"]))
    np.testing.assert_allclose(outputs, recorded["outputs"], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", ["counts", "kronecker", "linear", "ensemble", "sets"])
def test_a_stored_model_takes_the_weights_of_its_own_file(name):
    if name == "sets" and keras.backend.backend() != "tensorflow":
        pytest.skip("Only TensorFlow has ragged tensors.")
    stored = keras.saving.load_model(FIXTURES / f"{name}.keras")
    model = type(stored).from_config(stored.get_config())
    model.load_weights(FIXTURES / f"{name}.keras")
    np.testing.assert_equal(model.get_weights(), stored.get_weights())


def test_a_certificate_keeps_its_stored_form():
    stored = json.loads((FIXTURES / "certificate.json").read_text("utf-8"))
    written = lattice.certify(keras.saving.load_model(FIXTURES / "ensemble.keras")).to_dict()
    assert written.keys() == stored.keys() and written["format_version"] == 1
    for now, then in zip(written["entries"], stored["entries"], strict=True):
        assert now == then | {"violation": pytest.approx(then["violation"], abs=1e-6)}


def test_a_truncated_file_is_refused(tmp_path):
    (path := tmp_path / "cut.keras").write_bytes((FIXTURES / "ensemble.keras").read_bytes()[:2000])
    with pytest.raises(ValueError, match=r"cut\.keras"):
        keras.saving.load_model(path)


def test_a_stored_s_shaped_curve_goes_on_in_straight_lines():
    model = keras.saving.load_model(FIXTURES / "s_shape.keras")
    outputs = keras.ops.convert_to_numpy(model(np.float32([[-2], [2], [6]])))
    np.testing.assert_allclose(outputs[:, 0], [-2, 3, 8], atol=1e-6)
    assert "concave in its input between 2 and 4" in str(lattice.certify(model))
