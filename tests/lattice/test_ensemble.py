import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.lattice import oracles
from tests.lattice.tables import credit, credit_config, credit_model, scramble, worst_violation
from tf_energy._runtime.compiler import _Executable, jit
from tf_energy.lattice import certify
from tf_energy.lattice.configs import (
    CalibratedLatticeEnsembleConfig,
    FeatureConfig,
    RegularizerConfig,
)
from tf_energy.lattice.premade import CalibratedLatticeEnsemble, from_data

options = st.fixed_dictionaries(
    {
        "lattices": st.sampled_from(["random", "rtl_layer"]),
        "interpolation": st.sampled_from(["hypercube", "simplex"]),
        "separate_calibrators": st.booleans(),
        "use_linear_combination": st.booleans(),
        "output_min": st.sampled_from([None, -0.3]),
        "output_max": st.sampled_from([None, 0.7]),
        "random_seed": st.integers(0, 1000),
    }
)


@settings(max_examples=12)
@given(options, st.sampled_from([0.0, 0.3, 1e6]))
def test_rules_hold_from_construction_and_after_any_step(options, step):
    model, table = credit_model(**options), credit(32, seed=1)[0]
    if step:
        scramble(model, step)
    assert worst_violation(model, table) <= 1e-6
    outputs = model(table).numpy()
    assert outputs.min() >= (options["output_min"] or -np.inf)
    assert outputs.max() <= (options["output_max"] or np.inf)


@pytest.mark.parametrize(
    "optimizer", [lambda: keras.optimizers.SGD(1e4), lambda: keras.optimizers.AdamW(0.3)]
)
def test_rules_hold_after_every_step_against_labels_that_fight_them(optimizer):
    table, labels = credit()
    model = credit_model(output_min=-1, output_max=1, use_linear_combination=True)
    model.compile(optimizer(), "mse")
    for _ in range(4):
        model.train_on_batch(table, labels)
        assert worst_violation(model, table[:16]) <= 1e-6
        assert abs(model(table).numpy()).max() <= 1


def test_rules_hold_when_fit_ends_on_averaged_weights():
    (table, labels), model = credit(), credit_model()
    model.compile(keras.optimizers.Adam(0.3, use_ema=True, ema_momentum=0.5), "mse")
    model.fit(table, labels, verbose=0)
    assert worst_violation(model, table[:16]) <= 1e-6


@pytest.mark.parametrize("interpolation", ["hypercube", "simplex"])
def test_outputs_match_calibrators_and_lattices_evaluated_one_by_one(interpolation):
    keypoints = {"a": [0, 1, 4], "b": np.linspace(-2, 2, 3000), "c": np.arange(200)}
    features = [
        FeatureConfig("a", pwl_calibration_input_keypoints=keypoints["a"]),
        FeatureConfig("b", pwl_calibration_input_keypoints=keypoints["b"], lattice_size=3),
        FeatureConfig("c", num_buckets=200, lattice_size=4),
    ]
    lattices = [["a", "b"], ["a", "c"], ["a", "b", "c"]]
    config = CalibratedLatticeEnsembleConfig(
        features, lattices, interpolation=interpolation, output_initialization=[-0.5, 0.5]
    )
    model = scramble(CalibratedLatticeEnsemble(config, "float64"), 0.3)
    random = np.random.default_rng(0)
    table = {"a": random.uniform(-1, 5, 50), "b": random.normal(size=50), "c": np.arange(50) * 4}

    unused = {name: model.learned_calibrators(name) for name in "abc"}
    expected = []
    for names, vertices in zip(lattices, model.learned_lattices(), strict=True):
        point = [np.interp(table[n], keypoints[n], unused[n].pop(0).to_numpy()[:-1]) for n in names]
        grid = vertices.to_numpy().reshape(vertices.index.levshape)
        expected.append(getattr(oracles, interpolation)(grid, np.transpose(point)))
    np.testing.assert_allclose(model.predict(table)[:, 0], np.mean(expected, axis=0), atol=1e-9)


def test_it_learns_a_monotone_interaction_on_labels_of_any_scale():
    random = np.random.default_rng(0)
    x = random.random((3000, 3))
    y = 1e5 * (x[:, 0] * (1 - x[:, 1]) ** 2 + np.sin(6 * x[:, 2]) / 4) + 1e6
    features = [FeatureConfig(n, monotonicity=m) for n, m in zip("abc", (1, -1, 0), strict=True)]
    config = CalibratedLatticeEnsembleConfig(features, num_lattices=6, lattice_rank=2)
    model = from_data(config, x[:2560], y[:2560])
    model.compile(keras.optimizers.Adam(0.02), "mse")
    model.fit(x[:2560], y[:2560], batch_size=64, epochs=20, verbose=0)
    assert np.mean((model.predict(x[2560:])[:, 0] - y[2560:]) ** 2) < 0.01 * y.var()


def test_saving_is_exact_and_training_resumes_under_the_same_rules(tmp_path):
    table, labels = credit()
    model = credit_model(use_linear_combination=True, use_bias=True)
    model.compile(keras.optimizers.Adam(0.1), "mse")
    model.train_on_batch(table, labels)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(loaded(table), model(table))
    assert loaded.get_compile_config()["jit_compile"] == "auto"
    for each in (model, loaded):
        each.train_on_batch(table, labels)
    np.testing.assert_array_equal(loaded(table), model(table))


def test_a_model_from_a_newer_release_is_refused():
    with pytest.raises(ValueError, match="upgrade"):
        CalibratedLatticeEnsemble.from_config({**credit_model().get_config(), "format_version": 99})


def test_checkpoints_restore_the_weights(tmp_path):
    table, model, fresh = credit()[0], scramble(credit_model()), credit_model()
    expected = model(table)
    path = tf.train.Checkpoint(model=model).save(tmp_path / "checkpoint")
    tf.train.Checkpoint(model=fresh).restore(path)
    np.testing.assert_array_equal(fresh(table), expected)


@pytest.mark.parametrize("lattices", ["random", "rtl_layer"])
def test_drawn_lattices_use_all_features_evenly_and_follow_the_seed(lattices):
    def draw(seed):
        return credit_model(
            lattices=lattices, num_lattices=9, random_seed=seed
        ).model_config.lattices

    counts = np.unique(draw(0), return_counts=True)[1]
    assert len(counts) == 6 and np.ptp(counts) <= 1
    assert all(len(set(names)) == 3 for names in draw(0))
    assert draw(0) == draw(0) != draw(1)


def test_the_graph_does_not_grow_with_the_ensemble():
    def operations(count):
        config = CalibratedLatticeEnsembleConfig(num_lattices=count, lattice_rank=3)
        model = from_data(config, np.eye(count), np.arange(count))
        graph = tf.function(model).get_concrete_function(tf.TensorSpec([None, count])).graph
        return len(graph.get_operations())

    assert operations(4) == operations(40)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lattices": [["age", "agee"]]}, "agee"),
        ({"lattices": "randm"}, "lattices.*randm"),
        ({"num_lattices": None}, "num_lattices.*None"),
        ({"num_lattices": 1}, "each is used"),
        ({"lattice_rank": 7}, "lattice_rank.*7"),
        ({"interpolation": "cubic"}, "interpolation.*cubic"),
        ({"output_min": 1, "output_max": 0}, "output_min"),
        ({"use_bias": True, "use_linear_combination": True, "output_min": 0}, "use_bias"),
        ({"lattices": [["age"] * 40]}, "vertices.*Kronecker"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        credit_model(**options)


def test_unresolved_keypoints_point_to_from_data():
    with pytest.raises(ValueError, match=r"Débt.*from_data"):
        CalibratedLatticeEnsemble(credit_config())


def test_a_log_link_learns_counts_within_bounds_on_their_own_scale():
    random = np.random.default_rng(0)
    x = random.random((2000, 2))
    means = np.exp(1 + 3 * x[:, 0] - x[:, 1])
    counts, features = (
        random.poisson(means),
        [FeatureConfig("a", monotonicity=1), FeatureConfig("b")],
    )
    config = CalibratedLatticeEnsembleConfig(features, [["a"], ["b"]], output_min=0, output_max=500)
    model = from_data(config, x, counts, link="log")
    model.compile(keras.optimizers.Adam(0.02), "poisson")
    model.fit(x, counts, batch_size=100, epochs=20, verbose=0)
    assert np.median(abs(model.predict(x)[:, 0] / means - 1)) < 0.05
    np.testing.assert_allclose(model.fitted().predict(x), model.predict(x), rtol=1e-5)
    assert f"{model.name}: output at most 500: holds" in str(certify(model))
    with pytest.raises(ValueError, match=r"labels.*at least 0"):
        from_data(config, x, counts - 1, link="log")


def test_models_of_one_shape_share_their_compiled_step():
    def step(seed):
        table, labels = credit(seed=seed)
        penalties = [
            RegularizerConfig(name, l2=0.1 + seed) for name in ("calib_hessian", "torsion")
        ]
        config = credit_config(random_seed=seed, regularizer_configs=penalties, num_lattices=30)
        config.feature_configs[0].lattice_size = 2
        model = from_data(config, table, labels)
        model.compile(keras.optimizers.Adam(0.01), "mse")
        model.optimizer.build(model.trainable_variables)
        batch = model.encoder.pack(table), labels.astype("float32")
        specs = tf.nest.map_structure(lambda array: tf.TensorSpec(array.shape, array.dtype), batch)
        return _Executable(jit(model.train_step).trace(specs).graph)

    assert step(0) == step(1)
