"""The kernel candidate: ridge regression on a Matérn kernel whose metric is learned.

The metric follows the mean outer product of the fit's gradients, as in the recursive feature
machines of Radhakrishnan and others. Some training rows are the centres (Nyström's method).
"""

from __future__ import annotations

from collections.abc import Sequence
from types import ModuleType

import keras
import numpy as np
import tensorflow as tf
from scipy import linalg

from tf_energy._losses import Array
from tf_energy._threads import thread_map
from tf_energy.adanet.preprocessing import NetworkInput
from tf_energy.automl.folds import Deadline, Fitted, Folds
from tf_energy.automl.model import EncodingLayer
from tf_energy.lattice.ops.curves import piecewise_linear
from tf_energy.lattice.serialization import register

# On a larger table this few centres would add nothing to the networks.
_MOST_ROWS, _MOST_INPUTS = 40_000, 600
_CENTRES, _METRIC_ROWS, _METRICS, _NEWTON_STEPS = 500, 1500, 3, 4
# The length scale, as a share of the usual distance between two rows.
_BANDWIDTH = 0.7
# The ridges to try with the first metric, and the multiples of the best to try with the next.
_RIDGES, _RIDGE_STEPS = 0.3 * 4.0 ** np.arange(-3, 3), np.array([0.25, 1, 2.5])


@register
class Kernels(EncodingLayer):
    """Maps `(batch, features)` codes to `(batch, units)`: the sum of several kernel models.

    Args:
        encoder: Gives the inputs, after each number has been moved halfway to its rank.
        keypoints: `(features, keypoints)` of the calibrators that do so.
        shape: The numbers of models, of the centres of each, and of units.
        **kwargs: For `keras.Layer`.
    """

    def __init__(
        self,
        encoder: NetworkInput,
        keypoints: Sequence[Sequence[float]],
        shape: Sequence[int],
        **kwargs: object,
    ) -> None:
        # Large coefficients of both signs cancel, which float32 would not do exactly.
        super().__init__(**kwargs | {"dtype": "float64", "autocast": False})
        self.encoder, self.shape = encoder, tuple(shape)
        self.keypoints = np.array(keypoints, np.float32)
        (models, centres, units), width = shape, encoder.width

        def weight(name: str, *shape: int) -> keras.Variable:
            return self.add_weight(shape, "zeros", trainable=False, name=name)

        self.projections = weight("projections", models, width, width)
        self.centres = weight("centres", models, centres, width)
        self.coefficients = weight("coefficients", models, centres, units)
        self.bias = weight("bias", units)
        self.built = True

    def inputs_of(self, codes: tf.Tensor) -> tf.Tensor:
        """Returns the `(batch, width)` values between which distances are measured."""
        heights = np.diff(_evened(self.keypoints), axis=1, prepend=np.float32(0))[:, None]
        moved = piecewise_linear(
            tf.transpose(codes), tf.constant(self.keypoints), tf.constant(heights)
        )
        is_coded = np.array([each.codes > 0 for each in self.encoder.encodings])
        kept = tf.math.is_nan(codes) | is_coded
        return self.encoder(tf.where(kept, codes, tf.transpose(moved[:, 0])))

    def call(self, codes: tf.Tensor) -> tf.Tensor:
        """Returns the scores."""
        points = tf.matmul(tf.cast(self.inputs_of(codes), tf.float64), self.projections)
        kernel = _matern(points, tf.convert_to_tensor(self.centres), keras.ops)[0]
        return tf.reduce_sum(tf.matmul(kernel, self.coefficients), axis=0) + self.bias


def _evened(keypoints: np.ndarray) -> np.ndarray:
    """Outputs halfway between quantiles and their ranks. Two values lie as two categories do."""
    outputs = np.zeros_like(keypoints)
    for own, points in zip(outputs, keypoints, strict=True):
        values, places = np.unique(points, return_inverse=True)
        ranks = np.bincount(places, np.linspace(-1.7, 1.7, len(points))) / np.bincount(places)
        evened = (ranks + 4 * np.arcsinh(values / 4)) / 2 if len(values) > 2 else np.array([0, 1.4])
        own[:] = evened[places] - evened[places[len(places) // 2]]
    return outputs


def _matern(points: Array, centres: Array, xp: ModuleType = np) -> tuple[Array, Array]:
    """The `(..., points, centres)` kernel of smoothness 3/2, and `exp(-distance)`."""
    squares = xp.matmul(points, -2 * xp.swapaxes(centres, -1, -2))
    squares += xp.sum(points * points, axis=-1)[..., None]
    squares += xp.sum(centres * centres, axis=-1)[..., None, :]
    distances = xp.sqrt(xp.abs(squares))
    decay = xp.exp(-distances)
    return (1 + distances) * decay, decay


def suits_kernels(folds: Folds) -> bool:
    """Returns whether the table is small enough."""
    return len(folds.codes) <= _MOST_ROWS and NetworkInput(folds.encodings).width <= _MOST_INPUTS


def fit_kernels(folds: Folds, deadline: Deadline, seed: int) -> Fitted:
    """Returns the mean of the folds' kernel models. The deadline ends the metric's search."""
    encoder = NetworkInput(folds.encodings, dtype="float32")
    centres = min(_CENTRES, int(np.count_nonzero(folds.training, axis=1).min()))
    kept = np.flatnonzero(folds.shares)
    layer = Kernels(encoder, folds.quantiles.tolist(), (len(kept), centres, len(folds.start)))
    inputs, (owners, rows) = layer.inputs_of(tf.constant(folds.codes)).numpy(), folds.validated
    # The metric and the ridge are chosen on the loss's quadratic model, where a fit is one solve.
    gradient, curvature = folds.loss.derivatives(folds.labels, folds.offsets[:, None] + folds.start)
    targets = (-gradient / curvature.mean()).astype(np.float32)
    projections = [np.eye(encoder.width, dtype=np.float32)] * len(folds.shares)
    lowest, ridges, numbers = np.inf, _RIDGES, range(len(folds.shares))

    def attempt(fold: int) -> tuple[_Expansion, np.ndarray, np.ndarray]:
        fit = _Expansion(inputs, projections[fold], folds.training[fold], centres, fold * centres)
        solutions, own = fit.solve(targets, ridges), owners == fold
        residuals = fit.values[rows[own]] @ solutions - targets[rows[own]]
        return fit, solutions, (residuals**2).sum(axis=2) @ folds.weights[own]

    for number in range(_METRICS):
        fits, solutions, by_fold = zip(*thread_map(attempt, numbers), strict=True)
        choice = (errors := np.sum(by_fold, axis=0)).argmin()
        ridge = ridges[choice]
        chosen = [(fit, each[choice]) for fit, each in zip(fits, solutions, strict=True)]
        if not number or errors[choice] < lowest:
            lowest, best, best_ridge = errors[choice], chosen, ridge
        if number + 1 == _METRICS or deadline.has_passed:
            break
        projections = thread_map(lambda pair: pair[0].next_projection(pair[1]), chosen)
        ridges = ridge * _RIDGE_STEPS

    held_out = np.zeros((len(rows), len(folds.start)))

    def finish(fold: int) -> tuple[np.ndarray, ...]:
        (fit, solution), intercept = best[fold], folds.start
        if folds.loss.name != "squared_error":
            solution, intercept = fit.minimize(folds, 0.4 * best_ridge * float(curvature.mean()))
        held_out[owners == fold] = fit.values[rows[owners == fold]] @ solution + intercept
        share, coefficients = folds.shares[fold], fit.whitening.astype(float) @ solution
        bias = intercept - fit.means @ solution
        return fit.projection, fit.centres, share * coefficients, share * bias

    parts = thread_map(finish, numbers)
    *arrays, biases = (np.array(each)[kept] for each in zip(*parts, strict=True))
    layer.set_weights([*arrays, biases.sum(axis=0)])
    return Fitted(layer, held_out)


class _Expansion:
    """One fold's kernel under one metric, as centred functions whose ridge is the kernel's norm.

    Args:
        inputs: `(rows, width)`.
        projection: `(width, width)`, of any scale.
        weights: `(rows,)`, with 0 for the rows that the fold leaves out.
        centres: How many training rows become centres.
        first: Where among the training rows they start.

    Attributes:
        values: `(rows, centres)`, which are `kernel @ whitening - means`.
    """

    def __init__(
        self,
        inputs: np.ndarray,
        projection: np.ndarray,
        weights: np.ndarray,
        centres: int,
        first: int,
    ) -> None:
        self._rows = rows = np.flatnonzero(weights)
        self._weights = weights[rows, None].astype(np.float32)
        spread = np.sqrt(2 * (inputs[rows] @ projection).var(axis=0).sum())
        self.projection = projection / np.float32(_BANDWIDTH * spread if spread > 1e-4 else 1)
        points, chosen = inputs @ self.projection, np.roll(rows, -first)[:centres]
        self._sample, self.centres = points[rows[:_METRIC_ROWS]], points[chosen]
        middle = self.centres.mean(axis=0)  # Distances from squares lose digits far from 0.
        kernel, decay = _matern(points - middle, self.centres - middle)
        self._decay = decay[rows[:_METRIC_ROWS]]
        factor = linalg.cholesky(kernel[chosen] + 3e-3 * np.eye(centres))
        self.whitening = linalg.lapack.dtrtri(factor)[0].astype(np.float32)
        self.values = kernel @ self.whitening
        self.means = np.average(self.values[rows], 0, self._weights[:, 0])
        self.values -= self.means

    def solve(self, targets: np.ndarray, ridges: np.ndarray) -> np.ndarray:
        """Returns the `(ridges, centres, units)` least-squares fits of `(rows, units)` targets."""
        values = self.values[self._rows]
        gram, pull = _gram(values, self._weights), values.T @ (targets[self._rows] * self._weights)
        return np.array([_solved(gram, ridge, pull) for ridge in ridges])

    def next_projection(self, solution: np.ndarray) -> np.ndarray:
        """Returns one that stretches the directions along which a fit changes most."""
        metric = np.zeros(self.projection.shape)
        for coefficients in (self.whitening @ solution).T:
            pulls = self._decay * coefficients
            slopes = pulls @ self.centres - pulls.sum(axis=1)[:, None] * self._sample
            slopes = slopes @ self.projection.T
            metric += slopes.T @ slopes
        sizes, directions = np.linalg.eigh(metric + np.diag(metric.diagonal()))
        return (directions * np.sqrt(abs(sizes) / (sizes.max() or 1))).astype(np.float32)

    def minimize(self, folds: Folds, ridge: float) -> tuple[np.ndarray, np.ndarray]:
        """Returns the solution and the intercept that damped Newton steps reach on the loss."""
        values = np.pad(self.values[self._rows], [(0, 0), (0, 1)], constant_values=1)
        labels, start = folds.labels[self._rows], folds.offsets[self._rows, None] + folds.start
        ridges = np.r_[np.full(len(self.centres), ridge), 1e-3]
        solution = np.zeros((len(ridges), labels.shape[1]), np.float32)

        def objective(each: np.ndarray) -> float:
            with np.errstate(all="ignore"):
                losses = folds.loss(labels, start + values @ each) * self._weights
            return folds.loss.nats * losses.sum() + (ridges @ each**2).sum() / 2

        for _ in range(_NEWTON_STEPS):
            gradient, curvature = folds.loss.derivatives(labels, start + values @ solution)
            # All classes share their largest curvature, and so one factorization.
            gram = _gram(values, curvature.max(axis=1, keepdims=True) * self._weights)
            pull = values.T @ (gradient * self._weights).astype(np.float32)
            step = _solved(gram, ridges, pull + ridges[:, None] * solution)
            tried, before = (solution - step / 2**n for n in range(8)), objective(solution)
            solution = next((each for each in tried if objective(each) < before), solution)
        return solution[:-1], folds.start + solution[-1]


def _gram(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    weighted = values * np.sqrt(weights, dtype=np.float32)
    return (weighted.T @ weighted).astype(float)


def _solved(gram: np.ndarray, ridge: np.ndarray | float, pull: np.ndarray) -> np.ndarray:
    """Solves the ridge system, with a little more ridge to cover the rounding of `gram`."""
    system = gram + np.diag(ridge + 3e-5 * gram.diagonal())
    factor = linalg.cho_factor(system, overwrite_a=True, check_finite=False)
    return linalg.cho_solve(factor, pull, check_finite=False).astype(np.float32)
