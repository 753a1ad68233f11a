"""The one progress bar."""

from __future__ import annotations

from tqdm import tqdm


def progress_bar(
    description: str, total: int | None, shown: bool = True, unit: str = "step"
) -> tqdm:
    """Returns a bar, to be used as a context manager, that appears once a job takes a second."""
    return tqdm(
        desc=description, total=total, unit=unit, disable=not shown, delay=1, mininterval=0.5
    )
