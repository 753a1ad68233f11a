import keras
import numpy as np
import pytest
from scipy.special import expit, softmax

import tf_energy
from tf_energy import lattice

ROWS = np.random.default_rng(0).normal(size=(5, 3)).astype("float32")


class Embedder(keras.Layer):
    def __init__(self):
        super().__init__()
        self.steps = [keras.layers.StringLookup(), keras.layers.Embedding(4, 1)]
        self.steps[0].adapt(["red", "red", "bleu foncé"])

    def build(self, input_shape):
        self.steps[1].build(input_shape)

    def call(self, words):
        return self.steps[1](self.steps[0](words))[:, 0]


def test_functional_model_with_nested_lookup_tables(served, tmp_path):
    inputs = {
        "Colour name": keras.Input((1,), dtype="string", name="Colour name"),
        "size (m)": keras.Input((1,), name="size (m)"),
        "shape": keras.Input((), dtype="string", name="shape"),
    }
    shape = keras.layers.StringLookup(vocabulary=["box"], output_mode="one_hot")(inputs["shape"])
    joined = keras.layers.Concatenate()([Embedder()(inputs["Colour name"]), inputs["size (m)"]])
    model = keras.Model(inputs, {"score": keras.layers.Dense(1)(joined), "shape": shape})
    version = tf_energy.export(model, tmp_path)

    columns = {
        "Colour name": ["red", "bleu foncé", "?"],
        "size (m)": [1, 2, 3],
        "shape": ["box", "", "box"],
    }
    outputs = served.predict(version, columns)
    table, kernel, bias = (np.asarray(w.numpy()) for w in model.trainable_weights)
    expected = np.column_stack([table[[1, 2, 0], 0], [1, 2, 3]]) @ kernel + bias
    np.testing.assert_allclose(outputs["score"], expected, atol=1e-6)
    assert outputs["shape"].tolist() == [[0, 1], [1, 0], [0, 1]]
    assert served.warm_up(version) == ["serving_default"]


def test_lists_are_named_after_their_layers(served, tmp_path):
    b, a = keras.Input((1,), name="b"), keras.Input((None,), name="a")
    outputs = [keras.layers.Subtract(name="gap")([b, a]), keras.layers.Identity(name="same")(b)]
    version = tf_energy.export(keras.Model([b, a], outputs), tmp_path)
    outputs = served.predict(version, {"a": [[1, 2]], "b": [5]})
    assert {key: value.tolist() for key, value in outputs.items()} == {
        "gap": [[4, 3]],
        "same": [[5]],
    }


@pytest.mark.parametrize(
    ("units", "activation", "loss", "scores"),
    [
        (1, None, keras.losses.BinaryCrossentropy(True), lambda y: expit(np.hstack([-y, y]))),
        (1, "sigmoid", "binary_crossentropy", lambda y: np.hstack([1 - y, y])),
        (3, None, keras.losses.SparseCategoricalCrossentropy(True), lambda y: softmax(y, axis=1)),
    ],
)
def test_the_loss_makes_a_classifier(units, activation, loss, scores, served, tmp_path):
    layers = [keras.layers.Dropout(0.5), keras.layers.Dense(units, activation)]
    model = keras.Sequential([keras.Input((3,), name="x"), *layers])
    model.compile("adam", loss)
    version = tf_energy.export(model, tmp_path)
    expected = model(ROWS).numpy()
    np.testing.assert_allclose(served.predict(version, {"x": ROWS})["output"], expected, atol=1e-6)
    classes, got = served.classify(version, [{"x": row} for row in ROWS.tolist()])
    np.testing.assert_allclose(got, scores(expected), atol=1e-6)
    assert classes[0].tolist() == [b"0", b"1", b"2"][: max(units, 2)]


def test_a_model_that_refuses_made_up_rows_takes_an_example(served, tmp_path):
    word = keras.Input((1,), dtype="string", name="word")
    model = keras.Model(
        word, keras.layers.StringLookup(vocabulary=["a", "b"], num_oov_indices=0)(word)
    )
    with pytest.raises(ValueError, match="example="):
        tf_energy.export(model, tmp_path)
    version = tf_energy.export(model, tmp_path, example={"word": [["a"]]})
    assert served.predict(version, {"word": ["b"]})["output"].tolist() == [[1]]


def test_checks_of_nested_models_run(scorer, tmp_path):
    def check():
        raise ValueError("not monotone")

    class Checked(keras.layers.Identity):
        serving_spec = scorer(check=check).serving_spec

    with pytest.raises(ValueError, match="not monotone"):
        tf_energy.export(keras.Sequential([keras.Input((1,)), Checked()]), tmp_path)


def test_a_model_without_inputs_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"keras\.Input"):
        tf_energy.export(keras.Sequential([keras.layers.Dense(1)]), tmp_path)


def test_a_premade_model_alone_and_nested(served, tmp_path):
    columns = {"Débt (%)": [0.5, 2.0, np.nan, 7.0], "home": ["own", "", "rent", "own"]}
    config = lattice.configs.CalibratedLatticeEnsembleConfig(num_lattices=2, lattice_rank=2)
    premade = lattice.premade.from_data(config, columns, [0, 1, 0, 1])
    expected = np.asarray(premade(columns))
    rows = [{"Débt (%)": 0.5, "home": "own"}, {"Débt (%)": 2.0}, {"home": "rent"}]
    values = served.regress(tf_energy.export(premade, tmp_path), rows)
    np.testing.assert_allclose(values, expected[:3, 0], atol=1e-5)

    dtypes = {"Débt (%)": "float32", "home": "string"}
    inputs = {name: keras.Input((1,), dtype=dtype, name=name) for name, dtype in dtypes.items()}
    nested = keras.Model(inputs, keras.activations.sigmoid(premade(inputs)))
    outputs = served.predict(tf_energy.export(nested, tmp_path), columns)
    np.testing.assert_allclose(outputs["output"], expit(expected), atol=1e-5)
