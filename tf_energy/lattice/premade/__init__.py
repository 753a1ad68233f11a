"""Ready-made Keras models that obey shape rules."""

from collections.abc import Mapping

from tf_energy.lattice.premade.from_data import from_data
from tf_energy.lattice.premade.from_tfl import from_tfl
from tf_energy.lattice.premade.frozen import FrozenModel, from_fitted
from tf_energy.lattice.premade.models import (
    MODELS,
    AggregateFunction,
    CalibratedLattice,
    CalibratedLatticeEnsemble,
    CalibratedLinear,
    PremadeModel,
)

__all__ = [
    "AggregateFunction",
    "CalibratedLattice",
    "CalibratedLatticeEnsemble",
    "CalibratedLinear",
    "FrozenModel",
    "PremadeModel",
    "from_data",
    "from_fitted",
    "from_tfl",
    "get_custom_objects",
]


def get_custom_objects(custom_objects: Mapping[str, object] | None = None) -> dict[str, object]:
    """Lists the premade classes for `keras.saving.load_model`. Only legacy `.h5` files need that.

    Args:
        custom_objects: Your own classes, by name.

    Returns:
        Those and the premade classes, by name.
    """
    own = {model.__name__: model for model in (*MODELS.values(), FrozenModel)}
    return {**own, **(custom_objects or {})}
