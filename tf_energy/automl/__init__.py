"""AdaNet on a table in one call: an ensemble of boosted trees, networks and lattices."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

# Imported here so that Keras can load a saved ensemble.
from tf_energy.automl import model, networks  # noqa: F401

if TYPE_CHECKING:
    from tf_energy.automl.estimators import AdaNetClassifier, AdaNetRegressor, load

__all__ = ["AdaNetClassifier", "AdaNetRegressor", "load"]


def __getattr__(name: str) -> Any:
    """Loads what needs scikit-learn on first use."""
    if name in __all__:
        return getattr(importlib.import_module(f"{__name__}.estimators"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
