import threading

import pytest
from threadpoolctl import threadpool_limits

from tf_energy._threads import thread_map


@pytest.mark.parametrize("limit", [1, 2])
def test_work_keeps_its_order_and_uses_the_threads_that_blas_may(limit):
    all_running = threading.Barrier(limit, timeout=60)

    def work(item):
        all_running.wait()
        return item, threading.get_ident()

    with threadpool_limits(limit):
        items, threads = zip(*thread_map(work, range(6)), strict=True)
    assert items == tuple(range(6)) and len(set(threads)) == limit
