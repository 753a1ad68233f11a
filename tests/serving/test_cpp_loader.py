"""Every family's export in the C++ loader. `LIBTENSORFLOW` names the library; `.ci/run` sets it."""

import ctypes.util
import os
import pickle
import subprocess
import sys
from pathlib import Path
from subprocess import PIPE

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

import tf_energy
from tf_energy import adanet, estimator, lattice, rbm
from tf_energy.serving.signatures import serialize_examples

LIBRARY = os.environ.get("LIBTENSORFLOW") or ctypes.util.find_library("tensorflow")
pytestmark = pytest.mark.skipif(not LIBRARY, reason="libtensorflow is not installed")
TABLE = {
    "débt (%)": np.float32([0.5, 2.0, 3.0, 7.0]),
    "home": np.array(["own", "für sich", "rent", "own"], object),
}
LABELS = np.array([0, 1, 0, 1])


@pytest.fixture(scope="module")
def serve():
    """(version, columns, signature) -> outputs. Columns get the exported dtypes, as over REST."""

    def run(version, columns, name="serving_default"):
        (meta,) = SavedModel.FromString(Path(version, "saved_model.pb").read_bytes()).meta_graphs
        inputs, outputs = meta.signature_def[name].inputs, meta.signature_def[name].outputs
        feeds = {
            info.name: np.asarray(columns[key], tf.as_dtype(info.dtype).as_numpy_dtype)
            for key, info in inputs.items()
        }
        pickle.dump((version, feeds, [outputs[key].name for key in sorted(outputs)]), process.stdin)
        process.stdin.flush()
        if isinstance(reply := pickle.load(process.stdout), Exception):
            raise reply
        return dict(zip(sorted(outputs), reply, strict=True))

    command = [sys.executable, "-P", Path(__file__).with_name("cpp_loader.py"), LIBRARY]
    # The library needs its own C++ runtime, not the older one that NumPy would load.
    env = os.environ | {"LD_LIBRARY_PATH": os.path.dirname(LIBRARY)}
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, env=env) as process:
        yield run


def premade():
    config = lattice.configs.CalibratedLatticeEnsembleConfig(num_lattices=2, lattice_rank=2)
    model = lattice.premade.from_data(config, TABLE, LABELS)
    return model, "output", model.predict(TABLE, verbose=0)


def classifier():
    table = pd.DataFrame({name: np.tile(column, 20) for name, column in TABLE.items()})
    config = lattice.configs.CalibratedLinearConfig()
    model = lattice.LatticeClassifier(model_config=config, max_steps=20, random_state=0)
    return model.fit(table, np.tile(LABELS, 20)), "probabilities", model.predict_proba(table[:4])


def keras_model():
    debt, home = keras.Input((), name="débt (%)"), keras.Input((1,), dtype="string", name="home")
    hot = keras.layers.StringLookup(vocabulary=["own", "rent"], output_mode="one_hot")(home)
    joined = keras.layers.Concatenate()([keras.ops.expand_dims(debt, 1), hot])
    model = keras.Model([debt, home], keras.layers.Dense(1)(joined))
    return model, "output", model([tf.constant(column) for column in TABLE.values()])


def search():
    rows = estimator.Arrays(TABLE, LABELS)
    generator = adanet.simple_dnn.Generator(layer_size=2)
    model = adanet.Estimator(estimator.BinaryClassHead(), generator, 2, max_iterations=1)
    predictions = model.train(rows).predict(rows)
    return model, "probabilities", [row["probabilities"] for row in predictions]


@pytest.mark.parametrize("build", [premade, classifier, keras_model, search])
def test_scalars_come_as_a_vector_or_as_a_column(build, serve, tmp_path):
    model, key, expected = build()
    version = tf_energy.export(model, tmp_path)
    columns = {name: column[:, None] for name, column in TABLE.items()}
    loaded = tf.saved_model.load(version)  # Python optimizes the graph in another way.
    for request in (TABLE, columns, TABLE | {"home": columns["home"]}):
        np.testing.assert_allclose(serve(version, request)[key], expected, atol=1e-5)
        feeds = {name: tf.constant(column) for name, column in request.items()}
        answer = loaded.signatures["serving_default"](**feeds)[key]
        np.testing.assert_allclose(answer, expected, atol=1e-5)
    with pytest.raises(RuntimeError, match="reshape"):
        serve(version, {name: np.tile(column, 2) for name, column in columns.items()})

    examples = {"inputs": serialize_examples({k: tf.constant(v) for k, v in TABLE.items()}).numpy()}
    if key == "output":
        answer = serve(version, examples, "regress")["outputs"][:, None]
    else:
        reply = serve(version, examples, "classify")
        answer = reply["scores"]
        assert reply["classes"].tolist() == [[b"0", b"1"]] * 4
    np.testing.assert_allclose(answer, expected, atol=1e-5)


def test_an_rbm_scores_and_samples(serve, tmp_path):
    weights = np.random.default_rng(0).normal(size=(3, 2))
    model = rbm.BinaryRBM(np.zeros(3), np.zeros(2), weights, dtype="float32")
    version, visible = tf_energy.export(model, tmp_path), np.eye(3)
    energies = serve(version, {"visible": visible})["free_energy"]
    np.testing.assert_allclose(energies, -np.logaddexp(0, weights).sum(axis=1), atol=1e-5)
    loaded = tf.saved_model.load(version)
    expected = loaded.signatures["sample"](visible=tf.eye(3), seed=tf.range(3, dtype=tf.int64))
    for seed in ([0, 1, 2], [[0], [1], [2]]):
        sampled = serve(version, {"visible": visible, "seed": seed}, "sample")
        np.testing.assert_array_equal(sampled["visible"], expected["visible"])
