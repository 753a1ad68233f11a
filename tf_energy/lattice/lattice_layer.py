"""`Lattice` and its parts, under TensorFlow Lattice's module name."""

from tf_energy.lattice.layers import Lattice
from tf_energy.lattice.layers.constraints import LatticeConstraints
from tf_energy.lattice.layers.initializers import LinearInitializer, RandomMonotonicInitializer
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
]
