"""The fitted model as plain arrays, against SciPy's interpolation."""

import dataclasses

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special

from tests.lattice.fitted_models import curve_outputs, drawn_model, drawn_rows, summed, term_values
from tf_energy._losses import Link
from tf_energy.lattice.spec.fitted import Curve


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.integers(0, 999), st.sampled_from([0, 1, 70, 2100]), st.sampled_from([4, 80]))
def test_scores_are_the_sum_of_the_interpolated_terms(seed, rows, cubes):
    model, encoded = drawn_model(seed, cubes), drawn_rows(seed, rows)
    tolerance = 1e-10 if cubes == 4 else 2e-6
    np.testing.assert_allclose(model.scores(encoded), summed(model, encoded), 0, tolerance)


def test_terms_and_curves_can_be_evaluated_one_by_one():
    model, encoded = drawn_model(0), drawn_rows(0, 99)
    each = [term_values(term, encoded) for term in model.terms]
    np.testing.assert_allclose(model.term_values(model.terms, encoded), each, atol=1e-10)
    each = [curve_outputs(curve, encoded) for curve in model.curves]
    np.testing.assert_allclose(model.calibrate(model.curves, encoded), each, atol=1e-10)


def test_the_sum_passes_the_output_curve_the_bounds_the_offset_and_the_link_in_turn():
    points, outputs = np.array([-9.0, 1, 9]), np.array([-1.0, 0, 3])
    curves = tuple(Curve(unit, points, outputs, np.zeros(1)) for unit in range(2))
    model = drawn_model(1, output_curves=curves, bounds=(-0.1, 1.0), offset=5)
    encoded = drawn_rows(1, 200)
    steps = np.interp(summed(model, encoded), points, outputs).clip(-0.1, 1) + encoded[:, 5:]
    means = dataclasses.replace(model, link=Link.LOG).predict(encoded)
    np.testing.assert_allclose(means, np.exp(steps))
    chances = dataclasses.replace(model, link=Link.SOFTMAX, ordered=True).predict(encoded)
    logits = np.c_[np.zeros(200), steps.cumsum(axis=1)]
    np.testing.assert_allclose(chances, special.softmax(logits, axis=1))
