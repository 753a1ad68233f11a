"""Scoring one or several models in a single pass over the same rows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from tf_energy._runtime.distribution import Distribution
from tf_energy.estimator import metrics
from tf_energy.estimator.features import as_arrays
from tf_energy.estimator.heads import Head, PredictionKey
from tf_energy.estimator.inputs import Examples, Features, Logits
from tf_energy.estimator.user_code import call_with_declared

MetricFunction = Callable[..., Mapping[str, keras.Metric | ArrayLike]]
# By name. A user's Keras metric may give a list instead.
Metrics = dict[str, float]


class Outputs(NamedTuple):
    """What a model gives for some rows.

    Attributes:
        logits: `(batch, width)`, or a dict of them for a `MultiHead`.
        extras: Further `(batch, ...)` predictions, by name.
        penalty: The scalar that training adds to the head's loss.
    """

    logits: Logits
    extras: Mapping[str, tf.Tensor]
    penalty: tf.Tensor | float = 0.0

    def predictions(self, head: Head) -> dict[PredictionKey, tf.Tensor]:
        """Returns the head's predictions and the extra ones."""
        return dict([*head.predictions(self.logits).items(), *self.extras.items()])


class Averages:
    """Adds up users' metrics: Keras metrics that are already updated, or values to average."""

    def __init__(self) -> None:
        self._keras_metrics: dict[str, keras.Metric] = {}

    def totals(self, values: Mapping[str, keras.Metric | ArrayLike], rows: int) -> metrics.Totals:
        """Returns the totals of one block of rows."""
        totals: metrics.Totals = {}
        for name, value in values.items():
            if isinstance(value, keras.Metric):
                self._keras_metrics[name] = value
                state = enumerate(value.variables)
                totals[name] = {str(i): np.asarray(v.numpy(), np.float64) for i, v in state}
                value.reset_state()
            else:
                totals[name] = {"sum": rows * np.mean(np.asarray(value, np.float64)), "rows": rows}
        return totals

    def results(self, totals: metrics.Totals) -> Metrics:
        """Returns each metric's value from the totals of all blocks."""
        results = {}
        for name, total in totals.items():
            if (metric := self._keras_metrics.get(name)) is not None:
                for index, variable in enumerate(metric.variables):
                    variable.assign(total[str(index)])
                results[name] = np.asarray(metric.result()).tolist()
                metric.reset_state()
            elif "sum" in total:
                results[name] = float(total["sum"] / total["rows"])
        return results


def sum_over_workers(totals: metrics.Totals, distribution: Distribution) -> metrics.Totals:
    """Returns the same grand totals on every worker."""
    merged: metrics.Totals = {}
    for own in distribution.gather(totals):
        metrics.add(merged, own)
    return merged


def evaluate(
    forward: Callable[[Features], Mapping[str, Outputs]],
    head: Head,
    tables: Iterable[Examples],
    distribution: Distribution,
    metric_fn: MetricFunction | None = None,
) -> dict[str, Metrics]:
    """Returns the metrics of each model that `forward` runs on raw features, with its `penalty`."""
    totals: metrics.Totals = {}
    averages = Averages()
    for table in tables:
        targets = head.targets(table)
        for name, outputs in forward(table.features).items():
            values: Mapping[str, keras.Metric | ArrayLike] = {}
            if metric_fn is not None:
                given = {"features": as_arrays(table.features), "labels": table.labels}
                values = call_with_declared(
                    metric_fn, predictions=outputs.predictions(head), **given
                )
            own = averages.totals({"penalty": outputs.penalty, **values}, table.rows)
            metrics.add(totals, {name: {"head": head.totals(outputs.logits, targets), "own": own}})
    return {
        name: head.metrics(total["head"]) | averages.results(total["own"])
        for name, total in sum_over_workers(totals, distribution).items()
    }
