"""What the layers have in common."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_energy.lattice.certificate import Entry, Facts, Scope, Status, certificate_assets
from tf_energy.lattice.layers.constraints import Enforcer, feasible_start
from tf_energy.lattice.serialization import Configurable
from tf_energy.lattice.spec.inequalities import Measurement

Measure = Callable[[np.ndarray], list[Measurement]]


class ConstrainedLayer(Configurable, keras.layers.Layer):
    """A layer whose rules hold from construction and after every optimizer step."""

    # Found by `tf_energy.export`.
    export_audit = staticmethod(certificate_assets)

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

    def finalize_constraints(self) -> None:
        """Projects the weights onto the rules, as each optimizer step does."""
        for weight in self.weights:
            if weight.constraint is not None:
                weight.assign(weight.constraint(weight))

    def assert_constraints(self, eps: float = 1e-6) -> list[Any]:
        """Checks every rule, eagerly or in a graph, and returns the assertion in a list.

        Raises:
            tf.errors.InvalidArgumentError: A rule is off by more than `eps` and than rounding.
        """

        def failures() -> str:
            failed = [m for m in self.measure() if not m.holds and m.violation > eps]
            return "\n".join(str(Entry.measured(m, self.name)) for m in failed)

        message = (
            tf.constant(failures())
            if tf.executing_eagerly()
            else tf.py_function(failures, [], tf.string)
        )
        return [tf.debugging.Assert(tf.equal(message, ""), [message])]

    def _add_kernel(
        self,
        name: str,
        shape: Sequence[int],
        initializer: Callable[..., Any],
        regularizers: Sequence[Callable[[tf.Tensor], tf.Tensor]],
        enforcer: Enforcer,
        measure: Measure,
    ) -> keras.Variable:
        """Adds a `(weights, units)` variable that starts feasible. `measure` takes one unit."""

        def holds(values: np.ndarray) -> bool:
            return not any(m.violation for m in worst_of_units(measure, values.T))

        # Like all of `losses`, the penalty belongs to the last call, and is steered if that was.
        def penalty(weight: Any) -> tf.Tensor:
            return total_of(regularizers)(enforcer.read(weight, self._was_training))

        return self.add_weight(
            name=name,
            shape=tuple(shape),
            initializer=feasible_start(initializer, holds, enforcer),
            regularizer=penalty if regularizers else None,
            constraint=enforcer,
        )

    def _read(self, enforcer: Enforcer, kernel: Any, training: bool | None) -> tf.Tensor:
        """The value of a kernel for a call; in training, with its gradient steered."""
        self._was_training = bool(training)
        return enforcer.read(kernel, training)

    def _entries(self, names: Sequence[str] | None = None) -> list[Entry]:
        entries = [Entry.measured(m, self.name, names, Scope.END_TO_END) for m in self.measure()]
        for weight in self.weights:
            if not np.isfinite(weight.numpy()).all():
                verdict = Status.VIOLATED, Scope.PART, np.inf, f"in {weight.name}"
                entries.append(Entry("finite", "finite weights", self.name, *verdict))
        return entries

    def _floats(self, inputs: Any) -> tf.Tensor:
        return tf.cast(inputs, self.compute_dtype)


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


def total_of(regularizers: Sequence[Callable[[tf.Tensor], tf.Tensor]]) -> Any:
    """Returns the one regularizer that stands for a list, or `None`."""
    if len(regularizers) < 2:
        return next(iter(regularizers), None)
    return lambda weight: tf.add_n([regularizer(weight) for regularizer in regularizers])


def is_one_shape(shapes: Any) -> bool:
    """Returns whether `shapes` is the shape of a tensor, and not a list of shapes."""
    return all(size is None or isinstance(size, int | np.integer) for size in shapes)


def unit_outputs(outputs: tf.Tensor, split: bool) -> Any:
    """Returns `(batch, units)` outputs, as a list of columns if `split` and there are several."""
    return (
        tf.split(outputs, outputs.shape[1], axis=1) if split and outputs.shape[1] > 1 else outputs
    )


def unit_shapes(batch: int | None, units: int, split: bool) -> Any:
    """Returns the shapes that `unit_outputs` gives."""
    return [(batch, 1)] * units if split and units > 1 else (batch, units)
