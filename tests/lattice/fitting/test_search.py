"""The default search, against known laws, SciPy's solvers and scikit-learn's linear models."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, sparse
from scipy.special import expit, softmax
from sklearn import linear_model, metrics

from tf_energy import lattice
from tf_energy.lattice.configs import (
    CalibratedLinearConfig,
    DominanceConfig,
    FeatureConfig,
    TrustConfig,
)
from tf_energy.lattice.fitting import boosting, newton, search
from tf_energy.lattice.fitting.bases import Basis
from tf_energy.lattice.fitting.quadratic import Quadratic


@pytest.fixture
def random():
    return np.random.default_rng(0)


def regressor(*args, **options):
    return lattice.LatticeRegressor(*args, random_state=0, **options)


def ranks(model):
    return sorted({len(term.curves) for term in model.fitted_.terms})


def along(model, rows, column, values):
    """The `(values, rows)` predictions as one column takes each value."""
    varied = np.repeat(rows[None], len(values), axis=0)
    varied[..., column] = np.asarray(values)[:, None]
    return model.predict(varied.reshape(-1, rows.shape[1])).reshape(len(values), -1)


@given(st.integers(0, 1000))
def test_a_step_is_the_minimum_under_its_inequalities(seed):
    random = np.random.default_rng(seed)
    design, rules = random.random((30, 5)) + 0.1, random.normal(size=(7, 5))
    basis, labels = Basis((), {"free": np.eye(5)}), random.normal(size=30)
    model, pull = Quadratic([basis], sparse.csr_array(design), np.ones(30)), labels @ design
    model.learn({basis: np.array([2.0])}, pull, 0, np.ones(5, bool))
    found = model.minimum(pull, sparse.csr_array(rules), np.full(7, -0.05), np.arange(7) < 2)
    best = optimize.minimize(
        lambda v: ((design @ v - labels) ** 2).sum() / 2 + v @ v / 4,
        np.zeros(5),
        method="SLSQP",
        constraints=optimize.LinearConstraint(rules, -0.05),
        tol=1e-12,
    )
    np.testing.assert_allclose(found, best.x, atol=1e-3)


def test_the_model_is_as_small_as_the_law(random):
    x = random.random((3000, 5))
    curves = np.sin(6 * x[:, 0]) + x[:, 1] ** 2 + random.normal(0, 0.2, 3000)
    paired, triple = curves + 3 * x[:, 2] * x[:, 3], curves + (x[:, 2:] > 0.5).sum(axis=1) % 2
    assert ranks(regressor().fit(x, curves)) == [1]
    pairs = [t.features for t in regressor().fit(x, paired).fitted_.terms if len(t.curves) > 1]
    assert [sorted(pair) for pair in pairs] == [[2, 3]]
    models = [regressor(interactions=kind).fit(x, triple) for kind in ("none", "pairs", "auto")]
    assert ranks(models[0]) == [1] and max(ranks(models[1])) <= 2 < max(ranks(models[2]))
    assert models[2].validation_loss_ < 0.4 * models[1].validation_loss_


def test_error_bands_cover_the_true_curve_without_being_wide():
    covered = []
    for seed in range(12):
        random = np.random.default_rng(seed)
        x = random.random((800, 2))
        labels = np.sin(5 * x[:, 0]) + x[:, 1] + random.normal(0, 0.5, 800)
        term = regressor(interactions="none").fit(x, labels).fitted_.terms[0]
        (curve,) = term.curves
        truth = np.sin(5 * curve.keypoints) - np.sin(5 * x[:, 0]).mean()
        covered += list(abs(curve.outputs - truth) / term.errors[: len(truth)])
    assert np.mean(np.array(covered) < 2) > 0.9 and np.mean(np.array(covered) < 0.5) < 0.65


@given(st.integers(0, 1000), st.sampled_from(["none", "pairs", "auto"]))
def test_monotone_rules_hold_on_labels_that_fight_them(seed, interactions):
    random = np.random.default_rng(seed)
    x = random.random((400, 4))
    x[:, 3] = np.floor(4 * x[:, 3])
    labels = np.sin(5 * x[:, 0] * x[:, 2]) + np.cos(7 * x[:, 1] * x[:, 0]) + x[:, 3] % 2 * x[:, 2]
    x[random.random(400) < 0.1, 0] = np.nan
    rules = {0: "increasing", 1: "decreasing", 3: [2, 0, 3, 1]}
    model = regressor(rules, interactions=interactions, max_steps=15).fit(x, labels)
    assert lattice.certify(model).ok
    grid = np.linspace(-0.1, 1.1, 40)
    for column, values in ((0, grid), (1, grid[::-1]), (3, rules[3])):
        assert np.diff(along(model, x[:20], column, values), axis=0).min() > -1e-6


@pytest.mark.parametrize("interactions", ["none", "pairs", "auto"])
def test_every_kind_of_rule_holds_end_to_end(random, interactions):
    x = random.random((1500, 9))
    configs = [
        FeatureConfig("x0", monotonicity=1, dominates=[DominanceConfig("x1")]),
        FeatureConfig("x1", monotonicity=-1),
        FeatureConfig("x2", monotonicity=1),
        FeatureConfig("x3", reflects_trust_in=[TrustConfig("x2")]),
        FeatureConfig("x4", pwl_calibration_convexity="concave"),
        FeatureConfig("x5", unimodality="peak"),
        FeatureConfig("x6", monotonicity=1),
        FeatureConfig("x7", reflects_trust_in=[TrustConfig("x6", "trapezoid")]),
    ]
    labels = x[:, 0] - 2 * x[:, 1] + 2 * x[:, 2] * np.sin(2.2 * x[:, 3]) + np.sin(5 * x[:, 4])
    labels += np.sin(9 * x[:, 5]) + 3 * (x[:, 6] - 0.5) * x[:, 7] + x[:, 8] * x[:, 2]
    model = regressor(feature_configs=configs, interactions=interactions).fit(x, labels)
    certificate = lattice.certify(model)
    whole = {entry.rule for entry in certificate.entries if entry.scope == "end to end"}
    wanted = {"convexity", "unimodality", "monotonic_dominance", "edgeworth_trust"}
    assert certificate.ok and whole >= wanted | {"trapezoid_trust"}, certificate
    grid, rows = np.linspace(0.01, 0.99, 30), x[:30]
    strong, weak = (np.ptp(along(model, rows, column, [-1, 2]), axis=0) for column in (0, 1))
    assert (strong > weak - 1e-6).all() and weak.min() > 1
    assert np.diff(along(model, rows, 4, grid), 2, axis=0).max() < 1e-6
    slopes = np.sign(np.diff(along(model, rows, 5, grid)[:, 0]).round(7))
    assert (np.diff(slopes[slopes != 0]) <= 0).all() and slopes.max() == 1
    low, high = (np.where(np.arange(9) == 2, end, rows) for end in (0.2, 0.8))
    growth = np.diff(along(model, high, 3, grid) - along(model, low, 3, grid), axis=0)
    assert growth.min() > -1e-6 and (growth.sum(axis=0).min() > 0.3) == (interactions != "none")
    low, high = (along(model, np.where(np.arange(9) == 6, e, rows), 7, grid) for e in (-1, 2))
    assert np.diff(low, axis=0).max() < 1e-6 and np.diff(high, axis=0).min() > -1e-6


def test_own_keypoints_flags_and_special_codes_are_kept(random):
    x = random.random((600, 3))
    x[:, 2] = x[:, 2] > 0.8
    x[:100, 1], x[100:200, 1] = -7, -9
    labels = np.where(x[:, 2], 5, x[:, 0]) + np.select(
        [x[:, 1] == -7, x[:, 1] < 0], [3, -2], x[:, 1]
    )
    configs = [
        FeatureConfig("x0", pwl_calibration_input_keypoints=[0, 0.3, 1], is_missing_name="x2"),
        FeatureConfig("x1", monotonicity="increasing", default_value=[-7, -9]),
    ]
    model = regressor(feature_configs=configs).fit(x, labels)
    assert {p for c in model.fitted_.curves if c.feature == 0 for p in c.keypoints} == {0, 0.3, 1}
    np.testing.assert_allclose(model.predict(x), labels, atol=0.02)


@pytest.mark.parametrize("options", [{}, {"model_config": CalibratedLinearConfig()}])
@pytest.mark.parametrize(("loss", "power"), [("poisson", 1), ("tweedie", 1.5), ("gamma", 2)])
def test_a_log_link_with_exposure_matches_a_generalized_linear_model(random, loss, power, options):
    table = pd.DataFrame({"a": random.random(4000), "b": random.random(4000) < 0.3})
    exposure = random.uniform(0.1, 3, 4000)
    mean = 40 * exposure * np.exp(1.5 * table.a - table.b)
    labels = random.gamma(2, mean / 2) if power == 2 else 40 * random.poisson(mean / 40)
    peer = linear_model.TweedieRegressor(power=power, alpha=0, link="log")
    peer.fit(table, labels / exposure, exposure ** (2 - power))
    steps = {"max_steps": 199} if options else {}
    model = regressor({"a": 1}, loss=loss, offset="log exposure", **options, **steps)
    table["log exposure"] = np.log(exposure)
    predictions = model.fit(table, labels).predict(table)
    assert np.abs(np.log(predictions / exposure / peer.predict(table[["a", "b"]]))).mean() < (
        0.08 if options else 0.04
    )
    np.testing.assert_allclose(model.model_.predict(table)[:, 0], predictions, rtol=1e-4)
    deviance = metrics.mean_tweedie_deviance(labels, predictions, power=power)
    assert model.validation_loss_ == pytest.approx(deviance, rel=0.1) and lattice.certify(model).ok


def test_absolute_error_finds_the_median_beside_wild_labels(random):
    x = random.random((3000, 2))
    labels = 10 * x[:, 0] + random.exponential(1 + 2 * x[:, 1])
    labels[:20] = 999_999
    model = regressor({0: 1}, loss="absolute_error").fit(x, labels)
    assert np.abs(model.predict(x) - 10 * x[:, 0] - np.log(2) * (1 + 2 * x[:, 1])).mean() < 0.12


def test_a_stray_label_is_capped_or_refused_by_row(random):
    x = random.random((1000, 3))
    labels = 100 * x[:, 0]
    with pytest.raises(ValueError, match=r"row 7.*absolute_error.*999999"):
        regressor().fit(x, np.where(np.arange(1000) == 7, 999_999, labels))
    with pytest.warns(UserWarning, match="-5000 in row 7"):
        model = regressor().fit(x, np.where(np.arange(1000) == 7, -5000, labels))
    assert np.median(abs(model.predict(x) - labels)) < 1


def test_amounts_stay_non_negative_and_rare_events_add_up(random):
    x = random.normal(size=(8000, 3))
    claims = random.poisson(np.exp(-2.5 + x @ [0.8, 0.6, 0.4]))
    assert regressor({0: 1, 1: 1}).fit(x, claims).predict(3 * x).min() == 0
    events = random.random(8000) < expit(-5.5 + 3 * (x > 0).all(axis=1) + x[:, 0])
    model = lattice.LatticeClassifier({0: 1}, random_state=0).fit(x, events)
    assert model.predict_proba(x)[:, 1].sum() == pytest.approx(events.sum(), rel=0.01)


def test_unordered_classes_keep_a_score_each_and_class_weights_shift_them(random):
    x = random.normal(size=(3000, 2))
    chances = softmax(np.c_[x[:, 0] - 1, x[:, 1], -x[:, 0] - 2, x[:, 0] * x[:, 1]], axis=1)
    labels = (random.random((3000, 1)) > chances.cumsum(axis=1)).sum(axis=1)
    model = lattice.LatticeClassifier(random_state=0).fit(x, labels)
    assert not model.fitted_.ordered and abs(model.predict_proba(x) - chances).mean() < 0.02
    balanced = model.set_params(class_weight="balanced").fit(x, labels).predict_proba(x)
    weights = 1 / np.bincount(labels)[labels]
    np.testing.assert_allclose(np.average(balanced, 0, weights), 0.25, atol=0.01)


def test_many_categories_are_shrunk_as_random_effects_are(random):
    effects, codes = random.normal(size=400), random.integers(0, 400, 3000)
    table = pd.DataFrame({"shop": [f"s{code}" for code in codes], "x": random.random(3000)})
    labels = effects[codes] + table.x + 2 * random.normal(size=3000)
    counts = np.bincount(codes)[codes]
    best = np.bincount(codes, labels - table.x)[codes] / (counts + 4) + table.x
    assert abs(regressor(interactions="none").fit(table, labels).predict(table) - best).mean() < 0.1


@pytest.mark.parametrize("classifies", [False, True])
def test_blocks_and_a_sample_of_rows_give_the_fit_on_all_at_once(random, monkeypatch, classifies):
    x = random.normal(size=(6000, 4)) + 0.5 * random.normal(size=(6000, 1))
    labels = np.tanh(x).sum(axis=1) + random.logistic(size=6000)
    kind = lattice.LatticeClassifier if classifies else lattice.LatticeRegressor

    def fit():
        model = kind({0: 1, 3: 1}, interactions="none", random_state=0)
        model.fit(x, labels > 0 if classifies else labels)
        return model.predict_proba(x)[:, 1] * 4 if classifies else model.predict(x)

    whole = fit()
    with monkeypatch.context() as patch:
        patch.setattr(newton, "BLOCK_VERTICES", 50)
        patch.setattr(newton, "SMALL_BLOCK_VERTICES", 50)
        assert abs(fit() - whole).mean() < 0.03
    monkeypatch.setattr(search, "SEARCH_ROWS", 1500)
    assert abs(fit() - whole).mean() < 0.04


def test_boosting_a_few_lattices_at_a_time_changes_nothing(random, monkeypatch):
    x = random.normal(size=(800, 4))
    labels = np.digitize(x[:, :3].clip(0).prod(axis=1) + x[:, 3] * x[:, 0].clip(0), [-0.1, 0.1])
    model = lattice.LatticeClassifier({1: 1, 2: 1, 3: 1}, max_steps=8, random_state=0)
    whole = model.fit(x, labels).predict_proba(x)
    monkeypatch.setattr(boosting, "_NUMBERS_PER_BATCH", 3 * 2**boosting.RANK * len(x))
    np.testing.assert_allclose(model.fit(x, labels).predict_proba(x), whole, atol=1e-6)
    assert boosting.RANK in ranks(model)


@pytest.mark.parametrize("table", [[[1.0, "a"], [1.0, "a"]], [[np.nan, "a"], [2.0, None]]])
def test_two_rows_of_constant_columns_fit(table):
    np.testing.assert_allclose(regressor().fit(table, [3.0, 3.0]).predict(table), 3, rtol=1e-4)


def test_the_validation_loss_counts_what_a_binding_rule_costs(random):
    x = random.random((4000, 2))
    dip = 1.5 * np.exp(-(((x[:, 0] - 0.6) / 0.12) ** 2))
    labels = 2 * x[:, 0] - dip + np.sin(5 * x[:, 1]) + random.normal(0, 0.1, 4000)
    model = regressor({0: 1})
    errors = model.fit(x[:2000], labels[:2000]).predict(x[2000:]) - labels[2000:]
    assert model.validation_loss_ == pytest.approx(np.mean(errors**2), rel=0.12)


def test_stray_labels_are_judged_by_their_weight_and_beside_an_offset(random):
    x, counts = random.random((1000, 2)), 1.0 * random.poisson(1, 1000)
    exposure = np.r_[1e-5, np.ones(999)]
    rates = regressor(loss="poisson").fit(x, np.r_[1e5, counts[1:]], exposure).predict(x)
    assert rates.mean() == pytest.approx(counts.mean(), rel=0.01)
    with pytest.raises(ValueError, match="row 0"):
        regressor(loss="poisson", offset=1).fit(x, np.r_[999_999, counts[1:]])
    with pytest.raises(ValueError, match="far beyond"):
        regressor().fit(x, np.r_[[999_999] * 40, counts[40:]])
    with pytest.raises(ValueError, match=r"offset.*logarithm"):
        regressor(loss="poisson", offset=1).fit(365 * x, counts)


def test_an_exposure_in_place_of_its_logarithm_is_noticed(random):
    days = random.uniform(2, 365, 4000)
    table, claims = {"age": random.random(4000)}, random.poisson(days / 500)
    model = regressor(loss="poisson", offset="exposure")
    with pytest.warns(UserWarning, match="exposure itself"):
        model.fit(table | {"exposure": days / 365}, claims)
    model.fit(table | {"exposure": np.log(days)}, claims)  # Positive too, and no warning.


def test_values_that_act_one_by_one_each_get_a_keypoint(random):
    tariff, codes = random.normal(size=80), random.integers(0, 80, 9000)
    x = np.c_[codes**2, random.random(9000)]
    model = regressor(interactions="none").fit(x, tariff[codes] + random.normal(size=9000))
    assert abs(model.predict(x) - tariff[codes]).mean() < 0.12
