"""Pictures of lattice models. They need Matplotlib, which the `plot` extra installs.

Each function returns a `Figure`: a notebook shows it, and `figure.savefig(path)` writes it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import dates, rc_context, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tf_energy._checks import invalid
from tf_energy.lattice import explain
from tf_energy.lattice.premade.models import LatticeModel

_MAX_PANELS = 12
_MAX_BARS = 30
# Names come from users' data, so a "$" in one is not the start of a formula.
_literal_text: Callable[..., Any] = rc_context({"text.parse_math": False})


@_literal_text
def plot_shapes(
    model: Any,
    table: Any,
    features: Sequence[str] | None = None,
    *,
    output: int | str | None = None,
) -> Figure:
    """Draws the mean output against each feature, in raw units and on one vertical scale.

    By default it shows the 12 most important features. See `explain.partial_dependence`.
    """
    if features is None:
        features = list(explain.importance(model, table, output=output).index[:_MAX_PANELS])
    figure, panels = _panels(len(features), share_y=True)
    for axes, name in zip(panels, features, strict=True):
        _draw_curve(axes, means := explain.partial_dependence(model, table, name, output=output))
    figure.supylabel(f"mean {means.name}", fontsize="medium")
    return figure


@_literal_text
def plot_surface(
    model: Any, table: Any, x: str, y: str, *, output: int | str | None = None
) -> Figure:
    """Draws the mean output against two features, with quantiles evenly spaced along each."""
    means = explain.partial_dependence(model, table, [y, x], output=output, points=24)
    return _heat_map(means, f"mean {means.name}")


@_literal_text
def plot_importance(model: Any, table: Any, *, output: int | str | None = None) -> Figure:
    """Draws `explain.importance` for the 30 most important features."""
    sizes = explain.importance(model, table, output=output)[:_MAX_BARS][::-1]
    figure = Figure(figsize=(6, 1 + 0.27 * len(sizes)), layout="constrained")
    axes = figure.subplots()
    axes.barh(range(len(sizes)), sizes, 0.65, tick_label=list(sizes.index))
    axes.set_xlabel(f"mean distance by which the feature moves the {sizes.name}")
    axes.spines[["top", "right"]].set_visible(False)
    return figure


@_literal_text
def plot_calibrators(model: Any, features: Sequence[str] | None = None) -> Figure:
    """Draws all calibrators of each feature, by default of the first 12."""
    premade = _premade_of(model)
    names = premade.encoder.names[:_MAX_PANELS] if features is None else features
    figure, panels = _panels(len(names), share_y=False)
    for axes, name in zip(panels, names, strict=True):
        curves = premade.learned_calibrators(name)
        is_category = premade.encoder.features[premade.encoder.names.index(name)].categorical
        for curve in curves:
            known = curve.iloc[:-1]
            known = known.iloc[:15].rename(str) if is_category else known
            _draw_curve(axes, known, opacity=max(0.15, len(curves) ** -0.5))
    figure.supylabel("calibrated value", fontsize="medium")
    return figure


@_literal_text
def plot_lattice(model: Any, index: int = 0, features: Sequence[str] | None = None) -> Figure:
    """Draws the vertices of one lattice over two of its features, averaged over the others."""
    lattices = _premade_of(model).learned_lattices()
    if not 0 <= index < len(lattices):
        raise invalid(
            "index", "plot_lattice", f"below {len(lattices)}, the number of lattices", index
        )
    vertices = lattices[index]
    names = list(vertices.index.names[:2] if features is None else features)
    if len(names) != 2 or not set(names) <= set(vertices.index.names):
        raise invalid("features", "plot_lattice", f"two of {list(vertices.index.names)}", names)
    # A feature may be on several axes of one lattice.
    axes = list(vertices.index.names)
    levels = [axes.index(names[0]), len(axes) - 1 - axes[::-1].index(names[1])]
    return _heat_map(vertices.groupby(level=levels[::-1]).mean(), "vertex value")


def _premade_of(model: object) -> LatticeModel:
    inner = getattr(model, "model_", None) or getattr(model, "model", model)
    if not isinstance(inner, LatticeModel):
        allowed = "a premade model, or a fitted estimator with one"
        raise invalid("model", "the plot", allowed, type(model).__name__)
    return inner


def _panels(count: int, share_y: bool) -> tuple[Figure, list[Axes]]:
    columns = min(count, 3 if count in (5, 6, 9) else 4)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(0.5 + 3 * columns, 2.6 * rows), layout="constrained")
    panels = list(figure.subplots(rows, columns, sharey=share_y, squeeze=False).flat)
    for axes in panels[count:]:
        axes.remove()
    return figure, panels[:count]


def _draw_curve(axes: Axes, curve: pd.Series, opacity: float = 1.0) -> None:
    if pd.api.types.is_string_dtype(curve.index):
        axes.plot(curve.to_numpy(), "o", color="C0", alpha=opacity)
        labels = [label if len(label) <= 16 else label[:15] + "…" for label in curve.index]
        tilt: dict[str, Any] = {"rotation": 60, "ha": "right", "rotation_mode": "anchor"}
        crowded = sum(map(len, labels)) > 24
        axes.set_xticks(range(len(curve)), labels, fontsize="small", **(tilt if crowded else {}))
        axes.set_xlim(-0.5, len(curve) - 0.5)
    else:
        axes.plot(
            curve.index.total_seconds() if curve.index.dtype.kind == "m" else curve.index,
            curve.to_numpy(),
            ".-" if len(curve) <= 20 else "-",
            color="C0",
            alpha=opacity,
        )
        if isinstance(curve.index, pd.DatetimeIndex):
            axes.xaxis.set_major_locator(locator := dates.AutoDateLocator(minticks=2, maxticks=5))
            axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))
        else:
            axes.xaxis.set_major_locator(ticker.MaxNLocator(4))
    axes.set_xlabel(str(curve.index.name))
    axes.grid(axis="y", alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)


def _heat_map(values: pd.Series, label: str) -> Figure:
    """Draws a series whose index is the product of rows and columns."""
    rows, columns = (values.index.get_level_values(level).unique() for level in (0, 1))
    figure = Figure(figsize=(6, 4.5), layout="constrained")
    axes = figure.subplots()
    grid = values.to_numpy().reshape(len(rows), len(columns))
    figure.colorbar(axes.imshow(grid, origin="lower", aspect="auto"), label=label)
    for axis, index in ((axes.xaxis, columns), (axes.yaxis, rows)):
        is_text = pd.api.types.is_string_dtype(index)
        places = np.unique(np.linspace(0, len(index) - 1, len(index) if is_text else 6).round())
        shown = index[places.astype(int)]
        texts = (
            [f"{value:.5g}" for value in shown] if index.dtype.kind == "f" else shown.astype(str)
        )
        axis.set_ticks(places, list(texts))
        axis.set_label_text(str(index.name))
    if columns.dtype.kind not in "fi":
        axes.tick_params(axis="x", rotation=90)
    return figure
