"""Times each premade model and option beside tensorflow-lattice (TFL).

Ours runs through plain compile, fit and predict. TFL gets XLA, an epoch a call, batches prepared
in advance, and a bare compiled function for prediction.
"""

import argparse
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks import harness
from benchmarks.harness import Metric

FEATURES, STEPS, BATCH, PREDICT_ROWS, SET_SIZE = 8, 128, 256, 4096, 4
ENSEMBLE = {"lattices": [list(c) for c in itertools.combinations("abcdefgh", 4)][::6]}


def cases(configs: Any) -> dict[str, tuple[str, dict, dict[str, dict]]]:
    """Name to model, model options and feature options."""
    every: Callable[..., dict] = lambda **options: dict.fromkeys("abcdefgh", options)  # noqa: E731
    related = {
        "a": {"dominates": [configs.DominanceConfig("b")]},
        "e": {"reflects_trust_in": [configs.TrustConfig("c")]},
        "f": {"reflects_trust_in": [configs.TrustConfig("d", "trapezoid")]},
    }
    penalties = [configs.RegularizerConfig(name, l2=1e-4) for name in ("calib_hessian", "torsion")]
    ensemble = "CalibratedLatticeEnsemble"
    return {
        "linear": ("CalibratedLinear", {}, {}),
        "linear, convex": ("CalibratedLinear", {}, every(pwl_calibration_convexity=1)),
        "lattice": ("CalibratedLattice", {}, {}),
        "lattice, trusts and dominance": ("CalibratedLattice", {}, related),
        "ensemble, simplex": (ensemble, ENSEMBLE | {"interpolation": "simplex"}, {}),
        "ensemble, Kronecker": (
            ensemble,
            ENSEMBLE | {"parameterization": "kronecker_factored"},
            {},
        ),
        "ensemble, size 4": (ensemble, ENSEMBLE, every(lattice_size=4)),
        "ensemble, trusts and dominance": (ensemble, ENSEMBLE, related),
        "ensemble, learned keypoints": (
            ensemble,
            ENSEMBLE,
            every(pwl_calibration_input_keypoints_type="learned_interior"),
        ),
        "ensemble, output curve and penalties": (
            ensemble,
            ENSEMBLE | {"output_calibration": True, "regularizer_configs": penalties},
            {},
        ),
        "sets": ("AggregateFunction", {"middle_dimension": 3}, {}),
    }


def build(library: Any, case: str) -> Any:
    kind, options, own = cases(library.configs)[case]
    features = [
        library.configs.FeatureConfig(
            name,
            monotonicity=int(name in "abcd"),
            pwl_calibration_input_keypoints=np.linspace(0, 1, 20),
            **own.get(name, {}),
        )
        for name in "abcdefgh"
    ]
    outputs = np.linspace(0, 1, 10).tolist()
    config = getattr(library.configs, f"{kind}Config")(
        features, output_initialization=outputs, **options
    )
    return getattr(library.premade, kind)(config)


def measure(case: str) -> tuple[harness.Figures, harness.Figures]:
    import tensorflow as tf
    import tensorflow_lattice as tfl

    from tf_energy import lattice

    items = SET_SIZE if case == "sets" else 1
    values = np.random.default_rng(0).random((FEATURES, STEPS * BATCH, items), np.float32)
    labels = np.sqrt(values).mean(axis=(0, 2))[:, None]
    x = [tf.RaggedTensor.from_tensor(column) if items > 1 else column for column in values]
    some = [column[:PREDICT_ROWS] for column in x]

    def time(fit: Callable[[], object], predict: Callable[[], object]) -> harness.Figures:
        step = harness.median_seconds(fit, budget=0.4) / STEPS
        return {"step": step, "predict 4,096 rows": harness.median_seconds(predict, budget=0.2)}

    model, peer = build(lattice, case), build(tfl, case)
    model.compile("adam", "mse")
    ours = time(
        lambda: model.fit(x, labels, BATCH, verbose=0), lambda: model.predict(some, verbose=0)
    )
    xla = items == 1  # It cannot compile ragged batches.
    peer.compile("adam", "mse", jit_compile=xla, steps_per_execution=STEPS)
    batches = tf.data.Dataset.from_tensor_slices((tuple(x), labels)).batch(BATCH, True).cache()
    call = tf.function(peer, jit_compile=xla)
    return ours, time(lambda: peer.fit(batches, verbose=0), lambda: call(some).numpy())


def main() -> None:
    from tf_energy.lattice import configs

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(cases(configs)))
    metrics, ours, theirs = [], {}, {}
    for case in parser.parse_args().cases:
        own, peer = measure(case)
        for name in ("step", "predict 4,096 rows"):
            metrics.append(Metric(row := f"{case}: {name}", "ms"))
            ours[row], theirs[row] = own[name], peer[name]
    harness.report(f"{FEATURES} features, batch {BATCH}", metrics, ours, {"TFL": theirs})


if __name__ == "__main__":
    main()
