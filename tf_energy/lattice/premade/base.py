"""What all premade models share."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import tensorflow as tf

from tf_energy._checks import check_choice, check_format_version, check_integer, invalid
from tf_energy.lattice.certificate import Facts
from tf_energy.lattice.certificate.certify import certificate_assets
from tf_energy.lattice.configs import ModelConfig
from tf_energy.lattice.premade import labelled, proofs
from tf_energy.lattice.premade.encoder import ABSENT_ID, Encoder
from tf_energy.lattice.premade.lattice_body import Design
from tf_energy.lattice.premade.output_stage import OutputStage, ordered_logits
from tf_energy.lattice.premade.regularization import feature_amounts
from tf_energy.lattice.premade.table_model import TableModel
from tf_energy.lattice.spec.features import Feature, parse_features
from tf_energy.lattice.spec.relations import Relations
from tf_energy.serving import ServingSpec

FORMAT_VERSION = 1


class PremadeModel(TableModel):
    """A Keras model whose rules hold from construction and after every optimizer step.

    Args:
        model_config: The model, with keypoints and vocabularies given. `from_data` finds them.
        dtype: float32 or float64.
        units: The number of outputs. Each obeys every rule, with weights of its own.
        num_classes: Makes the outputs the logits of that many classes. The rules then bind the
            log-odds of each class against the one before, so an increasing feature never lowers
            the probability of "this class or a later one".

    Attributes:
        model_config: A copy of the config, with the features of each lattice listed.
    """

    config_class: ClassVar[type[ModelConfig]]
    body_class: ClassVar[Any]
    encoder_class: ClassVar[type[Encoder]] = Encoder
    # Found by `tf_energy.export` when this model is part of another.
    export_audit = staticmethod(certificate_assets)

    def __init__(
        self,
        model_config: Any = None,
        dtype: Any = tf.float32,
        *,
        units: int = 1,
        num_classes: int | None = None,
        **kwargs: Any,
    ) -> None:
        owner = type(self).__name__
        if not isinstance(model_config, self.config_class):
            raise invalid("model_config", owner, f"a {self.config_class.__name__}", model_config)
        config = model_config.copy()
        dtype = check_choice("dtype", owner, tf.as_dtype(dtype).name, ("float32", "float64"))
        features = parse_features(owner, config.feature_configs)
        super().__init__(self.encoder_class(features, dtype), dtype=dtype, **kwargs)
        self.model_config: Any = config
        self.units, self.num_classes = check_integer("units", owner, units), num_classes
        if num_classes is not None:
            if units != 1 or (config.output_min, config.output_max) != (None, None):
                allowed = "None when there are `units` or output bounds"
                raise invalid("num_classes", owner, allowed, num_classes)
            self.units = check_integer("num_classes", owner, num_classes, 2)
        functions = count_functions(features, units, num_classes)

        relations = Relations.parse(config.feature_configs or (), features)
        seed = check_integer("random_seed", owner, getattr(config, "random_seed", 0), 0)
        self.output_stage = OutputStage(config, functions, dtype=dtype)
        columns = range(len(config.feature_configs or ()))
        plain = Design(
            [columns], functions, self.output_stage.body_bounds, self.output_stage.body_scale
        )
        shared = (vars(plain).keys() & vars(config).keys()) - {"lattices"}
        plain = dataclasses.replace(plain, **{name: getattr(config, name) for name in shared})
        self.body = self.body_class(
            features,
            relations,
            self._design(plain, relations),
            feature_amounts(config, features),
            np.random.default_rng(seed),
            dtype=dtype,
            **self._body_options(),
        )
        self.row_cost = self.body.row_cost
        self.built = True

    def compute_outputs(self, encoded: Any) -> tf.Tensor:
        """Maps the encoded table to `(batch, units)`."""
        outputs = tf.transpose(self.output_stage(self._run_body(encoded)))
        return outputs if self.body.design.units == self.units else ordered_logits(outputs)

    def learned_calibrators(self, feature: str) -> list[pd.Series]:
        """Returns each calibrator of a feature: outputs by keypoint or category, NaN for a gap."""
        check_choice("feature", "learned_calibrators", feature, self.encoder.names)
        return labelled.calibrators(self.body, self.encoder.names.index(feature), self.output_stage)

    def learned_lattices(self) -> list[pd.Series]:
        """Returns each lattice, output by output: vertex values by each feature's vertex number."""
        return labelled.lattices(self.body, self.output_stage)

    def shape_facts(self, inputs: Any) -> Facts:
        """Tells `lattice.certify` what the weights prove."""
        return proofs.facts(self, inputs)

    def serving_spec(self) -> ServingSpec:
        """Tells `tf_energy.export` the inputs, outputs and certificate of this model."""
        inputs = self.encoder.input_specs()
        return ServingSpec(
            inputs=inputs,
            predict=lambda columns: {"output": self(self.encoder.from_served(columns))},
            variables=self.weights,
            example=self.encoder.example(),
            missing={name: ABSENT_ID for name, spec in inputs.items() if spec.dtype.is_integer},
            assets=certificate_assets(self),
        )

    def export(self, *args: Any, **kwargs: Any) -> None:
        """As `keras.Model.export`, given an `input_signature`. `tf_energy.export` needs none."""
        if len(args) < 4 and kwargs.get("input_signature") is None:
            allowed = "given. For a SavedModel, `tf_energy.export(model, base_dir)` needs none"
            raise invalid("input_signature", f"{type(self).__name__}.export", allowed, None)
        super().export(*args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        """Returns the JSON-safe arguments of this model."""
        return {
            "format_version": FORMAT_VERSION,
            "model_config": self.model_config.get_config(),
            "units": 1 if self.num_classes else self.units,
            "num_classes": self.num_classes and self.units,
            "dtype": self.dtype,
            "name": self.name,
            "trainable": self.trainable,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        """Returns an untrained model with the arguments that `get_config` gave."""
        arguments = dict(config)
        version = arguments.pop("format_version", FORMAT_VERSION)
        check_format_version(cls.__name__, version, FORMAT_VERSION)
        described = arguments.pop("model_config")
        return cls(cls.config_class.from_config(described, custom_objects), **arguments)

    def _design(self, plain: Design, relations: Relations) -> Design:
        """Adapts the design of one lattice on all features."""
        return plain

    def _body_options(self) -> dict[str, Any]:
        return {}

    def _run_body(self, encoded: Any) -> tf.Tensor:
        return self.body(tf.transpose(encoded))


def count_functions(features: Sequence[Feature], units: int, num_classes: int | None) -> int:
    """Returns how many functions a model learns. Classes have an order only if a rule needs one."""
    if num_classes is None:
        return units
    ruled = any(f.monotone or f.unimodality or f.convexity for f in features)
    return num_classes - 1 if ruled else num_classes
