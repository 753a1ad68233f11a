"""Pictures of lattice models. They need Matplotlib, which the `plot` extra installs.

Each function returns a `Figure`: a notebook shows it, and `figure.savefig(path)` writes it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tf_energy._checks import best_of_search, invalid
from tf_energy._tables import Category, Table
from tf_energy.lattice import explain
from tf_energy.lattice.premade.models import LatticeModel
from tf_energy.lattice.review import drawing
from tf_energy.lattice.review.drawing import literal_text
from tf_energy.lattice.review.effects import Effects

_MAX_SHAPES = 100
_MAX_CALIBRATED = 12


@literal_text
def plot_shapes(
    model: object,
    table: Table,
    features: Sequence[str] | None = None,
    *,
    output: Category | None = None,
) -> Figure:
    """Draws the mean score against each feature, in raw units and on one vertical scale.

    Grey bars show where the rows lie, and a grey line the mean score. A band of two standard errors
    is drawn if the fit gave any. `explain.effects` gives the same curves as numbers.

    Args:
        model: A fitted lattice estimator, a search over one, or a premade model.
        table: The rows to average over.
        features: The names to draw. By default all, or the 100 most important.
        output: The class or output to explain, as in `explain.contributions`.

    Returns:
        A figure with a panel for each feature.

    >>> from tf_energy import lattice
    >>> table = {"rooms": [1, 2, 3], "age": [30, 10, 20]}
    >>> config = lattice.configs.CalibratedLinearConfig()
    >>> model = lattice.premade.from_data(config, table, [2, 4, 6])
    >>> plot_shapes(model, table, ["rooms"]).savefig("shapes.png")
    """
    whole = Effects(model, table, output)
    names = whole.importance.index[:_MAX_SHAPES] if features is None else features
    columns = whole.columns("features", "plot_shapes", names)
    figure, panels = _panels(len(columns), share_y=True)
    for axes, column in zip(panels, columns, strict=True):
        drawing.curve(axes, whole.curve(column), whole.baseline)
        drawing.name_rule(axes, whole.score.fitted.features[column])
    drawing.clear_of_density(panels[0])
    figure.supylabel(f"mean {whole.name}", fontsize="medium")
    return figure


@literal_text
def plot_pairs(model: object, table: Table, *, output: Category | None = None) -> Figure:
    """Draws what each pair of features adds to their curves, with dots where the rows lie.

    With `plot_shapes`, this is the whole of a model fitted with `interactions="pairs"`.

    Args:
        model: As in `plot_shapes`. Some of its features must interact.
        table: The rows to average over.
        output: The class or output to explain, as in `explain.contributions`.

    Returns:
        A figure with a heat map for each pair, or for the six strongest if the model has lattices
        on three or more features.

    >>> from tf_energy import lattice
    >>> table = {"rooms": [1, 2, 3], "age": [30, 10, 20]}
    >>> config = lattice.configs.CalibratedLatticeConfig()
    >>> model = lattice.premade.from_data(config, table, [2, 4, 6])
    >>> plot_pairs(model, table).axes[0].get_ylabel()
    'age'
    """
    whole = Effects(model, table, output)
    if not (pairs := whole.pairs()):
        raise invalid("model", "plot_pairs", "one in which features interact", type(model).__name__)
    figure, panels = _panels(len(pairs), share_y=False, size=(4.2, 3.4))
    for axes, pair in zip(panels, pairs, strict=True):
        drawing.pair(axes, pair, max(abs(each.scores).max() for each in pairs))
    figure.suptitle(f"added to the {whole.name}", fontsize="medium")
    return figure


@literal_text
def plot_fan(model: object, table: Table, feature: str) -> Figure:
    """Draws a quantile model's median and central 50%, 80% and 95% intervals against a feature.

    Args:
        model: A fitted `LatticeQuantileRegressor`, or a search over one.
        table: Each quantile is averaged over up to 256 of these rows as the feature takes each
            value, so the bands show the spread that is left once all features are known.
        feature: The name of the feature on the horizontal axis.

    Returns:
        A figure with one panel.

    >>> from tf_energy import lattice
    >>> table = {"km": list(range(50))}
    >>> model = lattice.LatticeQuantileRegressor().fit(table, [km + km % 7 for km in table["km"]])
    >>> plot_fan(model, table, "km").axes[0].get_xlabel()
    'km'
    """
    if (quantiles := getattr(best_of_search("plot_fan", model), "quantiles_", None)) is None:
        raise invalid(
            "model", "plot_fan", "a fitted LatticeQuantileRegressor", type(model).__name__
        )
    whole = Effects(model, table)
    (column,) = whole.columns("feature", "plot_fan", [feature])
    figure, (axes,) = _panels(1, share_y=False, size=(5.5, 4))
    drawing.fan(axes, *whole.fan(column, quantiles, drawing.FAN_LEVELS))
    axes.set_ylabel("predicted quantiles")
    return figure


@literal_text
def plot_surface(
    model: object, table: Table, x: str, y: str, *, output: Category | None = None
) -> Figure:
    """Draws the mean score against two features, as a heat map.

    Args:
        model: A fitted lattice estimator, a search over one, or a premade model.
        table: The rows to average over. Up to 24 quantiles of each feature are evenly spaced.
        x: The name of the feature on the horizontal axis.
        y: That on the vertical axis.
        output: The class or output to explain, as in `explain.contributions`.

    Returns:
        A figure with the map and its colour bar.

    >>> from tf_energy import lattice
    >>> table = {"rooms": [1, 2, 3], "age": [30, 10, 20]}
    >>> config = lattice.configs.CalibratedLatticeConfig()
    >>> model = lattice.premade.from_data(config, table, [2, 4, 6])
    >>> plot_surface(model, table, "rooms", "age").axes[0].get_xlabel()
    'rooms'
    """
    means = explain.partial_dependence(model, table, [y, x], output=output, points=24)
    return _heat_map(means, f"mean {means.name}")


@literal_text
def plot_importance(model: object, table: Table, *, output: Category | None = None) -> Figure:
    """Draws `explain.importance` for the 30 most important features.

    Args:
        model: A fitted lattice estimator, a search over one, or a premade model.
        table: The rows to average over.
        output: The class or output to explain, as in `explain.contributions`.

    Returns:
        A bar chart.

    >>> from tf_energy import lattice
    >>> table = {"rooms": [1, 2, 3], "age": [30, 10, 20]}
    >>> config = lattice.configs.CalibratedLinearConfig()
    >>> model = lattice.premade.from_data(config, table, [2, 4, 6])
    >>> len(plot_importance(model, table).axes[0].patches)
    2
    """
    return drawing.importance(explain.importance(model, table, output=output))


@literal_text
def plot_calibrators(model: object, features: Sequence[str] | None = None) -> Figure:
    """Draws the calibrators of a premade model, each from raw values to a lattice's coordinates.

    Args:
        model: A premade model, or a fitted estimator.
        features: The names to draw. By default the first 12.

    Returns:
        A figure with a panel for each feature, and in it a curve for each use of that feature.

    >>> from tf_energy import lattice
    >>> table = {"rooms": [1, 2, 3], "age": [30, 10, 20]}
    >>> config = lattice.configs.CalibratedLatticeConfig()
    >>> model = lattice.premade.from_data(config, table, [2, 4, 6])
    >>> len(plot_calibrators(model).axes)
    2
    """
    premade = _premade_of(model)
    names = premade.encoder.names[:_MAX_CALIBRATED] if features is None else features
    figure, panels = _panels(len(names), share_y=False)
    for axes, name in zip(panels, names, strict=True):
        curves = premade.learned_calibrators(name)
        feature = premade.encoder.features[premade.encoder.names.index(name)]
        drawing.calibrators(axes, feature, curves)
    figure.supylabel("calibrated value", fontsize="medium")
    return figure


@literal_text
def plot_lattice(model: object, index: int = 0, features: Sequence[str] | None = None) -> Figure:
    """Draws the vertices of one lattice over two of its features, averaged over the others.

    Args:
        model: A premade model, or a fitted estimator.
        index: The lattice's position in `learned_lattices()`.
        features: Two of its features, to go across and up. By default the first two.

    Returns:
        A figure with the vertex values on their grid, and the bilinear surface between them.

    >>> from tf_energy import lattice
    >>> table = {"rooms": [1, 2, 3], "age": [30, 10, 20]}
    >>> config = lattice.configs.CalibratedLatticeConfig()
    >>> model = lattice.premade.from_data(config, table, [2, 4, 6])
    >>> plot_lattice(model).axes[0].get_xlabel()
    'rooms, calibrated'
    """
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
    grid = vertices.groupby(level=levels[::-1]).mean().unstack().to_numpy()
    figure, (panel,) = _panels(1, share_y=False, size=(5, 4.3))
    drawing.lattice(panel, grid, *names)
    return figure


def _premade_of(model: object) -> LatticeModel:
    model = best_of_search("the plot", model)
    inner = getattr(model, "model_", None) or getattr(model, "model", model)
    if not isinstance(inner, LatticeModel):
        allowed = "a premade model, or a fitted estimator with one"
        raise invalid("model", "the plot", allowed, type(model).__name__)
    return inner


def _panels(
    count: int, share_y: bool, size: tuple[float, float] = (3.2, 2.9)
) -> tuple[Figure, list[Axes]]:
    columns = min(count, 3 if count in (5, 6, 9) else 4)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(0.5 + size[0] * columns, size[1] * rows), layout="constrained")
    panels = list(figure.subplots(rows, columns, sharey=share_y, squeeze=False).flat)
    for axes in panels[count:]:
        axes.remove()
    return figure, panels[:count]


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
        axis.set_ticks(places, [drawing.spell(value, 3) for value in shown])
        axis.set_label_text(str(index.name))
    if columns.dtype.kind not in "fi":
        axes.tick_params(axis="x", rotation=90)
    return figure
