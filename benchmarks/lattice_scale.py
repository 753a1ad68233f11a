"""How time and memory grow with ten times the rows, features or lattices."""

import time

import numpy as np

from benchmarks import harness

STEPS = 256
SIZES = [(100_000, 20, 50), (1_000_000, 20, 50), (100_000, 200, 50), (100_000, 20, 500)]


def measure(rows: int, features: int, lattices: int) -> harness.Figures:
    from tf_energy import lattice

    x = np.random.default_rng(0).random((rows, features), np.float32)
    y = x[:, 0] * x[:, 1]
    config = lattice.configs.CalibratedLatticeEnsembleConfig(
        [lattice.configs.FeatureConfig(f"x{i}", monotonicity=i % 2) for i in range(features)],
        num_lattices=lattices,
        lattice_rank=5,
    )
    start = time.perf_counter()
    model = lattice.premade.from_data(config, x, y)
    figures = {"from_data": time.perf_counter() - start}
    model.compile("adam", "mse")
    for name, job in {
        "first steps": lambda: model.fit(x, y, 256, steps_per_epoch=STEPS, verbose=0),
        f"{STEPS} more steps": lambda: model.fit(x, y, 256, steps_per_epoch=STEPS, verbose=0),
        "predict all": lambda: model.predict(x, verbose=0),
        "certify": lambda: lattice.certify(model),
    }.items():
        figures[name] = harness.seconds(job)
    return figures | {"peak GB": harness.peak_bytes() / 1e9}


def main() -> None:
    for index, size in enumerate(SIZES):
        figures = harness.in_fresh_process(measure, *size)
        if not index:
            print("| rows, features, lattices |", " | ".join(figures), "|")
            print("|---|" + "---|" * len(figures))
        cells = [", ".join(f"{n:,}" for n in size), *(f"{v:.2f}" for v in figures.values())]
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
