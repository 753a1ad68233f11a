"""No gap, optimizer setting or callback gives a wrong model. This runs on every back end."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import optimize

from tf_energy import lattice
from tf_energy.lattice import layers

X = np.random.default_rng(0).random((512, 2)).astype("float32")
GAPPY = np.where([False, True] & (X[:, :1] > 0.3), np.nan, X)
WAVES = X[:, :1] + 0.4 * np.sin(12 * X[:, :1]) - X[:, 1:]
BACKEND = keras.backend.backend()
numpy = keras.ops.convert_to_numpy


def additive():
    curves = layers.PWLCalibration(np.linspace(0, 1, 5), 2, 0, 1)
    return keras.Sequential([keras.Input((2,)), curves, layers.Linear(2)])


@pytest.mark.skipif(BACKEND == "jax", reason="JAX compiles every step")
def test_a_gap_is_refused_with_the_weights_intact():
    model = additive()
    model.compile("adam", "mse", jit_compile=False)
    before = model.get_weights()
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match="impute_missing"):
        model.fit(GAPPY, X[:, 0], verbose=0)
    keras.tree.map_structure(np.testing.assert_array_equal, model.get_weights(), before)


@pytest.mark.skipif(BACKEND == "torch", reason="PyTorch can always raise")
@pytest.mark.parametrize("kind", ["numbers", "ids"])
def test_under_xla_a_gap_shows_in_the_loss_and_teaches_nothing(kind):
    model, clean = additive(), ~np.isnan(GAPPY[:, 1])
    x = GAPPY
    if kind == "ids":
        model = keras.Sequential([keras.Input((1,)), layers.CategoricalCalibration(3)])
        x = np.where(clean, X[:, 1] // 0.34, 7)[:, None]
    start = model.get_weights()
    model.compile(keras.optimizers.SGD(0.1), "mse", jit_compile=True)
    assert np.isnan(model.train_on_batch(x, X[:, 0]))
    found = model.get_weights()
    model.set_weights(start)
    model.train_on_batch(np.where(clean[:, None], x, 0), X[:, 0], clean.astype("float32"))
    for ours, without, first in zip(found, model.get_weights(), start, strict=True):
        np.testing.assert_allclose(ours, without, atol=1e-6)
        assert not np.array_equal(ours, first)


def test_masked_padding_is_no_gap():
    sets = layers.Aggregation(keras.Sequential([keras.Input((1,)), layers.Lattice([2])]))
    mask = keras.ops.convert_to_tensor([[True, False]])
    found = sets(np.float32([[[0.25], [np.nan]]]), mask=mask, training=True)
    np.testing.assert_allclose(numpy(found), [[0.25]])


def test_averaged_weights_obey_the_rules_wherever_they_are_used_or_saved(tmp_path):
    x = keras.Input((2,))
    unit = {"output_min": 0.1, "output_max": 0.8}
    curve = layers.PWLCalibration(np.linspace(0, 1, 12), monotonicity=1, **unit)
    product = layers.KroneckerFactoredLattice(3, monotonicities=[1, 1], **unit)
    own = keras.layers.Dense(
        1, kernel_constraint=lattice.linear_layer.LinearConstraints(1, normalization_order=2)
    )
    model = keras.Model(x, [curve(x[:, :1]), product(2 * x), own(x)])
    path = tmp_path / "epoch.keras"
    callbacks = [keras.callbacks.SwapEMAWeights(True), keras.callbacks.ModelCheckpoint(path)]
    for chosen in ([], callbacks):
        inner = keras.optimizers.AdamW(0.05, weight_decay=0.5, use_ema=True, ema_momentum=0.8)
        model.compile(inner if chosen else keras.optimizers.LossScaleOptimizer(inner), ["mse"] * 3)
        model.fit(X, [WAVES] * 3, epochs=2, callbacks=chosen, verbose=0)
        found = keras.saving.load_model(path, compile=False) if chosen else model
        for layer in (curve, product):
            assert not lattice.certify(found.get_layer(layer.name)).violations
        kernel = found.get_layer(own.name).kernel.numpy()
        assert kernel.min() >= 0 and np.linalg.norm(kernel) == pytest.approx(1, abs=1e-6)


def test_an_s_shaped_curve_reaches_the_least_loss_of_its_shape():
    keypoints = np.linspace(0, 1, 9) ** 1.3
    curve = layers.PWLCalibration(keypoints, monotonicity=1, convexity=[1] * 4 + [-1] * 4)
    model = keras.Sequential([keras.Input((1,)), curve])
    rate = keras.optimizers.schedules.CosineDecay(0.03, 300)
    model.compile(keras.optimizers.Adam(rate), "mse")
    x = X[:, :1]
    y = np.tanh(8 * x - 3) + 0.3 * np.sin(25 * x)
    for _ in range(300):
        loss = model.train_on_batch(x, y)
    # The shape is a sum, with weights of one sign, of ramps that start or end at the turn.
    turn = keypoints[4]
    ramps = np.c_[np.clip(x, keypoints[:4], turn), np.clip(x, turn, keypoints[5:]), x**0, -(x**0)]
    least = optimize.nnls(ramps, y[:, 0])[1] ** 2 / len(x)
    assert loss == pytest.approx(least, rel=0.01)
    certificate = lattice.certify(model)
    assert certificate.ok and f"concave in its input between {turn:g} and 1" in str(certificate)


@pytest.mark.parametrize("kind", ["fixed", "learned_interior"])
def test_a_curve_goes_on_in_straight_lines_and_its_limits_with_it(kind):
    options = {"monotonicity": 1, "extrapolation": "linear", "input_keypoints_type": kind}
    curve = layers.PWLCalibration([0, 0.25, 1], 2, **options)
    body = layers.Lattice([3, 3], monotonicities=[1, 1], clip_inputs=False)
    model = keras.Sequential([keras.Input((1,)), curve, body])
    curve.kernel.assign([[0, 1], [0.5, 0], [1.5, 0]])
    found = numpy(curve(np.float32([[-1], [0.25], [4]])))
    np.testing.assert_allclose(found, [[-2, 1], [0.5, 1], [8, 1]], rtol=1e-5)
    assert lattice.certify(keras.Sequential([keras.Input((1,)), curve])).ok
    assert not lattice.certify(model).ok  # The first curve leaves the grid.
    curve.kernel.assign([[0, 1], [0, 0], [0, 0]])
    assert lattice.certify(model).ok
    with pytest.raises(ValueError, match=r"extrapolation.*bounds"):
        layers.PWLCalibration([0, 1], output_min=0, **options)
