"""The `Facts` of a layer in which each output depends on a few inputs."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from numpy.typing import ArrayLike

from tf_energy.lattice.certificate import Entry, Facts, Status
from tf_energy.lattice.layers.points import Layout
from tf_energy.lattice.spec.inequalities import TOLERANCE


def limits(inputs: Any) -> tuple[np.ndarray, np.ndarray]:
    """Returns the lower and upper limits of all inputs, numbered as in `Facts`."""
    spans = keras.tree.flatten(inputs)
    return np.concatenate([s.low.ravel() for s in spans]), np.concatenate(
        [s.high.ravel() for s in spans]
    )


def point_slots(owner: str, inputs: Any, units: int) -> np.ndarray:
    """Returns the `Layout.slots` of a layer that was called on these spans."""
    shapes = [(None, *span.low.shape) for span in keras.tree.flatten(inputs)]
    return Layout.of(owner, shapes, units, None).slots(len(shapes))


def wired(
    entries: Sequence[Entry],
    inputs: Any,
    slots: np.ndarray,
    directions: ArrayLike,
    low: ArrayLike = -np.inf,
    high: ArrayLike = np.inf,
    **others: Any,
) -> Facts:
    """Returns the facts for `(outputs, k)` slots, each an input with a direction.

    `directions` broadcasts to `slots`. `low` and `high`, one a unit, repeat along the outputs.
    """
    shape = (len(slots), len(limits(inputs)[0]))
    rows = np.arange(len(slots))[:, None]
    reaches, signs = np.zeros(shape, bool), np.zeros(shape, np.int8)
    reaches[rows, slots], signs[rows, slots] = True, directions
    low, high = (np.resize(np.asarray(end, float), len(slots)) for end in (low, high))
    return Facts(entries, signs, reaches=reaches, low=low, high=high, **others)


def on_grid(
    entries: Sequence[Entry],
    inputs: Any,
    slots: np.ndarray | None,
    sizes: Sequence[int],
    clips: bool,
    directions: ArrayLike,
    low: ArrayLike,
    high: ArrayLike,
    **others: Any,
) -> Facts:
    """Like `wired`, for a lattice: what its vertices show is true only inside its grid."""
    inside = clips
    if not clips and slots is not None:
        least, most = (end[slots] / (np.array(sizes) - 1) for end in limits(inputs))
        inside = bool((least >= -TOLERANCE).all() and (most <= 1 + TOLERANCE).all())
    if not inside:
        why = "it holds inside the grid, but `clip_inputs` is off and the inputs may leave it"
        entries = [
            dataclasses.replace(e, status=Status.UNPROVEN, detail=why)
            if e.status == Status.HOLDS
            else e
            for e in entries
        ]
        low, high = -np.inf, np.inf
    return (
        Facts(entries)
        if slots is None
        else wired(entries, inputs, slots, directions, low, high, **others)
    )
