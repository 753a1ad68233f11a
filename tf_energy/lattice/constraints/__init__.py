"""Shape rules as linear inequalities on weights.

A rules record lists its inequalities once. The projections enforce them after each optimizer
step, and `measure` reports on them for certificates.
"""

from tf_energy.lattice.constraints.category_rules import CategoryRules, category_projection
from tf_energy.lattice.constraints.curve_projections import curve_projection, heights_projection
from tf_energy.lattice.constraints.curve_rules import CurveRules
from tf_energy.lattice.constraints.gradients import steering
from tf_energy.lattice.constraints.inequalities import Measurement
from tf_energy.lattice.constraints.kronecker_rules import KroneckerRules
from tf_energy.lattice.constraints.lattice_projections import lattice_projection
from tf_energy.lattice.constraints.lattice_rules import LatticeRules
from tf_energy.lattice.constraints.linear_rules import LinearRules, linear_projection

__all__ = [
    "CategoryRules",
    "CurveRules",
    "KroneckerRules",
    "LatticeRules",
    "LinearRules",
    "Measurement",
    "category_projection",
    "curve_projection",
    "heights_projection",
    "lattice_projection",
    "linear_projection",
    "steering",
]
