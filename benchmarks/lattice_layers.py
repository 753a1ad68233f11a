"""Each lattice layer beside TensorFlow Lattice's: `python -m benchmarks.lattice_layers [NAME ...]`.

Both sides run the same loop with their own Keras's Adam, without and with XLA.
"""

import argparse
import dataclasses
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import tensorflow_lattice as tfl
import tf_keras

from benchmarks.harness import Figures, in_fresh_process, median_seconds, peak_bytes, seconds
from tf_energy import lattice

BATCH, STEPS_PER_CALL, PREDICTED_ROWS = 256, 10, 4096
UNIT = {"output_min": 0.0, "output_max": 1.0}
KEYPOINTS = np.linspace(0, 1, 20).tolist()


@dataclasses.dataclass(frozen=True)
class Case:
    """A callable made from either package and its Keras, and the shape and range of one row."""

    make: Callable[[Any, Any], Any]
    row: tuple[int, ...]
    high: Any = 1.0


def layer(name: str, *args: Any, **kwargs: Any) -> Callable[[Any, Any], Any]:
    """Returns the maker of one layer."""
    return lambda package, _: getattr(package.layers, name)(*args, **kwargs)


def ensemble(**kwargs: Any) -> Callable[[Any, Any], Any]:
    """Returns the maker of 50 lattices of rank 5 on 20 inputs, half of them increasing."""

    def make(package: Any, framework: Any) -> Any:
        x = framework.Input((20,))
        halves = {"increasing": x[:, :10], "unconstrained": x[:, 10:]}
        return framework.Model(x, package.layers.RTL(50, 5, **kwargs)(halves))

    return make


def calibrated_lattice(package: Any, framework: Any) -> Any:
    """Returns eight calibrators in front of a lattice."""
    curves = [
        package.layers.PWLCalibration(KEYPOINTS, monotonicity=i % 2, **UNIT) for i in range(8)
    ]
    body = package.layers.Lattice([2] * 8, monotonicities=[0, 1] * 4)
    return framework.Sequential([package.layers.ParallelCombination(curves), body])


def aggregation(package: Any, framework: Any) -> Any:
    """Returns the mean of a lattice over sets of 16 elements."""
    element = framework.Sequential(
        [framework.Input((4,)), package.layers.Lattice([3] * 4, monotonicities=[1] * 4)]
    )
    mean = package.layers.Aggregation(element)
    return _Function(
        lambda x, training: mean(
            tf.RaggedTensor.from_row_lengths(tf.reshape(x, [-1, 4]), [16] * x.shape[0]),
            training=training,
        ),
        element,
    )


def conditional_cdf(package: Any, framework: Any) -> Any:
    """Returns `cdf_fn` with 8 x 10 x 4 locations a row, from a dense layer."""
    dense = framework.layers.Dense(320)
    return _Function(
        lambda x, training: package.conditional_cdf.cdf_fn(
            x, tf.reshape(dense(x), [-1, 8, 10, 4]), units=4
        ),
        dense,
    )


def conditional_curve(package: Any, framework: Any) -> Any:
    """Returns `pwl_calibration_fn` with 8 curves of 20 keypoints a row, from a dense layer."""
    dense = framework.layers.Dense(8 * 38)

    def call(x: tf.Tensor, training: bool) -> tf.Tensor:
        gaps, rises = tf.split(tf.reshape(dense(x), [-1, 8, 38]), [18, 20], axis=2)
        return package.conditional_pwl_calibration.pwl_calibration_fn(
            x, gaps, rises, units=8, monotonicity="increasing"
        )

    return _Function(call, dense)


class _Function:
    def __init__(self, call: Callable[[tf.Tensor, bool], tf.Tensor], weights: Any) -> None:
        self._call, self._weights = call, weights

    def __call__(self, x: tf.Tensor, training: bool = False) -> tf.Tensor:
        return self._call(x, training)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._weights, name)


CASES = {
    "Lattice 2^8": Case(layer("Lattice", [2] * 8, monotonicities=[1] * 8, **UNIT), (8,)),
    "Lattice 3^4 x 16 units": Case(
        layer("Lattice", [3] * 4, 16, [1, 1, 0, 0], kernel_regularizer=("torsion", 0.0, 1e-3)),
        (16, 4),
        2,
    ),
    "Lattice 17^3": Case(layer("Lattice", [17] * 3, monotonicities=[1, 0, 0]), (3,), 16),
    "Lattice 10^5 free": Case(layer("Lattice", [10] * 5), (5,), 9),
    "Lattice simplex 2^10 x 8 units": Case(
        layer("Lattice", [2] * 10, 8, [1, 0] * 5, interpolation="simplex"), (8, 10)
    ),
    "Lattice 3^4 trusts": Case(
        layer("Lattice", [3] * 4, 1, [1, 1, 0, 0], None, [(0, 2, 1)], [(1, 3, 1)], **UNIT), (4,), 2
    ),
    "Lattice 6x6x5x7 all rules": Case(
        layer(
            "Lattice",
            [6, 6, 5, 7],
            1,
            [1, 1, 1, 0],
            [0, 0, 0, 1],
            [(0, 2, 1)],
            [(1, 3, -1)],
            [(0, 1)],
            [(0, 2)],
            **UNIT,
        ),
        (4,),
        [5, 5, 4, 6],
    ),
    "PWL monotone bounded": Case(layer("PWLCalibration", KEYPOINTS, monotonicity=1, **UNIT), (1,)),
    "PWL bounded x 16 units": Case(layer("PWLCalibration", KEYPOINTS, 16, **UNIT), (16,)),
    "PWL convex": Case(layer("PWLCalibration", KEYPOINTS, convexity=1, **UNIT), (1,)),
    "PWL learned x 16 units": Case(
        layer("PWLCalibration", KEYPOINTS, 16, input_keypoints_type="learned_interior"), (16,)
    ),
    "Categorical 100 x 16 units": Case(
        layer("CategoricalCalibration", 100, 16, monotonicities=[(0, 1), (1, 2)], **UNIT), (16,), 99
    ),
    "Linear 50": Case(
        layer("Linear", 50, 1, [1] * 50, [(0, 1), (1, 2)], normalization_order=1), (50,)
    ),
    "Kronecker 2^16 x 8 units": Case(
        layer("KroneckerFactoredLattice", 2, 8, 4, [1, 0] * 8), (8, 16)
    ),
    "Kronecker 5^8": Case(layer("KroneckerFactoredLattice", 5, 1, 4, [1, 0] * 4, **UNIT), (8,), 4),
    "RTL": Case(ensemble(), (20,)),
    "RTL simplex": Case(ensemble(interpolation="simplex"), (20,)),
    "RTL Kronecker": Case(
        ensemble(
            parameterization="kronecker_factored",
            kernel_initializer="kfl_random_monotonic_initializer",
        ),
        (20,),
    ),
    "CDF": Case(layer("CDF", 20, 8, input_scaling_type="learned_per_input"), (16,)),
    "ParallelCombination + Lattice": Case(calibrated_lattice, (8,)),
    "Aggregation": Case(aggregation, (16, 4), 2),
    "cdf_fn": Case(conditional_cdf, (8,)),
    "pwl_calibration_fn": Case(conditional_curve, (8,)),
    # The floor: what the call and the optimizer cost without any of these layers.
    "One bare weight": Case(lambda _, framework: framework.layers.Dense(1, use_bias=False), (1,)),
}


def measure(case: Case, package: Any, framework: Any, budget: float) -> list[float]:
    """Returns milliseconds for each column of the table."""
    random = np.random.default_rng(0)
    unit = random.random((max(PREDICTED_ROWS, STEPS_PER_CALL * BATCH), *case.row))
    x = tf.constant(unit * case.high, tf.float32)
    # Labels that rise and fall and leave [0, 1], so that the rules are at work.
    flat = unit.reshape(len(unit), -1)
    y = tf.constant(0.5 + 0.6 * np.sin(5 * flat[:, :1]) + 0.2 * flat[:, -1:], tf.float32)
    batches = [
        tf.reshape(v[: STEPS_PER_CALL * BATCH], [STEPS_PER_CALL, BATCH, *v.shape[1:]])
        for v in (x, y)
    ]
    model, optimizer = case.make(package, framework), framework.optimizers.Adam(0.01)
    model(x[:BATCH])
    optimizer.build(model.trainable_weights)

    def train(inputs: tf.Tensor, labels: tf.Tensor) -> None:
        def step(index: tf.Tensor) -> list[tf.Tensor]:
            with tf.GradientTape() as tape:
                errors = model(inputs[index], training=True) - labels[index]
                loss = tf.add_n([tf.reduce_mean(tf.square(errors)), *model.losses])
            weights = model.trainable_weights
            optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
            return [index + 1]

        tf.while_loop(lambda index: index < STEPS_PER_CALL, step, [0], parallel_iterations=1)

    times = []
    for jit in (False, True):
        steps = tf.function(train, jit_compile=jit, autograph=False)
        try:
            times.append(median_seconds(lambda f=steps: f(*batches), budget) / STEPS_PER_CALL)  # type: ignore[misc]
        except tf.errors.InvalidArgumentError:  # XLA lacks some operation.
            times.append(np.nan)
    predict = tf.function(lambda rows: model(rows), autograph=False)
    for rows in (x[:PREDICTED_ROWS], x[:1]):
        times.append(median_seconds(lambda r=rows: predict(r), budget / 2))  # type: ignore[misc]
    few = x[:4]
    times.append(median_seconds(lambda: model(few), budget / 2))
    return [1e3 * time for time in times]


def first_step(ours: bool) -> Figures:
    """Returns the cost of building a lattice of 147,456 vertices and taking one step."""
    package, framework = (lattice, keras) if ours else (tfl, tf_keras)
    x = np.random.default_rng(0).random((100, 2, 16), "float32")
    rising, turning = ([int(i in chosen) for i in range(16)] for chosen in ((3, 4, 10), (1,)))

    def start() -> None:
        body = package.layers.Lattice([3, 3] + [2] * 14, 2, rising, turning, [(3, 2, 1)], **UNIT)
        model = framework.Sequential([framework.Input((2, 16)), body])
        model.compile(framework.optimizers.Adagrad(1000.0), "mse")
        model.train_on_batch(x, np.sin(x.sum(-1)))

    return {"seconds": seconds(start), "GB": peak_bytes() / 2**30}


def main() -> None:
    """Prints a Markdown table. Each cell is TFL's milliseconds, ours, and their ratio."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="run only the cases that contain one of these")
    parser.add_argument("--budget", type=float, default=0.15, help="seconds for each figure")
    parser.add_argument("--first-step", action="store_true", help="time a large lattice's start")
    options = parser.parse_args()
    if options.first_step:
        for name, is_ours in (("TFL", False), ("ours", True)):
            figures = in_fresh_process(first_step, is_ours)
            print(name, *(f"{value:.2f} {unit}" for unit, value in figures.items()), sep=", ")
        return
    print("| | step | step under XLA | predict 4,096 rows | predict one row | eager, 4 rows |")
    print("|---" * 6 + "|")
    for name, case in CASES.items():
        if any(part in name for part in options.names or [""]):
            theirs = measure(case, tfl, tf_keras, options.budget)
            ours = measure(case, lattice, keras, options.budget)
            cells = [f"{a:.3g} / {b:.3g} = {a / b:.1f}x" for a, b in zip(theirs, ours, strict=True)]
            print("|", " | ".join([name, *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
