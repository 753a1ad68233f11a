"""Mixture weights that are solved for: the best weighted average of the members."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf
from scipy import optimize

from tf_energy._runtime.compiler import Nested
from tf_energy.adanet.ensemble.interfaces import Ensemble
from tf_energy.adanet.ensemble.weighted import ComplexityRegularized, ComplexityRegularizedEnsembler
from tf_energy.estimator.inputs import Logits

# A smaller weight is not worth running its member.
_SMALLEST_WEIGHT = 0.01


class ConvexEnsembler(ComplexityRegularizedEnsembler):
    """Finds the weights, at least 0 and summing to 1, with the lowest loss plus penalty.

    They are solved for when an iteration ends, on the rows that choose its winner. So there is no
    rate to tune, and a newcomer joins with whatever share it deserves.

    Args:
        adanet_lambda: The penalty on weight times complexity.
        name: By default `"convex"`.
    """

    def __init__(self, adanet_lambda: float = 0.0, name: str | None = None) -> None:
        super().__init__(adanet_lambda=adanet_lambda, name=name or "convex")

    def fit_ensemble(
        self,
        ensemble: ComplexityRegularized,
        logits: Sequence[Nested[np.ndarray]],
        loss: Callable[[Logits], tf.Tensor],
        previous_ensemble: Ensemble | None,
    ) -> None:
        """Sets the weights, given each member's logits and the head's loss of any such logits."""
        members = ensemble.weighted_subnetworks
        stacks = [np.stack(own, -1) for own in zip(*map(tf.nest.flatten, logits), strict=True)]
        if not all(np.isfinite(stack).all() for stack in stacks):
            return
        rates = self.adanet_lambda * np.array([float(s.complexity) for s in ensemble.subnetworks])
        # Rows are heads. Where the previous weights are a start, its loss is the one to beat.
        earlier = {
            id(w.subnetwork): w for w in getattr(previous_ensemble, "weighted_subnetworks", ())
        }
        is_new = np.array([id(each.subnetwork) not in earlier for each in members])
        start = np.zeros((len(stacks), len(members)))
        for place in np.flatnonzero(~is_new):
            kept = tf.nest.flatten(earlier[id(members[place].subnetwork)].weight)
            start[:, place] = [np.mean(weight.numpy()) for weight in kept]
        if not (is_warm := (start >= 0).all() and np.allclose(start.sum(axis=1), 1)):
            start[:] = 1 / len(members)

        def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
            weights = flat.reshape(start.shape)
            mixed = [tf.constant(stack @ own) for stack, own in zip(stacks, weights, strict=True)]
            with tf.GradientTape() as tape:
                tape.watch(mixed)
                value = loss(tf.nest.pack_sequence_as(logits[0], mixed))
            slopes = zip(tape.gradient(value, mixed), stacks, strict=True)
            gradient = np.array([np.tensordot(slope, stack, 2) for slope, stack in slopes])
            # Along the simplex only differences count, and labels far from 0 would drown them.
            gradient += rates - (gradient + rates).mean(axis=1, keepdims=True)
            return float(value) + (weights @ rates).sum(), gradient.ravel()

        first = objective(start)[0]
        unit, sums = abs(first) or 1.0, np.kron(np.eye(len(stacks)), np.ones(len(members)))
        found = optimize.minimize(
            lambda flat: tuple(part / unit for part in objective(flat)),
            start.ravel(),
            method="SLSQP",
            jac=True,
            bounds=optimize.Bounds(0, 1),
            constraints=optimize.LinearConstraint(sums, 1, 1),
            options={"ftol": 1e-8, "maxiter": 50},
        ).x.reshape(start.shape)
        found[found < min(_SMALLEST_WEIGHT, 0.5 / len(members))] = 0
        found /= found.sum(axis=1, keepdims=True)
        if not objective(found)[0] < first or (is_warm and not found[:, is_new].any()):
            found = start
        for member, values in zip(members, found.T, strict=True):
            for variable, value in zip(tf.nest.flatten(member.weight), values, strict=True):
                variable.assign(value)
