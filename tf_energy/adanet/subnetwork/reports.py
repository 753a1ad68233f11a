"""What a builder tells later iterations about its subnetwork."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from tf_energy._checks import invalid

Scalar = bool | int | float | str


@dataclasses.dataclass(frozen=True)
class Report:
    """Facts to record once a subnetwork has trained.

    Attributes:
        hparams: Name to a number, bool or string.
        attributes: Name to such a value, or to a scalar tensor, a variable or a function without
            arguments, which is read after training.
        metrics: Name to a symbolic tensor, which is averaged over the data; or to a Keras metric
            or a function, either of which is given `(labels, logits)`.
    """

    hparams: Mapping[str, Scalar]
    attributes: Mapping[str, Any]
    metrics: Mapping[str, Any]

    def __post_init__(self) -> None:
        for value in self.hparams.values():
            if not isinstance(value, Scalar | np.generic):
                raise invalid("hparams", "Report", "numbers, bools or strings", value)
        for value in self.metrics.values():
            if not callable(value) and not keras.backend.is_keras_tensor(value):
                allowed = "symbolic tensors, Keras metrics or functions of (labels, logits)"
                raise invalid("metrics", "Report", allowed, value)


@dataclasses.dataclass(frozen=True)
class MaterializedReport:
    """A `Report` with plain values.

    Attributes:
        iteration_number: The iteration that built the subnetwork.
        name: Its builder's name.
        hparams: As reported.
        attributes: As read after training.
        metrics: As measured on the data.
        included_in_final_ensemble: Whether it was in the winner of its iteration.
    """

    iteration_number: int
    name: str
    hparams: Mapping[str, Scalar]
    attributes: Mapping[str, Scalar]
    metrics: Mapping[str, Any]
    included_in_final_ensemble: bool = False
