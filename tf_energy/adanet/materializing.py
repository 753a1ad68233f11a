"""Turning a trained subnetwork's `Report` into plain values."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np

from tf_energy._checks import invalid
from tf_energy._runtime.distribution import Distribution
from tf_energy.adanet.proposal import Member
from tf_energy.adanet.subnetwork import MaterializedReport, Report, Subnetwork
from tf_energy.estimator import Head, evaluation, graphs, metrics
from tf_energy.estimator.inputs import Input, Table


@dataclasses.dataclass(frozen=True)
class ReportMaterializer:
    """The data on which reports' metrics are measured. Without one, the first training rows.

    Attributes:
        input_fn: Batches as for `evaluate`.
        steps: How many to read; by default all.
    """

    input_fn: Input
    steps: int | None = None


def materialize(
    member: Member, has_won: bool, head: Head, tables: Iterable[Table], distribution: Distribution
) -> MaterializedReport | None:
    """Returns a member's report, if its builder makes one. `tables` are read only for metrics."""
    report = getattr(member.builder, "build_subnetwork_report", lambda: None)()
    if report is None:
        return None
    subnetwork = member.subnetwork
    return MaterializedReport(
        subnetwork.iteration_number,
        subnetwork.name,
        dict(report.hparams),
        {name: _read(name, attribute) for name, attribute in report.attributes.items()},
        _measure(report, subnetwork, head, tables, distribution) if report.metrics else {},
        has_won,
    )


def _read(name: str, attribute: Any) -> Any:
    value = np.asarray(attribute() if callable(attribute) else attribute)
    if value.size != 1 or not isinstance(item := value.item(), bool | int | float | str | bytes):
        raise invalid("attributes", "Report", f"scalars, but {name!r} is not", attribute)
    return item.decode() if isinstance(item, bytes) else item


def _measure(
    report: Report,
    subnetwork: Subnetwork,
    head: Head,
    tables: Iterable[Table],
    distribution: Distribution,
) -> dict[str, Any]:
    wanted = [subnetwork.logits, dict(report.metrics)]
    compute = graphs.Network(subnetwork.features, wanted, traced=False)
    averages = evaluation.Averages()
    totals: metrics.Totals = {}
    for table in tables:
        logits, values = compute(table.features)
        labels = head.labels_of(head.targets(table))
        for name, metric in report.metrics.items():
            if isinstance(metric, keras.Metric):
                metric.update_state(labels, logits)
            elif callable(metric):
                values[name] = metric(labels, logits)
        metrics.add(totals, averages.totals(values, table.rows))
    return averages.results(evaluation.sum_over_workers(totals, distribution))
