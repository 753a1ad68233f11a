"""Rules hold after every step, and training reaches a quadratic programme's optimum."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.lattice import oracles
from tf_energy import lattice
from tf_energy.lattice import layers

UNIT = {"output_min": 0.0, "output_max": 1.0}
EVERY_RULE = {
    "monotonicities": [1, 1, 1, 0],
    "unimodalities": [0, 0, 0, 1],
    "edgeworth_trusts": [(0, 2, 1)],
    "trapezoid_trusts": [(1, 3, -1)],
    "monotonic_dominances": [(0, 1)],
    "range_dominances": [(0, 2)],
}
LATTICES = {
    "monotone": ([5, 4], {"monotonicities": [1, 1], **UNIT}),
    "tied vertices": ([3, 3], {"monotonicities": [1, 1], "trapezoid_trusts": [(0, 1, 1)]}),
    "joint": (
        [4, 3, 2],
        {"joint_unimodalities": [((0, 1), "valley")], "joint_monotonicities": [(0, 2)]},
    ),
    "every rule": ([3, 2, 2, 3], {**EVERY_RULE, **UNIT}),
}
EVEN = np.linspace(0, 1, 8)
CURVES = {
    "bounded": (EVEN, UNIT),
    "clamped": (EVEN, {"monotonicity": 1, "clamp_min": True, **UNIT}),
    "convex": (EVEN**1.5, {"convexity": 1, **UNIT}),
}


def problem(name):
    """A layer, inputs, labels that fight its rules, its design matrix and its inequalities."""
    random = np.random.default_rng(0)
    u = random.random((400, 4))
    y = (
        0.5 * np.sin(5 * u[:, 0])
        + 0.6 * u[:, 0]
        + u[:, 1] * (1.2 - 1.5 * u[:, 0])
        + random.normal(0, 0.05, 400)
    )
    if name in LATTICES:
        sizes, rules = LATTICES[name]
        x = u[:, : len(sizes)] * (np.array(sizes) - 1)
        design = np.transpose(
            [oracles.hypercube(one.reshape(sizes), x) for one in np.eye(np.prod(sizes))]
        )
        return layers.Lattice(sizes, **rules), x, y, design, oracles.lattice_rows(sizes, **rules)
    if name in CURVES:
        keypoints, rules = CURVES[name]
        y = (
            5 * (u[:, 0] - 0.35) ** 2
            - 0.2
            + 0.2 * np.sin(14 * u[:, 0])
            + random.normal(0, 0.05, 400)
        )
        design = np.transpose(
            [np.interp(u[:, 0], keypoints, one) for one in np.eye(len(keypoints))]
        )
        rows, floors = oracles.curve_rows(keypoints, **rules)
        sums = np.tri(len(keypoints))
        return (
            layers.PWLCalibration(keypoints, **rules),
            u[:, :1],
            y,
            design @ sums,
            (rows @ sums, floors),
        )
    order = np.array([[-1.0, 1, 0, 0], [0, -1, 1, 0]])
    if name == "categories":
        ids = (4 * u[:, :1] ** 2).astype(int)
        layer = layers.CategoricalCalibration(4, monotonicities=[(0, 1), (1, 2)])
        return layer, ids, y, np.eye(4)[ids[:, 0]], (order, np.zeros(2))
    layer = layers.Linear(
        4, 1, "increasing", [(1, 0), (2, 1)], use_bias=False, normalization_order=1
    )
    system = np.r_[order, np.eye(4), [[1] * 4, [-1] * 4]], np.r_[np.zeros(6), 1, -1]
    return layer, u - 0.5, y - y.mean(), u - 0.5, system


def train(layer, optimizer, x, y, steps):
    """Takes full-batch steps, and returns the kernel before them and after each."""
    x, y = tf.constant(x, tf.float32), tf.constant(y[:, None], tf.float32)
    layer(x)
    optimizer.build(layer.trainable_weights)

    @tf.function(jit_compile=True, autograph=False)
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(layer(x, training=True) - y)) + sum(layer.losses)
        optimizer.apply(tape.gradient(loss, layer.trainable_weights), layer.trainable_weights)
        return tf.convert_to_tensor(layer.kernel)

    return np.array([layer.kernel.numpy(), *(step() for _ in range(steps))], float)[..., 0]


@pytest.mark.parametrize("method", ["sgd", "adam"])
@pytest.mark.parametrize("name", [*LATTICES, *CURVES, "categories", "weighted average"])
def test_training_stays_feasible_and_reaches_the_optimum(name, method):
    keras.utils.set_random_seed(0)
    layer, x, y, design, (rows, floors) = problem(name)
    steps, curvature = 800, 2 * np.linalg.norm(design, 2) ** 2 / len(y)
    rate = keras.optimizers.schedules.CosineDecay(
        0.05 if method == "adam" else 0.5 / curvature, steps
    )
    optimizer = keras.optimizers.Adam(rate) if method == "adam" else keras.optimizers.SGD(rate, 0.8)
    kernels = train(layer, optimizer, x, y, steps)
    assert (kernels @ rows.T - floors).min() > -1e-6
    best = oracles.least_loss(design, y, rows, floors)
    assert best > 1.05 * np.mean((design @ np.linalg.lstsq(design, y)[0] - y) ** 2)
    assert np.mean((design @ kernels[-1] - y) ** 2) < 1.01 * best


@pytest.mark.parametrize("rules", [UNIT, {"convexity": 1}, {"monotonicity": 1, **UNIT}])
def test_adam_reaches_the_optimum_of_a_long_penalized_curve(rules):
    random, keypoints, l2 = np.random.default_rng(0), np.linspace(0, 1, 40), 0.05
    x = random.random(1000)
    y = 1.4 * x - 0.1 + 0.4 * np.sin(14 * x) + random.normal(0, 0.05, 1000)
    layer = layers.PWLCalibration(keypoints, kernel_regularizer=("hessian", 0, l2), **rules)
    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.05, 800))
    outputs = np.cumsum(train(layer, optimizer, x[:, None], y, 800)[-1])
    # The penalty is further rows of the least-squares problem.
    hats = np.transpose([np.interp(x, keypoints, one) for one in np.eye(40)])
    design = np.r_[hats, np.sqrt(l2 * len(x)) * np.diff(np.eye(40), 2, axis=0)]
    y = np.r_[y, np.zeros(38)]
    best = oracles.least_loss(design, y, *oracles.curve_rows(keypoints, **rules))
    assert np.mean((design @ outputs - y) ** 2) < 1.01 * best


def test_long_steps_come_near_the_optimum_under_a_joint_unimodality():
    keras.utils.set_random_seed(0)
    rules = {"joint_unimodalities": [((0, 1), "valley")], "output_min": 0.0, "output_max": 3.0}
    x = np.random.default_rng(0).uniform(0, 6, (400, 2))
    y = 1.5 + 1.5 * np.cos(1.8 * np.linalg.norm(x - 3, axis=1))
    design = np.transpose([oracles.hypercube(one.reshape(7, 7), x) for one in np.eye(49)])
    kernels = train(layers.Lattice([7, 7], **rules), keras.optimizers.Adagrad(8.0), x, y, 25)
    best = oracles.least_loss(design, y, *oracles.lattice_rows([7, 7], **rules))
    assert np.mean((design @ kernels[-1] - y) ** 2) < 1.04 * best  # Bouncing leaves 7%.


@pytest.mark.parametrize(
    ("rules", "excess"),
    [({"convexity": 1, "output_max": 0.0}, 1.02), ({"output_min": -0.2, "output_max": 0.0}, 1.04)],
)
def test_long_steps_reach_the_optimum_of_a_bounded_curve(rules, excess):
    x, keypoints = np.random.default_rng(0).uniform(-1, 1, 100), np.linspace(-1, 1, 21)
    y = x**2 - 0.5 + 0.1 * np.sin(25 * x)
    hats = np.transpose([np.interp(x, keypoints, one) for one in np.eye(21)])
    layer = layers.PWLCalibration(keypoints, **rules)
    outputs = np.cumsum(train(layer, keras.optimizers.Adagrad(0.5), x[:, None], y, 150)[-1])
    best = oracles.least_loss(hats, y, *oracles.curve_rows(keypoints, **rules))
    assert np.mean((hats @ outputs - y) ** 2) < excess * best


def test_adam_reaches_the_optimum_of_a_kronecker_lattice_of_one_input():
    keras.utils.set_random_seed(0)
    _, x, y, _, _ = problem("monotone")
    x, rules = x[:, :1], {"monotonicities": [1], "output_min": 0.0}
    design = np.transpose([oracles.hypercube(one, x) for one in np.eye(5)])
    layer = layers.KroneckerFactoredLattice(5, num_terms=1, **rules)
    train(
        layer, keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.05, 400)), x, y, 400
    )
    best = oracles.least_loss(design, y, *oracles.lattice_rows([5], **rules))
    assert np.mean((layer(x)[:, 0] - y) ** 2) < 1.002 * best


def test_a_large_lattice_with_every_rule_holds_after_each_large_step_and_still_learns():
    sizes, u = [6, 6, 5, 7], np.random.default_rng(0).random((512, 4))
    y = np.sin(6 * u[:, 0]) + 2 * u[:, 0] + u[:, 1] * (1 - u[:, 2]) - (u[:, 3] - 0.5) ** 2
    layer, x = layers.Lattice(sizes, **EVERY_RULE), u * (np.array(sizes) - 1)
    kernels = train(layer, keras.optimizers.Adam(0.1), x, y, 40)
    rows, _ = oracles.lattice_rows(sizes, **EVERY_RULE)
    assert ((kernels @ rows.T).min(axis=1) > -1e-6 * np.ptp(kernels, axis=1)).all()
    assert np.mean((layer(x)[:, 0] - y) ** 2) < 0.9 * y.var()


@pytest.mark.parametrize("bounds", [{}, {"output_min": 0.0}, {"output_max": 1.0}, UNIT])
@pytest.mark.parametrize("monotonicities", [None, [1, 0, 1]])
def test_kronecker_lattices_hold_under_hostile_labels(bounds, monotonicities):
    keras.utils.set_random_seed(0)
    x = np.random.default_rng(0).uniform(0, 2, (64, 3))
    layer = layers.KroneckerFactoredLattice(3, monotonicities=monotonicities, **bounds)
    train(layer, keras.optimizers.Adam(0.3), x, 4 * np.sin(3 * x[:, 0]) * (x[:, 2] - 1), 30)
    grid = layer(np.indices([3] * 3).reshape(3, -1).T).numpy().reshape(3, 3, 3)
    assert bounds.get("output_min", -np.inf) - 1e-6 <= grid.min()
    assert grid.max() <= bounds.get("output_max", np.inf) + 1e-6
    for axis in np.flatnonzero(monotonicities or []):
        assert np.diff(grid, axis=axis).min() >= -1e-6
    np.testing.assert_allclose(layer.vertex_grid()[..., 0], grid, atol=1e-5)
    assert lattice.certify(layer).ok


def test_fit_keeps_the_rules_at_an_absurd_learning_rate():
    keras.utils.set_random_seed(0)
    curves = [layers.PWLCalibration(EVEN, monotonicity=-1, convexity=1, **UNIT) for _ in range(2)]
    body = layers.Lattice([2, 2], monotonicities=[1, 1], edgeworth_trusts=[(0, 1, 1)], **UNIT)
    model = keras.Sequential([keras.Input((2,)), layers.ParallelCombination(curves), body])
    model.compile(keras.optimizers.RMSprop(1e4), "mse")
    verdicts = []
    watch = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: verdicts.append(lattice.certify(model).ok)
    )
    x = np.random.default_rng(0).random((64, 2))
    model.fit(x, x.sum(axis=1), batch_size=8, callbacks=[watch], verbose=0)
    assert verdicts == [True] * 8
