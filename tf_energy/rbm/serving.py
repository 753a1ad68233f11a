"""What an exported model offers."""

from __future__ import annotations

import dataclasses
import math

import numpy as np
import tensorflow as tf

from tf_energy._checks import check_integer, check_number
from tf_energy.rbm import sampling
from tf_energy.rbm.energy import Energy
from tf_energy.rbm.streams import Streams
from tf_energy.serving import ServingSpec, Signature
from tf_energy.serving.spec import Tensors


def for_serving(
    model: Energy, log_partition: tf.Tensor | float | None = None, steps: int = 1
) -> ServedRBM:
    """Sets the options with which a model is exported to TensorFlow Serving.

    >>> from tf_energy import rbm
    >>> served = rbm.for_serving(rbm.BinaryRBM(6, 2), log_partition=5.545, steps=100)
    >>> served.serving_spec().inputs["visible"].shape.as_list()
    [None, 6]

    Args:
        model: The model.
        log_partition: Its `log Z`, exact or estimated. With it, `log_probability` is an output.
        steps: The Gibbs sweeps that the `sample` signature runs.

    Returns:
        What `tf_energy.export` takes in place of the model.
    """
    if log_partition is not None:
        scalar = np.asarray(log_partition)[()] if tf.is_tensor(log_partition) else log_partition
        log_partition = check_number("log_partition", "for_serving", scalar)
    return ServedRBM(model, log_partition, check_integer("steps", "for_serving", steps))


@dataclasses.dataclass(frozen=True)
class ServedRBM:
    """A model and its export options."""

    model: Energy
    log_partition: float | None
    steps: int

    def serving_spec(self) -> ServingSpec:
        """Returns the signatures `serving_default`, `regress` and `sample`."""
        layer = self.model.visible
        inputs = {"visible": tf.TensorSpec((None, *layer.shape), layer.dtype)}
        example = {"visible": layer.sample_from_inputs(tf.zeros((3, *layer.shape)), seed=0)}
        seeded = Signature(
            {**inputs, "seed": tf.TensorSpec([None], tf.int64)},
            self._sample,
            {**example, "seed": [0, 1, 2]},
        )
        score = "free_energy" if self.log_partition is None else "log_probability"
        return ServingSpec(
            inputs,
            self._predict,
            self.model.leaves(),
            example,
            check=self.model.check_parameters,
            missing={"visible": None},
            regress=lambda outputs: outputs[score],
            signatures={"sample": seeded},
        )

    def _predict(self, request: Tensors) -> Tensors:
        model, v = self.model, request["visible"]
        inputs = model.inputs_h_from_v(v)
        hidden_mean = model.hidden.mean_from_inputs(inputs)
        outputs = {
            "free_energy": model.free_energy_from_inputs(v, inputs),
            "hidden_mean": hidden_mean,
            "reconstruction": model.visible.mean_from_inputs(model.inputs_v_from_h(hidden_mean)),
        }
        if self.log_partition is not None:
            log_probability = -outputs["free_energy"] - self.log_partition
            possible = model.visible.contains(v)
            outputs["log_probability"] = tf.where(possible, log_probability, -math.inf)
        return outputs

    def _sample(self, request: Tensors) -> Tensors:
        # A seed for each row, so that an answer does not depend on what the server batches it with.
        streams = Streams(tf.cast(request["seed"], tf.uint64)).fold(0)
        v = sampling.gibbs(self.model, request["visible"], self.steps, streams)
        v = tf.ensure_shape(v, request["visible"].shape)
        return {
            "visible": v,
            "hidden": sampling.draw_hidden(self.model, v, streams.fold(self.steps)),
        }
