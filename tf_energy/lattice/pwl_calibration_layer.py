"""`PWLCalibration` and its parts, under TensorFlow Lattice's module name."""

from tf_energy.lattice.layers import PWLCalibration
from tf_energy.lattice.layers.constraints import (
    BoundConstraintsType,
    NaiveBoundsConstraints,
    PWLCalibrationConstraints,
)
from tf_energy.lattice.layers.initializers import UniformOutputInitializer
from tf_energy.lattice.layers.regularizers import CurveLaplacianRegularizer as LaplacianRegularizer
from tf_energy.lattice.layers.regularizers import (
    HessianRegularizer,
    WrinkleRegularizer,
)

__all__ = [
    "BoundConstraintsType",
    "HessianRegularizer",
    "LaplacianRegularizer",
    "NaiveBoundsConstraints",
    "PWLCalibration",
    "PWLCalibrationConstraints",
    "UniformOutputInitializer",
    "WrinkleRegularizer",
]
