"""`RTL`, under TensorFlow Lattice's module name."""

from tf_energy.lattice.layers import RTL

__all__ = ["RTL"]
