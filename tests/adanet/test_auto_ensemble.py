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


class Probability(keras.Model):
    def call(self, features):
        return keras.ops.sigmoid(features["x"][:, :1])


def only_member(model, head, data, steps=1):
    fitted = adanet.AutoEnsembleEstimator(head, [model], steps, max_iterations=1, config=PLAIN)
    return fitted.train(data.repeat()).subnetworks[0].model


def squashed(bias, *last, width=1, activation="sigmoid"):
    start = keras.initializers.Constant(bias)
    dense = keras.layers.Dense(
        width, activation, kernel_initializer="zeros", bias_initializer=start
    )
    return keras.Sequential([keras.Input((4,)), dense, *last])


def test_a_sigmoid_is_undone_only_for_heads_with_classes():
    features, labels = classification(8)
    member = only_member(squashed(0.0), estimator.RegressionHead(), batches(features, labels))
    np.testing.assert_allclose(member(features), 0.5, atol=0.01)
    heads = [estimator.RegressionHead(name="r"), estimator.BinaryClassHead(name="c")]
    data = batches(features, {"r": labels, "c": labels})
    member = only_member(squashed(0.0, width=2), estimator.MultiHead(heads), data)
    np.testing.assert_allclose(member(features), [[0.5, 0]] * 8, atol=0.02)


def test_the_compiled_loss_tells_that_outputs_are_probabilities():
    features, labels = classification(8)
    model = Probability()
    model.compile("adam", "binary_crossentropy")
    member = only_member(model, estimator.BinaryClassHead(), batches(features, labels))
    np.testing.assert_allclose(member(features), features["x"][:, :1], atol=1e-4)


def test_a_saturated_sigmoid_still_trains():
    features, labels = classification(8)
    model = squashed(30.0, keras.layers.Flatten())
    member = only_member(model, estimator.BinaryClassHead(), batches(features, 0 * labels))
    assert member({"x": np.zeros((1, 4), "float32")}).numpy() == pytest.approx(29.999, abs=1e-4)


def test_class_ids_suit_categorical_crossentropy():
    features = {"x": np.zeros((8, 4), "float32")}
    model = squashed(0.0, width=3, activation="softmax")
    model.compile(keras.optimizers.SGD(1.0), "categorical_crossentropy")
    member = only_member(model, estimator.MultiClassHead(3), batches(features, np.full(8, 2)))
    logits = member(features).numpy()[0]
    np.testing.assert_allclose(logits - logits[0], [0, 0, 1], atol=1e-5)


def test_logits_fn_picks_among_a_members_outputs():
    inputs = keras.Input((1,))
    outputs = {name: keras.layers.Rescaling(k)(inputs) for name, k in {"a": 2.0, "b": 3.0}.items()}
    member = adanet.AutoEnsembleSubestimator(keras.Model(inputs, outputs), prediction_only=True)
    fitted = adanet.AutoEnsembleEstimator(
        estimator.RegressionHead(),
        {"fixed": member},
        2,
        ensemblers=[adanet.ensemble.MeanEnsembler()],
        logits_fn=lambda predictions: predictions["b"],
        max_iterations=1,
        config=PLAIN,
    ).train(labelled([1.0]))
    assert next(fitted.predict(labelled([1.0]).take(1)))["predictions"] == pytest.approx(3)
