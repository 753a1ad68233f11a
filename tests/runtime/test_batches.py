import itertools

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from tf_energy._runtime.batches import DatasetReader, Feeder, array_batches, in_batches

READER = DatasetReader()


def fed(source, most):
    """Each batch that a feeder gives, as lists."""
    feeder, batches = Feeder(source), []
    while found := feeder.peek(most):
        (column,) = tf.nest.flatten(found.table)
        assert len(column) <= found.capacity
        batches += np.asarray(column)[found.indices].tolist()
        feeder.advance(len(found.indices))
    return batches


@given(st.lists(st.integers(0, 30), min_size=1), st.integers(1, 9), st.integers(1, 4))
def test_orders_are_cut_end_to_end(lengths, size, steps):
    rows = np.arange(sum(lengths))
    pieces = list(in_batches(np.split(rows, np.cumsum(lengths)[:-1]), size, steps))
    expected = [rows[start : start + size].tolist() for start in range(0, len(rows), size)]
    assert [batch.tolist() for piece in pieces for batch in piece] == expected
    assert all(len(piece) <= steps for piece in pieces)


@given(st.integers(1, 400), st.integers(1, 5), st.integers(1, 80))
def test_arrays_come_in_the_given_order(rows, size, most):
    order = np.random.default_rng(rows).permutation(rows)
    batches = fed(array_batches({"x": 2 * np.arange(rows)}, order, size), most)
    assert batches == [(2 * order[at : at + size]).tolist() for at in range(0, rows, size)]


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 2)), max_size=80), st.integers(1, 9))
def test_a_dataset_may_have_batches_of_any_shapes_and_unknown_rank(shapes, most):
    numbers = itertools.count()
    batches = [np.full(shape, next(numbers)) for shape in shapes]
    spec = tf.TensorSpec(None, tf.int64)
    dataset = tf.data.Dataset.from_generator(lambda: batches, output_signature=spec)
    assert fed(READER(dataset), most) == [batch.tolist() for batch in batches if len(batch)]


@pytest.mark.parametrize("rows", [0, 5, 128, 131])
def test_rows_of_known_and_of_open_shape_may_come_together(rows):
    def widened(x):
        return {"known": tf.stack([x, -x], 1), "open": tf.tile(x[:, None], [1, 1 + x[0] // 100])}

    dataset, found = tf.data.Dataset.range(rows).batch(2).map(widened), []
    for table, indices, _ in READER(dataset):
        found += [{k: v.numpy()[batch].tolist() for k, v in table.items()} for batch in indices]
    assert found == [{k: v.numpy().tolist() for k, v in batch.items()} for batch in dataset]


def test_an_unbatched_dataset_is_refused():
    with pytest.raises(ValueError, match=r"batch\(size\)"):
        next(READER(tf.data.Dataset.range(5)))
