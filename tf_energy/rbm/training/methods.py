"""`pcd` and `ptt`: they check their arguments, start or resume a run, and report on it."""

from __future__ import annotations

import dataclasses
import math
import os
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from tf_energy._checks import check_integer, invalid
from tf_energy._progress import progress_bar
from tf_energy._runtime.distribution import Distribution, outside_strategy
from tf_energy.rbm import arrays, files
from tf_energy.rbm.data import Data, Source, take_labels, unpack
from tf_energy.rbm.diagnostics import quick_scores
from tf_energy.rbm.layers import ExponentialFamily
from tf_energy.rbm.model import RBM, check_model
from tf_energy.rbm.streams import Seed
from tf_energy.rbm.training import optimizers, trainer
from tf_energy.rbm.training.checkpoint import CheckpointFile
from tf_energy.rbm.training.reservoir import Reservoir, default_size
from tf_energy.rbm.training.state import PTTState, Settings, State, TrainingState, Weighting
from tf_energy.rbm.training.trainer import LastUpdate, PCDTrainer, PTTTrainer

Optimizer: TypeAlias = keras.optimizers.Optimizer | str | None
Callback = Callable[..., object] | None

_ITERS, _CHECKPOINT_EVERY = 10_000, 1000
_SECONDS_BETWEEN_SCORES = 0.5


def pcd(
    model: RBM,
    data: Source,
    *,
    iters: int = _ITERS,
    batch_size: int | None = None,
    steps: int | None = None,
    optimizer: Optimizer = None,
    average: bool | None = None,
    sample_weight: ArrayLike | None = None,
    seed: Seed = None,
    state: TrainingState | None = None,
    chains: int | ArrayLike | None = None,
    moments: ArrayLike | None = None,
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
    callback: Callback = None,
    callback_every: int = 1,
    checkpoint: files.Path | None = None,
    checkpoint_every: int = _CHECKPOINT_EVERY,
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
        optimizer: A Keras optimizer or its name [Adam, from 0.005 down to 0.00005 at update
            8,000, with steps that adapt to the mean and the size of the data].
        average: Whether the model holds a running average over about the last fifth of the
            updates, which evens out the weights of its modes [only with the default optimizer].
        sample_weight: For an array, `(n,)` finite and positive weights. Only ratios matter.
        seed: The same seed gives the same run. A `state` brings its own.
        state: What an earlier call returned, to go on exactly as if it had not stopped.
        chains: The number of chains [`batch_size`], or their first visible states.
        moments: Visible moments to match, `(slots, *visible.shape)` [those of all data].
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
        checkpoint: A file that keeps the model and the state. If it exists, the run resumes;
            a file from other data or options is refused.
        checkpoint_every: The updates between two writes. The last one is always written.
        progress: Whether a long run shows a progress bar with the pseudolikelihood.

    Returns:
        The state: chains, optimizer, random stream and position in the data.

    Raises:
        ValueError: An argument is wrong, or data is outside the layer's domain. Nothing changed.
        DivergenceError: An update was not finite. The model holds the parameters from before it.

    Example:
        >>> from tf_energy import rbm
        >>> model, data = rbm.BinaryRBM(3, 2), [[1, 1, 0], [0, 0, 1]]
        >>> rbm.pcd(rbm.initialize(model, data), data, iters=50).iteration
        50
    """
    return _train(
        TrainingState,
        model,
        data,
        iters=iters,
        batch_size=batch_size,
        steps=steps,
        optimizer=optimizer,
        average=average,
        sample_weight=sample_weight,
        seed=seed,
        state=state,
        chains=chains,
        moments=moments,
        l2_fields=l2_fields,
        l1_weights=l1_weights,
        l2_weights=l2_weights,
        l2l1_weights=l2l1_weights,
        regularize_unstandardized=regularize_unstandardized,
        zerosum=zerosum,
        rescale=rescale,
        damping=damping,
        epsilon_v=epsilon_v,
        epsilon_h=epsilon_h,
        shuffle=shuffle,
        bfloat16=bfloat16,
        callback=callback,
        callback_every=callback_every,
        checkpoint=checkpoint,
        checkpoint_every=checkpoint_every,
        progress=progress,
    )


def ptt(model: RBM, data: Source, *, reservoir: int | None = None, **options: object) -> PTTState:
    """Trains a model in place by parallel trajectory tempering, which keeps it at equilibrium.

    The update is that of `pcd`, but the chains may also swap to samples of a copy of the model
    that was frozen a little earlier, and so cross any barrier. When few swaps succeed, the model
    is frozen anew, and the samples and `log Z` are carried along (Béreux, Decelle, Furtlehner and
    Seoane). Steps that would outrun the samples are shortened.

    Args:
        model: The model, best after `initialize`.
        data: As for `pcd`.
        reservoir: The number of samples. Errors in `log Z` and in the weights of modes fall with
            its square root [10 for each chain, and up to 4,096 for a small model].
        **options: Every option of `pcd`, with the same defaults, except that the default optimizer
            has a momentum of 0.5 and a rate that falls linearly from 0.04, and starts the hidden
            units one after another over the first 300 updates.

    Returns:
        The state, which also has `log_partition`, `checkpoints`, `likelihood_curve` and `sample`.

    Example:
        >>> from tf_energy import rbm
        >>> model, data = rbm.BinaryRBM(3, 2), [[1, 1, 0], [0, 0, 1]]
        >>> state = rbm.ptt(rbm.initialize(model, data), data, iters=50, seed=0)
        >>> abs(state.log_partition - float(model.log_partition())) < 0.1
        True
    """
    if options.get("optimizer") is None and options.get("state") is None:
        options["optimizer"] = outside_strategy(lambda: optimizers.default_optimizer("ptt"))
    return _train(PTTState, model, data, reservoir=reservoir, **options)  # type: ignore[arg-type]


def _train(
    kind: type[State],
    model: RBM,
    data: Source,
    *,
    iters: int = _ITERS,
    optimizer: Optimizer = None,
    sample_weight: ArrayLike | None = None,
    seed: Seed = None,
    state: State | None = None,
    chains: int | ArrayLike | None = None,
    moments: ArrayLike | None = None,
    reservoir: int | None = None,
    callback: Callback = None,
    callback_every: int = 1,
    checkpoint: files.Path | None = None,
    checkpoint_every: int = _CHECKPOINT_EVERY,
    progress: bool = True,
    **options: object,
) -> State:
    owner = kind.method
    _check_call(owner, model, callback, checkpoint)
    if state is not None:
        _check_state(owner, model, state, chains=chains, checkpoint=checkpoint)
    iters = check_integer("iters", owner, iters, 0)
    callback_every = check_integer("callback_every", owner, callback_every)
    checkpoint_every = check_integer("checkpoint_every", owner, checkpoint_every)
    settings = _settings(owner, model, state, options)
    take_labels(model.visible, data)
    workers = Distribution.of(model.w)
    rows, weighting = _weighted_data(owner, model, data, sample_weight, moments, state)
    batch_size = _batch_size(owner, settings.batch_size, rows, workers.replicas)
    learning = iters * settings.steps > 0
    if reservoir is not None:
        reservoir = check_integer("reservoir", owner, reservoir, 2)

    if state is None:
        chains, built = batch_size if chains is None else chains, optimizers.built(optimizer, model)
        first, state = trainer.begin(kind, model, rows, chains, built, settings, seed, learning)
        if isinstance(state, PTTState):
            size = reservoir or default_size(model, len(state.chains))
            state.reservoir = outside_strategy(lambda: Reservoir(model, size))
    else:
        first = model
        if isinstance(state, PTTState) and reservoir not in (None, state.reservoir.size):
            raise invalid("reservoir", owner, f"the {state.reservoir.size} of `state`", reservoir)
        if learning and not state.iteration:
            first = trainer.with_distinct_units(model.snapshot(), rows, state.seed)
        built = state.optimizer if optimizer is None else optimizers.built(optimizer, model)
        optimizers.carry_state_over(state.optimizer, built)
        state.optimizer, state.settings = built, settings
    _check_divisible(owner, "chains", len(state.chains), workers.replicas)
    state.weighting = weighting
    trainer.prepare_average(model, state)
    file = CheckpointFile(checkpoint, state, rows, iters, seed is not None) if checkpoint else None
    workers.on_chief(lambda: _restore_or_assign(model, first, file))
    workers.synchronize([*model.leaves(), *state.named_variables().values()])

    until = iters if file else state.iteration + iters
    periods = [callback_every] * (callback is not None) + [checkpoint_every] * bool(file)
    trainer_type = PTTTrainer if kind is PTTState else PCDTrainer
    updates = trainer_type(model, state, rows, batch_size, workers).run(until, periods)
    remaining, shown = max(until - state.iteration, 0), progress and workers.is_chief
    with progress_bar(owner.upper(), remaining, shown, "update") as bar:
        reported, scored_at = state.iteration, -math.inf
        for last in updates:
            iteration = state.iteration
            stop = not iteration % callback_every and _call_back(callback, model, state, last)
            if file and (stop or iteration == until or not iteration % checkpoint_every):
                workers.on_chief(lambda: file.write(model))
            if shown and time.monotonic() > scored_at + _SECONDS_BETWEEN_SCORES:
                metric, scores = quick_scores(model, unpack(model.visible, last.packed), iteration)
                bar.set_postfix({metric: np.mean(scores)}, refresh=False)
                scored_at = time.monotonic()
            bar.update(iteration - reported)
            reported = iteration
            if stop:
                break
    return state


def _check_call(owner: str, model: RBM, callback: Callback, checkpoint: files.Path | None) -> None:
    check_model(model, owner)
    if not tf.executing_eagerly():
        raise RuntimeError(f"{owner} compiles its own loop: call it outside of tf.function.")
    model.check_parameters()
    if callback is not None and not callable(callback):
        raise invalid("callback", owner, "a function", callback)
    path = None if checkpoint is None else Path(checkpoint)
    if path and (path.is_dir() or not path.parent.is_dir()):
        raise invalid("checkpoint", owner, "a file in a folder that exists", checkpoint)


def _check_state(owner: str, model: RBM, state: TrainingState, **unused: object) -> None:
    if not isinstance(state, TrainingState) or state.method != owner:
        raise invalid("state", owner, f"what an earlier call of {owner} returned", state)
    alike = not isinstance(state, PTTState) or type(state.reservoir.trajectory.model) is type(model)
    if state.layers != state.layers_of(model) or not alike:
        raise invalid("state", owner, f"from a run on a {model.dtype.name} {model!r}", state.layers)
    for argument, value in unused.items():
        if value is not None:
            raise invalid(argument, owner, "None when `state` says where to go on from", value)


def _settings(
    owner: str, model: RBM, state: TrainingState | None, options: dict[str, object]
) -> Settings:
    if unknown := set(options) - {field.name for field in dataclasses.fields(Settings)}:
        raise TypeError(f"{owner}() got an unexpected keyword argument {min(unknown)!r}")
    given = {name: value for name, value in options.items() if value is not None}
    earlier = state.settings if state else Settings()
    settings = dataclasses.replace(earlier, **given)  # type: ignore[arg-type]
    settings.check(owner)
    if settings.bfloat16 and model.dtype != tf.float32:
        raise invalid("bfloat16", owner, "False for a float64 model", True)
    return settings


def _weighted_data(
    owner: str,
    model: RBM,
    data: Source,
    sample_weight: ArrayLike | None,
    moments: ArrayLike | None,
    state: TrainingState | None,
) -> tuple[Data, Weighting]:
    """Reads the data. Weights and moments that a call leaves out are those of `state`."""
    earlier = state.weighting if state else Weighting()
    kept = state.feed.data if state and state.feed else None
    reused = kept is not None and kept.dataset is data and sample_weight is None
    rows = kept if kept and reused else Data(model.visible, data, sample_weight, owner)
    if moments is not None:
        if not isinstance(model.visible, ExponentialFamily):
            raise invalid("moments", owner, f"None for a {model.visible!r}", moments)
        shape = rows.summary.moments.shape
        moments = arrays.finite_array("moments", owner, moments, shape, model.dtype)
    if rows.dataset is not None:
        spec = rows.dataset.element_spec
        has_weights = isinstance(spec, tuple) and len(spec) > 1
        new = Weighting(rows.dataset, has_weights, None, moments)
    else:
        packed, weights = rows.first_window()
        has_weights, unequal = sample_weight is not None, bool((weights < 1).any())
        checksum = None
        if unequal or earlier.weighted or moments is not None or earlier.moments is not None:
            checksum = zlib.crc32(rows.canonical(packed).data)
        new = Weighting(checksum, unequal, weights if unequal else None, moments)
    hint = "given for these rows, since `state` has that of others"
    if earlier.weighted and not has_weights:
        if new.rows != earlier.rows:
            allowed = f"{hint} (all ones for equal weights; in a dataset, as pairs)"
            raise invalid("sample_weight", owner, allowed, None)
        rows = Data(model.visible, data, earlier.sample_weight, owner)
        new = dataclasses.replace(earlier, moments=moments)
    if earlier.moments is not None and moments is None:
        if new.rows != earlier.rows:
            raise invalid("moments", owner, hint, None)
        new = dataclasses.replace(new, moments=earlier.moments)
    return rows, new


def _check_divisible(owner: str, argument: str, count: int, replicas: int) -> None:
    if count % replicas or not count:
        raise invalid(argument, owner, f"a multiple of the {replicas} replicas", count)


def _batch_size(owner: str, requested: int, data: Data, replicas: int) -> int:
    _check_divisible(owner, "batch_size", requested, replicas)
    available = data.summary.rows - data.summary.rows % replicas
    if not available:
        raise invalid("data", owner, "at least one row for each replica", data.summary.rows)
    return int(requested if data.endless else min(requested, available))


def _restore_or_assign(model: RBM, first: RBM, file: CheckpointFile | None) -> None:
    if file and os.path.exists(file.path):
        # In a strategy's scope, the variables that reading makes would wait for the other workers.
        first = outside_strategy(lambda: file.read(model))
    if first is not model:
        model.assign(first)


def _call_back(callback: Callback, model: RBM, state: TrainingState, last: LastUpdate) -> bool:
    """Returns whether the callback asks to stop."""
    if callback is None:
        return False
    answer = callback(
        model=model,
        optimizer=state.optimizer,
        state=state,
        iteration=state.iteration,
        batch=unpack(model.visible, last.packed),
        batch_weight=last.weights,
        gradient=last.gradient,
        chains=state.chains,
    )
    # A comparison of arrays counts; a loss or a list that a lambda happens to return does not.
    return answer is True or (getattr(answer, "dtype", tf.int32) == tf.bool and bool(answer))
