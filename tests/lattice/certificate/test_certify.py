import json
import types
from pathlib import Path

import keras
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from sklearn import base, model_selection, pipeline, preprocessing

import tf_energy
from tf_energy.lattice import certify, configs, layers, premade

UNIT = {"output_min": 0.0, "output_max": 1.0}


def curve(monotonicity=1, **options):
    return layers.PWLCalibration([0, 0.5, 1], monotonicity=monotonicity, **{**UNIT, **options})


def chain(*parts, width=1):
    return keras.Sequential([keras.Input((width,), name="x"), *parts])


def end_to_end(model):
    entries = certify(model).entries
    return {e.statement: str(e.status) for e in entries if e.scope == "end to end"}


def calibrated_lattice():
    age, price, grade, noise = inputs = [
        keras.Input((1,), name=n) for n in ("age", "price", "grade", "noise")
    ]
    table = layers.CategoricalCalibration(3, monotonicities=[(2, 0)], **UNIT)
    joined = keras.layers.Concatenate()(
        [curve(convexity=1)(age), curve(-1)(price), table(grade), curve(0)(noise)]
    )
    body = layers.Lattice(
        [2] * 4, 1, [1, 1, 1, 0], None, [(0, 3, 1)], clip_inputs=False, name="body", **UNIT
    )
    return keras.Model(inputs, curve(output_max=5.0)(body(joined)))


def test_a_calibrated_lattice_is_proved_on_raw_inputs_and_the_rest_for_its_parts():
    model = calibrated_lattice()
    assert end_to_end(model) == dict.fromkeys(
        [
            "increasing in age",
            "decreasing in price",
            "increasing along the declared order of grade",
            "output at least 0",
            "output at most 5",
        ],
        "holds",
    )
    certificate = certify(types.SimpleNamespace(model_=model))
    assert certificate.ok
    assert {e.rule for e in certificate.entries if e.scope == "one part"} >= {
        "convexity",
        "edgeworth_trust",
    }
    assert json.loads(json.dumps(certificate.to_dict(), allow_nan=False))["ok"] is True


def test_tampering_is_found_with_its_place_and_size():
    model = calibrated_lattice()
    grid = np.full((2, 2, 2, 2), 0.5)
    grid[:, 1, 0] = 0.25
    model.get_layer("body").set_weights([grid.reshape(-1, 1)])
    certificate = certify(model)
    (violation,) = certificate.violations
    assert not certificate.ok and (violation.part, violation.violation) == ("body", 0.25)
    assert (
        "increasing in input 1: violated by 0.25 (at vertices (0, 0, 0, 0), (0, 1, 0, 0))"
        in str(certificate)
    )
    assert end_to_end(model)["decreasing in price"] == "cannot prove"


@pytest.mark.parametrize(
    "make",
    [
        lambda: curve(),
        lambda: layers.Lattice([3], monotonicities=[1]),
        lambda: layers.KroneckerFactoredLattice(3, 1, 1, [1]),
        lambda: layers.CategoricalCalibration(
            3,
            monotonicities=[(0, 1)],
            kernel_initializer=keras.initializers.Constant([[0.0], [1.0], [2.0]]),
        ),
        lambda: layers.Linear(1, monotonicities=-1),
        lambda: layers.CDF(2, input_scaling_type="learned_shared"),
        lambda: layers.RTL(2, 1, **UNIT),
        lambda: layers.ParallelCombination([curve()]),
    ],
)
@pytest.mark.parametrize("value", [-1.0, np.nan])
def test_every_layer_fails_on_bad_weights(make, value):
    layer = make()
    layer.build((None, 1))
    assert certify(layer).ok
    layer.weights[-1 - isinstance(layer, layers.Linear)].assign(
        value * np.array(layer.weights[-1 - isinstance(layer, layers.Linear)])
    )
    certificate = certify(layer)
    assert certificate.violations
    json.dumps(certificate.to_dict(), allow_nan=False)


class Flipped(layers.Lattice):
    def call(self, inputs):
        return -super().call(inputs)


class Wrapper(keras.Model):
    def __init__(self):
        super().__init__()
        self.inner = curve()

    def call(self, x):
        return -self.inner(x)


class Negated(layers.PWLCalibration):
    def __call__(self, inputs):
        return -super().__call__(inputs)


def functional(function, width=1, dtype="float32"):
    x = keras.Input((width,), name="x", dtype=dtype)
    return keras.Model(x, function(x))


def dropout():
    return keras.layers.Dropout(0.5)


def patched():
    layer = curve()
    layer.call = lambda inputs, training=None: -inputs
    return layer


def less_a_premade_model(key):
    rising = configs.CalibratedLinearConfig([configs.FeatureConfig("a", monotonicity=1)])
    inner = premade.from_data(rising, {"a": [0, 1]}, [0, 9])
    return functional(lambda x: curve()(x) - inner({key: x}))


def masked_mean():
    x = keras.Input((3, 1), name="x")
    both = keras.layers.Concatenate()([keras.layers.Masking(0.5)(x), x])
    return keras.Model(x, layers.Aggregation(functional(lambda e: curve()(e[:, 1:]), 2))(both))


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (
            lambda: chain(curve(), keras.layers.Dense(1, kernel_initializer="ones", name="free")),
            "'free'",
        ),
        (
            lambda: chain(keras.layers.Dense(2, name="free"), layers.Lattice([2, 2], 1, [1, 0])),
            "'free'",
        ),
        (
            lambda: chain(curve(), layers.Linear(1, monotonicities=-1, name="minus")),
            "'minus' reverses",
        ),
        (lambda: chain(curve(), layers.Lattice([2], name="loose")), "'loose' is unconstrained"),
        (
            lambda: chain(curve(0, name="loose"), layers.Lattice([2], 1, [1])),
            "'loose' is unconstrained",
        ),
        (lambda: chain(curve(), keras.layers.Activation("gelu")), "unconstrained"),
        (
            lambda: chain(curve(output_max=3.0), layers.Lattice([3], 1, [1], clip_inputs=False)),
            "clip_inputs",
        ),
        (lambda: chain(curve(), curve(impute_missing=True, missing_input_value=0.5)), "missing"),
        (lambda: chain(curve(), layers.CategoricalCalibration(2, monotonicities=[(1, 0)])), ""),
        (lambda: functional(lambda x: chain(curve(), dropout())(x, training=True)), "'training'"),
        # Keras passes the `training` of one call on to the later ones.
        (
            lambda: functional(lambda x: dropout()(curve()(x) + 0 * curve()(x, training=True))),
            "mode",
        ),
        (
            lambda: functional(lambda x: curve()(x[:, :1]) + dropout()(x[:, 1:], training=True), 2),
            "",
        ),
        (lambda: functional(lambda x: chain(curve())(x, mask=x > 0)), "'mask'"),
        (masked_mean, "may be given a mask"),
        (lambda: chain(curve(), keras.layers.Identity(dtype="mixed_float16")), "float16"),
        (lambda: functional(lambda x: curve()(x + x), dtype="int8"), "unconstrained"),
        (lambda: functional(functional(curve(), dtype="int8")), "converts it to int8"),
        (lambda: functional(Negated([0, 1], monotonicity=1)), "`__call__`"),
        (lambda: chain(patched()), "`call`"),
        (lambda: functional(lambda x: keras.activations.relu(curve()(x) - 1, -1.0)), "unconstr"),
        (lambda: chain(Flipped([2], 1, [1])), "cannot be followed"),
        (lambda: chain(Wrapper()), "cannot be followed"),
        (lambda: chain(keras.layers.Dense(1)), "no shape-constrained layer"),
        (lambda: functional(lambda x: curve()(x) - x), "disagree"),
        (lambda: functional(lambda x: curve()(x) * x), "unconstrained"),
        (lambda: functional(lambda x: keras.ops.flip(curve()(x), 0)), "unconstrained"),
        (lambda: functional(lambda x: curve()(x[::-1, 1:]), 2), "unconstrained"),
        (lambda: less_a_premade_model("a"), "reverses"),
        (lambda: less_a_premade_model("tfl_input_a"), "reverses"),
        (
            lambda: functional(
                lambda x: layers.CategoricalCalibration(2, monotonicities=[(1, 0)])(x) + x
            ),
            "disagree",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:Layer .* does not support masking")
def test_what_is_not_proved_does_not_pass(make, why):
    certificate = certify(make())
    assert not certificate.ok and not certificate.violations
    assert "cannot prove" in str(certificate) and why in str(certificate)


def test_slices_sums_activations_and_nested_models_are_followed():
    def compute(x):
        first, second = chain(curve())(x[:, :1]), curve(-1)(x[:, 2:] / 10)
        dense = keras.layers.Dense(
            1, "tanh", kernel_initializer="ones", kernel_constraint="non_neg"
        )
        return keras.ops.sigmoid(dense(keras.layers.Dropout(0.5)(2 * first + second - x[:, 1:2])))

    assert end_to_end(functional(compute, 3)) == {
        "increasing in x[0]": "holds",
        "decreasing in x[2]": "holds",
    }


def test_a_verdict_names_its_columns_if_others_move_another_way():
    def parts(other):
        model = functional(lambda x: keras.ops.concatenate([curve()(x), other * x], 1))
        entry = certify(model).entries[0]
        return entry.statement, entry.part.removeprefix(model.name)

    assert parts(1) == ("increasing in x", "")
    assert parts(-1) == ("increasing in x", ", columns [0] only")


def test_stacked_ensembles_and_unimodal_axes_are_proved():
    def compute(x):
        first = layers.RTL(4, 2, separate_outputs=True)(
            {"increasing": curve(-1)(x[:, :1]), "unconstrained": x[:, 1:]}
        )
        return layers.Linear(3, monotonicities=1)(layers.RTL(3, 2)(first))

    assert end_to_end(functional(compute, 4)) == {"decreasing in x[0]": "holds"}
    assert certify(chain(curve(), layers.Lattice([3], unimodalities=["peak"]))).ok


def random_graph(random, inputs, depth):
    """Two columns through random calls, of which some are not monotone, and some only look it."""
    ops, keras_layers = keras.ops, keras.layers

    def pick(options):
        return options[random.integers(len(options))]

    def nested(pair):
        inner = [keras.Input((1,), name=name) for name in "ba"]
        model = keras.Model(inner, random_graph(random, inner, 1))
        named = pick([pair, dict(zip("ab", pair, strict=True))])
        return model(named, **pick([{}, {}, {"training": False}, {"training": True}]))

    sound = [
        lambda p: layers.Lattice([2, 2], 1, (random.random(2) < 0.9).astype(int), **UNIT)(p),
        lambda p: layers.Linear(2, 1, random.choice([1, 1, 1, -1], 2))(p),
        lambda p: pick([keras_layers.Add, keras_layers.Average, keras_layers.Subtract])()(p),
        lambda p: keras_layers.Dense(1, "tanh", kernel_constraint="non_neg")(ops.concatenate(p, 1)),
        lambda p: ops.sum(ops.stack(p, axis=1) * np.float32([[1], [random.normal()]]), axis=1),
        lambda p: pick([ops.sigmoid, ops.relu, ops.negative, ops.softplus, dropout()])(p[0]),
        lambda p: curve(output_max=0.5)(p[0]),
        nested,
    ]
    traps = [
        lambda p: dropout()(p[0], training=True),
        lambda p: keras_layers.GaussianNoise(1.0)(p[0]) + 0 * curve()(p[1], training=True),
        lambda p: pick([keras_layers.Multiply, keras_layers.Maximum])()(p),
        lambda p: pick([ops.sin, ops.gelu, lambda v: 1 / (v + 9), lambda v: ops.flip(v, 0)])(
            4 * p[0]
        ),
        lambda p: ops.cast(ops.cast(500 * p[0], "int8"), "float32"),
        lambda p: keras_layers.Rescaling(1e6, dtype="mixed_float16")(p[0]),
        lambda p: keras_layers.Masking(0.0)(p[0]) * 1,
        lambda p: Flipped([2, 2], 1, [1, 1], **UNIT)(p),
    ]
    values = [curve(int(random.choice([-1, 1])))(column) for column in inputs]
    pair = values[::-1]
    for _ in range(depth):
        values.append(ops.cast(pick(traps if random.random() < 0.2 else sound)(pair), "float32"))
        pair = [values[-1], pick(values)]
    return values[-1] + 0 * values[0] + 0 * values[1] if depth == 1 else values[-1]


def test_whatever_is_proved_about_a_random_graph_is_true_of_its_predictions():
    axis, proved = np.linspace(-0.25, 1.25, 13), []
    points = np.stack(np.meshgrid(axis, axis, indexing="ij"), -1).reshape(-1, 2)

    @settings(max_examples=50)
    @given(st.integers(0, 2**32 - 1))
    @example(156)
    @example(40_000)
    def check(seed):
        random = np.random.default_rng(seed)
        model = functional(lambda x: random_graph(random, [x[:, :1], x[:, 1:]], 3), 2)
        for weight in model.trainable_weights:
            noise = random.normal(0, 0.5, weight.shape).astype("float32")
            is_projected = weight.constraint and random.random() < 0.95
            weight.assign(weight.constraint(noise) if is_projected else noise)
        claims = [words for words, status in end_to_end(model).items() if status == "holds"]
        grid = model(points).numpy().reshape(13, 13) if claims else None
        for words in claims:
            if words.startswith("output"):
                slack = (grid - float(words.split()[-1])) * (1 if "least" in words else -1)
                slack = np.nan_to_num(slack)  # A bound does not rule out NaN from an unproved call.
            else:
                slack = np.diff(grid, axis=int(words[-2])) * (1 if "increasing" in words else -1)
            assert slack.min() >= -1e-5, words
        proved.extend(claims)

    check()
    assert len(proved) >= 20


class Holder(base.RegressorMixin, base.BaseEstimator):
    def __init__(self, sign=1):
        self.sign = sign

    def fit(self, x, y):
        self.model_ = chain(curve(self.sign))
        return self

    def predict(self, x):
        return self.model_(x).numpy()[:, 0]


def test_a_search_and_a_pipeline_are_opened():
    x = np.random.default_rng(0).random((20, 1))
    search = model_selection.GridSearchCV(Holder(), {"sign": [1, -1]}, cv=2).fit(x, -x[:, 0])
    assert end_to_end(search)["decreasing in x"] == "holds"
    steps = pipeline.make_pipeline(preprocessing.FunctionTransformer(np.negative), search)
    assert certify(steps).ok and not end_to_end(steps)
    assert "holds (on the inputs of the pipeline's last step, 'gridsearchcv')" in str(
        certify(steps)
    )


def test_an_export_files_the_certificate_and_refuses_broken_rules(tmp_path):
    model = chain(curve(), keras.layers.Dense(1))
    filed = Path(tf_energy.export(model, tmp_path), "assets.extra", "certificate.json")
    assert json.loads(filed.read_text()) == certify(model).to_dict()
    model.layers[0].set_weights([np.array([[0.5], [-0.1], [0.1]])])
    with pytest.raises(ValueError, match=r"violated by 0\.1"):
        tf_energy.export(model, tmp_path)
    assert len(list(tmp_path.iterdir())) == 1


def test_things_without_weights_are_refused():
    with pytest.raises(ValueError, match="built"):
        certify(curve())
    with pytest.raises(TypeError, match="fitted estimator"):
        certify("model.keras")
