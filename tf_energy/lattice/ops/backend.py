"""All that differs among TensorFlow, JAX and PyTorch. The rest is written in `keras.ops`.

Most of it is what `keras.ops` lacks, or does with extra operations that slow a plain graph.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import string
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

import keras
import numpy as np
import tensorflow as tf
from keras import ops
from numpy.typing import ArrayLike

from tf_energy._runtime import as_input, cached, jit, pad_rows, padded_size, under_xla

_NAME = keras.backend.backend()
ON_TENSORFLOW = _NAME == "tensorflow"
_FEW_ROWS = 256

if _NAME not in ("jax", "torch"):
    from tensorflow import Tensor
elif _NAME == "jax":
    import jax
    from jax import Array as Tensor
else:
    import torch
    from torch import Tensor
    from torch.autograd.function import FunctionCtx

    # Unlike Keras's own, this one has second derivatives.
    class _TorchGradient(torch.autograd.Function):
        @staticmethod
        def forward(context: FunctionCtx, function: Differentiable, *inputs: Tensor) -> Tensor:
            context.save_for_backward(*inputs)
            context.function, (outputs, context.gradient) = function, function(*inputs)
            return outputs

        @staticmethod
        def backward(context: FunctionCtx, upstream: Tensor) -> tuple[Tensor, ...]:
            if torch.is_grad_enabled():
                return None, *context.function(*context.saved_tensors)[1](upstream)
            return None, *context.gradient(upstream)


Transform = Callable[[Tensor], Tensor]
Gradient = Callable[[Tensor], tuple[Tensor, ...]]
Differentiable = Callable[..., tuple[Tensor, Gradient]]
T = TypeVar("T")

VARIABLES = keras.Variable, torch.nn.Parameter if _NAME == "torch" else tf.Variable
without_autograph = tf.autograph.experimental.do_not_convert


def as_tensor(values: Tensor | keras.Variable) -> Tensor:
    """Returns a dense tensor, and for a variable its present value."""
    if not ON_TENSORFLOW:
        return ops.convert_to_tensor(values)
    return tf.convert_to_tensor(values.value if isinstance(values, keras.Variable) else values)


def constant(values: ArrayLike, like: Tensor) -> Tensor:
    """Returns NumPy values as a tensor with the dtype of `like`."""
    return as_tensor(np.asarray(values, keras.backend.standardize_dtype(like.dtype)))


def model_constant(values: ArrayLike, like: Tensor | None = None) -> Tensor:
    """As `constant`, for what differs among models of one shape, which then share an executable."""
    dtype = None if like is None else keras.backend.standardize_dtype(like.dtype)
    array = np.asarray(values, dtype)
    return as_tensor(as_input(array) if ON_TENSORFLOW else array)


def widened(values: Tensor) -> Tensor:
    """Returns `values` in float64 if Keras computes in it: by default on TensorFlow alone."""
    return values if keras.config.x64_mode() == "off" else ops.cast(values, "float64")


def clip(values: Tensor, low: ArrayLike, high: ArrayLike) -> Tensor:
    """Returns `values` inside constant bounds, spending nothing on infinite ones."""
    if np.isfinite(low).any():
        values = ops.maximum(values, constant(low, values))
    return ops.minimum(values, constant(high, values)) if np.isfinite(high).any() else values


def gather(values: Tensor, indices: Tensor | np.ndarray, axis: int = 0) -> Tensor:
    """Returns `take(values, indices, axis)` for indices that are known to be in range."""
    if _NAME == "jax":
        return jax.numpy.take(values, indices, axis, mode="clip")
    return (
        tf.gather(values, indices, axis=axis) if ON_TENSORFLOW else ops.take(values, indices, axis)
    )


def split(values: Tensor, sizes: Sequence[int], axis: int = 0) -> list[Tensor]:
    """Returns parts of these sizes, of which one may be -1. Their gradient beats that of slices."""
    if ON_TENSORFLOW:
        return tf.split(values, sizes, axis)
    rest = values.shape[axis] - sum(sizes) - 1
    ends = itertools.accumulate((rest if size < 0 else size for size in sizes), initial=0)
    before = (slice(None),) * (axis % len(values.shape))
    return [values[(*before, slice(*part))] for part in itertools.pairwise(ends)]


def add_all(terms: Sequence[Tensor]) -> Tensor:
    """Returns the sum of tensors of one shape."""
    return tf.add_n(terms) if ON_TENSORFLOW else sum(terms[1:], terms[0])


def matmul(a: Tensor, b: Tensor, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    """Returns the batched product, with no copy of a transposed factor."""
    if ON_TENSORFLOW:
        return tf.matmul(a, b, transpose_a, transpose_b)
    return (a.mT if transpose_a else a) @ (b.mT if transpose_b else b)


def count_up_to(edges: Tensor, values: Tensor) -> Tensor:
    """Returns, row by row, how many of the sorted `edges` are at most each value."""
    if ON_TENSORFLOW:
        return tf.searchsorted(edges, values, side="right")
    if _NAME == "torch":
        return torch.searchsorted(edges.contiguous(), values.contiguous(), right=True).int()
    return jax.vmap(functools.partial(ops.searchsorted, side="right"))(edges, values)


def transposed(values: Tensor, order: Sequence[int] = (1, 0)) -> Tensor:
    """Returns `transpose(values, order)` for floats.

    A plain graph hands a transpose of floats to oneDNN, which takes some 40 microseconds to set
    one up: as long as a whole small layer. An einsum stays with TensorFlow.
    """
    if not ON_TENSORFLOW or tf.executing_eagerly() or under_xla():
        return ops.transpose(values, order)
    shape, long = values.shape, [axis for axis in order if values.shape[axis] != 1]
    if long == sorted(long) and list(shape).count(None) < 2 and 0 not in list(shape):
        return tf.reshape(values, [shape[axis] or -1 for axis in order])
    axes = string.ascii_lowercase[: len(order)]
    return tf.einsum(f"{axes}->{''.join(axes[axis] for axis in order)}", values)


def ragged_mean(function: Transform, sets: object) -> Tensor | None:
    """Returns the mean of `function` over the elements of each row, if the `sets` are ragged."""
    if not isinstance(keras.tree.flatten(sets)[0], tf.RaggedTensor):
        return None
    # Comparing the row splits turns sets of unequal lengths into an error.
    return tf.reduce_mean(tf.ragged.map_flat_values(function, sets), axis=1)


def custom_gradient(function: Differentiable) -> Callable[..., Tensor]:
    """Decorates a function of tensors that returns its result and the function for its gradient.

    That takes a dense upstream gradient, and returns a tuple with one for each argument.
    """
    if _NAME == "torch":
        return functools.partial(_TorchGradient.apply, function)

    def with_dense_upstream(*inputs: Tensor) -> tuple[Tensor, Gradient]:
        outputs, gradient = function(*inputs)
        return outputs, lambda upstream: gradient(as_tensor(upstream))

    return (tf if ON_TENSORFLOW else jax).custom_gradient(with_dense_upstream)


def summed_over_replicas(gradient: Tensor, weights: Tensor) -> tuple[Tensor, int]:
    """Returns the replicas' summed gradient and their number. JAX sums by itself."""
    context = tf.distribute.get_replica_context() if ON_TENSORFLOW else None
    # Replicas cannot meet inside the backward graph of a nested `tf.function`.
    is_nested = getattr(gradient, "graph", None) is not getattr(weights, "graph", None)
    if context is None or context.num_replicas_in_sync == 1 or is_nested:
        return gradient, 1
    return context.all_reduce("SUM", gradient), context.num_replicas_in_sync


def has_nan(values: Tensor) -> Tensor:
    """Returns `any(isnan(values))`. Reducing floats is vectorized, and booleans are not."""
    values = ops.stop_gradient(values)
    return (
        tf.math.is_nan(tf.nn.l2_loss(values))
        if ON_TENSORFLOW
        else ops.isnan(ops.sum(values * values))
    )


def can_raise(values: Tensor) -> bool:
    """Returns whether an error can depend on `values`. Under XLA it cannot."""
    if _NAME == "jax":
        return not isinstance(values, jax.core.Tracer)
    return not (under_xla() if ON_TENSORFLOW else values.is_meta)


def refusing(values: Tensor, faults: Tensor, message: str) -> Tensor:
    """Returns `values`, or raises if any of `faults` is true. It needs `can_raise`."""
    if ON_TENSORFLOW and not tf.executing_eagerly():
        check = tf.raw_ops.Assert(condition=~ops.any(faults), data=[message])
        with tf.control_dependencies([check]):
            return tf.identity(values)
    if ops.convert_to_numpy(faults).any():
        raise ValueError(message)
    return values


def assertion(failures: Callable[[], str]) -> list[tf.Operation]:
    """Raises `tf.errors.InvalidArgumentError` with any `failures()`; in a graph, when it runs."""
    if not tf.executing_eagerly():
        message = tf.py_function(failures, [], tf.string)
        return [tf.debugging.Assert(tf.equal(message, ""), [message])]
    if message := failures():
        raise tf.errors.InvalidArgumentError(None, None, message)
    return []


def untraced() -> contextlib.AbstractContextManager[object]:
    """Returns a context in which operations give values, even while a function is traced."""
    if _NAME == "torch":
        return keras.device(str(torch.get_default_device()))
    return tf.init_scope() if ON_TENSORFLOW else jax.ensure_compile_time_eval()


def uniform(shape: Sequence[int], seed: int | None = None) -> np.ndarray:
    """Returns draws from `[0, 1)` that follow `keras.utils.set_random_seed`.

    On TensorFlow they are those of `tf.random.uniform`, which TensorFlow Lattice starts from.
    """
    with untraced():
        if ON_TENSORFLOW:
            return tf.random.uniform(shape, seed=seed).numpy()
        return ops.convert_to_numpy(keras.initializers.RandomUniform(0, 1, seed)(shape))


def compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Returns `function` under XLA. It is for training alone: an export must be free of it."""
    if _NAME == "jax":  # A GPU's short products could not keep the rules.
        return jax.default_matmul_precision("highest")(jax.jit(function))
    return jit(function) if ON_TENSORFLOW else function


def shared(make: Callable[..., T]) -> Callable[..., T]:
    """Decorates a function so that equal arguments share a result, and what it has compiled."""

    def get(*given: Hashable, **named: Hashable) -> T:
        return cached((make, *given, *named.items()), lambda: make(*given, **named))

    return functools.wraps(make)(get)


@functools.cache
def _has_one_device() -> bool:
    return len(tf.config.list_logical_devices()) == 1


@shared
def in_one_call(
    function: Callable[..., Tensor], by_row: bool = False, **options: Hashable
) -> Callable[..., Tensor]:
    """Returns `function(x, *others, **options)`, run as one graph when it is called eagerly.

    Eager operations cost more to start than to run. One graph serves any number of rows of `x`
    and, if `by_row`, of the others.
    """
    function = functools.partial(function, **options)
    if not ON_TENSORFLOW:
        return jax.jit(function) if _NAME == "jax" else function

    @functools.cache
    def graph(*specs: tuple[tuple[int | None, ...], tf.DType]) -> Callable[..., Tensor]:
        return jit(function, xla=False).trace(*itertools.starmap(tf.TensorSpec, specs)).run

    def call(x: Tensor, *others: Tensor) -> Tensor:
        if not tf.executing_eagerly():
            return function(x, *others)
        specs = [(tuple(other.shape), other.dtype) for other in others]
        if by_row:
            specs = [((1 if rows == 1 else None, *rest), dtype) for (rows, *rest), dtype in specs]
        run = graph(((None, *x.shape[1:]), x.dtype), *specs)
        if x.shape[0] > _FEW_ROWS or not _has_one_device():
            return run([x, *others])
        # Handing the graph to another thread would take longer than running it.
        with tf.experimental.function_executor_type("SINGLE_THREADED_EXECUTOR"):
            return run([x, *others])

    return call


@shared
def fused(
    function: Callable[..., Tensor], weights: int, **options: Hashable
) -> Callable[..., Tensor]:
    """Returns `function(x, *others)` and its gradients under XLA, even if the caller is not.

    Args:
        function: Treats the rows of `x` independently.
        weights: How many of the `others` have gradients.
        **options: What else the function needs.
    """
    if not ON_TENSORFLOW:
        return in_one_call(function, **options)
    function = functools.partial(function, **options)

    # Repeating the pass is cheaper than storing what it computed on the way.
    def backward(wanted: slice, upstream: Tensor, *arguments: Tensor) -> list[Tensor]:
        with tf.GradientTape() as tape:
            tape.watch(arguments[wanted])
            outputs = function(*arguments)
        return list(map(as_tensor, tape.gradient(outputs, arguments[wanted], upstream, "zero")))

    # Two calls, so that a graph can drop the one that nothing reads.
    forward, parts = compiled(function), (slice(1), slice(1, 1 + weights))
    to_inputs, to_weights = (compiled(functools.partial(backward, part)) for part in parts)

    def call(x: Tensor, *others: Tensor) -> Tensor:
        @custom_gradient
        def run(*varying: Tensor) -> tuple[Tensor, Gradient]:
            every = *varying, *others[weights:]
            outputs = forward(*map(tf.stop_gradient, every))
            return outputs, lambda up: (*to_inputs(up, *every), *to_weights(up, *every))

        if under_xla():
            return function(x, *others)
        if x.shape[0] and not tf.executing_eagerly():
            return run(x, *others[:weights])
        rows = tf.shape(x)[0]
        padded = pad_rows(x, padded_size(rows, free=32))
        outputs = run(tf.ensure_shape(padded, [None, *x.shape[1:]]), *others[:weights])
        return tf.ensure_shape(outputs[:rows], [x.shape[0], *outputs.shape[1:]])

    return call
