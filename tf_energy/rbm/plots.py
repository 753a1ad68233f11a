"""Pictures of RBMs and of sequence families. They need Matplotlib, from the `plot` extra.

Each function returns a `Figure`: a notebook shows it, and `figure.savefig(path)` writes it.
Units are numbered from 0, and so are sites unless they have residue numbers.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence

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
from numpy.typing import ArrayLike

from tf_energy._checks import check_integer, invalid
from tf_energy.rbm import alphabets
from tf_energy.rbm.diagnostics import History, SampleCheck
from tf_energy.rbm.layers import Potts
from tf_energy.rbm.model import RBM, check_model
from tf_energy.rbm.sequences.alignment import Alignment
from tf_energy.rbm.sequences.contacts import (
    MIN_SEPARATION,
    contact_pairs,
    contact_precision,
    top_contacts,
)
from tf_energy.rbm.sequences.family import check_family_model, unit_importance, unit_inputs
from tf_energy.rbm.sequences.statistics import Comparison
from tf_energy.rbm.sequences.structures import Contacts

_MOST_IMAGES, _MOST_LOGOS, _MOST_POINTS = 64, 4, 50_000
_BLUE, _ORANGE, _GREEN, _RED, _PURPLE = "#0072B2", "#E69F00", "#009E73", "#D55E00", "#AA4499"
# Basic, acidic, polar, aromatic, cysteine and small residues. The aliphatic ones are black.
_RESIDUES = {"KRH": _BLUE, "DE": _RED, "NQST": _PURPLE, "FWY": _ORANGE, "C": _GREEN, "GP-": "0.55"}
_BASES = {"A": _GREEN, "C": _BLUE, "G": _ORANGE, "TU": _RED, "-": "0.55"}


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
    default = layer.shape if len(layer.shape) == 2 else (side, side)
    size = default if shape is None else shape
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
    _literal_legend(axes, curves.columns)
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
        axes.plot(check.samples[:, x], check.samples[:, y], ".", ms=3, color=_RED, label="samples")
        axes.set(xlabel=f"component {x + 1}", ylabel=f"component {y + 1}")
    axes.legend(frameon=False, markerscale=3)
    figure.suptitle(f"{check.misplaced:.0%} of the samples are misplaced")
    return figure


def plot_weight_logos(
    model: RBM, alphabet: str | None = None, units: Sequence[int] | None = None
) -> Figure:
    """Draws the weights of hidden units as stacks of letters, in the zero-sum gauge.

    >>> from tf_energy import rbm
    >>> model = rbm.initialize(rbm.RBM(rbm.Potts(shape=(6, 5)), rbm.dReLU(shape=(3,))), seed=0)
    >>> len(rbm.plots.plot_weight_logos(model, "rna", units=[0, 2]).axes)
    2

    Args:
        model: A model with a Potts visible layer of shape `(L, q)`.
        alphabet: Its letters, if the model does not know them.
        units: The hidden units; by default the four whose weights on letters most exceed
            those on gaps. The very largest tend to model runs of gaps.

    Returns:
        A Matplotlib figure with a row for each unit.
    """
    owner = "plot_weight_logos"
    check_family_model(model, owner)
    letters = _letters(model.alphabet or alphabet, model.visible.shape[1], owner)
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
    _label_sites(panels[-1], len(w), model.site_numbers)
    return figure


def plot_unit_inputs(
    model: RBM,
    alignment: Alignment,
    units: Sequence[int] | None = None,
    sample_weight: ArrayLike | None = None,
) -> Figure:
    """Draws a histogram of each hidden unit's input over the family, with its mean response.

    Two peaks mark a unit that tells subfamilies apart.

    Args:
        model: A model with a Potts visible layer of shape `(L, q)`.
        alignment: The family.
        units: The hidden units; by default the four of the highest `unit_importance`.
        sample_weight: The weights of the sequences; by default `alignment.weights()`.

    Returns:
        A Matplotlib figure with a panel for each unit.
    """
    owner = "plot_unit_inputs"
    inputs, weights = unit_inputs(model, alignment, sample_weight, owner)
    if isinstance(model.hidden, Potts):
        raise invalid("model", owner, "one whose hidden units are not Potts units", model)
    importance = unit_importance(model, alignment, weights).ravel()
    grid = np.linspace(inputs.min(0), inputs.max(0), 100)
    curves = inputs, grid, model.plain().hidden.mean_from_inputs(grid)
    inputs, grid, means = (np.reshape(each, (len(each), -1)) for each in curves)
    chosen = _chosen_units(importance, units, _MOST_LOGOS, owner)
    columns = min(len(chosen), _MOST_LOGOS)
    rows = math.ceil(len(chosen) / columns)
    figure = Figure(figsize=(3 * columns, 2.6 * rows), layout="constrained")
    for place, unit in enumerate(chosen, 1):
        axes = figure.add_subplot(rows, columns, place)
        axes.hist(inputs[:, unit], 50, weights=weights / weights.sum(), color="0.7")
        axes.set(title=f"unit {unit}: {importance[unit]:.2f} nats", xlabel="input", ylabel="share")
        response = axes.twinx()
        response.plot(grid[:, unit], means[:, unit], color=_BLUE)
        response.set_ylabel("mean activity", color=_BLUE)
    return figure


def plot_contact_map(
    scores: ArrayLike,
    contacts: Contacts | ArrayLike | None = None,
    count: int | None = None,
    min_separation: int = MIN_SEPARATION,
    site_numbers: ArrayLike | None = None,
) -> Figure:
    """Draws contact scores above the diagonal, and the best pairs below it.

    >>> from tf_energy import rbm
    >>> scores = [[0, 1, 7], [1, 0, 3], [7, 3, 0]]
    >>> figure = rbm.plots.plot_contact_map(scores, [(0, 2)], count=2, min_separation=1)
    >>> figure.axes[0].get_title()
    '1 of the top 2 pairs are contacts'

    Args:
        scores: From `predict_contacts` or `contact_scores`, `(L, L)`.
        contacts: The true ones, if known, as for `contact_precision`.
        count: How many pairs to mark; by default `L`.
        min_separation: As for `top_contacts`.
        site_numbers: For the axes, such as `alignment.site_numbers`.

    Returns:
        A Matplotlib figure.
    """
    scores = np.asarray(scores)
    if contacts is None:
        best = top_contacts(scores, count, min_separation)
    else:
        best = contact_precision(scores, contacts, count, min_separation)
    sites = len(scores)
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
        pairs = contact_pairs(contacts, sites, "plot_contact_map")
        axes.scatter(pairs[:, 0], pairs[:, 1], area, "0.82", marker="s", lw=0, label="contact")
        hit = best["contact"].to_numpy()
        axes.scatter(i[hit], j[hit], 0.5 * area, _BLUE, lw=0, label="predicted, true")
        axes.scatter(i[~hit], j[~hit], 0.4 * area, _RED, marker="x", label="predicted, false")
        axes.set_title(f"{hit.sum()} of the top {len(best)} pairs are contacts")
    axes.axline((0, 0), slope=1, color="0.6", lw=0.5)
    _label_sites(axes, sites, site_numbers, "xy")
    axes.set_ylim(sites - 0.5, -0.5)
    figure.legend(loc="outside lower center", ncols=3, frameon=False, markerscale=8 / area**0.5)
    return figure


def plot_precision(
    scores: ArrayLike | Mapping[str, ArrayLike],
    contacts: Contacts | ArrayLike,
    count: int | None = None,
    min_separation: int = MIN_SEPARATION,
) -> Figure:
    """Draws the share of true contacts among the best pairs, against their number.

    >>> from tf_energy import rbm
    >>> scores = [[0, 1, 7], [1, 0, 3], [7, 3, 0]]
    >>> figure = rbm.plots.plot_precision({"ours": scores}, [(0, 2)], 2, min_separation=1)

    Args:
        scores: Contact scores `(L, L)`, or several by name.
        contacts: As for `contact_precision`.
        count: Where the curves end; by default at `2 L` pairs.
        min_separation: As for `top_contacts`.

    Returns:
        A Matplotlib figure with a curve for each set of scores.
    """
    named = scores if isinstance(scores, Mapping) else {"": scores}
    figure = Figure(figsize=(5.6, 3.6), layout="constrained")
    axes = figure.subplots()
    for each in named.values():
        most = 2 * len(np.atleast_1d(each)) if count is None else count
        axes.plot(contact_precision(each, contacts, most, min_separation)["precision"])
    if named is scores:
        _literal_legend(axes, named)
    axes.set(xlabel="best pairs", ylabel="precision", ylim=(0, 1.02))
    axes.grid(axis="y", alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def plot_mutations(scores: ArrayLike, alphabet: str | RBM) -> Figure:
    """Draws the effect of every substitution as a heat map, with dots on the sequence's letters.

    >>> from tf_energy import rbm
    >>> figure = rbm.plots.plot_mutations([[0.0, -1.0], [2.0, 0.0]], "HP")

    Args:
        scores: The `mutation_scores` of one sequence, `(L, q)`.
        alphabet: The model, which also has the residue numbers, or its letters.

    Returns:
        A Matplotlib figure.
    """
    known = alphabet.alphabet if isinstance(alphabet, RBM) else alphabet
    numbers = alphabet.site_numbers if isinstance(alphabet, RBM) else None
    scores = np.asarray(scores)
    scores = scores[0] if scores.ndim == 3 and len(scores) == 1 else scores
    if scores.ndim != 2:
        raise invalid("scores", "plot_mutations", "those of one sequence, (L, q)", scores.shape)
    letters = _letters(known, scores.shape[1], "plot_mutations")
    size = _width(len(scores)) + 1, 1.2 + 0.16 * len(letters)
    figure = Figure(figsize=size, layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(scores.T, cmap="RdBu", norm=CenteredNorm(), aspect="auto")
    figure.colorbar(image, label="change in log p", pad=0.01)
    axes.plot(*np.nonzero(scores == 0), "k.", ms=3)
    axes.set_yticks(range(len(letters)), letters, fontsize="small", parse_math=False)
    _label_sites(axes, len(scores), numbers)
    return figure


def plot_statistics(comparison: Comparison) -> Figure:
    """Draws the statistics of generated sequences against those of real ones.

    >>> from tf_energy import rbm
    >>> real, other = rbm.simulate_family(200, 6, 1, alphabet="rna", seed=0).alignment.split(0.5)
    >>> len(rbm.plots.plot_statistics(rbm.compare_statistics(real, other)).axes)
    2

    Args:
        comparison: From `compare_statistics`.

    Returns:
        A Matplotlib figure with a panel for frequencies and one for pair correlations.
    """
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


def _literal_legend(axes: Axes, names: Iterable[object]) -> None:
    """Names the lines. In a user's text, a "$" is no formula and a leading "_" hides nothing."""
    legend = axes.legend(axes.lines, ["name"] * len(axes.lines), frameon=False)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=str(name), parse_math=False)


def _letters(alphabet: str | None, colors: int, owner: str) -> list[str]:
    letters = alphabets.letters_of(alphabet or "", owner)
    if len(letters) != colors:
        raise invalid("alphabet", owner, f"of {colors} letters", alphabet)
    return list(letters)


def _chosen_units(
    sizes: np.ndarray, units: Sequence[int] | None, most: int, owner: str
) -> list[int]:
    """Returns the checked `units`, or by default the `most` that have the largest `sizes`."""
    if units is None:
        return np.argsort(-sizes, kind="stable")[:most].tolist()
    chosen = [check_integer("units", owner, unit, 0) for unit in np.ravel(units)]
    if not chosen or max(chosen) >= len(sizes):
        raise invalid("units", owner, f"some numbers below {len(sizes)}", units)
    return chosen


def _width(sites: int) -> float:
    return float(np.clip(1 + 0.19 * sites, 5, 24))


def _label_sites(axes: Axes, sites: int, numbers: ArrayLike | None, sides: str = "x") -> None:
    """Puts ticks at round residue numbers, or without any at round sites."""
    shown = np.arange(sites) if numbers is None else np.asarray(numbers)
    if shown.shape != (sites,):
        raise invalid("site_numbers", "a plot", f"{sites} numbers", numbers)
    locator = MaxNLocator(12, integer=True, steps=[1, 2, 5, 10])
    ticks = np.flatnonzero(np.isin(shown, locator.tick_values(shown.min(), shown.max() + 1)))
    for side in sides:
        getattr(axes, f"{side}axis").set_ticks(ticks, shown[ticks])
        axes.set(**{f"{side}label": "site" if numbers is None else "residue"})
    axes.set_xlim(-0.5, sites - 0.5)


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
