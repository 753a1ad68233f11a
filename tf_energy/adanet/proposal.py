"""One iteration's search space, and building its subnetworks and ensembles as one Keras graph."""

from __future__ import annotations

import copy
import dataclasses
import functools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import keras
import tensorflow as tf

from tf_energy._checks import invalid
from tf_energy._runtime import internals
from tf_energy._runtime.distribution import Distribution
from tf_energy._runtime.records import State
from tf_energy.adanet.ensemble import Candidate, Ensemble, Ensembler, Strategy
from tf_energy.adanet.preprocessing import Preprocessing
from tf_energy.adanet.subnetwork import (
    Builder,
    Generator,
    MaterializedReport,
    Subnetwork,
    as_rows,
    penalty_of,
)
from tf_energy.estimator import Head, RunConfig, Summary, checkpoints, graphs
from tf_energy.estimator.evaluation import MetricFunction
from tf_energy.estimator.features import layer_name
from tf_energy.estimator.inputs import Symbolic
from tf_energy.estimator.user_code import call_with_declared, seeded

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class SearchSpace:
    """What stays the same from one iteration to the next: mostly the estimator's arguments.

    Attributes:
        summary: Maps `"subnetwork"` or `"ensemble"` and a name to its summary.
        frozen_in_training_mode: Whether frozen members keep their dropout.
        loss_decay: The decay of a moving average of each candidate's loss, if one is wanted.
        features: The symbolic features.
    """

    head: Head
    generator: Generator
    ensemblers: Sequence[Ensembler]
    strategies: Sequence[Strategy]
    config: RunConfig
    distribution: Distribution
    summary: Callable[[str, str], Summary]
    metric_fn: MetricFunction | None
    max_iteration_steps: int | None
    frozen_in_training_mode: bool
    loss_decay: float | None
    seed: int
    features: Symbolic
    preprocessing: Preprocessing


@dataclasses.dataclass(eq=False)
class Part:
    """The calls that one builder or ensembler added to the graph.

    Attributes:
        name: Unique in the search.
        nodes: The calls.
        layers: Their layers, from first to last.
        variables: The variables that are its own.
    """

    name: str
    summary: Summary
    logits: Symbolic
    nodes: frozenset[graphs.Node]
    layers: list[keras.Layer]
    variables: list[keras.Variable]

    @property
    def trainable_variables(self) -> list[keras.Variable]:
        """The variables that its train op may change."""
        return [variable for variable in self.variables if variable.trainable]


@dataclasses.dataclass(eq=False)
class BuiltSubnetwork(Part):
    """A built subnetwork."""

    builder: Builder
    subnetwork: Subnetwork


@dataclasses.dataclass(eq=False)
class BuiltEnsemble(Part):
    """A built ensemble: one of those that an iteration compares."""

    ensembler: Ensembler
    ensemble: Ensemble
    members: list[BuiltSubnetwork]

    @property
    def penalty(self) -> tf.Tensor | float:
        """Its complexity penalty: symbolic, or computed from the weights as they are now."""
        return penalty_of(self.ensemble)

    @property
    def predictions(self) -> dict[str, keras.KerasTensor]:
        """What it predicts besides its logits."""
        return dict(getattr(self.ensemble, "predictions", None) or {})

    @functools.cached_property
    def graph(self) -> frozenset[graphs.Node]:
        """Every call behind a tensor that later builders can reach through this ensemble."""
        tensors = [tensor for member in self.members for tensor in member.subnetwork.tensors]
        return frozenset(graphs.walk([tensors, _tensors_of(self.ensemble)])[0])


class Plan(NamedTuple):
    """How to build one candidate."""

    ensembler: Ensembler
    builders: Sequence[Builder]
    kept: Sequence[BuiltSubnetwork]


class Proposal:
    """What the generator and the strategies propose. Parts are built when first asked for.

    Each part has a seed of its own, so it comes out the same whether or not the others are built.

    Attributes:
        plans: Candidate name to plan.
        frozen: The calls that exist from earlier iterations.
        step: The variable that builders and ensemblers get as `iteration_step`.
    """

    def __init__(
        self,
        space: SearchSpace,
        number: int,
        incumbent: BuiltEnsemble | None,
        reports: Sequence[MaterializedReport],
    ) -> None:
        self.space, self.number, self.incumbent = space, number, incumbent
        self.previous_ensemble = incumbent.ensemble if incumbent else None
        self.frozen = incumbent.graph if incumbent else frozenset()
        self.step = tf.Variable(0, dtype=tf.int64, trainable=False, name="iteration_step")
        self.members: dict[str, BuiltSubnetwork] = {}
        self._old = incumbent.members if incumbent else []
        with seeded(space.seed, number):
            self._builders = self._generate(reports)
            self.plans = self._plan()

    @functools.cached_property
    def candidates(self) -> list[BuiltEnsemble]:
        """All the new ensembles."""
        return [self.candidate(name) for name in self.plans]

    @property
    def ensembles(self) -> list[BuiltEnsemble]:
        """Those that the iteration compares: the incumbent, if any, and then the candidates."""
        return [self.incumbent, *self.candidates] if self.incumbent else self.candidates

    @property
    def parts(self) -> list[Part]:
        """All the new subnetworks, and then the candidates."""
        candidates = self.candidates  # Building them builds their members.
        return [*self.members.values(), *candidates]

    def member(self, builder: Builder) -> BuiltSubnetwork:
        """Returns the subnetwork of one of this iteration's builders."""
        if builder.name in self.members:
            return self.members[builder.name]
        name, owner = f"t{self.number}_{builder.name}", f"builder {builder.name!r}"
        summary = self.space.summary("subnetwork", name)
        offered = {"config": self.space.config, "preprocessing": self.space.preprocessing}
        subnetwork = self._build(builder.build_subnetwork, name, summary, **offered)
        if not isinstance(subnetwork, Subnetwork):
            allowed = "a method that returns a Subnetwork"
            raise invalid("build_subnetwork", owner, allowed, subnetwork)
        logits = tf.nest.map_structure(as_rows, subnetwork.logits)
        self._check_logits(logits, owner)
        subnetwork = dataclasses.replace(
            subnetwork,
            logits=logits,
            last_layer=tf.nest.map_structure(as_rows, subnetwork.last_layer),
            name=builder.name,
            iteration_number=self.number,
            features=self.space.features,
        )
        place = list(self._builders).index(builder.name)
        own = self._adopt(subnetwork.tensors, self.frozen, f"{place}_{builder.name}")
        built = BuiltSubnetwork(name, summary, logits, *own, builder, subnetwork)
        return self.members.setdefault(builder.name, built)

    def candidate(self, name: str) -> BuiltEnsemble:
        """Builds the ensemble of a plan, and the subnetworks that it needs."""
        ensembler, builders, kept = self.plans[name]
        new = [self.member(builder) for builder in builders]
        summary = self.space.summary("ensemble", name)
        checkpoint = self.incumbent and tf.train.Checkpoint(variables=[*self.incumbent.variables])
        ensemble = self._build(
            ensembler.build_ensemble,
            name,
            summary,
            subnetworks=[member.subnetwork for member in new],
            previous_ensemble_subnetworks=[member.subnetwork for member in kept],
            previous_iteration_checkpoint=checkpoint,
        )
        logits = getattr(ensemble, "logits", None)
        self._check_logits(logits, f"ensembler {ensembler.name!r}")
        members = self.frozen.union(*(member.nodes for member in new))
        own = self._adopt(_tensors_of(ensemble), members, f"ensemble{list(self.plans).index(name)}")
        return BuiltEnsemble(name, summary, logits, *own, ensembler, ensemble, [*kept, *new])

    def check_candidates(self, stored: Sequence[str]) -> None:
        """Refuses a checkpoint in which this iteration had other candidates."""
        what = f"list of candidates in iteration {self.number}"
        checkpoints.check_same(what, ", ".join(stored), ", ".join(self.plans))

    def _generate(self, reports: Sequence[MaterializedReport]) -> dict[str, Builder]:
        members = {(m.subnetwork.iteration_number, m.subnetwork.name) for m in self._old}
        own_reports = [r for r in reports if (r.iteration_number, r.name) in members]
        builders = call_with_declared(
            self.space.generator.generate_candidates,
            previous_ensemble=self.previous_ensemble,
            iteration_number=self.number,
            previous_ensemble_reports=own_reports,
            all_reports=list(reports),
            config=self.space.config,
        )
        builders = list(builders or ())
        names = [getattr(builder, "name", None) for builder in builders]
        check_names("builders", f"iteration {self.number}", names)
        return {builder.name: builder for builder in builders}

    def _plan(self) -> dict[str, Plan]:
        # A builder that won twice needs two identities, or strategies could not tell them apart.
        old: list[Builder] = []
        for member in self._old:
            is_repeat = any(member.builder is builder for builder in old)
            old.append(copy.copy(member.builder) if is_repeat else member.builder)
        new = list(self._builders.values())
        plans = [
            (f"t{self.number}_{candidate.name}_{ensembler.name}", candidate, ensembler)
            for strategy in self.space.strategies
            for candidate in strategy.generate_ensemble_candidates(list(new), list(old))
            for ensembler in self.space.ensemblers
        ]
        check_names("candidates", f"iteration {self.number}", [plan[0] for plan in plans])
        return {
            name: Plan(ensembler, candidate.subnetwork_builders, self._kept(candidate, old))
            for name, candidate, ensembler in plans
        }

    def _kept(self, candidate: Candidate, old: Sequence[Builder]) -> list[BuiltSubnetwork]:
        owner, new = f"candidate {candidate.name!r}", candidate.subnetwork_builders
        if not new or any(self._builders.get(builder.name) is not builder for builder in new):
            allowed = f"one or more of this iteration's builders, {list(self._builders)}"
            raise invalid("subnetwork_builders", owner, allowed, [b.name for b in new])
        wanted = candidate.previous_ensemble_subnetwork_builders or ()
        if not (kept := set(map(id, wanted))) <= set(map(id, old)):
            allowed = "among the previous builders that the strategy was given"
            argument = "previous_ensemble_subnetwork_builders"
            raise invalid(argument, owner, allowed, [b.name for b in wanted])
        places: Iterable[int] = range(len(old))
        if old and len(new) == 1 and hasattr(new[0], "prune_previous_ensemble"):
            places = sorted(new[0].prune_previous_ensemble(self.previous_ensemble))
        return [self._old[place] for place in places if id(old[place]) in kept]

    def _build(self, method: Callable[..., T], name: str, summary: Summary, **more: object) -> T:
        space = self.space
        with seeded(space.seed, name), summary.as_default(0):
            return call_with_declared(
                method,
                features=tf.nest.map_structure(lambda tensor: tensor, space.features),
                labels=None,
                logits_dimension=copy.copy(space.head.logits_dimension),
                training=None,
                iteration_step=self.step,
                summary=summary,
                previous_ensemble=self.previous_ensemble,
                **more,
            )

    def _check_logits(self, logits: Symbolic, owner: str) -> None:
        if not all(map(keras.backend.is_keras_tensor, tf.nest.flatten(logits))):
            allowed = "symbolic tensors, made from the features by Keras layers or `keras.ops`"
            raise invalid("logits", owner, allowed, logits)
        self.space.head.check_logits(logits, owner)

    def _adopt(
        self, tensors: Sequence[keras.KerasTensor], others: frozenset[graphs.Node], label: str
    ) -> tuple[frozenset[graphs.Node], list[keras.Layer], list[keras.Variable]]:
        """Finds the new calls behind `tensors`, with their layers and variables."""
        nodes, sources = graphs.walk(tensors, others.__contains__)
        known = set(map(id, graphs.symbolic(self.space.features)))
        if strays := [s for s in sources if graphs.node_of(s).is_input and id(s) not in known]:
            allowed = "computed from `features`, not from a `keras.Input` of its own"
            raise invalid("logits", repr(label), allowed, strays)
        internals.follow_mode(nodes)
        # One Keras model holds all members, and its layers' names must differ.
        for operation in {node.operation for node in nodes}:
            if not re.match(r"t\d+\.", operation.name):
                operation.name = f"t{self.number}.{layer_name(label)}.{operation.name}"
        layers = graphs.Section(tensors, others.__contains__).layers
        taken = set(map(id, graphs.variables_of(others)))
        found = [*(v for layer in layers for v in layer.variables), *graphs.variables_of(nodes)]
        variables = [v for v in graphs.distinct(found) if id(v) not in taken]
        return frozenset(nodes), list(layers), variables


def describe(parts: Sequence[Part]) -> State:
    """Returns the layers of each part, as JSON."""
    return {part.name: list(map(graphs.describe, part.layers)) for part in parts}


def check_names(what: str, owner: str, names: Sequence[object]) -> None:
    """Refuses an empty list, and names that are missing or repeated."""
    if not names or not all(isinstance(name, str) and name for name in names):
        raise invalid(what, owner, "one or more, each with a `name`", list(names))
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise invalid(what, owner, "uniquely named", repeated)


def _tensors_of(ensemble: Ensemble) -> list[keras.KerasTensor]:
    terms = [each.logits for each in getattr(ensemble, "weighted_subnetworks", ())]
    extras = getattr(ensemble, "predictions", None)
    return graphs.symbolic([ensemble.logits, extras, penalty_of(ensemble), terms])
