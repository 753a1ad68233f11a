"""`to_onnx`: from raw columns to predictions in one file, checked before it appears."""

from __future__ import annotations

import os

import numpy as np

from tf_energy._checks import invalid, require_extra
from tf_energy._files import atomic_path
from tf_energy.lattice.exports.answers import Answers


def to_onnx(model: object, path: str | os.PathLike[str]) -> None:
    """Writes a model as an ONNX file that scores raw columns. Needs the `onnx` extra.

    The file has a `(rows,)` input for each feature, under its name: strings for text, with `""`
    for a gap, and float64 for the rest, with NaN for a gap and seconds for a time. Its output is
    `"probabilities"`, shaped and ordered as `predict_proba` gives them, or else `"predictions"`,
    as `predict` does. A quantile regressor also has `"quantiles"`, `(rows, levels)`.

    Args:
        model: A fitted lattice estimator, a premade model, or a fitted search over either.
        path: The file to write. It appears only once ONNX Runtime has given the model's own
            answers to 1e-5, on rows that cover keypoints, categories, gaps and unseen values.

    Raises:
        TypeError: `model` is none of those.
        ValueError: ONNX Runtime disagrees with the model.

    Example:
        >>> import numpy as np, onnxruntime, pandas as pd
        >>> from tf_energy import lattice
        >>> table = pd.DataFrame({"debt": np.arange(40.0), "home": ["own", "rent"] * 20})
        >>> config = lattice.configs.CalibratedLinearConfig()
        >>> model = lattice.premade.from_data(config, table, np.arange(40) ** 2)
        >>> lattice.to_onnx(model, "risk.onnx")
        >>> row = {"debt": np.array([np.nan]), "home": np.array(["own"])}
        >>> onnxruntime.InferenceSession("risk.onnx").run(["predictions"], row)[0].shape
        (1, 1)
    """
    answers = Answers.of("to_onnx", model)
    require_extra("to_onnx", "onnx", "onnx", "onnxruntime")
    import onnxruntime

    from tf_energy.lattice.exports import onnx_model

    outputs = [answers.name, *["quantiles"] * bool(answers.quantiles)]
    if {*outputs} & {*(names := [feature.name for feature in answers.fitted.features])}:
        allowed = f"without a feature that is named as one of its outputs, {outputs}"
        raise invalid("model", "to_onnx", allowed, names)
    contents = onnx_model.build(answers).SerializeToString()
    session = onnxruntime.InferenceSession(contents, providers=["CPUExecutionProvider"])
    trial = answers.trial_columns()
    answers.check(lambda columns: np.column_stack(session.run(None, columns)), trial, 1e-5)
    with atomic_path(path) as partial:
        partial.write_bytes(contents)
