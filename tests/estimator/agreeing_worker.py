"""One of the workers of test_distribution.py."""

import json

import numpy as np
import tensorflow as tf

from tf_energy._runtime.distribution import Distribution

here = Distribution.resolve()
gathered = here.gather({"text": "é" * 999 * here.index, "array": np.arange(here.index + 1)})
with here.scope():
    variable = tf.Variable(0.0)
variable.assign(here.index + 5.0)
here.synchronize([variable])
try:
    here.on_chief(lambda: 1 / 0)
except (ZeroDivisionError, RuntimeError) as error:
    failure = str(error)
result = {
    "place": [here.index, here.workers, here.is_chief],
    "gathered": [[entry["text"], entry["array"].tolist()] for entry in gathered],
    "chief's": here.on_chief(lambda: here.index + 7),
    "variable": float(variable.numpy()),
    "failure": failure,
}
print(json.dumps(result))
