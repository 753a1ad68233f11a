"""The configs of whole models."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from tf_energy.lattice.configs.feature import FeatureConfig
from tf_energy.lattice.configs.regularizer import RegularizedConfig, RegularizerConfig


class ModelConfig(RegularizedConfig):
    """A config with a `feature_configs` list."""

    def feature_config_by_name(self, feature_name: str) -> FeatureConfig:
        """Returns the feature with that name, adding a default one if there is none."""
        return self._entry_by_name("feature_configs", feature_name, FeatureConfig)


@dataclasses.dataclass(eq=False)
class CalibratedLatticeEnsembleConfig(ModelConfig):
    """Calibrated features feed many small lattices, whose outputs are combined.

    Attributes:
        feature_configs: One entry a feature. `from_data` adds defaults for other columns.
        lattices: The feature names of each lattice, or how to draw them: `"random"` or
            `"rtl_layer"`.
        num_lattices: How many lattices to draw.
        lattice_rank: Features in each drawn lattice.
        interpolation: `"hypercube"` blends all corners of a cell, `"simplex"` only `rank + 1`.
        separate_calibrators: Whether each use of a feature has a calibrator of its own.
        use_linear_combination: Whether to learn a non-negative weight for each lattice instead
            of averaging. With an output bound, the weights sum to 1.
        use_bias: Whether the linear combination has a bias. It rules out output bounds.
        output_min: A lower bound on every prediction.
        output_max: An upper bound on every prediction.
        output_initialization: Numbers whose range the untrained model spans, or how
            `from_data` takes them from the labels: `"quantiles"` or `"uniform"`.
        random_seed: Seeds the arrangement and the initial weights.
    """

    feature_configs: Sequence[FeatureConfig] | None = None
    lattices: str | Sequence[Sequence[str]] = "random"
    num_lattices: int | None = None
    lattice_rank: int | None = None
    interpolation: str = "hypercube"
    parameterization: str = "all_vertices"
    num_terms: int = 2
    separate_calibrators: bool = True
    use_linear_combination: bool = False
    use_bias: bool = False
    regularizer_configs: Sequence[RegularizerConfig] | None = None
    output_min: float | None = None
    output_max: float | None = None
    output_calibration: bool = False
    output_calibration_num_keypoints: int = 10
    output_initialization: str | Sequence[float] = "quantiles"
    output_calibration_input_keypoints_type: str = "fixed"
    fix_ensemble_for_2d_constraints: bool = True
    random_seed: int = 0
