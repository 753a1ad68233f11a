"""A learned piecewise-linear curve."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import keras
import numpy as np
import pandas as pd
import tensorflow as tf

from tf_energy._checks import check_choice, check_integer, check_number, invalid
from tf_energy.lattice.certificate import Entry, Facts, Scope, Status
from tf_energy.lattice.layers import base, constraints, passes, points, wiring
from tf_energy.lattice.layers.initializers import UniformOutputInitializer
from tf_energy.lattice.layers.regularizers import curve_regularizers
from tf_energy.lattice.ops.curves import fixed_curve, is_missing, moving_curve, spaced
from tf_energy.lattice.serialization import register
from tf_energy.lattice.spec.calibrator_rules import CurveRules
from tf_energy.lattice.spec.inequalities import (
    Measurement,
    bound_inequalities,
    measure,
    rounding_tolerance,
)


@register
class PWLCalibration(base.ConstrainedLayer):
    """Maps a number through a learned piecewise-linear curve, flat beyond its end keypoints.

    Inputs are `(batch, units)`, or `(batch, 1)` for all units. With `impute_missing` they may be
    `[values, is_missing]`, two tensors of one shape. Outputs are `(batch, units)`.

    Args:
        input_keypoints: At least two increasing inputs, at which the outputs are learned.
        units: The number of curves.
        output_min: A lower bound on the output.
        output_max: An upper bound.
        clamp_min: Whether a monotone curve must reach the lower bound.
        clamp_max: Whether it must reach the upper bound.
        monotonicity: `"increasing"` (1), `"decreasing"` (-1) or `"none"` (0).
        convexity: `"convex"` (1), `"concave"` (-1) or `"none"` (0), between the end keypoints.
        is_cyclic: Whether the last output equals the first.
        kernel_initializer: `"equal_heights"`, `"equal_slopes"` or a Keras initializer.
        kernel_regularizer: One or a list of `("laplacian", "hessian" or "wrinkle", l1, l2)` tuples
            and Keras regularizers.
        impute_missing: Whether missing inputs, NaN among them, get an output of their own.
        missing_input_value: A further input that stands for "missing".
        missing_output_value: The output for missing inputs. By default it is learned.
        num_projection_iterations: Scales the search for the nearest feasible kernel. The kernel is
            feasible for any value.
        split_outputs: Whether several units are returned as a list of `(batch, 1)` tensors.
        input_keypoints_type: `"fixed"`, or `"learned_interior"` to train all but the end ones.

    Attributes:
        kernel: `(keypoints - is_cyclic, units)`: the first output, then each segment's rise.
        interpolation_logits: `(units, keypoints - 1)` logits of the gaps, if they are learned.
        missing_output: `(1, units)`, with `impute_missing`.
        rules: The parsed rules.
    """

    def __init__(
        self,
        input_keypoints: Any,
        units: int = 1,
        output_min: float | None = None,
        output_max: float | None = None,
        clamp_min: bool = False,
        clamp_max: bool = False,
        monotonicity: Any = "none",
        convexity: Any = "none",
        is_cyclic: bool = False,
        kernel_initializer: Any = "equal_heights",
        kernel_regularizer: Any = None,
        impute_missing: bool = False,
        missing_input_value: float | None = None,
        missing_output_value: float | None = None,
        num_projection_iterations: int = 8,
        split_outputs: bool = False,
        input_keypoints_type: str = "fixed",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        owner = type(self).__name__
        rules = CurveRules.parse(
            owner,
            input_keypoints,
            monotonicity,
            convexity,
            clamp_min,
            clamp_max,
            output_min,
            output_max,
        )
        self.input_keypoints, self.units = (
            list(rules.keypoints),
            check_integer("units", owner, units),
        )
        self.output_min, self.output_max = output_min, output_max
        self.clamp_min, self.clamp_max = clamp_min, clamp_max
        self.monotonicity, self.convexity, self.is_cyclic = monotonicity, convexity, bool(is_cyclic)
        self.impute_missing, self.split_outputs = impute_missing, split_outputs
        self.missing_output_value = missing_output_value
        self.num_projection_iterations = check_integer(
            "num_projection_iterations", owner, num_projection_iterations, 0
        )
        self.input_keypoints_type = check_choice(
            "input_keypoints_type", owner, input_keypoints_type, ("fixed", "learned_interior")
        )
        self.missing_input_value = missing_input_value
        self._refuse_contradictions(owner, rules)
        if missing_input_value is not None and math.isnan(missing_input_value):
            self.missing_input_value = None  # NaN is missing anyway, and JSON cannot hold it.
        self.rules = dataclasses.replace(
            rules, keypoints=rules.keypoints[: -1 if is_cyclic else None]
        )
        ends = [bound for bound in (output_min, output_max) if bound is not None] or [0.0]
        self._middle = (ends[0] + ends[-1]) / 2
        if isinstance(kernel_initializer, str) and kernel_initializer in (
            "equal_heights",
            "equal_slopes",
        ):
            over = rules.keypoints if kernel_initializer == "equal_slopes" else None
            kernel_initializer = UniformOutputInitializer(ends[0], ends[-1], monotonicity, over)
        self.kernel_initializer = keras.initializers.get(kernel_initializer)
        self.kernel_regularizer = curve_regularizers(owner, kernel_regularizer, self.is_cyclic)
        self._enforcer = constraints.for_curve(self.rules, self.num_projection_iterations)

    def build(self, input_shape: Any) -> None:
        """Creates the weights."""
        self._check_shape(input_shape)
        if self.input_keypoints_type != "fixed":
            gaps = np.diff(self.input_keypoints)
            self.interpolation_logits = self.add_weight(
                name="interpolation_logits",
                shape=(self.units, len(gaps)),
                initializer=keras.initializers.Constant(np.log(gaps / gaps.sum())),
            )
        self.kernel = self._add_kernel(
            "pwl_calibration_kernel",
            (len(self.rules.keypoints), self.units),
            self.kernel_initializer,
            self.kernel_regularizer,
            self._enforcer,
            self._measure_unit,
        )
        if self.missing_output_value is not None:
            self.missing_output: Any = np.full(
                (1, self.units), self.missing_output_value, self.dtype
            )
        elif self.impute_missing:
            self.missing_output = self.add_weight(
                name="pwl_calibration_missing_output",
                shape=(1, self.units),
                initializer=keras.initializers.Constant(self._middle),
                constraint=constraints.for_bounds(self.rules.output_min, self.rules.output_max),
            )

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        """Returns the calibrated values."""
        self._check_shape(points.shapes_of(inputs))
        x, *mask = map(self._floats, keras.tree.flatten(inputs))
        if not self.impute_missing:
            return base.unit_outputs(self._curves(x, training), self.split_outputs)
        # An explicit mask replaces the sentinel.
        missing = is_missing(x, None if mask else self.missing_input_value)
        outputs = self._curves(tf.where(missing, tf.zeros_like(x), x), training)
        imputed = tf.convert_to_tensor(self.missing_output)
        if mask:
            share = tf.clip_by_value(mask[0], 0, 1)
            outputs = share * imputed + (1 - share) * outputs
        outputs = tf.where(missing, imputed, outputs)
        return base.unit_outputs(
            passes.guarded(outputs) if training else outputs, self.split_outputs
        )

    def compute_output_shape(self, input_shape: Any) -> Any:
        """Returns `(batch, units)`, or a list of `(batch, 1)`."""
        return base.unit_shapes(self._check_shape(input_shape)[0], self.units, self.split_outputs)

    def keypoints_inputs(self) -> tf.Tensor:
        """Returns the inputs at the keypoints, `(keypoints, units)`."""
        keypoints = tf.constant([self.input_keypoints], self.dtype)
        if self.input_keypoints_type != "fixed":
            keypoints = spaced(keypoints, tf.convert_to_tensor(self.interpolation_logits))
        return tf.broadcast_to(tf.transpose(keypoints), [len(self.input_keypoints), self.units])

    def keypoints_outputs(self) -> tf.Tensor:
        """Returns the outputs at the keypoints, `(keypoints, units)`."""
        outputs = tf.cast(tf.cumsum(tf.cast(self.kernel, tf.float64)), self.dtype)
        return tf.concat([outputs, outputs[:1]], axis=0) if self.is_cyclic else outputs

    def to_frame(self) -> pd.DataFrame:
        """Returns the learned curves: columns `input` and `output`, by unit and keypoint."""
        ranges = [range(self.units), range(len(self.input_keypoints))]
        columns = {"input": self.keypoints_inputs(), "output": self.keypoints_outputs()}
        return pd.DataFrame(
            {name: values.numpy().T.ravel() for name, values in columns.items()},
            pd.MultiIndex.from_product(ranges, names=["unit", "keypoint"]),
        )

    def measure(self) -> list[Measurement]:
        """Returns the worst violation of each declared rule by the present weights."""
        found = base.worst_of_units(self._measure_unit, self.kernel.numpy().T)
        if self.impute_missing and self.missing_output_value is None:
            bounds = bound_inequalities(self.units, self.rules.output_min, self.rules.output_max)
            for m in measure(bounds, self.missing_output.numpy()[0], "unit"):
                found.append(dataclasses.replace(m, template=f"missing {m.template}"))
        return found

    def shape_facts(self, inputs: Any) -> Facts:
        """Tells `certify` what the weights prove."""
        entries, outputs = self._entries(["its input"]), self.keypoints_outputs().numpy()
        if self.impute_missing:
            outputs = np.r_[outputs, keras.ops.convert_to_numpy(self.missing_output)]
        fixed = self.missing_output_value
        if fixed is not None and not self.rules.output_min <= fixed <= self.rules.output_max:
            why = f"`missing_output_value` is {fixed:g}"
            entries.append(
                Entry(
                    "bounds",
                    "missing output within the bounds",
                    self.name,
                    Status.UNPROVEN,
                    Scope.END_TO_END,
                    detail=why,
                )
            )
        if inputs is None:
            return Facts(entries)
        spans = keras.tree.flatten(inputs)
        width = spans[0].low.size
        slots = np.arange(self.units)[:, None] % width + width * np.arange(len(spans))
        watched = self.missing_input_value is not None and len(spans) == 1
        return wiring.wired(
            entries,
            inputs,
            slots,
            [self.rules.monotonicity, 0][: len(spans)],
            outputs.min(axis=0),
            outputs.max(axis=0),
            sentinels=dict.fromkeys(range(width), self.missing_input_value) if watched else {},
        )

    def _curves(self, x: tf.Tensor, training: bool | None) -> tf.Tensor:
        heights = self._read(self._enforcer, self.kernel, training)
        if self.is_cyclic:
            heights = tf.concat([heights, -tf.reduce_sum(heights[1:], 0, keepdims=True)], 0)
        keypoints = tf.constant([self.input_keypoints], x.dtype)
        weights, moving = [heights], self.input_keypoints_type != "fixed"
        if moving:
            weights.append(tf.convert_to_tensor(self.interpolation_logits))
        return passes.evaluate(
            moving_curve if moving else fixed_curve,
            x,
            weights,
            training,
            [keypoints],
            columnwise=True,
            fuse=self.units > 1,
        )

    def _measure_unit(self, heights: np.ndarray) -> list[Measurement]:
        outputs = np.cumsum(heights, dtype=float)
        return self.rules.measure(outputs, rounding_tolerance(outputs.astype(heights.dtype)))

    def _check_shape(self, shapes: Any) -> tuple[int | None, ...]:
        parts = [tuple(shapes)] if base.is_one_shape(shapes) else [tuple(s) for s in shapes]
        if len(parts) > 1 + bool(self.impute_missing) or not all(
            part[1:] == parts[0][1:] and part[1:] in ((1,), (self.units,)) for part in parts
        ):
            allowed = (
                "of shape (batch, 1) or (batch, units), or with `impute_missing` a list of two such"
            )
            raise invalid("inputs", type(self).__name__, allowed, shapes)
        return parts[0]

    def _refuse_contradictions(self, owner: str, rules: CurveRules) -> None:
        if np.diff(np.array(rules.keypoints, self.dtype)).min() <= 0:
            allowed = f"distinct in {self.dtype} (shift the inputs, or use dtype='float64')"
            raise invalid("input_keypoints", owner, allowed, list(rules.keypoints))
        if self.is_cyclic and (rules.monotonicity or rules.convexity or len(rules.keypoints) < 3):
            allowed = "False with `monotonicity`, `convexity` or only two keypoints"
            raise invalid("is_cyclic", owner, allowed, True)
        if rules.convexity and self.input_keypoints_type != "fixed":
            raise invalid(
                "input_keypoints_type", owner, "'fixed' with `convexity`", self.input_keypoints_type
            )
        for argument in ("missing_input_value", "missing_output_value"):
            if getattr(self, argument) is not None and not self.impute_missing:
                raise invalid(
                    argument, owner, "None without `impute_missing`", getattr(self, argument)
                )
        if self.missing_output_value is not None:
            check_number("missing_output_value", owner, self.missing_output_value)
