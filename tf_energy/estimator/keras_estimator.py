"""The estimator of one Keras model."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf

from tf_energy import serving
from tf_energy._checks import invalid
from tf_energy._runtime import jit
from tf_energy._runtime.compiler import NestedTensors
from tf_energy._runtime.distribution import Distribution
from tf_energy._runtime.records import State
from tf_energy.estimator import checkpoints, evaluation, features, graphs
from tf_energy.estimator.base import (
    BaseEstimator,
    DivergedError,
    NotTrainedError,
    RunConfig,
    Training,
)
from tf_energy.estimator.evaluation import MetricFunction, Metrics, Outputs
from tf_energy.estimator.heads import Head
from tf_energy.estimator.inputs import Examples, Features, Logits, Symbolic, Variable
from tf_energy.estimator.loop import MAIN_STREAM, Loop, Run, TrainingTask
from tf_energy.estimator.streams import Stream
from tf_energy.estimator.summaries import Summary
from tf_energy.estimator.train_ops import (
    Batch,
    Forward,
    Loss,
    Minimize,
    OptimizerLike,
    TrainOpSpec,
    new_optimizer,
)
from tf_energy.estimator.user_code import seeded


class Estimator(BaseEstimator):
    """Trains one Keras model, many steps a compiled call.

    The model's `losses` are added to the head's, and its variables' constraints are applied
    after every step.

    Args:
        model: A Keras model from features to logits, which is trained in place. Or a function
            that makes one from the symbolic features, under the estimator's seed and strategy.
        head: The task.
        optimizer: A Keras optimizer, its name, or a function that makes one.
        model_dir: The folder for the checkpoint and summaries. `None` keeps nothing on disk.
        config: How to run.
        seed: Seeds what the estimator builds.
        metric_fn: Takes any of `features`, `labels` and `predictions`, and returns further
            metrics by name: Keras metrics updated on those rows, or values to average.

    >>> import keras
    >>> import numpy as np
    >>> from tf_energy import estimator
    >>> x = np.linspace(-1, 1, 64)[:, None]
    >>> rows = estimator.Arrays(x, 3 * x + 1)
    >>> model = keras.Sequential([keras.layers.Dense(1)])
    >>> line = estimator.Estimator(model, estimator.RegressionHead(), keras.optimizers.SGD(0.3))
    >>> line.train(rows, steps=100).evaluate(rows)["loss"] < 1e-6
    True
    >>> next(line.predict(rows))["predictions"].round(2)
    array([-2.], dtype=float32)
    """

    def __init__(
        self,
        model: keras.Model | Callable[[Symbolic], keras.Model],
        head: Head,
        optimizer: OptimizerLike = "adam",
        *,
        model_dir: str | os.PathLike[str] | None = None,
        config: RunConfig | None = None,
        seed: int | None = None,
        metric_fn: MetricFunction | None = None,
    ) -> None:
        super().__init__(head, model_dir, config, seed, metric_fn)
        if not callable(model):
            raise invalid("model", "Estimator", "a Keras model or a function that makes one", model)
        self._given = model
        with self._distribution.scope():
            # An unused optimizer is taken as it is, so that hooks can set its learning rate.
            is_usable = isinstance(optimizer, keras.optimizers.Optimizer) and not optimizer.built
            if not is_usable or self._distribution.strategy:
                optimizer = new_optimizer(optimizer, type(self).__name__)
        self.optimizer = optimizer
        self._program: KerasProgram | None = None
        self._loop: Loop | None = None
        self._fallback: State | None = None

    def _design(self, stream: Stream) -> State | None:
        """Returns, as JSON, what `_build` needs to know about the data."""
        if isinstance(self._given, keras.Model) and packer_of(self._given):
            return None
        return features.schema_of(stream.sample, self.head.weight_columns)

    def _build(self, schema: State | None) -> keras.Model:
        """Returns the model with all its variables made."""
        if schema is None:
            return self._given
        placeholders = features.placeholders(schema)
        model = self._given if isinstance(self._given, keras.Model) else self._given(placeholders)
        if not isinstance(model, keras.Model):
            raise invalid("model", "Estimator", "a function that returns a Keras model", model)
        if not model.built:
            model(features.arrange_for(model, placeholders))
        return model

    def _start(self, schema: State | None, is_new: bool = False) -> Loop:
        strategy = self._distribution.strategy
        with self._distribution.scope(), seeded(self._seed):
            model = self._build(schema)
            if is_new:  # A checkpoint opens in any case.
                inputs = None
                if schema and not packer_of(model):
                    inputs = features.arrange_for(model, features.placeholders(schema))
                self.head.refuse_probabilities(model, inputs)
            if strategy and not all(
                strategy.extended.variable_created_in_scope(v.value) for v in model.weights
            ):
                allowed = "made inside `strategy.scope()`, or a function that makes it"
                raise invalid("model", "Estimator", allowed, model)
            names, summary = features.column_order(schema or {}), self._summary("train")
            program = KerasProgram(
                model, self.head, self.optimizer, summary, self._metric_fn, names
            )
        self._schema, self._program = schema, program
        self._loop = Loop(program, self.config, self._distribution)
        return self._loop

    def _train(self, training: Training) -> None:
        loop = self._loop or self._start(self._design(training.stream), is_new=True)
        features.check_kinds(training.stream.sample[0].features, self._schema)
        if not training.is_resumed:
            loop.restart()
        self._fallback = loop.get_state()

        def report(steps: int) -> None:
            self._bar.set_postfix(loss=f"{loop.recent['model']:.4g}", refresh=False)
            self._report(steps)

        streams = {MAIN_STREAM: training.stream}
        run = Run(streams, training.hooks, training.last_step, training.first_step, 0, report)
        loop.run(run)

    def _save(self) -> None:
        """Keeps a healthy state, to resume from and to fall back on; else falls back."""
        loop, fallback = self._loop, self._fallback
        assert loop is not None and fallback is not None
        weights = checkpoints.values_of(self._model().trainable_variables)
        if loop.has_diverged or not all(np.isfinite(weight).all() for weight in weights):
            failed_at, self._unfinished = loop.step, None
            loop.set_state(fallback)
            kept = f"The model is back at step {loop.step}."
            raise DivergedError(f"By step {failed_at}, training has", kept)
        self._fallback = loop.get_state()
        super()._save()

    def _steps_taken(self) -> int:
        return self._loop.step if self._loop else 0

    def _trained(self) -> KerasProgram:
        if self._program is None:
            raise NotTrainedError
        return self._program

    def _model(self) -> keras.Model:
        return self._trained().model

    def _outputs(self, raw: Features) -> Outputs:
        return self._trained().infer(raw)

    def _evaluate(self, tables: Iterable[Examples]) -> Metrics:
        return self._trained().evaluate(tables, self._distribution)

    def _logits_spec(self) -> tuple[serving.ServingSpec, object]:
        model = self._model()
        if isinstance(model, serving.Servable):
            return model.serving_spec(), (None, {})
        if self._schema is None:
            allowed = "given a `serving_spec` method, as it has an `encoder.pack` of its own"
            raise invalid("model", "an export", allowed, model)
        inputs = features.placeholders(self._schema)
        logits = model(features.arrange_for(model, inputs))
        logits = logits[0] if isinstance(logits, list | tuple) else logits
        return graphs.serving_spec(inputs, tf.nest.flatten(logits)), (logits, {})

    def _describe(self) -> State:
        return {"kind": "model", "optimizer": type(self.optimizer).__name__}

    def _get_state(self) -> State:
        layers = graphs.describe(self._model())
        return {"blueprint": self._schema, "layers": layers, "loop": self._fallback}

    def _set_state(self, state: State) -> None:
        loop = self._loop or self._start(state["blueprint"])
        checkpoints.check_same("model", state["layers"], graphs.describe(self._model()))
        loop.set_state(state["loop"])


def packer_of(model: keras.Model) -> Callable[[Features], NestedTensors] | None:
    """Returns the model's own preprocessing, `model.encoder.pack`, if it has one.

    It maps raw features, arrays or tensors, to numeric `(rows, ...)` ones that the model also
    takes, row by row and without trainable weights.
    """
    return getattr(getattr(model, "encoder", None), "pack", None)


class KerasProgram:
    """Splits a built model into preprocessing, which XLA cannot compile, and a core."""

    constants: Sequence[Variable] = ()
    features: Symbolic = None

    def __init__(
        self,
        model: keras.Model,
        head: Head,
        optimizer: keras.optimizers.Optimizer,
        summary: Summary,
        metric_fn: MetricFunction | None,
        column_names: Collection[str],
    ) -> None:
        self._column_names = column_names
        self.model, self.head, self._metric_fn = model, head, metric_fn
        self.counter = tf.Variable(0, dtype=tf.int64, trainable=False)
        self._loss = Loss()
        trainable = model.trainable_variables
        train_op = Minimize(optimizer, self._loss, trainable) if trainable else None
        self.tasks: Sequence[TrainingTask] = [
            TrainingTask("model", TrainOpSpec(train_op), model.variables, summary)
        ]
        self._pack = packer_of(model)
        self._look_up = self._pack and jit(self._pack, xla=False, any_rows=True)
        self._core, self._layout = model, None
        if getattr(model, "inputs", None) and not self._pack:
            self._cut_off_lookups(model)
        self._infer = jit(self._outputs, xla=False, any_rows=True)

    def preprocess(self, raw: Features) -> NestedTensors:
        """Maps raw features to what the core reads."""
        raw = features.without(raw, self.head.weight_columns)
        if self._pack is None:
            raw = features.arrange_for(self.model, raw, self._column_names)
            raw = tf.nest.map_structure(features.as_tensor, raw)
        elif not all(map(tf.is_tensor, tf.nest.flatten(raw))):
            return tf.nest.map_structure(tf.convert_to_tensor, self._pack(raw))
        return self._look_up(raw) if self._look_up else raw

    def step(self, batches: Mapping[str, Batch], active: Collection[str]) -> list[tf.Tensor]:
        """Trains on one batch."""
        batch = batches[MAIN_STREAM]

        def forward() -> Forward:
            logits = self._logits(batch.inputs, training=True)
            row_losses = self.head.row_losses(logits, batch.targets)
            return Forward(batch.mean(row_losses, self._core.losses), logits)

        return [self._loss.run_step(self.tasks[0].spec.train_op, forward, batch).loss]

    def infer(self, raw: Features) -> Outputs:
        """Runs the model on raw features, in inference mode."""
        return self._infer(self.preprocess(raw))

    def evaluate(
        self, tables: Iterable[Examples], distribution: Distribution, task: str | None = None
    ) -> Metrics:
        """Returns the model's metrics."""
        results = evaluation.evaluate(
            lambda raw: {"": self.infer(raw)}, self.head, tables, distribution, self._metric_fn
        )[""]
        results["loss"] += results.pop("penalty")
        return results

    def _cut_off_lookups(self, model: keras.Model) -> None:
        sources = graphs.walk(model.outputs, graphs.is_lookup)[1]
        if all(graphs.node_of(source).is_input for source in sources):
            return
        self._core = graphs.Section(model.outputs, graphs.is_lookup)
        self._layout = model.outputs[0] if isinstance(model, keras.Sequential) else model.output
        lookups = graphs.Section(sources)

        def look_up(columns: NestedTensors) -> list[tf.Tensor]:
            return graphs.fill(sources, lookups.compute(graphs.bind(model.inputs, columns)))

        self._look_up = jit(look_up, xla=False, any_rows=True)

    def _logits(self, inputs: NestedTensors, training: bool) -> Logits:
        logits = self._core(inputs, training=training)
        if self._layout is not None:
            logits = tf.nest.pack_sequence_as(self._layout, logits)
        if isinstance(logits, list | tuple) and len(logits) == 1:
            (logits,) = logits
        self.head.check_logits(logits, "the model")
        return self.head.logits_from(self.model, logits)

    def _outputs(self, inputs: NestedTensors) -> Outputs:
        logits = self._logits(inputs, training=False)
        penalties = [tf.reduce_sum(tf.cast(loss, tf.float32)) for loss in self._core.losses]
        return Outputs(logits, {}, tf.add_n([0.0, *penalties]))
