"""One iteration as a program for the loop: all its subnetworks and ensembles train at once."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import keras
import tensorflow as tf

from tf_energy._runtime.distribution import Distribution
from tf_energy._runtime.records import State
from tf_energy.adanet.proposal import BuiltEnsemble, BuiltSubnetwork, Part, Proposal, describe
from tf_energy.adanet.selection import Scorer
from tf_energy.estimator import Loss, checkpoints, graphs
from tf_energy.estimator.evaluation import Metrics
from tf_energy.estimator.inputs import Examples, Variable
from tf_energy.estimator.loop import MAIN_STREAM, Loop, TrainingTask
from tf_energy.estimator.train_ops import Batch, Forward, TrainOp, TrainOpSpec, as_spec
from tf_energy.estimator.user_code import call_with_declared, seeded

Values = dict[int, tf.Tensor]


@dataclasses.dataclass
class _Unit:
    """A part of the graph with what trains it."""

    part: Part
    section: graphs.Section
    loss: Loss
    task: TrainingTask


class Iteration:
    """Trains every candidate of a proposal on the same batches.

    Look-ups and frozen members are the loop's preprocessing: they run once for many batches
    and add nothing to what XLA compiles.

    Attributes:
        loop: What trains it.
    """

    def __init__(self, proposal: Proposal) -> None:
        self.proposal, space = proposal, proposal.space
        self.head, self.features, self.counter = space.head, space.features, proposal.step
        candidates, members = proposal.candidates, proposal.members.values()
        self.constants: Sequence[Variable] = graphs.variables_of(proposal.frozen)
        self._moving = None  # Its last number is the total weight of the batches so far.
        # A search of the first format has no moving average to resume.
        if space.loss_decay is not None and space.preprocessing.learned is not None:
            start, summed = tf.zeros(len(candidates) + 1), tf.VariableAggregation.SUM
            self._moving = tf.Variable(start, trainable=False, aggregation=summed)
        self._scorers: dict[str | None, Scorer] = {}

        def is_ready(node: graphs.Node) -> bool:
            return node in proposal.frozen or graphs.is_lookup(node)

        new = frozenset().union(*(member.nodes for member in members))
        self._ensembles = ensembles = [
            self._ensemble_unit(candidate, lambda node: node in new or is_ready(node))
            for candidate in candidates
        ]
        wanted = [source for unit in ensembles for source in unit.section.sources]
        self._subnetworks = [self._subnetwork_unit(m, wanted, is_ready) for m in members]
        self._units = [*self._subnetworks, *ensembles]
        self.tasks: Sequence[TrainingTask] = [unit.task for unit in self._units]
        if not any(task.leads for task in self.tasks):
            for unit in ensembles:
                unit.task.leads = True

        wanted += [source for unit in self._subnetworks for source in unit.section.sources]
        fed = [
            t for t in graphs.distinct(wanted) if (n := graphs.node_of(t)).is_input or is_ready(n)
        ]
        self._frozen = None
        # Inside the step, replicas share the cost of frozen members.
        if proposal.frozen and (space.distribution.replicas > 1 or space.frozen_in_training_mode):
            self._frozen = graphs.Section(fed, graphs.is_lookup)
            fed = list(self._frozen.sources)
        self._fed = fed
        self.preprocess = graphs.Inference(self.features, fed)
        self.loop = Loop(self, space.config, space.distribution, space.max_iteration_steps or 0)

    def step(self, batches: Mapping[str, Batch], active: Collection[str]) -> list[tf.Tensor]:
        """Trains on one batch. Ensembles see the members' outputs from before their update."""
        space = self.proposal.space
        given = {name: graphs.bind(self._fed, batch.inputs) for name, batch in batches.items()}
        if self._frozen is not None:
            for values in given.values():
                values |= self._frozen.compute(values, space.frozen_in_training_mode)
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
            self._moving.assign(
                self._moving * space.loss_decay * share + tf.stack([*latest, share])
            )
        return losses

    def get_state(self) -> State:
        """Returns its part of a checkpoint."""
        return {
            "candidates": list(self.proposal.plans),
            "layers": describe(self.proposal.parts),
            "loop": self.loop.get_state(),
        }

    def set_state(self, state: State) -> None:
        """Continues from `get_state`, or raises `DifferentModelError`."""
        self.proposal.check_candidates(state["candidates"])
        checkpoints.check_same("layers", state["layers"], describe(self.proposal.parts))
        self.loop.set_state(state["loop"])

    def moving_losses(self) -> dict[str, float]:
        """Returns the moving average of each candidate's loss, or nothing if none is kept."""
        *sums, weight = [0.0] if self._moving is None else self._moving.numpy().tolist()
        pairs = zip(self.proposal.plans, sums, strict=False)
        return {name: total / weight for name, total in pairs if weight}

    def evaluate(
        self, tables: Iterable[Examples], distribution: Distribution, task: str | None
    ) -> Metrics:
        """Returns the metrics of one subnetwork or ensemble, or of the best new ensemble."""
        space = self.proposal.space
        if task not in self._scorers:
            parts = [unit.part for unit in self._units if unit.task.name == task]
            self._scorers[task] = Scorer(parts or self.proposal.candidates, space)
        results = self._scorers[task].metrics(tables, distribution, space.metric_fn).values()
        return min(results, key=lambda own: (math.isnan(own["adanet_loss"]), own["adanet_loss"]))

    def _run(self, unit: _Unit, values: Values, batch: Batch, trains: bool) -> Forward:
        def forward() -> Forward:
            own = unit.section.compute(values, training=trains)
            logits, penalties = graphs.fill(unit.part.logits, own), list(unit.section.losses)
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
        return _Unit(member, graphs.Section(outputs, stop), loss, task)

    def _ensemble_unit(self, built: BuiltEnsemble, stop: Callable[[graphs.Node], bool]) -> _Unit:
        logits, loss = built.logits, Loss()
        spec = self._train_op(built.ensembler.build_train_op, built, loss, ensemble=built.ensemble)
        fallback = getattr(built.members[-1].builder, "build_mixture_weights_train_op", None)
        if spec.train_op is None and fallback is not None:
            train_op = self._train_op(fallback, built, loss, logits=logits).train_op
            spec = dataclasses.replace(spec, train_op=train_op)
        task = TrainingTask(
            f"ensemble/{built.name}", spec, built.variables, built.summary, leads=False
        )
        section = graphs.Section(graphs.symbolic([logits, built.penalty]), stop)
        return _Unit(built, section, loss, task)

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
