"""The AdaNet search as an estimator."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, cast

import keras
import numpy as np
import pandas as pd
import tensorflow as tf

from tf_energy import serving
from tf_energy._checks import check_format_version, check_limit, check_list, check_number, invalid
from tf_energy._runtime.compiler import release
from tf_energy._runtime.records import State
from tf_energy.adanet import replay
from tf_energy.adanet.ensemble import (
    ComplexityRegularizedEnsembler,
    Ensemble,
    Ensembler,
    GrowStrategy,
    Strategy,
)
from tf_energy.adanet.iteration import Iteration
from tf_energy.adanet.preprocessing import Preprocessing
from tf_energy.adanet.proposal import BuiltEnsemble, SearchSpace, check_names
from tf_energy.adanet.search import Bagging, SearchState
from tf_energy.adanet.selection import (
    Evaluator,
    HistoryRow,
    ReportMaterializer,
    Scorer,
    Selection,
    winner_of,
)
from tf_energy.adanet.subnetwork import Generator, MaterializedReport, Subnetwork
from tf_energy.estimator import (
    EarlyStopping,
    Head,
    RunConfig,
    Summary,
    features,
    graphs,
)
from tf_energy.estimator.base import BaseEstimator, DivergedError, NotTrainedError, Training
from tf_energy.estimator.evaluation import MetricFunction, Metrics, Outputs
from tf_energy.estimator.inputs import Examples, Features
from tf_energy.estimator.loop import MAIN_STREAM, Ending, Run
from tf_energy.estimator.streams import Stream
from tf_energy.serving.spec import NamedArrays

if TYPE_CHECKING:
    from matplotlib.figure import Figure


_FORMAT_VERSION = 2
# The programs of a smaller ensemble never run again. They are freed each time it has grown so much.
_GROWTH = 4


class Estimator(BaseEstimator):
    """Grows an ensemble: each iteration trains new subnetworks and keeps the best combination.

    An iteration ends after `max_iteration_steps`, after one pass over a finite input, or when
    hooks stop it. The search ends after `max_iterations` or at `train`'s step limit; with neither,
    when the input has been read once.

    Args:
        head: The task.
        subnetwork_generator: Proposes the subnetworks of each iteration.
        max_iteration_steps: The most steps in one iteration; `None` for no limit.
        ensemblers: By default a `ComplexityRegularizedEnsembler()`, which averages.
        ensemble_strategies: By default a `GrowStrategy()`.
        evaluator: The data and metric that choose winners. By default `adanet_loss` on the first
            16,384 or so training rows.
        report_materializer: The data on which subnetworks' reports are measured.
        metric_fn: Takes any of `features`, `labels` and `predictions`, and returns further
            metrics by name: Keras metrics updated on those rows, or values to average.
        force_grow: Whether a new ensemble must win even if the previous one scores better.
        replicate_ensemble_in_training: Whether frozen members keep their dropout in training.
        adanet_loss_decay: Without an `evaluator`, chooses winners by the moving average of
            `adanet_loss` over the training batches, with this decay. The incumbent keeps its own.
        model_dir: The folder for the checkpoint and summaries. `None` keeps nothing on disk.
        config: How to run.
        seed: Seeds the generator, the first weights and dropout.
        enable_ensemble_summaries: Whether to write summaries for each candidate.
        enable_subnetwork_summaries: Whether to write summaries for each subnetwork.
        max_iterations: The most iterations.
        export_subnetwork_logits: Whether exports have a `subnetwork_logits` signature.
        export_subnetwork_last_layer: Whether exports have a `subnetwork_last_layer` signature.
        replay_config: Fixes the winners of the first iterations.

    >>> from tf_energy import adanet, estimator
    >>> x = np.linspace(-1, 1, 64)
    >>> rows = estimator.Arrays({"x": x}, x**2)
    >>> space = adanet.simple_dnn.Generator(layer_size=16)
    >>> search = adanet.Estimator(estimator.RegressionHead(), space, 50, seed=0)
    >>> search.train(rows, steps=50).architecture
    [(0, '1_layer_dnn')]
    >>> list(search.history["outcome"])
    ['lost', 'won']
    """

    _sample_rows = 16_384

    def __init__(
        self,
        head: Head,
        subnetwork_generator: Generator,
        max_iteration_steps: int | None,
        ensemblers: Iterable[Ensembler] | None = None,
        ensemble_strategies: Iterable[Strategy] | None = None,
        evaluator: Evaluator | None = None,
        report_materializer: ReportMaterializer | None = None,
        metric_fn: MetricFunction | None = None,
        force_grow: bool = False,
        replicate_ensemble_in_training: bool = False,
        adanet_loss_decay: float | None = None,
        *,
        model_dir: str | os.PathLike[str] | None = None,
        config: RunConfig | None = None,
        seed: int | None = None,
        enable_ensemble_summaries: bool = True,
        enable_subnetwork_summaries: bool = True,
        max_iterations: int | None = None,
        export_subnetwork_logits: bool = False,
        export_subnetwork_last_layer: bool = False,
        replay_config: replay.Config | None = None,
    ) -> None:
        super().__init__(head, model_dir, config, seed, metric_fn)
        owner = type(self).__name__
        if not hasattr(subnetwork_generator, "generate_candidates"):
            allowed = "an `adanet.subnetwork.Generator`"
            raise invalid("subnetwork_generator", owner, allowed, subnetwork_generator)
        if not isinstance(evaluator, Evaluator | None):
            raise invalid("evaluator", owner, "an `adanet.Evaluator`", evaluator)
        if not isinstance(report_materializer, ReportMaterializer | None):
            allowed = "an `adanet.ReportMaterializer`"
            raise invalid("report_materializer", owner, allowed, report_materializer)
        if not isinstance(replay_config, replay.Config | None):
            raise invalid("replay_config", owner, "an `adanet.replay.Config`", replay_config)
        self._max_iteration_steps = check_limit("max_iteration_steps", owner, max_iteration_steps)
        self._max_iterations = check_limit("max_iterations", owner, max_iterations)
        ensemblers = check_list("ensemblers", owner, ensemblers)
        ensemblers = ensemblers or [ComplexityRegularizedEnsembler()]
        check_names("ensemblers", owner, [getattr(each, "name", None) for each in ensemblers])
        if check_number("adanet_loss_decay", owner, adanet_loss_decay or 0, 0, 1) == 1:
            raise invalid("adanet_loss_decay", owner, "below 1", adanet_loss_decay)
        shown = {"ensemble": enable_ensemble_summaries, "subnetwork": enable_subnetwork_summaries}
        # The rest of it depends on the data, or comes from a checkpoint.
        self._new_space = functools.partial(
            SearchSpace,
            head,
            subnetwork_generator,
            ensemblers,
            check_list("ensemble_strategies", owner, ensemble_strategies) or [GrowStrategy()],
            self.config,
            self._distribution,
            lambda kind, name: self._summary(kind, name) if shown[kind] else Summary(),
            metric_fn,
            self._max_iteration_steps,
            replicate_ensemble_in_training,
            None if evaluator else adanet_loss_decay,
        )
        self._selection = Selection(
            head,
            self._distribution,
            evaluator,
            report_materializer,
            metric_fn,
            force_grow,
            replay_config or replay.Config(),
        )
        exported = {"logits": export_subnetwork_logits, "last_layer": export_subnetwork_last_layer}
        self._exported = [field for field, is_wanted in exported.items() if is_wanted]
        self._search: SearchState | None = None
        self._current: Iteration | None = None
        self._open_rows: list[HistoryRow] = []  # Those of an iteration that was cut short.
        self._bagging = Bagging(self._distribution)
        self._served: tuple[BuiltEnsemble, keras.Model, Scorer] | None = None

    @property
    def history(self) -> pd.DataFrame:
        """A row for each ensemble of each iteration, with its loss, penalty, score and outcome.

        The outcome is `won`, `lost`, `diverged`, or `excluded` by `force_grow`. In an iteration
        that a step limit has cut short, the best one so far is `leading`.
        """
        self._open()
        rows = self._search.rows if self._search else []
        open_rows = [
            row | {"outcome": "leading"} if row["outcome"] == "won" else row
            for row in self._open_rows
        ]
        return pd.DataFrame(rows + open_rows, columns=list(HistoryRow.__annotations__))

    @property
    def ensemble(self) -> Ensemble:
        """The best ensemble."""
        self._open()
        return self._best().ensemble

    @property
    def subnetworks(self) -> list[Subnetwork]:
        """Its members, oldest first. Each has a `name`, an `iteration_number` and a `model`."""
        self._open()
        return [member.subnetwork for member in self._best().members]

    @property
    def architecture(self) -> list[tuple[int, str]]:
        """The iteration and the builder's name of each member."""
        return [(member.iteration_number, member.name) for member in self.subnetworks]

    @property
    def mixture_weights(self) -> list[np.ndarray]:
        """Each member's weight as an array, or a dict of arrays by head; empty if none has one."""
        weights = [each.weight for each in getattr(self.ensemble, "weighted_subnetworks", ())]
        return tf.nest.map_structure(lambda weight: np.asarray(weight.numpy()), weights)

    @property
    def reports(self) -> list[MaterializedReport]:
        """The reports of all subnetworks in closed iterations."""
        self._open()
        return list(self._search.reports) if self._search else []

    def plot(self) -> Figure:
        """Draws the history beside the members' mixture weights. Needs Matplotlib.

        Returns:
            The figure.
        """
        from tf_energy.adanet import plots

        metric = self._selection.metric_name
        return plots.plot_search(self.history, metric, self.architecture, self.mixture_weights)

    def _train(self, training: Training) -> None:
        search = self._search_for(training.stream)
        search.space.preprocessing.stream = training.stream
        single_pass = training.last_step is None and self._max_iterations is None
        self._selection.check(training.stream)
        while not self._is_done(training.last_step) or (self._current and training.is_resumed):
            seen = self._steps_taken() - training.first_step
            if single_pass and not self._current and self._is_spent(training.stream, seen):
                return
            iteration = self._current or self._start_iteration(search)
            proposal, loop, self._open_rows = iteration.proposal, iteration.loop, []
            self._bar.set_postfix(iteration=search.iterations, refresh=False)
            budget = training.last_step and training.last_step - search.steps
            own_streams = self._bagging.streams_of(proposal.members.values())
            run = Run(
                streams={MAIN_STREAM: training.stream, **own_streams},
                hooks=training.hooks,
                until=min(filter(None, [self._max_iteration_steps, budget]), default=None),
                input_start=training.first_step - search.steps if single_pass else 0,
                global_offset=search.steps,
                report=self._report,
                iteration=search.iterations,
            )
            ending = loop.run(run)
            rows = self._compare(search, iteration, training.stream)
            if ending == Ending.LIMIT and loop.step < (self._max_iteration_steps or math.inf):
                self._open_rows = rows
                return
            winner = winner_of(proposal, rows)
            reports = self._selection.reports(proposal, winner, training.stream)
            search.close(proposal, winner, loop.step, rows, reports)
            self._current, before = None, proposal.incumbent
            if before and len(winner.members) // _GROWTH > len(before.members) // _GROWTH:
                release()
            if ending == Ending.SEARCH or not loop.step or self._is_done(training.last_step):
                return
            self._save()

    def _search_for(self, stream: Stream) -> SearchState:
        schema = features.schema_of(stream.sample, self.head.weight_columns)
        if self._search is None or not self._steps_taken():
            return self._start_search(schema, {})
        names = [sorted(each.get("dict", ())) for each in (self._schema or {}, schema)]
        if names[0] != names[1]:
            allowed = f"those that the search began with, {names[0]}"
            raise invalid("features", "train", allowed, names[1])
        features.check_kinds(stream.sample[0].features, self._schema)
        return self._search

    def _start_search(self, schema: features.Schema, learned: State | None) -> SearchState:
        preprocessing = Preprocessing(self.head, self._distribution, learned)
        space = self._new_space(self._seed, features.placeholders(schema), preprocessing)
        self._schema, self._search, self._current = schema, SearchState(space), None
        return self._search

    def _start_iteration(self, search: SearchState) -> Iteration:
        with self._distribution.scope():
            iteration = Iteration(search.propose())
        search.check_layers(iteration.proposal)
        self._current = iteration
        return iteration

    def _is_spent(self, stream: Stream, seen: int) -> bool:
        return any(self._distribution.gather(stream.peek(seen) is None))

    def _compare(
        self, search: SearchState, iteration: Iteration, stream: Stream
    ) -> list[HistoryRow]:
        """Returns the iteration's rows of the history. If all candidates diverged, drops it."""
        proposal = iteration.proposal
        if scores := iteration.moving_losses():
            scores |= {r["candidate"]: r["score"] for r in search.rows if r["outcome"] == "won"}
        rows = self._selection.compare(proposal, stream, self._steps_taken(), scores)
        if not any(row["outcome"] == "won" for row in rows):
            self._current, self._unfinished, self._open_rows = None, None, rows
            self._save()
            kept = "The ensemble of the earlier iterations is kept." if proposal.incumbent else ""
            raise DivergedError(f"Every candidate of iteration {proposal.number} has", kept)
        return rows

    def _best(self) -> BuiltEnsemble:
        current = self._current
        if current and self._open_rows:
            return winner_of(current.proposal, self._open_rows)
        if self._search and self._search.incumbent:
            return self._search.incumbent
        if current and current.loop.step:  # Interrupted in the first iteration.
            losses = [current.loop.recent[task.name] for task in current.tasks if task.competes]
            return current.proposal.candidates[int(np.nanargmin(losses))]
        raise NotTrainedError

    def _serve(self) -> tuple[BuiltEnsemble, keras.Model, Scorer]:
        best = self._best()
        if self._served is None or self._served[0] is not best:
            assert self._search is not None
            model = graphs.model_of(self._search.space.features, best.logits, "adanet")
            self._served = best, model, Scorer([best], self._search.space)
        return self._served

    def _model(self) -> keras.Model:
        return self._serve()[1]

    def _outputs(self, raw: Features) -> Outputs:
        best, _, scorer = self._serve()
        return scorer(raw)[best.name]

    def _evaluate(self, tables: Iterable[Examples]) -> Metrics:
        best, _, scorer = self._serve()
        results = scorer.metrics(tables, self._distribution, self._metric_fn)[best.name]
        names = " | ".join(name for _, name in self.architecture)
        last = int(max(self.history["iteration"], default=0))
        described: State = {"iteration": last, "architecture/adanet/ensembles": f"| {names} |"}
        return results | described

    def _logits_spec(self) -> tuple[serving.ServingSpec, object]:
        best = self._best()
        inputs, layout = best.members[0].subnetwork.features, (best.logits, best.predictions)
        spec = graphs.serving_spec(inputs, tf.nest.flatten(layout))
        for field in self._exported:
            tensors = {member.name: getattr(member.subnetwork, field) for member in best.members}
            own = graphs.serving_spec(inputs, tensors)
            signature = serving.Signature(own.inputs, own.predict, cast(NamedArrays, own.example))
            spec = dataclasses.replace(
                spec,
                signatures={**spec.signatures, f"subnetwork_{field}": signature},
                variables=[*spec.variables, *own.variables],
                resources=[*spec.resources, *own.resources],
            )
        return spec, layout

    def _steps_taken(self) -> int:
        closed = self._search.steps if self._search else 0
        return closed + (self._current.loop.step if self._current else 0)

    def _is_done(self, last_step: int | None) -> bool:
        closed = self._search.iterations if self._search else 0
        return closed >= (self._max_iterations or math.inf) or super()._is_done(last_step)

    def _ends_by_itself(self, training: Training) -> bool:
        may_end_search = any(not isinstance(hook, EarlyStopping) for hook in training.hooks)
        return self._max_iterations is not None or may_end_search

    def _expected_steps(self, training: Training) -> int | None:
        limits = [training.last_step]
        if self._max_iterations and self._max_iteration_steps:
            limits.append(self._max_iterations * self._max_iteration_steps)
        last = min(filter(None, limits), default=None)
        return last and last - training.first_step

    def _describe(self) -> State:
        return {"kind": "adanet"}

    def _get_state(self) -> State:
        assert self._search is not None
        return {
            "format_version": _FORMAT_VERSION,
            "blueprint": self._schema,
            "preprocessing": self._search.space.preprocessing.learned,
            "search": self._search.get_state(),
            "current": self._current and self._current.get_state(),
            "standings": self._open_rows,
            "own_inputs": self._bagging.get_state(),
        }

    def _set_state(self, state: State) -> None:
        if "format_version" in state:  # The first version has none, and no preprocessing.
            check_format_version("the search", state["format_version"], _FORMAT_VERSION)
        search = self._start_search(state["blueprint"], state.get("preprocessing"))
        with self._distribution.scope():
            search.set_state(state["search"])
        if state["current"]:
            self._start_iteration(search).set_state(state["current"])
        self._open_rows = state["standings"]
        self._bagging.set_state(state["own_inputs"])
