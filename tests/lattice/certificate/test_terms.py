"""Certificates of fitted models, against their predictions."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tf_energy._losses import Link
from tf_energy.lattice import certify
from tf_energy.lattice.spec.features import Feature
from tf_energy.lattice.spec.fitted import Curve, Factored, FittedModel, Term
from tf_energy.lattice.spec.relations import Relations

POINTS = np.linspace(0, 1, 3)
CODES = {"keypoints": np.arange(3.0), "categorical": True, "monotone": True}
GRIDS = [np.linspace(0, 1, 9)] * 2


def curve(feature, outputs, keypoints=POINTS):
    return Curve(feature, keypoints, np.array(outputs, float), np.zeros(1))


def model(a, b, terms, **options):
    features = (Feature("a", **{"keypoints": POINTS, **a}), Feature("b", POINTS, **b))
    return FittedModel(features, tuple(terms), np.zeros(1), **options)


def surface(fitted, grids=GRIDS):
    mesh = np.stack(np.meshgrid(*grids, indexing="ij"), -1)
    return fitted.scores(mesh.reshape(-1, 2)).reshape(mesh.shape[:2])


def verdict(fitted, rule):
    entry = next(entry for entry in certify(fitted).entries if entry.rule == rule)
    return entry.status.value, entry.scope.value


def lone(a, b, x, **options):
    return model(a, b, [Term(0, (curve(0, x[:3]),)), Term(0, (curve(1, x[3:6]),))], **options)


def pair(a, b, x, first=(0, 1, 2), keypoints=POINTS, **options):
    axes = curve(0, first, keypoints), curve(1, [0, 1], POINTS[::2])
    return model(a, b, [Term(0, axes, x.reshape(3, 2))], **options)


UP, DOWN = {"monotone": True, "direction": 1}, {"monotone": True, "direction": -1}
TRUSTED = {"direction": 1}
DOMINANCE, TRAPEZOID = Relations(dominances=((0, 1),)), Relations(trapezoid=((0, 1, 1),))
# Each rule has a model made of six numbers, and what its predictions must not have below zero.
RULES = {
    "falling curve": ("monotonicity", lambda x: lone(DOWN, {}, x), lambda f: -np.diff(f, axis=0)),
    "falling lattice": ("monotonicity", lambda x: pair(DOWN, {}, x), lambda f: -np.diff(f, axis=0)),
    "falling axis": (
        "monotonicity",
        lambda x: pair(DOWN, {}, x, (2, 1, 0)),
        lambda f: -np.diff(f, axis=0),
    ),
    "concave": ("convexity", lambda x: lone({"convexity": -1}, {}, x), lambda f: -np.diff(f, 2, 0)),
    "peak": (
        "unimodality",
        lambda x: lone({"unimodality": -1, "direction": 1}, {}, x),
        lambda f: f[4] - np.minimum(f[0], f[8]),
    ),
    "dominance": (
        "monotonic_dominance",
        lambda x: lone(UP, UP, np.sort(x.reshape(2, 3)).ravel(), relations=DOMINANCE),
        lambda f: np.ptp(f[:, 0]) - np.ptp(f[0]),
    ),
    "edgeworth": (
        "edgeworth_trust",
        lambda x: pair(UP, TRUSTED, np.sort(x.reshape(3, 2), 0), relations=Relations(((0, 1, 1),))),
        lambda f: np.diff(np.diff(f, axis=0), axis=1),
    ),
    "trapezoid": (
        "trapezoid_trust",
        lambda x: pair(UP, TRUSTED, np.sort(x.reshape(3, 2), 0), relations=TRAPEZOID),
        lambda f: np.r_[-np.diff(f[0]), np.diff(f[-1])],
    ),
}
six_numbers = st.lists(st.integers(-2, 2), min_size=6, max_size=6).map(lambda x: np.array(x, float))


@pytest.mark.parametrize("name", RULES)
@settings(max_examples=40)
@given(six_numbers)
def test_a_rule_holds_end_to_end_exactly_if_the_predictions_obey_it(name, numbers):
    rule, make, slack = RULES[name]
    obeys = np.min(slack(surface(make(numbers)))) > -1e-9
    assert verdict(make(numbers), rule) == ("holds" if obeys else "violated", "end to end")


@settings(max_examples=40)
@given(six_numbers)
def test_categories_at_vertices_need_only_their_declared_order(numbers):
    fitted = pair(CODES | {"pairs": ((2, 0),)}, {}, numbers, (1, 0, 2), np.arange(3.0))
    f = surface(fitted, [np.arange(3), GRIDS[1]])
    assert certify(fitted).ok == (f[0] >= f[2]).all()


def test_a_factored_lattice_is_proved_from_its_factors():
    axes, rising = (curve(0, [0, 0.2, 1]), curve(1, [1, 0, 1])), np.array([[[1.0, 2], [3, 1]]])
    assert certify(model(UP, {}, [Term(0, axes, Factored(rising))])).ok
    assert certify(model(UP, {}, [Term(0, axes, Factored(rising[..., ::-1]))])).violations


@pytest.mark.parametrize("vertices", [(0, 0, 1), (1, 0, 0)])
def test_categories_at_the_vertices_of_a_factored_lattice_must_keep_their_order(vertices):
    axes = curve(0, vertices, np.arange(3.0)), curve(1, [0, 0.5, 1])
    term = Term(0, axes, Factored(np.array([[[1.0, 2], [3, 1]]])))
    fitted = model(CODES | {"pairs": ((0, 2),)}, {}, [term])
    f = surface(fitted, [np.arange(3), GRIDS[1]])
    assert certify(fitted).ok == (f[0] <= f[2]).all()


@pytest.mark.parametrize("factor", [[1.0, 3], [3.0, 1]])
def test_a_trust_is_checked_in_a_factored_lattice(factor):
    axes = curve(0, [0, 0.5, 1]), curve(1, [0, 0.5, 1])
    term = Term(0, axes, Factored(np.array([[[1.0, 2], factor]])))
    fitted = model(UP, TRUSTED, [term], relations=Relations(((0, 1, 1),)))
    assert certify(fitted).ok == (np.diff(np.diff(surface(fitted), axis=0)).min() > 0)


@pytest.mark.parametrize("top", [1, 3])
def test_categories_that_leave_their_bounds_can_break_a_dominance(top):
    weak = Term(0, (curve(0, [0, 0, top], np.arange(3.0)),), ends=np.array([0, 1.0]))
    strong = Term(0, (curve(1, [0, 1, 2]),), ends=np.array([0, 2.0]))
    rules = CODES | {"pairs": ((0, 2),)}, UP | {"clamps": (True, True)}
    fitted = model(*rules, [weak, strong], relations=Relations(dominances=((1, 0),)))
    assert certify(fitted).ok == (top <= 2)


@pytest.mark.parametrize(
    ("bounds", "scope"),
    [((0.5, 9), "end to end"), ((0.5, np.inf), "end to end"), ((0, 2), "one part")],
)
def test_convexity_does_not_pass_a_clip_that_may_cut_it(bounds, scope):
    fitted = lone({"convexity": 1}, {}, np.array([0, 1, 4, 0, 0, 0]), bounds=bounds)
    assert (np.diff(surface(fitted), 2, 0).min() > -1e-9) == (scope == "end to end")
    assert verdict(fitted, "convexity") == ("holds", scope)


def test_claims_name_the_class_and_what_the_link_leaves_them_about():
    fitted = lone(UP | {"convexity": 1}, {}, np.array([0, 1, 4, 0, 0, 0]))
    text = str(certify(dataclasses.replace(fitted, link=Link.LOGIT, classes=("paid", "late"))))
    assert "the probability of 'late': increasing in a: holds" in text
    assert "the log-odds of 'late': convex in a" in text
    text = str(certify(dataclasses.replace(fitted, link=Link.LOG, offset=1)))
    assert "the log of the prediction, before the offset: convex in a" in text


@pytest.mark.parametrize("first", [(0, 1, 2.5), (0, np.nan, 2)])
def test_a_calibrator_that_leaves_its_axis_spoils_every_proof(first):
    assert verdict(pair({}, UP, np.arange(6.0), first), "monotonicity")[0] == "violated"
