"""Models that provably obey shape rules."""

from tf_energy.lattice import configs, premade

__all__ = ["configs", "premade"]
