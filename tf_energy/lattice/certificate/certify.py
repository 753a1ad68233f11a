"""`lattice.certify`: following directions and limits through the graph of a Keras model."""

from __future__ import annotations

import dataclasses
import inspect
import json
import math
from collections.abc import Iterator, Mapping, Sequence

import keras
import numpy as np

from tf_energy._checks import invalid
from tf_energy._runtime import internals
from tf_energy.estimator import graphs
from tf_energy.estimator.inputs import Nested
from tf_energy.lattice.certificate import keras_layers, signals, terms
from tf_energy.lattice.certificate.claims import Claims
from tf_energy.lattice.certificate.facts import facts_of
from tf_energy.lattice.certificate.records import Certificate, Entry, Scope, Status
from tf_energy.lattice.certificate.signals import Signal
from tf_energy.lattice.spec.fitted import FittedModel
from tf_energy.lattice.spec.quantiles import QuantileModel

# A layer with more links is not followed.
_MAX_LINKS = 2**24


def certify(model: object) -> Certificate:
    """Proves from the weights, for all inputs, each rule that a model declares.

    Args:
        model: A built layer, a Keras model, a fitted estimator, a fitted search such as
            `GridSearchCV`, or a `Pipeline`, whose rules are proved on its last step's inputs.

    Returns:
        A verdict on each rule: it holds, is violated, or cannot be proved.

    >>> from tf_energy import lattice
    >>> curve = lattice.layers.PWLCalibration([0.0, 1.0], monotonicity="increasing")
    >>> certify(keras.Sequential([keras.Input((1,)), curve])).ok
    True
    """
    if isinstance(model, keras.Layer):
        if not model.built:
            raise invalid("model", "certify", "built, so that it has weights", model.name)
        return Certificate(model.name, tuple(_GraphWalk(model).entries()))
    if steps := getattr(model, "steps", None):
        *before, (name, last) = steps
        is_alone = all(step in (None, "passthrough") for _, step in before)
        return certify(last) if is_alone else _of_last_step(certify(last), name)
    if isinstance(quantiles := getattr(model, "quantiles_", None), QuantileModel):
        return Certificate(type(model).__name__, tuple(terms.quantile_entries(quantiles)))
    if isinstance(fitted := getattr(model, "fitted_", model), FittedModel):
        name = type(model).__name__
        return Certificate(name, tuple(terms.entries(fitted, name)))
    for attribute in ("best_estimator_", "model_", "model"):
        if (inner := getattr(model, attribute, None)) is not None:
            return certify(inner)
    raise TypeError(
        "`model` of certify must be a Keras layer or model, a fitted estimator, or a fitted "
        f"pipeline or search (with `refit`) that ends in one; got {type(model).__name__}."
    )


def certificate_assets(model: object) -> dict[str, str]:
    """Returns the certificate as a file for an export.

    Raises:
        ValueError: The weights break a rule. A rule that merely lacks a proof is filed as such.
    """
    certificate = certify(model)
    if certificate.violations:
        raise ValueError(f"The model breaks its rules, so it is not exported.\n{certificate}")
    return {"certificate.json": json.dumps(certificate.to_dict(), indent=2)}


def _of_last_step(certificate: Certificate, step: str) -> Certificate:
    """The earlier steps of a pipeline may do anything to a column, so nothing is end to end."""
    where = f"on the inputs of the pipeline's last step, {step!r}"
    entries = (
        dataclasses.replace(e, scope=Scope.PART, detail="; ".join(filter(None, [e.detail, where])))
        if e.scope == Scope.END_TO_END
        else e
        for e in certificate.entries
    )
    return Certificate(certificate.subject, tuple(entries))


class _GraphWalk:
    """Walks the graph of one model, and hands what each call can tell to its `Claims`."""

    def __init__(self, model: keras.Layer) -> None:
        self._model, self._claims = model, Claims()
        self._met_rules = False
        # Keras hands the `training` of one call on to all later calls, in any branch.
        nodes = list(_all_calls(model))
        self._sets_training = any(_sets_training(node) for node in nodes)
        self._may_train = self._sets_training or any(_is_own_code(n.operation) for n in nodes)
        # The raw inputs on which a Keras mask may depend.
        self._masking: np.ndarray | bool = False

    def entries(self) -> Sequence[Entry]:
        """Returns the verdicts."""
        model, obstacle = self._model, keras_layers.obstacle_in(self._model)
        if not obstacle and (facts := facts_of(model, None)) is not None:
            return facts.entries
        if obstacle or not _has_graph(model):
            self._report_inside(model, obstacle)
            entries = self._claims.entries
        else:
            raw = self._claims.raw_signals([(t.name, _row(t), t.dtype) for t in model.inputs])
            entries = self._claims.verdicts(model.name, self._follow(model, raw))
        if self._met_rules:
            return entries
        verdict = Status.UNPROVEN, Scope.END_TO_END, 0.0, "it has no shape-constrained layer"
        return [Entry("shape", "any shape rule", model.name, *verdict)]

    def through(self, layer: keras.Layer, inputs: Nested[Signal]) -> Nested[Signal]:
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
        for node in internals.in_order(model):
            if not all(id(tensor) in known for tensor in node.outputs):
                outputs = self._call(node, [known[id(tensor)] for tensor in node.input_tensors])
                known.update(zip(map(id, node.outputs), outputs, strict=True))
        return [known[id(tensor)] for tensor in model.outputs]

    def _call(self, node: graphs.Node, given: list[Signal]) -> list[Signal]:
        operation, kwargs = node.operation, node.arguments.kwargs
        obstacle = keras_layers.obstacle_at(node) or keras_layers.obstacle_in(operation)
        is_noise = keras_layers.builtin_name(operation) in keras_layers.NOISE
        if is_noise and self._may_train and kwargs.get("training") is not False:
            obstacle = "may run in training mode (call it with `training=False`)"
        if obstacle:
            return self._unknown(operation, given, node.outputs, obstacle)
        if linear := keras_layers.linear_map(node):
            result = self._linear(operation.name, signals.join(given), *linear)
            return signals.divide(result, [_row(tensor) for tensor in node.outputs])
        first = next(iter((*node.arguments.args, *kwargs.values())))
        if list(map(id, keras.tree.flatten(first))) != list(map(id, node.input_tensors)):
            return self._unknown(operation, given, node.outputs)
        return self._apply(operation, keras.tree.pack_sequence_as(first, given), node.outputs)

    def _apply(
        self, layer: keras.Operation, inputs: Nested[Signal], outputs: Sequence[keras.KerasTensor]
    ) -> list[Signal]:
        given, shapes = keras.tree.flatten(inputs), [_row(tensor) for tensor in outputs]
        count = sum(map(math.prod, shapes))
        obstacle = keras_layers.obstacle_in(layer)
        reads_mask = "mask" in inspect.signature(layer.call).parameters
        if reads_mask and not keras_layers.builtin_name(layer) and np.any(self._masking):
            return self._unknown(layer, given, outputs, "may be given a mask", self._masking)
        if obstacle or sum(len(signal.low) for signal in given) * count > _MAX_LINKS:
            return self._unknown(layer, given, outputs, obstacle)
        if hasattr(layer, "shape_flow") and type(layer).call.__module__.startswith("tf_energy."):
            return keras.tree.flatten(layer.shape_flow(inputs, self.through))
        facts = facts_of(layer, keras.tree.map_structure(lambda signal: signal.span, inputs))
        self._met_rules |= facts is not None
        if facts is None and _has_graph(layer) and (matched := self._matched(layer, inputs)):
            return self._follow(layer, matched)
        joined = signals.join(given)
        facts = facts or keras_layers.increasing_facts(layer, joined, len(given))
        if facts is None:
            return self._unknown(layer, given, outputs)
        return signals.divide(self._claims.transfer(layer.name, facts, joined, count), shapes)

    def _matched(self, model: keras.Model, inputs: Nested[Signal]) -> list[Signal] | None:
        """The signal at each input of a nested model. Keras matches a dict by key or by name."""
        given = keras.tree.flatten(inputs)
        if isinstance(inputs, Mapping):
            wanted = getattr(model, "input", None)
            paths = [(tensor.name,) for tensor in model.inputs]
            if isinstance(wanted, Mapping):
                paths = [path for path, _ in keras.tree.flatten_with_path(wanted)]
            given = list(map(dict(keras.tree.flatten_with_path(inputs)).get, paths))
        if len(given) != len(model.inputs):
            return None
        matched = []
        for signal, tensor in zip(given, model.inputs, strict=True):
            shape, dtype = _row(tensor), tensor.dtype
            if signal is None or len(signal.low) != math.prod(shape):
                return None
            if dtype not in keras_layers.FULL_PRECISION and not self._claims.is_raw(signal, dtype):
                why = f"{model.name!r} converts it to {dtype}"
                signal = self._claims.unknown([signal], shape, why, False)
            matched.append(dataclasses.replace(signal, shape=shape))
        return matched

    def _linear(self, name: str, inputs: Signal, weights: np.ndarray, bias: np.ndarray) -> Signal:
        selects = (np.count_nonzero(weights, axis=1) == 1) & (weights.max(axis=1) == 1)
        if selects.all() and not bias.any():
            return inputs.take(weights.argmax(axis=1))
        facts = keras_layers.linear_facts(weights, bias, inputs)
        return self._claims.transfer(name, facts, inputs, len(bias))

    def _unknown(
        self,
        layer: keras.Operation,
        inputs: Sequence[Signal],
        outputs: Sequence[keras.KerasTensor],
        obstacle: str | None = None,
        also: np.ndarray | bool = False,
    ) -> list[Signal]:
        """Anything may come out of a call that is not modelled."""
        self._report_inside(layer, obstacle)
        why = f"the unconstrained layer {layer.name!r} lies on the path"
        why = f"{layer.name!r} lies on the path and {obstacle}" if obstacle else why
        # Noise makes two predictions differ, whichever input was changed between them.
        is_random = any("seed_generator" in v.path for v in getattr(layer, "variables", ()))
        also = also | (is_random and self._sets_training)
        results = [self._claims.unknown(inputs, _row(tensor), why, also) for tensor in outputs]
        if isinstance(layer, keras.Layer):
            makes_mask = type(layer).compute_mask is not keras.Layer.compute_mask
            if makes_mask or _is_own_code(layer) or internals.sublayers(layer):
                self._masking = self._masking | results[0].sources
        return results

    def _report_inside(self, layer: keras.Operation, obstacle: str | None) -> None:
        """Checks the weights of a layer, or of those inside it, that cannot be followed."""
        entries = [dataclasses.replace(e, scope=Scope.PART) for e in self._entries_inside(layer)]
        self._claims.entries += entries
        if any(entry.rule == "monotonicity" for entry in entries):
            why = f"it {obstacle}" if obstacle else "it is no Sequential or functional model"
            statement = "the monotonicity of its parts reaches its output"
            self._claims.unproven(statement, layer.name, f"{why}, so it cannot be followed")

    def _entries_inside(self, layer: keras.Operation) -> Iterator[Entry]:
        facts = facts_of(layer, None) if getattr(layer, "built", False) else None
        self._met_rules |= facts is not None
        if facts is not None:
            yield from facts.entries
        elif isinstance(layer, keras.Layer):
            for part in internals.sublayers(layer):
                yield from self._entries_inside(part)


def _has_graph(model: object) -> bool:
    return isinstance(model, keras.Function | keras.Sequential) and bool(
        getattr(model, "inputs", 0)
    )


def _all_calls(layer: object) -> Iterator[graphs.Node]:
    """Yields the calls in the graphs of a layer and of all those inside it."""
    if _has_graph(layer):
        yield from internals.in_order(layer)
    for part in internals.sublayers(layer) if isinstance(layer, keras.Layer) else ():
        yield from _all_calls(part)


def _sets_training(node: graphs.Node) -> bool:
    training = node.arguments.kwargs.get("training")
    return training is not None and training is not False


def _is_own_code(layer: object) -> bool:
    """Whether a layer runs a user's code, which may call other layers in any way."""
    return isinstance(layer, keras.layers.Lambda) or bool(keras_layers.replaced_method(layer))


def _row(tensor: keras.KerasTensor) -> tuple[int, ...]:
    return tuple(size or 1 for size in tensor.shape[1:])
