"""Trains under a strategy, for test_distribution.py: `mirrored`, or `workers CHECKPOINT [kill]`."""

import json
import os
import signal
import sys

import keras
import numpy as np
import tensorflow as tf

from tests.rbm import oracles
from tf_energy import rbm


def new_model(seed=0):
    return oracles.random_model(rbm.Potts, rbm.Gaussian, rbm.StandardizedRBM, seed=seed)


def train(model, **options):
    rng = np.random.default_rng(0)
    data = tf.data.Dataset.from_tensor_slices((rng.integers(0, 3, (50, 3)), rng.uniform(1, 2, 50)))
    defaults = {"iters": 20, "batch_size": 8, "steps": 2, "l2l1_weights": 0.1, "seed": 0}
    state = rbm.pcd(model, data, optimizer=keras.optimizers.Adam(0.01), **defaults | options)
    return np.concatenate(
        [x.ravel() for x in (*oracles.values(model), state.chains.numpy())]
    ).tolist()


def mirrored():
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy, plain = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]), new_model()
    with strategy.scope():
        outside, inside = new_model(), new_model()
        results = [train(inside), train(plain)]
    try:
        train(outside, batch_size=7)
    except ValueError as error:
        return {"results": [*results, train(outside)], "error": str(error)}


def workers(checkpoint, kill=False):
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    chief, updates = strategy.cluster_resolver.task_id == 0, []

    def watch(iteration, **_):
        updates.append(iteration)
        if kill and not chief and iteration == 13:
            os.kill(os.getpid(), signal.SIGKILL)

    with strategy.scope():
        model = new_model()
        # Only the chief's parameters, seed and path may count.
        model.w.assign(model.w * (1.0 if chief else 2.0))
        path, seed = (checkpoint, 0) if chief else (f"{checkpoint}.other", None)
        result = train(model, checkpoint=path, checkpoint_every=5, callback=watch, seed=seed)
    return {"result": result, "updates": updates}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
