"""The effect of every single substitution."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from tf_energy.rbm.compiler import block_rows, map_rows
from tf_energy.rbm.likelihood import checked_states
from tf_energy.rbm.model import RBM
from tf_energy.rbm.sequences.alignment import Alignment
from tf_energy.rbm.sequences.family import check_family_model


def mutation_scores(model: RBM, sequences: Any) -> np.ndarray:
    """Returns `log p(mutant) - log p(sequence)` for every site and letter, `(*batch, L, q)`.

    This is exact, since `log Z` cancels. A sequence's own letters score 0, and a mutant that the
    model finds less likely scores below that.

    Args:
        model: A model with a Potts visible layer of shape `(L, q)`.
        sequences: An alignment, or one-hot states `(*batch, L, q)`.
    """
    is_alignment = isinstance(sequences, Alignment)
    check_family_model(model, "mutation_scores", sequences if is_alignment else None)
    v = sequences.one_hot(np.uint8) if is_alignment else sequences
    v, layer = checked_states(model, v, "mutation_scores"), model.visible
    block = block_rows(layer.size * model.hidden.size, minimum=1)
    return np.asarray(map_rows(_scores, model.plain(), v, layer.shape, block=block))


def _scores(model: RBM, v: tf.Tensor) -> tf.Tensor:
    """A substitution swaps one row of the weights in the hidden inputs, so no product is redone."""
    inputs, theta = model.inputs_h_from_v(v)[:, None, None], model.visible.theta
    present = tf.einsum("nla,la...->nl...", v, model.w)[:, :, None]
    gain = model.hidden.cgf_above(inputs + (model.w - present), model.hidden, inputs)
    return (gain + theta - tf.reduce_sum(v * theta, -1, keepdims=True)) * (1 - v)
