"""What the layers have in common."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar, cast

import keras
import numpy as np
import pandas as pd
from keras import ops

from tf_energy._checks import invalid
from tf_energy._runtime.compiler import Nested
from tf_energy._weights import apply_constraints
from tf_energy.lattice.certificate import Entry, Facts, Scope, Span, Status, certify_for_export
from tf_energy.lattice.layers.constraints import Projection
from tf_energy.lattice.ops.backend import (
    Tensor,
    Transform,
    add_all,
    as_tensor,
    assertion,
    can_raise,
    fused,
    has_nan,
    in_one_call,
    refusing,
    untraced,
)
from tf_energy.lattice.ops.gradients import without_nan_gradient
from tf_energy.lattice.serialization import Configurable
from tf_energy.lattice.spec.inequalities import Measurement

# A Keras initializer or regularizer: itself, its name or its config.
Identifier = Callable[..., Tensor] | str | Mapping[str, object]
Regularizers = Identifier | Sequence[object] | None
Tensors: TypeAlias = Tensor | Sequence[Tensor]
Shape = tuple[int | None, ...]
Shapes = Shape | Sequence[Shape]
# What `certify` knows of the inputs of a call.
Spans = Nested[Span] | None
T = TypeVar("T")


class ConstrainedLayer(Configurable, keras.layers.Layer):
    """A layer whose rules hold from construction and after every optimizer step."""

    # Found by `tf_energy.export`.
    export_audit = staticmethod(certify_for_export)
    _projection: Projection
    # Whether NaN among the inputs has a meaning. Otherwise training refuses it.
    _reads_nan = False

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        # Half precision could not keep the rules, so a mixed policy computes as it stores.
        if self.compute_dtype != self.variable_dtype:
            self.dtype_policy = self.variable_dtype
        self._was_training = False

    def measure(self) -> list[Measurement]:
        """Returns the worst violation of each declared rule by the present weights."""
        return worst_of_units(self._measure_unit, self.kernel.numpy().T)

    def shape_facts(self, inputs: Spans) -> Facts:
        """Tells `certify` what the weights prove. See `Facts`."""
        raise NotImplementedError

    def finalize_constraints(self) -> Tensor | None:
        """Projects the weights onto the rules, as each step of a Keras optimizer does.

        Returns:
            The new value of `kernel`, if the layer has just one.
        """
        apply_constraints(self.weights)
        return as_tensor(self.kernel) if hasattr(self, "kernel") else None

    def assert_constraints(self, eps: float = 1e-6) -> list[object]:
        """Checks every rule against the present weights.

        Args:
            eps: A violation that is allowed, even if it is more than rounding.

        Returns:
            In a TensorFlow graph, a list with the assertion. Otherwise an empty list.

        Raises:
            tf.errors.InvalidArgumentError: A rule is broken. The message says which, and where.
        """

        def failures() -> str:
            failed = [m for m in self.measure() if not m.holds and m.violation > eps]
            return "\n".join(str(Entry.measured(m, self.name)) for m in failed)

        return assertion(failures)

    def _add_kernel(
        self, name: str, rows: int, initializer: Callable[..., Tensor]
    ) -> keras.Variable:
        """Adds the `(rows, units)` variable that the rules and `kernel_regularizer` are about."""
        return self.add_weight(
            name=name,
            shape=(rows, self.units),
            initializer=feasible(initializer, self._projection, self._measure_unit),
            regularizer=self._penalty(self.kernel_regularizer, self._projection),
            constraint=self._projection,
        )

    def _measure_unit(self, weights: np.ndarray) -> list[Measurement]:
        return self.rules.measure(weights)

    def _penalty(
        self, regularizers: Sequence[Transform], projection: Projection
    ) -> Transform | None:
        # Like all of `losses`, the penalty belongs to the last call, and reads weights as it did.
        def penalty(weight: keras.Variable) -> Tensor:
            value = projection.read(weight, self._was_training)
            return add_all([regularizer(value) for regularizer in regularizers])

        return penalty if regularizers else None

    def _read(self, kernel: Tensor, training: bool | None) -> Tensor:
        """The value of a kernel for a call; in training, with its gradient projected."""
        if self._was_training != bool(training):  # Keras is slow to set an attribute.
            self._was_training = bool(training)
        return self._projection.read(kernel, training)

    def _evaluate(
        self,
        function: Callable[..., Tensor],
        x: Tensor,
        weights: Sequence[Tensor],
        training: bool | None,
        constants: Sequence[Tensor] = (),
        fuse: bool = False,
        **options: Hashable,
    ) -> Tensor:
        """Returns `function(x, *weights, *constants, **options)`, run in the quickest way.

        Where training cannot refuse NaN in `x`, such a row gives NaN, as in prediction, and no
        gradient.

        Args:
            function: Treats the rows of `x` independently.
            x: `(rows, ...)`.
            weights: The other tensors that have gradients.
            training: With it, a missing label costs its row and not the weights. Without it, there
                is no XLA, as an export needs.
            constants: Tensors that have no gradients.
            fuse: Whether the pass runs under XLA in training even if the caller does not. It costs
                a second or so of compiling, which layers with equal options and shapes share, so it
                is for passes whose operations are slow one by one.
            **options: What else the function needs.
        """
        if not training:
            return in_one_call(function, **options)(x, *weights, *constants)
        prepare = functools.partial(fused, weights=len(weights)) if fuse else in_one_call
        run, others = prepare(_guarded, inner=function, **options), (*weights, *constants)
        if self._reads_nan:
            return run(x, *others)
        if can_raise(x):
            message = (
                f"The inputs of {type(self).__name__} {self.name!r} hold NaN in training. Fill the "
                "gaps, or read their column with PWLCalibration(impute_missing=True)."
            )
            return run(refusing(x, has_nan(x), message), *others)
        # Not `has_nan`: XLA would hand its sum to a library, which wakes other threads.
        gaps = ops.isnan(x)
        outputs = run(ops.where(gaps, 0.0, x), *others)
        rows = ops.any(gaps, axis=tuple(range(1, len(x.shape))))
        return ops.where(ops.reshape(rows, [-1] + [1] * (len(outputs.shape) - 1)), np.nan, outputs)

    def _entries(self, names: Sequence[str] | None = None) -> list[Entry]:
        entries = [Entry.measured(m, self.name, names, Scope.END_TO_END) for m in self.measure()]
        for weight in self.weights:
            if not np.isfinite(weight.numpy()).all():
                verdict = Status.VIOLATED, Scope.PART, np.inf, f"in {weight.name}"
                entries.append(Entry("finite", "finite weights", self.name, *verdict))
        return entries

    def _kernel_frame(
        self, names: Sequence[Hashable] | None, label: str, rows: str
    ) -> pd.DataFrame:
        index = pd.Index(labels(names, range(self.kernel.shape[0]), rows), name=label)
        return pd.DataFrame(self.kernel.numpy(), index, pd.RangeIndex(self.units, name="unit"))


def feasible(
    initializer: Callable[..., Tensor],
    projection: Projection,
    measure: Callable[[np.ndarray], list[Measurement]],
) -> Callable[..., Tensor]:
    """Returns `initializer`, projected if need be. `measure` takes the weights of one unit."""

    def initialize(shape: Sequence[int], dtype: str) -> Tensor:
        with untraced():
            values = ops.cast(initializer(shape, dtype=dtype), dtype)
            found = worst_of_units(measure, ops.convert_to_numpy(values).T)
            return projection(values) if any(m.violation for m in found) else values

    return initialize


def _guarded(*tensors: Tensor, inner: Callable[..., Tensor], **options: Hashable) -> Tensor:
    return without_nan_gradient(inner(*tensors, **options))


def worst_of_units(
    measure: Callable[[T], list[Measurement]], units: Iterable[T]
) -> list[Measurement]:
    """Measures the weights of each unit, and keeps each rule's worst result."""
    results = [measure(weights) for weights in units]
    worst = []
    for same_rule in zip(*results, strict=True):
        found = max(same_rule, key=lambda each: (not each.holds, each.violation))
        if found.place and len(results) > 1:
            place = f"{found.place} of unit {same_rule.index(found)}"
            found = dataclasses.replace(found, place=place)
        worst.append(found)
    return worst


def labels(names: Sequence[T] | None, default: Sequence[T], noun: str) -> Sequence[T]:
    """Returns the `names` that `to_frame` was given, or as many by `default`."""
    if names is not None and len(names) != len(default):
        raise invalid("names", "to_frame", f"one name for each of {len(default)} {noun}", names)
    return default if names is None else names


def is_one_shape(shapes: Shapes) -> bool:
    """Returns whether `shapes` is the shape of a tensor, and not a list of shapes."""
    return all(size is None or isinstance(size, int | np.integer) for size in shapes)


def shape_list(shapes: Shapes) -> list[Shape]:
    """Returns a list of shapes, which may be a list of one."""
    return list(map(tuple, cast(Sequence[Shape], [shapes] if is_one_shape(shapes) else shapes)))


def shapes_of(inputs: Tensors) -> Shapes:
    """Returns the shape of a tensor or the shapes of a list of them."""
    if isinstance(inputs, Sequence):
        return [tuple(tensor.shape) for tensor in inputs]
    return tuple(inputs.shape)


def floats(inputs: Nested[Tensor], dtype: str) -> list[Tensor]:
    """Returns the tensors of any structure in `dtype`. Most calls bring one that needs nothing."""
    if ops.is_tensor(inputs) and cast(Tensor, inputs).dtype == dtype:
        return [inputs]
    return [ops.cast(tensor, dtype) for tensor in keras.tree.flatten(inputs)]


def joined(inputs: Nested[Tensor], dtype: str) -> Tensor:
    """Returns a tensor, or any structure of them side by side, as floats."""
    parts = floats(inputs, dtype)
    return ops.concatenate(parts, axis=-1) if len(parts) > 1 else parts[0]


def unit_outputs(outputs: Tensor, split: bool) -> Tensors:
    """Returns `(batch, units)` outputs, as a list of columns if `split` and there are several."""
    units = outputs.shape[1]
    return ops.split(outputs, units, axis=1) if split and units > 1 else outputs


def unit_shapes(batch: int | None, units: int, split: bool) -> Shapes:
    """Returns the shapes that `unit_outputs` gives."""
    return [(batch, 1)] * units if split and units > 1 else (batch, units)
