"""The tables of effects, the plots and the report."""

import base64
import dataclasses
import html.parser
import re
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from scipy.interpolate import RegularGridInterpolator
from sklearn import metrics

from tf_energy import lattice
from tf_energy.lattice.review import performance

ODD = "<script>alert(1)</script> $x$"


def loans(rows, seed=0):
    random = np.random.default_rng(seed)
    debt, income = random.random(rows), random.lognormal(size=rows)
    home = random.choice(["own", "<b>rent</b>"], rows)
    score = 5 * debt * np.exp(-income) + (home != "own") - 2
    labels = np.where(random.logistic(size=rows) < score, "late", "paid")
    table = pd.DataFrame({"debt": debt, "income": income, ODD: home})
    return table, pd.Categorical(labels, ["paid", "late"], ordered=True)


@pytest.fixture(scope="module")
def model():
    return lattice.LatticeClassifier({"debt": 1}, "pairs", random_state=0).fit(*loans(6000))


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.addresses, self.text = set(), [], ""
        self.feed(path.read_text("utf-8"))
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]
        self.text += " | " * (tag in ("td", "th"))

    def handle_data(self, data):
        self.text += data


def test_the_effects_of_a_model_of_pairs_add_up_to_its_score(model):
    table = loans(300, 1)[0]
    effects = lattice.explain.effects(model, table).dropna(subset="value")
    assert effects["feature_2"].notna().any() and (effects["error"] >= 0).all()

    def place(name, values):
        return (values == "own").astype(float) if name == ODD else values.astype(float)

    total = np.full(len(table), lattice.explain.effects(model, table)["effect"][0])
    for (a, b), part in effects.groupby(["feature", "feature_2"], dropna=False):
        names = [a] if pd.isna(b) else [a, b]
        part = part.dropna(subset=["value", "value_2"][: len(names)])
        keys = [place(n, part[key]) for n, key in zip(names, ["value", "value_2"], strict=False)]
        points = list(map(np.unique, keys))
        grid = part["effect"].to_numpy()[np.lexsort(keys[::-1])].reshape(list(map(len, points)))
        rows = [place(n, table[n]).clip(*p[[0, -1]]) for n, p in zip(names, points, strict=True)]
        total += RegularGridInterpolator(points, grid)(np.transpose(rows))
    late = model.predict_proba(table)[:, list(model.classes_).index("late")]
    np.testing.assert_allclose(total, np.log(late / (1 - late)), atol=1e-5)


def test_plots_show_every_curve_with_its_band_and_every_pair(model):
    table = loans(300, 1)[0]
    shapes = lattice.plots.plot_shapes(model, table)
    assert {axes.get_xlabel() for axes in shapes.axes} == set(table)
    assert shapes.get_supylabel() == "mean log-odds of late"
    (debt,) = [axes for axes in shapes.axes if axes.get_xlabel() == "debt"]
    x, y = debt.lines[1].get_data()
    direct = [-model.decision_function(table.assign(debt=value)).mean() for value in x]
    np.testing.assert_allclose(y, direct, atol=1e-5)
    assert np.ptp(debt.collections[0].get_paths()[0].vertices[:, 1]) > np.ptp(y)
    panels = [axes for axes in lattice.plots.plot_pairs(model, table).axes if axes.get_xlabel()]
    assert len(panels) == sum(len(term.curves) == 2 for term in model.fitted_.terms)


def test_a_calibrator_is_drawn_in_its_own_units_and_without_special_codes():
    table = {"arrears": [0, 1, 2, -9], "wait": pd.to_timedelta([0, 4, 8, 8], "D")}
    arrears = lattice.configs.FeatureConfig("arrears", monotonicity=1, default_value=[-9])
    config = lattice.configs.CalibratedLatticeConfig([arrears])
    model = lattice.premade.from_data(config, table, [1, 2, 3, 4])
    first, second = lattice.plots.plot_calibrators(model).axes
    assert first.lines[0].get_xdata().tolist() == [0, 1, 2]
    assert first.get_title("left") == "rule: increasing"
    assert (second.get_xlabel(), *second.lines[0].get_xdata()) == ("wait (days)", 0, 4, 8)


def test_the_report_is_right_self_contained_and_keeps_text_as_text(model, tmp_path):
    table, labels = loans(500, 2)
    table.loc[:6, "income"], table.loc[:2, ODD] = np.nan, "boat"
    lattice.report(model, table, labels, tmp_path / "r.html", title="<i>Loans</i>")
    page = Page(tmp_path / "r.html")
    late = model.predict_proba(table)[:, list(model.classes_).index("late")]
    for expected in [
        "<i>Loans</i>",
        "a higher debt never lowers the probability of 'late'. | ✓ Proved",
        "of the 6,000 training rows, drawn at random",
        f"Its log loss there was {model.validation_loss_:.4g}",
        f"This model | {metrics.log_loss(labels == 'late', late):.4f}",
        f"{metrics.roc_auc_score(labels == 'late', late):.4f}",
        "| 7 (1.4%) new |",
        "| 0 | 3 (0.6%) |",
        "log-odds of late",
        "This is the whole model",
        ODD,
    ]:
        assert expected in page.text
    assert not page.tags & {"script", "i", "link"}
    pictures = [address for address in page.addresses if not address.startswith("#")]
    assert len(pictures) == 3 + len(model.fitted_.terms)
    for picture in pictures:
        drawn = base64.b64decode(picture.removeprefix("data:image/svg+xml;base64,"), validate=True)
        assert not any(node.tag.endswith("script") for node in ElementTree.fromstring(drawn).iter())


def test_a_broken_rule_is_reported_and_bad_labels_leave_the_old_file(model, tmp_path):
    table, labels = loans(100, 3)
    debt, *others = model.fitted_.features
    broken = dataclasses.replace(
        model.fitted_, features=(dataclasses.replace(debt, direction=-1), *others)
    )
    lattice.report(broken, table, labels, path := tmp_path / "r.html")
    assert re.search(r"a higher debt never raises [^|]*\| ✗ Violated", text := Page(path).text)
    for wrong in (labels[:50], np.zeros(100), ["new"] * 100):
        with pytest.raises(ValueError, match="`y`"):
            lattice.report(model, table, wrong, path)
    assert Page(path).text == text


@pytest.mark.parametrize("kind", ["classes", "premade"])
def test_other_models_are_reported(kind, tmp_path):
    random = np.random.default_rng(0)
    table = pd.DataFrame({"wait": pd.to_timedelta(random.integers(0, 90, 200), "D")})
    labels = random.poisson(1 + table["wait"].dt.days / 60).clip(0, 2)
    if kind == "classes":
        fitted, expected = lattice.LatticeClassifier({"wait": 1}).fit(table, labels), "logit of 1"
    else:
        config = lattice.configs.CalibratedLatticeConfig(output_calibration=True)
        fitted, expected = lattice.premade.from_data(config, table, labels), "no record of a valid"
    lattice.report(fitted, table, labels, tmp_path / "r.html")
    assert expected in Page(tmp_path / "r.html").text


def test_models_that_differ_only_in_the_output_curve_have_different_fingerprints(tmp_path):
    table, labels = {"km": np.arange(30.0)}, np.arange(30.0) ** 2
    config = lattice.configs.CalibratedLinearConfig(output_calibration=True)
    fitted = lattice.premade.from_data(config, table, labels).fitted()
    (curve,) = fitted.output_curves
    doubled = dataclasses.replace(curve, outputs=2 * curve.outputs)
    fingerprints = set()
    for each in (fitted, dataclasses.replace(fitted, output_curves=(doubled,))):
        lattice.report(each, table, labels, path := tmp_path / "r.html")
        fingerprints.update(re.findall(r"fingerprint (\w{16})", Page(path).text))
    assert len(fingerprints) == 2


def test_counts_with_an_exposure_are_judged_and_drawn_as_rates(tmp_path):
    random = np.random.default_rng(0)
    exposure, young = random.lognormal(0, 1, 400), np.arange(400) % 2 == 0
    table = pd.DataFrame({"young": young, "log_years": np.log(exposure)})
    claims = random.poisson(exposure * np.where(young, 2, 0.5))
    fitted = lattice.LatticeRegressor(loss="poisson", offset="log_years").fit(table, claims)
    lattice.report(fitted, table, claims, tmp_path / "r.html")
    text = Page(tmp_path / "r.html").text
    own = metrics.mean_poisson_deviance(claims, fitted.predict(table))
    null = metrics.mean_poisson_deviance(claims, exposure * claims.sum() / exposure.sum())
    assert f"This model | {own:.4g} | {1 - own / null:.4g}" in text
    assert f"A constant plus the offset | {null:.4g} | 0 |" in text
    rate = fitted.predict(table[:1].assign(log_years=0))[0]
    assert f"| 1 | 200 | {rate:.4g} | {claims[young].sum() / exposure[young].sum():.4g}" in text
    assert "R²" not in text and "power" not in text
    assert list(lattice.explain.importance(fitted, table).index) == ["young"]
    curve = lattice.explain.partial_dependence(fitted, table, "young")
    assert curve[1] == pytest.approx(np.log(rate))


def test_groups_by_prediction_weigh_rows_as_copies_and_keep_ties_whole():
    random = np.random.default_rng(0)
    predicted, copies = random.random(400).round(2), random.integers(1, 4, 400)
    labels = 1.0 * (random.random(400) < predicted)
    weighted = performance.by_prediction(labels, predicted, 1.0 * copies)
    copied = performance.by_prediction(*np.repeat([labels, predicted, np.ones(400)], copies, 1))
    same = ["predicted", "observed", "lift", "captured"]
    np.testing.assert_allclose(weighted[same], copied[same])
    is_top = predicted >= np.sort(predicted)[-weighted["rows"][0]]
    assert is_top.sum() == weighted["rows"][0]
    lift = np.average(labels[is_top], weights=copies[is_top]) / np.average(labels, weights=copies)
    assert weighted["lift"][0] == pytest.approx(lift)


def test_a_quantile_model_shows_its_fan_and_its_coverage(tmp_path):
    random = np.random.default_rng(0)
    table = pd.DataFrame({"km": random.uniform(0, 9, 600), "van": random.choice(["a", "b"], 600)})
    minutes = 8 + table["km"] * random.gamma(2, 1, 600)
    fitted = lattice.LatticeQuantileRegressor({"km": 1}, "none").fit(table[:400], minutes[:400])
    table, minutes = table[400:], minutes[400:]
    axes = lattice.plots.plot_fan(fitted, table, "km").axes[0]
    km, median = (each[-1] for each in axes.lines[0].get_data())
    expected = fitted.predict_quantiles(table.assign(km=km), [0.5, 0.975, 0.9, 0.75]).mean(axis=0)
    edges = [band.get_paths()[0].vertices for band in axes.collections]
    np.testing.assert_allclose([median, *(e[e[:, 0] == km, 1].max() for e in edges)], expected)
    lattice.report(fitted, table, minutes, tmp_path / "r.html")
    low, high = fitted.predict_interval(table, 0.8).T
    assert (
        f"| 80% | {minutes.between(low, high).mean():.1%} | 2.8% | {np.mean(high - low):.4g}"
        in Page(tmp_path / "r.html").text
    )
