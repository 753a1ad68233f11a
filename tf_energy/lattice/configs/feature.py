"""The config of one input feature."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from tf_energy.lattice.configs.regularizer import RegularizedConfig, RegularizerConfig


@dataclasses.dataclass(eq=False)
class FeatureConfig(RegularizedConfig):
    """How one feature is read, calibrated and constrained.

    A feature is categorical if it has `num_buckets` or a `vocabulary_list`, else numeric.

    Attributes:
        name: The column's name. Any text.
        default_value: A value that means "missing", besides NaN, `None` and empty text. On a
            categorical feature with `num_buckets`, it sends missing and unseen values to the
            last bucket.
        lattice_size: Vertices along this feature's axis of each lattice.
        monotonicity: `"increasing"`, `"decreasing"` or `"none"` (or 1, -1, 0). For categories,
            also pairs `(low, high)`, or one list of categories from lowest to highest.
        pwl_calibration_always_monotonic: Makes the calibrator increasing even though the model
            is free in this feature.
        pwl_calibration_num_keypoints: How many keypoints `from_data` chooses, at most.
        pwl_calibration_input_keypoints: Increasing numbers, or how `from_data` chooses them:
            `"quantiles"` or `"uniform"`. The calibrator is flat outside them.
        pwl_calibration_clip_min: The first keypoint that `from_data` chooses.
        pwl_calibration_clip_max: The last keypoint that `from_data` chooses.
        num_buckets: The number of categories, for a column of codes `0 .. num_buckets - 1`.
        vocabulary_list: The categories: all text, or all numbers. `from_data` fills it in for
            text columns. With `num_buckets` as well, codes that index the list may stand in
            for text.
    """

    name: str
    is_missing_name: str | None = None
    default_value: Any = None
    lattice_size: int = 2
    monotonicity: str | int | Sequence[Any] | None = "none"
    unimodality: str | int | None = "none"
    reflects_trust_in: Sequence[Any] | None = None
    dominates: Sequence[Any] | None = None
    pwl_calibration_always_monotonic: bool = False
    pwl_calibration_convexity: str | int | None = 0
    pwl_calibration_num_keypoints: int = 10
    pwl_calibration_input_keypoints: str | Sequence[float] = "quantiles"
    pwl_calibration_input_keypoints_type: str = "fixed"
    pwl_calibration_clip_min: float | None = None
    pwl_calibration_clip_max: float | None = None
    pwl_calibration_clamp_min: bool = False
    pwl_calibration_clamp_max: bool = False
    num_buckets: int | None = 0
    vocabulary_list: Sequence[Any] | None = None
    regularizer_configs: Sequence[RegularizerConfig] | None = None
