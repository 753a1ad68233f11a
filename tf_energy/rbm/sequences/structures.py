"""True contacts from a PDB or mmCIF file, through Biopython."""

from __future__ import annotations

import dataclasses
import io
import os
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from tf_energy._checks import check_choice, check_number, invalid, require_extra
from tf_energy.rbm import alphabets
from tf_energy.rbm.sequences.alignment import Alignment, one_sequence
from tf_energy.rbm.sequences.reading import open_text

_OWNER = "read_contacts"
# Unrelated chains reach these over a short stretch, but not over half of a sequence.
_LEAST_IDENTITY = {"protein": 0.3, "nucleic": 0.7}


@dataclasses.dataclass(frozen=True, eq=False)
class Contacts:
    """What `read_contacts` returns. As an array, it is its `pairs`.

    Attributes:
        pairs: The sites that touch, `(k, 2)`, numbered from 0, the smaller first.
        distances: In ångströms, `(L, L)`; NaN for a site that the structure lacks.
        chain: The chain that was read.
        identity: The share of the matched residues in which it agrees with the sequence.
    """

    pairs: np.ndarray = dataclasses.field(repr=False)
    distances: np.ndarray = dataclasses.field(repr=False)
    chain: str
    identity: float

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.pairs, dtype, copy=copy)


class _Chain(NamedTuple):
    name: str
    letters: str
    atoms: list[np.ndarray]


def read_contacts(
    path: str | os.PathLike[str],
    sequence: Alignment | str,
    chain: str | None = None,
    *,
    cutoff: float = 8.0,
    atoms: str = "heavy",
) -> Contacts:
    """Reads which sites of an aligned sequence touch in a structure. It needs the `bio` extra.

    The sequence is aligned to the chain, so the file's own numbering, tags and missing loops do
    not matter.

    >>> from tf_energy import rbm
    >>> with open("three.pdb", "w") as file:
    ...     for n, name, x in [(1, "MET", 0), (2, "LYS", 5), (3, "LEU", 10)]:
    ...         print(f"ATOM  {n:5}  CA  {name} A{n:4}    {x:8.3f}   0.000   0.000", file=file)
    >>> rbm.read_contacts("three.pdb", "MK-L").pairs.tolist()
    [[0, 1], [1, 3]]

    Args:
        path: A PDB or mmCIF file, plain or gzipped. Its first model is read.
        sequence: The row of the alignment that the structure shows, or a close relative: such as
            `alignment[name]`, or a string with its gaps.
        chain: The author's name for the chain; by default the one that matches best.
        cutoff: Sites touch if they are nearer than this many ångströms.
        atoms: "heavy" measures between the nearest atoms besides hydrogen. "CB" measures between
            beta carbons (alpha in glycine, C1' in a nucleotide).

    Returns:
        The pairs and all distances, for `contact_precision` and the plots.

    Raises:
        ValueError: The file is no structure, or no chain resembles the sequence.
    """
    cutoff = check_number("cutoff", _OWNER, cutoff, 0)
    check_choice("atoms", _OWNER, atoms, ("heavy", "CB"))
    row = one_sequence(sequence, None, "sequence", _OWNER)
    letters = row.sequences()[0]
    sites = np.flatnonzero([letter != alphabets.GAP for letter in letters])
    kind = "nucleic" if alphabets.kind_of(row.alphabet) in ("rna", "dna") else "protein"
    residues = letters.replace(alphabets.GAP, "")
    if not residues:
        raise invalid("sequence", _OWNER, "one that has a residue", letters)
    require_extra(_OWNER, "bio", "Bio")
    chains = list(_chains(path, kind, atoms))
    if not chains:
        raise ValueError(f"The structure {os.fspath(path)!r} holds no {kind} chain.")
    if chain is not None:
        check_choice("chain", _OWNER, chain, [each.name for each in chains])
    matches = [
        (each, *_match(residues, each.letters, kind))
        for each in chains
        if chain in (None, each.name)
    ]
    best, ours, theirs, same = max(matches, key=lambda match: match[-1])
    if not same or same < _LEAST_IDENTITY[kind] * max(len(ours), len(residues) / 2):
        raise ValueError(
            f"No chain of {os.fspath(path)!r} resembles the sequence: the best, {best.name!r}, "
            f"shares {same} of its {len(residues)} residues. Pass the row that the structure shows."
        )
    points = [best.atoms[index] for index in theirs]
    starts, stacked = np.cumsum([0, *map(len, points[:-1])]), np.concatenate(points)
    distances = np.full((row.length, row.length), np.nan)
    distances[np.ix_(sites[ours], sites[ours])] = [
        np.minimum.reduceat(cdist(own, stacked).min(0), starts) for own in points
    ]
    pairs = np.argwhere(np.triu(distances < cutoff, 1))
    return Contacts(pairs, distances, best.name, same / len(ours))


def _chains(path: str | os.PathLike[str], kind: str, atoms: str) -> Iterator[_Chain]:
    from Bio.Data.PDBData import nucleic_letters_3to1_extended, protein_letters_3to1_extended
    from Bio.PDB import MMCIFParser, PDBParser
    from Bio.PDB.PDBExceptions import PDBConstructionException

    try:
        with open_text(path, "utf-8-sig", errors="replace") as file:
            text = file.read()
        parser = MMCIFParser(QUIET=True) if "_atom_site." in text else PDBParser(QUIET=True)
        models = list(parser.get_structure("structure", io.StringIO(text)))
    except (ValueError, LookupError, EOFError, zlib.error, PDBConstructionException) as error:
        raise ValueError(f"Cannot read {os.fspath(path)!r} as PDB or mmCIF: {error}") from error
    table, backbone = protein_letters_3to1_extended, "CA"
    if kind == "nucleic":
        table, backbone = nucleic_letters_3to1_extended, "C1'"
    for chain in models[0] if models else ():
        letters, points = "", []
        for residue in chain:
            letter = table.get(residue.get_resname().ljust(3))
            if letter and backbone in residue:
                chosen = [atom for atom in residue if atom.element not in ("H", "D")]
                if atoms == "CB":
                    chosen = [residue["CB" if "CB" in residue else backbone]]
                letters += letter
                points.append(np.array([atom.coord for atom in chosen]))
        if letters:
            yield _Chain(chain.id, letters, points)


def _match(sequence: str, chain: str, kind: str) -> tuple[np.ndarray, np.ndarray, int]:
    """Returns the residues of each that are paired, and how many of the pairs agree."""
    from Bio.Align import PairwiseAligner, substitution_matrices

    matrix = substitution_matrices.load("BLOSUM62" if kind == "protein" else "NUC.4.4")
    if kind == "nucleic":
        sequence, chain = sequence.replace("U", "T"), chain.replace("U", "T")
    unknown = "X" if kind == "protein" else "N"
    sequence, chain = (
        "".join(letter if letter in matrix.alphabet else unknown for letter in each)
        for each in (sequence, chain)
    )
    aligner = PairwiseAligner(substitution_matrix=matrix, open_gap_score=-11, extend_gap_score=-1)
    aligner.end_gap_score = 0
    indices = aligner.align(sequence, chain)[0].indices
    ours, theirs = indices[:, (indices >= 0).all(0)]
    return ours, theirs, sum(sequence[i] == chain[j] for i, j in zip(ours, theirs, strict=True))
