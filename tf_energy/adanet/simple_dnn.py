"""A ready search space: dense networks that may get one layer deeper each iteration."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import cast

import keras

from tf_energy._checks import check_integer, check_list, check_number, invalid
from tf_energy._runtime.distribution import Distribution
from tf_energy.adanet import subnetwork
from tf_energy.adanet.preprocessing import Preprocessing
from tf_energy.estimator import BinaryClassHead, Loss, minimize
from tf_energy.estimator.inputs import Symbolic, Variable
from tf_energy.estimator.train_ops import OptimizerLike, TrainOp, new_optimizer
from tf_energy.estimator.user_code import seeded

_OWNER = "simple_dnn.Generator"
_LEARNING_RATE = 0.005


class Generator(subnetwork.Generator):
    """Proposes two networks: as deep as the newest member, and one layer deeper.

    Each is `depth` times (dense, ReLU, dropout), then linear logits. Its complexity is
    `sqrt(depth)`, and its name `linear` or `<depth>_layer_dnn`. It reads raw columns and
    predicts raw labels: their scales, gap fills and vocabularies are learned from the data.

    Args:
        feature_columns: Names of features, or columns from `tf.feature_column`. By default all
            features.
        optimizer: A Keras optimizer, its name, or a function that makes one. By default Adam at
            a rate of 0.005.
        layer_size: Units in each hidden layer.
        initial_num_layers: The smaller depth of the first iteration.
        learn_mixture_weights: Whether `optimizer` also trains the mixture weights of an
            ensembler that has no optimizer of its own.
        dropout: The fraction of hidden units to drop in training.
        seed: Seeds the first weights and dropout, instead of the estimator's seed.

    >>> first = Generator(initial_num_layers=1).generate_candidates(None, 0, [], [])
    >>> [builder.name for builder in first]
    ['1_layer_dnn', '2_layer_dnn']
    """

    def __init__(
        self,
        feature_columns: Iterable[object] | None = None,
        optimizer: OptimizerLike | None = None,
        layer_size: int = 32,
        initial_num_layers: int = 0,
        learn_mixture_weights: bool = False,
        dropout: float = 0.0,
        seed: int | None = None,
    ) -> None:
        if feature_columns is not None:
            feature_columns = check_list("feature_columns", _OWNER, feature_columns)
            # A set of columns has no order of its own.
            feature_columns.sort(key=lambda c: str(getattr(c, "name", c)))
            if not feature_columns:
                raise invalid("feature_columns", _OWNER, "None or at least one column", [])
        optimizer = optimizer or (lambda: keras.optimizers.Adam(_LEARNING_RATE))
        if not callable(optimizer):
            new_optimizer(optimizer, _OWNER)  # Refuses a bad one now.
        if check_number("dropout", _OWNER, dropout, 0, 1) == 1:
            raise invalid("dropout", _OWNER, "below 1", dropout)
        self._first = _DenseBuilder(
            feature_columns,
            optimizer,
            check_integer("layer_size", _OWNER, layer_size),
            check_integer("initial_num_layers", _OWNER, initial_num_layers, 0),
            learn_mixture_weights,
            dropout,
        )
        self._seed = seed

    def generate_candidates(
        self,
        previous_ensemble: subnetwork.Ensemble | None,
        iteration_number: int,
        previous_ensemble_reports: Sequence[subnetwork.MaterializedReport],
        all_reports: Sequence[subnetwork.MaterializedReport],
    ) -> Sequence[subnetwork.Builder]:
        """Returns the two builders."""
        depth = self._first.depth
        if previous_ensemble is not None:
            depth = cast(Mapping[str, int], previous_ensemble.subnetworks[-1].shared)["num_layers"]
        seed = None if self._seed is None else f"{self._seed}/{iteration_number}"
        return [dataclasses.replace(self._first, depth=d, seed=seed) for d in (depth, depth + 1)]


@dataclasses.dataclass(eq=False)
class _DenseBuilder(subnetwork.Builder):
    feature_columns: Sequence[object] | None
    optimizer: OptimizerLike
    layer_size: int
    depth: int
    learn_mixture_weights: bool
    dropout: float
    seed: str | None = None

    def __post_init__(self) -> None:
        self.name = f"{self.depth}_layer_dnn" if self.depth else "linear"

    def build_subnetwork(  # type: ignore[override]
        self,
        features: Symbolic,
        logits_dimension: int | Mapping[str, int],
        preprocessing: Preprocessing | None = None,
        **unused: object,
    ) -> subnetwork.Subnetwork:
        # A user's builder that wraps this one need not pass it on.
        preprocessing = preprocessing or Preprocessing(BinaryClassHead(), Distribution(), None)
        with contextlib.nullcontext() if self.seed is None else seeded(self.seed, self.depth):
            hidden = preprocessing.inputs(features, self.feature_columns)
            for _ in range(self.depth):
                hidden = keras.layers.Dense(self.layer_size, "relu")(hidden)
                if self.dropout:
                    hidden = keras.layers.Dropout(self.dropout)(hidden)
            if isinstance(logits_dimension, Mapping):
                logits = {
                    head: preprocessing.logits(keras.layers.Dense(n)(hidden), head)
                    for head, n in logits_dimension.items()
                }
                hidden = dict.fromkeys(logits, hidden)
            else:
                logits = preprocessing.logits(keras.layers.Dense(logits_dimension)(hidden))
        shared = {"num_layers": self.depth}
        self._scaled = preprocessing.loss
        return subnetwork.Subnetwork(hidden, logits, math.sqrt(self.depth), shared=shared)

    def build_subnetwork_train_op(  # type: ignore[override]
        self, loss: Loss, var_list: Sequence[Variable], **unused: object
    ) -> TrainOp:
        return minimize(self.optimizer, self._scaled(loss), var_list)

    def build_mixture_weights_train_op(self, loss: Loss, var_list: Sequence[Variable]) -> TrainOp:
        optimizer = self.optimizer if self.learn_mixture_weights else None
        return optimizer and minimize(optimizer, self._scaled(loss), var_list)

    def build_subnetwork_report(self) -> subnetwork.Report:
        hparams = {"layer_size": self.layer_size, "num_layers": self.depth}
        return subnetwork.Report(hparams, {"complexity": math.sqrt(self.depth)}, {})
