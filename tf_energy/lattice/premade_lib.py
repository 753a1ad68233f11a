"""Resolving a config step by step. `lattice.premade.from_data` does all of it in one call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from tf_energy._tables import Table, read
from tf_energy.lattice.configs import CalibratedLatticeEnsembleConfig, FeatureConfig, ModelConfig
from tf_energy.lattice.premade import structure
from tf_energy.lattice.premade.models import PremadeModel, model_class
from tf_energy.lattice.spec.analysis import compute_keypoints, keypoints_of, summarize
from tf_energy.lattice.spec.feature_config import ColumnSummary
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


class _Keypoints(dict[str, np.ndarray]):
    """Keypoints by feature, which take along what else the table showed of each column."""

    summaries: dict[str, ColumnSummary]


def compute_feature_keypoints(
    feature_configs: Sequence[FeatureConfig],
    features: Table,
    weights: ArrayLike | None = None,
    weight_reduction: str = "mean",
) -> dict[str, np.ndarray]:
    """Chooses keypoints for each numeric column of a table.

    Args:
        feature_configs: How to choose them. A column without a config gets the defaults.
        features: A table with named columns.
        weights: `(rows,)` weights, for weighted quantiles.
        weight_reduction: Whether a distinct value weighs the `"mean"` or the `"sum"` of its rows.

    Returns:
        The `(keypoints,)` values by name, for `set_feature_keypoints`.

    >>> age = FeatureConfig("age", pwl_calibration_num_keypoints=3)
    >>> compute_feature_keypoints([age], {"age": [18, 25, 31, 47, 80]})
    {'age': array([18., 31., 80.])}
    """
    declared, found = {config.name: config for config in feature_configs}, _Keypoints()
    found.summaries = {}
    for name, column in read(features).items():
        config = declared.get(name) or FeatureConfig(name)
        if not is_categorical(config):
            found[name] = keypoints_of(config, column, weights, weight_reduction)
        found.summaries[name] = summarize(config, column, weights)
    return found


def set_feature_keypoints(
    feature_configs: list[FeatureConfig],
    feature_keypoints: Mapping[str, ArrayLike],
    add_missing_feature_configs: bool,
) -> None:
    """Puts keypoints into feature configs.

    Args:
        feature_configs: The list to change in place.
        feature_keypoints: Increasing numbers by name, as `compute_feature_keypoints` gives them.
        add_missing_feature_configs: Whether a name that the list lacks gets a default config.

    >>> set_feature_keypoints(features := [], {"age": [18, 40, 80]}, True)
    >>> features[0].pwl_calibration_input_keypoints
    [18, 40, 80]
    """
    declared = {config.name for config in feature_configs}
    if add_missing_feature_configs:
        feature_configs += [FeatureConfig(n) for n in feature_keypoints if n not in declared]
    summaries = getattr(feature_keypoints, "summaries", {})
    for config in feature_configs:
        config.training_column = summaries.get(config.name, config.training_column)
        if config.name in feature_keypoints:
            keypoints = np.asarray(feature_keypoints[config.name])
            config.pwl_calibration_input_keypoints = keypoints.tolist()


def compute_label_keypoints(
    model_config: ModelConfig,
    labels: ArrayLike,
    logits_output: bool,
    weights: ArrayLike | None = None,
    weight_reduction: str = "mean",
) -> Sequence[float] | np.ndarray:
    """Chooses the outputs that an untrained model spans.

    Args:
        model_config: Its `output_initialization` says how. If that lists numbers, they are kept.
        labels: `(rows,)` numbers. Text labels count as 0, 1, ...
        logits_output: Whether the output is a logit, which spans -2 to 2 whatever the labels.
        weights: `(rows,)` weights, for weighted quantiles.
        weight_reduction: Whether a distinct value weighs the `"mean"` or the `"sum"` of its rows.

    Returns:
        Up to `output_calibration_num_keypoints` increasing numbers, for `set_label_keypoints`.

    >>> compute_label_keypoints(CalibratedLatticeEnsembleConfig(), [5, 1, 9], logits_output=False)
    array([1., 5., 9.])
    """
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


def set_label_keypoints(model_config: ModelConfig, label_keypoints: ArrayLike) -> None:
    """Sets the `output_initialization` of a config.

    Args:
        model_config: The config to change in place.
        label_keypoints: What `compute_label_keypoints` returned.
    """
    model_config.output_initialization = np.asarray(label_keypoints).tolist()


def set_categorical_monotonicities(feature_configs: Sequence[FeatureConfig]) -> None:
    """Rewrites orders among text categories as pairs of bucket codes. Models take either form.

    Args:
        feature_configs: The configs to change in place.

    >>> size = FeatureConfig("size", vocabulary_list=["L", "S"], monotonicity=[("S", "L")])
    >>> set_categorical_monotonicities([size])
    >>> size.monotonicity
    [(1, 0)]
    """
    for config in feature_configs:
        if config.vocabulary_list is not None and isinstance(config.monotonicity, list | tuple):
            feature = parse_features("set_categorical_monotonicities", [config.copy()])[0]
            if feature.is_text:
                config.monotonicity = list(feature.pairs)


def set_random_lattice_ensemble(
    model_config: CalibratedLatticeEnsembleConfig, feature_names: Sequence[str] | None = None
) -> None:
    """Replaces `lattices="random"` by the features of each lattice.

    Args:
        model_config: The config to change in place.
        feature_names: The features to arrange. By default all that the config lists.

    >>> config = CalibratedLatticeEnsembleConfig(num_lattices=3, lattice_rank=2)
    >>> set_random_lattice_ensemble(config, ["age", "debt", "income"])
    >>> np.shape(config.lattices)
    (3, 2)
    """
    names = _names(model_config, feature_names)
    model_config.lattices = structure.resolve_lattices(model_config.copy(), names)


def construct_prefitting_model_config(
    model_config: CalibratedLatticeEnsembleConfig, feature_names: Sequence[str] | None = None
) -> CalibratedLatticeEnsembleConfig:
    """Designs the ensemble to train briefly before `set_crystals_lattice_ensemble`.

    Args:
        model_config: A config with `lattices="crystals"`. It is not changed.
        feature_names: The features to arrange. By default all that the config lists.

    Returns:
        A config in which every pair of features shares some lattice.
    """
    return structure.prefitting_config(model_config, _names(model_config, feature_names))


def set_crystals_lattice_ensemble(
    model_config: CalibratedLatticeEnsembleConfig,
    prefitting_model_config: CalibratedLatticeEnsembleConfig,
    prefitting_model: PremadeModel,
    feature_names: Sequence[str] | None = None,
) -> None:
    """Replaces `lattices="crystals"` by lattices of the features that interact.

    Args:
        model_config: The config to change in place.
        prefitting_model_config: What `construct_prefitting_model_config` returned.
        prefitting_model: The `CalibratedLatticeEnsemble` of that config, after some training.
        feature_names: The features to arrange. By default all that the config lists.
    """
    names, trained = (
        _names(prefitting_model_config, feature_names),
        prefitting_model.learned_lattices(),
    )
    model_config.lattices = structure.grow_crystals(model_config, names, trained)


def verify_config(model_config: ModelConfig) -> None:
    """Raises the error, if any, that building the model would.

    Args:
        model_config: A config with its keypoints, vocabularies and `output_initialization` set.
    """
    model_class("model_config", "verify_config", model_config)(model_config)


def _names(config: ModelConfig, given: Sequence[str] | None) -> list[str]:
    return [f.name for f in config.feature_configs or ()] if given is None else list(given)
