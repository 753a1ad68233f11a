"""What a builder tells later iterations about its subnetwork."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import keras
import numpy as np

from tf_energy._checks import invalid
from tf_energy.estimator import evaluation, graphs, metrics
from tf_energy.estimator.distribution import Distribution
from tf_energy.estimator.heads import Head
from tf_energy.estimator.inputs import Input, Table

Scalar = bool | int | float | str


@dataclasses.dataclass(frozen=True)
class Report:
    """Facts to record once a subnetwork has trained.

    Attributes:
        hparams: Name to a number, bool or string.
        attributes: Name to such a value, or to a scalar tensor, a variable or a function without
            arguments, which is read after training.
        metrics: Name to a symbolic tensor, which is averaged over the data; or to a Keras metric
            or a function, either of which is given `(labels, logits)`.
    """

    hparams: Mapping[str, Scalar]
    attributes: Mapping[str, Any]
    metrics: Mapping[str, Any]

    def __post_init__(self) -> None:
        for value in self.hparams.values():
            if not isinstance(value, Scalar | np.generic):
                raise invalid("hparams", "Report", "numbers, bools or strings", value)
        for value in self.metrics.values():
            if not callable(value) and not keras.backend.is_keras_tensor(value):
                allowed = "symbolic tensors, Keras metrics or functions of (labels, logits)"
                raise invalid("metrics", "Report", allowed, value)


@dataclasses.dataclass(frozen=True)
class MaterializedReport:
    """A `Report` with plain values.

    Attributes:
        iteration_number: The iteration that built the subnetwork.
        name: Its builder's name.
        hparams: As reported.
        attributes: As read after training.
        metrics: As measured on the data.
        included_in_final_ensemble: Whether it was in the winner of its iteration.
    """

    iteration_number: int
    name: str
    hparams: Mapping[str, Scalar]
    attributes: Mapping[str, Scalar]
    metrics: Mapping[str, Any]
    included_in_final_ensemble: bool = False


@dataclasses.dataclass(frozen=True)
class ReportMaterializer:
    """The data on which reports' metrics are measured. Without one, the first training rows.

    Attributes:
        input_fn: Batches as for `evaluate`.
        steps: How many to read; by default all.
    """

    input_fn: Input
    steps: int | None = None


def read_attributes(report: Report) -> dict[str, Scalar]:
    """Returns the current values of a report's attributes."""
    values = {}
    for name, attribute in report.attributes.items():
        value = np.asarray(attribute() if callable(attribute) else attribute)
        if value.size != 1:
            raise invalid("attributes", "Report", f"scalars, but {name!r} is not", value.shape)
        item = value.item()
        values[name] = item.decode() if isinstance(item, bytes) else item
    return values


def measure(
    report: Report,
    logits: Any,
    features: Any,
    head: Head,
    tables: Iterable[Table],
    distribution: Distribution,
) -> dict[str, Any]:
    """Returns the values of a report's metrics, for a subnetwork's symbolic logits and features."""
    if not report.metrics:
        return {}
    compute = graphs.Network(features, [logits, dict(report.metrics)], traced=False)
    averages = evaluation.Averages()
    totals: metrics.Totals = {}
    for table in tables:
        outputs, values = compute(table.features)
        labels = head.labels_of(head.targets(table))
        for name, metric in report.metrics.items():
            if isinstance(metric, keras.Metric):
                metric.update_state(labels, outputs)
            elif callable(metric):
                values[name] = metric(labels, outputs)
        metrics.add(totals, averages.totals(values, table.rows))
    return averages.results(evaluation.sum_over_workers(totals, distribution))
