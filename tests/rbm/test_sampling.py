import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.special import logsumexp

from tests.rbm import oracles
from tests.rbm.oracles import KINDS, UNITS, name, random_model
from tf_energy import rbm

CHAINS = 8192
# Each unit type once on each side, and each kind of model.
PAIRS = [(UNITS[i], UNITS[(i + 3) % 10], KINDS[i % 3]) for i in range(10)]


def assert_follows(samples, states, p):
    counts = oracles.frequencies(samples, states)
    assert stats.chisquare(counts, p * len(samples)).pvalue > 1e-4


def assert_unbiased(log_weights, log_ratio):
    weights = np.exp(np.asarray(log_weights) - log_ratio)
    error = weights.std() / np.sqrt(len(weights))
    assert abs(weights.mean() - 1) < 4 * error < 0.08


def start(model):
    return np.repeat(model.visible.mode_from_inputs()[None], CHAINS, 0)


@pytest.mark.parametrize(("visible", "hidden", "kind"), PAIRS, ids=name)
def test_gibbs_and_ais_across_unit_types(visible, hidden, kind, eager):
    model = random_model(visible, hidden, kind, ((2,), (1,)))
    states, p, log_z = oracles.visible_law(model)
    samples = model.sample_v_from_v(start(model), steps=8, seed=0).numpy()
    if isinstance(model.visible, rbm.Discrete):
        assert_follows(samples, states, p)
    else:
        for function in (np.sum, np.prod, np.linalg.norm):
            got = function(samples, axis=1)
            assert abs(got.mean() - p @ function(states, axis=1)) < 4 * got.std() / CHAINS**0.5
    assert_unbiased(rbm.aise(model, nbetas=3, nsamples=CHAINS, seed=1), log_z)
    assert_unbiased(-rbm.raise_(model, samples, [0, 0.8, 1], seed=2), -log_z)


def test_single_conditional_draws_and_hidden_chains():
    model = random_model(rbm.Spin, rbm.Potts, rbm.StandardizedRBM, dtype="float32")
    (v, p_v, _), (h, p_h, _) = oracles.visible_law(model), oracles.visible_law(model.mirror())
    hidden = model.sample_h_from_v(oracles.exact_samples(model, CHAINS), seed=0)
    assert_follows(hidden, h, p_h)
    assert_follows(model.sample_v_from_h(hidden, seed=1), v, p_v)
    assert_follows(model.sample_h_from_h(np.repeat(h[:1], CHAINS, 0), 20, seed=2), h, p_h)


@pytest.mark.parametrize("beta", [0.0, 0.4, 1.0, 2.0])
def test_metropolis_samples_the_tempered_free_energy(beta):
    model = random_model(rbm.Binary, rbm.ReLU, rbm.CenteredRBM)
    states, p, _ = oracles.visible_law(model, beta)
    assert_follows(rbm.metropolis(model, start(model), beta, steps=60, seed=0), states, p)


def test_a_trajectory_starts_where_it_is_told_and_repeats():
    model = random_model(rbm.Binary, rbm.ReLU, rbm.CenteredRBM)
    path = rbm.metropolis_trajectory(model, start(model), 3, beta=0.5, steps=40, seed=0)
    assert_array_equal(path[0], start(model))
    assert_follows(path[2], *oracles.visible_law(model, 0.5)[:2])
    assert not np.array_equal(path[1], path[2])
    assert_array_equal(path, rbm.metropolis_trajectory(model, path[0], 3, 0.5, 40, seed=0))


def test_cold_metropolis_descends_to_a_fixed_point():
    model = random_model(rbm.Potts, rbm.Gaussian, rbm.StandardizedRBM, seed=3)
    v = oracles.grid(model.visible)[0]
    energies = [
        oracles.free_energy(model, rbm.cold_metropolis(model, v, n)) for n in (0, 1, 2, 20, 21)
    ]
    assert (np.diff(energies, axis=0) <= 1e-9).all() and (energies[1] < energies[0]).any()
    assert_allclose(energies[-1], energies[-2])


def test_reconstruction_error_is_the_mean_change():
    model = random_model(rbm.Potts, rbm.Binary)
    v = oracles.grid(model.visible)[0]
    change = abs(model.sample_v_from_v(v, 3, seed=0) - v).numpy().mean((1, 2))
    assert_allclose(model.reconstruction_error(v, 3, seed=0), change)


def test_ais_between_two_models_of_different_kinds():
    first = random_model(rbm.Potts, rbm.Gaussian, rbm.CenteredRBM, ((2,), (1,)), seed=1)
    second = random_model(rbm.Potts, rbm.Gaussian, rbm.StandardizedRBM, ((2,), (1,)), seed=2)
    second.hidden.gamma.assign(-np.sign(first.hidden.gamma) * abs(second.hidden.gamma))
    weights = rbm.ais(first, second, oracles.exact_samples(first, CHAINS), nbetas=5, seed=0)
    assert_unbiased(weights, oracles.visible_law(second)[2] - oracles.visible_law(first)[2])

    v, h = oracles.grid(first.visible)[0], np.c_[-2:2:5j]
    ends = [oracles.energy_table(rbm.unstandardize(each), v, h) for each in (first, second)]
    mixed = oracles.energy_table(rbm.anneal(first, second, 0.3), v, h)
    assert_allclose(mixed, 0.7 * ends[0] + 0.3 * ends[1], atol=1e-12)


def test_long_paths_find_log_z_of_a_strongly_coupled_float32_model():
    model = random_model(rbm.Binary, rbm.Binary, sites=((60,), (10,)), dtype="float32")
    log_z, init = model.log_partition().numpy(), rbm.Binary(np.full(60, 0.3, "float32"))
    forward = rbm.aise(model, nbetas=1500, nsamples=32, init=init, seed=0)
    v = model.sample_v_from_v(np.zeros((32, 60)), 300, seed=1)
    reverse = rbm.raise_(model, v, nbetas=1500, init=init, seed=2)
    assert forward.dtype == "float32" and forward.shape == (32,)
    assert_allclose([logsumexp(forward, b=1 / 32), -logsumexp(-reverse, b=1 / 32)], log_z, atol=0.1)
    assert rbm.aise(model, nbetas=3, nsamples=32, seed=0).numpy().mean() < log_z - 1
    assert rbm.raise_(model, v, nbetas=3, seed=0).numpy().mean() > log_z + 1


def test_bad_arguments():
    model = rbm.BinaryRBM(3, 2)
    for call, message in [
        (lambda: rbm.aise(model, [0, 0.5]), "from 0 to 1"),
        (lambda: rbm.aise(model, [0, 0.7, 0.3, 1]), "from 0 to 1"),
        (lambda: rbm.aise(model, nbetas=1), "`nbetas`"),
        (lambda: rbm.aise(model, init=rbm.Spin(shape=3)), "`init`"),
        (lambda: rbm.anneal(model, rbm.SpinRBM(3, 2), 0.5), "`model1`"),
        (lambda: rbm.raise_(model, [[0, 2, 0]]), "0 or 1"),
        (lambda: rbm.metropolis(model, [0, 0, 0], beta=-1), "`beta`"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
