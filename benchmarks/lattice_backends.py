"""A step of `fit` on each Keras back end: `python -m benchmarks.lattice_backends [BACKEND ...]`."""

import os
import sys

import numpy as np

from benchmarks.harness import Figures, in_fresh_process, median_seconds

BATCH = 256


def measure(backend: str) -> Figures:
    """Returns the seconds of a step of each model, on labels that fight its rules."""
    os.environ["KERAS_BACKEND"] = backend
    import keras

    from tf_energy.lattice import layers

    steps = 5 if backend == "torch" else 500
    x = np.random.default_rng(0).random((steps * BATCH, 20), "float32")
    y = 0.5 + 0.6 * np.sin(5 * x[:, 0]) + 0.2 * x[:, 3]
    inputs = keras.Input((20,))
    curves = layers.PWLCalibration(np.linspace(0, 1, 20), 8, 0, 1, monotonicity=1)
    trusts = layers.Lattice([3] * 4, 1, [1, 1, 0, 0], None, [(0, 2, 1)], [(1, 3, 1)])
    halves = {"increasing": inputs[:, :10], "unconstrained": inputs[:, 10:]}
    outputs = {
        "8 curves + Lattice 2^8": layers.Lattice([2] * 8, 1, [0, 1] * 4)(curves(inputs[:, :8])),
        "RTL, 50 of rank 5": layers.RTL(50, 5, average_outputs=True)(halves),
        "Lattice 3^4 trusts": trusts(2 * inputs[:, :4]),
    }
    figures = {}
    for name, output in outputs.items():
        model = keras.Model(inputs, output)
        model.compile(keras.optimizers.Adam(0.01), "mse", jit_compile=backend != "torch")

        def epoch(model: keras.Model = model) -> None:
            model.fit(x, y, BATCH, verbose=0, shuffle=False)

        figures[name] = median_seconds(epoch, 0.3) / steps
    return figures


def main() -> None:
    """Prints a Markdown table of milliseconds, and of ratios to the first back end."""
    backends = sys.argv[1:] or ["tensorflow", "jax", "torch"]
    found = [in_fresh_process(measure, backend) for backend in backends]
    print("| |", " | ".join(backends), "|\n" + "|---" * (len(backends) + 1) + "|")
    for name, first in found[0].items():
        cells = [f"{1e3 * each[name]:.3g} ({each[name] / first:.1f}x)" for each in found]
        print("|", " | ".join([name, *cells]), "|")


if __name__ == "__main__":
    main()
