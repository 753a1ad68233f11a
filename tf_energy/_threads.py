"""Threads for work in NumPy. `OMP_NUM_THREADS` and `threadpoolctl` limit them, as they do BLAS."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from threadpoolctl import ThreadpoolController

Item = TypeVar("Item")
Result = TypeVar("Result")

# More would only wait for the interpreter's lock.
_MOST_THREADS = 4


@functools.cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def one_blas_thread() -> contextlib.AbstractContextManager[object]:
    """NumPy and SciPy each bring a BLAS, and the idle threads of one slow the other down."""
    return _blas().limit(limits=1)


def thread_map(
    function: Callable[[Item], Result], items: Sequence[Item], most: int = _MOST_THREADS
) -> list[Result]:
    """Returns the function's result for each item, computed on as many threads as BLAS may use."""
    allowed = (library.num_threads for library in _blas().lib_controllers) if items[1:] else ()
    threads = min(len(items), most, min(allowed, default=1))
    if threads < 2:
        return [function(item) for item in items]
    with one_blas_thread(), ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, items))
