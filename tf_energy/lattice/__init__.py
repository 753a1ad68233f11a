"""Models that provably obey shape rules."""

from tf_energy.lattice import configs, premade, premade_lib

__all__ = ["configs", "premade", "premade_lib"]
