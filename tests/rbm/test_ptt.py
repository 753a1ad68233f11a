import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

from tests.rbm import oracles
from tests.rbm.oracles import UNITS
from tf_energy import rbm
from tf_energy.rbm import annealing
from tf_energy.rbm.streams import Streams

QUIET = {"seed": 0, "progress": False}
PATTERNS = np.random.default_rng(1).integers(0, 2, (4, 100))


def clusters():
    rng = np.random.default_rng(0)
    chosen = rng.choice(4, 2000, p=[0.5, 0.25, 0.15, 0.1])
    return PATTERNS[chosen] ^ (rng.uniform(size=(2000, 100)) < 0.05)


def shares(v):
    return np.bincount(np.argmax((2 * np.asarray(v) - 1) @ (2 * PATTERNS.T - 1), 1)) / len(v)


def new_model(data):
    return rbm.initialize(rbm.BinaryRBM(100, 8), data, seed=0)


def test_modes_that_no_chain_can_leave_get_their_shares():
    data = clusters()
    state = rbm.ptt(model := new_model(data), data, **QUIET)
    assert abs(state.log_partition - float(model.log_partition())) < 0.1
    exact = shares(rbm.RBMDistribution(model).sample(40_000, seed=0))
    assert_allclose(shares(data), exact, atol=0.02)
    assert_allclose(shares(state.sample(8192, seed=0)), exact, atol=0.02)
    # The model stands in for the checkpoint of the last update.
    curve = [np.mean(each.log_likelihood(data)) for each in (*state.checkpoints[:-1], model)]
    assert len(curve) > 3
    # The source of the data scores -21.1. A model that merges two clusters loses 6 nats.
    assert min(curve[len(curve) // 2 :]) > -22
    assert_allclose(state.likelihood_curve(data), curve, atol=0.1)


@pytest.mark.parametrize("unit", [rbm.Binary, rbm.Spin, rbm.Potts], ids=oracles.name)
def test_hops_find_a_mode_that_is_one_hidden_unit_away_from_the_data(unit):
    # Each hidden site pins 20 spins, up or down with equal chance. The data is all up.
    w = 4 * np.repeat(np.eye(2), 20, 0)
    theta, w = {
        rbm.Binary: (-w.sum(1), 2 * w),
        rbm.Spin: (np.zeros(40), w),
        rbm.Potts: (np.zeros(40), np.stack([-w, w], -1)),
    }[unit]
    model = rbm.RBM(rbm.Spin(theta), unit(np.zeros(w.shape[1:])), w).snapshot()
    v, streams = tf.ones((2048, 40), tf.float64), Streams.from_seed(0)
    v = annealing.walk(model, model, v, np.ones(30), streams, False, v[None, :4])[0]
    assert_allclose(np.mean(v[:, ::20], 0), 0, atol=0.1)


def test_a_run_goes_on_exactly_from_its_state_and_its_file(tmp_path):
    data, path = clusters(), tmp_path / "run.h5"
    whole, parts, restored = (new_model(data) for _ in range(3))
    options = {"steps": 1, **QUIET}  # The stop then falls between two rounds of swaps.
    end = rbm.ptt(whole, data, iters=400, **options)
    state = rbm.ptt(parts, data, iters=130, checkpoint=path, **options)
    assert np.isfinite(state.log_partition)
    rbm.ptt(parts, data, iters=270, state=state)
    resumed = rbm.ptt(restored, data, iters=400, checkpoint=path, **options)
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


def test_a_rate_that_outruns_the_reservoir_is_cut_and_log_z_stays_right():
    data = clusters()
    model = new_model(data)
    state = rbm.ptt(model, data, iters=100, optimizer=keras.optimizers.Adam(3.0), **QUIET)
    assert state.reservoir.step_factor.numpy() < 0.5
    assert abs(state.log_partition - float(model.log_partition())) < 0.2
