"""Tempering and training on clusters, and the coverage of `rbm.evidence`, against exact answers."""

import argparse
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tf_energy import rbm

CLUSTER_SHARES = [0.5, 0.25, 0.15, 0.1]
NOISES = [0.1, 0.08, 0.065, 0.05]  # Less noise makes higher barriers.
PIXELS, HIDDEN, UPDATES = 100, 8, 1000
CHAINS, DRAWS, STEPS = 16, 2000, 10
EXACT_SAMPLES = 400_000


def clusters(noise: float) -> tuple[np.ndarray, np.ndarray]:
    """Noisy copies of four patterns, and the patterns."""
    rng = np.random.default_rng(0)
    patterns = rng.integers(0, 2, (len(CLUSTER_SHARES), PIXELS))
    data = patterns[rng.choice(len(patterns), 2000, p=CLUSTER_SHARES)]
    return data ^ (rng.uniform(size=data.shape) < noise), patterns


def nested_sequences() -> tuple[np.ndarray, np.ndarray]:
    """One-hot DNA of 60 sites from two families, each with three subfamilies, and their centres."""
    rng = np.random.default_rng(1)

    def mutated(codes: np.ndarray, rate: float) -> np.ndarray:
        return (
            codes + (rng.uniform(size=codes.shape) < rate) * rng.integers(1, 4, codes.shape)
        ) % 4

    centres = mutated(np.repeat(rng.integers(0, 4, (2, 60)), 3, 0), 0.3)
    data = mutated(centres[rng.choice(6, 2000, p=[0.35, 0.15, 0.1, 0.2, 0.12, 0.08])], 0.08)
    return np.eye(4)[data], np.eye(4)[centres]


def blobs() -> tuple[np.ndarray, np.ndarray]:
    """Five well-separated normal clusters in 30 dimensions, and their centres."""
    rng = np.random.default_rng(2)
    centres = rng.normal(size=(5, 30))
    chosen = rng.choice(5, 2000, p=[0.4, 0.25, 0.15, 0.12, 0.08])
    return centres[chosen] + rng.normal(0, 0.6, (2000, 30)), centres


def modes(v: Any, patterns: np.ndarray) -> np.ndarray:
    """Which pattern is nearest, one-hot."""
    flat = patterns.reshape(len(patterns), -1).astype(np.float32)
    rows = np.reshape(v, (*v.shape[: len(v.shape) - patterns.ndim + 1], -1))
    return np.eye(len(flat))[np.argmax(2 * rows @ flat.T - np.square(flat).sum(1), -1)]


def exact_weights(model: rbm.RBM, patterns: np.ndarray) -> np.ndarray:
    return modes(rbm.RBMDistribution(model).sample(EXACT_SAMPLES, seed=0), patterns).mean(0)


def clustered(noise: float) -> tuple[rbm.RBM, list[rbm.RBM], np.ndarray]:
    """A model trained on the clusters, its checkpoints, and the patterns."""
    data, patterns = clusters(noise)
    model, history = rbm.initialize(rbm.BinaryRBM(PIXELS, HIDDEN), data, seed=0), rbm.History()
    optimizer, variables = keras.optimizers.Adam(0.01), model.trainable_variables
    law, rows = rbm.RBMDistribution(model), tf.constant(data, tf.float32)

    # The exact gradient, since PCD is stuck too and would leave the weights of the modes to chance.
    @tf.function(autograph=False)
    def update() -> None:
        with tf.GradientTape() as tape:
            loss = -tf.reduce_mean(law.log_prob(rows))
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))

    for iteration in range(1, UPDATES + 1):
        update()
        history(model, iteration)
    history.record(model, UPDATES)
    return model, history.models, patterns


def mixing(model: rbm.RBM, checkpoints: list[rbm.RBM], patterns: np.ndarray) -> None:
    @tf.function(jit_compile=True, autograph=False)
    def gibbs_chains() -> tf.Tensor:
        # As many sweeps as a ladder of 12 rungs makes.
        start = tf.constant(np.tile(patterns[-1], (CHAINS, 1)), tf.float32)
        kernel = rbm.GibbsKernel(model, 12 * STEPS)
        return tfp.mcmc.sample_chain(DRAWS, start, kernel=kernel, trace_fn=None, seed=(0, 0))

    options: dict[str, Any] = {"chains": CHAINS, "steps": STEPS, "seed": 0, "progress": False}
    profile = checkpoints[0].plain().visible
    samplers: dict[str, Callable[[], Any]] = {
        "Gibbs, from the last pattern": gibbs_chains,
        "parallel tempering": lambda: rbm.parallel_tempering(model, DRAWS, **options),
        "the same, `init` near the data": lambda: rbm.parallel_tempering(
            model, DRAWS, init=profile, **options
        ),
        "trajectory tempering": lambda: rbm.trajectory_tempering(checkpoints, DRAWS, **options),
    }
    exact = exact_weights(model, patterns)
    print(
        "| | weights of the modes | R-hat | effective samples | seconds | a second | round trips |"
    )
    print(f"|---|---|---|---|---|---|---|\n| exact | {exact.round(3)} | | | | | |")
    for name, sampler in samplers.items():
        start = time.perf_counter()
        result = sampler()
        took = time.perf_counter() - start
        visits = modes(getattr(result, "samples", result), patterns)
        # A mode that no chain ever enters or leaves gives NaN, which counts as no samples.
        sizes = tfp.mcmc.effective_sample_size(visits, cross_chain_dims=1)
        effective = np.nan_to_num(sizes).min()
        print(
            f"| {name} | {visits.mean((0, 1)).round(3)} "
            f"| {np.max(tfp.mcmc.potential_scale_reduction(visits)):.3f} | {effective:,.0f} "
            f"| {took:.1f} | {effective / took:,.0f} "
            f"| {np.sum(getattr(result, 'round_trips', 0)):,} |",
            flush=True,
        )


def training(seeds: list[int], only: str) -> None:
    """Trains with defaults. Errors of weights are the largest over the modes."""
    highest = clusters(NOISES[-1])
    dna = rbm.RBM(rbm.Potts(shape=(60, 4)), rbm.Spin(shape=12))
    real = rbm.CenteredRBM(rbm.Gaussian(shape=30), rbm.Binary(shape=10))
    cases = {
        "four patterns, centered": (rbm.CenteredBinaryRBM(PIXELS, HIDDEN), *highest),
        "four patterns, plain": (rbm.BinaryRBM(PIXELS, HIDDEN), *highest),
        "nested DNA families": (dna, *nested_sequences()),
        "normal clusters": (real, *blobs()),
    }
    print("| | | seed | log-likelihood | model against data | samples against model | log Z |")
    print("|---|---|---|---|---|---|---|")
    for name, (blank, data, patterns) in cases.items():
        if only not in name:
            continue
        shares = modes(data, patterns).mean(0)
        for train, seed in [*((rbm.ptt, seed) for seed in seeds), (rbm.pcd, seeds[0])]:
            model = rbm.initialize(blank.copy(), data, seed=seed)
            state = train(model, data, seed=seed, progress=False)
            exact, errors = exact_weights(model, patterns), " | "
            if isinstance(state, rbm.PTTState):
                drawn = modes(state.sample(CHAINS * DRAWS, seed=seed), patterns).mean(0)
                error = state.log_partition - float(model.log_partition())
                errors = f"{abs(drawn - exact).max():.3f} | {abs(error):.3f}"
            fit = np.mean(model.log_likelihood(data))
            print(
                f"| {name} | `{train.__name__}` | {seed} | {fit:.2f} "
                f"| {abs(exact - shares).max():.3f} | {errors} |",
                flush=True,
            )


def coverage(trained: rbm.RBM, runs: int) -> None:
    rng = np.random.default_rng(0)

    def weights(size: float, *shape: int) -> np.ndarray:
        return rng.normal(0, size, shape)

    models = {
        "spins 40 x 14": rbm.SpinRBM(40, 14, weights(0.3, 40, 14), dtype="float32"),
        "Potts 7 x 4, 6 dReLU": rbm.RBM(
            rbm.Potts(shape=(7, 4)), rbm.dReLU(shape=(6,)), weights(0.3, 7, 4, 6)
        ),
        "Gaussian 20, 8 binary": rbm.RBM(
            rbm.Gaussian(shape=(20,)), rbm.Binary(shape=(8,)), weights(0.5, 20, 8)
        ),
        "the clustered model": trained,
    }
    print("\n| | betas | reliable | `interval` holds | forward alone, of the reliable |")
    print("|---|---|---|---|---|")
    for name, model in models.items():
        truth, law = float(model.log_partition()), rbm.RBMDistribution(model)
        data = np.asarray(law.sample((runs, 256), seed=0))
        for nbetas in (10, 300):
            results = [
                rbm.evidence(model, rows, method="ais", nbetas=nbetas, seed=seed, progress=False)
                for seed, rows in enumerate(data)
            ]
            held = sum(r.interval[0] <= truth <= r.interval[1] for r in results)
            near = [
                abs(r.log_partition - truth) <= 1.96 * r.standard_error
                for r in results
                if r.reliable
            ]
            print(f"| {name} | {nbetas} | {len(near)} | {held} | {sum(near)} of {len(near)} |")
    print(f"\nThe last model with defaults; its exact log Z is {truth:.3f}.")
    print(rbm.evidence(model, data[0], method="ais", seed=0, progress=False))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100, help="for each row of the coverage table")
    parser.add_argument(
        "--train", type=int, nargs="+", metavar="SEED", help="compare ptt and pcd instead"
    )
    parser.add_argument("--only", default="", help="with --train: cases with this in their name")
    options = parser.parse_args()
    if options.train:
        training(options.train, options.only)
        return
    for noise in NOISES:
        print(f"\nNoise {noise}\n")
        model, checkpoints, patterns = clustered(noise)
        mixing(model, checkpoints, patterns)
    if options.runs:
        coverage(model, options.runs)


if __name__ == "__main__":
    main()
