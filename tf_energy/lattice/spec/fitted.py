"""A fitted lattice model as plain arrays."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from tf_energy._checks import best_of_search, refuse_pipeline
from tf_energy._losses import Link
from tf_energy._threads import thread_map
from tf_energy.lattice.spec.features import Feature
from tf_energy.lattice.spec.relations import Relations
from tf_energy.lattice.spec.scorer import NUMPY, Array, Namespace, PackedTerms, distinct_curves
from tf_energy.lattice.spec.terms import Curve, Factored, Term

__all__ = ["Curve", "Factored", "FittedModel", "Term"]

# Rows are scored in chunks of the first size. Up to the second, calls cost more than arithmetic.
_CHUNK, _FEW_ROWS = 2048, 64


@dataclasses.dataclass(frozen=True, eq=False)
class FittedModel:
    """Everything that scoring, proofs, explanations and exports need to know of a model.

    A row's score is `intercept` plus the terms, through the output curve if there is one, clipped
    to `bounds`, plus the offset column. With `ordered`, the scores are the log-odds of each class
    against the one before. The link turns scores into predictions.

    Encoded rows are `(rows, features)` numbers and bucket codes. A gap is NaN, a code outside the
    buckets, or the feature's `default_value`. Encoding makes a gap of a value whose flag is set.

    Attributes:
        features: The input columns and the rules on them. The offset column is one of them.
        terms: The summands. Their arrays must not change: scoring packs them once.
        intercept: `(units,)`.
        bounds: The lowest and highest score.
        link: From predictions to scores. With `"logit"`, the score is the log-odds of `classes[1]`.
        offset: The position of a feature that is added to the score as it is.
        classes: The labels, in the order in which the rules rank them. Empty for a regression.
        ordered: Whether there is one score fewer than there are classes, as above.
        relations: The trusts and dominances among the features.
        output_curves: Empty, or an increasing one for each unit, whose `feature` is that unit.
    """

    features: tuple[Feature, ...]
    terms: tuple[Term, ...]
    intercept: np.ndarray
    bounds: tuple[float, float] = (-math.inf, math.inf)
    link: Link = Link.IDENTITY
    offset: int | None = None
    classes: tuple[str | int | float | bool, ...] = ()
    ordered: bool = False
    relations: Relations = dataclasses.field(default_factory=Relations)
    output_curves: tuple[Curve, ...] = ()

    @functools.cached_property
    def curves(self) -> list[Curve]:
        """The curves of all terms, each once, in order of first use."""
        return distinct_curves(self.terms)

    @property
    def shaped_features(self) -> set[int]:
        """The features under a rule about slopes or turns, which most other terms would break."""
        relations = self.relations
        shaped = {c for c, f in enumerate(self.features) if f.convexity or f.unimodality}
        shaped |= {column for pair in relations.dominances for column in pair}
        return shaped | {trust[1] for trust in relations.edgeworth + relations.trapezoid}

    @property
    def grids(self) -> list[np.ndarray]:
        """The vertex values, or the factors, of each lattice."""
        lattices = (term.values for term in self.terms if term.values is not None)
        return [each.factors if isinstance(each, Factored) else each for each in lattices]

    def numbers(self) -> np.ndarray:
        """Returns the intercept, the grids and all curves, end to end."""
        curves = [(c.keypoints, c.outputs, c.missing) for c in (*self.curves, *self.output_curves)]
        arrays = [self.intercept, *self.grids, *itertools.chain(*curves)]
        return np.concatenate(arrays, axis=None, dtype=float)

    def sum_limits(self) -> np.ndarray:
        """Returns `(units, 2)` lower and upper limits on the intercept plus the terms."""
        limits = np.tile(self.intercept.astype(float)[:, None], 2)
        for term in self.terms:
            limits[term.unit] += term.limits()
        return limits

    def scores(self, encoded: np.ndarray) -> np.ndarray:
        """Maps `(rows, features)` encoded rows to `(rows, outputs)` before the link."""
        score = self._score_few if len(encoded) <= _FEW_ROWS else self._score_many
        return _in_chunks(score, encoded).T

    def predict(self, encoded: np.ndarray) -> np.ndarray:
        """Maps encoded rows to `(rows, outputs)` means, or chances of `classes[-outputs:]`."""
        return self.link.inverse(self.scores(encoded))

    def term_values(self, terms: Sequence[Term], encoded: np.ndarray) -> np.ndarray:
        """Returns the `(terms, rows)` values of any terms on this model's features."""
        scorer = PackedTerms(self.features, terms, min(max(len(encoded), 1), _CHUNK))
        return _in_chunks(scorer.each, encoded)

    def calibrate(self, curves: Sequence[Curve], encoded: np.ndarray) -> np.ndarray:
        """Returns the `(curves, rows)` outputs of any curves on this model's features."""
        return self.term_values([Term(0, (curve,)) for curve in curves], encoded)

    def scoring(
        self, rows: int, dtype: str = "float64", xp: Namespace = NUMPY
    ) -> Callable[[Array], Array]:
        """Returns the function from `(features, rows)` encoded values to `(outputs, rows)` scores.

        Args:
            rows: The usual number of rows.
            dtype: That of the input and the output.
            xp: The array functions to use.
        """
        scorer, last = PackedTerms(self.features, self.terms, rows, dtype), None
        if self.output_curves:
            sums = [Feature(str(curve.feature), curve.keypoints) for curve in self.output_curves]
            last = PackedTerms(
                sums, [Term(c.feature, (c,)) for c in self.output_curves], rows, dtype
            )
        units, bounds = len(self.intercept), rounded_inwards(self.bounds, dtype)
        is_bounded, steps = np.isfinite(bounds).any(), ordered_logits(units).astype(dtype)

        def score(x: Array) -> Array:
            scores = scorer.sums(x, self.intercept, xp)
            if last:
                scores = last.sums(scores, np.zeros(units), xp)
            if is_bounded:
                scores = xp.clip(scores, *bounds)
            if self.offset is not None:
                scores += x[self.offset]
            return xp.matmul(steps, scores) if self.ordered else scores

        return score

    @functools.cached_property
    def _score_few(self) -> Callable[[Array], Array]:
        return self.scoring(1)

    @functools.cached_property
    def _score_many(self) -> Callable[[Array], Array]:
        return self.scoring(_CHUNK)

    def __getstate__(self) -> dict[str, object]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}


def ordered_logits(units: int) -> np.ndarray:
    """Returns the matrix that sums the log-odds of each class against the one before to logits."""
    return np.tri(units + 1, units, -1)


def rounded_inwards(bounds: tuple[float, float], dtype: str) -> tuple[np.floating, np.floating]:
    """Returns the widest bounds of that dtype within `bounds`, since float32(0.1) is above 0.1."""
    low, high = np.array(bounds, dtype)
    return (
        low if float(low) >= bounds[0] else np.nextafter(low, high),
        high if float(high) <= bounds[1] else np.nextafter(high, low),
    )


def _in_chunks(function: Callable[[np.ndarray], np.ndarray], encoded: np.ndarray) -> np.ndarray:
    """Applies a function of `(features, rows)` to equal chunks of `(rows, features)`."""
    size = math.ceil(len(encoded) / math.ceil(len(encoded) / _CHUNK)) if len(encoded) else 1

    def chunk(start: int) -> np.ndarray:
        # A steep ramp may overflow before its clip. Leaving the block restores the buffer size too.
        with np.errstate(over="ignore"):
            # NumPy copies each broadcast operand through a buffer if the rows are shorter.
            np.setbufsize(512)
            return function(np.array(encoded[start : start + size].T, float, order="C"))

    return np.concatenate(thread_map(chunk, range(0, len(encoded) or 1, size)), axis=1)


def fitted_of(owner: str, model: object) -> FittedModel:
    """Returns the arrays of a lattice estimator, a premade model, or a search over either."""
    model = best_of_search(owner, model)
    refuse_pipeline(owner, model)
    fitted = getattr(model, "fitted_", model)
    for holder in (getattr(model, "model", None), model):  # An estimator may hold a premade model.
        if callable(read := getattr(holder, "fitted", None)):
            fitted = read()
    if not isinstance(fitted, FittedModel):
        raise TypeError(
            f"`model` of {owner} must be a lattice estimator that was fitted, or a premade model; "
            f"got {type(model).__name__}."
        )
    return fitted
