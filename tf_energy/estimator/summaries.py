"""TensorBoard summaries, each model's in a folder of its own."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import urllib.parse
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TypeAlias

import tensorflow as tf
from numpy.typing import ArrayLike

SummaryValue: TypeAlias = tf.Tensor | ArrayLike | Callable[[], tf.Tensor | ArrayLike]


class Summary:
    """Collects what to show in TensorBoard for one model, subnetwork or ensemble.

    A value is a number, a variable, a function without arguments, or a symbolic tensor, which
    is computed on some training rows. It is read each time that summaries are written.

    Args:
        folder: Where to write; `None` to write nothing.

    >>> summary = Summary()  # A builder gets one as its argument `summary`.
    >>> rate = tf.Variable(0.1)
    >>> summary.scalar("rate", rate)
    >>> summary.histogram("noise", lambda: tf.random.normal([100]), buckets=10)
    """

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder
        self._entries: dict[str, tuple[Callable[..., object], SummaryValue]] = {}
        self._writer: tf.summary.SummaryWriter | None = None

    def scalar(
        self,
        name: str,
        tensor: SummaryValue,
        family: str | None = None,
        description: str | None = None,
    ) -> None:
        """Shows a curve.

        Args:
            name: Its tag.
            tensor: A value of any shape, whose mean is shown.
            family: A prefix of the tag, by which TensorBoard groups charts.
            description: Markdown to show with it.
        """

        def write(tag: str, value: SummaryValue) -> None:
            tf.summary.scalar(tag, tf.reduce_mean(tf.cast(value, "float32")), None, description)

        self._add(write, name, tensor, family)

    def histogram(
        self,
        name: str,
        values: SummaryValue,
        family: str | None = None,
        description: str | None = None,
        *,
        buckets: int | None = None,
    ) -> None:
        """Shows a distribution.

        Args:
            name: Its tag.
            values: A value of any shape.
            family: A prefix of the tag.
            description: Markdown to show with it.
            buckets: How many bars; by default 30.
        """
        options = {"buckets": buckets, "description": description}
        self._add(tf.summary.histogram, name, values, family, **options)

    def image(
        self,
        name: str,
        tensor: SummaryValue,
        max_outputs: int = 3,
        family: str | None = None,
        description: str | None = None,
    ) -> None:
        """Shows up to `max_outputs` of `(batch, height, width, channels)` images. See `scalar`."""
        options = {"max_outputs": max_outputs, "description": description}
        self._add(tf.summary.image, name, tensor, family, **options)

    def audio(
        self,
        name: str,
        tensor: SummaryValue,
        sample_rate: int,
        max_outputs: int = 3,
        family: str | None = None,
        description: str | None = None,
    ) -> None:
        """Plays up to `max_outputs` of `(batch, frames, channels)` sounds. See `scalar`."""
        options = {"max_outputs": max_outputs, "description": description}
        self._add(tf.summary.audio, name, tensor, family, sample_rate=sample_rate, **options)

    @property
    def values(self) -> list[SummaryValue]:
        """The values that were added."""
        return [value for _, value in self._entries.values()]

    @contextlib.contextmanager
    def as_default(self, step: int) -> Iterator[None]:
        """Sends `tf.summary` calls to this summary's folder."""
        if self.folder is None:
            yield
            return
        if self._writer is None:
            self._writer = tf.summary.create_file_writer(str(self.folder))
        with self._writer.as_default(step):
            yield

    def write(
        self,
        step: int,
        results: Mapping[str, object],
        values: list[SummaryValue] | None = None,
        prefix: str = "",
    ) -> None:
        """Writes numbers or text by name, and the added entries if their `values` are given."""
        if self.folder is None:
            return
        with self.as_default(step):
            for name, result in results.items():
                if isinstance(result, str):  # Indented, so that it is not read as Markdown.
                    tf.summary.text(prefix + name, f"    {result}")
                elif isinstance(result, int | float):
                    tf.summary.scalar(prefix + name, result)
            for (tag, (write, _)), value in zip(self._entries.items(), values or (), strict=False):
                write(tag, tf.convert_to_tensor(value() if callable(value) else value))

    def close(self) -> None:
        """Closes the event file. A later write opens another."""
        if self._writer is not None:
            self._writer.close()
            self._writer = None

    def _add(
        self,
        write: Callable[..., object],
        name: str,
        value: SummaryValue,
        family: str | None,
        **options: object,
    ) -> None:
        tag = f"{family}/{name}" if family else name
        self._entries[tag] = functools.partial(write, **options), value


def folder_name(name: str) -> str:
    """Returns a user's text as one harmless path component."""
    quoted = urllib.parse.quote(name, safe="")
    if len(quoted) <= 200:
        return quoted
    return f"{quoted[:180]}-{hashlib.sha256(name.encode()).hexdigest()[:16]}"
