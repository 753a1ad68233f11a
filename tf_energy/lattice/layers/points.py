"""Layers that read points of several coordinates: lattices and weighted sums."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from tf_energy._checks import invalid
from tf_energy.lattice.layers import base
from tf_energy.lattice.layers.base import Shape, Shapes, Spans, Tensors
from tf_energy.lattice.ops.backend import (
    Tensor,
    transposed,
)
from tf_energy.lattice.ops.interpolation import Edge


class _Layout(NamedTuple):
    """Inputs of shape `(*leading, [units,] rank)`, with the units if each has its own points."""

    leading: Shape
    rank: int
    per_unit: bool


class PointLayer(base.ConstrainedLayer):
    """A layer whose inputs and outputs are shaped as `Lattice` describes."""

    # The number of coordinates. If the arguments do not give it, it is 0 until the first inputs do.
    _rank = 0

    def build(self, input_shape: Shapes) -> None:
        """Checks the shape of the inputs, where `(inputs,)` stands for one row."""
        first, *others = base.shape_list(input_shape)
        is_row = len(first) == 1 and not others
        self._rank = self._layout((None, *first) if is_row else input_shape).rank

    def call(self, inputs: Tensors, training: bool | None = None) -> Tensor:
        """Returns the output of each unit at each point."""
        leading, rank, per_unit = self._layout(base.shapes_of(inputs))
        x, shape = base.joined(inputs, self.compute_dtype), [self.units] * per_unit + [rank]
        flat = x if list(x.shape[1:]) == shape else ops.reshape(x, [-1, *shape])
        outputs = self._at_points(flat, training, listed=isinstance(inputs, list | tuple))
        if len(leading) == 1:
            return outputs
        return ops.reshape(outputs, (*ops.shape(x)[: len(leading)], self.units))

    def compute_output_shape(self, input_shape: Shapes) -> Shape:
        """Returns `(batch, ..., units)`."""
        return (*self._layout(input_shape).leading, self.units)

    def _at_points(self, x: Tensor, training: bool | None, listed: bool) -> Tensor:
        """Maps `(points, [units,] rank)` to `(points, units)`; `listed` if it came as a list."""
        raise NotImplementedError

    def _layout(self, shapes: Shapes) -> _Layout:
        parts, units = base.shape_list(shapes), self.units
        *leading, width = parts[0] or (None,)
        listed = len(parts) > 1
        rank = len(parts) if listed else width or 0
        fits = leading and rank and self._rank in (0, rank)
        if listed:
            fits = fits and all(part[1:] == (*leading[1:], 1) for part in parts)
        has_unit_axis = units > 1 and len(leading) > 1
        if not fits or (has_unit_axis and leading[-1] not in (1, units)):
            middle, last = f"{units} or 1, " * (units > 1), self._rank or "inputs"
            allowed = (
                f"of shape (batch, {last}) or (batch, ..., {middle}{last}), or a list with a "
                "tensor for each input and a last axis of 1"
            )
            raise invalid("inputs", type(self).__name__, allowed, parts if listed else parts[0])
        per_unit = has_unit_axis and leading.pop() == units
        return _Layout(tuple(leading), int(rank), bool(per_unit))

    def _slots(self, inputs: Spans) -> np.ndarray:
        """The `(outputs, rank)` inputs of each output, numbered as in `Facts`."""
        shapes = [(None, *span.low.shape) for span in keras.tree.flatten(inputs)]
        leading, rank, per_unit = self._layout(shapes)
        points = math.prod(size or 1 for size in leading[1:]) * (self.units if per_unit else 1)
        numbers = np.arange(points * rank)
        slots = numbers.reshape(rank, points).T if len(shapes) > 1 else numbers.reshape(points, -1)
        return slots if per_unit else np.repeat(slots, self.units, axis=0)


def coordinates(flat: Tensor, units: int) -> Tensor:
    """Returns `(points, [units,] rank)` inputs as `(rank, units, points)`."""
    rank = flat.shape[-1]
    if len(flat.shape) == 3:
        # Transposing a matrix is several times faster than reversing three axes.
        columns = transposed(ops.reshape(flat, [-1, units * rank]))
        return transposed(ops.reshape(columns, [units, rank, -1]), [1, 0, 2])
    shared = transposed(flat)[:, None]
    return ops.tile(shared, [1, units, 1]) if units > 1 else shared


def edge_of(clip: bool, sizes: Sequence[int], listed: bool = False) -> Edge:
    """Returns what a lattice does outside its grid; `listed` if its inputs came one by one."""
    return "clip" if clip else "fade" if listed or max(sizes) > 2 else "extrapolate"
