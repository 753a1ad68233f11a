"""What is particular to JAX and PyTorch. `make test-backends` runs it."""

import contextlib
import re
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
from scipy import optimize

import tf_energy
from tf_energy import adanet, estimator, lattice, rbm
from tf_energy.lattice import configs, layers

BACKEND = keras.backend.backend()
pytestmark = pytest.mark.skipif(BACKEND == "tensorflow", reason="it tests the other back ends")
torch_only = pytest.mark.skipif(BACKEND != "torch", reason="it is a PyTorch program")
X = np.random.default_rng(0).random((512, 2)).astype("float32")


def run_examples(part):
    page = (Path(__file__).parents[2] / "docs/lattice/backends.md").read_text("utf-8")
    keras.utils.set_random_seed(0)
    exec("".join(re.findall(r"```py\n(.*?)```", page, re.DOTALL)[part]), found := {})
    return found


@pytest.mark.skipif(BACKEND != "jax", reason="it is a JAX program")
def test_the_manuals_jax_loop_reaches_the_best_increasing_curve():
    found = run_examples(slice(2))
    y = found["y"][found["x"][:, 0].argsort(), 0]
    least = np.mean((optimize.isotonic_regression(y).x - y) ** 2)
    assert float(found["loss"](found["weights"])) == pytest.approx(least, rel=0.05)


@torch_only
def test_the_manuals_pytorch_loop_learns_and_keeps_its_rules():
    found = run_examples(slice(2, 3))
    assert found["loss"] < 0.02 * found["y"].var()


@torch_only
def test_an_aggregation_moves_to_a_device_like_any_module():
    layer = layers.Aggregation(keras.Sequential([keras.Input((2,)), layers.Lattice([2, 2])]))
    before = layer(X[None, :5]).item()
    assert layer.to("cpu")(X[None, :5]).item() == before


@torch_only
@pytest.mark.parametrize("method", ["hypercube", "simplex"])
def test_a_penalty_on_slopes_has_its_gradient(method):
    import torch

    layer = layers.Lattice([3, 2], interpolation=method, kernel_initializer="random_normal")
    x = torch.tensor(X[:9], requires_grad=True)

    def penalty():
        (slopes,) = torch.autograd.grad(layer(x).sum(), x, create_graph=True)
        return (slopes**2).sum()

    before = penalty()
    (gradient,) = torch.autograd.grad(before, layer.kernel.value)
    # The penalty is a quadratic form of the kernel.
    assert (gradient * layer.kernel.value).sum().item() == pytest.approx(2 * before.item(), 1e-4)


@pytest.mark.parametrize(
    "config",
    [
        configs.CalibratedLinearConfig,
        configs.CalibratedLatticeConfig,
        lambda features: configs.CalibratedLatticeEnsembleConfig(features, "random", 3, 2),
    ],
    ids=["linear", "lattice", "ensemble"],
)
def test_a_premade_model_fits_a_table_with_text(config):
    table = pd.DataFrame(X, columns=["size", "age"]).assign(city=["Oslo", "Lima"] * 256)
    labels = table["size"] - table["age"] + (table["city"] == "Oslo")
    features = [
        configs.FeatureConfig("size", monotonicity="increasing"),
        configs.FeatureConfig("age", monotonicity="decreasing"),
        configs.FeatureConfig("city"),
    ]
    model = lattice.premade.from_data(config(features), table, labels)
    model.compile(keras.optimizers.Adam(0.05), "mse")
    model.fit(table, labels, batch_size=64, epochs=15, verbose=0)
    assert np.mean((model.predict(table, verbose=0)[:, 0] - labels) ** 2) < 0.05 * labels.var()
    assert lattice.certify(model).ok


@pytest.mark.filterwarnings("error:Your input ran out of data")
def test_crystals_pass_over_a_short_table_until_they_have_taken_their_steps():
    optimizer = keras.optimizers.SGD(0.01)
    config = configs.CalibratedLatticeEnsembleConfig(None, "crystals", 1, 2)
    lattice.premade.from_data(config, X, X.sum(axis=1), prefitting_optimizer=lambda: optimizer)
    assert int(optimizer.iterations) == 600


@pytest.mark.parametrize("options", [{"num_buckets": 2}, {"vocabulary_list": [2, 0]}])
def test_a_flag_of_gaps_is_read_from_tensors_as_from_a_table(options):
    flagged = configs.FeatureConfig("x", is_missing_name="lost")
    config = configs.CalibratedLinearConfig([flagged, configs.FeatureConfig("lost", **options)])
    table = {"x": np.float32([0, 1, 1, 1, 1]), "lost": np.float32([0, 0, 1, -1, np.nan])}
    model = lattice.premade.from_data(config, table, range(5))
    tensors = keras.tree.map_structure(keras.ops.convert_to_tensor, table)
    for given in (table, tensors, table | {"x": tensors["x"]}):
        x = keras.ops.convert_to_numpy(model.encoder.encode(given))[:, 0]
        np.testing.assert_array_equal(x, [0, 1, np.nan, np.nan, 1])


def test_times_are_read_in_full_or_refused():
    seconds = np.arange(200)
    table = pd.DataFrame({"at": pd.Timestamp("2024-01-01") + pd.to_timedelta(seconds, "s")})
    narrow = keras.config.x64_mode() == "off"
    with pytest.raises(RuntimeError, match=r"at.*X64") if narrow else contextlib.nullcontext():
        model = lattice.premade.from_data(configs.CalibratedLinearConfig(), table, seconds)
        model.compile(keras.optimizers.Adam(0.03), "mse")
        model.fit(table, seconds, epochs=15, verbose=0)
        assert np.abs(model.predict(table, verbose=0)[:, 0] - seconds).mean() < 5


def dense():
    return keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])


@pytest.mark.parametrize(
    "start",
    [
        lambda _: rbm.BinaryRBM(2, 2),
        lambda _: estimator.Estimator(dense(), estimator.RegressionHead(), "adam"),
        lambda _: adanet.Estimator(estimator.RegressionHead(), adanet.simple_dnn.Generator(), 5),
        lambda folder: tf_energy.export(dense(), folder),
    ],
    ids=["rbm", "estimator", "adanet", "export"],
)
def test_what_needs_tensorflow_says_so_at_once(start, tmp_path):
    with pytest.raises(RuntimeError, match="KERAS_BACKEND=tensorflow"):
        start(tmp_path)
