"""Aligned sequences as integer codes."""

from __future__ import annotations

import copy
import gzip
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tf_energy._checks import brief, check_integer, check_number, invalid
from tf_energy._files import atomic_path
from tf_energy.rbm import alphabets
from tf_energy.rbm.arrays import positive_weights
from tf_energy.rbm.sequences.identity import count_neighbors, distinct_rows, nearest_distances

Selection = slice | int | str | Sequence[int] | Sequence[str] | np.ndarray

_IS_RESIDUE = np.array([chr(point) not in "-.~*" for point in range(128)])
_RANGE = re.compile(r"/(\d+)-(\d+)$")
_BLOCK_ROWS = 512


class _Places(NamedTuple):
    """Which residue of its own sequence each letter is, `(n, L)`, from 1 and with 0 for a gap."""

    residues: np.ndarray
    totals: np.ndarray


class Alignment:
    """`n` aligned sequences of `L` sites over `q` letters.

    `alignment[rows]` and `alignment[rows, sites]` select by slices, indices or masks, and rows
    also by name. Models, `pcd` and `evidence` take an alignment as data.

    >>> alignment = Alignment.from_sequences(["MK-LE", "MRVLE"], names=["query/21-24", "other"])
    >>> focused = alignment.focus("query")
    >>> focused["other"].sequences(), focused.site_numbers.tolist()
    (['MRLE'], [21, 22, 23, 24])

    Args:
        codes: Positions in the alphabet, `(n, L)`, or one-hot samples of a model, `(n, L, q)`.
        alphabet: "protein", "rna", "dna", or the letters in the order of their codes.
        names: One word for each sequence; by default `sequence_1`, `sequence_2`, ...
        descriptions: What follows the name in a FASTA header.
        ambiguous: See the attribute.
        site_numbers: The residue number of each site, `(L,)`.

    Attributes:
        codes: Read-only int32, `(n, L)`.
        alphabet: The letters. The three named alphabets have the gap, "-", first.
        names: The name of each sequence.
        descriptions: The rest of each header.
        ambiguous: How often each ambiguous letter of the source was read as a gap.
        site_numbers: Those given or found by `focus`, `(L,)`, or else None.
        order_given: False if the order of the letters is only our default for text, which a model
            that does not know its own alphabet cannot rely on.
    """

    def __init__(
        self,
        codes: ArrayLike,
        alphabet: str,
        names: Iterable[str] | None = None,
        descriptions: Iterable[str] | None = None,
        ambiguous: Mapping[str, int] | None = None,
        site_numbers: ArrayLike | None = None,
    ) -> None:
        self.alphabet = alphabets.letters_of(alphabet, "Alignment")
        self.codes = _checked_codes(np.asarray(codes), len(self.alphabet))
        self.codes.flags.writeable = False  # The weights are kept.
        count = len(self.codes)
        self.names = _numbered(count) if names is None else list(names)
        self.descriptions = [""] * count if descriptions is None else list(descriptions)
        for argument, texts in (("names", self.names), ("descriptions", self.descriptions)):
            if len(texts) != count or not all(isinstance(text, str) for text in texts):
                raise invalid(argument, "Alignment", f"{count} strings, one a sequence", texts)
        self.ambiguous = dict(ambiguous or {})
        shape = self.length, len(self.alphabet)
        numbers = alphabets.Labels.checked(alphabet, site_numbers, shape, "Alignment").site_numbers
        self.site_numbers = None if numbers is None else np.array(numbers)
        self.order_given = True
        self._places: _Places | None = None
        self._neighbors: dict[float, np.ndarray] = {}

    @classmethod
    def from_sequences(
        cls,
        sequences: Iterable[str],
        alphabet: str | None = None,
        names: Iterable[str] | None = None,
        descriptions: Iterable[str] | None = None,
        *,
        match_columns: Sequence[np.ndarray] | None = None,
    ) -> Self:
        """Builds an alignment from text.

        Args:
            sequences: One or more strings of equal length, in either case.
            alphabet: As for the class; by default it is inferred.
            names, descriptions: As for the class.
            match_columns: For each string, a mask of the characters that are aligned. The others
                are insertions, which only count when residues are numbered.

        Returns:
            The alignment, with ambiguous letters as gaps.
        """
        owner = "Alignment.from_sequences"
        rows = [sequences] if isinstance(sequences, str) else list(sequences)
        if not rows or not all(isinstance(row, str) for row in rows):
            raise invalid("sequences", owner, "one or more strings", rows)
        names = _numbered(len(rows)) if names is None else list(names)
        if len(names) != len(rows):
            raise invalid("names", owner, f"{len(rows)} strings, one a sequence", names)
        letters = None if alphabet is None else alphabets.letters_of(alphabet, owner)
        lengths = list(map(len, rows))
        if match_columns is not None and list(map(len, match_columns)) != lengths:
            raise invalid("match_columns", owner, "a mask as long as each string", match_columns)
        matched, places, totals = zip(*_matched(rows, match_columns), strict=True)
        aligned = [row for block in matched for row in block]
        codes, letters, ambiguous = alphabets.encode(aligned, names, letters)
        alignment = cls(codes, letters, names, descriptions, ambiguous)
        alignment.order_given = letters == alphabet
        residues = np.concatenate(places).reshape(codes.shape)
        alignment._places = _Places(residues, np.concatenate(totals))
        return alignment

    @property
    def length(self) -> int:
        """The number of sites."""
        return self.codes.shape[1]

    def sequences(self) -> list[str]:
        """Returns the sequences as strings."""
        letters = np.frombuffer(self.alphabet.encode(), np.uint8)
        return [letters[row].tobytes().decode() for row in self.codes]

    def one_hot(self, dtype: DTypeLike = np.float32) -> np.ndarray:
        """Returns the states of a Potts layer, `(n, L, q)`."""
        return np.eye(len(self.alphabet), dtype=dtype)[self.codes]

    def weights(self, identity: float = 0.8, progress: bool = True) -> np.ndarray:
        """Weighs the sequences so that close relatives count together as one.

        Args:
            identity: Sequences are neighbours if they agree in at least this fraction of all sites.
                A gap is a letter like any other.
            progress: Whether a long run shows a progress bar.

        Returns:
            One over the number of each sequence's neighbours, itself included, `(n,)`. Their sum is
            the effective number of sequences.
        """
        identity = check_number("identity", "Alignment.weights", identity, 0, 1)
        if identity not in self._neighbors:
            colors = len(self.alphabet)
            self._neighbors[identity] = count_neighbors(self.codes, colors, identity, progress)
        return 1 / self._neighbors[identity]

    def frequencies(
        self, sample_weight: ArrayLike | None = None, pseudocount: float = 0.0
    ) -> np.ndarray:
        """Measures how often each letter occurs at each site.

        Args:
            sample_weight: `(n,)`; by default `weights()`.
            pseudocount: A weight that is added to each site, spread evenly over its letters.

        Returns:
            The frequencies, `(L, q)`, which sum to 1 at each site.
        """
        owner, colors = "Alignment.frequencies", len(self.alphabet)
        weights = sequence_weights(self, sample_weight, owner)
        counts = np.array([np.bincount(site, weights, colors) for site in self.codes.T])
        prior = check_number("pseudocount", owner, pseudocount, 0) / colors
        return (counts + prior) / (counts + prior).sum(1, keepdims=True)

    def nearest_identity(self, other: Alignment) -> np.ndarray:
        """Returns the identity of each sequence with the closest one in `other`, `(n,)`."""
        other = recoded_like(self, other, "other", "Alignment.nearest_identity")
        distances = nearest_distances(self.codes, other.codes, len(self.alphabet))
        return (self.length - distances) / self.length

    def focus(self, sequence: str | int = 0, first: int | None = None) -> Self:
        """Keeps the sites at which one sequence has a residue, and numbers them as its residues.

        Insertions that were dropped on reading still count.

        Args:
            sequence: Its name, with or without the "/21-280", or its row.
            first: The number of its first residue; by default from such a name, or else 1.

        Returns:
            The same sequences at those sites, with `site_numbers`.

        Raises:
            ValueError: The range in the name is not as long as the sequence.
        """
        sites, numbers = self.residue_numbers(sequence, first)
        focused = self[:, sites]
        focused.site_numbers = numbers
        return focused

    def residue_numbers(
        self, sequence: str | int = 0, first: int | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the sites that `focus` would keep, and the number that it would give each."""
        owner, rows = "Alignment.focus", self._rows(sequence)
        if len(rows) != 1:
            raise invalid("sequence", owner, "one name or row", sequence)
        residues, totals = self._all_places()
        residues, total = residues[rows[0]].astype(int), int(totals[rows[0]])
        if not residues.any():
            raise invalid("sequence", owner, "one that has a residue", sequence)
        if first is None:
            first = _first_number(self.names[rows[0]], total)
        first, sites = check_integer("first", owner, first, -(10**6)), np.flatnonzero(residues)
        return sites, residues[sites] + first - 1

    def with_alphabet(self, alphabet: str) -> Self:
        """Puts the letters in another order.

        Args:
            alphabet: As for the class. It must have every letter that occurs.

        Returns:
            The same sequences with other `codes`.
        """
        letters = alphabets.letters_of(alphabet, "Alignment.with_alphabet")
        result = copy.copy(self)
        result.codes = alphabets.recode(self.codes, self.alphabet, letters, "with_alphabet")
        result.codes.flags.writeable = False
        result.alphabet, result.order_given = letters, letters == alphabet
        return result

    def unique(self) -> Self:
        """Returns the first copy of each distinct sequence."""
        return self[np.sort(distinct_rows(self.codes)[0])]

    def split(self, held_out: float = 0.1, seed: int | None = None) -> tuple[Self, Self]:
        """Drops duplicates, and splits the rest at random.

        Args:
            held_out: The fraction to hold out.
            seed: The same seed gives the same split.

        Returns:
            The training part and the held-out part. Close relatives may land on both sides.
        """
        distinct = self.unique()
        count = round(check_number("held_out", "Alignment.split", held_out, 0, 1) * len(distinct))
        if not 0 < count < len(distinct):
            allowed = f"a fraction that leaves each part some of {len(distinct)} distinct sequences"
            raise invalid("held_out", "Alignment.split", allowed, held_out)
        order = np.random.default_rng(seed).permutation(len(distinct))
        return distinct[np.sort(order[count:])], distinct[np.sort(order[:count])]

    def write_fasta(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Writes aligned FASTA, whole or not at all. The format has no place for `site_numbers`.

        Args:
            path: The file, which is gzipped if its name ends in ".gz".
            overwrite: Whether to replace a file that exists.
        """
        headers = map(" ".join, zip(self.names, self.descriptions, strict=True))
        opener = gzip.open if os.fspath(path).endswith(".gz") else open
        with (
            atomic_path(path, overwrite) as partial,
            opener(partial, "wt", encoding="utf-8") as file,
        ):
            for header, sequence in zip(headers, self.sequences(), strict=True):
                # A line break in a name would start a record of its own.
                file.write(f">{' '.join(header.splitlines()).rstrip()}\n{sequence}\n")

    def __len__(self) -> int:
        return len(self.codes)

    def __contains__(self, name: object) -> bool:
        return any(name in (each, _RANGE.sub("", each)) for each in self.names)

    def __getitem__(self, key: Selection | tuple[Selection, Selection]) -> Self:
        chosen, columns = key if isinstance(key, tuple) else (key, slice(None))
        rows, sites = self._rows(chosen), _positions(self.length, columns)
        cells = np.ix_(rows, sites)
        texts = ([each[row] for row in rows] for each in (self.names, self.descriptions))
        names, descriptions = texts
        part = type(self)(self.codes[cells], self.alphabet, names, descriptions)
        part.order_given = self.order_given
        if self.site_numbers is not None:
            part.site_numbers = self.site_numbers[sites]
        # Once sites are gone, the codes no longer tell how many residues came before each.
        if self._places or len(sites) < self.length:
            residues, totals = self._all_places()
            part._places = _Places(residues[cells], totals[rows])
        return part

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.codes, dtype, copy=copy)

    def __repr__(self) -> str:
        replaced = sum(self.ambiguous.values())
        note = f", {replaced:,} ambiguous letters read as gaps" if replaced else ""
        kind = alphabets.kind_of(self.alphabet) or repr(self.alphabet)
        return f"<Alignment of {len(self):,} sequences x {self.length} sites, {kind}{note}>"

    def _all_places(self) -> _Places:
        return self._places or _places_among(self.codes != self.alphabet.find(alphabets.GAP))

    def _rows(self, key: Selection) -> np.ndarray:
        if isinstance(key, slice) or np.asarray(key).dtype.kind not in "OUT":
            return _positions(len(self), key)
        exact, bare = defaultdict(list), defaultdict(list)
        for row, name in enumerate(self.names):
            exact[name].append(row)
            bare[_RANGE.sub("", name)].append(row)
        wanted = np.atleast_1d(key).tolist()
        found = [exact[name] or bare[name] for name in wanted]
        for name, rows in zip(wanted, found, strict=True):
            if not rows:
                similar = [each for each in self.names if str(name).lower() in each.lower()]
                hint = f"{'Similar' if similar else 'The names'} are {brief(similar or self.names)}"
                raise KeyError(f"No sequence is named {brief(name)}. {hint}.")
            if len(rows) > 1:
                shared = {row: self.names[row] for row in rows}
                raise KeyError(f"{name!r} names several rows; give the row: {brief(shared)}.")
        return np.array([rows[0] for rows in found])


def check_alignment(value: object, argument: str, owner: str) -> None:
    """Raises unless `value` is an alignment."""
    if not isinstance(value, Alignment):
        raise invalid(argument, owner, "an Alignment, such as read_alignment returns", value)


def one_sequence(
    value: Alignment | str, alphabet: str | None, argument: str, owner: str
) -> Alignment:
    """Returns a string, or an alignment that has one row, as such an alignment."""
    if isinstance(value, str):
        try:
            return Alignment.from_sequences("".join(value.split()).removesuffix("*"), alphabet)
        except ValueError as error:
            allowed = "the letters of one sequence, or a row such as alignment[name]"
            raise invalid(argument, owner, allowed, value) from error
    if not isinstance(value, Alignment) or len(value) != 1:
        raise invalid(argument, owner, "a string, or one sequence such as alignment[name]", value)
    return value


def recoded_like(alignment: Alignment, other: Alignment, argument: str, owner: str) -> Alignment:
    """Returns `other` with the codes of `alignment`, whose sites it must have."""
    check_alignment(other, argument, owner)
    if other.length != alignment.length:
        raise invalid(argument, owner, f"of {alignment.length} sites", other)
    ours, theirs = alignment.site_numbers, other.site_numbers
    if ours is not None and theirs is not None and (ours != theirs).any():
        raise invalid(argument, owner, f"of the residues {brief(ours.tolist())}", theirs.tolist())
    return other.with_alphabet(alignment.alphabet)


def sequence_weights(
    alignment: Alignment, sample_weight: ArrayLike | None, owner: str, progress: bool = True
) -> np.ndarray:
    """Returns the checked weights, by default those of the alignment, `(n,)`."""
    if sample_weight is None:
        return alignment.weights(progress=progress)
    return positive_weights(sample_weight, (len(alignment),), owner).numpy()


def _matched(
    rows: list[str], masks: Sequence[np.ndarray] | None
) -> Iterator[tuple[list[str], np.ndarray, np.ndarray]]:
    """For a block of rows at a time: their aligned parts, and the flat `_Places` of those."""
    for first in range(0, len(rows), _BLOCK_ROWS):
        block = rows[first : first + _BLOCK_ROWS]
        points = np.array(block).view(np.uint32).reshape(len(block), -1)  # Padded with zeros.
        kept = np.arange(points.shape[1]) < np.array(list(map(len, block)))[:, None]
        residues, totals = _places_among(_IS_RESIDUE.take(points, mode="clip") & kept)
        if masks is not None:
            kept[kept.copy()] = np.concatenate(masks[first : first + _BLOCK_ROWS])
            text, ends = points[kept].tobytes().decode("utf-32-le"), kept.sum(1).cumsum().tolist()
            block = [text[start:end] for start, end in itertools.pairwise([0, *ends])]
        yield block, residues[kept], totals


def _places_among(is_residue: np.ndarray) -> _Places:
    places = is_residue.cumsum(1, np.min_scalar_type(is_residue.shape[1]))
    return _Places(places * is_residue, places[:, -1])


def _first_number(name: str, residues: int) -> int:
    if not (match := _RANGE.search(name)):
        return 1
    first, last = map(int, match.groups())
    if first > last:  # Coordinates on the other strand of a genome number nothing.
        return 1
    if last - first + 1 != residues:
        raise ValueError(
            f"The name {name!r} spans {last - first + 1} residues, but its row has {residues}. "
            "If insertions or columns were cut from the file, the numbers cannot be known: read "
            "one that still has them. To number the residues consecutively anyway, pass `first=`."
        )
    return first


def _positions(count: int, key: Selection) -> np.ndarray:
    return np.atleast_1d(np.arange(count)[key if isinstance(key, slice) else np.asarray(key)])


def _numbered(count: int) -> list[str]:
    return [f"sequence_{number}" for number in range(1, count + 1)]


def _checked_codes(codes: np.ndarray, colors: int) -> np.ndarray:
    allowed = f"integers below {colors} of shape (n, L), or one-hot of shape (n, L, {colors})"
    shaped = codes.ndim == 2 or (codes.ndim == 3 and codes.shape[2] == colors)
    if not shaped or not codes.size or codes.dtype.kind not in "biuf":
        raise invalid("codes", "Alignment", f"{allowed}, and not empty", codes.shape)
    if codes.ndim == 3:
        valid = ((codes == 0) | (codes == 1)).all(2) & (codes.sum(2) == 1)
    else:
        valid = (codes >= 0) & (codes < colors) & (codes == np.floor(codes))
    if not valid.all():
        raise invalid("codes", "Alignment", allowed, codes[~valid][0].tolist())
    return (codes.argmax(2) if codes.ndim == 3 else codes).astype(np.int32)
