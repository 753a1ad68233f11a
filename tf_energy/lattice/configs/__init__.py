"""Plain records that describe premade models."""

from tf_energy.lattice.configs.feature import FeatureConfig
from tf_energy.lattice.configs.models import CalibratedLatticeEnsembleConfig
from tf_energy.lattice.configs.regularizer import RegularizerConfig

__all__ = ["CalibratedLatticeEnsembleConfig", "FeatureConfig", "RegularizerConfig"]
