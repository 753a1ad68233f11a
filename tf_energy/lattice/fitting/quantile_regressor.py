"""`LatticeQuantileRegressor`."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import keras
import numpy as np
from numpy.typing import ArrayLike
from scipy import special
from sklearn import base
from sklearn.utils.validation import check_is_fitted

from tf_energy._checks import check_number, invalid
from tf_energy._losses import PointwiseLoss
from tf_energy._tables import Table
from tf_energy.lattice.certificate.certify import certify_for_export
from tf_energy.lattice.fitting import inputs
from tf_energy.lattice.fitting.base import LatticeEstimator, keras_model
from tf_energy.lattice.fitting.quantiles import calibrated, fit_quantiles
from tf_energy.lattice.fitting.task import Task, prepare
from tf_energy.lattice.spec.feature_config import FeatureConfig
from tf_energy.lattice.spec.features import encode
from tf_energy.lattice.spec.quantiles import QuantileModel, check_levels, pinball_losses, polyline
from tf_energy.serving import ServingSpec
from tf_energy.serving.spec import Tensors

if TYPE_CHECKING:
    from tf_energy.lattice.fitting.distribution import QuantileDistribution

LEVELS = (0.05, 0.25, 0.5, 0.75, 0.95)


@dataclasses.dataclass(eq=False, repr=False)
class LatticeQuantileRegressor(base.RegressorMixin, LatticeEstimator):
    """Predicts a whole distribution, whose quantiles never cross and each obey the shape rules.

    Args:
        monotonicity: By column name or position: `"increasing"`, `"decreasing"`, or a list of
            categories from lowest to highest. Or one of 1, -1 and 0 for each column.
        interactions: `"none"`, `"pairs"` or `"auto"`, as for `LatticeRegressor`.
        cv: A number of folds, a scikit-learn splitter or a list of splits. The held-out rows also
            calibrate the levels.
        levels: The quantiles that exports give. They may be changed after the fit.
        feature_configs: Further rules and options for some features.
        max_steps: The most rounds of higher lattices.
        random_state: Seeds the folds and the higher lattices.
        verbose: Whether a fit that takes more than a few seconds shows its progress.

    Attributes:
        quantiles_: The distribution as plain arrays.
        fitted_: The median as plain arrays, which explanations, plots and SQL read.
        model_: The median as a Keras model.
        validation_loss_: The mean pinball loss on held-out rows, at 0.05, 0.25, 0.5, 0.75 and 0.95.
        validation_method_: Which rows those were, in words.
        n_features_in_: The number of columns.
        feature_names_in_: Their names, if they had any. Otherwise they are called x0, x1, ...

    >>> area = np.linspace(20, 120, 500)
    >>> rent = area * np.random.default_rng(0).uniform(8, 12, 500)
    >>> model = LatticeQuantileRegressor({"area": "increasing"}).fit({"area": area}, rent)
    >>> model.predict_interval({"area": [50.0]}, coverage=0.9).round(-2).tolist()
    [[400.0, 600.0]]
    """

    monotonicity: inputs.Directions = None
    interactions: str = "auto"
    cv: inputs.Splitter | None = None
    _: dataclasses.KW_ONLY
    levels: Sequence[float] = LEVELS
    feature_configs: Sequence[FeatureConfig] | None = None
    max_steps: int | None = None
    random_state: int | np.random.RandomState | None = None
    verbose: bool = True

    offset = None

    def predict(self, X: Table) -> np.ndarray:
        """Returns the `(rows,)` medians for a table."""
        return self._scores(X)[:, 0]

    def predict_quantiles(self, X: Table, levels: ArrayLike | None = None) -> np.ndarray:
        """Returns `(rows, levels)` quantiles, at levels between 0 and 1, or at `self.levels`."""
        checked = check_levels(self._owner, self.levels if levels is None else levels)
        parts = self._parts(X)
        return self.quantiles_.quantiles(parts, checked)

    def predict_interval(self, X: Table, coverage: float = 0.9) -> np.ndarray:
        """Returns the `(rows, 2)` ends of central intervals that hold this share of the labels."""
        if check_number("coverage", "predict_interval", coverage, 0, 1) == 1:
            raise invalid("coverage", "predict_interval", "below 1", coverage)
        return self.predict_quantiles(X, [(1 - coverage) / 2, (1 + coverage) / 2])

    def predict_cdf(self, X: Table, values: ArrayLike) -> np.ndarray:
        """Returns the probability that each row's label is at most some values.

        Args:
            X: A table.
            values: One number, one for each row, or `(rows, values)`. A list of another length, or
                of shape `(1, values)`, is asked of every row.

        Returns:
            `(rows,)` probabilities for one value a row, else `(rows, values)`.
        """
        parts, asked = self._parts(X), np.asarray(values, float)
        if asked.ndim > 2 or (asked.ndim == 2 and len(asked) not in (1, len(parts))):
            allowed = f"a number, or of shape (values,) or ({len(parts)}, values)"
            raise invalid("values", "predict_cdf", allowed, asked.shape)
        is_flat = asked.shape in ((), (len(parts),))
        asked, model = asked.reshape(-1, 1) if is_flat else asked, self.quantiles_
        with np.errstate(over="ignore"):
            logits = polyline(asked, model.knots(parts)[..., None], model.logits)
        chances = np.where(asked < model.floor, 0, special.expit(logits))
        return chances[:, 0] if is_flat else chances

    def predict_distribution(self, X: Table) -> QuantileDistribution:
        """Returns a TensorFlow Probability distribution with a batch of one for each row."""
        from tf_energy.lattice.fitting.distribution import QuantileDistribution

        parts, model = self._parts(X), self.quantiles_
        return QuantileDistribution(model.logits, model.knots(parts), model.floor)

    def serving_spec(self) -> ServingSpec:
        """Tells `tf_energy.export` to serve the median, and the quantiles at `levels`."""
        levels, model = check_levels(self._owner, self.levels), self._stored_model()
        spec = model.serving_spec()

        def through_levels(function: Callable[[Table], Tensors], table: Table) -> Tensors:
            parts = keras.ops.cast(function(table)["output"], "float64")
            both = self.quantiles_.quantiles(parts, np.r_[0.5, levels], keras.ops)
            both = keras.ops.cast(both, model.dtype)
            return {"predictions": both[:, :1], "quantiles": both[:, 1:]}

        return dataclasses.replace(
            spec,
            predict=functools.partial(through_levels, spec.predict),
            reference=spec.reference and functools.partial(through_levels, spec.reference),
            regress=lambda outputs: outputs["predictions"],
            assets={**certify_for_export(self), "levels.json": json.dumps(levels.tolist())},
        )

    def _parts(self, X: Table) -> np.ndarray:
        columns = self.model_inputs(X)
        return self.quantiles_.parts.scores(encode(self.fitted_.features, columns))

    def _stored_model(self) -> keras.Model:
        check_is_fitted(self)
        return keras_model(self.quantiles_.parts)

    def _loss(self) -> PointwiseLoss:
        check_levels(self._owner, self.levels)
        return PointwiseLoss()

    def _search(self, task: Task) -> None:
        with self._searching(task.seed) as settings:
            prepared = prepare(dataclasses.replace(task, validation=None))
            model, held, parts = fit_quantiles(prepared, settings)
        labels, weights = held.labels[0], held.weights
        # Where there is hardly any noise, the final model's errors can exceed those of its folds.
        scorings = [parts, model.parts.scores(held.encoded)]
        if rows := task.validation:
            parts = model.parts.scores(encode(model.parts.features, rows.columns))
            scorings, labels, weights = [parts], rows.labels, rows.weights
        model, levels = calibrated(model, scorings, labels, weights), np.array(LEVELS)
        quantiles = model.quantiles(parts, levels)
        losses = pinball_losses(np.maximum(labels, model.floor), quantiles, levels).mean(axis=1)
        self.quantiles_, self.fitted_ = model, model.median()
        self.validation_loss_ = float(np.average(losses, weights=weights))
        self.validation_method_ = task.validation_method(prepared.splits)
        self._arrays = {name: value for name, value in vars(model).items() if name != "parts"}

    def _restore(self, model: keras.Model) -> None:
        self.quantiles_ = QuantileModel(model.fitted(), **self._arrays)
        self.fitted_ = self.quantiles_.median()
