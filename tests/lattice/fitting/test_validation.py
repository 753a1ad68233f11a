"""Repeated and related rows, and the splits that a user gives."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from scipy.special import expit
from sklearn import metrics, model_selection

from tf_energy import lattice


def people(count, seed):
    random = np.random.default_rng(seed)
    table = pd.DataFrame(random.normal(size=(count, 6)), columns=list("abcdef"))
    return table, random.random(count) < expit(table.a + table.b / 2).to_numpy()


def classifier(**options):
    return lattice.LatticeClassifier({"a": "increasing"}, random_state=0, **options)


def visits(table, labels, times, varying="ef"):
    rows = np.repeat(np.arange(len(table)), times)
    fresh = {name: people(len(rows), 7)[0][name].to_numpy() for name in varying}
    return table.iloc[rows].assign(**fresh), labels[rows], rows


def test_copies_of_rows_are_weights_in_any_order():
    table, labels = people(300, 0)
    counts = np.where(labels, 3, 1)
    rows = np.random.default_rng(0).permutation(np.repeat(np.arange(300), counts))
    copied, weighted = classifier().fit(table.iloc[rows], labels[rows]), classifier()
    weighted.fit(table, labels, 0.1 * counts)
    np.testing.assert_allclose(copied.predict_proba(table), weighted.predict_proba(table), 1e-6)
    assert copied.validation_loss_ > 0.4


def test_rows_that_chance_repeats_each_count():
    x = np.random.default_rng(0).integers(0, 3, (6000, 2))
    chances = np.array([[0.2, 0.5, 0.3], [0.6, 0.1, 0.4], [0.3, 0.8, 0.5]])[tuple(x.T)]
    labels = np.random.default_rng(1).random(6000) < chances
    model = lattice.LatticeClassifier(random_state=0).fit(x, labels)
    assert abs(model.predict_proba(x)[:, 1] - chances).max() < 0.06


@pytest.mark.parametrize(
    "kind", ["measurements", "coarse columns", "text id", "numeric id", "told"]
)
def test_one_persons_rows_stay_together(kind):
    (table, labels), (fresh, truth) = people(300, 1), people(8000, 2)
    if kind == "coarse columns":
        table, fresh = (4 * table).round(), (4 * fresh).round()
    alone = metrics.log_loss(truth, classifier().fit(table, labels).predict_proba(fresh))
    table, labels, ids = visits(table, labels, 10, "cdef" if "id" in kind else "ef")
    if "id" in kind:
        spell = (lambda ids: [f"c{each}" for each in ids]) if kind == "text id" else np.asarray
        table, fresh = table.assign(id=spell(ids)), fresh.assign(id=spell(np.arange(8000) % 900))
        fresh = fresh if kind == "numeric id" else fresh.assign(id=None)
    model = classifier().fit(table, labels, groups=ids if kind == "told" else None)
    loss = metrics.log_loss(truth, model.predict_proba(fresh))
    assert loss < 1.05 * alone and model.validation_loss_ > 0.88 * loss


def test_a_time_ordered_split_is_judged_without_the_future():
    random = np.random.default_rng(0)
    day, x = np.arange(1500.0), random.random(1500)
    labels = np.repeat(random.normal(size=10), 150) + x + random.normal(0, 0.1, 1500)
    table, splitter = pd.DataFrame({"day": day, "x": x}), model_selection.TimeSeriesSplit(4)
    model = lattice.LatticeRegressor(cv=splitter, random_state=0).fit(table, labels)
    shuffled = lattice.LatticeRegressor(random_state=0).fit(table, labels)
    assert model.validation_loss_ > 0.2 > 3 * shuffled.validation_loss_
    assert np.isnan(model.held_out_scores_[:300]).all() and model.score(table, labels) > 0.85
    errors = model.held_out_scores_[300:, 0] - labels[300:]
    assert model.validation_loss_ == pytest.approx(np.mean(errors**2))


def test_validation_rows_judge_and_never_train():
    (table, labels), (held, truth) = people(600, 3), people(500, 4)
    weights = np.arange(500.0)
    model = classifier(interactions="none")
    model.fit(table, labels, X_val=held[held.columns[::-1]], y_val=truth, sample_weight_val=weights)
    chances = model.predict_proba(held)
    expected = metrics.log_loss(truth, chances, sample_weight=weights)
    assert model.validation_loss_ == pytest.approx(expected)
    model.fit(table, labels, X_val=held, y_val=~truth)
    np.testing.assert_allclose(model.predict_proba(held), chances, atol=1e-6)
    with pytest.raises(ValueError, match=r"y_val.*among the training labels"):
        model.fit(table, labels, X_val=held, y_val=2 * truth)
    with pytest.raises(ValueError, match=r"`X_val` and `y_val` together"):
        model.fit(table, labels, X_val=held)


def test_groups_are_routed_to_the_estimators_own_splitter():
    table, labels, ids = visits(*people(100, 5), 4)
    with sklearn.config_context(enable_metadata_routing=True):
        model = classifier(cv=model_selection.GroupKFold(3)).set_fit_request(groups=True)
        outer, params = model_selection.GroupKFold(2), {"groups": ids}
        done = model_selection.cross_validate(
            model, table, labels, cv=outer, params=params, return_estimator=True
        )
    assert all(each.validation_loss_ > 0.45 for each in done["estimator"])


def test_later_labels_do_not_reach_an_earlier_fold():
    table, _ = people(600, 8)
    labels = (table.a * table.b).to_numpy() + np.random.default_rng(0).normal(0, 0.3, 600)
    model = lattice.LatticeRegressor(cv=model_selection.TimeSeriesSplit(2), random_state=0)
    model.set_params(interactions="pairs")
    first = model.fit(table, labels).held_out_scores_[200:400]
    second = model.fit(table, np.r_[labels[:400], 3 * table.c[400:]]).held_out_scores_[200:400]
    np.testing.assert_allclose(first, second, atol=1e-3)


@pytest.mark.parametrize(("noise", "cv"), [(0, 5), (1e-3, None)])
def test_copies_across_a_users_folds_and_copies_with_noise(noise, cv):
    (table, labels), (fresh, truth) = people(300, 1), people(5000, 2)
    rows = np.random.default_rng(0).permutation(np.arange(1200) % 300)
    table = table.iloc[rows] + noise * people(1200, 9)[0].to_numpy()
    model = classifier(cv=cv).fit(table, labels[rows])
    assert metrics.log_loss(truth, model.predict_proba(fresh)) < 0.65
    assert model.validation_loss_ > 0.45


def test_weights_may_count_the_cases_of_each_class_in_a_cell():
    cells = pd.DataFrame(np.indices((10, 6)).reshape(2, -1).T, columns=["a", "b"])
    chances = expit(-4 + 0.3 * cells.a + np.sin(cells.b)).to_numpy()
    events = np.random.default_rng(0).binomial(10_000, chances)
    table, labels = pd.concat([cells, cells]), np.repeat([1, 0], 60)
    model = classifier().fit(table, labels, np.r_[events, 10_000 - events])
    np.testing.assert_allclose(model.predict_proba(cells)[:, 1], chances, rtol=0.1)


@pytest.mark.parametrize("scale", [1, 1 / 777])
def test_a_table_of_counts_keeps_an_interaction_that_few_cells_show(scale):
    cells = pd.DataFrame(np.indices((4, 2)).reshape(2, -1).T, columns=["deck", "sex"]).astype(str)
    cells = "level " + cells
    chances = np.array([0.35, 0.97, 0.14, 0.88, 0.17, 0.2, 0.6, 0.3])
    events = np.rint(300 * chances)
    table, labels = pd.concat([cells, cells]), np.repeat([1, 0], 8)
    model = lattice.LatticeClassifier(random_state=0)
    model.fit(table, labels, scale * np.r_[events, 300 - events])
    np.testing.assert_allclose(model.predict_proba(cells)[:, 1], chances, atol=0.03)


def test_a_case_with_an_uncertain_label_is_not_taken_for_many():
    table, _ = people(300, 0)
    chances = np.random.default_rng(0).choice([0.02, 0.97], 300)
    model = lattice.LatticeClassifier(random_state=0)
    model.fit(pd.concat([table, table]), np.repeat([1, 0], 300), np.r_[chances, 1 - chances])
    assert model.validation_loss_ > 0.65


def test_late_folds_that_only_repeat_earlier_rows_do_not_judge():
    table, labels = people(200, 0)
    model = classifier(cv=model_selection.TimeSeriesSplit(5), interactions="none")
    assert model.fit(pd.concat([table, table]), np.r_[labels, labels]).validation_loss_ > 0.5
    with pytest.raises(ValueError, match=r"`cv`.*at most 200 splits"):
        classifier(cv=model_selection.LeaveOneOut()).fit(*people(201, 0))


def test_folds_in_time_order_need_no_sorted_rows():
    table, _ = people(600, 8)
    labels = (table.a * table.b).to_numpy() + np.random.default_rng(0).normal(0, 0.3, 600)
    month = np.random.default_rng(1).integers(0, 3, 600)
    folds = [(np.flatnonzero(month < m), np.flatnonzero(month == m)) for m in (1, 2)]
    model = lattice.LatticeRegressor(cv=folds, interactions="pairs", random_state=0)
    first = model.fit(table, labels).held_out_scores_[month == 1]
    second = model.fit(table, np.where(month < 2, labels, 3 * table.c)).held_out_scores_[month == 1]
    np.testing.assert_allclose(first, second, atol=1e-3)


def test_validation_rows_that_are_training_rows_are_noticed():
    table, labels = people(300, 3)
    with pytest.warns(UserWarning, match="100% of the rows of `X_val` are training rows"):
        classifier(interactions="none").fit(table, labels, X_val=table[:99], y_val=labels[:99])


def test_a_rule_that_the_rows_contradict_is_noticed(caplog):
    table, labels = people(1000, 3)
    classifier(interactions="none").fit(table, labels)
    dip = 3 * np.exp(-((table.a - 0.5) ** 2) / 0.2)
    lattice.LatticeRegressor({"a": 1}, interactions="none").fit(table, table.a - dip)
    assert not caplog.text
    classifier(interactions="none").fit(table, ~labels)
    assert "only rise with 'a', but in the training rows it clearly falls" in caplog.text


def panel(count, seed):
    """Thirty doses for each person, whose own effect is too weak to show them as a group."""
    random = np.random.default_rng(seed)
    own = {"age": random.integers(20, 70, count), "income": random.lognormal(10, 0.5, count)}
    own |= {"height": random.normal(170, 10, count).round(), "effect": random.normal(0, 0.6, count)}
    table = pd.DataFrame(own).loc[np.arange(30 * count) % count]
    table["dose"], noise = random.normal(size=(2, len(table)))
    return table, (table.age / 30 + table.dose / 2 + table.pop("effect") + noise / 2).to_numpy()


def test_long_ids_keep_their_effects_in_float32():
    ids = 5_000_000 + np.arange(3000) % 300
    random = np.random.default_rng(0)
    effects, noise = random.normal(size=300)[ids % 300], random.normal(size=3000)
    table = pd.DataFrame({"id": ids, "x": random.normal(size=3000)})
    model = lattice.LatticeRegressor(random_state=0).fit(table, effects + noise)
    assert metrics.mean_squared_error(effects, model.predict(table)) < 0.15
    served = model.model_(dict(table[:300].astype("float32").items()))
    np.testing.assert_allclose(np.ravel(served), model.predict(table[:300]), atol=1e-4)


def test_a_number_that_names_a_person_serves_known_and_new_people():
    (table, labels), (fresh, truth) = panel(100, 0), panel(400, 1)
    model = lattice.LatticeRegressor({"age": "increasing"}, random_state=0)
    model.fit(table[:2400], labels[:2400])
    known = metrics.mean_squared_error(labels[2400:], model.predict(table[2400:]))
    new = metrics.mean_squared_error(truth, model.predict(fresh))
    # The noise has a variance of 0.25, and a person's effect 0.36.
    assert known < 0.29 and new < 0.7 and model.validation_loss_ > 0.7 * new
    assert lattice.certify(model).ok
    served = model.model_(dict(table[:100].astype("float32").items()))
    np.testing.assert_allclose(np.ravel(served), model.predict(table[:100]), atol=1e-4)
