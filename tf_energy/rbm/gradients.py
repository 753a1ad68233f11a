"""Gradients of the free energy and of the penalties."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import tensorflow as tf

from tf_energy._checks import check_number, invalid
from tf_energy.rbm import arrays
from tf_energy.rbm.energy import Energy
from tf_energy.rbm.layers.base import Parameters


class Gradient(NamedTuple):
    """A gradient with respect to the parameters of a model.

    Attributes:
        visible, hidden: For each of the layer's parameters, by name, a tensor of the layer's shape.
        w: For the weights, shaped like them.
    """

    visible: Parameters
    hidden: Parameters
    w: tf.Tensor

    def leaves(self, model: Energy) -> list[tf.Tensor]:
        """Returns the tensors in the order of `model.leaves()`, which offsets and scales end."""
        visible = (self.visible[name] for name in model.visible.parameters)
        return [*visible, *(self.hidden[name] for name in model.hidden.parameters), self.w]


def summed_free_energy_gradient(
    model: Energy, v: tf.Tensor, inputs: tf.Tensor, weights: tf.Tensor
) -> Gradient:
    """Returns the gradient of `weights @ free_energy(v)`.

    Args:
        model: The model.
        v: Visible states, `(rows, *visible.shape)`.
        inputs: `model.inputs_h_from_v(v)`.
        weights: `(rows,)`, of either sign, so that data and chains can share one pass.
    """
    visible, hidden = model.visible, model.hidden
    left = arrays.to_matrix(model.standardized_v(v), visible.shape)
    right = arrays.to_matrix(model.standardized_h(hidden.mean_from_inputs(inputs)), hidden.shape)
    couplings = arrays.product(left, -weights[:, None] * right, model.w.dtype, "a")
    return Gradient(
        visible.summed_energy_gradient(v, weights),
        hidden.summed_cgf_gradient(inputs, -weights),
        tf.reshape(couplings, model.w.shape),
    )


@dataclasses.dataclass(frozen=True)
class Penalties:
    """The strengths of the four penalties.

    With weights `W`, visible fields `theta` and `N` visible entries, the total is
    `l2_fields sum(theta^2) / 2 + l1_weights sum|W| + l2_weights sum(W^2) / 2
    + l2l1_weights sum_hidden (sum_visible |W|)^2 / 2N`.
    """

    l2_fields: float = 0.0
    l1_weights: float = 0.0
    l2_weights: float = 0.0
    l2l1_weights: float = 0.0

    def strengths(self, owner: str = "Penalties") -> dict[str, float]:
        """Returns the strengths that are not zero, by name."""
        names = (field.name for field in dataclasses.fields(Penalties))
        checked = {name: check_number(name, owner, getattr(self, name), 0) for name in names}
        return {name: strength for name, strength in checked.items() if strength}


def regularize(
    gradient: Gradient, model: Energy, *, regularize_unstandardized: bool = True, **penalties: float
) -> Gradient:
    """Adds the gradient of the penalties, for a training loop of your own.

    >>> from tf_energy import rbm
    >>> model = rbm.BinaryRBM(1, 1, [[2.0]])
    >>> gradient = rbm.Gradient({"theta": [0.0]}, {"theta": [0.0]}, [[1.0]])
    >>> rbm.regularize(gradient, model, l2_weights=0.25).w.numpy().tolist()
    [[1.5]]

    Args:
        gradient: Such as `model.free_energy_gradient` returns.
        model: The model that it belongs to.
        regularize_unstandardized: As for `pcd`.
        **penalties: `l2_fields`, `l1_weights`, `l2_weights` and `l2l1_weights`, as for `pcd`.

    Returns:
        A new gradient of the same shapes.
    """
    if not isinstance(gradient, Gradient):
        raise invalid("gradient", "regularize", "a Gradient", gradient)
    strengths = Penalties(**penalties).strengths("regularize")
    return add_penalties(gradient, model.snapshot(), strengths, regularize_unstandardized)


def add_penalties(
    gradient: Gradient, model: Energy, strengths: dict[str, tf.Tensor], on_plain_model: bool
) -> Gradient:
    """As `regularize`, for strengths that may be tensors. An absent name costs nothing.

    Unless `on_plain_model`, they act on `w` and `theta` as the model stores them.
    """
    target = model.plain() if on_plain_model else model
    visible, w, terms = dict(gradient.visible), target.w, []
    if "l1_weights" in strengths:
        terms.append(strengths["l1_weights"] * tf.sign(w))
    if "l2_weights" in strengths:
        terms.append(strengths["l2_weights"] * w)
    if "l2l1_weights" in strengths:
        mean_size = tf.reduce_mean(tf.abs(w), list(range(len(model.visible.shape))))
        terms.append(strengths["l2l1_weights"] * mean_size * tf.sign(w))
    if "l2_fields" in strengths:
        for name in model.visible.field_names:
            pull = strengths["l2_fields"] * getattr(target.visible, name)
            visible[name] += pull
            if on_plain_model and model.offset_h is not None:
                # The plain field is `theta - W offset_h`.
                terms.append(-model.along_visible(pull) * model.offset_h)
    if not terms:
        return gradient._replace(visible=visible)
    total = model.unscaled(tf.add_n(terms)) if on_plain_model else tf.add_n(terms)
    return Gradient(visible, gradient.hidden, gradient.w + total)
