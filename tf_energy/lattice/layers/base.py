"""What the layers have in common."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from tf_energy._weights import apply_constraints
from tf_energy.lattice.certificate import Entry, Facts, Scope, Status, certificate_assets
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
Measure = Callable[[np.ndarray], list[Measurement]]


class ConstrainedLayer(Configurable, keras.layers.Layer):
    """A layer whose rules hold from construction and after every optimizer step."""

    # Found by `tf_energy.export`.
    export_audit = staticmethod(certificate_assets)
    _projection: Projection

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        # Half precision could not keep the rules, so a mixed policy computes as it stores.
        if self.compute_dtype != self.variable_dtype:
            self.dtype_policy = self.variable_dtype
        self._was_training = False

    def measure(self) -> list[Measurement]:
        """Returns the worst violation of each declared rule by the present weights."""
        raise NotImplementedError

    def shape_facts(self, inputs: Any) -> Facts:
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
        self,
        name: str,
        shape: Sequence[int],
        initializer: Callable[..., Tensor],
        regularizers: Sequence[Transform],
        projection: Projection,
        measure: Measure,
    ) -> keras.Variable:
        """Adds a `(weights, units)` variable that starts feasible. `measure` takes one unit."""

        def feasible(shape: Sequence[int], dtype: str) -> Tensor:
            with untraced():
                values = ops.cast(initializer(shape, dtype=dtype), dtype)
                found = worst_of_units(measure, ops.convert_to_numpy(values).T)
                return projection(values) if any(m.violation for m in found) else values

        # Like all of `losses`, the penalty belongs to the last call, and reads weights as it did.
        def penalty(weight: keras.Variable) -> Tensor:
            value = projection.read(weight, self._was_training)
            return add_all([regularizer(value) for regularizer in regularizers])

        return self.add_weight(
            name=name,
            shape=tuple(shape),
            initializer=feasible,
            regularizer=penalty if regularizers else None,
            constraint=projection,
        )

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
        """As `evaluate`, and training refuses NaN in `x`.

        Where nothing can be raised, such a row gives NaN, as in prediction, and no gradient.
        """

        def run(x: Tensor) -> Tensor:
            return evaluate(function, x, weights, training, constants, fuse, **options)

        if not training:
            return run(x)
        if can_raise(x):
            message = (
                f"The inputs of {type(self).__name__} {self.name!r} hold NaN in training. Fill the "
                "gaps, or read their column with PWLCalibration(impute_missing=True)."
            )
            return run(refusing(x, has_nan(x), message))
        outputs = run(ops.where(ops.isnan(x), 0.0, x))
        rows = has_nan(x, axis=tuple(range(1, len(x.shape))))
        return ops.where(ops.reshape(rows, [-1] + [1] * (len(outputs.shape) - 1)), np.nan, outputs)

    def _entries(self, names: Sequence[str] | None = None) -> list[Entry]:
        entries = [Entry.measured(m, self.name, names, Scope.END_TO_END) for m in self.measure()]
        for weight in self.weights:
            if not np.isfinite(weight.numpy()).all():
                verdict = Status.VIOLATED, Scope.PART, np.inf, f"in {weight.name}"
                entries.append(Entry("finite", "finite weights", self.name, *verdict))
        return entries


def evaluate(
    function: Callable[..., Tensor],
    x: Tensor,
    weights: Sequence[Tensor],
    training: bool | None,
    constants: Sequence[Tensor] = (),
    fuse: bool = False,
    **options: Hashable,
) -> Tensor:
    """Returns `function(x, *weights, *constants, **options)`, run in the quickest way.

    Args:
        function: Treats the rows of `x` independently.
        x: `(rows, ...)`.
        weights: The other tensors that have gradients.
        training: With it, a missing label costs its row and not the weights. Without it, there is
            no XLA, as an export needs.
        constants: Tensors that have no gradients.
        fuse: Whether the pass runs under XLA in training even if the caller does not. It costs a
            second or so of compiling, which layers with equal options and shapes share, so it is
            for passes whose operations are slow one by one.
        **options: What else the function needs.
    """
    if not training:
        return in_one_call(function, **options)(x, *weights, *constants)
    run = functools.partial(fused, weights=len(weights)) if fuse else in_one_call
    return run(_guarded, inner=function, **options)(x, *weights, *constants)


def _guarded(*tensors: Tensor, inner: Callable[..., Tensor], **options: Hashable) -> Tensor:
    return without_nan_gradient(inner(*tensors, **options))


def worst_of_units(
    measure: Callable[[Any], list[Measurement]], units: Iterable[Any]
) -> list[Measurement]:
    """Measures the weights of each unit, and keeps each rule's worst result."""
    results = [measure(weights) for weights in units]
    worst = []
    for same_rule in zip(*results, strict=True):
        unit, found = max(
            enumerate(same_rule), key=lambda pair: (not pair[1].holds, pair[1].violation)
        )
        several = found.place and len(results) > 1
        worst.append(
            dataclasses.replace(found, place=f"{found.place} of unit {unit}") if several else found
        )
    return worst


def is_one_shape(shapes: Any) -> bool:
    """Returns whether `shapes` is the shape of a tensor, and not a list of shapes."""
    return all(size is None or isinstance(size, int | np.integer) for size in shapes)


def unit_outputs(outputs: Tensor, split: bool) -> Any:
    """Returns `(batch, units)` outputs, as a list of columns if `split` and there are several."""
    return (
        ops.split(outputs, outputs.shape[1], axis=1) if split and outputs.shape[1] > 1 else outputs
    )


def unit_shapes(batch: int | None, units: int, split: bool) -> Any:
    """Returns the shapes that `unit_outputs` gives."""
    return [(batch, 1)] * units if split and units > 1 else (batch, units)
