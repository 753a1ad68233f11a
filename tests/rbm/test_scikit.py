import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from sklearn.base import clone
from sklearn.neural_network import BernoulliRBM
from sklearn.utils.estimator_checks import check_estimator

from tf_energy import rbm

RNG = np.random.default_rng(0)
BITS = RNG.integers(0, 2, (3, 12))[RNG.integers(0, 3, 256)] ^ (RNG.uniform(size=(256, 12)) < 0.05)


def transformer(**options):
    return rbm.RBMTransformer(
        4, **{"learning_rate": 0.1, "n_iter": 30, "random_state": 0, **options}
    )


@pytest.fixture(scope="module")
def fitted():
    return transformer().fit(BITS)


def test_it_has_the_parameters_and_the_meaning_of_bernoulli_rbm(fitted):
    peer = BernoulliRBM(4, n_iter=30, random_state=0).fit(BITS)
    assert set(peer.get_params()) <= set(fitted.get_params())
    assert fitted.h_samples_.shape == peer.h_samples_.shape
    theirs = rbm.BinaryRBM(peer.intercept_visible_, peer.intercept_hidden_, peer.components_.T)
    ours = rbm.evidence(fitted.model_, BITS).log_likelihood
    assert ours > rbm.evidence(theirs, BITS).log_likelihood - 0.3
    for name in ("components_", "intercept_hidden_", "intercept_visible_"):
        setattr(peer, name, getattr(fitted, name))
    greys = 0.1 + 0.8 * BITS
    np.testing.assert_allclose(fitted.transform(greys), peer.transform(greys), atol=1e-5)
    many = np.tile(BITS, (32, 1))
    assert fitted.score_samples(many).mean() == pytest.approx(peer.score_samples(many).mean(), 0.15)
    first, second = fitted.gibbs(BITS), fitted.gibbs(BITS)
    assert np.isin(first, [0, 1]).all() and (first != second).any() and (first == BITS).mean() > 0.7


def test_sparse_rows_tables_and_grey_values(fitted):
    sparse = scipy.sparse.csr_array(BITS)
    np.testing.assert_array_equal(clone(fitted).fit_transform(sparse), fitted.transform(BITS))
    table = pd.DataFrame(0.1 + 0.8 * BITS).add_prefix("pixel")
    features = transformer().set_output(transform="pandas").fit_transform(table)
    assert list(features) == [f"rbmtransformer{unit}" for unit in range(4)]
    assert features.std().max() > 0.2


@pytest.mark.parametrize("table", [pl.DataFrame, pa.table], ids=["Polars", "Arrow"])
def test_a_table_gives_what_its_array_gives(fitted, table):
    types = [bool, "int8", "int64", "float32"] * 3
    columns = {f"pixel{i}": BITS[:, i].astype(kind) for i, kind in enumerate(types)}
    model = transformer().fit(table(columns))
    assert list(model.feature_names_in_) == list(columns)
    np.testing.assert_allclose(model.transform(table(columns)), fitted.transform(BITS), atol=1e-6)
    with pytest.raises(ValueError, match="same order"):
        model.transform(table(dict(reversed(columns.items()))))


def test_partial_fit_goes_on_also_after_pickling():
    online = transformer().partial_fit(BITS[:10])
    before = online.score_samples(BITS).mean()
    for _ in range(10):
        online.partial_fit(np.tile(BITS, (3, 1))).partial_fit(BITS[:20])
    again = pickle.loads(pickle.dumps(online))
    np.testing.assert_array_equal(again.transform(BITS), online.transform(BITS))
    assert again.partial_fit(BITS).score_samples(BITS).mean() > before + 2


def test_a_failed_fit_changes_nothing(fitted):
    before = fitted.transform(BITS)
    with pytest.raises(ValueError, match=r"in \[0, 1\].*255"):
        fitted.fit(255 * BITS[:, :5])
    np.testing.assert_array_equal(fitted.transform(BITS), before)
    with pytest.raises(ValueError, match="`hidden`"):
        transformer(hidden="sigmoid").fit(BITS)


def test_potts_units_take_codes_and_give_a_feature_for_each_colour(eager):
    codes = BITS[:, :6] + BITS[:, 6:]
    potts = transformer(visible=rbm.Potts, hidden="Potts", n_iter=0).fit(codes)
    np.testing.assert_allclose(potts.transform(codes).reshape(-1, 4, 3).sum(2), 1)
    assert potts.components_.shape == (12, 18) and potts.gibbs(codes).shape == codes.shape


def test_the_checks_of_scikit_learn(eager):
    # Each shape of data would compile a training loop, so these check all but the updates.
    estimator = rbm.RBMTransformer(2, visible="Gaussian", n_iter=0, random_state=0)
    zeros = "A weight of 0 is refused, in words of our own."
    names = [f"check_sample_weight_equivalence_on_{kind}_data" for kind in ("dense", "sparse")]
    failing = dict.fromkeys([*names, "check_all_zero_sample_weights_error"], zeros)
    results = check_estimator(estimator, expected_failed_checks=failing, on_skip=None, on_fail=None)
    assert len(results) > 40
    assert {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"} == {}
