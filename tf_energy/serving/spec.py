"""What a model tells the exporter about itself."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, TypeAlias, runtime_checkable

import keras
import numpy.typing as npt
import tensorflow as tf

from tf_energy._tables import Table

Tensors = dict[str, tf.Tensor]
NamedArrays = Mapping[str, npt.ArrayLike]
Variable: TypeAlias = tf.Variable | keras.Variable
Resource: TypeAlias = tf.saved_model.experimental.TrackableResource


@dataclasses.dataclass(frozen=True)
class Signature:
    """One entry point of an exported model.

    Attributes:
        inputs: Input name to spec, shape `(None, ...)`. Names are any text.
        function: Maps a dict with those names to a dict of `(batch, ...)` tensors.
        example: Input name to a few rows, `(rows, ...)`. The export is verified on them.

    >>> inputs = {"x": tf.TensorSpec([None], tf.float32)}
    >>> signs = Signature(inputs, lambda columns: {"sign": tf.sign(columns["x"])}, {"x": [-2.0]})
    """

    inputs: Mapping[str, tf.TensorSpec]
    function: Callable[[Tensors], Tensors]
    example: NamedArrays


@dataclasses.dataclass(frozen=True)
class ServingSpec:
    """Everything that `tf_energy.export` needs from a model.

    Attributes:
        inputs: Input name to spec, shape `(None, ...)`; a scalar per row is `(None,)`.
        predict: The `serving_default` signature. Maps a dict with those names to a dict of
            `(batch, ...)` tensors, deterministically and without `jit_compile`.
        variables: Every Keras or TensorFlow variable that a signature reads.
        example: Input name to a few realistic rows, `(rows, ...)`, for verification and warm-up.
        check: Raises if the model must not be published. Runs before anything is written.
        resources: Every lookup table that a signature reads.
        missing: Input name to the value that stands for a feature absent from a `tf.Example`.
            Float inputs default to NaN and strings to "". An integer input has no default, and
            `None` removes one: such a feature is required.
        regress: Maps the outputs of `predict` to `(batch,)` or `(batch, 1)` values for the
            `regress` signature. By default a lone float output with one value a row is used.
        classify: Maps the outputs of `predict` to `(batch, classes)` scores for the `classify`
            signature, which exists only if this is given.
        classes: The label of each column of scores. By default "0", "1", ...
        signatures: Further signatures, by name.
        assets: File name to contents, written under `assets.extra/`.
        request: Maps a raw table, as `example` then is, to the inputs that a client sends for it.
        reference: Maps that raw table to outputs of `predict`, as the model computes them in
            Python. The export must agree. By default it is compared with `predict`, run eagerly.

    >>> factor = tf.Variable(2.0)
    >>> spec = ServingSpec(
    ...     inputs={"x": tf.TensorSpec([None], tf.float32)},
    ...     predict=lambda columns: {"y": factor * columns["x"]},
    ...     variables=[factor],
    ...     example={"x": [0.5, 3.0]},
    ... )
    """

    inputs: Mapping[str, tf.TensorSpec]
    predict: Callable[[Tensors], Tensors]
    variables: Sequence[Variable]
    example: Table
    check: Callable[[], object] | None = None
    resources: Sequence[Resource] = ()
    missing: Mapping[str, float | int | str | None] = dataclasses.field(default_factory=dict)
    regress: Callable[[Tensors], tf.Tensor] | None = None
    classify: Callable[[Tensors], tf.Tensor] | None = None
    classes: Sequence[object] | None = None
    signatures: Mapping[str, Signature] = dataclasses.field(default_factory=dict)
    assets: Mapping[str, str | bytes] = dataclasses.field(default_factory=dict)
    request: Callable[[Table], NamedArrays] | None = None
    reference: Callable[[Table], NamedArrays] | None = None


@runtime_checkable
class Servable(Protocol):
    """Any object with a `serving_spec` method, which `tf_energy.export` can then write."""

    def serving_spec(self) -> ServingSpec:
        """Returns the signatures, state and checks of the model as it is now."""
