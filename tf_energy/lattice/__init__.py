"""Models that provably obey shape rules."""

import importlib
from typing import TYPE_CHECKING

from tf_energy.lattice import (
    aggregation_layer,
    categorical_calibration_layer,
    cdf_layer,
    conditional_cdf,
    conditional_pwl_calibration,
    configs,
    estimators,
    explain,
    kronecker_factored_lattice_layer,
    lattice_layer,
    layers,
    linear_layer,
    parallel_combination_layer,
    premade,
    premade_lib,
    pwl_calibration_layer,
    rtl_layer,
    subnetworks,
)
from tf_energy.lattice.certificate import Certificate, certify
from tf_energy.lattice.exports import to_litert, to_onnx, to_sql

if TYPE_CHECKING:
    from tf_energy.lattice import plots as plots
    from tf_energy.lattice.fitting.quantile_regressor import LatticeQuantileRegressor
    from tf_energy.lattice.fitting.scikit import LatticeClassifier, LatticeRegressor, load
    from tf_energy.lattice.review.page import report

__all__ = [
    "Certificate",
    "LatticeClassifier",
    "LatticeQuantileRegressor",
    "LatticeRegressor",
    "aggregation_layer",
    "categorical_calibration_layer",
    "cdf_layer",
    "certify",
    "conditional_cdf",
    "conditional_pwl_calibration",
    "configs",
    "estimators",
    "explain",
    "kronecker_factored_lattice_layer",
    "lattice_layer",
    "layers",
    "linear_layer",
    "load",
    "parallel_combination_layer",
    "premade",
    "premade_lib",
    "pwl_calibration_layer",
    "report",
    "rtl_layer",
    "subnetworks",
    "to_litert",
    "to_onnx",
    "to_sql",
]


def __getattr__(name: str) -> object:
    """Loads what needs scikit-learn or Matplotlib on first use."""
    if name in ("LatticeClassifier", "LatticeQuantileRegressor", "LatticeRegressor", "load"):
        return getattr(importlib.import_module(f"{__name__}.fitting.scikit"), name)
    if name == "report":
        return importlib.import_module(f"{__name__}.review.page").report
    if name == "plots":
        return importlib.import_module(f"{__name__}.plots")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
