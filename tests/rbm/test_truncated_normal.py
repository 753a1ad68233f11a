import functools

import numpy as np
import pytest
import tensorflow as tf
from scipy import integrate, stats

from tf_energy import rbm
from tf_energy.rbm.truncated_normal import excess, excess_quantile

POINTS = np.array([-1e4, -100, -30, -8, -3, -1, -0.25, 0, 0.125, 0.5, 1, 2, 3, 5, 10, 30, 1e3, 1e8])


def integral(a, function, start=0.0):
    """Of `function(x) exp(-x^2 / 2 - a x)` over `x > start`, with the peak scaled to 1."""
    peak, width = max(-a, 0), 1 / max(a, 1)

    def integrand(y):
        return function(peak + y) * np.exp(-y * y / 2 - max(a, 0) * y)

    low = max(start - peak, -12)
    return integrate.quad(integrand, low, max(low, 0) + 45 * width, epsabs=0, epsrel=1e-12)[0]


@functools.cache
def by_quadrature(a):
    mass = integral(a, np.ones_like)
    mean = integral(a, lambda x: x) / mass
    return np.log(mass) + max(-a, 0) ** 2 / 2, mean, integral(a, lambda x: (x - mean) ** 2) / mass


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 3e-6), ("float64", 1e-11)])
def test_cgf_moments_and_gradient_at_any_input(dtype, tolerance, jit_compile):
    def law_and_slope(a):
        with tf.GradientTape() as tape:
            tape.watch(a)
            law = excess(a)
        return law, tape.gradient(law.log_mass, a)

    if jit_compile:
        law_and_slope = tf.function(law_and_slope, jit_compile=True, autograph=False)
    law, slope = law_and_slope(tf.constant(POINTS, dtype))
    log_mass, mean, var = np.transpose([by_quadrature(a) for a in POINTS])
    np.testing.assert_allclose(law.log_mass, log_mass, rtol=tolerance, atol=tolerance / 10)
    np.testing.assert_allclose(law.mean, mean, rtol=tolerance)
    np.testing.assert_allclose(law.var, var, rtol=tolerance)
    np.testing.assert_allclose(-slope, mean, rtol=2 * tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 3e-5), ("float64", 1e-10)])
def test_the_sampler_inverts_the_survival_function(dtype, tolerance):
    survival = np.array([2**-24, 2**-12, 0.125, 0.5, 0.875, 1 - 2**-12, 1 - 2**-24])
    for a in POINTS[2:]:
        x = excess_quantile(tf.constant([a], dtype), tf.constant(survival, dtype)).numpy()
        reached = [integral(a, np.ones_like, float(y)) / integral(a, np.ones_like) for y in x]
        assert (x >= 0).all()
        np.testing.assert_allclose(np.log(reached), np.log(survival), tolerance, tolerance / 10)


@pytest.mark.parametrize("field", [-30.0, -1000.0, -1e15])
def test_relu_units_far_below_zero_in_float32(field):
    layer, (_, mean, var) = rbm.ReLU(shape=1), by_quadrature(-field)
    np.testing.assert_allclose(layer.mean_from_inputs(field), mean, rtol=1e-5)
    np.testing.assert_allclose(layer.var_from_inputs(field), var, rtol=1e-5)
    np.testing.assert_allclose(layer.cgf_gradient(field)["gamma"], -(var + mean**2) / 2, rtol=1e-5)
    samples = layer.sample_from_inputs(np.full((20_000, 1), field), seed=0).numpy()
    assert np.isfinite(samples).all() and (samples >= 0).all()
    assert samples.mean() == pytest.approx(mean, rel=0.03, abs=0)


def test_standalone_functions_match_scipy():
    a = np.array([-7.0, -1.0, 0.0, 2.5])
    np.testing.assert_allclose(
        rbm.truncated_normal_meanvar(a), stats.truncnorm.stats(a, np.inf), rtol=1e-9
    )
    for bound in (-1e9, -0.5, 4.0):
        samples = rbm.sample_truncated_normal(np.full(5000, bound, "float32"), seed=1)
        assert stats.kstest(samples, stats.truncnorm(bound, np.inf).cdf).pvalue > 1e-3
