"""What the exports accept."""

from __future__ import annotations

from tf_energy._checks import best_of_search
from tf_energy.lattice.spec.fitted import FittedModel


def fitted_of(owner: str, model: object) -> FittedModel:
    """Returns the arrays of an estimator, a premade model, or a search over either."""
    model = best_of_search(owner, model)
    if hasattr(model, "named_steps"):
        raise TypeError(
            f"`model` of {owner} must not be a Pipeline, whose Python steps cannot be exported. "
            "Pass its last step, `pipeline[-1]`, and give that the transformed columns."
        )
    fitted = getattr(model, "fitted_", model)
    for holder in (model, getattr(model, "model", None)):  # A canned estimator holds a model.
        if callable(read := getattr(holder, "fitted", None)):
            fitted = read()
    if not isinstance(fitted, FittedModel):
        raise TypeError(
            f"`model` of {owner} must be a lattice estimator that was fitted, or a premade model; "
            f"got {type(model).__name__}."
        )
    return fitted
