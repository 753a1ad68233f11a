import numpy as np
import pytest
from scipy.stats import chisquare

from tests.rbm import oracles
from tf_energy import rbm


def magnet(coupling=1.0):
    """Two modes, all up and all down, which the field weighs as e^0.6 to e^-0.6."""
    return rbm.SpinRBM(np.full(30, 0.02), np.zeros(4), np.full((30, 4), coupling), dtype="float32")


UP = 1 / (1 + np.exp(-1.2))


def share_up(samples):
    return np.mean(np.sum(samples, -1) > 0)


def test_tempering_recovers_the_weights_of_modes_where_gibbs_is_stuck():
    assert share_up(magnet().sample_v_from_v(-np.ones((16, 30)), 2000, seed=0)) == 0
    result = rbm.parallel_tempering(magnet(), 2000, rungs=12, seed=0)
    assert result.samples.shape == (2000, 16, 30)
    assert share_up(result.samples) == pytest.approx(UP, abs=0.03)
    assert result.round_trips.min() > 10
    assert np.ptp(result.swap_rates) < 0.15 and result.positions[6] < 0.3


def test_checkpoints_may_be_files_and_the_last_is_sampled(tmp_path):
    # The earlier ones prefer the other mode.
    earlier = [rbm.center(magnet(coupling), 0.1, 0.2) for coupling in (0.1, 0.3)]
    for model in earlier:
        model.visible.theta.assign_sub(np.full(30, 0.04, "float32"))
    rbm.save(magnet(), tmp_path / "last.h5")
    runs = [
        rbm.trajectory_tempering([*earlier, tmp_path / "last.h5"], 2000, rungs=12, seed=0)
        for _ in range(2)
    ]
    assert share_up(runs[0].samples) == pytest.approx(UP, abs=0.04)
    np.testing.assert_array_equal(runs[0].samples, runs[1].samples)


def test_draws_have_the_exact_law_with_potts_and_continuous_units():
    model, other = (
        oracles.random_model(rbm.Potts, rbm.dReLU, rbm.StandardizedRBM, seed=seed)
        for seed in (0, 1)
    )
    states, law, _ = oracles.visible_law(model)
    result = rbm.trajectory_tempering([other, model], 300, steps=11, warmup=30, rungs=3, seed=0)
    counts = oracles.frequencies(np.reshape(result.samples, (-1, 3, 3)), states)
    assert chisquare(counts, 4800 * law).pvalue > 1e-3


def test_a_ladder_that_nothing_climbs_is_reported(caplog):
    rbm.parallel_tempering(magnet(300.0), 300, warmup=0, rungs=12, seed=0)
    assert "round trip" in caplog.text


def test_bad_checkpoints_are_refused():
    for checkpoints in ([], magnet(), "run.h5"):
        with pytest.raises(ValueError, match="`checkpoints`"):
            rbm.trajectory_tempering(checkpoints)
    with pytest.raises(ValueError, match=r"`checkpoints`.*with the layers of"):
        rbm.trajectory_tempering([rbm.SpinRBM(30, 5), magnet()])
