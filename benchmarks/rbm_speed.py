"""Times PCD, sampling, AIS and scoring beside rbms (PyTorch) and scikit-learn.

Ours runs through the public calls on NumPy data. An update's time is that of a whole warm
`rbm.pcd` call with default flags, checks of the data included, divided by its updates.
"""

import argparse
import functools
import json
import statistics
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import harness
from benchmarks.harness import Figures, Metric
from benchmarks.rbm_data import (
    BATCH,
    BINARY,
    BINARY_10,
    LEARNING_RATE,
    POTTS,
    SCORED_ROWS,
    SWEEPS,
    WORKLOADS,
    Workload,
)

ROUNDS = 3
PENALTIES = {"l2_fields": 1e-4, "l1_weights": 1e-5, "l2_weights": 1e-4, "l2l1_weights": 1e-3}
WITH_VARIANTS = (BINARY, BINARY_10, POTTS)
COSTLY = ("everything", "dReLU")

# Each job gives a function, and the number of updates that one call of it makes.
Jobs = dict[str, tuple[Callable[[], object], int]]


def new_model(workload: Workload, rows: np.ndarray, variant: str = "") -> Any:
    from tf_energy import rbm

    visible = rbm.Potts(shape=(rows.shape[1], 21)) if workload.potts else rbm.Binary(shape=784)
    hidden = (rbm.dReLU if variant == "dReLU" else rbm.Binary)(shape=workload.hidden)
    kind = rbm.StandardizedRBM if variant == "everything" else rbm.RBM
    return rbm.initialize(kind(visible, hidden), rows, seed=0)


def training_job(
    workload: Workload, rows: np.ndarray, variant: str
) -> tuple[Callable[[], object], int]:
    import keras

    from tf_energy import rbm

    model = new_model(workload, rows, variant)
    iters = int(3e8 / (model.visible.size * (workload.hidden + 300) * (workload.steps + 1.5) / 2.5))
    options: dict[str, Any] = {"bfloat16": True} if variant == "bfloat16" else {}
    optimizer = functools.partial(keras.optimizers.SGD, LEARNING_RATE)
    if variant == "everything":
        options, optimizer = PENALTIES, functools.partial(keras.optimizers.Adam, 1e-4)
    options = options | {"iters": iters, "batch_size": BATCH, "steps": workload.steps}
    return lambda: rbm.pcd(model.copy(), rows, optimizer=optimizer(), **options), iters


def inference_jobs(label: str, workload: Workload, rows: np.ndarray) -> Jobs:
    from tf_energy import rbm

    model, v = new_model(workload, rows), rows[:SCORED_ROWS]
    v = rbm.onehot_encode(v, 21).numpy() if workload.potts else v
    jobs = {
        "Gibbs": lambda: model.sample_v_from_v(v[:BATCH], SWEEPS),
        "AIS": lambda: rbm.aise(model, nbetas=SWEEPS + 1, nsamples=BATCH),
        "free energy": lambda: model.free_energy(v),
        "free energy, one row": lambda: model.free_energy(v[:1]),
        "stochastic pseudolikelihood": lambda: model.log_pseudolikelihood(v),
        "exact pseudolikelihood": lambda: model.log_pseudolikelihood(v[:BATCH], exact=True),
    }
    return {f"{label}: {name}": (job, 1) for name, job in jobs.items()}


def ours(folder: Path) -> Figures:
    jobs: Jobs = {}
    for name, workload in WORKLOADS.items():
        rows = workload.rows(folder)
        jobs[name] = training_job(workload, rows, "")
        for variant in ("bfloat16", *COSTLY) if name in WITH_VARIANTS else ():
            jobs[f"{name}, {variant}"] = training_job(workload, rows, variant)
        if name in (BINARY, POTTS):
            jobs |= inference_jobs(name.split(",")[0], workload, rows)
    first = {name: harness.seconds(job) for name, (job, _) in jobs.items()}
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(ROUNDS):  # In turns, so that a slow spell of the machine hits all alike.
        for name, (job, updates) in jobs.items():
            seconds = harness.seconds(job) if updates > 1 else harness.median_seconds(job, 0.05)
            times[name].append(seconds / updates)
    figures = {name: statistics.median(each) for name, each in times.items()}
    return figures | {"compile": first[BINARY] - figures[BINARY] * jobs[BINARY][1]}


def peer(python: str, name: str, folder: Path) -> Figures:
    command = [python, "-m", "benchmarks.rbm_peers", name, str(folder.resolve())]
    root = Path(__file__).parents[1]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, cwd=root).stdout
    return json.loads(output.splitlines()[-1])


def report_costs(own: Figures) -> None:
    costs = [(f"{name}, {variant}", name) for name in WITH_VARIANTS for variant in COSTLY]
    costs += [(name, name.replace("AIS", "Gibbs")) for name in own if name.endswith("AIS")]
    print("\n| | ms | against the plain case |\n|---|---|---|")
    for name, base in costs:
        print(f"| {name} | {1e3 * own[name]:.3g} | {own[name] / own[base]:.2f}x |")
    print(f"\nTracing and compiling add {own['compile']:.1f} s to the first call of pcd.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with images/ and alignments/")
    parser.add_argument("peer_python", nargs="?", help="an interpreter that has the peers")
    options = parser.parse_args()
    names = ("rbms", "scikit-learn") if options.peer_python else ()
    rbms, sklearn = [peer(options.peer_python, name, options.data) for name in names] or ({}, {})
    own = harness.in_fresh_process(ours, options.data)

    updates = [Metric(name, "ms") for name in WORKLOADS]
    rounded = {f"{name}, bfloat16": name for name in WITH_VARIANTS}
    for figures in (rbms, sklearn):
        figures |= {name: figures[base] for name, base in rounded.items() if base in figures}
    updates += [Metric(name, "ms") for name in rounded]
    harness.report("One update, against rbms", updates, own, {"rbms": rbms})
    updates = [Metric(name, "ms") for name in sklearn if "step" in name]
    harness.report("One update, against scikit-learn", updates, own, {"scikit-learn": sklearn})
    others = [Metric(name, "ms") for name in own if ":" in name]
    harness.report("Sampling and scoring", others, own, {"rbms": rbms, "scikit-learn": sklearn})
    report_costs(own)


if __name__ == "__main__":
    main()
