"""The default search on two real worker processes, against one process. Also their script."""

import json

import numpy as np

from tests.workers import launch
from tf_energy import lattice


def fit():
    x = np.random.default_rng(0).random((64, 2))
    model = lattice.LatticeRegressor([1, 0], max_steps=16, random_state=0)
    model.fit(x, x[:, 0] * x[:, 1])
    return {"certified": lattice.certify(model).ok, "predictions": model.predict(x).tolist()}


def test_two_workers_agree_with_each_other_and_with_one():
    with launch(__file__) as cluster:
        alone = fit()
        chief, other = cluster.results()
    assert chief == other and chief["certified"]
    assert np.std(alone["predictions"]) > 0.05
    np.testing.assert_allclose(chief["predictions"], alone["predictions"], atol=5e-3)


if __name__ == "__main__":
    print(json.dumps(fit()))
