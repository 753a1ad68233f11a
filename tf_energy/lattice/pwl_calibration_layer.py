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

INTERPOLATION_KEYPOINTS_NAME = "interpolation_keypoints"
LENGTHS_NAME = "lengths"
MISSING_INPUT_VALUE_NAME = "missing_input_value"
PWL_CALIBRATION_KERNEL_NAME = "pwl_calibration_kernel"
PWL_CALIBRATION_MISSING_OUTPUT_NAME = "pwl_calibration_missing_output"
INTERPOLATION_LOGITS_NAME = "interpolation_logits"
