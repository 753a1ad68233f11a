"""What the exporter needs to know about an ensemble: its own members, and no others."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from tf_energy.adanet.proposal import Entry
from tf_energy.adanet.selection import extras_of
from tf_energy.estimator import graphs
from tf_energy.estimator.features import functional
from tf_energy.serving import ServingSpec, Signature, keras_models


def logits_spec(entry: Entry, features: Any, fields: Iterable[str]) -> tuple[ServingSpec, Any]:
    """Returns the spec of an ensemble's logits and extra predictions, and their structure.

    Args:
        entry: The ensemble.
        features: The symbolic features.
        fields: `"logits"` or `"last_layer"`: each adds a signature with that of every member.
    """
    layout = entry.ensemble.logits, extras_of(entry)
    spec = _spec_of(features, tf.nest.flatten(layout))
    for field in fields:
        own = _spec_of(features, {m.name: getattr(m.subnetwork, field) for m in entry.members})
        signature = Signature(own.inputs, own.predict, own.example)
        spec = dataclasses.replace(
            spec,
            signatures={**spec.signatures, f"subnetwork_{field}": signature},
            variables=[*spec.variables, *own.variables],
            resources=[*spec.resources, *own.resources],
        )
    return spec, layout


def _spec_of(features: Any, outputs: Any) -> ServingSpec:
    spec = keras_models.serving_spec(functional(graphs.used_inputs(features, outputs), outputs))
    # A Keras model does not list the variables that were given straight to `keras.ops`.
    variables = [*spec.variables, *graphs.variables_of(graphs.walk(outputs)[0])]
    return dataclasses.replace(spec, variables=graphs.distinct(variables))
