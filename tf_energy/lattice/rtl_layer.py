"""`RTL`, under TensorFlow Lattice's module name."""

from tf_energy.lattice.layers import RTL

__all__ = ["RTL"]

RTL_KFL_NAME = "rtl_kronecker_factored_lattice"
RTL_LATTICE_NAME = "rtl_lattice"
INPUTS_FOR_UNITS_PREFIX = "inputs_for_lattice"
RTL_CONCAT_NAME = "rtl_concat"
