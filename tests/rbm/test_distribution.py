import pytest
from numpy.testing import assert_allclose

from tests.rbm import distributed_run
from tests.workers import launch


@pytest.fixture(scope="module")
def alone():
    return distributed_run.train(distributed_run.new_model())


def test_two_replicas_match_one_wherever_the_scope_is_entered(alone):
    with launch(distributed_run.__file__, "mirrored", workers=1) as cluster:
        (report,) = cluster.results()
    assert_allclose(report["results"], [alone] * 3, atol=1e-9)
    assert "multiple of the 2 replicas" in report["error"]


def test_two_workers_match_one_and_resume_after_one_is_killed(alone, tmp_path):
    checkpoint = tmp_path / "run.h5"
    with launch(distributed_run.__file__, "workers", checkpoint, "kill") as cluster:
        assert cluster.first_exit() == -9, cluster.output(0, "err")
    with launch(distributed_run.__file__, "workers", checkpoint) as cluster:
        chief, other = cluster.results()
    assert chief == other and chief["updates"] == list(range(11, 21))
    assert_allclose(chief["result"], alone, atol=1e-9)
    assert list(tmp_path.iterdir()) == [checkpoint]
