"""An RBM as a scikit-learn transformer."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Self, TypeAlias

import keras
import numpy as np
import scipy.sparse
import tensorflow as tf
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags, check_random_state, gen_batches
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted, validate_data

from tf_energy._checks import check_integer, check_number, invalid
from tf_energy.rbm import files
from tf_energy.rbm.arrays import block_rows
from tf_energy.rbm.data import Data, unpack
from tf_energy.rbm.initialization import initialize
from tf_energy.rbm.layers import Binary, Discrete, Layer, Potts
from tf_energy.rbm.model import RBM, CenteredRBM
from tf_energy.rbm.training import TrainingState, pcd

Matrix: TypeAlias = ArrayLike | scipy.sparse.sparray | scipy.sparse.spmatrix

_OWNER = "RBMTransformer"


@dataclasses.dataclass(eq=False, repr=False)
class RBMTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Learns an RBM and gives its hidden means. It stands in for `BernoulliRBM`.

    Binary units take values in [0, 1], as probabilities from which each epoch draws anew. Potts
    units take one column of integer codes for each site. Other units take their own values.

    >>> from tf_energy import rbm
    >>> rows = [[0, 0, 1], [1, 1, 0]] * 5
    >>> rbm.RBMTransformer(2, n_iter=1, random_state=0).fit_transform(rows).shape
    (10, 2)

    Args:
        n_components: The number of hidden units.
        visible: The type of the visible units: a class such as `rbm.Gaussian`, or its name.
        hidden: That of the hidden units.
        learning_rate: A number gives plain SGD at that rate, as in `BernoulliRBM`. By default,
            the optimizer of `pcd`.
        batch_size: Rows in an update; by default a thousandth of them, from 10 to 128.
        n_iter: The passes over the data.
        steps: Gibbs sweeps in an update.
        l2_weights: As for `pcd`.
        l2l1_weights: As for `pcd`.
        visible_colors: The colours of visible Potts units; by default up to the largest code.
        hidden_colors: Those of hidden Potts units, each of which gives a feature.
        verbose: Whether to show a progress bar.
        random_state: The same one gives the same fit.

    Attributes:
        model_: The fitted `CenteredRBM`.
        h_samples_: The hidden states of the persistent chains.
    """

    n_components: int = 256
    _: dataclasses.KW_ONLY
    visible: str | type[Layer] = "Binary"
    hidden: str | type[Layer] = "Binary"
    learning_rate: float | None = None
    batch_size: int | None = None
    n_iter: int = 10
    steps: int = 1
    l2_weights: float = 0.0
    l2l1_weights: float = 0.0
    visible_colors: int | None = None
    hidden_colors: int = 3
    verbose: int = 0
    random_state: int | np.random.RandomState | None = None

    def fit(self, X: Matrix, y: object = None, sample_weight: ArrayLike | None = None) -> Self:
        """Trains a new model.

        Args:
            X: The rows, `(n, features)`.
            y: Ignored.
            sample_weight: Positive weights, `(n,)`.

        Returns:
            The transformer itself.
        """
        return self._learn(X, sample_weight, check_integer("n_iter", _OWNER, self.n_iter, 0), True)

    def partial_fit(
        self, X: Matrix, y: object = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Makes one pass over some rows, going on from any earlier fit.

        Args:
            X: The rows, `(n, features)`.
            y: Ignored.
            sample_weight: Positive weights, `(n,)`.

        Returns:
            The transformer itself.
        """
        return self._learn(X, sample_weight, 1, not hasattr(self, "model_"))

    def transform(self, X: Matrix) -> np.ndarray:
        """Returns the hidden means, `(n, features out)`, in the float type of `X`."""

        def means(model: RBM, rows: np.ndarray) -> np.ndarray:
            return np.reshape(model.mean_h_from_v(_inputs(model.visible, rows)), (len(rows), -1))

        return self._by_blocks(means, X)

    def gibbs(self, v: Matrix) -> np.ndarray:
        """Returns the rows `v` after one Gibbs sweep, which is another in each call."""

        def sweep(model: RBM, rows: np.ndarray) -> tf.Tensor:
            layer = model.visible
            states = model.sample_v_from_v(_inputs(layer, rows), seed=_seed(self.random_state_))
            return layer.decode(states) if isinstance(layer, Potts) else states

        return self._by_blocks(sweep, v)

    @available_if(lambda self: issubclass(_unit_type("visible", self.visible), Discrete))
    def score_samples(self, X: Matrix) -> np.ndarray:
        """Returns each row's log pseudolikelihood, summed over sites, as one random site has it."""
        rng = check_random_state(self.random_state)

        def scores(model: RBM, rows: np.ndarray) -> tf.Tensor:
            v = _inputs(model.visible, _drawn(model.visible, rows, rng))
            return rows.shape[1] * model.log_pseudolikelihood(v, seed=_seed(rng))

        return self._by_blocks(scores, X)

    @property
    def components_(self) -> np.ndarray:
        """The weights of the equivalent plain model, `(hidden entries, visible entries)`."""
        return self._plain().w.numpy().reshape(-1, self._n_features_out).T

    @property
    def intercept_visible_(self) -> np.ndarray:
        """The visible fields of the plain model; for dReLU units, those above zero."""
        return _fields(self._plain().visible)

    @property
    def intercept_hidden_(self) -> np.ndarray:
        """Its hidden fields."""
        return _fields(self._plain().hidden)

    @property
    def _n_features_out(self) -> int:
        return self.model_.hidden.size

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def __getstate__(self) -> dict[str, object]:
        # A Keras optimizer does not survive copying. `partial_fit` then starts a new one.
        return {name: value for name, value in super().__getstate__().items() if name != "_state"}

    def _learn(self, X: Matrix, sample_weight: ArrayLike | None, epochs: int, fresh: bool) -> Self:
        # A stand-in takes the notes of validation, so that a fit that fails changes nothing.
        notes = BaseEstimator() if fresh else self
        x = _dense(_validated(notes, X, reset=fresh))
        rng = check_random_state(self.random_state) if fresh else self.random_state_
        model = self._new_model(x, sample_weight, rng) if fresh else self.model_
        state: TrainingState | None = None if fresh else getattr(self, "_state", None)
        default_batch = int(np.clip(len(x) // 1000, 10, 128))
        batch = default_batch if self.batch_size is None else self.batch_size
        updates = math.ceil(len(x) / check_integer("batch_size", _OWNER, batch))
        if sample_weight is None and state and state.weighting.weighted:
            sample_weight = np.ones(len(x))  # Or `pcd` would ask for weights like the last ones.
        has_greys = isinstance(model.visible, Binary) and bool(((x > 0) & (x < 1)).any())
        for count in [updates] * epochs if has_greys and epochs else [updates * epochs]:
            state = pcd(
                model,
                _drawn(model.visible, x, rng),
                iters=count,
                batch_size=batch,
                steps=self.steps,
                optimizer=None if state else self._optimizer(),
                sample_weight=sample_weight,
                seed=_seed(rng),
                state=state,
                l2_weights=self.l2_weights,
                l2l1_weights=self.l2l1_weights,
                progress=bool(self.verbose),
            )
        assert state is not None
        if fresh:
            self.__dict__.pop("feature_names_in_", None)
            self.__dict__.update(vars(notes))
        self.model_: RBM = model
        self.random_state_: np.random.RandomState = rng
        self._state = state
        self.h_samples_ = state.hidden_chains.numpy().reshape(len(state.chains), -1)
        return self

    def _new_model(
        self, x: np.ndarray, sample_weight: ArrayLike | None, rng: np.random.RandomState
    ) -> RBM:
        def layer(side: str, count: int, colors: int) -> Layer:
            kind = _unit_type(side, getattr(self, side))
            if issubclass(kind, Potts):
                return kind(shape=(count, check_integer(f"{side}_colors", _OWNER, colors, 2)))
            return kind(shape=(count,))

        colors = max(int(x.max()) + 1, 2) if self.visible_colors is None else self.visible_colors
        count = check_integer("n_components", _OWNER, self.n_components)
        visible = layer("visible", x.shape[1], colors)
        model = CenteredRBM(visible, layer("hidden", count, self.hidden_colors))
        # A value that the first rows lack must not become impossible.
        epsilon = 1 / (len(x) + 2) if isinstance(visible, Discrete) else 1e-6
        rows = _drawn(visible, x, rng)
        return initialize(model, rows, sample_weight, epsilon=epsilon, seed=_seed(rng))

    def _optimizer(self) -> keras.optimizers.Optimizer | None:
        if self.learning_rate is None:
            return None
        return keras.optimizers.SGD(check_number("learning_rate", _OWNER, self.learning_rate, 0))

    def _plain(self) -> RBM:
        check_is_fitted(self)
        return self.model_.plain()

    def _by_blocks(self, function: Callable[[RBM, np.ndarray], tf.Tensor], X: Matrix) -> np.ndarray:
        check_is_fitted(self)
        x = _validated(self, X, reset=False)
        model = self.model_.astype(x.dtype)
        blocks = gen_batches(x.shape[0], block_rows(model.visible.size + model.hidden.size))
        return np.concatenate([function(model, _dense(x[block])) for block in blocks])


def _unit_type(argument: str, value: str | type[Layer]) -> type[Layer]:
    known = files.UNIT_TYPES
    kind = known.get(value) if isinstance(value, str) else value
    if not (isinstance(kind, type) and issubclass(kind, Layer)):
        raise invalid(argument, _OWNER, f"a unit type, or one of {', '.join(known)}", value)
    return kind


def _validated(
    estimator: BaseEstimator, X: Matrix, reset: bool
) -> np.ndarray | scipy.sparse.csr_array:
    floats = np.float64, np.float32
    return validate_data(estimator, X, accept_sparse="csr", dtype=floats, reset=reset)


def _dense(x: np.ndarray | scipy.sparse.csr_array) -> np.ndarray:
    return x if isinstance(x, np.ndarray) else x.toarray()


def _inputs(layer: Layer, rows: np.ndarray) -> tf.Tensor:
    """What the model takes: one-hot states for codes, and other rows as they are."""
    if isinstance(layer, Potts):
        return unpack(layer, Data(layer, rows, None, _OWNER).first_window().packed)
    if isinstance(layer, Binary) and not 0 <= rows.min() <= rows.max() <= 1:
        allowed = "in [0, 1] for Binary units (scale it, or pass visible='Gaussian')"
        raise invalid("X", _OWNER, allowed, float(rows.min() if rows.min() < 0 else rows.max()))
    return rows


def _drawn(layer: Layer, rows: np.ndarray, rng: np.random.RandomState) -> np.ndarray:
    """Rows in the domain of the layer: bits for probabilities."""
    if not isinstance(layer, Binary):
        return rows
    return np.random.default_rng(_seed(rng)).random(rows.shape, np.float32) < _inputs(layer, rows)


def _seed(rng: np.random.RandomState) -> int:
    return int(rng.randint(2**31))


def _fields(layer: Layer) -> np.ndarray:
    return np.ravel(getattr(layer, layer.field_names[0]))
