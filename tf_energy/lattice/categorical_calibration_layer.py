"""`CategoricalCalibration` and its parts, under TensorFlow Lattice's module name."""

from tf_energy.lattice.layers import CategoricalCalibration
from tf_energy.lattice.layers.constraints import CategoricalCalibrationConstraints

__all__ = ["CategoricalCalibration", "CategoricalCalibrationConstraints"]

DEFAULT_INPUT_VALUE_NAME = "default_input_value"
CATEGORICAL_CALIBRATION_KERNEL_NAME = "categorical_calibration_kernel"
