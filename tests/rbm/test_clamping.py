import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import chisquare

from tests.rbm import oracles
from tf_energy import rbm


@pytest.mark.parametrize(
    ("hidden", "sites", "held"),
    [
        (rbm.Spin, [1], {}),
        (rbm.Spin, [], {0: -1}),
        (rbm.Spin, np.array([False, True, False]), {1: 1}),
        (rbm.Potts, [1], {1: 2}),
    ],
)
def test_clamped_chains_reach_the_conditional_law(hidden, sites, held):
    model = oracles.random_model(rbm.Potts, hidden, rbm.StandardizedRBM)
    v, h = oracles.grid(model.visible)[0], oracles.grid(model.hidden)[0]
    start = v[5]
    v = v[(v[:, sites] == start[sites]).all((1, 2))]
    for unit, value in held.items():
        h = h[(h.argmax(-1) if hidden is rbm.Potts else h)[:, unit] == value]
    law = softmax(-oracles.energy_table(model, v, h)).sum(1)
    starts = np.tile(start, (8192, 1, 1))
    samples = rbm.sample_clamped(model, starts, sites=sites, hidden=held, steps=20, seed=0)
    assert chisquare(oracles.frequencies(samples, v), 8192 * law).pvalue > 1e-3


@pytest.mark.parametrize(
    "options",
    [{"sites": [3]}, {"sites": [0.5]}, {"hidden": {2: 1}}, {"hidden": {0: 0.5}}, {"hidden": [1]}],
)
def test_bad_clamps_are_named(options):
    with pytest.raises(ValueError, match=f"`{next(iter(options))}`"):
        rbm.sample_clamped(rbm.BinaryRBM(3, 2), np.zeros(3), **options)
