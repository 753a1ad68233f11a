"""`KroneckerFactoredLattice` and its parts, under TensorFlow Lattice's module name."""

from tf_energy.lattice.layers import KroneckerFactoredLattice
from tf_energy.lattice.layers.initializers import (
    BiasInitializer,
    KFLRandomMonotonicInitializer,
    ScaleInitializer,
)
from tf_energy.lattice.layers.weight_constraints import (
    KroneckerFactoredLatticeConstraints,
    ScaleConstraints,
)

__all__ = [
    "BiasInitializer",
    "KFLRandomMonotonicInitializer",
    "KroneckerFactoredLattice",
    "KroneckerFactoredLatticeConstraints",
    "ScaleConstraints",
    "ScaleInitializer",
]
