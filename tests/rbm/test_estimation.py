import numpy as np
import pytest

from tests.rbm import oracles
from tf_energy import rbm


@pytest.fixture(scope="module")
def small():
    model = oracles.random_model(rbm.Potts, rbm.dReLU, rbm.StandardizedRBM)
    return model, oracles.exact_samples(model, 128), oracles.visible_law(model)[2]


def test_a_cheap_model_is_summed_exactly(small):
    model, data, log_z = small
    result = rbm.evidence(model, data.argmax(-1))
    expected = -oracles.free_energy(model, data) - log_z
    assert result.exact and result.reliable and "exact" in str(result)
    assert result.interval == pytest.approx((log_z, log_z))
    np.testing.assert_allclose(result.log_likelihoods, expected, atol=1e-6)
    assert result.sampling_error == pytest.approx(expected.std(ddof=1) / np.sqrt(128))
    weights = np.arange(1, 129)
    weighted = rbm.evidence(model, data, weights).log_likelihood
    assert weighted == pytest.approx(np.average(expected, weights=weights))


def test_the_interval_covers_the_truth_and_the_standard_errors_are_right(small):
    model, data, log_z = small
    results = [rbm.evidence(model, data, method="ais", nbetas=8, seed=seed) for seed in range(60)]
    assert np.mean([low < log_z < high for low, high in (r.interval for r in results)]) > 0.94
    assert np.mean([result.reliable for result in results]) > 0.9
    for direction in ("forward", "reverse"):
        estimates = np.array([getattr(result, direction)[:2] for result in results])
        assert 0.75 < np.sqrt(np.mean(((estimates[:, 0] - log_z) / estimates[:, 1]) ** 2)) < 1.3


def test_a_mode_that_forward_annealing_misses_is_stated_plainly():
    # Nearly all the weight is on all ones, which independent units near zero never find.
    model = rbm.BinaryRBM(np.full(40, -4.0), [-200.0], np.full((40, 1), 9.5))
    result = rbm.evidence(model, np.ones((5, 40)), method="ais", nbetas=50, seed=0)
    truth = float(model.log_partition())
    assert result.forward.well_sampled and result.forward.log_partition < truth - 10
    assert not result.reliable and result.interval[0] < truth < result.interval[1]
    assert "disagree" in str(result) and "Do not trust" in str(result)
    few = rbm.evidence(model, np.zeros((5, 40)), method="ais", nbetas=50, chains=8, seed=0)
    assert not few.reliable and "Too few chains" in str(few)


def test_data_outside_the_domain_is_refused():
    with pytest.raises(ValueError, match="`data` of evidence must be 0 or 1"):
        rbm.evidence(rbm.BinaryRBM(3, 2), np.full((4, 3), 255))
