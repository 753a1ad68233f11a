import numpy as np
import pandas as pd
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from tf_energy import estimator
from tf_energy._runtime.distribution import Distribution
from tf_energy.estimator.streams import InputPosition, Stream


def take(stream, count):
    taken = []
    while len(taken) < count and (batches := stream.peek()):
        rows = batches.indices[: count - len(taken)]
        taken += np.asarray(batches.table.features)[rows].tolist()
        stream.advance(len(rows))
    return taken


@given(st.integers(1, 90), st.integers(1, 7), st.integers(0, 150))
def test_a_stream_gives_a_datasets_batches_from_any_position(rows, size, position):
    def make():
        return tf.data.Dataset.range(rows).shuffle(rows, seed=3).batch(size)

    dataset, expected = make(), []
    while len(expected) < position + 20:
        expected += [batch.tolist() for batch in dataset.as_numpy_iterator()]
    stream = Stream(make(), Distribution())
    stream.seek(position)
    assert take(stream, 20) == expected[position : position + 20]


@given(st.integers(2, 40), st.integers(1, 50), st.integers(0, 300))
def test_arrays_give_every_row_once_an_epoch_from_any_position(rows, size, position):
    arrays = estimator.Arrays(np.arange(rows), batch_size=size)
    whole = take(Stream(arrays, Distribution()), position + 2 * rows)
    epochs = np.ravel(whole)[: 2 * rows].reshape(2, rows)
    np.testing.assert_array_equal(np.sort(epochs), [np.arange(rows)] * 2)
    stream = Stream(arrays, Distribution())
    stream.seek(position)
    assert take(stream, 2 * rows) == whole[position:]


def test_a_position_stored_by_the_first_release_fits_a_table_with_gaps():
    table = pd.DataFrame(
        {
            "n": pd.array([1, None, 3], "Int64"),
            "f": pd.array([True, False, None], "boolean"),
            "t": pd.Series([np.nan, "a", "b"], dtype=object),
        }
    )
    stored = "d5ab3381172e8c9b0599fb78d3647fbbb608a089ba9d005b99191129243f3a98"
    position = InputPosition(Distribution(), 3)
    position.stored = {"fingerprint": stored, "position": 13, "is_partway": True}
    assert position.open(estimator.Arrays(table, [0, 1, 0]), resumed=False).position == 13
    assert position.open(estimator.Arrays(table, [1, 1, 0]), resumed=False).position == 0
