"""Explanations against their definitions, computed by brute force."""

import dataclasses
import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.lattice.tables import scramble
from tf_energy import lattice
from tf_energy._losses import Link
from tf_energy.lattice import explain
from tf_energy.lattice.spec.features import Feature
from tf_energy.lattice.spec.fitted import Curve, FittedModel, Term

POINTS = np.linspace(0, 1, 4)
NAMES = list("abcd")
configs = lattice.configs


def rows(count, seed=0):
    random = np.random.default_rng(seed)
    values = (random.random((count, 1)) + random.random((count, 4))) / 2  # They are correlated.
    return pd.DataFrame(np.where(random.random((count, 4)) < 0.1, np.nan, values), columns=NAMES)


def random_model(shapes, seed=0, units=1, **options):
    random = np.random.default_rng(seed)

    def term(unit, shape):
        curves = tuple(
            Curve(random.integers(4), POINTS, *np.split(random.uniform(0, size - 1, 5), [4]))
            for size in shape or [9]
        )
        return Term(unit, curves, random.normal(size=shape) if shape else None)

    terms = tuple(term(unit, shape) for unit in range(units) for shape in shapes)
    features = tuple(Feature(name, POINTS) for name in NAMES)
    return FittedModel(features, terms, random.normal(size=units), **options)


def by_definition(score, table, background):
    """The mean change over all orders of the features, and the baseline."""
    x, others, count = table.to_numpy(), background.to_numpy(), table.shape[1]
    means = {}
    for taken in itertools.product([False, True], repeat=count):
        mixed = np.where(taken, x[:, None], others).reshape(-1, count)
        means[taken] = np.asarray(score(mixed), float).reshape(len(x), -1).mean(axis=1)
    shares, orders = np.zeros(x.shape), list(itertools.permutations(range(count)))
    for order, step in itertools.product(orders, range(count)):
        before, after = (tuple(i in order[:n] for i in range(count)) for n in (step, step + 1))
        shares[:, order[step]] += (means[after] - means[before]) / len(orders)
    return np.c_[shares, means[(False,) * count]]


@settings(max_examples=25)
@given(
    st.lists(st.lists(st.integers(2, 4), max_size=5).map(tuple), min_size=1, max_size=5),
    st.integers(0, 99),
)
def test_any_sum_of_lattices_is_explained_exactly(shapes, seed):
    model, table, background = random_model(shapes, seed), rows(3, seed), rows(9)
    expected = by_definition(model.scores, table, background)
    np.testing.assert_allclose(explain.contributions(model, table, background), expected, atol=1e-4)
    surface = explain.partial_dependence(model, background, ["c", "a"], points=2)
    direct = [model.scores(background.assign(c=c, a=a).to_numpy()).mean() for c, a in surface.index]
    np.testing.assert_allclose(surface, direct, atol=1e-4)


def test_a_large_model_and_background_in_any_order():
    model = random_model([(), (12, 12), *[(2,) * rank for rank in (3, 4, 5, 6)] * 40])
    table, background = rows(2, 1), rows(2500)
    shares = explain.contributions(model, table, background)
    np.testing.assert_allclose(shares, by_definition(model.scores, table, background), atol=1e-4)
    again = explain.contributions(dataclasses.replace(model), table, background[::-1])
    np.testing.assert_array_equal(again, shares)
    assert not np.allclose(explain.contributions(model, table, background[:99]), shares)


def test_an_offset_is_a_feature_like_any_other():
    model, table = random_model([(2, 2)], link=Link.LOG, offset=3), rows(9).fillna(0)
    shares = explain.contributions(model, table, table)
    np.testing.assert_allclose(shares, by_definition(model.scores, table, table), atol=1e-9)
    assert shares.columns.name == "log of the prediction"


@pytest.mark.parametrize(
    "config",
    [
        configs.CalibratedLinearConfig(output_min=0, output_max=3),
        configs.CalibratedLatticeConfig(parameterization="kronecker_factored"),
        configs.CalibratedLatticeConfig(interpolation="simplex", output_calibration=True),
        configs.CalibratedLatticeEnsembleConfig(
            None, "rtl_layer", 4, 3, use_linear_combination=True
        ),
    ],
)
def test_every_premade_structure(config):
    table = rows(12)
    model = scramble(lattice.premade.from_data(config, table, np.arange(12) / 4), 0.2)
    expected = by_definition(model, table[:2], table)
    np.testing.assert_allclose(explain.contributions(model, table[:2], table), expected, atol=1e-4)


@pytest.mark.parametrize("kind", ["simplex", "clipped"])
def test_what_is_not_multilinear_adds_up_from_the_true_baseline(kind):
    model, table, background = random_model([(), (2, 2, 2), (3, 3)] * 2), rows(5, 1), rows(2100)
    if kind == "simplex":
        terms = tuple(dataclasses.replace(term, simplex=True) for term in model.terms)
        model = dataclasses.replace(model, terms=terms)
    else:
        lowest = np.quantile(model.scores(background.to_numpy()), 0.05)
        model = dataclasses.replace(model, bounds=(lowest, np.inf))
    shares = explain.contributions(model, table, background, samples=256).to_numpy()
    expected = by_definition(model.scores, table, background)
    np.testing.assert_allclose(shares.sum(axis=1), expected.sum(axis=1))
    np.testing.assert_allclose(shares[:, -1], expected[:, -1])
    np.testing.assert_allclose(shares, expected, atol=0.1 * abs(expected[:, :-1]).max())
    few = background[:100]
    expected = by_definition(model.scores, table, few)
    np.testing.assert_allclose(explain.contributions(model, table, few), expected, atol=1e-9)


def test_a_bound_counts_even_if_it_clips_only_mixtures():
    terms = tuple(Term(0, (Curve(at, POINTS, POINTS, np.zeros(1)),)) for at in range(3))
    model = dataclasses.replace(random_model([]), terms=terms, intercept=np.zeros(1), bounds=(1, 9))
    table = pd.DataFrame([[1.0, 0, 0.5, 0], [0, 1, 0, 0]], columns=NAMES)
    expected = by_definition(model.scores, table, table)
    np.testing.assert_allclose(explain.contributions(model, table, table), expected, atol=1e-9)


def test_classes_go_by_label():
    table = rows(9)
    binary = random_model([(), (2, 2)], link=Link.LOGIT, classes=("paid", "default"))
    shares = explain.contributions(binary, table, table)
    assert shares.columns.name == explain.importance(binary, table).name == "log-odds of default"
    np.testing.assert_allclose(explain.contributions(binary, table, table, output="paid"), -shares)
    grades = random_model([(2, 2)], 0, 2, link=Link.SOFTMAX, classes=("C", "B", "A"), ordered=True)
    logits = np.log(grades.predict(table.to_numpy()))
    totals = explain.contributions(grades, table, table, output="B").sum(axis=1)
    np.testing.assert_allclose(totals, logits[:, 1] - logits.mean(axis=1))
    with pytest.raises(ValueError, match=r"`output`.*'C', 'B', 'A'.*'D'"):
        explain.importance(grades, table, output="D")


@pytest.mark.parametrize(
    ("classes", "bad"),
    [
        (("default", "paid"), "default"),
        (("Charged Off", "Fully Paid"), "Charged Off"),
        (("in arrears", "paid"), "in arrears"),
        (("fraud", "not_fraud"), "fraud"),
        (("approved", "denied"), "denied"),
        (("No", "Yes"), "Yes"),
        (("low", "high"), "high"),
        ((0, 1), 1),
    ],
)
def test_reasons_count_towards_the_bad_outcome(classes, bad):
    model, table = random_model([(), (2, 2)], link=Link.LOGIT, classes=classes), rows(9)
    found = explain.reasons(model, table, table)
    shares = explain.contributions(model, table, table, output=bad).iloc[:, :-1]
    assert found.columns.name == f"log-odds of {bad}"
    np.testing.assert_allclose(found["contribution_1"].fillna(0), shares.max(axis=1).clip(0))


@pytest.mark.parametrize(("intercept", "rarer"), [(9.0, "ausfall"), (-9.0, "bezahlt")])
def test_of_unknown_words_the_rarer_is_the_bad_outcome(intercept, rarer):
    model = random_model([()], link=Link.LOGIT, classes=("ausfall", "bezahlt"))
    model, table = dataclasses.replace(model, intercept=np.array([intercept])), rows(9)
    with pytest.warns(UserWarning, match=f"count towards '{rarer}'"):
        assert explain.reasons(model, table, table).columns.name == f"log-odds of {rarer}"


def test_reasons_are_the_largest_adverse_shares_with_their_values():
    slopes = zip(range(3), [1, 3, -2], strict=True)
    terms = tuple(Term(0, (Curve(at, POINTS, k * POINTS, np.ones(1)),)) for at, k in slopes)
    model = dataclasses.replace(random_model([]), terms=terms)
    table = pd.DataFrame([[0.9, 0.7, 0.6, 1], [np.nan, 0.5, 1, 1]], ["ann", "bo"], NAMES)
    background = pd.DataFrame([[0.0] * 4, [1.0] * 4], columns=NAMES)
    found = explain.reasons(model, table, background, top=3)
    assert found.loc["ann"].tolist()[:6] == pytest.approx(["b", 0.7, 0.6, "a", 0.9, 0.4])
    assert found.loc["bo"].dropna().to_dict() == {"reason_1": "a", "contribution_1": 0.5}
    assert found["reason_3"].isna().all()
    assert (
        explain.reasons(model, table, background, adverse="low")["reason_1"].tolist() == ["c"] * 2
    )
    sizes = explain.importance(model, background)
    assert list(sizes.items()) == [("b", 1.5), ("c", 1), ("a", 0.5), ("d", 0)]
