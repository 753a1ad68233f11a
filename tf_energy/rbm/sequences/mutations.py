"""The effects of mutations: every single substitution at once, or variants by name."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable

import numpy as np
import tensorflow as tf

from tf_energy._checks import brief, check_choice, invalid
from tf_energy.rbm import alphabets
from tf_energy.rbm.compiler import block_rows, map_rows
from tf_energy.rbm.energy import States
from tf_energy.rbm.likelihood import checked_states
from tf_energy.rbm.model import RBM
from tf_energy.rbm.sequences.alignment import Alignment, one_sequence
from tf_energy.rbm.sequences.family import check_family_model, for_model

_logger = logging.getLogger(__name__)

_SUBSTITUTION = re.compile(r"(\D)(-?\d+)(\D)", re.ASCII)
_SEPARATORS = re.compile(r"[\s:,;/+]+")
_HGVS = re.compile(r"P\.[\[(]*(.*?)[\])]*")
_RESIDUES = "ALA CYS ASP GLU PHE GLY HIS ILE LYS LEU MET ASN PRO GLN ARG SER THR VAL TRP TYR"
_ONE_LETTER = dict(zip(_RESIDUES.split(), alphabets.ALPHABETS["protein"][1:], strict=True), TER="*")


def score_variants(
    model: RBM, wild_type: Alignment | str, variants: Iterable[str], *, unscorable: str = "raise"
) -> np.ndarray:
    """Scores named mutants, such as "H24A" and the double mutant "A42G:L57P".

    The numbers are the `site_numbers` of the wild type or else of the model. Without either, they
    count the wild type's residues, from the 21 of a name like "name/21-280" or else from 1.

    >>> from tf_energy import rbm
    >>> model = rbm.RBM(rbm.Potts([[0.0, 0.0], [0.0, 2.0]]), rbm.Binary(shape=(1,)))
    >>> model.set_alphabet("HP", site_numbers=[21, 22])
    >>> rbm.score_variants(model, "HH", ["H21P", "H21P:H22P"])
    array([0., 2.])

    Args:
        model: A model of a family.
        wild_type: A string of the model's `L` sites, or one row of an alignment. A model with
            `site_numbers` also takes the whole protein, or the stretch from its first site to its
            last.
        variants: The names. Substitutions are joined by any of ":,;/+" or a space. "WT" is the
            wild type, and "H24-" a gap. HGVS names, such as "p.His24Ala", are read too.
        unscorable: "nan" scores NaN, and "raise" refuses, a variant that is beyond the model: one
            with a stop codon, or at a residue that the model lacks.

    Returns:
        `log p(variant) - log p(wild type)`, `(len(variants),)`: exact, with all epistasis.

    Raises:
        ValueError: A name cannot be read, has another letter than the wild type, or is unscorable.
            The message gives the name.
    """
    owner = "score_variants"
    check_family_model(model, owner)
    check_choice("unscorable", owner, unscorable, ("raise", "nan"))
    wild = _at_sites(model, one_sequence(wild_type, model.alphabet, "wild_type", owner))
    if wild.length != (length := model.visible.shape[0]):
        allowed = f"the model's {length} sites, the whole protein, or its row, alignment[name]"
        raise invalid("wild_type", owner, allowed, f"{wild.length} letters")
    wild = for_model(model, wild, owner)
    site_of = _sites_by_number(
        wild, model.site_numbers if wild.site_numbers is None else wild.site_numbers
    )
    names = [variants] if isinstance(variants, str) else list(variants)
    codes = np.repeat(wild.codes.astype(np.uint8), len(names) + 1, 0)
    beyond = []
    for row, name in enumerate(names):
        if reason := _substitute(codes[row], name, site_of, wild.alphabet):
            if unscorable == "raise":
                hint = "`unscorable='nan'` gives such variants NaN."
                raise ValueError(f"Cannot score the variant {brief(name)}: {reason}. {hint}")
            beyond.append(row)
    if beyond:
        message = "%d of %d variants are beyond the model and score NaN: %s"
        _logger.warning(message, len(beyond), len(names), brief([names[row] for row in beyond]))
    # Free energies of hundreds of nats would leave float32 few digits for their differences.
    wide, block = model.map(lambda leaf: tf.cast(leaf, tf.float64)), block_rows(model.visible.size)
    one_hot = np.eye(len(wild.alphabet), dtype=np.uint8)
    parts = np.split(codes, range(block, len(codes), block))
    energies = np.concatenate([wide.free_energy(one_hot[part]) for part in parts])
    scores = np.where((codes == codes[-1]).all(1), 0, energies[-1] - energies)[:-1]
    scores[beyond] = np.nan
    return scores


def mutation_scores(model: RBM, sequences: States) -> np.ndarray:
    """Scores every single substitution of some sequences.

    This is exact, since `log Z` cancels. A sequence's own letters score 0, and a mutant that the
    model finds less likely scores below that.

    >>> from tf_energy import rbm
    >>> model = rbm.RBM(rbm.Potts([[0.0, 0.0], [0.0, 2.0]]), rbm.Binary(shape=(1,)))
    >>> model.set_alphabet("HP")
    >>> rbm.mutation_scores(model, "HH").tolist()
    [[0.0, 0.0], [0.0, 2.0]]

    Args:
        model: A model with a Potts visible layer of shape `(L, q)`.
        sequences: An alignment, a string, a list of strings, or one-hot states `(*batch, L, q)`.

    Returns:
        `log p(mutant) - log p(sequence)`, `(*batch, L, q)`, with the letters in the order of
        `model.alphabet`. One string gives `(L, q)`.
    """
    check_family_model(model, "mutation_scores")
    v, layer = checked_states(model, sequences, "mutation_scores"), model.visible
    block = block_rows(layer.size * model.hidden.size, minimum=1)
    return np.asarray(map_rows(_scores, model.plain(), v, layer.shape, block=block))


def _at_sites(model: RBM, wild: Alignment) -> Alignment:
    """Cuts a wild type that is longer than the model to the model's residues."""
    numbers = model.site_numbers
    if numbers is None or wild.length <= len(numbers):
        return wild
    if wild.site_numbers is None and wild.length == np.ptp(numbers) + 1:
        sites = numbers - numbers.min()
    else:
        site_of = _sites_by_number(wild, wild.site_numbers)
        if not set(numbers) <= set(site_of):
            return wild
        sites = np.array([site_of[number] for number in numbers])
    cut = wild[:, sites]
    cut.site_numbers = numbers
    return cut


def _sites_by_number(wild: Alignment, numbers: np.ndarray | None) -> dict[int, int]:
    sites, numbers = wild.residue_numbers() if numbers is None else (range(wild.length), numbers)
    return dict(zip(numbers.tolist(), sites, strict=True))


def _substitute(codes: np.ndarray, name: str, site_of: dict[int, int], letters: str) -> str | None:
    """Turns the wild type's `codes` into the variant's, or returns why it is beyond the model."""
    if not isinstance(name, str):
        raise invalid("variants", "score_variants", "names such as 'H24A'", name)
    problem, changed, beyond = f"Cannot score the variant {brief(name)}:", set(), None
    text = name.strip().upper()
    text = hgvs[1] if (hgvs := _HGVS.fullmatch(text)) else text
    text = re.sub("[A-Z]{3}", lambda three: _ONE_LETTER.get(three[0], three[0]), text)
    for part in [] if text in ("WT", "=") else _SEPARATORS.split(text):
        if not (match := _SUBSTITUTION.fullmatch(part)):
            raise ValueError(f"{problem} write it like 'H24A', or 'A42G:L57P' for several.")
        old, new = (alphabets.spelled(letter, letters) for letter in match.group(1, 3))
        if (number := int(match[2])) in changed:
            raise ValueError(f"{problem} it changes residue {number} twice.")
        changed.add(number)
        if number not in site_of:
            beyond = (
                f"the model has no residue {number}. It has {len(site_of)} of those from "
                f"{min(site_of)} to {max(site_of)}; `Alignment.focus` sets the numbers"
            )
        elif (present := letters[codes[site_of[number]]]) != old:
            raise ValueError(
                f"{problem} the wild type has {present} at {number}, not {old}. Its residues are "
                f"numbered from {min(site_of)}; `Alignment.focus` sets the numbers."
            )
        elif new in letters:
            codes[site_of[number]] = letters.index(new)
        elif new == "*":
            beyond = "it has a stop codon"
        elif new != "=":
            raise ValueError(f"{problem} {new!r} is not in the alphabet {letters!r}.")
    return beyond


def _scores(model: RBM, v: tf.Tensor) -> tf.Tensor:
    """A substitution swaps one row of the weights in the hidden inputs, so no product is redone."""
    inputs, theta = model.inputs_h_from_v(v)[:, None, None], model.visible.theta
    present = tf.einsum("nla,la...->nl...", v, model.w)[:, :, None]
    gain = model.hidden.cgf_above(inputs + (model.w - present), model.hidden, inputs)
    return (gain + theta - tf.reduce_sum(v * theta, -1, keepdims=True)) * (1 - v)
