"""The one progress bar."""

from __future__ import annotations

from tqdm import tqdm


def progress_bar(
    description: str, total: int | None, shown: bool = True, unit: str = "step", delay: float = 1
) -> tqdm:
    """Returns a bar, to be used as a context manager, that appears after `delay` seconds."""
    return tqdm(
        desc=description, total=total, unit=unit, disable=not shown, delay=delay, mininterval=0.5
    )
