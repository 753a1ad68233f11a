"""A pairwise Potts model by pseudolikelihood, as in plmDCA (Ekeberg and others, 2013 and 2014).

Each site's letter is regressed on all other sites. The products are sparse, since a site has one
letter, and conjugate gradients need few of them once the family's main components are scaled down.
"""

from __future__ import annotations

import numpy as np
import scipy.sparse

from tf_energy._progress import progress_bar
from tf_energy._threads import thread_map

_ITERATIONS = 8  # The objective is then within 0.1% of its minimum.
_COMPONENTS = 64
_COLUMNS = 128  # Of the couplings that are fitted together, which then stay in the cache.
_LONGEST_STEP = 4.0  # In a logit. Newton's step trusts a curvature that holds only nearby.
_MOST_THREADS = 16  # The products are long, so threads seldom wait for the interpreter's lock.


def fit_couplings(
    codes: np.ndarray,
    weights: np.ndarray,
    colors: int,
    gap: int | None,
    penalty: float,
    progress: bool = False,
) -> np.ndarray:
    """Returns the effect of letter `b` at site `j` on the logit of `a` at `i`, `[i, a, j, b]`.

    Args:
        codes: The sequences, `(n, L)`.
        weights: Theirs, `(n,)`.
        colors: The number of letters, `q`.
        gap: The code of the gap. It helps to predict other sites, but is itself not predicted and
            is left out of the result, so that runs of gaps do not pass for couplings.
        penalty: On half the squared couplings, against the weighted sum of log-likelihoods.
        progress: Whether a long run shows a bar.
    """
    letters = np.array([code for code in range(colors) if code != gap])
    length, width = codes.shape[1], max(1, _COLUMNS // len(letters))
    regression = _Regression(codes, weights, colors, letters, penalty)
    couplings = np.empty((length, len(letters), length, len(letters)), np.float32)

    def fit(sites: np.ndarray) -> None:
        fitted = regression.fit(sites).reshape(length, colors, len(letters), len(sites))
        couplings[sites] = fitted[:, letters].transpose(3, 2, 0, 1)
        bar.update(len(sites))

    with progress_bar("Couplings", length, progress, "site") as bar:
        thread_map(fit, np.split(np.arange(length), range(width, length, width)), _MOST_THREADS)
    return couplings


class _Regression:
    """Logistic regressions on the centered one-hot sequences. The last row is the intercept."""

    def __init__(
        self,
        codes: np.ndarray,
        weights: np.ndarray,
        colors: int,
        letters: np.ndarray,
        penalty: float,
    ) -> None:
        count, length = codes.shape
        self.codes, self.colors, self.letters = codes, colors, letters
        self.total = float(weights.sum())
        self.shares = (weights / self.total).astype(np.float32)
        self.penalty = penalty / self.total
        columns = (codes + colors * np.arange(length, dtype=np.int32)).ravel()
        self.rows = scipy.sparse.csr_array(
            (np.ones(codes.size, np.float32), columns, np.arange(count + 1) * length),
            shape=(count, length * colors),
        )
        self.mean = self.rows.T @ self.shares
        self.variances, self.components = self._principal_components()

    def fit(self, sites: np.ndarray) -> np.ndarray:
        """Returns the couplings of some sites, `(L q, letters * sites)`."""
        shape = len(self.letters), len(sites), len(self.codes)
        observed = (self.letters[:, None, None] == self.codes[:, sites].T) * self.shares
        shares = observed.sum(0)
        profile = observed.sum(2) + 0.5 / self.total
        curvature = (0.7 * profile * (1 - profile / profile.sum(0))).ravel()
        logits = np.log(profile)[..., None] + np.zeros(shape, np.float32)
        others = np.arange(len(self.mean))[:, None] // self.colors != np.tile(sites, shape[0])

        def dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
            return np.einsum("ij,ij->j", a, b).reshape(shape[:2]).sum(0)

        # A letter's Hessian is about its `curvature` times the covariance, plus the penalty.
        bulk = 1 / (curvature * self.variances[0] / 2 + self.penalty)
        leading = 1 / (curvature * self.variances[:, None] + self.penalty) - bulk
        couplings = np.zeros(others.shape, np.float32)
        direction = previous = np.zeros((len(couplings) + 1, len(curvature)), np.float32)
        previous_size = np.full(len(sites), np.inf, np.float32)
        for _ in range(_ITERATIONS):
            chances = np.exp(logits)
            chances /= chances.sum(0)
            errors = (chances * shares - observed).reshape(-1, shape[2])
            slope = (self._backward(errors.T) + self.penalty * couplings) * others
            scaled = slope * bulk + self.components @ (leading * (self.components.T @ slope))
            gradient = np.vstack([slope, errors.sum(1)])
            scaled = np.vstack([scaled * others, gradient[-1] / (curvature + 1 / self.total)])

            # Each site has its own Polak-Ribiere momentum and its own Newton step along the line.
            size = dot(gradient, scaled)
            momentum = np.maximum(size - dot(previous, scaled), 0) / previous_size
            direction = np.tile(momentum, shape[0]) * direction - scaled
            previous, previous_size = gradient, size + 1e-30
            change = np.ascontiguousarray((self._forward(direction[:-1]) + direction[-1]).T)
            change = change.reshape(shape)
            weighted = chances * change
            bend = (shares * ((weighted * change).sum(0) - weighted.sum(0) ** 2)).sum(1)
            bend += self.penalty * dot(direction[:-1], direction[:-1])
            limit = _LONGEST_STEP / (abs(change).max((0, 2)) + 1e-20)
            step = np.clip(-dot(gradient, direction) / (bend + 1e-30), -limit, limit)
            logits += step[:, None] * change
            couplings += np.tile(step, shape[0]) * direction[:-1]
        return couplings

    def _forward(self, couplings: np.ndarray) -> np.ndarray:
        return self.rows @ couplings - self.mean @ couplings

    def _backward(self, errors: np.ndarray) -> np.ndarray:
        errors = np.ascontiguousarray(errors)
        return self.rows.T @ errors - self.mean[:, None] * errors.sum(0)

    def _principal_components(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the largest variances, rising, and their axes, by subspace iteration."""
        size = len(self.mean), min(_COMPONENTS, len(self.mean))
        axes = np.random.default_rng(0).standard_normal(size, np.float32)
        for _ in range(3):
            axes = np.linalg.qr(self._backward(self.shares[:, None] * self._forward(axes)))[0]
        projected = self._forward(axes)
        variances, rotation = np.linalg.eigh(projected.T @ (self.shares[:, None] * projected))
        return np.maximum(variances, 1e-3), axes @ rotation
