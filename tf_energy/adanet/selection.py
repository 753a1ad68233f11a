"""The end of an iteration: all ensembles are scored on the same rows, and reports are measured."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypedDict

import keras
import numpy as np
import pandas as pd
import tensorflow as tf

from tf_energy._checks import check_choice, check_integer, invalid
from tf_energy._runtime.compiler import NestedTensors
from tf_energy._runtime.distribution import Distribution
from tf_energy.adanet import replay
from tf_energy.adanet.proposal import BuiltEnsemble, BuiltSubnetwork, Proposal, SearchSpace
from tf_energy.adanet.subnetwork import MaterializedReport, Report, Subnetwork
from tf_energy.estimator import Arrays, Head, evaluation, graphs, inputs, metrics
from tf_energy.estimator.evaluation import MetricFunction, Outputs
from tf_energy.estimator.features import conform
from tf_energy.estimator.hooks import sign_of
from tf_energy.estimator.inputs import Examples, Features, Input
from tf_energy.estimator.streams import Stream

_MAX_FITTED_ROWS = 2**18
_MAX_EAGER_MEMBERS = 5
# With fewer distinct rows, leaving some out would leave out too much.
_FEWEST_ROWS_TO_SPLIT = 100


class HistoryRow(TypedDict):
    """One candidate or incumbent of one iteration."""

    iteration: int
    candidate: str
    members: list[str]
    is_incumbent: bool
    loss: float
    penalty: float
    adanet_loss: float
    score: float
    outcome: str


@dataclasses.dataclass(frozen=True)
class Evaluator:
    """Chooses winners on data of your choice, such as a validation set.

    Attributes:
        input_fn: Batches as for `evaluate`.
        metric_name: `"adanet_loss"` (the head's loss plus the penalty), or any metric.
        objective: `"minimize"` or `"maximize"`.
        steps: How many batches to read; by default all.

    >>> held_out = Arrays({"x": np.array([0.2, 0.9])}, [0, 1])
    >>> evaluator = Evaluator(held_out, metric_name="auc", objective="maximize")
    """

    class Objective(enum.StrEnum):
        """The values of `objective`."""

        MINIMIZE = "minimize"
        MAXIMIZE = "maximize"

    input_fn: Input
    metric_name: str = "adanet_loss"
    objective: str = "minimize"
    steps: int | None = None

    def __post_init__(self) -> None:
        sign_of(self.objective, "Evaluator")
        if self.steps is not None:
            check_integer("steps", "Evaluator", self.steps)

    def check_input(self, distribution: Distribution) -> None:
        """Refuses input that never ends, without reading from it."""
        data = inputs.open_input(self.input_fn, distribution)
        if self.steps is None and not isinstance(data, Arrays) and inputs.is_endless(data):
            raise inputs.endless_error("Evaluator", ", or give it `steps`")

    def check_metric(
        self, head: Head, tables: Iterable[Examples], distribution: Distribution
    ) -> None:
        """Refuses a metric that the head does not give, by scoring zero logits on `tables`."""
        if self.metric_name == "adanet_loss":
            return

        def zeros(features: Features) -> dict[str, Outputs]:
            rows, widths = Examples(features).rows, head.logits_dimension
            return {"": Outputs(tf.nest.map_structure(lambda n: np.zeros((rows, n)), widths), {})}

        known = with_adanet_loss(evaluation.evaluate(zeros, head, tables, distribution)[""])
        check_choice("metric_name", "Evaluator", self.metric_name, known)


@dataclasses.dataclass(frozen=True)
class ReportMaterializer:
    """The data on which reports' metrics are measured. Without one, the first training rows.

    Attributes:
        input_fn: Batches as for `evaluate`.
        steps: How many to read; by default all.

    >>> materializer = ReportMaterializer(Arrays({"x": np.array([0.2, 0.9])}, [0, 1]))
    """

    input_fn: Input
    steps: int | None = None


class Scorer:
    """Runs subnetworks and ensembles in inference mode, each shared member only once.

    Args:
        parts: What to run.
        space: Has the head and the symbolic features.
        traced: Whether to trace a graph, which pays off beyond a few blocks of rows.
    """

    def __init__(
        self,
        parts: Sequence[BuiltSubnetwork | BuiltEnsemble],
        space: SearchSpace,
        traced: bool = True,
    ) -> None:
        self._parts, self._head = parts, space.head
        outputs = [
            [part.subnetwork.logits, {}, []]
            if isinstance(part, BuiltSubnetwork)
            else [part.ensemble.logits, part.predictions, graphs.symbolic(part.penalty)]
            for part in parts
        ]
        self._network = graphs.Network(space.features, outputs, traced)

    def __call__(self, raw: Features) -> dict[str, Outputs]:
        """Returns each part's outputs for raw features."""
        results = {}
        for part, (logits, extras, symbolic) in zip(self._parts, self._network(raw), strict=True):
            penalty = symbolic[0] if symbolic else getattr(part, "penalty", 0.0)
            results[part.name] = Outputs(logits, extras, penalty)
        return results

    def metrics(
        self,
        tables: Iterable[Examples],
        distribution: Distribution,
        metric_fn: MetricFunction | None,
    ) -> dict[str, dict[str, Any]]:
        """Returns each part's metrics, with `penalty` and `adanet_loss`."""
        results = evaluation.evaluate(self, self._head, tables, distribution, metric_fn)
        return {name: with_adanet_loss(own) for name, own in results.items()}


def with_adanet_loss(results: Mapping[str, Any]) -> dict[str, Any]:
    """Adds the objective of the search to a head's metrics and a `penalty`."""
    return {**results, "adanet_loss": results["loss"] + results["penalty"]}


@dataclasses.dataclass(frozen=True)
class Selection:
    """The arguments of `adanet.Estimator` that decide who wins. `stream` is the training input."""

    head: Head
    distribution: Distribution
    evaluator: Evaluator | None
    metric_fn: MetricFunction | None
    force_grow: bool
    replay_config: replay.Config

    @property
    def metric_name(self) -> str:
        """The metric that chooses."""
        return self.evaluator.metric_name if self.evaluator else "adanet_loss"

    def check(self, stream: Stream) -> None:
        """Refuses a bad evaluator now, not after an iteration of training."""
        if self.evaluator:
            self.evaluator.check_input(self.distribution)
            if self.metric_fn is None:  # Its names are known only once it has run on a model.
                self.evaluator.check_metric(self.head, stream.sample_blocks(), self.distribution)

    def judge(
        self,
        proposal: Proposal,
        entries: Sequence[BuiltEnsemble],
        stream: Stream,
        step: int,
        scores: Mapping[str, float],
    ) -> list[HistoryRow]:
        """Returns an iteration's rows of the history, and writes its metrics as summaries.

        `scores`, by the name of an entry, replace those that are measured here.
        """
        field, space = _field(proposal, entries), proposal.space
        members = list({id(m): m for entry in field for m in entry.members}.values())
        holds_out = any(getattr(member.builder, "holds_out", False) for member in members)
        is_held = held_out_rows(space.features, stream) if holds_out else None

        def tables() -> Iterator[Examples]:
            for table in rows_of(self.evaluator, stream, self.distribution):
                kept = table.map(_as_array).take(is_held(table)) if is_held else table
                if kept.rows:
                    yield kept

        if solved := [entry for entry in entries if hasattr(entry.ensembler, "fit_ensemble")]:
            self._fit(solved, Scorer(members, space, traced=False), tables(), proposal)
        # Run eagerly, all the layers' outputs are held at once.
        scorer = Scorer(field, space, bool(self.evaluator) or len(members) > _MAX_EAGER_MEMBERS)
        metric_fn = self.metric_fn if self.evaluator else None
        results = scorer.metrics(tables(), self.distribution, metric_fn)
        for entry in entries:
            entry.summary.write(step, results[entry.name], prefix="selection/")
            entry.summary.close()
        return self._outcomes(proposal.number, field, results, scores)

    def _fit(
        self,
        entries: Sequence[BuiltEnsemble],
        members: Scorer,
        tables: Iterable[Examples],
        proposal: Proposal,
    ) -> None:
        """Has ensemblers solve for their weights, from the same rows on every worker."""
        blocks, rows, targets = [], 0, None
        for table in tables:
            logits = {name: outputs.logits for name, outputs in members(table.features).items()}
            blocks.append([logits, targets := self.head.targets(table)])
            if (rows := rows + table.rows) >= _MAX_FITTED_ROWS:
                break
        flat = [list(map(np.asarray, tf.nest.flatten(block))) for block in blocks]
        gathered = [block for own in self.distribution.gather(flat) for block in own]
        if targets is None:  # This worker's share is empty, so it lacks the structure.
            raise inputs.empty_error("the selection of a winner")
        joined = [np.concatenate(parts) for parts in zip(*gathered, strict=True)]
        logits, targets = tf.nest.pack_sequence_as(blocks[0], joined)
        for entry in entries:
            entry.ensembler.fit_ensemble(  # type: ignore[attr-defined]
                entry.ensemble,
                [logits[member.name] for member in entry.members],
                lambda mixed: tf.reduce_mean(self.head.row_losses(mixed, targets)),
                proposal.previous_ensemble,
            )

    def _outcomes(
        self,
        number: int,
        field: Sequence[BuiltEnsemble],
        results: Mapping[str, Mapping[str, Any]],
        scores: Mapping[str, float],
    ) -> list[HistoryRow]:
        """A row for each entry. At most one has won; ties go to the first, the incumbent."""
        metric, fixed_winner = self.metric_name, self.replay_config.get_best_ensemble_index(number)
        sign = sign_of(self.evaluator.objective, "Evaluator") if self.evaluator else 1
        rows: list[HistoryRow] = []
        for place, entry in enumerate(field):
            own = results[entry.name]
            measured = own[check_choice("metric_name", "Evaluator", metric, own)]
            is_incumbent = number > 0 and place == 0
            outcome = "excluded" if is_incumbent and self.force_grow else "lost"
            rows.append(
                {
                    "iteration": number,
                    "candidate": entry.name,
                    "members": [member.name for member in entry.members],
                    "is_incumbent": is_incumbent,
                    "loss": own["loss"],
                    "penalty": own["penalty"],
                    "adanet_loss": own["adanet_loss"],
                    "score": scores.get(entry.name, measured),
                    "outcome": outcome if math.isfinite(own["adanet_loss"]) else "diverged",
                }
            )
        eligible = [row for row in rows if row["outcome"] == "lost"]
        if all(row["is_incumbent"] for row in eligible):
            return rows
        if fixed_winner is not None:
            if not 0 <= fixed_winner < len(rows) or rows[fixed_winner]["outcome"] == "diverged":
                allowed = f"the place of a finite entry among the {len(rows)} of iteration {number}"
                raise invalid("best_ensemble_indices", "the replay config", allowed, fixed_winner)
            rows[fixed_winner]["outcome"] = "won"
        elif scored := [row for row in eligible if not math.isnan(row["score"])]:
            min(scored, key=lambda row: sign * row["score"])["outcome"] = "won"
        else:
            raise invalid(
                "metric_name", "Evaluator", "a metric that is not NaN on its data", metric
            )
        return rows


def winner_of(
    proposal: Proposal, entries: Sequence[BuiltEnsemble], rows: Sequence[HistoryRow]
) -> BuiltEnsemble:
    """Returns the entry that has won in the rows that `Selection.judge` gave."""
    return _field(proposal, entries)[[row["outcome"] for row in rows].index("won")]


def rows_of(
    source: Evaluator | ReportMaterializer | None, stream: Stream, distribution: Distribution
) -> Iterable[Examples]:
    """Returns the rows of an evaluator or a materializer, or else the first training rows."""
    if source is None:
        return stream.sample_blocks()
    return inputs.read_blocks(source.input_fn, type(source).__name__, source.steps, distribution)


def held_out_rows(
    features: inputs.Symbolic, stream: Stream
) -> Callable[[Examples], np.ndarray] | None:
    """Returns what marks a fifth of all rows by their features, wherever and however often seen."""

    def hashes(table: Examples) -> np.ndarray:
        return row_hashes(conform(table.features, features))

    distinct = np.unique(np.concatenate([hashes(table) for table in stream.sample]))
    return (
        (lambda table: hashes(table) % 5 == 0) if len(distinct) >= _FEWEST_ROWS_TO_SPLIT else None
    )


def row_hashes(columns: NestedTensors) -> np.ndarray:
    """Returns a number for each row of nested `(rows, ...)` arrays, equal for equal rows."""
    parts = [pd.DataFrame(np.reshape(part, (len(part), -1))) for part in tf.nest.flatten(columns)]
    return pd.util.hash_pandas_object(pd.concat(parts, axis=1), index=False).to_numpy()


def _as_array(column: tf.Tensor) -> np.ndarray:
    return column.numpy() if tf.is_tensor(column) else column


def _field(proposal: Proposal, entries: Sequence[BuiltEnsemble]) -> list[BuiltEnsemble]:
    return [proposal.incumbent, *entries] if proposal.incumbent else list(entries)


def materialize(
    member: BuiltSubnetwork,
    has_won: bool,
    head: Head,
    tables: Iterable[Examples],
    distribution: Distribution,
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


def _read(name: str, attribute: object) -> bool | int | float | str:
    value = np.asarray(attribute() if callable(attribute) else attribute)
    if value.size != 1 or not isinstance(item := value.item(), bool | int | float | str | bytes):
        raise invalid("attributes", "Report", f"scalars, but {name!r} is not", attribute)
    return item.decode() if isinstance(item, bytes) else item


def _measure(
    report: Report,
    subnetwork: Subnetwork,
    head: Head,
    tables: Iterable[Examples],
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
