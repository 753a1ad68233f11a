"""Training data, from an array or a `tf.data.Dataset`: checked, summarized and fed in batches."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from tf_energy._checks import invalid
from tf_energy._runtime import internals
from tf_energy._runtime.batches import Batches, Feeder, row_order
from tf_energy.rbm import arrays
from tf_energy.rbm.alphabets import Labels, Sequences, codes_for, is_alignment
from tf_energy.rbm.layers import Discrete, Layer, Potts
from tf_energy.rbm.streams import Streams

Source: TypeAlias = ArrayLike | Sequences | tf.data.Dataset
WeightedStates = tuple[tf.Tensor, np.ndarray]
Position = tuple[int, int]  # The epoch, and how many of its rows have been used.

WINDOW_ROWS = 2**16
WINDOW_BYTES = 2**26
_BLOCK_BATCHES = 256
_BLOCK_BYTES = 2**23


class PackedRows(NamedTuple):
    """Checked rows, as integer codes if the layer is discrete, and their float64 weights."""

    packed: np.ndarray
    weights: np.ndarray


class DataSummary(NamedTuple):
    """Weighted statistics of the data, in float64."""

    rows: int
    mean_weight: float
    moments: np.ndarray
    mean: np.ndarray
    var: np.ndarray


def unpack(layer: Layer, packed: np.ndarray | tf.Tensor) -> tf.Tensor:
    """Returns packed rows as states of `layer`."""
    if isinstance(layer, Discrete):
        return layer.encode(tf.cast(packed, tf.int32))
    return tf.cast(packed, layer.dtype)


def take_labels(layer: Layer, source: Source, reset: bool = False) -> None:
    """Gives a Potts layer the letters and residue numbers of the alignment that it will learn.

    A layer that has labels keeps them. So does one that has fields, unless they are to be `reset`
    or the user spelled out the order of the letters: they may have been learned in another order.
    """
    if not (isinstance(layer, Potts) and is_alignment(source)):
        return
    fits = (source.codes.shape[1], len(source.alphabet)) == layer.shape
    settled = layer.labels or (np.any(layer.theta) and not (reset or source.order_given))
    if fits and not settled:
        layer.labels = Labels.checked(source.alphabet, source.site_numbers, layer.shape, "training")


class Data:
    """The rows that a layer learns from.

    An array is checked and held whole. A dataset is read anew in every pass, one window of rows
    at a time; if it never ends, its first window stands for it in all statistics.

    Args:
        layer: The layer whose states the rows are.
        source: States `(n, *shape)`, or for a Potts layer also codes `(n, *site_shape)` or an
            alignment; or a dataset of rows or batches, each alone or paired with float weights.
        sample_weight: For an array, `(n,)` finite and positive weights.
        owner: The function to name in errors.
    """

    def __init__(
        self, layer: Layer, source: Source, sample_weight: ArrayLike | None, owner: str
    ) -> None:
        self.layer, self._owner = layer.snapshot(), owner
        self.row_shape, self.dtype = layer.shape, np.dtype(layer.dtype.as_numpy_dtype)
        if isinstance(layer, Discrete):
            self.row_shape, self.dtype = layer.site_shape, np.min_scalar_type(layer.colors - 1)
        self.row_bytes = math.prod(self.row_shape) * self.dtype.itemsize
        # Leaves room for the moment slots.
        self._block = arrays.block_rows(4 * layer.size, minimum=1)
        self.dataset = source if isinstance(source, tf.data.Dataset) else None
        self.endless = False
        if self.dataset is None:
            self._whole = self._pack(source, sample_weight)
            self._whole.weights[:] /= self._whole.weights.max()
        elif sample_weight is None:
            self._batches = self._batched(self.dataset)
            self.endless = internals.is_endless(self.dataset)
        else:
            allowed = "None for a dataset, whose elements can be pairs (rows, weights)"
            raise invalid("sample_weight", owner, allowed, sample_weight)

    def windows(self, multiple: int = 1) -> Iterator[PackedRows]:
        """Yields one pass. All windows but the last have a multiple of `multiple` rows."""
        if self.dataset is None:
            yield self._whole
            return
        size = max(1, min(WINDOW_ROWS, WINDOW_BYTES // self.row_bytes) // multiple) * multiple
        # Small batches are joined first, since each packing has a fixed cost.
        parts = _regrouped(self._elements(), min(self._block, WINDOW_ROWS))
        for packed, weights in _regrouped(itertools.starmap(self._pack, parts), size):
            yield PackedRows(packed, weights)

    def first_window(self) -> PackedRows:
        """Returns all rows of an array, and the first ones of a dataset."""
        if (window := next(self.windows(), None)) is None:
            raise invalid("data", self._owner, "at least one row", 0)
        return window

    def blocks(self) -> Iterator[PackedRows]:
        """Yields the rows that statistics cover, few enough at a time to unpack."""
        for packed, weights in [self.first_window()] if self.endless else self.windows():
            for first in range(0, len(weights), self._block):
                part = slice(first, first + self._block)
                yield PackedRows(packed[part], weights[part])

    def states(self) -> Iterator[WeightedStates]:
        """Yields the `blocks` as states of the layer."""
        return ((unpack(self.layer, packed), weights) for packed, weights in self.blocks())

    def draw(self, count: int, streams: Streams) -> tf.Tensor:
        """Returns states from the first window, drawn by their weights."""
        packed, weights = self.first_window()
        uniform = streams.uniform((count,), self.layer.dtype).numpy()
        chosen = np.searchsorted(weights.cumsum() / weights.sum(), uniform)
        return unpack(self.layer, packed[chosen])

    def canonical(self, packed: np.ndarray) -> np.ndarray:
        """Returns packed rows as a matrix whose bytes do not depend on the form of the data."""
        dtype = self.dtype if isinstance(self.layer, Discrete) else np.float32
        return np.ascontiguousarray(packed.reshape(len(packed), -1), dtype)

    @functools.cached_property
    def summary(self) -> DataSummary:
        """The statistics, from one pass that also checks every row of a dataset."""
        wide = self.layer.astype(tf.float64)
        count, total, sums = 0, 0.0, 0.0
        for packed, weights in self.blocks():
            moments = wide.moments_from_samples(unpack(wide, packed), weights).numpy()
            count, total = count + len(weights), total + weights.sum()
            sums += moments * weights.sum()
        if not count:
            raise invalid("data", self._owner, "at least one row", 0)
        moments = np.asarray(sums / total)
        mean, var = wide.mean_from_moments(moments).numpy(), wide.var_from_moments(moments).numpy()
        # What rounding leaves of a constant unit's variance must not pass for a scale.
        var = np.where(var > 1e-13 * mean**2, var, 0)
        return DataSummary(count, total / count, moments, mean, var)

    def _elements(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for element in self._batches.as_numpy_iterator():
            rows, *given = element if isinstance(element, tuple) else (element,)
            weights = given[0] if given else np.ones(len(rows))
            if weights.shape != rows.shape[:1]:
                raise invalid("data", self._owner, "rows with one weight each", weights.shape)
            yield rows, weights

    def _batched(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        spec = dataset.element_spec
        rows, *weights = spec if isinstance(spec, tuple) else (spec,)
        dense = all(isinstance(each, tf.TensorSpec) for each in (rows, *weights))
        if not dense or len(weights) > 1 or rows.shape.rank is None:
            allowed = "a dataset of tensors of known rank, or of pairs (rows, weights)"
            raise invalid("data", self._owner, allowed, spec)
        if weights and not weights[0].dtype.is_floating:
            allowed = "a dataset without labels: the second of a pair is a float weight"
            raise invalid("data", self._owner, allowed, weights[0])
        shape, sites = self.layer.shape, self.layer.site_shape
        # A batch of Potts codes has the rank of one one-hot row.
        single = rows.shape.rank == len(sites) or tuple(rows.shape) == shape
        # How far an abandoned pass has read ahead would decide the order of a later `shuffle`.
        options = tf.data.Options()
        options.experimental_optimization.inject_prefetch = False
        return (dataset.batch(min(self._block, 4096)) if single else dataset).with_options(options)

    def _pack(self, source: Source, sample_weight: ArrayLike | None) -> PackedRows:
        layer, codes = self.layer, None
        if isinstance(layer, Potts):
            codes = codes_for(source, layer.labels, layer.shape, self._owner)
        x = np.asarray(source) if codes is None else np.atleast_2d(codes)
        if x.dtype == object:  # As a DataFrame of booleans and numbers gives.
            x = np.array(x.tolist())
        if x.dtype.kind not in "biuf":
            raise invalid("data", self._owner, "a numeric array or a tf.data.Dataset", source)
        coded = isinstance(layer, Potts) and x.ndim > 0 and x.shape[1:] == layer.site_shape
        if not coded and (x.ndim == 0 or x.shape[1:] != layer.shape):
            allowed = f"rows of shape {layer.shape}"
            if isinstance(layer, Potts):
                allowed += f", or integer codes of shape {layer.site_shape} for each row"
            raise invalid("data", self._owner, allowed, x.shape)
        if not len(x):
            raise invalid("data", self._owner, "at least one row", 0)
        weights = np.ones(len(x))
        if sample_weight is not None:
            weights[:] = arrays.positive_weights(sample_weight, (len(x),), self._owner)
        discrete = isinstance(layer, Discrete)
        packed = np.empty((len(x), *self.row_shape), self.dtype) if discrete else x
        for first in range(0, len(x), self._block):
            part = slice(first, first + self._block)
            with np.errstate(over="ignore"):  # What overflows is refused as infinite.
                rows = arrays.as_float(x[part], layer.dtype)
            if coded:
                self._check_codes(rows)
            else:
                layer.check_domain(rows, "data", self._owner)
            if isinstance(layer, Discrete):
                packed[part] = rows if coded else layer.decode(rows)
        return PackedRows(packed, weights)

    def _check_codes(self, codes: tf.Tensor) -> None:
        colors = self.layer.shape[-1]
        valid = (codes >= 0) & (codes < colors) & (codes == tf.floor(codes))
        allowed = f"one-hot, or integer codes from 0 to {colors - 1}"
        arrays.require("data", self._owner, allowed, codes, valid)


def _regrouped(
    parts: Iterable[tuple[np.ndarray, np.ndarray]], size: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Joins and cuts rows and their weights into groups of `size`, and at last a shorter one."""
    held, count = [], 0
    for part in parts:
        held.append(part)
        if (count := count + len(part[1])) >= size:
            rows, weights = map(np.concatenate, zip(*held, strict=True))
            whole = count - count % size
            held, count = [(rows[whole:].copy(), weights[whole:].copy())], count - whole
            yield from ((rows[i : i + size], weights[i : i + size]) for i in range(0, whole, size))
    if count:
        rows, weights = map(np.concatenate, zip(*held, strict=True))
        yield rows, weights


class Block(NamedTuple):
    """Consecutive batches, padded to a fixed number so that one compiled loop serves them all.

    Attributes:
        packed: `(capacity, batch_size, ...)`.
        weights: `(capacity, batch_size)`, relative to the mean weight of all data.
        positions: The position after each real batch.
    """

    packed: np.ndarray
    weights: np.ndarray
    positions: list[Position]


class Feed:
    """Batches of `data`, epoch after epoch from any position, less each epoch's short last one."""

    def __init__(self, data: Data, batch_size: int, seed: int | None, position: Position) -> None:
        self.data, self.batch_size, self.seed, self.position = data, batch_size, seed, position
        fitting = _BLOCK_BYTES // (batch_size * data.row_bytes)
        self.capacity = int(np.clip(fitting, 1, _BLOCK_BATCHES))
        self._feeder = Feeder(self._read(*position))

    def take(self, count: int) -> Block:
        """Returns the next `count` batches, or as many as a block holds."""
        shape = (self.capacity, self.batch_size)
        block = Block(np.zeros(shape + self.data.row_shape, self.data.dtype), np.ones(shape), [])
        self.position, count = (-1, 0), min(count, self.capacity)  # Unusable, should reading fail.
        while (done := len(block.positions)) < count and (found := self._feeder.peek(count - done)):
            (packed, weights), order, epoch, start = found.table
            rows, used = order[found.indices], start + found.indices[:, -1] + 1
            block.packed[done : done + len(rows)] = packed[rows]
            block.weights[done : done + len(rows)] = weights[rows] / self.data.summary.mean_weight
            block.positions.extend((epoch, end) for end in used.tolist())
            self._feeder.advance(len(rows))
        self.position = block.positions[-1]
        return block

    def _read(self, first_epoch: int, used: int) -> Iterator[Batches]:
        size = self.batch_size
        for epoch in itertools.count(first_epoch):
            start = 0
            for window in self.data.windows(size):
                seed = None if self.seed is None else [self.seed, epoch, start]
                order = row_order(len(window.weights), seed)
                rest = np.arange(max(used - start, 0), len(order))  # Places in that order.
                if len(places := rest[: len(rest) // size * size].reshape(-1, size)):
                    yield Batches((window, order, epoch, start), places, len(order))
                start += len(order)
            if start < size:
                raise ValueError(
                    f"`data` of pcd must give its rows again in every pass; got {start} rows in "
                    f"pass {epoch + 1}, after {self.data.summary.rows} at first."
                )
            used = 0
