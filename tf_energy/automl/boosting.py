"""The tree candidates: XGBoost on all folds in step, so that it can stop at any round."""

from __future__ import annotations

import itertools

import numpy as np

from tf_energy._losses import Link
from tf_energy.adanet.trees import Trees, objective_of
from tf_energy.automl.folds import Deadline, Fitted, Folds

_MAX_ROUNDS, _ROUNDS_A_CHECK, _PATIENCE = 1000, 10, 30


def fit_trees(folds: Folds, deadline: Deadline, seed: int, **options: float) -> Fitted:
    """Returns boosted trees, as many as give the lowest held-out loss. It always makes some."""
    try:
        import xgboost
    except ImportError as error:
        raise ImportError("automl needs XGBoost: pip install 'tf_energy[automl]'.") from error

    categories = [each.codes for each in folds.encodings]
    kinds = {"feature_types": ["c" if n else "q" for n in categories], "enable_categorical": True}
    units = folds.labels.shape[1]
    labels = folds.labels.argmax(axis=1) if units > 1 else folds.labels[:, 0]
    parameters = {"subsample": 0.8, "max_cat_to_onehot": 8, **objective_of(folds.loss), **options}
    parameters |= {"num_class": units} if folds.loss.link is Link.SOFTMAX else {}
    runs = []
    for fold, weights in enumerate(folds.training):
        own, judged = weights > 0, folds.judged[0] == fold
        rows = xgboost.QuantileDMatrix(folds.codes[own], labels[own], weight=weights[own], **kinds)
        held = (
            xgboost.DMatrix(folds.codes[folds.judged[1][judged]], **kinds) if judged.any() else None
        )
        booster = xgboost.Booster(
            {**parameters, "seed": seed + fold}, [rows, held] if held else [rows]
        )
        runs.append((booster, rows, held, judged))

    best: tuple[float, int, np.ndarray] | None = None
    try:
        for rounds in range(_ROUNDS_A_CHECK, _MAX_ROUNDS + 1, _ROUNDS_A_CHECK):
            scores = np.zeros((len(folds.weights), units))
            for booster, rows, held, judged in runs:
                for number in range(rounds - _ROUNDS_A_CHECK, rounds):
                    booster.update(rows, number)
                if held:
                    scores[judged] = booster.predict(held, output_margin=True).reshape(-1, units)
            loss = folds.loss_of(scores)
            if best is None or loss < best[0] * (1 - 2e-4):
                best = loss, rounds, scores
            if rounds - best[1] >= _PATIENCE or deadline.has_passed:
                break
    except KeyboardInterrupt:
        if best is None:
            raise
        deadline.expire()
    assert best is not None
    kept = [run[0][: best[1]] for run in itertools.compress(runs, folds.shares)]
    return Fitted(_centred(Trees.from_xgboost(kept, categories), folds.codes), best[2])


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
