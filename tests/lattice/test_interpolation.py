import math

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from tests.lattice import oracles
from tf_energy.lattice.ops.interpolation import INTERPOLATIONS
from tf_energy.lattice.ops.monotone import envelope_mean

shapes = st.lists(st.integers(2, 4), min_size=1, max_size=4)
seeds = st.integers(0, 2**32 - 1)


def draw(sizes, seed):
    random = np.random.default_rng(seed)
    kernel = random.normal(size=(math.prod(sizes), 2))
    return kernel, np.array([random.uniform(0, size - 1, (2, 6)) for size in sizes])


@pytest.mark.parametrize("method", INTERPOLATIONS)
@given(shapes, seeds)
def test_values_match_the_oracle_inside_cells_and_on_their_faces(method, sizes, seed):
    kernel, point = draw(sizes, seed)
    point[..., :3] = np.round(2 * point[..., :3]) / 2
    outputs = INTERPOLATIONS[method](tf.constant(kernel), tf.unstack(point), sizes)
    for unit in range(2):
        expected = getattr(oracles, method)(kernel[:, unit].reshape(sizes), point[:, unit].T)
        np.testing.assert_allclose(outputs[unit], expected, atol=1e-12)


@pytest.mark.parametrize("method", INTERPOLATIONS)
@given(shapes, seeds)
def test_gradients_match_finite_differences(method, sizes, seed):
    arguments = [tf.constant(value) for value in draw(sizes, seed)]

    def loss(kernel, point):
        return tf.reduce_sum(tf.sin(INTERPOLATIONS[method](kernel, tf.unstack(point), sizes)))

    with tf.GradientTape() as tape:
        tape.watch(arguments)
        value = loss(*arguments)
    steps = [1e-8 * change for change in draw(sizes, seed + 1)]
    slope = sum(
        np.sum(tf.convert_to_tensor(gradient) * step)
        for gradient, step in zip(tape.gradient(value, arguments), steps, strict=True)
    )
    moved = loss(*(a + step for a, step in zip(arguments, steps, strict=True)))
    assert slope == pytest.approx(float(moved - value), rel=1e-4, abs=1e-13)


@given(st.integers(2, 70), seeds)
def test_the_envelope_is_exactly_monotone_and_leaves_monotone_curves_alone(size, seed):
    values = draw([size], seed)[0].astype("float32")
    projected = envelope_mean(tf.constant(values)).numpy()
    above, below = np.maximum.accumulate(values), np.minimum.accumulate(values[::-1])[::-1]
    np.testing.assert_array_equal(projected, (above + below) / 2)
    assert np.diff(projected, axis=0).min() >= 0
    assert values.min() <= projected.min() and projected.max() <= values.max()
    np.testing.assert_array_equal(envelope_mean(tf.constant(projected)), projected)
