import numpy as np
import pytest
import tensorflow as tf

from tf_energy.serving import ServingSpec


class Scorer:
    """weight * x + the length of word + count, where a missing x counts as -1."""

    def __init__(self, weight=2.0, **fields):
        self.weight = tf.Variable(weight, dtype=tf.float64, name="weight")
        self.fields = fields

    def predict(self, columns):
        x = tf.where(tf.math.is_nan(columns["x"]), tf.constant(-1, tf.float64), columns["x"])
        length = tf.cast(tf.strings.length(columns["word"]), tf.float64)
        total = self.weight * x + length + tf.cast(columns["count"], tf.float64)
        return {"output": total[:, None]}

    def serving_spec(self):
        dtypes = {"x": tf.float64, "word": tf.string, "count": tf.int64}
        fields = {
            "inputs": {name: tf.TensorSpec([None], dtype) for name, dtype in dtypes.items()},
            "predict": self.predict,
            "variables": [self.weight],
            "example": {"x": [0.1, np.nan], "word": np.array(["é", ""]), "count": [1, 2]},
        }
        return ServingSpec(**fields | self.fields)


@pytest.fixture
def scorer():
    """The class of a small model whose spec fields can be overridden."""
    return Scorer
