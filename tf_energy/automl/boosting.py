"""The tree candidates: XGBoost on all folds in step, so that it can stop at any round."""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Mapping

import numpy as np

from tf_energy._checks import require_extra
from tf_energy._threads import thread_map
from tf_energy.adanet.trees import Trees, objective_of
from tf_energy.automl.folds import Deadline, Fitted, Folds

_MAX_ROUNDS, _ROUNDS_A_CHECK, _PATIENCE = 1000, 10, 30
# When time is short the rate rises, so that the rounds that fit in have rates of this sum.
_TOTAL_RATE, _TOP_RATE = 10.0, 0.5
# Past the deadline, the first check is still awaited for this many seconds.
_GRACE = 2.0
# Below this many values, a thread for each fold beats XGBoost's own threads.
_SMALL_TABLE = 500_000


def fit_trees(folds: Folds, deadline: Deadline, seed: int, eta: float, **options: float) -> Fitted:
    """Returns boosted trees, as many as give the lowest held-out loss. It always makes some.

    Args:
        folds: The rows.
        deadline: Ends the boosting, and raises the rate if it would do so early.
        seed: Seeds the samples of rows and columns.
        eta: The learning rate.
        **options: Further parameters of XGBoost.
    """
    is_small = folds.codes.size < _SMALL_TABLE
    parameters = {"subsample": 0.8, "colsample_bynode": 0.5, **objective_of(folds.loss), **options}
    # XGBoost's generator belongs to a thread, and a fold may change threads between rounds.
    parameters |= {"nthread": int(is_small), "seed_per_iteration": True}
    runs = [_Run(folds, n, parameters | {"seed": seed + n}) for n in range(len(folds.shares))]
    lowest, length, best, start, rounds = np.inf, 0, None, time.monotonic(), 0
    rate, count = eta if deadline.remaining else _TOP_RATE, _ROUNDS_A_CHECK if is_small else 1
    while rounds < min(_MAX_ROUNDS, length + _PATIENCE):
        advance = functools.partial(_Run.advance, rounds=range(rounds, rounds + count), rate=rate)
        scores = np.concatenate(thread_map(advance, runs) if is_small else list(map(advance, runs)))
        rounds, seconds = rounds + count, time.monotonic() - start + 1e-9
        if (loss := folds.loss_of(scores)) < lowest * (1 - 2e-4) or best is None:
            lowest, length, best = loss, rounds, scores
        if deadline.has_passed and (rounds >= _ROUNDS_A_CHECK or seconds > _GRACE):
            break
        affordable = rounds * deadline.remaining / seconds
        rate = min(max(eta, _TOTAL_RATE / (rounds + affordable)), _TOP_RATE)
        count = int(np.clip(affordable, 1, _ROUNDS_A_CHECK - rounds % _ROUNDS_A_CHECK))
    assert best is not None
    kept = [run.booster[:length] for run in itertools.compress(runs, folds.shares)]
    trees = Trees.from_xgboost(kept, [each.codes for each in folds.encodings])
    trees.bias.assign(folds.start)
    return Fitted(_centred(trees, folds.codes), best)


class _Run:
    """One fold's booster, which starts from the offsets, the constant scores and any base."""

    def __init__(self, folds: Folds, fold: int, parameters: Mapping[str, str | float]) -> None:
        require_extra("automl", "automl", "xgboost")
        import xgboost

        self._units = units = len(folds.start)
        rows = np.flatnonzero(folds.training[fold])
        labels, weights = folds.labels[rows, 0], folds.training[fold, rows]
        if units > 1:  # A row with shares of several classes comes once for each.
            places, labels = np.nonzero(folds.labels[rows])
            rows = rows[places]
            weights = weights[places] * folds.labels[rows, labels]
            parameters = {**parameters, "num_class": units}
        base = np.zeros_like(folds.labels) if folds.base is None else folds.base[fold]
        kinds = ["c" if each.codes else "q" for each in folds.encodings]
        self._training = xgboost.QuantileDMatrix(
            folds.codes[rows],
            labels,
            weight=weights,
            base_margin=folds.offsets[rows, None] + folds.start + base[rows],
            feature_types=kinds,
            enable_categorical=True,
        )
        matrices: list[xgboost.DMatrix] = [self._training]
        self._validated = None
        if len(validated := folds.validated[1][folds.validated[0] == fold]):
            codes, margins = folds.codes[validated], folds.start + base[validated]
            self._validated = xgboost.DMatrix(
                codes, base_margin=margins, feature_types=kinds, enable_categorical=True
            )
            matrices.append(self._validated)
        self.booster, self._rate = xgboost.Booster(dict(parameters), matrices), 0.0

    def advance(self, rounds: range, rate: float) -> np.ndarray:
        """Adds some rounds, and returns the `(validated, units)` held-out scores."""
        if rate != self._rate:
            self.booster.set_param({"eta": rate})
            self._rate = rate
        for number in rounds:
            self.booster.update(self._training, number)
        if self._validated is None:
            return np.zeros((0, self._units))
        return self.booster.predict(self._validated, output_margin=True).reshape(-1, self._units)


def _centred(trees: Trees, codes: np.ndarray) -> Trees:
    """Moves each split from a training value to midway below it, where rounding cannot cross it."""
    thresholds, columns = trees.thresholds.numpy(), trees.columns.numpy() % codes.shape[1]
    for column, values in enumerate(codes.T):
        nodes = np.flatnonzero((columns == column) & np.isfinite(thresholds))
        values = np.unique(values[~np.isnan(values)])
        above = np.searchsorted(values, thresholds[nodes])
        inside = (above > 0) & (above < len(values))
        low, high = values[above[inside] - 1], values[above[inside]]
        thresholds[nodes[inside]] = np.maximum(low / 2 + high / 2, np.nextafter(low, high))
    trees.thresholds.assign(thresholds)
    return trees
