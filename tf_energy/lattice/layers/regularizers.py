"""Smoothness penalties as Keras regularizers: `l1 * sum(|t|) + l2 * sum(t ** 2)` over terms `t`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import keras
import numpy as np
from keras import ops

from tf_energy._checks import check_choice, check_number, invalid
from tf_energy.lattice.ops import penalties
from tf_energy.lattice.ops.backend import (
    Tensor,
    Transform,
    as_tensor,
)
from tf_energy.lattice.serialization import Configurable, register
from tf_energy.lattice.spec.lattice_rules import LatticeRules
from tf_energy.lattice.spec.shapes import (
    is_list,
    per_input,
)


class _LatticeRegularizer(Configurable, keras.regularizers.Regularizer):
    _penalty: Callable[..., Tensor]

    def __init__(
        self,
        lattice_sizes: Sequence[int],
        l1: float | Sequence[float] = 0.0,
        l2: float | Sequence[float] = 0.0,
    ) -> None:
        owner = type(self).__name__
        self.lattice_sizes = LatticeRules.parse(owner, lattice_sizes).sizes
        self.l1, self.l2 = (
            per_input(argument, owner, amount, len(lattice_sizes), _amount)
            if is_list(amount)
            else _amount(argument, owner, amount)
            for argument, amount in (("l1", l1), ("l2", l2))
        )

    def __call__(self, x: Tensor) -> Tensor:
        """Returns the penalty of a `(vertices, units)` kernel."""
        amounts = (np.array(a)[:, None] if np.ndim(a) else a for a in (self.l1, self.l2))
        return self._penalty(as_tensor(x), self.lattice_sizes, *amounts)


@register
class LatticeLaplacianRegularizer(_LatticeRegularizer):
    """Flattens a `(vertices, units)` lattice kernel: penalizes the steps between neighbours.

    Args:
        lattice_sizes: The number of vertices along each input.
        l1: The weight of the sum of absolute steps: one number, or a list with one for each input.
        l2: The weight of the sum of their squares, likewise.

    >>> float(LatticeLaplacianRegularizer([3], l2=1.0)(np.float32([[0], [1], [3]])))
    5.0
    """

    _penalty = staticmethod(penalties.laplacian)


@register
class TorsionRegularizer(_LatticeRegularizer):
    """Makes a `(vertices, units)` lattice kernel additive: penalizes the twist of each face.

    A twist is `w[0, 0] - w[0, 1] - w[1, 0] + w[1, 1]`. With a list of weights, a face gets the
    product of those of its two inputs.

    Args:
        lattice_sizes: The number of vertices along each input.
        l1: The weight of the sum of absolute twists: one number, or a list with one for each input.
        l2: The weight of the sum of their squares, likewise.

    >>> float(TorsionRegularizer([2, 2], l1=1.0)(np.float32([[0], [1], [1], [5]])))
    3.0
    """

    _penalty = staticmethod(penalties.torsion)


class _CurveRegularizer(Configurable, keras.regularizers.Regularizer):
    _order: int

    def __init__(self, l1: float = 0.0, l2: float = 0.0, is_cyclic: bool = False) -> None:
        owner = type(self).__name__
        self.l1, self.l2 = _amount("l1", owner, l1), _amount("l2", owner, l2)
        self.is_cyclic = is_cyclic

    def __call__(self, x: Tensor) -> Tensor:
        """Returns the penalty of a `(keypoints, units)` kernel of a first output and rises."""
        rises = as_tensor(x)[1:]
        if self.is_cyclic:
            rises = ops.concatenate([rises, -ops.sum(rises, axis=0, keepdims=True)], axis=0)
        return penalties.curve_penalty(
            rises, self._order - 1, self.l1, self.l2, cyclic=self.is_cyclic
        )


@register
class CurveLaplacianRegularizer(_CurveRegularizer):
    """Flattens a calibrator: penalizes the first differences of its outputs.

    The `(keypoints, units)` kernel holds the first output and then the rise of each segment.

    Args:
        l1: The weight of the sum of absolute differences.
        l2: The weight of the sum of their squares.
        is_cyclic: Whether the curve closes, with one more segment back to its first output.

    >>> float(CurveLaplacianRegularizer(l2=1.0)(np.float32([[9], [1], [2]])))
    5.0
    """

    _order = penalties.CURVE_ORDERS["laplacian"]


@register
class HessianRegularizer(_CurveRegularizer):
    """Straightens a calibrator: penalizes the second differences of its outputs.

    The `(keypoints, units)` kernel holds the first output and then the rise of each segment.

    Args:
        l1: The weight of the sum of absolute differences.
        l2: The weight of the sum of their squares.
        is_cyclic: Whether the curve closes, with one more segment back to its first output.

    >>> float(HessianRegularizer(l2=1.0)(np.float32([[9], [1], [1], [3]])))
    4.0
    """

    _order = penalties.CURVE_ORDERS["hessian"]


@register
class WrinkleRegularizer(_CurveRegularizer):
    """Smooths a calibrator: penalizes the third differences of its outputs.

    The `(keypoints, units)` kernel holds the first output and then the rise of each segment.

    Args:
        l1: The weight of the sum of absolute differences.
        l2: The weight of the sum of their squares.
        is_cyclic: Whether the curve closes, with one more segment back to its first output.

    >>> float(WrinkleRegularizer(l1=1.0)(np.float32([[9], [1], [2], [3], [7]])))
    3.0
    """

    _order = penalties.CURVE_ORDERS["wrinkle"]


def lattice_regularizers(owner: str, value: object, sizes: Sequence[int]) -> list[Transform]:
    """Reads the `kernel_regularizer` of a lattice."""
    named = {"laplacian": LatticeLaplacianRegularizer, "torsion": TorsionRegularizer}
    return parse_regularizers(owner, value, named=named, lattice_sizes=sizes)


def curve_regularizers(owner: str, value: object, is_cyclic: bool) -> list[Transform]:
    """Reads the `kernel_regularizer` of a calibrator."""
    named = {
        "laplacian": CurveLaplacianRegularizer,
        "hessian": HessianRegularizer,
        "wrinkle": WrinkleRegularizer,
    }
    return parse_regularizers(owner, value, named=named, is_cyclic=is_cyclic)


def parse_regularizers(
    owner: str,
    value: object,
    argument: str = "kernel_regularizer",
    named: Mapping[str, type] | None = None,
    **context: object,
) -> list[Transform]:
    """Reads one or a list of Keras regularizers and `(name, l1, l2)` tuples."""
    if value is None:
        return []
    entries = value if isinstance(value, list | tuple) else [value]
    is_tuple = len(entries) > 1 and isinstance(entries[0], str) and not _is_keras(entries[1])
    regularizers = []
    for entry in [value] if is_tuple else entries:
        if not isinstance(entry, list | tuple):
            regularizers.append(keras.regularizers.get(entry))
        elif named and len(entry) == 3:
            kind = named[check_choice(argument, owner, str(entry[0]).lower(), named)]
            regularizers.append(kind(l1=entry[1], l2=entry[2], **context))
        else:
            allowed = "Keras regularizers" + " or (name, l1, l2) tuples" * bool(named)
            raise invalid(argument, owner, allowed, entry)
    return regularizers


def _is_keras(value: object) -> bool:
    return callable(value) or isinstance(value, str | Mapping)


def _amount(argument: str, owner: str, value: object) -> float:
    return check_number(argument, owner, 0 if value is None else value, minimum=0)
