"""Refusing rules that cannot be meant together."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tf_energy._checks import invalid
from tf_energy.lattice.constraints.interior import MAX_LINKED_VERTICES, idle_axes, linked_axes

if TYPE_CHECKING:
    from tf_energy.lattice.constraints.lattice_rules import LatticeRules

_ARGUMENTS = {
    "monotonicity": "monotonicities",
    "unimodality": "unimodalities",
    "edgeworth_trust": "edgeworth_trusts",
    "trapezoid_trust": "trapezoid_trusts",
    "monotonic_dominance": "monotonic_dominances",
    "range_dominance": "range_dominances",
    "joint_monotonicity": "joint_monotonicities",
    "joint_unimodality": "joint_unimodalities",
}


def refuse_contradictions(owner: str, rules: LatticeRules, names: Sequence[str]) -> None:
    """Raises a ValueError that names the rules at odds, if any are."""
    turning = [("unimodalities", axis) for axis, sign in enumerate(rules.unimodalities) if sign]
    turning += [("joint_unimodalities", a) for axes, _ in rules.joint_unimodalities for a in axes]
    for argument, axis in turning:
        if rules.sizes[axis] < 3:
            raise invalid(
                argument, owner, "on inputs with a lattice size of 3 or more", names[axis]
            )
        if rules.monotonicities[axis]:
            raise invalid(argument, owner, "on inputs that have no `monotonicities`", names[axis])

    for argument, count in (
        ("edgeworth_trusts", 1),
        ("trapezoid_trusts", 1),
        ("monotonic_dominances", 2),
        ("range_dominances", 2),
    ):
        for axis in (axis for rule in getattr(rules, argument) for axis in rule[:count]):
            if rules.monotonicities[axis] != 1:
                which = "main inputs" if count == 1 else "inputs"
                raise invalid(
                    argument, owner, f"on {which} with increasing `monotonicities`", names[axis]
                )

    trusts = rules.edgeworth_trusts + rules.trapezoid_trusts
    for argument in ("edgeworth_trusts", "trapezoid_trusts"):
        for main, conditional, sign in getattr(rules, argument):
            if (main, conditional, -sign) in trusts:
                allowed = "in one direction for a pair of inputs, in both kinds of trust"
                raise invalid(argument, owner, allowed, (names[main], names[conditional]))
            if any(main == other for _, other, _ in trusts):
                allowed = "such that no input is main in one trust and conditional in another"
                raise invalid(argument, owner, allowed, names[main])

    for strong, weak in rules.range_dominances:
        if (weak, strong) in rules.monotonic_dominances:
            allowed = "in the same direction as `monotonic_dominances`"
            raise invalid("range_dominances", owner, allowed, (names[strong], names[weak]))

    if rules.only_monotone:
        return
    for group in linked_axes(rules):
        if (vertices := math.prod(rules.sizes[axis] for axis in group)) > MAX_LINKED_VERTICES:
            allowed = (
                f"such that inputs linked by trusts, dominances and joint rules span at most "
                f"{MAX_LINKED_VERTICES:,} vertices, not {vertices:,} (use an ensemble)"
            )
            raise invalid("lattice_sizes", owner, allowed, [rules.sizes[axis] for axis in group])

    # Other mixtures may leave only lattices that ignore an input, which nobody asks for.
    for axis, group in idle_axes(rules):
        found = {inequalities.rule for inequalities in rules.inequalities(group)}
        arguments = [f"`{argument}`" for rule, argument in _ARGUMENTS.items() if rule in found]
        raise ValueError(
            f"{', '.join(arguments)} of {owner} contradict each other: together they leave "
            f"{names[axis]} with no effect. Drop one of the rules on "
            f"{', '.join(names[member] for member in group)}."
        )
