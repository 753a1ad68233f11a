"""In training, layers give their plain outputs and gradients, and leave out rows with no label."""

import numpy as np
import pytest
import tensorflow as tf

from tf_energy.lattice import layers

LAYERS = {
    "lattice": lambda: layers.Lattice([3, 2], units=2),
    "simplex": lambda: layers.Lattice([3, 3], interpolation="simplex"),
    "curves": lambda: layers.PWLCalibration([0, 0.5, 1], 2),
    "moving curves": lambda: layers.PWLCalibration(
        [0, 0.5, 1], 2, input_keypoints_type="learned_interior"
    ),
    "columns": lambda: layers.ParallelCombination(
        [layers.PWLCalibration([0, 0.5, 1]), layers.CategoricalCalibration(2)]
    ),
    "sum": lambda: layers.Linear(2),
    "product": lambda: layers.KroneckerFactoredLattice(3),
    "ensemble": lambda: layers.RTL(2, 2),
    "steps": lambda: layers.CDF(3, 2, input_scaling_type="learned_shared"),
}
X = np.random.default_rng(0).random((7, 2)).astype("float32")


def results(layer, x, labels, training):
    with tf.GradientTape() as tape:
        tape.watch(x)
        outputs = layer(x, training=training)
        loss = tf.reduce_sum(tf.square(outputs - labels))
    return [outputs, *tape.gradient(loss, [x, *layer.trainable_weights])]


@pytest.mark.parametrize("name", LAYERS)
def test_rows_with_no_label_are_left_out_and_the_rest_are_as_without_training(name):
    layer, labels = LAYERS[name](), np.ones((7, 1), "float32")
    outputs, to_inputs, *to_weights = results(layer, tf.constant(X[2:]), labels[2:], False)
    labels[:2] = np.nan
    step = tf.function(
        lambda x: results(layer, x, labels, True), [tf.TensorSpec([None, 2])], autograph=False
    )
    found = step(X)
    expected = [outputs, np.r_[np.zeros((2, 2)), to_inputs], *to_weights]
    for ours, plain in zip([found[0][2:], *found[1:]], expected, strict=True):
        np.testing.assert_allclose(ours, plain, atol=1e-5)
    with pytest.raises(tf.errors.InvalidArgumentError, match="in training"):
        step(np.where([False, True], np.nan, X).astype("float32"))


@pytest.mark.parametrize("method", ["hypercube", "simplex"])
def test_a_penalty_on_slopes_has_the_same_gradient_in_training(method):
    layer, x = (
        layers.Lattice([3, 2], interpolation=method, kernel_initializer="random_normal"),
        tf.constant(X),
    )
    found = []
    for training in (False, True):
        with tf.GradientTape() as outer:
            penalty = tf.reduce_sum(results(layer, x, 1.0, training)[1] ** 2)
        found.append(outer.gradient(penalty, layer.kernel))
    assert np.abs(found[0]).max() > 0.1
    np.testing.assert_allclose(*found, atol=1e-5)


def test_batches_of_many_sizes_share_a_few_shapes():
    shapes, evaluate = [], layers.Linear(1)._evaluate

    def double(x, weight):
        shapes.append(x.shape[0])
        return x * weight

    for rows in range(40):
        outputs = evaluate(double, tf.ones((rows, 1)), [tf.constant(2.0)], True, fuse=True)
        np.testing.assert_array_equal(outputs, np.full((rows, 1), 2))
    assert shapes == [1, 32, 64]
