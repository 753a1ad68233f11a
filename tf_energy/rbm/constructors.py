"""Models with names of their own, and changes of unit type.

For binary units and spins in both layers, an integer or a tuple of them in place of fields is the
shape of that layer. The dtype is float64 if any array is, and otherwise float32.
"""

from __future__ import annotations

import numbers
from typing import Any, TypeVar

import numpy as np

from tf_energy.rbm.arrays import float_dtype
from tf_energy.rbm.layers import Binary, Gaussian, Layer, Potts, PottsGumbel, Spin
from tf_energy.rbm.layers.base import looks_like_shape
from tf_energy.rbm.model import RBM, CenteredRBM, StandardizedRBM, check_model

Model = TypeVar("Model", bound=RBM)


def BinaryRBM(a: Any, b: Any, w: Any = None, *, dtype: Any = None) -> RBM:
    """Returns a model of binary units with fields `a` and `b`, or with that many units."""
    return RBM(*_layers(Binary, a, b, w, dtype), w)


def SpinRBM(a: Any, b: Any, w: Any = None, *, dtype: Any = None) -> RBM:
    """Returns a model of spins with fields `a` and `b`, or with that many spins."""
    return RBM(*_layers(Spin, a, b, w, dtype), w)


def CenteredBinaryRBM(
    a: Any, b: Any, w: Any = None, offset_v: Any = 0.0, offset_h: Any = 0.0, *, dtype: Any = None
) -> CenteredRBM:
    """Returns a `BinaryRBM` with offsets."""
    return CenteredRBM(*_layers(Binary, a, b, w, dtype), w, offset_v, offset_h)


def BinaryStandardizedRBM(
    a: Any, b: Any, w: Any = None, *gauge: Any, dtype: Any = None, **named_gauge: Any
) -> StandardizedRBM:
    """Returns a `BinaryRBM` with `offset_v`, `offset_h`, `scale_v` and `scale_h`."""
    return StandardizedRBM(*_layers(Binary, a, b, w, dtype), w, *gauge, **named_gauge)


def SpinStandardizedRBM(
    a: Any, b: Any, w: Any = None, *gauge: Any, dtype: Any = None, **named_gauge: Any
) -> StandardizedRBM:
    """Returns a `SpinRBM` with `offset_v`, `offset_h`, `scale_v` and `scale_h`."""
    return StandardizedRBM(*_layers(Spin, a, b, w, dtype), w, *gauge, **named_gauge)


def GaussianRBM(
    theta_v: Any, gamma_v: Any, theta_h: Any, gamma_h: Any, w: Any = None, *, dtype: Any = None
) -> RBM:
    """Returns a model with Gaussian units in both layers."""
    dtype = float_dtype([theta_v, gamma_v, theta_h, gamma_h, w], dtype)
    return RBM(Gaussian(theta_v, gamma_v, dtype=dtype), Gaussian(theta_h, gamma_h, dtype=dtype), w)


def HopfieldRBM(
    g: Any, theta: Any = None, gamma: Any = 1.0, w: Any = None, *, dtype: Any = None
) -> RBM:
    """Returns a model with spins in fields `g`, and Gaussian hidden units.

    Call it as `HopfieldRBM(g, theta, gamma, w)`, or as `HopfieldRBM(g, w)` for standard units.
    """
    if w is None:
        theta, w = None, theta
    if w is None:
        raise TypeError("HopfieldRBM takes (g, w) or (g, theta, gamma, w); got no weights.")
    dtype = float_dtype([g, theta, gamma, w], dtype)
    shape = np.shape(w)[len(np.shape(g)) :]
    hidden = Gaussian(0.0 if theta is None else theta, gamma, shape=shape, dtype=dtype)
    return RBM(Spin(theta=g, dtype=dtype), hidden, w)


def potts_to_gumbel(model: Model) -> Model:
    """Returns a new model in which every Potts layer is a PottsGumbel layer."""
    return _with_potts_as(PottsGumbel, model)


def gumbel_to_potts(model: Model) -> Model:
    """Returns a new model in which every PottsGumbel layer is a Potts layer."""
    return _with_potts_as(Potts, model)


def _with_potts_as(kind: type[Potts], model: Model) -> Model:
    check_model(model, "a conversion")
    layers = {"visible": model.visible, "hidden": model.hidden}
    changed = {
        k: kind.view(theta=x.theta, **dict(x.structure().constants))
        for k, x in layers.items()
        if isinstance(x, Potts)
    }
    return model.replace(**changed).copy()


def _layers(kind: type[Layer], a: Any, b: Any, w: Any, dtype: Any) -> tuple[Layer, Layer]:
    dtype = float_dtype([a, b, w], dtype)

    def layer(x: Any) -> Layer:
        sized = isinstance(x, numbers.Integral) or looks_like_shape(x)
        return kind(shape=x, dtype=dtype) if sized else kind(theta=x, dtype=dtype)

    return layer(a), layer(b)
