"""What a layer or model tells `certify` about itself."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from tf_energy.estimator.inputs import Nested
from tf_energy.lattice.certificate.records import Entry


@dataclasses.dataclass(frozen=True, eq=False)
class Span:
    """Limits on one row of a tensor: two arrays in the shape of a row, infinite where unknown."""

    low: np.ndarray
    high: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Facts:
    """The answer of a layer's `shape_facts(inputs)` method.

    `inputs` is the structure that the layer was called on, with a `Span` for each tensor, or
    `None` when the layer is certified alone; then only `entries` is read. Below, inputs and
    outputs are numbered through one row of each tensor, in `keras.tree.flatten` order (which sorts
    a dict by its keys).

    Attributes:
        entries: The layer's own verdicts, scoped as if it were the whole model. If one that is
            about monotonicity does not hold, nothing is proved through the layer.
        directions: Broadcasts to `(outputs, inputs)`: 1 where the output never falls as the input
            grows, -1 where it never rises, 0 where that is not known.
        declared: Whether those directions are rules that the user asked for, to be proved end to
            end. False for a layer that merely passes them on, such as a sum.
        insists: Whether a declared direction on an input that has none itself is reported as
            unproven. False if the signs also serve another purpose, such as bounds.
        absorbs: Inputs under some other rule, such as unimodality, that a monotone calibrator in
            front of them serves. Its monotonicity is then not expected to last to the output.
        reaches: Broadcasts to `(outputs, inputs)`: False where an input has no effect at all.
        low: Broadcasts to `(outputs,)`: proven lower limits.
        high: Likewise, upper limits.
        orders: For an input whose direction is along an order of categories, its pairs.
        sentinels: For an input with values that stand for "missing", those values.
    """

    entries: Sequence[Entry] = ()
    directions: ArrayLike = 0
    declared: bool = True
    reaches: ArrayLike = True
    low: ArrayLike = -math.inf
    high: ArrayLike = math.inf
    orders: Mapping[int, Collection[Sequence[int]]] = dataclasses.field(default_factory=dict)
    sentinels: Mapping[int, ArrayLike] = dataclasses.field(default_factory=dict)
    insists: bool = True
    absorbs: Sequence[int] = ()


@functools.singledispatch
def facts_of(layer: object, inputs: Nested[Span] | None) -> Facts | None:
    """Returns what is known of a layer, or `None`.

    By default it asks the layer's `shape_facts` method. For a class that cannot have one,
    decorate a function of the same two arguments with `@facts_of.register(TheClass)`.
    """
    return layer.shape_facts(inputs) if hasattr(layer, "shape_facts") else None


def affine_limits(
    weights: np.ndarray, bias: ArrayLike, low: np.ndarray, high: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the range of `sum(weights * x, axis=1) + bias` for `x` in `[low, high]`."""
    with np.errstate(invalid="ignore"):
        ends = np.where(weights == 0, 0, [weights * low, weights * high])
        return ends.min(axis=0).sum(axis=1) + bias, ends.max(axis=0).sum(axis=1) + bias
