"""Unit types."""

from tf_energy.rbm.layers.base import ExponentialFamily, Layer
from tf_energy.rbm.layers.continuous import Gaussian, ReLU, dReLU, nsReLU, pReLU, xReLU
from tf_energy.rbm.layers.discrete import Binary, Discrete, Potts, PottsGumbel, Spin

__all__ = [
    "Binary",
    "Discrete",
    "ExponentialFamily",
    "Gaussian",
    "Layer",
    "Potts",
    "PottsGumbel",
    "ReLU",
    "Spin",
    "dReLU",
    "nsReLU",
    "pReLU",
    "xReLU",
]
