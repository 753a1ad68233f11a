"""Writing a file so that readers see the old one or the whole new one, never a part."""

from __future__ import annotations

import contextlib
import errno
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tf_energy._checks import invalid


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
        flush_to_disk(partial)
        partial.replace(target)


def flush_to_disk(path: Path) -> None:
    """Returns when a file's contents would survive a loss of power."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def local_folder(argument: str, owner: str, folder: str | os.PathLike[str]) -> Path:
    """Returns the path of a folder, which need not exist, in which renaming is atomic."""
    if not isinstance(folder, str | os.PathLike) or Path(folder).expanduser().is_file():
        raise invalid(argument, owner, "the path of a folder", folder)
    if "://" in (path := os.fspath(folder)):
        raise invalid(argument, owner, "a local folder (copy its files afterwards)", path)
    return Path(path).expanduser()
