from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import tf_energy
from tf_energy.serving import Signature, signatures
from tf_energy.serving.saved_model import argument_names

NAMES = [
    "Débt ratio (%)",
    "a/b",
    "Age",
    "age",
    "class",
    "self",
    "1",
    "_x",
    "年齢",
    "a:0",
    "unknown",
]


def weighted_sum(scorer, names):
    return scorer(
        inputs={name: tf.TensorSpec([None], name=name) for name in names},
        predict=lambda x: {"the sum/é": tf.add_n([2.0**i * x[n] for i, n in enumerate(names)])},
        example={name: [float(i)] for i, name in enumerate(names)},
    )


def test_predict_takes_raw_named_columns(scorer, served, tmp_path):
    version = tf_energy.export(scorer(), tmp_path)
    assert served.signatures(version)["serving_default"] == {
        "inputs": {
            "x": ("float64", [None]),
            "word": ("string", [None]),
            "count": ("int64", [None]),
        },
        "outputs": {"output": ("float64", [None, 1])},
    }
    columns = {"x": [1e9 + 0.25, np.nan, 0], "word": ["abc", "", "é"], "count": [0, 10, 5]}
    assert served.predict(version, columns)["output"].tolist() == [[2e9 + 3.5], [8], [7]]


def test_any_text_names_an_input(scorer, served, tmp_path):
    names = [*NAMES, "a b", "a_b"]
    version = tf_energy.export(weighted_sum(scorer, names), tmp_path)
    columns = dict(zip(names, np.eye(len(names)), strict=True))
    expected = 2.0 ** np.arange(len(names))
    np.testing.assert_array_equal(served.predict(version, columns)["the sum/é"], expected)
    rows = [{name: float(name == one) for name in names} for one in names]
    np.testing.assert_array_equal(served.regress(version, rows), expected)


def test_python_loader_takes_the_same_names(scorer, tmp_path):
    names = [name for name in NAMES if name != "self"]
    loaded = tf.saved_model.load(tf_energy.export(weighted_sum(scorer, names), tmp_path))
    columns = dict(zip(names, tf.eye(len(names)), strict=True))
    outputs = loaded.signatures["serving_default"](**columns)
    np.testing.assert_array_equal(outputs["the sum/é"], 2.0 ** np.arange(len(names)))


@given(st.sets(st.text("aA_/é1 ", max_size=3), max_size=20))
def test_argument_names_are_distinct_identifiers(names):
    arguments = argument_names(names).values()
    assert len({argument.lower() for argument in arguments}) == len(names)
    assert all(argument.isascii() and argument.isidentifier() for argument in arguments)


@given(
    st.lists(st.tuples(st.floats(width=32), st.integers(-(2**62), 2**62), st.binary()), min_size=1)
)
def test_examples_round_trip(rows):
    dtypes = {"f": tf.float64, "i": tf.int64, "s": tf.string}
    columns = {
        name: tf.constant([row[i] for row in rows], dtype)
        for i, (name, dtype) in enumerate(dtypes.items())
    }
    inputs = {name: tf.TensorSpec([None], dtype) for name, dtype in dtypes.items()}
    parsed = signatures.parse_examples(signatures.serialize_examples(columns), inputs, {})
    np.testing.assert_allclose(parsed["f"], columns["f"], rtol=0, atol=1e-37)
    for name in "is":
        assert parsed[name].numpy().tolist() == columns[name].numpy().tolist()


def test_absent_example_features_are_missing(scorer, served, tmp_path):
    rows = [{"x": 0.5, "word": "ab", "count": 1}, {"count": 1, "unused": 3.0}, {}]
    version = tf_energy.export(scorer(missing={"count": 100}), tmp_path)
    assert served.regress(version, rows).tolist() == [4, -1, 98]
    with pytest.raises(RuntimeError, match=r"count.*is required"):
        served.regress(tf_energy.export(scorer(), tmp_path), rows)


def test_classify_extra_signatures_assets_and_warm_up(scorer, served, tmp_path):
    model = scorer(
        classify=lambda outputs: tf.nn.softmax(outputs["output"] * [0, 1]),
        classes=["no", "sí"],
        regress=lambda outputs: -outputs["output"],
        assets={"notes.txt": "é", "raw": b"\0"},
    )
    model.fields["signatures"] = {
        "scale": Signature(
            {"v w": tf.TensorSpec([None, 2], tf.float64)},
            lambda x: {"scaled": model.weight * x["v w"]},
            {"v w": [[1, 2]]},
        )
    }
    version = tf_energy.export(model, tmp_path)

    rows = [{"x": 0.0, "count": 0}, {"x": 0.0, "count": 1}]
    classes, scores = served.classify(version, rows)
    assert classes.tolist() == [[b"no", "sí".encode()]] * 2
    np.testing.assert_allclose(scores, [[0.5, 0.5], [0.268941, 0.731059]], atol=1e-6)
    assert served.regress(version, rows).tolist() == [0, -1]
    assert served.predict(version, {"v w": [[3, 4]]}, "scale")["scaled"].tolist() == [[6, 8]]
    assert Path(version, "assets.extra/notes.txt").read_bytes() == "é".encode()
    assert Path(version, "assets.extra/raw").read_bytes() == b"\0"
    assert sorted(served.warm_up(version)) == ["classify", "regress", "scale", "serving_default"]


def test_a_compiled_function_is_served_without_xla(scorer, served, tmp_path):
    weight = keras.Variable(3.0)
    triple = tf.function(lambda x: weight * x, jit_compile=True, autograph=False)
    model = scorer(
        inputs={"x": tf.TensorSpec([None])},
        predict=lambda c: {"y": triple(c["x"])},
        variables=[weight],
    )
    assert served.predict(tf_energy.export(model, tmp_path), {"x": [2]})["y"].tolist() == [6]
