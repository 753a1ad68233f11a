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
    create_scale_initializer,
)
from tf_energy.lattice.layers.initializers import factor_initializer as create_kernel_initializer

__all__ = [
    "BiasInitializer",
    "KFLRandomMonotonicInitializer",
    "KroneckerFactoredLattice",
    "KroneckerFactoredLatticeConstraints",
    "ScaleConstraints",
    "ScaleInitializer",
    "create_kernel_initializer",
    "create_scale_initializer",
]

DIMS_NAME = "dims"
KFL_SCALE_NAME = "kronecker_factored_lattice_scale"
KFL_BIAS_NAME = "kronecker_factored_lattice_bias"
KFL_KERNEL_NAME = "kronecker_factored_lattice_kernel"
LATTICE_SIZES_NAME = "lattice_sizes"
NUM_TERMS_NAME = "num_terms"
UNITS_NAME = "units"
