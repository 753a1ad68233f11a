"""TensorFlow Lattice is the oracle for predictions, penalties and keypoints."""

import numpy as np
import pytest
import tensorflow as tf

from tf_energy import lattice

tfl = pytest.importorskip("tensorflow_lattice")
RANDOM = np.random.default_rng(0)
COLUMNS = [
    np.r_[-9, RANDOM.uniform(-1, 5, 29)].astype("float32"),
    RANDOM.normal(size=30).astype("float32"),
    RANDOM.integers(-1, 3, 30).astype("int32"),
]
LISTED = [["c", "a"], ["a", "b", "c"], ["b", "a"]]


def features(sizes=(2, 2, 2), **options):
    feature = tfl.configs.FeatureConfig
    return [
        feature(
            "a", None, -9, sizes[0], "decreasing", pwl_calibration_input_keypoints=[0, 1, 2, 4]
        ),
        feature("b", None, None, sizes[1], pwl_calibration_input_keypoints=[-1, 0, 1], **options),
        feature("c", None, -1, sizes[2], num_buckets=4),
    ]


def penalties(*names):
    return [tfl.configs.RegularizerConfig(name, 0.1, 0.2) for name in names]


CURVES = penalties("calib_laplacian", "calib_hessian", "calib_wrinkle")
CASES = {
    "linear": ("CalibratedLinear", {"feature_configs": features(), "regularizer_configs": CURVES}),
    "linear without bias": ("CalibratedLinear", {"feature_configs": features(), "use_bias": False}),
    "lattice": (
        "CalibratedLattice",
        {
            "feature_configs": features((4, 2, 3), regularizer_configs=penalties("laplacian")),
            "regularizer_configs": CURVES + penalties("torsion", "output_calib_hessian"),
            "interpolation": "simplex",
            "output_calibration": True,
            "output_calibration_input_keypoints_type": "learned_interior",
        },
    ),
    "listed": (
        "CalibratedLatticeEnsemble",
        {
            "feature_configs": features(
                (3, 2, 2), pwl_calibration_input_keypoints_type="learned_interior"
            ),
            "lattices": LISTED,
            "use_linear_combination": True,
            "use_bias": True,
            "regularizer_configs": penalties("torsion", "laplacian", "calib_laplacian"),
        },
    ),
    "rtl": (
        "CalibratedLatticeEnsemble",
        {
            "feature_configs": features(),
            "lattices": "rtl_layer",
            "num_lattices": 5,
            "lattice_rank": 2,
            "use_linear_combination": True,
        },
    ),
    "kronecker": (
        "CalibratedLatticeEnsemble",
        {
            "feature_configs": features((3, 3, 3)),
            "lattices": LISTED,
            "parameterization": "kronecker_factored",
            "separate_calibrators": False,
        },
    ),
    "sets": (
        "AggregateFunction",
        {
            "feature_configs": features(),
            "middle_dimension": 2,
            "middle_calibration": True,
            "middle_monotonicity": "increasing",
        },
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_moved_model_has_the_same_predictions_and_penalties(case):
    kind, options = CASES[case]
    config = getattr(tfl.configs, f"{kind}Config")(output_initialization=[1.0, 2.0, 5.0], **options)
    theirs, random = getattr(tfl.premade, kind)(config), np.random.default_rng(1)
    for weight in theirs.trainable_weights:
        weight.assign_add(random.normal(0, 0.1, weight.shape).astype("float32"))
        if weight.constraint:
            weight.assign(weight.constraint(weight))
    inputs = [column[:, None] for column in COLUMNS]
    if case == "sets":
        inputs = [tf.RaggedTensor.from_row_lengths(c, [10, 1, 19]) for c in COLUMNS]
    ours = lattice.premade.from_tfl(theirs)
    np.testing.assert_allclose(ours(inputs), theirs(inputs), atol=1e-5)
    assert float(sum(ours.losses)) == pytest.approx(float(sum(theirs.losses)), rel=1e-4)


def test_a_program_for_the_peer_runs_with_our_helpers():
    table = {"a": COLUMNS[0], "b": COLUMNS[1], "c": np.abs(COLUMNS[2])}
    config = lattice.configs.CalibratedLatticeEnsembleConfig(
        [lattice.configs.FeatureConfig("c", None, None, 2, [("x", "z")], num_buckets=3)],
        num_lattices=2,
        lattice_rank=2,
    )
    updates = {"feature__c__vocabulary_list": list("xyz"), "output_max": "9", "batch_size": 8}
    assert lattice.configs.apply_updates(config, updates.items()) == 2
    helpers = lattice.premade_lib
    helpers.set_categorical_monotonicities(config.feature_configs)
    keypoints = helpers.compute_feature_keypoints(config.feature_configs, table)
    helpers.set_feature_keypoints(config.feature_configs, keypoints, True)
    helpers.set_label_keypoints(config, helpers.compute_label_keypoints(config, COLUMNS[1], False))
    helpers.set_random_lattice_ensemble(config)
    assert config.feature_configs[0].monotonicity == [(0, 2)]
    assert config.output_initialization[-1] == 9
    assert set(np.ravel(config.lattices)) == set(table)
    model = lattice.premade.CalibratedLatticeEnsemble(config)
    prefixed = {f"tfl_input_{name}": column for name, column in table.items()}
    np.testing.assert_array_equal(model(prefixed), model(table))


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_weighted_keypoints_match(reduction):
    random = np.random.default_rng(2)
    values, weights = random.integers(0, 40, 200).astype(float), random.lognormal(0, 2, 200)
    options = {"weights": weights, "weight_reduction": reduction}
    np.testing.assert_array_equal(
        lattice.premade_lib.compute_keypoints(values, 12, **options),
        tfl.premade_lib.compute_keypoints(values, 12, **options),
    )
