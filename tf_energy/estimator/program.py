"""What the loop trains: one model, or all the candidates of an AdaNet iteration."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Protocol

import tensorflow as tf

from tf_energy._runtime.distribution import Distribution
from tf_energy.estimator.heads import Head
from tf_energy.estimator.inputs import Table
from tf_energy.estimator.summaries import Summary
from tf_energy.estimator.train_ops import Batch, TrainOpSpec

MAIN_STREAM = ""


@dataclasses.dataclass(eq=False)
class Task:
    """One thing that trains, and can be stopped, by itself.

    Attributes:
        name: Unique in its program.
        spec: Its train op and hooks.
        variables: Its model's variables, trainable or not.
        summary: Where its loss is written.
        leads: Whether the run goes on for its sake.
        competes: Whether it may be the model that the run yields.
        stream: The name of the stream that it trains on.
    """

    name: str
    spec: TrainOpSpec
    variables: Sequence[Any]
    summary: Summary
    leads: bool = True
    competes: bool = True
    stream: str = MAIN_STREAM


class Program(Protocol):
    """Tasks that train side by side.

    Attributes:
        counter: The int64 number of steps taken, for train ops to read.
        constants: Model variables that steps may read but never train.
    """

    head: Head
    tasks: Sequence[Task]
    counter: tf.Variable
    constants: Sequence[Any]

    def front(self, features: Any) -> Any:
        """Maps raw features to the tensors that `step` reads, row by row and outside XLA."""

    def step(self, batches: Mapping[str, Batch], active: Collection[str]) -> Sequence[tf.Tensor]:
        """Trains the `active` tasks on one batch, and returns the loss of every task."""

    def evaluate(
        self, tables: Iterable[Table], distribution: Distribution, task: str | None
    ) -> dict[str, float]:
        """Returns the metrics of one task, or of the best one that competes."""

    def resolve(self, values: list[Any], features: Any) -> list[Any]:
        """Returns `values` with any symbolic tensors computed on some raw features."""
