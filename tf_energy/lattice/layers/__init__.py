"""Keras layers whose shape rules hold from construction and after every optimizer step."""

from tf_energy.lattice.layers.categorical_calibration import CategoricalCalibration
from tf_energy.lattice.layers.cdf import CDF
from tf_energy.lattice.layers.containers import Aggregation, ParallelCombination
from tf_energy.lattice.layers.kronecker_factored_lattice import KroneckerFactoredLattice
from tf_energy.lattice.layers.lattice import Lattice
from tf_energy.lattice.layers.linear import Linear
from tf_energy.lattice.layers.pwl_calibration import PWLCalibration
from tf_energy.lattice.layers.rtl import RTL

__all__ = [
    "CDF",
    "RTL",
    "Aggregation",
    "CategoricalCalibration",
    "KroneckerFactoredLattice",
    "Lattice",
    "Linear",
    "PWLCalibration",
    "ParallelCombination",
]
