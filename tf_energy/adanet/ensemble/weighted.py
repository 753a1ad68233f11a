"""Weighted ensembles under a complexity penalty, whose weights are trained or solved for."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import cast

import keras
import numpy as np
import tensorflow as tf
from scipy import optimize

from tf_energy._checks import check_number, invalid
from tf_energy._runtime.compiler import Nested
from tf_energy._runtime.distribution import end_to_end
from tf_energy.adanet.ensemble.ensemblers import Ensembler, all_members, by_head, of_head
from tf_energy.adanet.ensemble.mixture import Mixture, MixtureTerms, MixtureWeightType
from tf_energy.adanet.subnetwork import Ensemble, Subnetwork, as_rows, penalty_of
from tf_energy.estimator import Loss, Summary, TrainOpSpec, minimize
from tf_energy.estimator.inputs import Logits, Symbolic, Variable
from tf_energy.estimator.train_ops import OptimizerLike, new_optimizer

_OWNER = "ComplexityRegularizedEnsembler"
# A smaller weight is not worth running its member.
_SMALLEST_WEIGHT = 0.01


@dataclasses.dataclass(frozen=True, eq=False)
class WeightedSubnetwork:
    """A member with its mixture weight.

    Attributes:
        name: Its builder's name.
        iteration_number: The iteration that built it.
        weight: The variable, or a dict of them by head name.
        logits: Its weighted `(batch, logits_dimension)` term of the ensemble's logits, or a dict.
        subnetwork: The member.
    """

    name: str = ""
    iteration_number: int = 0
    weight: Nested[keras.Variable] = None
    logits: Symbolic = None
    subnetwork: Subnetwork | None = None


class ComplexityRegularized(Ensemble):
    """The ensemble `F(x) = b + sum_j w_j h_j(x)`.

    Args:
        weighted_subnetworks: The members with their weights, oldest first.
        bias: The `(logits_dimension,)` variable `b`, or a dict of them by head name.
        logits: `F(x)`, or a dict by head name.
        subnetworks: The members; by default those of `weighted_subnetworks`.
        complexity_regularization: The penalty, or a function that computes it from the weights.
    """

    def __init__(
        self,
        weighted_subnetworks: Sequence[WeightedSubnetwork],
        bias: Nested[keras.Variable],
        logits: Symbolic,
        subnetworks: Sequence[Subnetwork] | None = None,
        complexity_regularization: tf.Tensor | float | Callable[[], tf.Tensor] | None = None,
    ) -> None:
        self.weighted_subnetworks = list(weighted_subnetworks)
        self.bias, self.logits = bias, logits
        members = (w.subnetwork for w in self.weighted_subnetworks if w.subnetwork is not None)
        self.subnetworks = list(subnetworks or members)
        self._penalty = complexity_regularization

    @property
    def complexity_regularization(self) -> tf.Tensor:
        """The scalar `sum_j (lambda r_j + beta) |w_j|`, at the weights as they are now."""
        return self._penalty() if callable(self._penalty) else self._penalty


class ComplexityRegularizedEnsembler(Ensembler):
    """Learns mixture weights by equation 4 of Cortes et al. (2017).

    It minimizes `mean loss(F(x), y) + sum_j (adanet_lambda * r_j + adanet_beta) * |w_j|`, where
    `r_j` is a member's complexity and `|w_j|` the sum of its weight's absolute values.

    Args:
        optimizer: A Keras optimizer, its name, or a function that makes one. Each candidate gets
            its own. Without one the weights stay where they start.
        mixture_weight_type: `"scalar"`, `"vector"` or `"matrix"`.
        mixture_weight_initializer: By default `1 / members`, or 0 for matrices.
        warm_start_mixture_weights: Whether kept members start at their weights in the previous
            ensemble. So does the bias, unless a member was pruned.
        model_dir: Unused: the previous weights are in memory.
        adanet_lambda: The penalty on weight times complexity.
        adanet_beta: The penalty on weight alone.
        use_bias: Whether the bias trains.
        name: By default `"complexity_regularized"`.
        non_negative: Whether weights stay at or above 0, so that the ensemble is monotone in any
            feature in which all its members are.

    >>> logits = [keras.layers.Dense(1)(keras.Input((3,))) for _ in range(2)]
    >>> members = [Subnetwork(each, each, complexity=4.0) for each in logits]
    >>> ensemble = ComplexityRegularizedEnsembler("adam", adanet_lambda=0.5).build_ensemble(members)
    >>> [float(member.weight) for member in ensemble.weighted_subnetworks]
    [0.5, 0.5]
    >>> float(ensemble.complexity_regularization)
    2.0
    """

    def __init__(
        self,
        optimizer: OptimizerLike | None = None,
        mixture_weight_type: str = MixtureWeightType.SCALAR,
        mixture_weight_initializer: keras.Initializer | str | None = None,
        warm_start_mixture_weights: bool = False,
        model_dir: object = None,
        adanet_lambda: float = 0.0,
        adanet_beta: float = 0.0,
        use_bias: bool = False,
        name: str | None = None,
        *,
        non_negative: bool = False,
    ) -> None:
        if optimizer is not None and not callable(optimizer):
            new_optimizer(optimizer, _OWNER)  # Refuses a bad one now.
        self.optimizer = optimizer
        self.mixture_weight_type = MixtureWeightType.parse(mixture_weight_type, _OWNER)
        self.mixture_weight_initializer = mixture_weight_initializer
        self.warm_start_mixture_weights = warm_start_mixture_weights
        self.adanet_lambda = check_number("adanet_lambda", _OWNER, adanet_lambda, 0)
        self.adanet_beta = check_number("adanet_beta", _OWNER, adanet_beta, 0)
        self.use_bias, self.non_negative = use_bias, non_negative
        self.name = name or "complexity_regularized"

    def build_ensemble(
        self,
        subnetworks: Sequence[Subnetwork],
        previous_ensemble_subnetworks: Sequence[Subnetwork] | None = None,
        features: Symbolic | None = None,
        labels: object = None,
        logits_dimension: int | Mapping[str, int] | None = None,
        training: None = None,
        iteration_step: tf.Variable | None = None,
        summary: Summary | None = None,
        previous_ensemble: Ensemble | None = None,
        previous_iteration_checkpoint: tf.train.Checkpoint | None = None,
    ) -> ComplexityRegularized:
        """Returns the ensemble, with one `Mixture` layer a head. See `Ensembler.build_ensemble`."""
        members, heads = all_members(subnetworks, previous_ensemble_subnetworks, _OWNER)
        mixtures, logits, terms = {}, {}, {}
        for head in heads:
            mixtures[head], inputs = self._mixture(members, head)
            if self.warm_start_mixture_weights:
                _warm_start(mixtures[head], members, previous_ensemble, head)
            if self.non_negative:
                for weight in mixtures[head].mixture_weights:
                    weight.assign(keras.ops.relu(weight))
            logits[head] = mixtures[head](inputs)
            terms[head] = MixtureTerms(mixtures[head])(inputs)
        weighted = [
            WeightedSubnetwork(
                member.name,
                member.iteration_number,
                by_head({head: mixtures[head].mixture_weights[index] for head in heads}),
                by_head({head: terms[head][index] for head in heads}),
                member,
            )
            for index, member in enumerate(members)
        ]
        bias = by_head({head: mixtures[head].bias for head in heads})
        penalty = self._penalty(members, weighted)
        if summary is not None:
            summary.scalar("complexity_regularization", penalty)
            for each in weighted:
                norm = functools.partial(_l1_norm, each.weight)
                summary.scalar(
                    f"t{each.iteration_number}_{each.name}", norm, "mixture_weight_norms"
                )
        return ComplexityRegularized(weighted, bias, by_head(logits), members, penalty)

    def build_train_op(
        self,
        ensemble: Ensemble,
        loss: Callable[[], tf.Tensor] | None = None,
        var_list: Sequence[Variable] = (),
        labels: object = None,
        iteration_step: tf.Variable | None = None,
        summary: Summary | None = None,
        previous_ensemble: Ensemble | None = None,
    ) -> TrainOpSpec:
        """Returns the step that lowers equation 4.

        The search's `Loss` already includes the penalty. Any other function given as `loss` is
        taken for the head's loss, and the penalty is added to it.
        """
        if self.optimizer is None:
            return TrainOpSpec(None)
        if not callable(loss):
            raise invalid("loss", _OWNER, "a function that computes the loss", loss)
        objective = loss if isinstance(loss, Loss) else lambda: loss() + penalty_of(ensemble)
        return TrainOpSpec(minimize(self.optimizer, objective, var_list))

    def _mixture(
        self, members: Sequence[Subnetwork], head: str | None
    ) -> tuple[Mixture, list[keras.KerasTensor]]:
        """One head's layer with its first weights, and the tensors that it mixes."""
        logits = [as_rows(of_head(member.logits, head)) for member in members]
        if len(widths := {tensor.shape[-1] for tensor in logits}) > 1:
            raise invalid("logits", f"{_OWNER}'s subnetworks", "of one width", sorted(widths))
        inputs = logits
        if self.mixture_weight_type == MixtureWeightType.MATRIX:
            inputs = [as_rows(of_head(member.last_layer, head)) for member in members]
            for last_layer, own in zip(inputs, logits, strict=True):
                if len(last_layer.shape) != len(own.shape) or last_layer.shape[-1] is None:
                    allowed = f"of rank {len(own.shape)} and known width, for MATRIX weights"
                    raise invalid("last_layer", "a subnetwork", allowed, tuple(last_layer.shape))
        dtype = "float64" if logits[0].dtype == "float64" else "float32"
        mixture = Mixture(
            widths.pop(), self.mixture_weight_type, self.use_bias, self.non_negative, dtype=dtype
        )
        mixture.build([tuple(tensor.shape) for tensor in inputs])
        if self.mixture_weight_initializer is not None:
            for weight in mixture.mixture_weights:
                initializer = keras.initializers.get(self.mixture_weight_initializer)
                weight.assign(initializer(tuple(weight.shape), dtype=dtype))
        return mixture, inputs

    def _penalty(
        self, members: Sequence[Subnetwork], weighted: Sequence[WeightedSubnetwork]
    ) -> Callable[[], tf.Tensor]:
        weights = [tf.nest.flatten(each.weight) for each in weighted]
        sizes = [sum(math.prod(weight.shape) for weight in own) for own in weights]
        dtype, owners = weights[0][0].dtype, np.repeat(np.arange(len(members)), sizes)

        def penalty() -> tf.Tensor:
            if not self.adanet_lambda and not self.adanet_beta:
                return tf.zeros([], dtype)
            # One sum over all members keeps the graph of a large ensemble small.
            complexities = end_to_end([tf.cast(member.complexity, dtype) for member in members])
            rates = tf.gather(self.adanet_lambda * complexities + self.adanet_beta, owners)
            flat = end_to_end(tf.nest.map_structure(tf.convert_to_tensor, weights))
            return tf.reduce_sum(rates * tf.abs(flat), 0)

        return penalty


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
        earlier = _weights_of(previous_ensemble)
        is_new = np.array([id(each.subnetwork) not in earlier for each in members])
        start = np.zeros((len(stacks), len(members)))
        for place in np.flatnonzero(~is_new):
            kept = tf.nest.flatten(earlier[id(members[place].subnetwork)])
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


def _weights_of(ensemble: Ensemble | None) -> dict[int, Nested[keras.Variable]]:
    """Returns an ensemble's mixture weights, if it has any, by the `id` of their subnetworks."""
    members = getattr(ensemble, "weighted_subnetworks", ())
    return {id(member.subnetwork): member.weight for member in members}


def _l1_norm(weight: Nested[keras.Variable]) -> tf.Tensor:
    return tf.add_n([tf.reduce_sum(tf.abs(own)) for own in tf.nest.flatten(weight)])


def _warm_start(
    mixture: Mixture, members: Sequence[Subnetwork], previous: Ensemble | None, head: str | None
) -> None:
    """Copies what the previous ensemble learned. One from another ensembler may have nothing."""
    learned = {key: of_head(weight, head) for key, weight in _weights_of(previous).items()}
    for member, weight in zip(members, mixture.mixture_weights, strict=True):
        if id(member) in learned and tuple(learned[id(member)].shape) == tuple(weight.shape):
            weight.assign(learned[id(member)])
    if learned and set(learned) <= set(map(id, members)):
        mixture.bias.assign(of_head(cast(ComplexityRegularized, previous).bias, head))
