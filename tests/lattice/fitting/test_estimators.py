import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics, model_selection, pipeline, preprocessing
from sklearn.utils.estimator_checks import parametrize_with_checks

import tf_energy
from tests.lattice.tables import GRADES
from tf_energy import lattice
from tf_energy.lattice.configs import CalibratedLinearConfig, FeatureConfig

RULES = {"dette €$x$": "increasing", "grade": GRADES, "opened": "decreasing"}
QUICK = {
    "model_config": CalibratedLinearConfig(),
    "max_steps": 40,
    "learning_rate": 0.1,
    "verbose": False,
}


def loans(rows, seed):
    """Returns a table with every kind of column, labels, and their true probabilities."""
    random = np.random.default_rng(seed)
    debt, age, days = (
        random.lognormal(8, 1, rows),
        random.integers(18, 80, rows),
        random.integers(0, 999, rows),
    )
    grade, owner = random.integers(0, 3, rows), random.random(rows) < 0.5
    table = pd.DataFrame(
        {
            "dette €$x$": pd.array(np.where(random.random(rows) < 0.05, np.nan, debt), "Float64"),
            "age": pd.array(age, "Int64").astype(str),
            "grade": np.array(GRADES)[grade],
            "opened": pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D"),
            "owner": pd.array(owner, "boolean"),
            "band": pd.cut(random.random(rows), [0, 0.5, 1]),
            "branch": [f"Zürich {number}" for number in random.integers(0, 400, rows)],
        }
    )
    logit = (np.log(debt) - 8) * (1 + owner) + grade - 1 + np.cos(age / 10) - (days - 500) / 400
    chance = 1 / (1 + np.exp(-logit))
    return table, np.where(random.random(rows) < chance, "lost", "kept"), chance


@pytest.fixture(scope="module")
def model():
    return lattice.LatticeClassifier(RULES, random_state=0).fit(*loans(3000, 0)[:2])


def test_defaults_come_close_to_the_true_model_and_know_their_loss(model):
    table, labels, chance = loans(4000, 1)
    loss = metrics.log_loss(labels, model.predict_proba(table[table.columns[::-1]]))
    assert loss < 1.06 * metrics.log_loss(labels, chance)
    assert model.validation_loss_ == pytest.approx(loss, rel=0.08)


def test_the_model_is_certified_and_monotone_on_predictions(model):
    certificate = lattice.certify(model)
    assert certificate.ok and [entry.scope for entry in certificate.entries] == ["end to end"] * 3
    table = loans(50, 2)[0]
    for name, values in [
        ("dette €$x$", np.geomspace(1, 1e6, 20)),
        ("grade", GRADES),
        ("opened", pd.date_range("2019", "2024", 9)[::-1]),
    ]:
        logits = [model.decision_function(table.assign(**{name: value})) for value in values]
        assert np.diff(logits, axis=0).min() >= -1e-5 and np.ptp(logits, axis=0).min() > 0.5


def test_the_export_takes_raw_columns_and_files_the_certificate(model, served, tmp_path):
    table = loans(9, 3)[0]
    version = tf_energy.export(model, tmp_path)
    columns = {
        name: table[name].astype(str).to_numpy(object) for name in ("grade", "band", "branch")
    }
    columns |= {
        name: table[name].astype(float).to_numpy() for name in ("dette €$x$", "age", "owner")
    }
    columns["opened"] = (table["opened"] - pd.Timestamp(0)).dt.total_seconds().to_numpy()
    outputs = served.predict(version, columns)
    np.testing.assert_allclose(outputs["probabilities"], model.predict_proba(table), atol=1e-4)
    assert [label.decode() for label in outputs["classes"][:, 0]] == list(model.predict(table))
    assert json.loads(Path(version, "assets.extra/certificate.json").read_text())["ok"]
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(model)).predict(table), model.predict(table)
    )


def test_contributions_add_up_and_importance_finds_the_noise(model):
    table = loans(200, 4)[0]
    shares = lattice.explain.contributions(model, table[5:9], table)
    np.testing.assert_allclose(shares.sum(axis=1), model.decision_function(table[5:9]), atol=1e-4)
    importance = lattice.explain.importance(model, table)
    assert importance.index[0] == "dette €$x$" and set(importance.index[-2:]) == {"band", "branch"}
    shape = lattice.explain.partial_dependence(model, table, "grade")
    direct = [model.decision_function(table.assign(grade=grade)).mean() for grade in GRADES]
    np.testing.assert_allclose(shape[GRADES], direct, atol=1e-4)


def test_plots_draw_names_as_plain_text(model, tmp_path):
    table = loans(200, 4)[0]
    shapes = lattice.plots.plot_shapes(model, table, list(table))
    assert [axes.get_xlabel() for axes in shapes.axes] == list(table)
    assert not shapes.axes[0].xaxis.label.get_parse_math()
    last = len(model.model_.learned_lattices()) - 1
    for figure in (
        shapes,
        lattice.plots.plot_surface(model, table, "opened", "grade"),
        lattice.plots.plot_importance(model, table),
        lattice.plots.plot_calibrators(model, ["age", "grade"]),
        lattice.plots.plot_lattice(model, last),
    ):
        figure.savefig(tmp_path / "figure.png")
        assert figure.axes[0].has_data()


def test_ordered_classes_with_a_rare_one_rise_with_an_increasing_feature():
    x = np.random.default_rng(0).random((600, 2))
    ranks = np.r_[3, np.digitize(x[1:, 0] + x[1:, 1] / 4, [0.4, 0.8])]
    order = ["low", "medium", "high", "extreme"]
    labels = pd.Series(pd.Categorical.from_codes(ranks, order, ordered=True))
    model = lattice.LatticeClassifier([1, 0], random_state=0).fit(x, labels)
    assert model.score(x, labels) > 0.9
    assert lattice.explain.importance(model, x, output=2)["x0"] > 0.5
    chances = pd.DataFrame(
        model.predict_proba(np.c_[np.linspace(0, 1, 50), [0.5] * 50]), columns=model.classes_
    )
    assert chances[order[::-1]].cumsum(axis=1).diff().min().min() >= -1e-6


def test_numbered_columns_go_by_label_and_the_certificate_names_the_order_of_classes():
    table = pd.DataFrame(np.random.default_rng(0).random((60, 2)), columns=[1, 2])
    labels = pd.Series(pd.Categorical.from_codes(1 * (table[1] > 0.5), ["good", "bad"], True))
    model = lattice.LatticeClassifier({1: "increasing"}, **QUICK).fit(table, labels)
    assert "the probability of 'bad': increasing in 1: holds" in str(lattice.certify(model))
    assert model.score(table[[2, 1]], labels) > 0.9
    assert lattice.explain.partial_dependence(model, table, "1", output=0).is_monotonic_increasing


def test_labels_on_any_scale_and_sample_weights():
    x = np.random.default_rng(0).random((400, 2))
    truth, spoiled = x[:, 0] * x[:, 1], np.arange(400) % 2 == 0
    labels = 1e9 + 1e-3 * np.where(spoiled, 1 - truth, truth)
    model = lattice.LatticeRegressor({0: 1}, random_state=0)
    model.fit(x, labels, sample_weight=np.where(spoiled, 1e-3, 1))
    assert metrics.r2_score(truth, (model.predict(x) - 1e9) / 1e-3) > 0.95


def test_it_works_in_a_pipeline_under_grid_search():
    x = np.random.default_rng(0).random((200, 2))
    steps = pipeline.make_pipeline(
        preprocessing.StandardScaler(), lattice.LatticeRegressor(**QUICK)
    )
    grid = {"latticeregressor__monotonicity": [[-1, 0], [1, 0]]}
    search = model_selection.GridSearchCV(steps, grid, cv=2, refit=False).fit(x, x[:, 0])
    assert search.best_index_ == 1


@pytest.mark.parametrize(
    ("spoil", "options", "message"),
    [
        (lambda t: t.assign(age=np.inf), {}, "`age`.*finite"),
        (lambda t: t.rename(columns={"band": "age"}), {}, "repeated.*age"),
        (lambda t: t.assign(age=t["age"] + ",000"), {}, "`age`.*,000"),
        (lambda t: t.assign(age=["1", "2", "?"] * 10), {}, r"`age`.*'\?'"),
        (lambda t: t.assign(opened=t["opened"].dt.strftime("%d/%m/%Y")), {}, "`opened`.*202"),
        (lambda t: t, {"monotonicity": {"agee": 1}}, "monotonicity.*agee"),
        (lambda t: t, {"monotonicity": {"age": "up"}}, "'age'.*'up'"),
        (lambda t: t, {"model_config": CalibratedLinearConfig(output_min=0)}, "logit"),
        (lambda t: t, {"interactions": "all"}, "interactions.*'pairs'.*'all'"),
        (lambda t: t, {"offset": "grade"}, "offset.*grade"),
        (lambda t: t, {"offset": pd.Series(np.zeros(30))}, "offset.*name or position"),
        (lambda t: t, {"offset": "dette €$x$", "monotonicity": RULES}, "offset.*without rules"),
        (lambda t: t, {"class_weight": {"lost": -1}}, "class_weight.*-1"),
        (lambda t: t, {"cv": [(range(20), range(15, 30))]}, "cv.*overlap"),
        (lambda t: t, {"feature_configs": [FeatureConfig("x")]}, "feature_configs.*'x'"),
    ],
)
def test_bad_input_is_named_and_leaves_the_earlier_fit(model, spoil, options, message):
    table, labels, _ = loans(30, 5)
    used = type(model)(**options)
    used.fitted_ = model.fitted_
    with pytest.raises(ValueError, match=message):
        used.fit(spoil(table), labels)
    assert used.fitted_ is model.fitted_


def test_a_table_that_still_holds_its_label_is_refused():
    table = pd.DataFrame({"area": np.arange(30.0), "price": np.arange(30.0) ** 2})
    with pytest.raises(ValueError, match=r"without the label's own column.*price"):
        lattice.LatticeRegressor().fit(table, table["price"])
    with pytest.raises(ValueError, match="labels themselves"):
        lattice.LatticeRegressor().fit(table, "price")
    lattice.LatticeRegressor().fit(table[:-1], table["price"][1:])  # Tomorrow's, from today's.


@pytest.mark.filterwarnings("ignore::UserWarning")
@parametrize_with_checks([lattice.LatticeClassifier(), lattice.LatticeRegressor()])
def test_scikit_learn_checks(estimator, check):
    check(estimator)
