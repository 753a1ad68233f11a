"""A model of a family in one call, and new sequences from it."""

from __future__ import annotations

import math

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike
from scipy.special import logsumexp

from tf_energy._checks import check_integer, check_number, invalid
from tf_energy._progress import progress_bar
from tf_energy.rbm.alphabets import GAP, codes_for
from tf_energy.rbm.arrays import block_rows
from tf_energy.rbm.data import Data
from tf_energy.rbm.diagnostics import History
from tf_energy.rbm.initialization import initialize
from tf_energy.rbm.layers import Potts, dReLU
from tf_energy.rbm.metropolis_chains import sample_at_temperature
from tf_energy.rbm.model import RBM, StandardizedRBM, check_model
from tf_energy.rbm.sampling import draw_independent
from tf_energy.rbm.sequences.alignment import Alignment, check_alignment, sequence_weights
from tf_energy.rbm.streams import Seed, Streams
from tf_energy.rbm.training import pcd

_LEARNING_RATE = 0.002
_STEPS = 3  # With one, the chains lag, and the likelihood varies widely from run to run.
_EPSILON = 0.1  # Added to variances, so that the weights of rare letters move fast but not wildly.
_L2L1_WEIGHTS = 8.0
_L2_WEIGHTS, _L2_FIELDS = 0.05, 0.15  # For each letter past the first: more letters, fewer counts.
_SIMILARITY = 1.5  # The weight of substitution log-odds in the prior mean of the fields.
_UPDATES_BETWEEN_RECORDS = 20


def fit_family(
    alignment: Alignment,
    hidden: int = 200,
    *,
    iters: int = 3000,
    sample_weight: ArrayLike | None = None,
    history: History | None = None,
    seed: Seed = None,
    **options: object,
) -> StandardizedRBM:
    """Returns a Potts-dReLU model that is trained on an alignment, with defaults for families.

    Sequences are weighted by identity. An L1-squared penalty keeps the weights sparse, in the
    zero-sum gauge and against hidden units of variance 1 (Tubiana, Cocco and Monasson, 2019).
    An L2 penalty spreads couplings over the letters of two sites. Another draws the fields toward
    letters that resemble those seen at the site, which matters most in a shallow family.

    >>> from tf_energy import rbm
    >>> family = rbm.simulate_family(200, sites=8, contacts=2, alphabet="rna", seed=0).alignment
    >>> model = rbm.fit_family(family, hidden=4, iters=20, seed=0)
    >>> model.alphabet, rbm.mutation_scores(model, "ACGUACGU").shape
    ('-ACGU', (8, 5))

    Args:
        alignment: The family.
        hidden: The number of hidden units.
        iters: The number of updates, over which the learning rate falls to zero.
        sample_weight: `(n,)`; by default `alignment.weights()`. Their sum over their maximum is
            the effective number of sequences, and fewer get stronger penalties.
        history: Records learning curves and checkpoints, the final model included.
        seed: The same seed gives the same model.
        **options: Those of `pcd`, such as `l2l1_weights`, `steps`, `checkpoint` or `progress`.

    Returns:
        The model, which keeps the alphabet and the site numbers of the alignment.
    """
    owner = "fit_family"
    check_alignment(alignment, "alignment", owner)
    if len(alignment) < 2:
        raise invalid("alignment", owner, "a family of two or more sequences", alignment)
    hidden, iters = check_integer("hidden", owner, hidden), check_integer("iters", owner, iters)
    if history is not None and (not isinstance(history, History) or "callback" in options):
        raise invalid("history", owner, "a History, in place of any `callback`", history)
    weights = sequence_weights(alignment, sample_weight, owner, bool(options.get("progress", True)))
    effective, letters = float(weights.sum() / weights.max()), len(alignment.alphabet) - 1
    schedule = keras.optimizers.schedules.CosineDecay(_LEARNING_RATE, iters)
    defaults: dict[str, object] = {
        "optimizer": keras.optimizers.Adam(schedule),
        "steps": _STEPS,
        "epsilon_v": _EPSILON,
        # The noise in a measured correlation, which a penalty must outweigh, falls as this root.
        "l2l1_weights": _L2L1_WEIGHTS / math.sqrt(effective),
        "l2_weights": _L2_WEIGHTS * letters / math.sqrt(effective),
        "l2_fields": _L2_FIELDS * letters / effective,
    }
    # A penalty around a mean other than zero has the gradient of one around zero, plus a constant.
    pull = check_number("l2_fields", owner, (defaults | options)["l2_fields"] or 0, 0)
    frequencies = alignment.frequencies(weights)
    odds = _substitution_log_odds(frequencies * effective, alignment.alphabet)
    defaults["moments"] = (frequencies + pull * _SIMILARITY * odds)[None]
    if history is not None:
        defaults |= {"callback": history, "callback_every": _UPDATES_BETWEEN_RECORDS}
    visible = Potts(shape=(alignment.length, len(alignment.alphabet)))
    model = StandardizedRBM(visible, dReLU(shape=(hidden,)))
    initialize(visible, alignment, weights, epsilon=1 / (effective + 2))
    # `pcd` draws the weights, once it has set the scales that they should suit.
    options = defaults | options | {"iters": iters, "sample_weight": weights, "seed": seed}
    state = pcd(model, alignment, **options)  # type: ignore[arg-type]
    if history is not None:
        history.record(model, state.iteration)
    return model


def sample_sequences(
    model: RBM,
    alignment: Alignment,
    count: int = 1000,
    *,
    temperature: float = 1.0,
    steps: int = 1000,
    seed: Seed = None,
    progress: bool = True,
) -> Alignment:
    """Draws new sequences, each the end of a Gibbs chain of its own.

    Chains start from independent letters at the frequencies of the family, so every correlation in
    the result comes from the model.

    >>> from tf_energy import rbm
    >>> family = rbm.Alignment.from_sequences(["ACGU", "ACGA"])
    >>> model = rbm.initialize(rbm.RBM(rbm.Potts(shape=(4, 5)), rbm.dReLU(shape=(2,))), family)
    >>> rbm.sample_sequences(model, family, count=3, steps=10, seed=0)
    <Alignment of 3 sequences x 4 sites, rna>

    Args:
        model: A model with a Potts visible layer of shape `(L, q)`.
        alignment: The family.
        count: The number of sequences.
        temperature: The law is `p(v)^(1 / temperature)`. Below 1, sequences are more probable and
            less diverse.
        steps: The sweeps of each chain.
        seed: The same seed gives the same sequences.
        progress: Whether a long run shows a progress bar.

    Returns:
        The sequences `sample_1`, `sample_2`, ..., with the letters and numbers of `alignment`.
    """
    owner = "sample_sequences"
    family = in_model_alphabet(model, alignment, owner)
    count, steps = check_integer("count", owner, count), check_integer("steps", owner, steps, 0)
    temperature = check_number("temperature", owner, temperature, 0.01, 100)
    layer, streams, parts = model.visible, Streams.from_seed(seed), []
    frequencies = family.frequencies(np.ones(len(family)))
    profile = layer.initialized(frequencies, frequencies * (1 - frequencies))
    block = block_rows(4 * layer.size)
    with progress_bar("Sampling", count, progress, "sequence") as bar:
        for first in range(0, count, block):
            seeds, size = streams.fold(first), min(block, count - first)
            v = draw_independent(profile, size, seeds.fold(0))
            if temperature == 1:
                v = model.sample_v_from_v(v, steps, seeds.fold(1))
            else:
                v = sample_at_temperature(model, v, temperature, steps, seeds.fold(1))
            parts.append(np.argmax(v, -1))
            bar.update(size)
    names = (f"sample_{number}" for number in range(1, count + 1))
    numbers = model.site_numbers if family.site_numbers is None else family.site_numbers
    samples = Alignment(np.concatenate(parts), family.alphabet, names, site_numbers=numbers)
    return samples.with_alphabet(alignment.alphabet)


def unit_importance(
    model: RBM, alignment: Alignment, sample_weight: ArrayLike | None = None
) -> np.ndarray:
    """Measures how much the model would lose if each hidden unit were held at its mean.

    That is the Kullback-Leibler divergence from the model to the one without the unit, with the
    family's sequences standing for samples. It is the same in every gauge.

    >>> from tf_energy import rbm
    >>> model = rbm.RBM(rbm.Potts(shape=(2, 2)), rbm.Gaussian(shape=(1,)), [[[1], [-1]]] * 2)
    >>> family = rbm.Alignment.from_sequences(["HH", "PP"], "HP")
    >>> rbm.unit_importance(model, family, [1, 1]).shape
    (1,)

    Args:
        model: A model with a Potts visible layer of shape `(L, q)`.
        alignment: The family.
        sample_weight: The weights of its sequences; by default `alignment.weights()`.

    Returns:
        Nats a sequence, at least 0, `hidden.site_shape`.
    """
    inputs, weights = unit_inputs(model, alignment, sample_weight, "unit_importance")
    hidden = model.plain().hidden.astype(tf.float64)
    shares = np.reshape(weights / weights.sum(), (-1, *[1] * len(hidden.site_shape)))
    linear = inputs * np.average(hidden.mean_from_inputs(inputs), 0, weights)
    gains = hidden.cgfs(inputs).numpy() - (linear.sum(-1) if isinstance(hidden, Potts) else linear)
    return np.maximum((shares * gains).sum(0) + logsumexp(-gains, 0, shares), 0)


def unit_inputs(
    model: RBM, alignment: Alignment, sample_weight: ArrayLike | None, owner: str
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the plain model's hidden inputs `(n, *hidden.shape)`, and the sequences' weights."""
    alignment, plain = in_model_alphabet(model, alignment, owner), model.plain()
    weights = sequence_weights(alignment, sample_weight, owner)
    blocks = Data(model.visible, alignment, None, owner).states()
    return np.concatenate([plain.inputs_h_from_v(v) for v, _ in blocks]), weights


def check_family_model(model: RBM, owner: str) -> None:
    """Raises unless the visible layer is a row of Potts sites."""
    check_model(model, owner)
    if not isinstance(model.visible, Potts) or len(model.visible.shape) != 2:
        raise invalid("model", owner, "one with a Potts visible layer of shape (L, q)", model)


def in_model_alphabet(model: RBM, alignment: Alignment, owner: str) -> Alignment:
    """Returns an alignment that suits a family's model, with its codes in the model's order."""
    check_alignment(alignment, "alignment", owner)
    check_family_model(model, owner)
    codes_for(alignment, model.visible.labels, model.visible.shape, owner)
    return alignment.with_alphabet(model.alphabet or alignment.alphabet)


def _substitution_log_odds(counts: np.ndarray, alphabet: str) -> np.ndarray:
    """How well each letter would replace those of each site, `(L, q)`, with a sum of zero.

    As in BLOSUM, letters are alike if they often share a column, here one of the family itself.
    """
    residues = np.array([letter != GAP for letter in alphabet])
    seen = counts[:, residues] + 1 / residues.sum()
    profiles = seen / seen.sum(1, keepdims=True)
    pairs = seen.T @ profiles
    scores = np.log(profiles @ (pairs / np.outer(pairs.sum(1), pairs.sum(0))))
    odds = np.zeros_like(counts)
    odds[:, residues] = scores - scores.mean(1, keepdims=True)
    return odds
