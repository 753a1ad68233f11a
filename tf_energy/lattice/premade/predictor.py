"""Compiled prediction for any number of rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tf_energy._progress import progress_bar

# A chunk's intermediate values should about fit the processor's cache.
_NUMBERS_PER_CHUNK = 2**22
_MAX_CHUNK = 4096


class Predictor:
    """Pads and cuts the rows into three fixed sizes, because XLA compiles once for each shape.

    Args:
        function: Maps a `(batch, features)` matrix to `(batch, units)`.
        row_cost: Roughly how many numbers it holds at once for each row.
    """

    def __init__(self, function: Callable[[tf.Tensor], tf.Tensor], row_cost: int) -> None:
        # Tables and the core both hold a feature's values side by side, so they travel that way.
        self._function = tf.function(
            lambda columns: function(tf.transpose(columns)), jit_compile=True, autograph=False
        )
        self._concrete: Any = None
        fitting = 1 << max(1, _NUMBERS_PER_CHUNK // row_cost).bit_length() - 1
        self._chunk = min(fitting, _MAX_CHUNK)

    def __call__(self, matrix: np.ndarray, progress: bool) -> np.ndarray:
        """Returns the outputs for all rows, with a progress bar if asked and the job is long."""
        rows, columns = matrix.shape
        if self._concrete is None:
            spec = tf.TensorSpec([columns, None], matrix.dtype)
            self._concrete = self._function.get_concrete_function(spec)
        size = min(self._chunk, 1 if rows == 1 else 128 if rows <= 256 else _MAX_CHUNK)

        def run(start: int) -> np.ndarray:
            chunk = matrix[start : start + size].T
            if missing := size - chunk.shape[1]:
                chunk = np.pad(chunk, [(0, 0), (0, missing)])
            return self._concrete(tf.constant(chunk)).numpy()

        if rows <= size:
            return run(0)[:rows]
        outputs = []
        with progress_bar("predict", rows, progress, "row") as bar:
            for start in range(0, rows, size):
                outputs.append(run(start))
                bar.update(min(size, rows - start))
        return np.concatenate(outputs)[:rows]
