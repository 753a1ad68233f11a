import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
from scipy.stats import chisquare

from tests.rbm import oracles
from tf_energy import rbm


@pytest.fixture(scope="module")
def model():
    return oracles.random_model(rbm.Potts, rbm.Binary, rbm.CenteredRBM)


def test_log_prob_is_normalized_and_differentiable(eager, model):
    states, law, log_z = oracles.visible_law(model)
    distribution = rbm.RBMDistribution(model)
    assert isinstance(distribution, tfp.distributions.Distribution)
    assert (distribution.batch_shape, distribution.event_shape) == ([], [3, 3])
    np.testing.assert_allclose(distribution.prob(states), law)
    np.testing.assert_allclose(distribution.copy(log_partition=log_z + 1).prob(states), law / np.e)
    assert distribution.log_prob(np.ones((3, 3))) == -np.inf
    assert len(distribution.trainable_variables) == 3
    with tf.GradientTape() as tape:
        value = distribution.log_prob(states[4])
    expected = oracles.finite_differences(lambda: np.log(oracles.visible_law(model)[1][4]), model.w)
    np.testing.assert_allclose(tape.gradient(value, model.w), expected, atol=1e-6)


@pytest.mark.parametrize("most", [27, 4, 1], ids=["visible listed", "hidden listed", "Gibbs"])
def test_samples_have_the_law(eager, model, monkeypatch, most):
    monkeypatch.setattr("tf_energy.rbm.probability._MOST_LISTED_STATES", most)
    states, law, _ = oracles.visible_law(model)
    distribution = rbm.RBMDistribution(model, steps=10)
    samples = distribution.sample((2, 4000), seed=(1, 2))
    assert samples.shape == (2, 4000, 3, 3)
    counts = oracles.frequencies(np.reshape(samples, (-1, 3, 3)), states)
    assert chisquare(counts, 8000 * law).pvalue > 1e-3


def test_sample_chain_and_the_diagnostics_work_under_xla(model):
    states, law, _ = oracles.visible_law(model)
    distribution = rbm.RBMDistribution(model)

    @tf.function(jit_compile=True, autograph=False)
    def run():
        samples, trace = tfp.mcmc.sample_chain(
            500,
            distribution.sample(16, seed=0),
            kernel=rbm.GibbsKernel(model).copy(steps=5),
            trace_fn=lambda _, results: results.target_log_prob,
            seed=(0, 1),
        )
        return samples, trace

    samples, trace = run()
    counts = oracles.frequencies(np.reshape(samples, (-1, 3, 3)), states)
    assert chisquare(counts, 8000 * law).pvalue > 1e-3
    np.testing.assert_allclose(trace[7], -oracles.free_energy(model, samples[7]))
    assert tfp.mcmc.potential_scale_reduction(trace) < 1.02
    assert tfp.mcmc.effective_sample_size(trace, cross_chain_dims=1) > 5000


def test_the_diagnostics_expose_stuck_chains(eager):
    kernel = rbm.GibbsKernel(rbm.SpinRBM(np.zeros(20), np.zeros(2), np.ones((20, 2))))
    start = np.outer([1.0, 1, -1, -1], np.ones(20))
    samples = tfp.mcmc.sample_chain(20, start, kernel=kernel, trace_fn=None, seed=(0, 1))
    assert tfp.mcmc.potential_scale_reduction(tf.reduce_mean(samples, -1)) > 10
