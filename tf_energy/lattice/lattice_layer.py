"""`Lattice` and its parts, under TensorFlow Lattice's module name."""

from tf_energy.lattice.layers import Lattice
from tf_energy.lattice.layers.initializers import LinearInitializer, RandomMonotonicInitializer
from tf_energy.lattice.layers.regularizers import (
    LatticeLaplacianRegularizer as LaplacianRegularizer,
)
from tf_energy.lattice.layers.regularizers import TorsionRegularizer
from tf_energy.lattice.layers.weight_constraints import LatticeConstraints

__all__ = [
    "LaplacianRegularizer",
    "Lattice",
    "LatticeConstraints",
    "LinearInitializer",
    "RandomMonotonicInitializer",
    "TorsionRegularizer",
]
