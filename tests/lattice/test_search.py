import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tf_energy import lattice
from tf_energy._runtime.distribution import Distribution
from tf_energy.lattice.configs import DominanceConfig, FeatureConfig, TrustConfig
from tf_energy.lattice.scikit.finest import finest_features
from tf_energy.lattice.scikit.folds import FOLDS, FoldModel
from tf_energy.lattice.scikit.merging import merge
from tf_energy.lattice.scikit.problem import Problem
from tf_energy.lattice.scikit.survey import Survey
from tf_energy.lattice.spec.features import parse_features

NOISE = 0.5


@pytest.fixture(scope="module")
def planted():
    """Columns: a tariff, a slope, a step at 0.8, two that multiply, and five that do nothing."""
    random = np.random.default_rng(0)
    x = random.random((10, 6000))
    x[0] = random.integers(0, 60, 6000)
    signal = random.normal(0, 0.5, 60)[x[0].astype(int)] + x[1] + (x[2] > 0.8)
    labels = signal + 3 * x[3] * x[4] + random.normal(0, NOISE, 6000)
    columns = {f"x{index}": column for index, column in enumerate(x)}
    problem = Problem(columns, labels, np.ones(6000), 0, 1, 1, 0, False, Distribution.resolve())
    configs = finest_features(problem, [FeatureConfig(name) for name in columns])
    return Survey(problem, parse_features("test", configs)), labels


def test_it_finds_the_tariff_and_bounds_the_noise(planted):
    survey, labels = planted
    assert survey.spiky[0] and not survey.spiky[1] and not survey.spiky[3:].any()
    assert NOISE**2 < survey.noise * labels.var() < NOISE**2 + 0.5**2 + 0.15


def test_keypoints_gather_at_a_step(planted):
    near = [abs(planted[0].keypoints(2, 12, 0, share) - 0.8) < 0.03 for share in (0, 0.7)]
    assert near[0].sum() <= 1 < near[1].sum()


def test_features_that_multiply_meet_more_often_than_idle_ones(planted):
    pairs = planted[0].arrangement(400, 2, 0, 1, np.random.default_rng(0))
    assert pairs.count([3, 4]) > 400 / 45 * 2 > pairs.count([7, 8]) * 4


@given(st.integers(0, 9), st.integers(2, 200), st.floats(0, 1), st.floats(0, 0.9))
def test_keypoints_rise_and_span_the_feature(planted, column, count, density, guidance):
    survey = planted[0]
    points, every = (survey.keypoints(column, n, density, guidance) for n in (count, 1000))
    assert (np.diff(points) > 0).all() and set(points) <= set(every)
    assert (points[0], points[-1]) == (every[0], every[-1]) and len(points) <= count + 2


def test_the_search_keeps_trusts_dominances_flags_and_own_keypoints():
    random = np.random.default_rng(0)
    x = random.random((300, 8))
    x[:, 7] = x[:, 7] > 0.8
    configs = [
        FeatureConfig("x0", monotonicity=1, dominates=[DominanceConfig("x1")]),
        FeatureConfig("x1", monotonicity=1),
        FeatureConfig("x2", reflects_trust_in=[TrustConfig("x0")]),
        FeatureConfig("x3", pwl_calibration_input_keypoints=[0, 0.3, 1], is_missing_name="x7"),
    ]
    model = lattice.LatticeRegressor(feature_configs=configs, max_steps=20, random_state=0)
    model.fit(x, x[:, 1] + x[:, 0] * (1 - x[:, 2]))
    certificate = lattice.certify(model)
    rules = " ".join(entry.rule for entry in certificate.entries)
    assert certificate.ok and "edgeworth" in rules and "dominance" in rules
    assert model.model_.learned_calibrators("x3")[0].index.dropna().tolist() == [0, 0.3, 1]


def test_two_rows_of_constant_and_single_category_columns_fit():
    table = [[1.0, "a"], [1.0, "a"]]
    model = lattice.LatticeRegressor(max_steps=20, random_state=0).fit(table, [3.0, 3.0])
    np.testing.assert_allclose(model.predict(table), 3, rtol=1e-4)


def test_the_merged_model_is_the_mean_of_the_fold_models():
    random = np.random.default_rng(0)
    columns = {
        "a": random.random(200),
        "b": random.random(200),
        "c": random.choice(list("xyz"), 200),
    }
    labels = np.digitize(columns["a"] + columns["b"], [0.7, 1.3])
    problem = Problem(columns, labels, np.ones(200), 3, 1, 1, 0, False, Distribution.resolve())
    declared = [FeatureConfig("a", lattice_size=5), FeatureConfig("b"), FeatureConfig("c")]
    configs, offsets = finest_features(problem, declared), np.array([-1.0, 0.5, 2.0])
    features = parse_features("test", configs)
    model = FoldModel(problem, configs, features, (), offsets, keras.optimizers.SGD())
    shares = [0.5, 0.2, 0.3]
    terms = [term for pair in enumerate(shares) for term in model.terms(*pair)]
    folds = np.reshape(model(model.encoder.pack(columns)), (200, 3, FOLDS, 3))
    expected = np.einsum("rcfk,c->rk", folds, shares) / FOLDS
    merged = merge(terms, configs, offsets, 2.0, num_classes=3)
    assert expected.std(axis=0).min() > 0.01
    np.testing.assert_allclose(merged(columns), expected, atol=1e-4)


def test_the_validation_loss_counts_what_a_binding_rule_costs(xla_accepts):
    random = np.random.default_rng(0)
    x = random.random((4000, 2))
    dip = 1.5 * np.exp(-(((x[:, 0] - 0.6) / 0.12) ** 2))
    labels = 2 * x[:, 0] - dip + np.sin(5 * x[:, 1]) + random.normal(0, 0.1, 4000)
    model = lattice.LatticeRegressor({0: 1}, max_steps=400, random_state=0)
    errors = model.fit(x[:2000], labels[:2000]).predict(x[2000:]) - labels[2000:]
    assert model.validation_loss_ == pytest.approx(np.mean(errors**2), rel=0.12)
