"""Whether samples fall where the data does, in the data's proportions."""

from __future__ import annotations

import dataclasses

import numpy as np
from numpy.typing import ArrayLike
from scipy.cluster.vq import kmeans, vq
from scipy.linalg import svd

from tf_energy._checks import check_integer
from tf_energy.rbm.data import Data, Source, unpack
from tf_energy.rbm.initialization import draw_rows, independent_units
from tf_energy.rbm.model import RBM, check_model
from tf_energy.rbm.streams import Seed, Streams

_ROWS, _COMPONENTS, _CLUSTERS = 2000, 8, 10
_TOLERANCE = 0.1  # The share of samples that may be misplaced, beyond what chance explains.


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
        v = start.sample_from_inputs(np.zeros((count, *layer.shape)), streams.fold(0).split(count))
        samples = model.sample_v_from_v(v, steps, streams.fold(1))
    drawn = Data(layer, samples, None, owner)
    real = np.reshape(draw_rows(rows, _ROWS, streams.fold(2)), (_ROWS, -1)).astype(float)
    made = np.concatenate([unpack(layer, x) for x, _ in drawn.blocks()]).reshape(-1, layer.size)
    mean = real.mean(0)
    axes = svd(real - mean, full_matrices=False)[2][:_COMPONENTS].T
    real, made = (real - mean) @ axes, (made - mean) @ axes
    centres = kmeans(real, _CLUSTERS, iter=3, seed=0)[0]
    shares = (np.bincount(vq(x, centres)[0], minlength=len(centres)) / len(x) for x in (real, made))
    return SampleCheck(real, made, *shares)
