"""The effects of mutations: every single substitution at once, or variants by name."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd
import tensorflow as tf

from tf_energy._checks import brief, check_choice, invalid
from tf_energy.rbm import alphabets
from tf_energy.rbm.arrays import block_rows
from tf_energy.rbm.energy import States, map_rows
from tf_energy.rbm.likelihood import checked_states
from tf_energy.rbm.model import RBM
from tf_energy.rbm.sequences.alignment import Alignment, one_sequence
from tf_energy.rbm.sequences.family import check_family_model, in_model_alphabet

_logger = logging.getLogger(__name__)

_SUBSTITUTION = re.compile(r"(\D)(-?\d+)(\D)", re.ASCII)
_PART = re.compile(r"[^\s:,;/+_]+")
_HGVS = re.compile(r"(?:(?:[NX]P_|ENSP)[\d.]+:)?P\.[\[(]*(.*?)[\])]*")
_RESIDUES = "ALA CYS ASP GLU PHE GLY HIS ILE LYS LEU MET ASN PRO GLN ARG SER THR VAL TRP TYR"
_ONE_LETTER = dict(zip(_RESIDUES.split(), alphabets.ALPHABETS["protein"][1:], strict=True), TER="*")
_FEWEST_TO_SHIFT = 4  # Fewer residues than this can fit another numbering by chance.
# A placing of the model along a protein stands out from the others by this many of their standard
# deviations, and by this many nats.
_CLEAR_DEVIATIONS, _CLEAR_NATS = 4, 10


class _Substitution(NamedTuple):
    old: str
    number: int
    new: str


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
        variants: The names. Substitutions are joined by any of ":,;/+_" or a space. "WT" is the
            wild type, and "H24-" a gap. HGVS names, such as "p.His24Ala", are read too.
        unscorable: "raise" refuses, and "nan" scores NaN, whatever is no substitution within the
            model: a stop codon, an indel, a blank, or a residue that the model lacks.

    Returns:
        `log p(variant) - log p(wild type)`, `(len(variants),)`: exact, with all epistasis.

    Raises:
        ValueError: A name has another letter than the wild type, or is unscorable; the message
            gives the name. Or a whole protein is numbered otherwise than the model.
    """
    owner = "score_variants"
    check_family_model(model, owner)
    check_choice("unscorable", owner, unscorable, ("raise", "nan"))
    wild = _at_sites(model, one_sequence(wild_type, model.alphabet, "wild_type", owner))
    if wild.length != (length := model.visible.shape[0]):
        whole = "" if model.site_numbers is None else ", or the whole protein"
        allowed = f"the model's {length} sites, such as alignment[name]{whole}"
        raise invalid("wild_type", owner, allowed, f"{wild.length} letters")
    wild = in_model_alphabet(model, wild, owner)
    site_of = _sites_by_number(
        wild, model.site_numbers if wild.site_numbers is None else wild.site_numbers
    )
    names = [variants] if isinstance(variants, str) else list(variants)
    parsed = [_substitutions(name, wild.alphabet) for name in names]
    sequence = wild.sequences()[0]
    _check_letters(names, parsed, {number: sequence[site] for number, site in site_of.items()})
    codes = np.repeat(wild.codes.astype(np.uint8), len(names) + 1, 0)
    beyond = []
    for row, name in enumerate(names):
        if reason := _substitute(codes[row], parsed[row], site_of, wild.alphabet):
            if unscorable == "raise":
                hint = "`unscorable='nan'` gives such variants NaN."
                raise ValueError(f"Cannot score the variant {brief(name)}: {reason}. {hint}")
            beyond.append(row)
    if beyond:
        message = "%d of %d variants are beyond the model and score NaN: %s"
        _logger.warning(message, len(beyond), len(names), brief([names[row] for row in beyond]))
    energies = _free_energies(model, codes)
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
    _check_placing(model, wild.with_alphabet(model.alphabet or wild.alphabet), sites)
    return cut


def _check_placing(model: RBM, protein: Alignment, sites: np.ndarray) -> None:
    """Raises if the family plainly lies elsewhere in the protein than its numbers say.

    With a tag, or without the first methionine, the names would still agree with the letters.
    """
    shifts = np.arange(protein.length) - sites.min()
    energies = _free_energies(model, protein.codes[0].take(sites + shifts[:, None], mode="wrap"))
    gains = np.median(energies) - energies
    clear = gains.max() > max(_CLEAR_DEVIATIONS * gains.std(), _CLEAR_NATS)
    # Another copy of a repeated domain may fit better than the right one, but not by that much.
    if clear and gains[sites.min()] < gains.max() / 3:
        shift = shifts[gains.argmax()]
        raise ValueError(
            f"`wild_type` of score_variants is numbered otherwise than the model: the family fits "
            f"it {abs(shift)} residues {'later' if shift > 0 else 'earlier'}. Pass the sequence "
            "that the alignment was focused on, or train on `alignment.focus(name, first=...)`."
        )


def _free_energies(model: RBM, codes: np.ndarray) -> np.ndarray:
    # Free energies of hundreds of nats would leave float32 few digits for their differences.
    wide, block = model.astype(tf.float64), block_rows(model.visible.size)
    one_hot = np.eye(model.visible.shape[1], dtype=np.uint8)
    parts = np.split(codes, range(block, len(codes), block))
    return np.concatenate([wide.free_energy(one_hot[part]) for part in parts])


def _sites_by_number(wild: Alignment, numbers: np.ndarray | None) -> dict[int, int]:
    sites, numbers = wild.residue_numbers() if numbers is None else (range(wild.length), numbers)
    return dict(zip(numbers.tolist(), sites, strict=True))


def _substitutions(name: object, letters: str) -> list[_Substitution] | None:
    """Reads a name, or returns None if it is not one of substitutions."""
    if pd.isna(name) is True:
        return None
    if not isinstance(name, str):
        raise invalid("variants", "score_variants", "names such as 'H24A'", name)
    text = name.strip().upper()
    text = hgvs[1] if (hgvs := _HGVS.fullmatch(text)) else text
    text = re.sub("[A-Z]{3}", lambda three: _ONE_LETTER.get(three[0], three[0]), text)
    if (parts := _PART.findall(text)) in (["WT"], ["="]):
        return []
    matches = [match for part in parts if (match := _SUBSTITUTION.fullmatch(part))]
    if not parts or len(matches) < len(parts):
        return None
    found = []
    for match in matches:
        old, new = (alphabets.spelled(letter, letters) for letter in match.group(1, 3))
        found.append(_Substitution(old, int(match[2]), old if new == "=" else new))
    if len({each.number for each in found}) < len(found):
        raise ValueError(f"Cannot score the variant {brief(name)}: it changes a residue twice.")
    return found


def _check_letters(
    names: list[str], parsed: list[list[_Substitution] | None], letter_at: dict[int, str]
) -> None:
    """Raises if a name has another letter than the wild type, and looks for an offset that fits."""
    claims: dict[tuple[int, str], str] = {}
    for name, substitutions in zip(names, parsed, strict=True):
        for old, number, _ in substitutions or ():
            claims.setdefault((number, old), name)
    wrong = [(number, old) for number, old in claims if letter_at.get(number, old) != old]
    if not wrong:
        return
    (number, old), hint = wrong[0], ""
    for shift in (other - number for other, letter in letter_at.items() if letter == old):
        fits = [letter_at[n + shift] == letter for n, letter in claims if n + shift in letter_at]
        if all(fits) and len(fits) >= max(_FEWEST_TO_SHIFT, len(wrong) / 2):
            hint = f" The names fit if their numbers change by {shift:+d}."
    raise ValueError(
        f"Cannot score the variant {brief(claims[number, old])}: the wild type has "
        f"{letter_at[number]} at {number}, not {old}. Its residues are numbered from "
        f"{min(letter_at)}; `Alignment.focus` sets the numbers.{hint}"
    )


def _substitute(
    codes: np.ndarray,
    substitutions: list[_Substitution] | None,
    site_of: dict[int, int],
    letters: str,
) -> str | None:
    """Turns the wild type's `codes` into the variant's, or returns why it is beyond the model."""
    if substitutions is None:
        return "only substitutions can be scored, written like 'H24A', or 'A42G:L57P' for several"
    for _, number, new in substitutions:
        if number not in site_of:
            return (
                f"the model has no residue {number}. It has {len(site_of)} of those from "
                f"{min(site_of)} to {max(site_of)}; `Alignment.focus` sets the numbers"
            )
        if new == "*":
            return "it has a stop codon"
        if new not in letters:
            return f"{new!r} is not in the alphabet {letters!r}"
        codes[site_of[number]] = letters.index(new)
    return None


def _scores(model: RBM, v: tf.Tensor) -> tf.Tensor:
    """A substitution swaps one row of the weights in the hidden inputs, so no product is redone."""
    inputs, theta = model.inputs_h_from_v(v)[:, None, None], model.visible.theta
    present = tf.einsum("nla,la...->nl...", v, model.w)[:, :, None]
    gain = model.hidden.cgf_above(inputs + (model.w - present), model.hidden, inputs)
    return (gain + theta - tf.reduce_sum(v * theta, -1, keepdims=True)) * (1 - v)
