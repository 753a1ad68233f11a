"""Plain records that describe premade models."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterable, Mapping, Sequence

from tf_energy._checks import invalid
from tf_energy.lattice.spec.feature_config import (
    BaseConfig,
    DominanceConfig,
    FeatureConfig,
    RegularizedConfig,
    RegularizerConfig,
    TrustConfig,
)

__all__ = [
    "AggregateFunctionConfig",
    "CalibratedLatticeConfig",
    "CalibratedLatticeEnsembleConfig",
    "CalibratedLinearConfig",
    "DominanceConfig",
    "FeatureConfig",
    "ModelConfig",
    "RegularizerConfig",
    "TrustConfig",
    "apply_updates",
]


class ModelConfig(RegularizedConfig):
    """The options that every model has.

    Attributes:
        feature_configs: One entry a feature. `from_data` adds defaults for other columns.
        regularizer_configs: Penalties on all features.
        output_min: A lower bound on every prediction.
        output_max: An upper bound on every prediction.
        output_calibration: Whether a learned increasing curve comes last.
        output_calibration_num_keypoints: Its number of keypoints, unless
            `output_initialization` lists its outputs.
        output_initialization: Numbers whose range the untrained model spans, or how
            `from_data` takes them from the labels: `"quantiles"` or `"uniform"`.
        output_calibration_input_keypoints_type: `"fixed"` or `"learned_interior"`.
    """

    feature_configs: Sequence[FeatureConfig] | None
    regularizer_configs: Sequence[RegularizerConfig] | None
    output_min: float | None
    output_max: float | None
    output_calibration: bool
    output_calibration_num_keypoints: int
    output_initialization: str | Sequence[float]
    output_calibration_input_keypoints_type: str

    def feature_config_by_name(self, feature_name: str) -> FeatureConfig:
        """Finds a feature, or adds one with default options.

        Args:
            feature_name: Its `name`.

        Returns:
            The entry of `feature_configs` itself, so a change to it changes this config.
        """
        return self._entry_by_name("feature_configs", feature_name, FeatureConfig)


@dataclasses.dataclass(eq=False)
class CalibratedLatticeEnsembleConfig(ModelConfig):
    """Calibrated features feed many small lattices, whose outputs are combined.

    Attributes:
        lattices: The feature names of each lattice, or how to choose them: `"random"`,
            `"rtl_layer"`, or `"crystals"`, with which `from_data` puts features that interact
            in the same lattices.
        num_lattices: How many lattices to choose.
        lattice_rank: Features in each of them.
        interpolation: `"hypercube"` blends all corners of a cell, `"simplex"` only `rank + 1`.
        parameterization: `"all_vertices"`, or `"kronecker_factored"` for a sum of products of
            one curve an axis, whose size grows linearly with the rank.
        num_terms: The number of those products.
        separate_calibrators: Whether each use of a feature has a calibrator of its own.
        use_linear_combination: Whether to learn a non-negative weight for each lattice instead
            of averaging. With an output bound or output calibration, the weights sum to 1.
        use_bias: Whether the linear combination has a bias. It rules out both of those.
        fix_ensemble_for_2d_constraints: Whether a lattice gains the features without which a
            trapezoid trust or a dominance would not hold for the whole ensemble.
        random_seed: Seeds the arrangement and the initial weights.
        feature_configs: One entry for each feature. `from_data` adds defaults for other columns.
        regularizer_configs: Penalties on all features.
        output_min: A lower bound on every prediction.
        output_max: An upper bound on every prediction.
        output_calibration: Whether a learned increasing curve comes last.
        output_calibration_num_keypoints: Its keypoints, unless `output_initialization` lists them.
        output_initialization: Numbers whose range the untrained model spans, or how `from_data`
            takes them from the labels: `"quantiles"` or `"uniform"`.
        output_calibration_input_keypoints_type: `"fixed"` or `"learned_interior"`.

    >>> debt = FeatureConfig("debt", monotonicity="increasing")
    >>> config = CalibratedLatticeEnsembleConfig([debt], num_lattices=20, lattice_rank=4)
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


@dataclasses.dataclass(eq=False)
class CalibratedLatticeConfig(ModelConfig):
    """Calibrated features feed one lattice, whose size grows exponentially with their number.

    Attributes:
        interpolation: `"hypercube"` blends all corners of a cell, `"simplex"` only `features + 1`.
        parameterization: `"all_vertices"`, or `"kronecker_factored"` for a sum of products of one
            curve for each axis, whose size grows linearly with the features.
        num_terms: The number of those products.
        random_seed: Seeds the initial weights.
        feature_configs: One entry for each feature. `from_data` adds defaults for other columns.
        regularizer_configs: Penalties on all features.
        output_min: A lower bound on every prediction.
        output_max: An upper bound on every prediction.
        output_calibration: Whether a learned increasing curve comes last.
        output_calibration_num_keypoints: Its keypoints, unless `output_initialization` lists them.
        output_initialization: Numbers whose range the untrained model spans, or how `from_data`
            takes them from the labels: `"quantiles"` or `"uniform"`.
        output_calibration_input_keypoints_type: `"fixed"` or `"learned_interior"`.

    >>> config = CalibratedLatticeConfig([FeatureConfig("age", lattice_size=3)], output_min=0)
    """

    feature_configs: Sequence[FeatureConfig] | None = None
    interpolation: str = "hypercube"
    parameterization: str = "all_vertices"
    num_terms: int = 2
    regularizer_configs: Sequence[RegularizerConfig] | None = None
    output_min: float | None = None
    output_max: float | None = None
    output_calibration: bool = False
    output_calibration_num_keypoints: int = 10
    output_initialization: str | Sequence[float] = "quantiles"
    output_calibration_input_keypoints_type: str = "fixed"
    random_seed: int = 0


@dataclasses.dataclass(eq=False)
class CalibratedLinearConfig(ModelConfig):
    """A weighted sum of calibrated features: a generalized additive model.

    Attributes:
        use_bias: Whether a bias is added. With an output bound or output calibration the sum is
            a weighted average, and the calibrators carry the offset instead.
        feature_configs: One entry for each feature. `from_data` adds defaults for other columns.
        regularizer_configs: Penalties on all features.
        output_min: A lower bound on every prediction.
        output_max: An upper bound on every prediction.
        output_calibration: Whether a learned increasing curve comes last.
        output_calibration_num_keypoints: Its keypoints, unless `output_initialization` lists them.
        output_initialization: Numbers whose range the untrained model spans, or how `from_data`
            takes them from the labels: `"quantiles"` or `"uniform"`.
        output_calibration_input_keypoints_type: `"fixed"` or `"learned_interior"`.

    >>> dose = FeatureConfig("dose", monotonicity="increasing", pwl_calibration_convexity="concave")
    >>> config = CalibratedLinearConfig([dose])
    """

    feature_configs: Sequence[FeatureConfig] | None = None
    regularizer_configs: Sequence[RegularizerConfig] | None = None
    use_bias: bool = True
    output_min: float | None = None
    output_max: float | None = None
    output_calibration: bool = False
    output_calibration_num_keypoints: int = 10
    output_initialization: str | Sequence[float] = "quantiles"
    output_calibration_input_keypoints_type: str = "fixed"


@dataclasses.dataclass(eq=False)
class AggregateFunctionConfig(ModelConfig):
    """A function of a set: calibrated lattices score each item, and a lattice joins the means.

    Attributes:
        middle_dimension: How many scores an item gets.
        middle_lattice_size: Vertices along each axis of the joining lattice.
        middle_calibration: Whether each mean score passes through a learned curve.
        middle_calibration_num_keypoints: Keypoints of that curve.
        middle_calibration_input_keypoints_type: `"fixed"` or `"learned_interior"`.
        middle_monotonicity: That curve's direction. By default it is increasing if a feature is
            monotone, which carries the feature's rule to the output.
        middle_lattice_interpolation: `"hypercube"` or `"simplex"`, for the joining lattice.
        aggregation_lattice_interpolation: The same, for the lattices that score items.
        feature_configs: One entry for each feature. `from_data` adds defaults for other columns.
        regularizer_configs: Penalties on all features.
        output_min: A lower bound on every prediction.
        output_max: An upper bound on every prediction.
        output_calibration: Whether a learned increasing curve comes last.
        output_calibration_num_keypoints: Its keypoints, unless `output_initialization` lists them.
        output_initialization: Numbers whose range the untrained model spans, or how `from_data`
            takes them from the labels: `"quantiles"` or `"uniform"`.
        output_calibration_input_keypoints_type: `"fixed"` or `"learned_interior"`.

    >>> prices = FeatureConfig("price", monotonicity="increasing")
    >>> config = AggregateFunctionConfig([prices], middle_dimension=2)
    """

    feature_configs: Sequence[FeatureConfig] | None
    regularizer_configs: Sequence[RegularizerConfig] | None = None
    middle_dimension: int = 1
    middle_lattice_size: int = 2
    middle_calibration: bool = False
    middle_calibration_num_keypoints: int = 10
    middle_calibration_input_keypoints_type: str = "fixed"
    middle_monotonicity: str | int | None = None
    middle_lattice_interpolation: str = "hypercube"
    aggregation_lattice_interpolation: str = "hypercube"
    output_min: float | None = None
    output_max: float | None = None
    output_calibration: bool = False
    output_calibration_num_keypoints: int = 10
    output_initialization: str | Sequence[float] = "uniform"
    output_calibration_input_keypoints_type: str = "fixed"


def apply_updates(
    model_config: BaseConfig, updates: Iterable[tuple[str, object]] | Mapping[str, object]
) -> int:
    """Sets fields of a config in place, as a hyperparameter tuner needs.

    Args:
        model_config: The config to change. After an error it is as it was.
        updates: Keys and values, as pairs or a mapping. A key is a field, `feature__NAME__FIELD`,
            `regularizer__NAME__FIELD`, or `feature__NAME__regularizer__NAME__FIELD`. Other keys are
            skipped, so a tuner may pass all its parameters. Text is read as a number, flag or list
            where the field holds one.

    Returns:
        How many keys matched a field.

    >>> config = CalibratedLatticeConfig()
    >>> apply_updates(config, {"feature__age__lattice_size": "3", "learning_rate": 0.1})
    1
    >>> config.feature_config_by_name("age").lattice_size
    3
    """
    pairs = list(updates.items() if isinstance(updates, Mapping) else updates)
    trial = model_config.copy()  # A bad value must not leave the config half updated.
    matching = [(key, value) for key, value in pairs if _apply(trial, key, value)]
    for key, value in matching:
        _apply(model_config, key, value)
    return len(matching)


def _apply(config: BaseConfig, key: str, value: object) -> bool:
    kind, _, rest = key.partition("__")
    name, _, field = rest.partition("__")
    if field and hasattr(config, f"{kind}_config_by_name"):
        return _apply(getattr(config, f"{kind}_config_by_name")(name), field, value)
    if key not in {field.name for field in dataclasses.fields(config)}:
        return False
    if isinstance(value, str) and not isinstance(getattr(config, key), str):
        try:
            value = json.loads(value.lower() if value in ("True", "False") else value)
        except json.JSONDecodeError:
            if key != "monotonicity" and isinstance(getattr(config, key), bool | float):
                raise invalid(key, type(config).__name__, "a number or a flag", value) from None
    setattr(config, key, value)
    return True
