import keras
import numpy as np
import pytest
import tensorflow as tf

from tf_energy import estimator


@pytest.mark.parametrize(
    ("name", "options", "is_flat"),
    [
        *[(name, {}, True) for name in ("Adadelta", "Adagrad", "Adam", "Adamax", "RMSprop")],
        ("SGD", {"momentum": 0.5, "global_clipnorm": 0.3}, True),
        ("SGD", {"clipnorm": 0.3}, False),
        ("Lamb", {}, False),
    ],
)
def test_minimize_takes_the_steps_that_keras_takes(name, options, is_flat):
    def problem():
        matrix, scalar = keras.Variable(np.eye(2, dtype="float32") + 1), keras.Variable(0.1)
        scalar.constraint = keras.constraints.NonNeg()
        return [matrix, scalar], lambda: tf.reduce_sum(tf.square(matrix)) + 3 * scalar

    optimizer = getattr(keras.optimizers, name)(0.2, **options)
    (ours, loss), (theirs, their_loss) = problem(), problem()
    train_op = estimator.minimize(optimizer, loss, ours)
    assert (train_op._flat is not None) == is_flat
    for _ in range(3):
        train_op()
        with tf.GradientTape() as tape:
            value = their_loss()
        optimizer.apply(tape.gradient(value, theirs), theirs)
    for one, other in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(one, other, 1e-6)


def test_averaged_weights_obey_their_constraints():
    x = np.random.default_rng(0).random((64, 2), np.float32)
    dense = keras.layers.Dense(1, kernel_constraint=keras.constraints.NonNeg())
    model = keras.Sequential([keras.Input((2,)), dense])
    optimizer = keras.optimizers.SGD(0.5, use_ema=True, ema_momentum=0.5)
    trainer = estimator.Estimator(model, estimator.RegressionHead(), optimizer)
    trainer.train(estimator.Arrays(x, -x[:, 0]), steps=30)
    assert dense.kernel.numpy().min() == 0


def test_an_optimizer_whose_copy_would_decay_other_weights_is_refused():
    optimizer, weight = keras.optimizers.AdamW(), keras.Variable(1.0)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    with pytest.raises(ValueError, match="a function that makes it"):
        estimator.minimize(optimizer, lambda: weight * 2, [weight])
