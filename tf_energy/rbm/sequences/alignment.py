"""Aligned sequences as integer codes."""

from __future__ import annotations

import gzip
import os
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np

from tf_energy._checks import check_number, invalid
from tf_energy._files import atomic_path
from tf_energy.rbm.arrays import positive_weights
from tf_energy.rbm.sequences import alphabets
from tf_energy.rbm.sequences.identity import count_neighbors, distinct_rows, nearest_distances


class Alignment:
    """`n` aligned sequences of `L` sites over `q` letters.

    `alignment[rows]` and `alignment[rows, sites]` select by slices, indices or masks. As an array,
    an alignment is its codes, so `pcd` and `evidence` take it as data.

    Args:
        codes: Positions in the alphabet, `(n, L)`, or one-hot samples of a model, `(n, L, q)`.
        alphabet: "protein", "rna", "dna", or the letters in the order of their codes.
        names: One word for each sequence; by default `sequence_1`, `sequence_2`, ...
        descriptions: What follows the name in a FASTA header.
        ambiguous: See the attribute.

    Attributes:
        codes: Read-only int32, `(n, L)`.
        alphabet: The letters. The three named alphabets have the gap, "-", first.
        names: The name of each sequence.
        descriptions: The rest of each header.
        ambiguous: How often each ambiguous letter of the source was read as a gap.
    """

    def __init__(
        self,
        codes: Any,
        alphabet: str,
        names: Iterable[str] | None = None,
        descriptions: Iterable[str] | None = None,
        ambiguous: Mapping[str, int] | None = None,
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
        self._neighbors: dict[float, np.ndarray] = {}

    @classmethod
    def from_sequences(
        cls,
        sequences: Iterable[str],
        alphabet: str | None = None,
        names: Iterable[str] | None = None,
        descriptions: Iterable[str] | None = None,
    ) -> Self:
        """Returns the alignment of one or more strings, of equal length and in either case."""
        owner = "Alignment.from_sequences"
        rows = [sequences] if isinstance(sequences, str) else list(sequences)
        if not rows or not all(isinstance(row, str) for row in rows):
            raise invalid("sequences", owner, "one or more strings", rows)
        names = _numbered(len(rows)) if names is None else list(names)
        if len(names) != len(rows):
            raise invalid("names", owner, f"{len(rows)} strings, one a sequence", names)
        letters = None if alphabet is None else alphabets.letters_of(alphabet, owner)
        codes, letters, ambiguous = alphabets.encode(rows, names, letters)
        return cls(codes, letters, names, descriptions, ambiguous)

    @property
    def length(self) -> int:
        """The number of sites."""
        return self.codes.shape[1]

    def sequences(self) -> list[str]:
        """Returns the sequences as strings."""
        letters = np.frombuffer(self.alphabet.encode(), np.uint8)
        return [letters[row].tobytes().decode() for row in self.codes]

    def one_hot(self, dtype: Any = np.float32) -> np.ndarray:
        """Returns the states of a Potts layer, `(n, L, q)`."""
        return np.eye(len(self.alphabet), dtype=dtype)[self.codes]

    def weights(self, identity: float = 0.8, progress: bool = True) -> np.ndarray:
        """Returns one over the number of each sequence's neighbours, itself included, `(n,)`.

        Neighbours agree in at least the fraction `identity` of all sites, where a gap is a letter
        like any other. The sum of the weights is the effective number of sequences. A long
        run shows a bar if `progress`.
        """
        identity = check_number("identity", "Alignment.weights", identity, 0, 1)
        if identity not in self._neighbors:
            self._neighbors[identity] = count_neighbors(
                self.codes, len(self.alphabet), identity, progress
            )
        return 1 / self._neighbors[identity]

    def frequencies(self, sample_weight: Any = None, pseudocount: float = 0.0) -> np.ndarray:
        """Returns the frequency of each letter at each site, `(L, q)`.

        Args:
            sample_weight: `(n,)`; by default `weights()`.
            pseudocount: A weight that is added to each site, spread evenly over its letters.
        """
        owner, colors = "Alignment.frequencies", len(self.alphabet)
        weights = sequence_weights(self, sample_weight, owner)
        counts = np.array([np.bincount(site, weights, colors) for site in self.codes.T])
        prior = check_number("pseudocount", owner, pseudocount, 0) / colors
        return (counts + prior) / (counts + prior).sum(1, keepdims=True)

    def nearest_identity(self, other: Alignment) -> np.ndarray:
        """Returns the identity of each sequence with the closest one in `other`, `(n,)`."""
        check_alignment(other, "other", "Alignment.nearest_identity", like=self)
        distances = nearest_distances(self.codes, other.codes, len(self.alphabet))
        return (self.length - distances) / self.length

    def unique(self) -> Self:
        """Returns the first copy of each distinct sequence."""
        return self[np.sort(distinct_rows(self.codes)[0])]

    def split(self, held_out: float = 0.1, seed: int | None = None) -> tuple[Self, Self]:
        """Drops duplicates, and returns a training part and the random fraction `held_out`."""
        distinct = self.unique()
        count = round(check_number("held_out", "Alignment.split", held_out, 0, 1) * len(distinct))
        if not 0 < count < len(distinct):
            allowed = f"a fraction that leaves each part some of {len(distinct)} distinct sequences"
            raise invalid("held_out", "Alignment.split", allowed, held_out)
        order = np.random.default_rng(seed).permutation(len(distinct))
        return distinct[np.sort(order[count:])], distinct[np.sort(order[:count])]

    def write_fasta(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Writes aligned FASTA, whole or not at all, and gzipped if `path` ends in ".gz"."""
        headers = map(" ".join, zip(self.names, self.descriptions, strict=True))
        opener: Any = gzip.open if os.fspath(path).endswith(".gz") else open
        with (
            atomic_path(path, overwrite) as partial,
            opener(partial, "wt", encoding="utf-8") as file,
        ):
            for header, sequence in zip(headers, self.sequences(), strict=True):
                # A line break in a name would start a record of its own.
                file.write(f">{' '.join(header.splitlines()).rstrip()}\n{sequence}\n")

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, key: Any) -> Self:
        rows, sites = key if isinstance(key, tuple) else (key, slice(None))
        rows = np.atleast_1d(np.arange(len(self))[rows])
        sites = np.atleast_1d(np.arange(self.length)[sites])
        texts = ([each[row] for row in rows] for each in (self.names, self.descriptions))
        names, descriptions = texts
        return type(self)(self.codes[np.ix_(rows, sites)], self.alphabet, names, descriptions)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.codes, dtype, copy=copy)

    def __repr__(self) -> str:
        replaced = sum(self.ambiguous.values())
        note = f", {replaced:,} ambiguous letters read as gaps" if replaced else ""
        kind = alphabets.kind_of(self.alphabet) or repr(self.alphabet)
        return f"<Alignment of {len(self):,} sequences x {self.length} sites, {kind}{note}>"


def check_alignment(value: Any, argument: str, owner: str, like: Alignment | None = None) -> None:
    """Raises unless `value` is an alignment, with the sites and letters of `like` if given."""
    if not isinstance(value, Alignment):
        raise invalid(argument, owner, "an Alignment, such as read_alignment returns", value)
    if like is not None and (value.length, value.alphabet) != (like.length, like.alphabet):
        raise invalid(argument, owner, f"of {like.length} sites over {like.alphabet!r}", value)


def sequence_weights(alignment: Alignment, sample_weight: Any, owner: str) -> np.ndarray:
    """Returns the checked weights, by default those of the alignment, `(n,)`."""
    if sample_weight is None:
        return alignment.weights()
    return positive_weights(sample_weight, (len(alignment),), owner).numpy()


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
