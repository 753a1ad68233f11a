"""The models that the default search blends.

Each candidate is an additive part, with one curve a feature, plus lattices on curves of their own.
Penalties are priors: they weigh against the summed loss, so more rows give a freer model.
"""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from tf_energy.lattice.scikit.problem import Problem
from tf_energy.lattice.scikit.survey import Survey
from tf_energy.lattice.spec.features import Feature

_RANK = 6
# For a spiky feature's additive curve: the product of the priors on its slope and its roughness.
_SPIKE_PRIOR = 0.01
# Against differences between categories. Beyond a few it grows with their number, or a column of
# many would earn a slope by chance alone.
_CATEGORY_PRIOR, _FEW_CATEGORIES = 0.5, 10


@dataclasses.dataclass(frozen=True)
class Part:
    """Lattices with like settings.

    Attributes:
        lattices: How many, of several features each. 0 stands for one of each feature alone.
        keypoints: Of a calibrator. See `Survey.keypoints` for `density` and `guidance`.
        focus: See `Survey.arrangement`, for `pairing` too.
        unit: How far a lattice moves the standardized output when a vertex moves by 1.
        slope: The prior against the lattices' slopes.
        twist: The prior against their interactions.
        roughness: The prior against the calibrators' squared slopes.
        bend: The prior against their squared curvature.
    """

    lattices: int
    keypoints: int
    density: float = 0.5
    guidance: float = 0.6
    focus: float = 0.0
    pairing: float = 0.0
    unit: float = 0.3
    slope: float = 1.0
    twist: float = 0.0
    roughness: float = 0.01
    bend: float = 0.0

    def rank(self, survey: Survey) -> int:
        """Returns the number of features in a lattice."""
        return min(_RANK, len(survey.interacting)) if self.lattices else 1

    def draw(self, survey: Survey, functions: int, random: np.random.Generator) -> list[list[int]]:
        """Returns the features of each lattice of one output."""
        if not self.lattices:
            return [[column] for column in range(len(survey.spiky))]
        # Each class has lattices of its own, and few features have few ways to meet.
        count = min(math.ceil(self.lattices / math.sqrt(functions)), 4 * len(survey.interacting))
        return survey.arrangement(count, self.rank(survey), self.focus, self.pairing, random)

    def adapt(self, survey: Survey, column: int, feature: Feature) -> Feature:
        """Returns a feature with just the keypoints that this part uses."""
        if feature.categorical or self._follows_spikes(survey, column):
            return feature
        keypoints = survey.keypoints(column, self.keypoints, self.density, self.guidance)
        return dataclasses.replace(feature, keypoints=keypoints)

    def priors(
        self, survey: Survey, column: int, feature: Feature, rows: float
    ) -> dict[str, float]:
        """Returns the l2 amounts for an adapted feature, in a model that trains on so many rows."""
        spiky = self._follows_spikes(survey, column)
        roughness, bend = (_SPIKE_PRIOR / self.slope, 0) if spiky else (self.roughness, self.bend)
        # With these factors, a prior depends neither on the rank nor on the resolution.
        per_edge = self.unit**2 / 2 ** (self.rank(survey) - 1) / rows
        gaps = len(feature.keypoints) - 1
        crowding = max(1, (gaps + 1) / _FEW_CATEGORIES) if feature.categorical else 1
        return {
            "laplacian": self.slope * per_edge,
            "pair_torsion": math.sqrt(2 * self.twist * per_edge),
            "calib_laplacian": roughness * gaps / rows,
            "calib_hessian": bend * gaps**3 / rows,
            "calib_shrinkage": _CATEGORY_PRIOR * crowding / rows,
        }

    def _follows_spikes(self, survey: Survey, column: int) -> bool:
        return not self.lattices and survey.spiky[column]


CANDIDATES = (
    (  # Smooth curves, in lattices on the features that trees combine.
        Part(0, 24, density=0, guidance=0, unit=1.5, slope=1, roughness=2, bend=0.01),
        Part(24, 12, guidance=0.7, pairing=1, unit=0.5, slope=5, twist=5, bend=0.009),
    ),
    (  # Little that is additive: sharper curves of the important features interact freely.
        Part(0, 24, density=0, guidance=0, unit=1.5, slope=3, roughness=3, bend=0.03),
        Part(24, 16, focus=0.5, slope=3, twist=1, roughness=0.02, bend=0.0015),
    ),
    (  # Mostly additive, with detail where the rows are.
        Part(0, 24, guidance=0, unit=1.5, slope=0.6, roughness=0.1, bend=0.01),
        Part(24, 20, density=1, pairing=0.6, slope=2, twist=5, bend=0.005),
    ),
)
# It stands in for the first on a small table, where much of what the trees find is chance.
_UNGUIDED = (
    Part(0, 16, density=0, guidance=0, unit=1.5, slope=0.5, roughness=0.1, bend=0.01),
    Part(24, 8, density=0, guidance=0, slope=4, twist=2, roughness=0.02, bend=0.004),
)


def parts_for(problem: Problem) -> list[tuple[int, Part]]:
    """Returns each part after the number of its candidate."""
    candidates = (_UNGUIDED, *CANDIDATES[1:]) if problem.is_small else CANDIDATES
    return [(number, part) for number, parts in enumerate(candidates) for part in parts]
