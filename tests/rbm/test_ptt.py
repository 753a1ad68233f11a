import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.rbm import oracles
from tests.rbm.oracles import UNITS
from tf_energy import rbm

QUIET = {"seed": 0, "progress": False}


def clusters():
    rng = np.random.default_rng(0)
    return (rng.uniform(size=(1000, 1)) < 0.25) ^ (rng.uniform(size=(1000, 60)) < 0.05)


def new_model(data):
    return rbm.initialize(rbm.CenteredBinaryRBM(60, 4), data, seed=0)


def test_modes_that_no_chain_can_leave_get_their_shares():
    data = clusters()
    state = rbm.ptt(model := new_model(data), data, **QUIET)
    assert abs(state.log_partition - float(model.log_partition())) < 0.1
    exact = np.asarray(rbm.RBMDistribution(model).sample(20_000, seed=0))
    samples = state.sample(8192, seed=0)
    shares = [np.mean(np.mean(v, 1) > 0.5) for v in (data, samples, exact)]
    assert_allclose(shares[:2], shares[2], atol=0.02)
    # The model stands in for the checkpoint of the last update.
    curve = [np.mean(each.log_likelihood(data)) for each in (*state.checkpoints[:-1], model)]
    assert len(curve) > 3
    assert_allclose(state.likelihood_curve(data), curve, atol=0.1)


def test_a_run_goes_on_exactly_from_its_state_and_its_file(tmp_path):
    data, path = clusters(), tmp_path / "run.h5"
    whole, parts, restored = (new_model(data) for _ in range(3))
    end = rbm.ptt(whole, data, iters=400, **QUIET)
    state = rbm.ptt(parts, data, iters=130, checkpoint=path, **QUIET)
    assert np.isfinite(state.log_partition)
    rbm.ptt(parts, data, iters=270, state=state)
    resumed = rbm.ptt(restored, data, iters=400, checkpoint=path, **QUIET)
    for model, other in ((parts, state), (restored, resumed)):
        assert_array_equal(model.w, whole.w)
        assert other.likelihood_curve(data).equals(end.likelihood_curve(data))
    with pytest.raises(ValueError, match="trained by ptt"):
        rbm.pcd(whole, data, checkpoint=path)


@pytest.mark.parametrize(
    ("visible", "hidden", "kind"),
    [(rbm.Potts, rbm.dReLU, rbm.StandardizedRBM), (rbm.Gaussian, rbm.Potts, rbm.CenteredRBM)],
    ids=oracles.name,
)
def test_log_z_of_other_units_from_a_model_that_has_weights(visible, hidden, kind):
    planted, model = (oracles.random_model(visible, hidden, kind, ((2,), (2,)), s) for s in (0, 1))
    data = oracles.exact_samples(planted, 500)
    state = rbm.ptt(model, data, iters=300, **QUIET)
    assert abs(state.log_partition - oracles.visible_law(model)[2]) < 0.1


@pytest.mark.parametrize("index", range(len(UNITS)), ids=lambda index: UNITS[index].__name__)
def test_every_unit_type_trains_on_either_side(index, eager_updates):
    units = UNITS[index], UNITS[index - 3]
    model = oracles.random_model(*units, oracles.KINDS[index % 3], ((1,), (1,)))
    data = oracles.exact_samples(model, 200)
    rbm.initialize(model, data, seed=0)
    before = oracles.visible_law(model)[1]
    state = rbm.ptt(model, data, iters=2, steps=1, reservoir=1024, **QUIET)
    _, after, log_z = oracles.visible_law(model)
    assert not np.allclose(after, before)
    assert abs(state.log_partition - log_z) < 0.05
