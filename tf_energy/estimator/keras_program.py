"""One Keras model as a program for the loop."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_energy._runtime import jit
from tf_energy._runtime.distribution import Distribution
from tf_energy.estimator import evaluation, features, graphs
from tf_energy.estimator.evaluation import MetricFunction, Outputs
from tf_energy.estimator.heads import Head
from tf_energy.estimator.inputs import Table
from tf_energy.estimator.program import MAIN_STREAM, Task
from tf_energy.estimator.summaries import Summary
from tf_energy.estimator.train_ops import Batch, Forward, Loss, Minimize, TrainOpSpec


def packer_of(model: keras.Model) -> Callable[[Any], Any] | None:
    """Returns the model's own front, `model.encoder.pack`, if it has one.

    It maps raw features, arrays or tensors, to numeric `(rows, ...)` ones that the model also
    takes, row by row and without trainable weights.
    """
    return getattr(getattr(model, "encoder", None), "pack", None)


class KerasProgram:
    """Splits a built model into a front that XLA cannot compile and a core that it can."""

    constants: Sequence[Any] = ()

    def __init__(
        self,
        model: keras.Model,
        head: Head,
        optimizer: keras.optimizers.Optimizer,
        summary: Summary,
        metric_fn: MetricFunction | None,
        column_names: Collection[str] = (),
    ) -> None:
        self._column_names = column_names
        self.model, self.head, self._metric_fn = model, head, metric_fn
        self.counter = tf.Variable(0, dtype=tf.int64, trainable=False)
        self._loss = Loss()
        trainable = model.trainable_variables
        train_op = Minimize(optimizer, self._loss, trainable) if trainable else None
        self.tasks: Sequence[Task] = [
            Task("model", TrainOpSpec(train_op), model.variables, summary)
        ]
        self._pack = packer_of(model)
        self._traced_front = self._pack and jit(self._pack, xla=False, any_rows=True)
        self._core, self._layout = model, None
        if getattr(model, "inputs", None) and not self._pack:
            self._cut_off_lookups(model)
        self._infer = jit(self._outputs, xla=False, any_rows=True)

    def front(self, raw: Any) -> Any:
        """Maps raw features to what the core reads."""
        raw = features.without(raw, self.head.weight_columns)
        if self._pack is None:
            raw = features.arrange_for(self.model, raw, self._column_names)
            raw = tf.nest.map_structure(features.as_tensor, raw)
        elif not all(map(tf.is_tensor, tf.nest.flatten(raw))):
            return tf.nest.map_structure(tf.convert_to_tensor, self._pack(raw))
        return self._traced_front(raw) if self._traced_front else raw

    def step(self, batches: Mapping[str, Batch], active: Collection[str]) -> list[tf.Tensor]:
        """Trains on one batch."""
        batch = batches[MAIN_STREAM]

        def forward() -> Forward:
            logits = self._logits(batch.inputs, training=True)
            row_losses = self.head.row_losses(logits, batch.targets)
            return Forward(batch.mean(row_losses, self._core.losses), logits)

        return [self._loss.run_step(self.tasks[0].spec.train_op, forward, batch).loss]

    def infer(self, raw: Any) -> Outputs:
        """Runs the model on raw features, in inference mode."""
        return self._infer(self.front(raw))

    def evaluate(
        self, tables: Iterable[Table], distribution: Distribution, task: str | None
    ) -> dict[str, float]:
        """Returns the model's metrics."""
        results = evaluation.evaluate(
            lambda raw: {"": self.infer(raw)}, self.head, tables, distribution, self._metric_fn
        )[""]
        results["loss"] += results.pop("penalty")
        return results

    def resolve(self, values: list[Any], raw: Any) -> list[Any]:
        """Returns `values`, as this program adds no symbolic summaries."""
        return values

    def _cut_off_lookups(self, model: keras.Model) -> None:
        sources = graphs.walk(model.outputs, graphs.is_lookup)[1]
        if all(graphs.node_of(source).is_input for source in sources):
            return
        self._core, lookups = (
            graphs.Section(model.outputs, graphs.is_lookup),
            graphs.Section(sources),
        )
        self._layout = model.outputs[0] if isinstance(model, keras.Sequential) else model.output

        def look_up(columns: Any) -> list[tf.Tensor]:
            return graphs.fill(sources, lookups.compute(graphs.bind(model.inputs, columns)))

        self._traced_front = jit(look_up, xla=False, any_rows=True)

    def _logits(self, inputs: Any, training: bool) -> Any:
        logits = self._core(inputs, training=training)
        if self._layout is not None:
            logits = tf.nest.pack_sequence_as(self._layout, logits)
        if isinstance(logits, list | tuple) and len(logits) == 1:
            (logits,) = logits
        self.head.check_logits(logits, "the model")
        return logits

    def _outputs(self, inputs: Any) -> Outputs:
        logits = self._logits(inputs, training=False)
        penalties = [tf.reduce_sum(tf.cast(loss, tf.float32)) for loss in self._core.losses]
        return Outputs(logits, {}, tf.add_n([0.0, *penalties]))
