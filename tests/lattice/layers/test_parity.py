"""With TensorFlow Lattice's weights, the layers give its outputs, penalties and gradients."""

import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf

from tf_energy import lattice

tfl = pytest.importorskip("tensorflow_lattice")
ROWS = 9


def pick(random, *options):
    return options[random.integers(len(options))]


def bounds(random):
    return {"output_min": pick(random, None, -1.0), "output_max": pick(random, None, 2.0)}


def points(random, sizes, units, margin):
    shape = (ROWS, *pick(random, (), (2,)), *[units] * (units > 1), len(sizes))
    x = random.uniform(-margin, np.array(sizes) - 1 + margin, shape)
    return pick(random, x, np.split(x, len(sizes), axis=-1))


def a_lattice(random):
    sizes = pick(random, [2] * 4, [2], [3, 2, 4], [12, 3], [7, 7, 7, 7], [5])
    units, amounts = pick(random, 1, 3), random.random(len(sizes)).tolist()
    arguments = {
        "lattice_sizes": sizes,
        "units": units,
        "monotonicities": random.integers(0, 2, len(sizes)).tolist(),
        "clip_inputs": pick(random, True, False),
        "interpolation": pick(random, "hypercube", "simplex"),
        "kernel_regularizer": [("laplacian", amounts, 0.1), ("torsion", 0.2, amounts)][
            : len(sizes)
        ],
    }
    return {**arguments, **bounds(random)}, points(random, sizes, units, 0.7)


def a_curve(random):
    units, cyclic, missing = (
        pick(random, 1, 3),
        pick(random, False, False, True),
        pick(random, 0, 1, 2, 3),
    )
    keypoints = np.cumsum(random.uniform(0.2, 1, pick(random, 5, 9, 60)))
    x = random.uniform(-1, keypoints[-1] + 1, (ROWS, pick(random, 1, units)))
    x[0] = -3
    arguments = {
        "input_keypoints": keypoints.tolist(),
        "units": units,
        "is_cyclic": cyclic,
        "monotonicity": 0 if cyclic else pick(random, "increasing", -1, "none"),
        "kernel_initializer": "equal_heights"
        if cyclic
        else pick(random, "equal_heights", "equal_slopes"),
        "kernel_regularizer": [(name, 0.1, 0.2) for name in ("laplacian", "hessian", "wrinkle")],
        "impute_missing": missing > 0,
        "missing_input_value": -3.0 if missing in (1, 2) else None,
        "missing_output_value": 0.25 if missing == 2 else None,
        "split_outputs": pick(random, True, False),
        "input_keypoints_type": pick(random, "fixed", "fixed", "learned_interior"),
    }
    return {**arguments, **bounds(random)}, [
        x,
        np.round(random.random(x.shape)),
    ] if missing == 3 else x


def a_table(random):
    units, default = pick(random, 1, 3), pick(random, None, -1, 2)
    ids = random.integers(-(default == -1), 5, (ROWS, pick(random, 1, units)), np.int32)
    arguments = {
        "num_buckets": 5,
        "units": units,
        "monotonicities": pick(random, None, [(0, 1), (1, 3)]),
        "default_input_value": default,
        "split_outputs": pick(random, True, False),
    }
    return {**arguments, **bounds(random)}, ids


def a_sum(random):
    units = pick(random, 1, 3)
    arguments = {
        "num_input_dims": 3,
        "units": units,
        "monotonicities": pick(random, None, "increasing", [1, 0, -1]),
        "input_min": pick(random, None, [-0.5, None, 0.0]),
        "input_max": pick(random, None, [None, 0.3, 1.0]),
        "use_bias": pick(random, True, False),
    }
    return arguments, random.normal(size=(ROWS, *[units] * (units > 1), 3))


def a_product(random):
    size, units, rank = pick(random, 2, 4), pick(random, 1, 3), pick(random, 2, 5)
    arguments = {
        "lattice_sizes": size,
        "units": units,
        "num_terms": pick(random, 1, 3),
        "monotonicities": pick(random, None, random.integers(0, 2, rank).tolist()),
        "clip_inputs": pick(random, True, False),
    }
    return {**arguments, **bounds(random)}, points(random, [size] * rank, units, 0.5)


def an_ensemble(random):
    size, factored, output = pick(random, 2, 3), pick(random, True, False), pick(random, 0, 1, 2)
    arguments = {
        "num_lattices": pick(random, 4, 11),
        "lattice_rank": pick(random, 2, 3),
        "lattice_size": size,
        "random_seed": int(random.integers(100)),
        "separate_outputs": output == 1,
        "average_outputs": output == 2,
        "clip_inputs": pick(random, True, False),
        "avoid_intragroup_interaction": pick(random, True, True, False),
    }
    if factored:
        arguments |= {
            "parameterization": "kronecker_factored",
            "kernel_initializer": "kfl_random_monotonic_initializer",
        }
    else:
        arguments |= {
            "interpolation": pick(random, "hypercube", "simplex"),
            "kernel_regularizer": ("torsion", 0.1, 0.2),
        }
    a, b, c = (random.uniform(-0.3, size - 0.7, (ROWS, width)) for width in (3, 2, 2))
    inputs = pick(
        random,
        a,
        {"unconstrained": a, "increasing": [b, c]},
        {"increasing": a, "unconstrained": [b]},
    )
    return {**arguments, **bounds(random)}, inputs


def a_cdf(random):
    arguments = {
        "num_keypoints": pick(random, 1, 5),
        "units": pick(random, 2, 6),
        "activation": pick(random, "relu6", "sigmoid"),
        "reduction": pick(random, "mean", "geometric_mean", "none"),
        "input_scaling_type": pick(random, "fixed", "learned_shared", "learned_per_input"),
        "sparsity_factor": pick(random, 1, 2),
    }
    return arguments, random.random((ROWS, 4))


CASES = {
    "Lattice": a_lattice,
    "PWLCalibration": a_curve,
    "CategoricalCalibration": a_table,
    "Linear": a_sum,
    "KroneckerFactoredLattice": a_product,
    "RTL": an_ensemble,
    "CDF": a_cdf,
}


def as_tensors(inputs):
    return keras.tree.map_structure(
        lambda x: tf.constant(x, tf.float32 if x.dtype.kind == "f" else None), inputs
    )


def results(layer, inputs):
    floats = [x for x in keras.tree.flatten(inputs) if x.dtype.is_floating]
    with tf.GradientTape() as tape:
        tape.watch(floats)
        outputs = keras.tree.flatten(layer(inputs))
        penalty = tf.add_n([0.0, *layer.losses])
        loss = penalty + sum(tf.reduce_sum(tf.sin(output)) for output in outputs)
    gradients = tape.gradient(
        loss, [*floats, *layer.trainable_weights], unconnected_gradients="zero"
    )
    return [np.array(tf.convert_to_tensor(value)) for value in (*outputs, penalty, *gradients)]


def assert_same(ours, theirs, inputs, random):
    ours(inputs), theirs(inputs)
    theirs.set_weights([w + random.normal(0, 0.3, w.shape) for w in theirs.get_weights()])
    ours.set_weights(theirs.get_weights())
    for found, expected in zip(results(ours, inputs), results(theirs, inputs), strict=True):
        assert found.shape == expected.shape
        np.testing.assert_allclose(
            found, expected, rtol=1e-4, atol=1e-4 * max(1, abs(expected).max())
        )


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("name", CASES)
def test_random_settings(name, seed):
    random = np.random.default_rng(seed)
    arguments, inputs = CASES[name](random)
    ours, theirs = (getattr(package.layers, name)(**arguments) for package in (lattice, tfl))
    inputs = as_tensors(inputs)
    if name in ("Lattice", "PWLCalibration"):
        ours(inputs), theirs(inputs)
        for found, expected in zip(ours.get_weights(), theirs.get_weights(), strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-6)
    assert_same(ours, theirs, inputs, random)


@pytest.mark.parametrize("single_output", [True, False])
def test_parallel_combination(single_output):
    def make(layers):
        parts = [
            layers.PWLCalibration([0.0, 1.0, 3.0], output_min=0.0, output_max=1.0) for _ in range(2)
        ]
        parts[1:1] = [layers.CategoricalCalibration(3), layers.PWLCalibration([0.0, 2.0], units=2)]
        return layers.ParallelCombination(
            [*parts, layers.PWLCalibration([1.0, 2.0, 2.5])], single_output
        )

    random = np.random.default_rng(0)
    assert_same(
        make(lattice.layers), make(tfl.layers), as_tensors(random.uniform(0, 3, (ROWS, 5))), random
    )


def test_aggregation():
    def make(layers, framework):
        inputs = [framework.Input((1,)) for _ in range(2)]
        return layers.Aggregation(framework.Model(inputs, layers.Lattice([3, 2])(inputs)))

    ours, theirs = make(lattice.layers, keras), make(tfl.layers, pytest.importorskip("tf_keras"))
    sets = [tf.ragged.constant(rows) for rows in ([[0.5, 1.7], [0.1]], [[0.2, 0.9], [0.4]])]
    theirs.set_weights([np.random.default_rng(0).normal(size=(6, 1))])
    ours.set_weights(theirs.get_weights())
    np.testing.assert_allclose(ours(sets), theirs(sets), atol=1e-6)


def test_keypoint_accessors():
    arguments = {
        "input_keypoints": [0.0, 1.0, 4.0, 5.0],
        "units": 2,
        "is_cyclic": True,
        "input_keypoints_type": "learned_interior",
    }
    ours, theirs = (package.layers.PWLCalibration(**arguments) for package in (lattice, tfl))
    assert_same(ours, theirs, tf.ones((2, 1)), np.random.default_rng(0))
    np.testing.assert_allclose(ours.keypoints_inputs(), theirs.keypoints_inputs(), atol=1e-5)
    np.testing.assert_allclose(ours.keypoints_outputs(), theirs.keypoints_outputs(), atol=1e-5)


@pytest.mark.parametrize("module", [name for name in dir(tfl) if name.endswith("_layer")])
def test_every_class_of_a_layer_module_has_the_same_arguments(module):
    def arguments(cls):
        parameters = inspect.signature(cls.__init__).parameters.values()
        shared = [p for p in parameters if p.kind != p.KEYWORD_ONLY]  # The others are our own.
        return [(p.name, getattr(p.default, "name", p.default)) for p in shared]

    for name, theirs in inspect.getmembers(getattr(tfl, module), inspect.isclass):
        if theirs.__module__.endswith(module) and not name.startswith("_"):
            assert arguments(getattr(getattr(lattice, module), name)) == arguments(theirs), name
