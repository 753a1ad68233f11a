import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from tests.estimator.problems import PLAIN
from tf_energy import estimator
from tf_energy.estimator.features import conform


@pytest.mark.parametrize("value", [2.9, np.nan])
def test_an_integer_column_is_never_truncated(value):
    wanted = {"rooms": keras.Input((), dtype="int64")}
    assert conform({"rooms": np.array([2.0])}, wanted)["rooms"].numpy().tolist() == [2]
    with pytest.raises(ValueError, match=f"`rooms`.*int64.*{value}"):
        conform({"rooms": np.array([2.0, value])}, wanted)


def test_a_text_column_of_only_gaps_is_missing():
    wanted = keras.Input((1,), dtype="string")
    assert conform(np.full(2, np.nan), wanted).numpy().tolist() == [[b""], [b""]]
    with pytest.raises(ValueError, match="dtype string"):
        conform(np.array([np.nan, 1]), wanted)


def test_a_frames_columns_keep_their_places():
    frame = pd.DataFrame({"age": [1, 2], "income": [3.0, 5.0], "z": 9.0, "y": -9.0})
    features = frame[["age", "income"]]
    model = keras.Sequential([keras.layers.Dense(2, kernel_initializer="zeros")])
    fitted = estimator.Estimator(model, estimator.RegressionHead(2), config=PLAIN)
    fitted.train(estimator.Arrays(features, frame[["z", "y"]]), steps=1)
    for row in fitted.predict(estimator.Arrays(frame + 0.5)):
        assert row["predictions"][0] > 0 > row["predictions"][1]
    with pytest.raises(ValueError, match=r"no column.*income"):
        list(fitted.predict(estimator.Arrays(features.rename(columns={"income": "Income"}))))


def test_probabilities_are_refused_as_logits():
    model = keras.Sequential([keras.layers.Dense(1, "sigmoid")])
    data = estimator.Arrays(np.ones((2, 1)), np.ones(2))
    with pytest.raises(ValueError, match=r"Arrays\(\.\.\., epochs=n\)"):
        estimator.Estimator(model, estimator.RegressionHead(), config=PLAIN).train(data)
    with pytest.raises(ValueError, match="without a final sigmoid"):
        estimator.Estimator(model, estimator.BinaryClassHead(), config=PLAIN).train(data, steps=1)


def test_a_list_of_features_and_several_heads_reopen_from_a_checkpoint(tmp_path):
    def build(features):
        joined = keras.layers.Concatenate()(list(features))
        return keras.Model(features, {n: keras.layers.Dense(1)(joined) for n in ("sum", "gap")})

    def opened():
        heads = [estimator.RegressionHead(name=name) for name in ("sum", "gap")]
        options = {"optimizer": keras.optimizers.SGD(0.3), "model_dir": tmp_path, "config": PLAIN}
        return estimator.Estimator(build, estimator.MultiHead(heads), **options)

    a, b = np.random.default_rng(0).normal(size=(2, 64, 1)).astype("float32")
    data = tf.data.Dataset.from_tensors(((a, b), {"sum": a + b, "gap": a - b}))
    opened().train(data.repeat(), steps=60)
    assert opened().evaluate(data)["loss"] < 1e-6
