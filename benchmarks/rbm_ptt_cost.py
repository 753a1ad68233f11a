"""Times an update of `rbm.ptt` against one of `rbm.pcd` with the same sweeps."""

import argparse
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks import harness
from benchmarks.rbm_data import BINARY, WORKLOADS
from benchmarks.rbm_speed import ROUNDS, new_model
from tf_energy import rbm
from tf_energy.rbm.training.trainer import PTTTrainer

WARM_UP, UPDATES = 20, 250
SWEEPS = 5, 1


def milliseconds(
    train: Callable[..., rbm.TrainingState], model: rbm.RBM, rows: np.ndarray, steps: int
) -> tuple[float, float]:
    """The time of a warm update without the freezes, and with them."""
    state = train(model, rows, iters=WARM_UP, steps=steps, seed=0, progress=False)
    if isinstance(state, rbm.PTTState):
        state.sample(1, seed=0)  # Compiles the annealing.
    freeze, freezes = PTTTrainer._after_updates, []

    def timed(trainer: PTTTrainer) -> None:
        freezes.append(harness.seconds(lambda: freeze(trainer)))

    with mock.patch.object(PTTTrainer, "_after_updates", timed):
        whole = harness.seconds(
            lambda: train(model, rows, iters=UPDATES, state=state, progress=False)
        )
    return 1e3 * (whole - sum(freezes)) / UPDATES, 1e3 * whole / UPDATES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with images/mnist.npz")
    folder = parser.parse_args().data
    # Few rows, so that checking them does not dilute the ratio.
    rows = WORKLOADS[BINARY].rows(folder)[:2000]
    model = new_model(WORKLOADS[BINARY], rows)
    print("| sweeps | `pcd` | `ptt` | ratio | with its freezes |\n|---|---|---|---|---|")
    for steps in SWEEPS:
        rounds = [
            [milliseconds(train, model.copy(), rows, steps) for train in (rbm.pcd, rbm.ptt)]
            for _ in range(ROUNDS)
        ]
        (base, _), (own, whole) = np.min(rounds, 0)
        ratios = f"{own / base:.2f}x | {whole / base:.1f}x"
        print(f"| {steps} | {base:.2f} ms | {own:.2f} ms | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
