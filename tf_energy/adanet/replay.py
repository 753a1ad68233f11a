"""Repeating the choices of an earlier search, on new data."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence


@dataclasses.dataclass(frozen=True)
class Config:
    """Fixes the winner of the first iterations.

    Attributes:
        best_ensemble_indices: For each iteration, the winner's place among that iteration's rows
            of `Estimator.history`. After the first iteration, 0 is the incumbent.

    >>> config = Config([1, 0])  # The second candidate wins, and then the incumbent stays.
    >>> [config.get_best_ensemble_index(number) for number in range(3)]
    [1, 0, None]
    """

    best_ensemble_indices: Sequence[int] | None = None

    def get_best_ensemble_index(self, iteration_number: int) -> int | None:
        """Returns the fixed winner of an iteration, or `None` to choose by score."""
        indices = list(self.best_ensemble_indices or ())
        return indices[iteration_number] if iteration_number < len(indices) else None
