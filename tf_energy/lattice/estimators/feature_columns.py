"""What `feature_columns` add to a model config."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tf_energy._checks import invalid
from tf_energy.lattice.configs import ModelConfig


def with_columns(config: ModelConfig, columns: Iterable[Any], owner: str) -> Any:
    """Returns a copy of `config` whose features are exactly those of `columns`.

    Args:
        config: A feature keeps what its own `FeatureConfig` says.
        columns: Names, or numeric, vocabulary-list and identity columns of `tf.feature_column`.
        owner: For error messages.
    """
    copied: Any = config.copy()
    features = []
    for column in columns:
        kinds = ("normalizer_fn", "vocabulary_list", "number_buckets")
        is_known = isinstance(column, str) or any(hasattr(column, kind) for kind in kinds)
        if not is_known or getattr(column, "normalizer_fn", None):
            allowed = "names, or plain numeric, vocabulary-list or identity columns"
            raise invalid("feature_columns", owner, allowed, column)
        feature = copied.feature_config_by_name(getattr(column, "key", column))
        if hasattr(column, "vocabulary_list") and feature.vocabulary_list is None:
            feature.vocabulary_list = list(column.vocabulary_list)
            feature.num_buckets = 0
        elif hasattr(column, "number_buckets"):
            feature.num_buckets = feature.num_buckets or column.number_buckets
        elif getattr(column, "normalizer_fn", False) is None and feature.default_value is None:
            feature.default_value = column.default_value and column.default_value[0]
        features.append(feature)
    if not features:
        raise invalid("feature_columns", owner, "None or at least one column", [])
    copied.feature_configs = features
    return copied.copy()
