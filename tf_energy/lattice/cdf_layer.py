"""`CDF`, under TensorFlow Lattice's module name."""

from tf_energy.lattice.layers import CDF

__all__ = ["CDF"]
