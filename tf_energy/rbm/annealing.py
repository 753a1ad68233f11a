"""Annealed importance sampling, forward and reverse."""

from __future__ import annotations

import math

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from tf_energy._checks import check_integer, check_number, invalid
from tf_energy._progress import progress_bar
from tf_energy._runtime.steps import repeat
from tf_energy.rbm import arrays
from tf_energy.rbm.energy import States, map_rows
from tf_energy.rbm.layers import Discrete, Layer, Potts
from tf_energy.rbm.likelihood import checked_states
from tf_energy.rbm.model import RBM, check_model
from tf_energy.rbm.sampling import choose, draw_independent
from tf_energy.rbm.streams import Seed, Streams

_SWEEPS_A_CALL = 512
_SOFTENED_SITES = 2


def anneal(model0: RBM, model1: RBM, beta: float) -> RBM:
    """Interpolates the parameters of two models, as the path of `ais` does.

    The result's energy is the same mixture of their energies, unless they differ in `eta` or `xi`.

    Args:
        model0: The model at `beta` = 0.
        model1: The model at `beta` = 1, with layers of the same types and shapes.
        beta: How far to go from the first to the second.

    Returns:
        A new plain model.

    Example:
        >>> from tf_energy import rbm
        >>> start, end = rbm.BinaryRBM(1, 1), rbm.BinaryRBM([0], [0], [[2]])
        >>> float(rbm.anneal(start, end, 0.25).w[0, 0])
        0.5
    """
    start, end = path_ends(model0, model1, "anneal")
    beta = tf.constant(check_number("beta", "anneal", beta), start.dtype)
    return interpolate(start, end, beta).copy()


def ais(
    model0: RBM,
    model1: RBM,
    v0: States,
    betas: ArrayLike | None = None,
    *,
    nbetas: int = 10_000,
    seed: Seed = None,
    progress: bool = True,
) -> tf.Tensor:
    """Estimates the ratio of two partition functions by annealed importance sampling.

    Args:
        model0: Where the path starts.
        model1: Where it ends: a model with layers of the same types and shapes.
        v0: Samples of `model0`, `(*batch, *visible.shape)`. Each starts one chain.
        betas: The path, rising from 0 to 1.
        nbetas: The number of evenly spaced `betas`, if those are not given.
        seed: The same seed gives the same result.
        progress: Whether a long run shows a progress bar.

    Returns:
        A log weight for each chain, `(*batch,)`, whose exponential is unbiased for `Z1 / Z0`.
    """
    start, end = path_ends(model0, model1, "ais")
    v0, path = checked_states(model0, v0, "ais"), _path(betas, nbetas, "ais")
    weights = walk(start, end, v0, path, Streams.from_seed(seed), progress)[1]
    return weights + model0.delta_energy() - model1.delta_energy()


def aise(
    model: RBM,
    betas: ArrayLike | None = None,
    *,
    nbetas: int = 10_000,
    nsamples: int = 1,
    init: Layer | None = None,
    seed: Seed = None,
    progress: bool = True,
) -> tf.Tensor:
    """Estimates `log Z` by annealed importance sampling from independent units.

    `evidence` runs this and `raise_`, and adds error bars.

    Args:
        model: The model.
        betas: The path from independent units to the model, rising from 0 to 1.
        nbetas: The number of evenly spaced `betas`, if those are not given.
        nsamples: The number of chains.
        init: The visible layer at the start; by default the model's own. One that is fitted to
            the data, `initialize(model.visible.copy(), data)`, is usually much better.
        seed: The same seed gives the same result.
        progress: Whether a long run shows a progress bar.

    Returns:
        An estimate for each chain, `(nsamples,)`. Their exponential is unbiased for `Z`, so they
        are low on average. Pool them by the log of the mean of their exponentials.

    Example:
        >>> from tf_energy import rbm
        >>> model = rbm.BinaryRBM([0, 0, 0], [-3, 0], [[2, 0], [2, 0], [2, 0]])
        >>> estimates = rbm.aise(model, nbetas=1000, nsamples=4, seed=0)
        >>> bool(abs(estimates.numpy() - model.log_partition().numpy()).max() < 0.2)
        True
    """
    start, end = path_from_independent(model, init, "aise")
    path, streams = _path(betas, nbetas, "aise"), Streams.from_seed(seed)
    nsamples = check_integer("nsamples", "aise", nsamples)
    v0 = draw_independent(start.visible, nsamples, streams.fold(0))
    weights = walk(start, end, v0, path, streams.fold(1), progress)[1]
    return start.log_partition_zero_weight() + weights - model.delta_energy()


def raise_(
    model: RBM,
    v: States,
    betas: ArrayLike | None = None,
    *,
    nbetas: int = 10_000,
    init: Layer | None = None,
    seed: Seed = None,
    progress: bool = True,
) -> tf.Tensor:
    """Estimates `log Z` by reverse annealed importance sampling: the path of `aise`, backwards.

    Args:
        model: The model.
        v: Samples of the model, `(*batch, *visible.shape)`. Each starts one chain.
        betas: The path from independent units to the model, rising from 0 to 1.
        nbetas: The number of evenly spaced `betas`, if those are not given.
        init: The visible layer at the end of the walk, as for `aise`.
        seed: The same seed gives the same result.
        progress: Whether a long run shows a progress bar.

    Returns:
        An estimate `x` for each chain, `(*batch,)`. `exp(-x)` is unbiased for `1 / Z`, so they are
        high on average. Pool them by minus the log of the mean of `exp(-x)`.

    Example:
        >>> from tf_energy import rbm
        >>> model = rbm.BinaryRBM([0, 0, 0], [-3, 0], [[2, 0], [2, 0], [2, 0]])
        >>> estimates = rbm.raise_(model, [[1, 1, 1]] * 4, nbetas=1000, seed=0)
        >>> bool(abs(estimates.numpy() - model.log_partition().numpy()).max() < 0.2)
        True
    """
    start, end = path_from_independent(model, init, "raise_")
    v, path = checked_states(model, v, "raise_"), _path(betas, nbetas, "raise_")[::-1]
    weights = walk(start, end, v, path, Streams.from_seed(seed), progress)[1]
    return start.log_partition_zero_weight() - weights - model.delta_energy()


def _path(betas: ArrayLike | None, nbetas: int, owner: str) -> np.ndarray:
    if betas is None:
        return np.linspace(0, 1, check_integer("nbetas", owner, nbetas, 2))
    path = np.asarray(betas, np.float64)
    has_ends = path.ndim == 1 and len(path) > 1 and (path[0], path[-1]) == (0, 1)
    if not (has_ends and all(np.diff(path) >= 0)):
        raise invalid("betas", owner, "a sequence that rises from 0 to 1", path.tolist())
    return path


def path_ends(model0: RBM, model1: RBM, owner: str, argument: str = "model1") -> tuple[RBM, RBM]:
    """Returns plain views of two models that a straight path can join."""
    check_model(model0, owner)
    check_model(model1, owner)
    if not (_alike(model0.visible, model1.visible) and _alike(model0.hidden, model1.hidden)):
        allowed = f"{model0.dtype.name} with the layers of {model0!r}"
        raise invalid(argument, owner, allowed, model1)
    return _canonical(model0), _canonical(model1)


def path_from_independent(model: RBM, init: Layer | None, owner: str) -> tuple[RBM, RBM]:
    """The start has a scalar for weights, which spares `_sweeps` one product in three."""
    check_model(model, owner)
    init = model.visible if init is None else init
    if not _alike(model.visible, init):
        raise invalid("init", owner, f"a {model.dtype.name} layer like {model.visible!r}", init)
    end = _canonical(model)
    locations = {*end.hidden.field_names, "delta"} & set(end.hidden.parameters)
    hidden = end.hidden.replace(**dict.fromkeys(locations, tf.zeros(end.hidden.shape, end.dtype)))
    start = end.replace(visible=init.snapshot(), hidden=hidden, w=tf.zeros((), end.dtype))
    return with_positive_precisions(start), end


def _alike(layer: Layer, other: Layer) -> bool:
    return type(other) is type(layer) and (other.shape, other.dtype) == (layer.shape, layer.dtype)


def _canonical(model: RBM) -> RBM:
    return with_positive_precisions(model.snapshot().plain())


def with_positive_precisions(model: RBM) -> RBM:
    """Only the size of a precision matters, and a path between two signs would cross zero."""

    def positive(layer: Layer) -> Layer:
        precisions = (name for name, power in layer.scale_powers.items() if power == 2)
        return layer.replace(**{name: tf.abs(getattr(layer, name)) for name in precisions})

    return model.replace(visible=positive(model.visible), hidden=positive(model.hidden))


def interpolate(start: RBM, end: RBM, beta: tf.Tensor) -> RBM:
    """Returns the view that lies `beta` of the way from one view to another."""
    # In this form a parameter that both ends share stays exact, and cancels in the weights.
    pairs = zip(start.leaves(), end.leaves(), strict=True)
    return end.structure().view([a + beta * (b - a) for a, b in pairs])


@tf.autograph.experimental.do_not_convert
def walk(
    start: RBM,
    end: RBM,
    v: ArrayLike,
    path: np.ndarray,
    streams: Streams,
    progress: bool,
    *anchors: tf.Tensor,
) -> tuple[tf.Tensor, tf.Tensor]:
    """Sweeps `v` along a path between two plain views. Returns it with its log weights.

    With `anchors`, `(blocks, rows, *visible.shape)`, each sweep includes a `hop` to one block.
    """
    total, sweeps = tf.zeros((), tf.float64), len(path) - 1
    with progress_bar("AIS", sweeps, progress and tf.executing_eagerly(), "sweep") as bar:
        for first in range(0, sweeps, _SWEEPS_A_CALL):
            count = min(_SWEEPS_A_CALL, sweeps - first)
            betas = np.pad(path[first : first + count + 1], (0, _SWEEPS_A_CALL - count))
            arguments = start, tf.constant(betas, end.dtype), tf.constant(count), *anchors
            v, gain = map_rows(
                _sweeps, end, v, end.visible.shape, *arguments, streams=streams.fold(first)
            )
            total += gain
            bar.update(count)
    return v, tf.cast(total, end.dtype)


def hop(model: RBM, h: tf.Tensor, anchors: tf.Tensor, streams: Streams) -> tf.Tensor:
    """Kernel: a Metropolis step that proposes `h` given a random one of some visible states.

    The density of that mixture is known, so the step keeps the model's law. With rows of data for
    `anchors`, it finds modes that grow under the data, far from every chain.
    """
    offered, own_ratio, offered_ratio = propose_hop(model, h, anchors, streams)
    accepted = tf.math.log(streams.fold(2).uniform((), model.dtype)) < offered_ratio - own_ratio
    return choose(accepted, offered, h)


def propose_hop(
    model: RBM, h: tf.Tensor, anchors: tf.Tensor, streams: Streams
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Kernel: proposals, and at `h` and at them the log of `Z p` over the proposals' density."""
    hidden, inputs = model.hidden, model.inputs_h_from_v(anchors)
    if isinstance(hidden, Discrete):
        inputs = tf.concat([inputs, _softened(hidden, inputs)], 0)
    count = inputs.shape[0]
    chosen = tf.cast(streams.fold(0).uniform((), tf.float64) * count, tf.int32)
    offered = hidden.sample_from_inputs(tf.gather(inputs, chosen), streams.fold(1))
    both = tf.concat([h, offered], 0)
    # The hidden layer's own energy is in both densities, and cancels.
    fields = model.inputs_v_from_h(both)
    law = model.visible.cgf(fields)
    if model.offset_v is not None:
        law -= arrays.sum_last(fields * model.offset_v, len(model.visible.shape))
    rows, columns = (arrays.to_matrix(x, hidden.shape) for x in (both, inputs))
    mixture = tf.matmul(rows, columns, transpose_b=True) - hidden.cgf(inputs)
    ratios = tf.split(law - tf.reduce_logsumexp(mixture, 1) + math.log(count), 2)
    return offered, ratios[0], ratios[1]


def _softened(hidden: Discrete, inputs: tf.Tensor) -> tf.Tensor:
    """Weakens saturated inputs until a few sites of each row differ from their likeliest state.

    Training also grows spurious modes, a flipped hidden unit or two away from those of the data.
    Gibbs sweeps do not reach them, since the visible state pins the hidden one.
    """
    others = hidden.num_sites * (hidden.colors - 1)
    gap = math.log(max(others / _SOFTENED_SITES, 2))
    fields = inputs + sum(getattr(hidden, name) for name in hidden.field_names)
    if isinstance(hidden, Potts):
        return inputs + tf.nn.relu(tf.reduce_max(fields, -1, keepdims=True) - gap - fields)
    limit = gap / (max(hidden.values) - min(hidden.values))
    return inputs + tf.clip_by_value(fields, -limit, limit) - fields


def _sweeps(
    end: RBM,
    v: tf.Tensor,
    start: RBM,
    betas: tf.Tensor,
    count: tf.Tensor,
    *anchors: tf.Tensor,
    streams: Streams,
) -> tuple[tf.Tensor, tf.Tensor]:
    """Takes `count` steps along `betas`. Returns the new `v` and the float64 gain in log weight."""
    coupled = start.w.shape == end.w.shape

    def step(index: tf.Tensor, state: tuple[tf.Tensor, tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
        v, total = state
        before, after = betas[index], betas[index + 1]
        old, new = interpolate(start, end, before), interpolate(start, end, after)
        base = start.inputs_h_from_v(v) if coupled else 0.0
        slope = end.inputs_h_from_v(v) - base
        inputs = base + after * slope
        gain = new.hidden.cgf_above(inputs, old.hidden, base + before * slope)
        gain += old.visible.energy_above(new.visible, v)
        h = new.hidden.sample_from_inputs(inputs, streams.fold(index).fold(0))
        for blocks in anchors:
            h = hop(new, h, blocks[index % blocks.shape[0]], streams.fold(index).fold(2))
        inputs = new.inputs_v_from_h(h) if coupled else after * end.inputs_v_from_h(h)
        v = new.visible.sample_from_inputs(inputs, streams.fold(index).fold(1))
        return v, total + tf.cast(gain, tf.float64)

    return repeat(count, step, (v, tf.zeros_like(streams.keys, tf.float64)))
