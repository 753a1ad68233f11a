"""Alignment files: FASTA, A2M, A3M and Stockholm."""

from __future__ import annotations

import contextlib
import gzip
import io
import itertools
import logging
import os
import string
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from tf_energy._checks import brief, check_choice, require_extra
from tf_energy.rbm import alphabets
from tf_energy.rbm.sequences.alignment import Alignment

_logger = logging.getLogger(__name__)

_GZIP_MAGIC = b"\x1f\x8b"
_STOCKHOLM = "# STOCKHOLM"
_IS_MATCH = np.array([chr(point) not in string.ascii_lowercase + "." for point in range(128)])
# Records in which HH-suite keeps structure predictions and the like.
_ANNOTATIONS = {"ss_pred", "ss_conf", "ss_dssp", "sa_dssp", "aa_pred", "aa_dssp"}

Record = tuple[str, str, str]  # Name, description and sequence.
Masks = list[np.ndarray]


def read_alignment(
    path: str | os.PathLike[str],
    alphabet: str | None = None,
    *,
    insertions: str = "auto",
    encoding: str = "utf-8-sig",
) -> Alignment:
    r"""Reads aligned FASTA, A2M, A3M or Stockholm, plain or gzipped. It needs the `bio` extra.

    An ambiguous or non-standard letter, such as X in a protein or N in RNA, is read as a gap.
    `Alignment.ambiguous` counts these, and a warning is logged.

    >>> from tf_energy import rbm
    >>> with open("family.a3m", "w") as file:
    ...     print(">query", "MKLE", ">other", "M-LveE", sep="\n", file=file)
    >>> rbm.read_alignment("family.a3m").sequences()
    ['MKLE', 'M-LE']

    Args:
        path: The file. Its content tells the format and the compression.
        alphabet: "protein", "rna", "dna" or your own letters. By default it is inferred.
        insertions: "drop" removes the columns that a Stockholm `#=GC RF` line does not mark, or
            else lower-case letters and dots, as A2M and A3M mean them. "keep" ignores case and
            reads dots as gaps. "auto" drops them if there is such a line, if the file is named as
            A2M or A3M, if only that aligns the sequences, or if lower case has columns to itself.
        encoding: That of the text.

    Returns:
        The sequences in the order of the file, with their names.

    Raises:
        ValueError: The file is empty, damaged or not aligned, or has a letter that cannot be read.
            The message names the record.
    """
    check_choice("insertions", "read_alignment", insertions, ("auto", "drop", "keep"))
    if alphabet is not None:
        alphabets.letters_of(alphabet, "read_alignment")
    problem = f"Cannot read the alignment {os.fspath(path)!r}."
    try:
        records, reference = _records(path, encoding)
        names, descriptions, sequences = zip(*records, strict=True)
        if all(sequence.endswith("*") for sequence in sequences) and not reference:
            sequences = tuple(sequence[:-1] for sequence in sequences)
        if reference and len(reference) != len(sequences[0]) and _has_lower_case(sequences):
            reference = ""  # It is missing from some blocks, and the case tells the same.
        named = not {".a2m", ".a3m"}.isdisjoint(map(str.lower, Path(path).suffixes[-2:]))
        declared = named or bool(reference) or insertions == "drop"
        masks = None
        if reference and insertions != "keep":
            masks = _marked_columns(sequences, names, reference)
        elif insertions != "keep":
            masks = _upper_case_columns(sequences, names, declared)
        alignment = Alignment.from_sequences(
            sequences, alphabet, names, descriptions, match_columns=masks
        )
    except UnicodeError as error:
        hint = "Save it as UTF-8, or pass `encoding=`, such as 'utf-16' or 'cp1252'."
        raise ValueError(f"{problem} It is not {encoding} text. {hint}") from error
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{problem} Its compression is damaged or cut short: {error}") from error
    except ValueError as error:
        raise ValueError(f"{problem} {error}") from error
    if not declared and alignment.length < max(map(len, sequences)):
        message = "Dropped the lower case of %r as insertions; `insertions='keep'` would keep it."
        _logger.warning(message, os.fspath(path))
    if counts := alignment.ambiguous:
        message = "Read %d ambiguous letters of %r as gaps: %s"
        _logger.warning(message, sum(counts.values()), os.fspath(path), counts)
    return alignment


def _records(path: str | os.PathLike[str], encoding: str) -> tuple[list[Record], str]:
    """Returns the records, and the line that marks Stockholm's match columns, if there is one."""
    with open_text(path, encoding) as text:
        # MMseqs2 ends entries with NUL, and files that were joined keep their byte-order marks.
        lines = (line.strip().strip("\0\ufeff\x1a") for line in text)
        first = next(filter(None, lines), "")
        if first.startswith(_STOCKHOLM):
            records, reference = _stockholm(lines)
        else:
            records, reference = list(_fasta(itertools.chain([first], lines))), ""
    if not records:
        raise ValueError("It is empty: it holds no sequence.")
    return records, reference


@contextlib.contextmanager
def open_text(
    path: str | os.PathLike[str], encoding: str, errors: str = "strict"
) -> Iterator[io.TextIOWrapper]:
    """Yields the text of a file, which may be gzipped under any name."""
    with open(path, "rb") as raw:
        stream = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(_GZIP_MAGIC) else raw
        with io.TextIOWrapper(stream, encoding, errors) as text:
            yield text


def _fasta(lines: Iterable[str]) -> Iterator[Record]:
    require_extra("read_alignment", "bio", "Bio")
    from Bio.SeqIO.FastaIO import SimpleFastaParser

    content = (line for line in lines if line and line[0] not in "#;")
    first = next(content, None)
    if first is None:
        return
    if first[0] != ">":
        raise ValueError(
            f"It starts with {brief(first)}, where FASTA, A2M and A3M have a '>' header and "
            f"Stockholm has '{_STOCKHOLM} 1.0'."
        )
    for title, sequence in SimpleFastaParser(itertools.chain([first], content)):
        name, description = [*title.split(None, 1), "", ""][:2]
        if name not in _ANNOTATIONS:
            yield name, description, "".join(sequence.split())


def _stockholm(lines: Iterable[str]) -> tuple[list[Record], str]:
    """Biopython's parsers refuse or join rows that share a name, and hide dots, hence this one."""
    content = list(lines)
    if more := sum(line.startswith(_STOCKHOLM) for line in content):
        raise ValueError(
            f"It holds {more + 1} alignments. Put the one to read in a file of its own."
        )
    last = next((line for line in reversed(content) if line and line[0] != "#"), "")
    if last != "//" or content.count("//") > 1:
        raise ValueError(f"It must end at its only '//' line; the last is {brief(last)}.")
    reference, descriptions = "", {}
    blocks: list[list[tuple[str, str]]] = [[]]
    for line in content[: content.index("//")]:
        words = line.split()
        if words[:2] == ["#=GC", "RF"]:
            reference += "".join(words[2:])
        elif words[:1] == ["#=GS"] and words[2:3] == ["DE"]:
            descriptions[words[1]] = " ".join(words[3:])
        elif words and line[0] != "#":
            blocks[-1].append((words[0], "".join(words[1:])))
        if not words or words[0] == "#=GC":
            blocks.append([])
    rows = _joined([block for block in blocks if block])
    return [(name, descriptions.get(name, ""), sequence) for name, sequence in rows], reference


def _joined(blocks: list[list[tuple[str, str]]]) -> list[tuple[str, str]]:
    """Joins the k-th row of each name in one block to the k-th of that name in the next."""
    pieces: dict[tuple[str, int], list[str]] = defaultdict(list)
    for block in blocks:
        names = [name for name, _ in block]
        distinct = list(dict.fromkeys(names))
        cycles = len(names) // len(distinct)
        if len(blocks) == 1 and 1 < len(distinct) < len(names) and names == distinct * cycles:
            if len({len(piece) for _, piece in block}) > 1:  # Blocks that lost their blank lines.
                return _joined(
                    [block[i : i + len(distinct)] for i in range(0, len(block), len(distinct))]
                )
            raise ValueError(
                f"The names {brief(distinct)} repeat in order with no blank line between. If the "
                "rows go on there, put in a blank line; if they are other sequences, rename them."
            )
        seen: Counter[str] = Counter()
        for name, piece in block:
            pieces[name, seen[name]].append(piece)
            seen[name] += 1
    return [(name, "".join(parts)) for (name, _), parts in pieces.items()]


def _marked_columns(sequences: Sequence[str], names: Sequence[str], reference: str) -> Masks:
    width = alphabets.as_bytes(sequences, names).shape[1]
    marked = np.array([mark not in ".-_~" for mark in reference])
    if len(marked) != width or not marked.any():
        raise ValueError(
            f"Its '#=GC RF' line marks {marked.sum()} of {len(marked)} columns, and the sequences "
            f"have {width}. `insertions='keep'` would ignore the line."
        )
    return [marked] * len(sequences)


def _upper_case_columns(
    sequences: Sequence[str], names: Sequence[str], declared: bool
) -> Masks | None:
    """Returns the match columns if lower case and dots mark insertions."""
    if not declared and all(sequence == sequence.lower() for sequence in sequences):
        return None
    is_block = len(set(map(len, sequences))) == 1
    if is_block and _has_lower_case(sequences):
        text = alphabets.as_bytes(sequences, names)
        upper = ((text >= ord("A")) & (text <= ord("Z"))).any(0)
        lower = ((text >= ord("a")) & (text <= ord("z"))).any(0)
        if not (upper & lower).any():
            return [~(lower | (text == ord(".")).all(0))] * len(sequences)
    if is_block and not declared:
        return None
    masks = [
        _IS_MATCH[np.frombuffer(each.encode("ascii", "replace"), np.uint8)] for each in sequences
    ]
    # Where neither reading aligns them all, the better one points to the record at fault.
    better = _misfits(map(np.count_nonzero, masks)) < _misfits(map(len, sequences))
    return masks if declared or better else None


def _has_lower_case(sequences: Sequence[str]) -> bool:
    text = "".join(sequences)
    return text != text.upper()


def _misfits(lengths: Iterable[int]) -> int:
    counts = np.bincount(list(lengths))
    return counts.sum() - counts[1:].max(initial=0)
