"""Behaviour beyond TensorFlow Lattice's, and refusals."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import optimize

from tests.lattice import oracles
from tf_energy import lattice
from tf_energy.lattice import layers

RISING = {"monotonicities": [1, 1]}


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: layers.Lattice([4] * 16), "4,294,967,296.*ensemble.*Kronecker"),
        (lambda: layers.Lattice([200, 200], joint_monotonicities=(0, 1)), "at most 32,768"),
        (lambda: layers.Lattice([2, 1]), "lattice_sizes"),
        (lambda: layers.Lattice([2, 2], monotonicities=[1]), "monotonicities.*2 inputs"),
        (lambda: layers.Lattice([2, 2], monotonicities=[-1, 0]), "decreasing calibrator"),
        (lambda: layers.Lattice([3], 1, [1], [1]), "unimodalities.*monotonicities.*input 0"),
        (lambda: layers.Lattice([2], unimodalities=["peak"]), "unimodalities.*3 or more"),
        (
            lambda: layers.Lattice([2, 2], edgeworth_trusts=[(0, 1, 1)]),
            "edgeworth_trusts.*monotonicities",
        ),
        (lambda: layers.Lattice([2, 2], **RISING, edgeworth_trusts=[(0, 2, 1)]), "from 0 to 1"),
        (
            lambda: layers.Lattice(
                [2, 2], **RISING, edgeworth_trusts=[(0, 1, 1)], trapezoid_trusts=[(0, 1, -1)]
            ),
            "one direction",
        ),
        (
            lambda: layers.Lattice([2, 2], **RISING, trapezoid_trusts=[(0, 1, 1), (1, 0, 1)]),
            "main in one trust",
        ),
        (
            lambda: layers.Lattice([2, 2], **RISING, range_dominances=[(0, 1), (1, 0)]),
            "range_dominances.*cycle",
        ),
        (
            lambda: layers.Lattice(
                [2, 2], **RISING, range_dominances=[(0, 1)], monotonic_dominances=[(1, 0)]
            ),
            "range_dominances.*monotonic_dominances",
        ),
        (
            lambda: layers.Lattice(
                [3, 3], **RISING, trapezoid_trusts=[(0, 1, 1)], range_dominances=[(1, 0)]
            ),
            "trapezoid_trusts.*range_dominances.*no effect",
        ),
        (
            lambda: layers.Lattice(
                [3, 3], joint_unimodalities=[((0, 1), "peak"), ((0, 1), "valley")]
            ),
            "joint_unimodalities.*no effect",
        ),
        (lambda: layers.Lattice([2], output_min=1, output_max=0), "output_min.*output_max"),
        (
            lambda: layers.Lattice([2], kernel_regularizer=("hessian", 1, 1)),
            "'laplacian', 'torsion'",
        ),
        (lambda: layers.Lattice([2, 2])(np.ones((4, 3))), r"inputs.*\(batch, 2\)"),
        (lambda: layers.PWLCalibration([0, 0, 1]), "input_keypoints"),
        (lambda: layers.PWLCalibration([1e9, 1e9 + 1]), "float64"),
        (
            lambda: layers.PWLCalibration([0, 1], output_min=0, clamp_min=True),
            "clamp_min.*monotonicity",
        ),
        (
            lambda: layers.PWLCalibration([0, 1, 2], monotonicity=1, is_cyclic=True),
            "is_cyclic.*monotonicity",
        ),
        (
            lambda: layers.PWLCalibration(
                [0, 1], convexity=1, input_keypoints_type="learned_interior"
            ),
            "convexity",
        ),
        (lambda: layers.PWLCalibration([0, 1], missing_input_value=-1), "impute_missing"),
        (
            lambda: layers.CategoricalCalibration(3, monotonicities=[(0, 1), (1, 2), (2, 0)]),
            "cycle",
        ),
        (
            lambda: layers.Linear(2, monotonic_dominances=[(0, 1)]),
            "monotonic_dominances.*monotonicities",
        ),
        (
            lambda: layers.Linear(2, **RISING, range_dominances=[(0, 1)]),
            "range_dominances.*input_min",
        ),
        (lambda: layers.RTL(2, 2)(np.ones((1, 5))), "cover 5 inputs"),
        (
            lambda: layers.RTL(2, 2)({"decreasing": np.ones((1, 2))}),
            "'increasing' and 'unconstrained'",
        ),
        (lambda: lattice.pwl_calibration_layer.NaiveBoundsConstraints(1, 0), "lower_bound.*upper"),
        (lambda: layers.CDF(3, units=3, sparsity_factor=2), "sparsity_factor"),
        (lambda: layers.ParallelCombination([layers.Linear(1)])(np.ones((1, 2))), r"\(batch, 1\)"),
    ],
)
def test_refusals_name_the_cause(make, words):
    with pytest.raises(ValueError, match=words):
        make()


@pytest.mark.parametrize("seed", range(5))
def test_random_initial_weights_are_feasible(seed):
    keras.utils.set_random_seed(seed)
    table = layers.CategoricalCalibration(3, 2, 0, 1, [(0, 1), (1, 2)])
    assert np.diff(table(np.arange(3)[:, None]), axis=0).min() >= 0
    rules = {**RISING, "edgeworth_trusts": [(0, 1, -1)], "output_min": 0.0}
    grid = layers.Lattice([3, 3], **rules, kernel_initializer="random_normal")
    grid.build((None, 2))
    rows, floors = oracles.lattice_rows([3, 3], **rules)
    assert (rows @ grid.kernel.numpy()[:, 0] - floors).min() > -1e-7


@pytest.mark.parametrize("jit", [False, True])
def test_an_unknown_category_gets_the_default_bucket_or_nan(jit):
    ids = tf.constant([[-1], [3], [np.nan], [1e20], [1.9]])
    strict, lenient = (
        layers.CategoricalCalibration(3, 1, 1, 2, default_input_value=d) for d in (None, -5)
    )
    for layer, unknown in ((strict, np.nan), (lenient, 2.0)):
        layer.build((None, 1))
        layer.set_weights([np.array([[1], [1.5], [2]])])
        np.testing.assert_array_equal(
            tf.function(layer, jit_compile=jit)(ids)[:, 0], [unknown] * 4 + [1.5]
        )


@pytest.mark.parametrize("kind", ["fixed", "learned_interior"])
def test_nan_is_missing_and_leaves_the_weights_finite(kind):
    layer = layers.PWLCalibration(
        [0, 0.5, 1], impute_missing=True, input_keypoints_type=kind, dtype="float64"
    )
    model = keras.Sequential([keras.Input((1,), dtype="float64"), layer])
    model.compile("sgd", "mse")
    model.train_on_batch(np.array([[0.2], [np.nan]]), np.array([1.0, 2.0]))
    assert all(np.isfinite(weight).all() for weight in model.get_weights())
    assert layer(np.array([[np.nan]])) == layer.missing_output.numpy() > 0


@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.Lattice([3, 3]),
        lambda: layers.Lattice([2, 2], interpolation="simplex"),
        lambda: layers.Lattice([3, 3], interpolation="simplex"),
        lambda: layers.Lattice([40, 40]),
        lambda: layers.KroneckerFactoredLattice(3),
        lambda: layers.PWLCalibration([0, 1], 2),
        lambda: layers.PWLCalibration(range(99), 2),
        lambda: layers.CDF(3),
    ],
)
def test_an_unexpected_nan_never_becomes_a_number(make):
    outputs = make()(np.array([[np.nan, 0.5], [0.5, 0.5]]))
    assert np.isnan(outputs[0, 0]) and np.isfinite(outputs[1]).all()


def test_units_share_a_matrix_of_inputs():
    random = np.random.default_rng(0)
    layer, x = layers.Lattice([3] * 3, units=3), random.uniform(0, 2, (7, 3))
    layer.build(x.shape)
    layer.set_weights([random.normal(size=(27, 3))])
    expected = np.transpose(
        [oracles.hypercube(layer.vertex_grid()[..., unit], x) for unit in range(3)]
    )
    np.testing.assert_allclose(layer(x), expected, atol=1e-5)
    np.testing.assert_allclose(layer(x.reshape(7, 1, 1, 3))[:, 0], expected, atol=1e-5)


def test_labelled_arrays_hold_the_outputs_at_their_labels():
    curve = layers.PWLCalibration([0, 1, 4], 2, kernel_initializer="random_normal")
    grid = layers.Lattice([2, 3], kernel_initializer="random_normal")
    table = layers.CategoricalCalibration(2)
    outputs = (
        curve(np.array([[4.0]]))[0, 1],
        grid(np.array([[1.0, 0.0]]))[0, 0],
        table(np.array([[1]]))[0, 0],
    )
    labelled = (
        curve.to_frame().loc[1].set_index("input").loc[4.0, "output"],
        grid.to_frame(["age", "dose"]).query("age == 1 and dose == 0")[0].item(),
        table.to_frame(["no", "yes"]).loc["yes", 0],
    )
    np.testing.assert_allclose(labelled, outputs, atol=1e-6)


def test_a_frame_needs_a_name_for_each_input():
    layer = layers.Linear(2)
    layer.build((None, 2))
    with pytest.raises(ValueError, match=r"`names`.*each of 2 inputs"):
        layer.to_frame(["age"])


def test_a_constraint_takes_a_convexity_for_each_of_its_equal_segments():
    s_shape = lattice.pwl_calibration_layer.PWLCalibrationConstraints(convexity=[1, 1, -1, -1])
    rises = s_shape(tf.constant([[0.0], [3], [1], [1], [3]]))[1:, 0].numpy()
    assert rises[0] <= rises[1] + 1e-6 and rises[2] >= rises[3] - 1e-6


def test_assert_and_finalize_constraints():
    layer = layers.Lattice([2, 2], **RISING)
    layer.build((None, 2))
    layer.set_weights([np.array([[0.0], [1], [3], [2]])])
    for check in (
        layer.assert_constraints,
        tf.function(lambda: layer.assert_constraints() and None),
    ):
        with pytest.raises(
            tf.errors.InvalidArgumentError, match=r"input 1: violated by 1 .*\(1, 0\), \(1, 1\)"
        ):
            check()
    layer.assert_constraints(eps=1.5)
    layer.finalize_constraints()
    layer.assert_constraints()
    np.testing.assert_array_equal(layer.kernel[:, 0], [0, 1, 2.5, 2.5])


def test_constraint_classes_work_on_any_weight_and_round_trip():
    curves = lattice.pwl_calibration_layer
    bound = curves.BoundConstraintsType.BOUND
    factored = lattice.kronecker_factored_lattice_layer
    for constraint, expected in (
        (lattice.lattice_layer.LatticeConstraints([2], [1]), [1, 1]),
        (
            curves.PWLCalibrationConstraints(
                "increasing", output_max=2.0, output_max_constraints=bound
            ),
            [2, 0],
        ),
        (curves.NaiveBoundsConstraints(0.0, 1.0), [1, 0]),
        (lattice.linear_layer.LinearConstraints([1, 1], normalization_order=2), [1, 0]),
        (
            lattice.categorical_calibration_layer.CategoricalCalibrationConstraints(
                None, None, [(0, 1)]
            ),
            [1, 1],
        ),
        (factored.ScaleConstraints(0.0, 4.0), [2, -1]),
    ):
        twin = keras.constraints.deserialize(keras.constraints.serialize(constraint))
        np.testing.assert_allclose(twin(tf.constant([[3.0], [-1.0]]))[:, 0], expected, atol=1e-6)
    constraint = factored.KroneckerFactoredLatticeConstraints(1, np.ones((1, 1)), [1])
    np.testing.assert_allclose(np.ravel(constraint(tf.reshape([3.0, -1.0], [1, 2, 1, 1]))), [1, 1])


def test_aggregation_trains_on_ragged_sets_and_heeds_a_mask():
    element = keras.Sequential(
        [keras.Input((1,)), layers.PWLCalibration([0, 1], 1, 0, 1, monotonicity=1)]
    )
    sets, layer = keras.Input((None,), ragged=True), layers.Aggregation(element)
    model = keras.Model(sets, layer(sets))
    ragged = tf.ragged.constant([[0.2, 0.4], [0.9]])
    np.testing.assert_allclose(model(ragged), [[0.3], [0.9]], atol=1e-6)
    np.testing.assert_allclose(
        layer(ragged.to_tensor(), mask=tf.sequence_mask([2, 1])), [[0.3], [0.9]], atol=1e-6
    )
    model.compile("sgd", "mse")
    losses = model.fit(ragged, tf.constant([0.5, 0.5]), epochs=2, verbose=0).history["loss"]
    assert losses[1] < losses[0] and lattice.certify(model).ok


def test_what_tfl_programs_call_beside_the_layers():
    with pytest.warns(UserWarning, match="clamp_min.*output_min"):
        assert not layers.PWLCalibration([0, 1], clamp_min=True).rules.pinned
    made = lattice.lattice_layer.create_kernel_initializer(
        "linear_initializer", [2, 2], [1, 0], None, None, None, None, init_min=2, init_max=3
    )
    layer = layers.Lattice([2, 2], monotonicities=[1, 0], kernel_initializer=made)
    layer.build((2,))
    np.testing.assert_array_equal(layer.finalize_constraints()[:, 0], [2, 2, 3, 3])
    assert layer.kernel.name == lattice.lattice_layer.LATTICE_KERNEL_NAME
    idle = layers.Linear(2, normalization_order=1, kernel_initializer="zeros")
    idle.build((2,))
    assert not np.any(idle.finalize_constraints()) and lattice.certify(idle).ok


def test_a_mixed_policy_computes_in_full_precision():
    layer = layers.Lattice([2], dtype="mixed_bfloat16")
    assert layer(np.array([[0.123456]])).numpy().item() == pytest.approx(0.123456)


def test_layers_build_inside_a_graph():
    layer = keras.Sequential(
        [layers.RTL(3, 2, parameterization="kronecker_factored"), layers.Linear(3, 1, 1, [(0, 1)])]
    )
    x = tf.ones((2, 4))
    np.testing.assert_allclose(tf.function(layer)(x), layer(x), atol=1e-6)


def test_an_rtl_gives_its_output_shape_for_a_tensor_shape():
    shape = tf.TensorShape([None, 4])
    for given in (shape, {"increasing": shape}):
        assert layers.RTL(3, 2).compute_output_shape(given) == (None, 3)


def test_the_constraints_of_a_factored_lattice_can_be_serialized():
    layer = layers.KroneckerFactoredLattice(2, output_min=0, output_max=1)
    layer.build((None, 3))
    again = keras.constraints.deserialize(keras.constraints.serialize(layer.scale.constraint))
    assert np.array(again(np.float32([[-2, 0.25]]))).tolist() == [[-0.5, 0.25]]


@pytest.mark.parametrize("parameterization", ["all_vertices", "kronecker_factored"])
def test_the_frame_of_an_rtl_holds_its_outputs_at_the_corners(parameterization):
    options = {"parameterization": parameterization, "kernel_initializer": "random_uniform"}
    layer = layers.RTL(3, 2, **options)
    outputs = layer(np.float32([[0, 0, 0], [1, 1, 1]]))
    np.testing.assert_allclose(layer.to_frame().iloc[[0, -1]], outputs, atol=1e-6)


def test_containers_know_their_output_shapes():
    curves = layers.ParallelCombination([layers.PWLCalibration([0.0, 1.0]) for _ in range(3)])
    assert curves.compute_output_shape((None, 3)) == (None, 3)
    item = keras.Sequential([keras.Input((3,)), layers.Linear(3)])
    assert layers.Aggregation(item).compute_output_shape((None, 5, 3)) == (None, 1)


def test_a_long_order_of_categories_is_restored_near_its_isotonic_fit():
    pairs = [(code, code + 1) for code in range(39)]
    values = np.arange(40) / 40 + np.random.default_rng(0).normal(0, 0.1, 40)
    constraint = lattice.categorical_calibration_layer.CategoricalCalibrationConstraints
    restored = np.ravel(constraint(monotonicities=pairs)(np.float32(values)[:, None]))
    assert (np.diff(restored) >= 0).all()
    np.testing.assert_allclose(restored, optimize.isotonic_regression(values).x, atol=0.02)


def test_constraints_are_asserted_inside_a_graph():
    layer = layers.Linear(2, monotonicities=[1, 1])
    layer.build((None, 2))
    check = tf.function(lambda: len(layer.assert_constraints()), autograph=False)
    assert check() == 1
    layer.kernel.value.assign([[-1.0], [1.0]])
    with pytest.raises(tf.errors.InvalidArgumentError, match="increasing"):
        check()
