"""Finding the final sigmoid or softmax of a model, whose outputs are then not logits."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import keras

from tf_energy._checks import invalid
from tf_energy.estimator import graphs
from tf_energy.estimator.heads import Head
from tf_energy.estimator.multi_head import MultiHead

_RESHAPING = (keras.layers.Flatten, keras.layers.Reshape, keras.layers.Identity)


def final_operations(model: keras.Model) -> dict[str | None, Any]:
    """Returns the layer or operation behind each named output, or under `None` a lone output's."""
    found = _last_in(model)
    is_named = isinstance(model, keras.Function) and isinstance(model.output, Mapping)
    keys = sorted(model.output) if is_named else [None]
    return dict(zip(keys, found, strict=True)) if len(keys) == len(found) else {}


def squashing_of(operation: Any) -> str | None:
    """Returns `"sigmoid"` or `"softmax"` if a layer or operation ends in one."""
    activation = getattr(operation, "activation", type(operation))
    name = getattr(activation, "__name__", "").lower()
    return name if name in ("sigmoid", "softmax") else None


def feeds_other_layers(model: keras.Model, operation: Any) -> bool:
    """Whether `model` computes further with what `operation` gives, beyond reshaping it."""
    return any(
        _behind(tensor) is operation
        for node in graphs.walk(getattr(model, "outputs", None))[0]
        if not isinstance(node.operation, _RESHAPING)
        for tensor in node.input_tensors
    )


def heads_reading(head: Head, output: str | None) -> list[Head]:
    """Returns the single heads that read the output of that name, or for `None` a lone one."""
    if not isinstance(head, MultiHead):
        return [head] if output is None else []
    return [own for name, own in head.heads.items() if output in (name, None)]


def refuse_probabilities(model: keras.Model, head: Head) -> None:
    """Refuses a model that gives probabilities to a cross-entropy that takes logits."""
    for output, operation in final_operations(model).items():
        name = squashing_of(operation)
        if name and any(own.has_cross_entropy for own in heads_reading(head, output)):
            allowed = "a model that outputs logits, without a final sigmoid or softmax"
            raise invalid("model", "Estimator", allowed, f"a final {name}")


def _last_in(operation: Any) -> list[Any]:
    if isinstance(operation, keras.Sequential):
        layers = [layer for layer in operation.layers if not isinstance(layer, _RESHAPING)]
        return _last_in(layers[-1]) if layers else []
    if isinstance(operation, keras.Function):
        return [_behind(output) for output in operation.outputs]
    return [operation]


def _behind(tensor: keras.KerasTensor) -> Any:
    node = graphs.node_of(tensor)
    if isinstance(node.operation, _RESHAPING):
        return _behind(node.input_tensors[0])
    found = dict(zip(map(id, node.outputs), _last_in(node.operation), strict=False))
    return found.get(id(tensor), node.operation)
