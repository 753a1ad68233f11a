"""The calibrated lattice ensemble."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from tf_energy._checks import check_choice, check_integer, check_number, invalid
from tf_energy.lattice.configs import CalibratedLatticeEnsembleConfig
from tf_energy.lattice.features.encoder import Encoder
from tf_energy.lattice.features.schema import Feature, parse_features
from tf_energy.lattice.maths.interpolation import INTERPOLATIONS
from tf_energy.lattice.premade.calibrators import Calibrators
from tf_energy.lattice.premade.combination import Combination
from tf_energy.lattice.premade.lattice_group import LatticeGroup
from tf_energy.lattice.premade.structure import resolve_lattices
from tf_energy.lattice.premade.table_model import TableModel
from tf_energy.lattice.shapes import parse_bounds

FORMAT_VERSION = 1


@keras.saving.register_keras_serializable(package="tf_energy")
class CalibratedLatticeEnsemble(TableModel):
    """An ensemble of lattices on calibrated features, with a `(batch, 1)` output.

    Monotonicity and bounds hold from construction and after every optimizer step.

    Args:
        model_config: The model, with keypoints and vocabularies given. `from_data` finds them.
        dtype: float32 or float64.

    Attributes:
        model_config: A copy of the config that lists the features of each lattice.
    """

    def __init__(
        self,
        model_config: CalibratedLatticeEnsembleConfig | None = None,
        dtype: Any = tf.float32,
        **kwargs: Any,
    ) -> None:
        owner = type(self).__name__
        if not isinstance(model_config, CalibratedLatticeEnsembleConfig):
            raise invalid("model_config", owner, "a CalibratedLatticeEnsembleConfig", model_config)
        config = model_config.copy()
        dtype = check_choice("dtype", owner, tf.as_dtype(dtype).name, ("float32", "float64"))
        features = parse_features(owner, config.feature_configs)
        super().__init__(Encoder(features, dtype), dtype=dtype, **kwargs)
        self.model_config = config

        check_choice("interpolation", owner, config.interpolation, INTERPOLATIONS)
        random = np.random.default_rng(check_integer("random_seed", owner, config.random_seed, 0))
        config.lattices = resolve_lattices(config, self.encoder.names)
        self._bounds = parse_bounds(owner, config.output_min, config.output_max)
        bounded = self._bounds != (-math.inf, math.inf)
        if config.use_bias and (bounded or not config.use_linear_combination):
            allowed = "False, unless `use_linear_combination` is set and the output is unbounded"
            raise invalid("use_bias", owner, allowed, config.use_bias)
        # Vertices are stored in units of the initial range, so one learning rate suits any labels.
        low, high = _initial_range(owner, config.output_initialization, self._bounds)
        self._center, self._scale = (low + high) / 2, high - low
        bottom, top = ((bound - self._center) / self._scale for bound in self._bounds)

        shapes = _group_by_shape(features, config.lattices)
        slots = np.concatenate([columns.ravel() for columns in shapes.values()])
        uses = np.bincount(slots, minlength=len(features))
        uses = uses if config.separate_calibrators else np.minimum(uses, 1)
        self.calibrators = Calibrators(features, uses.tolist(), random, dtype=dtype)
        step = int(config.separate_calibrators)
        rows = {
            column: itertools.count(row, step) for column, row in self.calibrators.rows().items()
        }
        self._routes = tuple(
            np.array([[next(rows[column]) for column in axis] for axis in columns], np.int32)
            for columns in shapes.values()
        )
        monotone = np.array([feature.monotone for feature in features])
        for index, (sizes, columns) in enumerate(shapes.items()):
            group = LatticeGroup(
                sizes, monotone[columns], config.interpolation, (bottom, top), random, dtype=dtype
            )
            # One attribute each: `tf.train.Checkpoint` silently skips a Keras layer's lists.
            setattr(self, f"lattices_{index}", group)
        self.combination = Combination(
            len(config.lattices),
            learned=config.use_linear_combination,
            normalized=bounded,
            use_bias=config.use_bias,
            dtype=dtype,
        )
        self.row_cost = sum(
            columns.shape[1] * (len(sizes) + math.isqrt(math.prod(sizes)))
            for sizes, columns in shapes.items()
        )
        self.built = True

    @property
    def lattice_groups(self) -> list[LatticeGroup]:
        """The lattices, one layer for each shape."""
        return [getattr(self, f"lattices_{index}") for index in range(len(self._routes))]

    def compute_outputs(self, encoded: tf.Tensor) -> tf.Tensor:
        """Maps the encoded `(batch, features)` matrix to `(batch, 1)`."""
        calibrated = self.calibrators(encoded)
        lattices = [
            group(tf.gather(calibrated, route))
            for group, route in zip(self.lattice_groups, self._routes, strict=True)
        ]
        outputs = self._center + self._scale * self.combination(tf.concat(lattices, axis=0))
        # The clip removes rounding only, so it must not hide the gradient at a bound.
        exact = tf.clip_by_value(outputs, *self._bounds)
        return tf.stop_gradient(exact) + (outputs - tf.stop_gradient(outputs))

    def get_config(self) -> dict[str, Any]:
        """Returns the JSON-safe arguments of this model."""
        return {
            "format_version": FORMAT_VERSION,
            "model_config": self.model_config.get_config(),
            "dtype": self.dtype,
            "name": self.name,
            "trainable": self.trainable,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        """Returns an untrained model with the arguments that `get_config` gave."""
        arguments = dict(config)
        version = arguments.pop("format_version", FORMAT_VERSION)
        if version != FORMAT_VERSION:
            allowed = f"{FORMAT_VERSION} (a newer tf_energy wrote this model: upgrade to open it)"
            raise invalid("format_version", cls.__name__, allowed, version)
        described = arguments.pop("model_config")
        return cls(
            CalibratedLatticeEnsembleConfig.from_config(described, custom_objects), **arguments
        )


def _group_by_shape(
    features: Sequence[Feature], lattices: Sequence[Sequence[str]]
) -> dict[tuple[int, ...], np.ndarray]:
    """The `(axes, lattices)` feature positions of each shape. Sorted axes make fewer shapes."""
    position = {feature.name: index for index, feature in enumerate(features)}
    groups: dict[tuple[int, ...], list[list[int]]] = {}
    for names in lattices:
        columns = sorted((position[name] for name in names), key=lambda c: features[c].lattice_size)
        groups.setdefault(tuple(features[c].lattice_size for c in columns), []).append(columns)
    return {sizes: np.array(members).T for sizes, members in groups.items()}


def _initial_range(
    owner: str, initialization: str | Sequence[float], bounds: tuple[float, float]
) -> tuple[float, float]:
    """The range of the untrained model: that of `initialization` inside the bounds, or 1 wide."""
    if isinstance(initialization, str):
        check_choice("output_initialization", owner, initialization, ("quantiles", "uniform"))
        values = [bound for bound in bounds if math.isfinite(bound)]
    else:
        values = [check_number("output_initialization", owner, value) for value in initialization]
    clipped = np.clip(values or [0.0], *bounds)
    low, high = float(clipped.min()), float(clipped.max())
    if low == high:
        high = min(low + 1, bounds[1])
        low = max(high - 1, bounds[0])
    return low, high
