"""The end of an iteration: all ensembles are scored on the same rows, and reports are measured."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypedDict

import keras
import numpy as np
import pandas as pd
import tensorflow as tf

from tf_energy._checks import check_choice, check_limit, invalid
from tf_energy._runtime.compiler import NestedTensors
from tf_energy._runtime.distribution import Distribution
from tf_energy.adanet import replay
from tf_energy.adanet.proposal import BuiltEnsemble, BuiltSubnetwork, Part, Proposal, SearchSpace
from tf_energy.adanet.subnetwork import MaterializedReport, Report, Subnetwork
from tf_energy.estimator import Head, evaluation, graphs, inputs, metrics
from tf_energy.estimator.evaluation import MetricFunction, Metrics, Outputs
from tf_energy.estimator.features import conform
from tf_energy.estimator.hooks import sign_of
from tf_energy.estimator.inputs import Examples, Features, Input, Symbolic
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

    >>> from tf_energy.estimator import Arrays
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
        check_limit("steps", "Evaluator", self.steps)


@dataclasses.dataclass(frozen=True)
class ReportMaterializer:
    """The data on which reports' metrics are measured. Without one, the first training rows.

    Attributes:
        input_fn: Batches as for `evaluate`.
        steps: How many to read; by default all.

    >>> from tf_energy.estimator import Arrays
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

    def __init__(self, parts: Sequence[Part], space: SearchSpace, traced: bool = True) -> None:
        self._parts, self._head = parts, space.head
        outputs: list[tuple[Symbolic, dict[str, keras.KerasTensor], list[keras.KerasTensor]]] = [
            (part.logits, part.predictions, graphs.symbolic(part.penalty))
            if isinstance(part, BuiltEnsemble)
            else (part.logits, {}, [])
            for part in parts
        ]
        self._run = graphs.Inference(space.features, outputs, traced)

    def __call__(self, raw: Features) -> dict[str, Outputs]:
        """Returns each part's outputs for raw features."""
        results = {}
        for part, (logits, extras, symbolic) in zip(self._parts, self._run(raw), strict=True):
            penalty = symbolic[0] if symbolic else getattr(part, "penalty", 0.0)
            results[part.name] = Outputs(logits, extras, penalty)
        return results

    def metrics(
        self,
        tables: Iterable[Examples],
        distribution: Distribution,
        metric_fn: MetricFunction | None,
    ) -> dict[str, Metrics]:
        """Returns each part's metrics, with `penalty` and `adanet_loss`."""
        results = evaluation.evaluate(self, self._head, tables, distribution, metric_fn)
        return {name: with_adanet_loss(own) for name, own in results.items()}


def with_adanet_loss(results: Metrics) -> Metrics:
    """Adds the objective of the search to a head's metrics and a `penalty`."""
    return {**results, "adanet_loss": results["loss"] + results["penalty"]}


@dataclasses.dataclass(frozen=True)
class Selection:
    """The arguments of `adanet.Estimator` that end an iteration. `stream` is the training input."""

    head: Head
    distribution: Distribution
    evaluator: Evaluator | None
    materializer: ReportMaterializer | None
    metric_fn: MetricFunction | None
    force_grow: bool
    replay_config: replay.Config

    @property
    def metric_name(self) -> str:
        """The metric that chooses."""
        return self.evaluator.metric_name if self.evaluator else "adanet_loss"

    def check(self, stream: Stream) -> None:
        """Refuses a bad evaluator now, not after an iteration of training."""
        if self.evaluator is None:
            return
        data = inputs.open_input(self.evaluator.input_fn, self.distribution)
        if self.evaluator.steps is None and inputs.is_endless(data):
            raise inputs.endless_error("Evaluator", ", or give it `steps`")

        def zeros(features: Features) -> dict[str, Outputs]:
            rows, widths = Examples(features).rows, self.head.logits_dimension
            return {"": Outputs(tf.nest.map_structure(lambda n: np.zeros((rows, n)), widths), {})}

        # The names of `metric_fn`'s metrics are known only once it has run on a model.
        if self.metric_name != "adanet_loss" and self.metric_fn is None:
            known = evaluation.evaluate(zeros, self.head, stream.sample_blocks(), self.distribution)
            check_choice("metric_name", "Evaluator", self.metric_name, with_adanet_loss(known[""]))

    def compare(
        self, proposal: Proposal, stream: Stream, step: int, scores: Mapping[str, float]
    ) -> list[HistoryRow]:
        """Returns an iteration's rows of the history, and writes its metrics as summaries.

        `scores`, by the name of an ensemble, replace those that are measured here.
        """
        ensembles, space = proposal.ensembles, proposal.space
        members = graphs.distinct(member for each in ensembles for member in each.members)
        holds_out = any(getattr(member.builder, "holds_out", False) for member in members)
        is_held = held_out_rows(space.features, stream) if holds_out else None

        def tables() -> Iterator[Examples]:
            for table in self._rows(self.evaluator, stream):
                kept = table.take(is_held(table)) if is_held else table
                if kept.rows:
                    yield kept

        self._fit_ensembles(proposal, members, tables())
        # Run eagerly, all the layers' outputs are held at once.
        scorer = Scorer(ensembles, space, bool(self.evaluator) or len(members) > _MAX_EAGER_MEMBERS)
        metric_fn = self.metric_fn if self.evaluator else None
        results = scorer.metrics(tables(), self.distribution, metric_fn)
        for candidate in proposal.candidates:
            candidate.summary.write(step, results[candidate.name], prefix="selection/")
            candidate.summary.close()
        return self._outcomes(proposal, results, scores)

    def reports(
        self, proposal: Proposal, winner: BuiltEnsemble, stream: Stream
    ) -> Iterator[MaterializedReport]:
        """Yields the reports of those of an iteration's builders that make one."""
        for member in proposal.members.values():
            report = getattr(member.builder, "build_subnetwork_report", lambda: None)()
            if report is not None:
                yield MaterializedReport(
                    proposal.number,
                    member.subnetwork.name,
                    dict(report.hparams),
                    {name: _read(name, each) for name, each in report.attributes.items()},
                    self._measure(report, member.subnetwork, stream) if report.metrics else {},
                    member in winner.members,
                )

    def _rows(
        self, source: Evaluator | ReportMaterializer | None, stream: Stream
    ) -> Iterable[Examples]:
        """The rows of an evaluator or a materializer, or else the first training rows."""
        if source is None:
            return stream.sample_blocks()
        owner = type(source).__name__
        return inputs.read_blocks(source.input_fn, owner, source.steps, self.distribution)

    def _fit_ensembles(
        self, proposal: Proposal, members: Sequence[BuiltSubnetwork], tables: Iterable[Examples]
    ) -> None:
        """Has ensemblers that can solve for their weights do so, on the same rows everywhere."""
        solved = [each for each in proposal.candidates if hasattr(each.ensembler, "fit_ensemble")]
        if not solved:
            return
        scorer, blocks, rows = Scorer(members, proposal.space, traced=False), [], 0
        for table in tables:
            logits = {name: outputs.logits for name, outputs in scorer(table.features).items()}
            blocks.append((logits, self.head.targets(table)))
            if (rows := rows + table.rows) >= _MAX_FITTED_ROWS:
                break
        flat = [list(map(np.asarray, tf.nest.flatten(block))) for block in blocks]
        gathered = [block for own in self.distribution.gather(flat) for block in own]
        if not blocks:  # This worker's share is empty, so it lacks the structure.
            raise inputs.empty_error("the selection of a winner")
        logits, targets = tf.nest.pack_sequence_as(blocks[0], inputs.join_rows(gathered))
        for candidate in solved:
            candidate.ensembler.fit_ensemble(  # type: ignore[attr-defined]
                candidate.ensemble,
                [logits[member.name] for member in candidate.members],
                lambda mixed: tf.reduce_mean(self.head.row_losses(mixed, targets)),
                proposal.previous_ensemble,
            )

    def _measure(self, report: Report, subnetwork: Subnetwork, stream: Stream) -> Metrics:
        wanted = subnetwork.logits, dict(report.metrics)
        compute = graphs.Inference(subnetwork.features, wanted, traced=False)
        averages = evaluation.Averages()
        totals: metrics.Totals = {}
        for table in self._rows(self.materializer, stream):
            logits, values = compute(table.features)
            labels = self.head.labels_of(self.head.targets(table))
            for name, metric in report.metrics.items():
                if isinstance(metric, keras.Metric):
                    metric.update_state(labels, logits)
                elif callable(metric):
                    values[name] = metric(labels, logits)
            metrics.add(totals, averages.totals(values, table.rows))
        return averages.results(evaluation.sum_over_workers(totals, self.distribution))

    def _outcomes(
        self, proposal: Proposal, results: Mapping[str, Metrics], scores: Mapping[str, float]
    ) -> list[HistoryRow]:
        """A row for each ensemble. At most one has won; ties go to the first, the incumbent."""
        number, metric = proposal.number, self.metric_name
        fixed_winner = self.replay_config.get_best_ensemble_index(number)
        sign = sign_of(self.evaluator.objective, "Evaluator") if self.evaluator else 1
        rows: list[HistoryRow] = []
        for ensemble in proposal.ensembles:
            own = results[ensemble.name]
            measured = own[check_choice("metric_name", "Evaluator", metric, own)]
            is_incumbent = ensemble is proposal.incumbent
            outcome = "excluded" if is_incumbent and self.force_grow else "lost"
            row = HistoryRow(
                iteration=number,
                candidate=ensemble.name,
                members=[member.name for member in ensemble.members],
                is_incumbent=is_incumbent,
                loss=own["loss"],
                penalty=own["penalty"],
                adanet_loss=own["adanet_loss"],
                score=scores.get(ensemble.name, measured),
                outcome=outcome if math.isfinite(own["adanet_loss"]) else "diverged",
            )
            rows.append(row)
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
            allowed = "a metric that is not NaN on its data"
            raise invalid("metric_name", "Evaluator", allowed, metric)
        return rows


def winner_of(proposal: Proposal, rows: Sequence[HistoryRow]) -> BuiltEnsemble:
    """Returns the ensemble that has won in the rows that `Selection.compare` gave."""
    return proposal.ensembles[[row["outcome"] for row in rows].index("won")]


def held_out_rows(features: Symbolic, stream: Stream) -> Callable[[Examples], np.ndarray] | None:
    """Returns what marks a fifth of all rows by their features, wherever and however often seen."""

    def hashes(table: Examples) -> np.ndarray:
        return row_hashes(conform(table.features, features))

    distinct = np.unique(np.concatenate([hashes(table) for table in stream.sample]))
    if len(distinct) < _FEWEST_ROWS_TO_SPLIT:
        return None
    return lambda table: hashes(table) % 5 == 0


def row_hashes(columns: NestedTensors) -> np.ndarray:
    """Returns a number for each row of nested `(rows, ...)` arrays, equal for equal rows."""
    parts = [pd.DataFrame(np.reshape(part, (len(part), -1))) for part in tf.nest.flatten(columns)]
    return pd.util.hash_pandas_object(pd.concat(parts, axis=1), index=False).to_numpy()


def _read(name: str, attribute: object) -> bool | int | float | str:
    value = np.asarray(attribute() if callable(attribute) else attribute)
    if value.size != 1 or not isinstance(item := value.item(), bool | int | float | str | bytes):
        raise invalid("attributes", "Report", f"scalars, but {name!r} is not", attribute)
    return item.decode() if isinstance(item, bytes) else item
