"""Cases that adanet 0.9.0 gets wrong."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.adanet.builders import Constant, Dense, constant_labels, search
from tests.estimator.problems import batches, classification
from tf_energy import adanet, estimator
from tf_energy.adanet import ensemble


def test_the_penalty_counts_once():
    ensembler = ensemble.ComplexityRegularizedEnsembler(keras.optimizers.SGD(1.0), adanet_beta=0.1)
    fitted = search([Constant("zero", 0.0)], steps=1, ensemblers=[ensembler])
    assert fitted.train(constant_labels(0)).mixture_weights == [pytest.approx(0.9)]
    assert fitted.history["adanet_loss"].item() == pytest.approx(0.09)


def test_the_mean_includes_kept_members():
    rounds = [Constant("three", 3.0)], [Constant("one", 1.0)]
    fitted = search(*rounds, ensemblers=[ensemble.MeanEnsembler()]).train(constant_labels(2))
    assert next(fitted.predict(constant_labels(2)))["predictions"] == [2]


@pytest.mark.parametrize(("force_grow", "members"), [(False, 1), (True, 2)])
def test_force_grow_holds_in_the_last_iteration(force_grow, members):
    fitted = search([Constant("right", 2.0)], [Constant("wrong", 9.0)], force_grow=force_grow)
    assert fitted.train(constant_labels(2)).architecture == [(0, "right"), (1, "wrong")][:members]


def test_early_stopping_ends_only_its_iteration():
    stopping = estimator.EarlyStopping(every_n_steps=2, patience=1)
    fitted = search(*[[Constant("flat", 1.0)]] * 8, steps=1000)
    fitted.train(constant_labels(2).repeat(), [stopping])
    assert (fitted.history["iteration"].nunique(), fitted.global_step) == (8, 8 * 4)


def test_the_history_says_why_the_ensemble_did_not_grow():
    rounds = [Constant("cheap", 1.0)], [Constant("dear", 3.0, complexity=40.0)]
    ensembler = ensemble.ComplexityRegularizedEnsembler(adanet_lambda=0.1, name="mix")
    history = search(*rounds, ensemblers=[ensembler]).train(constant_labels(2)).history
    assert list(history["candidate"]) == ["t0_cheap_grow_mix"] * 2 + ["t1_dear_grow_mix"]
    assert list(history["outcome"]) == ["won", "won", "lost"]
    np.testing.assert_allclose(history[["loss", "penalty"]], [[1, 0.1], [1, 0.1], [0, 2.05]], 1e-6)


class Nested(adanet.subnetwork.Builder):
    """A Keras model, a Keras optimizer and a hand-written step."""

    name = "nested"

    def build_subnetwork(self, features):
        layers = keras.layers
        model = keras.Sequential(
            [layers.BatchNormalization(), layers.Dropout(0.5), layers.Dense(1)]
        )
        logits = model(features["x"])
        self.untrained = model.get_weights()
        return adanet.Subnetwork(logits, logits, 1.0)

    def build_subnetwork_train_op(self, loss, var_list):
        optimizer = keras.optimizers.Adam(0.05)

        def step():
            with tf.GradientTape() as tape:
                value = loss()
            optimizer.apply(tape.gradient(value, var_list), var_list)

        return step


def test_keras_objects_train_then_stay_frozen_and_members_can_be_called():
    features, labels = classification()
    data, builder = batches(features, labels).repeat(), Nested()
    ensembler = ensemble.ComplexityRegularizedEnsembler("adam")
    options = {"head": estimator.BinaryClassHead(), "ensemblers": [ensembler], "force_grow": True}
    fitted = search([builder], [Dense()], steps=10, **options).train(data, max_steps=10)
    trained = fitted.subnetworks[0].model.get_weights()
    assert all((a != b).all() for a, b in zip(builder.untrained, trained, strict=True))
    fitted.train(data)
    for before, after in zip(trained, fitted.subnetworks[0].model.get_weights(), strict=True):
        np.testing.assert_array_equal(before, after)
    alone = [member.model(features) for member in fitted.subnetworks]
    weighted = sum(w * logits for w, logits in zip(fitted.mixture_weights, alone, strict=True))
    assert fitted.mixture_weights[0] != 0.5
    np.testing.assert_allclose(fitted.model(features), weighted, atol=1e-6)
    assert fitted.model.layers[-1].mixture_weights[1].numpy() == fitted.mixture_weights[1]


def test_a_diverging_candidate_is_dropped_and_all_diverging_is_an_error():
    wild = Dense("wild", keras.optimizers.SGD(1e30))
    fitted = search([wild, Dense("tame")], [wild], steps=40)
    with pytest.raises(estimator.DivergedError, match="Every candidate of iteration 1"):
        fitted.train(batches(*classification()).repeat())
    assert list(fitted.history["outcome"]) == ["diverged", "won", "lost", "diverged"]
    assert fitted.architecture == [(0, "tame")]
    assert np.isfinite(fitted.evaluate(batches(*classification()))["loss"])
