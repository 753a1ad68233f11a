"""The three kinds of model: an energy with variables, samplers and likelihoods."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from tf_energy._checks import invalid
from tf_energy._runtime import padded_size, require_tensorflow
from tf_energy.rbm import arrays, likelihood, sampling, serving
from tf_energy.rbm.alphabets import Labels
from tf_energy.rbm.energy import Energy, States, checked_gauge, map_rows
from tf_energy.rbm.gradients import Gradient, summed_free_energy_gradient
from tf_energy.rbm.layers import Layer, Potts
from tf_energy.rbm.streams import Seed, Streams
from tf_energy.rbm.views import run
from tf_energy.serving import ServingSpec


def _or_from_model(initializer: Callable[..., None]) -> Callable[..., None]:
    """Lets a model stand for the first three arguments, `visible`, `hidden` and `w`."""

    @functools.wraps(initializer)
    def initialize(self: RBM, *args: object, **kwargs: object) -> None:
        if args and isinstance(model := args[0], RBM):
            args = model.visible, model.hidden, model.w, *args[1:]
        initializer(self, *args, **kwargs)

    return initialize


class RBM(Energy):
    """A restricted Boltzmann machine: `E(v, h) = U(v) + U(h) - v w h`.

    In all methods, `v` has shape `(*batch, *visible.shape)` and `h` has shape
    `(*batch, *hidden.shape)`, as arrays or tensors of any numeric dtype. A model of a sequence
    family also takes an `Alignment`, a string or a list of strings for `v`. `sample_weight` has a
    positive number for each row, `(*batch,)`, and the same `seed` gives the same draws. Results are
    tensors of the model's dtype.

    In each kind of model, another model may stand for the first three arguments, as in
    `CenteredRBM(model, offset_v, offset_h)`. The two then share their layers and weights.

    >>> from tf_energy import rbm
    >>> model = rbm.RBM(rbm.Binary(shape=(2,)), rbm.Gaussian(shape=(1,)), w=[[1.0], [2.0]])
    >>> model.inputs_h_from_v([[1, 0], [1, 1]]).numpy().tolist()
    [[1.0], [3.0]]
    >>> float(model.energy([1, 1], [2.0]))
    -4.0

    Args:
        visible: The visible layer. The model holds it, not a copy.
        hidden: The hidden layer, of the same dtype.
        w: The weights, `(*visible.shape, *hidden.shape)`; zero by default. A variable is shared.
    """

    @_or_from_model
    def __init__(self, visible: Layer, hidden: Layer, w: ArrayLike | None = None) -> None:
        require_tensorflow("An RBM")
        super().__init__()
        owner = type(self).__name__
        for argument, layer in (("visible", visible), ("hidden", hidden)):
            if not isinstance(layer, Layer):
                raise invalid(argument, owner, "a layer, such as Binary(shape=(100,))", layer)
        if hidden is visible:
            raise invalid("hidden", owner, "a layer other than `visible`", hidden)
        visible.settle_dtype(hidden)
        hidden.settle_dtype(visible)
        if hidden.dtype != visible.dtype:
            allowed = f"{visible.dtype.name} like `visible` (layers take `dtype=`)"
            raise invalid("hidden", owner, allowed, hidden.dtype.name)
        self.visible, self.hidden = visible, hidden
        shape = visible.shape + hidden.shape
        values = arrays.finite_array("w", owner, 0.0 if w is None else w, shape, visible.dtype)
        shared = isinstance(w, tf.Variable) and (w.dtype, w.shape) == (values.dtype, values.shape)
        self.w = w if shared else self._variable("w", values)

    @property
    def alphabet(self) -> str | None:
        """The letters of the visible colours, in order, if the model knows them."""
        return self.visible.labels.alphabet if self.visible.labels else None

    @property
    def site_numbers(self) -> np.ndarray | None:
        """The residue number of each visible site, `(L,)`, if the model knows them."""
        numbers = self.visible.labels and self.visible.labels.site_numbers
        return None if numbers is None else np.array(numbers)

    def set_alphabet(self, alphabet: str, site_numbers: ArrayLike | None = None) -> None:
        """Says which letter each visible colour stands for. No parameter changes.

        Args:
            alphabet: The `q` letters in the model's order, or "protein", "rna" or "dna", which
                have the gap first.
            site_numbers: The residue number of each site, `(L,)`; by default as they were.
        """
        if not isinstance(self.visible, Potts):
            raise invalid("model", "set_alphabet", "one with a Potts visible layer", self)
        numbers = self.site_numbers if site_numbers is None else site_numbers
        self.visible.labels = Labels.checked(alphabet, numbers, self.visible.shape, "set_alphabet")

    def plain(self) -> RBM:
        """Returns a view of the model without offsets and scales that has the same distribution."""
        return RBM.view(**vars(super().plain()))

    def free_energy_gradient(self, v: States, sample_weight: ArrayLike | None = None) -> Gradient:
        """Returns the gradient of the mean free energy of `v` with respect to the parameters."""
        v = arrays.as_float(self._v(v), self.dtype)
        weights = self.visible.batch_weights(v, sample_weight)
        v = tf.reshape(v, (-1, *self.visible.shape))
        missing = padded_size(len(v)) - len(v) if tf.executing_eagerly() and len(v) else 0
        if missing:
            # Repeated rows of no weight, since zeros may not be states.
            v = tf.gather(v, np.arange(len(v) + missing, dtype=np.int32) % len(v))
            weights = tf.pad(weights, [(0, missing)])
        return run(_free_energy_gradient, self, v, weights)

    # Sampling. Each row is its own chain, and the same seed gives the same result.

    def sample_h_from_v(self, v: States, seed: Seed = None) -> tf.Tensor:
        """Returns a draw of `h` given `v`, `(*batch, *hidden.shape)`."""
        streams = Streams.from_seed(seed)
        return map_rows(sampling.draw_hidden, self, self._v(v), self.visible.shape, streams=streams)

    def sample_v_from_h(self, h: States, seed: Seed = None) -> tf.Tensor:
        """Returns a draw of `v` given `h`, `(*batch, *visible.shape)`."""
        streams = Streams.from_seed(seed)
        return map_rows(sampling.draw_visible, self, self._h(h), self.hidden.shape, streams=streams)

    def sample_v_from_v(self, v: States, steps: int = 1, seed: Seed = None) -> tf.Tensor:
        """Runs one Gibbs chain for each row.

        Args:
            v: Where the chains start, `(*batch, *visible.shape)`.
            steps: The number of sweeps `v -> h -> v`.
            seed: The same seed gives the same result.

        Returns:
            The last states, shaped like `v`.
        """
        return sampling.run_chains(sampling.gibbs, self, self._v(v), steps, seed)

    def sample_h_from_h(self, h: States, steps: int = 1, seed: Seed = None) -> tf.Tensor:
        """Returns `h` after `steps` Gibbs sweeps `h -> v -> h`."""
        return self.mirrored().sample_v_from_v(self._h(h), steps, seed)

    def reconstruction_error(self, v: States, steps: int = 1, seed: Seed = None) -> tf.Tensor:
        """Returns the mean absolute change of `v` in `steps` Gibbs sweeps, `(*batch,)`."""
        return sampling.run_chains(sampling.reconstruction_error, self, self._v(v), steps, seed)

    # Likelihood.

    def log_partition(self, max_states: int = likelihood.MAX_STATES) -> tf.Tensor:
        """Computes the exact log of the partition function.

        This sums over the discrete layer that has fewer states, in bounded memory. A
        Gaussian-Gaussian model has a closed form, which is infinite if the integral diverges.

        Args:
            max_states: The most terms that the sum may have.

        Returns:
            `log Z`, a scalar.

        Raises:
            ValueError: Neither way applies, or the sum has more than `max_states` terms.
        """
        return likelihood.log_partition(self, max_states)

    def log_partition_zero_weight(self) -> tf.Tensor:
        """Returns the `log Z` that the model would have with `w = 0`."""
        return self.visible.cgf() + self.hidden.cgf()

    def log_likelihood(self, v: States, log_partition: ArrayLike | None = None) -> tf.Tensor:
        """Computes the log probability of visible states.

        Args:
            v: Visible states, `(*batch, *visible.shape)`.
            log_partition: `log Z`, such as `evidence` estimates; by default the exact one.

        Returns:
            `log p(v)`, `(*batch,)`.
        """
        v = likelihood.checked_states(self, v, "log_likelihood")
        log_z = self.log_partition() if log_partition is None else log_partition
        return -self.free_energy(v) - arrays.as_float(log_z, self.dtype)

    def log_pseudolikelihood(self, v: States, exact: bool = False, seed: Seed = None) -> tf.Tensor:
        """Scores the states of a discrete visible layer with no need for `log Z`.

        Args:
            v: Visible states, `(*batch, *visible.shape)`.
            exact: Whether to average over all sites. If not, one random site stands for each row.
            seed: The same seed picks the same sites.

        Returns:
            The mean over sites of `log p(v_i | the other sites)`, `(*batch,)`.
        """
        return likelihood.log_pseudolikelihood(self, v, exact, seed)

    def log_pseudolikelihood_sites(self, v: States, sites: ArrayLike) -> tf.Tensor:
        """Scores one chosen site of each row.

        Args:
            v: Visible states, `(*batch, *visible.shape)`.
            sites: A site for each row, `(*batch,)`, numbered as in a flattened
                `visible.site_shape`.

        Returns:
            `log p(v_i | the other sites)`, `(*batch,)`.
        """
        return likelihood.log_pseudolikelihood_sites(self, v, sites)

    def serving_spec(self) -> ServingSpec:
        """Describes the export. `for_serving` adds log-probabilities and sets the sweeps."""
        return serving.for_serving(self).serving_spec()

    def _add_gauge(self, **gauge: ArrayLike) -> None:
        for name, values in checked_gauge(self, type(self).__name__, **gauge).items():
            setattr(self, name, self._variable(name, values))


Model = TypeVar("Model", bound=RBM)


class CenteredRBM(RBM):
    """An RBM whose weights couple `v - offset_v` and `h - offset_h`.

    The offsets are taken as they are. To keep the distribution of a model, use `center`.

    >>> from tf_energy import rbm
    >>> model = rbm.CenteredRBM(rbm.BinaryRBM(1, 1, [[2.0]]), offset_v=0.5)
    >>> model.inputs_h_from_v([[0], [1]]).numpy().tolist()
    [[-1.0], [1.0]]

    Args:
        visible, hidden, w: As for `RBM`. A model may stand for all three.
        offset_v, offset_h: A number, or an array of the layer's shape. Training sets them to the
            units' means.
    """

    gauge_names = ("offset_v", "offset_h")

    @_or_from_model
    def __init__(
        self,
        visible: Layer,
        hidden: Layer,
        w: ArrayLike | None = None,
        offset_v: ArrayLike = 0.0,
        offset_h: ArrayLike = 0.0,
    ) -> None:
        super().__init__(visible, hidden, w)
        self._add_gauge(offset_v=offset_v, offset_h=offset_h)


class StandardizedRBM(RBM):
    """An RBM whose weights couple `(v - offset_v) / scale_v` and `(h - offset_h) / scale_h`.

    These are taken as they are. To keep the distribution of a model, use `standardize`.

    >>> from tf_energy import rbm
    >>> model = rbm.StandardizedRBM(rbm.BinaryRBM(1, 1, [[2.0]]), offset_v=0.5, scale_v=0.5)
    >>> model.inputs_h_from_v([[0], [1]]).numpy().tolist()
    [[-2.0], [2.0]]

    Args:
        visible, hidden, w: As for `RBM`. A model may stand for all three.
        offset_v, offset_h: A number, or an array of the layer's shape. Training sets them to the
            units' means.
        scale_v, scale_h: Likewise, and positive. Training sets them from the units' variances.
    """

    gauge_names = ("offset_v", "offset_h", "scale_v", "scale_h")

    @_or_from_model
    def __init__(
        self,
        visible: Layer,
        hidden: Layer,
        w: ArrayLike | None = None,
        offset_v: ArrayLike = 0.0,
        offset_h: ArrayLike = 0.0,
        scale_v: ArrayLike = 1.0,
        scale_h: ArrayLike = 1.0,
    ) -> None:
        super().__init__(visible, hidden, w)
        self._add_gauge(offset_v=offset_v, offset_h=offset_h, scale_v=scale_v, scale_h=scale_h)
        self.check_parameters()


def mirror(model: RBM) -> RBM:
    """Exchanges the visible and the hidden layer.

    >>> from tf_energy import rbm
    >>> rbm.mirror(rbm.BinaryRBM(6, 2))
    RBM(Binary(shape=(2,)), Binary(shape=(6,)))

    Args:
        model: Any model.

    Returns:
        A new model of the same kind and joint distribution.
    """
    check_model(model, "mirror")
    return model.mirror()


def check_model(model: object, owner: str, *kinds: type[RBM]) -> None:
    """Raises unless `model` is an RBM, and of one of `kinds` if any are given."""
    if not isinstance(model, kinds or RBM):
        allowed = " or ".join(f"a {kind.__name__}" for kind in kinds) or "an RBM"
        raise invalid("model", owner, allowed, model)


def _free_energy_gradient(model: RBM, v: tf.Tensor, weights: tf.Tensor) -> Gradient:
    return summed_free_energy_gradient(model, v, model.inputs_h_from_v(v), weights)
