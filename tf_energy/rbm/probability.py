"""An RBM as a distribution of TensorFlow Probability, and its Gibbs sweep as a kernel."""

from __future__ import annotations

import math
from typing import NamedTuple

import tensorflow as tf
import tensorflow_probability as tfp

from tf_energy._checks import check_integer
from tf_energy.rbm import arrays
from tf_energy.rbm.layers import Discrete
from tf_energy.rbm.model import RBM, check_model
from tf_energy.rbm.sampling import draw_independent
from tf_energy.rbm.streams import Seed, Streams

_MOST_LISTED_STATES = 2**16
_no_autograph = tf.autograph.experimental.do_not_convert


class RBMDistribution(tfp.distributions.Distribution):
    """The law of a model's visible layer. It shares the model's variables.

    `log_prob` and `unnormalized_log_prob` are differentiable, and minus infinity outside the
    layer's domain. `sample` is exact if a discrete layer has at most 2^16 states. Otherwise each
    sample ends its own Gibbs chain, which is only as good as the model mixes.

    Args:
        model: The model.
        log_partition: Its `log Z`, such as `evidence` gives. By default `log_prob` computes the
            exact one in every call, and raises where that is out of reach.
        steps: The sweeps of each Gibbs chain.
        validate_args: As for any distribution.
        allow_nan_stats: As for any distribution.
        name: As for any distribution.

    Example:
        >>> from tf_energy import rbm
        >>> law = rbm.RBMDistribution(rbm.BinaryRBM(3, 2))
        >>> round(float(law.prob([1.0, 0.0, 1.0])), 3)
        0.125
    """

    def __init__(
        self,
        model: RBM,
        log_partition: float | tf.Tensor | None = None,
        steps: int = 1000,
        validate_args: bool = False,
        allow_nan_stats: bool = True,
        name: str = "RBMDistribution",
    ) -> None:
        parameters = dict(locals())
        check_model(model, "RBMDistribution")
        if log_partition is not None:
            arrays.finite_array("log_partition", "RBMDistribution", log_partition, (), model.dtype)
        self._model, self._log_partition = model, log_partition
        self._steps = check_integer("steps", "RBMDistribution", steps)
        super().__init__(
            dtype=model.dtype,
            reparameterization_type=tfp.distributions.NOT_REPARAMETERIZED,
            validate_args=validate_args,
            allow_nan_stats=allow_nan_stats,
            parameters=parameters,
            name=name,
        )

    @property
    def model(self) -> RBM:
        """The model."""
        return self._model

    @classmethod
    def _parameter_properties(
        cls, dtype: tf.DType, num_classes: int | None = None
    ) -> dict[str, object]:
        return {}

    def _batch_shape(self) -> tf.TensorShape:
        return tf.TensorShape([])

    def _event_shape(self) -> tf.TensorShape:
        return tf.TensorShape(self._model.visible.shape)

    @_no_autograph
    def _unnormalized_log_prob(self, value: tf.Tensor) -> tf.Tensor:
        log_weight = -self._model.free_energy(value)
        return tf.where(self._model.visible.contains(value), log_weight, -math.inf)

    @_no_autograph
    def _log_prob(self, value: tf.Tensor) -> tf.Tensor:
        log_z = self._model.log_partition() if self._log_partition is None else self._log_partition
        return self._unnormalized_log_prob(value) - arrays.as_float(log_z, self.dtype)

    @_no_autograph
    def _sample_n(self, n: int | tf.Tensor, seed: Seed = None) -> tf.Tensor:
        model, streams = self._model, Streams.from_seed(seed)
        if (v := _exact_draws(model, n, streams)) is not None:
            return v
        if (h := _exact_draws(model.mirrored(), n, streams)) is not None:
            return model.sample_v_from_h(h, streams.fold(1))
        v = draw_independent(model.visible, n, streams.fold(0))
        return model.sample_v_from_v(v, self._steps, streams.fold(1))


class GibbsResults(NamedTuple):
    """What a `GibbsKernel` reports of a state.

    Attributes:
        target_log_prob: Minus its free energy, `(*batch,)`.
    """

    target_log_prob: tf.Tensor


class GibbsKernel(tfp.mcmc.TransitionKernel):
    """Gibbs sweeps `v -> h -> v` on states `(*chains, *visible.shape)` of the model's dtype.

    Args:
        model: The model.
        steps: The sweeps in one step of the kernel.

    Example:
        >>> import tensorflow as tf
        >>> from tf_energy import rbm
        >>> kernel, v = rbm.GibbsKernel(rbm.BinaryRBM(3, 2), steps=5), tf.zeros((4, 3))
        >>> kernel.one_step(v, kernel.bootstrap_results(v), seed=0)[0].shape
        TensorShape([4, 3])
    """

    def __init__(self, model: RBM, steps: int = 1) -> None:
        check_model(model, "GibbsKernel")
        self._model, self._steps = model, check_integer("steps", "GibbsKernel", steps)

    @property
    def parameters(self) -> dict[str, object]:
        """The arguments, from which `copy` builds a new kernel."""
        return {"model": self._model, "steps": self._steps}

    @property
    def is_calibrated(self) -> bool:
        """True: the sweeps need no Metropolis correction."""
        return True

    @_no_autograph
    def one_step(
        self, current_state: tf.Tensor, previous_kernel_results: GibbsResults, seed: Seed = None
    ) -> tuple[tf.Tensor, GibbsResults]:
        """Advances the chains by `steps` sweeps.

        Args:
            current_state: Visible states, `(*chains, *visible.shape)`.
            previous_kernel_results: Not needed, since every sweep is accepted.
            seed: The same seed gives the same result.

        Returns:
            The next state and its results.
        """
        state = self._model.sample_v_from_v(current_state, self._steps, seed)
        return state, self.bootstrap_results(state)

    @_no_autograph
    def bootstrap_results(self, init_state: tf.Tensor) -> GibbsResults:
        """Scores a state, as a chain's first results.

        Args:
            init_state: Visible states, `(*chains, *visible.shape)`.

        Returns:
            Its unnormalized log-probability.
        """
        return GibbsResults(-self._model.free_energy(init_state))


def _exact_draws(model: RBM, count: int | tf.Tensor, streams: Streams) -> tf.Tensor | None:
    """Draws from a list of all visible states, or returns None if there are too many."""
    if not isinstance(model.visible, Discrete) or model.visible.num_states > _MOST_LISTED_STATES:
        return None
    states = model.visible.collect_states()
    cumulative = tf.cumsum(tf.nn.softmax(-tf.cast(model.free_energy(states), tf.float64)))
    uniform = streams.fold(0).split(count).uniform((), tf.float64) * cumulative[-1]
    return tf.gather(states, tf.searchsorted(cumulative, uniform))
