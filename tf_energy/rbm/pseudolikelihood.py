"""The probability of each visible site given all the others."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from tf_energy._checks import invalid
from tf_energy.rbm import arrays
from tf_energy.rbm.compiler import block_rows, map_rows
from tf_energy.rbm.layers import Discrete, Potts
from tf_energy.rbm.likelihood import checked_states
from tf_energy.rbm.streams import Seed, Streams

if TYPE_CHECKING:
    from tf_energy.rbm.model import RBM


def log_pseudolikelihood(model: RBM, v: Any, exact: bool, seed: Seed) -> tf.Tensor:
    """See `RBM.log_pseudolikelihood`."""
    v, layer = _checked(model, v), model.visible
    if not exact:
        streams, block = Streams.from_seed(seed), _rows_for_one_site(model)
        return map_rows(at_random_sites, model, v, layer.shape, streams=streams, block=block)
    block = block_rows(2 * layer.size * model.hidden.size, minimum=1)
    return map_rows(_at_all_sites, model.plain(), v, layer.shape, block=block)


def log_pseudolikelihood_sites(model: RBM, v: Any, sites: Any) -> tf.Tensor:
    """See `RBM.log_pseudolikelihood_sites`."""
    v, sites, layer = _checked(model, v), tf.convert_to_tensor(sites), model.visible
    owner, count, batch = "log_pseudolikelihood_sites", _count(layer), layer.batch_shape(v)
    if not sites.dtype.is_integer or not sites.shape.is_compatible_with(batch):
        raise invalid("sites", owner, f"integers of shape {batch}", sites)
    sites = tf.cast(sites, tf.int64)
    arrays.require("sites", owner, f"in [0, {count})", sites, (sites >= 0) & (sites < count))
    # The site travels as one more column of its row, and so through the same blocks.
    column = tf.reshape(tf.cast(sites, model.dtype), (-1, 1))
    rows = tf.concat([arrays.to_matrix(arrays.as_float(v, model.dtype), layer.shape), column], 1)
    return tf.reshape(map_rows(_at_last_column, model, rows, (layer.size + 1,)), tf.shape(sites))


def _at_last_column(model: RBM, rows: tf.Tensor) -> tf.Tensor:
    v = tf.reshape(rows[:, :-1], (-1, *model.visible.shape))
    return _at_sites(model.plain(), v, tf.cast(rows[:, -1:], tf.int32))[:, 0]


def at_random_sites(model: RBM, v: tf.Tensor, streams: Streams) -> tf.Tensor:
    """Kernel: the log conditional probability of one random site in each row."""
    sites = tf.cast(streams.uniform((1,), tf.float64) * _count(model.visible), tf.int32)
    return _at_sites(model.plain(), v, sites)[:, 0]


def _at_all_sites(model: RBM, v: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(_at_sites(model, v, None), 1)


def _at_sites(model: Any, v: tf.Tensor, sites: tf.Tensor | None) -> tf.Tensor:
    """Log conditionals `(rows, k)` in a plain model, at `sites` `(rows, k)` or at every site."""
    layer, hidden, count = model.visible, model.hidden, _count(model.visible)
    potts = isinstance(layer, Potts)
    every_color = np.arange(layer.colors).reshape(-1, *[1] * len(layer.site_shape))
    energies = layer.energies(
        layer.encode(tf.broadcast_to(every_color, (layer.colors, *layer.site_shape)))
    )
    energies = tf.transpose(tf.reduce_sum(tf.reshape(energies, (layer.colors, count, -1)), 2))
    w = tf.reshape(model.w, (count, -1, *hidden.shape))
    codes = tf.reshape(layer.decode(v), (-1, count))
    if sites is None:
        sites, energies, w = tf.range(count), energies[None], w[None]
    else:
        energies, w = tf.gather(energies, sites), tf.gather(w, sites)
        codes = tf.gather(codes, sites, batch_dims=1)
    own = tf.one_hot(codes, layer.colors, dtype=model.dtype)
    inputs = model.inputs_h_from_v(v)[:, None, None]
    spread = (..., *[None] * len(hidden.shape))

    def gain(change: tf.Tensor) -> tf.Tensor:
        return hidden.cgf_above(inputs + change, hidden, inputs)

    if potts:
        rows = tf.reshape(model.w, (-1, *hidden.shape))
        present = tf.gather(rows, tf.cast(sites, tf.int32) * layer.colors + codes)
        logits = gain(w - present[:, :, None]) - energies
        return tf.reduce_sum(own * tf.nn.log_softmax(logits), -1)
    # Only the other values cost anything: one of them, for binary units and spins.
    others = (codes[..., None] + tf.range(1, layer.colors)) % layer.colors
    change = layer.encode(others) - layer.encode(codes)[..., None]
    choice = tf.one_hot(others, layer.colors, dtype=model.dtype) - own[:, :, None]
    odds = gain(change[spread] * w) - tf.reduce_sum(choice * energies[:, :, None], -1)
    return -tf.nn.softplus(tf.reduce_logsumexp(odds, -1))


def _rows_for_one_site(model: Any) -> int:
    return block_rows(model.visible.size + model.visible.colors * model.hidden.size)


def _count(layer: Any) -> int:
    return math.prod(layer.site_shape)


def _checked(model: RBM, v: Any) -> Any:
    if not isinstance(model.visible, Discrete):
        raise invalid("model", "log_pseudolikelihood", "one with a discrete visible layer", model)
    return checked_states(model, v, "log_pseudolikelihood")
