"""The fused projections and `measure`, against inequalities written out independently."""

import functools
import math

import keras
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy import optimize

from tests.lattice import oracles
from tf_energy.lattice.ops.backend import as_tensor, compiled
from tf_energy.lattice.ops.curve_projections import curve_projection, heights_projection
from tf_energy.lattice.ops.lattice_projections import lattice_projection
from tf_energy.lattice.ops.linear_projections import linear_projection
from tf_energy.lattice.ops.monotone import order_pooling, pool_grid, simplex_threshold
from tf_energy.lattice.ops.products import multiplier, on_diagonals
from tf_energy.lattice.spec.calibrator_rules import CurveRules
from tf_energy.lattice.spec.inequalities import as_matrix
from tf_energy.lattice.spec.lattice_rules import LatticeRules
from tf_energy.lattice.spec.linear_rules import LinearRules

seeds = st.integers(0, 2**32 - 1)
scales = st.sampled_from([1e-3, 1.0, 1e6])
SIZES = [3, 2, 4, 3]
in_float64 = pytest.mark.skipif(
    keras.config.x64_mode() == "off", reason="Keras computes in 32 bits"
)


def on_arrays(function, compiles=True):
    function = compiled(function) if compiles or keras.backend.backend() == "jax" else function
    return lambda values: keras.ops.convert_to_numpy(function(as_tensor(values)))


def random_bounds(random):
    return {k: v for k, v in (("output_min", -0.5), ("output_max", 1.0)) if random.random() < 0.5}


def random_rules(random):
    """Any mixture of rules, allowed or not."""
    rising = (random.random(4) < 0.6) | (np.array(SIZES) < 3)

    def some(first, second, *rest):
        pairs = [(a, b) for a in first for b in second if a != b]
        return [(*pairs[i], *rest) for i in random.permutation(len(pairs))[: random.integers(2)]]

    up, free, every = np.flatnonzero(rising), np.flatnonzero(~rising), range(4)
    return {
        "monotonicities": rising.astype(int).tolist(),
        "unimodalities": (~rising * random.integers(-1, 2, 4)).tolist(),
        "edgeworth_trusts": some(up, every, random.choice([-1, 1])),
        "trapezoid_trusts": some(up, every, random.choice([-1, 1])),
        "monotonic_dominances": some(up, up),
        "range_dominances": some(up, up),
        "joint_monotonicities": some(every, every),
        "joint_unimodalities": [
            (pair, random.choice(["peak", "valley"])) for pair in some(free, free)
        ],
        **random_bounds(random),
    }


@functools.cache
def allowed_lattices():
    random, found = np.random.default_rng(0), []
    for _ in range(60):
        arguments = random_rules(random)
        try:
            rules = LatticeRules.parse("a test", SIZES, **arguments)
        except ValueError:
            continue
        found.append((rules, oracles.lattice_rows(SIZES, **arguments)))
    found.append(
        (
            LatticeRules.parse("a test", SIZES, [1, 0, 1, 0]),
            oracles.lattice_rows(SIZES, monotonicities=[1, 0, 1, 0]),
        )
    )
    assert len(found) > 25
    return found, on_arrays(lattice_projection([r for r, _ in found]))


def assert_feasible(weights, rows, floors):
    weights = weights.astype(float)
    assert (rows @ weights - floors).min(initial=0) >= -1e-6 * np.ptp(weights) - 2e-7 * abs(
        weights
    ).max()


@given(seeds, scales)
def test_any_allowed_mixture_holds_after_any_step_and_then_stays_put(seed, scale):
    lattices, project = allowed_lattices()
    kernel = project(
        np.random.default_rng(seed)
        .normal(0, scale, (math.prod(SIZES), len(lattices)))
        .astype("float32")
    )
    for column, again, (rules, system) in zip(kernel.T, project(kernel).T, lattices, strict=True):
        assert_feasible(column, *system)
        assert all(measurement.holds for measurement in rules.measure(column))
        np.testing.assert_allclose(again, column, atol=1e-5 * abs(column).max())


@given(seeds)
def test_measure_finds_the_worst_violation(seed):
    kernel = np.random.default_rng(seed).normal(size=math.prod(SIZES))
    for rules, (rows, floors) in allowed_lattices()[0]:
        worst = max(measurement.violation for measurement in rules.measure(kernel))
        assert worst == pytest.approx((floors - rows @ kernel).max())


@functools.cache
def curves():
    random, found = np.random.default_rng(0), []
    for _ in range(60):
        arguments = {
            "monotonicity": int(random.integers(-1, 2)),
            "convexity": int(random.integers(-1, 2)),
            **random_bounds(random),
        }
        for end in ("min", "max"):
            arguments[f"clamp_{end}"] = bool(
                arguments["monotonicity"] and f"output_{end}" in arguments and random.integers(2)
            )
        keypoints = np.cumsum(np.exp(random.normal(0, 3, random.integers(2, 10))))
        if len(found) % 4 == 3:
            arguments["convexity"] = np.sort(random.integers(-1, 2, len(keypoints) - 1)).tolist()
        found.append(
            (
                CurveRules.parse("a test", keypoints, **arguments),
                oracles.curve_rows(keypoints, **arguments),
            )
        )
    return found, on_arrays(curve_projection([r for r, _ in found]))


@given(seeds, scales)
def test_curves_of_different_lengths_hold_and_stay_padded(seed, scale):
    found, project = curves()
    random = np.random.default_rng(seed)
    outputs = [
        np.pad(random.normal(0, scale, len(r.keypoints)), (0, 10 - len(r.keypoints)), "edge")
        for r, _ in found
    ]
    for column, (rules, system) in zip(
        project(np.array(outputs, "float32").T).T, found, strict=True
    ):
        length = len(rules.keypoints)
        assert_feasible(column[:length], *system)
        assert (column[length:] == column[length - 1]).all()
        assert all(measurement.holds for measurement in rules.measure(column))


@given(seeds, scales)
def test_heights_hold(seed, scale):
    random = np.random.default_rng(seed)
    rules, system = curves()[0][random.integers(60)]
    heights = random.normal(0, scale, (len(rules.keypoints), 3)).astype("float32")
    for column in on_arrays(heights_projection(rules, effort=1), False)(heights).T:
        assert_feasible(np.cumsum(column, dtype=float), *system)


def assert_nearest(found, given, rows, floors):
    assert_feasible(found, rows, floors)
    least = oracles.least_loss(np.eye(len(given)), given, rows, floors)
    assert np.mean((found - given) ** 2) == pytest.approx(least, rel=1e-4, abs=1e-12)


@in_float64
@given(seeds, st.sampled_from([2, 7, 150]))
def test_monotone_heights_go_to_the_nearest_feasible_ones(seed, length):
    random = np.random.default_rng(seed)
    arguments = {"monotonicity": int(random.choice([-1, 1])), **random_bounds(random)}
    for end in ("min", "max"):
        arguments[f"clamp_{end}"] = f"output_{end}" in arguments and bool(random.integers(2))
    heights, keypoints = random.normal(0, 1, (length, 1)), np.arange(length)
    project = heights_projection(CurveRules.parse("a test", keypoints, **arguments))
    rows, floors = oracles.curve_rows(keypoints, **arguments)
    found = on_arrays(project, False)(heights)
    assert_nearest(found[:, 0], heights[:, 0], rows @ np.tri(length), floors)


@in_float64
@given(seeds)
def test_ranked_averages_go_to_the_nearest_feasible_ones(seed):
    signs = np.array([1, 1, 1, -1])
    rules = LinearRules.parse("a test", 4, signs.tolist(), [(0, 1), (1, 2)], normalization_order=1)
    weights = np.random.default_rng(seed).normal(0, 0.5, (4, 1))
    rows = np.r_[[[1, -1, 0, 0], [0, 1, -1, 0]], np.diag(signs), [signs, -signs]]
    found = on_arrays(linear_projection(rules, effort=30), False)(weights)
    assert_nearest(found[:, 0], weights[:, 0], rows, np.r_[np.zeros(6), 1, -1])


@in_float64
@given(seeds)
def test_a_small_partial_order_is_pooled_to_the_nearest_values(seed):
    random = np.random.default_rng(seed)
    ranks = np.sort([random.choice(6, 2, replace=False) for _ in range(random.integers(1, 8))])
    pairs, values = random.permutation(8)[ranks], random.normal(size=(8, 1))
    found = on_arrays(order_pooling(pairs), False)(values)[:, 0]
    assert (found[pairs[:, 0]] <= found[pairs[:, 1]]).all()
    rows = np.eye(8)[pairs[:, 1]] - np.eye(8)[pairs[:, 0]]
    assert_nearest(found, values[:, 0], rows, np.zeros(len(rows)))


def test_slices_along_free_inputs_go_near_the_nearest_feasible_kernel():
    arguments = {"monotonicities": [0, 0, 1, 0], "edgeworth_trusts": [(2, 0, 1)], "output_max": 1}
    kernel = np.random.default_rng(0).normal(size=(math.prod(SIZES), 2)).astype("float32")
    project = on_arrays(lattice_projection([LatticeRules.parse("a test", SIZES, **arguments)]))
    system = oracles.lattice_rows(SIZES, **arguments)
    for found, column in zip(project(kernel).T, kernel.T, strict=True):
        assert_feasible(found, *system)
        least = oracles.least_loss(np.eye(len(column)), column, *system)
        assert np.mean((found - column) ** 2) == pytest.approx(least, rel=0.02)


@in_float64
def test_products_by_diagonals_and_by_columns_are_those_of_the_matrices():
    random, sizes = np.random.default_rng(0), [6, 6, 5, 6]
    rules = LatticeRules.parse(
        "a test", sizes, [1, 1, 1, 0], [0, 0, 0, 1], [(0, 2, 1)], [(1, 3, -1)], [(0, 1)], [(0, 2)]
    )
    plain, _ = as_matrix(rules.inequalities(), math.prod(sizes))
    moves = on_diagonals(plain)
    assert moves.shape[0] > moves.shape[1] and moves.sum(axis=1).max() == 1
    for matrices in ([moves @ plain], [(moves @ plain).T], [plain, -plain[:99]], [plain[:9]]):
        x = random.normal(size=(matrices[0].shape[1], 2))
        found = on_arrays(multiplier(matrices), False)(x)
        for column, matrix in enumerate((matrices * 2)[:2]):
            expected = matrix @ x[:, column]
            np.testing.assert_allclose(found[: len(expected), column], expected, atol=1e-12)


@in_float64
@given(seeds, scales, st.sampled_from([None, 1, 2, np.inf]))
def test_linear_weights_hold(seed, scale, order):
    ranked = LinearRules.parse(
        "a test", 5, [1, 1, -1, -1, 1], [(0, 1), (4, 0)], [(2, 3)], 0, [1, 1, 1e-3, 1e3, 1], order
    )
    loose = LinearRules.parse("a test", 5, [0, 0, 0, 0, -1], normalization_order=order)
    weights = np.random.default_rng(seed).normal(0, scale, (5, 2))
    w = on_arrays(linear_projection(ranked, effort=1), False)(weights)[:, 0]
    other = on_arrays(linear_projection(loose, effort=1), False)(weights)[:, 1]
    assert w[4] >= w[0] >= w[1] >= 0 >= other[4]
    assert -w[2] * 1e-3 >= -w[3] * 1e3 * (1 - 1e-12) >= 0
    if order:
        np.testing.assert_allclose(np.linalg.norm([w, other], order, axis=1), 1)


@in_float64
@given(seeds, st.sampled_from([1, 20, 33, 70, 129, 300]), st.integers(0, 1))
def test_the_simplex_threshold_leaves_the_total(seed, rows, unlimited):
    random = np.random.default_rng(seed)
    values, total = random.normal(size=(rows, 2)).round(1), random.uniform(-unlimited, 3)
    found = keras.ops.convert_to_numpy(simplex_threshold(as_tensor(values), total, unlimited))
    left = np.maximum(values - found, 0).sum(axis=0) - unlimited * found
    np.testing.assert_allclose(left, total, atol=1e-6)


@in_float64
@given(seeds, st.integers(2, 50))
def test_pooling_a_line_is_isotonic_regression(seed, size):
    values = np.random.default_rng(seed).normal(size=(size, 1))
    pooled = pool_grid(as_tensor(values), [size], np.ones((1, 1), bool))
    np.testing.assert_allclose(
        pooled[:, 0], optimize.isotonic_regression(values[:, 0]).x, atol=1e-12
    )


@given(seeds, st.lists(st.sampled_from([2, 3, 5, 9]), min_size=1, max_size=3))
def test_one_pass_of_pooling_orders_a_grid_exactly(seed, sizes):
    random = np.random.default_rng(seed)
    kernel = random.normal(size=(math.prod(sizes), 2)).astype("float32")
    increasing = random.random((len(sizes), 2)) < 0.7
    assume(increasing.any())
    pooled = keras.ops.convert_to_numpy(pool_grid(as_tensor(kernel), sizes, increasing))
    for axis, unit in np.argwhere(increasing):
        assert np.diff(pooled[:, unit].reshape(sizes), axis=axis).min() >= 0
    np.testing.assert_allclose(pooled.mean(axis=0), kernel.mean(axis=0), atol=1e-6)
