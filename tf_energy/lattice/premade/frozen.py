"""Any fitted model as a Keras model."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn, Self, TypedDict, TypeVar

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from tf_energy._checks import check_format_version, invalid
from tf_energy._losses import Link
from tf_energy._runtime import require_tensorflow
from tf_energy._tables import Table, is_table
from tf_energy.lattice.ops.backend import Tensor, untraced
from tf_energy.lattice.premade.calibrators import GRAPH
from tf_energy.lattice.premade.encoder import Encoder
from tf_energy.lattice.premade.models import LatticeModel
from tf_energy.lattice.premade.trainer import Callbacks
from tf_energy.lattice.serialization import register
from tf_energy.lattice.spec.feature_config import ColumnSummary, plain
from tf_energy.lattice.spec.features import Feature
from tf_energy.lattice.spec.fitted import Curve, Factored, FittedModel, Term
from tf_energy.lattice.spec.relations import Relations

T = TypeVar("T")

FORMAT_VERSION = 1
# A graph has one block of terms for so many rows: fewer operations, against less memory.
_GRAPH_ROWS = 512


class _FrozenConfig(TypedDict):
    """A frozen model's Keras config: the fields of its `FittedModel` that are no weights."""

    format_version: int
    features: list[dict[str, object]]
    relations: dict[str, object]
    units: int
    bounds: list[float | None]
    link: str
    offset: int | None
    classes: list[str | float]
    ordered: bool
    lengths: list[int]
    dtype: str
    name: str


def from_fitted(fitted: FittedModel, **kwargs: Any) -> FrozenModel:
    """Returns a Keras model that scores raw tables as a fitted model does.

    Args:
        fitted: An estimator's `fitted_`, or a premade model's `fitted()`.
        **kwargs: For `keras.Model`, such as `name` and `dtype`.

    Returns:
        A model whose `(rows, outputs)` are logits for classes, and otherwise predictions.

    >>> from tf_energy import lattice
    >>> config, table = lattice.configs.CalibratedLinearConfig(), {"x": [0.0, 1.0, 2.0]}
    >>> model = lattice.premade.from_data(config, table, [1, 2, 3])
    >>> from_fitted(model.fitted()).predict(table)[:, 0].tolist()
    [1.0, 2.0, 3.0]
    """
    if not isinstance(fitted, FittedModel):
        raise invalid("fitted", "from_fitted", "a FittedModel", type(fitted).__name__)
    arrays = _flatten(fitted)
    model = FrozenModel(fitted, [len(array) for array in arrays], **kwargs)
    model.set_weights(arrays)
    return model


@register
class FrozenModel(LatticeModel):
    """A fitted model whose arrays are weights that do not train. Make one with `from_fitted`.

    Args:
        outline: The model, apart from its terms, intercept and output curves.
        lengths: Those of the two weights.
    """

    def __init__(self, outline: FittedModel, lengths: list[int], **kwargs: Any) -> None:
        require_tensorflow("The Keras model of a fitted estimator")
        dtype = keras.dtype_policies.get(kwargs.pop("dtype", None) or "float32").variable_dtype
        super().__init__(Encoder(outline.features, dtype), dtype=dtype, **kwargs)
        self._latest = _Unpacked(outline)
        self.units = len(outline.intercept) + outline.ordered
        self.row_cost = 1 + lengths[0]
        options = {"initializer": "zeros", "trainable": False, "autocast": False}
        self.layout = self.add_weight((lengths[0],), dtype="int64", name="layout", **options)
        self.numbers = self.add_weight((lengths[1],), dtype="float64", name="numbers", **options)
        self.built = True

    def fitted(self) -> FittedModel:
        """Returns the model that the weights hold."""
        with untraced():
            arrays = [weight.numpy() for weight in (self.layout, self.numbers)]
        if not arrays[0].any():
            raise ValueError(f"{self.name!r} has no weights yet. Load them, or use `from_fitted`.")
        if (stored := [array.tobytes() for array in arrays]) != self._latest.stored:
            self._latest = _Unpacked(_unflatten(self._latest.fitted, *arrays), stored)
            self._graphs = dataclasses.replace(self._graphs)  # They hold the earlier weights.
        return self._latest.fitted

    def call(self, inputs: Table) -> Tensor:
        """Returns the `(batch, units)` outputs for a table."""
        return self.compute_outputs(self.encoder.encode(inputs))

    def compute_outputs(self, encoded: Tensor) -> Tensor:
        """Maps the encoded table to `(batch, units)`. A trace holds the weights as constants."""
        fitted, latest = self.fitted(), self._latest
        latest.score = latest.score or fitted.scoring(_GRAPH_ROWS, self.encoder.dtype, GRAPH)
        scores = ops.transpose(latest.score(ops.transpose(encoded)))
        return ops.cast(ops.exp(scores) if fitted.link is Link.LOG else scores, self.dtype)

    def predict(
        self,
        x: Table | tf.data.Dataset,
        batch_size: int | None = None,
        verbose: int | str = "auto",
        steps: int | None = None,
        callbacks: Callbacks = None,
    ) -> np.ndarray:
        """As `keras.Model.predict`. A table is scored in NumPy, so nothing is compiled."""
        if not is_table(x) or steps or callbacks:
            return super().predict(x, batch_size, verbose, steps, callbacks)
        fitted = self.fitted()
        scores = fitted.scores(np.asarray(self.encoder.encode(x)))
        return (np.exp(scores) if fitted.link is Link.LOG else scores).astype(self.dtype)

    def fit(self, *args: object, **kwargs: object) -> NoReturn:
        """Refuses, since no weight would change."""
        raise ValueError(
            f"{self.name!r} is frozen. Fit its estimator again, or train a model from "
            "`lattice.premade.from_data`."
        )

    def _uses_xla(self) -> bool:
        self.fitted()  # Notices new weights before a graph is reused.
        return super()._uses_xla()

    def get_config(self) -> dict[str, object]:
        """Returns, as JSON-safe values, all of the model but its weights."""
        outline = self._latest.fitted
        return {
            "format_version": FORMAT_VERSION,
            "features": [_describe(feature) for feature in outline.features],
            "relations": _describe(outline.relations),
            "units": len(outline.intercept),
            "bounds": [float(end) if math.isfinite(end) else None for end in outline.bounds],
            "link": outline.link.value,
            "offset": plain(outline.offset),
            "classes": plain(outline.classes),
            "ordered": bool(outline.ordered),
            "lengths": [self.layout.shape[0], self.numbers.shape[0]],
            "dtype": self.dtype,
            "name": self.name,
        }

    @classmethod
    def from_config(cls, config: _FrozenConfig, custom_objects: object = None) -> Self:
        """Returns a model that is ready for the weights of the one that gave this config."""
        check_format_version(cls.__name__, config.get("format_version"), FORMAT_VERSION)
        low, high = config["bounds"]
        outline = FittedModel(
            tuple(_revive(Feature, feature) for feature in config["features"]),
            (),
            np.zeros(config["units"]),
            (-math.inf if low is None else low, math.inf if high is None else high),
            Link(config["link"]),
            config["offset"],
            tuple(config["classes"]),
            config["ordered"],
            _revive(Relations, config["relations"]),
        )
        return cls(outline, config["lengths"], dtype=config["dtype"], name=config["name"])


@dataclasses.dataclass
class _Unpacked:
    """The fitted model for the weights as they were last seen. Checkpoints skip it."""

    fitted: FittedModel
    stored: list[bytes] | None = None
    score: Callable[[Tensor], Tensor] | None = None


def _describe(record: Feature | Relations) -> dict[str, object]:
    """The fields that are set. One whose default is NaN is left out while it has that value."""
    values = {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
    return {name: each for name, value in values.items() if (each := plain(value)) == each}


def _revive(kind: Callable[..., T], described: Mapping[str, object]) -> T:
    """The inverse of `_describe`."""

    def tuples(value: object) -> object:
        if isinstance(value, Mapping):
            return ColumnSummary.from_config(value["config"])
        return tuple(map(tuples, value)) if isinstance(value, list) else value

    fields = {
        n: np.array(v, float) if n == "keypoints" else tuples(v) for n, v in described.items()
    }
    return kind(**fields)


def _flatten(fitted: FittedModel) -> list[np.ndarray]:
    """The two weights, in the layout that docs/formats.md describes."""
    layout: list[int] = []
    numbers: list[np.ndarray] = []

    def put(*arrays: np.ndarray | None) -> None:
        for array in arrays:
            layout.extend([0] if array is None else [array.ndim, *array.shape])
            numbers.extend([] if array is None else [array])

    for curves in (fitted.curves, fitted.output_curves):
        layout.append(len(curves))
        for curve in curves:
            layout.append(curve.feature)
            put(curve.keypoints, curve.outputs, curve.missing)
    position = {curve: index for index, curve in enumerate(fitted.curves)}
    layout.append(len(fitted.terms))
    for term in fitted.terms:
        layout.extend([term.unit, term.simplex, isinstance(term.values, Factored)])
        layout.extend([len(term.curves), *(position[curve] for curve in term.curves)])
        put(term.values.factors if isinstance(term.values, Factored) else term.values)
        put(term.errors, term.ends)
    put(fitted.intercept)
    return [np.array(layout, np.int64), np.concatenate(numbers, axis=None, dtype=float)]


def _unflatten(outline: FittedModel, layout: np.ndarray, numbers: np.ndarray) -> FittedModel:
    """The inverse of `_flatten`."""
    integers: Iterator[int] = iter(layout.tolist())

    def counted(read: Callable[[], T]) -> tuple[T, ...]:
        return tuple([read() for _ in range(next(integers))])

    def array() -> np.ndarray:
        nonlocal numbers
        shape = counted(integers.__next__)
        values, numbers = np.split(numbers, [math.prod(shape) if shape else 0])
        return values.reshape(shape or 0)

    def curve() -> Curve:
        return Curve(next(integers), array(), array(), array())

    def term() -> Term:
        unit, simplex, is_factored = next(integers), next(integers), next(integers)
        axes = counted(lambda: curves[next(integers)])
        values, errors, ends = (each if each.size else None for each in (array(), array(), array()))
        grid = Factored(np.asarray(values)) if is_factored else values
        return Term(unit, axes, grid, errors, bool(simplex), ends)

    curves, output_curves = counted(curve), counted(curve)
    terms = counted(term)
    return dataclasses.replace(outline, terms=terms, intercept=array(), output_curves=output_curves)
