"""Drawn models with every kind of feature and term, and raw rows for them."""

import dataclasses
import functools

import numpy as np
import pandas as pd
from sklearn.model_selection import GridSearchCV

from tf_energy import lattice
from tf_energy._losses import Link
from tf_energy.lattice.configs import FeatureConfig
from tf_energy.lattice.spec.analysis import resolve_configs
from tf_energy.lattice.spec.features import encode, parse_features
from tf_energy.lattice.spec.fitted import Curve, Factored, FittedModel, Term

AWKWARD = "o'k \"); DROP TABLE t; -- {0} %s ?"
WORDS = ["own", "Own", "Für sich", "ΟΔΟΣ", "İzmir", "a[*?\\b", AWKWARD, "two\nlines", "12"]
LATER_WORDS = ["OWN", " Own\t", "FÜR SICH\u00a0", "οδος", "İZMIR", "A[*?\\B", "axx\\b", " ", "new"]
DAYS = pd.date_range("2024-01-01", periods=4)


def rows(count, seed=0, later=False):
    """A table as in training or, if `later`, with gaps, unseen values and other spellings."""
    random = np.random.default_rng(seed)

    def pick(known, more=()):
        values = [*known, *(more if later else ())]
        return [values[index] for index in random.integers(len(values), size=count)]

    numbers = random.normal(size=40)
    ids = [2**60 + 1, 2**60 + 2, 5]
    return pd.DataFrame(
        {
            AWKWARD: pick(numbers, [np.nan, np.inf, -np.inf, 1e300, -9.0]),
            "_0": pick([*100 * numbers, -7, -8.1, 0], [np.nan, float(np.float32(-8.1)), -7.5] * 3),
            "coded": pick([*numbers, 999], [np.nan, 999, 998] * 3),
            "home é": pd.Series(pick(WORDS, [*LATER_WORDS, None]), dtype=object),
            "select": pd.Series(pick(["a", "b"], ["B ", "own", None]), dtype=object),
            "share": pick(
                [0.1, 7, 2**25], [float(np.float32(0.1)), 7 - 1e-9, 0.3, 2**25 + 1, np.nan]
            ),
            "grade": pick([1.0, 2.0, 5.0], [0, 1.5, 3.4, 3.6, 9, np.nan]),
            "bucket": pick([0.0, 1.0, 2.0], [-1, 1.5, 7, np.nan]),
            "id": pd.array(pick(ids, [2**60 + 3, None]), "Int64"),
            "flag": pd.array(pick([True, False], [None]), "boolean"),
            "at": pd.to_datetime(pick(DAYS, [DAYS[1] + pd.Timedelta("5h250ms"), None])),
            "day": pd.to_datetime(pick(DAYS[:3], [DAYS[3], None])),
            "zoned": pd.to_datetime(pick(DAYS[:3], [DAYS[3], None]), utc=True),
            "lost": pick([0.0, 0.0, 1.0], [np.nan]),
            "exposure": random.normal(size=count),
        }
    )


def features():
    table = rows(200).astype(dict.fromkeys(("share", "grade", "id", "day", "zoned"), "category"))
    configs = [
        FeatureConfig("_0", default_value=[-7, -8.1, 0]),
        FeatureConfig("coded", default_value=999, is_missing_name="lost"),
        FeatureConfig("select", is_missing_name="lost"),
        FeatureConfig("grade", monotonicity="increasing"),
        FeatureConfig("bucket", num_buckets=4, default_value=-1),
    ]
    configs += [FeatureConfig(name) for name in table if name not in [c.name for c in configs]]
    return tuple(parse_features("the test", resolve_configs(configs, table, None)))


FEATURES = features()
EXPOSURE = [feature.name for feature in FEATURES].index("exposure")
VARIANTS = {
    "bounded": {"bounds": (-1.0, 2.0)},
    "counts": {"link": Link.LOG, "offset": EXPOSURE},
    "two classes": {"link": Link.LOGIT, "classes": ("good", "bad\n*/ loan")},
    "classes": {"units": 3, "link": Link.SOFTMAX, "classes": ("a", AWKWARD, "c")},
    "ordered": {"units": 2, "link": Link.SOFTMAX, "classes": (3, 1, 2), "ordered": True},
    "calibrated": {"units": 2, "calibrated": True},
}


def model(seed=0, units=1, cubes=6, calibrated=False, **fields):
    random = np.random.default_rng(seed)

    def curve(column, top, ramp=False):
        feature = FEATURES[column]
        points = feature.keypoints
        if ramp and not feature.categorical:
            points = np.sort(random.choice(points, 2, replace=False))
        outputs = top * random.uniform(-0.2, 1.2, len(points) + 4).clip(0, 1)
        return Curve(column, points, outputs[4:], outputs[: 1 + len(feature.special_values)])

    def lattice(shape, **options):
        columns = random.choice(len(FEATURES), len(shape), replace=False)
        axes = tuple(curve(c, size - 1) for c, size in zip(columns, shape, strict=True))
        options.setdefault("values", random.normal(size=shape))
        return Term(int(random.integers(units)), axes, **options)

    terms = [Term(column % units, (curve(column, 1),)) for column in range(len(FEATURES))]
    terms += [lattice(shape) for shape in [(2,), (4,), (2, 2), (5, 3), (2, 6), (3, 2, 4)]]
    terms += [lattice(shape, simplex=True) for shape in [(2, 2, 2), (3, 4, 2)]]
    terms.append(lattice((3, 3, 3), values=Factored(random.normal(size=(2, 3, 3)))))
    ramps = [curve(index % len(FEATURES), 1, ramp=True) for index in range(6 * cubes // 5)]
    for index in range(cubes):
        axes = tuple(random.choice(ramps, 3 + index % 4, replace=False))
        terms.append(Term(index % units, axes, random.normal(size=[2] * len(axes)) / cubes))
    if calibrated:
        points = np.array([-2.0, 1, 3, 9])
        fields["output_curves"] = tuple(
            Curve(unit, points, np.sort(random.random(4)), np.zeros(1)) for unit in range(units)
        )
    fitted = FittedModel(FEATURES, tuple(terms), np.zeros(units))
    centre = fitted.scores(encode(FEATURES, rows(50))).mean(axis=0)
    return dataclasses.replace(fitted, intercept=-centre, **fields)


def predict(fitted, table):
    return fitted.predict(encode(fitted.features, table))


@functools.cache
def estimator(kind):
    """A model as users make it, a table, and its `(rows, outputs)` answers on that table."""
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(600, 4)), columns=["a", "b", "c", "exposure"])
    table["home"] = pd.Series(random.choice(["own", "rent", None], 600), dtype=object)
    signal = 2 * np.prod(np.sign(table[["a", "b", "c"]]), axis=1) + (table["home"] == "own")
    table.loc[::7, "a"] = np.nan
    if kind == "premade":
        config = lattice.configs.CalibratedLatticeEnsembleConfig(
            num_lattices=3, lattice_rank=3, output_calibration=True
        )
        model = lattice.premade.from_data(config, table, signal)
        return model, table, np.asarray(model(table))
    if kind == "counts":
        model = lattice.LatticeRegressor(
            loss="poisson", offset="exposure", max_steps=8, random_state=0
        )
        model.fit(table, random.poisson(np.exp(signal + table["exposure"])))
        return model, table, model.predict(table)
    labels = pd.Categorical.from_codes(1 * (signal > 0), ["paid", "late"], ordered=True)
    model = lattice.LatticeClassifier(max_steps=8, random_state=0)
    search = GridSearchCV(model, {"interactions": ["auto"]}, cv=[(np.arange(100), np.arange(100))])
    return search.fit(table, labels), table, search.predict_proba(table)
