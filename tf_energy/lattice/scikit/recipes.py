"""The models that the default search tries.

Each candidate is an additive part, with one curve a feature, plus lattices on coarser curves.
Penalties are priors: they weigh against the summed loss, so more rows give a freer model.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from tf_energy._checks import invalid
from tf_energy.lattice.arrangement import random_arrangement
from tf_energy.lattice.configs import (
    CalibratedLatticeEnsembleConfig,
    FeatureConfig,
    RegularizerConfig,
)
from tf_energy.lattice.features.columns import as_column
from tf_energy.lattice.features.schema import is_categorical
from tf_energy.lattice.premade.from_data import resolve_features
from tf_energy.lattice.scikit.problem import Problem
from tf_energy.lattice.scikit.screening import screened_arrangement

_FINEST_KEYPOINTS = 128
# Rarer categories share the output for unseen ones.
_MAX_CATEGORIES = 2000
# A feature with more categories is only additive: a table for each use would mostly hold noise.
_MAX_INTERACTING_CATEGORIES = 100


@dataclasses.dataclass(frozen=True)
class Part:
    """One premade ensemble in a candidate.

    Attributes:
        keypoints: The most keypoints of a calibrator.
        rank: Features in a lattice; 1 for the additive part.
        lattices: How many, unless the part is additive.
        screened: Whether trees choose the features that meet, instead of chance.
        unit: How far a lattice moves the standardized output when a vertex moves by 1.
        slope: The prior against the lattices' slopes.
        twist: The prior against their interactions.
        roughness: The prior against the calibrators' squared slopes.
        bend: The prior against their squared curvature.
    """

    keypoints: int
    rank: int = 1
    lattices: int = 0
    screened: bool = False
    unit: float = 1.0
    slope: float = 0.5
    twist: float = 0.0
    roughness: float = 0.0
    bend: float = 0.0


CANDIDATES = (
    (
        Part(_FINEST_KEYPOINTS, unit=5, roughness=0.3),
        Part(8, 6, 24, unit=0.6, slope=4, twist=2, roughness=0.02, bend=0.002),
    ),
    (
        Part(16, unit=3, roughness=0.1, bend=0.01),
        Part(10, 5, 40, screened=True, unit=0.6, slope=2, twist=0.5, roughness=0.1, bend=0.0005),
    ),
)


class Recipes:
    """Turns parts into configs that suit one table.

    Args:
        problem: The data.
        declared: The config of each feature. Keypoint options that the user set stand.

    Attributes:
        finest: The features with all the keypoints that any part uses.
    """

    def __init__(self, problem: Problem, declared: Sequence[FeatureConfig]) -> None:
        for config in declared:
            for option in ("pwl_calibration_convexity", "unimodality"):
                if getattr(config, option) not in (None, 0, "none"):
                    allowed = (
                        "in a `model_config` that keeps it (a linear model for convexity, one"
                        " lattice for unimodality), since a sum of many lattices would not"
                    )
                    raise invalid(
                        option, f"feature {config.name!r}", allowed, getattr(config, option)
                    )
        self._problem = problem
        self._own_keypoints = {config.name for config in declared if _sets_keypoints(config)}
        own_vocabulary = {config.name for config in declared if is_categorical(config)}
        whole = CalibratedLatticeEnsembleConfig([each.copy() for each in declared])
        for name in {each.name for each in declared} - self._own_keypoints:
            whole.feature_config_by_name(name).pwl_calibration_num_keypoints = _FINEST_KEYPOINTS
        resolved = resolve_features(whole, problem.columns, problem.labels)
        self.finest: list[FeatureConfig] = resolved.feature_configs
        for feature in self.finest:
            is_ordered = feature.monotonicity not in (None, 0, "none")
            if feature.vocabulary_list and feature.name not in own_vocabulary and not is_ordered:
                feature.vocabulary_list = _frequent(feature, problem.columns[feature.name])

    def config(self, part: Part, rows: float, seed: int) -> CalibratedLatticeEnsembleConfig:
        """Returns the config of a part that trains on so many rows. Its output is around 0."""
        lattices = self._lattices(part, seed)
        count, rank = len(lattices), len(lattices[0])
        # A lattice is 1 / count of the output, and a penalty sums over all its edges or faces.
        amount = 1 / (rows * count**2 * 2 ** (rank - 1))
        return CalibratedLatticeEnsembleConfig(
            [self._feature(feature, part, rows) for feature in self.finest],
            lattices,
            regularizer_configs=[
                RegularizerConfig("laplacian", l2=part.slope * amount),
                RegularizerConfig("torsion", l2=2 * part.twist * amount),
                RegularizerConfig("calib_shrinkage", l2=1 / rows),
            ],
            output_initialization=[-part.unit * count / 2, part.unit * count / 2],
            random_seed=seed,
        )

    def _lattices(self, part: Part, seed: int) -> list[list[str]]:
        usable = [
            f
            for f in self.finest
            if (f.num_buckets or len(f.vocabulary_list or ())) <= _MAX_INTERACTING_CATEGORIES
        ]
        if part.rank == 1 or not usable:
            return [[feature.name] for feature in self.finest]
        rank = min(part.rank, len(usable))
        # Each class has lattices of its own, and few features have few ways to meet.
        count = math.ceil(part.lattices / math.sqrt(max(1, self._problem.classes - 1)))
        count = min(count, max(8, 4 * len(usable)))
        if part.screened and rank < len(usable):
            chosen = screened_arrangement(self._problem, usable, count, rank)
        else:
            chosen = random_arrangement(len(usable), count, rank, seed)
        return [[usable[index].name for index in lattice] for lattice in chosen]

    def _feature(self, finest: FeatureConfig, part: Part, rows: float) -> FeatureConfig:
        feature = finest.copy()
        if not is_categorical(feature):
            points = np.array(feature.pwl_calibration_input_keypoints)
            if feature.name not in self._own_keypoints:
                kept = np.linspace(0, len(points) - 1, min(part.keypoints, len(points)))
                points = points[np.rint(kept).astype(int)]
            feature.pwl_calibration_input_keypoints = points.tolist()
            gaps = len(points) - 1  # With these factors, a prior does not depend on resolution.
            feature.regularizer_configs = [
                *(feature.regularizer_configs or ()),
                RegularizerConfig("calib_laplacian", l2=part.roughness * gaps / rows),
                RegularizerConfig("calib_hessian", l2=part.bend * gaps**3 / rows),
            ]
        return feature


def _sets_keypoints(config: FeatureConfig) -> bool:
    default = FeatureConfig(config.name)
    options = ("num_keypoints", "input_keypoints", "input_keypoints_type")
    return any(
        getattr(config, f"pwl_calibration_{option}")
        != getattr(default, f"pwl_calibration_{option}")
        for option in options
    )


def _frequent(feature: FeatureConfig, column: object) -> list[object]:
    """The vocabulary less its rare entries, whose rows then teach the output for unseen ones."""
    vocabulary = list(feature.vocabulary_list or ())
    counts = pd.Series(as_column(feature.name, column)).value_counts()
    commonest = counts.index[counts > 1][:_MAX_CATEGORIES]
    frequent = {entry.decode() if isinstance(entry, bytes) else entry for entry in commonest}
    return [category for category in vocabulary if category in frequent] or vocabulary[:1]
