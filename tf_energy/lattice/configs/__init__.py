"""Plain records that describe premade models."""

from tf_energy.lattice.configs.feature import FeatureConfig
from tf_energy.lattice.configs.models import (
    AggregateFunctionConfig,
    CalibratedLatticeConfig,
    CalibratedLatticeEnsembleConfig,
    CalibratedLinearConfig,
    ModelConfig,
)
from tf_energy.lattice.configs.regularizer import RegularizerConfig
from tf_energy.lattice.configs.relations import DominanceConfig, TrustConfig
from tf_energy.lattice.configs.updates import apply_updates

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
