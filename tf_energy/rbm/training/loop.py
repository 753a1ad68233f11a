"""`pcd`: checks its arguments, starts or resumes a run, and reports on it."""

from __future__ import annotations

import dataclasses
import math
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tensorflow as tf

from tf_energy._checks import check_integer, invalid
from tf_energy._progress import progress_bar
from tf_energy.rbm import arrays, files
from tf_energy.rbm.data import Data, take_labels, unpack
from tf_energy.rbm.layers import Discrete, ExponentialFamily
from tf_energy.rbm.model import RBM, check_model
from tf_energy.rbm.streams import Seed
from tf_energy.rbm.training import optimizers, start
from tf_energy.rbm.training.replicas import beside, distribution_of
from tf_energy.rbm.training.session import Pause, Session
from tf_energy.rbm.training.settings import Settings
from tf_energy.rbm.training.state import TrainingState, read_checkpoint, write_checkpoint

_SECONDS_BETWEEN_SCORES = 0.5


def pcd(
    model: RBM,
    data: Any,
    *,
    iters: int = 10_000,
    batch_size: int | None = None,
    steps: int | None = None,
    optimizer: Any = None,
    sample_weight: Any = None,
    seed: Seed = None,
    state: TrainingState | None = None,
    chains: Any = None,
    moments: Any = None,
    l2_fields: float | None = None,
    l1_weights: float | None = None,
    l2_weights: float | None = None,
    l2l1_weights: float | None = None,
    regularize_unstandardized: bool | None = None,
    zerosum: bool | None = None,
    rescale: bool | None = None,
    damping: float | None = None,
    epsilon_v: float | None = None,
    epsilon_h: float | None = None,
    shuffle: bool | None = None,
    bfloat16: bool | None = None,
    callback: Callable[..., object] | None = None,
    callback_every: int = 1,
    checkpoint: files.Path | None = None,
    checkpoint_every: int = 1000,
    progress: bool = True,
) -> TrainingState:
    """Trains a model of any kind, in place, by persistent contrastive divergence.

    An option left at None keeps the value that it has in `state`, or else takes the default given
    here in brackets. A model made in the scope of a `tf.distribute` strategy trains on all its
    replicas; every worker makes the same call with the same data.

    Args:
        model: The model, best after `initialize`. Weights that are all zero are first drawn anew.
        data: States `(n, *visible.shape)`, or for a Potts layer also integer codes `(n, *sites)`;
            or a `tf.data.Dataset` of such rows or batches, each alone or paired with weights.
        iters: The number of updates to add. With `checkpoint`, the number to reach.
        batch_size: Rows for each update over all replicas, at most all rows [128].
        steps: Gibbs sweeps for each update [5].
        optimizer: A Keras optimizer or its name [Adam at `0.005 / (1 + updates / 1000)`, with
            shorter steps for continuous visible units that are larger than 1].
        sample_weight: For an array, `(n,)` finite and positive weights. Only ratios matter.
        seed: The same seed gives the same run. A `state` brings its own.
        state: What an earlier call returned, to go on exactly as if it had not stopped.
        chains: The number of chains [`batch_size`], or their first visible states.
        moments: Visible moments to match, `(slots, *visible.shape)` [those of all data]. Like
            the data and its weights, they are not kept in `state`.
        l2_fields: The penalty on half the squared visible fields [0].
        l1_weights: The penalty on the absolute weights [0].
        l2_weights: The penalty on half the squared weights [0].
        l2l1_weights: The penalty on each hidden unit's squared L1 norm, over twice the number of
            visible entries [0].
        regularize_unstandardized: Whether penalties act on the equivalent plain model [True].
        zerosum: Whether to keep Potts layers in the zero-sum gauge [True].
        rescale: Whether to fix the scale of continuous hidden units, by `rescale_weights` or, in
            a standardized model, `rescale_hidden_activations` [True].
        damping: How far each update moves hidden offsets and scales to those of its batch [0.01].
        epsilon_v: Added to the visible variances of a standardized model [0].
        epsilon_h: Added to its hidden variances [0].
        shuffle: Whether each epoch takes the rows in a new order [True].
        bfloat16: Whether to round the factors of the matrix products to bfloat16 [False].
        callback: Called with the keywords `model`, `optimizer`, `state`, `iteration`, `batch`,
            `batch_weight`, `gradient` and `chains`. Training stops if it returns True.
        callback_every: The updates between two calls.
        checkpoint: A file that keeps the model and the state. If it exists, the run resumes.
        checkpoint_every: The updates between two writes. The last one is always written.
        progress: Whether a long run shows a progress bar with the pseudolikelihood.

    Returns:
        The state: chains, optimizer, random stream and position in the data.

    Raises:
        ValueError: An argument is wrong, or data is outside the layer's domain. Nothing changed.
        DivergenceError: An update was not finite. The model holds the parameters from before it.
    """
    arguments = locals()
    _check_call(model, state, chains, callback, checkpoint)
    iters = check_integer("iters", "pcd", iters, 0)
    callback_every = check_integer("callback_every", "pcd", callback_every)
    checkpoint_every = check_integer("checkpoint_every", "pcd", checkpoint_every)
    names = (field.name for field in dataclasses.fields(Settings))
    given = {name: arguments[name] for name in names if arguments[name] is not None}
    settings = dataclasses.replace(state.settings if state else Settings(), **given)
    if settings.bfloat16 and model.dtype != tf.float32:
        raise invalid("bfloat16", "pcd", "False for a float64 model", True)

    take_labels(model.visible, data)
    workers = distribution_of(model.w)
    kept = state.feed.data if state and state.feed else None
    reused = kept is not None and kept.dataset is data and sample_weight is None
    rows = kept if kept and reused else Data(model.visible, data, sample_weight, "pcd")
    batch_size = _batch_size(settings.batch_size, rows, workers.replicas)
    moments = _visible_moments(model, rows, moments)

    if state is None:
        chains, learning = batch_size if chains is None else chains, iters * settings.steps > 0
        first, state = start.begin(model, rows, chains, optimizer, settings, seed, learning)
    else:
        first = model
        if iters * settings.steps > 0 and not state.iteration:
            first = start.with_distinct_units(model.snapshot(), rows, state.seed)
        optimizer = state.optimizer if optimizer is None else optimizers.built(optimizer, model)
        optimizers.hand_over(state.optimizer, optimizer)
        state.optimizer, state.settings = optimizer, settings
    _check_divisible("chains", len(state.chains), workers.replicas)
    workers.on_chief(lambda: _restore_or_assign(model, first, state, checkpoint))
    workers.synchronize([*model.leaves(), *state.named_variables().values()])

    until = state.iteration + iters if checkpoint is None else iters
    periods = [callback_every] * (callback is not None) + [checkpoint_every] * bool(checkpoint)
    session = Session(model, state, rows, batch_size, moments, workers)
    remaining, shown = max(until - state.iteration, 0), progress and workers.is_chief
    with progress_bar("PCD", remaining, shown, "update") as bar:
        reported, scored_at = state.iteration, -math.inf
        for pause in session.run(until, periods):
            iteration = state.iteration
            stop = not iteration % callback_every and _call_back(callback, model, state, pause)
            if checkpoint and (stop or iteration == until or not iteration % checkpoint_every):
                workers.on_chief(lambda: write_checkpoint(checkpoint, model, state))
            if shown and time.monotonic() > scored_at + _SECONDS_BETWEEN_SCORES:
                bar.set_postfix(_score(model, pause.packed, iteration), refresh=False)
                scored_at = time.monotonic()
            bar.update(iteration - reported)
            reported = iteration
            if stop:
                break
    return state


def _check_call(model: RBM, state: Any, chains: Any, callback: Any, checkpoint: Any) -> None:
    check_model(model, "pcd")
    if not tf.executing_eagerly():
        raise RuntimeError("pcd compiles its own loop: call it outside of tf.function.")
    model.check_parameters()
    if callback is not None and not callable(callback):
        raise invalid("callback", "pcd", "a function", callback)
    if checkpoint is not None and (
        Path(checkpoint).is_dir() or not Path(checkpoint).parent.is_dir()
    ):
        raise invalid("checkpoint", "pcd", "a file in a folder that exists", checkpoint)
    if state is None:
        return
    if not isinstance(state, TrainingState):
        raise invalid("state", "pcd", "what an earlier call returned", state)
    held = state.chains.dtype, state.chains.shape[1:], state.hidden_chains.shape[1:]
    if held != (model.dtype, model.visible.shape, model.hidden.shape):
        raise invalid("state", "pcd", f"from a run on a {model.dtype.name} {model!r}", held)
    for argument, value in (("chains", chains), ("checkpoint", checkpoint)):
        if value is not None:
            raise invalid(argument, "pcd", "None when `state` says where to go on from", value)


def _check_divisible(argument: str, count: int, replicas: int) -> None:
    if count % replicas or not count:
        raise invalid(argument, "pcd", f"a multiple of the {replicas} replicas", count)


def _batch_size(requested: int, data: Data, replicas: int) -> int:
    _check_divisible("batch_size", requested, replicas)
    available = data.summary.rows - data.summary.rows % replicas
    if not available:
        raise invalid("data", "pcd", "at least one row for each replica", data.summary.rows)
    return int(requested if data.endless else min(requested, available))


def _visible_moments(model: RBM, data: Data, moments: Any) -> tf.Tensor | None:
    """The moments for the visible gradient, or None where each batch has to supply its own."""
    linear = isinstance(model.visible, ExponentialFamily)
    if moments is None:
        known = linear and not data.endless
        return arrays.as_float(data.summary.moments, model.dtype) if known else None
    if not linear:
        raise invalid("moments", "pcd", f"None for a {model.visible!r}", moments)
    return arrays.finite_array("moments", "pcd", moments, data.summary.moments.shape, model.dtype)


def _restore_or_assign(model: RBM, first: RBM, state: TrainingState, checkpoint: Any) -> None:
    if checkpoint is not None and os.path.exists(checkpoint):
        # In a strategy's scope, the variables that reading makes would wait for the other workers.
        first = beside(None, lambda: read_checkpoint(checkpoint, model, state))
    model.assign(first)


def _call_back(callback: Any, model: RBM, state: TrainingState, pause: Pause) -> bool:
    """Returns whether the callback asks to stop."""
    if callback is None:
        return False
    answer = callback(
        model=model,
        optimizer=state.optimizer,
        state=state,
        iteration=state.iteration,
        batch=unpack(model.visible, pause.packed),
        batch_weight=pause.weights,
        gradient=pause.gradient,
        chains=state.chains,
    )
    # A comparison of arrays counts; a loss or a list that a lambda happens to return does not.
    return answer is True or (getattr(answer, "dtype", tf.int32) == tf.bool and bool(answer))


def _score(model: RBM, packed: Any, seed: int) -> dict[str, float]:
    batch = unpack(model.visible, packed)
    if isinstance(model.visible, Discrete):
        return {"pseudolikelihood": model.log_pseudolikelihood(batch, seed=seed).numpy().mean()}
    return {"reconstruction_error": model.reconstruction_error(batch, seed=seed).numpy().mean()}
