"""`tf_energy.export`: check a model, write it, verify what was written, publish it."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras

from tf_energy._checks import invalid
from tf_energy.serving import keras_models, saved_model, verification, versions, warmup
from tf_energy.serving.signatures import signatures_of
from tf_energy.serving.spec import Servable, ServingSpec


def export(
    model: keras.Model | Servable,
    base_dir: str | os.PathLike[str],
    *,
    example: Mapping[str, Any] | None = None,
) -> str:
    """Writes a model as the next numbered version for TensorFlow Serving.

    The version appears whole or not at all, and only after the model has passed its own checks
    and the reloaded files have given the model's answers.

    Args:
        model: A Keras model, or anything with a `serving_spec()` method.
        base_dir: The local folder that the server watches. Created if absent.
        example: Input name to a few rows, `(rows, ...)`, to verify on and to store for warm-up.
            By default the model supplies them.

    Returns:
        The version folder, `<base_dir>/<integer>`.

    Raises:
        TypeError: `model` is not exportable.
        ValueError: The model fails a check, cannot run in a server, or its export disagrees.
    """
    base = versions.local_folder(base_dir)
    spec = _spec_of(model)
    if example is not None:
        spec = dataclasses.replace(spec, example=example)
    verification.check_model(spec)
    signatures = signatures_of(spec)
    with versions.staging(base) as folder:
        saved_model.write(folder, signatures, spec.variables, spec.resources)
        verification.check_export(folder, signatures)
        _write_assets(folder / "assets.extra", spec.assets)
        warmup.write(folder / "assets.extra", signatures)
        return str(versions.publish(folder, base))


def _spec_of(model: object) -> ServingSpec:
    if isinstance(model, Servable):
        spec = model.serving_spec()
    elif isinstance(model, keras.Model):
        spec = keras_models.serving_spec(model)
    else:
        raise TypeError(
            "`model` of export must be a Keras model or have a serving_spec() method; "
            f"got {type(model).__name__}."
        )
    if spec.classify is None and isinstance(model, keras.Model):
        spec = dataclasses.replace(spec, classify=keras_models.class_scores(model))
    return spec


def _write_assets(folder: Path, assets: Mapping[str, str | bytes]) -> None:
    folder.mkdir()
    for name, contents in assets.items():
        if (folder / name).parent != folder or name == "..":
            raise invalid("assets", "ServingSpec", "keyed by plain file names", name)
        (folder / name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
