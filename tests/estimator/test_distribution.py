from pathlib import Path

from tests.workers import launch
from tf_energy._runtime.distribution import Distribution


def test_a_plain_process_is_its_own_chief():
    here = Distribution.resolve()
    assert (here.is_chief, here.workers, here.replicas) == (True, 1, 1)
    assert here.gather(3) == [here.on_chief(lambda: 3)] == [3]


def test_two_workers_from_tf_config_agree():
    with launch(Path(__file__).with_name("agreeing_worker.py")) as cluster:
        results = cluster.results()
    assert [result["place"] for result in results] == [[0, 2, True], [1, 2, False]]
    for result in results:
        assert result["gathered"] == [["", [0]], ["é" * 999, [0, 1]]]
        assert (result["chief's"], result["variable"]) == (7, 5.0)
        assert "division by zero" in result["failure"]
