"""`lattice.certify`."""

from __future__ import annotations

import json
from typing import Any

import keras

from tf_energy._checks import invalid
from tf_energy.lattice.certificate.records import Certificate, Entry, Scope, Status
from tf_energy.lattice.certificate.tracer import Tracer, known_facts


def certify(model: Any) -> Certificate:
    """Proves from the weights, for all inputs, each rule that a model declares.

    Args:
        model: A built layer, a Keras model, or a fitted estimator.

    Returns:
        A verdict on each rule: it holds, is violated, or cannot be proved.
    """
    if not isinstance(model, keras.Layer):
        inner = getattr(model, "model_" if hasattr(model, "model_") else "model", None)
        if not isinstance(inner, keras.Layer):
            raise TypeError(
                "`model` of certify must be a Keras layer or model, or a fitted estimator; "
                f"got {type(model).__name__}."
            )
        model = inner
    if not model.built:
        raise invalid("model", "certify", "built, so that it has weights", model.name)
    facts = known_facts(model, None)
    if facts is not None:
        return Certificate(model.name, tuple(facts.entries))
    tracer = Tracer(model)
    entries = tracer.entries()
    if not tracer.met_rules:
        why = "it has no shape-constrained layer"
        entries = [
            Entry(
                "shape", "any shape rule", model.name, Status.UNPROVEN, Scope.END_TO_END, detail=why
            )
        ]
    return Certificate(model.name, tuple(entries))


def certificate_assets(model: keras.Model) -> dict[str, str]:
    """Returns the certificate as a file for an export.

    Raises:
        ValueError: The weights break a rule. A rule that merely lacks a proof is filed as such.
    """
    certificate = certify(model)
    if certificate.violations:
        raise ValueError(f"The model breaks its rules, so it is not exported.\n{certificate}")
    return {"certificate.json": json.dumps(certificate.to_dict(), indent=2)}
