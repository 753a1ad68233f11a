"""Pictures of RBMs and of sequence families. They need Matplotlib, from the `plot` extra.

Each function returns a `Figure`: a notebook shows it, and `figure.savefig(path)` writes it.
Sites and units are numbered from 0, as in the arrays.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.colors import CenteredNorm
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.path import Path
from matplotlib.textpath import TextPath
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import Affine2D

from tf_energy._checks import check_integer, invalid
from tf_energy.rbm.history import History
from tf_energy.rbm.model import RBM, check_model
from tf_energy.rbm.sequences import Comparison, alphabets, top_contacts
from tf_energy.rbm.sequences.couplings import MIN_SEPARATION
from tf_energy.rbm.sequences.family import check_family_model

_MOST_LOGOS, _MOST_IMAGES, _MOST_POINTS = 4, 64, 50_000
_BLUE, _ORANGE, _GREEN, _RED, _PURPLE = "#0072B2", "#E69F00", "#009E73", "#D55E00", "#AA4499"
# Basic, acidic, polar, aromatic, cysteine and small residues. The aliphatic ones are black.
_RESIDUES = {"KRH": _BLUE, "DE": _RED, "NQST": _PURPLE, "FWY": _ORANGE, "C": _GREEN, "GP-": "0.55"}
_BASES = {"A": _GREEN, "C": _BLUE, "G": _ORANGE, "TU": _RED, "-": "0.55"}


def plot_weight_logos(model: RBM, alphabet: str, units: Sequence[int] | None = None) -> Figure:
    """Draws the weights of hidden units as stacks of letters, in the zero-sum gauge.

    Args:
        model: A model with a Potts visible layer of shape `(L, q)`.
        alphabet: Its letters, such as `alignment.alphabet`.
        units: The hidden units; by default the four whose weights on letters most exceed
            those on gaps. The very largest tend to model runs of gaps.
    """
    owner = "plot_weight_logos"
    check_family_model(model, owner)
    letters = _letters(alphabet, model.visible.shape[1], owner)
    w = np.reshape(model.plain_weights(), (*model.visible.shape, -1))
    w = w - w.mean(1, keepdims=True)
    signs = [-1 if letter == alphabets.GAP else 1 for letter in letters]
    chosen = _chosen_units(signs @ np.square(w).sum(0), units, _MOST_LOGOS, owner)
    size = _width(len(w)), 0.5 + 1.6 * len(chosen)
    figure = Figure(figsize=size, layout="constrained")
    panels = figure.subplots(len(chosen), sharex=True, squeeze=False)[:, 0]
    for axes, unit in zip(panels, chosen, strict=True):
        _draw_logo(axes, w[..., unit], letters)
        axes.set_ylabel(f"unit {unit}")
    _label_sites(panels[-1], len(w))
    return figure


def plot_weight_images(
    model: RBM, shape: tuple[int, int] | None = None, units: Sequence[int] | None = None
) -> Figure:
    """Draws the weights of hidden units as images, red for positive, on one scale.

    Args:
        model: The model.
        shape: The rows and columns of an image; by default the visible layer's, or a square.
        units: The hidden units; by default the 64 with the largest weights.
    """
    owner = "plot_weight_images"
    check_model(model, owner)
    layer, side = model.visible, math.isqrt(model.visible.size)
    size = shape or (layer.shape if len(layer.shape) == 2 else (side, side))
    if len(size) != 2 or math.prod(size) != layer.size:
        raise invalid("shape", owner, f"rows and columns that make {layer.size} pixels", shape)
    w = np.reshape(model.plain_weights(), (*size, -1))
    chosen = _chosen_units(np.square(w).sum((0, 1)), units, _MOST_IMAGES, owner)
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


def plot_contact_map(
    scores: Any,
    contacts: Any = None,
    count: int | None = None,
    min_separation: int = MIN_SEPARATION,
) -> Figure:
    """Draws contact scores above the diagonal, and the best pairs below it.

    Args:
        scores: From `contact_scores`, `(L, L)`.
        contacts: The true pairs of sites `(k, 2)`, if known, against which the best are judged.
        count: How many pairs to mark; by default `L`.
        min_separation: As for `top_contacts`.
    """
    best, sites = top_contacts(scores, count, min_separation), len(scores)
    i, j = best["i"].to_numpy(), best["j"].to_numpy()
    figure = Figure(figsize=(6.4, 5.8), layout="constrained")
    axes = figure.subplots()
    upper = np.ma.masked_where(np.tri(sites, dtype=bool), scores)
    ceiling = max(float(best["score"].quantile(0.9)), 1e-12) if len(best) else None
    image = axes.imshow(upper, cmap="Blues", vmin=0, vmax=ceiling)
    figure.colorbar(image, label="contact score", shrink=0.8, extend="max")
    area = (290 / sites) ** 2
    if contacts is None:
        axes.scatter(i, j, 0.6 * area, _BLUE, lw=0, label=f"top {len(best)}")
    else:
        pairs = _pairs(contacts, sites)
        axes.scatter(pairs[:, 0], pairs[:, 1], area, "0.82", marker="s", lw=0, label="contact")
        hit = np.isin(i * sites + j, pairs @ [sites, 1])
        axes.scatter(i[hit], j[hit], 0.5 * area, _BLUE, lw=0, label="predicted, true")
        axes.scatter(i[~hit], j[~hit], 0.4 * area, _RED, marker="x", label="predicted, false")
        axes.set_title(f"{hit.sum()} of the top {len(best)} pairs are contacts")
    axes.axline((0, 0), slope=1, color="0.6", lw=0.5)
    axes.set(xlabel="site", ylabel="site", xlim=(-0.5, sites - 0.5), ylim=(sites - 0.5, -0.5))
    figure.legend(loc="outside lower center", ncols=3, frameon=False, markerscale=8 / area**0.5)
    return figure


def plot_mutations(scores: Any, alphabet: str) -> Figure:
    """Draws the `mutation_scores` of one sequence, `(L, q)`, with a dot on its own letters."""
    scores = np.asarray(scores)
    scores = scores[0] if scores.ndim == 3 and len(scores) == 1 else scores
    if scores.ndim != 2:
        raise invalid("scores", "plot_mutations", "those of one sequence, (L, q)", scores.shape)
    letters = _letters(alphabet, scores.shape[1], "plot_mutations")
    size = _width(len(scores)) + 1, 1.2 + 0.16 * len(letters)
    figure = Figure(figsize=size, layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(scores.T, cmap="RdBu", norm=CenteredNorm(), aspect="auto")
    figure.colorbar(image, label="change in log p", pad=0.01)
    axes.plot(*np.nonzero(scores == 0), "k.", ms=3)
    axes.set_yticks(range(len(letters)), letters, fontsize="small", parse_math=False)
    _label_sites(axes, len(scores))
    return figure


def plot_statistics(comparison: Comparison) -> Figure:
    """Draws generated against real statistics, from `compare_statistics`."""
    figure = Figure(figsize=(8.4, 4.3), layout="constrained")
    panels = {"Frequencies": comparison.one_site, "Connected correlations": comparison.two_site}
    for axes, (name, each) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        # The points left out lie in the crowd at the origin.
        shown = np.argsort(abs(each.real) + abs(each.generated))[-_MOST_POINTS:]
        points = each.real[shown], each.generated[shown]
        axes.plot(*points, ".", ms=3, color=_BLUE, alpha=0.5, mew=0, rasterized=True)
        axes.axline((0, 0), slope=1, color="0.4", lw=0.7)
        axes.set(xlabel="real", ylabel="generated")
        axes.set_title(f"{name}\nr = {each.correlation:.3f}, slope {each.slope:.2f}")
        axes.set_aspect("equal", "datalim")
        axes.locator_params(nbins=5)
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def plot_training(history: History) -> Figure:
    """Draws the curves of a `History` against the number of updates."""
    if not isinstance(history, History) or history.curves.empty:
        raise invalid("history", "plot_training", "a History that has scored some data", history)
    curves = history.curves
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    lines = axes.plot(curves.index, curves.to_numpy(), ".-")
    # Names come from users, so a "$" is no formula and a leading "_" hides nothing.
    legend = axes.legend(lines, ["name"] * len(lines), frameon=False)
    for text, name in zip(legend.get_texts(), curves.columns, strict=True):
        text.set(text=str(name), parse_math=False)
    axes.set(xlabel="updates", ylabel=history.metric, xscale="log")
    axes.grid(axis="y", alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def _letters(alphabet: str, colors: int, owner: str) -> list[str]:
    letters = alphabets.letters_of(alphabet, owner)
    if len(letters) != colors:
        raise invalid("alphabet", owner, f"of {colors} letters", alphabet)
    return list(letters)


def _pairs(contacts: Any, sites: int) -> np.ndarray:
    pairs = np.asarray(contacts)
    if pairs.shape[1:] != (2,) or not np.isin(pairs, range(sites)).all():
        allowed = f"pairs of sites from 0 to {sites - 1}, (k, 2)"
        raise invalid("contacts", "plot_contact_map", allowed, contacts)
    return np.sort(pairs.astype(int), 1)


def _chosen_units(
    sizes: np.ndarray, units: Sequence[int] | None, most: int, owner: str
) -> list[int]:
    if units is None:
        return np.argsort(-sizes, kind="stable")[:most].tolist()
    chosen = [check_integer("units", owner, unit, 0) for unit in np.ravel(units)]
    if not chosen or max(chosen) >= len(sizes):
        raise invalid("units", owner, f"some numbers below {len(sizes)}", units)
    return chosen


def _width(sites: int) -> float:
    return float(np.clip(1 + 0.19 * sites, 5, 24))


def _label_sites(axes: Axes, sites: int) -> None:
    axes.set(xlim=(-0.5, sites - 0.5), xlabel="site")
    axes.xaxis.set_major_locator(MaxNLocator(12, integer=True, steps=[1, 2, 5, 10]))


def _draw_logo(axes: Axes, weights: np.ndarray, letters: list[str]) -> None:
    groups = _BASES if alphabets.kind_of("".join(letters)) in ("rna", "dna") else _RESIDUES
    palette = {letter: color for group, color in groups.items() for letter in group}
    reach = float(np.maximum(weights, 0).sum(1).max()) or 1.0
    shapes, colors = [], []
    for site, column in enumerate(weights):
        ends = {True: 0.0, False: 0.0}
        for code in np.argsort(abs(column)):
            weight, letter = column[code], letters[code]
            start = ends[weight > 0]
            ends[weight > 0] += weight
            if abs(weight) > 0.004 * reach:
                bottom = min(start, start + weight)
                box = Affine2D().scale(0.9, 0.96 * abs(weight)).translate(site - 0.45, bottom)
                shapes.append(_glyph(letter).transformed(box))
                colors.append(palette.get(letter, "black"))
    axes.add_collection(PathCollection(shapes, facecolors=colors, linewidths=0), autolim=False)
    axes.axhline(0, color="0.3", lw=0.5)
    axes.set_ylim(-1.05 * reach, 1.05 * reach)
    axes.spines[["top", "right"]].set_visible(False)


@functools.cache
def _glyph(letter: str) -> Path:
    """The outline of a letter that fills the unit square. A gap is a hollow box."""
    font = FontProperties(family="DejaVu Sans Mono", weight="bold")
    outline = TextPath((0, 0), "□" if letter == alphabets.GAP else letter, 100, font, usetex=False)
    box = outline.get_extents()
    fitted = Affine2D().translate(-box.x0, -box.y0).scale(1 / box.width, 1 / box.height)
    return Path(fitted.transform(outline.vertices), outline.codes)
