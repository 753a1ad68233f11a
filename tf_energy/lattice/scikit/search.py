"""The two ways to fit: the default search, and a model that the user configured."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from scipy import optimize
from scipy.special import softmax

from tf_energy import estimator
from tf_energy._checks import invalid
from tf_energy.lattice.configs import FeatureConfig, ModelConfig
from tf_energy.lattice.premade import PremadeModel, from_data
from tf_energy.lattice.premade.models import count_functions
from tf_energy.lattice.scikit.finest import finest_features, sets_keypoints
from tf_energy.lattice.scikit.folds import FOLDS, FoldHead, FoldModel
from tf_energy.lattice.scikit.merging import Term, merge
from tf_energy.lattice.scikit.path import CHECKS, PathWatcher
from tf_energy.lattice.scikit.problem import Problem
from tf_energy.lattice.spec.features import parse_features
from tf_energy.lattice.spec.shapes import parse_bounds

_MAX_JUDGED_ROWS = 40_000


def search(problem: Problem, declared: Sequence[FeatureConfig]) -> tuple[PremadeModel, float]:
    """Returns a blend of the candidates, averaged over folds, and its held-out loss."""
    head, steps = problem.head(), problem.steps
    configs = finest_features(problem, declared)
    features = parse_features("the model", configs)
    num_classes = problem.classes if problem.classes > 2 else None
    labels, center, scale = _standardize(problem)
    offsets = _best_constant(problem, count_functions(features, 1, num_classes))
    fixed = {config.name for config in declared if sets_keypoints(config)}
    with problem.distribution.scope():
        momentum = max(0.0, 1 - 1.25 * CHECKS / steps)
        optimizer = keras.optimizers.Adam(
            problem.learning_rate, epsilon=1e-9, use_ema=True, ema_momentum=momentum
        )
        model = FoldModel(problem, configs, features, fixed, offsets, optimizer)
    trainer = estimator.Estimator(
        model, FoldHead(head), lambda: optimizer, config=problem.run_config
    )
    packed, folds = model.encoder.pack(problem.columns), problem.folds(FOLDS)
    judged = np.random.default_rng(problem.seed).permutation(problem.rows)[:_MAX_JUDGED_ROWS]
    held_out = _take(packed, judged), labels[judged], problem.weights[judged], folds[judged]
    watcher = PathWatcher(model, optimizer, held_out, problem)
    batches = _batches(problem, packed, np.c_[labels, folds].astype("float32"), problem.weights)
    trainer.train(
        batches, [watcher], steps=watcher.every_n_steps * (steps // watcher.every_n_steps)
    )

    shares, terms = _blend(watcher), list[Term]()
    for candidate, share in enumerate(shares):
        watcher.restore(candidate)
        terms += model.terms(candidate, scale * share)
    options = {"dtype": _dtype_for(problem), "num_classes": num_classes}
    merged = merge(terms, configs, center + scale * offsets, scale, **options)
    return merged, scale**2 * watcher.loss(np.tensordot(shares, watcher.logits, 1))


def fit_config(problem: Problem, config: ModelConfig) -> tuple[PremadeModel, float]:
    """Returns the configured model, stopped early on a fifth of the rows, and its loss on them."""
    _, _, scale = _standardize(problem)
    # Bounded logits start in the part of [-2, 2] that the bounds allow.
    is_bounded = (config.output_min, config.output_max) != (None, None)
    bounds = parse_bounds(type(config).__name__, config.output_min, config.output_max)
    if problem.classes and not bounds[0] < 0 < bounds[1]:
        allowed = "on either side of 0, or unset: they bound a classifier's logit"
        raise invalid("output_min` and `output_max", "model_config", allowed, bounds)
    with problem.distribution.scope():
        model = from_data(
            config,
            problem.columns,
            problem.labels if not problem.classes else 4.0 * (problem.labels > 0) - 2,
            logits_output=bool(problem.classes) and not is_bounded,
            num_classes=problem.classes if problem.classes > 2 else None,
            prefitting_data=(problem.columns, problem.labels, problem.weights),
            dtype=_dtype_for(problem),
        )
    rate = keras.optimizers.schedules.CosineDecay(problem.learning_rate, problem.steps)
    optimizer = keras.optimizers.Adam(rate, epsilon=1e-9 * scale**2)
    table = model.encoder.pack(problem.columns), problem.labels, problem.weights
    held_out = problem.folds(FOLDS) == 0
    stopping = estimator.EarlyStopping(
        estimator.Arrays(*_take(table, held_out)), every_n_steps=max(10, problem.steps // CHECKS)
    )
    trainer = estimator.Estimator(model, problem.head(), optimizer, config=problem.run_config)
    trainer.train(_batches(problem, *_take(table, ~held_out)), [stopping], steps=problem.steps)
    return model, stopping.best_value


def _standardize(problem: Problem) -> tuple[np.ndarray, float, float]:
    """The labels that are trained on, and the centre and scale that lead back from them."""
    if problem.classes:
        return problem.labels, 0.0, 1.0
    center = float(np.average(problem.labels, weights=problem.weights))
    spread = float(np.sqrt(np.average((problem.labels - center) ** 2, weights=problem.weights)))
    scale = spread if np.ptp(problem.labels) else 1e-6 * abs(center) or 1e-6
    return (problem.labels - center) / scale, center, scale


def _dtype_for(problem: Problem) -> str:
    """float64 only for labels whose spread float32 would lose."""
    _, center, scale = _standardize(problem)
    return "float32" if abs(center) < 1e3 * scale and 1e-12 < scale < 1e12 else "float64"


def _best_constant(problem: Problem, functions: int) -> np.ndarray:
    if not problem.classes:
        return np.zeros(1)
    logits = np.log(np.bincount(problem.labels, problem.weights, problem.classes) + 0.5)
    return logits - logits.mean() if functions == problem.classes else np.diff(logits)


def _blend(watcher: PathWatcher) -> np.ndarray:
    """The candidates' shares: halfway from equal to those with the least held-out loss."""
    even = np.zeros(len(watcher.logits))

    def loss(scores: np.ndarray) -> float:
        return watcher.loss(np.tensordot(softmax(scores), watcher.logits, 1))

    unit = 1e-3 * loss(even) or 1
    best = optimize.minimize(lambda scores: loss(scores) / unit, even, tol=1e-2).x
    return (softmax(best) + softmax(even)) / 2


def _take(arrays: Any, rows: np.ndarray) -> Any:
    return keras.tree.map_structure(lambda array: array[rows], arrays)


def _batches(problem: Problem, *arrays: Any) -> estimator.Arrays:
    return estimator.Arrays(*arrays, batch_size=problem.batch_size, seed=problem.seed)
