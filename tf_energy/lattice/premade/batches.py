"""Feeding arrays to Keras through one endless dataset.

Keras would start two new iterators an epoch, which costs more than the steps on a small table.
"""

from __future__ import annotations

import math
from typing import Any

import keras
import tensorflow as tf

from tf_energy._checks import check_integer, check_number, invalid


def count_rows(owner: str, arrays: Any) -> int:
    """Returns the number of rows that features, labels and weights all have."""
    rows = [array.shape[0] for array in keras.tree.flatten(arrays)]
    if min(rows) != max(rows) or not rows[0]:
        raise invalid("x`, `y` and `sample_weight", owner, "equally long and not empty", rows)
    return rows[0]


def split_off(arrays: Any, fraction: float) -> tuple[Any, Any]:
    """Returns the leading rows, and the trailing `fraction` of them."""
    check_number("validation_split", "fit", fraction, 0, 1)
    cut = math.floor(count_rows("fit", arrays) * (1 - fraction))
    head, tail = (
        keras.tree.map_structure(lambda array, part=part: array[part], arrays)
        for part in (slice(cut), slice(cut, None))
    )
    return head, tail


def endless_batches(
    owner: str, arrays: Any, batch_size: int | None, seed: int | None = None
) -> tuple[tf.data.Dataset, int]:
    """Returns batches epoch after epoch, shuffled if there is a seed, and the steps of an epoch."""
    rows = count_rows(owner, arrays)
    size = 32 if batch_size is None else check_integer("batch_size", owner, batch_size)
    steps = math.ceil(rows / size)
    tensors = keras.tree.map_structure(tf.identity, arrays)

    @tf.autograph.experimental.do_not_convert
    def epoch(number: tf.Tensor) -> tf.data.Dataset:
        order = tf.range(rows)
        if seed is not None:
            order = tf.random.experimental.stateless_shuffle(order, tf.stack([number, seed]))

        @tf.autograph.experimental.do_not_convert
        def batch(start: tf.Tensor) -> Any:
            chosen = order[start : start + size]
            return keras.tree.map_structure(lambda tensor: tf.gather(tensor, chosen), tensors)

        return tf.data.Dataset.range(0, rows, size).map(batch)

    options = tf.data.Options()
    # Graph rewrites would copy the data, and tuning threads have nothing to tune.
    options.experimental_optimization.apply_default_optimizations = False
    options.autotune.enabled = False
    epochs = tf.data.Dataset.range(2**62).flat_map(epoch)
    return epochs.with_options(options), steps
