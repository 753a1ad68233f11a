"""Judging training: learning curves, and whether samples fall where the data does."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import numpy as np
import pandas as pd
import tensorflow as tf
from numpy.typing import ArrayLike
from scipy.cluster.vq import kmeans, vq
from scipy.linalg import svd

from tf_energy._checks import check_integer, check_number, invalid
from tf_energy.rbm.data import Data, Source, unpack
from tf_energy.rbm.initialization import independent_units
from tf_energy.rbm.layers import Discrete
from tf_energy.rbm.model import RBM, check_model
from tf_energy.rbm.sampling import draw_independent
from tf_energy.rbm.streams import Seed, Streams

_SCORED_ROWS = 2048
_ROWS, _COMPONENTS, _CLUSTERS = 2000, 8, 10
_TOLERANCE = 0.1  # The share of samples that may be misplaced, beyond what chance explains.


class History:
    """A `pcd` callback that keeps copies of the model, and scores them on some data.

    A model changes fastest at first, so the copies are spaced geometrically.

    Args:
        data: Sets of rows by name, such as `{"training": x, "held out": y}`, in the forms that
            `pcd` takes. 2,048 evenly spaced rows of each are scored.
        growth: A call is skipped unless the updates have grown by this factor since the last
            one that was kept. With 1, all are kept.

    Attributes:
        models: The copies, oldest first.
        metric: What `curves` holds: the log pseudolikelihood of a site, at the same random site of
            each row every time, or for continuous units the reconstruction error.

    Example:
        >>> from tf_energy import rbm
        >>> history = rbm.History({"held out": [[1, 1, 0], [0, 0, 1]]})
        >>> history.record(rbm.BinaryRBM(3, 2), iteration=10)  # Or pcd(..., callback=history).
        >>> round(float(history.curves.loc[10, "held out"]), 2)
        -0.69
    """

    def __init__(self, data: Mapping[str, Source] | None = None, growth: float = 1.25) -> None:
        if data is not None and not isinstance(data, Mapping):
            raise invalid("data", "History", "a dict such as {'held out': rows}", data)
        self.models: list[RBM] = []
        self.metric = "log pseudolikelihood"
        self._data, self._growth = dict(data or {}), check_number("growth", "History", growth, 1)
        self._rows: dict[str, tuple[tf.Tensor, np.ndarray]] = {}
        self._updates: list[int] = []
        self._scores: list[list[float]] = []

    def __call__(self, model: RBM, iteration: int, **_: object) -> None:
        # A count that falls is that of a new run.
        if not self._updates or not 0 <= iteration - self._updates[-1] < self._wait:
            self.record(model, iteration)

    def record(self, model: RBM, iteration: int) -> None:
        """Keeps and scores a copy of the model now, unless that update is the last one kept.

        Args:
            model: The model in training.
            iteration: The number of updates that it has had, such as `state.iteration`.
        """
        if self._updates[-1:] != [iteration]:
            self._scores.append([self._score(model, name) for name in self._data])
            self._updates.append(iteration)
            self.models.append(model.copy())

    @property
    def curves(self) -> pd.DataFrame:
        """The scores, with a row for each copy and a column for each set of data."""
        index = pd.Index(self._updates, name="updates")
        return pd.DataFrame(self._scores, index, list(self._data), float)

    @property
    def _wait(self) -> float:
        return (self._growth - 1) * self._updates[-1]

    def _score(self, model: RBM, name: str) -> float:
        if name not in self._rows:
            packed, weights = Data(model.visible, self._data[name], None, "History").first_window()
            # The rows of a small set repeat, and so get scored at several sites.
            chosen = np.arange(_SCORED_ROWS) * len(weights) // _SCORED_ROWS
            self._rows[name] = unpack(model.visible, packed[chosen]), weights[chosen]
        v, weights = self._rows[name]
        self.metric, scores = quick_scores(model, v, seed=0)
        return float(np.average(scores, weights=weights))


def quick_scores(model: RBM, v: tf.Tensor, seed: int) -> tuple[str, tf.Tensor]:
    """Returns the name of a measure of fit that needs no `log Z`, and its value for each row."""
    if isinstance(model.visible, Discrete):
        return "log pseudolikelihood", model.log_pseudolikelihood(v, seed=seed)
    return "reconstruction error", model.reconstruction_error(v, seed=seed)


@dataclasses.dataclass(frozen=True)
class SampleCheck:
    """What `check_samples` returns. Print it for a verdict in words.

    Attributes:
        data: Rows of data on their first principal components, `(rows, components)`.
        samples: The samples on the same components.
        data_shares: The share of those rows in each k-means cluster of them, `(clusters,)`.
        sample_shares: The share of the samples that are nearest to each cluster.
    """

    data: np.ndarray = dataclasses.field(repr=False)
    samples: np.ndarray = dataclasses.field(repr=False)
    data_shares: np.ndarray
    sample_shares: np.ndarray

    @property
    def misplaced(self) -> float:
        """The share of samples that would have to move to another cluster."""
        return float(abs(self.data_shares - self.sample_shares).sum() / 2)

    @property
    def passed(self) -> bool:
        """Whether `misplaced` is within 0.1 of what chance alone gives."""
        variances = self.data_shares * (1 / len(self.data) + 1 / len(self.samples))
        return bool(self.misplaced <= _TOLERANCE + np.sqrt(variances / (2 * np.pi)).sum())

    def __str__(self) -> str:
        worst = np.argmax(abs(self.data_shares - self.sample_shares))
        return (
            f"The samples {'match' if self.passed else 'do not match'} the data's clusters: "
            f"{self.misplaced:.0%} are misplaced. The worst cluster has "
            f"{self.data_shares[worst]:.0%} of the data and {self.sample_shares[worst]:.0%} of "
            "the samples."
        )


def check_samples(
    model: RBM,
    data: Source,
    sample_weight: ArrayLike | None = None,
    *,
    samples: Source | None = None,
    count: int = 512,
    steps: int = 5000,
    seed: Seed = None,
) -> SampleCheck:
    """Compares samples with data, in clusters on the data's principal components.

    Args:
        model: The model.
        data: Rows, in the forms that `pcd` takes. 2,000 are drawn from them.
        sample_weight: For an array, `(n,)` finite and positive weights.
        samples: `(n, *visible.shape)`; by default the ends of Gibbs chains. Those start from
            independent units, since chains that stay at the data would prove nothing.
        count: The number of such chains.
        steps: The sweeps of each.
        seed: The same seed gives the same result.

    Returns:
        The comparison, which `rbm.plots.plot_samples` draws.

    Example:
        >>> from tf_energy import rbm
        >>> data = [[1, 1, 1], [0, 0, 0]]
        >>> rbm.check_samples(rbm.BinaryRBM(3, 2), data, samples=[[1, 1, 1]] * 100).passed
        False
    """
    check_model(model, owner := "check_samples")
    layer, streams = model.visible, Streams.from_seed(seed)
    rows = Data(layer, data, sample_weight, owner)
    if samples is None:
        count, start = check_integer("count", owner, count), independent_units(rows) or layer
        v = draw_independent(start, count, streams.fold(0))
        samples = model.sample_v_from_v(v, steps, streams.fold(1))
    drawn = Data(layer, samples, None, owner)
    real = np.reshape(rows.draw(_ROWS, streams.fold(2)), (_ROWS, -1)).astype(float)
    made = np.concatenate([v for v, _ in drawn.states()]).reshape(-1, layer.size)
    mean = real.mean(0)
    axes = svd(real - mean, full_matrices=False)[2][:_COMPONENTS].T
    real, made = (real - mean) @ axes, (made - mean) @ axes
    centres = kmeans(real, _CLUSTERS, iter=3, seed=0)[0]
    shares = (np.bincount(vq(x, centres)[0], minlength=len(centres)) / len(x) for x in (real, made))
    return SampleCheck(real, made, *shares)
