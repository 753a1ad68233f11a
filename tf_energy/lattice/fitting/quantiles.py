"""Fitting a conditional distribution around the model that the default search finds."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Sequence
from types import ModuleType

import numpy as np
from scipy import optimize, special

from tf_energy._losses import Array, PointwiseLoss, Tweedie
from tf_energy.lattice.fitting import bases
from tf_energy.lattice.fitting.newton import LinearFit
from tf_energy.lattice.fitting.problem import Problem, location_and_scale
from tf_energy.lattice.fitting.rules import Structure
from tf_energy.lattice.fitting.search import SearchSettings, search
from tf_energy.lattice.fitting.task import Prepared
from tf_energy.lattice.spec.fitted import FittedModel, Term
from tf_energy.lattice.spec.quantiles import QuantileModel, in_order, polyline

ANCHORS = np.array([0.04, 0.22, 0.5, 0.78, 0.96])
# The centre's loss turns from squared to absolute at this many median errors of a first fit.
HUBER = 1.5
# Its least width, in the labels' spread. A sharper corner takes too many Newton steps.
_NARROWEST = 0.02
# The corner of the pinball loss is rounded by this many mean errors, for a thousand rows.
SMOOTHING = 0.25
# How much the anchors are expected to differ from the centre, in mean errors.
PRIOR_SCALE = 0.3
_MOST_ROWS = 30_000
# From this share of the labels on, those on the floor are a mass there.
_MASS = 0.02


@dataclasses.dataclass(frozen=True)
class Huber(PointwiseLoss):
    """Half the squared error up to a `width`, and then the absolute error, with no corner."""

    width: float
    name = "huber"
    nats = 1.0

    def __call__(self, labels: Array, scores: Array, xp: ModuleType = np) -> Array:
        return self.width * (xp.hypot(scores - labels, self.width) - self.width)

    def derivatives(self, labels: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        shares = self.width / np.hypot(errors := scores - labels, self.width)
        # The true curvature, the cube, vanishes so fast that Newton's steps would not converge.
        return errors * shares, np.maximum(shares**3, shares / 2)


@dataclasses.dataclass(frozen=True, eq=False)
class Pinball(PointwiseLoss):
    """The loss whose minimum is a quantile, with its corner rounded by `(rows, 1)` widths."""

    level: float
    widths: np.ndarray
    name = "pinball"
    nats = 1.0

    def __call__(self, labels: Array, scores: Array, xp: ModuleType = np) -> Array:
        errors = scores - labels
        return self.widths * xp.logaddexp(0, errors / self.widths) - self.level * errors

    def derivatives(self, labels: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        below = special.expit((scores - labels) / self.widths)
        return below - self.level, (np.mean(below * (1 - below)) + 1e-4) / self.widths


@dataclasses.dataclass(frozen=True)
class Censored(PointwiseLoss):
    """The logistic negative log-likelihood, where the least label means "at most this much"."""

    scale: float
    name = "censored"
    nats = 1.0

    def __call__(self, labels: Array, scores: Array, xp: ModuleType = np) -> Array:
        errors, is_exact = (scores - labels) / self.scale, labels > labels.min()
        return xp.logaddexp(0, errors) + is_exact * (xp.logaddexp(0, -errors) + np.log(self.scale))

    def derivatives(self, labels: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        above, is_exact = special.expit((scores - labels) / self.scale), labels > labels.min()
        curvature = np.where(is_exact, 1 / 3, above * (1 - above))
        return (above + is_exact * (above - 1)) / self.scale, curvature / self.scale**2


def fit_quantiles(
    prepared: Prepared, settings: SearchSettings
) -> tuple[QuantileModel, Problem, np.ndarray]:
    """Returns a model that is not yet calibrated, held-out rows, and their `(rows, parts)` scores.

    Each anchor is a multiple of the centre plus a curve for each feature. Both are learned from
    the centre's errors on rows that it did not train on.
    """
    problem, floor = prepared.problem, prepared.problem.floor
    typical = drawn = problem.labels
    if _MASS <= np.mean(problem.labels == floor) < 1:
        typical, drawn = _below_floor(prepared, settings)
    center, scores = _center(prepared, typical, settings)
    folds, rows = np.nonzero(prepared.splits.validation[:, : scores.shape[2]])
    chosen = np.unique(rows, return_index=True)[1][:_MOST_ROWS]
    folds, rows = folds[chosen], rows[chosen]
    held = dataclasses.replace(problem, labels=drawn).take(rows)
    anchors = _Anchors(center, held, scores[folds, 0, rows], folds, prepared.splits.group_size)
    for level in ANCHORS:
        settings.report("quantiles")
        anchors.add(level)
    return anchors.model(floor), held, anchors.held_out()


class _Anchors:
    """Fits the anchors one by one, on held-out rows with their `(rows,)` centres and folds."""

    def __init__(
        self,
        center: FittedModel,
        held: Problem,
        centers: np.ndarray,
        folds: np.ndarray,
        inflation: float,
    ) -> None:
        self._center, self._held, self._centers, self._inflation = center, held, centers, inflation
        self._folds = folds if np.ptp(folds) else np.arange(held.rows) % 4
        sizes = _without_extremes(abs(held.labels[0] - centers))
        self._unit = np.average(sizes, weights=held.weights) or 1e-9 * abs(centers).max() or 1e-9
        free = sorted(set(range(len(center.features))) - center.shaped_features)
        curves = [curve for column in free if (curve := bases.curve_basis(held, column)).priors]
        self._structure = structure = Structure(center, [bases.INTERCEPT, *curves], {})
        self._spread = self._sizes(sizes / self._unit)
        # The centre's own curves pass to the anchors, whose rules count them too.
        self._terms, self._own = [], np.zeros(sum(basis.size for basis in structure.bases))
        for term in center.terms:
            if term.values is None and (own := structure.curves.get(term.features[0])):
                self._own[structure.indices[own]] += bases.vertex_outputs(term.curves[0])
            else:
                self._terms.append(term)
        self._slopes: list[float] = []
        self._intercepts: list[float] = []
        self._effects: list[np.ndarray] = []
        # Anchors that stay a little apart leave no mass at a point.
        steps = np.arange(len(ANCHORS)) - len(ANCHORS) // 2
        self._shifts = 0.1 * self._unit * np.quantile(self._spread, 0.05) * steps

    def add(self, level: float) -> None:
        """Fits the next anchor."""
        held, centers, structure = self._held, self._centers, self._structure
        scale, smoothing = PRIOR_SCALE * self._unit, min(1.5, (1000 / held.rows) ** 0.2)
        loss = Pinball(level, SMOOTHING * smoothing * self._spread[:, None] / PRIOR_SCALE)
        slope, start = self._line(loss, (held.labels[0] - centers) / scale, centers / scale)
        rest, own = (held.labels - slope * centers) / scale - start, slope * self._own / scale
        problem = dataclasses.replace(held, labels=rest, loss=loss)
        fit, effects = LinearFit(problem, structure, self._inflation, mean=own).fit(), 0 * centers
        for rows in self._folds == np.unique(self._folds)[:, None]:
            effects[rows] = fit.without(rows).scores[0, rows]
        self._slopes.append(slope)
        self._effects.append(scale * (effects + start))
        self._intercepts.append(
            scale * (fit.values[0, 0] + start) + slope * self._center.intercept[0]
        )
        for curve, values in structure.term_values(fit.values[0] + own).items():
            outputs = bases.without_unseen(curve.axes[0], scale * values)
            self._terms.append(
                Term(len(self._slopes), (bases.with_outputs(curve.axes[0], outputs),))
            )

    def model(self, floor: float) -> QuantileModel:
        """Returns the model in which each anchor has the level that it was fitted for."""
        intercept, terms = np.r_[0, self._intercepts - self._shifts], tuple(self._terms)
        parts = dataclasses.replace(
            self._center, terms=terms, intercept=intercept, bounds=(-np.inf, np.inf)
        )
        slopes, positions = np.array(self._slopes), np.arange(len(ANCHORS), dtype=float)
        tails = np.full(2, self._unit)
        return QuantileModel(
            parts, slopes, self._shifts, special.logit(ANCHORS), positions, tails, floor
        )

    def held_out(self) -> np.ndarray:
        """Returns `(rows, parts)` scores that give each row's anchors without its own fold."""
        return np.c_[self._centers, np.transpose(self._effects) - self._shifts]

    def _sizes(self, sizes: np.ndarray) -> np.ndarray:
        """The expected sizes of the errors, from curves without rules under a log link."""
        structure = copy.copy(self._structure)
        structure.rules = structure.rules[:0]
        problem = dataclasses.replace(self._held, labels=sizes[None] + 0.02, loss=Tweedie(1.5))
        return np.exp(LinearFit(problem, structure, self._inflation).fit().scores[0])

    def _line(self, loss: Pinball, errors: np.ndarray, centers: np.ndarray) -> tuple[float, float]:
        """The slope, at least 0, and the intercept of the best line from centre to quantile."""
        mean, spread = centers.mean(), max(centers.std(), 1.0)
        design = np.c_[np.ones(len(centers)), (centers - mean) / spread]
        shares = self._held.weights / self._held.weights.sum()

        def objective(line: np.ndarray) -> tuple[float, np.ndarray]:
            pair = errors[:, None], design @ line[:, None]
            return shares @ loss(*pair)[:, 0], shares * loss.derivatives(*pair)[0][:, 0] @ design

        # A maximum of anchors keeps a rule on slopes only if they all have that part alike.
        limits = [(None, None), (0, 0) if self._center.shaped_features else (-spread, None)]
        start = [np.quantile(errors, loss.level), 0]
        level, tilt = optimize.minimize(objective, start, jac=True, bounds=limits).x
        return max(0.0, 1 + tilt / spread), level - tilt * mean / spread


def calibrated(
    model: QuantileModel, scorings: Sequence[np.ndarray], labels: np.ndarray, weights: np.ndarray
) -> QuantileModel:
    """Returns the model with each level moved to where that share of the labels lies below.

    Only the blends change, and they are the same for all rows, so every proof stands.

    Args:
        model: As `fit_quantiles` gives it.
        scorings: `(rows, parts)` scores. Intervals hold at least their share under each.
        labels: `(rows,)`.
        weights: `(rows,)`.
    """
    middle, last = len(model.slopes) // 2, len(model.slopes) - 1
    reach = np.log(max(len(labels), 20) / 2)
    logits = np.linspace(-reach, reach, 2 * (half := int(min(2 * reach, 12))) + 1)
    found = np.array([_positions(model, parts, labels, weights, logits) for parts in scorings])
    positions = np.r_[found.min(axis=0)[:half], found[0, half], found.max(axis=0)[half + 1 :]]
    # The median stays on the middle anchor, and positions rise from there at some least rate.
    positions += (middle - positions[half]) * np.maximum(0, 1 - abs(logits) / 2.5)
    positions = 0.05 * logits + np.array(in_order(positions - 0.05 * logits, min, max))
    # Each anchor gets a knot too, so that quantiles are linear between knots and beyond them.
    knots = np.r_[logits, polyline(np.arange(last + 1.0), positions, logits)]
    knots = np.unique(np.r_[knots, knots.min() - 1, knots.max() + 1].round(6))
    return dataclasses.replace(model, logits=knots, positions=polyline(knots, logits, positions))


def _positions(
    model: QuantileModel,
    parts: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
    logits: np.ndarray,
) -> np.ndarray:
    """Where among the anchors the labels have their quantiles, for some log-odds of levels.

    A label on the floor gives only an upper limit, as in a Kaplan-Meier estimate.
    """
    anchors = model.anchors(parts) + model.shifts[:, None]
    points = np.r_[anchors[:1] - model.tails[0], anchors, anchors[-1:] + model.tails[1]]
    places = polyline(labels, points, np.arange(-1.0, len(anchors) + 1))
    order = np.argsort(-places, kind="stable")
    is_exact, shares = labels[order] != model.floor, weights[order] / weights.mean()
    # One more row is counted, so that the extreme labels are not taken for the limits.
    below = np.cumprod(1 - is_exact * shares / (1 + np.cumsum(shares[::-1])[::-1]))[is_exact]
    positions = polyline(logits, model.logits, model.positions)
    if len(below) >= 10:
        known = special.logit(np.clip(below[::-1], 1e-12, 1 - 1e-12))
        found = np.interp(logits, known, places[order][is_exact][::-1])
        positions = np.where(logits < known[0], np.minimum(positions, found), found)
    return positions


def _center(
    prepared: Prepared, labels: np.ndarray, settings: SearchSettings
) -> tuple[FittedModel, np.ndarray]:
    """The search under a loss between squared and absolute error, which long tails do not sway."""
    _, scale = location_and_scale(labels[0], prepared.problem.weights, Huber(1))
    curves = dataclasses.replace(settings, interactions="none")
    scores = search(prepared.relabelled(labels, Huber(0.5)), curves)[1].mean(axis=0)
    errors = _without_extremes(abs(scores - labels[:, : scores.shape[1]]) / scale)
    width = max(HUBER * np.median(errors), 0.3 * errors.mean(), _NARROWEST)
    strict = dataclasses.replace(settings, is_strict=True)
    return search(prepared.relabelled(labels, Huber(width)), strict)


def _without_extremes(sizes: np.ndarray) -> np.ndarray:
    """Caps the largest sizes, so that one mistyped label does not set the scale of all."""
    return np.minimum(sizes, 3 * np.quantile(sizes, 0.98, method="lower") or np.inf)


def _below_floor(prepared: Prepared, settings: SearchSettings) -> tuple[np.ndarray, np.ndarray]:
    """The labels with each 0 replaced by a negative value: a typical one, and a random one.

    The floor hides such values again. Without them, quantiles would have to bend where they meet
    it, and would say nothing of how likely a 0 is.
    """
    problem, curves = prepared.problem, dataclasses.replace(settings, interactions="none")
    labels, random = problem.labels, np.random.default_rng(settings.seed)
    center, unit = location_and_scale(labels[0], problem.weights, Censored(1))
    scale = _without_extremes(labels[labels > 0]).mean() / unit
    for _ in range(2):
        model = search(prepared.relabelled(labels, Censored(scale)), curves)[0]
        scores = dataclasses.replace(model, bounds=(-np.inf, np.inf)).scores(problem.encoded)
        pair = (labels.T - center) / unit, (scores - center) / unit
        tried = scale * np.geomspace(0.2, 2, 20)
        scale = min(tried, key=lambda each: problem.weights @ Censored(each)(*pair)[:, 0])
    log_chances = special.log_expit(-scores.T / (scale * unit))
    shares = np.r_[np.full(labels.shape, 0.5), random.uniform(1e-9, 1, labels.shape)]
    logs = log_chances + np.log(shares)
    values = scores.T + scale * unit * (logs - np.log1p(-np.exp(logs)))
    typical, drawn = np.where(labels > 0, labels, np.minimum(values, -1e-12 * unit))
    return typical[None], drawn[None]
