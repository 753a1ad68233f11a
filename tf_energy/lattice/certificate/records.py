"""A certificate, its entries, and the facts that a layer gives towards one."""

from __future__ import annotations

import collections
import dataclasses
import enum
import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from tf_energy._runtime.compiler import Nested
from tf_energy.lattice.spec.inequalities import Measurement

FORMAT_VERSION = 1


class Status(enum.StrEnum):
    """What the weights show about a rule."""

    HOLDS = "holds"
    VIOLATED = "violated"
    UNPROVEN = "cannot prove"


class Scope(enum.StrEnum):
    """Whether a rule is about raw inputs and final outputs, or those of one part."""

    END_TO_END = "end to end"
    PART = "one part"


@dataclasses.dataclass(frozen=True)
class Entry:
    """The verdict on one rule.

    Attributes:
        rule: Its kind, such as `"monotonicity"` or `"output_max"`.
        statement: The rule in words, such as `"increasing in age"`.
        part: The layer or model that it is about.
        status: The verdict.
        scope: What the inputs and outputs in the statement are.
        violation: The most by which the weights miss it, rounding included.
        detail: Where they miss it, or why there is no proof.
    """

    rule: str
    statement: str
    part: str
    status: Status
    scope: Scope = Scope.PART
    violation: float = 0.0
    detail: str = ""

    @classmethod
    def measured(
        cls,
        measurement: Measurement,
        part: str,
        names: Sequence[str] | None = None,
        scope: Scope = Scope.PART,
    ) -> Self:
        """Returns the entry for what a rules record measured, given its inputs' `names`."""
        return cls(
            measurement.rule,
            measurement.statement(names),
            part,
            Status.HOLDS if measurement.holds else Status.VIOLATED,
            scope,
            measurement.violation,
            "" if measurement.holds else f"at {measurement.place}",
        )

    def to_dict(self) -> dict[str, object]:
        """Returns the fields as strict JSON values. An infinite violation is `None`."""
        violation = float(self.violation) if math.isfinite(self.violation) else None
        return {name: str(value) for name, value in vars(self).items()} | {"violation": violation}

    def __str__(self) -> str:
        size = f" by {self.violation:.3g}" if self.status == Status.VIOLATED else ""
        detail = f" ({self.detail})" if self.detail else ""
        return f"{self.part}: {self.statement}: {self.status}{size}{detail}"


@dataclasses.dataclass(frozen=True)
class Certificate:
    """What the weights of a model prove about its declared rules, for all inputs.

    Attributes:
        subject: The name of the layer or model.
        entries: A verdict for each rule. `print` lists them, and `to_dict` gives them as JSON.

    >>> from tf_energy import lattice
    >>> debt = lattice.configs.FeatureConfig("debt", monotonicity="increasing")
    >>> config = lattice.configs.CalibratedLinearConfig([debt])
    >>> certificate = lattice.certify(lattice.premade.from_data(config, {"debt": [1, 9]}, [2, 5]))
    >>> certificate.ok, certificate.entries[0].statement
    (True, 'increasing in debt')
    """

    subject: str
    entries: tuple[Entry, ...]

    @property
    def ok(self) -> bool:
        """Whether every declared rule is proved."""
        return all(entry.status == Status.HOLDS for entry in self.entries)

    @property
    def violations(self) -> list[Entry]:
        """The rules that the weights break, as opposed to those that merely lack a proof."""
        return [entry for entry in self.entries if entry.status == Status.VIOLATED]

    def to_dict(self) -> dict[str, object]:
        """Describes the certificate for `json.dump`.

        Returns:
            `format_version`, `subject`, `ok`, and `entries`, each with the fields of an `Entry`.
        """
        return {
            "format_version": FORMAT_VERSION,
            "subject": self.subject,
            "ok": self.ok,
            "entries": [entry.to_dict() for entry in self.entries],
        }

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        counts = collections.Counter(entry.status for entry in self.entries)
        summary = ", ".join(f"{status}: {counts[status]}" for status in Status if counts[status])
        verdict = "OK" if self.ok else "NOT OK"
        outcome = f"{verdict} ({summary})" if summary else "nothing to prove (no rule is declared)"
        lines = [f"Certificate of {self.subject}: {outcome}"]
        for scope, title in (
            (Scope.END_TO_END, "End to end, on raw inputs:"),
            (Scope.PART, "For one part only:"),
        ):
            entries = [entry for entry in self.entries if entry.scope == scope]
            if entries:
                entries.sort(key=lambda entry: entry.status == Status.HOLDS)
                lines += [title, *(f"  {entry}" for entry in entries)]
        return "\n".join(lines)


@dataclasses.dataclass(frozen=True, eq=False)
class Span:
    """Limits on one row of a tensor: two arrays in the shape of a row, infinite where unknown."""

    low: np.ndarray
    high: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Facts:
    """The answer of a layer's `shape_facts(inputs)` method.

    `inputs` is the structure that the layer was called on, with a `Span` for each tensor, or
    `None` when the layer is certified alone; then only `entries` is read. Below, inputs and
    outputs are numbered through one row of each tensor, in `keras.tree.flatten` order (which sorts
    a dict by its keys).

    Attributes:
        entries: The layer's own verdicts, scoped as if it were the whole model. If one that is
            about monotonicity does not hold, nothing is proved through the layer.
        directions: Broadcasts to `(outputs, inputs)`: 1 where the output never falls as the input
            grows, -1 where it never rises, 0 where that is not known.
        declared: Whether those directions are rules that the user asked for, to be proved end to
            end. False for a layer that merely passes them on, such as a sum.
        insists: Whether a declared direction on an input that has none itself is reported as
            unproven. False if the signs also serve another purpose, such as bounds.
        absorbs: Inputs under some other rule, such as unimodality, that a monotone calibrator in
            front of them serves. Its monotonicity is then not expected to last to the output.
        reaches: Broadcasts to `(outputs, inputs)`: False where an input has no effect at all.
        low: Broadcasts to `(outputs,)`: proven lower limits.
        high: Likewise, upper limits.
        orders: For an input whose direction is along an order of categories, its pairs.
        sentinels: For an input with values that stand for "missing", those values.
    """

    entries: Sequence[Entry] = ()
    directions: ArrayLike = 0
    declared: bool = True
    reaches: ArrayLike = True
    low: ArrayLike = -math.inf
    high: ArrayLike = math.inf
    orders: Mapping[int, Collection[Sequence[int]]] = dataclasses.field(default_factory=dict)
    sentinels: Mapping[int, ArrayLike] = dataclasses.field(default_factory=dict)
    insists: bool = True
    absorbs: Sequence[int] = ()


@functools.singledispatch
def facts_of(layer: object, inputs: Nested[Span] | None) -> Facts | None:
    """Returns what is known of a layer, or `None`.

    By default it asks the layer's `shape_facts` method. For a class that cannot have one,
    decorate a function of the same two arguments with `@facts_of.register(TheClass)`.
    """
    return layer.shape_facts(inputs) if hasattr(layer, "shape_facts") else None
