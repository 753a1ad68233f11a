"""Times each public feature as a user calls it: the first call, then few rows and many.

Each group runs in a fresh process. Peers are TensorFlow Lattice (TFL), scikit-learn and plain
Keras, called in the same way as ours; the ratio, peer over ours, stands in brackets.
"""

import argparse
import functools
import io
import itertools
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from benchmarks import harness
from benchmarks.harness import Figures

FEW, MANY = 37, 20_011
RANDOM = np.random.default_rng(0)
X = RANDOM.random((MANY, 7), np.float32)
Y = X[:, 0] + X[:, 1] * X[:, 2] + RANDOM.normal(0, 0.1, MANY).astype(np.float32)
TABLE = pd.DataFrame(X, columns=list("abcdefg"))
TEXT = TABLE.assign(g=RANDOM.choice([f"job {index}" for index in range(13)], MANY))


class Case(NamedTuple):
    """A call on some rows, given as a slice. If not `by_rows`, a whole job that ignores them."""

    name: str
    ours: Callable[[slice], object]
    peer: Callable[[slice], object] | None = None
    by_rows: bool = True


def job(name: str, ours: Callable[[], object], peer: Callable[[], object] | None = None) -> Case:
    return Case(name, lambda _: ours(), peer and (lambda _: peer()), by_rows=False)


def export(model: Any) -> None:
    import tf_energy

    with tempfile.TemporaryDirectory() as folder:
        tf_energy.export(model, folder)


def batches(features: Any, labels: np.ndarray, rows: slice, size: int = 96) -> Any:
    import tensorflow as tf

    columns = tf.nest.map_structure(lambda column: column[rows], (features, labels))
    return tf.data.Dataset.from_tensor_slices(columns).batch(size)


def layers() -> Iterator[Case]:
    import tensorflow as tf
    import tensorflow_lattice as tfl

    from tf_energy import lattice

    def calls(library: Any) -> dict[str, tuple[Any, np.ndarray]]:
        made, curve = library.layers, np.linspace(0, 1, 11)
        locations, outputs = tf.constant(RANDOM.random((1, 7, 9, 1), np.float32)), tf.ones((1, 11))
        pwl = library.conditional_pwl_calibration.pwl_calibration_fn
        return {
            "PWLCalibration": (made.PWLCalibration(curve, monotonicity=1), X[:, :1]),
            "CategoricalCalibration": (made.CategoricalCalibration(9), (X[:, :1] * 9).astype(int)),
            "Lattice": (made.Lattice([3, 2, 2, 2, 3], monotonicities=[1] * 5), X[:, :5]),
            "Lattice, simplex": (made.Lattice([2] * 7, interpolation="simplex"), X),
            "KroneckerFactoredLattice": (made.KroneckerFactoredLattice(3), X),
            "Linear": (made.Linear(7), X),
            "RTL": (made.RTL(11, 3), X),
            "CDF": (made.CDF(9), X),
            "ParallelCombination": (
                made.ParallelCombination([made.PWLCalibration(curve) for _ in range(7)]),
                X,
            ),
            "cdf_fn": (lambda x: library.conditional_cdf.cdf_fn(x, locations), X),
            "pwl_calibration_fn": (lambda x: pwl(x, outputs[:, 2:], outputs), X[:, :1]),
        }

    def eagerly(function: Any, x: np.ndarray) -> Callable[[slice], object]:
        return lambda rows: function(tf.constant(x[rows]))

    theirs = calls(tfl)
    for name, own in calls(lattice).items():
        yield Case(name, eagerly(*own), eagerly(*theirs[name]))


def premade() -> Iterator[Case]:
    import keras
    import tensorflow_lattice as tfl

    from tf_energy import lattice

    def config(library: Any, **options: Any) -> Any:
        features = [library.configs.FeatureConfig(n, monotonicity=1, **options) for n in "abcdef"]
        return library.configs.CalibratedLatticeEnsembleConfig(
            [*features, library.configs.FeatureConfig("g", **options)],
            "rtl_layer",
            num_lattices=11,
            lattice_rank=3,
            output_initialization=[0.0, 2.0],
        )

    points = {"pwl_calibration_input_keypoints": np.linspace(0, 1, 10).tolist()}
    model = lattice.premade.CalibratedLatticeEnsemble(config(lattice, **points))
    peer = tfl.premade.CalibratedLatticeEnsemble(config(tfl, **points))
    for each in (model, peer):
        each.compile("adam", "mse", jit_compile=True)
    columns = tuple(X.T[:, :, None])

    def listed(rows: slice) -> list[np.ndarray]:
        return [column[rows] for column in columns]

    calls: dict[str, Callable[[Any, slice], object]] = {
        "call": lambda m, rows: m(listed(rows)),
        "predict": lambda m, rows: m.predict(listed(rows), 4096, verbose=0),
        "predict, dataset": lambda m, rows: m.predict(batches(columns, Y, rows), verbose=0),
        "train_on_batch": lambda m, rows: m.train_on_batch(listed(rows), Y[rows]),
        "fit": lambda m, rows: m.fit(listed(rows), Y[rows], 96, verbose=0),
        "fit, dataset": lambda m, rows: m.fit(batches(columns, Y, rows), shuffle=False, verbose=0),
        "evaluate": lambda m, rows: m.evaluate(listed(rows), Y[rows], 96, verbose=0),
    }
    for name, call in calls.items():
        yield Case(name, functools.partial(call, model), functools.partial(call, peer))
    texts = lattice.premade.from_data(config(lattice), TEXT, Y)
    coded = TEXT.astype({"g": "category"})
    yield Case("predict, DataFrame with text", lambda rows: texts.predict(TEXT[rows], verbose=0))
    yield Case("predict, with a Categorical", lambda rows: texts.predict(coded[rows], verbose=0))
    yield job("from_data", lambda: lattice.premade.from_data(config(lattice), TEXT, Y))
    yield job("from_tfl", lambda: lattice.premade.from_tfl(peer))
    yield job("certify", lambda: lattice.certify(texts))
    yield job("export", lambda: export(texts))
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/model.keras"
        yield job("save", lambda: model.save(path))
        yield job("load", lambda: keras.saving.load_model(path))


def scikit() -> Iterator[Case]:
    from sklearn.ensemble import HistGradientBoostingRegressor
    from sklearn.neural_network import BernoulliRBM

    from tf_energy import lattice, rbm

    model = lattice.LatticeRegressor({"a": "increasing"}, random_state=0)
    trees = HistGradientBoostingRegressor(monotonic_cst={"a": 1})
    x, y = TABLE[:3001], Y[:3001]
    yield job("LatticeRegressor.fit, 3,001 rows", lambda: model.fit(x, y), lambda: trees.fit(x, y))
    yield Case(
        "LatticeRegressor.predict",
        lambda rows: model.predict(TABLE[rows]),
        lambda rows: trees.predict(TABLE[rows]),
    )
    explain = lattice.explain
    yield job("contributions, 37 rows", lambda: explain.contributions(model, x[:FEW], background=x))
    yield job("importance", lambda: explain.importance(model, x))
    yield job("partial_dependence", lambda: explain.partial_dependence(model, x, "a"))
    yield job("plot_shapes", lambda: lattice.plots.plot_shapes(model, x))

    bits = (RANDOM.random((MANY, 150)) < 0.3).astype(np.float32)
    own = rbm.RBMTransformer(70, batch_size=50, n_iter=3)
    peer = BernoulliRBM(n_components=70, batch_size=50, n_iter=3)
    yield job("RBMTransformer.fit", lambda: own.fit(bits), lambda: peer.fit(bits))

    def method(estimator: Any, name: str) -> Callable[[slice], object]:
        return lambda rows: getattr(estimator, name)(bits[rows])

    for name in ("transform", "score_samples", "gibbs"):
        yield Case(f"RBMTransformer.{name}", method(own, name), method(peer, name))
    yield Case("RBMTransformer.partial_fit", method(own, "partial_fit"))


def rbms() -> Iterator[Case]:
    import keras

    from tf_energy import rbm

    v = (RANDOM.random((MANY, 150)) < 0.3).astype(np.float32)
    model = rbm.initialize(rbm.CenteredRBM(rbm.Binary(shape=150), rbm.dReLU(shape=70)), v, seed=0)
    small = rbm.initialize(rbm.BinaryRBM(150, 17), v, seed=0)
    h = model.sample_h_from_v(v).numpy()
    network = keras.Sequential([keras.Input((150,)), rbm.KerasLayer(model)])
    law = rbm.RBMDistribution(model, log_partition=0.0)
    calls: dict[str, Callable[[np.ndarray], object]] = {
        "free_energy": model.free_energy,
        "energy": lambda x: model.energy(x, h[: len(x)]),
        "inputs_h_from_v": model.inputs_h_from_v,
        "mean_h_from_v": model.mean_h_from_v,
        "total_meanvar_h_from_v": model.total_meanvar_h_from_v,
        "free_energy_gradient": model.free_energy_gradient,
        "layer.cgf": lambda x: model.hidden.cgf(h[: len(x)]),
        "layer.sample_from_inputs": lambda x: model.hidden.sample_from_inputs(h[: len(x)]),
        "sample_h_from_v": model.sample_h_from_v,
        "sample_v_from_v": model.sample_v_from_v,
        "sample_h_from_h": lambda x: model.sample_h_from_h(h[: len(x)]),
        "metropolis": lambda x: rbm.metropolis(model, x, 2.0),
        "sample_clamped": lambda x: rbm.sample_clamped(model, x, sites=[0, 1], steps=1),
        "log_likelihood": lambda x: model.log_likelihood(x, 0.0),
        "log_pseudolikelihood": model.log_pseudolikelihood,
        "KerasLayer": network,
        "RBMDistribution.log_prob": law.log_prob,
        "initialize": lambda x: rbm.initialize(model.copy(), x),
    }
    for name, call in calls.items():
        yield Case(name, functools.partial(lambda f, rows: f(v[rows]), call))
    yield job("pcd, 300 updates", lambda: rbm.pcd(model.copy(), v, iters=300))
    yield job("log_partition, 2^17 states", small.log_partition)
    yield job("aise, 1,000 sweeps", lambda: rbm.aise(model, nbetas=1000, nsamples=FEW))
    yield job("evidence", lambda: rbm.evidence(model, v[:3001], nbetas=300, chains=FEW))
    yield job("parallel_tempering", lambda: rbm.parallel_tempering(small, 100, warmup=100))
    yield job("standardize_from_data", lambda: rbm.standardize_from_data(rbm.standardize(model), v))
    yield job("export", lambda: export(model))
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/model.h5"
        yield job("save", lambda: rbm.save(model, path, overwrite=True))
        yield job("load", lambda: rbm.load(path))


def sequences() -> Iterator[Case]:
    from tf_energy import rbm

    family = rbm.simulate_family(5003, sites=41, contacts=15, seed=0).alignment
    fitted: list[rbm.RBM] = []
    with tempfile.TemporaryDirectory() as folder:
        yield job("write_fasta", lambda: family.write_fasta(f"{folder}/a.fa", overwrite=True))
        yield job("read_alignment", lambda: rbm.read_alignment(f"{folder}/a.fa"))
    yield job("weights", lambda: family[1:].weights())
    yield job(
        "fit_family, 200 updates", lambda: fitted.append(rbm.fit_family(family, 30, iters=200))
    )
    yield job("contact_scores", lambda: rbm.contact_scores(fitted[0], family))
    yield job("mutation_scores", lambda: rbm.mutation_scores(fitted[0], family[0]))
    yield job("sample_sequences", lambda: rbm.sample_sequences(fitted[0], family, 300, steps=50))
    yield job("compare_statistics", lambda: rbm.compare_statistics(family, family[:300]))


def estimators() -> Iterator[Case]:
    import keras

    from tf_energy import adanet, estimator, lattice

    def network() -> keras.Model:
        return keras.Sequential([keras.layers.Dense(48, "relu"), keras.layers.Dense(1)])

    def arrays(rows: slice) -> estimator.Arrays:
        return estimator.Arrays(X[rows], Y[rows], batch_size=96, epochs=1)

    head, peer = estimator.RegressionHead(), network()
    peer.compile("adam", "mse", jit_compile=True, steps_per_execution=32)
    own = estimator.Estimator(network(), head)
    yield Case(
        "train, Arrays",
        lambda rows: own.train(arrays(rows)),
        lambda rows: peer.fit(X[rows], Y[rows], 96, verbose=0),
    )
    yield Case(
        "train, dataset",
        lambda rows: own.train(batches(X, Y, rows)),
        lambda rows: peer.fit(batches(X, Y, rows), shuffle=False, verbose=0),
    )
    yield Case(
        "evaluate",
        lambda rows: own.evaluate(arrays(rows)),
        lambda rows: peer.evaluate(X[rows], Y[rows], 4096, verbose=0),
    )
    yield Case(
        "predict",
        lambda rows: list(own.predict(arrays(rows))),
        lambda rows: peer.predict(X[rows], 4096, verbose=0),
    )
    config = lattice.configs.CalibratedLatticeEnsembleConfig(num_lattices=11, lattice_rank=3)
    makers: dict[str, Callable[[], Any]] = {
        "CannedRegressor": lambda: lattice.estimators.CannedRegressor(config),
        "simple_dnn": lambda: adanet.Estimator(head, adanet.simple_dnn.Generator(), 300),
        "AutoEnsembleEstimator": lambda: adanet.AutoEnsembleEstimator(head, [network()], 300),
    }

    def cases(name: str, make: Callable[[], Any]) -> Iterator[Case]:
        data, fitted = estimator.Arrays(TEXT if "Canned" in name else TABLE, Y), []
        yield job(f"{name}, 600 steps", lambda: fitted.append(make().train(data, steps=600)))
        yield Case(
            f"{name}.predict",
            lambda rows: list(fitted[0].predict(estimator.Arrays(data.table.take(rows).features))),  # type: ignore[arg-type]
        )
        yield job(f"{name}, export", lambda: export(fitted[0]))

    yield from itertools.chain.from_iterable(itertools.starmap(cases, makers.items()))


GROUPS = {each.__name__: each for each in (layers, premade, scikit, rbms, sequences, estimators)}


def times(function: Callable[[slice], object], by_rows: bool) -> list[float]:
    """The first call on `FEW` rows, then later calls on 1, `FEW` and `MANY`."""
    first = harness.seconds(lambda: function(slice(FEW)))
    if not by_rows:
        return [first, harness.seconds(lambda: function(slice(FEW)))]
    calls = (functools.partial(function, slice(rows)) for rows in (1, FEW, MANY))
    return [first, *(harness.median_seconds(call, 0.03) for call in calls)]


def measure(group: str) -> Figures:
    warnings.simplefilter("ignore")
    tables = {
        True: [f"| {group} | first call | 1 row | {FEW} rows | {MANY:,} rows |", "|---" * 5 + "|"],
        False: [f"| {group} | first call | again |", "|---" * 3 + "|"],
    }
    with redirect_stderr(io.StringIO()):  # Progress bars, and the peer's retracing warnings.
        for case in GROUPS[group]():
            own = times(case.ours, case.by_rows)
            cells = [f"{took:.2g} s" if took >= 1 else f"{1e3 * took:.3g} ms" for took in own]
            for index, took in enumerate(times(case.peer, case.by_rows) if case.peer else ()):
                cells[index] += f" ({took / own[index]:,.{1 if took > own[index] else 2}f}x)"
            tables[case.by_rows].append(f"| {' | '.join([case.name, *cells])} |")
    for lines in tables.values():
        if lines[2:]:
            print("", *lines, sep="\n", flush=True)
    return {}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"of {', '.join(GROUPS)}; default: all")
    groups = parser.parse_args().groups
    if unknown := set(groups) - set(GROUPS):
        parser.error(f"unknown groups: {', '.join(sorted(unknown))}")
    for group in groups or GROUPS:
        harness.in_fresh_process(measure, group)


if __name__ == "__main__":
    main()
