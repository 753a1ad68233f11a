"""Slow, plain NumPy and SciPy versions of what the fused code computes."""

import itertools
import math

import numpy as np
from scipy import optimize
from scipy.interpolate import RegularGridInterpolator


def hypercube(grid, points):
    axes = [np.arange(size) for size in grid.shape]
    return RegularGridInterpolator(axes, grid, bounds_error=False, fill_value=None)(points)


def simplex(grid, points):
    outputs = []
    for point in points:
        vertex = np.clip(np.floor(point), 0, np.array(grid.shape) - 2).astype(int)
        offset = point - vertex
        total = grid[tuple(vertex)]
        for axis in np.argsort(-offset):
            before = grid[tuple(vertex)]
            vertex[axis] += 1
            total += offset[axis] * (grid[tuple(vertex)] - before)
        outputs.append(total)
    return np.array(outputs)


def lattice_rows(sizes, **rules):
    """`A` and `b` of `A @ w >= b` for a `Lattice`'s arguments, written out vertex by vertex."""
    count, rows, floors = math.prod(sizes), [], []

    def require(*terms, floor=0.0):
        """Adds `sum(factor * w[vertex]) >= floor`, unless a vertex is off the grid."""
        if all(0 <= i < size for _, v in terms for i, size in zip(v, sizes, strict=True)):
            row = np.zeros(count)
            for factor, vertex in terms:
                row[np.ravel_multi_index(vertex, sizes)] += factor
            rows.append(row)
            floors.append(floor)

    for v in np.ndindex(*sizes):

        def up(*axes, v=v):
            return [i + (axis in axes) for axis, i in enumerate(v)]

        def at(axis, i, v=v):
            return [*v[:axis], i, *v[axis + 1 :]]

        for a in np.flatnonzero(rules.get("monotonicities", [])):
            require((1, up(a)), (-1, v))
        for a, s in enumerate(rules.get("unimodalities", [])):
            if s:
                s = s if v[a] >= sizes[a] // 2 else -s
                require((s, up(a)), (-s, v))
        for a, b, s in rules.get("edgeworth_trusts", []):
            require((s, up(a, b)), (-s, up(a)), (-s, up(b)), (s, v))
        for a, b, s in rules.get("trapezoid_trusts", []):
            if v[a] in (0, sizes[a] - 1):
                s = s if v[a] else -s
                require((s, up(b)), (-s, v))
        for a, b in rules.get("monotonic_dominances", []):
            require((1, up(a)), (-0.5, v), (-0.5, up(a, b)))
            require((-1, up(b)), (0.5, v), (0.5, up(a, b)))
        for a, b in rules.get("range_dominances", []):
            require(
                (1, at(a, sizes[a] - 1)), (-1, at(a, 0)), (-1, at(b, sizes[b] - 1)), (1, at(b, 0))
            )
        for a, b in rules.get("joint_monotonicities", []):
            require((1, up(a, b)), (-0.5, up(a)), (-0.5, up(b)))
            require((-1, v), (0.5, up(a)), (0.5, up(b)))
        for axes, word in rules.get("joint_unimodalities", []):
            off = {a: v[a] - sizes[a] // 2 for a in axes if v[a] != sizes[a] // 2}
            s = (1 if word == "valley" else -1) / (sum(map(abs, off.values())) or 1)
            for signs in itertools.product((-1, 1), repeat=len(off)):
                steps = [(s * off[a] * o, at(a, v[a] + o)) for a, o in zip(off, signs, strict=True)]
                if steps:
                    require(*steps, (-sum(factor for factor, _ in steps), v))
        if "output_min" in rules:
            require((1, v), floor=rules["output_min"])
        if "output_max" in rules:
            require((-1, v), floor=-rules["output_max"])
    return np.reshape(rows, (-1, count)), np.array(floors)


def curve_rows(keypoints, monotonicity=0, convexity=0, clamp_min=False, clamp_max=False, **bounds):
    """The same for the outputs at a `PWLCalibration`'s keypoints."""
    eye, gaps = np.eye(len(keypoints)), np.diff(keypoints)[:, None]
    bends = np.diff(np.diff(eye, axis=0) / gaps, axis=0) / (1 / gaps[1:] + 1 / gaps[:-1])
    signs = convexity * np.ones(len(gaps))
    signs = np.where(signs[1:] == signs[:-1], signs[1:], 0)[:, None]
    blocks = [(monotonicity * np.diff(eye, axis=0), 0), (signs * bends, 0)]
    for sign, name, clamped in ((1, "output_min", clamp_min), (-1, "output_max", clamp_max)):
        if name in bounds:
            blocks.append((sign * eye, sign * bounds[name]))
        if clamped:
            blocks.append((-sign * eye[[0 if sign == monotonicity else -1]], -sign * bounds[name]))
    return np.concatenate([a for a, _ in blocks]), np.concatenate(
        [np.full(len(a), b) for a, b in blocks]
    )


def least_loss(features, labels, rows, floors):
    """The least mean squared error of `features @ w` with `rows @ w >= floors`, found exactly.

    A change of variables makes it a least-distance problem, whose dual SciPy's NNLS solves.
    """
    whiten = np.linalg.inv(np.linalg.qr(features, mode="r"))
    free = np.linalg.lstsq(features, labels)[0]
    dual = np.r_[(rows @ whiten).T, [floors - rows @ free - 1e-9]]
    target = np.eye(len(dual))[-1]
    residual = dual @ optimize.nnls(dual, target, maxiter=10**5)[0] - target
    best = free - whiten @ residual[:-1] / residual[-1]
    assert (rows @ best - floors).min() > -1e-6
    return np.mean((features @ best - labels) ** 2)
