"""The declared rules as inequalities on the vertex values of a sum of bases.

Each term of the result obeys the rules by itself, which is what the certificate checks. So that
this costs nothing, a slack moves some of a monotone feature's slope from its curve to a lattice.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from scipy import sparse

from tf_energy.lattice.fitting.bases import Basis, vertex_outputs
from tf_energy.lattice.spec.calibrator_rules import CurveRules
from tf_energy.lattice.spec.features import Feature
from tf_energy.lattice.spec.fitted import FittedModel
from tf_energy.lattice.spec.inequalities import Inequalities, as_matrix, stencil
from tf_energy.lattice.spec.lattice_rules import LatticeRules


class Structure:
    """The bases of a model, and its rules.

    Args:
        outline: The features and their rules.
        bases: The intercept, the curves, then the lattices.
        turns: For each unimodal feature, the keypoint at which its curve turns.

    Attributes:
        bases: Those given, with the slacks.
        to_terms: Maps the values that are fitted to those of the terms.
        rules: Each row times the fitted values must be at least 0.
    """

    def __init__(
        self,
        outline: FittedModel,
        bases: Sequence[Basis],
        turns: Mapping[int, int],
    ) -> None:
        self.features, self.relations, self._turns = outline.features, outline.relations, turns
        self.curves = {basis.columns[0]: basis for basis in bases if len(basis.axes) == 1}
        self.bases: list[Basis] = []
        slacks = []
        for basis in bases:
            self.bases.append(basis)
            for axis, column in enumerate(basis.columns if len(basis.axes) > 1 else ()):
                if self.features[column].monotone and column in self.curves:
                    self.bases.append(basis.slacks[axis])
                    slacks.append((self.bases[-1], basis, axis))
        ends = np.cumsum([0] + [basis.size for basis in self.bases])
        self.indices = dict(zip(self.bases, map(np.arange, ends, ends[1:]), strict=False))
        self.to_terms = sparse.eye_array(ends[-1], format="csr")
        for slack, lattice, axis in slacks:
            self.to_terms += self._transfer(slack, lattice, axis)
        self.rules = as_matrix(self._inequalities(), ends[-1])[0] @ self.to_terms

    def term_values(self, values: np.ndarray) -> dict[Basis, np.ndarray]:
        """Returns the vertex values of each term, with the solver's rounding removed."""
        values, terms = self.to_terms @ values, {}
        for basis in (basis for basis in self.bases if basis.axes):
            grid = values[self.indices[basis]].reshape(basis.shape)
            if len(basis.axes) == 1:
                _restore_order(grid, self.features[basis.columns[0]])
            else:
                for axis, column in enumerate(basis.columns):
                    if self.features[column].monotone:
                        grid = np.maximum.accumulate(grid, axis)
            terms[basis] = grid if np.ptp(grid) > 1e-6 else np.full_like(grid, grid.mean())
        return terms

    def turning_points(self, values: np.ndarray) -> dict[int, int]:
        """Returns where each unimodal feature's curve is most extreme, in `(units, vertices)`."""
        turns = {}
        for column, curve in self.curves.items():
            if sign := (feature := self.features[column]).unimodality:
                outputs = values[:, self.indices[curve][: len(feature.keypoints)]].sum(axis=0)
                turns[column] = int(np.argmin(sign * outputs))
        return turns

    def _transfer(self, slack: Basis, lattice: Basis, axis: int) -> sparse.csr_array:
        """Adds a ramp for each cell along a lattice's axis, and takes it from the curve."""
        curve = lattice.axes[axis].curve
        coordinates = np.r_[np.indices(lattice.shape)[axis].ravel(), vertex_outputs(curve)]
        ramps = np.clip(coordinates[:, None] - np.arange(slack.size), 0, 1)
        ramps[lattice.size :] *= -1
        rows = np.r_[self.indices[lattice], self.indices[self.curves[curve.feature]]]
        places = np.repeat(rows, slack.size), np.tile(self.indices[slack], len(rows))
        return sparse.csr_array((ramps.ravel(), places), shape=self.to_terms.shape)

    def _inequalities(self) -> Iterator[Inequalities]:
        for basis in (basis for basis in self.bases if basis.axes):
            own = self._curve_rules(basis) if len(basis.axes) == 1 else self._pair_rules(basis)
            yield from (dataclasses.replace(r, index=self.indices[basis][r.index]) for r in own)
        for strong, weak in self.relations.dominances:
            if weak not in self.curves:
                continue
            wide = self._ends(strong)[-1:]
            index = np.c_[np.repeat(wide, len(narrow := self._ends(weak)), 0), narrow]
            yield Inequalities("dominance", (), "", index, [-1, 1, 1, -1])

    def _curve_rules(self, basis: Basis) -> Iterator[Inequalities]:
        feature = self.features[basis.columns[0]]
        if feature.pairs:
            yield Inequalities("monotonicity", (), "", np.array(feature.pairs), [-1, 1])
        elif not feature.categorical:
            direction = feature.direction * feature.monotone
            keypoints = tuple(feature.keypoints)
            yield from CurveRules(keypoints, direction, feature.convexity).inequalities()
        if (turn := self._turns.get(basis.columns[0])) is not None:
            points = np.arange(len(feature.keypoints))
            signs = feature.unimodality * np.where(points[:-1] < turn, -1, 1)
            index = stencil(points[1:], points[:-1])
            yield Inequalities("unimodality", (), "", index, signs[:, None] * [1, -1])

    def _pair_rules(self, basis: Basis) -> Iterator[Inequalities]:
        rising = tuple(int(self.features[column].monotone) for column in basis.columns)
        local = self.relations.within(basis.columns)
        rules = LatticeRules(basis.shape, rising, (0, 0), local.edgeworth, local.trapezoid)
        return rules.inequalities()

    def _ends(self, column: int) -> np.ndarray:
        """The `(low, high)` vertices that may span a curve's range, the likeliest last."""
        feature, index = self.features[column], self.indices[self.curves[column]]
        if not feature.categorical:
            return index[[0, len(feature.keypoints) - 1]][None, :: feature.direction]
        low, high = np.transpose(feature.pairs)
        free = np.setdiff1d(np.arange(len(feature.keypoints)), feature.pairs)
        lowest, highest = np.r_[free, np.setdiff1d(low, high)], np.r_[free, np.setdiff1d(high, low)]
        return index[np.array(list(itertools.product(lowest, highest)))]


def _restore_order(outputs: np.ndarray, feature: Feature) -> None:
    if feature.pairs:
        low, high = np.transpose(feature.pairs)
        while (outputs[high] < outputs[low]).any():
            np.maximum.at(outputs, high, outputs[low])
    elif feature.monotone:
        rising = outputs[: len(feature.keypoints)][:: feature.direction]
        np.maximum.accumulate(rising, out=rising)
