"""Pictures of RBMs and of sequence families. They need Matplotlib, from the `plot` extra.

Each function returns a `Figure`: a notebook shows it, and `figure.savefig(path)` writes it.
Units are numbered from 0, and so are sites unless they have residue numbers.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.colors import CenteredNorm
from matplotlib.figure import Figure

from tf_energy._checks import invalid
from tf_energy.rbm.diagnostics import SampleCheck
from tf_energy.rbm.history import History
from tf_energy.rbm.model import RBM, check_model
from tf_energy.rbm.sequences.plots import (
    chosen_units,
    literal_legend,
    plot_contact_map,
    plot_mutations,
    plot_precision,
    plot_statistics,
    plot_unit_inputs,
    plot_weight_logos,
)

__all__ = [
    "plot_contact_map",
    "plot_mutations",
    "plot_precision",
    "plot_samples",
    "plot_statistics",
    "plot_training",
    "plot_unit_inputs",
    "plot_weight_images",
    "plot_weight_logos",
]

_MOST_IMAGES = 64


def plot_weight_images(
    model: RBM, shape: tuple[int, int] | None = None, units: Sequence[int] | None = None
) -> Figure:
    """Draws the weights of hidden units as images, red for positive, on one scale.

    Args:
        model: The model.
        shape: The rows and columns of an image; by default the visible layer's, or a square.
        units: The hidden units; by default the 64 with the largest weights.

    Returns:
        A figure with one panel for each unit, under its number.

    Example:
        >>> from tf_energy import rbm
        >>> figure = rbm.plots.plot_weight_images(rbm.BinaryRBM(6, 2), shape=(2, 3))
    """
    owner = "plot_weight_images"
    check_model(model, owner)
    layer, side = model.visible, math.isqrt(model.visible.size)
    size = shape or (layer.shape if len(layer.shape) == 2 else (side, side))
    if len(size) != 2 or math.prod(size) != layer.size:
        raise invalid("shape", owner, f"rows and columns that make {layer.size} pixels", shape)
    w = np.reshape(model.plain_weights(), (*size, -1))
    chosen = chosen_units(np.square(w).sum((0, 1)), units, _MOST_IMAGES, owner)
    columns = min(len(chosen), math.ceil(math.sqrt(2 * len(chosen))))
    columns = next((c for c in range(columns, columns + 5) if not len(chosen) % c), columns)
    rows = math.ceil(len(chosen) / columns)
    figure = Figure(figsize=(1.2 + 0.8 * columns, 0.3 + 0.95 * rows), layout="constrained")
    panels = figure.subplots(rows, columns, squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    scale = CenteredNorm(halfrange=float(np.quantile(abs(w[..., chosen]), 0.998)) or 1)
    for axes, unit in zip(panels.flat, chosen, strict=False):
        image = axes.imshow(w[..., unit], cmap="RdBu_r", norm=scale)
        axes.set_title(str(unit), fontsize="x-small", pad=2)
    figure.colorbar(image, ax=panels, label="weight", shrink=0.8, extend="both")
    for axes in panels.flat[len(chosen) :]:
        axes.set_visible(False)
    return figure


def plot_training(history: History) -> Figure:
    """Draws learning curves against the number of updates.

    Args:
        history: A `History` that was given data to score, and has been called.

    Returns:
        A figure with one line for each set of data.
    """
    if not isinstance(history, History) or history.curves.empty:
        raise invalid("history", "plot_training", "a History that has scored some data", history)
    curves = history.curves
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.plot(curves.index, curves.to_numpy(), ".-")
    literal_legend(axes, curves.columns)
    axes.set(xlabel="updates", ylabel=history.metric, xscale="log")
    axes.grid(axis="y", alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def plot_samples(check: SampleCheck) -> Figure:
    """Draws data and samples together on the data's first principal components.

    Args:
        check: What `check_samples` returned.

    Returns:
        A figure with a panel for components 1 and 2, and one for 3 and 4 if there are as many.

    Example:
        >>> from tf_energy import rbm
        >>> data = [[1, 1, 1], [0, 0, 0], [1, 0, 0]]
        >>> check = rbm.check_samples(rbm.BinaryRBM(3, 2), data, samples=data)
        >>> figure = rbm.plots.plot_samples(check)
    """
    if not isinstance(check, SampleCheck):
        raise invalid("check", "plot_samples", "what check_samples returned", check)
    last = check.data.shape[1] - 1
    pairs = [(0, min(1, last)), (2, 3)][: 1 + (last >= 3)]
    figure = Figure(figsize=(4.5 * len(pairs), 4.3), layout="constrained")
    for axes, (x, y) in zip(figure.subplots(1, len(pairs), squeeze=False)[0], pairs, strict=True):
        axes.plot(check.data[:, x], check.data[:, y], ".", ms=3, color="0.65", label="data")
        axes.plot(check.samples[:, x], check.samples[:, y], ".", ms=3, c="#D55E00", label="samples")
        axes.set(xlabel=f"component {x + 1}", ylabel=f"component {y + 1}")
    axes.legend(frameon=False, markerscale=3)
    figure.suptitle(f"{check.misplaced:.0%} of the samples are misplaced")
    return figure
