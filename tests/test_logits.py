"""Logit or probability: heads, pools, premade losses and exports all decide alike."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import special

from tests.estimator.problems import PLAIN
from tf_energy import _logits, adanet, estimator, lattice
from tf_energy.serving import keras_models

X = np.linspace(-5, 5, 8, dtype="float32")[:, None]
ROWS = estimator.Arrays(X, X > 0)
FROM_LOGITS = keras.losses.BinaryCrossentropy(from_logits=True)


def ending_in(last, width=1):
    last = last if isinstance(last, keras.Layer) else keras.layers.Lambda(last)
    dense = keras.layers.Dense(width, kernel_initializer="ones")
    return keras.Sequential([keras.Input((1,), name="x"), dense, last])


@pytest.mark.parametrize(
    ("last", "is_probability"),
    [
        (keras.ops.sigmoid, True),
        (keras.ops.hard_sigmoid, True),
        (tf.function(lambda x: tf.nn.softmax(x)[:, 1:]), True),
        (lambda x: 1 / (1 + tf.exp(-x)), True),
        (lambda x: (tf.tanh(x) + 1) / 2, True),
        (lambda x: tf.concat([1 - tf.sigmoid(x), tf.sigmoid(x)], 1), True),
        (lambda x: (e := tf.exp(x)) / tf.reduce_sum(e, 1, keepdims=True), True),
        (lattice.layers.Lattice([2, 2], output_min=0, output_max=1), True),
        (lambda x: x * tf.sigmoid(x), False),
        (lambda x: 8 * tf.sigmoid(x) - 4, False),
        (lambda x: tf.math.log(tf.sigmoid(x)), False),
        (tf.tanh, False),
        (tf.exp, False),
    ],
)
def test_the_last_operations_tell(last, is_probability):
    model = ending_in(last, width=2)
    assert _logits.bounded_outputs(model, model, model.inputs[0]) is is_probability


def test_a_head_refuses_a_hidden_sigmoid_and_a_pool_undoes_it():
    model, head = ending_in(lambda x: tf.sigmoid(x)), estimator.BinaryClassHead()
    with pytest.raises(ValueError, match="outputs logits"):
        estimator.Estimator(model, head, config=PLAIN).train(ROWS, steps=1)
    pool = [adanet.AutoEnsembleSubestimator(model, prediction_only=True)]
    search = adanet.AutoEnsembleEstimator(head, pool, 1, max_iterations=1, config=PLAIN)
    np.testing.assert_allclose(search.train(ROWS).subnetworks[0].model(X), X, atol=1e-4)


@pytest.mark.parametrize(
    ("last", "loss", "expected"),
    [
        (keras.ops.sigmoid, FROM_LOGITS, special.expit(X)),
        (keras.ops.negative, [FROM_LOGITS], special.expit(-X)),
        (keras.ops.negative, "bce", np.clip(-X, 0, 1)),
    ],
)
def test_classify_serves_probabilities(last, loss, expected):
    model = ending_in(last)
    model.compile(loss=loss)
    spec = keras_models.serving_spec(model)
    scores = keras_models.class_scores(model, spec)(spec.predict({"x": tf.constant(X[:, 0])}))
    np.testing.assert_allclose(scores[:, 1:], expected, atol=1e-6)


def test_a_premade_model_refuses_the_other_kind_of_loss():
    def premade(**bounds):
        config = lattice.configs.CalibratedLinearConfig(**bounds)
        return lattice.premade.from_data(config, X, X[:, 0] > 0)

    logit, probability = premade(), premade(output_min=0, output_max=1)
    with pytest.raises(ValueError, match="from_logits=True"):
        logit.compile("adam", "binary_crossentropy")
    with pytest.raises(ValueError, match="without `from_logits`"):
        probability.compile("adam", FROM_LOGITS)
    with pytest.raises(ValueError, match="outputs logits"):
        estimator.Estimator(probability, estimator.BinaryClassHead()).train(ROWS, steps=1)
    probability.compile("adam", "binary_crossentropy")
    logit.compile_from_config(probability.get_compile_config())  # As from a stored file.
    assert logit.loss == "binary_crossentropy"
