"""`CategoricalCalibration` and its parts, under TensorFlow Lattice's module name."""

from tf_energy.lattice.layers import CategoricalCalibration
from tf_energy.lattice.layers.constraints import CategoricalCalibrationConstraints

__all__ = ["CategoricalCalibration", "CategoricalCalibrationConstraints"]
