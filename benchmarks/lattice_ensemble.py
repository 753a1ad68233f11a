"""Times calibrated lattice ensembles beside tensorflow-lattice (TFL).

Both sides build the same RTL ensemble: half the features monotone, separate calibrators, Adam.
Ours runs through plain compile, fit and predict on NumPy data. TFL runs with and without XLA,
with many steps a call on batches prepared in advance, and predicts through a bare tf.function;
each row counts its better figure.
"""

import argparse
import dataclasses
import functools
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks import harness
from benchmarks.harness import Figures, Metric

EPOCH_STEPS = 64
FIRST_STEPS = 4
PREDICT_ROWS = {"4,096 rows": 4096, "one row": 1}
CATEGORIES = 10


@dataclasses.dataclass(frozen=True)
class Workload:
    """The shape of an ensemble and its data. The last `strings` features are categories."""

    features: int = 20
    lattices: int = 50
    rank: int = 5
    size: int = 2
    keypoints: int = 20
    batch: int = 256
    strings: int = 0
    interpolation: str = "hypercube"

    def is_category(self, index: int) -> bool:
        return index >= self.features - self.strings


WORKLOADS = {
    "small": Workload(),
    "large": Workload(features=50, lattices=200, rank=8),
    "strings": Workload(strings=5),
}
METRICS = [
    Metric("step", "ms"),
    Metric("construction to first steps", "s"),
    Metric("predict 4,096 rows", "ms"),
    Metric("predict one row", "ms"),
    Metric("exported, 4,096 rows", "ms"),
    Metric("exported, one row", "ms"),
    Metric("peak memory", "GB"),
]


def make_data(workload: Workload) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Returns `(rows,)` columns, categories as integer codes, and `(rows, 1)` labels."""
    rng = np.random.default_rng(0)
    rows = max(EPOCH_STEPS * workload.batch, *PREDICT_ROWS.values())
    x = rng.uniform(size=(workload.features, rows)).astype(np.float32)
    labels = np.sqrt(x).mean(axis=0) + x[0] * x[-1] + rng.normal(0, 0.1, rows)
    columns = {
        f"x{i}": (column * CATEGORIES).astype(np.int32) if workload.is_category(i) else column
        for i, column in enumerate(x)
    }
    return columns, labels[:, None].astype(np.float32)


def make_config(
    configs: Any, workload: Workload, feature_options: list[dict], **options: Any
) -> Any:
    """The same config from either library's `configs` module."""
    features = [
        configs.FeatureConfig(
            f"x{i}",
            lattice_size=workload.size,
            monotonicity=int(i < workload.features // 2 and not workload.is_category(i)),
            pwl_calibration_num_keypoints=workload.keypoints,
            **extra,
        )
        for i, extra in enumerate(feature_options)
    ]
    return configs.CalibratedLatticeEnsembleConfig(
        features,
        lattices="rtl_layer",
        num_lattices=workload.lattices,
        lattice_rank=workload.rank,
        interpolation=workload.interpolation,
        **options,
    )


def step_seconds(fit: Callable[[int], object]) -> float:
    """Times one whole `fit(epochs)` of about two seconds, or of one epoch if that is longer."""
    epoch = harness.seconds(lambda: fit(1))
    if epoch < 4:  # It may have compiled, so time it again.
        epoch = harness.seconds(lambda: fit(1))
    epochs = max(1, round(2 / epoch))
    return harness.seconds(lambda: fit(epochs)) / (epochs * EPOCH_STEPS)


def time_predictions(prefix: str, predict: Callable, first_rows: Callable[[int], Any]) -> Figures:
    return {
        f"{prefix} {name}": harness.median_seconds(functools.partial(predict, first_rows(rows)))
        for name, rows in PREDICT_ROWS.items()
    }


def time_export(folder: str, columns: dict[str, np.ndarray]) -> Figures:
    import tensorflow as tf

    loaded = tf.saved_model.load(folder)
    serve = loaded.signatures["serving_default"]
    specs = serve.structured_input_signature[1]

    def first_rows(rows: int) -> dict:
        return {name: tf.constant(columns[name][:rows], specs[name].dtype) for name in specs}

    return time_predictions("exported,", lambda feeds: serve(**feeds), first_rows)


def measure_ours(workload: Workload, form: str) -> Figures:
    import pandas as pd

    import tf_energy
    from tf_energy import lattice

    codes, labels = make_data(workload)
    words = np.array([f"category {code}" for code in range(CATEGORIES)], object)
    columns = {name: words[c] if c.dtype.kind == "i" else c for name, c in codes.items()}

    def first_rows(rows: int) -> Any:
        part = {name: column[:rows] for name, column in columns.items()}
        if form == "matrix":
            return np.column_stack(list(part.values()))
        return pd.DataFrame(part) if form == "frame" else part

    def fit(steps: int) -> Callable[[int], object]:
        x, y = first_rows(steps * workload.batch), labels[: steps * workload.batch]
        return lambda epochs: model.fit(x, y, batch_size=workload.batch, epochs=epochs, verbose=0)

    start = time.perf_counter()
    config = make_config(lattice.configs, workload, [{}] * workload.features)
    model = lattice.premade.from_data(config, columns, labels)
    model.compile("adam", "mse")
    fit(FIRST_STEPS)(1)
    figures = {"construction to first steps": time.perf_counter() - start}
    figures["step"] = step_seconds(fit(EPOCH_STEPS))
    figures |= time_predictions("predict", lambda x: model.predict(x, verbose=0), first_rows)
    figures["peak memory"] = harness.peak_bytes()
    with tempfile.TemporaryDirectory() as base:
        return figures | time_export(tf_energy.export(model, base), columns)


def measure_peer(workload: Workload, form: str, xla: bool) -> Figures:
    import tensorflow as tf
    import tensorflow_lattice as tfl

    columns, labels = make_data(workload)
    rows = (tuple(column[:, None] for column in columns.values()), labels)
    batches = tf.data.Dataset.from_tensor_slices(rows).batch(workload.batch, drop_remainder=True)
    batches = batches.take(EPOCH_STEPS).cache()
    list(batches)

    start = time.perf_counter()
    levels = np.linspace(0, 1, workload.keypoints)
    options: list[dict] = [
        {"num_buckets": CATEGORIES}
        if column.dtype.kind == "i"
        else {"pwl_calibration_input_keypoints": np.quantile(column, levels).tolist()}
        for column in columns.values()
    ]
    span = [float(labels.min()), float(labels.max())]
    config = make_config(tfl.configs, workload, options, output_initialization=span)
    model = tfl.premade.CalibratedLatticeEnsemble(config)
    model.compile("adam", "mse", jit_compile=xla, steps_per_execution=EPOCH_STEPS)
    model.fit(batches.take(FIRST_STEPS), verbose=0)
    figures = {"construction to first steps": time.perf_counter() - start}
    figures["step"] = step_seconds(lambda epochs: model.fit(batches, epochs=epochs, verbose=0))

    def call(x: Any) -> Any:
        parts = tf.unstack(x, axis=1) if tf.is_tensor(x) else [x[name] for name in columns]
        return {"output": model([part[:, None] for part in parts])}

    def first_rows(rows: int) -> Any:
        part = {name: column[:rows] for name, column in columns.items()}
        return np.column_stack(list(part.values())) if form == "matrix" else part

    specs = {name: tf.TensorSpec([None], column.dtype, name) for name, column in columns.items()}
    signature = tf.TensorSpec([None, workload.features]) if form == "matrix" else specs
    predict = tf.function(call, input_signature=[signature], jit_compile=xla, autograph=False)
    figures |= time_predictions("predict", lambda x: predict(x)["output"].numpy(), first_rows)
    figures["peak memory"] = harness.peak_bytes()
    if xla:  # A stock server cannot run it.
        return figures
    root = tf.Module()
    root.weights = list(model.weights)
    with tempfile.TemporaryDirectory() as folder:
        tf.saved_model.save(root, folder, tf.function(call, input_signature=[specs]))
        return figures | time_export(folder, columns)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(WORKLOADS)}; default: all")
    parser.add_argument("--only", choices=["ours", "peer"], help="time one side")
    parser.add_argument("--inputs", choices=["dict", "frame", "matrix"], default="dict")
    shape = parser.add_argument_group("shape", "Changes the named workloads, or else `small`.")
    for field in dataclasses.fields(Workload):
        shape.add_argument(f"--{field.name}", type=type(field.default), default=argparse.SUPPRESS)
    changes = vars(parser.parse_args())
    names, only, form = (changes.pop(key) for key in ("workloads", "only", "inputs"))
    if unknown := set(names) - set(WORKLOADS):
        parser.error(f"unknown workloads: {', '.join(sorted(unknown))}")

    for name in names or (["small"] if changes else WORKLOADS):
        workload = dataclasses.replace(WORKLOADS[name], **changes)
        given = "dict" if form == "matrix" and workload.strings else form
        ours = {} if only == "peer" else harness.in_fresh_process(measure_ours, workload, given)
        settings = {} if only == "ours" else {"TFL RTL": False, "TFL RTL + XLA": True}
        peers = {
            setting: harness.in_fresh_process(measure_peer, workload, given, xla)
            for setting, xla in settings.items()
        }
        harness.report(f"{workload}, inputs as a {given}", METRICS, ours, peers)


if __name__ == "__main__":
    main()
