"""Test log-likelihood on binarized MNIST: exact with 16 hidden units, otherwise by AIS.

Every choice is made on training images. The test images are scored once for each reported model.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import keras
import numpy as np
from scipy.special import logsumexp
from sklearn.neural_network import BernoulliRBM

from benchmarks.rbm_data import mnist
from tf_energy import rbm

HELD_OUT = 5000
RATE = 0.01
CHAINS = 64
TEMPERATURES = 10_000
SKLEARN_SETTINGS = [(0.05, 128), (0.1, 128)]  # Rate and batch size.


def sixteen_units(train: np.ndarray, test: np.ndarray) -> None:
    longer = {"iters": 20_000, "steps": 3}
    schedule = keras.optimizers.schedules.CosineDecay(0.03, longer["iters"])
    runs: list[tuple[str, Any, int, dict[str, Any]]] = [
        (name, rbm.CenteredBinaryRBM, seed, {"bfloat16": name == "bfloat16"})
        for name in ("defaults", "bfloat16")
        for seed in range(3)
    ]
    runs.append(("defaults, plain model", rbm.BinaryRBM, 0, {}))
    runs.append(
        (
            "longer",
            rbm.CenteredBinaryRBM,
            0,
            {**longer, "optimizer": keras.optimizers.Adam(schedule)},
        )
    )
    print("| 16 hidden units | seed | seconds | training | test |\n|---|---|---|---|---|")
    for name, kind, seed, options in runs:
        start = time.perf_counter()
        model = rbm.initialize(kind(784, 16), train, seed=seed)
        rbm.pcd(model, train, seed=seed, progress=False, **options)
        seconds = time.perf_counter() - start
        fits = " | ".join(f"{np.mean(model.log_likelihood(v)):.2f}" for v in (train, test))
        print(f"| {name} | {seed} | {seconds:.0f} | {fits} |", flush=True)


def ours(train: np.ndarray, seconds: float, bfloat16: bool = False) -> rbm.RBM:
    """Trains for a time that includes compiling, over which the rate of Adam falls to 0."""
    deadline = time.perf_counter() + seconds

    def timer(optimizer: Any, **_: Any) -> bool:
        left = (deadline - time.perf_counter()) / seconds
        optimizer.learning_rate = RATE * left
        return left <= 0

    model = rbm.initialize(rbm.CenteredBinaryRBM(784, 500), train, seed=0)
    options: dict[str, Any] = {"steps": 10, "bfloat16": bfloat16, "seed": 0, "progress": False}
    options |= {"optimizer": keras.optimizers.Adam(RATE), "callback": timer, "callback_every": 20}
    rbm.pcd(model, train, iters=10**9, **options)
    return model


def scikit_learn(train: np.ndarray, seconds: float, rate: float, batch: int) -> rbm.RBM:
    """Its bare update, which is faster than `partial_fit`, on shuffled rows."""
    deadline, rng = time.perf_counter() + seconds, np.random.RandomState(0)
    model = BernoulliRBM(500, learning_rate=rate, batch_size=batch, n_iter=1, random_state=0)
    model.fit(train[:batch])
    while time.perf_counter() < deadline:
        model._fit(train[rng.randint(len(train), size=batch)], rng)
    parameters = model.intercept_visible_, model.intercept_hidden_, model.components_.T
    return rbm.BinaryRBM(*parameters, dtype="float32")


def log_z(model: rbm.RBM, train: np.ndarray, reverse: bool = False) -> float:
    init = rbm.initialize(model.visible.copy(), train, epsilon=1e-3)
    options: dict[str, Any] = {"nbetas": TEMPERATURES, "init": init, "seed": 0, "progress": False}
    if not reverse:
        return logsumexp(rbm.aise(model, nsamples=CHAINS, **options), b=1 / CHAINS)
    samples = model.sample_v_from_v(train[:CHAINS], steps=TEMPERATURES, seed=1)
    return -logsumexp(-rbm.raise_(model, samples, **options), b=1 / CHAINS)


def digit_shares(model: rbm.RBM, train: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Long-run samples, each labelled by the nearest of 6,000 training images."""
    known, counts = train[:6000], np.zeros(10)
    v = model.sample_v_from_v(train[-2 * CHAINS :], 3000, seed=0)
    for seed in range(1, 91):
        v = model.sample_v_from_v(v, 100, seed=seed).numpy()
        counts += np.bincount(labels[np.argmax(2 * v @ known.T - known.sum(1), 1)], minlength=10)
    return counts / counts.sum()


def defaults(images: np.ndarray, test: np.ndarray, options: argparse.Namespace) -> None:
    train, held_out = images[:-HELD_OUT], images[-HELD_OUT:]
    kind = rbm.BinaryRBM if options.plain else rbm.CenteredBinaryRBM
    model = rbm.initialize(kind(784, options.hidden), train, seed=options.seed)
    state = (rbm.ptt if options.ptt else rbm.pcd)(model, train, seed=options.seed, progress=False)
    estimates = {"AIS": log_z(model, train), "reverse AIS": log_z(model, train, reverse=True)}
    if isinstance(state, rbm.PTTState):
        estimates["running log Z"] = state.log_partition
    print(f"| {options.hidden} hidden units, defaults | held out | test |\n|---|---|---|")
    for name, z in estimates.items():
        fits = " | ".join(f"{np.mean(model.log_likelihood(v, z)):.2f}" for v in (held_out, test))
        print(f"| {name} | {fits} |", flush=True)
    with np.load(options.data / "images" / "mnist.npz") as archive:
        print(
            "\nShares of the digits:", digit_shares(model, train, archive["train_labels"]).round(3)
        )


def five_hundred_units(images: np.ndarray, test: np.ndarray, seconds: float) -> None:
    train, held_out = images[:-HELD_OUT], images[-HELD_OUT:]
    models = {
        "tf_energy": ours(train, seconds),
        "tf_energy, bfloat16": ours(train, seconds, bfloat16=True),
    }
    rivals = {
        f"scikit-learn, rate {rate}, batch {batch}": scikit_learn(train, seconds, rate, batch)
        for rate, batch in SKLEARN_SETTINGS
    }
    forward = {name: log_z(model, train) for name, model in (models | rivals).items()}
    fits = {
        k: np.mean(x.log_likelihood(held_out, forward[k])) for k, x in (models | rivals).items()
    }
    best = max(rivals, key=fits.__getitem__)
    print(f"\n| 500 hidden units, {seconds:g} s | held out, AIS | test, AIS | test, reverse AIS |")
    print("|---|---|---|---|")
    for name, model in (models | rivals).items():
        scores = " | "
        if name in (*models, best):
            bounds = forward[name], log_z(model, train, reverse=True)
            scores = " | ".join(f"{np.mean(model.log_likelihood(test, z)):.2f}" for z in bounds)
        print(f"| {name} | {fits[name]:.2f} | {scores} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with images/mnist.npz")
    parser.add_argument("hidden", type=int, choices=(16, 200, 500))
    parser.add_argument("--plain", action="store_true", help="a plain model, not a centered one")
    parser.add_argument("--ptt", action="store_true", help="train by ptt, not by pcd")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, help="with 500 units: race scikit-learn this long")
    options = parser.parse_args()
    train, test = mnist(options.data, "train"), mnist(options.data, "test")
    if options.hidden == 16:
        sixteen_units(train, test)
    elif options.seconds is None:
        defaults(train, test, options)
    else:
        five_hundred_units(train, test, options.seconds)


if __name__ == "__main__":
    main()
