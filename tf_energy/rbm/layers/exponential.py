"""Layers whose energy is linear in a few statistics, as all the built-in ones are."""

from __future__ import annotations

from typing import Any, Self

import tensorflow as tf

from tf_energy.rbm import arrays
from tf_energy.rbm.layers.base import Layer, Moments, Parameters


class ExponentialFamily(Layer):
    """A layer whose energy is linear in its statistics, so that moments determine gradients."""

    def _coefficients(self) -> Moments:
        """What multiplies each statistic in the energy."""
        raise NotImplementedError

    def _energies(self, x: tf.Tensor) -> tf.Tensor:
        return self._linear_energies(self._statistics(x))

    def energy_above(self, other: Self, x: tf.Tensor) -> tf.Tensor:
        pairs = zip(self._coefficients(), other._coefficients(), strict=True)
        terms = [(a - b) * slot for (a, b), slot in zip(pairs, self._statistics(x), strict=True)]
        return arrays.sum_last(tf.add_n(terms), len(self.shape))

    def energy_gradient_from_moments(self, moments: Any) -> Parameters:
        """Returns the gradient of the mean energy, each of shape `(*batch, *shape)`."""
        return self._gradient_at(self._slots(moments))

    def cgfs_gradient(self, inputs: Any = 0.0) -> Parameters:
        return self._gradient_at([-slot for slot in self._moments(self._inputs(inputs))])

    def summed_energy_gradient(self, x: tf.Tensor, weights: tf.Tensor) -> Parameters:
        return self._summed_gradient(self._statistics(x), weights)

    def summed_cgf_gradient(self, inputs: tf.Tensor, weights: tf.Tensor) -> Parameters:
        return self._summed_gradient(self._moments(inputs), -weights)

    def _summed_gradient(self, moments: Moments, weights: tf.Tensor) -> Parameters:
        return self._gradient_at([arrays.weighted_sum(m, weights, self.shape) for m in moments])

    def _gradient_at(self, moments: Moments) -> Parameters:
        return self._spread_over(moments[0])._gradient(lambda unit: unit._linear_energies(moments))

    def _linear_energies(self, moments: Moments) -> tf.Tensor:
        return tf.add_n([c * m for c, m in zip(self._coefficients(), moments, strict=True)])
