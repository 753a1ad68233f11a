"""Following directions and limits through the graph of a Keras model."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from tf_energy.lattice.certificate import keras_layers, signals
from tf_energy.lattice.certificate.facts import Facts, facts_of
from tf_energy.lattice.certificate.records import Entry, Scope, Status
from tf_energy.lattice.certificate.signals import DOWN, ORDER_UP, UP, Signal

# A wider input is followed as a whole, and a layer with more links is not followed.
_MAX_COLUMNS = 2048
_MAX_LINKS = 2**24
_CLAIMS = (
    "increasing in {}",
    "decreasing in {}",
    "increasing along the declared order of {}",
    "decreasing along the declared order of {}",
)


def has_graph(model: Any) -> bool:
    """Returns whether `model` is a functional or Sequential model that runs its graph as it is."""
    is_model = isinstance(model, keras.Model) and type(model).call.__module__.startswith("keras.")
    return is_model and bool(getattr(model, "inputs", None))


def known_facts(layer: Any, inputs: Any) -> Facts | None:
    """Like `facts_of`, but a user's subclass with a `call` of its own must speak for itself."""
    for cls in type(layer).__mro__:
        if (
            "shape_facts" in vars(cls)
            or cls.__module__.startswith(("tf_energy.", "keras."))
            or cls in facts_of.registry
        ):
            return facts_of(layer, inputs)
        if "call" in vars(cls):
            break
    return None


class Tracer:
    """Proves the rules of one model.

    A declared direction makes a claim on each raw input that first meets it. The claim is proved
    if, at every output downstream, that input can move the output in no other way.
    """

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._names: list[str] = []
        self._entries: list[Entry] = []
        # Verdicts that are end to end if these outputs turn out to be the model's.
        self._candidates: list[tuple[Entry, np.ndarray]] = []
        self._obstacles: dict[int, dict[str, None]] = collections.defaultdict(dict)
        self._orders: dict[int, set[Hashable]] = collections.defaultdict(set)
        self._values = 0
        self.met_rules = False

    def entries(self) -> list[Entry]:
        """Returns the verdicts."""
        model = self._model
        if not has_graph(model):
            self._report_inside(model)
            return self._entries
        outputs = self._follow(model, self._raw_signals(model.inputs))
        final = np.concatenate([output.identity for output in outputs])
        for entry, identity in self._candidates:
            whole = np.isin(identity, final).all()
            self._entries.append(entry if whole else dataclasses.replace(entry, scope=Scope.PART))
        verdicts = [
            entry
            for index, output in enumerate(outputs)
            for entry in self._verdicts(
                output, model.name + f", output {index}" * (len(outputs) > 1)
            )
        ]
        return list(dict.fromkeys(verdicts + self._entries))

    def through(self, layer: keras.Layer, inputs: Any) -> Any:
        """Returns the signals after `layer`, for a layer that holds it and has `shape_flow`."""
        shapes = keras.tree.map_structure(
            lambda signal: keras.KerasTensor((None, *signal.shape)), inputs
        )
        outputs = layer.compute_output_spec(shapes)
        return keras.tree.pack_sequence_as(
            outputs, self._apply(layer, inputs, keras.tree.flatten(outputs))
        )

    def _raw_signals(self, tensors: Sequence[Any]) -> list[Signal]:
        sources = []
        for tensor in tensors:
            shape = _row(tensor)
            size = math.prod(shape)
            apart = 1 < size <= _MAX_COLUMNS
            sources.append(len(self._names) + np.arange(size) * apart)
            self._names += (
                [f"{tensor.name}{list(at)}" for at in np.ndindex(shape)] if apart else [tensor.name]
            )
        each = np.eye(len(self._names), dtype=bool)[..., None] & (np.arange(4) == UP)
        raw = []
        for tensor, source in zip(tensors, sources, strict=True):
            moves, far = each[source], np.full(len(source), np.inf)
            raw.append(
                Signal(
                    _row(tensor),
                    moves,
                    np.zeros_like(moves),
                    -far,
                    far,
                    -1 - source,
                    np.zeros(len(source), bool),
                )
            )
        return raw

    def _follow(self, model: keras.Model, inputs: Sequence[Signal]) -> list[Signal]:
        known = {id(tensor): signal for tensor, signal in zip(model.inputs, inputs, strict=True)}
        for node in _nodes(model):
            if all(id(tensor) in known for tensor in node.outputs):
                continue
            given = [known[id(tensor)] for tensor in node.input_tensors]
            args, kwargs = node.arguments.args, node.arguments.kwargs
            linear = keras_layers.linear_map(
                node.operation, args, kwargs, node.input_tensors, node.outputs
            )
            first = next(iter((*args, *kwargs.values())))
            if linear:
                outputs = self._linear(node.operation, signals.join(given), *linear, node.outputs)
            elif [id(tensor) for tensor in keras.tree.flatten(first)] == list(
                map(id, node.input_tensors)
            ):
                outputs = self._apply(
                    node.operation, keras.tree.pack_sequence_as(first, given), node.outputs
                )
            else:
                outputs = self._opaque(node.operation, given, node.outputs)
            known.update(zip(map(id, node.outputs), outputs, strict=True))
        return [known[id(tensor)] for tensor in model.outputs]

    def _apply(self, layer: Any, inputs: Any, outputs: Sequence[Any]) -> list[Signal]:
        given, shapes = keras.tree.flatten(inputs), [_row(tensor) for tensor in outputs]
        if sum(len(s.low) for s in given) * sum(map(math.prod, shapes)) > _MAX_LINKS:
            return self._opaque(layer, given, outputs)
        if hasattr(layer, "shape_flow") and type(layer).call.__module__.startswith("tf_energy."):
            return keras.tree.flatten(layer.shape_flow(inputs, self.through))
        facts = known_facts(layer, keras.tree.map_structure(lambda signal: signal.span, inputs))
        self.met_rules |= facts is not None
        if facts is None and has_graph(layer):
            # Keras matches a dict to a model's inputs by name, whatever their order.
            names = [tensor.name for tensor in layer.inputs]
            by_name = isinstance(inputs, dict) and not isinstance(
                getattr(layer, "input", None), dict
            )
            given = [inputs.get(name) for name in names] if by_name else given
            if len(given) == len(names) and all(
                s and len(s.low) == math.prod(_row(t))
                for s, t in zip(given, layer.inputs, strict=True)
            ):
                return self._follow(
                    layer,
                    [
                        dataclasses.replace(s, shape=_row(t))
                        for s, t in zip(given, layer.inputs, strict=True)
                    ],
                )
            given = keras.tree.flatten(inputs)
        joined = signals.join(given)
        facts = facts or keras_layers.increasing_facts(layer, joined, len(given))
        if facts is None:
            return self._opaque(layer, given, outputs)
        return signals.divide(
            self._transfer(layer.name, facts, joined, sum(map(math.prod, shapes))), shapes
        )

    def _linear(
        self,
        operation: Any,
        inputs: Signal,
        weights: np.ndarray,
        bias: np.ndarray,
        outputs: Sequence[Any],
    ) -> list[Signal]:
        if (
            not bias.any()
            and (np.count_nonzero(weights, axis=1) == 1).all()
            and (weights.max(axis=1) == 1).all()
        ):
            result = inputs.take(weights.argmax(axis=1))
        else:
            result = self._transfer(
                operation.name, keras_layers.linear_facts(weights, bias, inputs), inputs, len(bias)
            )
        return signals.divide(result, [_row(tensor) for tensor in outputs])

    def _opaque(self, layer: Any, inputs: Sequence[Signal], outputs: Sequence[Any]) -> list[Signal]:
        """Anything may come out of a layer of which nothing is known."""
        self._report_inside(layer)
        reached = np.any([signal.moves.any(axis=(0, 2)) for signal in inputs], axis=0)
        claims = np.any([signal.claims.any(axis=0) for signal in inputs], axis=0)
        self._note(reached, f"the unconstrained layer {layer.name!r} lies on the path")
        results = []
        for shape in map(_row, outputs):
            size = math.prod(shape)
            moves = np.broadcast_to(reached[:, None], (size, *claims.shape))
            far, foreign = np.full(size, np.inf), np.ones(size, bool)
            results.append(
                Signal(
                    shape,
                    moves,
                    np.broadcast_to(claims, moves.shape),
                    -far,
                    far,
                    self._new_values(size),
                    foreign,
                )
            )
        return results

    def _report_inside(self, layer: Any) -> None:
        """Checks the weights of a layer, or of those inside it, that cannot be followed."""
        entries = [
            dataclasses.replace(entry, scope=Scope.PART) for entry in self._entries_inside(layer)
        ]
        self._entries += entries
        if any(entry.rule == "monotonicity" for entry in entries):
            why = "its computation cannot be followed; Sequential and functional models can be"
            self._unproven("the monotonicity of its parts reaches its output", layer.name, why)

    def _entries_inside(self, layer: Any) -> Iterator[Entry]:
        facts = facts_of(layer, None) if getattr(layer, "built", False) else None
        self.met_rules |= facts is not None
        if facts is not None:
            yield from facts.entries
        elif isinstance(layer, keras.Layer):
            for part in layer._flatten_layers(include_self=False, recursive=False):
                yield from self._entries_inside(part)

    def _transfer(self, name: str, facts: Facts, inputs: Signal, count: int) -> Signal:
        """Carries the signal through a layer, and records the layer's verdicts and claims."""
        reaches = np.broadcast_to(facts.reaches, (count, len(inputs.low))).astype(bool)
        declared = np.broadcast_to(facts.directions, reaches.shape) * reaches
        moves, proved = (
            self._along_orders(facts, inputs),
            declared * self._usable(name, facts, inputs),
        )
        free = reaches & (proved == 0)
        self._note(
            inputs.moves[(reaches & (declared == 0)).any(axis=0)].any(axis=(0, 2)),
            f"{name!r} is unconstrained in it",
        )
        self._note(
            inputs.claims[(proved < 0).any(axis=0)].any(axis=(0, 2)), f"{name!r} reverses it"
        )

        passes = reaches.copy()
        passes[:, list(facts.absorbs)] = False
        claims = signals.spread(passes, inputs.claims)
        if facts.declared:
            unclaimed = ~inputs.claims.any(axis=2) & (moves.sum(axis=2) == 1)
            claims |= signals.carry(declared > 0, declared < 0, moves & unclaimed[..., None])
            if facts.insists:
                self._report_blind(
                    name,
                    inputs,
                    declared.any(axis=0) & ~(unclaimed | inputs.claims.any(axis=2)).any(axis=1),
                )

        identity = self._new_values(count)
        for entry in facts.entries:
            about_outputs = entry.rule.startswith(("output_", "clamp_", "bounds"))
            if entry.rule != "monotonicity" and (about_outputs or (inputs.identity < 0).all()):
                self._candidates.append((entry, identity))
            else:
                self._entries.append(dataclasses.replace(entry, scope=Scope.PART))
        low, high = (
            np.broadcast_to(np.asarray(end, float), count) for end in (facts.low, facts.high)
        )
        return Signal(
            (count,),
            signals.carry(free | (proved > 0), free | (proved < 0), moves),
            claims,
            np.where(np.isnan(low), -np.inf, low),
            np.where(np.isnan(high), np.inf, high),
            identity,
            signals.spread(reaches, inputs.foreign),
        )

    def _along_orders(self, facts: Facts, inputs: Signal) -> np.ndarray:
        """The moves of the inputs, with those of raw categories taken along their order."""
        moves = inputs.moves.copy()
        for slot, order in facts.orders.items():
            if inputs.identity[slot] < 0:
                moves[slot] = moves[slot, :, UP, None] & (np.arange(4) == ORDER_UP)
                for source in np.flatnonzero(moves[slot].any(axis=1)).tolist():
                    self._orders[source].add(frozenset(map(tuple, order)))
            else:
                moves[slot, :, [UP, DOWN]] = moves[slot].any(axis=1)
        return moves

    def _usable(self, name: str, facts: Facts, inputs: Signal) -> np.ndarray:
        """Marks the inputs whose declared direction really holds."""
        usable = np.ones(len(inputs.low), bool)
        if any(
            e.rule in ("monotonicity", "finite") and e.status != Status.HOLDS for e in facts.entries
        ):
            self._note(inputs.moves.any(axis=(0, 2)), f"the monotonicity of {name!r} is not proved")
            return ~usable
        for slot, value in facts.sentinels.items():
            if inputs.identity[slot] >= 0 and inputs.low[slot] <= value <= inputs.high[slot]:
                self._note(
                    inputs.moves[slot].any(axis=1),
                    f"{name!r} may take a computed value for its missing one",
                )
                usable[slot] = False
        return usable

    def _report_blind(self, name: str, inputs: Signal, blind: np.ndarray) -> None:
        """Reports declared directions that are about no raw input, though they look meant to be.

        A mixture of unconstrained features is exempt: it is usual to average or calibrate one.
        """
        sources = np.asarray(inputs.moves.any(axis=2))
        blind = blind & sources.any(axis=1) & (inputs.foreign | (sources.sum(axis=1) == 1))
        for source in np.flatnonzero(sources[blind].any(axis=0)).tolist():
            self._unproven(
                f"its monotonicity holds for {self._names[source]}", name, self._why(source)
            )

    def _verdicts(self, output: Signal, part: str) -> Iterator[Entry]:
        for source, name in enumerate(self._names):
            claims, moves = output.claims[:, source], output.moves[:, source]
            for way in np.flatnonzero(claims.any(axis=0)).tolist():
                others = moves[claims[:, way]] & (np.arange(4) != way)
                entry = Entry(
                    "monotonicity", _CLAIMS[way].format(name), part, Status.HOLDS, Scope.END_TO_END
                )
                if others.any() or len(self._orders[source]) > 1:
                    entry = dataclasses.replace(
                        entry, status=Status.UNPROVEN, detail=self._why(source)
                    )
                yield entry

    def _why(self, source: int) -> str:
        return (
            "; ".join(self._obstacles[source])
            or "its paths to the output disagree in sign or order"
        )

    def _note(self, sources: np.ndarray | np.bool, obstacle: str) -> None:
        for source in np.flatnonzero(sources).tolist():
            self._obstacles[source][obstacle] = None

    def _unproven(self, statement: str, part: str, why: str) -> None:
        self._entries.append(
            Entry("monotonicity", statement, part, Status.UNPROVEN, Scope.END_TO_END, detail=why)
        )

    def _new_values(self, count: int) -> np.ndarray:
        self._values += count
        return np.arange(self._values - count, self._values)


def _row(tensor: Any) -> tuple[int, ...]:
    return tuple(size or 1 for size in tensor.shape[1:])


def _nodes(model: keras.Model) -> Iterator[Any]:
    """The calls in a model's graph, inputs first. Keras offers no public way to list them."""
    by_depth = keras.Function(model.inputs, model.outputs)._nodes_by_depth
    for depth in sorted(by_depth, reverse=True):
        yield from by_depth[depth]
