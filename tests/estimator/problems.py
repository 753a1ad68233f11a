"""Small seeded problems for the estimator and AdaNet tests."""

import numpy as np
import tensorflow as tf

from tf_energy import estimator

# XLA compiles are what tests cost, so most of them run the same trace as a plain graph.
PLAIN = estimator.RunConfig(jit_compile=False, progress=False, tf_random_seed=0)


def classification(rows=200, seed=0):
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, 4)).astype("float32")
    logits = 2 * x[:, 0] - x[:, 1] + 2 * x[:, 2] * x[:, 3]
    return {"x": x}, (random.random(rows) < 1 / (1 + np.exp(-logits))).astype("float32")


def batches(*arrays, size=32):
    return tf.data.Dataset.from_tensor_slices(arrays if arrays[1:] else arrays[0]).batch(size)


def shuffled(*arrays, size=32):
    return tf.data.Dataset.from_tensor_slices(arrays).shuffle(1000, seed=1).batch(size)


class Crash(Exception):
    pass


class CrashAt(estimator.Hook):
    def __init__(self, global_step):
        self.global_step = global_step

    def after_run(self, run_context, run_values):
        if run_context.global_step == self.global_step:
            raise Crash


class CrashAtEnd(estimator.Hook):
    def end(self, run_context):
        raise Crash


def assert_same_weights(first, second):
    for one, other in zip(first.get_weights(), second.get_weights(), strict=True):
        np.testing.assert_array_equal(one, other)
