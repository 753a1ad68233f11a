"""The quantile regressor, against simulated laws whose quantiles are known."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats
from sklearn.utils.estimator_checks import parametrize_with_checks

import tf_energy
from tf_energy import lattice
from tf_energy.lattice.configs import FeatureConfig

LEVELS = np.array([0.01, 0.05, 0.3, 0.5, 0.7, 0.95, 0.99])
FIXTURES = Path(__file__).parents[1] / "fixtures"


def deliveries(rows, seed):
    """Returns a table, labels, and their law: its spread and its skew depend on the features."""
    random = np.random.default_rng(seed)
    table = pd.DataFrame({"km": 10 * random.random(rows), "hour": 24 * random.random(rows)})
    table["road"] = random.choice(["town", "country"], rows)
    skew = np.where(table.road == "town", 1, -1) * 1.2
    center = 2 * table.km + 3 * np.sin(table.hour / 4) - 5
    law = stats.pearson3(skew[:, None], *(np.c_[each] for each in (center, 0.5 + table.km / 5)))
    return table, law.rvs(random_state=random)[:, 0], law


def rain(rows, seed):
    random = np.random.default_rng(seed)
    x = random.random((rows, 2))
    law = stats.norm(6 * x[:, :1] - 3, 1 + x[:, 1:])
    return x, np.maximum(0, law.rvs(random_state=random)[:, 0]), law


@pytest.fixture(scope="module")
def model():
    return lattice.LatticeQuantileRegressor({"km": 1}, random_state=0).fit(*deliveries(6000, 0)[:2])


@pytest.fixture(scope="module")
def rain_model():
    return lattice.LatticeQuantileRegressor({0: 1}, random_state=0).fit(*rain(4000, 0)[:2])


def test_quantiles_follow_the_true_spread_and_skew(model):
    table, labels, law = deliveries(20_000, 1)
    quantiles = model.predict_quantiles(table, LEVELS)
    assert (abs(quantiles - law.ppf(LEVELS)) / law.std())[:, 1:-1].mean() < 0.13
    np.testing.assert_allclose(law.cdf(quantiles).mean(axis=0), LEVELS, atol=0.015)
    low, high = model.predict_interval(table).T
    covered = (low <= labels) & (labels <= high)
    assert all(0.87 < each < 0.93 for each in pd.Series(covered).groupby(table.km > 5).mean())
    skews = pd.Series(quantiles[:, 5] + quantiles[:, 1] - 2 * quantiles[:, 3]).groupby(table.road)
    assert skews.mean()["town"] > 1 and skews.mean()["country"] < -1
    np.testing.assert_allclose(model.predict(table), quantiles[:, 3], atol=1e-5)


@given(st.lists(st.floats(1e-9, 1 - 1e-9), min_size=2, max_size=8), st.floats(-50, 50))
def test_quantiles_never_cross_obey_the_rule_and_invert_the_cdf(model, levels, hour):
    table = pd.DataFrame({"km": np.linspace(-5, 15, 60), "hour": hour, "road": "town"})
    quantiles = model.predict_quantiles(table, sorted(levels))
    assert min(np.diff(quantiles, axis=axis).min() for axis in (0, 1)) > -1e-6
    np.testing.assert_allclose(model.predict_cdf(table, quantiles), [sorted(levels)] * 60, 1e-5)


def test_the_certificate_proves_both_and_notices_a_broken_model(model, monkeypatch):
    certificate = lattice.certify(model)
    assert certificate.ok and {e.rule for e in certificate.entries} == {
        "non_crossing",
        "monotonicity",
    }
    whole = model.quantiles_
    for broken in ({"positions": whole.positions[::-1]}, {"slopes": -whole.slopes}):
        monkeypatch.setattr(model, "quantiles_", dataclasses.replace(whole, **broken))
        assert not lattice.certify(model).ok


def test_a_concave_rule_holds_for_every_quantile():
    x, labels, _ = rain(1500, 3)
    configs = [FeatureConfig("x0", pwl_calibration_convexity="concave"), FeatureConfig("x1")]
    model = lattice.LatticeQuantileRegressor(feature_configs=configs, random_state=0).fit(x, labels)
    quantiles = model.predict_quantiles(np.c_[np.linspace(0.01, 0.99, 50), [0.3] * 50], LEVELS)
    assert lattice.certify(model).ok and np.diff(quantiles, 2, axis=0).max() < 1e-6


def test_a_mass_at_zero_has_its_probability(rain_model):
    x, _, law = rain(5000, 1)
    assert abs(rain_model.predict_cdf(x, 0) - law.cdf(0)[:, 0]).mean() < 0.06
    quantiles = rain_model.predict_quantiles(x, LEVELS)
    assert quantiles.min() == 0 and not rain_model.predict_cdf(x, -1e-9).any()
    assert abs(quantiles - np.maximum(0, law.ppf(LEVELS)))[:, 1:-1].mean() < 0.1


def test_the_distribution_agrees_with_quadrature_and_its_samples(rain_model):
    x = np.array([[0.45, 0.2], [0.95, 0.9]])
    law, grid = rain_model.predict_distribution(x), np.linspace(1e-9, 30, 30_000)[:, None]
    density, mass = np.exp(law.log_prob(grid)), np.exp(law.log_prob(0.0))
    np.testing.assert_allclose(mass + integrate.trapezoid(density, grid, axis=0), 1, atol=5e-3)
    np.testing.assert_allclose(law.mean(), integrate.trapezoid(grid * density, grid, axis=0), 5e-3)
    np.testing.assert_allclose(law.cdf(1.0), rain_model.predict_cdf(x, 1.0))
    np.testing.assert_allclose(law.quantile(0.8), rain_model.predict_quantiles(x, 0.8)[:, 0])
    samples = law.sample(20_000, seed=[1, 2]).numpy()
    np.testing.assert_allclose(samples.mean(axis=0), law.mean(), atol=0.05)
    np.testing.assert_allclose(samples.std(axis=0), law.stddev(), rtol=0.03)
    np.testing.assert_allclose((samples == 0).mean(axis=0), mass, atol=0.015)


def test_one_mistyped_label_does_not_widen_the_intervals():
    x, labels = np.split(np.random.default_rng(0).normal(50, 1, (500, 3)), [2], axis=1)
    labels = np.r_[999_999, labels[1:, 0]]
    model = lattice.LatticeQuantileRegressor(random_state=0).fit(x, labels)
    np.testing.assert_allclose(model.predict_interval(x).mean(axis=0), [48.36, 51.64], atol=0.3)
    assert model.predict_cdf(x, labels).mean() == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize("law", ["hills", "copy"])
def test_intervals_hold_where_there_is_hardly_any_noise(law):
    x = np.random.default_rng(0).random((3000, 3))
    labels = np.sin(9 * x[:, 0] * x[:, 1]) * np.cos(5 * x[:, 1])
    if law == "copy":
        x = np.exp(4 * x[:, :1] + 0.01 * x)
        labels = x[:, 1]
    model = lattice.LatticeQuantileRegressor(random_state=0).fit(x[:600], labels[:600])
    low, median, high = model.predict_quantiles(x[600:], [0.05, 0.5, 0.95]).T
    assert np.mean((low <= labels[600:]) & (labels[600:] <= high)) > 0.87
    assert abs(median - labels[600:]).mean() < {"hills": 0.07, "copy": 5e-4}[law] * labels.std()


def test_validation_rows_calibrate_the_intervals():
    (x, labels, _), (held, truth, _) = rain(800, 4), rain(3000, 5)
    noisier = truth + 20 + np.random.default_rng(0).normal(0, 2, 3000)
    model = lattice.LatticeQuantileRegressor(random_state=0)
    low, high = model.fit(x, labels + 20, X_val=held, y_val=noisier).predict_interval(held, 0.8).T
    assert np.mean((low < noisier) & (noisier < high)) == pytest.approx(0.8, abs=0.015)


def test_files_and_exports_give_the_chosen_levels(model, served, tmp_path):
    model.save(tmp_path / "model.keras")
    loaded, table = lattice.load(tmp_path / "model.keras"), deliveries(9, 2)[0]
    wanted = model.predict_quantiles(table, [0.1, 0.975])
    np.testing.assert_array_equal(
        loaded.set_params(levels=[0.1, 0.975]).predict_quantiles(table), wanted
    )
    columns = {name: column.to_numpy() for name, column in table.items()}
    version = tf_energy.export(loaded, tmp_path / "served")
    np.testing.assert_allclose(served.predict(version, columns)["quantiles"], wanted, atol=1e-4)
    assert "non_crossing" in Path(version, "assets.extra/certificate.json").read_text()
    lattice.to_onnx(loaded, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    medians, quantiles = session.run(["predictions", "quantiles"], columns)
    np.testing.assert_allclose(np.c_[medians, quantiles], np.c_[model.predict(table), wanted], 1e-5)


def test_the_first_format_opens():
    expected = json.loads((FIXTURES / "quantiles_v1.json").read_text())
    quantiles = lattice.load(FIXTURES / "quantiles_v1.keras").predict_quantiles(expected["rows"])
    np.testing.assert_allclose(quantiles, expected["quantiles"], 1e-6)


@pytest.mark.parametrize("levels", [[5, 95], [0.0, 0.5], [], "median", [[0.1, 0.9]]])
def test_bad_levels_are_named(model, levels):
    with pytest.raises(ValueError, match=r"`levels`.*between 0 and 1"):
        model.predict_quantiles(deliveries(3, 0)[0], levels)


@pytest.mark.filterwarnings("ignore::UserWarning")
@parametrize_with_checks([lattice.LatticeQuantileRegressor()])
def test_scikit_learn_checks(estimator, check):
    check(estimator)
