import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from tests.rbm import oracles
from tests.rbm.oracles import CONTINUOUS, KINDS, UNITS, name, random_model
from tf_energy import rbm

units, kinds, seeds = st.sampled_from(UNITS), st.sampled_from(KINDS), st.integers(0, 999)
SITES = (2,), (1,)


def some_states(layer, count=6):
    return layer.sample_from_inputs(np.zeros((count, *layer.shape)), seed=0).numpy()


def energy_shift(before, after):
    """Fails unless the energies differ by one constant, which it returns."""
    v, h = some_states(before.visible), some_states(before.hidden)
    shift = oracles.energy_table(after, v, h) - oracles.energy_table(before, v, h)
    assert_allclose(shift, shift[0, 0], atol=1e-9)
    return shift[0, 0]


@given(units, units, kinds, seeds)
def test_conversions_move_the_energy_by_a_constant(visible, hidden, kind, seed):
    model = random_model(visible, hidden, kind, ((2, 1), (2,)), seed)
    before = oracles.values(model)
    gauge = oracles.values(random_model(visible, hidden, KINDS[2], ((2, 1), (2,)), seed + 1))[-4:]
    plain = rbm.unstandardize(model)
    assert type(plain) is rbm.RBM
    assert_allclose(energy_shift(plain, model), model.delta_energy(), atol=1e-9)
    for other, held in [(rbm.center(model, *gauge[:2]), 2), (rbm.standardize(model, *gauge), 4)]:
        energy_shift(model, other)
        assert all(map(np.array_equal, oracles.values(other)[-held:], gauge))
        for got, expected in zip(
            oracles.values(rbm.uncenter(other)), oracles.values(plain), strict=True
        ):
            assert_allclose(got, expected, atol=1e-9)
    assert oracles.unchanged(model, before)


@pytest.mark.parametrize("kind", KINDS, ids=name)
@pytest.mark.parametrize(
    ("visible", "hidden"),
    [(rbm.Potts, rbm.dReLU), (rbm.Spin, rbm.PottsGumbel), (rbm.Potts, rbm.Potts)],
    ids=name,
)
def test_zerosum_keeps_the_law_with_uneven_offsets_and_scales(visible, hidden, kind):
    model = random_model(visible, hidden, kind, ((2,), (2,)))
    before = model.copy()
    assert rbm.zerosum(model) is model
    energy_shift(before, model)
    gradient = rbm.zerosum_gradient(model.free_energy_gradient(some_states(model.visible)), model)
    for variable, step in zip(model.leaves(), gradient.leaves(model), strict=False):
        variable.assign_sub(step)  # A projected step must stay in the gauge.
    plain = rbm.unstandardize(model)
    for layer, axis in [(plain.visible, 1), (plain.hidden, -1)]:
        if isinstance(layer, rbm.Potts):
            assert_allclose(plain.w.numpy().sum(axis), 0, atol=1e-12)
            assert_allclose(layer.theta.numpy().sum(-1), 0, atol=1e-12)


@pytest.mark.parametrize("kind", KINDS, ids=name)
@pytest.mark.parametrize("hidden", [rbm.Binary, *CONTINUOUS], ids=name)
def test_rescaling_keeps_the_law(hidden, kind):
    model = random_model(rbm.Potts, hidden, kind, SITES)
    before, (_, p, log_z) = oracles.values(model), oracles.visible_law(model)
    rbm.rescale_hidden(model, 1.3)
    if hidden in (rbm.Binary, rbm.nsReLU):
        assert oracles.unchanged(rbm.rescale_weights(model), before)
        return
    assert_allclose(oracles.visible_law(model)[2], log_z - np.log(1.3), atol=1e-6)
    assert_allclose(np.linalg.norm(rbm.unstandardize(rbm.rescale_weights(model)).w), 1)
    assert_allclose(oracles.visible_law(model)[1], p, atol=1e-5)
    if kind is rbm.StandardizedRBM:
        assert_allclose(rbm.rescale_hidden_activations(model).scale_h, 1)
        assert_allclose(oracles.visible_law(model)[1], p, atol=1e-5)


def test_a_hidden_unit_without_weights_is_not_rescaled():
    model = rbm.rescale_weights(rbm.HopfieldRBM([0.0, 0.0], [[0.0, 3.0], [0.0, 4.0]]))
    assert_allclose(model.weight_norms(), [0, 1])
    assert_allclose(model.hidden.gamma, [1, 1 / 25], rtol=1e-6)
    layer = rbm.rescale_activations(rbm.Gaussian([3.0], [1.0]), 2)
    assert_allclose(layer.meanvar_from_inputs(), [[1.5], [0.25]])


@given(units, units, st.sampled_from(KINDS[1:]), seeds)
def test_gauges_from_data(visible, hidden, kind, seed):
    model = random_model(visible, hidden, kind, SITES, seed)
    before, v, weights = model.copy(), some_states(model.visible), np.arange(1.0, 7)
    mean_h, var_h = model.total_meanvar_h_from_v(v, weights)
    if kind is rbm.CenteredRBM:
        rbm.center_hidden_from_data(model, v, weights, damping=0.25)
        assert_allclose(model.offset_h, 0.75 * before.offset_h + 0.25 * mean_h)
        rbm.center_from_data(model, v, weights)
    else:
        rbm.standardize_hidden_from_v(model, v, weights, damping=0.25, epsilon=0.1)
        assert_allclose(model.scale_h**2, 0.75 * before.scale_h**2 + 0.25 * (var_h + 0.1))
        rbm.standardize_from_data(model, v, weights)
        spread = model.visible.batch_std(v, weights).numpy()
        assert_allclose(model.scale_v, np.where(spread > 1e-9, spread, 1))
        assert_allclose(model.scale_h, np.sqrt(var_h))
    assert_allclose(model.offset_v, np.average(v, 0, weights), atol=1e-12)
    assert_allclose(model.offset_h, mean_h)
    energy_shift(before, model)


def test_statistics_from_many_blocks_of_a_dataset_are_those_of_the_array(monkeypatch):
    model = random_model(rbm.Gaussian, rbm.ReLU, rbm.StandardizedRBM)
    v, weights = some_states(model.visible, 50), np.arange(1.0, 51)
    expected = oracles.values(rbm.standardize_from_data(model.copy(), v, weights))
    monkeypatch.setattr(rbm.arrays, "BLOCK_ENTRIES", 96)
    monkeypatch.setattr(rbm.data, "WINDOW_ROWS", 20)
    rbm.standardize_from_data(model, tf.data.Dataset.from_tensor_slices((v, weights)).batch(7))
    for got, wanted in zip(oracles.values(model), expected, strict=True):
        assert_allclose(got, wanted)


def test_bad_gauges_change_nothing():
    model = random_model(rbm.Binary, rbm.Gaussian, rbm.StandardizedRBM)
    before = oracles.values(model)
    for call, message in [
        (lambda: rbm.restandardize(model, 1.0, 1.0, 2.0, 0.0), "`scale_h`.*positive"),
        (lambda: rbm.recenter(model, 1.0, np.ones(5)), "`offset_h`"),
        (lambda: rbm.rescale_hidden(model, -1), "positive"),
        (lambda: rbm.center_visible_from_data(model, np.ones((2, 3))), "CenteredRBM"),
        (lambda: rbm.standardize_visible_from_data(model, np.full((2, 3), 2)), "0 or 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert oracles.unchanged(model, before)


@pytest.mark.parametrize("unit", UNITS, ids=name)
@pytest.mark.parametrize("kind", KINDS, ids=name)
def test_initialize_matches_the_data(unit, kind):
    model = random_model(unit, rbm.xReLU, kind, ((20,), (50,)))
    v, weights = some_states(model.visible, 300), np.linspace(1, 3, 300)
    assert rbm.initialize(model, v, weights, seed=0) is model
    plain = rbm.unstandardize(model)
    assert_allclose(plain.visible.mean_from_inputs(), np.average(v, 0, weights), atol=1e-5)
    assert_allclose(plain.hidden.gamma, 1)
    assert 0.06 < np.sqrt(np.mean(np.square(plain.inputs_h_from_v(v)))) < 0.12
    if kind is not rbm.RBM:
        assert_allclose(model.offset_h, model.total_mean_h_from_v(v, weights))
    assert oracles.unchanged(
        rbm.initialize(model.copy(), v, weights, seed=0), oracles.values(model)
    )


def test_initialize_without_data_and_weights_alone():
    model = rbm.initialize(random_model(rbm.Spin, rbm.Gaussian, sites=((100,), (100,))), seed=0)
    assert not model.visible.theta.numpy().any()
    assert_allclose(model.w.numpy().std(), 0.01, rtol=0.03)
    assert_allclose(rbm.initialize_w(model, scale=1, seed=1).w.numpy().std(), 0.1, rtol=0.03)
