"""`Linear` and its parts, under TensorFlow Lattice's module name."""

from tf_energy.lattice.layers import Linear
from tf_energy.lattice.layers.constraints import LinearConstraints

__all__ = ["Linear", "LinearConstraints"]

LINEAR_LAYER_KERNEL_NAME = "linear_layer_kernel"
LINEAR_LAYER_BIAS_NAME = "linear_layer_bias"
