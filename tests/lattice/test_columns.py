import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from tests.lattice.tables import GRADES, credit, credit_config, credit_model, scramble
from tf_energy import lattice
from tf_energy.lattice.configs import CalibratedLatticeEnsembleConfig, FeatureConfig
from tf_energy.lattice.premade import from_data
from tf_energy.lattice.spec.analysis import compute_keypoints


@pytest.fixture(scope="module")
def model():
    return scramble(credit_model(output_min=1, output_max=2), 0.2)


def one_feature(column, **options):
    config = CalibratedLatticeEnsembleConfig([FeatureConfig("x", **options)], [["x"]])
    return scramble(from_data(config, {"x": column}, np.arange(len(column))), 0.1)


@pytest.mark.parametrize(
    "retype",
    [
        lambda t: t[t.columns[::-1]].assign(unrelated="?"),
        lambda t: t.convert_dtypes(),
        lambda t: t.astype({"grade": "category", "city": "category", "age": "uint8"}),
        lambda t: t.astype({"age": str, "tier": float, "Débt (%)": object}),
        lambda t: {name: column.tolist() for name, column in t.items()},
        lambda t: [column.to_numpy()[:, None] for _, column in t.items()],
        lambda t: t.to_numpy(),
        lambda t: t.assign(grade=t["grade"].str.encode("utf-8")),
        lambda t: {n: tf.constant(c.to_numpy()) for n, c in t.fillna({"city": ""}).items()},
    ],
)
def test_every_spelling_of_a_table_gives_the_same_outputs(model, retype):
    table = credit(64)[0]
    np.testing.assert_array_equal(model(retype(table)), model(table))


@pytest.mark.parametrize(
    "move",
    [
        lambda x: x + 1.7e9,
        lambda x: x * 1e-40,
        lambda x: x * 1e200,
        lambda x: np.datetime64("2020-01-01") + x.astype("timedelta64[s]"),
        lambda x: pd.Series(pd.to_datetime(x, unit="D", utc=True)),
    ],
)
def test_scale_and_offset_do_not_matter(move):
    x = np.random.default_rng(0).permutation(100)
    np.testing.assert_allclose(
        one_feature(move(x))({"x": move(x)}), one_feature(x)({"x": x}), rtol=1e-5, atol=1e-4
    )


@pytest.mark.parametrize("column", [[5, 5, 5], [np.nan] * 3, [True, False, True], ["a", "a", None]])
def test_columns_with_few_values_work(column):
    assert np.isfinite(one_feature(column)({"x": column})).all()


def test_gaps_and_unseen_categories_share_an_output_between_those_of_the_known_ones():
    model, table = credit_model(output_min=1, output_max=2), credit(4)[0]
    for name, known, gaps in [
        ("grade", GRADES, [None, "", "new"]),
        ("tier", range(4), [-1, 4, np.nan]),
    ]:
        seen = np.array([model(table.assign(**{name: value})) for value in known])
        unseen = np.array([model(table.assign(**{name: value})) for value in gaps])
        assert (unseen == unseen[0]).all()
        assert (seen.min(axis=0) < unseen[0]).all() and (unseen[0] < seen.max(axis=0)).all()


def test_default_values_are_missing_and_categories_fall_to_the_last_bucket():
    numeric = one_feature([-0.1, 1.0, 2.0], default_value=-0.1)
    default, gap, lowest = numeric({"x": [-0.1, np.nan, 1.0]}).numpy()
    assert default == gap != lowest
    coded = one_feature([0, 1, 2], num_buckets=3, default_value=-1)
    assert len(np.unique(coded({"x": [2, -1, 3, np.nan]}))) == 1


def test_codes_stand_in_for_text_only_where_buckets_are_declared():
    model = one_feature(GRADES, vocabulary_list=GRADES, num_buckets=3)
    np.testing.assert_array_equal(model({"x": [0, 1, 2]}), model({"x": GRADES}))
    with pytest.raises(ValueError, match=r"`x`.*text"):
        one_feature(GRADES)({"x": [0, 1, 2]})


def test_long_numeric_ids_are_looked_up_alike_in_arrays_and_tensors():
    ids = np.array([10**12 + 1, 10**12, 7, 8])
    model = one_feature(pd.Series(ids[:3], dtype="category"))
    assert len(np.unique(model({"x": ids}))) == 4
    np.testing.assert_array_equal(model({"x": tf.constant(ids)}), model({"x": ids}))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda t: t.rename(columns={"age": "Age"}), "no column.*'age'"),
        (lambda t: pd.concat([t, t[["age"]]], axis=1), "repeated.*age"),
        (lambda t: t.assign(age=["?", *t["age"][1:]]), r"age.*'\?'"),
        (lambda t: {**t, "age": t["age"][:5]}, "age.*5"),
        (lambda t: {**t, "age": np.ones((len(t), 2))}, r"age.*\(256, 2\)"),
    ],
)
def test_bad_tables_are_refused_by_name(model, spoil, message):
    table, labels = credit()
    with pytest.raises(ValueError, match=message):
        model(spoil(table))
    with pytest.raises(ValueError, match=message):
        from_data(credit_config(), spoil(table), labels)


def test_from_data_refuses_what_would_train_a_wrong_model():
    table, labels = credit()
    with pytest.raises(ValueError, match=r"labels.*row 3"):
        from_data(credit_config(), table, np.where(table.index == 3, np.nan, labels))
    with pytest.raises(ValueError, match=r"`labels` of from_data must be numbers; got .*'paid'"):
        from_data(credit_config(), table, np.where(table.index % 2, "paid", "late"))
    with pytest.raises(ValueError, match=r"free of the label.*'target'"):
        from_data(credit_config(), table.assign(target=labels), labels)
    with pytest.raises(ValueError, match=r"noise.*inf"):
        from_data(credit_config(), table.assign(noise=np.inf), labels)
    with pytest.raises(ValueError, match="lowest to highest"):
        one_feature(["low", "high"], monotonicity="increasing")
    with pytest.raises(ValueError, match="hihg"):
        one_feature(["low", "high"], monotonicity=["low", "hihg"])
    with pytest.raises(ValueError, match="cycle"):
        one_feature([0, 1], num_buckets=2, monotonicity=[(0, 1), (1, 0)])


def test_an_order_may_name_absent_categories_but_not_misspell_one():
    assert one_feature([1, 2], monotonicity=[1, 2, 3]).encoder.features[0].vocabulary == (1, 2, 3)
    with pytest.raises(ValueError, match=r"'High'.*'high'"):
        one_feature(["low", "mid", "High"], monotonicity=["low", "mid", "high"])
    with pytest.raises(ValueError, match="an order among"):
        one_feature(pd.Series(list("1234"), dtype="category"), monotonicity=[1, 2, 3])


@pytest.mark.parametrize(
    "column",
    [
        ["12 kg", "9 kg"],
        ["USD 5.50", "USD 7"],
        ["2020-01", "2020-02"],
        ["01/02/2020", "03/02/2020"],
        ["2020-01-01", "2020-01-02", "2020-02-30"],
        ["2020-01-01", "2020-01-02", "unknown", "2020-01-03"],
        ["2020-01-01 10:00", "2020-01-02 10:00", "2020-01-03 10:00Z"],
        ["0", "1"] * 50 + ["?", "na"],
    ],
)
def test_numbers_and_dates_in_text_never_become_categories_unasked(column):
    with pytest.raises(ValueError, match=r"`x`.*category"):
        one_feature(column)


def test_dates_in_text_are_dates():
    model = one_feature(["2024-01-01", "", "2024-03-01", None], monotonicity="increasing")
    assert model.encoder.features[0].kind == "time"
    assert model.predict({"x": [" 2024-02-01"]}) == model.predict({"x": [pd.Timestamp(2024, 2, 1)]})
    with pytest.raises(ValueError, match=r"`x`.*dates.*'soon'"):
        model.predict({"x": ["2024-02-01", "2024-02-02", "soon"]})
    with pytest.raises(ValueError, match=r"`x`.*numbers, as in training.*dates"):
        one_feature([1.0, 2.0]).predict({"x": ["2024-02-01"]})


def test_an_export_takes_times_as_float64_however_coarse_the_keypoints():
    model = one_feature(pd.to_datetime(["2000-01-01", "2010-01-01", "2020-01-01"]))
    assert model.serving_spec().inputs["x"].dtype == tf.float64


def test_numbered_labels_are_categories():
    assert one_feature(["2. No", "1. Yes"]).encoder.features[0].vocabulary == ("1. Yes", "2. No")


def test_from_data_leaves_its_config_alone():
    config = credit_config()
    from_data(config, *credit())
    assert config == credit_config()


def test_keypoints_are_quantiles_of_the_distinct_values():
    values = [0] * 50 + [np.nan, -9, *range(1, 101)]
    assert compute_keypoints(values, 5, default_value=-9).tolist() == [0, 25, 50, 75, 100]
    assert compute_keypoints(values, 3, "uniform", 10, 200).tolist() == [10, 105, 200]
    weights = np.where(np.arange(100) < 10, 1000.0, 1.0)
    assert compute_keypoints(np.arange(100), 3, weights=weights).tolist() == [0, 5, 99]


@pytest.mark.parametrize("way", [1, -1])
def test_a_model_with_given_keypoints_learns_the_kind_of_its_column_in_fit(way, tmp_path):
    wait = lattice.configs.FeatureConfig("wait", pwl_calibration_input_keypoints=[0, 1e6])
    config = lattice.configs.CalibratedLinearConfig([wait], output_initialization=[0, 1])
    model, days = lattice.premade.CalibratedLinear(config), np.arange(4.0)
    trained, swapped = [{"wait": pd.to_timedelta(days, "D")}, {"wait": days}][::way]
    model.compile("sgd", "mse", jit_compile=False)
    model.fit(trained, days, verbose=0)
    model.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    np.testing.assert_array_equal(loaded(trained), model(trained))
    for read in (model, loaded, lambda table: lattice.explain.importance(model, table)):
        with pytest.raises(ValueError, match=r"`wait`.*as in training"):
            read(swapped)


def test_words_in_a_column_that_was_empty_in_training_are_unseen():
    table = pd.DataFrame({"x": np.arange(40.0), "note": None})
    model = lattice.LatticeRegressor(interactions="none").fit(table, np.arange(40) ** 2)
    np.testing.assert_array_equal(model.predict(table.assign(note="new")), model.predict(table))
