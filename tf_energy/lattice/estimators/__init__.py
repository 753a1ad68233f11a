"""Premade models behind `train`, `evaluate`, `predict` and `export_saved_model`."""

from tf_energy.lattice.estimators.canned import CannedClassifier, CannedEstimator, CannedRegressor

__all__ = ["CannedClassifier", "CannedEstimator", "CannedRegressor"]
