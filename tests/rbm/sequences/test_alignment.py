import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from tf_energy import rbm


def relatives(count, length, colors, seed=0):
    """Copies of a few ancestors, some exact and some far gone."""
    rng = np.random.default_rng(seed)
    codes = rng.integers(0, colors, (5, length))[rng.integers(0, 5, count)]
    mutated = rng.uniform(size=codes.shape) < rng.uniform(-0.05, 0.4, (count, 1))
    return np.where(mutated, rng.integers(0, colors, codes.shape), codes)


def matches(a, b):
    return np.rint((1 - cdist(a, b, "hamming")) * a.shape[1])


@given(length=st.integers(1, 64), percent=st.integers(0, 100))
def test_weights_count_neighbours(length, percent):
    codes = relatives(40, length, 21, percent)
    expected = 1 / (100 * matches(codes, codes) >= percent * length).sum(1)
    np.testing.assert_array_equal(rbm.Alignment(codes, "protein").weights(percent / 100), expected)


def test_weights_and_identities_across_blocks_and_words():
    codes, others = relatives(2500, 130, 5), np.zeros((1, 130), int)
    alignment = rbm.Alignment(codes, "rna")
    np.testing.assert_array_equal(alignment.weights(), 1 / (matches(codes, codes) >= 104).sum(1))
    nearest = matches(codes[:1100], codes[1100:]).max(1) / 130
    np.testing.assert_allclose(alignment[:1100].nearest_identity(alignment[1100:]), nearest)
    gaps = rbm.Alignment(others, "rna").nearest_identity(alignment)
    assert gaps == matches(others, codes).max() / 130


def test_very_long_sequences():
    codes = relatives(20, 1100, 5)
    expected = 1 / (matches(codes, codes) >= 880).sum(1)
    np.testing.assert_array_equal(rbm.Alignment(codes, "dna").weights(), expected)


def test_views_of_an_alignment():
    alignment = rbm.Alignment.from_sequences(["AC-", "ACG", "AC-", "UUG"], names=list("wxyz"))
    assert alignment.one_hot().shape == (4, 3, 5)
    assert rbm.Alignment(alignment.one_hot(), "rna").sequences() == alignment.sequences()
    assert alignment.unique().names == ["w", "x", "z"]
    assert alignment[[3, 0], [0, 2]].sequences() == ["UG", "A-"]
    assert alignment[-1].names == ["z"]
    np.testing.assert_allclose(alignment.frequencies()[0], [0, 2 / 3, 0, 0, 1 / 3])
    np.testing.assert_allclose(alignment.frequencies(np.ones(4), 5)[0] * 9, [1, 4, 1, 1, 2])
    training, held_out = alignment.split(0.3, seed=0)
    assert (len(held_out), sorted(training.names + held_out.names)) == (1, ["w", "x", "z"])


@pytest.mark.parametrize(
    ("call", "argument"),
    [
        (lambda a: a.weights(80), "identity"),
        (lambda a: a.split(0.01), "held_out"),
        (lambda a: a.nearest_identity(a[:, :1]), "other"),
        (lambda a: a.frequencies([1, 0]), "sample_weight"),
        (lambda a: rbm.Alignment([[0, 5]], "rna"), "codes"),
        (lambda a: rbm.Alignment(a.one_hot() / 2, "rna"), "codes"),
        (lambda a: rbm.Alignment(a.codes, "rna", ["one"]), "names"),
        (lambda a: rbm.Alignment.from_sequences([]), "sequences"),
    ],
)
def test_bad_arguments_are_named(call, argument):
    with pytest.raises(ValueError, match=f"`{argument}`"):
        call(rbm.Alignment.from_sequences(["ACU", "AGU"]))
