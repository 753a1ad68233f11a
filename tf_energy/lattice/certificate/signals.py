"""What is known about a tensor inside a model, for all raw inputs."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from tf_energy.lattice.certificate.facts import Span

# The ways in which a value may move with a raw input: as the input grows, or as it goes up a
# declared order of categories. None set means no effect; both of a pair, an unknown one.
UP, DOWN, ORDER_UP, ORDER_DOWN = range(4)
REVERSED = [DOWN, UP, ORDER_DOWN, ORDER_UP]


@dataclasses.dataclass(frozen=True, eq=False)
class Signal:
    """One row of a tensor, flattened to `entries`. An open axis counts as one entry.

    Attributes:
        shape: The shape of the row.
        moves: `(entries, raw inputs, 4)` booleans: how each entry may move.
        claims: Likewise: how the rules met on the way here say that it should move.
        low: `(entries,)` lower limits.
        high: `(entries,)` upper limits.
        identity: `(entries,)` numbers that copies share, negative for copies of raw inputs.
        foreign: `(entries,)` booleans: whether a layer of unknown shape lies upstream.
    """

    shape: tuple[int, ...]
    moves: np.ndarray
    claims: np.ndarray
    low: np.ndarray
    high: np.ndarray
    identity: np.ndarray
    foreign: np.ndarray

    @property
    def span(self) -> Span:
        """The limits, in the shape of the row."""
        return Span(self.low.reshape(self.shape), self.high.reshape(self.shape))

    @property
    def sources(self) -> np.ndarray:
        """`(raw inputs,)` booleans: those that may move any entry."""
        return np.asarray(self.moves.any(axis=(0, 2)))

    def take(self, entries: np.ndarray) -> Signal:
        """Returns the signal of some entries, in the shape of `entries`."""
        return Signal(entries.shape, *(array[entries.ravel()] for array in self._arrays()))

    def columns(self) -> list[Signal]:
        """Returns a signal of shape `(1,)` for each entry."""
        return [self.take(np.array([entry])) for entry in range(len(self.low))]

    def any_element(self) -> Signal:
        """Returns what is true of every element along the first axis of the row."""
        moves, claims, low, high, identity, foreign = (
            array.reshape(self.shape[0], -1, *array.shape[1:]) for array in self._arrays()
        )
        merged = moves.max(0), claims.max(0), low.min(0), high.max(0), identity.max(0)
        return Signal(self.shape[1:] or (1,), *merged, foreign.max(0))

    def _arrays(self) -> tuple[np.ndarray, ...]:
        return self.moves, self.claims, self.low, self.high, self.identity, self.foreign


def join(signals: Sequence[Signal]) -> Signal:
    """Returns the entries of all `signals`, one after the other."""
    arrays = [np.concatenate(parts) for parts in zip(*(s._arrays() for s in signals), strict=True)]
    return Signal((len(arrays[0]),), *arrays)


def divide(signal: Signal, shapes: Sequence[tuple[int, ...]]) -> list[Signal]:
    """Undoes `join`."""
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    parts = np.split(np.arange(ends[-1]), ends[:-1])
    return [signal.take(part.reshape(shape)) for part, shape in zip(parts, shapes, strict=True)]


def spread(links: np.ndarray, flags: np.ndarray) -> np.ndarray:
    """Returns the union of the `flags` that reach each output along `(outputs, entries)` links."""
    return np.tensordot(links.astype(np.float32), flags.astype(np.float32), 1) > 0


def carry(rising: np.ndarray, falling: np.ndarray, moves: np.ndarray) -> np.ndarray:
    """Returns how outputs move, given `(outputs, entries)` links that may rise and may fall."""
    return spread(rising, moves) | spread(falling, moves[..., REVERSED])
