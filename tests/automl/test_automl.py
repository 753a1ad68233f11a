import functools
import json
import pickle
import signal
import types
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import special
from sklearn import base, metrics, model_selection
from sklearn.utils.estimator_checks import estimator_checks_generator

import tf_energy
from tf_energy import automl
from tf_energy._losses import PointwiseLoss
from tf_energy.automl import folds, groups, search


def shop(rows, seed):
    """A table with gaps, text and times, and its labels."""
    random = np.random.default_rng(seed)
    size, age, days = random.normal(size=(3, rows))
    town = random.choice(["Ås", "Bø", "Hå"], rows)
    mean = 5e4 + 1e3 * (size * age + (town == "Bø") * np.sign(days) + abs(size - age + days))
    table = pd.DataFrame({"size m²": size, "age": age, "town": town, "noise": random.random(rows)})
    table["sold"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(days.round(3), "D")
    table.loc[::20, ["town", "noise"]] = None
    return table, mean + 300 * random.normal(size=rows)


def visits(people, each, seed):
    """Rows of people who have fixed traits and a level of their own, with noise of variance 1/4."""
    random = np.random.default_rng(seed)
    traits = pd.DataFrame(
        random.normal(size=(people, 3)).round(3), columns=["age", "height", "pay"]
    )
    traits["name"] = [f"{seed}-{number}" for number in range(people)]
    table = traits.loc[traits.index.repeat(each)].assign(dose=random.normal(size=people * each))
    mean = table["age"] + table["dose"] + random.normal(size=people).repeat(each)
    return table, mean.to_numpy() + random.normal(0, 0.5, len(table))


def only(monkeypatch, *names):
    monkeypatch.setattr(search, "CANDIDATES", {name: search.CANDIDATES[name] for name in names})


@pytest.fixture(scope="module")
def fitted():
    return automl.AdaNetRegressor(random_state=0, verbose=False).fit(*shop(600, 0))


def test_the_ensemble_beats_its_members_and_its_held_out_loss_is_honest(fitted):
    board = fitted.leaderboard_
    assert set(board.index) == set(search.CANDIDATES) and (board["weight"] > 0).sum() > 1
    assert board["weight"].sum() == pytest.approx(1)
    assert fitted.validation_loss_ < board["loss"].min()
    won = fitted.history_.query("outcome == 'won'")
    assert won["loss"].iloc[-1] == pytest.approx(fitted.validation_loss_)
    table, labels = shop(3000, 1)
    error = metrics.mean_squared_error(labels, fitted.predict(table))
    assert 300**2 < error < 0.15 * labels.var()
    assert error == pytest.approx(fitted.validation_loss_, rel=0.3)


def test_it_is_saved_without_pickle(fitted, tmp_path):
    table = shop(30, 2)[0]
    fitted.save(tmp_path / "shop.keras")
    names = zipfile.ZipFile(tmp_path / "shop.keras").namelist()
    assert {name.split(".")[-1] for name in names} == {"json", "h5"}
    loaded = automl.load(tmp_path / "shop.keras")
    np.testing.assert_allclose(loaded.predict(table[table.columns[::-1]]), fitted.predict(table))
    pd.testing.assert_frame_equal(loaded.leaderboard_, fitted.leaderboard_)


def test_a_stored_model_with_every_kind_of_member_predicts_as_it_did_and_is_served(
    tmp_path, served
):
    folder = Path(__file__).with_name("fixtures")
    table = pd.DataFrame(json.loads((folder / "claims_v1.json").read_text("utf-8")))
    expected, model = table.pop("prediction"), automl.load(folder / "claims_v1.keras")
    np.testing.assert_allclose(model.predict(table), expected, 1e-4)
    version = tf_energy.export(model, tmp_path)
    answer = served.predict(version, model.model_.encoder.request(table))
    np.testing.assert_allclose(answer["predictions"][:, 0], expected, 1e-4)


LOSSES = {
    "absolute_error": (lambda random, mean: random.laplace(mean), metrics.mean_absolute_error),
    "poisson": (lambda random, mean: random.poisson(np.exp(mean)), metrics.mean_poisson_deviance),
    "gamma": (lambda random, mean: random.gamma(3, np.exp(mean) / 3), metrics.mean_gamma_deviance),
    "tweedie": (
        lambda random, mean: random.gamma(random.poisson(np.exp(mean))),
        functools.partial(metrics.mean_tweedie_deviance, power=1.5),
    ),
    "log_loss": (lambda random, mean: random.binomial(1, special.expit(mean)), metrics.log_loss),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_each_loss_takes_an_offset_and_weights_and_is_judged_as_it_predicts(loss):
    random, (draw, metric) = np.random.default_rng(0), LOSSES[loss]
    x, weights = (
        random.normal(size=(rows := 400 if loss == "poisson" else 280, 3)),
        1 + np.arange(rows) % 2,
    )
    mean = 0.5 * x[:, 0] * x[:, 1].clip(-1, 1) + np.tanh(x[:, 1]) + x[:, 2]
    y, model = draw(random, mean), automl.AdaNetRegressor(loss=loss)
    model = automl.AdaNetClassifier() if loss == "log_loss" else model
    model.set_params(offset=2, random_state=0, verbose=False)
    held = {"X_val": x[:80], "y_val": y[:80], "sample_weight_val": weights[:80]}
    model.fit(x[80:], y[80:], weights[80:], **held)
    predict = getattr(model, "predict_proba", model.predict)
    expected = metric(y[:80], predict(x[:80]), sample_weight=weights[:80])
    assert model.validation_loss_ == pytest.approx(expected, 1e-4)
    assert model.leaderboard_["loss"].max() < 1.4 * expected
    link = {"absolute_error": np.asarray, "log_loss": lambda p: special.logit(p[:, 1])}
    before, after = (link.get(loss, np.log)(predict(x[:80] + np.r_[0, 0, step])) for step in (0, 2))
    np.testing.assert_allclose(after - before, 2, 1e-4)


@pytest.mark.filterwarnings("ignore:No value of the column")
def test_many_rows_a_person_give_the_loss_of_new_people_and_predict_known_ones(monkeypatch):
    only(monkeypatch, "deep_trees", "lattices")
    table, labels = visits(60, 100, 0)
    model = automl.AdaNetRegressor(random_state=0, verbose=False).fit(table[::2], labels[::2])
    assert "related" in model.validation_method_
    strangers, truth = visits(600, 2, 1)
    error = metrics.mean_squared_error(truth, model.predict(strangers))
    assert error < 1.6 and model.validation_loss_ == pytest.approx(error, rel=0.35)
    assert metrics.mean_squared_error(labels[1::2], model.predict(table[1::2])) < 0.3


def test_a_new_id_does_not_get_the_effect_of_ids_too_rare_to_keep():
    group = np.arange(200) // 5
    ids = np.where(group < 3, np.nan, group)[:, None]
    labels, zeros = np.where(group < 3, 9.0, group % 2)[:, None], np.zeros((200, 1))
    rows = groups.Residuals(ids, zeros, labels, zeros, np.ones(200), group)
    effects = rows.fit_effects(PointwiseLoss(), "float32")
    asked = np.float32([[np.nan], [-1], [40], [5], [39]])
    np.testing.assert_allclose(effects(asked, zeros[:5])[:, 0], [0, 0, 0, 1, 1], atol=0.02)


def test_a_groups_line_and_its_leave_one_out_loss_match_a_ridge_regression():
    random = np.random.default_rng(0)
    x, y, group = np.tile([-1.0, -1, 1, 1], 3), random.normal(size=12), np.arange(12) // 4
    weights = np.tile([0.5, 1.5, 1.5, 0.5], 3)
    design = np.c_[np.eye(3)[group], np.eye(3)[group] * x[:, None]]

    def solve(own):
        system = design.T * own @ design + np.diag(np.repeat([0.3, 2], 3))
        return np.linalg.solve(system, design.T * own @ y)

    left_out = [design[row] @ solve(weights * (np.arange(12) != row)) for row in range(12)]
    rows = groups.Residuals(x[:, None], x[:, None], y[:, None], np.zeros((12, 1)), weights, group)
    lines = rows.lines(PointwiseLoss(), 0.3, 0, 2)
    np.testing.assert_allclose(lines.values[..., 0].T.ravel(), solve(weights))
    assert lines.loss == pytest.approx(np.average((y - left_out) ** 2, weights=weights))


def test_ctrl_c_leaves_a_model_of_the_candidates_so_far(monkeypatch, ctrl_c):
    def interrupted(*arguments):
        signal.raise_signal(signal.SIGINT)
        return kind.fit(*arguments)

    only(monkeypatch, "deep_trees", "kernels", "networks", "shallow_trees")
    kind = search.CANDIDATES["networks"]
    search.CANDIDATES["networks"] = kind._replace(fit=interrupted)
    x = np.random.default_rng(0).normal(size=(400, 2))
    order = ["low", "mid", "high"]
    labels = pd.Categorical.from_codes(np.digitize(x.sum(axis=1), [-1, 1]), order, ordered=True)
    model = automl.AdaNetClassifier(random_state=0)
    model.fit(x[:300], labels[:300], X_val=x[300:], y_val=labels[300:])
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert set(model.leaderboard_.index) == {"deep_trees", "kernels", "networks"}
    assert model.predict([[-2, -2], [0, 0], [2, 2]]).tolist() == order
    loss = metrics.log_loss(np.asarray(labels[300:]), model.predict_proba(x[300:]))
    assert loss == pytest.approx(model.validation_loss_, rel=1e-3)


def test_a_slow_first_candidate_leaves_time_for_the_others(monkeypatch):
    def slow(rows, deadline, seed):
        clock[0] += deadline.remaining
        return kind.fit(rows, deadline, seed)

    clock, kind = [0.0], search.CANDIDATES["deep_trees"]
    monkeypatch.setattr(folds, "time", types.SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setitem(search.CANDIDATES, "deep_trees", kind._replace(fit=slow))
    model = automl.AdaNetRegressor(2, 0, verbose=False).fit(*shop(300, 0))
    assert set(model.leaderboard_.index) == set(search.CANDIDATES) - {"networks"}
    assert 0.2 < clock[0] < 1


def test_time_runs_out_with_a_usable_model_of_counts():
    random = np.random.default_rng(0)
    x = random.normal(size=(500, 1))
    counts = random.poisson(40 * np.exp(x[:, 0] / 2))
    model = automl.AdaNetRegressor(0, loss="poisson", cv=model_selection.TimeSeriesSplit(3))
    model = pickle.loads(pickle.dumps(base.clone(model).fit(x, counts)))
    assert model.leaderboard_.index.tolist() == ["deep_trees"]
    predictions = model.predict(x)
    assert predictions.mean() == pytest.approx(counts.mean(), rel=0.1)
    assert np.corrcoef(predictions, counts)[0, 1] > 0.9


def test_a_bad_time_limit_is_refused():
    with pytest.raises(ValueError, match="`time_limit` of AdaNetRegressor"):
        automl.AdaNetRegressor(-1).fit([[0], [1]], [0, 1])


# The rest check the reading of tables and labels, which the lattice estimators' tests cover.
OWN_CHECKS = {
    automl.AdaNetRegressor: ("regressors_int", "sample_weight_equivalence_on_dense_data"),
    automl.AdaNetClassifier: ("methods_subset_invariance", "dict_unchanged"),
}
CHECKS_WITHOUT_FITS = ("no_attributes_set_in_init", "estimators_unfitted", "set_params")


@pytest.mark.parametrize("kind", OWN_CHECKS)
def test_scikit_learn_checks(kind):
    wanted = {f"check_{name}" for name in OWN_CHECKS[kind] + CHECKS_WITHOUT_FITS}
    for model, check in estimator_checks_generator(kind(verbose=False)):
        if check.func.__name__ in wanted:
            wanted.remove(check.func.__name__)
            check(model)
    assert not wanted
