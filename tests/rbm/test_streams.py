import numpy as np
import pytest
import tensorflow as tf
from scipy import stats

from tf_energy import rbm
from tf_energy.rbm.streams import Streams


def test_streams_are_splitmix64():
    def splitmix(state):
        while True:
            z = state = (state + 0x9E3779B97F4A7C15) % 2**64
            z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
            z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
            yield z ^ z >> 31

    expected = splitmix(1234567)
    got = Streams.from_seed(1234567).split(5).keys.numpy().tolist()
    assert got == [next(expected) for _ in range(5)]
    assert got[0] == 6457827717110365317


@pytest.mark.parametrize("dtype", [tf.float32, tf.float64])
def test_numbers_are_uniform_and_unrelated_across_rows_columns_and_seeds(dtype):
    u, other = (Streams.from_seed(s).split(400).uniform((400,), dtype).numpy() for s in (0, 1))
    assert 0 < u.min() < u.max() < 1
    assert stats.kstest(u.ravel(), "uniform").pvalue > 1e-3
    for a, b in [(u[1:], u[:-1]), (u[:, 1:], u[:, :-1]), (u, other), (u[1:], other[:-1])]:
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.01


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_seed_repeats_and_no_seed_differs_inside_a_users_function(jit_compile):
    model, v = rbm.BinaryRBM(40, 3), tf.zeros((4, 40))
    signature = [tf.TensorSpec((None, 40))]

    def compiled(seed):
        def sample(v):
            return model.sample_v_from_v(v, 2, seed)

        return tf.function(sample, signature, jit_compile=jit_compile, autograph=False)

    unseeded = compiled(None)
    assert not np.array_equal(unseeded(v), unseeded(v))
    np.testing.assert_array_equal(compiled(7)(v), model.sample_v_from_v(v, 2, seed=7))
    assert not np.array_equal(model.sample_v_from_v(v), model.sample_v_from_v(v))


def test_kinds_of_seed():
    def draw(seed):
        return rbm.Gaussian(shape=3).sample_from_inputs(seed=seed).numpy().tolist()

    assert draw(-5) == draw(np.int64(-5)) == draw(tf.constant(-5)) != draw(5)
    assert draw([1, 2]) == draw(tf.constant([1, 2])) != draw([2, 1])
    for bad in (0.5, "a", [1, 2, 3], np.random.default_rng(0)):
        with pytest.raises(ValueError, match="`seed`"):
            draw(bad)
