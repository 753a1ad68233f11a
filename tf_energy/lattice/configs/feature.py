"""The config of one input feature."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from tf_energy.lattice.configs.regularizer import RegularizedConfig, RegularizerConfig
from tf_energy.lattice.configs.relations import DominanceConfig, TrustConfig


@dataclasses.dataclass(eq=False)
class FeatureConfig(RegularizedConfig):
    """How one feature is read, calibrated and constrained.

    A feature is categorical if it has `num_buckets` or a `vocabulary_list`, else numeric.

    Attributes:
        name: The column's name. Any text.
        is_missing_name: A further column that is non-zero where this feature is missing.
        default_value: A value that means "missing", besides NaN, `None` and empty text. On a
            categorical feature with `num_buckets`, it sends missing and unseen values to the
            last bucket.
        lattice_size: Vertices along this feature's axis of each lattice.
        monotonicity: `"increasing"`, `"decreasing"` or `"none"` (or 1, -1, 0). For categories,
            also pairs `(low, high)`, or one list of categories from lowest to highest.
        unimodality: `"valley"` (1), `"peak"` (-1) or `"none"`. It needs a `lattice_size` of 3
            or more, and makes the calibrator increasing.
        reflects_trust_in: The features whose weight grows or shrinks with this one. It makes the
            calibrator increasing, unless the feature is decreasing.
        dominates: The features that, over their range, may move the output no further than this
            one does over its own.
        pwl_calibration_convexity: The calibrator is `"convex"` (1), `"concave"` (-1) or `"none"`.
        pwl_calibration_always_monotonic: Makes the calibrator increasing even though the model
            is free in this feature.
        pwl_calibration_num_keypoints: How many keypoints `from_data` chooses, at most.
        pwl_calibration_input_keypoints: Increasing numbers, or how `from_data` chooses them:
            `"quantiles"` or `"uniform"`. The calibrator is flat outside them.
        pwl_calibration_input_keypoints_type: `"fixed"`, or `"learned_interior"` to train the
            positions of all but the first and last.
        pwl_calibration_clip_min: Smaller values count as this one.
        pwl_calibration_clip_max: Larger values count as this one.
        pwl_calibration_clamp_min: Whether a monotone calibrator must reach its lower bound.
        pwl_calibration_clamp_max: Whether it must reach its upper bound.
        num_buckets: The number of categories, for a column of codes `0 .. num_buckets - 1`.
        vocabulary_list: The categories: all text, or all numbers. `from_data` fills it in for
            text columns. With `num_buckets` as well, codes that index the list may stand in
            for text.
        regularizer_configs: Penalties on this feature alone.
    """

    name: str
    is_missing_name: str | None = None
    default_value: Any = None
    lattice_size: int = 2
    monotonicity: str | int | Sequence[Any] | None = "none"
    unimodality: str | int | None = "none"
    reflects_trust_in: Sequence[TrustConfig] | None = None
    dominates: Sequence[DominanceConfig] | None = None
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
