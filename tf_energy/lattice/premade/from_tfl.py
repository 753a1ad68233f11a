"""Moving a trained TensorFlow Lattice model here without retraining."""

from __future__ import annotations

import dataclasses
import itertools
from typing import TypeAlias, cast

import keras
import numpy as np

from tf_energy._checks import invalid
from tf_energy.lattice import configs
from tf_energy.lattice.premade.bodies import LatticeBody, LinearBody, SetBody
from tf_energy.lattice.premade.lattices import KroneckerGroup
from tf_energy.lattice.premade.models import MODELS, PremadeModel
from tf_energy.lattice.spec.feature_config import BaseConfig
from tf_energy.lattice.spec.terms import Curve

_NO_GAP = np.array([np.nan])

_Layers: TypeAlias = dict[str, keras.Layer]  # Those of `tf_keras`, by name.


@dataclasses.dataclass(frozen=True)
class _Source:
    """One of the peer's lattices: a unit of a layer, and the `(name, unit)` of its calibrators."""

    layer: keras.Layer
    unit: int
    inputs: list[tuple[str, int]]


def from_tfl(trained_model: keras.Layer) -> PremadeModel:
    """Returns a model with the predictions of a premade TensorFlow Lattice model.

    The weights are copied as they are. Where they break a rule, `lattice.certify` says so, and the
    first training step repairs it.

    Args:
        trained_model: A `CalibratedLinear`, `CalibratedLattice`, `CalibratedLatticeEnsemble` or
            `AggregateFunction` of `tensorflow_lattice.premade`.

    Returns:
        Our model of the same name, not yet compiled.
    """
    known = [model.__name__ for model in MODELS.values()]
    if type(trained_model).__name__ not in known or isinstance(trained_model, PremadeModel):
        allowed = "a model from `tensorflow_lattice.premade`"
        raise invalid("trained_model", "from_tfl", allowed, type(trained_model).__name__)
    config = cast(configs.ModelConfig, _convert_config(trained_model.model_config))
    for feature in config.feature_configs or ():  # The peer's models ignore these.
        feature.pwl_calibration_clip_min = feature.pwl_calibration_clip_max = None
        feature.is_missing_name = None
        if feature.num_buckets and not isinstance(feature.monotonicity, list):
            feature.monotonicity = "none"
        if not all(isinstance(category, str) for category in feature.vocabulary_list or [0]):
            feature.vocabulary_list = None
    if getattr(config, "parameterization", None) == "kronecker_factored":
        config = dataclasses.replace(config, interpolation="hypercube")  # type: ignore[call-arg]
    layers, sources = {layer.name: layer for layer in trained_model.layers}, None
    if isinstance(config, configs.CalibratedLatticeEnsembleConfig):
        sources = _ensemble_sources(config, layers)
        config.lattices = [[name for name, _ in source.inputs] for source in sources]
        config.fix_ensemble_for_2d_constraints = False
        config.use_bias = config.use_bias and config.use_linear_combination
    model = MODELS[type(config)](config, trained_model.outputs[0].dtype.name)

    stage, body = model.output_stage, model.body
    center, scale = (0.5, 1.0) if stage.calibrators else (stage.center, stage.scale)
    if stage.calibrators:
        curve = _curve(layers["tfl_output_calib"], 0)
        outputs = (curve.outputs - stage.center) / stage.scale
        stage.calibrators.write({(0, 0): Curve(0, curve.keypoints - 0.5, outputs, curve.missing)})
    if isinstance(body, LinearBody):
        _copy_linear(body, layers, center, scale)
    elif isinstance(config, configs.AggregateFunctionConfig):
        _copy_sets(body, layers, config, center, scale)
    else:
        shift = _copy_combination(body, layers, center, scale)
        lattices = sources or [_only_lattice(config, layers)]
        _copy_lattices(body, [(lattices, layers)], center - shift, scale)
    return model


def _convert_config(value: object) -> object:
    if kind := BaseConfig._classes.get(type(value).__name__):
        shared = [field.name for field in dataclasses.fields(kind) if hasattr(value, field.name)]
        return kind(**{name: _convert_config(getattr(value, name)) for name in shared})
    return [_convert_config(item) for item in value] if isinstance(value, list | tuple) else value


def _lattice_layer(layers: _Layers, index: int) -> keras.Layer:
    return layers.get(f"tfl_lattice_{index}") or layers[f"tfl_kronecker_factored_lattice_{index}"]


def _only_lattice(config: configs.ModelConfig, layers: _Layers) -> _Source:
    inputs = [(feature.name, 0) for feature in config.feature_configs or ()]
    return _Source(_lattice_layer(layers, 0), 0, inputs)


def _ensemble_sources(
    config: configs.CalibratedLatticeEnsembleConfig, layers: _Layers
) -> list[_Source]:
    """The peer's lattices, in the order of their weights in its linear combination."""
    features = config.feature_configs or ()
    if config.lattices != "rtl_layer":
        # Without separate calibrators, every use of a feature is of its first.
        uses = {f.name: itertools.count(step=int(config.separate_calibrators)) for f in features}
        return [
            _Source(_lattice_layer(layers, index), 0, [(name, next(uses[name])) for name in names])
            for index, names in enumerate(config.lattices)
        ]
    rtl = layers["tfl_rtl_0"]
    monotone = (1, -1, "increasing", "decreasing")
    features = sorted(features, key=lambda f: f.monotonicity not in monotone)
    inputs = [
        (f.name, unit) for f in features for unit in range(layers[f"tfl_calib_{f.name}"].units)
    ]
    # The peer has no public view of its arrangement.
    return [
        _Source(rtl._lattice_layers[str(pattern)], unit, [inputs[index] for index in indices])
        for pattern, lattices in sorted(rtl._rtl_structure, key=lambda entry: max(entry[0]))
        for unit, indices in enumerate(lattices)
    ]


def _curve(layer: keras.Layer, unit: int) -> Curve:
    if hasattr(layer, "num_buckets"):
        return Curve(0, np.arange(layer.num_buckets), layer.kernel.numpy()[:, unit], _NO_GAP)
    missing = np.ravel(layer.missing_output)[[unit]] if layer.impute_missing else _NO_GAP
    keypoints = np.asarray(layer.input_keypoints, float)
    if layer.input_keypoints_type != "fixed":
        keypoints = layer.keypoints_inputs().numpy()[:, unit].astype(float)
    return Curve(0, keypoints, layer.keypoints_outputs().numpy()[:, unit], missing)


def _copy_combination(body: LatticeBody, layers: _Layers, center: float, scale: float) -> float:
    """Copies the linear combination. Returns what to add to each vertex to keep its offset."""
    if (source := layers.get("tfl_output_linear_combination")) is None:
        return 0.0
    weights = source.kernel.numpy()[[member.index for member in body.members], 0].astype(float)
    combination = body.combination
    assert combination.kernel is not None
    combination.kernel.assign(weights[None] * len(weights))
    offset = center * (weights.sum() - 1)
    if combination.bias is not None:
        combination.bias.assign([[(offset + float(source.bias)) / scale]])
        return 0.0
    return offset / weights.sum() if weights.any() else 0.0


def _copy_lattices(
    body: LatticeBody,
    units: list[tuple[list[_Source], _Layers]],
    center: float,
    scale: float,
) -> None:
    """Copies lattices and their calibrators, given the sources and layers of each output."""
    curves, members = {}, iter(body.members)
    for group in body.groups:
        stored = [weight.numpy() for weight in group.weights]
        for position, member in enumerate(itertools.islice(members, len(stored[0].T))):
            sources, layers = units[member.unit]
            source = sources[member.index]
            order = body.design.axis_order(member.index)
            for axis, column, use in zip(order, member.columns, member.uses, strict=True):
                name, unit = source.inputs[axis]
                curves[column, use] = _curve(layers[f"tfl_calib_{name}"], unit)
            kernel = source.layer.kernel.numpy()
            if isinstance(group, KroneckerGroup):
                axes = source.unit * len(order) + np.arange(len(order))
                stored[0][:, position] = source.layer.scale.numpy()[source.unit] / scale
                stored[1][..., position] = kernel[0][:, axes]
                stored[2][position] = (source.layer.bias.numpy()[source.unit] - center) / scale
            else:
                grid = kernel[:, source.unit].reshape(source.layer.lattice_sizes).transpose(order)
                stored[0][:, position] = (grid.ravel() - center) / scale
        group.set_weights(stored)
    body.calibrators.write(curves)


def _copy_linear(body: LinearBody, layers: _Layers, center: float, scale: float) -> None:
    source = layers["tfl_linear_0"]
    weights = source.kernel.numpy().astype(float)
    offset = center * (weights.sum() - 1) + (float(source.bias) if source.use_bias else 0.0)
    shifts = np.full(len(weights), -center)
    if body.bias is not None:
        body.bias.assign([[offset / scale]])
    elif weights.any():
        shifts[abs(weights).argmax()] += offset / weights.flat[abs(weights).argmax()]
    curves = {}
    for column, (feature, shift) in enumerate(zip(body.design.features, shifts, strict=True)):
        curve = _curve(layers[f"tfl_calib_{feature.name}"], 0)
        outputs, missing = (curve.outputs + shift) / scale, (curve.missing + shift) / scale
        curves[column, 0] = Curve(column, curve.keypoints, outputs, missing)
    body.calibrators.write(curves)
    body.kernel.assign(weights)


def _copy_sets(
    body: SetBody,
    layers: _Layers,
    config: configs.AggregateFunctionConfig,
    center: float,
    scale: float,
) -> None:
    if not config.middle_calibration:
        allowed = "True: without it the peer reads its middle lattice outside the grid"
        raise invalid("middle_calibration", "the model given to from_tfl", allowed, False)
    scorers = [layers[f"tfl_aggregation_{index}"].model for index in range(config.middle_dimension)]
    inner = [{layer.name: layer for layer in scorer.layers} for scorer in scorers]
    _copy_lattices(body.items, [([_only_lattice(config, each)], each) for each in inner], 0.0, 2.0)
    middle = [layer for name, layer in layers.items() if name.startswith("pwl_calibration")]
    curves = {f"tfl_calib_{index}": layer for index, layer in enumerate(middle)}
    source = _Source(layers["tfl_lattice_0"], 0, [(str(index), 0) for index in range(len(middle))])
    _copy_lattices(body.middle, [([source], curves)], center, scale)
    halved = [_curve(layer, 0) for layer in middle]
    body.middle.calibrators.write(
        {(i, 0): Curve(i, c.keypoints / 2, c.outputs, _NO_GAP) for i, c in enumerate(halved)}
    )
