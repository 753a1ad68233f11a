"""The exact partition function, and the probability of each site given all the others."""

from __future__ import annotations

import math

import numpy as np
import tensorflow as tf

from tf_energy._checks import check_integer, invalid
from tf_energy._progress import progress_bar
from tf_energy.rbm import arrays
from tf_energy.rbm.arrays import block_rows
from tf_energy.rbm.energy import Array, Energy, States, map_rows
from tf_energy.rbm.layers import Discrete, Gaussian, Layer, Potts
from tf_energy.rbm.streams import Seed, Streams
from tf_energy.rbm.views import run

MAX_STATES = 2**26


def exact_terms(model: Energy) -> float:
    """Returns how many terms the exact `log Z` sums: 1 in closed form, infinity if it cannot."""
    if isinstance(model.visible, Gaussian) and isinstance(model.hidden, Gaussian):
        return 1
    return min(_num_states(model.visible), _num_states(model.hidden))


@tf.autograph.experimental.do_not_convert
def log_partition(model: Energy, max_states: int) -> tf.Tensor:
    """See `RBM.log_partition`."""
    max_states, terms = check_integer("max_states", "log_partition", max_states), exact_terms(model)
    if terms == math.inf:
        raise ValueError(
            f"The exact log Z needs a discrete layer or two Gaussian ones; got {model!r}. "
            "Estimate it with rbm.evidence, or with rbm.aise and rbm.raise_."
        )
    if terms > max_states:
        raise ValueError(
            f"The exact log Z of {model!r} is a sum over 2^{math.log2(terms):.4g} states, past "
            f"`max_states` = 2^{math.log2(max_states):.4g}. Estimate it with rbm.aise and "
            "rbm.raise_, or raise `max_states`."
        )
    model = model.snapshot()
    if isinstance(model.visible, Gaussian) and isinstance(model.hidden, Gaussian):
        return _gaussian_integral(model.plain()) - model.delta_energy()
    fewer = model if _num_states(model.visible) == terms else model.mirrored()
    return _enumerate(fewer, int(terms))


def checked_states(model: Energy, v: States, owner: str) -> Array:
    """Returns `v` as an array or tensor, if it holds visible states."""
    layer = model.visible
    v = layer.check_shape(v, "v")
    if tf.executing_eagerly():
        rows, block = np.reshape(v, (-1, *layer.shape)), block_rows(layer.size)
        for first in range(0, len(rows), block):
            part = arrays.as_float(rows[first : first + block], layer.dtype)
            layer.check_domain(part, "v", owner)
    return v


def _num_states(layer: Layer) -> float:
    return layer.num_states if isinstance(layer, Discrete) else math.inf


def _enumerate(model: Energy, count: int) -> tf.Tensor:
    block = min(count, block_rows(model.visible.size + model.hidden.size))
    with progress_bar("log Z", count, tf.executing_eagerly(), "state") as bar:

        def partial_sum(first: tf.Tensor) -> tf.Tensor:
            bar.update(min(block, count - bar.n))
            return run(_log_weight_of_block, model, first, block=block, count=count)

        firsts = tf.range(0, count, block, dtype=tf.int64)
        sums = tf.map_fn(partial_sum, firsts, fn_output_signature=tf.float64)
    return tf.cast(tf.reduce_logsumexp(sums), model.dtype)


def _log_weight_of_block(model: Energy, first: tf.Tensor, block: int, count: int) -> tf.Tensor:
    numbers = first + tf.range(block, dtype=tf.int64)
    weights = -tf.cast(model.free_energy(_discrete(model).numbered_states(numbers)), tf.float64)
    return tf.reduce_logsumexp(tf.where(numbers < count, weights, -math.inf))


def _gaussian_integral(model: Energy) -> tf.Tensor:
    """Integrates out the larger layer, which leaves a Gaussian over the smaller one."""
    model = model if model.visible.size >= model.hidden.size else model.mirrored()
    wide = model.astype(tf.float64)
    visible, hidden = wide.visible, wide.hidden
    width_v, width_h = (tf.reshape(layer.std_from_inputs(), (-1, 1)) for layer in (visible, hidden))
    couplings = width_v * tf.reshape(wide.w, (visible.size, hidden.size)) * tf.transpose(width_h)
    identity = tf.eye(hidden.size, dtype=tf.float64)
    precision = identity - tf.matmul(couplings, couplings, transpose_a=True)
    rounding = 4 * hidden.size * np.finfo(np.float64).eps
    converges = tf.linalg.eigvalsh(tf.stop_gradient(precision))[0] > rounding
    root = tf.linalg.cholesky(tf.where(converges, precision, identity))
    fields = hidden.theta + wide.inputs_h_from_v(visible.mean_from_inputs())
    whitened = tf.linalg.triangular_solve(root, width_h * tf.reshape(fields, (-1, 1)))
    spreads = math.sqrt(2 * math.pi) * width_h[:, 0] / tf.linalg.diag_part(root)
    log_z = visible.cgf() + tf.nn.l2_loss(whitened) + tf.reduce_sum(tf.math.log(spreads))
    return tf.cast(tf.where(converges, log_z, math.inf), model.dtype)


def log_pseudolikelihood(model: Energy, v: States, exact: bool, seed: Seed) -> tf.Tensor:
    """See `RBM.log_pseudolikelihood`."""
    layer, v = _discrete(model), checked_states(model, v, "log_pseudolikelihood")
    if not exact:
        streams = Streams.from_seed(seed)
        block = block_rows(layer.size + layer.colors * model.hidden.size)
        return map_rows(_at_random_sites, model, v, layer.shape, streams=streams, block=block)
    block = block_rows(2 * layer.size * model.hidden.size, minimum=1)
    return map_rows(_at_all_sites, model.plain(), v, layer.shape, block=block)


def log_pseudolikelihood_sites(model: Energy, v: States, sites: tf.Tensor) -> tf.Tensor:
    """See `RBM.log_pseudolikelihood_sites`."""
    owner, layer = "log_pseudolikelihood_sites", _discrete(model)
    v, sites = checked_states(model, v, owner), tf.convert_to_tensor(sites)
    count, batch = layer.num_sites, layer.batch_shape(v)
    if not sites.dtype.is_integer or not sites.shape.is_compatible_with(batch):
        raise invalid("sites", owner, f"integers of shape {batch}", sites)
    sites = tf.cast(sites, tf.int64)
    arrays.require("sites", owner, f"in [0, {count})", sites, (sites >= 0) & (sites < count))
    # The site travels as one more column of its row, and so through the same blocks.
    column = tf.reshape(tf.cast(sites, model.dtype), (-1, 1))
    rows = tf.concat([arrays.to_matrix(arrays.as_float(v, model.dtype), layer.shape), column], 1)
    return tf.reshape(map_rows(_at_last_column, model, rows, (layer.size + 1,)), tf.shape(sites))


def _at_last_column(model: Energy, rows: tf.Tensor) -> tf.Tensor:
    v = tf.reshape(rows[:, :-1], (-1, *model.visible.shape))
    return _at_sites(model.plain(), v, tf.cast(rows[:, -1:], tf.int32))[:, 0]


def _at_random_sites(model: Energy, v: tf.Tensor, streams: Streams) -> tf.Tensor:
    sites = tf.cast(streams.uniform((1,), tf.float64) * model.visible.num_sites, tf.int32)
    return _at_sites(model.plain(), v, sites)[:, 0]


def _at_all_sites(model: Energy, v: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(_at_sites(model, v, None), 1)


def _at_sites(model: Energy, v: tf.Tensor, sites: tf.Tensor | None) -> tf.Tensor:
    """Log conditionals `(rows, k)` in a plain model, at `sites` `(rows, k)` or at every site."""
    layer, hidden, count = _discrete(model), model.hidden, model.visible.num_sites
    every_color = np.arange(layer.colors).reshape(-1, *[1] * len(layer.site_shape))
    every_color = tf.broadcast_to(every_color, (layer.colors, *layer.site_shape))
    energies = layer.energies(layer.encode(every_color))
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

    if isinstance(layer, Potts):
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


def _discrete(model: Energy) -> Discrete:
    if not isinstance(model.visible, Discrete):
        raise invalid("model", "log_pseudolikelihood", "one with a discrete visible layer", model)
    return model.visible
