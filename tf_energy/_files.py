"""Writing a file so that readers see the old one or the whole new one, never a part."""

from __future__ import annotations

import contextlib
import errno
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def atomic_path(path: str | os.PathLike[str], overwrite: bool = True) -> Iterator[Path]:
    """Yields a path to write, which takes the place of `path` if the block ends without error."""
    if not overwrite and os.path.lexists(path):
        raise FileExistsError(errno.EEXIST, "Pass overwrite=True to replace", os.fspath(path))
    target = Path(path)
    target.parent.resolve(strict=True)  # So that the error names the folder, not our scratch one.
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=target.parent) as folder:
        partial = Path(folder, target.name)
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(target)
