"""Compiled prediction for any number of rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

# A chunk's intermediate values should about fit the processor's cache.
_NUMBERS_PER_CHUNK = 2**21
_MAX_CHUNK = 4096
_CHUNKS_WORTH_A_BAR = 256


class Predictor:
    """Pads and cuts the rows into three fixed sizes, because XLA compiles once for each shape.

    Args:
        function: Maps a `(batch, features)` matrix to `(batch, units)`.
        row_cost: Roughly how many numbers it holds at once for each row.
    """

    def __init__(self, function: Callable[[tf.Tensor], tf.Tensor], row_cost: int) -> None:
        self._function = tf.function(function, jit_compile=True, autograph=False)
        self._concrete: Any = None
        fitting = 1 << max(1, _NUMBERS_PER_CHUNK // row_cost).bit_length() - 1
        self._chunk = min(fitting, _MAX_CHUNK)

    def __call__(self, matrix: np.ndarray, progress: bool) -> np.ndarray:
        """Returns the outputs for all rows, with a progress bar if asked and the job is long."""
        rows, columns = matrix.shape
        if self._concrete is None:
            spec = tf.TensorSpec([None, columns], matrix.dtype)
            self._concrete = self._function.get_concrete_function(spec)
        size = min(self._chunk, 1 if rows == 1 else 128 if rows <= 256 else _MAX_CHUNK)
        starts = range(0, max(rows, 1), size)
        shown = progress and len(starts) >= _CHUNKS_WORTH_A_BAR
        bar = keras.utils.Progbar(len(starts)) if shown else None
        outputs = []
        for start in starts:
            chunk = matrix[start : start + size]
            if len(chunk) < size:
                chunk = np.pad(chunk, [(0, size - len(chunk)), (0, 0)])
            outputs.append(self._concrete(tf.constant(chunk)).numpy())
            if bar:
                bar.add(1)
        return np.concatenate(outputs)[:rows]
