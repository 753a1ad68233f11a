import copy
import math
from typing import ClassVar

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, stats

from tests.rbm import oracles
from tests.rbm.oracles import CONTINUOUS, DISCRETE, UNITS, name, random_layer
from tf_energy import rbm

every_unit = pytest.mark.parametrize("unit", UNITS, ids=name)


def layer_and_inputs(unit, dtype="float64", batch=()):
    rng = np.random.default_rng(1)
    layer = random_layer(unit, (4,), rng, dtype)
    return layer, rng.uniform(-2, 2, (*batch, *layer.shape))


def test_every_unit_type_is_under_test():
    exported = {getattr(rbm, each) for each in rbm.__all__}
    layers = {x for x in exported if isinstance(x, type) and issubclass(x, rbm.Layer)}
    assert {x for x in layers if getattr(x, "parameters", None)} == set(UNITS)


@every_unit
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-10)])
def test_the_law_matches_sums_and_quadrature(unit, dtype, tolerance):
    layer, inputs = layer_and_inputs(unit, dtype)
    x, p, cgf = oracles.conditional(layer, inputs)
    mean = (p * x).sum(0)
    var = (p * (x - mean) ** 2).sum(0)
    moments = layer.moments_from_inputs(inputs)
    for got, expected in [
        (layer.energies(x), oracles.potential(layer, x)),
        (layer.cgfs(inputs), cgf),
        (layer.cgf(inputs), cgf.sum()),
        (layer.mean_from_inputs(inputs), mean),
        (layer.var_from_inputs(inputs), var),
        (layer.std_from_inputs(inputs), np.sqrt(var)),
        (layer.mean_from_moments(moments), mean),
        (layer.var_from_moments(moments), var),
    ]:
        assert got.dtype == dtype
        assert_allclose(got, expected, rtol=tolerance, atol=tolerance)


@every_unit
def test_the_mode_has_the_lowest_energy(unit):
    layer, inputs = layer_and_inputs(unit)
    x, mode = oracles.conditional(layer, inputs, nodes=200)[0], layer.mode_from_inputs(inputs)

    def tilted(x):
        return (oracles.potential(layer, x) - inputs * x).reshape(len(x), 4, -1).sum(-1)

    assert layer.contains(mode)
    assert (tilted(mode.numpy()[None]) <= tilted(x) + 1e-12).all()


@every_unit
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_samples_follow_the_exact_law(unit, dtype):
    layer, inputs = layer_and_inputs(unit, dtype)
    samples = layer.sample_from_inputs(np.tile(inputs, (10_000, *[1] * inputs.ndim)), 3).numpy()
    assert samples.dtype == dtype and layer.contains(samples).numpy().all()
    if unit in DISCRETE:
        states = oracles.grid(layer)[0]
        p = np.exp(
            (inputs * states - oracles.potential(layer, states)).reshape(len(states), -1).sum(1)
        )
        counts = oracles.frequencies(samples, states)
        assert stats.chisquare(counts, p / p.sum() * len(samples)).pvalue > 1e-4
        return
    x = np.linspace(0 if unit is rbm.ReLU else -15, 15, 30_001)[:, None]
    density = np.exp(inputs * x - oracles.potential(layer, x))
    cdf = integrate.cumulative_trapezoid(density, axis=0, initial=0)
    for i in range(4):
        levels = np.interp(samples[:, i], x[:, 0], cdf[:, i] / cdf[-1, i])
        assert stats.kstest(levels, "uniform").pvalue > 1e-4


@every_unit
@pytest.mark.parametrize("at_defaults", [False, True])
def test_gradients_match_finite_differences(unit, at_defaults):
    layer, inputs = layer_and_inputs(unit, batch=(3,))
    if at_defaults:  # Where the sides of a dReLU tie, and abs and max have kinks.
        layer, inputs = (
            rbm.initialize(layer),
            inputs * np.arange(3).reshape(3, *[1] * len(layer.shape)),
        )
    x, weights = layer.sample_from_inputs(inputs, 0).numpy(), np.array([1.0, 2.0, 5.0])

    def cgf():
        return weights @ [oracles.conditional(layer, row)[2].sum() for row in inputs] / 8

    def energy():
        return weights @ oracles.potential(layer, x).reshape(3, -1).sum(1) / 8

    with tf.GradientTape() as tape:
        total = tf.tensordot(weights / 8, layer.cgf(inputs), 1)
    taped = tape.gradient(total, {key: getattr(layer, key) for key in layer.parameters})
    direct, each = layer.cgf_gradient(inputs, weights), layer.cgfs_gradient(inputs)
    from_data = layer.energy_gradient(x, weights)
    from_moments = layer.energy_gradient_from_moments(layer.moments_from_samples(x, weights))
    for key in layer.parameters:
        expected = oracles.finite_differences(cgf, getattr(layer, key))
        for got in (direct[key], taped[key], np.tensordot(weights / 8, each[key], 1)):
            assert_allclose(got, expected, atol=1e-5)
        expected = oracles.finite_differences(energy, getattr(layer, key))
        for got in (from_data[key], from_moments[key]):
            assert_allclose(got, expected, atol=1e-5)


@every_unit
@pytest.mark.parametrize("sites", [(), (2, 3)])
@pytest.mark.parametrize("batch", [(), (0,), (4, 1)])
def test_any_layer_shape_and_any_batch_shape(unit, sites, batch):
    layer = random_layer(unit, sites, np.random.default_rng(0))
    inputs = np.zeros(batch + layer.shape)
    x = layer.sample_from_inputs(inputs)
    assert x.shape == layer.mode_from_inputs(inputs).shape == inputs.shape
    assert layer.energy(x).shape == layer.cgf(inputs).shape == layer.batch_shape(x) == batch
    assert layer.site_shape == sites
    assert_allclose(layer.cgf(inputs), np.full(batch, layer.cgf()))


@pytest.mark.parametrize("unit", [rbm.Binary, rbm.Spin, rbm.Potts, *CONTINUOUS], ids=name)
def test_huge_inputs_stay_finite_in_float32(unit):
    layer = unit(shape=(2,))
    inputs = np.array([[1e4, -1e4], [-1e15, 1e15]])
    results = [
        layer.cgf(inputs),
        *layer.meanvar_from_inputs(inputs),
        layer.sample_from_inputs(inputs),
    ]
    results += layer.cgf_gradient(inputs).values()
    assert all(np.isfinite(each).all() for each in results)
    assert (layer.var_from_inputs(inputs).numpy() >= 0).all()


def test_potts_mode_with_tied_fields_is_one_colour():
    assert_array_equal(rbm.Potts(shape=(2, 3)).mode_from_inputs(), [[1, 0, 0]] * 2)


def test_potts_with_many_colours_samples_the_only_likely_one():
    theta = np.where(np.arange(300) == 277, 0.0, -1e3)
    assert rbm.onehot_decode(rbm.Potts(theta).sample_from_inputs(seed=0)) == 277


def test_weighted_statistics_match_numpy():
    rng = np.random.default_rng(0)
    layer, x = random_layer(rbm.dReLU, (3,), rng), rng.normal(size=(4, 5, 3))
    weights = rng.uniform(1, 3, (4, 5))
    rows, flat = x.reshape(20, 3), weights.ravel()
    cov = np.cov(rows.T, aweights=flat, ddof=0)
    assert_allclose(layer.batch_mean(x, 1e300 * weights), np.average(rows, 0, flat))
    assert_allclose(layer.batch_cov(x, weights), cov)
    assert_allclose(layer.batch_std(x, weights), np.sqrt(np.diag(cov)))
    assert_allclose(layer.batch_var(x, mean=0.0), np.mean(rows**2, 0))
    up, down = np.maximum(rows, 0), np.minimum(rows, 0)
    slots = [np.average(each, 0, flat) for each in (up, down, up**2, down**2)]
    assert_allclose(layer.moments_from_samples(x, weights), slots)
    pooled = layer.batch_mean_moments(layer.moments_from_inputs(x), weights)
    assert_allclose(layer.total_mean_from_inputs(x, weights), layer.mean_from_moments(pooled))
    assert_allclose(layer.total_var_from_inputs(x, weights), layer.var_from_moments(pooled))


@given(
    st.sampled_from([rbm.Gaussian, *CONTINUOUS[2:]]),
    st.sampled_from(CONTINUOUS[2:5]),
    st.integers(0, 99),
)
def test_conversions_keep_the_energy(source, target, seed):
    layer, x = (
        random_layer(source, (3,), np.random.default_rng(seed)),
        np.c_[-3:3:7j, 1:-2:7j, -1:4:7j],
    )
    converted = target.from_layer(layer)
    assert type(converted) is target
    assert_allclose(oracles.potential(converted, x), oracles.potential(layer, x), atol=1e-12)
    if source is rbm.nsReLU:
        assert_allclose(oracles.values(source.from_layer(converted)), oracles.values(layer))


def test_collect_states_lists_each_state_once():
    for unit in DISCRETE:
        layer = random_layer(unit, (2, 2), np.random.default_rng(0))
        assert_array_equal(layer.collect_states(), oracles.grid(layer)[0])
    with pytest.raises(ValueError, match=r"2\^784 states"):
        rbm.Binary(shape=784).collect_states()


def test_the_dtype_follows_the_parameters():
    assert rbm.Binary(shape=(2,)).dtype == rbm.Binary([0.1, 0.2]).dtype == tf.float32
    assert rbm.Gaussian(theta=np.zeros(2), gamma=0.1).gamma.numpy().tolist() == [0.1, 0.1]
    assert rbm.Spin(tf.zeros(2, tf.float64)).dtype == tf.float64
    for dtype in ("float64", np.float64, np.dtype("float64"), tf.float64):
        assert rbm.ReLU(shape=2, dtype=dtype).dtype == tf.float64


def test_a_copy_has_variables_of_its_own():
    layer = rbm.pReLU(shape=2)
    other = copy.deepcopy(layer)
    other.eta.assign([0.5, 0.5])
    assert layer.eta.numpy().tolist() == [0, 0] and len(other.trainable_variables) == 4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rbm.Binary(784), "shape="),
        (lambda: rbm.Binary((28, 28)), "shape="),
        (lambda: rbm.Binary(gamma=[1.0]), "theta"),
        (lambda: rbm.Binary(shape=(0,)), "`shape`"),
        (lambda: rbm.Binary(shape=2, dtype="float16"), "float32 or float64"),
        (lambda: rbm.Binary([math.nan]), "finite"),
        (lambda: rbm.Gaussian(np.zeros(2), np.ones(3)), r"`gamma`.*\(2,\)"),
        (lambda: rbm.Gaussian([0.0], [0.0]), "nonzero"),
        (lambda: rbm.pReLU(eta=[1.0]), r"inside \(-1, 1\)"),
        (lambda: rbm.nsReLU.from_layer(rbm.Gaussian([0.0], 2.0)), "rescale"),
        (lambda: rbm.dReLU.from_layer(rbm.ReLU(shape=1)), "Gaussian"),
        (lambda: rbm.Potts(shape=(4, 3)).energy(np.zeros((5, 4))), "onehot_encode"),
        (lambda: rbm.Binary(shape=3).cgf(np.zeros(4)), "`inputs`"),
        (lambda: rbm.Binary(shape=1).batch_mean([[0], [1]], [0, 1]), "positive"),
        (lambda: rbm.ReLU(shape=1).mean_from_moments([[1.0]]), "`moments`"),
        (lambda: rbm.onehot_encode([0, 3], 3), "got 3"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_onehot_round_trip():
    encoded = rbm.onehot_encode([list("GAT"), list("CCA")], "ACGT")
    assert encoded.shape == (2, 3, 4)
    assert_array_equal(rbm.onehot_decode(encoded), [[2, 0, 3], [1, 1, 0]])
    assert_array_equal(rbm.onehot_encode(rbm.onehot_decode(encoded), 4), encoded)


class Ternary(rbm.Discrete):
    parameters: ClassVar = {"theta": 0.0, "cost": 0.0}
    values = (-1.0, 0.0, 1.0)
    domain = "-1, 0 or 1"

    def _energies(self, x):
        return self.cost * x * x - self.theta * x

    def _logits(self, inputs):
        return tf.stack([inputs * x - self._energies(x) for x in self.values], -1)

    def _cgfs(self, inputs):
        return tf.reduce_logsumexp(self._logits(inputs), -1)

    def _sample(self, inputs, noise):
        gumbel = -tf.math.log(-tf.math.log(noise.uniform(3)))
        return self.encode(tf.argmax(self._logits(inputs) + gumbel, -1))


def test_a_small_subclass_is_a_whole_unit_type(tmp_path):
    layer, p = Ternary([0.3], [0.5], dtype="float64"), np.exp([-0.8, 0, -0.2])
    p /= p.sum()
    assert_allclose(
        layer.meanvar_from_inputs(), [[p[2] - p[0]], [p[0] + p[2] - (p[2] - p[0]) ** 2]]
    )

    data = np.repeat([[-1, -1, 0], [1, 1, 0], [0, 0, 1]], 20, 0)
    model = rbm.RBM(Ternary(shape=3), Ternary(shape=2))
    rbm.pcd(model, data, iters=1500, steps=3, seed=0)
    assert model.log_likelihood(data).numpy().mean() > -1.8  # Independent units reach -2.83.
    states = model.visible.collect_states().numpy()
    p = np.exp(model.log_likelihood(states)).reshape(3, 3, 3)
    exact = np.mean([np.log(p / p.sum(axis, keepdims=True)) for axis in range(3)], 0)
    assert_allclose(model.log_pseudolikelihood(states, exact=True), exact.ravel(), atol=1e-4)

    rbm.save(model, tmp_path / "m.h5")
    with pytest.raises(ValueError, match="layer_types"):
        rbm.load(tmp_path / "m.h5")
    assert oracles.unchanged(rbm.load(tmp_path / "m.h5", [Ternary]), oracles.values(model))
