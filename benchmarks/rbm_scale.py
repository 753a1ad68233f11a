"""Time and memory of PCD at ten times the rows or hidden units, and with a callback."""

import functools
from typing import Any

import numpy as np

from benchmarks import harness
from benchmarks.harness import Figures

PIXELS, DISTINCT_ROWS, UPDATES = 784, 10_000, 200
CASES: dict[str, dict[str, Any]] = {
    "array, 100,000 rows": {"streamed": False},
    "the same, with a callback after each update": {"streamed": False, "callback": True},
    "dataset, 100,000 rows": {},
    "dataset, 1,000,000 rows": {"rows": 1_000_000},
    "dataset, 100,000 rows, 5,000 hidden units": {"hidden": 5000},
}


def measure(
    rows: int = 100_000, hidden: int = 500, streamed: bool = True, callback: bool = False
) -> Figures:
    import tensorflow as tf

    from tf_energy import rbm

    pixels = np.random.default_rng(0).integers(0, 2, (DISTINCT_ROWS, PIXELS), np.uint8)
    copies = rows // DISTINCT_ROWS
    batches = tf.data.Dataset.from_tensor_slices(pixels.reshape(-1, 100, PIXELS))
    data = batches.repeat(copies) if streamed else np.tile(pixels, (copies, 1))
    model = rbm.BinaryRBM(PIXELS, hidden)
    rbm.pcd(model, pixels, iters=1)  # Compiles.
    states = []
    start = harness.seconds(lambda: states.append(rbm.pcd(model, data, iters=0, steps=1)))
    options: dict[str, Any] = {"callback": lambda **_: None} if callback else {}
    iters = UPDATES * 5 if hidden <= 500 else UPDATES
    update = harness.seconds(
        lambda: rbm.pcd(model, data, iters=iters, state=states[0], progress=False, **options)
    )
    return {"start": start, "update": update / iters, "memory": harness.peak_bytes()}


def main() -> None:
    print("| | checks and moments | one update | peak memory |\n|---|---|---|---|")
    for name, options in CASES.items():
        got = harness.in_fresh_process(functools.partial(measure, **options))
        cells = (
            f"{got['start']:.2f} s | {1e3 * got['update']:.2f} ms | {got['memory'] / 1e9:.2f} GB"
        )
        print(f"| {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
