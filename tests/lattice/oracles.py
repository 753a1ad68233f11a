"""Slow, plain NumPy and SciPy versions of what the fused code computes."""

import numpy as np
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
