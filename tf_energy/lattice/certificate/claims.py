"""What each layer's facts mean for the raw inputs, and the verdicts that follow."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from tf_energy.lattice.certificate import signals
from tf_energy.lattice.certificate.facts import Facts
from tf_energy.lattice.certificate.records import Entry, Scope, Status
from tf_energy.lattice.certificate.signals import DOWN, ORDER_UP, UP, Signal

# A wider input is followed as a whole.
_MAX_COLUMNS = 2048
_CLAIMS = (
    "increasing in {}",
    "decreasing in {}",
    "increasing along the declared order of {}",
    "decreasing along the declared order of {}",
)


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
        # Verdicts that are end to end if these outputs turn out to be the model's.
        self._candidates: list[tuple[Entry, np.ndarray]] = []
        self._obstacles: dict[int, dict[str, None]] = collections.defaultdict(dict)
        self._orders: dict[int, set[Hashable]] = collections.defaultdict(set)
        self._dtypes: dict[int, str] = {}
        self._values = 0

    def raw_signals(self, inputs: Sequence[tuple[str, tuple[int, ...], str]]) -> list[Signal]:
        """Returns the signals of the model's inputs, given each name, row shape and dtype."""
        sources = []
        for name, shape, _ in inputs:
            size = math.prod(shape)
            apart = 1 < size <= _MAX_COLUMNS
            sources.append(len(self._names) + np.arange(size) * apart)
            self._names += [f"{name}{list(at)}" for at in np.ndindex(shape)] if apart else [name]
        each = np.eye(len(self._names), dtype=bool)[..., None] & (np.arange(4) == UP)
        self._dtypes = {
            source: dtype
            for (_, _, dtype), own in zip(inputs, sources, strict=True)
            for source in own.tolist()
        }
        raw = []
        for (_, shape, _), source in zip(inputs, sources, strict=True):
            moves, far = each[source], np.full(len(source), np.inf)
            foreign = np.zeros(len(source), bool)
            raw.append(Signal(shape, moves, np.zeros_like(moves), -far, far, -1 - source, foreign))
        return raw

    def is_raw(self, signal: Signal, dtype: str) -> bool:
        """Returns whether a signal holds only copies of raw inputs of that dtype."""
        return all(self._dtypes.get(-1 - value) == dtype for value in signal.identity.tolist())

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
        moves, proved = (
            self._along_orders(facts, inputs),
            declared * self._usable(name, facts, inputs),
        )
        free = reaches & (proved == 0)
        self.note(
            inputs.moves[(reaches & (declared == 0)).any(axis=0)].any(axis=(0, 2)),
            f"{name!r} is unconstrained in it",
        )
        self.note(inputs.claims[(proved < 0).any(axis=0)].any(axis=(0, 2)), f"{name!r} reverses it")

        passes = reaches.copy()
        passes[:, list(facts.absorbs)] = False
        claims = signals.spread(passes, inputs.claims)
        if facts.declared:
            unclaimed = ~inputs.claims.any(axis=2) & (moves.sum(axis=2) == 1)
            claims |= signals.carry(declared > 0, declared < 0, moves & unclaimed[..., None])
            if facts.insists:
                self._report_blind(
                    name,
                    inputs,
                    declared.any(axis=0) & ~(unclaimed | inputs.claims.any(axis=2)).any(axis=1),
                )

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
            signals.carry(free | (proved > 0), free | (proved < 0), moves),
            claims,
            np.where(np.isnan(low), -np.inf, low),
            np.where(np.isnan(high), np.inf, high),
            identity,
            signals.spread(reaches, inputs.foreign),
        )

    def unknown(
        self, inputs: Sequence[Signal], shape: tuple[int, ...], why: str, also: np.ndarray | bool
    ) -> Signal:
        """Returns an output that may be any function of `inputs` and the raw inputs in `also`."""
        reached = np.any([signal.sources for signal in inputs], axis=0) | also
        claims = np.any([signal.claims.any(axis=0) for signal in inputs], axis=0)
        self.note(reached, why)
        size = math.prod(shape)
        moves = np.broadcast_to(reached[:, None], (size, *claims.shape))
        claims, far = np.broadcast_to(claims, moves.shape), np.full(size, np.inf)
        return Signal(shape, moves, claims, -far, far, self._new_values(size), np.ones(size, bool))

    def note(self, sources: np.ndarray | np.bool, obstacle: str) -> None:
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
                moves[slot] = moves[slot, :, UP, None] & (np.arange(4) == ORDER_UP)
                for source in np.flatnonzero(moves[slot].any(axis=1)).tolist():
                    self._orders[source].add(frozenset(map(tuple, order)))
            else:
                moves[slot, :, [UP, DOWN]] = moves[slot].any(axis=1)
        return moves

    def _usable(self, name: str, facts: Facts, inputs: Signal) -> np.ndarray:
        """Marks the inputs whose declared direction really holds."""
        usable = np.ones(len(inputs.low), bool)
        if any(
            e.rule in ("monotonicity", "finite") and e.status != Status.HOLDS for e in facts.entries
        ):
            self.note(inputs.moves.any(axis=(0, 2)), f"the monotonicity of {name!r} is not proved")
            return ~usable
        for slot, values in facts.sentinels.items():
            within = (inputs.low[slot] <= value <= inputs.high[slot] for value in np.ravel(values))
            if inputs.identity[slot] >= 0 and any(within):
                self.note(
                    inputs.moves[slot].any(axis=1),
                    f"{name!r} may take a computed value for its missing one",
                )
                usable[slot] = False
        return usable

    def _report_blind(self, name: str, inputs: Signal, blind: np.ndarray) -> None:
        """Reports declared directions that are about no raw input, though they look meant to be.

        A mixture of unconstrained features is exempt: it is usual to average or calibrate one.
        """
        sources = np.asarray(inputs.moves.any(axis=2))
        blind = blind & sources.any(axis=1) & (inputs.foreign | (sources.sum(axis=1) == 1))
        for source in np.flatnonzero(sources[blind].any(axis=0)).tolist():
            self.unproven(
                f"its monotonicity holds for {self._names[source]}", name, self._why(source)
            )

    def _claims_at(self, output: Signal, part: str) -> Iterator[Entry]:
        for source, name in enumerate(self._names):
            claims, moves = output.claims[:, source], output.moves[:, source]
            for way in np.flatnonzero(claims.any(axis=0)).tolist():
                others = moves[claims[:, way]] & (np.arange(4) != way)
                entry = Entry(
                    "monotonicity", _CLAIMS[way].format(name), part, Status.HOLDS, Scope.END_TO_END
                )
                if others.any() or len(self._orders[source]) > 1:
                    entry = dataclasses.replace(
                        entry, status=Status.UNPROVEN, detail=self._why(source)
                    )
                yield entry

    def _why(self, source: int) -> str:
        return (
            "; ".join(self._obstacles[source])
            or "its paths to the output disagree in sign or order"
        )
