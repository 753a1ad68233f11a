"""The trusts and dominances of a model, and what they mean for each lattice."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Self

from tf_energy._checks import check_choice, invalid
from tf_energy.lattice.spec.feature_config import FeatureConfig
from tf_energy.lattice.spec.features import Feature
from tf_energy.lattice.spec.lattice_rules import LatticeRules, refuse_contradictions
from tf_energy.lattice.spec.shapes import TrustDirection, Tuples

# Up to this many linked features are studied as one lattice, and more in pairs: 13 take seconds.
_MAX_CHECKED_TOGETHER = 10


@dataclasses.dataclass(frozen=True)
class Relations:
    """Rules on pairs of features, by the features' positions.

    Attributes:
        edgeworth: `(main, conditional, direction)` triples.
        trapezoid: Likewise.
        dominances: `(dominant, weak)` pairs.
    """

    edgeworth: Tuples = ()
    trapezoid: Tuples = ()
    dominances: Tuples = ()

    @classmethod
    def parse(cls, configs: Sequence[FeatureConfig], features: Sequence[Feature]) -> Self:
        """Reads `reflects_trust_in` and `dominates`, refusing contradictions by name."""
        names = [config.name for config in configs]
        trusts: dict[str, list[tuple[int, int, int]]] = {"edgeworth": [], "trapezoid": []}
        dominances = []

        def find(argument: str, column: int, name: str) -> int:
            if name not in names or name == names[column]:
                allowed = "about another feature of the model"
                raise invalid(argument, f"feature {names[column]!r}", allowed, name)
            return names.index(name)

        for column, config in enumerate(configs):
            owner = f"feature {config.name!r}"
            for trust in config.reflects_trust_in or ():
                main = find("reflects_trust_in", column, trust.feature_name)
                kind = check_choice("trust_type", owner, trust.trust_type, trusts)
                sign = TrustDirection.parse("direction", owner, trust.direction)
                trusts[kind].append((main, column, int(sign)))
            for dominance in config.dominates or ():
                check_choice("dominance_type", owner, dominance.dominance_type, ["monotonic"])
                dominances.append((column, find("dominates", column, dominance.feature_name)))
        relations = cls(tuple(trusts["edgeworth"]), tuple(trusts["trapezoid"]), tuple(dominances))
        if relations.all:
            relations._check_together(features)
        return relations

    @property
    def all(self) -> Tuples:
        """Every rule."""
        return self.edgeworth + self.trapezoid + self.dominances

    def complete(self, lattice: Sequence[int]) -> list[int]:
        """Returns the lattice with the features that it needs for the ensemble to obey the rules.

        A lattice with a conditional or weak feature but not its partner could break them.
        """
        columns = list(lattice)
        for column in columns:
            for leader, follower, *_ in self.trapezoid + self.dominances:
                if follower == column and leader not in columns:
                    columns.append(leader)
        return columns

    def within(self, columns: Sequence[int]) -> Relations:
        """Returns the rules that bind the lattice whose axes read these features, by its axes."""

        def local(rules: Tuples) -> Tuples:
            held = [rule for rule in rules if rule[0] in columns and rule[1] in columns]
            return tuple((columns.index(a), columns.index(b), *rest) for a, b, *rest in held)

        return Relations(local(self.edgeworth), local(self.trapezoid), local(self.dominances))

    def range_dominances(self, sizes: Sequence[int]) -> Tuples:
        """Returns the dominances for which steeper in each cell does not mean further in all."""
        return tuple(pair for pair in self.dominances if any(sizes[axis] > 2 for axis in pair))

    def rules(self, features: Sequence[Feature], columns: Sequence[int]) -> LatticeRules:
        """Returns the checked, unbounded rules of the lattice whose axes read these features."""
        axes, local = [features[column] for column in columns], self.within(columns)
        sizes = [axis.lattice_size for axis in axes]
        return LatticeRules.parse(
            "the model",
            sizes,
            [int(axis.monotone) for axis in axes],
            [axis.unimodality for axis in axes],
            local.edgeworth,
            local.trapezoid,
            local.dominances,
            local.range_dominances(sizes),
            names=[axis.name for axis in axes],
        )

    def _check_together(self, features: Sequence[Feature]) -> None:
        """Two rules can contradict each other without ever sharing a lattice."""
        rising, count = tuple(int(feature.monotone) for feature in features), len(features)
        paired = self.edgeworth, self.trapezoid, self.dominances
        whole = LatticeRules((2,) * count, rising, (0,) * count, *paired)
        refuse_contradictions("the model", whole, [feature.name for feature in features])
        small = [dataclasses.replace(f, lattice_size=2, unimodality=0) for f in features]
        for group in whole.linked_axes + whole.links:
            if 1 < len(group) <= _MAX_CHECKED_TOGETHER:
                self.rules(small, group)
