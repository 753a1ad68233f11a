"""The AdaNet search as an estimator."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, cast

import keras
import numpy as np
import pandas as pd
import tensorflow as tf

from tf_energy import serving
from tf_energy._checks import check_format_version, check_integer, check_list, check_number, invalid
from tf_energy._runtime.compiler import release
from tf_energy._runtime.records import State
from tf_energy.adanet import replay, selection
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
from tf_energy.adanet.search import Bagging, SearchState, check_candidates, describe
from tf_energy.adanet.selection import (
    Evaluator,
    HistoryRow,
    ReportMaterializer,
    Scorer,
    Selection,
    materialize,
    winner_of,
)
from tf_energy.adanet.subnetwork import Generator, MaterializedReport, Subnetwork
from tf_energy.estimator import (
    EarlyStopping,
    Head,
    RunConfig,
    Summary,
    checkpoints,
    features,
    graphs,
)
from tf_energy.estimator.base import BaseEstimator, DivergedError, NotTrainedError, Training
from tf_energy.estimator.evaluation import MetricFunction, Outputs
from tf_energy.estimator.inputs import Features, Symbolic
from tf_energy.estimator.loop import MAIN_STREAM, Ending, Loop, Run
from tf_energy.estimator.streams import Stream
from tf_energy.serving import keras_models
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
        limits = {"max_iteration_steps": max_iteration_steps, "max_iterations": max_iterations}
        self._max_iteration_steps, self._max_iterations = (
            limit if limit is None else check_integer(name, owner, limit)
            for name, limit in limits.items()
        )
        self._generator = subnetwork_generator
        ensemblers = check_list("ensemblers", owner, ensemblers)
        self._ensemblers = ensemblers or [ComplexityRegularizedEnsembler()]
        check_names("ensemblers", owner, [getattr(e, "name", None) for e in self._ensemblers])
        strategies = check_list("ensemble_strategies", owner, ensemble_strategies)
        self._strategies = strategies or [GrowStrategy()]
        if check_number("adanet_loss_decay", owner, adanet_loss_decay or 0, 0, 1) == 1:
            raise invalid("adanet_loss_decay", owner, "below 1", adanet_loss_decay)
        self._loss_decay = None if evaluator else adanet_loss_decay
        self._materializer = report_materializer
        self._selection = Selection(
            head,
            self._distribution,
            evaluator,
            metric_fn,
            force_grow,
            replay_config or replay.Config(),
        )
        self._frozen_in_training_mode = replicate_ensemble_in_training
        self._summarized = {
            "ensemble": enable_ensemble_summaries,
            "subnetwork": enable_subnetwork_summaries,
        }
        exported = {"logits": export_subnetwork_logits, "last_layer": export_subnetwork_last_layer}
        self._exported = [field for field, is_wanted in exported.items() if is_wanted]
        self._blueprint: features.Blueprint | None = None
        self._search: SearchState | None = None
        self._current: tuple[Iteration, Loop] | None = None
        self._standings: list[HistoryRow] = []
        self._bagging = Bagging(self._distribution)
        self._served: tuple[BuiltEnsemble, keras.Model, Scorer] | None = None

    @property
    def history(self) -> pd.DataFrame:
        """A row for each entry of each iteration, with its loss, penalty, score and outcome.

        The outcome is `won`, `lost`, `diverged`, or `excluded` by `force_grow`. In an iteration
        that a step limit has cut short, the best entry so far is `leading`.
        """
        self._open()
        rows = self._search.rows if self._search else []
        standings = [
            row | {"outcome": "leading"} if row["outcome"] == "won" else row
            for row in self._standings
        ]
        return pd.DataFrame(rows + standings, columns=list(HistoryRow.__annotations__))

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
    def mixture_weights(self) -> list[Any]:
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
            iteration, loop = self._current or self._start_iteration(search)
            self._standings = []
            self._bar.set_postfix(iteration=search.iterations, refresh=False)
            budget = training.last_step and training.last_step - search.steps
            run = Run(
                streams={
                    MAIN_STREAM: training.stream,
                    **self._bagging.streams_of(iteration.members),
                },
                hooks=training.hooks,
                until=min(filter(None, [self._max_iteration_steps, budget]), default=None),
                input_start=training.first_step - search.steps if single_pass else 0,
                global_offset=search.steps,
                report=self._report,
                iteration=search.iterations,
            )
            ending = loop.run(run)
            rows = self._judge(iteration, training.stream)
            if ending == Ending.LIMIT and loop.step < (self._max_iteration_steps or math.inf):
                self._standings = rows
                return
            winner = winner_of(iteration.proposal, iteration.entries, rows)
            reports = self._reports(iteration, winner, training.stream)
            search.close(iteration.proposal, winner, loop.step, rows, reports)
            self._current = None
            before = iteration.proposal.incumbent
            if before and len(winner.members) // _GROWTH > len(before.members) // _GROWTH:
                release()
            if ending == Ending.SEARCH or not loop.step or self._is_done(training.last_step):
                return
            self._save()

    def _search_for(self, stream: Stream) -> SearchState:
        blueprint = features.describe_sample(stream.sample, self.head.weight_columns)
        if self._search is None or not self._steps_taken():
            return self._start_search(blueprint, {})
        names = [sorted(each.get("dict", ())) for each in (self._blueprint or {}, blueprint)]
        if names[0] != names[1]:
            raise invalid(
                "features", "train", f"those that the search began with, {names[0]}", names[1]
            )
        features.check_kinds(stream.sample[0].features, self._blueprint)
        return self._search

    def _start_search(self, blueprint: features.Blueprint, learned: State | None) -> SearchState:
        def summary(kind: str, name: str) -> Summary:
            return self._summary(kind, name) if self._summarized[kind] else Summary()

        space = SearchSpace(
            self.head,
            self._generator,
            self._ensemblers,
            self._strategies,
            self.config,
            self._seed,
            features.placeholders(blueprint),
            summary,
            Preprocessing(self.head, self._distribution, learned),
        )
        self._blueprint, self._search, self._current = blueprint, SearchState(space), None
        return self._search

    def _start_iteration(self, search: SearchState) -> tuple[Iteration, Loop]:
        with self._distribution.scope():
            iteration = Iteration(
                search.propose(),
                self._metric_fn,
                self._frozen_in_training_mode,
                frozen_in_step=self._distribution.replicas > 1,
                # A search of the first format has no moving average to resume.
                loss_decay=None if search.space.preprocessing.learned is None else self._loss_decay,
            )
        search.check_layers(iteration.parts)
        loop = Loop(iteration, self.config, self._distribution, self._max_iteration_steps)
        self._current = iteration, loop
        return self._current

    def _is_spent(self, stream: Stream, seen: int) -> bool:
        return any(self._distribution.gather(stream.peek(seen) is None))

    def _judge(self, iteration: Iteration, stream: Stream) -> list[HistoryRow]:
        """Returns the iteration's rows of the history. If all new entries diverged, drops it."""
        proposal = iteration.proposal
        assert self._search is not None
        scores = iteration.moving_losses()
        if scores:
            scores |= {
                r["candidate"]: r["score"] for r in self._search.rows if r["outcome"] == "won"
            }
        step = self._steps_taken()
        rows = self._selection.judge(proposal, iteration.entries, stream, step, scores)
        if not any(row["outcome"] == "won" for row in rows):
            self._current, self._unfinished, self._standings = None, None, rows
            self._save()
            kept = "The ensemble of the earlier iterations is kept." if proposal.incumbent else ""
            raise DivergedError(f"Every candidate of iteration {proposal.number} has", kept)
        return rows

    def _reports(
        self, iteration: Iteration, winner: BuiltEnsemble, stream: Stream
    ) -> list[MaterializedReport]:
        reports = []
        for member in iteration.members:
            rows = selection.rows_of(self._materializer, stream, self._distribution)
            has_won = member in winner.members
            reports.append(materialize(member, has_won, self.head, rows, self._distribution))
        return list(filter(None, reports))

    def _best(self) -> BuiltEnsemble:
        if self._current and self._standings:
            return winner_of(self._current[0].proposal, self._current[0].entries, self._standings)
        if self._search and self._search.incumbent:
            return self._search.incumbent
        if self._current and self._current[1].step:  # Interrupted in the first iteration.
            iteration, loop = self._current
            losses = [loop.recent[task.name] for task in iteration.tasks if task.competes]
            return iteration.entries[int(np.nanargmin(losses))]
        raise NotTrainedError

    def _serve(self) -> tuple[BuiltEnsemble, keras.Model, Scorer]:
        best = self._best()
        if self._served is None or self._served[0] is not best:
            assert self._search is not None
            space, logits = self._search.space, best.ensemble.logits
            model = features.functional(
                graphs.used_inputs(space.features, logits), logits, "adanet"
            )
            self._served = best, model, Scorer([best], space)
        return self._served

    def _model(self) -> keras.Model:
        return self._serve()[1]

    def _outputs(self, raw: Features) -> Outputs:
        best, _, scorer = self._serve()
        features.check_kinds(raw, self._blueprint)
        return scorer(raw)[best.name]

    def _complete(self, results: dict[str, Any]) -> dict[str, Any]:
        names = " | ".join(name for _, name in self.architecture)
        last = self.history["iteration"].max() if len(self.history) else 0
        described = {"iteration": int(last), "architecture/adanet/ensembles": f"| {names} |"}
        return selection.with_adanet_loss(results) | described

    def _logits_spec(self) -> tuple[serving.ServingSpec, object]:
        best = self._best()
        assert self._search is not None
        return _spec_of_ensemble(best, self._search.space.features, self._exported)

    def _steps_taken(self) -> int:
        closed = self._search.steps if self._search else 0
        return closed + (self._current[1].step if self._current else 0)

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
        current = None
        if self._current:
            iteration, loop = self._current
            current = {
                "candidates": list(iteration.proposal.plans),
                "layers": describe(iteration.parts),
                "loop": loop.get_state(),
            }
        return {
            "format_version": _FORMAT_VERSION,
            "blueprint": self._blueprint,
            "preprocessing": self._search.space.preprocessing.learned,
            "search": self._search.get_state(),
            "current": current,
            "standings": self._standings,
            "own_inputs": self._bagging.get_state(),
        }

    def _set_state(self, state: State) -> None:
        if "format_version" in state:  # The first version has none, and no preprocessing.
            check_format_version("the search", state["format_version"], _FORMAT_VERSION)
        search = self._start_search(state["blueprint"], state.get("preprocessing"))
        with self._distribution.scope():
            search.set_state(state["search"])
        if current := state["current"]:
            iteration, loop = self._start_iteration(search)
            check_candidates(iteration.proposal, current["candidates"])
            checkpoints.check_same("layers", current["layers"], describe(iteration.parts))
            loop.set_state(current["loop"])
        self._standings = state["standings"]
        self._bagging.set_state(state["own_inputs"])


def _spec_of_ensemble(
    entry: BuiltEnsemble, inputs: Symbolic, fields: Iterable[str]
) -> tuple[serving.ServingSpec, object]:
    """Returns the spec of an ensemble's logits and extra predictions, and their structure.

    Args:
        entry: The ensemble.
        inputs: The symbolic features.
        fields: `"logits"` or `"last_layer"`: each adds a signature with that of every member.
    """
    layout = entry.ensemble.logits, entry.predictions
    spec = _spec_of_tensors(inputs, tf.nest.flatten(layout))
    for field in fields:
        own = _spec_of_tensors(
            inputs, {m.name: getattr(m.subnetwork, field) for m in entry.members}
        )
        signature = serving.Signature(own.inputs, own.predict, cast(NamedArrays, own.example))
        spec = dataclasses.replace(
            spec,
            signatures={**spec.signatures, f"subnetwork_{field}": signature},
            variables=[*spec.variables, *own.variables],
            resources=[*spec.resources, *own.resources],
        )
    return spec, layout


def _spec_of_tensors(inputs: Symbolic, outputs: Symbolic) -> serving.ServingSpec:
    spec = keras_models.serving_spec(
        features.functional(graphs.used_inputs(inputs, outputs), outputs)
    )
    # A Keras model does not list the variables that were given straight to `keras.ops`.
    variables = [*spec.variables, *graphs.variables_of(graphs.walk(outputs)[0])]
    return dataclasses.replace(spec, variables=graphs.distinct(variables))
