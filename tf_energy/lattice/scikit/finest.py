"""The features of the default search, with every keypoint and category that it may use."""

from __future__ import annotations

from collections.abc import Sequence

import pandas as pd

from tf_energy._checks import invalid
from tf_energy._tables import Column, count_categories
from tf_energy.lattice.configs import CalibratedLatticeEnsembleConfig, FeatureConfig
from tf_energy.lattice.premade.from_data import resolve_features
from tf_energy.lattice.scikit.problem import Problem
from tf_energy.lattice.spec.features import is_categorical

_KEYPOINTS = 128
# Rarer categories share the output for unseen ones.
_MAX_CATEGORIES = 2000
_UNSET = (None, 0, "none")


def finest_features(problem: Problem, declared: Sequence[FeatureConfig]) -> list[FeatureConfig]:
    """Returns complete configs. Keypoints and vocabularies that the user set stand."""
    whole = CalibratedLatticeEnsembleConfig([each.copy() for each in declared])
    for config in whole.feature_configs or ():
        for option in ("pwl_calibration_convexity", "unimodality"):
            if getattr(config, option) not in _UNSET:
                allowed = (
                    "in a `model_config` that keeps it (a linear model for convexity, one"
                    " lattice for unimodality), since a sum of many lattices would not"
                )
                raise invalid(option, f"feature {config.name!r}", allowed, getattr(config, option))
        if not sets_keypoints(config):
            config.pwl_calibration_num_keypoints = _KEYPOINTS
    own_vocabulary = {config.name for config in declared if is_categorical(config)}
    finest = resolve_features(whole, problem.columns, problem.labels).feature_configs
    for config in finest:
        is_free = config.name not in own_vocabulary and config.monotonicity in _UNSET
        if config.vocabulary_list and is_free:
            config.vocabulary_list = _frequent(config, problem.columns[config.name])
    return finest


def sets_keypoints(config: FeatureConfig) -> bool:
    """Whether the user has chosen this feature's keypoints."""
    default = FeatureConfig(config.name)
    options = ("num_keypoints", "input_keypoints", "input_keypoints_type")
    return any(
        getattr(config, f"pwl_calibration_{option}")
        != getattr(default, f"pwl_calibration_{option}")
        for option in options
    )


def _frequent(feature: FeatureConfig, column: Column) -> list[object]:
    """The vocabulary less its rare entries, whose rows then teach the output for unseen ones."""
    vocabulary = list(feature.vocabulary_list or ())
    counts = pd.Series(count_categories(column), dtype=float).sort_values(ascending=False)
    frequent = set(counts.index[counts > 1][:_MAX_CATEGORIES])
    return [category for category in vocabulary if category in frequent] or vocabulary[:1]
