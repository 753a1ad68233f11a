"""An endless stream of shuffled batches that can start again from any position."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tf_energy._runtime.batches import Batches, Feeder, row_order
from tf_energy.rbm.data import Data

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
        self._feeder = Feeder(self._read(*position))

    def take(self, count: int) -> Block:
        """Returns the next `count` batches, or as many as a block holds."""
        shape = (self.capacity, self.batch_size)
        block = Block(np.zeros(shape + self.data.row_shape, self.data.dtype), np.ones(shape), [])
        self.position, count = (-1, 0), min(count, self.capacity)  # Unusable, should reading fail.
        while (done := len(block.positions)) < count and (found := self._feeder.peek(count - done)):
            (packed, weights, epoch, used), rows = found.table, found.indices
            block.packed[done : done + len(rows)] = packed[rows]
            block.weights[done : done + len(rows)] = weights[rows] / self.data.summary.mean_weight
            block.positions.extend((epoch, end) for end in used[rows[:, -1]].tolist())
            self._feeder.advance(len(rows))
        self.position = block.positions[-1]
        return block

    def _read(self, first_epoch: int, used: int) -> Iterator[Batches]:
        size = self.batch_size
        for epoch in itertools.count(first_epoch):
            start = 0
            for packed, weights in self.data.windows(size):
                order = row_order(
                    len(weights), None if self.seed is None else [self.seed, epoch, start]
                )
                ends = np.empty(len(order), int)  # How many rows are used once each one is.
                ends[order] = start + 1 + np.arange(len(order))
                rest = order[max(used - start, 0) :]
                if len(indices := rest[: len(rest) // size * size].reshape(-1, size)):
                    yield Batches((packed, weights, epoch, ends), indices, len(order))
                start += len(order)
            if start < size:
                raise ValueError(
                    f"`data` of pcd must give its rows again in every pass; got {start} rows in "
                    f"pass {epoch + 1}, after {self.data.summary.rows} at first."
                )
            used = 0
