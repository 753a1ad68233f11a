"""Models with names of their own, and changes of unit type."""

from __future__ import annotations

import numbers

import numpy as np
from numpy.typing import ArrayLike

from tf_energy.rbm.arrays import DType, float_dtype
from tf_energy.rbm.layers import Binary, Gaussian, Layer, Potts, PottsGumbel, Spin
from tf_energy.rbm.layers.base import looks_like_shape
from tf_energy.rbm.model import RBM, CenteredRBM, Model, StandardizedRBM, check_model


def BinaryRBM(
    a: ArrayLike, b: ArrayLike, w: ArrayLike | None = None, *, dtype: DType = None
) -> RBM:
    """Builds a model whose units are all 0 or 1.

    >>> from tf_energy import rbm
    >>> rbm.BinaryRBM((28, 28), 100)
    RBM(Binary(shape=(28, 28)), Binary(shape=(100,)))

    Args:
        a, b: The fields of the visible and the hidden layer. An integer or a tuple of them is
            instead the layer's shape, with zero fields.
        w: The weights, `(*visible.shape, *hidden.shape)`; zero by default.
        dtype: float32 or float64; by default float64 if any array is.

    Returns:
        An `RBM` of two `Binary` layers.
    """
    return RBM(*_layers(Binary, a, b, w, dtype), w)


def SpinRBM(a: ArrayLike, b: ArrayLike, w: ArrayLike | None = None, *, dtype: DType = None) -> RBM:
    """Builds a model whose units are all -1 or 1.

    >>> from tf_energy import rbm
    >>> model = rbm.SpinRBM(2, 1, w=[[1.0], [1.0]])
    >>> float(model.energy([1, 1], [1])), float(model.energy([1, -1], [1]))
    (-2.0, 0.0)

    Args:
        a, b: The fields of the visible and the hidden layer. An integer or a tuple of them is
            instead the layer's shape, with zero fields.
        w: The weights, `(*visible.shape, *hidden.shape)`; zero by default.
        dtype: float32 or float64; by default float64 if any array is.

    Returns:
        An `RBM` of two `Spin` layers.
    """
    return RBM(*_layers(Spin, a, b, w, dtype), w)


def CenteredBinaryRBM(
    a: ArrayLike,
    b: ArrayLike,
    w: ArrayLike | None = None,
    offset_v: ArrayLike = 0.0,
    offset_h: ArrayLike = 0.0,
    *,
    dtype: DType = None,
) -> CenteredRBM:
    """Builds a binary model with offsets, which usually trains better than a plain one.

    >>> from tf_energy import rbm
    >>> rbm.CenteredBinaryRBM(2, 1, offset_v=0.5).offset_v.numpy().tolist()
    [0.5, 0.5]

    Args:
        a, b: The fields of the visible and the hidden layer. An integer or a tuple of them is
            instead the layer's shape, with zero fields.
        w: The weights, `(*visible.shape, *hidden.shape)`; zero by default.
        offset_v, offset_h: What the weights see subtracted from each layer's units: a number, or an
            array of the layer's shape.
        dtype: float32 or float64; by default float64 if any array is.

    Returns:
        A `CenteredRBM` of two `Binary` layers.
    """
    return CenteredRBM(*_layers(Binary, a, b, w, dtype), w, offset_v, offset_h)


def BinaryStandardizedRBM(
    a: ArrayLike,
    b: ArrayLike,
    w: ArrayLike | None = None,
    offset_v: ArrayLike = 0.0,
    offset_h: ArrayLike = 0.0,
    scale_v: ArrayLike = 1.0,
    scale_h: ArrayLike = 1.0,
    *,
    dtype: DType = None,
) -> StandardizedRBM:
    """Builds a binary model with offsets and scales.

    Args:
        a, b: The fields of the visible and the hidden layer. An integer or a tuple of them is
            instead the layer's shape, with zero fields.
        w: The weights, `(*visible.shape, *hidden.shape)`; zero by default.
        offset_v, offset_h: What the weights see subtracted from each layer's units: a number, or an
            array of the layer's shape.
        scale_v, scale_h: What they are then divided by. Positive, and shaped like the offsets.
        dtype: float32 or float64; by default float64 if any array is.

    Returns:
        A `StandardizedRBM` of two `Binary` layers.
    """
    return StandardizedRBM(
        *_layers(Binary, a, b, w, dtype), w, offset_v, offset_h, scale_v, scale_h
    )


def SpinStandardizedRBM(
    a: ArrayLike,
    b: ArrayLike,
    w: ArrayLike | None = None,
    offset_v: ArrayLike = 0.0,
    offset_h: ArrayLike = 0.0,
    scale_v: ArrayLike = 1.0,
    scale_h: ArrayLike = 1.0,
    *,
    dtype: DType = None,
) -> StandardizedRBM:
    """Builds a model of spins with offsets and scales.

    Args:
        a, b: The fields of the visible and the hidden layer. An integer or a tuple of them is
            instead the layer's shape, with zero fields.
        w: The weights, `(*visible.shape, *hidden.shape)`; zero by default.
        offset_v, offset_h: What the weights see subtracted from each layer's units: a number, or an
            array of the layer's shape.
        scale_v, scale_h: What they are then divided by. Positive, and shaped like the offsets.
        dtype: float32 or float64; by default float64 if any array is.

    Returns:
        A `StandardizedRBM` of two `Spin` layers.
    """
    return StandardizedRBM(*_layers(Spin, a, b, w, dtype), w, offset_v, offset_h, scale_v, scale_h)


def GaussianRBM(
    theta_v: ArrayLike,
    gamma_v: ArrayLike,
    theta_h: ArrayLike,
    gamma_h: ArrayLike,
    w: ArrayLike | None = None,
    *,
    dtype: DType = None,
) -> RBM:
    """Builds a model whose joint distribution is a multivariate normal.

    >>> from tf_energy import rbm
    >>> rbm.GaussianRBM([0.0, 0.0], 1.0, [0.0], 4.0)
    RBM(Gaussian(shape=(2,)), Gaussian(shape=(1,)))

    Args:
        theta_v, gamma_v: The fields and precisions of the visible layer. One may be a number.
        theta_h, gamma_h: Those of the hidden layer.
        w: The weights, `(*visible.shape, *hidden.shape)`; zero by default.
        dtype: float32 or float64; by default float64 if any array is.

    Returns:
        An `RBM` of two `Gaussian` layers.
    """
    dtype = float_dtype([theta_v, gamma_v, theta_h, gamma_h, w], dtype)
    return RBM(Gaussian(theta_v, gamma_v, dtype=dtype), Gaussian(theta_h, gamma_h, dtype=dtype), w)


def HopfieldRBM(
    g: ArrayLike,
    theta: ArrayLike | None = None,
    gamma: ArrayLike = 1.0,
    w: ArrayLike | None = None,
    *,
    dtype: DType = None,
) -> RBM:
    """Builds a Hopfield network: spins, with a Gaussian hidden unit for each pattern.

    Call it as `HopfieldRBM(g, theta, gamma, w)`, or as `HopfieldRBM(g, w)` for standard units.

    >>> from tf_energy import rbm
    >>> patterns = [[1.0, 1.0], [1.0, -1.0], [-1.0, 1.0]]  # One in each column.
    >>> rbm.HopfieldRBM([0.0, 0.0, 0.0], patterns)
    RBM(Spin(shape=(3,)), Gaussian(shape=(2,)))

    Args:
        g: The fields of the spins.
        theta, gamma: The fields and precisions of the hidden units.
        w: The patterns, `(*g.shape, *hidden.shape)`.
        dtype: float32 or float64; by default float64 if any array is.

    Returns:
        An `RBM` of a `Spin` and a `Gaussian` layer.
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
    """Makes every Potts layer sample by the Gumbel-max trick.

    >>> from tf_energy import rbm
    >>> rbm.potts_to_gumbel(rbm.RBM(rbm.Potts(shape=(5, 4)), rbm.Binary(shape=(2,))))
    RBM(PottsGumbel(shape=(5, 4)), Binary(shape=(2,)))

    Args:
        model: Any model.

    Returns:
        A new model of the same kind and distribution.
    """
    return _with_potts_as(PottsGumbel, model)


def gumbel_to_potts(model: Model) -> Model:
    """Turns every `PottsGumbel` layer into a `Potts` layer.

    Args:
        model: Any model.

    Returns:
        A new model of the same kind and distribution.
    """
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


def _layers(
    kind: type[Layer], a: ArrayLike, b: ArrayLike, w: ArrayLike | None, dtype: DType
) -> tuple[Layer, Layer]:
    dtype = float_dtype([a, b, w], dtype)

    def layer(x: ArrayLike) -> Layer:
        sized = isinstance(x, numbers.Integral) or looks_like_shape(x)
        return kind(shape=x, dtype=dtype) if sized else kind(theta=x, dtype=dtype)

    return layer(a), layer(b)
