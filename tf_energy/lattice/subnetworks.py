"""Monotone AdaNet: lattice ensembles as the subnetworks of a search.

With `ComplexityRegularizedEnsembler(non_negative=True)`, `lattice.certify` proves the grown model
as monotone as its members.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from tf_energy._checks import invalid
from tf_energy._runtime.compiler import Nested, NestedTensors
from tf_energy._runtime.records import State
from tf_energy._tables import Table, select
from tf_energy.adanet import subnetwork
from tf_energy.adanet.ensemble.mixture import Mixture, MixtureWeightType
from tf_energy.estimator import Loss, minimize
from tf_energy.estimator.inputs import Symbolic, Variable
from tf_energy.estimator.train_ops import OptimizerLike, TrainOp
from tf_energy.lattice.certificate import Facts, facts_of, signals
from tf_energy.lattice.configs import CalibratedLatticeEnsembleConfig, FeatureConfig
from tf_energy.lattice.premade import CalibratedLatticeEnsemble, from_data
from tf_energy.lattice.premade.encoder import ENCODED, Encoder
from tf_energy.lattice.spec.features import parse_features

_LEARNING_RATE = 0.02


class Generator(subnetwork.Generator):
    """Proposes two freshly drawn ensembles: of the newest member's rank, and of one more.

    A member's complexity is the square root of its rank.

    Args:
        model_config: The first candidate, with `"random"` or `"rtl_layer"` lattices.
        features: The training table, or a sample of it, for keypoints and vocabularies.
        labels: Its labels.
        optimizer: A Keras optimizer, its name, or a function that makes one. By default Adam at
            a rate of 0.02.
        **options: For `lattice.premade.from_data`, such as `num_classes`.

    >>> table = {"debt": [0.1, 0.5, 0.9], "age": [20, 60, 40], "income": [9, 1, 3]}
    >>> config = CalibratedLatticeEnsembleConfig(num_lattices=3, lattice_rank=2)
    >>> builders = Generator(config, table, [0, 1, 1]).generate_candidates(None, 0, [], [])
    >>> print(*(builder.name for builder in builders))
    rank_2_lattices rank_3_lattices
    """

    def __init__(
        self,
        model_config: CalibratedLatticeEnsembleConfig,
        features: Table,
        labels: ArrayLike,
        optimizer: OptimizerLike | None = None,
        **options: Any,
    ) -> None:
        if getattr(model_config, "lattices", None) not in ("random", "rtl_layer"):
            allowed = "an ensemble config with 'random' or 'rtl_layer' lattices"
            raise invalid("model_config", "lattice.subnetworks.Generator", allowed, model_config)
        self._first = cast(dict, from_data(model_config, features, labels, **options).get_config())
        self._first["model_config"]["lattices"] = model_config.lattices
        self._optimizer = optimizer or (lambda: keras.optimizers.Adam(_LEARNING_RATE))

    def generate_candidates(
        self,
        previous_ensemble: subnetwork.Ensemble | None,
        iteration_number: int,
        previous_ensemble_reports: Sequence[subnetwork.MaterializedReport],
        all_reports: Sequence[subnetwork.MaterializedReport],
    ) -> Sequence[subnetwork.Builder]:
        """Proposes the candidates of one iteration.

        Args:
            previous_ensemble: The best ensemble so far, or `None` in the first iteration.
            iteration_number: Counts from 0, and seeds the arrangement of the lattices.
            previous_ensemble_reports: Not used.
            all_reports: Not used.

        Returns:
            Two builders, or one if the rank has reached the number of features.
        """
        config = self._first["model_config"]
        rank = config["lattice_rank"]
        if previous_ensemble is not None:
            rank = cast(Mapping[str, int], previous_ensemble.subnetworks[-1].shared)["rank"]
        seed = config["random_seed"] + iteration_number
        ranks = sorted({rank, max(rank, min(rank + 1, len(config["feature_configs"])))})
        configs = [config | {"lattice_rank": each, "random_seed": seed} for each in ranks]
        return [_Builder(self._first | {"model_config": each}, self._optimizer) for each in configs]


@dataclasses.dataclass(eq=False)
class _Builder(subnetwork.Builder):
    described: State
    optimizer: OptimizerLike

    def __post_init__(self) -> None:
        self.name = f"rank_{self.described['model_config']['lattice_rank']}_lattices"

    def build_subnetwork(self, features: Symbolic, **unused: object) -> subnetwork.Subnetwork:  # type: ignore[override]
        model = CalibratedLatticeEnsemble.from_config({**self.described, "name": None})
        if isinstance(features, Mapping):
            features = select(features, model.encoder.names)
        configs = self.described["model_config"]["feature_configs"]
        encoding = TableEncoding(configs, dtype=model.dtype)
        rank = self.described["model_config"]["lattice_rank"]
        logits = model({ENCODED: encoding(features)})
        return subnetwork.Subnetwork(logits, logits, math.sqrt(rank), shared={"rank": rank})

    def build_subnetwork_train_op(  # type: ignore[override]
        self, loss: Loss, var_list: Sequence[Variable], **unused: object
    ) -> TrainOp:
        return minimize(self.optimizer, loss, var_list)


@keras.saving.register_keras_serializable(package="tf_energy")
class TableEncoding(keras.Layer):
    """A premade model's encoder as a layer, so that a loop can run it ahead of its compiled steps.

    Args:
        feature_configs: As in the `get_config` of the model's config.
    """

    def __init__(self, feature_configs: Sequence[State], **kwargs: Any) -> None:
        super().__init__(**kwargs | {"autocast": False})
        configs = [FeatureConfig.from_config(each["config"]) for each in feature_configs]
        self._config = CalibratedLatticeEnsembleConfig(configs)
        self._encoder = Encoder(parse_features("TableEncoding", configs), self.dtype)

    def call(self, inputs: Table) -> tf.Tensor:
        """Maps a list of columns, or a matrix, to the packed `(batch, features)` matrix."""
        return self._encoder.pack(inputs)[ENCODED]

    def compute_output_spec(self, inputs: NestedTensors) -> keras.KerasTensor:
        """Returns the symbolic output."""
        dtype = "int64" if self._encoder.dtype == "float64" else self._encoder.dtype
        return keras.KerasTensor((None, len(self._encoder.names)), dtype)

    def shape_flow(
        self, inputs: Nested[signals.Signal], through: Callable[..., object]
    ) -> signals.Signal:
        """Tells `lattice.certify` that the columns pass unchanged."""
        return signals.join(keras.tree.flatten(inputs))

    def get_config(self) -> State:
        """Returns the arguments of this layer."""
        described = self._config.get_config()["feature_configs"]
        return super().get_config() | {"feature_configs": described}


@facts_of.register(Mixture)
def _mixture_facts(mixture: Mixture, inputs: object) -> Facts:
    """A mixture is linear, so it passes on each direction with the sign of its weight."""
    blocks = [weight.numpy() for weight in mixture.mixture_weights]
    if mixture.mixture_weight_type != MixtureWeightType.MATRIX:
        blocks = [np.eye(mixture.logits_dimension) * block for block in blocks]
    weights = np.concatenate(blocks).T
    return Facts(directions=np.nan_to_num(np.sign(weights)), declared=False, reaches=weights != 0)
