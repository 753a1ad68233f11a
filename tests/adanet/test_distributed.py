import signal

import numpy as np
import pytest

from tests.adanet import distributed_jobs
from tests.estimator.problems import classification
from tests.workers import launch


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    return distributed_jobs.run(folder) | {"version": folder / "export" / "1"}


def assert_matches(result, alone):
    for exact in ("winners", "keypoints", "export"):
        assert result[exact] == alone[exact]
    for close in ("weights", "metrics"):
        np.testing.assert_allclose(result[close], alone[close], atol=1e-5)
    assert result["monotone"]


def test_two_replicas_match_one(alone, tmp_path):
    with launch(distributed_jobs.__file__, tmp_path, "mirrored", workers=1) as process:
        assert_matches(process.results()[0], alone)


def test_two_workers_match_one_after_a_kill_and_a_restart(alone, tmp_path, served):
    with launch(distributed_jobs.__file__, tmp_path, "kill") as cluster:
        assert cluster.first_exit() == -signal.SIGKILL, cluster.output(1, "err")
    with launch(distributed_jobs.__file__, tmp_path, "finish") as cluster:
        chief, other = cluster.results()
    assert chief == other
    assert chief["resumed at"] == 10
    assert_matches(chief, alone)
    assert [path.name for path in tmp_path.iterdir()] == ["0"]
    features = classification(5)[0]
    exports = [served.predict(v, features) for v in (tmp_path / "0/export/1", alone["version"])]
    np.testing.assert_allclose(exports[0]["logits"], exports[1]["logits"], atol=1e-5)
