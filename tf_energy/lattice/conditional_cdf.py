"""A mean of steps whose places and widths are tensors, such as another model's outputs."""

from __future__ import annotations

from collections.abc import Sequence

from keras import ops

from tf_energy._checks import check_choice, check_integer, check_number, invalid
from tf_energy.lattice.ops.backend import (
    Tensor,
    in_one_call,
)
from tf_energy.lattice.ops.curves import ACTIVATIONS, REDUCTIONS, cdf
from tf_energy.lattice.symbolic import accepts_keras_tensors, as_floats

__all__ = ["cdf_fn"]


@accepts_keras_tensors
def cdf_fn(
    inputs: Tensor,
    location_parameters: Tensor,
    scaling_parameters: Tensor | None = None,
    units: int = 1,
    activation: str = "relu6",
    reduction: str = "mean",
    sparsity_factor: float = 1,
    scaling_exp_transform_multiplier: float | None = None,
    return_derived_parameters: bool = False,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """Averages `activation(scale * (input - location))` over some steps, then over the inputs.

    The result lies in `[0, 1]` and increases with each input whose scales are positive.

    Args:
        inputs: `(batch, input_dim)`.
        location_parameters: `(batch or 1, input_dim, steps, units // sparsity_factor)`.
        scaling_parameters: Broadcasts to the locations. By default 1.
        units: The number of outputs.
        activation: `"relu6"`, which rises from the location on, or `"sigmoid"`, centred on it.
        reduction: How the inputs are combined: `"mean"`, `"geometric_mean"` or `"none"`.
        sparsity_factor: Each unit sees one in this many inputs. Divides `input_dim` and `units`.
        scaling_exp_transform_multiplier: If given, the scales are `exp(this * scaling_parameters)`,
            and so positive.
        return_derived_parameters: Whether to return the locations and scales too.

    Returns:
        `(batch, units)`, or `(batch, input_dim // sparsity_factor, units)` with no reduction; or a
        tuple of that, the locations and the scales.

    >>> locations = ops.zeros((1, 1, 3, 1))  # Three steps at 0, for one input and one unit.
    >>> float(cdf_fn(ops.array([[0.0]]), locations, activation="sigmoid")[0, 0])
    0.5
    """
    x, locations, scales = as_floats(inputs, location_parameters, scaling_parameters)
    check_options("cdf_fn", units, activation, reduction, sparsity_factor)
    check_inputs("cdf_fn", x.shape, sparsity_factor)
    expected = x.shape[1], int(units // sparsity_factor)
    if (
        len(locations.shape) != 4
        or locations.shape[2] is None
        or tuple(locations.shape[1::2]) != expected
        or not _broadcasts(locations.shape[:1], x.shape[:1])
    ):
        allowed = f"of shape (batch or 1, {expected[0]}, steps, {expected[1]})"
        raise invalid("location_parameters", "cdf_fn", allowed, tuple(locations.shape))
    aligned = []
    if scales is not None:
        if not _broadcasts(scales.shape, [x.shape[0], *locations.shape[1:]]):
            allowed = f"of a shape that broadcasts to the locations, {tuple(locations.shape)}"
            raise invalid("scaling_parameters", "cdf_fn", allowed, tuple(scales.shape))
        if scaling_exp_transform_multiplier is not None:
            scales = ops.exp(scales * scaling_exp_transform_multiplier)
        aligned = [scales[(None,) * (4 - len(scales.shape)) + (...,)]]
    options = {"activation": activation, "reduction": reduction, "sparsity_factor": sparsity_factor}
    outputs = in_one_call(cdf, True, **options, epsilon=1e-8)(x, locations, *aligned)
    if return_derived_parameters:
        return outputs, locations, ops.ones_like(locations) if scales is None else scales
    return outputs


def check_options(
    owner: str, units: int, activation: str, reduction: str, sparsity_factor: float
) -> None:
    """Refuses bad values of the options that the layer and the function share."""
    check_choice("activation", owner, activation, ACTIVATIONS)
    check_choice("reduction", owner, reduction, REDUCTIONS)
    check_integer("units", owner, units)
    if units % check_number("sparsity_factor", owner, sparsity_factor, minimum=1):
        raise invalid("sparsity_factor", owner, f"a divisor of `units` ({units})", sparsity_factor)


def check_inputs(owner: str, shape: Sequence[int | None], sparsity_factor: float) -> None:
    """Refuses inputs that are not `(batch, a multiple of sparsity_factor)`."""
    if len(shape) != 2 or shape[1] is None:
        raise invalid("inputs", owner, "of shape (batch, input_dim)", tuple(shape))
    if shape[1] % sparsity_factor:
        allowed = f"a divisor of the {shape[1]} inputs"
        raise invalid("sparsity_factor", owner, allowed, sparsity_factor)


def _broadcasts(shape: Sequence[int | None], target: Sequence[int | None]) -> bool:
    pairs = zip(reversed(list(shape)), reversed(list(target)), strict=False)
    return len(shape) <= len(target) and all(None in (a, b) or a in (1, b) for a, b in pairs)
