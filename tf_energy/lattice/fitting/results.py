"""What the stages of the search hand on."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

import numpy as np

from tf_energy.lattice.fitting import bases
from tf_energy.lattice.fitting.newton import LinearFit
from tf_energy.lattice.spec.fitted import Term


@dataclasses.dataclass(frozen=True, eq=False)
class Result:
    """A model, with its `(units, rows)` scores on the first rows, and those of each fold."""

    terms: list[Term]
    intercept: np.ndarray
    scores: np.ndarray
    fold_scores: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Judged:
    """A fit on all rows, the same on each fold's, and their held-out loss."""

    fit: LinearFit
    values: np.ndarray
    scores: np.ndarray
    loss: float

    def fold_effects(self, columns: Collection[int]) -> np.ndarray:
        """Returns what the curves of some features add to the `(folds, units, rows)` scores."""
        structure, chosen = self.fit.structure, np.zeros(self.values.shape[2])
        for column in structure.curves.keys() & columns:
            chosen[structure.indices[structure.curves[column]]] = 1
        return np.array([self.fit.evaluate(chosen * each) for each in self.values])


def terms_of(fit: LinearFit, shares: np.ndarray | None = None) -> tuple[list[Term], np.ndarray]:
    """Returns the curves and pairs, with each vertex value times its share, and the intercept."""
    structure, terms, intercept = fit.structure, [], fit.values[:, 0].copy()
    for unit, values in enumerate(fit.values):
        # Beside higher lattices, a term is only a part of its features' effect.
        errors = fit.errors(unit) if shares is None else None
        for basis, grid in structure.term_values(values).items():
            index = structure.indices[basis]
            grid = grid if shares is None else grid * shares[index].reshape(basis.shape)
            own = None if errors is None else errors[index].reshape(basis.shape)
            if len(basis.axes) > 1:
                terms.append(Term(unit, tuple(axis.curve for axis in basis.axes), grid, own))
                continue
            (axis,) = basis.axes
            intercept[unit] += (mean := grid @ axis.mass)
            curve = bases.with_outputs(axis, bases.met(axis, grid - mean))
            terms.append(Term(unit, (curve,), None, own))
    return terms, intercept
