"""Every rule of a premade model, checked on predictions and against the certificate."""

import itertools
import json

import keras
import numpy as np
import pytest

from tests.lattice.tables import credit, credit_config, credit_model, scramble, worst_violation
from tf_energy.lattice import configs
from tf_energy.lattice.certificate import certify
from tf_energy.lattice.configs import DominanceConfig, FeatureConfig, TrustConfig
from tf_energy.lattice.premade import from_data

X = np.random.default_rng(0).random((256, 3))
GRID = np.linspace(0, 1, 9)
MESH = np.stack(np.meshgrid(GRID, GRID, GRID, indexing="ij"), -1).reshape(-1, 3)


def abc(**options):
    return [
        FeatureConfig(
            name, pwl_calibration_input_keypoints=[0, 0.1, 0.5, 1], **options.get(name, {})
        )
        for name in "abc"
    ]


def ensemble(features, **options):
    return configs.CalibratedLatticeEnsembleConfig(
        features, [["a", "c"], ["b", "c"], ["a", "b"]], **options
    )


def surface(model):
    return model(MESH).numpy().reshape(9, 9, 9)


def scopes(model, rule):
    certificate = certify(model)
    assert certificate.ok, certificate
    return {entry.scope.value for entry in certificate.entries if entry.rule == rule}


@pytest.mark.parametrize(
    "make",
    [
        configs.CalibratedLinearConfig,
        lambda f: configs.CalibratedLinearConfig(f, output_min=-0.1, output_max=0.1),
        lambda f: configs.CalibratedLatticeConfig(f, output_calibration=True, output_max=0.1),
        lambda f: configs.CalibratedLatticeConfig(f, parameterization="kronecker_factored"),
        lambda f: configs.CalibratedLatticeEnsembleConfig(
            f,
            num_lattices=3,
            lattice_rank=3,
            parameterization="kronecker_factored",
            output_min=-0.1,
            output_max=0.1,
        ),
    ],
)
@pytest.mark.parametrize("step", [0, 2])
def test_each_model_is_monotone_and_bounded_with_learned_keypoints(make, step):
    features = credit_config().feature_configs
    features[0].lattice_size = 2
    features[1].pwl_calibration_input_keypoints_type = "learned_interior"
    config, (table, labels) = make(features), credit()
    model = from_data(config, table, labels - labels.mean())
    if step:
        scramble(model, step)
    assert worst_violation(model, table[:16]) <= 1e-6
    outputs = model(table).numpy().astype(float)
    assert (config.output_min or -np.inf) <= outputs.min() < outputs.max()
    assert outputs.max() <= (config.output_max or np.inf)
    assert scopes(model, "monotonicity") == {"end to end"}


@pytest.mark.parametrize(
    "make", [configs.CalibratedLinearConfig, configs.CalibratedLatticeConfig, ensemble]
)
def test_a_dominant_feature_moves_the_output_furthest_even_if_the_label_is_the_weak_one(make):
    features = abc(
        a={"monotonicity": 1, "dominates": [DominanceConfig("b")]},
        b={"monotonicity": 1, "lattice_size": 3},
    )
    model = from_data(make(features), X, X[:, 1])
    model.compile(keras.optimizers.Adam(0.05), "mse")
    model.fit(X, X[:, 1], epochs=15, verbose=0)
    f = surface(model)
    over_a, over_b = f[-1] - f[0], f[:, -1] - f[:, 0]
    assert (over_a.min(axis=0) >= over_b.max(axis=0) - 1e-5).all()
    assert over_b.mean() > 0.3
    assert scopes(model, "monotonic_dominance") == {"end to end"}


def test_without_the_fix_a_dominance_is_certified_for_parts_only():
    features = abc(
        a={"monotonicity": 1, "dominates": [DominanceConfig("b")]}, b={"monotonicity": 1}
    )
    assert from_data(ensemble(features), X, X[:, 1]).model_config.lattices[1] == ["b", "c", "a"]
    unfixed = from_data(ensemble(features, fix_ensemble_for_2d_constraints=False), X, X[:, 1])
    assert scopes(unfixed, "monotonic_dominance") == {"one part"}


@pytest.mark.parametrize("seed", range(2))
def test_trusts_hold_on_raw_inputs(seed):
    clamped = {"pwl_calibration_clamp_min": True, "pwl_calibration_clamp_max": True}
    trusts = [TrustConfig("a", kind, "negative") for kind in ("edgeworth", "trapezoid")]
    features = abc(a={"monotonicity": 1, **clamped}, b={"reflects_trust_in": trusts})
    model = scramble(from_data(ensemble(features), X, X[:, 0]), 0.4, seed)
    f = surface(model)
    assert np.diff(np.diff(f, axis=0), axis=1).max() <= 1e-6
    assert np.diff(f[0], axis=0).min() >= -1e-6 and np.diff(f[-1], axis=0).max() <= 1e-6
    assert scopes(model, "edgeworth_trust") == scopes(model, "trapezoid_trust") == {"end to end"}


def test_unimodality_and_convexity_hold_on_raw_inputs():
    features = abc(a={"unimodality": "valley", "lattice_size": 5})
    model = scramble(from_data(ensemble(features, separate_calibrators=False), X, X[:, 0]), 0.3)
    slopes = np.diff(surface(model), axis=0)
    assert not (np.maximum.accumulate(slopes > 1e-6) & (slopes < -1e-6)).any()
    assert scopes(model, "unimodality") == {"end to end"}
    assert scopes(from_data(ensemble(features), X, X[:, 0]), "unimodality") == {"one part"}

    features = abc(a={"pwl_calibration_convexity": "concave"})
    model = scramble(from_data(configs.CalibratedLinearConfig(features), X, X[:, 0]), 0.3)
    assert np.diff(surface(model), 2, axis=0).max() <= 1e-6
    assert scopes(model, "convexity") == {"end to end"}


def test_with_classes_an_increasing_feature_never_lowers_the_chance_of_a_later_class():
    classes = np.digitize(X[:, 0] + X[:, 1], [0.7, 1.3])
    model = from_data(ensemble(abc(a={"monotonicity": 1})), X, classes, num_classes=3)
    model.compile(keras.optimizers.Adam(0.1), keras.losses.SparseCategoricalCrossentropy(True))
    model.fit(X, classes, epochs=15, verbose=0)
    assert (model(X).numpy().argmax(axis=1) == classes).mean() > 0.85
    chances = keras.ops.softmax(scramble(model)(MESH)).numpy().reshape(9, -1, 3)
    assert np.diff(np.cumsum(chances[..., ::-1], axis=-1), axis=0).min() >= -1e-5


def test_outputs_are_learned_independently():
    labels = np.c_[X[:, 0], X[:, 0] * (1 - X[:, 1])]
    model = from_data(ensemble(abc(a={"monotonicity": 1})), X, labels)
    model.compile(keras.optimizers.Adam(0.03), "mse")
    model.fit(X, labels, epochs=25, verbose=0)
    assert (np.mean((model(X) - labels) ** 2, axis=0) < 0.02 * labels.var(axis=0)).all()


@pytest.mark.parametrize(
    ("weight", "place"),
    [
        (lambda m: m.body.calibrators.kernel, "calibrator"),
        (lambda m: m.body.lattices_0.kernel, "lattice"),
        (lambda m: m.body.combination.kernel, "lattice"),
        (lambda m: m.output_stage.calibrators.kernel, "the output"),
    ],
)
def test_tampered_weights_fail_the_certificate_and_the_export(weight, place):
    model = credit_model(use_linear_combination=True, output_calibration=True)
    assert json.loads(model.serving_spec().assets["certificate.json"])["ok"]
    weight(model).assign(-weight(model).numpy())
    assert worst_violation(model, credit(16)[0]) > 1e-4 or place == "calibrator"
    failed = certify(model).violations
    assert failed and place in failed[0].detail and failed[0].violation > 1e-3
    with pytest.raises(ValueError, match="breaks its rules"):
        model.serving_spec()


@pytest.mark.parametrize(
    ("features", "message"),
    [
        (abc(a={"dominates": [DominanceConfig("b")]}), "dominances.*'a'"),
        (abc(a={"dominates": [DominanceConfig("z")]}), "dominates.*'z'"),
        (abc(b={"reflects_trust_in": [TrustConfig("a")]}), "trusts.*'a'"),
        (abc(a={"is_missing_name": "b"}, b={"monotonicity": 1}), "is_missing_name.*'b'"),
        (abc(a={"unimodality": 1}), "unimodalities.*'a'"),
        (abc(a={"pwl_calibration_clamp_min": True}), "clamp_min.*'a'"),
        (abc(a={"regularizer_configs": [configs.RegularizerConfig("hesian")]}), "hesian"),
    ],
)
def test_contradictions_are_refused_by_name(features, message):
    with pytest.raises(ValueError, match=message):
        from_data(ensemble(features), X, X[:, 0])


def test_more_features_may_be_ranked_than_one_lattice_could_link():
    features = [FeatureConfig(f"x{i}", monotonicity=1) for i in range(30)]
    for strong, weak in itertools.pairwise(features):
        strong.dominates = [DominanceConfig(weak.name)]
    x, config = np.random.default_rng(0).random((40, 30)), configs.CalibratedLinearConfig(features)
    assert certify(from_data(config, x, x.sum(axis=1))).ok
    features[-2].reflects_trust_in = [TrustConfig("x29", "trapezoid")]
    with pytest.raises(ValueError, match="no effect"):
        from_data(config, x, x.sum(axis=1))
    features[-1].dominates = [DominanceConfig("x27")]
    with pytest.raises(ValueError, match="cycle"):
        from_data(config, x, x.sum(axis=1))


def test_a_flag_column_marks_gaps_and_clip_limits_flatten_the_ends():
    features = abc(a={"is_missing_name": "no a"}, b={"pwl_calibration_clip_max": 0.3})
    table = {"a": [0.9, np.nan, 0.9, 0.9], "b": [1, 1, 1, 0.3], "c": [0] * 4, "no a": [1, 0, 0, 0]}
    outputs = scramble(from_data(ensemble(features), table, range(4)), 0.2)(table).numpy()
    assert outputs[0] == outputs[1] != outputs[2] == pytest.approx(outputs[3])


def test_learned_keypoints_move_to_a_step():
    learned = {"pwl_calibration_input_keypoints_type": "learned_interior"}
    model = from_data(configs.CalibratedLinearConfig(abc(a=learned)), X, 3.0 * (X[:, 0] > 0.3))
    model.compile(keras.optimizers.Adam(0.05), "mse")
    model.fit(X, 3.0 * (X[:, 0] > 0.3), epochs=40, verbose=0)
    keypoints = model.learned_calibrators("a")[0].index[:-1]
    np.testing.assert_allclose(keypoints, [0, 0.3, 0.3, 1], atol=0.06)
