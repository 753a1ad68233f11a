"""`ParallelCombination`, under TensorFlow Lattice's module name."""

from tf_energy.lattice.layers import ParallelCombination

__all__ = ["ParallelCombination"]
