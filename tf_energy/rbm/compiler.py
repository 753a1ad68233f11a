"""Running functions of views under XLA: compiled once for a structure, in bounded memory."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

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
        leaf if isinstance(leaf, tf.Tensor) else tf.convert_to_tensor(leaf)
        for x in arguments
        for leaf in (x.leaves() if isinstance(x, Parametrized) else [x])
    ]
    specs = tuple([(tuple(tensor.shape), tensor.dtype) for tensor in tensors])
    compiled = _compile(function, structures, specs, tuple(static.items()))
    # The bare function spares binding the arguments, which takes longer than a small batch.
    return (
        compiled(*tensors) if differentiable else compiled.inference_fn.call_preflattened(tensors)
    )


@functools.lru_cache(maxsize=256)
def _compile(function: Callable[..., Any], structures: Any, specs: Any, static: Any) -> Any:
    def flat(*tensors: tf.Tensor) -> Any:
        remaining = iter(tensors)
        arguments = [each.view(remaining) if each else next(remaining) for each in structures]
        return function(*arguments, **dict(static))

    compiled = tf.function(flat, jit_compile=True, autograph=False)
    return compiled.get_concrete_function(*(tf.TensorSpec(*spec) for spec in specs))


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
    batch = batch_shape(x, shape)
    flat = len(x.shape) == len(shape) + 1
    if not flat:
        x = (tf if tf.is_tensor(x) else np).reshape(x, (-1, *shape))

    def call(rows: tf.Tensor, first: int) -> Any:
        if streams is None:
            return run(function, model, rows, *arguments, **static)
        given = streams.keys, tf.constant(first, tf.int64), model, rows, *arguments
        return _run(_with_streams, given, {"random": function, **static}, differentiable=False)

    if tf.executing_eagerly():
        block = block or block_rows(model.visible.size + model.hidden.size)
        parts = [
            _call_padded(call, x if len(x) <= block else x[i : i + block], model.dtype, i)
            for i in range(0, max(len(x), 1), block)
        ]
        result = parts[0] if len(parts) == 1 else tf.nest.map_structure(_concatenate, *parts)
    else:
        result = call(as_float(x, model.dtype), 0)
    if flat:
        return result
    return tf.nest.map_structure(lambda y: from_rows(y, batch, tuple(y.shape[1:])), result)


def sum_rows(function: Callable[..., Any], model: Any, x: tf.Tensor, weights: tf.Tensor) -> Any:
    """Returns `function(model, x, weights)`, which is a sum over rows with `(rows,)` weights."""
    if tf.executing_eagerly() and len(x) and (missing := _padded_size(len(x)) - len(x)):
        x = tf.gather(x, np.arange(len(x) + missing, dtype=np.int32) % len(x))
        weights = tf.concat([weights, tf.zeros(missing, weights.dtype)], 0)
    return run(function, model, x, weights)


def repeat(count: Any, step: Callable[[tf.Tensor, Any], Any], state: Any, first: Any = 0) -> Any:
    """Returns `state` after `state = step(index, state)` for each index in `[first, count)`."""
    return tf.while_loop(
        lambda index, _: index < count,
        lambda index, state: (index + 1, step(index, state)),
        (tf.cast(first, tf.int32), state),
    )[1]


def _with_streams(
    key: tf.Tensor, first: tf.Tensor, model: Any, rows: tf.Tensor, *arguments: Any, **static: Any
) -> Any:
    function = static.pop("random")
    streams = Streams(key).split(batch_shape(rows, tuple(rows.shape[1:]))[0], first)
    return function(model, rows, *arguments, streams=streams, **static)


def _call_padded(call: Callable[[tf.Tensor, int], Any], x: Any, dtype: tf.DType, first: int) -> Any:
    count = len(x)
    if not (missing := _padded_size(count) - count):
        return call(as_float(x, dtype), first)
    if tf.is_tensor(x):
        rows = tf.concat([as_float(x, dtype), tf.zeros((missing, *x.shape[1:]), dtype)], 0)
    else:
        padded = np.zeros((count + missing, *x.shape[1:]), dtype.as_numpy_dtype)
        padded[:count] = x
        rows = tf.constant(padded)
    return tf.nest.map_structure(lambda y: tf.split(y, [count, missing])[0], call(rows, first))


def _padded_size(count: int) -> int:
    """XLA compiles for each batch size, so sizes are rounded up to a few in each octave."""
    unit = 1 << max(count - 1, 0).bit_length()
    unit = unit if unit <= 64 else unit // 8
    return max(1, math.ceil(count / unit)) * unit


def _concatenate(*parts: Sequence[tf.Tensor]) -> tf.Tensor:
    return tf.concat(parts, 0)
