"""How a layer's pass runs: eagerly as one graph; in training skipping NaN, perhaps under XLA."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_energy.lattice.ops.backend import under_xla
from tf_energy.lattice.ops.solvers import compiled

# XLA compiles once for each shape, so a batch of unknown size is padded to one of these.
_ROWS = np.outer(2 ** np.arange(4, 30), [2, 3]).ravel().astype(np.int32)


def evaluate(
    function: Callable[..., tf.Tensor],
    x: tf.Tensor,
    weights: Sequence[tf.Tensor],
    training: bool | None,
    constants: Sequence[tf.Tensor] = (),
    columnwise: bool = False,
    fuse: bool = False,
    **options: Hashable,
) -> tf.Tensor:
    """Returns `function(x, *weights, *constants, **options)`; in training, `skipping_nan`.

    Args:
        function: Treats the rows of `x` independently.
        x: `(rows, ...)`.
        weights: The other tensors that have gradients.
        training: Without it, there is no XLA, as an export needs.
        constants: Tensors that have none.
        columnwise: As in `skipping_nan`.
        fuse: Whether the pass and its gradients run under XLA in training even if the caller does
            not. It costs a second or so of compiling, which layers with equal options and shapes
            share, so it is for passes whose operations are slow one by one.
        **options: What else the function needs.
    """
    if not training:
        if not tf.executing_eagerly():
            return function(x, *weights, *constants, **options)
        tensors = [tf.convert_to_tensor(each) for each in (x, *weights, *constants)]
        shapes = (None, *x.shape[1:]), *(tuple(each.shape) for each in tensors[1:])
        dtypes = tuple(each.dtype for each in tensors)
        return _graph(function, shapes, dtypes, **options)(*tensors)
    plain, forward, to_inputs, to_weights = _passes(function, columnwise, **options)
    if under_xla() or not fuse:
        return plain(x, weights, constants)

    @tf.custom_gradient
    def fused(x: tf.Tensor, *weights: tf.Tensor) -> tuple[tf.Tensor, Callable[..., list]]:
        def gradient(upstream: tf.Tensor) -> list[tf.Tensor]:
            # Two calls, so that a graph can drop the one that nothing reads.
            arguments = tf.convert_to_tensor(upstream), x, weights, constants
            return [to_inputs(*arguments), *to_weights(*arguments)]

        return forward(*tf.nest.map_structure(tf.stop_gradient, (x, weights)), constants), gradient

    if x.shape[0] and not tf.executing_eagerly():
        return fused(x, *weights)
    rows = tf.shape(x)[0]
    room = tf.gather(_ROWS, tf.searchsorted(_ROWS, [rows])[0])
    padded = tf.pad(x, [[0, room - rows], *[[0, 0]] * (x.shape.rank - 1)])
    outputs = fused(tf.ensure_shape(padded, [None, *x.shape[1:]]), *weights)
    return tf.ensure_shape(outputs[:rows], [x.shape[0], *outputs.shape[1:]])


def skipping_nan(
    function: Callable[[tf.Tensor], tf.Tensor], x: tf.Tensor, columnwise: bool = False
) -> tf.Tensor:
    """Returns `function(x)`, where a point with a NaN gives NaN and adds nothing to any gradient.

    Args:
        function: Maps points, whose coordinates are the last axis of `x`, to outputs.
        x: The inputs.
        columnwise: Whether each number is a point of its own instead.
    """
    gaps = tf.math.is_nan(x)
    outputs = function(tf.where(gaps, tf.zeros([], x.dtype), x))
    if not columnwise:
        gaps = tf.reduce_any(gaps, axis=-1)
        for _ in range(outputs.shape.rank - gaps.shape.rank):
            gaps = gaps[..., None]
    return guarded(outputs, gaps)


def guarded(outputs: tf.Tensor, gaps: tf.Tensor | None = None) -> tf.Tensor:
    """Returns `outputs`, with NaN at `gaps`. No gradient passes there, nor where it is NaN itself.

    A NaN label, or a NaN in another branch of the model, then costs one row and not the weights.
    """

    @tf.custom_gradient
    def guard(outputs: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        def gradient(upstream: tf.Tensor) -> tf.Tensor:
            upstream = tf.convert_to_tensor(upstream)
            lost = tf.math.is_nan(upstream)
            zero = tf.zeros([], upstream.dtype)
            return tf.where(lost if gaps is None else lost | gaps, zero, upstream)

        if gaps is None:
            return tf.identity(outputs), gradient
        return tf.where(gaps, tf.constant(np.nan, outputs.dtype), outputs), gradient

    return guard(outputs)


@functools.lru_cache(maxsize=128)
def _passes(function: Callable[..., tf.Tensor], columnwise: bool, **options: Any) -> list[Any]:
    """The pass as it is, then compiled, then its compiled gradients to inputs and to weights."""

    def forward(x: tf.Tensor, weights: Any, constants: Any) -> tf.Tensor:
        return skipping_nan(lambda x: function(x, *weights, *constants, **options), x, columnwise)

    # Repeating the pass is cheaper than storing what it computed on the way.
    def backward(wanted: int, upstream: tf.Tensor, *arguments: Any) -> Any:
        with tf.GradientTape() as tape:
            tape.watch(arguments[wanted])
            outputs = forward(*arguments)
        gradients = tape.gradient(outputs, arguments[wanted], upstream, "zero")
        return tf.nest.map_structure(tf.convert_to_tensor, gradients)

    gradients = [compiled(functools.partial(backward, wanted)) for wanted in (0, 1)]
    return [forward, compiled(forward), *gradients]


@functools.lru_cache(maxsize=128)
def _graph(
    function: Callable[..., tf.Tensor],
    shapes: tuple[Any, ...],
    dtypes: tuple[Any, ...],
    **options: Any,
) -> Any:
    """The pass as one graph, since eager operations cost more to start than to run."""
    # As in `compiled`, a partial keeps TensorFlow from counting these as retracings.
    traced = tf.function(
        functools.partial(lambda *tensors: function(*tensors, **options)), autograph=False
    )
    return traced.get_concrete_function(*map(tf.TensorSpec, shapes, dtypes))
