"""Training the premade model that a user configured, in place of the default search."""

from __future__ import annotations

import dataclasses
import math

import keras
import numpy as np

from tf_energy import estimator
from tf_energy._checks import invalid
from tf_energy._losses import Link, Tweedie
from tf_energy._runtime.distribution import Distribution
from tf_energy._tables import Table
from tf_energy.lattice.configs import ModelConfig
from tf_energy.lattice.fitting.problem import location_and_scale
from tf_energy.lattice.fitting.task import Rows, Task, prepare
from tf_energy.lattice.premade import PremadeModel, from_data
from tf_energy.lattice.spec.shapes import parse_bounds

# With fewer steps than this, compiling costs more than it saves.
_STEPS_WORTH_COMPILING = 200
_CHECKS = 16


def fit_config(
    task: Task, config: ModelConfig, max_steps: int | None, learning_rate: float, progress: bool
) -> tuple[PremadeModel, Rows]:
    """Returns the model, stopped early on some held-out rows, and those rows."""
    bounds = parse_bounds(type(config).__name__, config.output_min, config.output_max)
    if task.classes and not bounds[0] < 0 < bounds[1]:
        allowed = "on either side of 0, or unset: they bound a classifier's logit"
        raise invalid("output_min` and `output_max", "model_config", allowed, bounds)
    if task.classes and task.offset:
        raise invalid("offset", "a classifier with a `model_config`", "None", task.offset)
    trained, held_out = _split(task)
    rows, count = _without_offset(task, task.rows), len(task.rows.labels)
    span, center, scale = _initial_span(task, rows)
    with Distribution.resolve().scope():
        model = from_data(
            config,
            {name: column for name, column in rows.columns.items() if name != task.offset},
            span,
            logits_output=bool(task.classes) and bool(np.isinf(bounds).all()),
            num_classes=task.classes if task.classes > 2 else None,
            prefitting_data=(rows.columns, rows.labels if task.classes else span, rows.weights),
            dtype=dtype_for(center, scale),
        )
    steps = max_steps or int(np.clip(count // 5, 1500, 6000))
    rate = keras.optimizers.schedules.CosineDecay(learning_rate, steps)
    optimizer = keras.optimizers.Adam(rate, epsilon=1e-9 * scale**2)

    def arrays(part: Rows) -> tuple[Table, np.ndarray, np.ndarray]:
        part = _without_offset(task, part)
        return model.encoder.pack(part.columns), part.labels, part.weights / part.weights.mean()

    stopping = estimator.EarlyStopping(
        estimator.Arrays(*arrays(held_out)), every_n_steps=max(10, steps // _CHECKS)
    )
    compiles = steps >= _STEPS_WORTH_COMPILING
    run = estimator.RunConfig(None, task.seed, jit_compile=compiles, progress=progress)
    size = int(np.clip(count // 256, 256, 1024))
    batches = estimator.Arrays(*arrays(trained), batch_size=size, seed=task.seed)
    trainer = estimator.Estimator(model, _head(task), optimizer, config=run)
    trainer.train(batches, [stopping], steps=steps)
    return model, held_out


def dtype_for(center: float, spread: float) -> str:
    """Returns float32, unless that would lose the spread of outputs around such a centre."""
    return "float32" if abs(center) < 1e3 * spread and 1e-12 < spread < 1e12 else "float64"


def _split(task: Task) -> tuple[Rows, Rows]:
    """Of a user's folds it takes the last, which in a time-ordered split is the latest."""
    if task.validation:
        return task.rows, task.validation
    if not (splits := task.folds):
        prepared = prepare(task)
        splits = prepared.splits.take(prepared.positions)
    fold = -1 if task.folds else 0
    return task.rows.take(~splits.left_out[fold]), task.rows.take(splits.validation[fold] > 0)


def _without_offset(task: Task, rows: Rows) -> Rows:
    """The labels and weights that give the same loss with no offset."""
    offsets = rows.offsets(task.offset)
    if isinstance(task.loss, Tweedie):
        weights = rows.weights * np.exp((2 - task.loss.power) * offsets)
        return Rows(rows.columns, rows.labels * np.exp(-offsets), weights)
    return rows if task.offset is None else dataclasses.replace(rows, labels=rows.labels - offsets)


def _initial_span(task: Task, rows: Rows) -> tuple[np.ndarray, float, float]:
    """A score for each row that sets the initial output range, and their centre and scale."""
    if task.classes:  # Bounded logits start in the part of [-2, 2] that the bounds allow.
        return 4.0 * (rows.labels > 0) - 2, 0.0, 1.0
    if task.loss.link is Link.LOG:
        mean = np.average(rows.labels, weights=rows.weights) or 1e-6
        return math.log(mean) + np.where(rows.labels > mean, 1.0, -1.0), 0.0, 1.0
    return rows.labels, *location_and_scale(rows.labels, rows.weights, task.loss)


def _head(task: Task) -> estimator.Head:
    if task.classes:
        is_binary = task.classes == 2
        return estimator.BinaryClassHead() if is_binary else estimator.MultiClassHead(task.classes)
    return estimator.RegressionHead(loss=task.loss.name, power=getattr(task.loss, "power", 1.5))
