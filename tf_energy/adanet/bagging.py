"""The input streams of subnetworks that train on data of their own."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from tf_energy._runtime.distribution import Distribution
from tf_energy.adanet.proposal import Member
from tf_energy.estimator.streams import Stream


class Bagging:
    """Keeps a stream for each builder's name. The same input goes on where it left off."""

    def __init__(self, distribution: Distribution) -> None:
        self._distribution = distribution
        self._streams: dict[str, Stream] = {}
        self._stored: dict[str, Any] = {}

    def streams_of(self, members: Iterable[Member]) -> dict[str, Stream]:
        """Returns the stream of each member whose builder has a `train_input_fn`."""
        sources = {m.builder.name: getattr(m.builder, "train_input_fn", None) for m in members}
        return {name: self._open(name, s) for name, s in sources.items() if s is not None}

    def get_state(self) -> dict[str, Any]:
        """Returns each stream's fingerprint and position."""
        return self._stored | {n: [s.fingerprint, s.position] for n, s in self._streams.items()}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Continues from `get_state`."""
        self._streams, self._stored = {}, dict(state)

    def _open(self, name: str, source: Any) -> Stream:
        if name not in self._streams or self._streams[name].source is not source:
            fingerprint, position = self.get_state().get(name, (None, 0))
            stream = self._streams[name] = Stream(source, self._distribution)
            is_same = self._distribution.on_chief(lambda: stream.fingerprint == fingerprint)
            stream.seek(position if is_same else 0)
        return self._streams[name]
