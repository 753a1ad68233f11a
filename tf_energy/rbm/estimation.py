"""`log Z` and the held-out likelihood in one call, with error bars and a verdict."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike
from scipy.special import logsumexp, softmax

from tf_energy._checks import check_choice, check_integer
from tf_energy.rbm import annealing, likelihood
from tf_energy.rbm.data import Data, Source
from tf_energy.rbm.initialization import independent_units
from tf_energy.rbm.model import RBM, check_model
from tf_energy.rbm.streams import Seed, Streams

_CHEAP_STATES = 2**20  # About the work of the shortest annealing.
_TEMPERATURES = (1000, 4000, 16_000)
_Z_95 = 1.96
_DISAGREEMENT = 2.5  # Standard errors.
_MIN_EFFECTIVE_SHARE = 0.25
_MIN_EFFECTIVE_CHAINS = 16


class Estimate(NamedTuple):
    """`log Z` from one direction of annealing.

    Attributes:
        log_partition: The pooled estimate.
        standard_error: Its standard error, by the delta method.
        effective_sample_size: How many chains of equal weight the weighted ones are worth.
        chains: How many were run.
    """

    log_partition: float
    standard_error: float
    effective_sample_size: float
    chains: int

    @property
    def well_sampled(self) -> bool:
        """Whether the weight is spread over enough chains for the standard error to hold."""
        needed = max(_MIN_EFFECTIVE_SHARE * self.chains, _MIN_EFFECTIVE_CHAINS)
        return self.effective_sample_size >= needed


@dataclasses.dataclass(frozen=True)
class Evidence:
    """What `evidence` returns. Print it for a summary in words.

    Attributes:
        log_partition: `log Z`: exact, or else the forward estimate.
        log_likelihood: The weighted mean of `log p(v)` over the data.
        log_likelihoods: `log p(v)` of each row, `(n,)`.
        sampling_error: The standard error of that mean that is due to the choice of rows.
        forward: The estimate from independent units to the model, or None if exact.
        reverse: That from the model back, or None if exact.
        nbetas: The temperatures in each direction, or None if exact.
    """

    log_partition: float
    log_likelihood: float
    log_likelihoods: np.ndarray = dataclasses.field(repr=False)
    sampling_error: float
    forward: Estimate | None = None
    reverse: Estimate | None = None
    nbetas: int | None = None

    @property
    def exact(self) -> bool:
        """Whether `log Z` is exact."""
        return self.forward is None

    @property
    def standard_error(self) -> float:
        """That of `log Z`, which every log-likelihood shares."""
        return self.forward.standard_error if self.forward else 0.0

    @property
    def reliable(self) -> bool:
        """Whether `log Z` is exact, or both directions are well sampled and agree."""
        return not (self.forward and self.reverse and _doubt(self.forward, self.reverse))

    @property
    def interval(self) -> tuple[float, float]:
        """The range of `log Z` that spans the 95% intervals of both directions.

        A missed mode lowers the forward estimate and raises the reverse one, so this holds even
        where the gap is too small to count as a disagreement.
        """
        ends = [
            each.log_partition + side * _Z_95 * each.standard_error
            for each in filter(None, (self.forward, self.reverse))
            for side in (-1, 1)
        ]
        return min(ends, default=self.log_partition), max(ends, default=self.log_partition)

    def __str__(self) -> str:
        fit = f"Mean log-likelihood of {len(self.log_likelihoods):,} rows: "
        fit += f"{self.log_likelihood:.3f} ± {self.sampling_error:.3f} (choice of rows)"
        if not (self.forward and self.reverse):
            return f"{fit}\nlog Z = {self.log_partition:.4f}, exact."
        lines = [f"{fit} ± {self.standard_error:.3f} (log Z)"]
        for name, each in (("forward", self.forward), ("reverse", self.reverse)):
            lines.append(
                f"log Z = {each.log_partition:.3f} ± {each.standard_error:.3f} by {name} AIS "
                f"({each.effective_sample_size:.0f} effective of {each.chains} chains)"
            )
        if doubt := _doubt(self.forward, self.reverse):
            low, high = (self.log_likelihood + self.log_partition - z for z in self.interval[::-1])
            lines.append(
                f"{doubt} Do not trust this likelihood: it may be anywhere from {low:.2f} to "
                f"{high:.2f}, or beyond. Raise `nbetas` above {self.nbetas:,}, or raise `chains`."
            )
        else:
            low, high = self.interval
            lines.append(f"The two agree: log Z is between {low:.3f} and {high:.3f}.")
        return "\n".join(lines)


def evidence(
    model: RBM,
    data: Source,
    sample_weight: ArrayLike | None = None,
    *,
    method: str = "auto",
    nbetas: int | None = None,
    chains: int = 128,
    seed: Seed = None,
    progress: bool = True,
) -> Evidence:
    """Computes or estimates `log Z` and the log-likelihood of `data`, with error bars.

    The estimate is forward AIS, from independent units that are fitted to the data. Reverse AIS
    checks it. Its chains start from the data, so they find modes that the forward ones miss.

    Args:
        model: The model.
        data: Held-out rows, in the forms that `pcd` takes.
        sample_weight: For an array, `(n,)` finite and positive weights.
        method: "exact", "ais", or "auto": exact if that sums at most 2^20 terms.
        nbetas: The temperatures in each direction. By default 1,000, then 4,000 and 16,000 for as
            long as the result is not reliable.
        chains: The chains in each direction.
        seed: The same seed gives the same result.
        progress: Whether a long run shows progress bars.

    Returns:
        The likelihood of each row and their mean, `log Z`, and whether to trust it.

    Example:
        >>> from tf_energy import rbm
        >>> print(rbm.evidence(rbm.BinaryRBM(3, 2), [[1, 1, 0], [0, 0, 1]]))
        Mean log-likelihood of 2 rows: -2.079 ± 0.000 (choice of rows)
        log Z = 3.4657, exact.
    """
    check_model(model, "evidence")
    check_choice("method", "evidence", method, ("auto", "exact", "ais"))
    chains = check_integer("chains", "evidence", chains, 2)
    schedule = _TEMPERATURES if nbetas is None else [check_integer("nbetas", "evidence", nbetas, 2)]
    model.check_parameters()
    rows = Data(model.visible, data, sample_weight, "evidence")
    count = rows.summary.rows

    annealed: tuple[Estimate, Estimate, int] | tuple[()] = ()
    if method == "exact" or (method == "auto" and likelihood.exact_terms(model) <= _CHEAP_STATES):
        log_z = float(model.log_partition())
    else:
        annealed = _anneal(model, rows, schedule, chains, Streams.from_seed(seed), progress)
        log_z = annealed[0].log_partition

    scored = [(model.free_energy(v), weights) for v, weights in rows.states()]
    energies, weights = (np.concatenate(each, dtype=float) for each in zip(*scored, strict=True))
    shares = weights / weights.sum()
    mean = float(shares @ energies)
    spread = float(np.linalg.norm(shares * (energies - mean)))
    error = spread * math.sqrt(count / (count - 1)) if count > 1 else math.nan
    return Evidence(log_z, -mean - log_z, -energies - log_z, error, *annealed)


def _anneal(
    model: RBM, rows: Data, schedule: Sequence[int], chains: int, streams: Streams, progress: bool
) -> tuple[Estimate, Estimate, int]:
    v = rows.draw(chains, streams.fold(0))
    init = independent_units(rows)
    for nbetas in schedule:
        seeds = streams.fold(nbetas)
        v = model.sample_v_from_v(v, nbetas // 2, seeds.fold(0))
        lows = annealing.aise(
            model, nbetas=nbetas, nsamples=chains, init=init, seed=seeds.fold(1), progress=progress
        )
        highs = annealing.raise_(
            model, v, nbetas=nbetas, init=init, seed=seeds.fold(2), progress=progress
        )
        forward, reverse = _pooled(lows, 1), _pooled(highs, -1)
        if not _doubt(forward, reverse):
            break
    return forward, reverse, nbetas


def _pooled(estimates: tf.Tensor, sign: int) -> Estimate:
    """Forward chains are unbiased for `Z`, and reverse ones, of `sign` -1, for `1 / Z`."""
    logs, count = sign * np.asarray(estimates, float), len(estimates)
    if not np.isfinite(logs).all():
        return Estimate(math.nan, math.nan, 0.0, count)
    effective = float(1 / np.sum(softmax(logs) ** 2))
    noise = math.sqrt(max(count / effective - 1, 0) / (count - 1))
    log_z = sign * float(logsumexp(logs, b=1 / count))
    rounding = 4 * float(np.finfo(estimates.dtype.as_numpy_dtype).eps) * abs(log_z)
    return Estimate(log_z, math.hypot(noise, rounding), effective, count)


def _doubt(forward: Estimate, reverse: Estimate) -> str | None:
    """Says why the estimates cannot be relied on, if they cannot."""
    gap = abs(reverse.log_partition - forward.log_partition)
    if math.isnan(gap):
        return "Annealing overflowed, so the model may have no finite Z."
    if gap > _DISAGREEMENT * math.hypot(forward.standard_error, reverse.standard_error):
        return f"Forward and reverse AIS disagree by {gap:.3g} nats: the chains have not mixed."
    if not (forward.well_sampled and reverse.well_sampled):
        return "Too few chains carry the weight for the error bars to hold."
    return None
