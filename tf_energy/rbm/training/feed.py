"""An endless stream of shuffled batches that can start again from any position."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tf_energy.rbm.data import Data, Rows

Position = tuple[int, int]  # The epoch, and how many of its rows have been used.

_BLOCK_BYTES = 2**23
_BLOCK_BATCHES = 256


class Block(NamedTuple):
    """Consecutive batches, padded to a fixed number so that one compiled loop serves them all.

    Attributes:
        packed: `(capacity, batch_size, ...)`.
        weights: `(capacity, batch_size)`, relative to the mean weight of all data.
        positions: The position after each real batch.
    """

    packed: np.ndarray
    weights: np.ndarray
    positions: list[Position]


class Feed:
    """Batches of `data`, epoch after epoch. An epoch's last, short batch is dropped."""

    def __init__(self, data: Data, batch_size: int, seed: int | None, position: Position) -> None:
        self.data, self.batch_size, self.seed, self.position = data, batch_size, seed, position
        self.capacity = int(
            np.clip(_BLOCK_BYTES // (batch_size * data.row_bytes), 1, _BLOCK_BATCHES)
        )
        self._batches = self._read(*position)

    def take(self, count: int) -> Block:
        """Returns the next `count` batches, or as many as a block holds."""
        shape = (self.capacity, self.batch_size)
        block = Block(np.zeros(shape + self.data.row_shape, self.data.dtype), np.ones(shape), [])
        position, self.position = self.position, (-1, 0)  # Unusable, should reading fail.
        for index in range(min(count, self.capacity)):
            (packed, weights), position = next(self._batches)
            block.packed[index], block.weights[index] = (
                packed,
                weights / self.data.summary.mean_weight,
            )
            block.positions.append(position)
        self.position = position
        return block

    def _read(self, first_epoch: int, used: int) -> Iterator[tuple[Rows, Position]]:
        size = self.batch_size
        for epoch in itertools.count(first_epoch):
            start = 0
            for packed, weights in self.data.windows(size):
                order = np.arange(len(weights))
                if self.seed is not None:
                    np.random.default_rng([self.seed, epoch, start]).shuffle(order)
                for first in range(max(used - start, 0), len(order) - size + 1, size):
                    chosen = order[first : first + size]
                    yield Rows(packed[chosen], weights[chosen]), (epoch, start + first + size)
                start += len(order)
            if start < size:
                raise ValueError(
                    f"`data` of pcd must give its rows again in every pass; got {start} rows in "
                    f"pass {epoch + 1}, after {self.data.summary.rows} at first."
                )
            used = 0
