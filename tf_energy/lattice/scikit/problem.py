"""What `fit` hands to a way of training."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from tf_energy import estimator
from tf_energy._runtime.distribution import Distribution

# With fewer steps than this, compiling costs more than it saves.
_STEPS_WORTH_COMPILING = 200
_FEW_ROWS = 1000


@dataclasses.dataclass(frozen=True)
class Problem:
    """Checked training data, and how long and fast to train on it.

    Attributes:
        columns: The features, by name.
        labels: `(rows,)` numbers, or class numbers.
        weights: `(rows,)`, positive with a mean of 1.
        classes: The number of classes; 0 for regression.
        max_steps: The user's limit, if any.
        learning_rate: Of Adam.
        seed: Seeds all choices.
        progress: Whether to show a bar.
        distribution: The workers that train.
    """

    columns: Mapping[str, Any]
    labels: np.ndarray
    weights: np.ndarray
    classes: int
    max_steps: int | None
    learning_rate: float
    seed: int
    progress: bool
    distribution: Distribution

    @property
    def rows(self) -> int:
        """The number of rows."""
        return len(self.labels)

    @property
    def is_small(self) -> bool:
        """Whether there are so few rows that overfitting costs more than missing a detail."""
        return self.rows < _FEW_ROWS

    @property
    def batch_size(self) -> int:
        """Rows in a step. It grows on large tables, so that the steps see all the rows."""
        return int(np.clip(self.rows // 256, 256, 1024))

    @property
    def steps(self) -> int:
        """The most steps to take."""
        return self.max_steps or int(np.clip(self.rows // 5, 1500, 6000))

    @property
    def run_config(self) -> estimator.RunConfig:
        """How the loop should run."""
        compiled = self.steps >= _STEPS_WORTH_COMPILING
        return estimator.RunConfig(None, self.seed, jit_compile=compiled, progress=self.progress)

    def head(self) -> estimator.Head:
        """Returns the task."""
        if self.classes > 2:
            return estimator.MultiClassHead(self.classes)
        return estimator.BinaryClassHead() if self.classes else estimator.RegressionHead()

    def folds(self, count: int) -> np.ndarray:
        """Returns each row's fold. All folds get a like share of each class or range of labels."""
        random = np.random.default_rng(self.seed)
        order = np.lexsort((random.random(self.rows), self.labels))
        folds = np.empty(self.rows, int)
        folds[order] = np.arange(self.rows) % count
        return folds
