"""The network candidates: one small network a fold, on calibrated numbers, trained side by side."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tf_energy import estimator
from tf_energy._runtime import jit, map_blocks
from tf_energy.adanet.preprocessing import NetworkInput
from tf_energy.automl.folds import Deadline, Fitted, Folds, LossHead
from tf_energy.automl.model import EncodingLayer
from tf_energy.lattice.ops.curves import piecewise_linear
from tf_energy.lattice.serialization import register

_FEWEST_NETWORKS = 4
_BLOCK_ROWS = 1024
_CURVES, _HIDDEN = 3, (96, 64)
# The rate decays over this many passes over the rows, within these numbers of steps.
_EPOCHS, _STEPS = 100, (1500, 3000)
# The weights of the inputs move this much faster than others, which weeds out useless ones.
_GAIN_RATE = 3.0


class Recipe(NamedTuple):
    """What sets one kind of network apart.

    Attributes:
        curve_rate: How fast the calibrators learn, against the other weights.
        curve_spread: How far their random outputs spread at the start.
    """

    activation: str
    rate: float
    weight_decay: float
    curve_rate: float
    curve_spread: float


@register
class Networks(EncodingLayer):
    """Maps `(batch, features)` codes to the `(batch, networks * units)` scores of several networks.

    Each reads the `NetworkInput` and its own calibrators of the numbers, weighs these inputs, and
    adds a linear model to a dense network on them.

    Args:
        encoder: Gives the plain inputs.
        columns: The features that have calibrators.
        keypoints: Those of each.
        networks: How many networks.
        curves: How many calibrators each has for a feature.
        widths: Of the hidden layers, then of the output.
        recipe: How they are built and trained. A stored config holds it as a list.
    """

    def __init__(
        self,
        encoder: NetworkInput,
        columns: Sequence[int],
        keypoints: Sequence[Sequence[float]],
        networks: int,
        curves: int,
        widths: Sequence[int],
        recipe: Recipe,
        **kwargs: object,
    ) -> None:
        super().__init__(**kwargs | {"dtype": "float32"})
        self.recipe = recipe = Recipe(*recipe)
        self.encoder, self.networks, self.curves = encoder, networks, curves
        self.widths = list(widths)
        self.columns, self.keypoints = np.array(columns, np.int32), np.array(keypoints, np.float32)
        inputs = encoder.width + len(columns) * curves

        def weight(name: str, spread: float, *shape: int) -> keras.Variable:
            start = keras.initializers.RandomNormal(0, spread) if spread else "zeros"
            return self.add_weight(shape, start, name=name)

        count = self.keypoints.shape[-1]
        spread = recipe.curve_spread / recipe.curve_rate / math.sqrt(max(count, 1))
        self.heights = weight("heights", spread, len(columns), networks * curves, count)
        self.gains = weight("gains", 0, networks, 1, inputs)
        self.linear = weight("linear", 0, networks, inputs, widths[-1])
        self.kernels, self.biases = [], []
        for depth, (before, after) in enumerate(zip([inputs, *widths], widths, strict=False)):
            spread = before**-0.5 * (depth < len(widths) - 1)
            self.kernels.append(weight(f"kernel_{depth}", spread, networks, before, after))
            self.biases.append(weight(f"bias_{depth}", 0, networks, 1, after))
        self.built = True

    def call(self, codes: tf.Tensor) -> tf.Tensor:
        """Returns the scores, network by network."""
        x = tf.tile(self.encoder(codes)[None], [self.networks, 1, 1])
        if len(self.columns):
            numbers = tf.transpose(tf.gather(codes, self.columns, axis=1))
            numbers = tf.where(tf.math.is_nan(numbers), 0.0, numbers)
            heights = self.heights * self.recipe.curve_rate
            curves = piecewise_linear(numbers, tf.constant(self.keypoints), heights)
            curves -= tf.reduce_sum(heights, axis=2, keepdims=True) / 2
            curves = tf.reshape(curves, [len(self.columns) * self.curves, self.networks, -1])
            x = tf.concat([x, tf.transpose(curves, [1, 2, 0])], axis=2)
        hidden = x = x * (1 + _GAIN_RATE * self.gains)
        for kernel, bias in zip(self.kernels[:-1], self.biases[:-1], strict=True):
            hidden = keras.activations.get(self.recipe.activation)(tf.matmul(hidden, kernel) + bias)
        scores = tf.matmul(hidden, self.kernels[-1]) + self.biases[-1] + tf.matmul(x, self.linear)
        return tf.reshape(tf.transpose(scores, [1, 0, 2]), [-1, self.networks * self.widths[-1]])

    def compute_output_shape(self, input_shape: Sequence[int | None]) -> tuple[int | None, int]:
        """Returns `(batch, networks * units)`."""
        return input_shape[0], self.networks * self.widths[-1]


def fit_networks(folds: Folds, deadline: Deadline, seed: int, recipe: Recipe) -> Fitted:
    """Returns the networks as they were when their held-out loss was lowest."""
    rows, units = folds.labels.shape
    copies = math.ceil(_FEWEST_NETWORKS / len(folds.training)) if len(folds.training) < 3 else 1
    count = copies * len(folds.training)
    points = list(map(np.unique, folds.quantiles))
    numbers = [c for c, own in enumerate(folds.encodings) if not own.codes and len(points[c]) > 2]
    width = folds.quantiles.shape[1]
    keypoints = [np.pad(points[c], (0, width - len(points[c])), "edge").tolist() for c in numbers]

    def build(codes: keras.KerasTensor) -> keras.Model:
        encoder, widths = NetworkInput(folds.encodings, dtype="float32"), [*_HIDDEN, units]
        layer = Networks(encoder, numbers, keypoints, count, _CURVES, widths, recipe)
        return keras.Model(codes, layer(codes))

    batch_size = 128 if rows < 20_000 else 256
    steps = int(np.clip(_EPOCHS * rows / batch_size, *_STEPS))
    schedule = keras.optimizers.schedules.CosineDecay(recipe.rate, steps, 0.05)
    optimizer = keras.optimizers.AdamW(schedule, recipe.weight_decay, beta_2=0.97)
    config = estimator.RunConfig(tf_random_seed=seed, progress=False)
    trainer = estimator.Estimator(build, _FoldsHead(folds, count), optimizer, config=config)
    weights = np.tile(folds.training, (copies, 1)).T
    targets = np.c_[folds.labels, folds.offsets, weights].astype(np.float32)
    watch = _BestAverage(trainer, folds, deadline, int(np.clip(rows / batch_size, 16, 128)))
    trainer.train(
        estimator.Arrays(folds.codes, targets, batch_size=batch_size, seed=seed), [watch], steps
    )
    layer, mean = trainer.model.layers[-1], keras.layers.Dense(units, dtype="float32")
    layer.set_weights(watch.best)
    model = keras.Sequential([keras.Input((len(folds.encodings),)), layer, mean])
    shares = np.tile(folds.shares, copies)[:, None] / copies
    mean.set_weights([np.kron(shares, np.eye(units)), folds.start])
    model.trainable = False
    return Fitted(model, watch.held_out)


class _FoldsHead(LossHead):
    """Its labels are the labels, the offset, and each network's weight for the row."""

    def __init__(self, folds: Folds, networks: int) -> None:
        self._units, self._start = folds.labels.shape[1], folds.start.astype(np.float32)
        super().__init__(folds.loss, networks * self._units)

    def _own_losses(self, labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        labels, offsets, weights = tf.split(labels[:, None], [self._units, 1, -1], axis=2)
        scores = tf.reshape(logits, [-1, weights.shape[2], self._units]) + self._start + offsets
        return self.loss(labels, scores, keras.ops)[..., 0] * weights[:, 0]


class _BestAverage(estimator.Hook):
    """Keeps the best moving average of the weights, and stops when none better has come for long.

    Attributes:
        best: The weights.
        held_out: Their `(validated, units)` held-out scores.
    """

    def __init__(
        self, trainer: estimator.Estimator, folds: Folds, deadline: Deadline, period: int
    ) -> None:
        self.every_n_steps = period
        self._trainer, self._folds, self._deadline = trainer, folds, deadline
        self._lowest, self._best_step = math.inf, 0

    def begin(self) -> None:
        self._layer = self._trainer.model.layers[-1]
        self._average = self._layer.get_weights()
        self._run = jit(lambda weights, x: self._layer.stateless_call(weights, [], x)[0])
        self._validate(0)

    def after_run(self, run_context: estimator.RunContext, run_values: object) -> None:
        step, latest = run_context.step, self._layer.get_weights()
        # The average reaches back over about the last sixth of the steps.
        new = min(1, 6 * self.every_n_steps / (step + 5 * self.every_n_steps))
        self._average = [a + new * (b - a) for a, b in zip(self._average, latest, strict=True)]
        self._validate(step)
        is_stale = step - self._best_step > max(200, 4 * self.every_n_steps, self._best_step / 3)
        if is_stale or self._deadline.has_passed:
            run_context.request_stop()

    def _validate(self, step: int) -> None:
        folds, weights = self._folds, list(map(tf.constant, self._average))
        own, rows = folds.validated
        scores = map_blocks(
            lambda x, _: self._run(weights, x).numpy(), folds.codes[rows], _BLOCK_ROWS, _BLOCK_ROWS
        )
        scores = scores.reshape(len(rows), -1, len(folds.training), len(folds.start)).mean(axis=1)
        scores = scores[np.arange(len(rows)), own] + folds.start
        if (loss := folds.loss_of(scores)) < self._lowest * (1 - 2e-4):
            self._lowest, self._best_step = loss, step
            self.best, self.held_out = self._average, scores
