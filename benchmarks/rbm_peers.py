"""Times rbms and scikit-learn for rbm_speed.py, in their own interpreter, and prints JSON.

Only the arithmetic of an update is timed: no logging, checkpoints or checks of the input.
"""

import functools
import json
import sys
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import harness
from benchmarks.rbm_data import (
    BATCH,
    BINARY,
    LEARNING_RATE,
    POTTS,
    SCORED_ROWS,
    SWEEPS,
    WORKLOADS,
    Workload,
)

Jobs = dict[str, Callable[[], object]]


def rbms_jobs(name: str, workload: Workload, rows: np.ndarray, centered: bool) -> Jobs:
    import torch
    from rbms.bernoulli_bernoulli.classes import BBRBM
    from rbms.dataset.dataset_class import RBMDataset
    from rbms.partition_function.ais import compute_partition_function_ais
    from rbms.potts_bernoulli.classes import PBRBM
    from rbms.sampler.pcd import PCD

    torch.set_grad_enabled(False)
    count, kind = len(rows), "categorical" if workload.potts else "bernoulli"
    columns = rows.astype(np.float32), np.zeros(count), np.ones(count), np.arange(count)
    dataset = RBMDataset(*columns, workload.data, device="cpu", variable_type=kind)
    model: Any = (PBRBM if workload.potts else BBRBM).init_parameters(
        workload.hidden, dataset, torch.device("cpu"), torch.float32
    )
    model.init_grad()
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, maximize=True)
    sampler = PCD(model, model.init_chains(BATCH), workload.steps)

    def update() -> None:
        batch = dataset.batch(BATCH)
        optimizer.zero_grad(set_to_none=False)
        observed = model.init_chains(BATCH, weights=batch["weights"], start_v=batch["data"])
        model.compute_gradient(observed, sampler.get_conf_grad(batch["data"]), centered=centered)
        model.pre_grad_update()
        optimizer.step()
        model.post_grad_update()

    jobs: Jobs = {name: update}
    if name in (BINARY, POTTS) and not centered:
        label, scored = name.split(",")[0], dataset.data[:SCORED_ROWS]
        jobs[f"{label}: Gibbs"] = lambda: model.sample_state(sampler.chains, SWEEPS)
        jobs[f"{label}: AIS"] = lambda: compute_partition_function_ais(BATCH, SWEEPS, model)
        jobs[f"{label}: free energy"] = lambda: model.compute_energy_visibles(scored)
        jobs[f"{label}: free energy, one row"] = lambda: model.compute_energy_visibles(scored[:1])
    return jobs


def sklearn_jobs(name: str, workload: Workload, rows: np.ndarray) -> Jobs:
    from sklearn.neural_network import BernoulliRBM

    model = BernoulliRBM(workload.hidden, learning_rate=LEARNING_RATE, batch_size=BATCH, n_iter=1)
    model.fit(rows[:BATCH])
    rng = np.random.RandomState(0)

    def update() -> None:
        first = rng.randint(len(rows) - BATCH)
        model._fit(rows[first : first + BATCH], rng)

    jobs: Jobs = {name: update}
    if name == BINARY:
        label = name.split(",")[0]
        chain = range(SWEEPS)
        jobs[f"{label}: Gibbs"] = lambda: functools.reduce(
            lambda v, _: model.gibbs(v).astype(np.float32), chain, rows[:BATCH]
        )
        jobs[f"{label}: free energy"] = lambda: model._free_energy(rows)
        jobs[f"{label}: free energy, one row"] = lambda: model._free_energy(rows[:1])
        jobs[f"{label}: stochastic pseudolikelihood"] = lambda: model.score_samples(rows)
    return jobs


def main() -> None:
    # rbms asks for Python 3.12 only because of this decorator, which does nothing at run time.
    vars(typing).setdefault("override", lambda function: function)
    peer, folder = sys.argv[1], Path(sys.argv[2])
    figures: harness.Figures = {}
    for name, workload in WORKLOADS.items():
        rows, variants = workload.rows(folder), []
        if peer == "rbms":
            variants = [rbms_jobs(name, workload, rows, centered) for centered in (False, True)]
        elif not workload.potts and workload.steps == 1:
            variants = [sklearn_jobs(name, workload, rows)]
        for jobs in variants:
            for job, function in jobs.items():
                figures[job] = min(figures.get(job, np.inf), harness.median_seconds(function, 0.5))
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
