"""What an ensemble is, and what an ensembler must do."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_energy._checks import invalid
from tf_energy._runtime.compiler import Nested
from tf_energy.adanet.subnetwork import RequiredName, Subnetwork
from tf_energy.estimator import Loss, Summary, TrainOpSpec
from tf_energy.estimator.inputs import Symbolic
from tf_energy.estimator.train_ops import TrainOp


class Ensemble:
    """An ensemble of subnetworks. Subclasses give these as attributes or properties.

    Attributes:
        logits: Symbolic `(batch, logits_dimension)` logits, or a dict of them by head name.
        subnetworks: The members, oldest first.
        predictions: Further symbolic `(batch, ...)` predictions, to predict and export by name.

    An ensemble may also have a `complexity_regularization`, a scalar or a function that returns
    one. It is added to the loss, once, in training and in selection.
    """

    logits: Symbolic
    subnetworks: Sequence[Subnetwork]
    predictions: Mapping[str, keras.KerasTensor] | None = None


class Ensembler(abc.ABC):
    """Combines subnetworks, and says how the combination trains.

    One with a method `fit_ensemble`, as `ConvexEnsembler` has, sets its weights when an iteration
    ends, from the members' logits on the rows that choose the winner.

    Attributes:
        name: Unique among an estimator's ensemblers. An attribute or a property.
    """

    name: str = RequiredName()  # type: ignore[assignment]

    @abc.abstractmethod
    def build_ensemble(
        self,
        subnetworks: Sequence[Subnetwork],
        previous_ensemble_subnetworks: Sequence[Subnetwork] | None,
        features: Symbolic,
        labels: None,
        logits_dimension: int | Mapping[str, int],
        training: None,
        iteration_step: tf.Variable,
        summary: Summary,
        previous_ensemble: Ensemble | None,
        previous_iteration_checkpoint: tf.train.Checkpoint | None,
    ) -> Ensemble:
        """Applies Keras layers or operations to the subnetworks' symbolic tensors.

        Args:
            subnetworks: The new members; at least one.
            previous_ensemble_subnetworks: The members of `previous_ensemble` to keep.
            features: Symbolic tensors, structured as the input's features.
            labels: `None`: one graph serves training and prediction.
            logits_dimension: The width of the logits, or a dict of widths for a `MultiHead`.
            training: `None`. Layers such as `Dropout` learn the mode when they run.
            iteration_step: The steps taken in this iteration.
            summary: Collects this ensemble's TensorBoard summaries.
            previous_ensemble: The best ensemble so far, with its trained variables.
            previous_iteration_checkpoint: Holds that ensemble's own variables, as `variables`.

        Returns:
            The ensemble, as symbolic tensors.
        """

    @abc.abstractmethod
    def build_train_op(
        self,
        ensemble: Any,
        loss: Loss,
        var_list: list[keras.Variable],
        labels: Callable[[], Nested[tf.Tensor]],
        iteration_step: tf.Variable,
        summary: Summary,
        previous_ensemble: Ensemble | None,
    ) -> TrainOp | TrainOpSpec:
        """Says how the ensemble's own variables train.

        Args:
            ensemble: What `build_ensemble` returned.
            loss: Called inside the step, the head's loss plus the ensemble's penalty.
            var_list: The ensemble's own trainable variables, without those of its members.
            labels: Called inside the step, the batch's labels.
            iteration_step: The steps taken in this iteration.
            summary: Collects this ensemble's TensorBoard summaries.
            previous_ensemble: The best ensemble so far.

        Returns:
            A Keras optimizer, a function that takes one step, `None`, or a `TrainOpSpec` of one.
        """


def all_members(
    new: Iterable[Subnetwork], kept: Iterable[Subnetwork] | None, owner: str
) -> tuple[list[Subnetwork], list[str | None]]:
    """Returns the members, oldest first, and their sorted head names: `[None]` for one head."""
    if not (new := list(new)):
        raise invalid("subnetworks", owner, "at least one subnetwork", new)
    members = [*(kept or ()), *new]
    heads: list[Any] = [
        sorted(m.logits) if isinstance(m.logits, Mapping) else [None] for m in members
    ]
    if any(own != heads[0] for own in heads):
        raise invalid("subnetworks", owner, "alike in the keys of their logits", heads)
    return members, heads[0]


def of_head(value: Any, head: str | None) -> Any:
    """Returns one head's part of a dict, or `value` itself where there is a single head."""
    return value if head is None else value[head]


def by_head(parts: Mapping[str | None, Any]) -> Any:
    """Undoes `of_head`."""
    return parts[None] if None in parts else dict(parts)
