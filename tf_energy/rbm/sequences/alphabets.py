"""Alphabets, and the step from aligned letters to integer codes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np

from tf_energy._checks import brief, invalid

GAP = "-"
ALPHABETS = {"protein": "-ACDEFGHIKLMNPQRSTVWY", "rna": "-ACGU", "dna": "-ACGT"}

_AMBIGUOUS = {"protein": "BJOUXZ*?", "rna": "BDHKMNRSVWXY?", "dna": "BDHKMNRSVWXY?"}
_SYNONYMS = {"rna": {"T": "U"}, "dna": {"U": "T"}}
_OTHER_GAPS = ".~"
_ONLY_IN_PROTEINS = "EFIJLOPQZ"
_UNKNOWN = 255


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


def _inferred_kind(counts: Counter[str]) -> str:
    bases = sum(counts[letter] for letter in "ACGTU")
    known = sum(n for letter, n in counts.items() if letter.isalpha() and letter not in "NX")
    needed = 0.9 if any(counts[letter] for letter in _ONLY_IN_PROTEINS) else 0.7
    if not bases or bases < needed * known:
        return "protein"
    return "rna" if counts["U"] > counts["T"] else "dna"


def _record(names: Sequence[str], row: int) -> str:
    return f"Record {row + 1}, {brief(names[row])},"
