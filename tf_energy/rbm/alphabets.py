"""Alphabets and residue numbers, and the step from aligned letters to integer codes."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import Protocol, Self, TypeGuard

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from tf_energy._checks import brief, invalid

GAP = "-"
ALPHABETS = {"protein": "-ACDEFGHIKLMNPQRSTVWY", "rna": "-ACGU", "dna": "-ACGT"}

_AMBIGUOUS = {"protein": "BJOUXZ*?", "rna": "BDHKMNRSVWXY?", "dna": "BDHKMNRSVWXY?"}
_SYNONYMS = {"rna": {"T": "U"}, "dna": {"U": "T"}}
_OTHER_GAPS = ".~"
_ONLY_IN_PROTEINS = "EFIJLOPQZ"
_UNKNOWN = 255


class Sequences(Protocol):
    """What a model reads of an `Alignment`."""

    codes: np.ndarray
    alphabet: str
    site_numbers: np.ndarray | None
    order_given: bool


@dataclasses.dataclass(frozen=True)
class Labels:
    """The letter of each colour of a Potts layer `(L, q)`, and the residue number of each site."""

    alphabet: str
    site_numbers: tuple[int, ...] | None = None

    @classmethod
    def checked(
        cls, alphabet: str, site_numbers: ArrayLike | None, shape: tuple[int, ...], owner: str
    ) -> Self:
        """Returns the labels if they suit a layer of this shape."""
        letters = letters_of(alphabet, owner)
        if len(shape) != 2 or len(letters) != shape[1]:
            allowed = f"of q letters, for a layer of shape (L, q), which here is {shape}"
            raise invalid("alphabet", owner, allowed, alphabet)
        if site_numbers is None:
            return cls(letters)
        numbers = np.asarray(site_numbers)
        whole = numbers.dtype.kind in "iu" and numbers.shape == shape[:1]
        if not whole or len(np.unique(numbers)) != shape[0]:
            raise invalid("site_numbers", owner, f"{shape[0]} distinct integers", site_numbers)
        return cls(letters, tuple(numbers.tolist()))


def codes_for(
    source: object, labels: Labels | None, shape: tuple[int, ...], owner: str
) -> np.ndarray | None:
    """Returns sequences as the codes of a Potts layer, or None if `source` is something else.

    An alignment or a list of strings gives `(n, L)`, and a single string `(L,)`.
    """
    if is_alignment(source):
        letters, codes = source.alphabet, source.codes
        if (codes.shape[1], len(letters)) != shape and (
            labels is None or codes.shape[1] != shape[0]
        ):
            allowed = f"of {shape[0]} sites over {shape[-1]} letters, as the model is"
            raise invalid("alignment", owner, allowed, source)
        if labels is None and not source.order_given:
            raise _unknown_alphabet()
        ours, theirs = labels and labels.site_numbers, source.site_numbers
        if ours and theirs is not None and ours != tuple(theirs):
            allowed = f"of the model's residues, {brief(list(ours))}, so `focus` and cut it alike"
            raise invalid("alignment", owner, allowed, theirs.tolist())
        return codes if labels is None else recode(codes, letters, labels.alphabet, owner)
    rows = _strings(source)
    if rows is None:
        return None
    if labels is None:
        raise _unknown_alphabet()
    if wrong := [row for row in rows if len(row) != shape[0]]:
        allowed = f"aligned to the model's {shape[0]} sites, where this has {len(wrong[0])}"
        raise invalid("sequence", owner, allowed, wrong[0])
    codes = encode(rows, rows, labels.alphabet)[0]
    return codes[0] if isinstance(source, str) else codes


def is_alignment(source: object) -> TypeGuard[Sequences]:
    """Whether `source` is an `Alignment`. Every call of a model asks, so this must be quick."""
    return hasattr(source, "order_given")


def recode(codes: np.ndarray, letters: str, target: str, owner: str) -> np.ndarray:
    """Returns codes over `letters` as codes over `target`, which must have those that occur."""
    if letters == target:
        return codes
    kinds = kind_of(letters), kind_of(target)
    # T and U stand for each other between DNA and RNA, and for nothing in a protein.
    synonyms = _SYNONYMS.get(kinds[1] or "", {}) if kinds[0] in _SYNONYMS else {}
    table = np.array([target.find(synonyms.get(letter, letter)) for letter in letters], np.int32)
    if (recoded := table[codes]).min() < 0:
        foreign = letters[codes.flat[recoded.argmin()]]
        raise invalid("alignment", owner, f"written in the letters {target!r}", foreign)
    return recoded


def letters_of(alphabet: str, owner: str) -> str:
    """Returns the letters of an alphabet that is given by its name or by those letters."""
    if isinstance(alphabet, str):
        letters = ALPHABETS.get(alphabet.lower(), alphabet)
        visible = all("!" <= letter <= "~" and letter not in ">;#.~" for letter in letters)
        if visible and letters == letters.upper() and len(set(letters)) == len(letters) > 1:
            return letters
    allowed = "'protein', 'rna', 'dna' or distinct upper-case letters, such as '-ACGU'"
    raise invalid("alphabet", owner, allowed, alphabet)


def kind_of(letters: str) -> str | None:
    """Returns the name of the alphabet that has these letters, in any order."""
    return next((name for name, own in ALPHABETS.items() if set(own) == set(letters)), None)


def spelled(letter: str, letters: str) -> str:
    """Returns a letter as this alphabet writes it: T and U are one base."""
    return _SYNONYMS.get(kind_of(letters) or "", {}).get(letter, letter)


def as_bytes(sequences: Sequence[str], names: Sequence[str]) -> np.ndarray:
    """Returns aligned sequences as ASCII values, `(n, L)`."""
    length = Counter(map(len, sequences)).most_common(1)[0][0]
    for row, sequence in enumerate(sequences):
        if not sequence:
            raise ValueError(f"{_record(names, row)} has no letters.")
        if not sequence.isascii():
            site = next(site for site, letter in enumerate(sequence) if not letter.isascii())
            raise ValueError(f"{_record(names, row)} has {sequence[site]!r} in column {site + 1}.")
        if length and len(sequence) != length:
            usual = next(index for index, other in enumerate(sequences) if len(other) == length)
            raise ValueError(
                f"The sequences are not aligned. {_record(names, row)} has {len(sequence)} "
                f"columns, and {brief(names[usual])} has {length}."
            )
    return np.frombuffer("".join(sequences).encode(), np.uint8).reshape(len(sequences), length)


def encode(
    sequences: Sequence[str], names: Sequence[str], letters: str | None
) -> tuple[np.ndarray, str, dict[str, int]]:
    """Returns codes `(n, L)`, the alphabet, and how often each ambiguous letter became a gap."""
    text = as_bytes([each.upper() if each.isascii() else each for each in sequences], names)
    totals = sum(np.bincount(part.ravel(), minlength=128) for part in np.array_split(text, 64))
    counts = Counter({chr(value): int(n) for value, n in enumerate(np.asarray(totals)) if n})
    letters = letters or ALPHABETS[_inferred_kind(counts)]
    kind = kind_of(letters) or ""
    ambiguous = _AMBIGUOUS.get(kind, "")
    meanings = dict.fromkeys(_OTHER_GAPS + ambiguous, GAP) | _SYNONYMS.get(kind, {})
    table = np.full(128, _UNKNOWN, np.uint8)
    for written, meant in (meanings | dict(zip(letters, letters, strict=True))).items():
        if meant in letters:
            table[ord(written)] = letters.index(meant)
    codes = table[text]
    if codes.max() == _UNKNOWN:
        row, site = divmod(int(codes.argmax()), codes.shape[1])
        raise ValueError(
            f"{_record(names, row)} has {sequences[row][site]!r} in column {site + 1}, which is "
            f"not in the alphabet {letters!r}. If that is the wrong alphabet, pass `alphabet=`."
        )
    return codes, letters, {letter: counts[letter] for letter in ambiguous if counts[letter]}


def _strings(source: object) -> list[str] | None:
    if isinstance(source, str):
        return [source]
    if isinstance(source, np.ndarray | pd.Series) and source.ndim == 1:
        source = source.tolist() if source.dtype.kind in "OUT" else None
    if isinstance(source, list | tuple) and source and all(isinstance(x, str) for x in source):
        return list(source)
    return None


def _unknown_alphabet() -> ValueError:
    return ValueError(
        "The model was given sequences, but does not know which letter each of its "
        "colours stands for. Say so with `model.set_alphabet(letters)` or "
        "`rbm.load(path, alphabet=letters)`. Julia's and PGM's models usually have the gap last, "
        "as in 'ACDEFGHIKLMNPQRSTVWY-' or 'ACGU-'; 'protein', 'rna' and 'dna' have it first."
    )


def _inferred_kind(counts: Counter[str]) -> str:
    bases = sum(counts[letter] for letter in "ACGTU")
    known = sum(n for letter, n in counts.items() if letter.isalpha() and letter not in "NX")
    needed = 0.9 if any(counts[letter] for letter in _ONLY_IN_PROTEINS) else 0.7
    if not bases or bases < needed * known:
        return "protein"
    return "rna" if counts["U"] > counts["T"] else "dna"


def _record(names: Sequence[str], row: int) -> str:
    return f"Record {row + 1}, {brief(names[row])},"
