"""The certificate of a fitted model: each declared rule, from the terms that must keep it.

A sum obeys a rule if each of its terms does. Arrays under equal rules are checked together.
"""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tf_energy._losses import Link
from tf_energy.lattice.certificate.records import Entry, Scope, Status
from tf_energy.lattice.spec.calibrator_rules import CategoryRules, CurveRules
from tf_energy.lattice.spec.fitted import Curve, Factored, FittedModel, Term
from tf_energy.lattice.spec.inequalities import TOLERANCE, bound_inequalities, measure
from tf_energy.lattice.spec.kronecker_rules import KroneckerRules
from tf_energy.lattice.spec.lattice_rules import LatticeRules
from tf_energy.lattice.spec.quantiles import QuantileModel
from tf_energy.lattice.spec.shapes import Convexity, Monotonicity, Unimodality

_Rules = LatticeRules | CurveRules | CategoryRules
# Terms may have been stored in float32. One that is flat has only the rounding of the others.
_ROUNDING, _FLAT = 2 * float(np.finfo(np.float32).eps), 1e-9


class _Statement(NamedTuple):
    rule: str
    statement: str
    is_end_to_end: bool
    features: tuple[int, ...] = ()


class _Failure(NamedTuple):
    """A broken rule. If it is about no `features`, every proof rests on it."""

    features: tuple[int, ...]
    size: float
    place: str


def entries(model: FittedModel, name: str, then: FittedModel | None = None) -> list[Entry]:
    """Returns the verdict on each rule of a model.

    Args:
        model: The model.
        name: What to call its output, unless that is a class's probability or has a link.
        then: A model that takes the means of this one's outputs over a set.
    """
    failures = collections.defaultdict(list)
    for failure in _Check(model).failures():
        failures[failure.features].append(failure)
    if then:
        for _, size, place in _Check(then).failures():
            failures[()].append(_Failure((), size, f"the middle {place}"))
    prediction, score = _subjects(then or model, name)
    verdicts = []
    for rule, statement, is_end_to_end, features in _Statements(model, then):
        about = {(), features, *((feature,) for feature in features)}
        scope = Scope.END_TO_END if is_end_to_end else Scope.PART
        passes_link = rule == "monotonicity" or (not features and _is_exponential(then or model))
        part = prediction if passes_link else score
        verdict = Status.HOLDS, scope, 0.0, ""
        if relevant := [failure for key in sorted(about) for failure in failures[key]]:
            _, size, place = max(relevant, key=lambda failure: failure.size)
            verdict = Status.VIOLATED, scope, size, f"in {place}"
        verdicts.append(Entry(rule, statement, part, *verdict))
    return verdicts


def quantile_entries(model: QuantileModel) -> list[Entry]:
    """Returns the verdict on the order of the quantiles, and on each rule for all of them."""
    part = "each quantile"
    steps = [np.diff(each) for each in (model.shifts, model.logits, model.positions)]
    fall = float(np.nan_to_num(-np.concatenate([*steps, model.tails]), nan=np.inf).max())
    rises = Entry("non_crossing", "rises with its level", part, Status.HOLDS, Scope.END_TO_END)
    if fall > 0:
        rises = dataclasses.replace(rises, status=Status.VIOLATED, violation=fall)
    # Maxima and minima keep monotonicity. Any other rule must lie in a part that they pass whole.
    shaped = model.parts.shaped_features
    is_shared = not any(term.unit and shaped & {*term.features} for term in model.parts.terms)
    is_shared &= not np.ptp(model.slopes)
    verdicts = [rises]
    for entry in entries(dataclasses.replace(model.parts, bounds=(model.floor, math.inf)), part):
        passes = entry.rule in ("monotonicity", "output_min") or is_shared
        if entry.status == Status.HOLDS and not (passes and model.slopes.min() >= 0):
            why = "it does not pass from the parts to their blend"
            entry = dataclasses.replace(entry, status=Status.UNPROVEN, detail=why)
        verdicts.append(entry)
    return verdicts


def _subjects(model: FittedModel, name: str) -> tuple[str, str]:
    """What monotonicity is about, and what the other rules are: no link keeps those."""
    prediction = score = name
    if len(model.classes) == 2 and len(model.intercept) == 1:
        label = repr(model.classes[1])
        prediction, score = f"the probability of {label}", f"the log-odds of {label}"
    elif model.ordered:
        order = " < ".join(map(repr, model.classes))
        prediction = f"the probability of each class or a later one ({order})"
        score = f"the log-odds of each class against the one before ({order})"
    elif model.link is Link.SOFTMAX:
        prediction = score = "the logit of each class"
    elif model.link is not Link.IDENTITY:
        score = f"the {model.link} of the prediction"
    return prediction, score if model.offset is None else f"{score}, before the offset"


def _is_exponential(model: FittedModel) -> bool:
    """Whether the prediction is `exp` of the clipped sum, so that the bounds carry over."""
    return model.link is Link.LOG and model.offset is None


class _Check:
    """Finds where a model's arrays break the rules on its features."""

    def __init__(self, model: FittedModel) -> None:
        self._model, self._features = model, model.features
        self._related = {column for rule in model.relations.all for column in rule[:2]}
        # For each rules record: the arrays under it, with their features and their names.
        self._queue: dict[_Rules, list[tuple[np.ndarray, tuple[int, ...], str]]]
        self._queue = collections.defaultdict(list)
        self._axes: dict[tuple[Curve, int, bool], int] = {}
        self._uses: collections.Counter[int] = collections.Counter()

    def failures(self) -> Iterator[_Failure]:
        model = self._model
        if not np.isfinite(model.numbers()).all():
            yield _Failure((), math.inf, "a weight that is not finite")
            return
        alone = [term.curves[0].outputs for term in model.terms if term.values is None]
        self._floor = _FLAT * abs(np.concatenate([[0], *model.grids, *alone], axis=None)).max()
        counts: collections.Counter[int] = collections.Counter()
        for term in model.terms:
            output = f" of output {term.unit}" if len(model.intercept) > 1 else ""
            names = ", ".join(self._features[column].name for column in term.features)
            if term.values is None:
                yield from self._lone_curve(term, f"the curve{output} of {names}")
            else:
                yield from self._lattice(term, f"lattice {counts[term.unit]}{output} on {names}")
                counts[term.unit] += 1
        for curve in model.output_curves:
            rising = CurveRules(tuple(range(len(curve.outputs))), 1)
            self._queue[rising].append((curve.outputs, (), "the calibrator of the output"))
        for rules, queued in self._queue.items():
            yield from self._measure(rules, queued)
        yield from self._ranges()
        if model.offset is not None and self._features[model.offset].direction < 0:
            yield _Failure((model.offset,), math.inf, "the offset, which the score rises with")

    def _lone_curve(self, term: Term, part: str) -> Iterator[_Failure]:
        (curve,), (column,) = term.curves, term.features
        f, outputs = self._features[column], curve.outputs
        self._curve(curve, outputs, part, f.monotone * (f.direction or 1), f.convexity)
        if term.ends is not None:
            sign = -1 if term.ends[0] > term.ends[1] else 1
            low, high = sign * term.ends
            self._curve(curve, sign * outputs, part, f.direction, 0, (low, high))
        if f.unimodality:
            # After the best turning point the curve must not fall, nor rise before it.
            rises = np.r_[0, f.unimodality * np.diff(outputs), 0]
            before, after = np.maximum.accumulate(rises), np.maximum.accumulate(-rises[::-1])[::-1]
            size = np.maximum(before[:-1], after[1:]).min()
            if size > self._tolerance(outputs[None])[0]:
                yield _Failure((column,), size, f"{part}, at its second turn")

    def _curve(
        self,
        curve: Curve,
        outputs: np.ndarray,
        part: str,
        direction: int,
        convexity: int,
        ends: tuple[float, float] | None = None,
    ) -> None:
        """Queues a curve. With `ends`, it must stay between them and reach the clamped ones."""
        f = self._features[curve.feature]
        if direction or convexity:
            rules: _Rules = CategoryRules(len(outputs), f.pairs)
            if not f.categorical:
                points = tuple(curve.keypoints.tolist() if convexity else range(len(outputs)))
                limits = (*f.clamps, *ends) if ends else (False, False, -math.inf, math.inf)
                rules = CurveRules(points, direction, convexity, *limits)
            self._queue[rules].append((outputs, (curve.feature,), part))

    def _axis(self, curve: Curve, size: int, factored: bool) -> int:
        """Queues a calibrator. Returns the way that a lattice must then run along it, or 0."""
        if (key := (curve, size, factored)) not in self._axes:
            f, outputs, top = self._features[curve.feature], curve.outputs, size - 1.0
            part = f"calibrator {self._uses[curve.feature]} of {f.name}"
            self._uses[curve.feature] += 1
            way, at_vertices = int(f.monotone), not (factored or (outputs % 1).any())
            if f.monotone and f.direction * (outputs[0] - outputs[-1]) > 1e3 * TOLERANCE:
                way, outputs = -1, top - outputs
            elif f.pairs and curve.feature not in self._related and at_vertices:
                way = 0  # Each category has a vertex, and `_lattice` compares those.
            direction = way if f.categorical else f.direction
            self._curve(curve, outputs, part, direction, f.convexity, (0.0, top))
            every = np.concatenate([curve.outputs, curve.missing])
            self._queue[CategoryRules(len(every), (), 0, top)].append((every, (), part))
            self._axes[key] = way
        return self._axes[key]

    def _lattice(self, term: Term, part: str) -> Iterator[_Failure]:
        assert term.values is not None
        values, sizes, columns = term.values, term.values.shape, term.features
        features = [self._features[column] for column in columns]
        local = self._model.relations.within(columns)
        if local.all or any(feature.unimodality for feature in features):
            values = np.asarray(values)  # Factors prove monotonicity alone.
        factored = isinstance(values, Factored)
        ways = [self._axis(*axis, factored) for axis in zip(term.curves, sizes, strict=True)]
        if isinstance(values, Factored):
            falling = np.less(ways, 0)[:, None]
            values = Factored(np.where(falling, values.factors[..., ::-1], values.factors))
            rules = KroneckerRules(tuple(int(feature.monotone) for feature in features))
            for each in rules.measure(*values.kronecker_weights()):
                if not each.holds:
                    place = f"{part}, at {each.place}"
                    yield _Failure((columns[each.axes[0]],), each.violation, place)
            return
        values = values[tuple(slice(None, None, way or 1) for way in ways)]
        for axis, (feature, way) in enumerate(zip(features, ways, strict=True)):
            if feature.pairs and not way:
                vertices = term.curves[axis].outputs.astype(int).clip(0, sizes[axis] - 1)
                faces = np.moveaxis(values, axis, 0)[vertices[np.array(feature.pairs).T]]
                rising = LatticeRules((2, faces[0].size), (1, 0), (0, 0))
                self._queue[rising].append((faces.reshape(2, -1), (columns[axis],), part))
        rules_of_grid = LatticeRules(
            sizes,
            tuple(map(abs, ways)),
            tuple(feature.unimodality for feature in features),
            local.edgeworth,
            local.trapezoid,
            local.dominances,
            local.range_dominances(sizes),
        )
        self._queue[rules_of_grid].append((values, columns, part))

    def _measure(
        self, rules: _Rules, queued: Sequence[tuple[np.ndarray, tuple[int, ...], str]]
    ) -> Iterator[_Failure]:
        stack = np.array([values for values, _, _ in queued], float).reshape(len(queued), -1)
        tolerance, each = self._tolerance(stack), list(rules.inequalities())
        if isinstance(rules, CategoryRules):
            each += bound_inequalities(rules.num_buckets, rules.output_min, rules.output_max)
        if math.isfinite(extent := rules.output_max - rules.output_min):
            tolerance += TOLERANCE * extent
        noun = "vertices" if isinstance(rules, LatticeRules) else "keypoints"
        for rule in each:
            slack = (stack[:, rule.index] * rule.coefficients).sum(axis=2) - rule.floor
            for row in np.flatnonzero(-slack.min(axis=1, initial=0) > tolerance).tolist():
                values, columns, part = queued[row]
                (worst,) = measure([rule], values, noun)
                about = tuple(columns[axis] for axis in rule.axes or [0]) if columns else ()
                yield _Failure(about, worst.violation, f"{part}, at {worst.place}")

    def _tolerance(self, stack: np.ndarray) -> np.ndarray:
        return TOLERANCE * np.ptp(stack, axis=1) + _ROUNDING * abs(stack).max(axis=1) + self._floor

    def _ranges(self) -> Iterator[_Failure]:
        """Dominances among curves by themselves."""
        ranges = np.zeros((len(self._features), len(self._model.intercept)))
        for term in self._model.terms if self._model.relations.dominances else ():
            if term.values is None:
                reach = np.append(term.curves[0].outputs, () if term.ends is None else term.ends)
                ranges[term.features[0], term.unit] += np.ptp(reach)
        for strong, weak in self._model.relations.dominances:
            excess = (ranges[weak] - (1 + TOLERANCE + _ROUNDING) * ranges[strong]).max()
            if excess > self._floor:
                yield _Failure((strong, weak), excess, "the ranges of their curves")


class _Statements:
    """The rules in words, and whether the terms' rules reach the raw inputs and the output."""

    def __init__(self, model: FittedModel, then: FittedModel | None) -> None:
        self._model, self._features, self._last = model, model.features, then or model
        self._terms: list[list[Term]] = [[] for _ in model.features]
        for term in model.terms:
            for column in set(term.features):
                self._terms[column].append(term)
        # A rule about differences passes neither a curve on the output nor a clip.
        self._is_sum = not then and not model.output_curves
        self._clips = self._may_clip()

    def __iter__(self) -> Iterator[_Statement]:
        ends = zip(("min", "max"), ("least", "most"), self._last.bounds, strict=True)
        for end, word, bound in ends:
            if math.isfinite(bound):
                bound = math.exp(bound) if _is_exponential(self._last) else bound
                yield _Statement(f"output_{end}", f"output at {word} {bound:g}", True)
        for column in range(len(self._features)):
            yield from (_Statement(*claim, (column,)) for claim in self._own(column))
        yield from self._trusts()
        for strong, weak in self._model.relations.dominances:
            a, b = self._features[strong], self._features[weak]
            words = f"over its range, {a.name} moves the output at least as far as {b.name}"
            alone = self._is_alone(strong) and self._is_alone(weak)
            whole = self._spans(strong, strong) and (alone or self._always_with(weak, strong))
            yield self._on_differences("monotonic_dominance", words, whole, (strong, weak))

    def _own(self, column: int) -> Iterator[tuple[str, str, bool]]:
        f, terms = self._features[column], self._terms[column]
        # A curve that was fitted as a term is nobody's calibrator.
        is_term = [term.values is None and term.ends is None for term in terms]
        has_calibrators = not terms or not all(is_term)
        if f.pairs:
            yield "monotonicity", f"increasing along the declared order of {f.name}", True
        elif f.direction and (f.monotone or has_calibrators):
            words = f"{Monotonicity(f.direction).name.lower()} in {f.name}"
            yield "monotonicity", words if f.monotone else f"calibrators {words}", f.monotone
        if f.unimodality:
            # Valleys add up to a valley only if they all turn at the same raw value.
            turns = {(t.unit, t.curves[t.features.index(column)]) for t in terms}
            aligned = len(turns) == len({unit for unit, _ in turns}) and self._last is self._model
            aligned &= not f.categorical and all(map(_keeps_rules_inside_cells, terms))
            aligned &= not (self._model.ordered and has_calibrators)
            words = f"a {Unimodality(f.unimodality).name.lower()} in {f.name}"
            yield "unimodality", _scoped(words, aligned), aligned
        if f.convexity:
            words = f"{Convexity(f.convexity).name.lower()} in {f.name} between its end keypoints"
            if not (self._is_sum and self._is_alone(column)):
                yield "convexity", f"calibrators {words}", False
            elif self._clips[f.convexity > 0]:
                yield "convexity", f"before the clip to the bounds: {words}", False
            else:
                yield "convexity", words, True
        for end, clamped in zip(("min", "max"), f.clamps, strict=True):
            if clamped and has_calibrators:
                yield f"clamp_{end}", f"calibrators of {f.name} reach their {end}imum", False

    def _trusts(self) -> Iterator[_Statement]:
        relations = self._model.relations
        for main, conditional, sign in relations.edgeworth:
            a, b = self._features[main], self._features[conditional]
            trend = "grows" if sign * (b.direction or 1) > 0 else "shrinks"
            words = f"the effect of {a.name} {trend} with {b.name}"
            whole = not b.categorical
            yield self._on_differences("edgeworth_trust", words, whole, (main, conditional))
        for main, conditional, sign in relations.trapezoid:
            a, b = self._features[main], self._features[conditional]
            trend = "widens" if sign * (b.direction or 1) > 0 else "narrows"
            words = f"the range over {a.name} {trend} at both ends with {b.name}"
            whole = not b.categorical and self._always_with(conditional, main)
            whole = whole and self._spans(main, conditional)
            yield self._on_differences("trapezoid_trust", words, whole, (main, conditional))

    def _on_differences(
        self, rule: str, words: str, whole: bool, pair: tuple[int, int]
    ) -> _Statement:
        shared = (term for term in self._terms[pair[1]] if pair[0] in term.features)
        whole &= self._is_sum and all(map(_keeps_rules_inside_cells, shared))
        if whole and any(self._clips):
            return _Statement(rule, f"before the clip to the bounds: {words}", False, pair)
        return _Statement(rule, _scoped(words, whole), whole, pair)

    def _is_alone(self, column: int) -> bool:
        return all(term.values is None for term in self._terms[column])

    def _spans(self, column: int, other: int) -> bool:
        """Whether a feature covers its axis, by rule or by design, in each term of `other`."""
        is_clamped = all(self._features[column].clamps)
        return is_clamped or all(_fills_axis(term, column) for term in self._terms[other])

    def _always_with(self, follower: int, leader: int) -> bool:
        return all(leader in term.features for term in self._terms[follower])

    def _may_clip(self) -> tuple[bool, bool]:
        """Whether the sum may pass its lower bound, and its upper one, by more than rounding."""
        model, (low, high) = self._model, self._model.bounds
        is_asked = model.relations.all or any(feature.convexity for feature in self._features)
        if not is_asked or (low, high) == (-math.inf, math.inf):
            return False, False
        limits = model.sum_limits()
        rounding = 10 * TOLERANCE * max(abs(limits).max(), np.ptp(limits))
        return limits.min() < low - rounding, limits.max() > high + rounding


def _fills_axis(term: Term, column: int) -> bool:
    if term.values is None:
        return term.ends is None
    axis = term.features.index(column)
    outputs = term.curves[axis].outputs
    return (outputs.min(), outputs.max()) == (0, term.values.shape[axis] - 1)


def _keeps_rules_inside_cells(term: Term) -> bool:
    """Whether a rule between vertices holds between them too."""
    return not term.simplex and len(set(term.features)) == len(term.curves)


def _scoped(words: str, end_to_end: bool) -> str:
    return words if end_to_end else f"on the calibrated values, in each part that has them: {words}"
