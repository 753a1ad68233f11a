"""`lattice.certify`."""

from __future__ import annotations

from typing import Any

from tf_energy.lattice.certificate.facts import facts_of
from tf_energy.lattice.certificate.records import Certificate


def certify(model: Any) -> Certificate:
    """Proves the declared rules of a layer, a Keras model or a fitted estimator."""
    model = getattr(model, "model_", model)
    facts = facts_of(model, None)
    if facts is None:
        raise TypeError(f"`model` of certify must have shape rules; got {type(model).__name__}.")
    return Certificate(model.name, tuple(facts.entries))
