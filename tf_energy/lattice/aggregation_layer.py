"""`Aggregation`, under TensorFlow Lattice's module name."""

from tf_energy.lattice.layers import Aggregation

__all__ = ["Aggregation"]
