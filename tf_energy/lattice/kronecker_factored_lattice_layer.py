"""`KroneckerFactoredLattice` and its parts, under TensorFlow Lattice's module name."""

from tf_energy.lattice.layers import KroneckerFactoredLattice
from tf_energy.lattice.layers.constraints import (
    KroneckerFactoredLatticeConstraints,
    ScaleConstraints,
)
from tf_energy.lattice.layers.initializers import (
    BiasInitializer,
    KFLRandomMonotonicInitializer,
    ScaleInitializer,
)

__all__ = [
    "BiasInitializer",
    "KFLRandomMonotonicInitializer",
    "KroneckerFactoredLattice",
    "KroneckerFactoredLatticeConstraints",
    "ScaleConstraints",
    "ScaleInitializer",
]
