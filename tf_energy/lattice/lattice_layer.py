"""`Lattice` and its parts, under TensorFlow Lattice's module name."""

from tf_energy.lattice.layers import Lattice
from tf_energy.lattice.layers.constraints import LatticeConstraints
from tf_energy.lattice.layers.initializers import LinearInitializer, RandomMonotonicInitializer
from tf_energy.lattice.layers.initializers import lattice_initializer as create_kernel_initializer
from tf_energy.lattice.layers.regularizers import (
    LatticeLaplacianRegularizer as LaplacianRegularizer,
)
from tf_energy.lattice.layers.regularizers import TorsionRegularizer

__all__ = [
    "LaplacianRegularizer",
    "Lattice",
    "LatticeConstraints",
    "LinearInitializer",
    "RandomMonotonicInitializer",
    "TorsionRegularizer",
    "create_kernel_initializer",
]

LATTICE_KERNEL_NAME = "lattice_kernel"
LATTICE_SIZES_NAME = "lattice_sizes"
