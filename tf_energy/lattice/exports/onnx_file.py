"""`to_onnx`: from raw columns to predictions in one file, checked before it appears."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Callable, Mapping

import numpy as np

from tf_energy._checks import best_of_search, invalid
from tf_energy._files import atomic_path
from tf_energy._losses import Link
from tf_energy._tables import canonical
from tf_energy.lattice.exports.pieces import input_dtype, on_plain_values
from tf_energy.lattice.spec.features import Feature, encode
from tf_energy.lattice.spec.fitted import FittedModel, fitted_of

_TOLERANCE = 1e-5
_CHECKED_ROWS = 1001


def to_onnx(model: object, path: str | os.PathLike[str]) -> None:
    """Writes a model as an ONNX file that scores raw columns. Needs the `onnx` extra.

    The file has a `(rows,)` input for each feature, under its name: strings for text, with `""`
    for a gap, and float64 for the rest, with NaN for a gap and seconds for a time. Its output is
    `"probabilities"`, shaped and ordered as `predict_proba` gives them, or else `"predictions"`,
    as `predict` does.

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
        >>> model = lattice.premade.from_data(config, table, table["debt"])
        >>> lattice.to_onnx(model, "risk.onnx")
        >>> row = {"debt": np.array([np.nan]), "home": np.array(["own"])}
        >>> onnxruntime.InferenceSession("risk.onnx").run(["predictions"], row)[0].shape
        (1, 1)
    """
    fitted, model = fitted_of("to_onnx", model), best_of_search("to_onnx", model)
    if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
        raise ModuleNotFoundError("to_onnx needs the `onnx` extra: pip install onnx onnxruntime")
    import onnxruntime

    from tf_energy.lattice.exports import onnx_model

    name = "probabilities" if fitted.link in (Link.LOGIT, Link.SOFTMAX) else "predictions"
    if name in (names := [feature.name for feature in fitted.features]):
        raise invalid("model", "to_onnx", f"without a feature called {name!r}, the output", names)
    ranked = [canonical(label) for label in fitted.classes]
    order = [ranked.index(canonical(label)) for label in getattr(model, "classes_", ranked)]
    is_flat = hasattr(model, "fitted_") and name == "predictions" and len(fitted.intercept) == 1
    contents = onnx_model.build(fitted, name, order, is_flat).SerializeToString()

    session = onnxruntime.InferenceSession(contents, providers=["CPUExecutionProvider"])
    _verify(fitted, order, lambda columns: session.run(None, columns)[0])
    with atomic_path(path) as partial:
        partial.write_bytes(contents)


def _verify(
    fitted: FittedModel, order: list[int], run: Callable[[Mapping[str, np.ndarray]], np.ndarray]
) -> None:
    random = np.random.default_rng(0)
    columns = {feature.name: _trial_values(feature, random) for feature in fitted.features}
    flags = {feature.missing_flag for feature in fitted.features}
    for name in flags & set(columns):
        columns[name] = 1.0 * (random.random(_CHECKED_ROWS) < 0.2)
    if fitted.offset is not None:
        columns[fitted.features[fitted.offset].name] = random.normal(size=_CHECKED_ROWS)
    wanted = fitted.predict(encode([on_plain_values(f) for f in fitted.features], columns))
    if fitted.link is Link.LOGIT:
        wanted = np.hstack([1 - wanted, wanted])
    wanted = wanted[:, order or slice(None)]

    # One row takes another way through the graph than many.
    rows = [run({name: each[[row]] for name, each in columns.items()}) for row in range(20)]
    scale = abs(wanted) if fitted.link is Link.LOG else max(1, abs(wanted).max())
    for got in (run(columns), np.concatenate(rows)):
        got = np.concatenate([got.reshape(len(got), -1), wanted[len(got) :]])
        wrong = ~(abs(got - wanted) <= _TOLERANCE * scale).all(axis=1)
        if wrong.any():
            row = int(wrong.argmax())
            values = {name: each[row : row + 1].tolist()[0] for name, each in columns.items()}
            raise ValueError(
                f"The ONNX file was not written: it gives {got[row]} where the model gives "
                f"{wanted[row]}, for {values}."
            )


def _trial_values(feature: Feature, random: np.random.Generator) -> np.ndarray:
    """A column of known values, values between and beyond them, gaps and other spellings."""
    values: list[object] = [*feature.vocabulary]
    if feature.is_text:
        values += ["", "?!", *(f" {text}".upper() for text in feature.vocabulary[:20])]
    elif input_dtype(feature) is not float:
        values.append(0)
    else:
        points = np.sort(feature.vocabulary or feature.keypoints).astype(float)
        places = random.uniform(0, len(points) - 1, 2 * len(points) + 20)
        between = np.interp(places, range(len(points)), points)
        values += [*points, *(between.round() if feature.categorical else between)]
        values += feature.special_values
        values += [np.nan, points[0] - 1, points[-1] + 1]
        if not isinstance(feature.default_value, str | None):
            values.append(feature.default_value)
    return random.choice(np.array(values, input_dtype(feature)), _CHECKED_ROWS)
