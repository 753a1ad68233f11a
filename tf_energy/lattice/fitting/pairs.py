"""Finding the pairs of features whose interaction the residuals show."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tf_energy.lattice.fitting.bases import Axis, interpolate, read_off
from tf_energy.lattice.fitting.newton import LinearFit

_ROWS = 40_000
# The sizes of interaction that are tried, as squared multiples of its standard error.
_STRENGTHS = (8, 32, 128, 1024)


def rank_pairs(fit: LinearFit, axes: Sequence[Axis]) -> list[tuple[Axis, Axis]]:
    """Returns the pairs with evidence for an interaction, the strongest first.

    Each feature has a few orthonormal shapes. The product of two shapes gets a score test, and a
    pair's tests add up to a Bayes factor, which must outweigh the number of pairs.
    """
    problem, derivatives = fit.problem, fit.problem.derivatives(fit.scores)
    dispersion = problem.dispersion(*derivatives)
    gradients, curvatures = ((d * problem.weights)[:, :_ROWS].astype("f") for d in derivatives)
    each = [_shapes(axis, problem.places[:, :_ROWS]) for axis in axes]
    shapes, prior = (np.concatenate(part) for part in zip(*each, strict=True))
    owners = np.repeat(np.eye(len(axes)), [len(shares) for _, shares in each], axis=0)
    factors = np.zeros((len(axes), len(axes)))
    for gradient, curvature in zip(gradients, curvatures, strict=True):
        centred = shapes - (shapes @ curvature / (curvature.sum() + 1e-30))[:, None]
        # Half observed and half expected, so that neither outliers nor a few rows prove much.
        noise = fit.inflation * (gradient**2 + dispersion * curvature) / 2
        squared = centred**2 * np.sqrt(noise)
        variances = (squared @ squared.T).astype(float) + 1e-30
        tests = ((centred * gradient) @ centred.T).astype(float) ** 2 / variances
        relative = np.outer(prior, prior) * variances / (noise.sum() + 1e-30)
        by_strength = [
            owners.T @ (tests * ratio / (1 + ratio) - np.log1p(ratio)) @ owners / 2
            for ratio in (strength * relative for strength in _STRENGTHS)
        ]
        factors += np.max(by_strength, axis=0, initial=0)
    first, second = np.triu_indices(len(axes), 1)
    logs = factors[first, second]
    best = np.argsort(-logs, kind="stable")
    best = best[logs[best] > math.log(max(8, len(logs))) + 0.3 * (problem.units - 1)]
    return [(axes[a], axes[b]) for a, b in zip(first[best], second[best], strict=True)]


def _shapes(axis: Axis, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The leading eigenfunctions of an axis's prior on the rows, and their shares of it."""
    roots = np.sqrt(axis.mass + 1e-12)
    shares, vectors = np.linalg.eigh(sum(axis.priors.values()) * np.outer(roots, roots))
    kept, coordinates = shares > 0.01 * shares[-1], read_off(axis.curve, places)
    shapes = [interpolate(vector / roots, coordinates) for vector in vectors.T[kept]]
    return np.array(shapes, np.float32), shares[kept] / shares.sum()
