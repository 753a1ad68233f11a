"""A certificate and its entries."""

from __future__ import annotations

import collections
import dataclasses
import enum
import math
from collections.abc import Sequence
from typing import Self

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
        fields = {name: str(value) for name, value in vars(self).items()}
        return {
            **fields,
            "violation": float(self.violation) if math.isfinite(self.violation) else None,
        }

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
