"""Evaluating many terms at once, on NumPy arrays or on a graph's tensors.

Terms of one kind are packed into blocks that fit the processor's cache. The rows come last in
every array, so that each loop runs over contiguous memory.
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tf_energy.lattice.spec.features import Feature
from tf_energy.lattice.spec.terms import Curve, Factored, Term

# A graph passes tensors instead, whose operators work alike with NumPy constants on their right.
Array: TypeAlias = np.ndarray

_NUMBERS_PER_BLOCK = 2**16
# Counting this many keypoints below a value takes as long as three steps of a binary search.
_MAX_COUNTED = 48
# With more vertices than this in all, the size-2 lattices are evaluated in float32.
_MAX_PRECISE_VERTICES = 1024


class Namespace:
    """The array functions that scoring needs, in NumPy. A graph overrides them."""

    index: type = np.intp
    floor: ClassVar[Callable[..., Array]] = staticmethod(np.floor)
    matmul: ClassVar[Callable[..., Array]] = staticmethod(np.matmul)
    concatenate: ClassVar[Callable[..., Array]] = staticmethod(np.concatenate)

    def constant(self, values: np.ndarray) -> Array:
        """Returns an operand that differs among models of one shape."""
        return values

    def cast(self, values: Array, dtype: DTypeLike) -> Array:
        """Returns `values` in that dtype."""
        return values.astype(dtype, copy=False)

    def where(self, condition: Array, chosen: Array, other: Array) -> Array:
        """Returns `chosen` where the condition holds, and elsewhere `other`."""
        return np.where(condition, chosen, other)

    def clip(self, values: Array, low: ArrayLike, high: ArrayLike) -> Array:
        """Returns `values` within the limits."""
        return values.clip(low, high)

    def take(self, values: Array, index: Array) -> Array:
        """Returns the entries along the first axis."""
        return values.take(index, 0)

    def sum(self, values: Array) -> Array:
        """Returns the sum over the first axis."""
        return np.add.reduce(values)

    def count(self, flags: Array) -> Array:
        """Returns how many of up to 255 flags along the first axis are set, as an index."""
        return np.add.reduce(flags.view(np.uint8), dtype=np.uint8).astype(np.intp)

    def monomials(self, values: Array, index: np.ndarray) -> Array:
        """Returns the `(terms, 2 ** factors, rows)` products of all subsets of some factors.

        Args:
            values: `(count, rows)`.
            index: `(factors, terms)` positions among them. The first factor is the lowest bit.
        """
        products = np.empty((2 ** len(index), index.shape[1], values.shape[1]), values.dtype)
        products[0] = 1
        for level, positions in enumerate(index):
            at = 2**level
            values.take(positions, 0, products[at], "clip")  # Checking them would need a copy.
            np.multiply(products[1:at], products[at], products[at + 1 : 2 * at])
        return products.swapaxes(0, 1)


NUMPY = Namespace()


class Gaps:
    """Moves gaps and special values to places of their own, right of each feature's keypoints.

    A curve then needs no case for them: its `missing` outputs are further points on it. Other
    values end up within half a `span` of the keypoints.

    Args:
        features: The rows of the input.
        dtype: That of the input.
        curves: Any whose keypoints reach further than their feature's.

    Attributes:
        span: `(features, 1)`: the distance between two places.
        places: `(1 + special values, features, 1)`: the place of a gap, and further left, of each
            special value.
    """

    def __init__(
        self, features: Sequence[Feature], dtype: str, curves: Sequence[Curve] = ()
    ) -> None:
        def each(values: ArrayLike) -> np.ndarray:
            return np.array(values, dtype)[..., None]

        first, last = ([float(f.keypoints[end]) for f in features] for end in (0, -1))
        for curve in curves:
            first[curve.feature] = min(first[curve.feature], curve.keypoints[0])
            last[curve.feature] = max(last[curve.feature], curve.keypoints[-1])
        self.span = each([max(b - a, -a, b) or 1 for a, b in zip(first, last, strict=True)])
        self._limits = each(first) - self.span / 2, each(last) + self.span / 2
        count = max(len(feature.special_values) for feature in features)
        self.places = each(last) + each(np.arange(2 + count, 1, -1))[..., None] * self.span
        self._categorical = np.array([[feature.categorical] for feature in features])
        buckets = np.nextafter(each([len(feature.keypoints) for feature in features]), 0)
        self._lowest = np.where(self._categorical, 0, -np.inf).astype(dtype)
        self._highest = np.where(self._categorical, buckets, np.inf)
        fallback = each([feature.fallback_bucket for feature in features])
        self._gap = np.where(np.isnan(fallback), self.places[0], fallback)

        def spellings(codes: list[float]) -> list[np.ndarray]:
            # The column may have been rounded to float32 on its way here.
            exact, rounded = each(codes), each(np.array(codes, np.float32))
            both = [exact] if np.array_equal(exact, rounded, equal_nan=True) else [exact, rounded]
            return [] if np.isnan(codes).all() else both

        defaults = [None if f.vocabulary else f.default_value for f in features]
        self._defaults = spellings([np.nan if code is None else float(code) for code in defaults])
        specials = itertools.zip_longest(*(f.special_values for f in features), fillvalue=np.nan)
        self._specials = [
            (spelling, place)
            for codes, place in zip(specials, self.places[1:], strict=True)
            for spelling in spellings(list(codes))
        ]
        self._has_categories = bool(self._categorical.any())

    def __call__(self, x: Array, xp: Namespace) -> Array:
        """Maps `(features, rows)` encoded values to finite ones."""
        placed = xp.clip(x, *map(xp.constant, self._limits))
        known = x >= xp.constant(self._lowest)  # False for NaN.
        if self._has_categories:
            known &= x <= xp.constant(self._highest)
            placed = xp.where(self._categorical, xp.floor(placed), placed)
        for default in self._defaults:
            known &= x != xp.constant(default)
        for code, place in self._specials:
            placed = xp.where(x == xp.constant(code), xp.constant(place), placed)
        return xp.where(known, placed, xp.constant(self._gap))


class PackedTerms:
    """Some terms, in blocks that are each evaluated at once.

    Args:
        features: The rows of the input.
        terms: What to evaluate.
        rows: The usual length of the input, which decides the size of a block.
        dtype: That of the input and the output.
    """

    def __init__(
        self, features: Sequence[Feature], terms: Sequence[Term], rows: int, dtype: str = "float64"
    ) -> None:
        self.dtype, size = dtype, max(1, _NUMBERS_PER_BLOCK // rows)
        self._gaps = Gaps(features, dtype, distinct_curves(terms))
        kinds = collections.defaultdict(list)
        for position, term in sorted(enumerate(terms), key=lambda pair: pair[1].unit):
            kinds[_kind(term)].append(position)
        cubes = [terms[at] for kind, each in kinds.items() if kind[0] == "cube" for at in each]
        self._coordinates = _Coordinates(cubes, self._gaps, size) if cubes else None
        # Each block has its function, its terms' positions, and the slice of them for each unit.
        self._blocks: list[tuple[Callable[..., Array], bool, list[int], dict[int, slice]]] = []
        for (kind, *_), positions in kinds.items():
            for start in range(0, len(positions), size):
                chosen = positions[start : start + size]
                block = [terms[position] for position in chosen]
                units = [term.unit for term in block]
                runs = {u: slice(units.index(u), units.index(u) + units.count(u)) for u in {*units}}
                self._blocks.append((self._pack(kind, block), kind == "cube", chosen, runs))

    def sums(self, x: Array, start: np.ndarray, xp: Namespace = NUMPY) -> Array:
        """Maps `(features, rows)` to `(units, rows)`: `start` plus the terms of each unit."""
        x = self._gaps(x, xp)
        # Not zeros made from `x`: a graph optimizer may add to `x` first, and lose digits.
        ones = xp.cast(x[0] == x[0], self.dtype)
        totals = [ones * float(value) for value in start]
        for values, _, runs in self._evaluate(x, xp):
            for unit, run in runs.items():
                totals[unit] += xp.cast(xp.sum(values[run]), self.dtype)
        return xp.concatenate([total[None] for total in totals], 0)

    def each(self, x: np.ndarray) -> np.ndarray:
        """Maps `(features, rows)` to `(terms, rows)`."""
        outputs = np.empty((sum(len(block[2]) for block in self._blocks), x.shape[1]), self.dtype)
        for values, positions, _ in self._evaluate(self._gaps(x, NUMPY), NUMPY):
            outputs[positions] = values
        return outputs

    def _evaluate(
        self, x: Array, xp: Namespace
    ) -> Iterator[tuple[Array, list[int], dict[int, slice]]]:
        coordinates = self._coordinates and self._coordinates(x, xp)
        for function, is_cube, positions, runs in self._blocks:
            yield function(coordinates if is_cube else x, xp), positions, runs

    def _pack(self, kind: str, terms: Sequence[Term]) -> Callable[..., Array]:
        if kind == "curve":
            return _Curves([term.curves[0] for term in terms], self._gaps)
        if kind == "cube" and self._coordinates:
            return _Cubes(terms, self._coordinates)
        return (_Products if kind == "factored" else _Cells)(terms, self._gaps)


def distinct_curves(terms: Sequence[Term]) -> list[Curve]:
    """Returns the curves of some terms, each once, in order of first use."""
    return list(dict.fromkeys(curve for term in terms for curve in term.curves))


def centred_polynomials(cubes: Sequence[Term]) -> np.ndarray:
    """Returns size-2 lattices as `(terms, 2 ** rank)` coefficients around their centres."""
    values = np.array([term.values for term in cubes], float)
    for axis in range(1, values.ndim):
        low, high = np.split(values, 2, axis)
        values = np.concatenate([(low + high) / 2, high - low], axis)
    return values.reshape(len(cubes), -1)


def suits_float32(cubes: Sequence[Term]) -> bool:
    """Whether there are so many size-2 lattices that speed matters more than the last digits."""
    return sum(2 ** len(term.curves) for term in cubes) > _MAX_PRECISE_VERTICES


def _kind(term: Term) -> tuple[str, *tuple[object, ...]]:
    """Terms of one kind can share a block. Long curves stay apart, so that padding is little."""
    length = (max(len(curve.keypoints) for curve in term.curves) // _MAX_COUNTED).bit_length()
    if term.values is None:
        return "curve", length
    if isinstance(term.values, Factored):
        return "factored", length, term.values.factors.shape
    if len(term.curves) > 2 and term.values.size == 2 ** len(term.curves) and not term.simplex:
        return "cube", len(term.curves)
    return "cells", length, len(term.curves), term.simplex


def rounded_up(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """An input of that dtype reaches the result exactly if it reaches the value."""
    near = values.astype(dtype)
    return np.where(near < values, np.nextafter(near, np.inf), near)


class _Curves:
    """Curves of any kind, as tables with an entry for each segment."""

    def __init__(self, curves: Sequence[Curve], gaps: Gaps) -> None:
        places, dtype = len(gaps.places), gaps.span.dtype
        longest = 1 + max(len(curve.keypoints) for curve in curves) + places
        self._stride = 1 << (longest // _MAX_COUNTED).bit_length()
        width = math.ceil(longest / self._stride) * self._stride
        starts = np.full((len(curves), width), np.inf, dtype)
        bases, slopes = np.zeros((2, len(curves), width), dtype)
        for row, curve in enumerate(curves):
            # A flat segment comes first, and one for each place last.
            points, outputs, end = curve.keypoints, curve.outputs, 1 + len(curve.keypoints)
            starts[row, 1:end] = rounded_up(points, dtype)
            starts[row, 0], runs = starts[row, 1], points[1:] - points[:-1]
            starts[row, end : end + places] = gaps.places[::-1, curve.feature, 0]
            bases[row, 0] = outputs[0]
            bases[row, 1:end] = np.interp(starts[row, 1:end], points, outputs)
            bases[row, end + places - len(curve.missing) : end + places] = curve.missing[::-1]
            slopes[row, 1 : end - 1] = (outputs[1:] - outputs[:-1]) / np.where(runs, runs, 1)
        self._features = np.array([curve.feature for curve in curves])
        self._counted = starts.T[self._stride :: self._stride, :, None].copy()
        self._rows = width * np.arange(len(curves))[:, None]
        self._starts, self._bases, self._slopes = starts.ravel(), bases.ravel(), slopes.ravel()

    def __call__(self, x: Array, xp: Namespace) -> Array:
        x, step = xp.take(x, self._features), self._stride
        at = xp.count(x >= self._counted)
        if step > 1:
            at *= step
        at += self._rows
        while step := step // 2:
            at += xp.cast(x >= xp.take(self._starts, at + step), xp.index) * step
        x -= xp.take(self._starts, at)
        x *= xp.take(self._slopes, at)
        x += xp.take(self._bases, at)
        return x


class _Ramps:
    """Curves of two keypoints, which need no search. Their outputs are moved by -1/2."""

    def __init__(self, curves: Sequence[Curve], gaps: Gaps, dtype: np.dtype) -> None:
        self._features = np.array([curve.feature for curve in curves])
        first, last = np.array([curve.keypoints for curve in curves], float).T[..., None]
        ends = np.array([curve.outputs for curve in curves]).T[..., None] - 0.5
        slopes = (ends[1] - ends[0]) / (last - first)
        self._starts, self._slopes = (each.astype(gaps.span.dtype) for each in (first, slopes))
        self._bases = (ends[0] + slopes * (self._starts - first)).astype(dtype)
        self._limits = np.sort(ends, axis=0).astype(dtype)
        jumps = np.zeros((len(gaps.places), len(curves), 1), dtype)
        for row, curve in enumerate(curves):
            jumps[: len(curve.missing), row, 0] = curve.missing - curve.outputs[1]
        self._jumps = [(place, jump) for place, jump in enumerate(jumps) if jump.any()]

    def __call__(self, x: Array, at_place: Array, xp: Namespace) -> Array:
        x = xp.take(x, self._features)
        x -= self._starts
        x *= self._slopes
        x = xp.cast(x, self._bases.dtype)
        x += self._bases
        x = xp.clip(x, *self._limits)
        for place, jump in self._jumps:
            x += xp.take(at_place[place], self._features) * jump
        return x


class _Coordinates:
    """The curves of all size-2 lattices, each evaluated once, and moved into `[-1/2, 1/2]`."""

    def __init__(self, terms: Sequence[Term], gaps: Gaps, size: int) -> None:
        many = suits_float32(terms)
        self.dtype, self._places = np.dtype("float32") if many else gaps.span.dtype, gaps.places
        curves = sorted(distinct_curves(terms), key=lambda curve: len(curve.keypoints))
        ramps = [curve for curve in curves if len(curve.keypoints) == 2]
        others = [curve for curve in curves if len(curve.keypoints) != 2]
        self.rows = {curve: row for row, curve in enumerate(ramps + others)}
        self._ramps = [
            _Ramps(ramps[at : at + size], gaps, self.dtype) for at in range(0, len(ramps), size)
        ]
        self._others = []
        for _, alike in itertools.groupby(others, lambda curve: _kind(Term(0, (curve,)))):
            each = list(alike)
            self._others += [
                _Curves(each[at : at + size], gaps) for at in range(0, len(each), size)
            ]

    def __call__(self, x: Array, xp: Namespace) -> Array:
        at_place = xp.cast(x == self._places, self.dtype)
        blocks = [ramps(x, at_place, xp) for ramps in self._ramps]
        blocks += [xp.cast(curves(x, xp), self.dtype) - 0.5 for curves in self._others]
        return xp.concatenate(blocks, 0)


class _Cubes:
    """Size-2 lattices of one rank, as polynomials around their centres, where rounding is least.

    A matrix product sums over the trailing half of the axes, and Horner's rule over the others.
    """

    def __init__(self, terms: Sequence[Term], coordinates: _Coordinates) -> None:
        rows = np.array([[coordinates.rows[c] for c in term.curves] for term in terms]).T
        half = len(rows) // 2
        self._leading, self._trailing = rows[:half, :, None].copy(), rows[half:][::-1].copy()
        values = centred_polynomials(terms)
        self._matrix = values.reshape(len(terms), 2**half, -1).astype(coordinates.dtype)

    def __call__(self, coordinates: Array, xp: Namespace) -> Array:
        values = xp.matmul(self._matrix, xp.monomials(coordinates, self._trailing))
        for axis, rows in enumerate(self._leading, 1):
            count = 2 ** (len(self._leading) - axis)
            partial = values[:, count:]
            partial *= xp.take(coordinates, rows)
            partial += values[:, :count]
            values = partial
        return values[:, 0]


class _Cells:
    """Lattices of one rank and any sizes. Only corners of each point's cell are read."""

    def __init__(self, terms: Sequence[Term], gaps: Gaps) -> None:
        axes = list(zip(*(term.curves for term in terms), strict=True))
        self._axes, self._simplex = [_Curves(axis, gaps) for axis in axes], terms[0].simplex
        grids = [np.asarray(term.values) for term in terms]
        sizes = np.array([grid.shape for grid in grids]).T[..., None]
        self._last_cells = np.maximum(sizes - 2, 0).astype(gaps.span.dtype)
        self._strides = np.cumprod(sizes[::-1], axis=0)[::-1] // sizes * (sizes > 1)
        self._values = np.concatenate([grid.ravel() for grid in grids]).astype(gaps.span.dtype)
        self._first = np.cumsum([0] + [grid.size for grid in grids[:-1]])[:, None]

    def __call__(self, x: Array, xp: Namespace) -> Array:
        corner, offsets = self._first, []
        for curves, last, stride in zip(self._axes, self._last_cells, self._strides, strict=True):
            point = curves(x, xp)
            cell = xp.floor(xp.clip(point, 0, last))
            corner = xp.cast(cell, xp.index) * stride + corner
            offsets.append(point - cell)
        return (self._walk if self._simplex else self._blend)(corner, offsets, xp)

    def _blend(self, corner: Array, offsets: list[Array], xp: Namespace) -> Array:
        if not offsets:
            return xp.take(self._values, corner)
        low = self._blend(corner, offsets[1:], xp)
        rise = self._blend(corner + self._strides[-len(offsets)], offsets[1:], xp)
        rise -= low
        rise *= offsets[0]
        low += rise
        return low

    def _walk(self, corner: Array, offsets: list[Array], xp: Namespace) -> Array:
        """Steps from the lowest corner along the axes in order of falling offset."""
        total = xp.take(self._values, corner)
        for axis, offset in enumerate(offsets):
            at = corner
            for other, rival in enumerate(offsets):
                if other != axis:
                    earlier = rival >= offset if other < axis else rival > offset
                    at = at + xp.cast(earlier, xp.index) * self._strides[other]
            rise = xp.take(self._values, at + self._strides[axis]) - xp.take(self._values, at)
            total += offset * rise
        return total


class _Products:
    """Kronecker-factored lattices of one shape."""

    def __init__(self, terms: Sequence[Term], gaps: Gaps) -> None:
        axes = list(zip(*(term.curves for term in terms), strict=True))
        self._axes = [_Curves(axis, gaps) for axis in axes]
        factors = [term.values.factors for term in terms if isinstance(term.values, Factored)]
        self._factors = np.transpose(factors, (2, 3, 1, 0))[..., None].astype(gaps.span.dtype)

    def __call__(self, x: Array, xp: Namespace) -> Array:
        product = np.ones((), self._factors.dtype)
        for curves, factors in zip(self._axes, self._factors, strict=True):
            point, factor = curves(x, xp), factors[0]
            for vertex, rise in enumerate(np.diff(factors, axis=0)):
                factor = xp.clip(point - vertex, 0, 1) * rise + factor
            product = factor * product
        return xp.sum(product)
