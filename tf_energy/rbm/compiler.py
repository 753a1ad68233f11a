"""Running functions of views under XLA: compiled once for a structure, in bounded memory."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_energy._runtime import cached, jit, map_blocks, padded_size, require_tensorflow
from tf_energy.rbm.arrays import Shape, as_float, batch_shape, from_rows
from tf_energy.rbm.module import Parametrized
from tf_energy.rbm.streams import Streams

BLOCK_ENTRIES = 2**22
"""How many numbers the largest array of one compiled call should hold."""


def run(function: Callable[..., Any], *arguments: Any, **static: Hashable) -> Any:
    """Returns `function(*arguments, **static)`, compiled unless a graph is being built already.

    Arguments are layers, models and tensors. Layers and models arrive as views.
    """
    return _run(function, arguments, static, differentiable=True)


def _run(
    function: Callable[..., Any], arguments: Sequence[Any], static: Any, differentiable: bool
) -> Any:
    if not tf.executing_eagerly() or tf.config.functions_run_eagerly():
        read = tf.convert_to_tensor if differentiable else tf.stop_gradient
        views = [x.map(read) if isinstance(x, Parametrized) else read(x) for x in arguments]
        return function(*views, **static)
    structures = tuple([x.structure() if isinstance(x, Parametrized) else None for x in arguments])
    tensors = [
        leaf.value() if isinstance(leaf, tf.Variable) else leaf  # Faster than a general conversion.
        for x in arguments
        for leaf in (x.leaves() if isinstance(x, Parametrized) else [x])
    ]

    def flat(*tensors: tf.Tensor) -> Any:
        remaining = iter(tensors)
        arguments = [each.view(remaining) if each else next(remaining) for each in structures]
        return function(*arguments, **static)

    key = function, structures, differentiable, *static.items()
    return cached(key, lambda: jit(flat, differentiable=differentiable))(*tensors)


def block_rows(width: int, minimum: int = 128) -> int:
    """The number of rows, a power of two, to process at once if each takes `width` numbers."""
    return max(minimum, 1 << (max(1, BLOCK_ENTRIES // width).bit_length() - 1))


@tf.autograph.experimental.do_not_convert
def map_rows(
    function: Callable[..., Any],
    model: Any,
    x: Any,
    shape: Shape,
    *arguments: Any,
    streams: Streams | None = None,
    block: int | None = None,
    **static: Hashable,
) -> Any:
    """Applies a row-wise function to any batch, a block of rows at a time.

    Args:
        function: Takes `(model, rows, *arguments, **static)`, with `rows` of shape `(n, *shape)`,
            and `streams=` if those are given. Returns one or more `(n, ...)` tensors.
        model: The model, which sets the dtype.
        x: An array or tensor, `(*batch, *shape)`.
        shape: The shape of one row.
        *arguments: Layers, models and tensors that all rows share.
        streams: One stream, of which row `i` gets sub-stream `i`. No gradient flows if given.
        block: The most rows in one call.
        **static: Hashable options; each value compiles anew.

    Returns:
        What `function` returns, with the axes `batch` in front.
    """
    require_tensorflow("An RBM")
    batch = batch_shape(x, shape)
    flat = len(x.shape) == len(shape) + 1
    if not flat:
        x = (tf if tf.is_tensor(x) else np).reshape(x, (-1, *shape))

    def call(rows: np.ndarray | tf.Tensor, first: int) -> Any:
        rows = as_float(rows, model.dtype)
        if streams is None:
            return run(function, model, rows, *arguments, **static)
        given = streams.keys, tf.constant(first, tf.int64), model, rows, *arguments
        return _run(_with_streams, given, {"random": function, **static}, differentiable=False)

    if tf.executing_eagerly():
        block = block or block_rows(model.visible.size + model.hidden.size)
        result = map_blocks(call, x, block)
    else:
        result = call(x, 0)
    if flat:
        return result
    return tf.nest.map_structure(lambda y: from_rows(y, batch, tuple(y.shape[1:])), result)


def sum_rows(function: Callable[..., Any], model: Any, x: tf.Tensor, weights: tf.Tensor) -> Any:
    """Returns `function(model, x, weights)`, which is a sum over rows with `(rows,)` weights."""
    if tf.executing_eagerly() and len(x) and (missing := padded_size(len(x)) - len(x)):
        x = tf.gather(x, np.arange(len(x) + missing, dtype=np.int32) % len(x))
        weights = tf.concat([weights, tf.zeros(missing, weights.dtype)], 0)
    return run(function, model, x, weights)


def _with_streams(
    key: tf.Tensor, first: tf.Tensor, model: Any, rows: tf.Tensor, *arguments: Any, **static: Any
) -> Any:
    function = static.pop("random")
    streams = Streams(key).split(batch_shape(rows, tuple(rows.shape[1:]))[0], first)
    return function(model, rows, *arguments, streams=streams, **static)
