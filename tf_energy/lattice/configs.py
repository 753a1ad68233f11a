"""Plain records that describe premade models."""

from tf_energy.lattice.spec.feature_config import (
    DominanceConfig,
    FeatureConfig,
    RegularizerConfig,
    TrustConfig,
)
from tf_energy.lattice.spec.model_configs import (
    AggregateFunctionConfig,
    CalibratedLatticeConfig,
    CalibratedLatticeEnsembleConfig,
    CalibratedLinearConfig,
    ModelConfig,
    apply_updates,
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
