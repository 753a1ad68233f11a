"""What the parts of a premade model report to its certificate."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import numpy as np

from tf_energy.lattice.spec.inequalities import Measurement, bound_inequalities, measure


@dataclasses.dataclass(frozen=True)
class Finding:
    """How well one part obeys one rule.

    Attributes:
        measurement: The rule and its worst violation.
        part: The part, in words.
        names: The feature behind each of the part's inputs. If the rule names none of them, every
            proof rests on it.
        scale: Output units in one unit of the part's weights.
    """

    measurement: Measurement
    part: str
    names: tuple[str, ...] = ()
    scale: float = 1.0

    @property
    def features(self) -> tuple[str, ...]:
        """The features that the rule is about."""
        return tuple(self.names[axis] for axis in self.measurement.axes) if self.names else ()


def bounded(weights: np.ndarray, bounds: tuple[float, float], part: str) -> Iterator[Finding]:
    """Yields how well `weights` stay inside the finite ones of two bounds."""
    for measurement in measure(bound_inequalities(weights.size, *bounds), weights, "weights"):
        yield Finding(measurement, part)
