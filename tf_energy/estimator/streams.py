"""Training input as one repeatable sequence of batches with a position.

A stream starts over when its input ends; a run takes at most one pass of it.
"""

from __future__ import annotations

import hashlib
import itertools
import math
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from tf_energy._runtime import padded_size
from tf_energy._runtime.batches import Batches, Feeder, in_batches, row_order
from tf_energy._runtime.compiler import leaves
from tf_energy._runtime.distribution import Distribution
from tf_energy._runtime.records import State
from tf_energy._runtime.steps import MAX_STEPS_PER_CALL, most_steps
from tf_energy.estimator import inputs
from tf_energy.estimator.inputs import Arrays, Examples, Input

_SAMPLE_BYTES = 2**26
_SAMPLE_TABLES = 16
_TABLES_AHEAD = 16


class Stream:
    """The batches of `source`, pass after pass.

    Args:
        source: The input.
        distribution: Tells an input function its shard.
        sample_rows: About how many rows to keep in `sample`.

    Attributes:
        sample: Tables of the first rows of a dataset, or of a random choice from arrays.
        fingerprint: Equal for inputs that start with the same rows.
        is_even: Whether all batches have one size, as far as can be told.
        position: How many batches have been used.
        length: The batches in one pass, once known.
    """

    def __init__(self, source: Input, distribution: Distribution, sample_rows: int = 1) -> None:
        self.source = source
        self.is_own_shard = inputs.reads_own_shard(source)
        self.position = 0
        self.length: int | None = None
        self._distribution = distribution
        data = inputs.open_input(source, distribution)
        self._arrays = data if isinstance(data, Arrays) else None
        self.is_endless = self._arrays.epochs is None if self._arrays else inputs.is_endless(data)
        self.is_even, self._size = self.is_endless or isinstance(data, Arrays), 0
        self.sample: list[Examples] = []
        if isinstance(data, Arrays):
            table, self._feeder = data.table, Feeder(self._draw(data))
            if data.epochs:
                self.length = math.ceil(data.epochs * table.rows / data.batch_size)
            self._sampled = row_order(table.rows, [data.seed, 0])[:sample_rows].copy()
            self.sample.append(table.take(self._sampled))
        else:
            batches = self._read_pass(data)
            self._feeder = Feeder(itertools.chain(self._read_sample(batches, sample_rows), batches))
        self.fingerprint = _fingerprint(self.sample[0])

    def matches(self, fingerprint: str | None) -> bool:
        """Whether a stored fingerprint is that of this input."""
        if fingerprint in (self.fingerprint, None) or self._arrays is None:
            return fingerprint == self.fingerprint
        # A checkpoint of release 0.1.0 spells each gap as the caller's column did.
        return fingerprint == _fingerprint(self._arrays.as_given().take(self._sampled))

    def sample_blocks(self) -> Iterator[Examples]:
        """Yields this worker's share of the sample."""
        for table in self.sample:
            yield from inputs.share_of(table, self.source, self._distribution)

    def peek(self, seen: int = 0) -> Batches[Examples] | None:
        """Returns the next batches, or `None` if a run that has `seen` so many has had a pass."""
        self._feeder.peek(1)  # Reaching the end of a pass tells its length.
        left = MAX_STEPS_PER_CALL if self.length is None else self.length - seen
        if left <= 0:
            return None
        if self._feeder.peek(1) is None:
            data = inputs.open_input(self.source, self._distribution)
            self._feeder = Feeder(self._read_pass(data))
        return self._feeder.peek(left)

    def advance(self, steps: int) -> None:
        """Marks the first `steps` of the batches that `peek` gave as used."""
        self.position += steps
        self._feeder.advance(steps)

    def seek(self, position: int) -> None:
        """Moves forward. A dataset is read up to there, which restores its shuffling too."""
        if self._arrays:
            self.position, self._feeder = position, Feeder(self._draw(self._arrays))
        while self.position < position and (batches := self.peek()):
            self.advance(min(len(batches.indices), position - self.position))

    def _read_pass(self, dataset: tf.data.Dataset) -> Iterator[Batches[Examples]]:
        length = 0
        for batches in inputs.read_batches(dataset, ahead=_TABLES_AHEAD):
            length += len(batches.indices)
            self._size = self._size or batches.indices.shape[1]
            self.is_even &= batches.indices.shape[1] == self._size
            yield batches
        self.length = length

    def _read_sample(
        self, source: Iterator[Batches[Examples]], rows: int
    ) -> list[Batches[Examples]]:
        """Fills `sample`, and returns the batches that were read for it."""
        read, sample = [], self.sample
        for batches in source:
            read.append(batches)
            if batches.starts_table:
                sample.append(batches.table)
            enough = sum(table.rows for table in sample) >= rows or len(sample) == _SAMPLE_TABLES
            if enough or sum(table.nbytes for table in sample) >= _SAMPLE_BYTES:
                break
        if not sample:
            raise inputs.empty_error("train")
        return read

    def _draw(self, arrays: Arrays) -> Iterator[Batches[Examples]]:
        rows, size = arrays.table.rows, arrays.batch_size
        first, used = divmod(self.position * size, rows)
        seeds = ([arrays.seed, e] if arrays.shuffle else None for e in itertools.count(first))
        orders = (row_order(rows, seed) for seed in seeds)
        rest = itertools.chain([next(orders)[used:]], orders)
        for indices in in_batches(rest, size, most_steps(size)):
            yield Batches(arrays.table, indices, padded_size(rows))


def _fingerprint(table: Examples) -> str:
    text = repr([np.asarray(column).tolist() for column in leaves(table.take(slice(64)))])
    return hashlib.sha256(text.encode()).hexdigest()


class InputPosition:
    """Where training left its input, so that the next `train` goes on from there.

    Attributes:
        stream: The input that this process last trained on, if any.
        stored: What `get_state` gave in an earlier process.
    """

    def __init__(self, distribution: Distribution, sample_rows: int) -> None:
        self._distribution, self._sample_rows = distribution, sample_rows
        self.stream: Stream | None = None
        self.stored: State = {"fingerprint": None, "position": 0, "is_partway": False}

    def open(self, input_fn: Input, resumed: bool) -> Stream:
        """Opens the input where an interrupted call, or the last one on the same rows, left it."""
        live = self.stream if self.stream and self.stream.source is input_fn else None
        if live and not resumed and not callable(input_fn):
            return live
        stream, earlier = Stream(input_fn, self._distribution, self._sample_rows), self.get_state()
        is_same = self._distribution.on_chief(lambda: stream.matches(earlier["fingerprint"]))
        goes_on = is_same and earlier["is_partway"]
        if live and not resumed and goes_on:
            return live
        if resumed or goes_on:
            stream.seek(earlier["position"])
        return stream

    def get_state(self) -> State:
        """Returns which input it is, and how far it has been read."""
        if (stream := self.stream) is None:
            return self.stored
        is_partway = stream.length is None or stream.position % stream.length > 0
        position, fingerprint = stream.position, stream.fingerprint
        return {"fingerprint": fingerprint, "position": position, "is_partway": is_partway}
