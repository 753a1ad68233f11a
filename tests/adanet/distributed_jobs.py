"""An AdaNet search and a canned estimator, under a strategy: see test_distributed.py."""

import json
import os
import signal
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from tests.estimator.problems import batches, classification
from tf_energy import adanet, estimator, lattice


def run(folder, strategy=None, kill=False):
    class Killer(estimator.Hook):
        every_n_steps = 3

        def after_run(self, run_context, run_values):
            if kill and run_context.global_step == 13:
                os.kill(os.getpid(), signal.SIGKILL)

    def config(name):
        options = {"save_checkpoints_steps": 5, "train_distribute": strategy}
        options["jit_compile"] = strategy is not None and not kill
        return estimator.RunConfig(Path(folder, name), 0, **options)

    # The last batch has one row, which is fewer than the replicas.
    features, labels = classification(65)
    data = batches(features, labels)
    search = adanet.Estimator(
        estimator.BinaryClassHead(),
        adanet.simple_dnn.Generator(None, keras.optimizers.SGD(0.5, 0.5, clipnorm=0.2), 3),
        7,
        [adanet.ensemble.ComplexityRegularizedEnsembler("sgd", adanet_beta=0.1)],
        force_grow=True,
        max_iterations=2,
        config=config("search"),
    )
    resumed_at = search.global_step
    search.train(data.repeat(), [Killer()])

    def own_shard(input_context):
        rows = slice(input_context.input_pipeline_id, 64, input_context.num_input_pipelines)
        shard = {name: column[rows] for name, column in columns.items()}
        return batches(shard, -labels[rows], size=16 // input_context.num_input_pipelines).repeat(3)

    columns = {"a": features["x"][:, 0], "job": np.where(features["x"][:, 1] > 0, "cook", "vet")}
    rule = lattice.configs.FeatureConfig("a", monotonicity="increasing")
    canned = lattice.estimators.CannedRegressor(
        lattice.configs.CalibratedLatticeConfig([rule]),
        optimizer=keras.optimizers.SGD(0.3),
        config=config("canned"),
    ).train(own_shard)
    return {
        "resumed at": resumed_at,
        "winners": list(search.history["outcome"]),
        "keypoints": canned.model.model_config.feature_configs[0].pwl_calibration_input_keypoints,
        "monotone": lattice.certify(canned).ok,
        "weights": np.concatenate(
            [weight.ravel() for fitted in (search, canned) for weight in fitted.model.get_weights()]
        ).tolist(),
        "metrics": [search.evaluate(data)["auc"], canned.evaluate(own_shard)["average_loss"]],
        "export": Path(search.export_saved_model(Path(folder, "export"))).name,
    }


if __name__ == "__main__":
    folder, mode = sys.argv[1:]
    if mode == "mirrored":
        (cpu,) = tf.config.list_physical_devices("CPU")
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * 2
        )
        result = run(folder, tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]))
    else:
        strategy = tf.distribute.MultiWorkerMirroredStrategy()
        index = strategy.cluster_resolver.task_id
        # Each worker has a folder of its own, to show that only the chief's is read or written.
        result = run(Path(folder, str(index)), strategy, kill=(mode, index) == ("kill", 1))
    print(json.dumps(result))
