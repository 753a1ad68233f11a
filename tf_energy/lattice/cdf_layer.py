"""`CDF`, under TensorFlow Lattice's module name."""

from tf_energy.lattice.layers import CDF
from tf_energy.lattice.layers.cdf import create_kernel_initializer

__all__ = ["CDF", "create_kernel_initializer"]
