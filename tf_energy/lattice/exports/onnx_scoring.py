"""A fitted model's scores as ONNX nodes.

The NumPy scorer's steps would be several times slower in ONNX Runtime, so these are its own. Rows
come last in every array. Many rows are scored in chunks and blocks that fit the processor's cache;
a single row takes all terms of a kind at once.
"""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from tf_energy.lattice.exports.onnx_graph import Graph, Value
from tf_energy.lattice.exports.pieces import Pieces, cut, is_looked_up
from tf_energy.lattice.spec.features import Feature
from tf_energy.lattice.spec.fitted import Curve, Factored, FittedModel, Term, ordered_logits
from tf_energy.lattice.spec.scorer import centred_polynomials, distinct_curves, suits_float32

T = TypeVar("T")

_CHUNK = 1024
# Of a block, in numbers for each row.
_BLOCK = 512
_GRID = 2048
# Infinity is moved here, and NaN below its negative, so that all arithmetic is finite.
_HUGE = 1e300


def scores(graph: Graph, fitted: FittedModel, columns: Sequence[Value], rows: Value) -> Value:
    """Returns the `(outputs, rows)` scores before the link.

    Args:
        graph: Where the nodes go.
        fitted: The model.
        columns: `(rows,)` for each feature: float64 numbers, or int64 pieces if it is looked up.
        rows: `(1,)` their length.
    """
    totals = _Terms(graph, fitted.features, fitted.terms, fitted.intercept)(columns, rows)
    if curves := fitted.output_curves:
        sums = [Feature(str(curve.feature), curve.keypoints) for curve in curves]
        last = _Terms(graph, sums, [Term(c.feature, (c,)) for c in curves], np.zeros(len(curves)))
        totals = last(graph.columns(graph("Reshape", totals, [-1]), len(curves), rows), rows)
    if np.isfinite(fitted.bounds).any():
        totals = graph("Clip", totals, *np.array(fitted.bounds, float))
    if fitted.offset is not None:
        totals = graph("Add", totals, columns[fitted.offset])
    if fitted.ordered:
        totals = graph("MatMul", ordered_logits(len(fitted.intercept)), totals)
    return totals


class _Terms:
    """Sums terms. Each value is first located: its piece, and how far along that piece it is."""

    def __init__(
        self, graph: Graph, features: Sequence[Feature], terms: Sequence[Term], start: np.ndarray
    ) -> None:
        self.graph, self.start = graph, np.array(start, float)[:, None]
        self.kinds: dict[tuple[str, int, object], list[Term]] = collections.defaultdict(list)
        for term in terms:
            self.kinds[_kind(term)].append(term)
        owned = collections.defaultdict(list)
        for curve in distinct_curves(terms):
            owned[curve.feature].append(curve)
        self.groups = [[f for f in owned if is_looked_up(features[f]) == b] for b in (False, True)]
        used = self.groups[0] + self.groups[1]
        self.rows = {c: (row, at) for row, f in enumerate(used) for at, c in enumerate(owned[f])}
        self.tables = [cut(features[column], owned[column]) for column in used]
        self.firsts = _firsts(len(table.starts) for table in self.tables)
        self.firsts[len(self.groups[0]) :] = 0

    def __call__(self, columns: Sequence[Value], rows: Value) -> Value:
        graph = self.graph
        if not self.tables:
            return graph("Expand", self.start, rows)
        matrices = []
        for chosen in filter(None, self.groups):
            shape = graph("Concat", [len(chosen)], rows, axis=0)
            joined = graph.join([columns[column] for column in chosen])
            matrices.append(graph("Reshape", joined, shape, allowzero=1))
        return graph.by_rows(
            rows, lambda: self._sums(*matrices), lambda: self._in_chunks(matrices, rows)
        )

    def _locate(self, matrices: Sequence[Value]) -> list[Value]:
        """The `(features, rows)` pieces, and the fractions of the way through them."""
        graph, (searched, looked_up), located = self.graph, self.groups, []
        if searched:
            located.append(_search(graph, matrices[0], self.tables[: len(searched)]))
        if looked_up:  # Nothing rises within a category, so any finite fraction will do.
            located.append((graph.cast(matrices[-1], np.int32), graph.cast(matrices[-1], float)))
        return [graph.join(each) for each in zip(*located, strict=True)]

    def _in_chunks(self, matrices: Sequence[Value], rows: Value) -> Value:
        graph = self.graph

        def chunk(number: Value) -> Value:
            start = graph("Mul", number, [_CHUNK])
            end = graph("Add", start, _CHUNK)
            sums = self._sums(*(graph("Slice", each, start, end, [1]) for each in matrices))
            lacking = graph("Sub", end, graph("Min", end, rows))
            return graph("Pad", sums, graph("Concat", [0, 0, 0], lacking, axis=0))

        chunks = graph.stack(chunk, graph("Div", graph("Add", rows, _CHUNK - 1), _CHUNK))
        sums = graph("Reshape", graph("Transpose", chunks, perm=[1, 0, 2]), [len(self.start), -1])
        return graph("Slice", sums, [0], rows, [1])

    def _sums(self, *matrices: Value) -> Value:
        """The `(units, rows)` sums for one row or one chunk."""
        graph, located = self.graph, self._locate(matrices)
        parts = [*self._cube_sums(*located), *self._other_sums(*located)]
        return graph("Add", functools.reduce(functools.partial(graph, "Add"), parts), self.start)

    def _other_sums(self, pieces: Value, fractions: Value) -> Iterator[Value]:
        graph = self.graph
        for (kind, rank, _), terms in self.kinds.items():
            for block in self._blocks(terms, _width(kind, terms[0])) if kind != "cube" else ():
                curves = [term.curves[axis] for axis in range(rank) for term in block]
                values = self._calibrate(curves, pieces, fractions)
                if kind != "curve":
                    points = graph("Reshape", values, [rank, len(block), -1])
                    values = _LATTICES[kind](graph, points, block)
                yield graph("MatMul", self._units(block), values)

    def _cube_sums(self, pieces: Value, fractions: Value) -> Iterator[Value]:
        """Size-2 lattices share their curves, so each of those is evaluated once."""
        graph = self.graph
        by_rank = [terms for (kind, *_), terms in self.kinds.items() if kind == "cube"]
        if not (cubes := list(itertools.chain(*by_rank))):
            return
        dtype, curves = np.float32 if suits_float32(cubes) else float, distinct_curves(cubes)
        along = graph.cast(fractions, dtype)
        centred = [self._calibrate(c, pieces, along, dtype, -0.5) for c in self._blocks(curves, 4)]
        ones = graph("Expand", np.ones((1, 1), dtype), graph("Shape", pieces, start=1))
        coordinates = graph.join([ones, *centred])
        rows = {curve: row for row, curve in enumerate(curves, 1)}
        evaluate = _cubes_by_horner if graph.has_one_row else _cubes_by_products
        for terms in by_rank:
            for block in self._blocks(terms, _width("cube", terms[0])):
                axes = np.array([[rows[curve] for curve in term.curves] for term in block]).T
                arrays = centred_polynomials(block).astype(dtype), self._units(block).astype(dtype)
                yield graph.cast(evaluate(graph, coordinates, axes, *arrays), float)

    def _calibrate(
        self,
        curves: Sequence[Curve],
        pieces: Value,
        fractions: Value,
        dtype: type = float,
        shift: float = 0,
    ) -> Value:
        """The `(curves, rows)` outputs plus `shift`, in the dtype of `fractions`."""
        graph = self.graph
        owners, places = np.array([self.rows[curve] for curve in curves]).T
        chosen = [(self.tables[row], at) for row, at in zip(owners, places, strict=True)]
        bases = np.concatenate([table.bases[at] for table, at in chosen]) + shift
        rises = np.concatenate([table.rises[at] for table, at in chosen])
        firsts = _firsts(len(table.starts) for table, _ in chosen) - self.firsts[owners]
        index = graph("Add", graph("Gather", pieces, owners), firsts)
        base, rise = (graph.take(each.astype(dtype), index) for each in (bases, rises))
        return graph("Add", base, graph("Mul", rise, graph("Gather", fractions, owners)))

    def _units(self, terms: Sequence[Term]) -> np.ndarray:
        """The `(units, terms)` matrix that adds each term to its output."""
        return np.eye(len(self.start))[:, [term.unit for term in terms]]

    def _blocks(self, items: Sequence[T], width: int) -> list[Sequence[T]]:
        size = len(items) if self.graph.has_one_row else max(1, _BLOCK // width)
        return [items[at : at + size] for at in range(0, len(items), size)]


def _kind(term: Term) -> tuple[str, int, object]:
    """Terms of one kind can share nodes."""
    rank = len(term.curves)
    if term.values is None:
        return "curve", 1, None
    if isinstance(term.values, Factored):
        return "factored", rank, term.values.factors.shape
    if term.simplex:
        return "simplex", rank, None
    return "cube" if rank > 1 and term.values.shape == (2,) * rank else "cells", rank, None


def _width(kind: str, term: Term) -> int:
    """About how many float32 numbers a term needs for each row."""
    rank = len(term.curves)
    if isinstance(term.values, Factored):
        return 4 * rank * len(term.values.factors)
    return {"cube": 2 ** math.ceil(rank / 2), "cells": 4 * 2**rank}.get(kind, 8 * rank)


def _firsts(lengths: Iterable[int]) -> np.ndarray:
    """The `(tables, 1)` positions at which tables of these lengths start, once joined."""
    return np.cumsum([0, *lengths], dtype=np.int32)[:-1, None]


def _search(graph: Graph, x: Value, tables: Sequence[Pieces]) -> tuple[Value, Value]:
    """Locates `(features, rows)` numbers. Pieces are numbered through all tables."""
    x = graph("Where", graph("IsNaN", x), -2 * _HUGE, graph("Clip", x, -_HUGE, _HUGE))
    edges = [np.maximum(table.edges, -_HUGE) for table in tables]
    firsts = _firsts(len(table.starts) for table in tables)
    if graph.has_one_row:
        padded = np.array(list(itertools.zip_longest(*edges, fillvalue=np.inf))).T
        reached = graph("GreaterOrEqual", graph("Unsqueeze", x, [2]), padded[:, None])
        at = graph(
            "Add", graph("ReduceSum", graph.cast(reached, np.int32), [2], keepdims=0), firsts
        )
    else:
        at = _search_from_grid(graph, x, edges, firsts)
    start = graph.take(np.concatenate([table.starts for table in tables]), at)
    scale = graph.take(np.concatenate([table.scales for table in tables]), at)
    return at, graph("Mul", graph("Sub", x, start), scale)


def _search_from_grid(graph: Graph, x: Value, edges: list[np.ndarray], firsts: np.ndarray) -> Value:
    """An even grid leaves a few edges to choose from, and a binary search settles the rest."""
    lows, highs = np.array([each[[1, -1]] for each in edges]).T[..., None]
    scales = (_GRID - 2) / np.maximum(highs - lows, 1e-6)
    lows = lows - 1.5 / scales
    cells = graph("Clip", graph("Mul", graph("Sub", x, lows), scales), 0.0, _GRID - 1.0)
    cells = graph("Add", graph.cast(cells, np.int32), _firsts([_GRID] * len(edges)))
    with np.errstate(over="ignore"):
        places = [(e - low) * scale for e, low, scale in zip(edges, lows, scales, strict=True)]
    counts = np.array([np.bincount(p.clip(0, _GRID - 1).astype(int), None, _GRID) for p in places])
    at = graph.take((firsts + counts.cumsum(axis=1) - counts).astype(np.int32), cells)
    for step in 2 ** np.arange(int(counts.max()).bit_length(), dtype=np.int32)[::-1]:
        ahead = [np.r_[each, np.full(step, np.inf)][step - 1 :] for each in edges]
        above = graph("GreaterOrEqual", x, graph.take(np.concatenate(ahead), at))
        above = graph.cast(above, np.int32)
        at = graph("Add", at, graph("Mul", above, step) if step > 1 else above)
    return at


def _cubes_by_horner(
    graph: Graph, coordinates: Value, axes: np.ndarray, polynomials: np.ndarray, units: np.ndarray
) -> Value:
    """Has few nodes, each over all lattices: the fastest way for one row."""
    values = ""
    for rows in axes:
        low, high = graph.split(values, 2) if values else np.split(polynomials.T[..., None], 2)
        values = graph("Add", graph("Mul", high, graph("Gather", coordinates, rows)), low)
    return graph("MatMul", units, graph("Squeeze", values, [0]))


def _cubes_by_products(
    graph: Graph, coordinates: Value, axes: np.ndarray, polynomials: np.ndarray, units: np.ndarray
) -> Value:
    """Leaves most of the work to a matrix product between the monomials of two halves of axes."""
    count, half = len(polynomials), len(axes) // 2

    def monomials(chosen: np.ndarray) -> Value:
        product = ""
        for axis, rows in enumerate(chosen[::-1]):
            one_and_x = np.stack([0 * rows, rows], axis=1)[..., None]
            factor = graph("Gather", coordinates, one_and_x if axis else one_and_x.swapaxes(1, 2))
            product = graph("Mul", factor, product) if product else factor
            if axis:
                product = graph("Reshape", product, [count, 1, 2 ** (axis + 1), -1])
        return graph("Squeeze", product, [1])

    values = graph("MatMul", polynomials.reshape(count, 2**half, -1), monomials(axes[half:]))
    values = graph("Reshape", graph("Mul", values, monomials(axes[:half])), [count * 2**half, -1])
    return graph("MatMul", np.repeat(units, 2**half, axis=1), values)


def _cells(graph: Graph, points: Value, terms: Sequence[Term]) -> tuple[Value, Value]:
    """The cell of `(rank, terms, rows)` points along each axis, and their offsets within it."""
    last = (
        np.array([term.values.shape for term in terms if term.values is not None]).T[..., None] - 2
    )
    cells = graph("Min", graph.cast(points, np.int32), np.maximum(last, 0).astype(np.int32))
    return cells, graph("Sub", points, graph.cast(cells, float))


def _corners(
    graph: Graph, cells: Value, terms: Sequence[Term]
) -> tuple[np.ndarray, np.ndarray, Value]:
    """All vertex values, the `(rank, terms, 1)` strides, and the lowest corner of each cell."""
    grids = [np.asarray(term.values, float) for term in terms]
    sizes = np.array([grid.shape for grid in grids]).T[..., None]
    strides = (np.cumprod(sizes[::-1], axis=0)[::-1] // sizes * (sizes > 1)).astype(np.int32)
    steps = graph.split(graph("Mul", cells, strides), len(sizes))
    corner = functools.reduce(functools.partial(graph, "Add"), steps)
    corner = graph("Add", corner, _firsts(grid.size for grid in grids))
    return np.concatenate([grid.ravel() for grid in grids]), strides, corner


def _multilinear(graph: Graph, points: Value, terms: Sequence[Term]) -> Value:
    cells, offsets = _cells(graph, points, terms)
    table, strides, corner = _corners(graph, cells, terms)
    bits = np.indices([2] * len(strides), np.int32).reshape(len(strides), -1)
    values = graph.take(table, graph("Add", corner, np.tensordot(bits.T, strides, 1)))
    for offset in graph.split(offsets, len(strides)):
        low, high = graph.split(values, 2)
        values = graph("Add", low, graph("Mul", graph("Sub", high, low), offset))
    return graph("Squeeze", values, [0])


def _simplex(graph: Graph, points: Value, terms: Sequence[Term]) -> Value:
    """Steps from the lowest corner along the axes in order of falling offset."""
    cells, offsets = _cells(graph, points, terms)
    table, strides, corner = _corners(graph, cells, terms)
    total = graph.take(table, corner)
    for axis, offset in enumerate(graph.split(offsets, len(strides))):
        # Among equal offsets, the earlier axis goes first.
        earlier = (np.arange(len(strides)) < axis)[:, None, None]
        tied = graph("And", graph("Equal", offsets, offset), earlier)
        ahead = graph.cast(graph("Or", graph("Greater", offsets, offset), tied), np.int32)
        steps = graph.split(graph("Mul", ahead, strides), len(strides))
        at = functools.reduce(functools.partial(graph, "Add"), steps, corner)
        low, high = (graph.take(table, i) for i in (at, graph("Add", at, strides[axis])))
        total = graph("Add", total, graph("Mul", graph("Sub", high, low), offset))
    return graph("Squeeze", total, [0])


def _factored(graph: Graph, points: Value, terms: Sequence[Term]) -> Value:
    cells, offsets = _cells(graph, points, terms)
    each = [term.values.factors for term in terms if isinstance(term.values, Factored)]
    factors = np.array(each, float).transpose(2, 1, 0, 3)  # (rank, products, terms, size)
    firsts = np.arange(factors.size, dtype=np.int32).reshape(factors.shape)[..., :1]
    index = graph("Add", graph("Unsqueeze", cells, [1]), firsts)
    low, rise = (graph.take(t, index) for t in (factors, np.diff(factors, append=0)))
    values = graph("Add", low, graph("Mul", rise, graph("Unsqueeze", offsets, [1])))
    product = functools.reduce(functools.partial(graph, "Mul"), graph.split(values, len(factors)))
    return graph("ReduceSum", product, [0, 1], keepdims=0)


_LATTICES = {"cells": _multilinear, "simplex": _simplex, "factored": _factored}
