"""Adding up trained lattices into one ensemble, as monotone and certifiable as they are."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from tf_energy.lattice.configs import CalibratedLatticeEnsembleConfig, FeatureConfig
from tf_energy.lattice.premade import CalibratedLatticeEnsemble
from tf_energy.lattice.spec.features import is_categorical
from tf_energy.lattice.spec.terms import Curve


@dataclasses.dataclass(frozen=True)
class Term:
    """One lattice of one function: each axis's feature and calibrator, and the vertex values."""

    function: int
    names: list[str]
    curves: list[Curve]
    grid: np.ndarray


def merge(
    terms: Sequence[Term],
    features: Sequence[FeatureConfig],
    offsets: np.ndarray,
    scale: float,
    **options: Any,
) -> CalibratedLatticeEnsemble:
    """Returns one model for `offsets` plus the sum of each function's terms.

    Args:
        terms: With axes in stored order. All functions have lattices on the same features.
        features: The features. The model keeps only the keypoints that some term has.
        offsets: `(functions,)`.
        scale: The usual size of the output.
        **options: For the model's constructor.
    """
    table = [[term for term in terms if term.function == unit] for unit in range(len(offsets))]
    keypoints = defaultdict(list)
    for term in table[0]:
        for name, curve in zip(term.names, term.curves, strict=True):
            keypoints[name].append(curve.keypoints)
    features = [feature.copy() for feature in features]
    for each in features:
        if not is_categorical(each) and each.pwl_calibration_input_keypoints_type == "fixed":
            each.pwl_calibration_input_keypoints = np.unique(
                np.hstack(keypoints[each.name])
            ).tolist()
    center, lattices = float(offsets.mean()), [term.names for term in table[0]]
    config = CalibratedLatticeEnsembleConfig(
        features, lattices, output_initialization=[center - scale / 2, center + scale / 2]
    )
    merged = CalibratedLatticeEnsemble(config, **options)
    merged.body.set_grids(
        lambda m: (offsets[m.unit] - center + len(lattices) * table[m.unit][m.index].grid) / scale
    )
    merged.body.calibrators.write(
        {
            (column, use): curve
            for m in merged.body.members
            for column, use, curve in zip(
                m.columns, m.uses, table[m.unit][m.index].curves, strict=True
            )
        }
    )
    return merged
