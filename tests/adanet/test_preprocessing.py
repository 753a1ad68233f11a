import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from tests.estimator.problems import PLAIN
from tf_energy import _tables, adanet, estimator
from tf_energy.adanet.preprocessing import ColumnCodes, Encoding, NetworkInput


def raw_table(rows=1000):
    """Prices near a million, from an income with gaps, a time stamp and a word."""
    random = np.random.default_rng(0)
    income, days = random.normal(6e4, 1e4, rows), random.random(rows)
    town = random.choice(["Ås", "Bø", "Hå"], rows)
    labels = 1e6 + income / 10 + 2000 * days + 3000 * (town == "Bø")
    income[:20] = np.nan
    return pd.DataFrame({"income": income, "stamp": 1.7e9 + 60 * days, "town": town}), labels


def predictions(search, table):
    return next(search.predict(estimator.Arrays(table), None, False))["predictions"][:, 0]


def test_simple_dnn_learns_a_raw_table_and_keeps_what_it_learned(tmp_path, served):
    def search():
        generator = adanet.simple_dnn.Generator(optimizer=keras.optimizers.SGD(0.05), layer_size=4)
        options = {"max_iterations": 1, "model_dir": tmp_path / "run", "seed": 0, "config": PLAIN}
        return adanet.Estimator(estimator.RegressionHead(), generator, 200, **options)

    table, labels = raw_table()
    expected = predictions(search().train(estimator.Arrays(table, labels)), table)
    assert np.abs(expected - labels)[20:].mean() < 0.05 * labels.std()
    np.testing.assert_array_equal(predictions(reopened := search(), table), expected)
    columns = {name: column.to_numpy() for name, column in table.items()}
    version = reopened.export_saved_model(tmp_path / "export")
    np.testing.assert_allclose(
        served.predict(version, columns)["predictions"][:, 0], expected, 1e-6
    )


@pytest.mark.parametrize("loss", ["absolute_error", "gamma"])
def test_a_pool_of_open_models_learns_a_raw_table(loss):
    table, labels = raw_table()
    labels = np.exp((labels - 1e6) / 2000)
    model = keras.Sequential([keras.layers.Dense(16, "relu"), keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(0.02))
    head = estimator.RegressionHead(loss=loss)
    search = adanet.AutoEnsembleEstimator(
        head, [model], 200, max_iterations=1, config=PLAIN, seed=0
    )
    search.train(estimator.Arrays(table, labels))
    assert np.median(abs(predictions(search, table) / labels - 1)) < 0.15


@given(st.lists(st.floats(width=32), min_size=1), st.lists(st.text("aAé ", max_size=2), min_size=1))
def test_any_columns_give_finite_inputs_and_the_same_codes_in_numpy(numbers, words):
    numbers, words = np.resize(numbers, 9), np.resize(np.array(words, object), 9)
    columns = [_tables.read_column("w", words), _tables.read_column("n", numbers)]
    encodings = [Encoding.of_categories(columns[0][:5]), Encoding.of_numbers(numbers[:5])]
    layer = ColumnCodes.from_config(ColumnCodes(encodings).get_config())
    codes = layer([tf.constant(words), tf.constant(numbers)])
    np.testing.assert_allclose(codes, layer.encode(columns), atol=1e-30)
    assert np.abs(NetworkInput(encodings)(codes)).max() < 30


def test_text_that_the_start_of_a_dataset_lacks_still_has_codes():
    encoding = Encoding.of_categories(_tables.read_column("w", ["a", "b"]), hashes=True)
    codes = ColumnCodes([encoding])([tf.constant(["b", "c", "d", ""])]).numpy()[:, 0]
    assert codes[0] == 1 and 2 <= codes[1] != codes[2] >= 2 and np.isnan(codes[3])


def test_a_simple_dnn_builder_also_builds_outside_a_search():
    builder = adanet.simple_dnn.Generator().generate_candidates(None, 0, [], [])[1]
    assert builder.build_subnetwork({"x": keras.Input((3,))}, 2).logits.shape == (None, 2)


def test_labels_that_are_each_constant_do_not_diverge():
    rows = estimator.Arrays({"x": np.arange(8.0)}, np.full((8, 2), [1.0, 3.0]))
    search = adanet.Estimator(
        estimator.RegressionHead(2), adanet.simple_dnn.Generator(), 2, config=PLAIN
    )
    assert np.isfinite(search.train(rows, steps=2).history["loss"]).all()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_simple_dnn_takes_named_and_hashed_columns_and_drops_out_only_in_training():
    table, labels = raw_table()
    columns = ["stamp", tf.feature_column.categorical_column_with_hash_bucket("town", 50)]
    generator = adanet.simple_dnn.Generator(columns, initial_num_layers=1, dropout=0.1)
    options = {"max_iterations": 1, "seed": 0, "config": PLAIN}
    search = adanet.Estimator(estimator.RegressionHead(), generator, 200, **options)
    found = predictions(search.train(estimator.Arrays(table, labels)), table)
    np.testing.assert_array_equal(predictions(search, table.assign(income=0.0)), found)
    assert np.std(found - labels) < 1100  # The income, which it cannot see, accounts for 1,000.
