"""Every public layer and model survives a config, `.keras`, export, XLA and an open batch size.

`make test-backends` runs this on JAX and PyTorch too. To add one,
register a function that returns a fresh layer or model and some inputs for it.
"""

import inspect
import json
import os
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_energy
from tf_energy import lattice
from tf_energy.lattice import configs, layers, premade

ROWS = 5
CASES = {}
ON_TENSORFLOW = keras.backend.backend() == "tensorflow"
tensorflow_only = pytest.mark.skipif(not ON_TENSORFLOW, reason="it needs TensorFlow")
elsewhere = pytest.mark.skipif(ON_TENSORFLOW, reason="it compares another back end with TensorFlow")
numpy = keras.ops.convert_to_numpy


def case(cls):
    """Registers `make(dtype) -> (layer or model, inputs)` as an example of `cls`."""

    def register(make):
        if ON_TENSORFLOW or cls not in (premade.AggregateFunction, premade.FrozenModel):
            CASES[make.__name__] = (cls, make)
        return make

    return register


def uniform(*shape, high=1.0):
    return np.random.default_rng(sum(shape)).uniform(0, high, (ROWS, *shape))


@case(layers.Lattice)
def hypercube(dtype):
    rules = {
        "monotonicities": ["increasing", 0],
        "edgeworth_trusts": (0, 1, "positive"),
        "output_min": np.float32(0),
    }
    penalties = [("torsion", 0.1, [0.1, 0.2]), keras.regularizers.L2(0.1)]
    return layers.Lattice(
        np.array([2, 3]), 2, **rules, kernel_regularizer=penalties, dtype=dtype
    ), uniform(2, 2)


@case(layers.Lattice)
def simplex(dtype):
    return layers.Lattice(
        [3, 3], joint_unimodalities=((0, 1), "peak"), interpolation="simplex", dtype=dtype
    ), [uniform(1, high=2), uniform(1)]


@case(layers.Lattice)
def large_grid(dtype):
    return layers.Lattice([30, 20], dtype=dtype), uniform(2, high=19)


@case(layers.PWLCalibration)
def fixed_keypoints(dtype):
    missing = {"impute_missing": True, "missing_input_value": -1, "missing_output_value": 0.3}
    x = uniform(1)
    x[0] = -1
    return layers.PWLCalibration(
        np.linspace(0, 1, 4),
        2,
        0,
        1,
        monotonicity=1,
        kernel_regularizer=("hessian", 0, 1),
        **missing,
        dtype=dtype,
    ), x


@case(layers.PWLCalibration)
def learned_keypoints(dtype):
    options = {
        "input_keypoints_type": "learned_interior",
        "split_outputs": True,
        "impute_missing": True,
    }
    return layers.PWLCalibration(
        [0, 0.2, 1], 2, kernel_initializer="equal_slopes", **options, dtype=dtype
    ), uniform(2)


@case(layers.PWLCalibration)
def s_shape(dtype):
    options = {"convexity": ["convex", 1, -1, -1], "extrapolation": "linear", "dtype": dtype}
    return layers.PWLCalibration(range(1, 6), monotonicity=1, **options), uniform(1, high=7)


@case(layers.CategoricalCalibration)
def categories(dtype):
    return layers.CategoricalCalibration(
        3, 2, 0, 1, [(0, 1)], default_input_value=-1, dtype=dtype
    ), uniform(1, high=3).astype("int32")


@case(layers.Linear)
def linear(dtype):
    return layers.Linear(
        3, 1, "increasing", [(0, 1)], input_min=[0.2, None, 0], normalization_order=1, dtype=dtype
    ), uniform(3)


@case(layers.KroneckerFactoredLattice)
def kronecker(dtype):
    return layers.KroneckerFactoredLattice(3, 2, 2, [1, 0], 0, dtype=dtype), uniform(2, 2, high=2)


@case(layers.RTL)
def rtl(dtype):
    layer = layers.RTL(
        3, 2, separate_outputs=True, kernel_regularizer=("laplacian", 0.1, 0), dtype=dtype
    )
    return layer, {"increasing": [uniform(1)], "unconstrained": uniform(3)}


@case(layers.RTL)
def kronecker_rtl(dtype):
    layer = layers.RTL(
        3, 2, output_min=0, parameterization="kronecker_factored", average_outputs=True, dtype=dtype
    )
    return layer, {"increasing": uniform(1), "unconstrained": uniform(2)}


@case(layers.CDF)
def cdf(dtype):
    return layers.CDF(
        3, 2, input_scaling_type="learned_per_input", sparsity_factor=2, dtype=dtype
    ), uniform(4)


@case(layers.ParallelCombination)
def parallel(dtype):
    parts = [
        layers.PWLCalibration([0, n, 3], output_min=0, output_max=1, dtype=dtype) for n in (1, 2)
    ]
    return layers.ParallelCombination(
        [*parts, layers.CategoricalCalibration(3, dtype=dtype)], dtype=dtype
    ), uniform(3, high=3)


@case(layers.Aggregation)
def aggregation(dtype):
    element = keras.Sequential(
        [keras.Input((2,), dtype=dtype), layers.Lattice([2, 2], monotonicities=[1, 0], dtype=dtype)]
    )
    return layers.Aggregation(element, dtype=dtype), uniform(3, 2)


def applied(function, **parameters):
    """A model that gives `function` its parameters row by row, in the shapes named."""

    def make(dtype):
        x = keras.Input((2,), dtype=dtype)
        given = {
            name: keras.layers.Reshape(shape, dtype=dtype)(
                keras.layers.Dense(int(np.prod(shape)), dtype=dtype)(x)
            )
            for name, shape in parameters.items()
        }
        return keras.Model(x, function(x, **given, units=2)), uniform(2)

    return make


FUNCTIONS = {
    "cdf_fn": applied(lattice.conditional_cdf.cdf_fn, location_parameters=(2, 3, 2)),
    "pwl_calibration_fn": applied(
        lattice.conditional_pwl_calibration.pwl_calibration_fn,
        keypoint_input_parameters=(2, 2),
        keypoint_output_parameters=(2, 4),
    ),
}


def two_features():
    options = {"pwl_calibration_input_keypoints": np.linspace(0, 1, 3)}
    return [
        configs.FeatureConfig(name, monotonicity=m, **options) for name, m in (("a", -1), ("b", 0))
    ]


@case(premade.CalibratedLinear)
def premade_linear(dtype):
    config = configs.CalibratedLinearConfig(two_features(), output_min=0)
    return premade.CalibratedLinear(config, dtype), uniform(2)


@case(premade.CalibratedLattice)
def premade_lattice(dtype):
    config = configs.CalibratedLatticeConfig(two_features(), "simplex", output_calibration=True)
    return premade.CalibratedLattice(config, dtype), {"b": uniform(1), "a": uniform(1, high=2)}


@case(premade.CalibratedLatticeEnsemble)
def premade_ensemble(dtype):
    config = configs.CalibratedLatticeEnsembleConfig(two_features(), [["a"], ["a", "b"]])
    return premade.CalibratedLatticeEnsemble(config, dtype, num_classes=3), uniform(2)


@case(premade.AggregateFunction)
def premade_sets(dtype):
    config = configs.AggregateFunctionConfig(two_features(), middle_dimension=2)
    return premade.AggregateFunction(config, dtype), [uniform(3), uniform(3, high=2)]


@case(premade.FrozenModel)
def premade_frozen(dtype):
    model, inputs = premade_lattice(dtype)
    return premade.from_fitted(model.fitted(), dtype=dtype), inputs


def public_classes():
    """The exported layers and models, but for the bases of others."""
    found = {
        cls
        for module in (lattice.layers, lattice.premade)
        for name, cls in inspect.getmembers(module, inspect.isclass)
        if issubclass(cls, keras.Layer) and name in module.__all__
    }
    return found - {base for cls in found for base in cls.__mro__[1:]}


@tensorflow_only
def test_no_public_layer_or_model_is_left_out():
    assert public_classes() == {cls for cls, _ in CASES.values()}


def build(name, dtype="float32"):
    """The subject, a model around it with weights that are off their initial values, and inputs."""
    keras.utils.set_random_seed(0)
    subject, inputs = (FUNCTIONS.get(name) or CASES[name][1])(dtype)
    inputs = keras.tree.map_structure(
        lambda x: x.astype(dtype) if x.dtype.kind == "f" else x, inputs
    )
    flat = keras.tree.flatten(inputs)
    slots = [keras.Input(x.shape[1:], dtype=x.dtype.name, name=f"x{i}") for i, x in enumerate(flat)]
    outputs = keras.tree.flatten(subject(keras.tree.pack_sequence_as(inputs, slots)))
    model = keras.Model({s.name: s for s in slots}, {f"y{i}": y for i, y in enumerate(outputs)})
    for weight in model.trainable_weights:
        weight.assign_add(np.random.default_rng(0).normal(0, 0.1, weight.shape))
    for weight in model.trainable_weights:
        if weight.constraint:
            weight.assign(weight.constraint(weight))
    return subject, model, {slot.name: x for slot, x in zip(slots, flat, strict=True)}


@pytest.fixture(scope="module", params=CASES)
def example(request):
    return build(request.param)


def assert_same(found, expected, atol=1e-5):
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(
            numpy(found[name]).reshape(expected[name].shape), numpy(expected[name]), atol=atol
        )


def test_the_config_is_json_and_rebuilds_the_same_thing(example):
    subject, model, inputs = example
    config = json.loads(json.dumps(subject.get_config(), allow_nan=False))
    twin = type(subject).from_config(config)
    copy = keras.models.clone_model(model, clone_function=lambda layer: twin)
    copy.set_weights(model.get_weights())
    assert_same(copy(inputs), model(inputs), atol=0)
    with pytest.raises(ValueError, match="format_version"):
        type(subject).from_config({**config, "format_version": 999})


def test_a_keras_file_keeps_outputs_penalties_and_rules(example, tmp_path):
    _, model, inputs = example
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_same(loaded(inputs), model(inputs), atol=0)
    np.testing.assert_allclose(*([numpy(loss) for loss in m.losses] for m in (loaded, model)))
    assert lattice.certify(loaded) == lattice.certify(model)
    assert lattice.certify(loaded).ok, str(lattice.certify(loaded))


@tensorflow_only
def test_a_checkpoint_holds_every_weight(example, tmp_path):
    subject, model, inputs = example
    expected, checkpoint = model(inputs), tf.train.Checkpoint(subject=subject)
    path = checkpoint.write(str(tmp_path / "checkpoint"))
    for weight in subject.trainable_weights:
        weight.assign_add(tf.ones_like(weight))
    checkpoint.read(path).assert_consumed()
    assert_same(model(inputs), expected, atol=0)


@tensorflow_only
def test_an_export_runs_in_a_fresh_graph(example, tmp_path, served):
    _, model, inputs = example
    version = tf_energy.export(model, tmp_path)
    columns = {name: x[:, 0] if x.shape[1:] == (1,) else x for name, x in inputs.items()}
    assert_same(served.predict(version, columns), model(inputs))


@tensorflow_only
def test_xla_and_an_open_batch_size(example):
    _, model, inputs = example
    specs = {name: tf.TensorSpec((None, *x.shape[1:]), x.dtype) for name, x in inputs.items()}

    def outputs_and_gradients(inputs):
        with tf.GradientTape() as tape:
            outputs = model(inputs, training=True)
        gradients = tape.gradient(outputs, model.trainable_weights)
        return outputs | {f"g{i}": tf.convert_to_tensor(g) for i, g in enumerate(gradients)}

    graph, xla = (
        tf.function(outputs_and_gradients, [specs], jit_compile=jit, autograph=False)
        for jit in (False, True)
    )
    assert_same(xla(inputs), graph(inputs), atol=1e-2)
    for rows in (0, 1, ROWS):
        part = {name: x[:rows] for name, x in inputs.items()}
        outputs = graph(part)
        for name, expected in model(inputs).items():
            assert (
                graph.get_concrete_function().structured_outputs[name].shape
                == model.output[name].shape
            )
            np.testing.assert_allclose(outputs[name], expected[:rows], atol=1e-5)
            np.testing.assert_allclose(xla(inputs)[name], expected, atol=1e-5)


@pytest.mark.skipif(keras.config.x64_mode() == "off", reason="Keras computes in 32 bits")
@pytest.mark.parametrize("name", CASES)
def test_float64(name):
    _, model, inputs = build(name, "float64")
    assert {weight.dtype for weight in model.trainable_weights} <= {"float64"}
    assert {numpy(output).dtype.name for output in model(inputs).values()} == {"float64"}
    assert lattice.certify(model).ok


def step(model, inputs):
    """Takes a large step of plain gradient descent towards labels that fight the rules."""
    labels = {
        name: np.random.default_rng(0).normal(0, 3, (ROWS, *output.shape[1:])).astype("float32")
        for name, output in model.output.items()
    }
    model.compile(keras.optimizers.SGD(0.1), dict.fromkeys(labels, "mse"))
    model.train_on_batch(inputs, labels)


def repeat_on_tensorflow(folder):
    """Runs in a process of its own, on the files that another back end saved."""
    for path in sorted(folder.glob("*.keras")):
        model, recorded = keras.saving.load_model(path), dict(np.load(path.with_suffix(".npz")))
        inputs, outputs = ({k: v for k, v in recorded.items() if k[0] == c} for c in "xy")
        assert_same(model(inputs), outputs)
        step(model, inputs)
        for at, weight in enumerate(model.get_weights()):
            np.testing.assert_allclose(recorded[f"w{at}"], weight, atol=2e-3, err_msg=path.stem)
    tf_energy.export(model, folder / "export")


@elsewhere
def test_a_file_predicts_and_trains_the_same_on_tensorflow(tmp_path):
    for name in [*CASES, *FUNCTIONS]:
        _, model, inputs = build(name)
        model.save(tmp_path / f"{name}.keras")
        outputs = keras.tree.map_structure(numpy, model(inputs))
        step(model, inputs)
        assert not lattice.certify(model).violations, name
        weights = {f"w{at}": weight for at, weight in enumerate(model.get_weights())}
        np.savez(tmp_path / name, **inputs, **outputs, **weights)
    script = (
        f"import pathlib, runpy; runpy.run_path({__file__!r})"
        f"['repeat_on_tensorflow'](pathlib.Path({str(tmp_path)!r}))"
    )
    environment = os.environ | {"KERAS_BACKEND": "tensorflow"}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-3000:]
