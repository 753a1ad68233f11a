import numpy as np
import pytest
from numpy.testing import assert_allclose

import tf_energy
from tests.rbm import oracles
from tests.rbm.oracles import random_model
from tf_energy import rbm


def test_an_export_scores_and_samples_in_a_fresh_graph(served, tmp_path):
    model = random_model(rbm.Potts, rbm.xReLU, rbm.StandardizedRBM, ((2,), (1,)), dtype="float32")
    v, p, log_z = oracles.visible_law(model)
    version = tf_energy.export(rbm.for_serving(model, model.log_partition(), steps=3), tmp_path)
    outputs = served.predict(version, {"visible": v})
    assert_allclose(outputs["free_energy"], -np.log(p) - log_z, atol=1e-5)
    assert_allclose(outputs["log_probability"], np.log(p), atol=1e-5)
    assert_allclose(outputs["hidden_mean"], model.mean_h_from_v(v), atol=1e-5)
    assert_allclose(
        outputs["reconstruction"], model.mean_v_from_h(outputs["hidden_mean"]), atol=1e-5
    )
    assert served.predict(version, {"visible": 2 * v[:1]})["log_probability"] == -np.inf
    assert_allclose(
        served.regress(version, [{"visible": v[0].ravel().tolist()}]),
        np.log(p[:1]),
        atol=1e-5,
    )

    # Each row gets what the model gives it alone, whatever else is in the request.
    seeds = np.arange(len(v)) - 3
    samples = served.predict(version, {"visible": v, "seed": seeds}, "sample")["visible"]
    expected = [model.sample_v_from_v(row, 3, seed) for row, seed in zip(v, seeds, strict=True)]
    assert_allclose(samples, expected)


def test_a_model_exports_as_it_is_and_not_when_it_is_broken(served, tmp_path):
    model = random_model(rbm.Gaussian, rbm.Binary)
    outputs = served.predict(tf_energy.export(model, tmp_path), {"visible": np.eye(3)})
    assert set(outputs) == {"free_energy", "hidden_mean", "reconstruction"}
    assert_allclose(outputs["free_energy"], oracles.free_energy(model, np.eye(3)))
    with pytest.raises(ValueError, match="`log_partition`"):
        rbm.for_serving(model, np.inf)
    model.visible.gamma.assign([0, 1, 1])
    with pytest.raises(ValueError, match="nonzero"):
        tf_energy.export(model, tmp_path)
    assert [each.name for each in tmp_path.iterdir()] == ["1"]
