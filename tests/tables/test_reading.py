import datetime
import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.tables.forms import CATEGORICAL, IDS, forms, sample
from tf_energy._tables import Vocabulary, read, read_column
from tf_energy._tables.categories import SPACES
from tf_energy._tables.lookup import look_up
from tf_energy.lattice.configs import FeatureConfig
from tf_energy.lattice.premade.encoder import Encoder
from tf_energy.lattice.spec.analysis import resolve_configs
from tf_energy.lattice.spec.features import encode, parse_features

NAN = np.nan


def stored(configs):
    copies = (FeatureConfig.from_config(json.loads(json.dumps(c.get_config()))) for c in configs)
    return parse_features("test", list(copies))


def trained_on(column, **options):
    return stored(resolve_configs([FeatureConfig("c", **options)], {"c": column}))


def codes(features, column):
    return encode(features, {"c": column})[:, 0]


def categories(levels):
    return trained_on(pd.Categorical.from_codes(range(len(levels)), levels, ordered=True))


@settings(max_examples=40)
@given(forms(), st.sampled_from([1, 7, 50]))
def test_every_form_of_a_table_encodes_to_its_values(rewrite, rows):
    training, table = sample(60)[0], sample(rows, seed=rows)[0]
    features = stored(resolve_configs(map(FeatureConfig, training), training))
    expected = table[["size", "count", "flag"]].assign(
        day=table["day"].map(pd.Timestamp.timestamp),
        moment=table["moment"].map(pd.Timestamp.timestamp),
        wait=table["wait"].dt.total_seconds(),
    )
    for name, levels in CATEGORICAL.items():
        ranks = np.append(np.argsort(np.argsort(levels)), NAN)
        expected[name] = ranks[table[name].cat.codes]
    np.testing.assert_array_equal(encode(features, rewrite(table)), expected.to_numpy(float))


@given(forms(["size", "flag", "day", "moment", "wait"]))
def test_every_form_of_a_training_table_gives_the_same_features(rewrite):
    table = sample(60)[0].drop(columns=["rate", "id", "month", "rooms"])
    configs = list(map(FeatureConfig, table))
    for own, plain in zip(
        *(resolve_configs(configs, t) for t in (rewrite(table), table)), strict=True
    ):
        assert own.vocabulary_list == plain.vocabulary_list
        assert own.pwl_calibration_input_keypoints == plain.pwl_calibration_input_keypoints
        assert own.training_column.shares == plain.training_column.shares


BINS = pd.interval_range(0, 30, 3)
PERIODS = pd.period_range("2024-01", periods=3, freq="M")
WAITS = pd.to_timedelta([1, 2, 10], "D")
NOONS = pd.date_range("2024-01-01 12:00", periods=3, tz="Europe/Paris")


@pytest.mark.parametrize(
    ("levels", "later"),
    [
        (np.float32([0.1, 0.2, 0.3]), [0.1, 0.2, 0.1 + 0.2]),
        (["12", "B", "True"], [12.0, "b", True]),
        (["007", "1.50", "C"], [7, 1.5, "C"]),
        (["1234-05", "2999Q2"], ["1234-05", "2999q2"]),
        (["7", "8", "9"], np.array([7, 8, 9])),
        ([12, "B", "C"], ["12.0", "B", "C"]),
        ([False, True], ["false", "TRUE"]),
        (["a", "A", "a "], ["a\n", " A", "a "]),
        (BINS, pd.arrays.IntervalArray.from_breaks([0.0, 10.0, 20.0, 30.0])),
        (BINS, ["(0.0, 10.0]", "(10, 20]", pd.Interval(20, 30)]),
        (PERIODS, PERIODS),
        (PERIODS, PERIODS.to_timestamp()),
        (PERIODS.to_timestamp(), PERIODS),
        (PERIODS, PERIODS.astype(str)),
        (WAITS, WAITS.to_numpy().astype("timedelta64[h]")),
        (WAITS, WAITS.astype(str)),
        (NOONS, NOONS.tz_convert("Asia/Tokyo")),
        (["2024-01-01 00:00:00", "(0.0, 1.0]"], [datetime.date(2024, 1, 1), pd.Interval(0, 1)]),
        ([2**60 + 1, 2**61 + 1], np.array([2**60 + 1, 2**61 + 1], float)),
        ([2**63 + 1, 2**63 + 2], pl.Series([2**63 + 1, 2**63 + 2], dtype=pl.UInt64)),
        (IDS, pa.array(IDS)),
        (["x", "y"], pl.Series(["x", "y"], dtype=pl.Enum(["y", "z", "x"]))),
    ],
)
def test_a_category_is_known_in_another_form_in_python_and_as_sent(levels, later):
    features, wanted = categories(levels), np.arange(len(levels))
    np.testing.assert_array_equal(codes(features, later), wanted)
    encoder = Encoder(features, "float32")
    sent = tf.constant(encoder.request({"c": later})["c"])
    np.testing.assert_array_equal(encoder.encode({"c": sent})[:, 0], wanted)


TEXT = st.text("aAbİßΣЖé 1.0" + SPACES, max_size=3)


@settings(max_examples=50)
@given(
    st.lists(st.lists(TEXT, min_size=1, max_size=20, unique=True), min_size=1, max_size=2),
    st.lists(TEXT, max_size=19),
)
def test_the_graph_folds_text_as_python_does(vocabularies, words):
    known = list(map(Vocabulary, vocabularies))
    words = [*words, *(f" {word.upper()}" for word in vocabularies[0]), *vocabularies[-1]]
    wanted = [each.encode(read_column("c", words), warn=False) for each in known]
    found = look_up(tf.constant([words] * len(known)), known)
    np.testing.assert_array_equal(found, np.nan_to_num(wanted, nan=-1))
    assert wanted[-1][-len(vocabularies[-1]) :].tolist() == list(range(len(vocabularies[-1])))


def test_near_numbers_stay_unseen_and_merged_ids_are_refused():
    assert np.isnan(codes(categories([2**24, 2**60 + 1]), [2**24 + 1, 2**60])).all()
    with pytest.raises(ValueError, match=r"`c`.*Int64"):
        codes(categories(IDS), pd.Series([IDS[0], None]))


@pytest.mark.parametrize("rule", ["increasing", "decreasing", [1, 2, 5]])
def test_an_unseen_number_of_an_ordered_category_counts_as_the_nearest(rule):
    features = trained_on(pd.Categorical([5, 1, 2, -1]), monotonicity=rule, default_value=-1)
    asked, wanted = [0, 1, 2, 3, 4, 5, 99, -1, NAN], [0, 0, 1, 1, 2, 2, 2, NAN, NAN]
    np.testing.assert_array_equal(codes(features, asked), wanted)
    in_graph = Encoder(features, "float32").encode({"c": tf.constant(asked)})[:, 0]
    np.testing.assert_array_equal(in_graph, np.nan_to_num(wanted, nan=-1))


def test_a_default_among_codes_that_stand_for_text_is_a_gap_in_the_graph_too():
    features = trained_on(["x", "y"], num_buckets=3, vocabulary_list=["x", "y"], default_value=1)
    assert codes(features, [0, 1]).tolist() == [0, 2]
    in_graph = Encoder(features, "float32").encode({"c": tf.constant([0, 1])})
    assert in_graph[:, 0].numpy().tolist() == [0, -1]


def test_special_codes_stay_out_of_keypoints_and_orders():
    (number,) = trained_on([-9, -8.1, 1, 2, 3], default_value=[-9, -8.1], monotonicity=1)
    assert number.keypoints.tolist() == [1, 2, 3] and number.special_values == (-9, -8.1)
    assert codes([number], np.float32([-8.1, -9])).tolist() == [-8.1, -9]
    (level,) = trained_on(pd.Categorical([-9, 1, 2]), default_value=[-9, -8], monotonicity=1)
    assert level.vocabulary == (1, 2, -9, -8) and level.pairs == ((0, 1),)
    assert codes([level], [-8, 0, 7]).tolist() == [3, 0, 1]


def test_shares_average_a_curve_over_the_training_rows():
    x = np.random.default_rng(0).lognormal(size=5000)
    (feature,) = trained_on(x, pwl_calibration_input_keypoints="uniform")
    outputs = np.sqrt(feature.keypoints)
    mean = np.interp(x, feature.keypoints, outputs).mean()
    assert feature.shares @ outputs == pytest.approx(mean, rel=0.02)
    assert trained_on(["a"] * 9 + ["b", None])[0].shares.tolist() == [0.9, 0.1]


KINDS = [[1.0, 2.0, 3.0], WAITS, NOONS, NOONS.tz_localize(None)]


@pytest.mark.parametrize("trained", range(len(KINDS)))
def test_a_column_may_not_change_its_kind(trained):
    features = trained_on(KINDS[trained])
    assert np.isnan(codes(features, [None, NAN])).all()
    for later in KINDS[:trained] + KINDS[trained + 1 :]:
        with pytest.raises(ValueError, match=r"`c`.*as in training"):
            codes(features, later)


def test_a_batch_without_a_known_category_is_warned_about():
    features = categories(["own", "rent"])
    with pytest.warns(UserWarning, match=r"'c'.*'O'.*'own'"):
        codes(features, ["O", "R"] * 20)
    assert np.isnan(codes(features, ["O"] + [None] * 40)).all()


@pytest.mark.parametrize(
    "column",
    [
        pd.Series([[1], [2, 3]]),
        pd.Series([datetime.time(9), None]),
        pl.Series([[1], [2]]),
        pl.Series([datetime.time(9)]),
        pa.chunked_array([[{"a": 1}]]),
        np.array([1j]),
        [NOONS[0], datetime.datetime(2024, 1, 1)],
    ],
)
def test_what_is_no_plain_value_is_refused_by_name(column):
    with pytest.raises(ValueError, match="`odd`"):
        read({"odd": column})


def test_a_name_is_never_a_pattern():
    table = pl.DataFrame({"^a$": ["x", None] * 20, "*": [1, None] * 20})
    for form in (table, table.lazy()):
        assert [np.asarray(c)[:2].tolist() for c in read(form).values()] == [["x", None], [1, None]]


def test_arrow_keeps_the_periods_and_intervals_of_pandas():
    plain = {"bin": BINS, "month": PERIODS}
    frame = pd.DataFrame(
        plain | {f"{n}s": pd.Categorical(c, ordered=True) for n, c in plain.items()}
    )
    frame = frame.reindex(range(4))
    features = stored(resolve_configs(map(FeatureConfig, frame), table := pa.table(frame)))
    np.testing.assert_array_equal(encode(features, table), encode(features, frame))
    assert [f.kind for f in features] == ["text", "time"] * 2
    np.testing.assert_array_equal(encode(features, table)[:, 2], [0, 1, 2, NAN])


def test_masked_and_record_arrays():
    features = trained_on([1.0, 2.0])
    masked = np.ma.masked_equal([[1.0], [-1.0]], -1)
    np.testing.assert_array_equal(encode(features, masked), [[1], [NAN]])
    assert encode(features, np.rec.fromarrays([[5], [2]], names="b,c")).tolist() == [[2]]
