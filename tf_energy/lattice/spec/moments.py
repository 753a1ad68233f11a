"""Exact means of a sum of lattices over rows that mix a given row with a background.

A lattice is a sum of products with one factor an axis: 1, or the weight of one of that axis's
vertices. The mean of such a product over mixed rows is the given row's part times a moment of the
background. So the background is read once, and Shapley values are again sums of such products.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np
from scipy import sparse, special

from tf_energy.lattice.spec.features import Feature
from tf_energy.lattice.spec.scorer import PackedTerms, distinct_curves
from tf_energy.lattice.spec.terms import Curve, Term

# The ways to split a lattice's products in two. This admits 13 axes of size 2, or 9 of size 3.
_MAX_SPLITS = 2**21
_ROWS_PER_CHUNK = 1024
_BYTES_PER_BLOCK = 2**20
# Past this many coefficients in all lattices, products are in float32.
_MAX_FLOAT64_COEFFICIENTS = 2**12


def is_multilinear(term: Term) -> bool:
    """Whether `Moments` can take a term."""
    shape = () if term.values is None else term.values.shape
    splits = math.prod(2 * size - 1 for size in shape)
    return splits <= _MAX_SPLITS and not (term.simplex and len(shape) > 1)


class Moments:
    """Some multilinear terms, and the moments of a background.

    Args:
        features: The columns of encoded rows.
        terms: The summands.
        background: `(rows, features)` encoded rows.
    """

    def __init__(
        self, features: Sequence[Feature], terms: Sequence[Term], background: np.ndarray
    ) -> None:
        curves = {curve: place for place, curve in enumerate(distinct_curves(terms))}
        alike = collections.defaultdict(list)
        for term in terms:
            axes, values = _sorted_axes(term)
            owners = [curve.feature for curve in axes]
            alike[values.shape, tuple(map(owners.index, owners))].append((term.unit, axes, values))
        self._groups = [_SameShape(key[1], members, curves) for key, members in alike.items()]
        count = sum(group.coefficients.size for group in self._groups)
        self._dtype = np.dtype(float if count <= _MAX_FLOAT64_COEFFICIENTS else np.float32)
        self._width = len(features)
        self._curves = PackedTerms(
            features, [Term(0, (curve,)) for curve in curves], _ROWS_PER_CHUNK
        )
        for _, outputs in self._calibrated(background):
            for group in self._groups:
                group.add_moments(outputs, 1 / len(background))

    def mean(self, weights: np.ndarray) -> float:
        """Returns the mean of the terms on the background, given `(units,)` weights."""
        parts = ((g.coefficients * g.moments).sum(axis=0) @ weights[g.units] for g in self._groups)
        return float(sum(parts))

    def shapley(self, rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Returns the `(rows, features)` Shapley values of encoded rows."""
        shares = np.zeros((self._width, len(rows)))
        for chunk, outputs in self._calibrated(rows):
            for group in self._groups:
                group.add_shapley(shares[:, chunk], outputs, weights[group.units])
        return shares.T

    def with_values(self, rows: np.ndarray, fixed: list[int], weights: np.ndarray) -> np.ndarray:
        """Returns the `(rows,)` means of the background with each row's `fixed` features."""
        means = np.zeros(len(rows))
        for chunk, outputs in self._calibrated(rows):
            for group in self._groups:
                means[chunk] += group.with_values(outputs, fixed, weights[group.units])
        return means

    def _calibrated(self, rows: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        """Yields chunks of the rows, with the `(curves, rows)` outputs of all curves."""
        for start in range(0, len(rows) if self._groups else 0, _ROWS_PER_CHUNK):
            chunk = slice(start, start + _ROWS_PER_CHUNK)
            with np.errstate(over="ignore"):
                outputs = self._curves.each(np.array(rows[chunk].T, float, order="C"))
            yield chunk, outputs.astype(self._dtype, copy=False)


class _SameShape:
    """Lattices of one shape.

    Args:
        players: For each axis, the first axis that has the same feature.
        members: The unit, the curves and the vertex values of each lattice.
        curves: The position of each curve among the calibrated values.

    Attributes:
        coefficients: `(products, lattices)`. An axis's first factor is 1, the others are weights.
        moments: `(products, lattices)`: the mean of each product on the background.
    """

    def __init__(
        self,
        players: tuple[int, ...],
        members: Sequence[tuple[int, list[Curve], np.ndarray]],
        curves: dict[Curve, int],
    ) -> None:
        units, axes, grids = zip(*members, strict=True)
        self.units, self._players, self._shape = np.array(units), players, grids[0].shape
        self._curves = np.array([[curves[curve] for curve in each] for each in axes]).T
        self._features = np.array([[curve.feature for curve in each] for each in axes]).T
        values = np.stack(grids, axis=-1, dtype=float)
        for axis in range(len(players)):
            faces = np.moveaxis(values, axis, 0)
            faces[1:] -= faces[0]
        self.coefficients = values.reshape(-1, len(units))
        self.moments = np.zeros_like(self.coefficients)

    def add_moments(self, outputs: np.ndarray, share: float) -> None:
        """Adds a chunk of the background. A matrix product joins two halves of the axes."""
        axes, half = range(len(self._shape)), len(self._shape) // 2
        width = math.prod(self._shape[:half]) + math.prod(self._shape[half:])
        for block in self._blocks(width * outputs[0].nbytes):
            first = self._products(outputs, axes[:half], block).transpose(1, 0, 2)
            second = self._products(outputs, axes[half:], block).transpose(1, 2, 0)
            self.moments[:, block] += (first @ second).reshape(len(first), -1).T * np.float64(share)

    def add_shapley(self, shares: np.ndarray, outputs: np.ndarray, weights: np.ndarray) -> None:
        """Adds these lattices' values to `(features, rows)` shares."""
        axes = range(len(self._shape))
        values = np.empty((len(self.units), len(axes), outputs.shape[1]), outputs.dtype)
        coefficients = self._shapley_coefficients.astype(outputs.dtype, copy=False)
        for block in self._blocks(len(self.coefficients) * outputs[0].nbytes):
            products = self._products(outputs, axes, block).transpose(1, 0, 2)
            np.matmul(coefficients[block], products, out=values[block])
        places = self._features.T.ravel(), np.arange(self._features.size)
        to_features = sparse.csr_array(
            (np.repeat(weights, len(axes)), places), (len(shares), self._features.size)
        )
        shares += to_features @ values.reshape(self._features.size, -1)

    def with_values(self, outputs: np.ndarray, fixed: list[int], weights: np.ndarray) -> np.ndarray:
        """Returns the `(rows,)` sum of the lattices, averaged over the features not `fixed`."""
        patterns, kinds = np.unique(np.isin(self._features, fixed), axis=1, return_inverse=True)
        total = np.zeros(outputs.shape[1])
        for kind, pattern in enumerate(patterns.T):
            members = np.flatnonzero(kinds.ravel() == kind)
            coefficients, moments = (
                each[:, members].reshape(*self._shape, -1)
                for each in (self.coefficients, self.moments)
            )
            others = moments[tuple(slice(1) if is_fixed else slice(None) for is_fixed in pattern)]
            reduced = (coefficients * others).sum(tuple(np.flatnonzero(~pattern)))
            reduced *= weights[members]
            products = self._products(outputs, np.flatnonzero(pattern).tolist(), members)
            total += reduced.ravel() @ products.reshape(reduced.size, -1)
        return total

    @functools.cached_property
    def _shapley_coefficients(self) -> np.ndarray:
        """`(lattices, axes, products)`: each axis's Shapley value as a sum of products."""
        own, other, weights = _splits(self._shape, self._players)
        blocks = [
            (weights @ (self.coefficients[own + other, block] * self.moments[other, block])).T
            for block in self._blocks(own.nbytes)
        ]
        return np.concatenate(blocks).reshape(len(self.units), len(self._shape), -1)

    def _blocks(self, bytes_each: int) -> Iterator[slice]:
        size = max(1, _BYTES_PER_BLOCK // bytes_each)
        return (slice(start, start + size) for start in range(0, len(self.units), size))

    def _products(
        self, outputs: np.ndarray, axes: Sequence[int], block: slice | np.ndarray
    ) -> np.ndarray:
        """`(products, lattices, rows)`: every product of one factor for each of `axes`."""
        count, curves = math.prod(self._shape[axis] for axis in axes), self._curves[:, block]
        products = np.empty((count, curves.shape[1], outputs.shape[1]), outputs.dtype)
        products[0], done = 1, 1
        for axis in reversed(axes):
            size = self._shape[axis]
            faces = products[done : size * done].reshape(size - 1, done, *products.shape[1:])
            factors = faces[:, 0]
            if size == 2:
                outputs.take(curves[axis], 0, factors[0], "clip")
            else:
                vertices = np.arange(1, size, dtype=outputs.dtype)[:, None, None]
                np.maximum(0, 1 - abs(outputs[curves[axis]] - vertices), out=factors)
            np.multiply(factors[:, None], products[1:done], out=faces[:, 1:])
            done *= size
        return products


def _sorted_axes(term: Term) -> tuple[list[Curve], np.ndarray]:
    """A term's curves and vertex values, in an order that leaves few kinds of lattice."""
    if term.values is None:
        return [term.curves[0]], np.array([0.0, 1.0])
    values, owners = np.asarray(term.values), term.features
    order = sorted(
        range(len(owners)), key=lambda a: (owners.count(owners[a]), values.shape[a], owners[a])
    )
    return [term.curves[axis] for axis in order], values.transpose(order)


def _splits(
    shape: tuple[int, ...], players: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray, sparse.csr_array]:
    """Every way to take some factors of a product from the row, and the others from the background.

    A split counts in the coalitions that have all `a` features of the first kind and none of the
    `b` of the second. In that game, each of the first gains `B(a, b + 1)`, and each of the second
    loses `B(a + 1, b)`, with the beta function `B`.

    Returns:
        The row's and the background's product in each split, and the sparse
        `(axes * products, splits)` weight of each split in each axis's Shapley value.
    """
    own = other = inside = outside = np.zeros(1, int)
    for size, player in zip(shape, players, strict=True):
        first = np.concatenate([np.arange(size), np.zeros(size - 1, int)])
        second = np.concatenate([np.zeros(size, int), np.arange(1, size)])
        own, other = np.add.outer(own * size, first), np.add.outer(other * size, second)
        inside = np.bitwise_or.outer(inside, np.sign(first) << player)
        outside = np.bitwise_or.outer(outside, np.sign(second) << player)
        possible = (inside & outside) == 0  # One feature cannot come from both.
        own, other, inside, outside = (each[possible] for each in (own, other, inside, outside))
    a, b, products = np.bitwise_count(inside), np.bitwise_count(outside), math.prod(shape)
    counts = np.arange(len(shape) + 2.0)
    beta, bits = special.beta(counts[:, None], counts), 1 << np.arange(len(shape))[:, None]
    axis, split = np.nonzero((inside | outside) & bits)
    gains = (inside[split] >> axis) & 1
    weights = np.where(gains, beta[a, b + 1][split], -beta[a + 1, b][split])
    places = axis * products + own[split], split
    return own, other, sparse.csr_array((weights, places), (len(shape) * products, len(own)))
