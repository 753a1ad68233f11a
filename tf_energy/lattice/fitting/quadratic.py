"""One Newton step for some bases of one score, with the priors that its quadratic model favours.

The variances of the priors maximize the marginal likelihood, by MacKay's fixed-point update.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from scipy import linalg, sparse

from tf_energy.lattice.fitting.bases import Basis

# Each variance is drawn toward those of its kind, as by this many degrees of freedom.
POOLING = 0.5
# A direction of a prior is dropped if the rows could give it fewer degrees of freedom.
NEGLIGIBLE = 3e-3
_CHUNK = 2048
# Added to the diagonal of a Gram matrix, as a share of it, to cover the rounding of float32.
_MARGIN = 4e-6

Variances = dict[Basis, np.ndarray]


def consecutive(sizes: Iterable[int]) -> list[slice]:
    """Returns slices of these sizes that follow one another."""
    return [slice(*pair) for pair in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


class Quadratic:
    """A quadratic model `v G v / 2 - pull v` of the loss in the vertex values of some bases.

    Args:
        bases: The bases.
        design: Their `(rows, vertices)` interpolation weights.
        curvature: `(rows,)` weighted second derivatives.

    Attributes:
        gram: `G`, before it is divided by the dispersion.
    """

    def __init__(self, bases: Sequence[Basis], design: sparse.csr_array, curvature: np.ndarray):
        self.bases, self._design, self._curvature = bases, design, curvature
        self._parts = consecutive(basis.size for basis in bases)
        self.gram = self._gram(curvature)
        self.dispersion = 1.0
        self._roots: list[np.ndarray] = []

    def times(self, values: np.ndarray) -> np.ndarray:
        """Returns `G v`."""
        return self.gram @ values / self.dispersion

    def leave_out(self, rows: np.ndarray) -> None:
        """Takes the rows that a mask marks out of the model. Its priors stay."""
        margin = _MARGIN * np.diag(np.diag(self.gram))
        self.gram = self.gram - self._gram(self._curvature * rows) + margin
        self._factorize()

    def extend(self, diagonal: np.ndarray, ratio: float) -> None:
        """Scales the model to `ratio` times the rows, whose Gram matrix has this diagonal."""
        self.gram = ratio * self.gram
        self.gram += np.diag(np.maximum(0, diagonal - np.diag(self.gram)))
        self._factorize()

    def learn(
        self, variances: Variances, pull: np.ndarray, updates: int, ruled: np.ndarray
    ) -> float:
        """Updates `variances` in place, and returns the degrees of freedom of the fit.

        Args:
            variances: By basis, that of each component of its prior.
            pull: As above.
            updates: How many times to update them.
            ruled: Marks the vertices that some inequality names.
        """
        degrees = 0.0
        for _ in range(updates):
            self._set_priors(variances, np.zeros_like(ruled))
            mean, evidence = self._solve(self._solve(self._whiten(pull)), True), {}
            for basis, root, part, covariance in zip(
                self.bases, self._roots, self._whitened, self._covariances(), strict=True
            ):
                dual = root / (root**2).sum(axis=0)
                shares = variances[basis][:, None, None] * (dual.T @ basis.components @ dual)
                freedom = (shares * (np.eye(len(covariance)) - covariance)).sum(axis=(1, 2))
                squares = abs(shares @ mean[part] @ mean[part]) * variances[basis]
                evidence[basis] = np.maximum(freedom, 0), squares
            degrees = sum(freedom.sum() for freedom, _ in evidence.values())
            variances |= _pooled(evidence, variances)
        self._set_priors(variances, ruled)
        return degrees

    def minimum(
        self, pull: np.ndarray, rules: sparse.csr_array, floors: np.ndarray, likely: np.ndarray
    ) -> np.ndarray:
        """Returns the values of least loss and penalty among those with `rules v >= floors`.

        It solves the dual problem for the rules that a mask marks as `likely` to bind, and adds
        any other that is then broken.
        """
        free = self._solve(self._whiten(pull))
        values = self._values(free)
        active, normals = np.zeros(0, int), np.zeros((len(free), 0))
        limits = floors - 1e-11 * abs(values).max()
        while len(np.setdiff1d(np.flatnonzero(broken := rules @ values < limits), active)):
            joining = np.setdiff1d(np.flatnonzero(broken | likely), active)
            active = np.r_[active, joining]
            normals = np.c_[normals, self._solve(self._whiten(rules[joining].toarray().T))]
            lengths = np.linalg.norm(normals, axis=0) + 1e-150
            units = normals / lengths
            forces = _multipliers(units.T @ units, floors[active] / lengths - free @ units)
            values = self._values(free + units @ forces)
        return values

    def errors(self) -> np.ndarray:
        """Returns the posterior standard deviation at each vertex, rules aside."""
        pairs = zip(self._roots, self._covariances(), strict=True)
        return np.sqrt(abs(np.concatenate([(r @ each * r).sum(axis=1) for r, each in pairs])))

    def _gram(self, curvature: np.ndarray) -> np.ndarray:
        rows, size = np.flatnonzero(curvature), self._design.shape[1]
        # Every row of the design has equally many entries.
        weights, vertices = (
            each.reshape(len(curvature), -1) for each in (self._design.data, self._design.indices)
        )
        gram, roots = np.zeros((size, size)), np.sqrt(curvature)[:, None]
        for start in range(0, len(rows), _CHUNK):
            chunk = rows[start : start + _CHUNK]
            dense = np.zeros((len(chunk), size), np.float32)
            np.put_along_axis(dense, vertices[chunk], weights[chunk] * roots[chunk], 1)
            gram += dense.T @ dense
        gram[np.diag_indices(size)] *= 1 + _MARGIN
        return gram

    def _set_priors(self, variances: Variances, ruled: np.ndarray) -> None:
        """Finds coordinates in which the priors are standard normal."""
        self._roots, information = [], np.diag(self.gram) / self.dispersion
        for basis, part in zip(self.bases, self._parts, strict=True):
            scales, vectors = np.linalg.eigh(basis.components.T @ variances[basis])
            if ruled[part].any():  # A rule may need any direction.
                least = 1e-6 * (scales[-1] + 1 / (information[part].sum() + 1))
                scales = np.maximum(scales, least)
            else:
                kept = scales * (information[part] @ vectors**2) > NEGLIGIBLE
                kept &= scales > 1e-12 * scales[-1]
                kept[-1] = True
                scales, vectors = scales[kept], vectors[:, kept]
            self._roots.append(vectors * np.sqrt(scales))
        self._whitened = consecutive(root.shape[1] for root in self._roots)
        self._factorize()

    def _factorize(self) -> None:
        precision = self._whiten(self._whiten(self.gram).T) / self.dispersion
        precision[np.diag_indices(len(precision))] += 1
        self._factor = linalg.cholesky(
            precision.T, lower=True, overwrite_a=True, check_finite=False
        )

    def _whiten(self, by_vertex: np.ndarray) -> np.ndarray:
        pairs = zip(self._roots, self._parts, strict=True)
        return np.concatenate([root.T @ by_vertex[part] for root, part in pairs])

    def _solve(self, right: np.ndarray, transposed: bool = False) -> np.ndarray:
        return linalg.solve_triangular(self._factor, right, +transposed, True, check_finite=False)

    def _values(self, solved: np.ndarray) -> np.ndarray:
        coordinates = self._solve(solved, True)
        pairs = zip(self._roots, self._whitened, strict=True)
        return np.concatenate([root @ coordinates[part] for root, part in pairs])

    def _covariances(self) -> list[np.ndarray]:
        inverse = linalg.lapack.dtrtri(self._factor, lower=True)[0]
        return [(own := inverse[part.start :, part]).T @ own for part in self._whitened]


class DiagonalQuadratic(Quadratic):
    """The same for one curve of very many categories without rules, where `gram` is a diagonal."""

    def times(self, values: np.ndarray) -> np.ndarray:
        return self.gram * values / self.dispersion

    def leave_out(self, rows: np.ndarray) -> None:
        self.gram = self._gram(self._curvature * ~rows)

    def extend(self, diagonal: np.ndarray, ratio: float) -> None:
        self.gram = diagonal

    def learn(
        self, variances: Variances, pull: np.ndarray, updates: int, ruled: np.ndarray
    ) -> float:
        (basis,), degrees = self.bases, 0.0
        self._variance = variances[basis]
        for _ in range(20 * updates):  # They cost little, and many weak effects converge slowly.
            spreads = self.errors() ** 2
            degrees = float(self.times(spreads).sum())
            squares = ((pull * spreads) ** 2).sum(keepdims=True)
            self._variance = variances[basis] = _within_limits(squares / (degrees + 1e-12))
        return degrees

    def minimum(
        self, pull: np.ndarray, rules: sparse.csr_array, floors: np.ndarray, likely: np.ndarray
    ) -> np.ndarray:
        return pull * self.errors() ** 2

    def errors(self) -> np.ndarray:
        return (self.gram / self.dispersion + 1 / self._variance) ** -0.5

    def _gram(self, curvature: np.ndarray) -> np.ndarray:
        return curvature @ self._design


def _multipliers(gram: np.ndarray, shortfalls: np.ndarray) -> np.ndarray:
    """The `m >= 0` of least `m gram m / 2 - shortfalls m`, by Mehrotra's interior-point method.

    An active-set method would take a step for each rule that binds, and a flat lattice has many.
    """
    scale = max(1.0, abs(shortfalls).max())
    point = np.full((2, len(shortfalls)), np.sqrt(scale))  # The multipliers, and the slacks.
    for _ in range(60):
        multipliers, slacks = point
        error, gap = gram @ multipliers - shortfalls - slacks, np.mean(multipliers * slacks)
        if gap < 1e-6 and abs(error).max() < 1e-10 * scale:
            break
        system = gram + np.diag(slacks / multipliers + 1e-12)
        factor = linalg.cho_factor(system.T, overwrite_a=True, check_finite=False)
        aim = 0.0
        for _ in ("predictor", "corrector"):
            right = aim / multipliers - slacks - error
            move = linalg.cho_solve(factor, right, check_finite=False)
            step = np.array([move, gram @ move + error])
            length = 0.995 / max(0.995, (-step / point).max())
            reached = (point + length * step).prod(axis=0).mean()
            aim = (reached / gap) ** 3 * gap - step.prod(axis=0)
        point = point + length * step
    return point[0]


def _pooled(evidence: Mapping[Basis, tuple[np.ndarray, np.ndarray]], old: Variances) -> Variances:
    """Each component's sum of squares over its degrees of freedom, drawn toward those of its kind.

    Without pooling, each of many weak features would be either dropped or overfitted.
    """
    kinds, typical = collections.defaultdict(list), {}
    for basis, (freedom, squares) in evidence.items():
        for name, *entry in zip(basis.priors, freedom, squares, old[basis], strict=True):
            kinds[name].append(entry)
    for name, entries in kinds.items():
        freedom, squares, previous = np.transpose(entries)
        # Large effects are capped, so that one of them does not loosen all the others.
        capped = np.minimum(1, 3 * np.exp(np.log(previous).mean()) / previous)
        typical[name] = squares @ capped / (freedom.sum() + 1e-12)
    return {
        basis: _within_limits(
            (squares + POOLING * np.array([typical[name] for name in basis.priors]))
            / (freedom + POOLING)
        )
        for basis, (freedom, squares) in evidence.items()
        if basis.axes
    }


def _within_limits(variances: np.ndarray) -> np.ndarray:
    """The upper limit keeps the logits of separable classes finite."""
    return np.clip(variances, 1e-12, 100)
