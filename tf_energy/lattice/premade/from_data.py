"""From a config and a table to a model that is ready to train."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from tf_energy._checks import invalid
from tf_energy.lattice.configs import CalibratedLatticeEnsembleConfig, FeatureConfig
from tf_energy.lattice.features import columns as table_columns
from tf_energy.lattice.features.analysis import resolve_feature
from tf_energy.lattice.features.keypoints import compute_keypoints
from tf_energy.lattice.premade.ensemble import CalibratedLatticeEnsemble


def from_data(
    config: CalibratedLatticeEnsembleConfig,
    features: Any,
    labels: Any,
    *,
    logits_output: bool | None = None,
    dtype: Any = tf.float32,
) -> CalibratedLatticeEnsemble:
    """Returns an untrained model whose keypoints, vocabularies and structure suit the data.

    Args:
        config: The model. It is not changed; the result's `model_config` is the resolved copy.
        features: A DataFrame or dict of columns, a list of columns in config order, or a matrix.
            A named column without a `FeatureConfig` gets a default one, unless `config.lattices`
            lists the features and leaves it out.
        labels: One number a row.
        logits_output: Whether the output is a logit, which starts in `[-2, 2]`, instead of being
            on the labels' scale. By default it is if the labels are 0 and 1 and no bound is set.
        dtype: float32 or float64.
    """
    if not isinstance(config, CalibratedLatticeEnsembleConfig):
        raise invalid("config", "from_data", "a CalibratedLatticeEnsembleConfig", config)
    config = config.copy()
    targets = table_columns.check_finite("labels", "from_data", labels).reshape(-1)
    if not len(targets):
        raise invalid("labels", "from_data", "at least one row", labels)
    declared = list(config.feature_configs or ())
    config.feature_configs = declared + _default_features(config, features)
    columns = table_columns.select_columns(features, [f.name for f in config.feature_configs])
    for index, (feature, column) in enumerate(zip(config.feature_configs, columns, strict=True)):
        values = table_columns.as_column(feature.name, column)
        if len(values) != len(targets):
            allowed = f"as long as the labels, which have {len(targets)} rows"
            raise invalid(feature.name, "the input", allowed, len(values))
        if index >= len(declared) and values.dtype != object and np.array_equal(values, targets):
            allowed = "free of the label (give this column a FeatureConfig if it is a feature)"
            raise invalid("features", "from_data", allowed, feature.name)
        resolve_feature(feature, column)
    if isinstance(config.output_initialization, str):
        config.output_initialization = _initial_outputs(config, targets, logits_output).tolist()
    return CalibratedLatticeEnsemble(config, dtype)


def _default_features(config: CalibratedLatticeEnsembleConfig, table: Any) -> list[FeatureConfig]:
    declared = {feature.name for feature in config.feature_configs or ()}
    names = table_columns.column_names(table)
    if names is None:
        width = len(table) if isinstance(table, list | tuple) else np.shape(table)[-1]
        names = [] if declared else [f"x{index}" for index in range(width)]
    if not isinstance(config.lattices, str):
        names = [name for name in names if any(name in lattice for lattice in config.lattices)]
    return [FeatureConfig(name) for name in names if name not in declared]


def _initial_outputs(
    config: CalibratedLatticeEnsembleConfig, labels: np.ndarray, logits_output: bool | None
) -> np.ndarray:
    count = config.output_calibration_num_keypoints
    if logits_output is None:
        unbounded = config.output_min is None and config.output_max is None
        logits_output = unbounded and bool(np.isin(labels, (0, 1)).all())
    if logits_output:
        return np.linspace(-2, 2, count)
    rule = str(config.output_initialization)
    # A bound far from the labels should not stretch the initial range.
    inside = np.clip(labels.astype(float), config.output_min, config.output_max)
    return compute_keypoints(inside, count, rule, feature_name="labels")
