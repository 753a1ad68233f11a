"""The exact partition function."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from tf_energy._checks import check_integer
from tf_energy._progress import progress_bar
from tf_energy.rbm import arrays
from tf_energy.rbm.compiler import block_rows, run
from tf_energy.rbm.layers import Discrete, Gaussian, Layer

if TYPE_CHECKING:
    from tf_energy.rbm.model import RBM

MAX_STATES = 2**26


def exact_terms(model: RBM) -> float:
    """Returns how many terms the exact `log Z` sums: 1 in closed form, infinity if it cannot."""
    if isinstance(model.visible, Gaussian) and isinstance(model.hidden, Gaussian):
        return 1
    return min(_num_states(model.visible), _num_states(model.hidden))


@tf.autograph.experimental.do_not_convert
def log_partition(model: RBM, max_states: int) -> tf.Tensor:
    """See `RBM.log_partition`."""
    max_states, terms = check_integer("max_states", "log_partition", max_states), exact_terms(model)
    if terms == math.inf:
        raise ValueError(
            f"The exact log Z needs a discrete layer or two Gaussian ones; got {model!r}. "
            "Estimate it with rbm.aise and rbm.raise_."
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
    return _enumerate(
        model if _num_states(model.visible) == terms else model.mirrored(), int(terms)
    )


def checked_states(model: RBM, v: Any, owner: str) -> Any:
    """Returns `v` as an array or tensor, if it holds visible states."""
    layer = model.visible
    v = layer.check_shape(v, "v")
    if tf.executing_eagerly():
        rows, block = np.reshape(v, (-1, *layer.shape)), block_rows(layer.size)
        for first in range(0, len(rows), block):
            layer.check_domain(
                arrays.as_float(rows[first : first + block], layer.dtype), "v", owner
            )
    return v


def _num_states(layer: Layer) -> float:
    return layer.num_states if isinstance(layer, Discrete) else math.inf


def _enumerate(model: RBM, count: int) -> tf.Tensor:
    block = min(count, block_rows(model.visible.size + model.hidden.size))
    with progress_bar("log Z", count, tf.executing_eagerly(), "state") as bar:

        def partial_sum(first: tf.Tensor) -> tf.Tensor:
            bar.update(min(block, count - bar.n))
            return run(_log_weight_of_block, model, first, block=block, count=count)

        firsts = tf.range(0, count, block, dtype=tf.int64)
        sums = tf.map_fn(partial_sum, firsts, fn_output_signature=tf.float64)
    return tf.cast(tf.reduce_logsumexp(sums), model.dtype)


def _log_weight_of_block(model: Any, first: tf.Tensor, block: int, count: int) -> tf.Tensor:
    numbers = first + tf.range(block, dtype=tf.int64)
    weights = -tf.cast(model.free_energy(model.visible.numbered_states(numbers)), tf.float64)
    return tf.reduce_logsumexp(tf.where(numbers < count, weights, -math.inf))


def _gaussian_integral(model: Any) -> tf.Tensor:
    """Integrates out the larger layer, which leaves a Gaussian over the smaller one."""
    model = model if model.visible.size >= model.hidden.size else model.mirrored()
    wide = model.map(lambda leaf: tf.cast(leaf, tf.float64))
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
