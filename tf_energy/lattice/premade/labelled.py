"""Learned weights as labelled pandas arrays."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from tf_energy.lattice.premade.linear_body import LinearBody
from tf_energy.lattice.premade.output_stage import OutputStage
from tf_energy.lattice.premade.set_body import SetBody


def calibrators(body: Any, column: int, stage: OutputStage) -> list[pd.Series]:
    """Returns a feature's calibrators: lattice coordinates, or the terms of a linear model."""
    feature, series = body.features[column], []
    for (owner, use), curve in body.calibrators.read().items():
        if owner == column:
            labels = [*feature.vocabulary, *curve.keypoints[len(feature.vocabulary) :], np.nan]
            outputs = np.append(curve.outputs, curve.missing).astype(float)
            if isinstance(body, LinearBody):
                outputs *= stage.body_scale * body.kernel.numpy()[column, use]
            series.append(pd.Series(outputs, pd.Index(labels, name=feature.name), name=use))
    return series


def lattices(body: Any, stage: OutputStage) -> list[pd.Series]:
    """Returns vertex values in output units, or in `[0, 1]` if more layers follow."""
    if isinstance(body, LinearBody):
        return []
    inner = isinstance(body, SetBody) or stage.calibrators is not None
    center, scale = (0.5, 1.0) if inner else (stage.center, stage.scale)
    grids = (body.items if isinstance(body, SetBody) else body).grids()
    series = []
    for member, grid in sorted(grids, key=lambda pair: (pair[0].unit, pair[0].index)):
        names = [body.features[column].name for column in member.columns]
        index = pd.MultiIndex.from_product([range(size) for size in grid.shape], names=names)
        series.append(
            pd.Series(center + scale * grid.ravel().astype(float), index, name=member.index)
        )
    return series
