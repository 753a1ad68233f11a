"""One iteration as a program for the loop: all its subnetworks and ensembles train at once."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import keras
import tensorflow as tf

from tf_energy._runtime.distribution import Distribution
from tf_energy.adanet.proposal import BuiltEnsemble, BuiltSubnetwork, Part, Proposal
from tf_energy.adanet.selection import Scorer
from tf_energy.estimator import Loss, graphs
from tf_energy.estimator.evaluation import MetricFunction
from tf_energy.estimator.inputs import Examples, Features, Symbolic, Variable
from tf_energy.estimator.loop import MAIN_STREAM, TrainingTask
from tf_energy.estimator.summaries import SummaryValue
from tf_energy.estimator.train_ops import Batch, Forward, TrainOp, TrainOpSpec, as_spec
from tf_energy.estimator.user_code import call_with_declared, seeded

Values = dict[int, tf.Tensor]


@dataclasses.dataclass
class _Unit:
    """A part of the graph with what trains it."""

    part: BuiltSubnetwork | BuiltEnsemble
    logits: Symbolic
    section: graphs.Section
    loss: Loss
    task: TrainingTask


class Iteration:
    """Trains every candidate of a proposal on the same batches.

    Look-ups and frozen members go into the loop's front, where they run once for many batches
    and add nothing to what XLA compiles.

    Args:
        proposal: What to build.
        metric_fn: The estimator's further metrics, for hooks that evaluate.
        frozen_in_training_mode: Whether frozen members keep their dropout.
        frozen_in_step: Whether they run inside the step, so that replicas share their cost.
        loss_decay: The decay of a moving average of each ensemble's loss, if one is wanted.
    """

    def __init__(
        self,
        proposal: Proposal,
        metric_fn: MetricFunction | None,
        frozen_in_training_mode: bool,
        frozen_in_step: bool,
        loss_decay: float | None = None,
    ) -> None:
        self.proposal, self._metric_fn = proposal, metric_fn
        self.head, self.counter = proposal.space.head, proposal.step
        self.entries = [proposal.entry(name) for name in proposal.plans]
        self.members = list(proposal.members.values())
        self.parts: Sequence[Part] = [*self.members, *self.entries]
        self.constants: Sequence[Variable] = graphs.variables_of(proposal.frozen)
        self._frozen_mode = frozen_in_training_mode
        self._decay, self._moving = loss_decay, None
        if loss_decay is not None:  # The last entry is the total weight of the batches so far.
            start, summed = tf.zeros(len(self.entries) + 1), tf.VariableAggregation.SUM
            self._moving = tf.Variable(start, trainable=False, aggregation=summed)
        self._scorers: dict[str | None, Scorer] = {}

        def is_ready(node: graphs.Node) -> bool:
            return node in proposal.frozen or graphs.is_lookup(node)

        new = frozenset().union(*(member.nodes for member in self.members))
        ensembles = [
            self._ensemble_unit(entry, lambda node: node in new or is_ready(node))
            for entry in self.entries
        ]
        wanted = [source for unit in ensembles for source in unit.section.sources]
        self._subnetworks = [self._subnetwork_unit(m, wanted, is_ready) for m in self.members]
        self._ensembles = ensembles
        self.tasks: Sequence[TrainingTask] = [
            unit.task for unit in (*self._subnetworks, *ensembles)
        ]
        if not any(task.leads for task in self.tasks):
            for unit in ensembles:
                unit.task.leads = True

        wanted += [source for unit in self._subnetworks for source in unit.section.sources]
        fed = [
            t for t in graphs.distinct(wanted) if (n := graphs.node_of(t)).is_input or is_ready(n)
        ]
        self._frozen = None
        if proposal.frozen and (frozen_in_step or frozen_in_training_mode):
            self._frozen = graphs.Section(fed, graphs.is_lookup)
            fed = list(self._frozen.sources)
        self._fed = fed
        self.front = graphs.Network(proposal.space.features, fed)

    def step(self, batches: Mapping[str, Batch], active: Collection[str]) -> list[tf.Tensor]:
        """Trains on one batch. Ensembles see the members' outputs from before their update."""
        given = {name: graphs.bind(self._fed, batch.inputs) for name, batch in batches.items()}
        if self._frozen is not None:
            for values in given.values():
                values |= self._frozen.compute(values, self._frozen_mode)
        shared, losses = dict(given[MAIN_STREAM]), []
        for unit in self._subnetworks:
            trains = unit.task.name in active and unit.task.spec.train_op is not None
            stream = unit.task.stream if trains else MAIN_STREAM
            result = self._run(unit, given[stream], batches[stream], trains)
            own = result.values
            shared |= own if stream == MAIN_STREAM else unit.section.compute(given[MAIN_STREAM])
            losses.append(result.loss)
        for unit in self._ensembles:
            trains = unit.task.name in active
            losses.append(self._run(unit, shared, batches[MAIN_STREAM], trains).loss)
        if self._moving is not None:
            share = 1 / tf.distribute.get_strategy().num_replicas_in_sync
            latest = [tf.cast(loss, tf.float32) for loss in losses[len(self._subnetworks) :]]
            self._moving.assign(self._moving * self._decay * share + tf.stack([*latest, share]))
        return losses

    def moving_losses(self) -> dict[str, float]:
        """Returns the moving average of each entry's loss, or nothing if none is kept."""
        *sums, weight = [0.0] if self._moving is None else self._moving.numpy().tolist()
        return {e.name: s / weight for e, s in zip(self.entries, sums, strict=False) if weight}

    def evaluate(
        self, tables: Iterable[Examples], distribution: Distribution, task: str | None
    ) -> dict[str, float]:
        """Returns the metrics of one subnetwork or ensemble, or of the best new ensemble."""
        if task not in self._scorers:
            units = (*self._subnetworks, *self._ensembles)
            parts = [unit.part for unit in units if unit.task.name == task] or self.entries
            self._scorers[task] = Scorer(parts, self.proposal.space)
        results = self._scorers[task].metrics(tables, distribution, self._metric_fn).values()
        return min(results, key=lambda own: (math.isnan(own["adanet_loss"]), own["adanet_loss"]))

    def resolve(self, values: list[SummaryValue], raw: Features) -> list[SummaryValue]:
        """Returns `values` with the symbolic tensors computed on some raw features."""
        if not graphs.symbolic(values):
            return values
        return graphs.Network(self.proposal.space.features, values, traced=False)(raw)

    def _run(self, unit: _Unit, values: Values, batch: Batch, trains: bool) -> Forward:
        def forward() -> Forward:
            own = unit.section.compute(values, training=trains)
            logits, penalties = graphs.fill(unit.logits, own), list(unit.section.losses)
            if isinstance(unit.part, BuiltEnsemble):
                penalties.append(graphs.fill(unit.part.penalty, own))
            row_losses = self.head.row_losses(logits, batch.targets)
            return Forward(batch.mean(row_losses, penalties), logits, own)

        return unit.loss.run_step(unit.task.spec.train_op if trains else None, forward, batch)

    def _subnetwork_unit(
        self,
        member: BuiltSubnetwork,
        wanted: Sequence[keras.KerasTensor],
        stop: Callable[[graphs.Node], bool],
    ) -> _Unit:
        subnetwork, loss = member.subnetwork, Loss()
        outputs = graphs.symbolic(subnetwork.logits)
        offered = [*wanted, *graphs.symbolic(subnetwork.shared)]
        outputs += [t for t in offered if (n := graphs.node_of(t)) in member.nodes and not stop(n)]
        method = member.builder.build_subnetwork_train_op
        spec = self._train_op(method, member, loss, subnetwork=subnetwork)
        has_own_input = getattr(member.builder, "train_input_fn", None) is not None
        task = TrainingTask(
            f"subnetwork/{member.name}",
            spec,
            member.variables,
            member.summary,
            leads=spec.train_op is not None or bool(spec.hooks or spec.chief_hooks),
            competes=False,
            stream=member.builder.name if has_own_input else MAIN_STREAM,
        )
        return _Unit(member, subnetwork.logits, graphs.Section(outputs, stop), loss, task)

    def _ensemble_unit(self, entry: BuiltEnsemble, stop: Callable[[graphs.Node], bool]) -> _Unit:
        logits, loss = entry.ensemble.logits, Loss()
        spec = self._train_op(entry.ensembler.build_train_op, entry, loss, ensemble=entry.ensemble)
        fallback = getattr(entry.members[-1].builder, "build_mixture_weights_train_op", None)
        if spec.train_op is None and fallback is not None:
            train_op = self._train_op(fallback, entry, loss, logits=logits).train_op
            spec = dataclasses.replace(spec, train_op=train_op)
        task = TrainingTask(
            f"ensemble/{entry.name}", spec, entry.variables, entry.summary, leads=False
        )
        section = graphs.Section(graphs.symbolic([logits, entry.penalty]), stop)
        return _Unit(entry, logits, section, loss, task)

    def _train_op(
        self, method: Callable[..., TrainOp | TrainOpSpec], part: Part, loss: Loss, **more: object
    ) -> TrainOpSpec:
        with seeded(self.proposal.space.seed, part.name, "train"), part.summary.as_default(0):
            returned = call_with_declared(
                method,
                loss=loss,
                var_list=part.trainable_variables,
                labels=loss.labels,
                iteration_step=self.counter,
                summary=part.summary,
                previous_ensemble=self.proposal.previous_ensemble,
                **more,
            )
        return as_spec(returned, loss, part.trainable_variables, repr(part.name))
