"""The certificate of a premade model: each declared rule, from the findings of all its parts."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from tf_energy.lattice.certificate import Entry, Facts, Scope, Status
from tf_energy.lattice.premade.encoder import is_packed
from tf_energy.lattice.premade.findings import Finding
from tf_energy.lattice.premade.lattice_body import LatticeBody
from tf_energy.lattice.premade.linear_body import LinearBody
from tf_energy.lattice.spec.features import Feature
from tf_energy.lattice.spec.inequalities import Measurement
from tf_energy.lattice.spec.shapes import Convexity, Monotonicity, Unimodality

# The kind of a rule, its words, whether it reaches the raw inputs and outputs, and its features.
_Claim = tuple[str, str, bool, tuple[Feature, ...]]


def facts(model: Any, inputs: Any) -> Facts:
    """Returns a premade model's answer to `shape_facts`."""
    features = list(model.encoder.features)
    if isinstance(inputs, Mapping) and not is_packed(inputs):
        by_name = {feature.name: feature for feature in features}
        features = [by_name.get(name) for name in sorted(inputs)]
    if len(columns := keras.tree.flatten(inputs)) == len(features) and inputs is not None:
        # A column of a set model has an entry for each item.
        features = [f for f, span in zip(features, columns, strict=True) for _ in span.low.flat]
    known = [(index, feature) for index, feature in enumerate(features) if feature]
    directions = [f.monotone * (1 if f.categorical else f.direction) if f else 0 for f in features]
    low, high = model.output_stage.bounds
    return Facts(
        list(_entries(model)),
        np.array([directions]),
        reaches=[feature is not None for feature in features],
        low=low,
        high=high,
        orders={index: f.pairs for index, f in known if f.pairs},
        sentinels={
            index: f.default_value
            for index, f in known
            if f.default_value is not None and not f.categorical
        },
    )


def _entries(model: Any) -> Iterator[Entry]:
    # Failures by the features of their rule. All proofs rest on those that name none.
    failures = collections.defaultdict(list)
    for finding in (*model.body.findings(), *model.output_stage.findings(), *_finite(model)):
        if not finding.measurement.holds:
            failures[finding.features].append(finding)
    for rule, statement, end_to_end, features in (*_own_claims(model), *_pair_claims(model)):
        names = tuple(feature.name for feature in features)
        relevant = failures[()] + [each for name in names for each in failures[name,]]
        relevant += failures[names] if len(names) > 1 else []
        scope = Scope.END_TO_END if end_to_end else Scope.PART
        if not relevant:
            yield Entry(rule, statement, model.name, Status.HOLDS, scope)
            continue
        worst = max(relevant, key=lambda each: each.measurement.violation * each.scale)
        size = worst.measurement.violation * worst.scale
        place = f"in {worst.part}, at {worst.measurement.place}"
        yield Entry(rule, statement, model.name, Status.VIOLATED, scope, size, place)


def _finite(model: Any) -> Iterator[Finding]:
    for weight in model.weights:
        if not np.isfinite(weight.numpy()).all():
            broken = Measurement("finite", (), "", math.inf, 0.0, "a weight that is not finite")
            yield Finding(broken, weight.path)


def _own_claims(model: Any) -> Iterator[_Claim]:
    """The bounds, and the rules on one feature."""
    body, stage = model.body, model.output_stage
    for end, word, bound in zip(("min", "max"), ("least", "most"), stage.bounds, strict=True):
        if math.isfinite(bound):
            yield f"output_{end}", f"output at {word} {bound:g}", True, ()
    for f in body.features:
        if f.pairs:
            yield "monotonicity", f"increasing along the declared order of {f.name}", True, (f,)
        elif f.direction:
            words = f"{Monotonicity(f.direction).name.lower()} in {f.name}"
            yield "monotonicity", words if f.monotone else f"calibrators {words}", f.monotone, (f,)
        if f.unimodality:
            # Valleys add up to a valley only if they all turn at the same raw value.
            aligned = (
                _is_multilinear(body)
                and not (f.categorical or model.num_classes)
                and (len(body.design.lattices) == 1 or not body.design.separate_calibrators)
            )
            words = f"a {Unimodality(f.unimodality).name.lower()} in {f.name}"
            yield "unimodality", _scoped(words, aligned), aligned, (f,)
        if f.convexity:
            direct = isinstance(body, LinearBody) and _is_plain(model)
            words = f"{Convexity(f.convexity).name.lower()} in {f.name} between its end keypoints"
            yield "convexity", words if direct else f"calibrators {words}", direct, (f,)
        for end, clamped in zip(("min", "max"), f.clamps, strict=True):
            if clamped:
                yield f"clamp_{end}", f"calibrators of {f.name} reach their {end}imum", False, (f,)


def _pair_claims(model: Any) -> Iterator[_Claim]:
    """Trusts and dominances. A rule about differences does not pass a curve on the output."""
    body = model.body
    features: Sequence[Feature] = body.features
    direct = _is_plain(model) and (isinstance(body, LinearBody) or _is_multilinear(body))
    for main, conditional, sign in body.relations.edgeworth:
        a, b = features[main], features[conditional]
        trend = "grows" if sign * (b.direction or 1) > 0 else "shrinks"
        whole = direct and not b.categorical
        words = _scoped(f"the effect of {a.name} {trend} with {b.name}", whole)
        yield "edgeworth_trust", words, whole, (a, b)
    for main, conditional, sign in body.relations.trapezoid:
        a, b = features[main], features[conditional]
        trend = "widens" if sign * (b.direction or 1) > 0 else "narrows"
        words = f"the range over {a.name} {trend} at both ends with {b.name}"
        whole = (
            direct and all(a.clamps) and not b.categorical and _always_with(body, conditional, main)
        )
        yield "trapezoid_trust", _scoped(words, whole), whole, (a, b)
    for strong, weak in body.relations.dominances:
        a, b = features[strong], features[weak]
        whole = direct and all(a.clamps) and _always_with(body, weak, strong)
        words = f"over its range, {a.name} moves the output at least as far as {b.name}"
        yield "monotonic_dominance", _scoped(words, whole), whole, (a, b)


def _scoped(words: str, end_to_end: bool) -> str:
    return words if end_to_end else f"on the calibrated values, in each part that has them: {words}"


def _is_plain(model: Any) -> bool:
    """Whether the body's outputs are the model's, up to a positive scale."""
    return model.output_stage.calibrators is None


def _is_multilinear(body: Any) -> bool:
    """Whether a rule between vertices holds between them too."""
    return (
        isinstance(body, LatticeBody)
        and body.design.interpolation == "hypercube"
        and all(len(set(lattice)) == len(lattice) for lattice in body.design.lattices)
    )


def _always_with(body: Any, follower: int, leader: int) -> bool:
    return all(leader in lattice for lattice in body.design.lattices if follower in lattice)
