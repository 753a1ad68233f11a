"""A made-up family whose contacts and probabilities are known."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tf_energy._checks import check_integer, check_number, invalid
from tf_energy.rbm import alphabets
from tf_energy.rbm.sequences.alignment import Alignment
from tf_energy.rbm.sequences.contacts import MIN_SEPARATION


class SimulatedFamily(NamedTuple):
    """What `simulate_family` returns.

    Attributes:
        alignment: Independent draws, named `simulated_1`, `simulated_2`, ...
        contacts: The coupled pairs of sites `(k, 2)`, numbered from 0, the smaller first.
        log_probability: That of each sequence under the true law, `(n,)`.
    """

    alignment: Alignment
    contacts: np.ndarray
    log_probability: np.ndarray


def simulate_family(
    sequences: int = 2000,
    sites: int = 30,
    contacts: int = 15,
    *,
    alphabet: str = "protein",
    strength: float = 0.5,
    seed: int | None = None,
) -> SimulatedFamily:
    """Draws sequences from a Potts model with planted contacts.

    Every site has a random profile. The contacts form a forest, so that sampling is exact, and
    chains of them correlate sites that do not touch. There is no phylogeny.

    >>> from tf_energy import rbm
    >>> family = rbm.simulate_family(100, sites=12, contacts=3, seed=0)
    >>> family.alignment, family.contacts.shape
    (<Alignment of 100 sequences x 12 sites, protein>, (3, 2))

    Args:
        sequences: The number of sequences.
        sites: Their length.
        contacts: The number of coupled pairs, each at least 5 sites apart.
        alphabet: "protein", "rna", "dna" or your own letters.
        strength: How often a site takes the letter that suits its partner's, from 0 to 1.
        seed: The same seed gives the same family.

    Returns:
        The sequences, the planted contacts, and the true log probability of each sequence.
    """
    owner, rng = "simulate_family", np.random.default_rng(seed)
    count = check_integer("sequences", owner, sequences)
    sites = check_integer("sites", owner, sites)
    strength = check_number("strength", owner, strength, 0, 1)
    letters = alphabets.letters_of(alphabet, owner)
    order = rng.permutation(sites)
    parents = _forest(order, check_integer("contacts", owner, contacts, 0), rng)

    profiles = rng.dirichlet(np.full(len(letters), 5 / len(letters)), sites) + 0.001
    profiles[:, [letter == alphabets.GAP for letter in letters]] *= 0.05
    profiles /= profiles.sum(1, keepdims=True)
    codes, log_probability = np.zeros((count, sites), int), np.zeros(count)
    for site in order:
        law = np.tile(profiles[site], (count, 1))
        if site in parents:
            # The k-th most common letter of one site suits the k-th most common of the other.
            suited = profiles[site].argsort()[profiles[parents[site]].argsort().argsort()]
            law *= 1 - strength
            law[np.arange(count), suited[codes[:, parents[site]]]] += strength
        codes[:, site] = rng.multinomial(1, law).argmax(1)
        log_probability += np.log(law[np.arange(count), codes[:, site]])
    names = [f"simulated_{number}" for number in range(1, count + 1)]
    pairs = np.array(sorted(map(sorted, parents.items())), int).reshape(-1, 2)
    return SimulatedFamily(Alignment(codes, letters, names), pairs, log_probability)


def _forest(order: np.ndarray, contacts: int, rng: np.random.Generator) -> dict[int, int]:
    """Gives some sites a partner that comes earlier in `order`, and has few others."""
    parents: dict[int, int] = {}
    degrees = np.zeros(len(order), int)
    for place in range(len(order) - 1, 0, -1):
        site, earlier = order[place], order[:place]
        far = earlier[abs(earlier - site) >= MIN_SEPARATION]
        if len(parents) < contacts and len(far):
            parents[site] = rng.choice(far[degrees[far] == degrees[far].min()])
            degrees[[site, parents[site]]] += 1
    if len(parents) < contacts:
        allowed = f"at most {len(parents)} for these {len(order)} sites"
        raise invalid("contacts", "simulate_family", allowed, contacts)
    return parents
