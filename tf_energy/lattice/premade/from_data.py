"""From a config and a table to a model that is ready to train."""

from __future__ import annotations

import functools
import math
from typing import TypeVar

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike, DTypeLike

from tf_energy._checks import invalid
from tf_energy._losses import Tweedie
from tf_energy._tables import Table, check_finite, check_weights, column_names, read, select
from tf_energy.estimator.train_ops import OptimizerLike, new_optimizer
from tf_energy.lattice.configs import (
    AggregateFunctionConfig,
    CalibratedLatticeEnsembleConfig,
    FeatureConfig,
    ModelConfig,
)
from tf_energy.lattice.ops.backend import ON_TENSORFLOW
from tf_energy.lattice.premade import structure
from tf_energy.lattice.premade.encoder import flatten_sets
from tf_energy.lattice.premade.models import PremadeModel, model_class
from tf_energy.lattice.spec.analysis import compute_keypoints, input_names, resolve_configs
from tf_energy.lattice.spec.shapes import parse_bounds

ConfigT = TypeVar("ConfigT", bound=ModelConfig)

_PREFITTING_STEPS = 600
_PREFITTING_BATCH = 256


def from_data(
    config: ModelConfig,
    features: Table,
    labels: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    logits_output: bool | None = None,
    units: int | None = None,
    num_classes: int | None = None,
    link: str = "identity",
    prefitting_data: tuple[Table, ArrayLike]
    | tuple[Table, ArrayLike, ArrayLike | None]
    | None = None,
    prefitting_optimizer: OptimizerLike | None = None,
    dtype: tf.DType | DTypeLike = tf.float32,
) -> PremadeModel:
    """Returns an untrained model whose keypoints, vocabularies and structure suit the data.

    Args:
        config: The model. It is not changed; the result's `model_config` is the resolved copy.
        features: A table with named columns, a list of columns in config order, or a matrix.
            A named column without a `FeatureConfig` gets a default one, unless `config.lattices`
            lists the features and leaves it out.
        labels: `(rows,)` or `(rows, units)` numbers; class numbers if there is a `num_classes`.
        sample_weight: One weight a row, for keypoints and Crystals.
        logits_output: Whether the output is a logit, which starts in `[-2, 2]`, instead of being
            on the labels' scale. By default it is for classes, and for labels of 0 and 1 with
            no output bound.
        units: The number of outputs. By default one for each column of `labels`.
        num_classes: Makes the outputs the logits of that many classes, as in `PremadeModel`.
        link: `"log"` for counts and costs: the output is then positive, and starts around the
            labels' mean. Compile such a model with the loss `"poisson"`.
        prefitting_data: The `(features, labels)` on which Crystals looks for interactions. By
            default it uses all the data.
        prefitting_optimizer: Trains it there, for 600 steps. By default a decaying Adam.
        dtype: float32 or float64.

    Returns:
        The premade model for that kind of config, ready for `compile` and `fit`. It maps a table
        to `(rows, outputs)`.

    >>> from tf_energy import lattice
    >>> table = {"debt": [0.1, 0.5, 0.9], "home": ["own", "rent", "own"]}
    >>> debt = FeatureConfig("debt", monotonicity="increasing")
    >>> model = from_data(lattice.configs.CalibratedLatticeConfig([debt]), table, [0, 1, 1])
    >>> model.model_config.feature_config_by_name("home").vocabulary_list
    ['own', 'rent']
    """
    kind = model_class("config", "from_data", config)
    if isinstance(features, tf.data.Dataset):
        raise invalid("features", "from_data", "a table, such as a sample of the dataset", features)
    targets = check_finite("labels", "from_data", labels)
    if not targets.size or targets.ndim not in (1, 2):
        raise invalid("labels", "from_data", "of shape (rows,) or (rows, units)", targets.shape)
    weights = None
    if sample_weight is not None:
        weights = check_weights("sample_weight", "from_data", np.ravel(sample_weight), len(targets))
    resolved = resolve_features(config, features, targets, weights)
    if link == "log":
        logits_output = False
        Tweedie(1).check_labels("labels", "from_data", targets)
        if isinstance(config.output_initialization, str):
            factors = np.exp(np.linspace(-1, 1, config.output_calibration_num_keypoints))
            mean = np.average(targets, 0, weights).mean() or 1.0
            resolved.output_initialization = (mean * factors).tolist()
    if logits_output is None:
        unbounded = config.output_min is None and config.output_max is None
        logits_output = unbounded and bool(num_classes or np.isin(targets, (0, 1)).all())
    if isinstance(resolved.output_initialization, str):
        resolved.output_initialization = _output_keypoints(config, targets, logits_output).tolist()
    units = units or (1 if num_classes else targets.size // len(targets))
    build = functools.partial(kind, dtype=dtype, units=units, num_classes=num_classes, link=link)
    if isinstance(resolved, CalibratedLatticeEnsembleConfig) and resolved.lattices == "crystals":
        names = [feature.name for feature in resolved.feature_configs or ()]
        trial = build(structure.prefitting_config(resolved, names))
        examples = prefitting_data or (features, targets, weights)
        _prefit(trial, logits_output, prefitting_optimizer, *examples)
        resolved.lattices = structure.grow_crystals(resolved, names, trial.learned_lattices())
    return build(resolved)


def resolve_features(
    config: ConfigT,
    table: Table,
    labels: np.ndarray,
    weights: ArrayLike | None = None,
    weight_reduction: str = "mean",
) -> ConfigT:
    """Returns a copy of `config` with a complete `FeatureConfig` for each feature."""
    config = config.copy()
    added = _default_features(config, table)
    features = [*(config.feature_configs or ()), *added]
    if not features:
        raise invalid("features", "from_data", "a table with at least one column", table)
    names = input_names(features)
    if isinstance(config, AggregateFunctionConfig):
        items = [flatten_sets(*pair)[0] for pair in zip(names, select(table, names), strict=True)]
        config.feature_configs = resolve_configs(features, items)
        return config
    columns = read(table, names)
    if (rows := len(columns[names[0]])) != len(labels):
        allowed = f"as long as the labels, which have {len(labels)} rows"
        raise invalid(names[0], "the input", allowed, rows)
    for column in (columns[feature.name] for feature in added):
        if column.kind in ("number", "flag") and np.array_equal(column.numbers(), labels.ravel()):
            allowed = "free of the label (give this column a FeatureConfig if it is a feature)"
            raise invalid("features", "from_data", allowed, column.name)
    config.feature_configs = resolve_configs(features, columns, weights, weight_reduction)
    return config


def _output_keypoints(config: ModelConfig, labels: np.ndarray, logits_output: bool) -> np.ndarray:
    """The `output_initialization` that suits the labels."""
    count = config.output_calibration_num_keypoints
    if logits_output:
        return np.linspace(-2, 2, count)
    # A bound far from the labels should not stretch the initial range.
    limits = parse_bounds("from_data", config.output_min, config.output_max)
    inside, rule = np.clip(labels.astype(float).ravel(), *limits), str(config.output_initialization)
    points = compute_keypoints(inside, count, rule, feature_name="labels")
    return np.interp(np.linspace(0, len(points) - 1, count), np.arange(len(points)), points)


def _default_features(config: ModelConfig, table: Table) -> list[FeatureConfig]:
    declared = {n for f in config.feature_configs or () for n in (f.name, f.is_missing_name)}
    if (names := column_names(table)) is None:
        if declared:
            return []
        # A list's columns may hold sets, so they are counted and not read.
        width = len(table) if isinstance(table, list | tuple) else len(read(table))
        names = [f"x{index}" for index in range(width)]
    if isinstance(lattices := getattr(config, "lattices", None), list):
        names = [name for name in names if any(name in lattice for lattice in lattices)]
    return [FeatureConfig(name) for name in names if name not in declared]


def _prefit(
    model: PremadeModel,
    logits: bool,
    optimizer: OptimizerLike | None,
    features: Table,
    labels: ArrayLike,
    weights: ArrayLike | None = None,
) -> None:
    """Trains the throwaway ensemble of Crystals for a fixed number of steps."""
    loss: keras.Loss | str = "poisson" if model.link == "log" else "mse"
    if logits and (model.num_classes or model.units > math.prod(np.shape(labels)[1:])):
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    elif logits:
        loss = keras.losses.BinaryCrossentropy(from_logits=True)
    # Adam moves each lattice by about its rate, so a mean of many needs a higher one.
    rate = min(0.02 * math.sqrt(len(model.body.design.lattices)), 0.1)
    schedule = keras.optimizers.schedules.CosineDecay(rate, _PREFITTING_STEPS)
    default = keras.optimizers.Adam(schedule, epsilon=1e-12)
    model.compile(default if optimizer is None else new_optimizer(optimizer, "from_data"), loss)
    model.takes_global_seed = False  # The config's `random_seed` alone decides the arrangement.
    steps = _PREFITTING_STEPS
    if not ON_TENSORFLOW:  # There, an epoch ends with the table.
        steps = min(steps, math.ceil(np.shape(labels)[0] / _PREFITTING_BATCH))
    model.fit(
        features,
        labels,
        _PREFITTING_BATCH,
        epochs=_PREFITTING_STEPS // steps,
        sample_weight=weights,
        steps_per_epoch=steps,
        verbose=0,
    )
