"""Which sites touch: scores from an alignment or from an RBM, and how well they do."""

from __future__ import annotations

import logging

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.ndimage import correlate
from scipy.stats import median_abs_deviation

from tf_energy._checks import check_integer, invalid
from tf_energy.rbm.alphabets import GAP
from tf_energy.rbm.data import Data
from tf_energy.rbm.layers import Potts
from tf_energy.rbm.model import RBM
from tf_energy.rbm.sequences.alignment import Alignment, check_alignment, sequence_weights
from tf_energy.rbm.sequences.family import in_model_alphabet
from tf_energy.rbm.sequences.potts import fit_couplings
from tf_energy.rbm.sequences.statistics import check_pair_table
from tf_energy.rbm.sequences.structures import Contacts

_logger = logging.getLogger(__name__)

MIN_SEPARATION = 5

_RARE = 1e-3  # Added to frequencies, so that a letter that was never seen still counts a little.
_PENALTY = 0.01  # For each input of a site's regression, as in plmc.
_SUPPORT, _MOST_SUPPORT = 1.25, 16.0  # Neighbours' share in a score, and the most that one counts.


def predict_contacts(
    alignment: Alignment,
    sample_weight: ArrayLike | None = None,
    *,
    smooth: bool = True,
    progress: bool = True,
) -> np.ndarray:
    """Predicts which sites touch, from the alignment alone.

    It fits a pairwise Potts model by pseudolikelihood, and takes the Frobenius norm of each pair's
    couplings, without gaps and less the average product. The same alignment gives the same scores.

    >>> from tf_energy import rbm
    >>> family = rbm.simulate_family(500, sites=12, contacts=1, alphabet="rna", seed=0)
    >>> best = rbm.top_contacts(rbm.predict_contacts(family.alignment), 1)
    >>> best[["i", "j"]].to_numpy().tolist() == family.contacts.tolist()
    True

    Args:
        alignment: The family, of at most 25,000 sites times letters.
        sample_weight: `(n,)`; by default `alignment.weights()`. Only ratios matter.
        smooth: Whether a pair gains from the scores of the pairs around it, as contacts in a folded
            chain come in patches. Turn it off if adjacent sites are not adjacent residues.
        progress: Whether a long run shows a progress bar.

    Returns:
        Symmetric scores `(L, L)` for `top_contacts`, in units of the spread among all pairs.
    """
    owner = "predict_contacts"
    check_alignment(alignment, "alignment", owner)
    length, colors = alignment.length, len(alignment.alphabet)
    check_pair_table("alignment", owner, length * colors)
    if length < 2 or not (alignment.codes != alignment.codes[0]).any():
        raise invalid(
            "alignment", owner, "of two or more sites, and sequences that differ", alignment
        )
    weights = sequence_weights(alignment, sample_weight, owner, progress)
    gap = alignment.alphabet.index(GAP) if GAP in alignment.alphabet and colors > 2 else None
    penalty = _PENALTY * (colors - 1) * length
    weights = weights / weights.max()
    if weights.sum() < length:
        message = "Contacts from %.0f effective sequences for %d sites are mostly noise."
        _logger.warning(message, weights.sum(), length)
    couplings = fit_couplings(alignment.codes, weights, colors, gap, penalty, progress)

    def norms(site: int) -> np.ndarray:
        both = couplings[site] + couplings[:, :, site].transpose(2, 0, 1)
        both -= both.mean(0)
        return np.linalg.norm(both - both.mean(2, keepdims=True), axis=(0, 2))

    scores = _less_average_product(np.array([norms(site) for site in range(length)], float))
    pairs = scores[np.triu_indices(length, 1)]
    spread = max(median_abs_deviation(pairs, scale="normal"), pairs.std() / 10) or 1
    scores = (scores - np.median(pairs)) / spread
    scores = scores + _SUPPORT * _neighborhood(scores) if smooth else scores
    scores = np.triu(scores, 1)
    return scores + scores.T


def effective_couplings(
    model: RBM, alignment: Alignment, sample_weight: ArrayLike | None = None
) -> np.ndarray:
    """Finds the couplings of the pairwise Potts model that is nearest to an RBM.

    They are `J_ij(a, b) = sum over units of w_i(a) w_j(b) <var(h | v)>`: the curvature of `log p`,
    averaged over the sequences. That is exact for Gaussian hidden units, and otherwise holds to
    second order in the weights. `J` is in the zero-sum gauge, and zero for `i = j`.

    >>> from tf_energy import rbm
    >>> model = rbm.RBM(rbm.Potts(shape=(2, 2)), rbm.Gaussian(shape=(1,)), [[[1], [-1]]] * 2)
    >>> family = rbm.Alignment.from_sequences(["HH", "PP"], "HP")
    >>> rbm.effective_couplings(model, family, [1, 1])[0, :, 1].tolist()
    [[1.0, -1.0], [-1.0, 1.0]]

    Args:
        model: A model with a Potts visible layer of shape `(L, q)`.
        alignment: The sequences to average over.
        sample_weight: Their weights; by default `alignment.weights()`.

    Returns:
        `J[i, a, j, b]` for letter `a` at site `i` and `b` at `j`, `(L, q, L, q)`.
    """
    factors, _ = _factors(model, alignment, sample_weight, "effective_couplings")
    check_pair_table("model", "effective_couplings", model.visible.size)
    factors -= factors.mean(1, keepdims=True)
    couplings, sites = np.tensordot(factors, factors, (2, 2)), np.arange(len(factors))
    couplings[sites, :, sites] = 0
    return couplings


def contact_scores(
    model: RBM, alignment: Alignment, sample_weight: ArrayLike | None = None, *, apc: bool = True
) -> np.ndarray:
    """Scores each pair of sites by how strongly an RBM couples them.

    This shows what an RBM has learned; `predict_contacts` is more accurate. The score is the
    sum of the absolute `effective_couplings` of two sites. The couplings of rare letters
    are mostly noise, so letters have shares `s` in proportion to the roots of their frequencies:
    couplings are centered under `s`, and `J(a, b)` is scaled by `sqrt(s(a) s(b))`.

    >>> from tf_energy import rbm
    >>> w = [[[1], [-1]], [[0], [0]], [[1], [-1]]]  # One unit joins sites 0 and 2.
    >>> model = rbm.RBM(rbm.Potts(shape=(3, 2)), rbm.Gaussian(shape=(1,)), w)
    >>> scores = rbm.contact_scores(model, rbm.Alignment.from_sequences(["HHH", "PHP"], "HP"))
    >>> rbm.top_contacts(scores, 1, min_separation=1)[["i", "j"]].to_numpy().tolist()
    [[0, 2]]

    Args:
        model: A model with a Potts visible layer of shape `(L, q)`.
        alignment: The family.
        sample_weight: The weights of its sequences; by default `alignment.weights()`.
        apc: Whether to subtract the average product, `mean_i mean_j / mean`, which removes what
            a site shares with all others.

    Returns:
        Symmetric scores `(L, L)` for `top_contacts`, high where two sites likely touch.
    """
    factors, weights = _factors(model, alignment, sample_weight, "contact_scores")
    frequencies = in_model_alphabet(model, alignment, "contact_scores").frequencies(weights)
    shares = np.sqrt(frequencies + _RARE)[..., None].astype(factors.dtype)
    shares /= shares.sum(1, keepdims=True)
    factors = np.sqrt(shares) * (factors - (shares * factors).sum(1, keepdims=True))
    # One site at a time, so that the table of all couplings is never held.
    sizes = [abs(np.tensordot(factors, site, (2, 1))).sum((1, 2)) for site in factors]
    scores = np.triu(np.array(sizes, float), 1)
    scores += scores.T
    return _less_average_product(scores) if apc else scores


def top_contacts(
    scores: ArrayLike,
    count: int | None = None,
    min_separation: int = MIN_SEPARATION,
    site_numbers: ArrayLike | None = None,
) -> pd.DataFrame:
    """Lists the pairs of sites that score highest.

    >>> from tf_energy import rbm
    >>> rbm.top_contacts([[0, 1, 7], [1, 0, 3], [7, 3, 0]], count=2, min_separation=1)
       i  j  score
    0  0  2      7
    1  1  2      3

    Args:
        scores: From `predict_contacts` or `contact_scores`, `(L, L)`.
        count: The most pairs to return; by default `L`.
        min_separation: The least `j - i`. Neighbours along the chain touch in any fold.
        site_numbers: The residue number of each site, `(L,)`, such as `alignment.site_numbers`.

    Returns:
        A table, best first, of the sites `i` and `j` (from 0, `i < j`) and their `score`. With
        `site_numbers`, it also has `residue_i` and `residue_j`.
    """
    owner, scores = "top_contacts", np.asarray(scores)
    if scores.ndim != 2 or len(scores) != scores.shape[1]:
        raise invalid("scores", owner, "a square matrix", scores.shape)
    count = len(scores) if count is None else check_integer("count", owner, count)
    i, j = np.triu_indices(len(scores), check_integer("min_separation", owner, min_separation))
    best = np.argsort(-scores[i, j].astype(float), kind="stable")[:count]
    table = pd.DataFrame({"i": i[best], "j": j[best], "score": scores[i, j][best]})
    if site_numbers is None:
        return table
    if (numbers := np.asarray(site_numbers)).shape != scores.shape[:1]:
        raise invalid("site_numbers", owner, f"{len(scores)} numbers", site_numbers)
    return table.assign(residue_i=numbers[i[best]], residue_j=numbers[j[best]])


def contact_precision(
    scores: ArrayLike,
    contacts: Contacts | ArrayLike,
    count: int | None = None,
    min_separation: int = MIN_SEPARATION,
) -> pd.DataFrame:
    """Judges the best pairs against the true contacts.

    >>> from tf_energy import rbm
    >>> scores = [[0, 1, 7], [1, 0, 3], [7, 3, 0]]
    >>> rbm.contact_precision(scores, [(0, 2)], count=2, min_separation=1)["precision"].tolist()
    [1.0, 0.5]

    Args:
        scores: From `predict_contacts` or `contact_scores`, `(L, L)`.
        contacts: From `read_contacts`, or the pairs of sites `(k, 2)`, from 0. A pair with a site
            that the structure lacks is neither right nor wrong, and is left out.
        count: The most pairs to judge; by default `L`.
        min_separation: As for `top_contacts`.

    Returns:
        The table of `top_contacts`, indexed by rank from 1, with the columns `contact` and
        `precision`: the share of contacts among the pairs down to that rank.
    """
    owner, length = "contact_precision", len(np.atleast_1d(scores))
    ranked = top_contacts(scores, length**2, min_separation)
    touching = np.zeros((length, length), bool)
    touching[tuple(contact_pairs(contacts, length, owner).T)] = True
    if isinstance(contacts, Contacts):
        ranked = ranked[np.isfinite(contacts.distances[ranked["i"], ranked["j"]])]
    best = ranked.head(length if count is None else check_integer("count", owner, count))
    best.index = pd.RangeIndex(1, len(best) + 1, name="rank")
    hits = touching[best["i"], best["j"]]
    return best.assign(contact=hits, precision=hits.cumsum() / best.index.to_numpy())


def contact_pairs(contacts: Contacts | ArrayLike, length: int, owner: str) -> np.ndarray:
    """Returns the checked pairs `(k, 2)`, each with its smaller site first."""
    if isinstance(contacts, Contacts) and len(contacts.distances) != length:
        raise invalid("contacts", owner, f"of {length} sites", len(contacts.distances))
    pairs = contacts.pairs if isinstance(contacts, Contacts) else np.asarray(contacts)
    if pairs.shape[1:] != (2,) or not np.isin(pairs, range(length)).all():
        raise invalid("contacts", owner, f"pairs of sites from 0 to {length - 1}, (k, 2)", contacts)
    return np.sort(pairs.astype(int), 1)


def _less_average_product(scores: np.ndarray) -> np.ndarray:
    if scores.any():
        means = scores.sum(1) / (len(scores) - 1)
        scores = scores - np.outer(means, means) / means.mean()
        np.fill_diagonal(scores, 0)
    return scores


def _neighborhood(scores: np.ndarray) -> np.ndarray:
    """The mean score around each pair: half from the eight next to it, half from a helical turn."""
    offsets = np.square(np.arange(-4, 5))
    squares = offsets[:, None] + offsets
    adjacent, wide = (squares > 0) & (squares <= 2), (squares > 0) * np.exp(-squares / 8)
    kernel = (adjacent / adjacent.sum() + wide / wide.sum()) / 2
    # Neighbours along the chain covary in any fold, and one strong pair must not carry others.
    evidence = np.triu(np.clip(scores, -_MOST_SUPPORT, _MOST_SUPPORT), 3)
    return correlate(evidence + evidence.T, kernel, mode="constant")


def _factors(
    model: RBM, alignment: Alignment, sample_weight: ArrayLike | None, owner: str
) -> tuple[np.ndarray, np.ndarray]:
    """Returns `(L, q, units)` whose products are the couplings, and the sequences' weights."""
    alignment = in_model_alphabet(model, alignment, owner)
    if isinstance(model.hidden, Potts):
        raise invalid("model", owner, "one whose hidden units are not Potts units", model)
    weights = sequence_weights(alignment, sample_weight, owner)
    blocks = Data(model.visible, alignment, None, owner).states()
    variances = np.average(np.concatenate([model.var_h_from_v(v) for v, _ in blocks]), 0, weights)
    w = np.reshape(model.plain_weights(), (*model.visible.shape, -1))
    return w * np.sqrt(np.ravel(variances)).astype(w.dtype), weights
