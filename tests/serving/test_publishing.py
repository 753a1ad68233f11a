import itertools
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

import tf_energy
from tf_energy.serving import exporter

ONE = {"x": [1], "word": [""], "count": [0]}


def test_versions_count_up_from_the_highest(scorer, served, tmp_path):
    base = tmp_path / "modèles (new)" / "scorer"
    assert tf_energy.export(scorer(), base) == str(base / "1")
    (base / "009").mkdir()
    (base / "notes").mkdir()
    assert tf_energy.export(scorer(5.0), str(base)) == str(base / "10")
    assert sorted(os.listdir(base)) == ["009", "1", "10", "notes"]
    assert (base / "10").stat().st_mode == (base / "notes").stat().st_mode
    assert [served.predict(base / v, ONE)["output"].item() for v in ("1", "10")] == [2, 5]


def test_exports_at_once_get_a_version_each(scorer, served, tmp_path):
    with ThreadPoolExecutor(3) as pool:
        written = list(pool.map(lambda w: tf_energy.export(scorer(w), tmp_path), [1.0, 2.0, 3.0]))
    assert sorted(os.listdir(tmp_path)) == ["1", "2", "3"]
    assert [served.predict(version, ONE)["output"].item() for version in written] == [1, 2, 3]


def test_the_loser_of_a_race_takes_the_next_number(tmp_path, monkeypatch):
    for name in ("1", "late"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "owner").write_text(name)
    listings = iter([[], ["1"]])  # Version 1 appeared just after the first look.
    with monkeypatch.context() as patch:
        patch.setattr(os, "listdir", lambda _: next(listings))
        assert exporter.publish(tmp_path / "late", tmp_path) == tmp_path / "2"
    assert [(tmp_path / v / "owner").read_text() for v in "12"] == ["1", "late"]


KILLED_EXPORT = """
import os, signal, sys
import keras, tf_energy
tf_energy.serving.saved_model.write_warm_up = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
tf_energy.export(keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]), sys.argv[1])
"""


def test_a_killed_export_leaves_no_version(scorer, tmp_path):
    process = subprocess.run([sys.executable, "-c", KILLED_EXPORT, tmp_path], check=False)
    assert process.returncode == -signal.SIGKILL
    assert [name.startswith(".staging-") for name in os.listdir(tmp_path)] == [True]
    assert Path(tf_energy.export(scorer(), tmp_path)).name == "1"


def refuse():
    raise ValueError("out of bounds")


def drifting():
    calls = itertools.count()
    return lambda columns: {"y": columns["x"] + next(calls)}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"check": refuse}, "out of bounds"),
        ({"weight": np.nan}, "NaN in 'weight"),
        ({"predict": drifting()}, "not published: output 'y'"),
        ({"reference": lambda table: {"output": [[3.2], [1.0]]}}, "not published: output 'output'"),
        ({"predict": lambda c: {"y": tf.reduce_sum(c["x"])}}, "'y'.*open batch axis"),
        ({"predict": lambda c: {"y": tf.numpy_function(abs, [c["x"]], tf.float64)}}, "py_function"),
        ({"example": {"x": [1]}}, "input 'word'"),
        ({"example": ONE | {"x": [[1, 2]]}}, r"'x'; got \(1, 2\)"),
        ({"assets": {"../saved_model.pb": ""}}, "plain file names"),
        ({"signatures": {"regress": None}}, "regress"),
    ],
)
def test_a_refused_model_leaves_nothing(fields, message, scorer, tmp_path):
    with pytest.raises(ValueError, match=message):
        tf_energy.export(scorer(**fields), tmp_path)
    assert os.listdir(tmp_path) == []


def test_bad_arguments(scorer, tmp_path):
    with pytest.raises(TypeError, match="Keras model"):
        tf_energy.export("model.keras", tmp_path)
    with pytest.raises(ValueError, match="local folder"):
        tf_energy.export(scorer(), "ram://models")
    for not_a_folder in (None, __file__):
        with pytest.raises(ValueError, match="path of a folder"):
            tf_energy.export(scorer(), not_a_folder)
    with pytest.raises(ValueError, match="pattern"):
        tf_energy.export(scorer(), tmp_path / "run[1]")


def test_a_raw_example_is_sent_as_a_request_and_compared_with_the_reference(scorer, tmp_path):
    model = scorer(
        request=lambda rows: {"x": rows, "word": [""] * len(rows), "count": [0] * len(rows)},
        reference=lambda rows: {"output": 2 * np.array(rows)[:, None]},
    )
    tf_energy.export(model, tmp_path, example=[1.0, 4.0])
    with pytest.raises(ValueError, match="not published"):  # The graph reads a gap as -1.
        tf_energy.export(model, tmp_path, example=[1.0, np.nan])


def test_an_input_that_a_tf_example_would_round_is_named(scorer, tmp_path, caplog):
    model = scorer(predict=lambda columns: {"y": columns["x"] - 1.7e9})
    tf_energy.export(model, tmp_path, example=ONE | {"x": [1.7e9 + 1]})
    assert "['x'], so regress will not" in caplog.text


def test_a_search_exports_its_best_model(scorer, served, tmp_path):
    class Scaling(RegressorMixin, BaseEstimator):
        def __init__(self, weight=1.0):
            self.weight = weight

        def fit(self, x, y):
            self.serving_spec = scorer(self.weight).serving_spec
            return self

        def predict(self, x):
            return self.weight * x[:, 0]

    search, x = GridSearchCV(Scaling(), {"weight": [2.0, 3.0, 4.0]}, cv=2), np.arange(8.0)
    with pytest.raises(ValueError, match="fitted, with refit=True"):
        tf_energy.export(search, tmp_path)
    version = tf_energy.export(search.fit(x[:, None], 3 * x), tmp_path)
    assert served.predict(version, ONE)["output"].item() == 3
    with pytest.raises(TypeError, match="last step"):
        tf_energy.export(make_pipeline(search.best_estimator_), tmp_path)


def test_warm_up_requests_stay_small(scorer, tmp_path):
    version = tf_energy.export(scorer(), tmp_path, example={k: v * 1001 for k, v in ONE.items()})
    records = tf.data.TFRecordDataset(f"{version}/assets.extra/tf_serving_warmup_requests")
    predict, regress = (PredictionLog.FromString(record.numpy()) for record in records)
    assert tf.make_ndarray(predict.predict_log.request.inputs["x"]).tolist() == [1]
    assert len(regress.regress_log.request.input.example_list.examples) == 1


def test_warm_up_is_optional(scorer, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_serving", None)
    assert os.listdir(Path(tf_energy.export(scorer(), tmp_path), "assets.extra")) == []


def test_custom_gradients_are_kept_and_load_without_a_warning(tmp_path, caplog):
    @tf.custom_gradient
    def doubled(x):
        return 2 * x, lambda slope: 2 * slope

    @tf.custom_gradient
    def steep(x):
        return tf.identity(x), doubled

    model = keras.Sequential([keras.Input((1,), name="x"), keras.layers.Lambda(steep)])
    loaded, x = tf.saved_model.load(tf_energy.export(model, tmp_path)), tf.ones(1)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = loaded.signatures["serving_default"](x=x)["output"]
    assert tape.gradient(y, x).numpy().tolist() == [2]
    assert "custom gradients" not in caplog.text
