"""Premade models reach a quadratic programme's optimum, where what they can express is convex."""

import keras
import numpy as np
import pytest
from scipy import linalg

from tests.lattice import oracles
from tf_energy.lattice import certify, configs, premade
from tf_energy.lattice.configs import DominanceConfig, FeatureConfig, TrustConfig

KEYPOINTS = np.linspace(0, 1, 8) ** 1.5
U = np.random.default_rng(0).random((400, 3))
NOISE = np.random.default_rng(1).normal(0, 0.05, 400)


def hats(x):
    return np.transpose([np.interp(x, KEYPOINTS, one) for one in np.eye(len(KEYPOINTS))])


def curve(name, **rules):
    own = {"monotonicity": rules.get("monotonicity", 0)}
    own["pwl_calibration_convexity"] = rules.get("convexity", 0)
    return FeatureConfig(name, pwl_calibration_input_keypoints=KEYPOINTS, **own)


def additive(**rules):
    """Two curves. The second starts at 0, since the first takes up any constant."""
    y = 3 * (U[:, 0] - 0.35) ** 2 + 0.2 * np.sin(14 * U[:, 0]) + 0.3 * np.sin(7 * U[:, 1]) + NOISE
    y += U[:, 1] ** 2
    config = configs.CalibratedLinearConfig([curve(name, **rules) for name in "ab"])
    rows, floors = oracles.curve_rows(KEYPOINTS, **rules)
    system = linalg.block_diag(rows, rows[:, 1:]), np.r_[floors, floors]
    design = np.c_[hats(U[:, 0]), hats(U[:, 1])[:, 1:]]
    return premade.CalibratedLinear(config), U[:, :2], y, design, system


def bounded(**rules):
    """One curve, in a weighted average of one term."""
    y = 5 * (U[:, 0] - 0.35) ** 2 - 0.2 + 0.2 * np.sin(14 * U[:, 0]) + NOISE
    unit = {"output_min": 0.0, "output_max": 1.0}
    model = premade.CalibratedLinear(configs.CalibratedLinearConfig([curve("a", **rules)], **unit))
    return model, U[:, :1], y, hats(U[:, 0]), oracles.curve_rows(KEYPOINTS, **rules, **unit)


def categories():
    ids = (4 * U[:, :1] ** 2).astype(int)
    feature = FeatureConfig("a", num_buckets=4, monotonicity=[(0, 1), (1, 2)])
    model = premade.CalibratedLinear(configs.CalibratedLinearConfig([feature]))
    y = np.array([0.5, 0.9, 0.1, 1])[ids[:, 0]] + NOISE
    order = np.array([[-1.0, 1, 0, 0], [0, -1, 1, 0]])
    return model, ids, y, np.eye(4)[ids[:, 0]], (order, np.zeros(2))


def straight(name, **options):
    """A feature whose calibrator is a fixed line."""
    return FeatureConfig(
        name,
        monotonicity=1,
        pwl_calibration_input_keypoints=[0, 1],
        pwl_calibration_clamp_min=True,
        pwl_calibration_clamp_max=True,
        **options,
    )


def grid(size, own, **rules):
    sizes, u = [size] * 2, U[:, :2] ** 2
    y = 0.5 * np.sin(5 * u[:, 0]) + 0.6 * u[:, 0] + u[:, 1] * (1.2 - 1.5 * u[:, 0]) + NOISE
    features = [straight(name, lattice_size=size, **own.get(name, {})) for name in "ab"]
    design = np.transpose(
        [oracles.hypercube(one.reshape(sizes), u * (size - 1)) for one in np.eye(size**2)]
    )
    system = oracles.lattice_rows(sizes, monotonicities=[1, 1], **rules)
    return (
        premade.CalibratedLattice(configs.CalibratedLatticeConfig(features)),
        u,
        y,
        design,
        system,
    )


def average():
    features = [straight("a"), straight("b", dominates=[DominanceConfig("a")]), straight("c")]
    config = configs.CalibratedLinearConfig(features, output_min=0.0, output_max=1.0)
    u = U ** [1, 4, 0.5]
    system = np.r_[[[-1, 1, 0]], np.eye(3), [[1] * 3, [-1] * 3]], np.r_[np.zeros(4), 1, -1]
    return premade.CalibratedLinear(config), u, u @ [0.7, 0.2, 0.3] + NOISE, u, system


PROBLEMS = {
    "monotone curves": lambda: additive(monotonicity=1),
    "convex curves": lambda: additive(convexity=1),
    "monotone convex curves": lambda: additive(monotonicity=1, convexity=1),
    "bounded monotone curve": lambda: bounded(monotonicity=1),
    "bounded convex curve": lambda: bounded(convexity=1),
    "categories": categories,
    "weighted average": average,
    "monotone lattice": lambda: grid(4, {}),
    "trust": lambda: grid(
        3, {"b": {"reflects_trust_in": [TrustConfig("a")]}}, edgeworth_trusts=[(0, 1, 1)]
    ),
    "dominance": lambda: grid(
        2, {"a": {"dominates": [DominanceConfig("b")]}}, monotonic_dominances=[(0, 1)]
    ),
}


@pytest.mark.parametrize("name", PROBLEMS)
def test_adam_reaches_the_optimum(name):
    model, x, y, design, system = PROBLEMS[name]()
    steps = 800
    model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.05, steps)), "mse")
    model.fit(x, y, batch_size=len(y), steps_per_epoch=steps, verbose=0)
    assert certify(model).ok
    best = oracles.least_loss(design, y, *system)
    assert best > 1.05 * np.mean((design @ np.linalg.lstsq(design, y)[0] - y) ** 2)
    assert np.mean((model(x)[:, 0] - y) ** 2) < 1.01 * best
