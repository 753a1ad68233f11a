"""What must hold before a version is published."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import tensorflow as tf

from tf_energy.serving.saved_model import argument_names
from tf_energy.serving.signatures import TracedSignature
from tf_energy.serving.spec import ServingSpec


def check_model(spec: ServingSpec) -> None:
    """Raises if a weight is NaN or the model fails its own check."""
    for variable in spec.variables:
        value = tf.convert_to_tensor(variable)
        if value.dtype.is_floating and tf.reduce_any(tf.math.is_nan(value)):
            raise ValueError(
                f"`model` of export must have no NaN weights; got NaN in {variable.name!r}."
            )
    if spec.check is not None:
        spec.check()


def check_export(folder: Path, signatures: Mapping[str, TracedSignature]) -> None:
    """Reloads `folder` and raises unless each signature gives the model's own answers."""
    loaded = tf.saved_model.load(str(folder))
    for name, signature in signatures.items():
        arguments = argument_names(signature.inputs)
        feeds = {arguments[key]: rows for key, rows in signature.example.items()}
        outputs = loaded.signatures[name](**feeds)
        for key, answer in signature.answers.items():
            if not _agree(outputs[key], tf.convert_to_tensor(answer)):
                raise ValueError(
                    f"The export was not published: output {key!r} of signature {name!r} is\n"
                    f"{outputs[key]}\nwhere the model gives\n{answer}"
                )


def _agree(exported: tf.Tensor, answer: tf.Tensor) -> bool:
    if exported.shape != answer.shape:
        return False
    if not answer.dtype.is_floating:
        return np.array_equal(exported, answer)
    # Graph optimizations fuse and reorder sums, so rounding differs from the eager run.
    tolerance = 1e-4 if answer.dtype.size >= 4 else 3e-2
    got, wanted = (tensor.numpy().astype(np.float64) for tensor in (exported, answer))
    scale = np.abs(wanted).max(initial=1.0, where=np.isfinite(wanted))
    return np.allclose(got, wanted, rtol=0, atol=tolerance * scale, equal_nan=True)
