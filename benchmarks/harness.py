"""Timing, isolation and reporting for all benchmarks. Imports no TensorFlow."""

import dataclasses
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor

Figures = dict[str, float]


@dataclasses.dataclass(frozen=True)
class Metric:
    """A figure of which less is better."""

    name: str
    unit: str  # "s" or "ms" for seconds, "GB" for bytes.


_PER_UNIT = {"s": 1.0, "ms": 1e-3, "GB": 1e9}


def seconds(function: Callable[[], object]) -> float:
    """Times one call."""
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def median_seconds(function: Callable[[], object], budget: float = 1.0) -> float:
    """Times calls after a first, untimed one: at least three, and for `budget` seconds."""
    function()
    times: list[float] = []
    deadline = time.perf_counter() + budget
    while len(times) < 3 or time.perf_counter() < deadline:
        times.append(seconds(function))
    return statistics.median(times)


def peak_bytes() -> int:
    """The most memory that this process has held so far."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def in_fresh_process(measure: Callable[..., Figures], *args: object) -> Figures:
    """Runs `measure(*args)` in a new interpreter, so start-up and peak memory are its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, *args).result()


def report(
    title: str, metrics: Sequence[Metric], ours: Figures, peers: Mapping[str, Figures]
) -> None:
    """Prints a Markdown table. Each ratio is against the peer that is best on that row."""
    rows = [["", *peers, "tf_energy", "ratio"]]
    for metric in metrics:
        theirs = [figures.get(metric.name) for figures in peers.values()]
        best = min(filter(None, theirs), default=None)
        own = ours.get(metric.name)
        ratio = best / own if best and own else None
        values = [
            f"{value / _PER_UNIT[metric.unit]:.4g} {metric.unit}" if value else ""
            for value in (*theirs, own)
        ]
        rows.append([metric.name, *values, f"{ratio:.1f}x" if ratio else ""])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    print(f"\n{title}\n")
    for row in rows:
        print("|", " | ".join(map(str.ljust, row, widths)), "|", flush=True)
