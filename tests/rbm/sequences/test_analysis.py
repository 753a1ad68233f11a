import itertools

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import entropy, linregress

from tests.rbm import oracles
from tf_energy import rbm

CODES = np.array(list(itertools.product(range(3), repeat=3)))
EVERY_SEQUENCE = rbm.Alignment(CODES, "-AB")


@pytest.mark.parametrize("hidden", [rbm.dReLU, rbm.Potts], ids=oracles.name)
def test_mutation_scores_are_differences_of_log_probability(hidden):
    model = oracles.random_model(rbm.Potts, hidden, rbm.StandardizedRBM)
    log_weights = -oracles.free_energy(model, EVERY_SEQUENCE.one_hot()).reshape(3, 3, 3)
    expected = [
        [log_weights[:, b, c], log_weights[a, :, c], log_weights[a, b, :]] - log_weights[a, b, c]
        for a, b, c in CODES
    ]
    scores = rbm.mutation_scores(model, EVERY_SEQUENCE)
    np.testing.assert_allclose(scores, expected, atol=1e-6)
    assert not scores[EVERY_SEQUENCE.one_hot(bool)].any()


@pytest.mark.parametrize(("hidden", "size"), [(rbm.Gaussian, 1), (rbm.dReLU, 0.01)])
def test_effective_couplings_are_the_epistasis_of_the_model(eager, hidden, size):
    model = oracles.random_model(rbm.Potts, hidden, rbm.StandardizedRBM)
    model.w.assign(size * model.w)
    pair = -oracles.free_energy(model, EVERY_SEQUENCE.one_hot()).reshape(3, 3, 3).mean(1)
    expected = pair - pair.mean(0) - pair.mean(1, keepdims=True) + pair.mean()
    couplings = rbm.effective_couplings(model, EVERY_SEQUENCE, np.ones(27))
    np.testing.assert_allclose(couplings[0, :, 2], expected, atol=0.01 * abs(expected).max())
    assert not couplings[1, :, 1].any()


def test_contact_scores_follow_their_formula_in_any_gauge(eager):
    model = oracles.random_model(rbm.Potts, rbm.dReLU, sites=((4,), (2,)))
    alignment = rbm.Alignment(np.random.default_rng(0).integers(0, 3, (30, 4)), "A-B")
    weights = np.arange(1.0, 31)
    couplings = rbm.effective_couplings(model, alignment, weights)
    shares = np.sqrt(np.average(alignment.one_hot(), 0, weights) + 1e-3)
    shares /= shares.sum(1, keepdims=True)
    maps = np.sqrt(shares)[..., None] * (np.eye(3) - shares[:, None])
    raw = abs(np.einsum("iac,icjd,jbd->iajb", maps, couplings, maps)).sum((1, 3))
    np.testing.assert_allclose(rbm.contact_scores(model, alignment, weights, apc=False), raw)
    corrected = raw - np.outer(raw.sum(0) / 3, raw.sum(0) / 3) / (raw.sum() / 12)
    regauged = rbm.rescale_weights(rbm.zerosum(rbm.standardize(model, 0.2, 0.3, 2.0, 0.5)))
    scores = rbm.contact_scores(regauged, alignment, weights)
    np.testing.assert_allclose(scores, corrected * (1 - np.eye(4)))
    best = rbm.top_contacts(scores, min_separation=2)
    assert sorted(zip(best.i, best.j, strict=True)) == [(0, 2), (0, 3), (1, 3)]
    assert best.score.is_monotonic_decreasing


def test_statistics_match_weighted_covariances():
    real, other = (rbm.simulate_family(n, 8, 2, alphabet="rna", seed=0)[0] for n in (2500, 300))
    weights = np.random.default_rng(0).uniform(1, 2, 2500)
    comparison = rbm.compare_statistics(real, other.one_hot(), weights)
    site = np.arange(40) // 5
    pairs = [
        np.cov(each.one_hot().reshape(-1, 40).T, aweights=u, ddof=0)[site[:, None] < site]
        for each, u in ((real, weights), (other, None))
    ]
    singles = np.average(real.one_hot(), 0, weights).ravel(), other.one_hot().mean(0).ravel()
    for result, expected in ((comparison.two_site, pairs), (comparison.one_site, singles)):
        np.testing.assert_allclose([result.real, result.generated], expected, atol=1e-6)
        line = linregress(*expected)
        assert (result.correlation, result.slope) == pytest.approx((line.rvalue, line.slope), 1e-4)


def test_the_simulator_draws_from_the_law_that_it_reports():
    family = rbm.simulate_family(40_000, 7, 2, alphabet="AB", seed=1)
    _, first, counts = np.unique(family.alignment.codes, True, False, True, 0)
    expected = 40_000 * np.exp(family.log_probability[first])
    assert (abs(counts - expected) < 4.5 * np.sqrt(expected) + 2).all()
    assert family.contacts.shape == (2, 2) and (np.diff(family.contacts) >= 5).all()
    with pytest.raises(ValueError, match="`contacts`"):
        rbm.simulate_family(10, 7, 6)


def test_a_fitted_family_finds_the_planted_contacts_and_imitates_the_data():
    family = rbm.simulate_family(2000, 16, 6, alphabet="rna", seed=0)
    training, held_out = family.alignment[:1500], family.alignment[1500:]
    history = rbm.History({"held out": held_out})
    model = rbm.fit_family(training, 24, iters=810, history=history, seed=0)
    best = rbm.top_contacts(rbm.contact_scores(model, training), 6)
    assert sorted(best[["i", "j"]].to_numpy().tolist()) == family.contacts.tolist()

    curve = history.curves["held out"]
    assert curve.index[-1] == 810 and len(curve) == len(history.models) < 25
    assert curve.iloc[-1] > curve.iloc[0] + 0.05
    assert oracles.unchanged(history.models[-1], oracles.values(model))

    generated = rbm.sample_sequences(model, training, 2000, steps=50, seed=0)
    assert rbm.compare_statistics(held_out, generated).two_site.correlation > 0.6
    assert len(generated.unique()) > 1800


def test_an_unseen_letter_scores_higher_if_it_resembles_those_of_its_site():
    rng = np.random.default_rng(0)
    columns = [rng.choice(list(letters), 1500) for letters in ["A", "C"] + ["AG", "CU"] * 7]
    family = rbm.Alignment.from_sequences(map("".join, zip(*columns, strict=True)), "rna")
    weights = np.where(np.arange(1500) == 0, 1, 0.02)  # A shallow family.
    model = rbm.fit_family(family, 24, iters=810, sample_weight=weights, seed=0)
    (_, _, c, g, u), (_, a, _, g_for_c, u_for_c) = rbm.mutation_scores(model, family[0])[0, :2]
    assert g > max(c, u) + 0.5 and u_for_c > max(a, g_for_c) + 0.5


def test_a_model_that_does_not_suit_is_refused():
    binary, longer = rbm.BinaryRBM(3, 2), rbm.RBM(rbm.Potts(shape=(4, 3)), rbm.Binary(shape=(2,)))
    for function in (rbm.contact_scores, rbm.mutation_scores, rbm.sample_sequences):
        with pytest.raises(ValueError, match="Potts visible layer"):
            function(binary, EVERY_SEQUENCE)
        with pytest.raises(ValueError, match="4 sites over 3 letters"):
            function(longer, EVERY_SEQUENCE)
    with pytest.raises(ValueError, match="an Alignment"):
        rbm.fit_family("family.fasta")


@pytest.mark.parametrize("hidden", [rbm.dReLU, rbm.Binary], ids=oracles.name)
def test_a_temperature_raises_the_law_to_a_power(eager, hidden):
    model = oracles.random_model(rbm.Potts, hidden, rbm.StandardizedRBM)
    law = softmax(-oracles.free_energy(model, EVERY_SEQUENCE.one_hot()) / 0.6)
    samples = rbm.sample_sequences(model, EVERY_SEQUENCE, 8000, temperature=0.6, steps=40, seed=0)
    counts = np.bincount(samples.codes @ [9, 3, 1], minlength=27)
    assert (abs(counts - 8000 * law) < 4 * np.sqrt(8000 * law) + 2).all()


def test_importance_is_the_divergence_from_the_model_without_the_unit(eager):
    model = oracles.random_model(rbm.Potts, rbm.dReLU, rbm.StandardizedRBM, ((3,), (2,)))
    plain, states = rbm.unstandardize(model), EVERY_SEQUENCE.one_hot(float)
    law = softmax(-oracles.free_energy(model, states))
    w, mean = plain.w.numpy(), law @ plain.mean_h_from_v(states).numpy()
    held = rbm.RBM(rbm.Potts(plain.visible.theta + mean[0] * w[..., 0]), plain.hidden, w * [0, 1])
    expected = entropy(law, softmax(-oracles.free_energy(held, states)))
    assert rbm.unit_importance(model, EVERY_SEQUENCE, law)[0] == pytest.approx(expected, 1e-4)

    axes = rbm.plots.plot_unit_inputs(model, EVERY_SEQUENCE, [1], law).axes[0]
    heights = np.histogram(np.tensordot(states, w[..., 1]), 50, weights=law)[0]
    np.testing.assert_allclose([bar.get_height() for bar in axes.patches], heights, atol=1e-9)
