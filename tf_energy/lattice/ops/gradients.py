"""Letting adaptive optimizers reach the constrained optimum.

Adam rescales each weight's gradient on its own. When a rule presses two weights together, both
then push equally hard however unequal their gradients are, and projected steps come to rest away
from the optimum. Removing the gradient's component normal to the active rules cures this: the
projected gradient vanishes exactly at the optimum, under any rescaling.

It also frees a projection to measure distance in whichever coordinates make it cheap, such as a
curve's outputs or its rises, provided that the normal component is found in the same ones.
"""

from __future__ import annotations

from collections.abc import Callable

from keras import ops

from tf_energy.lattice.ops.backend import (
    Gradient,
    Tensor,
    Transform,
    as_tensor,
    custom_gradient,
    summed_over_replicas,
)
from tf_energy.lattice.ops.products import column_maxima, column_sums

# Maps `(weights, columns)` and their gradient to its part that points out of the feasible set.
NormalComponent = Callable[[Tensor, Tensor], Tensor]

# A rule is active if it lies within a step of this share of the weights' spread. The longer one
# suits rules that overlap, of which a step that leaves one soon meets another.
SHORT_REACH, LONG_REACH = 3e-3, 0.1


def normal_component(
    project: Transform,
    offset_rows: int = 0,
    least_spread: float = 1e-12,
    reach: float = SHORT_REACH,
    crowded: bool = False,
) -> NormalComponent:
    """Returns the function that finds how much of a small step `project` would undo.

    Args:
        project: A projection, which need not be exact.
        offset_rows: Leading rows that hold a level, not a shape, and so say nothing of the spread.
        least_spread: Added to the spread. Weights of a known scale can say what counts as flat.
        reach: The length of that step, as a share of the spread.
        crowded: Whether many more rules meet at a point than it has weights. Long steps then bounce
            from one to another, unless the gradient keeps pressing on them. So it keeps as much of
            its normal component as it has of the rest, which still vanishes at the optimum.
    """

    def normal(weights: Tensor, gradient: Tensor) -> Tensor:
        # A graph may not know the shape of a gradient.
        shape, gradient = weights[offset_rows:], ops.reshape(gradient, weights.shape)
        spread = column_maxima(shape) + column_maxima(-shape)
        spread = spread + 0.01 * column_maxima(ops.abs(weights)) + least_spread
        per_step = column_maxima(ops.abs(gradient)) / (reach * spread)
        stepped = weights - ops.divide_no_nan(gradient, per_step)
        # No projection removes more than the whole gradient, unless the weights start infeasible.
        limit = ops.sqrt(column_sums(gradient * gradient))
        outwards = ops.clip((project(stepped) - stepped) * per_step, -limit, limit)
        if not crowded:
            return outwards
        rest, whole = (column_sums(part * part) for part in (gradient - outwards, outwards))
        return outwards * ops.relu(1 - ops.sqrt(ops.divide_no_nan(rest, whole)))

    return normal


def with_projected_gradient(
    weights: Tensor, normal: Callable[..., Tensor] | None, *partners: Tensor
) -> Tensor:
    """Returns the value of `weights`, with a gradient that omits its `normal` component, if any.

    `normal` is given the weights, their gradient, and any `partners` on which the rules depend.
    """
    if normal is None:
        return as_tensor(weights)

    @custom_gradient
    def identity(weights: Tensor, *others: Tensor) -> tuple[Tensor, Gradient]:
        def gradient(upstream: Tensor) -> tuple[Tensor, ...]:
            # The normal component is not a sum over rows.
            whole, replicas = summed_over_replicas(ops.stop_gradient(upstream), weights)
            outwards = normal(ops.stop_gradient(weights), whole, *others)
            return upstream - outwards / replicas, *map(ops.zeros_like, others)

        return weights, gradient

    return identity(as_tensor(weights), *map(ops.stop_gradient, partners))


@custom_gradient
def without_nan_gradient(outputs: Tensor) -> tuple[Tensor, Gradient]:
    """Returns `outputs`. A row whose gradient is NaN, as for a missing label, then passes none."""
    return outputs, lambda upstream: (ops.where(ops.isnan(upstream), 0.0, upstream),)
