"""Random fitted models with every kind of term, and a slow, plain way to score them."""

import numpy as np
from scipy.interpolate import RegularGridInterpolator

from tf_energy.lattice.spec.features import Feature
from tf_energy.lattice.spec.fitted import Curve, Factored, FittedModel, Term

FEATURES = (
    Feature("Débt (%)", np.array([0.0, 1.0]), special_values=(-7.0, -8.1)),
    Feature("age", np.array([18.0, 90.0]), default_value=-1.0),
    Feature("city", np.arange(3.0), categorical=True, vocabulary=("Oslo", "Lima", "Kōbe")),
    Feature("branch", np.arange(200.0), categorical=True),
    Feature("score", np.array([-1e4, 1e-3]), missing_flag="no score"),
    Feature("no score", np.array([0.0, 1.0])),
)


def drawn_model(seed, cubes=4, units=2, **options):
    random = np.random.default_rng(seed)

    def curve(column, top=1, count=None):
        f = FEATURES[column]
        inside = np.sort(random.uniform(*f.keypoints[[0, -1]], count or random.choice([2, 5, 120])))
        points = f.keypoints if f.categorical else inside
        outputs = random.uniform(0, top, len(points) + 1 + len(f.special_values))
        return Curve(column, points, *np.split(outputs, [len(points)]))

    def lattice(sizes, values=None, simplex=False):
        columns = random.choice(5, len(sizes))
        curves = tuple(curve(int(c), size - 1) for c, size in zip(columns, sizes, strict=True))
        values = random.normal(size=sizes) if values is None else values
        return Term(int(random.integers(units)), curves, values, simplex=simplex)

    terms = [Term(unit, (curve(column),)) for unit in range(units) for column in range(5)]
    terms += [lattice(sizes) for sizes in ((4,), (12, 3), (2, 2), (3, 2, 4), (2, 2, 2))]
    terms += [lattice(sizes, simplex=True) for sizes in ((2, 2, 2), (3, 4, 2))]
    terms.append(lattice((3, 3, 3), Factored(random.normal(size=(2, 3, 3)))))
    ramps = [curve(index % 5, count=2) for index in range(20)]
    for rank in random.integers(3, 7, cubes):
        chosen = tuple(ramps[index] for index in random.choice(20, rank, replace=False))
        terms.append(Term(int(random.integers(units)), chosen, random.normal(size=(2,) * rank) / 9))
    return FittedModel(FEATURES, tuple(terms), random.normal(size=units), **options)


def drawn_rows(seed, rows):
    random = np.random.default_rng(seed)
    encoded = np.c_[
        random.uniform(-0.2, 1.2, rows),
        random.uniform(0, 100, rows),
        random.integers(-1, 3, rows),
        random.integers(0, 210, rows),
        random.uniform(-1.2e4, 10, rows),
        random.random(rows) < 0.1,
    ]
    for column, odd in enumerate(([-7, -8.1, np.nan, np.inf], [-1, -np.inf], [np.nan])):
        chosen = random.random(rows) < 0.3
        encoded[chosen, column] = random.choice(odd, chosen.sum())
    encoded[encoded[:, 5] != 0, 4] = np.nan
    return encoded.astype("float32")


def curve_outputs(curve, encoded):
    feature, x = FEATURES[curve.feature], encoded[:, curve.feature]
    outputs = np.interp(x, curve.keypoints, curve.outputs)
    for code, output in zip(feature.special_values, curve.missing[1:], strict=True):
        outputs[x == np.float32(code)] = output
    gap = np.isnan(x) | (x == feature.default_value)
    gap |= feature.categorical & ~np.isin(x, feature.keypoints)
    return np.where(gap, curve.missing[0], outputs)


def term_values(term, encoded):
    points = np.transpose([curve_outputs(curve, encoded) for curve in term.curves])
    if term.values is None:
        return points[:, 0]
    values = np.asarray(term.values)
    if not term.simplex:
        return RegularGridInterpolator([range(size) for size in values.shape], values)(points)
    corners = np.minimum(points.astype(int), np.array(values.shape) - 2)
    offsets, total, rows = points - corners, values[*corners.T], np.arange(len(points))
    for axes in np.argsort(-offsets).T:
        before = values[*corners.T]
        corners[rows, axes] += 1
        total += offsets[rows, axes] * (values[*corners.T] - before)
    return total


def summed(model, encoded):
    scores = np.tile(model.intercept, (len(encoded), 1))
    for term in model.terms:
        scores[:, term.unit] += term_values(term, encoded)
    return scores
