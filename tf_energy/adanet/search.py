"""The state of a search: closed iterations, the incumbent and the streams, and their rebuilding."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Iterable, Sequence

import keras

from tf_energy._checks import invalid
from tf_energy._runtime import internals
from tf_energy._runtime.distribution import Distribution
from tf_energy._runtime.records import State
from tf_energy.adanet.proposal import (
    BuiltEnsemble,
    BuiltSubnetwork,
    Part,
    Proposal,
    SearchSpace,
    describe,
)
from tf_energy.adanet.selection import HistoryRow
from tf_energy.adanet.subnetwork import MaterializedReport
from tf_energy.estimator import checkpoints, graphs
from tf_energy.estimator.inputs import Input
from tf_energy.estimator.streams import Stream

# For each layer whose weights a search has frozen, the token of that search.
_FROZEN_BY: weakref.WeakKeyDictionary[keras.Layer, object] = weakref.WeakKeyDictionary()


class SearchState:
    """What the closed iterations have left.

    A checkpoint holds weights and outcomes but no code. Resuming asks the generator again, builds
    only the winners, and refuses if they are not what was stored.

    Attributes:
        incumbent: The best ensemble so far, frozen.
        reports: Those of every subnetwork so far.
    """

    def __init__(self, space: SearchSpace) -> None:
        self.space = space
        self.incumbent: BuiltEnsemble | None = None
        self.reports: list[MaterializedReport] = []
        self._records: list[State] = []
        self._needed: list[BuiltSubnetwork] = []
        self._token = object()

    @property
    def iterations(self) -> int:
        """How many iterations are closed."""
        return len(self._records)

    @property
    def steps(self) -> int:
        """The steps that they took."""
        return sum(record["steps"] for record in self._records)

    @property
    def rows(self) -> list[HistoryRow]:
        """Their rows of the history."""
        return [row for record in self._records for row in record["rows"]]

    def propose(self) -> Proposal:
        """Returns the search space of the next iteration."""
        return Proposal(self.space, self.iterations, self.incumbent, self.reports)

    def check_layers(self, proposal: Proposal) -> None:
        """Refuses layers that another search has frozen. Thawing them would change its model."""
        for part in proposal.parts:
            for layer in part.layers:
                if not layer.trainable and _FROZEN_BY.get(layer, self._token) is not self._token:
                    allowed = (
                        "new, not trained and frozen by another estimator (make them in "
                        "`build_subnetwork`, or make a new builder)"
                    )
                    raise invalid("layers", repr(part.name), allowed, layer.name)

    def close(
        self,
        proposal: Proposal,
        winner: BuiltEnsemble,
        steps: int,
        rows: Sequence[HistoryRow],
        reports: Iterable[MaterializedReport],
    ) -> None:
        """Records an iteration, freezes its winner, and lets go of all the rest."""
        grew = winner is not self.incumbent
        record = {
            "steps": steps,
            "rows": list(rows),
            "reports": [dataclasses.asdict(report) for report in reports],
            "candidates": list(proposal.plans),
            "winner": winner.name if grew else None,
            "layers": describe(_new_parts(proposal, winner)) if grew else None,
            "weights": checkpoints.values_of(winner.variables) if grew else None,
        }
        self._advance(proposal, winner, record)

    def get_state(self) -> State:
        """Returns the outcomes, and the weights of the members that the incumbent depends on."""
        members = {member.name: checkpoints.values_of(member.variables) for member in self._needed}
        return {"iterations": self._records, "members": members}

    def set_state(self, state: State) -> None:
        """Replays the stored iterations, without training."""
        for record in state["iterations"]:
            proposal, winner = self.propose(), self.incumbent
            proposal.check_candidates(record["candidates"])
            if record["winner"] is not None:
                winner = proposal.candidate(record["winner"])
                parts = _new_parts(proposal, winner)
                checkpoints.check_same("layers", record["layers"], describe(parts))
                weights = {**state["members"], winner.name: record["weights"]}
                for part in parts:
                    if part.name in weights:
                        checkpoints.assign(part.name, part.variables, weights[part.name])
            assert winner is not None
            self._advance(proposal, winner, record)

    def _advance(self, proposal: Proposal, winner: BuiltEnsemble, record: State) -> None:
        for part in _new_parts(proposal, winner):
            part.summary.close()
            for layer in part.layers:
                if layer.trainable_variables or layer in _FROZEN_BY:
                    _FROZEN_BY[layer] = self._token
                layer.trainable = False
        # A pruned member stays if one that is kept reads its tensors.
        candidates = [*self._needed, *proposal.members.values()]
        self._needed = [member for member in candidates if member.nodes & winner.graph]
        internals.forget_calls(graphs.symbolic(self.space.features), winner.graph)
        self.incumbent = winner
        self.reports += [MaterializedReport(**report) for report in record["reports"]]
        self._records.append(record)


class Bagging:
    """The streams of builders that have input of their own. Each goes on where it left off."""

    def __init__(self, distribution: Distribution) -> None:
        self._distribution = distribution
        self._streams: dict[str, Stream] = {}
        self._stored: State = {}

    def streams_of(self, members: Iterable[BuiltSubnetwork]) -> dict[str, Stream]:
        """Returns the stream of each member whose builder has a `train_input_fn`."""
        sources = {m.builder.name: getattr(m.builder, "train_input_fn", None) for m in members}
        return {name: self._open(name, s) for name, s in sources.items() if s is not None}

    def get_state(self) -> State:
        """Returns each stream's fingerprint and position."""
        return self._stored | {n: [s.fingerprint, s.position] for n, s in self._streams.items()}

    def set_state(self, state: State) -> None:
        """Continues from `get_state`."""
        self._streams, self._stored = {}, dict(state)

    def _open(self, name: str, source: Input) -> Stream:
        if name not in self._streams or self._streams[name].source is not source:
            fingerprint, position = self.get_state().get(name, (None, 0))
            stream = self._streams[name] = Stream(source, self._distribution)
            is_same = self._distribution.on_chief(lambda: stream.fingerprint == fingerprint)
            stream.seek(position if is_same else 0)
        return self._streams[name]


def _new_parts(proposal: Proposal, winner: BuiltEnsemble) -> list[Part]:
    return [*(member for member in proposal.members.values() if member in winner.members), winner]
