"""Times training steps in one process and in two workers on loopback, each pinned to one core.

Both take the same global batches. It needs Linux and two idle cores.

    python -m benchmarks.workers [adanet] [lattice] [lattice1024] [rbm]
"""

import argparse
import contextlib
import functools
import json
import os
import statistics
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from tests.workers import launch

if TYPE_CHECKING:  # A worker pins itself to a core before it imports TensorFlow.
    from tf_energy.estimator import Hook

STEPS, PERIOD = 55, 5  # The first period, which compiles, is not counted.


def search(stamp: Callable[[], None]) -> None:
    """An AdaNet iteration with dense networks of 2 and 3 layers of 512 units, at batch 4,096."""
    import keras

    from benchmarks.adanet_search import Workload, generator
    from tf_energy import adanet, estimator

    x = np.random.default_rng(0).standard_normal((20_000, 256), "float32")
    space = generator(
        adanet,
        Workload(width=512),
        lambda inputs, units, activation: keras.layers.Dense(units, activation)(inputs),
        lambda loss, var_list: estimator.minimize("adam", loss, var_list),
        deepen=False,
        depth=2,
    )
    rows = estimator.Arrays({"x": x}, x[:, 0] * x[:, 1] > 0, batch_size=4096)
    config = estimator.RunConfig(jit_compile=True, progress=False)  # As a longer iteration is.
    fitted = adanet.Estimator(estimator.BinaryClassHead(), space, STEPS, config=config)
    fitted.train(rows, [hook(stamp)], max_steps=STEPS)


def ensemble(stamp: Callable[[], None], batch: int = 4096) -> None:
    """500 lattices of rank 8 on 100 increasing features."""
    from tf_energy import estimator, lattice

    x = np.random.default_rng(0).random((20_000, 100), "float32")
    features = [
        lattice.configs.FeatureConfig(
            f"x{i}", monotonicity="increasing", pwl_calibration_input_keypoints=[0.0, 0.3, 0.6, 1.0]
        )
        for i in range(x.shape[1])
    ]
    config = lattice.configs.CalibratedLatticeEnsembleConfig(features, "random", 500, 8)
    fitted = estimator.Estimator(
        lambda _: lattice.premade.CalibratedLatticeEnsemble(config),
        estimator.RegressionHead(),
        config=estimator.RunConfig(progress=False),
    )
    fitted.train(estimator.Arrays(x, x.mean(axis=1), batch_size=batch), [hook(stamp)], STEPS)


def machine(stamp: Callable[[], None]) -> None:
    """A binary RBM of 784 by 500 units, with 5 sweeps at batch 2,048."""
    from tf_energy import rbm

    data = np.random.default_rng(0).random((20_000, 784)) < 0.2
    model = rbm.BinaryRBM(784, 500)
    train = functools.partial(rbm.pcd, batch_size=2048, steps=5, seed=0, progress=False)
    train(model, data, iters=STEPS, callback=lambda **_: stamp(), callback_every=PERIOD)


WORKLOADS: dict[str, Callable[..., None]] = {
    "adanet": search,
    "lattice": ensemble,
    "lattice1024": functools.partial(ensemble, batch=1024),
    "rbm": machine,
}


def hook(stamp: Callable[[], None]) -> "Hook":
    from tf_energy import estimator

    class Clock(estimator.Hook):
        every_n_steps = PERIOD

        def after_run(self, run_context: object, run_values: object) -> None:
            stamp()

    return Clock()


def work(names: list[str]) -> dict[str, float]:
    """The median seconds of a step of each workload, in this worker."""
    task = json.loads(os.environ.get("TF_CONFIG", "{}")).get("task")
    os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[task["index"] if task else 0]})
    import tensorflow as tf

    strategy = tf.distribute.MultiWorkerMirroredStrategy() if task else None
    seconds = {}
    for name in names:
        times: list[float] = []
        with strategy.scope() if strategy else contextlib.nullcontext():
            WORKLOADS[name](lambda times=times: times.append(time.perf_counter()))
        seconds[name] = statistics.median(np.diff(times)) / PERIOD
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--as-worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_worker:
        print(json.dumps(work(options.names)))
        return
    runs = []
    for workers in (1, 2):
        with launch(__file__, "--as-worker", *options.names, workers=workers) as cluster:
            runs.append(cluster.results(timeout=900)[0])
    print("| | One process | Two workers | Ratio |\n|---|---|---|---|")
    for name in options.names:
        one, two = (1000 * run[name] for run in runs)
        print(f"| {name} | {one:.0f} ms | {two:.0f} ms | {one / two:.2f}x |")


if __name__ == "__main__":
    main()
