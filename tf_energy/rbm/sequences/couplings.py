"""The pairwise couplings that hidden units induce, and the contacts that they point to."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from tf_energy._checks import check_integer, invalid
from tf_energy.rbm.data import Data, unpack
from tf_energy.rbm.layers import Potts
from tf_energy.rbm.model import RBM
from tf_energy.rbm.sequences.alignment import Alignment, check_alignment, sequence_weights
from tf_energy.rbm.sequences.family import check_family_model
from tf_energy.rbm.sequences.statistics import check_pair_table

MIN_SEPARATION = 5

_RARE = 1e-3  # Added to frequencies, so that a letter that was never seen still counts a little.


def effective_couplings(model: RBM, alignment: Alignment, sample_weight: Any = None) -> np.ndarray:
    """Returns the couplings of the Potts model that is nearest to the RBM, `(L, q, L, q)`.

    They are `J_ij(a, b) = sum over units of w_i(a) w_j(b) <var(h | v)>`: the curvature of `log p`,
    averaged over the sequences. That is exact for Gaussian hidden units, and otherwise holds to
    second order in the weights. `J` is in the zero-sum gauge, and zero for `i = j`.

    Args:
        model: A model with a Potts visible layer of shape `(L, q)`.
        alignment: The sequences to average over.
        sample_weight: Their weights; by default `alignment.weights()`.
    """
    factors, _ = _factors(model, alignment, sample_weight, "effective_couplings")
    check_pair_table("model", "effective_couplings", model.visible.size)
    factors -= factors.mean(1, keepdims=True)
    couplings, sites = np.tensordot(factors, factors, (2, 2)), np.arange(len(factors))
    couplings[sites, :, sites] = 0
    return couplings


def contact_scores(
    model: RBM, alignment: Alignment, sample_weight: Any = None, *, apc: bool = True
) -> np.ndarray:
    """Returns a symmetric score for each pair of sites, `(L, L)`: high where they likely touch.

    The score is the sum of the absolute `effective_couplings` of two sites. Unlike the Frobenius
    norm, that favours many moderate couplings over one large one. The couplings of rare letters
    are mostly noise, so letters have shares `s` in proportion to the roots of their frequencies:
    couplings are centered under `s`, and `J(a, b)` is scaled by `sqrt(s(a) s(b))`.

    Args:
        model: A model with a Potts visible layer of shape `(L, q)`.
        alignment: The family.
        sample_weight: The weights of its sequences; by default `alignment.weights()`.
        apc: Whether to subtract the average product, `mean_i mean_j / mean`, which removes what
            a site shares with all others.
    """
    factors, weights = _factors(model, alignment, sample_weight, "contact_scores")
    shares = np.sqrt(alignment.frequencies(weights) + _RARE)[..., None].astype(factors.dtype)
    shares /= shares.sum(1, keepdims=True)
    factors = np.sqrt(shares) * (factors - (shares * factors).sum(1, keepdims=True))
    # One site at a time, so that the table of all couplings is never held.
    sizes = [abs(np.tensordot(factors, site, (2, 1))).sum((1, 2)) for site in factors]
    scores = np.triu(np.array(sizes, float), 1)
    scores += scores.T
    if apc and scores.any():
        means = scores.sum(1) / (len(scores) - 1)
        scores -= np.outer(means, means) / means.mean()
        np.fill_diagonal(scores, 0)
    return scores


def top_contacts(
    scores: Any, count: int | None = None, min_separation: int = MIN_SEPARATION
) -> pd.DataFrame:
    """Returns the best pairs first, as the columns `i`, `j` (from 0, `i < j`) and `score`.

    Args:
        scores: From `contact_scores`, `(L, L)`.
        count: The most pairs to return; by default `L`.
        min_separation: The least `j - i`. Neighbours along the chain touch in any fold.
    """
    owner, scores = "top_contacts", np.asarray(scores)
    if scores.ndim != 2 or len(scores) != scores.shape[1]:
        raise invalid("scores", owner, "a square matrix", scores.shape)
    count = len(scores) if count is None else check_integer("count", owner, count)
    i, j = np.triu_indices(len(scores), check_integer("min_separation", owner, min_separation))
    best = np.argsort(-scores[i, j], kind="stable")[:count]
    return pd.DataFrame({"i": i[best], "j": j[best], "score": scores[i, j][best]})


def _factors(
    model: RBM, alignment: Alignment, sample_weight: Any, owner: str
) -> tuple[np.ndarray, np.ndarray]:
    """Returns `(L, q, units)` whose products are the couplings, and the sequences' weights."""
    check_alignment(alignment, "alignment", owner)
    check_family_model(model, owner, alignment)
    if isinstance(model.hidden, Potts):
        raise invalid("model", owner, "one whose hidden units are not Potts units", model)
    weights = sequence_weights(alignment, sample_weight, owner)
    blocks = Data(model.visible, alignment, weights, owner).blocks()
    sums = [
        (np.tensordot(share, model.var_h_from_v(unpack(model.visible, rows)), 1), share.sum())
        for rows, share in blocks
    ]
    variances, total = map(sum, zip(*sums, strict=True))
    w = np.reshape(model.plain_weights(), (*model.visible.shape, -1))
    return w * np.sqrt(np.ravel(variances / total)).astype(w.dtype), weights
