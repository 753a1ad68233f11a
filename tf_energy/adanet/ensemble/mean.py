"""The plain average of the members' logits."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import ClassVar

import keras
import tensorflow as tf

from tf_energy._checks import invalid
from tf_energy.adanet.ensemble.interfaces import Ensemble, Ensembler, all_members, by_head, of_head
from tf_energy.adanet.subnetwork import Subnetwork
from tf_energy.estimator import Summary, TrainOpSpec
from tf_energy.estimator.inputs import Symbolic, Variable


@dataclasses.dataclass(frozen=True, eq=False)
class MeanEnsemble(Ensemble):
    """An ensemble whose logits are the mean of its members'.

    Attributes:
        logits: The mean, or a dict of means by head name.
        subnetworks: The members, oldest first.
        predictions: `mean_last_layer`, or `mean_last_layer_<head>` for each head, if asked for.
    """

    MEAN_LAST_LAYER: ClassVar[str] = "mean_last_layer"

    logits: Symbolic
    subnetworks: Sequence[Subnetwork] = ()
    predictions: Mapping[str, keras.KerasTensor] | None = None


class MeanEnsembler(Ensembler):
    """Averages the logits of the kept and the new members. Nothing trains.

    Args:
        name: By default `"mean"`.
        add_mean_last_layer_predictions: Whether to predict and export the mean of the members'
            last layers too, which must then have one shape.

    >>> logits = [keras.layers.Dense(1)(keras.Input((3,))) for _ in range(2)]
    >>> members = [Subnetwork(each, each, complexity=4.0) for each in logits]
    >>> MeanEnsembler().build_ensemble(members).logits.shape
    (None, 1)
    """

    def __init__(
        self, name: str | None = None, add_mean_last_layer_predictions: bool = False
    ) -> None:
        self.name = name or "mean"
        self.add_mean_last_layer_predictions = add_mean_last_layer_predictions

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
    ) -> MeanEnsemble:
        """Returns the mean ensemble. See `Ensembler.build_ensemble`."""
        members, heads = all_members(subnetworks, previous_ensemble_subnetworks, "MeanEnsembler")
        logits = by_head({head: _mean("logits", members, head) for head in heads})
        predictions = None
        if self.add_mean_last_layer_predictions:
            key = MeanEnsemble.MEAN_LAST_LAYER
            predictions = {
                key if head is None else f"{key}_{head}": _mean("last_layer", members, head)
                for head in heads
            }
        return MeanEnsemble(logits, members, predictions)

    def build_train_op(
        self,
        ensemble: Ensemble,
        loss: object = None,
        var_list: Sequence[Variable] = (),
        labels: object = None,
        iteration_step: tf.Variable | None = None,
        summary: Summary | None = None,
        previous_ensemble: Ensemble | None = None,
    ) -> TrainOpSpec:
        """Returns a spec that does nothing."""
        return TrainOpSpec(None)


def _mean(field: str, members: Sequence[Subnetwork], head: str | None) -> keras.KerasTensor:
    tensors = [of_head(getattr(member, field), head) for member in members]
    shapes = [tuple(tensor.shape) for tensor in tensors]
    if len({shape[1:] for shape in shapes}) > 1:
        raise invalid(field, "MeanEnsembler's subnetworks", "all of one shape", shapes)
    dtype = keras.backend.standardize_dtype(tensors[0].dtype)
    return keras.layers.Average(dtype=dtype if "float" in dtype else None)(tensors)
