"""How the inputs of a lattice or a linear layer are laid out."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from tf_energy._checks import invalid
from tf_energy.lattice.layers.base import is_one_shape
from tf_energy.lattice.ops.backend import (
    Tensor,
    transposed,
)
from tf_energy.lattice.ops.interpolation import Edge


@dataclasses.dataclass(frozen=True)
class Layout:
    """The shape of some inputs: `(*leading, [units,] rank)`, in one tensor or one an axis.

    Attributes:
        leading: The batch axes.
        units: The number of outputs for each point.
        rank: The number of coordinates.
        per_unit: Whether each unit has coordinates of its own.
    """

    leading: tuple[int | None, ...]
    units: int
    rank: int
    per_unit: bool

    @classmethod
    def of(cls, owner: str, shapes: Any, units: int, rank: int | None) -> Layout:
        """Reads a shape, or a list of shapes that end in 1. `rank=None` accepts any number."""
        parts = [tuple(shapes)] if is_one_shape(shapes) else [tuple(shape) for shape in shapes]
        *leading, width = parts[0] or (None,)
        listed = len(parts) > 1
        found = len(parts) if listed else width
        fits = leading and found and rank in (None, found)
        if listed:
            fits = fits and all(part[1:] == (*leading[1:], 1) for part in parts)
        has_unit_axis = units > 1 and len(leading) > 1
        if not fits or (has_unit_axis and leading[-1] not in (1, units)):
            middle, last = f"{units} or 1, " * (units > 1), rank or "inputs"
            allowed = (
                f"of shape (batch, {last}) or (batch, ..., {middle}{last}), or a list with a "
                "tensor for each input and a last axis of 1"
            )
            raise invalid("inputs", owner, allowed, parts if listed else parts[0])
        per_unit = has_unit_axis and leading[-1] == units
        return cls(
            tuple(leading[:-1] if has_unit_axis else leading), units, int(found or 0), per_unit
        )

    @property
    def output_shape(self) -> tuple[int | None, ...]:
        """`(*leading, units)`."""
        return (*self.leading, self.units)

    def flatten(self, inputs: Tensor) -> Tensor:
        """Returns joined inputs as `(points, units, rank)`, or `(points, rank)` if shared."""
        shape = [self.units, self.rank] if self.per_unit else [self.rank]
        return inputs if list(inputs.shape[1:]) == shape else ops.reshape(inputs, [-1, *shape])

    def restore(self, outputs: Tensor, inputs: Tensor) -> Tensor:
        """Returns `(points, units)` outputs in the `output_shape` for these joined inputs."""
        if len(self.leading) == 1:
            return outputs
        return ops.reshape(outputs, (*ops.shape(inputs)[: len(self.leading)], self.units))

    def slots(self, tensors: int) -> np.ndarray:
        """Returns `(outputs, rank)`: the inputs of each output, numbered as in `Facts`."""
        points = math.prod(size or 1 for size in self.leading[1:]) * (
            self.units if self.per_unit else 1
        )
        numbers = np.arange(points * self.rank)
        slots = numbers.reshape(self.rank, points).T if tensors > 1 else numbers.reshape(points, -1)
        return slots if self.per_unit else np.repeat(slots, self.units, axis=0)


def coordinates(flat: Tensor, units: int) -> Tensor:
    """Returns the result of `Layout.flatten` as `(rank, units, points)`."""
    rank = flat.shape[-1]
    if len(flat.shape) == 3:
        # Transposing a matrix is several times faster than reversing three axes.
        columns = transposed(ops.reshape(flat, [-1, units * rank]))
        return transposed(ops.reshape(columns, [units, rank, -1]), [1, 0, 2])
    shared = transposed(flat)[:, None]
    return ops.tile(shared, [1, units, 1]) if units > 1 else shared


def batched(shapes: Any) -> Any:
    """Returns the shapes that `build` was given, where `(inputs,)` stands for one row."""
    return (None, *shapes) if len(shapes) == 1 and is_one_shape(shapes) else shapes


def shapes_of(inputs: Any) -> Any:
    """Returns the shape of a tensor or the shapes of a list of them."""
    if isinstance(inputs, list | tuple):
        return [tuple(tensor.shape) for tensor in inputs]
    return tuple(inputs.shape)


def floats(inputs: Any, dtype: str) -> list[Tensor]:
    """Returns the tensors of any structure in `dtype`. Most calls bring one that needs nothing."""
    if ops.is_tensor(inputs) and inputs.dtype == dtype:
        return [inputs]
    return [ops.cast(tensor, dtype) for tensor in keras.tree.flatten(inputs)]


def joined(inputs: Any, dtype: str) -> Tensor:
    """Returns a tensor, or any structure of them side by side, as floats."""
    parts = floats(inputs, dtype)
    return ops.concatenate(parts, axis=-1) if len(parts) > 1 else parts[0]


def edge_of(clip: bool, sizes: Sequence[int], listed: bool = False) -> Edge:
    """Returns what a lattice does outside its grid; `listed` if its inputs came one by one."""
    return "clip" if clip else "fade" if listed or max(sizes) > 2 else "extrapolate"
