"""Ready-made Keras models that obey shape rules."""

from tf_energy.lattice.premade.ensemble import CalibratedLatticeEnsemble
from tf_energy.lattice.premade.from_data import from_data

__all__ = ["CalibratedLatticeEnsemble", "from_data"]
