"""A record of training: learning curves, and the checkpoints that tempering walks along."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import pandas as pd
import tensorflow as tf

from tf_energy._checks import check_number, invalid
from tf_energy.rbm.data import Data, Source, unpack
from tf_energy.rbm.layers import Discrete
from tf_energy.rbm.model import RBM

_SCORED_ROWS = 2048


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
            packed, weights = next(Data(model.visible, self._data[name], None, "History").windows())
            # The rows of a small set repeat, and so get scored at several sites.
            chosen = np.arange(_SCORED_ROWS) * len(weights) // _SCORED_ROWS
            self._rows[name] = unpack(model.visible, packed[chosen]), weights[chosen]
        v, weights = self._rows[name]
        if isinstance(model.visible, Discrete):
            return float(np.average(model.log_pseudolikelihood(v, seed=0), weights=weights))
        self.metric = "reconstruction error"
        return float(np.average(model.reconstruction_error(v, seed=0), weights=weights))
