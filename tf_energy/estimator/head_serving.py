"""Serving a head's predictions, through Predict, Classify and Regress."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from tf_energy.estimator.heads import Head
from tf_energy.serving.spec import ServingSpec, Tensors


def with_head(
    spec: ServingSpec, head: Head, predictions: Callable[[Tensors], Mapping[Any, Any]]
) -> ServingSpec:
    """Returns a spec that serves `predictions` of the outputs of `spec`, as `head` names them."""

    def predict(columns: Tensors) -> Tensors:
        return {_served(key): value for key, value in predictions(spec.predict(columns)).items()}

    scores, value = head.class_scores(), head.regression_value()
    return dataclasses.replace(
        spec,
        predict=predict,
        regress=value and (lambda outputs: outputs[_served(value)]),
        classify=(lambda outputs: outputs[_served(scores[0])]) if scores else None,
        classes=scores[1] if scores else None,
    )


def _served(key: Any) -> str:
    return "/".join(key) if isinstance(key, tuple) else key
