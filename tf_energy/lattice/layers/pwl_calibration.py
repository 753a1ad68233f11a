"""A learned piecewise-linear curve."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import keras
import numpy as np
import pandas as pd
from keras import ops
from numpy.typing import ArrayLike

from tf_energy._checks import check_choice, check_integer, check_number, invalid
from tf_energy.lattice.certificate import Entry, Facts, Scope, Status
from tf_energy.lattice.layers import base, constraints, wiring
from tf_energy.lattice.layers.base import Identifier, Regularizers, Shape, Shapes, Spans, Tensors
from tf_energy.lattice.layers.initializers import UniformOutputInitializer
from tf_energy.lattice.layers.regularizers import curve_regularizers
from tf_energy.lattice.ops.backend import (
    Tensor,
    as_tensor,
    clip,
    constant,
    widened,
)
from tf_energy.lattice.ops.curves import is_missing, layer_curves, spaced
from tf_energy.lattice.ops.gradients import without_nan_gradient
from tf_energy.lattice.serialization import register
from tf_energy.lattice.spec.calibrator_rules import CurveRules
from tf_energy.lattice.spec.inequalities import (
    Measurement,
    bound_inequalities,
    measure,
    rounding_tolerance,
)
from tf_energy.lattice.spec.shapes import (
    Direction,
    Directions,
)


@register
class PWLCalibration(base.ConstrainedLayer):
    """Maps a number through a learned piecewise-linear curve.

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
            A list gives one for each segment, such as `[1, 1, -1, -1]` for an S: the slope is in
            order wherever two neighbouring segments agree.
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
        extrapolation: Beyond the end keypoints, `"flat"`, or `"linear"` to continue the outer
            segments. That keeps monotonicity and convexity everywhere, and allows no bounds.

    Attributes:
        kernel: `(keypoints - is_cyclic, units)`: the first output, then each segment's rise.
        interpolation_logits: `(units, keypoints - 1)` logits of the gaps, if they are learned.
        missing_output: `(1, units)`, with `impute_missing`.
        rules: The parsed rules.

    >>> curve = PWLCalibration([0, 1, 3], output_min=0, output_max=1, monotonicity="increasing")
    >>> np.array(curve(np.array([[0.5], [2.0], [9.0]]))).ravel().round(2).tolist()
    [0.25, 0.75, 1.0]
    """

    def __init__(
        self,
        input_keypoints: ArrayLike,
        units: int = 1,
        output_min: float | None = None,
        output_max: float | None = None,
        clamp_min: bool = False,
        clamp_max: bool = False,
        monotonicity: Direction = "none",
        convexity: Directions = "none",
        is_cyclic: bool = False,
        kernel_initializer: Identifier = "equal_heights",
        kernel_regularizer: Regularizers = None,
        impute_missing: bool = False,
        missing_input_value: float | None = None,
        missing_output_value: float | None = None,
        num_projection_iterations: int = 8,
        split_outputs: bool = False,
        input_keypoints_type: str = "fixed",
        *,
        extrapolation: str = "flat",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        owner = type(self).__name__
        self.output_min, self.output_max = output_min, output_max
        self.clamp_min, self.clamp_max = clamp_min, clamp_max
        self.monotonicity, self.convexity, self.is_cyclic = monotonicity, convexity, bool(is_cyclic)
        rules = self._parsed(CurveRules.parse, input_keypoints=input_keypoints)
        self.input_keypoints = list(rules.keypoints)
        self.units, self.split_outputs = check_integer("units", owner, units), split_outputs
        self.impute_missing = self._reads_nan = impute_missing
        self.missing_output_value = missing_output_value
        self.num_projection_iterations = check_integer(
            "num_projection_iterations", owner, num_projection_iterations, 0
        )
        self.input_keypoints_type = check_choice(
            "input_keypoints_type", owner, input_keypoints_type, ("fixed", "learned_interior")
        )
        self.extrapolation = check_choice("extrapolation", owner, extrapolation, ("flat", "linear"))
        self.missing_input_value = missing_input_value
        self._refuse_contradictions(owner, rules)
        if missing_input_value is not None and math.isnan(missing_input_value):
            self.missing_input_value = None  # NaN is missing anyway, and JSON cannot hold it.
        stored = rules.keypoints[:-1] if is_cyclic else rules.keypoints
        self.rules = dataclasses.replace(rules, keypoints=stored)
        ends = [bound for bound in (output_min, output_max) if bound is not None] or [0.0]
        self._middle = (ends[0] + ends[-1]) / 2
        if kernel_initializer in ("equal_heights", "equal_slopes"):
            over = rules.keypoints if kernel_initializer == "equal_slopes" else None
            kernel_initializer = UniformOutputInitializer(ends[0], ends[-1], monotonicity, over)
        self.kernel_initializer = keras.initializers.get(kernel_initializer)
        self.kernel_regularizer = curve_regularizers(owner, kernel_regularizer, self.is_cyclic)
        self._projection = constraints.for_curve(self.rules, self.num_projection_iterations)

    def build(self, input_shape: Shapes) -> None:
        """Creates the weights."""
        self._check_shape(input_shape)
        if self.input_keypoints_type != "fixed":
            gaps = np.diff(self.input_keypoints)
            self.interpolation_logits = self.add_weight(
                name="interpolation_logits",
                shape=(self.units, len(gaps)),
                initializer=keras.initializers.Constant(np.log(gaps / gaps.sum())),
            )
        rows = len(self.rules.keypoints)
        self.kernel = self._add_kernel("pwl_calibration_kernel", rows, self.kernel_initializer)
        if self.missing_output_value is not None:
            fixed = np.full((1, self.units), self.missing_output_value, self.dtype)
            self.missing_output: keras.Variable | np.ndarray = fixed
        elif self.impute_missing:
            self.missing_output = self.add_weight(
                name="pwl_calibration_missing_output",
                shape=(1, self.units),
                initializer=keras.initializers.Constant(self._middle),
                constraint=constraints.NaiveBoundsConstraints(self.output_min, self.output_max),
            )

    def call(self, inputs: Tensors, training: bool | None = None) -> Tensors:
        """Returns the calibrated values."""
        self._check_shape(base.shapes_of(inputs))
        x, *mask = base.floats(inputs, self.compute_dtype)
        if not self.impute_missing:
            return base.unit_outputs(self._curves(x, training), self.split_outputs)
        # An explicit mask replaces the sentinel.
        missing = is_missing(x, None if mask else self.missing_input_value)
        outputs = self._curves(ops.where(missing, ops.zeros_like(x), x), training)
        imputed = as_tensor(self.missing_output)
        if mask:
            share = clip(mask[0], 0, 1)
            outputs = share * imputed + (1 - share) * outputs
        outputs = ops.where(missing, imputed, outputs)
        outputs = without_nan_gradient(outputs) if training else outputs
        return base.unit_outputs(outputs, self.split_outputs)

    def compute_output_shape(self, input_shape: Shapes) -> Shapes:
        """Returns `(batch, units)`, or a list of `(batch, 1)`."""
        return base.unit_shapes(self._check_shape(input_shape)[0], self.units, self.split_outputs)

    def keypoints_inputs(self) -> Tensor:
        """Returns the inputs at the keypoints, `(keypoints, units)`."""
        keypoints = ops.convert_to_tensor([self.input_keypoints], self.dtype)
        if self.input_keypoints_type != "fixed":
            keypoints = spaced(keypoints, as_tensor(self.interpolation_logits))
        return ops.broadcast_to(ops.transpose(keypoints), [len(self.input_keypoints), self.units])

    def keypoints_outputs(self) -> Tensor:
        """Returns the outputs at the keypoints, `(keypoints, units)`."""
        outputs = ops.cast(ops.cumsum(widened(as_tensor(self.kernel)), 0), self.dtype)
        return ops.concatenate([outputs, outputs[:1]], axis=0) if self.is_cyclic else outputs

    def to_frame(self) -> pd.DataFrame:
        """Returns the learned curves: columns `input` and `output`, by unit and keypoint."""
        ranges = [range(self.units), range(len(self.input_keypoints))]
        columns = {"input": self.keypoints_inputs(), "output": self.keypoints_outputs()}
        return pd.DataFrame(
            {name: ops.convert_to_numpy(values).T.ravel() for name, values in columns.items()},
            pd.MultiIndex.from_product(ranges, names=["unit", "keypoint"]),
        )

    def measure(self) -> list[Measurement]:
        """Returns the worst violation of each declared rule by the present weights."""
        found = super().measure()
        if self.impute_missing and self.missing_output_value is None:
            bounds = bound_inequalities(self.units, self.rules.output_min, self.rules.output_max)
            for m in measure(bounds, ops.convert_to_numpy(self.missing_output)[0], "unit"):
                found.append(dataclasses.replace(m, template=f"missing {m.template}"))
        return found

    def shape_facts(self, inputs: Spans) -> Facts:
        """Tells `certify` what the weights prove."""
        entries = self._entries(["its input"])
        outputs = ops.convert_to_numpy(self.keypoints_outputs())
        if self.impute_missing:
            outputs = np.r_[outputs, ops.convert_to_numpy(self.missing_output)]
        fixed = self.missing_output_value
        if fixed is not None and not self.rules.output_min <= fixed <= self.rules.output_max:
            verdict = Status.UNPROVEN, Scope.END_TO_END, 0.0, f"`missing_output_value` is {fixed:g}"
            entries.append(Entry("bounds", "missing output within the bounds", self.name, *verdict))
        if inputs is None:
            return Facts(entries)
        spans = keras.tree.flatten(inputs)
        width = spans[0].low.size
        slots = np.arange(self.units)[:, None] % width + width * np.arange(len(spans))
        low, high = outputs.min(axis=0), outputs.max(axis=0)
        if self.extrapolation == "linear":
            beyond = self._beyond(*wiring.limits(inputs)[:, slots[:, 0]])
            low, high = np.minimum(low, beyond.min(axis=0)), np.maximum(high, beyond.max(axis=0))
        sentinel = self.missing_input_value
        watched = {} if sentinel is None or spans[1:] else dict.fromkeys(range(width), sentinel)
        directions = [self.rules.monotonicity, 0][: len(spans)]
        facts = Facts(entries, directions, low=low, high=high, sentinels=watched)
        return wiring.wired(facts, inputs, slots)

    def _curves(self, x: Tensor, training: bool | None) -> Tensor:
        heights = self._read(self.kernel, training)
        if self.is_cyclic:
            heights = ops.concatenate([heights, -ops.sum(heights[1:], 0, keepdims=True)], 0)
        learned = [] if self.input_keypoints_type == "fixed" else [self.interpolation_logits]
        return self._evaluate(
            _outputs,
            x,
            [heights, *map(as_tensor, learned)],
            training,
            [constant([self.input_keypoints], x)],
            fuse=self.units > 1,
            extrapolate=self.extrapolation == "linear",
        )

    def _beyond(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """The `(2, units)` outputs furthest along the continued segments, given input limits."""
        x, y = map(ops.convert_to_numpy, (self.keypoints_inputs(), self.keypoints_outputs()))
        rises, gaps = self.kernel.numpy()[[1, -1]], np.diff(x.astype(float), axis=0)[[0, -1]]
        runs = np.array([np.minimum(low - x[0], 0), np.maximum(high - x[-1], 0)])
        return y[[0, -1]] + np.where(rises == 0, 0, runs) * rises / np.maximum(gaps, 1e-18)

    def _measure_unit(self, heights: np.ndarray) -> list[Measurement]:
        outputs = np.cumsum(heights, dtype=float)
        return self.rules.measure(outputs, rounding_tolerance(outputs.astype(heights.dtype)))

    def _check_shape(self, shapes: Shapes) -> Shape:
        parts = base.shape_list(shapes)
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
            allowed = "'fixed' with `convexity`"
            raise invalid("input_keypoints_type", owner, allowed, self.input_keypoints_type)
        bounded = (self.output_min, self.output_max) != (None, None)
        if self.extrapolation == "linear" and (bounded or self.is_cyclic):
            raise invalid("extrapolation", owner, "'flat' with bounds or `is_cyclic`", "linear")
        for argument in ("missing_input_value", "missing_output_value"):
            value = getattr(self, argument)
            if value is not None and not self.impute_missing:
                raise invalid(argument, owner, "None without `impute_missing`", value)
        if self.missing_output_value is not None:
            check_number("missing_output_value", owner, self.missing_output_value)


def _outputs(x: Tensor, heights: Tensor, *places: Tensor, extrapolate: bool) -> Tensor:
    """`places` are the logits of the gaps, if they are learned, and the keypoints."""
    keypoints = spaced(places[1], places[0]) if len(places) > 1 else places[0]
    return layer_curves(x, heights, keypoints, extrapolate)
