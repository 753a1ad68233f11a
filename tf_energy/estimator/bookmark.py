"""Where training left its input, so that the next `train` goes on from there."""

from __future__ import annotations

from typing import Any

from tf_energy._runtime.distribution import Distribution
from tf_energy.estimator.inputs import Input
from tf_energy.estimator.streams import Stream


class Bookmark:
    """The position in the latest training input.

    Attributes:
        stream: The input that this process last trained on, if any.
        stored: What `get_state` gave in an earlier process.
    """

    def __init__(self, distribution: Distribution, sample_rows: int) -> None:
        self._distribution, self._sample_rows = distribution, sample_rows
        self.stream: Stream | None = None
        self.stored: dict[str, Any] = {"fingerprint": None, "position": 0, "is_partway": False}

    def open(self, input_fn: Input, resumed: bool) -> Stream:
        """Opens the input where an interrupted call, or the last one on the same rows, left it."""
        live = self.stream if self.stream and self.stream.source is input_fn else None
        if live and not resumed and not callable(input_fn):
            return live
        stream, earlier = Stream(input_fn, self._distribution, self._sample_rows), self.get_state()
        is_same = self._distribution.on_chief(lambda: stream.fingerprint == earlier["fingerprint"])
        goes_on = is_same and earlier["is_partway"]
        if live and not resumed and goes_on:
            return live
        if resumed or goes_on:
            stream.seek(earlier["position"])
        return stream

    def get_state(self) -> dict[str, Any]:
        """Returns which input it is, and how far it has been read."""
        if (stream := self.stream) is None:
            return self.stored
        is_partway = stream.length is None or stream.position % stream.length > 0
        position, fingerprint = stream.position, stream.fingerprint
        return {"fingerprint": fingerprint, "position": position, "is_partway": is_partway}
