"""Training input as one repeatable sequence of batches with a position.

Every kind of input becomes tables and row numbers, so one compiled loop serves them all. A
stream starts over when its input ends; a run takes at most one pass of it.
"""

from __future__ import annotations

import collections
import hashlib
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tf_energy._runtime.distribution import Distribution
from tf_energy.estimator import inputs
from tf_energy.estimator.inputs import Arrays, Input, Table

MAX_STEPS_PER_CALL = 256
_MAX_ROWS_PER_CALL = 2**18
_BATCHES_PER_TABLE = 64
_SAMPLE_BYTES = 2**26
_SAMPLE_TABLES = 16


def most_steps(batch_size: int) -> int:
    """Returns the most steps that one call takes on batches of that size."""
    return min(max(1, _MAX_ROWS_PER_CALL // batch_size), MAX_STEPS_PER_CALL)


class Batches(NamedTuple):
    """Consecutive batches of one size.

    Attributes:
        table: Their rows.
        indices: `(steps, batch)` row numbers.
        capacity: The number of rows to pad the table to, so that XLA meets few shapes.
    """

    table: Table
    indices: np.ndarray
    capacity: int


class Stream:
    """The batches of `source`, pass after pass.

    Args:
        source: The input.
        distribution: Tells an input function its shard.
        sample_rows: About how many rows to keep in `sample`.

    Attributes:
        sample: Tables of the first rows of a dataset, or of a random choice from arrays.
        fingerprint: Equal for inputs that start with the same rows.
        position: How many batches have been used.
        length: The batches in one pass, once known.
    """

    def __init__(self, source: Input, distribution: Distribution, sample_rows: int = 1) -> None:
        self.source = source
        self.is_own_shard = inputs.reads_own_shard(source)
        self.position = 0
        self.length: int | None = None
        self._distribution = distribution
        self._ready: collections.deque[Batches] = collections.deque()
        data = inputs.open_input(source, distribution)
        self.is_endless = inputs.is_endless(data)
        self._arrays = data if isinstance(data, Arrays) else None
        if isinstance(data, Arrays):
            self._epoch, self._order = -1, np.arange(0)
            if data.epochs:
                self.length = math.ceil(data.epochs * data.table.rows / data.batch_size)
            self.sample = [data.table.take(self._order_of(0, shuffle=True)[:sample_rows])]
        else:
            self._pass = self._read_pass(data)
            self.sample = self._read_sample(sample_rows)
        first = self.sample[0].take(slice(64)).columns
        text = repr([np.asarray(column).tolist() for column in first])
        self.fingerprint = hashlib.sha256(text.encode()).hexdigest()

    def sample_blocks(self) -> Iterator[Table]:
        """Yields this worker's share of the sample."""
        among = Distribution() if self.is_own_shard else self._distribution
        return (block for table in self.sample for block in inputs.share_of(table, among))

    def peek(self, seen: int = 0) -> Batches | None:
        """Returns the next batches, or `None` if a run that has `seen` so many has had a pass."""
        if not self._ready and self._arrays:
            self._ready.append(self._draw(self._arrays))
        if not self._ready:
            self._ready.extend(next(self._pass, ()))
        left = MAX_STEPS_PER_CALL if self.length is None else self.length - seen
        if left > 0 and not self._ready:
            self._pass = self._read_pass(inputs.open_input(self.source, self._distribution))
            self._ready.extend(next(self._pass, ()))
        if left <= 0 or not self._ready:
            return None
        indices = self._ready[0].indices
        return self._ready[0]._replace(indices=indices[: min(left, most_steps(indices.shape[1]))])

    def advance(self, steps: int) -> None:
        """Marks the first `steps` of the batches that `peek` gave as used."""
        self.position += steps
        batches = self._ready.popleft()
        if steps < len(batches.indices):
            self._ready.appendleft(batches._replace(indices=batches.indices[steps:]))

    def seek(self, position: int) -> None:
        """Moves forward. A dataset is read up to there, which restores its shuffling too."""
        if self._arrays:
            self._ready.clear()
            self.position = position
        while self.position < position and (batches := self.peek()):
            self.advance(min(len(batches.indices), position - self.position))

    def _read_pass(self, dataset: inputs.Input) -> Iterator[list[Batches]]:
        length = 0
        for table, sizes, room in inputs.read_groups(dataset, _BATCHES_PER_TABLE):
            runs, start = [], 0
            for size, equal in itertools.groupby(sizes):
                end = start + size * len(list(equal))
                indices = np.arange(start, end, dtype=np.int32).reshape(-1, size)
                runs.append(Batches(table, indices, room * max(sizes)))
                start = end
            length += len(sizes)
            yield runs
        self.length = length

    def _read_sample(self, rows: int) -> list[Table]:
        sample: list[Table] = []
        for runs in itertools.islice(self._pass, _SAMPLE_TABLES):
            self._ready.extend(runs)
            sample.append(runs[0].table)
            enough = sum(table.rows for table in sample) >= rows
            if enough or sum(table.nbytes for table in sample) >= _SAMPLE_BYTES:
                break
        if not sample:
            raise inputs.empty_error("train")
        return sample

    def _draw(self, arrays: Arrays) -> Batches:
        rows, wanted = arrays.table.rows, most_steps(arrays.batch_size) * arrays.batch_size
        first, offset = divmod(self.position * arrays.batch_size, rows)
        pieces = []
        for epoch in itertools.count(first):
            if epoch != self._epoch:
                self._epoch, self._order = epoch, self._order_of(epoch, arrays.shuffle)
            pieces.append(self._order[offset : offset + wanted])
            offset, wanted = 0, wanted - len(pieces[-1])
            if not wanted:
                break
        return Batches(arrays.table, np.concatenate(pieces).reshape(-1, arrays.batch_size), rows)

    def _order_of(self, epoch: int, shuffle: bool) -> np.ndarray:
        assert self._arrays is not None
        order = np.arange(self._arrays.table.rows, dtype=np.int32)
        if shuffle:
            np.random.default_rng([self._arrays.seed, epoch]).shuffle(order)
        return order
