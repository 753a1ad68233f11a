"""Whether generated sequences have the one- and two-site statistics of real ones."""

from __future__ import annotations

import dataclasses
import math

import numpy as np
from numpy.typing import ArrayLike

from tf_energy._checks import invalid
from tf_energy.rbm.sequences.alignment import (
    Alignment,
    check_alignment,
    recoded_like,
    sequence_weights,
)

MAX_ENTRIES = 25_000
"""The most sites times letters for which a table of all pairs is made. It then takes 2.5 GB."""

_ROWS = 2048


@dataclasses.dataclass(frozen=True)
class Agreement:
    """One statistic, measured on real and on generated sequences.

    Attributes:
        real: Its entries for the real sequences, as a vector.
        generated: The same entries for the generated ones.
        correlation: Pearson's r between the two, or NaN if either is constant.
        slope: That of the least-squares line of `generated` on `real`.
    """

    real: np.ndarray = dataclasses.field(repr=False)
    generated: np.ndarray = dataclasses.field(repr=False)
    correlation: float
    slope: float


@dataclasses.dataclass(frozen=True)
class Comparison:
    """What `compare_statistics` returns.

    Attributes:
        one_site: The frequencies `f_i(a)`.
        two_site: The connected correlations `f_ij(a, b) - f_i(a) f_j(b)` for `i < j`, which are
            zero for independent sites.
    """

    one_site: Agreement
    two_site: Agreement

    def __str__(self) -> str:
        rows = {"Frequencies": self.one_site, "Connected pair correlations": self.two_site}
        return "\n".join(
            f"{name}: r = {each.correlation:.3f}, slope {each.slope:.2f}"
            for name, each in rows.items()
        )


def compare_statistics(
    real: Alignment,
    generated: Alignment | ArrayLike,
    sample_weight: ArrayLike | None = None,
    generated_weight: ArrayLike | None = None,
) -> Comparison:
    """Compares the frequencies and the connected pair correlations of two sets of sequences.

    >>> from tf_energy import rbm
    >>> real = rbm.Alignment.from_sequences(["GC", "AU"])
    >>> unpaired = rbm.Alignment.from_sequences(["GU", "AC"])
    >>> print(rbm.compare_statistics(real, unpaired, sample_weight=[1, 1]))
    Frequencies: r = 1.000, slope 1.00
    Connected pair correlations: r = -1.000, slope -1.00

    Args:
        real: The family.
        generated: An alignment with the same sites and letters, or one-hot samples `(m, L, q)`.
        sample_weight: Weights of the real sequences; by default `real.weights()`.
        generated_weight: Weights of the others; by default equal, as befits samples.

    Returns:
        The agreement in both statistics. Print it, or pass it to `plots.plot_statistics`.
    """
    owner = "compare_statistics"
    check_alignment(real, "real", owner)
    if not isinstance(generated, Alignment):
        generated = Alignment(generated, real.alphabet)
    generated = recoded_like(real, generated, "generated", owner)
    check_pair_table("real", owner, real.length * len(real.alphabet))
    if generated_weight is None:
        generated_weight = np.ones(len(generated))
    ours = _statistics(real, sequence_weights(real, sample_weight, owner))
    theirs = _statistics(generated, sequence_weights(generated, generated_weight, owner))
    return Comparison(*map(_agreement, ours, theirs))


def check_pair_table(argument: str, owner: str, entries: int) -> None:
    """Refuses to pair more than `MAX_ENTRIES` entries with each other."""
    if entries > MAX_ENTRIES:
        allowed = f"of at most {MAX_ENTRIES:,} sites times letters, so that all pairs fit in memory"
        raise invalid(argument, owner, allowed, entries)


def _statistics(alignment: Alignment, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    frequencies, colors = alignment.frequencies(weights).ravel(), len(alignment.alphabet)
    roots = np.sqrt(weights / weights.sum()).astype(np.float32)
    covariance = np.zeros((frequencies.size, frequencies.size), np.float32)
    for first in range(0, len(alignment), _ROWS):
        rows = alignment[first : first + _ROWS].one_hot().reshape(-1, frequencies.size)
        rows -= frequencies
        rows *= roots[first : first + _ROWS, None]
        covariance += rows.T @ rows
    ends = range(colors, frequencies.size + 1, colors)
    return frequencies, np.concatenate([covariance[i - colors : i, i:].ravel() for i in ends])


def _agreement(real: np.ndarray, generated: np.ndarray) -> Agreement:
    x, y = (each - each.mean() if each.size else each for each in (real, generated))
    xx, xy, yy = (
        float(np.einsum("i,i", a, b, dtype=np.float64)) for a, b in ((x, x), (x, y), (y, y))
    )
    correlation = xy / math.sqrt(xx * yy) if xx and yy else math.nan
    return Agreement(real, generated, correlation, xy / xx if xx else math.nan)
