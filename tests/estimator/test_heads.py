import functools

import numpy as np
import pytest
import sklearn.metrics
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

from tf_energy import estimator
from tf_energy.estimator import metrics
from tf_energy.estimator.inputs import Examples


def metrics_of(head, logits, labels, weights=None, pieces=3):
    totals = {}
    for rows in np.array_split(np.arange(len(logits)), pieces):
        table = Examples(logits, labels, weights).take(rows)
        metrics.add(totals, head.totals(table.features, head.targets(table)))
    return head.metrics(totals)


@given(st.integers(0, 1000))
def test_binary_metrics_match_scikit_learn(seed):
    random = np.random.default_rng(seed)
    logits, weights = random.normal(size=(60, 1)).round(1), random.random(60)
    labels = np.arange(60) % 2
    got = metrics_of(estimator.BinaryClassHead(), logits, labels, weights)
    scores, flagged = special.expit(logits[:, 0]), logits[:, 0] > 0
    for name, oracle, given_ in [
        ("average_loss", sklearn.metrics.log_loss, scores),
        ("auc", sklearn.metrics.roc_auc_score, scores),
        ("auc_precision_recall", sklearn.metrics.average_precision_score, scores),
        ("accuracy", sklearn.metrics.accuracy_score, flagged),
        ("precision", sklearn.metrics.precision_score, flagged),
        ("recall", sklearn.metrics.recall_score, flagged),
    ]:
        assert got[name] == pytest.approx(oracle(labels, given_, sample_weight=weights)), name
    assert got["loss"] == pytest.approx(got["average_loss"] * weights.mean())


def test_the_area_under_the_curve_takes_bounded_memory(monkeypatch):
    monkeypatch.setattr(metrics, "MAX_SCORES", 512)
    random = np.random.default_rng(0)
    scores = random.normal(size=20_000)
    labels = (scores + random.normal(size=20_000) > 0).astype(float)
    totals = {}
    for rows in np.split(np.arange(20_000), 100):
        metrics.add(totals, {"ranking": metrics.ranking(scores[rows], labels[rows], np.ones(200))})
        assert sum(piece.shape[1] for piece in totals["ranking"]) <= 1024
    exact = sklearn.metrics.roc_auc_score(labels, scores)
    assert metrics.areas(totals["ranking"])[0] == pytest.approx(exact, abs=5e-3)


def test_multi_class_with_a_vocabulary():
    head = estimator.MultiClassHead(3, label_vocabulary=["a", "é", "c"])
    logits = np.random.default_rng(0).normal(size=(30, 3))
    ids = np.arange(30) % 3
    got = metrics_of(head, logits, np.array(["a", "é".encode(), "c"], object)[ids])
    expected = sklearn.metrics.log_loss(ids, special.softmax(logits, axis=1))
    assert got["average_loss"] == pytest.approx(expected)
    assert got["accuracy"] == pytest.approx((logits.argmax(1) == ids).mean())
    assert head.predictions(tf.constant([[0.0, 9, 0]]))["classes"].numpy() == [["é".encode()]]


@pytest.mark.parametrize(
    ("loss", "power"), [("absolute_error", None), ("poisson", 1), ("gamma", 2), ("tweedie", 1.3)]
)
def test_regression_losses_match_scikit_learn(loss, power):
    random = np.random.default_rng(0)
    logits, labels, weights = (
        random.normal(size=(30, 1)),
        random.gamma(2, size=30),
        random.random(30),
    )
    labels[:5] *= loss == "gamma"
    head = estimator.RegressionHead(loss=loss, power=1.3)
    got = metrics_of(head, logits, labels, weights)
    means = np.exp(logits) if power else logits
    oracle = sklearn.metrics.mean_absolute_error
    if power:
        oracle = functools.partial(sklearn.metrics.mean_tweedie_deviance, power=power)
    assert got["average_loss"] == pytest.approx(oracle(labels, means, sample_weight=weights))
    assert got["prediction/mean"] == pytest.approx(np.average(means[:, 0], weights=weights))
    np.testing.assert_allclose(head.predictions(tf.constant(logits))["predictions"], means)


def test_a_multi_head_weighs_its_heads():
    heads = [estimator.RegressionHead(2, name="size"), estimator.BinaryClassHead(name="kind")]
    labels = {"size": np.full((6, 2), [1.0, 3.0]), "kind": np.ones(6)}
    got = metrics_of(estimator.MultiHead(heads, [0.5, 2]), np.zeros((6, 3)), labels)
    assert got["average_loss/size"] == pytest.approx(5)
    assert got["average_loss"] == pytest.approx(0.5 * 5 + 2 * np.log(2))
    with pytest.raises(ValueError, match=r"`weights`.*'size', 'kind'.*'w'"):
        estimator.MultiHead(heads).targets(Examples(np.zeros((6, 3)), labels, {"w": np.ones(6)}))


@pytest.mark.parametrize(
    ("head", "labels", "weights", "message"),
    [
        (estimator.BinaryClassHead(), [0, 2], None, "between 0 and 1; got 2"),
        (estimator.BinaryClassHead(), [-1, 1], None, "between 0 and 1; got -1"),
        (estimator.BinaryClassHead(), ["no", "yes"], None, "label_vocabulary"),
        (estimator.BinaryClassHead(label_vocabulary=["no", "yes"]), ["no", "Yes"], None, "'Yes'"),
        (estimator.BinaryClassHead(), [[0, 1], [1, 0]], None, r"shape \(batch, 1\)"),
        (estimator.BinaryClassHead(), [0, 1], [1, -1], "`weights`.*at least 0"),
        (estimator.BinaryClassHead("w"), [0, 1], None, "`weight_column`"),
        (estimator.MultiClassHead(3), [0, 3], None, "from 0 to 2; got 3"),
        (estimator.MultiClassHead(3), [0, 0.5], None, "from 0 to 2; got 0.5"),
        (estimator.RegressionHead(), [0, np.nan], None, "finite"),
        (estimator.RegressionHead(loss="poisson"), [0, -1], None, "at least 0"),
        (estimator.RegressionHead(loss="gamma"), [0, 1], None, "positive"),
        (estimator.RegressionHead(2), [0, 1], None, r"shape \(batch, 2\)"),
        (estimator.RegressionHead(), None, None, "second in each"),
        (estimator.MultiHead([estimator.RegressionHead(name="a")]), [0, 1], None, "keys"),
    ],
)
def test_labels_that_do_not_fit_are_refused(head, labels, weights, message):
    with pytest.raises(ValueError, match=message):
        head.targets(estimator.Arrays(np.zeros(2), labels, weights).table)
