"""AdaNet on a table in one call: an ensemble of boosted trees, lattices, kernels and networks."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

# Imported here so that Keras can load a saved ensemble.
from tf_energy.automl import kernels, model, networks  # noqa: F401

if TYPE_CHECKING:
    from tf_energy.automl.estimators import AdaNetClassifier, AdaNetRegressor, load

__all__ = ["AdaNetClassifier", "AdaNetRegressor", "load"]


def __getattr__(name: str) -> object:
    """Loads what needs scikit-learn on first use."""
    if name in __all__:
        return getattr(importlib.import_module(f"{__name__}.estimators"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
