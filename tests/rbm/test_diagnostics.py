import numpy as np
import pytest
import tensorflow as tf

from tf_energy import rbm


def test_wrong_shares_of_modes_are_found_and_drawn():
    rng = np.random.default_rng(0)
    noise = rng.choice([-1, 1], (1000, 20), p=[0.02, 0.98])
    even, uneven = (rng.choice([-1, 1], (1000, 1), p=[p, 1 - p]) * noise for p in (0.5, 0.15))
    model = rbm.SpinRBM(np.zeros(20), np.zeros(1), np.full((20, 1), 1.95), dtype="float32")
    assert rbm.check_samples(model, even, steps=20, seed=0).passed
    check = rbm.check_samples(model, uneven, samples=even, seed=0)
    assert abs(check.misplaced - 0.35) < 0.06 and "do not match" in str(check)
    assert [len(axes.lines) for axes in rbm.plots.plot_samples(check).axes] == [2, 2]


def test_data_without_rows_is_refused_by_name():
    model, rows = rbm.BinaryRBM(3, 2), np.eye(3)
    for empty in (rows[:0], tf.data.Dataset.from_tensor_slices(rows[:0])):
        with pytest.raises(ValueError, match="History must be at least one row"):
            rbm.History({"held out": empty}).record(model, 1)
        with pytest.raises(ValueError, match="check_samples must be at least one row"):
            rbm.check_samples(model, empty, samples=rows)
