"""Serving a head's predictions, through Predict, Classify and Regress."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from tf_energy.estimator.heads import Head
from tf_energy.serving.spec import Arrays, ServingSpec, Table, Tensors


def with_head(
    spec: ServingSpec, head: Head, predictions: Callable[[Tensors], Mapping[Any, Any]]
) -> ServingSpec:
    """Returns a spec that serves `predictions` of the outputs of `spec`, as `head` names them."""

    def through_head(function: Callable[[Table], Arrays]) -> Callable[[Table], Tensors]:
        def predict(table: Table) -> Tensors:
            outputs = {key: tf.convert_to_tensor(value) for key, value in function(table).items()}
            return {_served(key): value for key, value in predictions(outputs).items()}

        return predict

    scores, value = head.class_scores(), head.regression_value()
    return dataclasses.replace(
        spec,
        predict=through_head(spec.predict),
        reference=through_head(spec.reference) if spec.reference else None,
        regress=value and (lambda outputs: outputs[_served(value)]),
        classify=(lambda outputs: outputs[_served(scores[0])]) if scores else None,
        classes=scores[1] if scores else None,
    )


def _served(key: Any) -> str:
    return "/".join(key) if isinstance(key, tuple) else key
