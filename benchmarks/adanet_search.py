"""Times an AdaNet search beside adanet 0.9.0, which needs an interpreter of its own.

Both sides run the same search on the same rows: each iteration proposes two dense networks and
trains them, and their ensembles' mixture weights, with Adam. Both write checkpoints and
summaries. The builder and generator are a user's own, not the library's.

    python -m benchmarks.adanet_search --peer /path/to/adanet-env/bin/python
    python -m benchmarks.adanet_search --growth
"""

import argparse
import dataclasses
import json
import subprocess
import sys
import tempfile
import time
import types
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import harness
from benchmarks.harness import Figures, Metric

RATE, PENALTY = 1e-3, 1e-3
METRICS = [Metric("train", "s"), Metric("steady step", "ms"), Metric("evaluate", "s")]


@dataclasses.dataclass(frozen=True)
class Workload:
    """The shape of a search. `features` is at least 13."""

    features: int = 20
    width: int = 64
    batch: int = 128
    steps: int = 1000
    iterations: int = 3
    rows: int = 20_000
    test_rows: int = 5_000


def input_fns(workload: Workload) -> tuple[Any, Any]:
    """Training and test input: a linear part, a product and a sine decide a noisy label."""
    import tensorflow as tf

    def dataset(rows: int, seed: int) -> Any:
        random = np.random.default_rng(seed)
        x = random.standard_normal((rows, workload.features)).astype("float32")
        logit = x[:, :10] @ np.linspace(-1, 1, 10) + 2 * (
            x[:, 10] * x[:, 11] + np.sin(2 * x[:, 12])
        )
        labels = random.random(rows) < 1 / (1 + np.exp(-logit))
        return {"x": x}, labels.astype("float32")[:, None]

    train, test = dataset(workload.rows, 0), dataset(workload.test_rows, 1)
    slices = tf.data.Dataset.from_tensor_slices
    return (
        lambda: slices(train).shuffle(workload.rows, 0).repeat().batch(workload.batch).prefetch(2),
        lambda: slices(test).batch(1000),
    )


def generator(
    adanet: Any, workload: Workload, dense: Any, train_op: Any, deepen: bool, depth: int = 1
) -> Any:
    """The search space, for either library."""

    class Network(adanet.subnetwork.Builder):
        def __init__(self, depth: int) -> None:
            self.depth = depth

        @property
        def name(self) -> str:
            return f"depth{self.depth}"

        def build_subnetwork(self, features: Any, logits_dimension: int, **_: Any) -> Any:
            hidden = features["x"]
            for _layer in range(self.depth):
                hidden = dense(hidden, workload.width, "relu")
            logits = dense(hidden, logits_dimension, None)
            return adanet.Subnetwork(hidden, logits, self.depth**0.5, shared=self.depth)

        def build_subnetwork_train_op(self, loss: Any, var_list: Any, **_: Any) -> Any:
            return train_op(loss, var_list)

    class Depths(adanet.subnetwork.Generator):
        def generate_candidates(self, previous_ensemble: Any, **_: Any) -> list[Any]:
            least = (
                previous_ensemble.subnetworks[-1].shared if previous_ensemble and deepen else depth
            )
            return [Network(least), Network(least + 1)]

    return Depths()


def measure(search: Any, workload: Workload, clock: Any) -> Figures:
    """Trains and evaluates. `clock.marks` gets a list of `(step, time)` for each iteration."""
    train_fn, test_fn = input_fns(workload)
    total = workload.steps * workload.iterations
    figures = {"train": harness.seconds(lambda: search.train(train_fn, [clock], max_steps=total))}
    results: dict[str, Any] = {}
    figures["evaluate"] = harness.seconds(lambda: results.update(search.evaluate(test_fn)))
    # The first tenth of each iteration counts as warm-up.
    steady = [[m for m in marks if m[0] >= workload.steps // 10] for marks in clock.marks]
    spans = np.array([np.subtract(marks[-1], marks[0]) for marks in steady if len(marks) > 1])
    steps, seconds = spans.sum(axis=0)
    return figures | {"steady step": seconds / steps, "auc": float(results["auc"])}


def make_ours(workload: Workload, folder: str, seed: int, members: str = "") -> tuple[Any, Any]:
    import keras

    from tf_energy import adanet, estimator

    class Clock(estimator.Hook):
        every_n_steps = workload.steps // 10

        def __init__(self) -> None:
            self.marks: list[list[tuple[int, float]]] = []
            self.peaks: list[int] = []

        def begin(self) -> None:
            self.marks.append([])

        def after_run(self, run_context: Any, run_values: Any) -> None:
            self.marks[-1].append((run_context.step, time.perf_counter()))

        def end(self, run_context: Any) -> None:
            self.peaks.append(harness.peak_bytes())

    space = generator(
        adanet,
        workload,
        lambda inputs, units, activation: keras.layers.Dense(units, activation)(inputs),
        lambda loss, var_list: estimator.minimize(keras.optimizers.Adam(RATE), loss, var_list),
        deepen=not members,
    )
    ensembler = adanet.ensemble.ComplexityRegularizedEnsembler(
        lambda: keras.optimizers.Adam(RATE), adanet_lambda=PENALTY
    )
    search = adanet.Estimator(
        estimator.BinaryClassHead(),
        space,
        workload.steps,
        [ensembler],
        [adanet.ensemble.SoloStrategy()] if members == "one" else None,
        force_grow=bool(members),
        max_iterations=workload.iterations,
        config=estimator.RunConfig(folder, seed, progress=False),
    )
    return search, Clock()


def ours(workload: Workload, seed: int) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        search, clock = make_ours(workload, folder, seed)
        return measure(search, workload, clock)


def peer(workload: Workload, seed: int) -> Figures:
    import tensorflow as tf
    from tensorflow.python.checkpoint import graph_view

    # adanet imports this module from where TensorFlow used to keep it.
    moved: Any = types.SimpleNamespace(graph_view=graph_view)
    sys.modules["tensorflow.python.training.tracking"] = moved
    import adanet

    v1 = tf.compat.v1

    class Clock(v1.train.SessionRunHook):  # type: ignore[name-defined]
        def __init__(self) -> None:
            self.marks: list[list[tuple[int, float]]] = []

        def after_create_session(self, session: Any, coord: Any) -> None:
            self.marks.append([])

        def after_run(self, run_context: Any, run_values: Any) -> None:
            self.marks[-1].append((len(self.marks[-1]) + 1, time.perf_counter()))

    def train_op(loss: Any, var_list: Any) -> Any:
        return v1.train.AdamOptimizer(RATE).minimize(loss, var_list=var_list)

    ensembler = adanet.ensemble.ComplexityRegularizedEnsembler(
        lambda: v1.train.AdamOptimizer(RATE), adanet_lambda=PENALTY
    )
    with tempfile.TemporaryDirectory() as folder:
        search = adanet.Estimator(
            tf.estimator.BinaryClassHead(),
            generator(adanet, workload, v1.layers.dense, train_op, deepen=True),
            workload.steps,
            [ensembler],
            max_iterations=workload.iterations,
            config=tf.estimator.RunConfig(folder, seed),
        )
        return measure(search, workload, Clock())


def growth(workload: Workload, seed: int, members: str) -> Figures:
    """The time and peak memory of each iteration, keeping "all" winners or only "one"."""
    with tempfile.TemporaryDirectory() as folder:
        search, clock = make_ours(workload, folder, seed, members)
        start = time.perf_counter()
        search.train(input_fns(workload)[0], [clock])
    seconds = np.diff([start, *(marks[-1][1] for marks in clock.marks)])
    return {f"s{i + 1}": took for i, took in enumerate(seconds)} | {
        f"MB{i + 1}": peak / 1e6 for i, peak in enumerate(clock.peaks)
    }


def report_growth(workload: Workload, seed: int) -> None:
    long = dataclasses.replace(workload, iterations=20)
    runs = [harness.in_fresh_process(growth, long, seed, members) for members in ("one", "all")]
    print("| iteration | one member kept | all kept |\n|---|---|---|")
    for i in (1, 2, 5, 10, 15, 20):
        print(f"| {i} |", *(f"{run[f's{i}']:.1f} s, {run[f'MB{i}']:,.0f} MB |" for run in runs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("--peer", help="a Python that has adanet 0.9.0; without it, ours alone")
    parser.add_argument("--growth", action="store_true", help="time each of 20 iterations")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--as-peer", action="store_true", help=argparse.SUPPRESS)
    for field in dataclasses.fields(Workload):
        parser.add_argument(f"--{field.name}", type=int, default=field.default)
    options = parser.parse_args()
    workload = Workload(**{f.name: getattr(options, f.name) for f in dataclasses.fields(Workload)})
    if options.as_peer:
        print(json.dumps(peer(workload, options.seed)))
    elif options.growth:
        report_growth(workload, options.seed)
    else:
        own, peers = harness.in_fresh_process(ours, workload, options.seed), {}
        if options.peer:
            command = [options.peer, "-m", "benchmarks.adanet_search", "--as-peer", *sys.argv[1:]]
            output = subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True)
            peers["adanet"] = json.loads(output.splitlines()[-1])
        harness.report(str(workload), METRICS, own, peers)
        for name, figures in {**peers, "tf_energy": own}.items():
            print(f"test AUC, {name}: {figures['auc']:.4f}")


if __name__ == "__main__":
    main()
