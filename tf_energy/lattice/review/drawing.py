"""Drawing effects and performance with Matplotlib, for the plots and the report alike."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import ParamSpec

import numpy as np
import pandas as pd
from matplotlib import dates, rc_context, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from tf_energy.lattice.review.effects import Effect, Grid, as_raw
from tf_energy.lattice.spec.features import Feature

BLUE, GREY = "#1f5fa8", "#c9ced6"
MOST_CATEGORIES, MOST_BARS = 20, 30
FAN_COVERAGES = (0.95, 0.8, 0.5)
FAN_LEVELS = np.sort([0.5, *(0.5 + way * each / 2 for each in FAN_COVERAGES for way in (-1, 1))])
_BINS = 30
# The most vertices along an axis whose values fit on a lattice as text.
_MOST_NUMBERED = 6
_MOST_TICKS = 12
_SHADE = 0.18
# The tallest bar of a density takes this share of the height.
_DENSITY = 0.22
_UNITS = {"days": 86_400, "hours": 3600, "minutes": 60, "seconds": 1}

Arguments = ParamSpec("Arguments")


def literal_text(draw: Callable[Arguments, Figure]) -> Callable[Arguments, Figure]:
    """Names come from users' data, so a "$" in one is not the start of a formula."""
    return rc_context({"text.parse_math": False})(draw)


def spell(value: object, digits: int = 4) -> str:
    """Returns a value as short text. A gap is "missing"."""
    if pd.isna(value):
        return "missing"
    if isinstance(value, pd.Timestamp | pd.Timedelta):
        return str(value.round("s")).removesuffix("+00:00").removesuffix(" 00:00:00")
    if isinstance(value, float | np.floating):
        is_long = 10**digits <= abs(number := float(value) + 0) < 1e15
        return f"{number:,.0f}" if is_long else f"{number:.{digits}g}"
    return str(value)


def curve(axes: Axes, effect: Effect, baseline: float = 0.0) -> None:
    """Draws one feature's effect above a baseline, with its errors and the rows' density."""
    axes.axhline(baseline, color="0.55", linewidth=0.6)
    scores = baseline + effect.scores
    _with_bands(axes, effect, scores, (scores + np.outer([-2, 2], effect.errors))[None])


def fan(axes: Axes, effect: Effect, quantiles: np.ndarray) -> None:
    """Draws `(levels, values)` quantiles at `FAN_LEVELS`, on the values of a feature's effect."""
    count = len(FAN_COVERAGES)
    bands = np.stack([quantiles[:count], quantiles[:count:-1]], axis=1)
    _with_bands(axes, effect, quantiles[count], bands)
    clear_of_density(axes)
    shades = [
        Patch(color=BLUE, alpha=1 - (1 - _SHADE) ** (1 + at), linewidth=0) for at in range(count)
    ]
    names = ["median", *(f"{coverage:.0%}" for coverage in FAN_COVERAGES[::-1])]
    handles = [Line2D([], [], color=BLUE), *shades[::-1]]
    axes.legend(
        handles,
        names,
        loc="lower left",
        bbox_to_anchor=(0, 1),
        ncols=len(names),
        frameon=False,
        fontsize="small",
        handlelength=1.2,
        columnspacing=1,
    )


def _with_bands(axes: Axes, effect: Effect, scores: np.ndarray, bands: np.ndarray) -> None:
    """Draws scores at the values of an effect, inside `(bands, 2, values)` nested bands."""
    (grid,) = effect.grids
    bar = functools.partial(axes.plot, color=BLUE, linewidth=1)
    dots = functools.partial(axes.plot, color=BLUE, markersize=4)
    if len(bands) > 1:
        bar = functools.partial(bar, linewidth=7, alpha=_SHADE, solid_capstyle="butt")
    if grid.feature.categorical or grid.feature.kind == "flag":
        (shown, note), label = _commonest(grid, effect.shares), grid.feature.name
        axes.text(0.99, 0.98, note, transform=axes.transAxes, ha="right", va="top", size="x-small")
        for band in bands:
            bar(np.tile(range(len(shown)), (2, 1)), band[:, shown])
        dots(scores[shown], "o")
        places = np.arange(len(shown))
        _density(axes, places - 0.35, places + 0.35, effect.shares[shown])
        name_ticks(axes, _names(grid, shown))
    else:
        label = _line(axes, grid, scores[: grid.ordinary], bands[..., : grid.ordinary])
        # Gaps and special values have no place on the axis, so they stand to its right.
        others = [
            at for at in range(grid.ordinary, len(scores)) if _occurs(grid, effect.shares, at)
        ]
        margin = axes.get_yaxis_transform()
        for step, (at, name) in enumerate(zip(others, _names(grid, others), strict=True)):
            x = 1.05 + 0.06 * step
            for band in bands:
                bar([x, x], band[:, at], transform=margin, clip_on=False, scalex=False)
            dots([x], [scores[at]], "o", mfc="white", transform=margin, clip_on=False, scalex=False)
            text = axes.text(x, -0.02, name, transform=axes.transAxes, ha="center", va="top")
            text.set(rotation=90, fontsize="small")
    finish(axes, label)


def pair(axes: Axes, effect: Effect, limit: float) -> None:
    """Draws a pair's effect in colours from `-limit` to `limit`, with dots where rows lie."""
    sides = []
    for axis, grid, ticks in zip((1, 0), effect.grids, (axes.xaxis, axes.yaxis), strict=True):
        shown, note = _commonest(grid, effect.shares.sum(axis))
        names = list(map(_short, _names(grid, shown)))
        # Every category is named, and so are the gaps and special codes that follow the numbers.
        stride = 1 if grid.feature.categorical else math.ceil(grid.ordinary / _MOST_TICKS)
        named = np.flatnonzero((shown % stride == 0) | (shown >= grid.ordinary))
        ticks.set_ticks(named, [names[at] for at in named], fontsize="x-small")
        ticks.set_label_text(f"{_short(grid.feature.name, 32)}\n{note}".strip())
        sides.append(shown)
    scores, shares = (each[np.ix_(*sides)].T for each in (effect.scores, effect.shares))
    edges = (np.arange(len(side) + 1) - 0.5 for side in sides)
    cells = axes.pcolormesh(
        *edges, scores, cmap="RdBu_r", vmin=-limit, vmax=limit, linewidth=0.2, edgecolors="face"
    )
    rows, columns = np.nonzero(shares)
    axes.scatter(
        columns,
        rows,
        0.3 + min(45, 12_000 / shares.size) * shares[rows, columns] / shares.max(initial=1e-9),
        "0.15",
        alpha=0.6,
        linewidths=0,
    )
    _tilt_names(axes)
    axes.tick_params(length=0)
    axes.figure.colorbar(cells, ax=axes, aspect=30).ax.tick_params(labelsize="x-small")


def calibrators(axes: Axes, feature: Feature, curves: Sequence[pd.Series]) -> None:
    """Draws a feature's `learned_calibrators`, without the outputs for gaps and special codes."""
    curves, label = [c.iloc[: -1 - len(feature.special_values)] for c in curves], feature.name
    plot = functools.partial(axes.plot, color=BLUE, alpha=max(0.15, max(1, len(curves)) ** -0.5))
    if curves and feature.categorical:
        plot(np.transpose([c.iloc[:MOST_CATEGORIES] for c in curves]), "o")
        name_ticks(axes, list(map(str, curves[0].index[:MOST_CATEGORIES])))
    elif curves:
        joined = np.concatenate([curve.index.to_numpy(float) for curve in curves])
        joined, _, label = _number_axis(axes, feature, joined, joined)
        ends = np.cumsum(list(map(len, curves)))
        for x, curve in zip(np.split(joined, ends[:-1]), curves, strict=True):
            plot(x, curve.to_numpy(), ".-" if len(x) <= 20 else "-")
    name_rule(axes, feature)
    finish(axes, label)


def lattice(axes: Axes, vertices: np.ndarray, across: str, up: str) -> None:
    """Draws `(up, across)` vertex values on their grid, with the bilinear surface between them."""
    rows, columns = vertices.shape
    y, x = (np.linspace(0, size - 1, 97) for size in vertices.shape)
    surface = np.array([np.interp(x, range(columns), row) for row in vertices])
    surface = np.array([np.interp(y, range(rows), column) for column in surface.T]).T
    axes.figure.colorbar(axes.contourf(x, y, surface, 14, cmap="Blues"), label="lattice output")
    axes.hlines(range(rows), 0, columns - 1, "0.25", linewidth=0.6)
    axes.vlines(range(columns), 0, rows - 1, "0.25", linewidth=0.6)
    if max(rows, columns) <= _MOST_NUMBERED:
        box = {"boxstyle": "round", "facecolor": "white", "edgecolor": "0.25", "linewidth": 0.6}
        for (row, column), value in np.ndenumerate(vertices):
            axes.text(column, row, spell(value, 3), ha="center", va="center", bbox=box)
    for axis, name in ((axes.xaxis, across), (axes.yaxis, up)):
        axis.set_major_locator(ticker.MaxNLocator(integer=True))
        axis.set_label_text(f"{_short(name, 32)}, calibrated")
    axes.use_sticky_edges = False
    axes.margins(0.08)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def clear_of_density(axes: Axes) -> None:
    """Extends the vertical axis downwards, so that the grey bars lie below all that is drawn."""
    low, high = axes.get_ylim()
    axes.set_ylim(low - (high - low) * _DENSITY / (1 - _DENSITY), high)


def name_rule(axes: Axes, feature: Feature) -> None:
    """Gives a panel its feature's monotonicity rule, if there is one, as a title."""
    if feature.monotone:
        way = "increasing" if feature.direction > 0 else "decreasing"
        rule = "follows the given order" if feature.categorical else way
        axes.set_title(f"rule: {rule}", loc="left", color=BLUE, fontsize="medium")


def importance(sizes: pd.Series) -> Figure:
    """Returns a bar chart of the largest sizes."""
    sizes = sizes[:MOST_BARS][::-1]
    figure = Figure(figsize=(6.5, 0.8 + 0.24 * len(sizes)), layout="constrained")
    axes = figure.subplots()
    names = [_short(name, 32) for name in sizes.index]
    axes.barh(range(len(sizes)), sizes, 0.65, tick_label=names, color=BLUE)
    axes.set_ylim(-0.7, len(sizes) - 0.3)
    axes.set_xlabel(_short(f"mean absolute effect on the {sizes.name}", 80))
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def calibration(axes: Axes, groups: pd.DataFrame, subject: str) -> None:
    """Draws observed against predicted means, with two standard errors."""
    axes.errorbar(
        groups["predicted"],
        groups["observed"],
        2 * groups["error"],
        fmt="o",
        color=BLUE,
        markersize=4,
        elinewidth=1,
    )
    ends = [groups["predicted"].min(), groups["predicted"].max()]
    axes.plot(ends, ends, "--", color="0.55", linewidth=0.8)
    axes.set_ylabel("observed")
    finish(axes, f"predicted {subject}")


def lift(axes: Axes, groups: pd.DataFrame, unit: str) -> None:
    """Draws how much of the outcome the rows with the highest predictions hold."""
    axes.plot(np.r_[0, groups["reached"]], np.r_[0, groups["captured"]], ".-", color=BLUE)
    axes.plot([0, 1], [0, 1], "--", color="0.55", linewidth=0.8)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(ticker.PercentFormatter(1))
    axes.set_ylabel("share of the outcome")
    finish(axes, f"share of {unit}, highest predictions first")


def name_ticks(axes: Axes, names: Sequence[str]) -> None:
    """Labels the places 0, 1, ... of the horizontal axis."""
    labels = list(map(_short, names))
    axes.set_xticks(range(len(labels)), labels, fontsize="x-small" if len(labels) > 10 else "small")
    if len(labels) * max(map(len, labels)) > 36:
        _tilt_names(axes)
    axes.set_xlim(-0.6, len(labels) - 0.4)


def finish(axes: Axes, label: str) -> None:
    """Labels the horizontal axis, and gives the axes the common look."""
    axes.set_xlabel(_short(label, 48))
    axes.grid(axis="y", alpha=0.3)
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)


def _tilt_names(axes: Axes) -> None:
    for name in axes.get_xticklabels():
        name.set(rotation=50, ha="right", rotation_mode="anchor")


def _number_axis(
    axes: Axes, feature: Feature, x: np.ndarray, seen: np.ndarray
) -> tuple[np.ndarray, np.ndarray, str]:
    """Sets the horizontal axis up for a feature. Returns both arrays in its units, and a label."""
    label = feature.name
    if feature.kind in ("time", "zoned time"):
        x, seen = (dates.date2num(as_raw(feature, each).to_numpy("M8[s]")) for each in (x, seen))
        axes.xaxis.set_major_locator(locator := dates.AutoDateLocator(minticks=2, maxticks=5))
        axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))
    else:
        if feature.kind == "duration":
            unit = next((u for u, size in _UNITS.items() if abs(x).max() > 3 * size), "seconds")
            x, seen, label = x / _UNITS[unit], seen / _UNITS[unit], f"{label} ({unit})"
        _scale(axes, x, seen)
    return x, seen, label


def _line(axes: Axes, grid: Grid, scores: np.ndarray, bands: np.ndarray) -> str:
    """Draws a numeric feature's curve, and returns the label of its axis."""
    x = grid.values[: grid.ordinary]
    seen = np.clip(grid.seen[grid.feature.is_ordinary(grid.seen)], x[0], x[-1])
    x, seen, label = _number_axis(axes, grid.feature, x, seen)
    # A straight segment bends on a logarithmic axis.
    scale = axes.xaxis.get_transform()
    first, last = scale.transform(x[[0, -1]])
    even = scale.inverted().transform(np.linspace(first, last, 4 * _BINS + 1))
    fine = x if axes.get_xscale() == "linear" else np.unique(np.r_[x, even])
    axes.plot(fine, np.interp(fine, x, scores), color=BLUE, linewidth=1.6)
    for band in bands[np.isfinite(bands).any(axis=(1, 2))]:
        low, high = (np.interp(fine, x, edge) for edge in band)
        axes.fill_between(fine, low, high, color=BLUE, alpha=_SHADE, linewidth=0)
    distinct, counts = np.unique(seen, return_counts=True)
    if 0 < len(distinct) <= 3 * _BINS:
        at = scale.transform(distinct)
        span = last - first or 1
        half = np.clip(0.4 * np.diff(at).min(initial=span), span / 300, span / 30)
        left, right = (scale.inverted().transform(at + way * half) for way in (-1, 1))
        _density(axes, left, right, counts)
    elif len(distinct):
        edges = even[::4]
        _density(axes, edges[:-1], edges[1:], np.histogram(seen, edges)[0])
    return label


def _scale(axes: Axes, x: np.ndarray, seen: np.ndarray) -> None:
    """Turns the axis logarithmic if a long tail would squeeze most rows into a corner."""
    sizes = abs(seen[seen != 0])
    if len(sizes) and abs(x).max() > 12 * np.median(sizes):
        linear = 10 ** np.floor(np.log10(np.quantile(sizes, 0.05)))
        axes.set_xscale("symlog", linthresh=linear, linscale=0.6)
        axes.xaxis.set_major_locator(
            locator := ticker.SymmetricalLogLocator(base=10, linthresh=linear)
        )
        locator.set_params(numticks=5)
        axes.text(0.99, 0.02, "log scale", transform=axes.transAxes, ha="right", size="x-small")
    else:
        axes.xaxis.set_major_locator(ticker.MaxNLocator(4, integer=not (x % 1).any()))
    axes.xaxis.set_major_formatter(lambda value, _: spell(float(value)))


def _density(axes: Axes, left: np.ndarray, right: np.ndarray, counts: np.ndarray) -> None:
    heights = _DENSITY * counts / (counts.max() or 1)
    x, y = np.c_[left, left, right, right].ravel(), np.outer(heights, [0, 1, 1, 0]).ravel()
    axes.fill(x, y, transform=axes.get_xaxis_transform(), color=GREY, linewidth=0, zorder=0.4)


def _occurs(grid: Grid, shares: np.ndarray, at: int) -> bool:
    """Whether an entry is worth a place: all are, but for a gap that no row had."""
    trained = grid.feature.training_column
    return bool(not np.isnan(grid.values[at]) or shares[at] or (trained and trained.has_gaps))


def _commonest(grid: Grid, shares: np.ndarray) -> tuple[np.ndarray, str]:
    """The entries to draw, in their order, and a note if some are left out."""
    shown = np.array([at for at in range(len(shares)) if _occurs(grid, shares, at)])
    if not grid.feature.categorical or len(shown) <= MOST_CATEGORIES:
        return shown, ""
    kept = np.sort(shown[np.argsort(-shares[shown], kind="stable")[:MOST_CATEGORIES]])
    return kept, f"{len(kept)} commonest of {len(shown):,}"


def _names(grid: Grid, shown: Sequence[int] | np.ndarray) -> list[str]:
    labels = grid.labels
    flags = {0: "false", 1: "true"} if grid.feature.kind == "flag" else {}
    return [flags.get(labels[at]) or spell(labels[at], 3) for at in shown]


def _short(text: str, length: int = 16) -> str:
    text = "".join(each if each.isprintable() else " " for each in text)
    return text if len(text) <= length else text[: length - 1] + "…"
