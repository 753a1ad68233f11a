"""Fitting a sum of curves and pairs by penalized Newton steps, under the rules."""

from __future__ import annotations

import copy
import dataclasses
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Self

import numpy as np

from tf_energy.lattice.fitting.bases import (
    INTERCEPT,
    Basis,
    design_matrix,
    with_outputs,
    without_unseen,
)
from tf_energy.lattice.fitting.problem import Problem
from tf_energy.lattice.fitting.quadratic import DiagonalQuadratic, Quadratic, Variances, consecutive
from tf_energy.lattice.fitting.rules import Structure
from tf_energy.lattice.fitting.splits import SMALL_FOLD
from tf_energy.lattice.spec.fitted import Term

# A step costs the cube of its vertices, so a wider model is fitted one block at a time. One that
# would need more than two such blocks gets smaller ones, which cost far less for each vertex.
BLOCK_VERTICES, SMALL_BLOCK_VERTICES = 2200, 800
# Stopping the variances short of their optimum keeps weak effects that it would drop.
UPDATES = 2
# A classifier's variances are final once a step saves less than this share of its loss.
SETTLED, MORE_SWEEPS = 0.01, 6
_PART_ROWS = 50_000


class LinearFit:
    """The vertex values of some bases, for each unit.

    Args:
        problem: The rows.
        structure: The bases and their rules.
        inflation: How many rows tell as much as one independent row would.
        start: A fit of some of the bases, to go on from.
        mean: `(vertices,)` values that the offsets hold already, and that the rules count too.

    Attributes:
        values: `(units, vertices)`.
        scores: `(units, rows)`.
    """

    def __init__(
        self,
        problem: Problem,
        structure: Structure,
        inflation: float = 1.0,
        start: LinearFit | None = None,
        mean: np.ndarray | float = 0.0,
    ) -> None:
        self.problem, self.structure, self.inflation = problem, structure, inflation
        self._weights, self._is_warm, self._mean = problem.weights, start is not None, mean
        self._blocks = _blocks(structure.bases)
        self._spans = consecutive(sum(basis.size for basis in block) for block in self._blocks)
        self._designs = [design_matrix(block, problem.places) for block in self._blocks]
        self._rules = [structure.rules[:, span] for span in self._spans]
        self._models: dict[tuple[int, int], Quadratic] = {}
        self.values = np.zeros((problem.units, self._spans[-1].stop))
        self.values[:, 0] = problem.constant()
        initial = {basis: _initial_variances(basis, structure) for basis in structure.bases}
        self._variances: list[Variances] = [dict(initial) for _ in range(problem.units)]
        self._degrees: float = start._degrees if start else 0.0
        if start:
            for basis in initial.keys() & start.structure.bases:
                known = start.values[:, start.structure.indices[basis]]
                self.values[:, structure.indices[basis]] = known
                for own, learned in zip(self._variances, start._variances, strict=True):
                    own[basis] = learned[basis]
        self.scores = self.evaluate(self.values)

    def evaluate(self, values: np.ndarray) -> np.ndarray:
        """Returns the `(units, rows)` scores for any `(units, vertices)` values."""
        pairs = zip(self._designs, self._spans, strict=True)
        return np.sum([design @ values[:, span].T for design, span in pairs], axis=0).T.copy()

    def fit(self) -> Self:
        """Learns the variances and the values."""
        for updates in [UPDATES] * 2 if self._is_exact or self._is_warm else [0] + [UPDATES] * 3:
            gain = self._sweep(updates)
        # Where classes barely overlap, each step lets the variances grow, and they the next step.
        for _ in range(MORE_SWEEPS if self.problem.has_classes else 0):
            if gain < SETTLED * self.problem.losses(self.scores) @ self._weights:
                break
            gain = self._sweep(UPDATES)
        # Blocks with correlated features take more turns to agree.
        self._converge(0.05, 0 if self._is_exact else max(8, 4 * len(self._blocks)))
        return self

    def without(self, left_out: np.ndarray, is_strict: bool = False) -> LinearFit:
        """Returns the fit on the rows that a mask does not mark.

        It keeps the priors that all rows chose, which flatters it on the marked rows. So it learns
        its own if those are many or, where `is_strict`, if the fit has few rows for its size.
        """
        weights = self._weights * ~left_out
        if np.array_equal(weights, self._weights):
            return self
        is_flattered = is_strict and self._degrees > self.problem.rows / 25
        if is_flattered or weights.sum() < SMALL_FOLD * self._weights.sum():
            problem = dataclasses.replace(self.problem, weights=weights)
            return LinearFit(problem, self.structure, self.inflation, mean=self._mean).fit()
        other = copy.copy(self)
        other._weights, other.values = weights, self.values.copy()
        other._models = {key: copy.copy(model) for key, model in self._models.items()}
        for model in other._models.values():
            model.leave_out(left_out)
        other._converge(0.3, 1 if self._is_exact else 4)
        other._models = {}
        return other

    def absorb(self, whole: Problem, report: Callable[[str], None]) -> None:
        """Moves the values toward the fit on all rows, of which its own are a sample."""
        # Steps that are taken at once may do the same work this many times over.
        overlap = len(self._blocks) * whole.coupled_units
        ratio = whole.weights.sum() / self._weights.sum()
        for _ in range(1 if self._is_exact else min(1 + overlap, 4)):
            report("all rows")
            gradients, diagonals = self._derivatives_on(whole)
            for (unit, block), own in self._models.items():
                model, span = copy.copy(own), self._spans[block]
                model.extend(diagonals[unit, span], ratio)
                step = self._step(model, unit, block, gradients[unit, span])
                self.values[unit, span] += step / overlap
        self.scores = self.evaluate(self.values)

    def terms(self, shares: np.ndarray | None = None) -> tuple[list[Term], np.ndarray]:
        """Returns the curves and pairs, each vertex value times its share, and the intercept."""
        terms, intercept = [], self.values[:, 0].copy()
        for unit, values in enumerate(self.values):
            models = [self._models[unit, block] for block in range(len(self._blocks))]
            # Beside higher lattices, a term is only a part of its features' effect.
            errors = np.concatenate([each.errors() for each in models]) if shares is None else None
            for basis, grid in self.structure.term_values(values).items():
                index = self.structure.indices[basis].reshape(basis.shape)
                grid = grid if shares is None else grid * shares[index]
                own = None if errors is None else errors[index]
                if len(basis.axes) > 1:
                    terms.append(Term(unit, tuple(axis.curve for axis in basis.axes), grid, own))
                    continue
                (axis,) = basis.axes
                intercept[unit] += (mean := grid @ axis.mass)
                curve = with_outputs(axis, without_unseen(axis, grid - mean))
                terms.append(Term(unit, (curve,), None, own))
        return terms, intercept

    @property
    def _is_exact(self) -> bool:
        """Whether one step reaches the minimum."""
        return self.problem.loss.name == "squared_error" and len(self._blocks) == 1

    def _derivatives_on(self, whole: Problem) -> tuple[np.ndarray, np.ndarray]:
        """The gradient and the Gram matrix's diagonal on many rows, read a part at a time."""
        gradients, diagonals = np.zeros((2, *self.values.shape))
        for start in range(0, whole.rows, _PART_ROWS):
            part = whole.take(slice(start, start + _PART_ROWS))
            design = design_matrix(self.structure.bases, part.places)
            gradient, curvature = part.derivatives((design @ self.values.T).T)
            gradients += gradient * part.weights @ design
            design.data **= 2
            diagonals += curvature * part.weights @ design
        return gradients, diagonals

    def _converge(self, nats: float, sweeps: int) -> None:
        for _ in range(sweeps):
            if self._sweep(None) < nats * self.problem.units:
                break

    def _sweep(self, updates: int | None) -> float:
        """Takes a step in each block, and returns about how many nats that gained.

        Unless `updates` is `None`, it first renews the quadratic models and their priors.
        """
        problem, gain, degrees = self.problem, 0.0, 0.0
        # The steps between ordered classes pull too much alike to be taken at once.
        every = np.arange(problem.units)
        batches = every[:, None] if problem.outline.ordered else every[None]
        for block, units in itertools.product(range(len(self._blocks)), batches):
            gradient, curvature = problem.derivatives(self.scores)
            if updates is not None:
                dispersion = self.inflation * problem.dispersion(gradient, curvature, self._degrees)
            gradients = gradient[units] * self._weights @ self._designs[block]
            steps, expected = np.zeros_like(gradients), 0.0
            for unit, own, step in zip(units, gradients, steps, strict=True):
                if updates is not None:
                    degrees += self._renew(unit, block, own, curvature[unit], dispersion, updates)
                model = self._models[unit, block]
                step[:] = self._step(model, unit, block, own)
                expected += step @ model.times(step) * model.dispersion
            gain += self._move(units, block, steps, gradients, expected) / model.dispersion
        self._degrees = degrees or self._degrees
        return gain

    def _renew(
        self,
        unit: int,
        block: int,
        gradient: np.ndarray,
        curvature: np.ndarray,
        dispersion: float,
        updates: int,
    ) -> float:
        bases = self._blocks[block]
        if (unit, block) not in self._models or self.problem.loss.name != "squared_error":
            kind = DiagonalQuadratic if bases[0].is_diagonal else Quadratic
            self._models[unit, block] = kind(bases, self._designs[block], curvature * self._weights)
        model = self._models[unit, block]
        model.dispersion = dispersion
        pull = model.times(self.values[unit, self._spans[block]]) - gradient / dispersion
        ruled = np.isin(np.arange(len(pull)), self._rules[block].indices)
        return model.learn(self._variances[unit], pull, updates, ruled)

    def _step(self, model: Quadratic, unit: int, block: int, gradient: np.ndarray) -> np.ndarray:
        old, rules = self.values[unit, self._spans[block]], self._rules[block]
        others = self.structure.rules @ (self.values[unit] + self._mean) - rules @ old
        floors = np.where(np.diff(rules.indptr), -others, 0)
        binding = rules @ old - floors < 1e-3 * (abs(rules) @ abs(old))
        pull = model.times(old) - gradient / model.dispersion
        return model.minimum(pull, rules, floors, binding) - old

    def _move(
        self, units: np.ndarray, block: int, steps: np.ndarray, gradients: np.ndarray, gain: float
    ) -> float:
        """Halves the steps until the loss bends no more than their quadratic models allow."""
        problem, changes = self.problem, (self._designs[block] @ steps.T).T
        before, scores = problem.losses(self.scores) @ self._weights, self.scores.copy()
        allowed = np.vdot(gradients, steps) + 0.85 * gain
        for share in 0.5 ** np.arange(20):
            scores[units] = self.scores[units] + share * changes
            with np.errstate(over="ignore", invalid="ignore"):
                rise = problem.losses(scores) @ self._weights - before
            if rise * problem.loss.nats <= share * allowed + 1e-9 * abs(before):
                self.scores = scores
                self.values[units, self._spans[block]] += share * steps
                return share * gain
        return 0.0


@dataclasses.dataclass(frozen=True, eq=False)
class CrossValidated:
    """A fit on all rows, the values and scores of the same on each fold, and the held-out loss."""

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


def _initial_variances(basis: Basis, structure: Structure) -> np.ndarray:
    """The terms share a variance of about 1, which is that of standardized labels."""
    if not basis.axes:
        return np.array([1e4 if basis is INTERCEPT else 1.0])
    share = 4.0 ** (1 - len(basis.axes)) / len(structure.bases) / len(basis.priors)
    return np.full(len(basis.priors), share)


def _blocks(bases: Sequence[Basis]) -> list[list[Basis]]:
    is_wide = sum(basis.size for basis in bases if not basis.is_diagonal) > 2 * BLOCK_VERTICES
    blocks, size, most = [[bases[0]]], 1, SMALL_BLOCK_VERTICES if is_wide else BLOCK_VERTICES
    for basis in bases[1:]:
        is_full = size + basis.size > most and basis.axes
        if is_full or basis.is_diagonal or blocks[-1][0].is_diagonal:
            blocks.append([])
            size = 0
        blocks[-1].append(basis)
        size += basis.size
    return blocks
