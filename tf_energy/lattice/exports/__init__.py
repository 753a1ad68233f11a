"""A fitted model in forms that run without TensorFlow."""

from tf_energy.lattice.exports.litert import to_litert
from tf_energy.lattice.exports.onnx_file import to_onnx
from tf_energy.lattice.exports.sql import to_sql

__all__ = ["to_litert", "to_onnx", "to_sql"]
