"""From a model's body to its outputs: calibration, scale, bounds and class logits."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_energy._checks import check_choice, check_integer, check_number, invalid
from tf_energy.lattice.configs import ModelConfig
from tf_energy.lattice.premade.calibrators import Calibrators, Range
from tf_energy.lattice.premade.findings import Finding
from tf_energy.lattice.premade.regularization import model_amounts, warn_unused
from tf_energy.lattice.spec.features import Feature, learns_keypoints
from tf_energy.lattice.spec.shapes import parse_bounds


class OutputStage(keras.layers.Layer):
    """Maps the body's `(units, batch)` to `(units, batch)` on the labels' scale.

    Weights are stored in units of the initial output range and around its centre, so that one
    learning rate suits labels of any size.

    Attributes:
        bounds: The range of the outputs.
        center: The output for a stored 0.
        scale: Output units in a stored 1.
        body_bounds: The range that the body must keep.
        body_scale: What a stored 1 of the body stands for.
    """

    def __init__(self, config: ModelConfig, units: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        owner = type(config).__name__
        self.bounds = parse_bounds(owner, config.output_min, config.output_max)
        outputs = _initial_outputs(owner, config.output_initialization, self.bounds)
        self.center, self.scale = float(outputs[0] + outputs[-1]) / 2, float(np.ptp(outputs))
        low, high = ((bound - self.center) / self.scale for bound in self.bounds)
        self.body_bounds, self.body_scale = (low, high), self.scale
        amounts = model_amounts(config, units).under("output_calib_").scaled(self.scale)
        self.calibrators = None
        if config.output_calibration:
            self.body_bounds, self.body_scale = (-0.5, 0.5), 1.0
            if isinstance(config.output_initialization, str):
                argument = "output_calibration_num_keypoints"
                count = check_integer(argument, owner, getattr(config, argument), 2)
                outputs = np.linspace(outputs[0], outputs[-1], count)
            argument = "output_calibration_input_keypoints_type"
            curve = Feature(
                "the output",
                np.linspace(-0.5, 0.5, len(outputs)),
                direction=1,
                learned_keypoints=learns_keypoints(argument, owner, getattr(config, argument)),
            )
            initial = (outputs[None] - self.center) / self.scale
            self.calibrators = Calibrators(
                [curve] * units,
                [1] * units,
                [(low, high)] * units,
                [initial] * units,
                amounts,
                dtype=self.dtype,
            )
        else:
            for name in amounts.by_name:
                warn_unused(f"output_calib_{name}", "a model without `output_calibration`")
        self.built = True

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        """Maps `(units, batch)` to `(units, batch)`."""
        calibrated = inputs if self.calibrators is None else self.calibrators(inputs)
        outputs = self.center + self.scale * calibrated
        if np.isinf(self.bounds).all():
            return outputs
        # The clip removes rounding only, so it must not hide the gradient at a bound.
        exact = tf.clip_by_value(outputs, *self._representable_bounds())
        return tf.stop_gradient(exact) + (outputs - tf.stop_gradient(outputs))

    def findings(self) -> Iterator[Finding]:
        """Yields how well the output calibrator obeys its rules."""
        if self.calibrators is not None:
            for finding in self.calibrators.findings():
                yield dataclasses.replace(finding, names=(), scale=self.scale)

    def _representable_bounds(self) -> list[Any]:
        """The bounds rounded inwards, since float32(0.1) is above 0.1."""
        low, high = np.array(self.bounds, self.dtype)
        return [
            low if float(low) >= self.bounds[0] else np.nextafter(low, high),
            high if float(high) <= self.bounds[1] else np.nextafter(high, low),
        ]


def ordered_logits(steps: tf.Tensor) -> tf.Tensor:
    """Turns the log-odds of each class against the one before into logits, along the last axis."""
    classes = steps.shape[-1] + 1
    return tf.tensordot(steps, tf.constant(np.tri(classes, classes - 1, -1).T, steps.dtype), 1)


def _initial_outputs(
    owner: str, initialization: str | Sequence[float], bounds: Range
) -> np.ndarray:
    """The sorted `initialization` inside the bounds, widened if it is a single value."""
    if isinstance(initialization, str):
        check_choice("output_initialization", owner, initialization, ("quantiles", "uniform"))
        values = [bound for bound in bounds if math.isfinite(bound)]
    elif isinstance(initialization, list):
        values = [check_number("output_initialization", owner, value) for value in initialization]
    else:
        raise invalid("output_initialization", owner, "a list of numbers or a rule", initialization)
    outputs = np.sort(np.clip(values or [0.0], *bounds))
    if outputs[0] < outputs[-1]:
        return outputs
    high = min(outputs[0] + max(1, abs(outputs[0])), bounds[1])
    return np.array([max(min(outputs[0], high - 1), bounds[0]), high])
