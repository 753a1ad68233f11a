"""Adding up trained ensembles into one, which is as fused, monotone and certifiable as they are."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tf_energy.lattice.configs import CalibratedLatticeEnsembleConfig, FeatureConfig
from tf_energy.lattice.premade import CalibratedLatticeEnsemble, PremadeModel


def merge(
    terms: Sequence[tuple[float, PremadeModel]],
    features: Sequence[FeatureConfig],
    offsets: np.ndarray,
    scale: float,
    **options: Any,
) -> CalibratedLatticeEnsemble:
    """Returns one model for `offsets + scale * sum(weight * model)`, averaged over folds.

    Args:
        terms: Non-negative weights, and ensembles whose units are `(folds, functions)`.
        features: The same features, with all the keypoints that any of the models has.
        offsets: `(functions,)`.
        scale: Positive.
        **options: For the model's constructor.
    """
    lattices: list[list[str]] = []
    grids, curves = {}, {}
    for weight, model in terms:
        folds, count = model.units // len(offsets), len(model.model_config.lattices)
        learned, stage = model.body.calibrators.read(), model.output_stage
        for member, grid in model.body.grids():
            fold, function = divmod(member.unit, len(offsets))
            key = function, len(lattices) + fold * count + member.index
            grids[key] = (
                weight * (stage.center + stage.scale * grid.astype(float)) / (folds * count)
            )
            curves[key] = [learned[pair] for pair in zip(member.columns, member.uses, strict=True)]
        lattices += model.model_config.lattices * folds
    center = float(offsets.mean())
    config = CalibratedLatticeEnsembleConfig(
        features, lattices, output_initialization=[center - scale / 2, center + scale / 2]
    )
    merged = CalibratedLatticeEnsemble(config, **options)
    shifts = (offsets - center) / scale
    merged.body.set_grids(lambda m: shifts[m.unit] + len(lattices) * grids[m.unit, m.index])
    merged.body.calibrators.write(
        {
            (column, use): curve
            for m in merged.body.members
            for column, use, curve in zip(m.columns, m.uses, curves[m.unit, m.index], strict=True)
        }
    )
    return merged
