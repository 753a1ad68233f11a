"""`cdf_fn` and `pwl_calibration_fn`, against the peer and in every mode of execution."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_energy
from tf_energy.lattice import conditional_pwl_calibration as curves
from tf_energy.lattice.conditional_cdf import cdf_fn
from tf_energy.lattice.conditional_pwl_calibration import pwl_calibration_fn

ROWS = 5


@pytest.fixture(scope="module")
def tfl():
    return pytest.importorskip("tensorflow_lattice")


def cdf_arguments(seed):
    random = np.random.default_rng(seed)
    scales = [(ROWS, 4, 1, 1), (1, 4, 1, 1), (ROWS, 4, 3, 1), (1, 1, 1, 3), (ROWS, 4, 3, 3), ()][
        seed % 6
    ]
    shapes = [(ROWS, 4), ([ROWS, 1][seed % 2], 4, 3, 3), scales]
    sparsity = int(random.integers(1, 3))
    return [tf.constant(random.random(shape), tf.float32) for shape in shapes], {
        "units": 3 * sparsity,
        "sparsity_factor": sparsity,
        "activation": str(random.choice(["relu6", "sigmoid"])),
        "reduction": str(random.choice(["mean", "geometric_mean", "none"])),
        "scaling_exp_transform_multiplier": [None, 0.7][random.integers(2)],
        "return_derived_parameters": True,
    }


def curve_arguments(seed):
    random = np.random.default_rng(seed)
    rises, low, high, cyclic, missing = (bool(flag) for flag in random.integers(0, 2, 5))
    options = {"clamp_min": low, "clamp_max": high} if rises else {"is_cyclic": cyclic}
    units, rows = [1, 3][seed % 2], [ROWS, 1][seed // 2 % 2]
    x = random.uniform(-2, 3, (ROWS, random.choice([1, units])))
    x[0] = -7
    tensors = (
        x,
        random.normal(size=(rows, units, 3)),
        random.normal(size=(rows, units, 5 - sum(options.values()) + missing)),
    )
    return [tf.constant(value, tf.float32) for value in tensors], {
        **options,
        "keypoint_input_min": -1.0,
        "keypoint_input_max": 2.0,
        "keypoint_output_min": 0.5,
        "keypoint_output_max": 4.0,
        "units": units,
        "monotonicity": "increasing" if rises else "none",
        "missing_input_value": -7.0 if missing else None,
        "return_derived_parameters": True,
    }


FUNCTIONS = [(cdf_fn, cdf_arguments), (pwl_calibration_fn, curve_arguments)]


def with_gradients(function, tensors, options):
    with tf.GradientTape() as tape:
        tape.watch(tensors)
        results = function(*tensors, **options)
        loss = tf.reduce_sum(tf.sin(results[0]))
    return [*results, *tape.gradient(loss, tensors)]


def assert_all_close(found, expected):
    for a, b in zip(found, expected, strict=True):
        assert a.shape == b.shape
        np.testing.assert_allclose(a, b, rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize(("function", "arguments"), FUNCTIONS)
def test_results_and_gradients_match_the_peer(function, arguments, seed, tfl):
    module = getattr(tfl, function.__module__.split(".")[-1])
    peer = getattr(module, function.__name__).python_function
    assert_all_close(
        with_gradients(function, *arguments(seed)), with_gradients(peer, *arguments(seed))
    )


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize(("function", "arguments"), FUNCTIONS)
def test_graphs_with_an_open_batch_size(function, arguments, jit):
    tensors, options = arguments(0)
    specs = [[tf.TensorSpec((None, *tensor.shape[1:])) for tensor in tensors]]
    graph = tf.function(
        lambda given: with_gradients(function, given, options), specs, jit_compile=jit
    )
    assert_all_close(graph(tensors), with_gradients(function, tensors, options))


@pytest.mark.parametrize(("function", "arguments"), FUNCTIONS)
def test_symbolic_tensors_make_a_model_that_saves_and_exports(
    function, arguments, tmp_path, served
):
    tensors, options = arguments(0)
    inputs = [keras.Input(tensor.shape[1:], name=f"x{i}") for i, tensor in enumerate(tensors)]
    keras.Model(inputs, function(*inputs, **options)).save(tmp_path / "model.keras")
    model, expected = (
        keras.saving.load_model(tmp_path / "model.keras"),
        function(*tensors, **options),
    )
    assert_all_close(model(tensors), expected)
    version = tf_energy.export(keras.Model(model.inputs, model.outputs[0]), tmp_path / "export")
    columns = {
        f"x{i}": np.array(t[:, 0] if t.shape[1:] == (1,) else t) for i, t in enumerate(tensors)
    }
    np.testing.assert_allclose(
        np.ravel(served.predict(version, columns)["output"]), np.ravel(expected[0]), atol=1e-5
    )


@pytest.mark.parametrize("kind", [keras.Variable, tf.Variable])
def test_a_variable_beside_symbolic_tensors_is_trained_and_saved(kind, tmp_path):
    logits, x = kind(np.zeros((1, 1, 3), "float32")), keras.Input((1,))
    model = keras.Model(
        x, pwl_calibration_fn(x, curves.default_keypoint_input_parameters(3), logits)
    )
    model.compile("sgd", "mse")
    rows = np.array([[0.1], [0.9]], "float32")
    model.train_on_batch(rows, rows)
    assert np.any(logits.numpy())
    model.save(tmp_path / "model.keras")
    np.testing.assert_array_equal(
        keras.saving.load_model(tmp_path / "model.keras")(rows), model(rows)
    )


def test_two_keypoints_need_no_input_parameters():
    x = np.array([[-1.0], [0.25], [2.0]])
    clamped = {"monotonicity": "increasing", "clamp_min": True, "clamp_max": True}
    outputs = pwl_calibration_fn(
        x, None, curves.default_keypoint_output_parameters(2, **clamped), **clamped
    )
    np.testing.assert_allclose(outputs, [[0], [0.25], [1]], atol=1e-6)


def test_default_parameters_give_the_keypoints_asked_for():
    gaps = curves.default_keypoint_input_parameters(keypoints=[0, 0.1, 0.4, 1], units=2)
    levels = curves.default_keypoint_output_parameters(4, units=2, derived_missing_output=True)
    outputs, derived, _ = pwl_calibration_fn(
        [[np.nan]], gaps, levels, units=2, missing_input_value=-1, return_derived_parameters=True
    )
    np.testing.assert_allclose(derived, [[[0.1, 0.3, 0.6]] * 2], atol=1e-6)
    np.testing.assert_allclose(outputs, [[0.5, 0.5]])


def test_extreme_parameters_keep_outputs_and_gradients_finite():
    tensors = [
        tf.constant([[0.0], [0.5]]),
        tf.constant([[200.0, -200.0]]),
        tf.constant([[300.0, 0, -300, 1]]),
    ]
    results = with_gradients(pwl_calibration_fn, tensors, {"return_derived_parameters": True})
    assert all(np.isfinite(result).all() for result in results)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: cdf_fn(tf.ones((2, 3)), tf.ones((2, 4, 5, 1))), "location_parameters"),
        (
            lambda: cdf_fn(tf.ones((2, 3)), tf.ones((2, 3, 5, 1)), tf.ones((2, 3, 5, 2))),
            "scaling_parameters",
        ),
        (lambda: cdf_fn(tf.ones((2, 3)), tf.ones((2, 3, 5, 1)), activation="tanh"), "activation"),
        (
            lambda: cdf_fn(keras.Input((3,)), keras.Input((3, 5, 1)), units=2, sparsity_factor=2),
            "3 inputs",
        ),
        (lambda: pwl_calibration_fn(tf.ones((2, 1)), None, tf.ones((1, 3))), "2 long"),
        (
            lambda: pwl_calibration_fn(tf.ones((2, 1)), None, tf.ones((1, 1)), clamp_min=True),
            "clamp_min",
        ),
    ],
)
def test_refusals_name_the_argument(call, words):
    with pytest.raises(ValueError, match=words):
        call()
