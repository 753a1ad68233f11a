"""Shape rules as linear inequalities on weights.

A rules record lists its inequalities once. The projections enforce them after each optimizer
step, and `measure` reports on them for certificates.
"""

from tf_energy.lattice.constraints.category_rules import (
    CategoryRules,
    category_projection,
    order_approach,
)
from tf_energy.lattice.constraints.curve_projections import (
    curve_projection,
    curve_steering,
    heights_projection,
    heights_steering,
)
from tf_energy.lattice.constraints.curve_rules import CurveRules
from tf_energy.lattice.constraints.gradients import Blocked, blocked_by, steered
from tf_energy.lattice.constraints.inequalities import Measurement
from tf_energy.lattice.constraints.kronecker_rules import KroneckerRules
from tf_energy.lattice.constraints.lattice_projections import lattice_projection
from tf_energy.lattice.constraints.lattice_rules import LatticeRules
from tf_energy.lattice.constraints.linear_rules import LinearRules, linear_projection

__all__ = [
    "Blocked",
    "CategoryRules",
    "CurveRules",
    "KroneckerRules",
    "LatticeRules",
    "LinearRules",
    "Measurement",
    "blocked_by",
    "category_projection",
    "curve_projection",
    "curve_steering",
    "heights_projection",
    "heights_steering",
    "lattice_projection",
    "linear_projection",
    "order_approach",
    "steered",
]
