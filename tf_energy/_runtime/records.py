"""Nested state as a zip file of JSON and NumPy arrays. Reading one runs no code."""

from __future__ import annotations

import io
import json
import zipfile
from typing import IO, Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

# Numbers, text and arrays in dicts and lists: what a checkpoint holds.
State: TypeAlias = dict[str, Any]

_MANIFEST = "manifest.json"
_ARRAY = "__array__"


def write(file: IO[bytes], state: object) -> None:
    """Writes dicts, lists, JSON scalars and numeric arrays, nested in any way."""
    with zipfile.ZipFile(file, "w") as archive:

        def store(value: ArrayLike) -> object:
            if isinstance(value, np.generic):
                return value.item()
            name = f"{len(archive.filelist)}.npy"
            with archive.open(name, "w", force_zip64=True) as entry:
                np.save(entry, np.asarray(value), allow_pickle=False)
            return {_ARRAY: name}

        archive.writestr(_MANIFEST, json.dumps(state, default=store))


def read(file: IO[bytes]) -> object:
    """Returns what `write` stored, with tuples as lists."""
    with zipfile.ZipFile(file) as archive:

        def load(entry: State) -> State | np.ndarray:
            if set(entry) != {_ARRAY}:
                return entry
            return np.load(io.BytesIO(archive.read(entry[_ARRAY])), allow_pickle=False)

        return json.loads(archive.read(_MANIFEST), object_hook=load)


def dumps(state: object) -> bytes:
    """Returns `state` as bytes."""
    write(file := io.BytesIO(), state)
    return file.getvalue()


def loads(data: bytes) -> object:
    """Returns the state that `dumps` encoded."""
    return read(io.BytesIO(data))
