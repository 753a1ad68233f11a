"""The `Facts` of a layer in which each output depends on a few inputs, its slots."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import keras
import numpy as np

from tf_energy.lattice.certificate import Facts, Status
from tf_energy.lattice.layers.base import Spans
from tf_energy.lattice.spec.inequalities import TOLERANCE


def limits(inputs: Spans) -> np.ndarray:
    """Returns the `(2, inputs)` lower and upper limits of all inputs, numbered as in `Facts`."""
    return np.hstack([[span.low.ravel(), span.high.ravel()] for span in keras.tree.flatten(inputs)])


def wired(facts: Facts, inputs: Spans, slots: np.ndarray) -> Facts:
    """Restates for all inputs some facts about the `(outputs, k)` inputs in `slots`.

    Their directions broadcast to `slots`. Their limits, one a unit, repeat along the outputs.
    """
    shape, rows = (len(slots), limits(inputs).shape[1]), np.arange(len(slots))[:, None]
    reaches, signs = np.zeros(shape, bool), np.zeros(shape, np.int8)
    reaches[rows, slots], signs[rows, slots] = True, facts.directions
    low, high = (np.resize(np.asarray(end, float), len(slots)) for end in (facts.low, facts.high))
    return dataclasses.replace(facts, directions=signs, reaches=reaches, low=low, high=high)


def on_grid(
    facts: Facts, inputs: Spans, slots: np.ndarray | None, sizes: Sequence[int], clips: bool
) -> Facts:
    """Like `wired`, for a lattice: what its vertices show is true only inside its grid."""
    inside = clips
    if not clips and slots is not None:
        least, most = limits(inputs)[:, slots] / (np.array(sizes) - 1)
        inside = bool((least >= -TOLERANCE).all() and (most <= 1 + TOLERANCE).all())
    if not inside:
        why = "it holds inside the grid, but `clip_inputs` is off and the inputs may leave it"
        entries = [
            dataclasses.replace(e, status=Status.UNPROVEN, detail=why)
            if e.status == Status.HOLDS
            else e
            for e in facts.entries
        ]
        facts = dataclasses.replace(facts, entries=entries, low=-np.inf, high=np.inf)
    return Facts(facts.entries) if slots is None else wired(facts, inputs, slots)
