"""`AdaNetClassifier` and `AdaNetRegressor`.

They read tables, labels and splits as the lattice estimators do, and replace only the search.
"""

from __future__ import annotations

import os
from collections.abc import Mapping

import keras
import numpy as np
import pandas as pd
from sklearn import base

from tf_energy._checks import check_number
from tf_energy._progress import progress_bar
from tf_energy._tables import Table
from tf_energy.automl.folds import Deadline
from tf_energy.automl.search import CANDIDATES, TableSearch
from tf_energy.lattice.fitting import inputs, storage
from tf_energy.lattice.fitting.base import LatticeEstimator
from tf_energy.lattice.fitting.scikit import LatticeClassifier, LatticeRegressor
from tf_energy.lattice.fitting.task import Task


class _AdaNetEstimator(LatticeEstimator):
    time_limit: float | None

    def __getstate__(self) -> dict[str, object]:
        return base.BaseEstimator.__getstate__(self)

    def _stored_model(self) -> keras.Model:
        return self.model_

    def _restore(self, model: keras.Model) -> None:
        self.model_ = model

    def _search(self, task: Task) -> None:
        limit = self.time_limit
        deadline = Deadline(
            None if limit is None else check_number("time_limit", self._owner, limit, 0)
        )
        with progress_bar("fit", len(CANDIDATES), bool(self.verbose), "candidate") as bar:

            def report(name: str) -> None:
                bar.set_postfix_str(name, refresh=False)
                bar.update(list(CANDIDATES).index(name) - bar.n)

            search = TableSearch(task, deadline)
            with deadline.ended_by_ctrl_c():
                outcome = search.run(report)
            bar.update(len(CANDIDATES) - bar.n)
        self.model_, self.validation_loss_, self.leaderboard_, self.history_ = outcome
        self.validation_method_ = task.validation_method(search.splits)

    def _scores(self, X: Table) -> np.ndarray:
        """The model's `(rows, units)` outputs."""
        return self.model_.predict(self.model_inputs(X), verbose=0).astype(float)


class AdaNetRegressor(_AdaNetEstimator, LatticeRegressor):
    """Predicts a number with an ensemble of boosted trees, lattices, kernels and networks.

    Args:
        time_limit: Seconds that the candidates share. By default each runs to its end.
        random_state: Seeds the folds and every candidate.
        loss: `"squared_error"`, `"absolute_error"`, or with a log link `"poisson"`, `"gamma"` or
            `"tweedie"`.
        power: Of the Tweedie loss, from 1 to 2.
        cv: A number of folds, a scikit-learn splitter or a list of splits. By default the folds
            are random, with related rows kept together.
        offset: A column of `X` that is added before the link, such as the log of the exposure.
        verbose: Whether to show a progress bar.

    Attributes:
        model_: One Keras model, from raw columns to `(rows, 1)` predictions.
        leaderboard_: Each candidate's held-out `loss`, its `weight`, and the `seconds` it took.
        history_: The `history` of the AdaNet search.
        validation_loss_: The ensemble's loss on held-out rows. They also made the search's
            choices, so it is a little optimistic.
        validation_method_: Which rows those were, in words.
        n_features_in_: The number of columns.
        feature_names_in_: Their names, if they had any.

    >>> table = {"area": np.arange(20.0, 120.0)}
    >>> model = AdaNetRegressor(time_limit=0).fit(table, 3 * table["area"])
    >>> model.leaderboard_["weight"].to_dict()
    {'deep_trees': 1.0}
    """

    def __init__(
        self,
        time_limit: float | None = None,
        random_state: int | np.random.RandomState | None = None,
        *,
        loss: str = "squared_error",
        power: float = 1.5,
        cv: inputs.Splitter | None = None,
        offset: str | int | None = None,
        verbose: bool = True,
    ) -> None:
        self.time_limit = time_limit
        self.random_state = random_state
        self.loss = loss
        self.power = power
        self.cv = cv
        self.offset = offset
        self.verbose = verbose

    def predict(self, X: Table) -> np.ndarray:
        """Predicts for a table.

        Args:
            X: The training columns, by name or in their order.

        Returns:
            `(rows,)` means, or medians for absolute error.
        """
        return self._scores(X)[:, 0]


class AdaNetClassifier(_AdaNetEstimator, LatticeClassifier):
    """Classifies with an ensemble of boosted trees, lattices, kernels and networks.

    Args:
        time_limit: Seconds that the candidates share. By default each runs to its end.
        random_state: Seeds the folds and every candidate.
        cv: A number of folds, a scikit-learn splitter or a list of splits. By default the folds
            are random, with related rows kept together.
        class_weight: A weight for the rows of each label, or `"balanced"`.
        offset: A column of `X` that is added to the log-odds. It needs two classes.
        verbose: Whether to show a progress bar.

    Attributes:
        classes_: The labels, sorted.
        model_: One Keras model, from raw columns to `(rows, 1)` or `(rows, classes)` logits.
        leaderboard_: Each candidate's held-out log `loss`, its `weight`, and the `seconds` it took.
        history_: The `history` of the AdaNet search.
        validation_loss_: The ensemble's log loss on held-out rows. They also made the search's
            choices, so it is a little optimistic.
        validation_method_: Which rows those were, in words.
        n_features_in_: The number of columns.
        feature_names_in_: Their names, if they had any.

    >>> table = {"debt": np.arange(200.0)}
    >>> labels = np.where(table["debt"] > 120, "unpaid", "paid")
    >>> AdaNetClassifier(time_limit=0).fit(table, labels).predict({"debt": [10, 190]}).tolist()
    ['paid', 'unpaid']
    """

    def __init__(
        self,
        time_limit: float | None = None,
        random_state: int | np.random.RandomState | None = None,
        *,
        cv: inputs.Splitter | None = None,
        class_weight: Mapping[object, float] | pd.Series | str | None = None,
        offset: str | int | None = None,
        verbose: bool = True,
    ) -> None:
        self.time_limit = time_limit
        self.random_state = random_state
        self.cv = cv
        self.class_weight = class_weight
        self.offset = offset
        self.verbose = verbose


def load(path: str | os.PathLike[str]) -> AdaNetClassifier | AdaNetRegressor:
    """Reads an estimator that its `save` wrote. No code from the file is run.

    Args:
        path: The `.keras` file.

    Returns:
        The fitted estimator. It does not need XGBoost to predict.

    >>> table = {"area": np.arange(20.0, 120.0)}
    >>> AdaNetRegressor(time_limit=0).fit(table, 3 * table["area"]).save("rent.keras")
    >>> load("rent.keras").feature_names_in_.tolist()
    ['area']
    """
    return storage.restore(path, [AdaNetClassifier, AdaNetRegressor])
