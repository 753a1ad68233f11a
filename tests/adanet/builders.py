"""Builders whose outputs are known in advance."""

import keras
import numpy as np

from tests.estimator.problems import PLAIN, batches
from tf_energy import adanet, estimator


class Constant(adanet.subnetwork.Builder):
    """Its logit is `value` on every row, and it never trains."""

    def __init__(self, name, value, complexity=1.0):
        self.name, self.value, self.complexity = name, value, complexity

    def build_subnetwork(self, features):
        logits = features["x"][:, :1] * 0.0 + self.value
        return adanet.Subnetwork(logits, logits, self.complexity)

    def build_subnetwork_train_op(self):
        return None


class Dense(adanet.subnetwork.Builder):
    """A hidden layer with batch statistics and dropout."""

    def __init__(self, name="dense", optimizer="adam", units=4):
        self.name, self.optimizer, self.units = name, optimizer, units

    def build_subnetwork(self, features, logits_dimension, training, summary):
        hidden = keras.layers.Dense(self.units, "relu", name="hidden")(features["x"])
        hidden = keras.layers.BatchNormalization()(hidden, training=training)
        hidden = keras.layers.Dropout(0.25)(hidden, training=training)
        summary.scalar("activity", hidden)
        summary.histogram("hidden", hidden)
        return adanet.Subnetwork(hidden, keras.layers.Dense(logits_dimension)(hidden), 1.0)

    def build_subnetwork_train_op(self, loss, var_list):
        return estimator.minimize(self.optimizer, loss, var_list)


class Script(adanet.subnetwork.Generator):
    """Proposes one list of builders an iteration."""

    def __init__(self, *rounds):
        self.rounds, self.seen = rounds, []

    def generate_candidates(self, iteration_number, **arguments):
        self.seen.append(arguments)
        return self.rounds[iteration_number]


def search(*rounds, steps=2, head=None, config=PLAIN, **options):
    generator, head = Script(*rounds), head or estimator.RegressionHead()
    options = {"max_iterations": len(rounds), **options}
    return adanet.Estimator(head, generator, steps, config=config, **options)


def constant_labels(value):
    return batches({"x": np.ones((8, 4), "float32")}, np.full(8, value, "float32"), size=4)
