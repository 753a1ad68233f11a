import keras
import numpy as np
import pytest

from tests.estimator.problems import PLAIN, batches, classification
from tf_energy import adanet, estimator


def level(loss=None, start=0.0):
    """A model that can learn only one number."""
    dense = keras.layers.Dense(
        1, use_bias=False, kernel_initializer=keras.initializers.Constant(start)
    )
    model = keras.Sequential([keras.Input((1,)), dense])
    model.compile(keras.optimizers.SGD(0.05), loss)
    return model


def labelled(values):
    return batches({"one": np.ones(len(values))}, np.array(values, float)).repeat()


def test_members_train_on_their_own_loss_and_data_or_not_at_all():
    fixed = level()
    fixed.set_weights([np.array([[7.0]])])
    pool = {
        "mean": level(),
        "median": level("mae"),
        "bagged": adanet.AutoEnsembleSubestimator(level(), labelled([-3.0])),
        "brief": adanet.AutoEnsembleSubestimator(level(), labelled([-3.0]).take(1)),
        "fixed": adanet.AutoEnsembleSubestimator(fixed, prediction_only=True),
    }
    strategies = [adanet.ensemble.AllStrategy()]
    fitted = adanet.AutoEnsembleEstimator(
        estimator.RegressionHead(), pool, 150, None, strategies, max_iterations=1, config=PLAIN
    ).train(labelled([1, 1, 10]))
    learned = {member.name: member.model.get_weights()[0].item() for member in fitted.subnetworks}
    expected = {"bagged": -3, "brief": -0.3, "fixed": 7, "mean": 4, "median": 1}
    assert list(learned) == list(expected)
    assert learned == pytest.approx(expected, abs=0.06)
    assert pool["mean"].get_weights()[0] == 0
    assert pool["mean"].trainable and fixed.trainable


def test_probabilities_become_logits_and_frozen_layers_keep_their_weights():
    features, labels = classification()
    scale, base = keras.layers.Normalization(), keras.layers.Dense(3, trainable=False)
    scale.adapt(features["x"])
    model = keras.Sequential([keras.Input((4,)), scale, base, keras.layers.Dense(1, "sigmoid")])
    model.compile("adam", "binary_crossentropy")

    def pool(iteration_number):
        return [model] if iteration_number else [keras.Sequential([keras.layers.Dense(1)])]

    fitted = adanet.AutoEnsembleEstimator(
        estimator.BinaryClassHead(), pool, 3, force_grow=True, max_iterations=2, config=PLAIN
    ).train(batches(features, labels))
    assert fitted.architecture == [(0, "Sequential0"), (1, "Sequential0")]
    member = fitted.subnetworks[1]
    copy = member.shared["model"]
    np.testing.assert_array_equal(copy.layers[1].kernel, base.kernel)
    np.testing.assert_allclose(keras.ops.sigmoid(member.model(features)), copy(features["x"]), 1e-4)


def test_a_pool_must_hold_models():
    for pool in ({}, {"a": "dense"}, level()):
        with pytest.raises(ValueError, match="`candidate_pool`"):
            adanet.AutoEnsembleEstimator(estimator.RegressionHead(), pool, 1)
