import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_energy
from tf_energy import lattice
from tf_energy.lattice.certificate import certify
from tf_energy.lattice.configs import AggregateFunctionConfig, FeatureConfig
from tf_energy.lattice.premade import from_data

RANDOM = np.random.default_rng(0)
SIZES = RANDOM.integers(1, 6, 256)
SETS = {
    "stars": [RANDOM.uniform(1, 5, size).tolist() for size in SIZES],
    "source": [RANDOM.choice(["web", "shop"], size).tolist() for size in SIZES],
}
LABELS = np.array([np.mean(np.square(stars)) for stars in SETS["stars"]])


@pytest.fixture(scope="module")
def model():
    config = AggregateFunctionConfig([FeatureConfig("stars", monotonicity=1)], middle_dimension=2)
    model = from_data(config, SETS, LABELS)
    model.compile(keras.optimizers.Adam(0.02), "mse")
    model.fit(SETS, LABELS, epochs=20, verbose=0)
    return model


def test_it_learns_a_monotone_function_that_ignores_the_order_of_items(model):
    outputs = model.predict(SETS, verbose=0)
    assert np.mean((outputs[:, 0] - LABELS) ** 2) < 0.02 * LABELS.var()
    backwards = {name: tf.ragged.constant([s[::-1] for s in sets]) for name, sets in SETS.items()}
    np.testing.assert_allclose(model(backwards), outputs, rtol=1e-5)
    raised = {**SETS, "stars": [[first + 0.5, *rest] for first, *rest in SETS["stars"]]}
    assert (model(raised) - outputs).numpy().min() >= -1e-5
    assert certify(model).ok


def test_it_is_served_from_padded_columns(model, served, tmp_path):
    columns = {
        "stars": np.array([[4, 2], [3, 99]], "float32"),
        "source": np.array([["web", "shop"], ["shop", "?"]], object),
        "set_size": np.array([2, 1]),
    }
    expected = model({"stars": [[4, 2], [3]], "source": [["web", "shop"], ["shop"]]})
    outputs = served.predict(tf_energy.export(model, tmp_path), columns)["output"]
    np.testing.assert_allclose(outputs, expected, rtol=1e-5)


def test_columns_with_unequal_sets_are_refused(model):
    with pytest.raises(tf.errors.InvalidArgumentError, match="`source` must have as many"):
        model({"stars": [[1, 2], [3]], "source": [["web"], ["web", "web"]]})


def test_a_flat_column_holds_sets_of_one_item():
    feature = lattice.configs.FeatureConfig("price", pwl_calibration_input_keypoints=[0, 1])
    model = lattice.premade.AggregateFunction(lattice.configs.AggregateFunctionConfig([feature]))
    for flat in (np.array([0.2, 0.7]), tf.constant([0.2, 0.7])):
        np.testing.assert_array_equal(model({"price": flat}), model({"price": [[0.2], [0.7]]}))
    with pytest.raises(ValueError, match=r"price.*list of values for each example"):
        model({"price": [0.2, [0.7, 0.1]]})
