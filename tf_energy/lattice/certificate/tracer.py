"""Following directions and limits through the graph of a Keras model."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np

from tf_energy.estimator import graphs
from tf_energy.lattice.certificate import keras_layers, signals
from tf_energy.lattice.certificate.facts import Facts, facts_of
from tf_energy.lattice.certificate.ledger import Ledger
from tf_energy.lattice.certificate.records import Entry, Scope
from tf_energy.lattice.certificate.signals import Signal

# A layer with more links is not followed.
_MAX_LINKS = 2**24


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
    """Walks the graph of one model, and hands what each layer can tell to a `Ledger`."""

    def __init__(self, model: keras.Model) -> None:
        self._model, self._ledger = model, Ledger()
        self.met_rules = False

    def entries(self) -> list[Entry]:
        """Returns the verdicts."""
        model = self._model
        if not has_graph(model):
            self._report_inside(model)
            return self._ledger.entries
        raw = self._ledger.raw_signals([(tensor.name, _row(tensor)) for tensor in model.inputs])
        return self._ledger.verdicts(model.name, self._follow(model, raw))

    def through(self, layer: keras.Layer, inputs: Any) -> Any:
        """Returns the signals after `layer`, for a layer that holds it and has `shape_flow`."""
        shapes = keras.tree.map_structure(
            lambda signal: keras.KerasTensor((None, *signal.shape)), inputs
        )
        outputs = layer.compute_output_spec(shapes)
        return keras.tree.pack_sequence_as(
            outputs, self._apply(layer, inputs, keras.tree.flatten(outputs))
        )

    def _follow(self, model: keras.Model, inputs: Sequence[Signal]) -> list[Signal]:
        known = {id(tensor): signal for tensor, signal in zip(model.inputs, inputs, strict=True)}
        for node in graphs.in_order(model):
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
            self._ledger.transfer(layer.name, facts, joined, sum(map(math.prod, shapes))), shapes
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
            result = self._ledger.transfer(
                operation.name, keras_layers.linear_facts(weights, bias, inputs), inputs, len(bias)
            )
        return signals.divide(result, [_row(tensor) for tensor in outputs])

    def _opaque(self, layer: Any, inputs: Sequence[Signal], outputs: Sequence[Any]) -> list[Signal]:
        """Anything may come out of a layer of which nothing is known."""
        self._report_inside(layer)
        reached = np.any([signal.moves.any(axis=(0, 2)) for signal in inputs], axis=0)
        claims = np.any([signal.claims.any(axis=0) for signal in inputs], axis=0)
        self._ledger.note(reached, f"the unconstrained layer {layer.name!r} lies on the path")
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
                    self._ledger.new_values(size),
                    foreign,
                )
            )
        return results

    def _report_inside(self, layer: Any) -> None:
        """Checks the weights of a layer, or of those inside it, that cannot be followed."""
        entries = [
            dataclasses.replace(entry, scope=Scope.PART) for entry in self._entries_inside(layer)
        ]
        self._ledger.entries += entries
        if any(entry.rule == "monotonicity" for entry in entries):
            why = "its computation cannot be followed; Sequential and functional models can be"
            self._ledger.unproven(
                "the monotonicity of its parts reaches its output", layer.name, why
            )

    def _entries_inside(self, layer: Any) -> Iterator[Entry]:
        facts = facts_of(layer, None) if getattr(layer, "built", False) else None
        self.met_rules |= facts is not None
        if facts is not None:
            yield from facts.entries
        elif isinstance(layer, keras.Layer):
            for part in graphs.sublayers(layer):
                yield from self._entries_inside(part)


def _row(tensor: Any) -> tuple[int, ...]:
    return tuple(size or 1 for size in tensor.shape[1:])
