"""What is known of each tensor in a graph, for all raw inputs, and the verdicts that follow."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Hashable, Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from tf_energy.lattice.certificate.records import Entry, Facts, Scope, Span, Status

# The ways in which a value may move with a raw input: as the input grows, or as it goes up a
# declared order of categories. None set means no effect; both of a pair, an unknown one.
UP, DOWN, ORDER_UP, ORDER_DOWN = range(4)
REVERSED = [DOWN, UP, ORDER_DOWN, ORDER_UP]
_CLAIMS = (
    "increasing in {}",
    "decreasing in {}",
    "increasing along the declared order of {}",
    "decreasing along the declared order of {}",
)
# A wider input is followed as a whole.
_MAX_COLUMNS = 2048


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


class Claims:
    """The claims on one model's raw inputs, and what stands in their way.

    A declared direction makes a claim on each raw input that first meets it. The claim is proved
    if, at every output downstream, that input can move the output in no other way.

    Attributes:
        entries: The verdicts that do not depend on the rest of the model.
    """

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self._names: list[str] = []
        self._dtypes: list[str] = []
        # Verdicts that are end to end if these outputs turn out to be the model's.
        self._candidates: list[tuple[Entry, np.ndarray]] = []
        self._obstacles: dict[int, dict[str, None]] = collections.defaultdict(dict)
        self._orders: dict[int, set[Hashable]] = collections.defaultdict(set)
        self._values = 0

    def raw_signals(self, inputs: Sequence[tuple[str, tuple[int, ...], str]]) -> list[Signal]:
        """Returns the signals of the model's inputs, given each name, row shape and dtype."""
        sources: list[int] = []
        for name, shape, dtype in inputs:
            size = math.prod(shape)
            apart = 1 < size <= _MAX_COLUMNS
            names = [f"{name}{list(at)}" for at in np.ndindex(shape)] if apart else [name]
            sources.extend(len(self._names) + np.arange(size) * apart)
            self._names += names
            self._dtypes += [dtype] * len(names)
        moves = np.eye(len(self._names), dtype=bool)[sources, :, None] & _only(UP)
        far, foreign = np.full(len(moves), np.inf), np.zeros(len(moves), bool)
        identity = -1 - np.array(sources)
        raw = Signal(far.shape, moves, np.zeros_like(moves), -far, far, identity, foreign)
        return divide(raw, [shape for _, shape, _ in inputs])

    def is_raw(self, signal: Signal, dtype: str) -> bool:
        """Returns whether a signal holds only copies of raw inputs of that dtype."""
        return all(value < 0 and self._dtypes[-1 - value] == dtype for value in signal.identity)

    def verdicts(self, name: str, outputs: Sequence[Signal]) -> list[Entry]:
        """Returns all verdicts, given the signals at the outputs of the model of that name."""
        final = np.concatenate([output.identity for output in outputs])
        scoped = [
            entry
            if np.isin(identity, final).all()
            else dataclasses.replace(entry, scope=Scope.PART)
            for entry, identity in self._candidates
        ]
        claimed = [
            entry
            for index, output in enumerate(outputs)
            for entry in self._claims_at(output, name + f", output {index}" * (len(outputs) > 1))
        ]
        return list(dict.fromkeys(claimed + self.entries + scoped))

    def transfer(self, name: str, facts: Facts, inputs: Signal, count: int) -> Signal:
        """Carries the signal through a layer, and records the layer's verdicts and claims."""
        reaches = np.broadcast_to(facts.reaches, (count, len(inputs.low))).astype(bool)
        declared = np.broadcast_to(facts.directions, reaches.shape) * reaches
        moves = self._along_orders(facts, inputs)
        proved = declared * self._usable(name, facts, inputs)
        free = reaches & (proved == 0)
        unruled = (reaches & (declared == 0)).any(axis=0)
        self._note(inputs.moves[unruled].any(axis=(0, 2)), f"{name!r} is unconstrained in it")
        falling = (proved < 0).any(axis=0)
        self._note(inputs.claims[falling].any(axis=(0, 2)), f"{name!r} reverses it")

        passes = reaches.copy()
        passes[:, list(facts.absorbs)] = False
        claims = _spread(passes, inputs.claims)
        if facts.declared:
            unclaimed = ~inputs.claims.any(axis=2) & (moves.sum(axis=2) == 1)
            claims |= _carry(declared > 0, declared < 0, moves & unclaimed[..., None])
            if facts.insists:
                has_claim = (unclaimed | inputs.claims.any(axis=2)).any(axis=1)
                self._report_blind(name, inputs, declared.any(axis=0) & ~has_claim)

        identity = self._new_values(count)
        for entry in facts.entries:
            about_outputs = entry.rule.startswith(("output_", "clamp_", "bounds"))
            if entry.rule != "monotonicity" and (about_outputs or (inputs.identity < 0).all()):
                self._candidates.append((entry, identity))
            else:
                self.entries.append(dataclasses.replace(entry, scope=Scope.PART))
        low, high = (
            np.broadcast_to(np.asarray(end, float), count) for end in (facts.low, facts.high)
        )
        return Signal(
            (count,),
            _carry(free | (proved > 0), free | (proved < 0), moves),
            claims,
            np.where(np.isnan(low), -np.inf, low),
            np.where(np.isnan(high), np.inf, high),
            identity,
            _spread(reaches, inputs.foreign),
        )

    def unknown(
        self, inputs: Sequence[Signal], shape: tuple[int, ...], why: str, also: np.ndarray | bool
    ) -> Signal:
        """Returns an output that may be any function of `inputs` and the raw inputs in `also`."""
        reached = np.any([signal.sources for signal in inputs], axis=0) | also
        claims = np.any([signal.claims.any(axis=0) for signal in inputs], axis=0)
        self._note(reached, why)
        size = math.prod(shape)
        moves = np.broadcast_to(reached[:, None], (size, *claims.shape))
        claims, far = np.broadcast_to(claims, moves.shape), np.full(size, np.inf)
        return Signal(shape, moves, claims, -far, far, self._new_values(size), np.ones(size, bool))

    def _note(self, sources: np.ndarray | np.bool, obstacle: str) -> None:
        """Records why the raw inputs marked in `sources` may lose their direction."""
        for source in np.flatnonzero(sources).tolist():
            self._obstacles[source][obstacle] = None

    def unproven(self, statement: str, part: str, why: str) -> None:
        """Records a monotonicity that cannot be proved."""
        self.entries.append(
            Entry("monotonicity", statement, part, Status.UNPROVEN, Scope.END_TO_END, detail=why)
        )

    def _new_values(self, count: int) -> np.ndarray:
        """Returns identities for computed values."""
        self._values += count
        return np.arange(self._values - count, self._values)

    def _along_orders(self, facts: Facts, inputs: Signal) -> np.ndarray:
        """The moves of the inputs, with those of raw categories taken along their order."""
        moves = inputs.moves.copy()
        for slot, order in facts.orders.items():
            if inputs.identity[slot] < 0:
                moves[slot] = moves[slot, :, UP, None] & _only(ORDER_UP)
                for source in np.flatnonzero(moves[slot].any(axis=1)).tolist():
                    self._orders[source].add(frozenset(map(tuple, order)))
            else:
                moves[slot, :, [UP, DOWN]] = moves[slot].any(axis=1)
        return moves

    def _usable(self, name: str, facts: Facts, inputs: Signal) -> np.ndarray:
        """Marks the inputs whose declared direction really holds."""
        usable = np.ones(len(inputs.low), bool)
        needed = (entry for entry in facts.entries if entry.rule in ("monotonicity", "finite"))
        if any(entry.status != Status.HOLDS for entry in needed):
            self._note(inputs.sources, f"the monotonicity of {name!r} is not proved")
            return ~usable
        for slot, values in facts.sentinels.items():
            within = (inputs.low[slot] <= value <= inputs.high[slot] for value in np.ravel(values))
            if inputs.identity[slot] >= 0 and any(within):
                why = f"{name!r} may take a computed value for its missing one"
                self._note(inputs.moves[slot].any(axis=1), why)
                usable[slot] = False
        return usable

    def _report_blind(self, name: str, inputs: Signal, blind: np.ndarray) -> None:
        """Reports declared directions that are about no raw input, though they look meant to be.

        A mixture of unconstrained features is exempt: it is usual to average or calibrate one.
        """
        sources = np.asarray(inputs.moves.any(axis=2))
        blind = blind & sources.any(axis=1) & (inputs.foreign | (sources.sum(axis=1) == 1))
        for source in np.flatnonzero(sources[blind].any(axis=0)).tolist():
            statement = f"its monotonicity holds for {self._names[source]}"
            self.unproven(statement, name, self._why(source))

    def _claims_at(self, output: Signal, part: str) -> Iterator[Entry]:
        for source, name in enumerate(self._names):
            claims, moves = output.claims[:, source], output.moves[:, source]
            for way in np.flatnonzero(claims.any(axis=0)).tolist():
                statement, strays = _CLAIMS[way].format(name), (moves & ~_only(way)).any(axis=1)
                verdict = Status.HOLDS, Scope.END_TO_END, 0.0, ""
                if strays[claims[:, way]].any() or len(self._orders[source]) > 1:
                    verdict = Status.UNPROVEN, Scope.END_TO_END, 0.0, self._why(source)
                subject = part
                if strays[~claims[:, way]].any():  # The verdict must not seem to cover those.
                    subject += f", columns {np.flatnonzero(claims[:, way]).tolist()} only"
                yield Entry("monotonicity", statement, subject, *verdict)

    def _why(self, source: int) -> str:
        obstacles = "; ".join(self._obstacles[source])
        return obstacles or "its paths to the output disagree in sign or order"


def join(signals: Sequence[Signal]) -> Signal:
    """Returns the entries of all `signals`, one after the other."""
    arrays = [np.concatenate(parts) for parts in zip(*(s._arrays() for s in signals), strict=True)]
    return Signal((len(arrays[0]),), *arrays)


def divide(signal: Signal, shapes: Sequence[tuple[int, ...]]) -> list[Signal]:
    """Undoes `join`."""
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    parts = np.split(np.arange(ends[-1]), ends[:-1])
    return [signal.take(part.reshape(shape)) for part, shape in zip(parts, shapes, strict=True)]


def _spread(links: np.ndarray, flags: np.ndarray) -> np.ndarray:
    """Returns the union of the `flags` that reach each output along `(outputs, entries)` links."""
    return np.tensordot(links.astype(np.float32), flags.astype(np.float32), 1) > 0


def _carry(rising: np.ndarray, falling: np.ndarray, moves: np.ndarray) -> np.ndarray:
    """Returns how outputs move, given `(outputs, entries)` links that may rise and may fall."""
    return _spread(rising, moves) | _spread(falling, moves[..., REVERSED])


def affine_limits(
    weights: np.ndarray, bias: ArrayLike, low: np.ndarray, high: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the range of `sum(weights * x, axis=1) + bias` for `x` in `[low, high]`."""
    with np.errstate(invalid="ignore"):
        ends = np.where(weights == 0, 0, [weights * low, weights * high])
        return ends.min(axis=0).sum(axis=1) + bias, ends.max(axis=0).sum(axis=1) + bias


def _only(way: int) -> np.ndarray:
    """The `(4,)` flags of a move in that way alone."""
    return np.arange(4) == way
