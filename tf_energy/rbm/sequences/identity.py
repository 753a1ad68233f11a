"""Comparing every sequence with every other, in blocks and 64 sites to a machine word."""

from __future__ import annotations

import functools
import itertools
import math

import numpy as np
import tensorflow as tf

from tf_energy._progress import progress_bar
from tf_energy._runtime.steps import repeat
from tf_energy.rbm.views import run

_BLOCK = 1024
_FUSED_WORDS = 16  # These take one pass over a block. A loop keeps the rest quick to compile.


def count_neighbors(codes: np.ndarray, colors: int, identity: float, progress: bool) -> np.ndarray:
    """Returns how many rows of `codes` share at least `identity` of each row's sites, `(n,)`."""
    first, inverse, copies = distinct_rows(codes)
    blocks, length = _bit_planes(codes[first], colors), codes.shape[1]
    # The margin keeps a product such as 0.7 * 10 from rounding up to the next site.
    radius = tf.constant(length - math.ceil(identity * length - 1e-9))
    multiplicities = [tf.constant(each, tf.float32) for each in _in_blocks(copies)]
    totals = np.zeros((len(blocks), _BLOCK))
    with progress_bar("Weights", math.comb(len(blocks) + 1, 2), progress, "block") as bar:
        for a, b in itertools.combinations_with_replacement(range(len(blocks)), 2):
            of_a, of_b = run(
                _count, blocks[a], blocks[b], multiplicities[a], multiplicities[b], radius
            )
            totals[a] += of_a.numpy()
            if a != b:
                totals[b] += of_b.numpy()
            bar.update()
    return totals.ravel()[inverse]


def nearest_distances(codes: np.ndarray, others: np.ndarray, colors: int) -> np.ndarray:
    """Returns the fewest sites in which each row of `codes` differs from one of `others`."""
    targets = _bit_planes(others, colors)
    nearest = [
        functools.reduce(np.minimum, (run(_nearest, block, other).numpy() for other in targets))
        for block in _bit_planes(codes, colors)
    ]
    return np.concatenate(nearest)[: len(codes)]


def distinct_rows(codes: np.ndarray) -> tuple[np.ndarray, ...]:
    """Returns where each distinct row first stands, which one each row is, and their counts."""
    whole_rows = np.ascontiguousarray(codes, np.uint8).view(f"V{codes.shape[1]}").ravel()
    return np.unique(whole_rows, return_index=True, return_inverse=True, return_counts=True)[1:]


def _in_blocks(values: np.ndarray) -> np.ndarray:
    return np.pad(values, (0, -len(values) % _BLOCK)).reshape(-1, _BLOCK)


def _bit_planes(codes: np.ndarray, colors: int) -> list[tf.Tensor]:
    """Blocks `(words, bits, rows)`: a word holds one bit of the codes of 64 sites."""
    bits, blocks = np.arange((colors - 1).bit_length(), dtype=np.uint8), []
    for first in range(0, len(codes), _BLOCK):
        rows = codes[first : first + _BLOCK].astype(np.uint8)
        # Copies of the last row fill the block, so that no filler is anybody's nearest.
        rows = np.pad(rows, [(0, _BLOCK - len(rows)), (0, 0)], "edge")
        rows = np.pad(rows, [(0, 0), (0, -rows.shape[1] % 64)])
        words = np.packbits(rows >> bits[:, None, None] & 1, axis=2)
        blocks.append(tf.constant(np.ascontiguousarray(words).view(np.uint64).transpose(2, 0, 1)))
    return blocks


def _distances(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    def add_word(word: int | tf.Tensor, total: tf.Tensor) -> tf.Tensor:
        planes = zip(tf.unstack(tf.gather(a, word)), tf.unstack(tf.gather(b, word)), strict=True)
        differing = (tf.bitwise.bitwise_xor(x[:, None], y) for x, y in planes)
        sites = functools.reduce(tf.bitwise.bitwise_or, differing)
        return total + tf.cast(tf.raw_ops.PopulationCount(x=sites), tf.int32)

    words = a.shape[0]
    total = tf.zeros((_BLOCK, _BLOCK), tf.int32)
    for word in range(min(words, _FUSED_WORDS)):
        total = add_word(word, total)
    return total if words <= _FUSED_WORDS else repeat(words, add_word, total, _FUSED_WORDS)


def _count(
    a: tf.Tensor, b: tf.Tensor, copies_a: tf.Tensor, copies_b: tf.Tensor, radius: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    near = tf.cast(_distances(a, b) <= radius, tf.float32)
    return tf.linalg.matvec(near, copies_b), tf.linalg.matvec(near, copies_a, transpose_a=True)


def _nearest(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    return tf.reduce_min(_distances(a, b), 1)
