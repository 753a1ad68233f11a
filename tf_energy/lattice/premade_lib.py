"""Resolving a config step by step. `lattice.premade.from_data` does all of it in one call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from tf_energy.lattice.configs import CalibratedLatticeEnsembleConfig, FeatureConfig, ModelConfig
from tf_energy.lattice.premade import crystals
from tf_energy.lattice.premade.base import PremadeModel
from tf_energy.lattice.premade.models import MODELS
from tf_energy.lattice.premade.structure import resolve_lattices
from tf_energy.lattice.spec.analysis import compute_keypoints, keypoints_of
from tf_energy.lattice.spec.features import is_categorical, parse_features

__all__ = [
    "compute_feature_keypoints",
    "compute_keypoints",
    "compute_label_keypoints",
    "construct_prefitting_model_config",
    "set_categorical_monotonicities",
    "set_crystals_lattice_ensemble",
    "set_feature_keypoints",
    "set_label_keypoints",
    "set_random_lattice_ensemble",
    "verify_config",
]


def compute_feature_keypoints(
    feature_configs: Sequence[FeatureConfig],
    features: Mapping[str, Any],
    weights: Any = None,
    weight_reduction: str = "mean",
) -> dict[str, Any]:
    """Returns the keypoints of each numeric column of a dict or DataFrame."""
    declared = {config.name: config for config in feature_configs}
    configs = [declared.get(name) or FeatureConfig(name) for name in features]
    return {
        config.name: keypoints_of(config, features[config.name], weights, weight_reduction)
        for config in configs
        if not is_categorical(config)
    }


def set_feature_keypoints(
    feature_configs: list[FeatureConfig],
    feature_keypoints: Mapping[str, Any],
    add_missing_feature_configs: bool,
) -> None:
    """Puts keypoints into the configs, adding a default config for a new name if asked."""
    declared = {config.name: config for config in feature_configs}
    for name, keypoints in feature_keypoints.items():
        if name in declared:
            declared[name].pwl_calibration_input_keypoints = keypoints
        elif add_missing_feature_configs:
            feature_configs.append(FeatureConfig(name, pwl_calibration_input_keypoints=keypoints))


def compute_label_keypoints(
    model_config: ModelConfig,
    labels: Any,
    logits_output: bool,
    weights: Any = None,
    weight_reduction: str = "mean",
) -> Any:
    """Returns the `output_initialization` for these labels. Text labels count as 0, 1, ..."""
    rule, count = model_config.output_initialization, model_config.output_calibration_num_keypoints
    if not isinstance(rule, str):
        return rule
    if logits_output:
        return np.linspace(-2, 2, count)
    values = np.ravel(labels)
    if values.dtype.kind in "OUS":
        values, weights = np.arange(len(pd.unique(values))), None
    limits = model_config.output_min, model_config.output_max
    return compute_keypoints(
        values, count, rule, *limits, None, weights, weight_reduction, "labels"
    )


def set_label_keypoints(model_config: ModelConfig, label_keypoints: Any) -> None:
    """Puts the result of `compute_label_keypoints` into the config."""
    model_config.output_initialization = label_keypoints


def set_categorical_monotonicities(feature_configs: Sequence[FeatureConfig]) -> None:
    """Rewrites orders among text categories as pairs of bucket codes. Models take either form."""
    for config in feature_configs:
        if config.vocabulary_list is not None and isinstance(config.monotonicity, list | tuple):
            feature = parse_features("set_categorical_monotonicities", [config.copy()])[0]
            if feature.is_text:
                config.monotonicity = list(feature.pairs)


def set_random_lattice_ensemble(
    model_config: CalibratedLatticeEnsembleConfig, feature_names: Sequence[str] | None = None
) -> None:
    """Replaces `lattices="random"` by the features of each lattice."""
    model_config.lattices = resolve_lattices(
        model_config.copy(), _names(model_config, feature_names)
    )


def construct_prefitting_model_config(
    model_config: CalibratedLatticeEnsembleConfig, feature_names: Sequence[str] | None = None
) -> CalibratedLatticeEnsembleConfig:
    """Returns the ensemble to train briefly before `set_crystals_lattice_ensemble`."""
    return crystals.prefitting_config(model_config, _names(model_config, feature_names))


def set_crystals_lattice_ensemble(
    model_config: CalibratedLatticeEnsembleConfig,
    prefitting_model_config: CalibratedLatticeEnsembleConfig,
    prefitting_model: PremadeModel,
    feature_names: Sequence[str] | None = None,
) -> None:
    """Replaces `lattices="crystals"` by lattices of the features that interact."""
    names = _names(prefitting_model_config, feature_names)
    model_config.lattices = crystals.grow_crystals(
        model_config, names, prefitting_model.learned_lattices()
    )


def verify_config(model_config: ModelConfig) -> None:
    """Raises the error, if any, that building the model would."""
    MODELS[type(model_config)](model_config)


def _names(config: ModelConfig, given: Sequence[str] | None) -> list[str]:
    return [f.name for f in config.feature_configs or ()] if given is None else list(given)
