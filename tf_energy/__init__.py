"""Monotone lattices, restricted Boltzmann machines and AdaNet on TensorFlow and Keras 3."""

from tf_energy import adanet, automl, estimator, lattice, rbm, serving
from tf_energy.serving import export

__version__ = "0.2.1"
__all__ = ["__version__", "adanet", "automl", "estimator", "export", "lattice", "rbm", "serving"]
