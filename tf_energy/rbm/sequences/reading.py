"""Alignment files: FASTA, A2M, A3M and Stockholm, through Biopython's parsers."""

from __future__ import annotations

import gzip
import io
import itertools
import logging
import os
import string
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from tf_energy._checks import brief, check_choice
from tf_energy.rbm.sequences import alphabets
from tf_energy.rbm.sequences.alignment import Alignment

_logger = logging.getLogger(__name__)

_GZIP_MAGIC = b"\x1f\x8b"
_STOCKHOLM = "# STOCKHOLM"
_WITHOUT_INSERTIONS = str.maketrans("", "", string.ascii_lowercase + ".")
# Records in which HH-suite keeps structure predictions and the like.
_ANNOTATIONS = {"ss_pred", "ss_conf", "ss_dssp", "sa_dssp", "aa_pred", "aa_dssp"}

Record = tuple[str, str, str]  # Name, description and sequence.


def read_alignment(
    path: str | os.PathLike[str],
    alphabet: str | None = None,
    *,
    insertions: str = "auto",
    encoding: str = "utf-8-sig",
) -> Alignment:
    """Reads aligned FASTA, A2M, A3M or Stockholm, plain or gzipped. It needs the `bio` extra.

    An ambiguous or non-standard letter, such as X in a protein or N in RNA, is read as a gap.
    `Alignment.ambiguous` counts these, and a warning is logged.

    Args:
        path: The file. Its content tells the format and the compression.
        alphabet: "protein", "rna", "dna" or your own letters. By default it is inferred.
        insertions: "drop" removes lower-case letters and dots, as A2M and A3M mean them; "keep"
            ignores case and reads dots as gaps. "auto" drops them if the file is named as A2M or
            A3M, if only that aligns the sequences, or if lower case has columns to itself.
        encoding: That of the text.

    Raises:
        ValueError: The file is empty, damaged or not aligned, or has a letter that cannot be read.
            The message names the record.
    """
    check_choice("insertions", "read_alignment", insertions, ("auto", "drop", "keep"))
    letters = None if alphabet is None else alphabets.letters_of(alphabet, "read_alignment")
    problem = f"Cannot read the alignment {os.fspath(path)!r}."
    try:
        names, descriptions, sequences = zip(*_records(path, encoding), strict=True)
        declared = not {".a2m", ".a3m"}.isdisjoint(map(str.lower, Path(path).suffixes[-2:]))
        matched = _match_columns(list(sequences), list(names), insertions, declared)
        alignment = Alignment.from_sequences(matched, letters, names, descriptions)
    except UnicodeError as error:
        hint = "Save it as UTF-8, or pass `encoding=`, such as 'utf-16' or 'cp1252'."
        raise ValueError(f"{problem} It is not {encoding} text. {hint}") from error
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{problem} Its compression is damaged or cut short: {error}") from error
    except ValueError as error:
        raise ValueError(f"{problem} {error}") from error
    if insertions == "auto" and not declared and alignment.length < len(sequences[0].rstrip("*")):
        message = "Dropped the lower case of %r as insertions; `insertions='keep'` would keep it."
        _logger.warning(message, os.fspath(path))
    if counts := alignment.ambiguous:
        message = "Read %d ambiguous letters of %r as gaps: %s"
        _logger.warning(message, sum(counts.values()), os.fspath(path), counts)
    return alignment


def _records(path: str | os.PathLike[str], encoding: str) -> list[Record]:
    with open(path, "rb") as raw:
        stream = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(_GZIP_MAGIC) else raw
        with io.TextIOWrapper(stream, encoding) as text:
            # MMseqs2 ends entries with NUL, and files that were joined keep their byte-order marks.
            lines = filter(None, (line.strip().strip("\0\ufeff\x1a") for line in text))
            first = next(lines, "")
            parse = _stockholm if first.startswith(_STOCKHOLM) else _fasta
            try:
                records = list(parse(itertools.chain([first] if first else [], lines)))
            except ModuleNotFoundError as error:
                error.add_note('Install Biopython with: pip install "tf_energy[bio]"')
                raise
    if not records:
        raise ValueError("It is empty: it holds no sequence.")
    return records


def _fasta(lines: Iterable[str]) -> Iterator[Record]:
    from Bio.SeqIO.FastaIO import SimpleFastaParser

    content = (line for line in lines if line[0] not in "#;")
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


def _stockholm(lines: Iterable[str]) -> Iterator[Record]:
    from Bio.AlignIO.StockholmIO import StockholmIterator

    content = [line for line in lines if line[0] != "#" or line.startswith(_STOCKHOLM)]
    if (count := sum(line.startswith(_STOCKHOLM) for line in content)) > 1:
        raise ValueError(f"It holds {count} alignments. Put the one to read in a file of its own.")
    if content[-1] != "//" or content.count("//") > 1:
        raise ValueError(f"It must end at its only '//' line; the last is {brief(content[-1])}.")
    # Biopython makes dashes of dots, which would hide the columns that are insertions.
    rows = (" ".join(line.split()).replace(".", "\0") for line in content[1:])
    parser = StockholmIterator(io.StringIO("\n".join([f"{_STOCKHOLM} 1.0", *rows])))
    try:
        next(parser, None)
    except ValueError:
        # If it got as far as comparing lengths, our own check will name the record.
        if not hasattr(parser, "sequences"):
            raise
    for name, sequence in parser.sequences.items():
        yield name.replace("\0", "."), "", sequence.replace("\0", ".").replace(" ", "")


def _match_columns(
    sequences: list[str], names: list[str], insertions: str, declared: bool
) -> list[str]:
    """Returns the sequences without insertions, if the file has such, and without a final stop."""
    if all(sequence.endswith("*") for sequence in sequences):
        sequences = [sequence[:-1] for sequence in sequences]
    has_upper = any(sequence != sequence.lower() for sequence in sequences)
    if insertions == "keep" or (insertions == "auto" and not has_upper):
        return sequences
    has_lower = any(sequence != sequence.upper() for sequence in sequences)
    is_block = len(set(map(len, sequences))) == 1
    if is_block and has_lower:
        text = alphabets.as_bytes(sequences, names)
        upper = ((text >= ord("A")) & (text <= ord("Z"))).any(0)
        lower = ((text >= ord("a")) & (text <= ord("z"))).any(0)
        if not (upper & lower).any():
            inserted = lower | (text == ord(".")).all(0)
            return [row.tobytes().decode() for row in text[:, ~inserted]]
    stripped = [sequence.translate(_WITHOUT_INSERTIONS) for sequence in sequences]
    if insertions == "drop" or declared:
        return stripped
    # Where neither reading aligns them all, the better one points to the record at fault.
    return stripped if not is_block and _misfits(stripped) < _misfits(sequences) else sequences


def _misfits(sequences: list[str]) -> int:
    return len(sequences) - np.bincount(list(map(len, sequences)))[1:].max(initial=0)
