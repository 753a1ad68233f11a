"""Models that provably obey shape rules."""

from tf_energy.lattice import configs, estimators, premade, premade_lib

__all__ = ["configs", "estimators", "premade", "premade_lib"]
