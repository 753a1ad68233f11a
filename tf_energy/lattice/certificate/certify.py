"""`lattice.certify`: a fitted model is proved in `terms`, and a Keras model in `graph`."""

from __future__ import annotations

import dataclasses
import json

import keras

from tf_energy._checks import invalid
from tf_energy.lattice.certificate import terms
from tf_energy.lattice.certificate.graph import GraphWalk
from tf_energy.lattice.certificate.records import Certificate, Scope
from tf_energy.lattice.spec.fitted import FittedModel
from tf_energy.lattice.spec.quantiles import QuantileModel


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
        return Certificate(model.name, tuple(GraphWalk(model).entries()))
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


def certify_for_export(model: object) -> dict[str, str]:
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
