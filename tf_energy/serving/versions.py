"""Numbered version folders that appear atomically and are never overwritten."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tf_energy._checks import invalid


def local_folder(base_dir: str | os.PathLike[str]) -> Path:
    """Returns `base_dir` as a path, if versions can be published in it and loaded from it."""
    if not isinstance(base_dir, str | os.PathLike) or os.path.isfile(base_dir):
        raise invalid("base_dir", "export", "the path of a folder", base_dir)
    path = os.fspath(base_dir)
    if "://" in path:  # Object stores cannot rename a folder atomically.
        raise invalid("base_dir", "export", "a local folder (copy the version afterwards)", path)
    if set(path) & set("*?["):
        allowed = "free of *, ? and [, which TensorFlow reads as a pattern when it loads"
        raise invalid("base_dir", "export", allowed, path)
    return Path(path).expanduser()


@contextlib.contextmanager
def staging(base: Path) -> Iterator[Path]:
    """Yields a path on the file system of `base` that a server ignores, and removes it after."""
    base.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".staging-", dir=base) as private:
        # A subfolder gets ordinary permissions, so a server under another user can read it.
        yield Path(private) / "model"


def publish(folder: Path, base: Path) -> Path:
    """Renames `folder` to the next free version under `base`, and returns that path."""
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
    while True:
        taken = [int(name) for name in os.listdir(base) if name.isdecimal()]
        version = base / str(max(taken, default=0) + 1)
        try:
            return folder.rename(version)
        except OSError:
            # A rename never replaces a folder with files in it: another export won this number.
            if not version.exists():
                raise
