"""A picture of a search."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd
import tensorflow as tf
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from tf_energy._runtime.compiler import Nested


def plot_search(
    history: pd.DataFrame,
    metric: str,
    architecture: Sequence[tuple[int, str]],
    weights: Sequence[Nested[np.ndarray]],
) -> Figure:
    """Draws every candidate's score by iteration, and the final members' mixture weights.

    Args:
        history: As `Estimator.history`.
        metric: The name of the score, for its axis.
        architecture: The iteration and name of each member.
        weights: Each member's mixture weight, or an empty list if they have equal shares.

    Returns:
        A figure with the two charts side by side.
    """
    figure = Figure(figsize=(10, max(3.6, 1 + 0.28 * len(architecture))), layout="constrained")
    scores, members = figure.subplots(1, 2, width_ratios=[3, 2])
    _draw_scores(scores, history, metric)
    _draw_members(members, architecture, weights)
    for axes in (scores, members):
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _draw_scores(axes: Axes, history: pd.DataFrame, metric: str) -> None:
    won = history["outcome"].isin(["won", "leading"])
    diverged = history["outcome"] == "diverged"
    incumbent = history["is_incumbent"].astype(bool)
    layers: list[tuple[pd.Series, str, dict]] = [
        (~won & ~diverged & ~incumbent, "lost", {"color": "0.6", "marker": "o", "ls": ""}),
        (won, "won", {"color": "C0", "marker": "o"}),
        (incumbent, "incumbent", {"color": "C1", "marker": "_", "ms": 16, "mew": 2, "ls": ""}),
    ]
    for chosen, label, style in layers:
        if chosen.any():
            axes.plot(history["iteration"][chosen], history["score"][chosen], label=label, **style)
    if diverged.any():
        at, edge = history["iteration"][diverged], axes.get_xaxis_transform()
        axes.plot(at, [0.98] * len(at), "x", color="C3", transform=edge, label="diverged")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(title="Search", xlabel="iteration")
    axes.set_ylabel(metric, parse_math=False)
    if len(history):
        axes.legend(frameon=False)


def _draw_members(
    axes: Axes, architecture: Sequence[tuple[int, str]], weights: Sequence[Nested[np.ndarray]]
) -> None:
    flat = [np.concatenate([np.ravel(part) for part in tf.nest.flatten(w)]) for w in weights]
    count = len(architecture)
    if not flat:
        label, sizes = "equal shares (no mixture weights)", [1 / count] * count
    elif all(entries.size == 1 for entries in flat):
        label, sizes = "mixture weight", [entries.item() for entries in flat]
    else:
        label, sizes = "mean absolute mixture weight", [abs(entries).mean() for entries in flat]
    axes.bar_label(axes.barh(range(count), sizes, 0.6), fmt="%.3g", padding=3)
    axes.set_yticks(range(count), [f"t{t}: {name}" for t, name in architecture], parse_math=False)
    axes.margins(x=0.15)
    axes.invert_yaxis()
    axes.set(title="Ensemble", xlabel=label)
