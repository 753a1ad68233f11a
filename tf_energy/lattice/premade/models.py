"""The premade models. Each says only how its config becomes a body."""

from __future__ import annotations

import dataclasses
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_energy._checks import invalid
from tf_energy.lattice import configs
from tf_energy.lattice.premade.base import PremadeModel
from tf_energy.lattice.premade.encoder import SetEncoder
from tf_energy.lattice.premade.lattice_body import Design, LatticeBody
from tf_energy.lattice.premade.linear_body import LinearBody
from tf_energy.lattice.premade.set_body import SetBody
from tf_energy.lattice.premade.structure import resolve_lattices
from tf_energy.lattice.spec.relations import Relations

_serializable = keras.saving.register_keras_serializable(package="tf_energy")


@_serializable
class CalibratedLinear(PremadeModel):
    """A weighted sum of calibrated features. See `PremadeModel` for the arguments."""

    config_class = configs.CalibratedLinearConfig
    body_class = LinearBody


@_serializable
class CalibratedLattice(PremadeModel):
    """One lattice on calibrated features. See `PremadeModel` for the arguments."""

    config_class = configs.CalibratedLatticeConfig
    body_class = LatticeBody


@_serializable
class CalibratedLatticeEnsemble(PremadeModel):
    """Many small lattices on calibrated features. See `PremadeModel` for the arguments."""

    config_class = configs.CalibratedLatticeEnsembleConfig
    body_class = LatticeBody

    def _design(self, plain: Design, relations: Relations) -> Design:
        config = self.model_config
        if config.use_bias and (
            np.isfinite(plain.bounds).any() or not config.use_linear_combination
        ):
            allowed = "False, unless a linear combination has no output bound or calibration"
            raise invalid("use_bias", type(config).__name__, allowed, config.use_bias)
        names = [feature.name for feature in config.feature_configs]
        position = {name: column for column, name in enumerate(names)}
        lattices = [[position[name] for name in each] for each in resolve_lattices(config, names)]
        if config.fix_ensemble_for_2d_constraints:
            lattices = [relations.complete(lattice) for lattice in lattices]
        config.lattices = [[names[column] for column in lattice] for lattice in lattices]
        return dataclasses.replace(plain, lattices=lattices)


@_serializable
class AggregateFunction(PremadeModel):
    """A function of a set of items, whatever their order. See `PremadeModel` for the arguments.

    Each column holds one list of values for each example: a `tf.RaggedTensor`, nested lists, or a
    `(batch, items)` array.
    """

    config_class = configs.AggregateFunctionConfig
    body_class = SetBody
    encoder_class = SetEncoder

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.supports_jit = False  # XLA would compile anew for each number of items in a batch.

    def _body_options(self) -> dict[str, Any]:
        return {"config": self.model_config}

    def _run_body(self, encoded: tf.RaggedTensor) -> tf.Tensor:
        return self.body(tf.transpose(encoded.values), encoded.value_rowids(), encoded.nrows())


MODELS: dict[type, type[PremadeModel]] = {
    model.config_class: model
    for model in (CalibratedLinear, CalibratedLattice, CalibratedLatticeEnsemble, AggregateFunction)
}
