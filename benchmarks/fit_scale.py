"""How the time and memory of `LatticeClassifier.fit` grow with the rows, columns and classes."""

import numpy as np
import pandas as pd

from benchmarks import harness

SIZES = [(100_000, 20, 2), (1_000_000, 20, 2), (5_000, 20, 5), (5_000, 200, 5), (5_000, 20, 50)]


def measure(rows: int, columns: int, classes: int) -> harness.Figures:
    from tf_energy import lattice

    random = np.random.default_rng(0)
    x = random.standard_normal((rows, columns), np.float32)
    law = x[:, 0] + np.sin(2 * x[:, 1]) + x[:, 2] * x[:, 3] + np.tanh(x[:, 4:7]).prod(axis=1)
    labels = pd.qcut(law + random.logistic(size=rows), classes, labels=False)
    model = lattice.LatticeClassifier({0: 1} if classes == 2 else None, random_state=0)
    seconds = harness.seconds(lambda: model.set_params(verbose=False).fit(x, labels))
    return {"fit, s": seconds, "peak GB": harness.peak_bytes() / 1e9}


def main() -> None:
    for size in SIZES:
        figures = harness.in_fresh_process(measure, *size)
        print("{:,} rows, {} columns, {} classes:".format(*size), figures, flush=True)


if __name__ == "__main__":
    main()
