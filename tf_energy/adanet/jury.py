"""Scoring an iteration's entries on data, and measuring its subnetworks' reports."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tf_energy._runtime.distribution import Distribution
from tf_energy.adanet import replay, selection
from tf_energy.adanet.iteration import Iteration
from tf_energy.adanet.materializing import ReportMaterializer, materialize
from tf_energy.adanet.proposal import Entry
from tf_energy.adanet.selection import Evaluator, Scorer
from tf_energy.adanet.subnetwork import MaterializedReport
from tf_energy.estimator import Head, inputs
from tf_energy.estimator.evaluation import MetricFunction
from tf_energy.estimator.streams import Stream


@dataclasses.dataclass(frozen=True)
class Jury:
    """The arguments of `adanet.Estimator` that decide who wins. `stream` is the training input."""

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
        if self.evaluator:
            self.evaluator.check_input(self.distribution)
            if self.metric_fn is None:  # Its names are known only once it has run on a model.
                self.evaluator.check_metric(self.head, stream.sample_blocks(), self.distribution)

    def judge(self, iteration: Iteration, stream: Stream, step: int) -> list[dict[str, Any]]:
        """Returns the iteration's rows of the history, and writes its metrics as summaries."""
        proposal, field = iteration.proposal, _field(iteration)
        scorer = Scorer(field, proposal.space, traced=self.evaluator is not None)
        tables = self._tables(self.evaluator, "Evaluator", stream)
        metric_fn = self.metric_fn if self.evaluator else None
        results = scorer.metrics(tables, self.distribution, metric_fn)
        for entry in iteration.entries:
            entry.summary.write(step, results[entry.name], prefix="selection/")
            entry.summary.close()
        fixed = self.replay_config.get_best_ensemble_index(proposal.number)
        return selection.judge(
            proposal.number, field, results, self.evaluator, self.force_grow, fixed
        )

    def reports(
        self, iteration: Iteration, winner: Entry, stream: Stream
    ) -> list[MaterializedReport]:
        """Returns the reports of those of the iteration's subnetworks that make one."""
        reports = (
            materialize(
                member,
                member in winner.members,
                self.head,
                self._tables(self.materializer, "ReportMaterializer", stream),
                self.distribution,
            )
            for member in iteration.members
        )
        return list(filter(None, reports))

    def _tables(self, source: Any, owner: str, stream: Stream) -> Iterable[inputs.Table]:
        """The rows of an Evaluator or a ReportMaterializer, or else the first training rows."""
        if source is not None:
            return inputs.read_blocks(source.input_fn, owner, source.steps, self.distribution)
        return stream.sample_blocks()


def winner_of(iteration: Iteration, rows: Sequence[Mapping[str, Any]]) -> Entry:
    """Returns the entry that has won in the rows that `Jury.judge` gave."""
    return _field(iteration)[[row["outcome"] for row in rows].index("won")]


def _field(iteration: Iteration) -> list[Entry]:
    incumbent = iteration.proposal.incumbent
    return [incumbent, *iteration.entries] if incumbent else iteration.entries
