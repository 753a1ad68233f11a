"""A model's report for a validator, as one HTML file."""

from __future__ import annotations

import base64
import dataclasses
import datetime
import functools
import hashlib
import io
import os
import re
import warnings
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path

import jinja2
import keras
import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from tf_energy import _logits
from tf_energy._checks import best_of_search, invalid
from tf_energy._files import atomic_path
from tf_energy._losses import Link, LogLoss, PointwiseLoss, Tweedie, regression_loss
from tf_energy._tables import (
    Column,
    Table,
    Vocabulary,
    canonical,
    check_finite,
    check_weights,
    read,
    read_column,
)
from tf_energy.lattice.certificate import Entry, Scope, certify, terms
from tf_energy.lattice.review import drawing, performance
from tf_energy.lattice.review.effects import Effect, Effects
from tf_energy.lattice.review.scores import Score
from tf_energy.lattice.spec.features import encode
from tf_energy.lattice.spec.fitted import FittedModel, fitted_of
from tf_energy.lattice.spec.quantiles import QuantileModel

# Outputs whose effects are drawn, and curves and pairs that are drawn for each.
_MAX_OUTPUTS, _MAX_PICTURES = 6, 120
_MAX_FANS = 4
_LEVELS = np.array([0.005, 0.025, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.975, 0.995])


def report(
    model: object,
    X: Table,
    y: ArrayLike,
    path: str | os.PathLike[str],
    *,
    sample_weight: ArrayLike | None = None,
    title: str = "Model report",
) -> None:
    """Writes one self-contained HTML file for a model validator. It needs the `plot` extra.

    The file has the proved rules, how the model was validated, its performance, calibration and
    lift on `X`, a summary of each column with its gaps and unseen values, importance, and every
    curve and pair; for a quantile model, coverage too.

    It holds aggregates and the names of categories, not the rows of `X`.

    Args:
        model: A fitted lattice estimator, a search over one, or a premade model.
        X: The table to judge it on, at best one that training never saw.
        y: Its `(rows,)` labels, or `(rows, outputs)`.
        path: The file to write.
        sample_weight: `(rows,)` weights for performance, calibration and lift.
        title: The page's heading.

    >>> from tf_energy import lattice
    >>> table = {"debt": np.arange(200.0)}
    >>> labels = np.where(table["debt"] % 50 < table["debt"] / 5, "unpaid", "paid")
    >>> model = lattice.LatticeClassifier({"debt": "increasing"}).fit(table, labels)
    >>> report(model, table, labels, "report.html")
    """
    fitted, model = _with_link(fitted_of("report", model), model), best_of_search("report", model)
    columns = read(Score(model, None).inputs(X), [feature.name for feature in fitted.features])
    rows, quantiles = len(next(iter(columns.values()))), getattr(model, "quantiles_", None)
    labels, weights = _targets(fitted, rows, y, sample_weight)
    (loss := _loss(model, fitted)).check_labels("y", "report", labels)
    entries = certify(model).entries if quantiles else terms.entries(fitted, "the prediction")
    style = rc_context(
        {"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}
    )
    with atomic_path(path) as partial, style, warnings.catch_warnings():
        # The browser draws the text, with fonts that Matplotlib may lack.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        warnings.filterwarnings("ignore", "No value of the column")  # The page says so.
        outcomes = list(_outcomes(fitted, loss, encode(fitted.features, columns), labels, weights))
        count = len(fitted.classes) if fitted.link is Link.SOFTMAX else len(fitted.intercept)
        outputs = range(count)[-_MAX_OUTPUTS:] if count > 1 else [None]
        wholes = [Effects(fitted, columns, output) for output in outputs]
        page = _template().render(
            title=title,
            date=datetime.date.today().isoformat(),
            model=_about(model, fitted),
            fitted=fitted,
            rules=[_rule(e, fitted) for e in entries],
            rows=rows,
            weighted=sample_weight is not None,
            outcomes=outcomes,
            columns=[performance.of_column(f, columns[f.name]) for f in fitted.features],
            scores=list(map(_effects, wholes)),
            coverage=quantiles and _coverage(quantiles, wholes[0], columns, labels, weights),
            outputs=count,
        )
        partial.write_text(page, "utf-8", errors="replace")


def _with_link(fitted: FittedModel, model: object) -> FittedModel:
    """A premade model with one output is a classifier if it was compiled as one."""
    loss = isinstance(model, keras.Model) and _logits.cross_entropy(getattr(model, "loss", None))
    if fitted.classes or len(fitted.intercept) > 1 or not (loss and loss.from_logits):
        return fitted
    return dataclasses.replace(fitted, link=Link.LOGIT, classes=(0, 1))


def _about(model: object, fitted: FittedModel) -> dict[str, object]:
    ranks = [len(set(term.features)) for term in fitted.terms]
    digest = hashlib.sha256(repr([(f.name, f.vocabulary) for f in fitted.features]).encode())
    digest.update(fitted.numbers().tobytes())
    settings = model.get_params(deep=False) if hasattr(model, "get_params") else {}
    unused = {"verbose": True, "power": settings.get("loss") != "tweedie"}
    unused["learning_rate"] = settings.get("model_config") is None
    is_estimator = hasattr(model, "validation_loss_")
    return {
        "kind": type(model).__name__,
        "curves": ranks.count(1),
        "pairs": ranks.count(2),
        "higher": sum(rank > 2 for rank in ranks),
        "fingerprint": digest.hexdigest()[:16],
        "version": _version(),
        "settings": {k: v for k, v in settings.items() if v is not None and not unused.get(k)},
        "validation_loss": getattr(model, "validation_loss_", None),
        "validation_method": getattr(model, "validation_method_", "held-out rows"),
        "loss": is_estimator
        and ("log_loss" if fitted.classes else settings.get("loss", "mean_pinball_loss")),
    }


def _version() -> str:
    try:
        return metadata.version("tf_energy")
    except metadata.PackageNotFoundError:  # A checkout that is not installed.
        return ""


def _rule(entry: Entry, fitted: FittedModel) -> dict[str, object]:
    """A verdict, with its rule as a sentence."""
    words = f"For {entry.part}: {entry.statement}."
    for feature in fitted.features:
        if entry.statement == f"increasing along the declared order of {feature.name}":
            names = feature.vocabulary or range(len(feature.keypoints))
            steps = "; ".join(
                f"{names[low]} to {names[high]}"
                for low, high in feature.pairs
                if max(low, high) < len(names)
            )
            move = f"moving {feature.name} up its order ({steps})"
            words = f"All else equal, {move} never lowers {entry.part}."
    if found := re.fullmatch(r"(in|de)creasing in (.*)", entry.statement, re.DOTALL):
        change = "lowers" if found[1] == "in" else "raises"
        words = f"All else equal, a higher {found[2]} never {change} {entry.part}."
    elif found := re.fullmatch(r"output at (least|most) (.*)", entry.statement):
        side = "below" if found[1] == "least" else "above"
        words = f"{entry.part[0].upper()}{entry.part[1:]} is never {side} {found[2]}."
    if entry.part == "each quantile":
        words = words.replace("Each quantile is never", "No quantile is").replace(
            " each quantile.", " any quantile."
        )
        words = words.replace("For each quantile: rises with its level", "Quantiles never cross")
    return {"words": words, "entry": entry, "is_whole": entry.scope is Scope.END_TO_END}


def _loss(model: object, fitted: FittedModel) -> PointwiseLoss:
    """The loss to judge by. A log link whose deviance is not known gets Poisson's."""
    if fitted.link is not Link.LOG:
        return LogLoss() if fitted.classes else PointwiseLoss()
    if hasattr(model, "power"):
        return regression_loss("report", model.loss, model.power)  # type: ignore[attr-defined]
    loss = getattr(getattr(model, "head", None), "loss", None)
    return loss if isinstance(loss, Tweedie) else Tweedie(1)


def _outcomes(
    fitted: FittedModel,
    loss: PointwiseLoss,
    encoded: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
) -> Iterator[dict[str, object]]:
    """The performance for each class that the model scores, or each output."""
    encoded, labels, weights = (each[weights > 0] for each in (encoded, labels, weights))
    predictions = rates = fitted.predict(encoded)
    offsets = None if fitted.offset is None else encoded[:, fitted.offset].copy()
    exposures, subject, unit = np.ones(len(labels)), "value", "rows"
    if offsets is not None and fitted.link is Link.LOG:
        # Sorted by their predicted counts, rows would mostly be ranked by exposure.
        encoded[:, fitted.offset] = 0
        rates, exposures = fitted.predict(encoded), np.exp(offsets)
        subject, unit = "rate", "exposure"
    names = fitted.classes[-predictions.shape[1] :] or range(predictions.shape[1])
    for name, observed, predicted, rate in zip(
        names, labels.T, predictions.T, rates.T, strict=True
    ):
        null = performance.null_model(loss, observed, offsets, weights)
        measure = performance.of_events if fitted.classes else performance.of_amounts
        if isinstance(loss, Tweedie):
            measure = functools.partial(performance.of_deviance, loss, null)
        groups = performance.by_prediction(observed / exposures, rate, weights * exposures)
        subject = f"probability of {name}" if fitted.classes else subject
        is_drawn = name in names[-_MAX_OUTPUTS:]
        yield {
            "name": name,
            "mean": np.average(observed, weights=weights),
            "measures": measure(observed, predicted, weights),
            "constant": measure(observed, null, weights),
            "groups": groups.to_dict("records"),
            "are_rates": subject == "rate",
            "calibration": is_drawn
            and _picture(drawing.calibration, groups, subject, size=(4.6, 3.1)),
            "lift": is_drawn
            and groups["lift"].notna().all()
            and _picture(drawing.lift, groups, unit, size=(4.6, 3.1)),
        }


def _coverage(
    model: QuantileModel,
    whole: Effects,
    columns: dict[str, Column],
    labels: np.ndarray,
    weights: np.ndarray,
) -> dict[str, object]:
    """How often labels fall inside a quantile model's intervals, and its fans."""
    quantiles = model.quantiles(model.parts.scores(encode(model.parts.features, columns)), _LEVELS)
    levels, intervals = performance.of_quantiles(labels[:, 0], quantiles, _LEVELS, weights)
    fans = {
        name: whole.fan(whole.score.names.index(name), model, drawing.FAN_LEVELS)
        for name in whole.importance.index[:_MAX_FANS]
    }
    return {
        "levels": levels.to_dict("records"),
        "intervals": intervals.to_dict("records"),
        "fans": {name: _picture(drawing.fan, *fan, size=(4.6, 3.3)) for name, fan in fans.items()},
    }


def _targets(
    fitted: FittedModel, rows: int, y: ArrayLike, sample_weight: ArrayLike | None
) -> tuple[np.ndarray, np.ndarray]:
    """The checked labels and weights."""
    labels, count = _labels(fitted, y), len(fitted.intercept) + fitted.ordered
    if not rows or labels.shape != (rows, count):
        allowed = f"as long as `X`, which has {rows} rows, and not empty"
        raise invalid("y", "report", allowed + f", with {count} columns" * (count > 1), np.shape(y))
    return labels, check_weights("sample_weight", "report", sample_weight, rows).astype(float)


def _labels(fitted: FittedModel, y: ArrayLike) -> np.ndarray:
    """The `(rows, outputs)` labels, with a column of 0 and 1 for each class that is scored."""
    if not fitted.classes:
        labels = check_finite("y", "report", y).astype(float)
        return labels[:, None] if labels.ndim == 1 else labels
    column = read_column("y", y)
    codes = Vocabulary(map(canonical, fitted.classes)).encode(column, warn=False)
    if np.isnan(codes).any():
        allowed = f"among the model's classes, {list(fitted.classes)}"
        raise invalid("y", "report", allowed, np.asarray(column)[np.isnan(codes)][:1].tolist())
    events = np.eye(len(fitted.classes))[codes.astype(int)]
    return events if fitted.link is Link.SOFTMAX else events[:, 1:]


def _effects(whole: Effects) -> dict[str, object]:
    curves, pairs = whole.curves(), whole.pairs()
    limit = max((abs(pair.scores).max() for pair in pairs), default=0) or 1
    # One scale for all would flatten most curves beside a rare extreme, so it is only a minimum.
    reach = 1.5 * whole.importance.max() or 1

    def draw(axes: Axes, curve: Effect) -> None:
        drawing.curve(axes, curve)
        low, high = min(-reach, curve.scores.min()), max(reach, curve.scores.max())
        axes.set_ylim(low - 0.3 * (high - low), high + 0.1 * (high - low))
        if axes.get_xlabel() == curve.grids[0].feature.name:  # The caption has it.
            axes.set_xlabel("")

    return {
        "name": whole.name,
        "baseline": whole.baseline,
        "is_whole": whole.is_whole,
        "explained": whole.explained(),
        "has_errors": any(np.isfinite(curve.errors).any() for curve in curves),
        "importance": whole.importance.to_dict(),
        "bars": _encoded(drawing.importance(whole.importance)),
        "curves": [
            (curve, at < _MAX_PICTURES and _picture(draw, curve, size=(3.4, 2.7)))
            for at, curve in enumerate(curves)
        ],
        "pairs": [
            (pair, at < _MAX_PICTURES and _picture(drawing.pair, pair, limit, size=(4.8, 3.7)))
            for at, pair in enumerate(pairs)
        ],
    }


def _picture(draw: Callable[..., None], *arguments: object, size: tuple[float, float]) -> str:
    figure = Figure(figsize=size, layout="constrained")
    draw(figure.subplots(), *arguments)
    return _encoded(figure)


def _encoded(figure: Figure) -> str:
    """A figure as the address of an image, in which no text of the user's can act as markup."""
    figure.savefig(buffer := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()


def _template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["spell"] = drawing.spell
    environment.filters["count"] = "{:,}".format
    environment.filters["percent"] = "{:.1%}".format
    return environment.from_string(Path(__file__).with_suffix(".html").read_text("utf-8"))
