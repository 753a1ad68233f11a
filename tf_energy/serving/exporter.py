"""`tf_energy.export`: check a model, write it, verify what was written, publish it."""

import dataclasses
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

import keras
import tensorflow as tf

from tf_energy._checks import best_of_search, invalid, refuse_pipeline
from tf_energy._files import flush_to_disk, local_folder
from tf_energy._runtime import require_tensorflow
from tf_energy._tables import Table
from tf_energy.serving import keras_models, saved_model
from tf_energy.serving.signatures import signatures_of
from tf_energy.serving.spec import Servable, ServingSpec


def export(
    model: keras.Model | Servable,
    base_dir: str | os.PathLike[str],
    *,
    example: Table | None = None,
) -> str:
    """Writes a model as the next numbered version for TensorFlow Serving.

    The version appears whole or not at all, and only after the model has passed its own checks
    and the reloaded files have given the model's answers.

    Args:
        model: A Keras model, anything with a `serving_spec()` method, or a fitted search over
            such models, as `GridSearchCV` is.
        base_dir: The local folder that the server watches. Created if absent.
        example: Rows to verify on: input name to `(rows, ...)`, or for a lattice model any table
            that its `predict` takes. The first is stored for warm-up. By default the model
            supplies them.

    Returns:
        The version folder, `<base_dir>/<integer>`.

    Raises:
        TypeError: `model` is not exportable.
        ValueError: The model fails a check, cannot run in a server, or its export disagrees.

    Example:
        >>> import keras, pathlib, tempfile, tf_energy
        >>> model = keras.Sequential([keras.Input((3,), name="x"), keras.layers.Dense(1)])
        >>> with tempfile.TemporaryDirectory() as base_dir:
        ...     pathlib.Path(tf_energy.export(model, base_dir)).name
        '1'
    """
    require_tensorflow("SavedModel export")
    base = local_folder("base_dir", "export", base_dir)
    if set(os.fspath(base_dir)) & set("*?["):
        allowed = "free of *, ? and [, which TensorFlow reads as a pattern when it loads"
        raise invalid("base_dir", "export", allowed, os.fspath(base_dir))
    spec = _spec_of(best_of_search("export", model))
    if example is not None:
        spec = dataclasses.replace(spec, example=example)
    _check_model(spec)
    signatures = signatures_of(spec)
    base.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".staging-", dir=base) as ignored_by_servers:
        # A subfolder gets ordinary permissions, so a server under another user can read it.
        folder = Path(ignored_by_servers, "model")
        saved_model.write(folder, signatures, spec.variables, spec.resources)
        saved_model.verify(folder, signatures)
        _write_assets(folder / "assets.extra", spec.assets)
        saved_model.write_warm_up(folder / "assets.extra", signatures)
        return str(publish(folder, base))


def _spec_of(model: object) -> ServingSpec:
    if isinstance(model, Servable):
        spec = model.serving_spec()
    elif isinstance(model, keras.Model):
        spec = keras_models.serving_spec(model)
    else:
        refuse_pipeline("export", model)
        raise TypeError(
            "`model` of export must be a Keras model or have a serving_spec() method; "
            f"got {type(model).__name__}."
        )
    if spec.classify is None and isinstance(model, keras.Model):
        spec = dataclasses.replace(spec, classify=keras_models.class_scores(model, spec))
    return spec


def _write_assets(folder: Path, assets: Mapping[str, str | bytes]) -> None:
    folder.mkdir()
    for name, contents in assets.items():
        if (folder / name).parent != folder or name == "..":
            raise invalid("assets", "ServingSpec", "keyed by plain file names", name)
        (folder / name).write_bytes(contents.encode() if isinstance(contents, str) else contents)


def _check_model(spec: ServingSpec) -> None:
    """Raises if a weight is NaN or the model fails its own check."""
    for variable in spec.variables:
        value = tf.convert_to_tensor(variable)
        if value.dtype.is_floating and tf.reduce_any(tf.math.is_nan(value)):
            raise ValueError(
                f"`model` of export must have no NaN weights; got NaN in {variable.name!r}."
            )
    if spec.check is not None:
        spec.check()


def publish(folder: Path, base: Path) -> Path:
    """Renames `folder` to the next free version under `base`, and returns that path."""
    for path in filter(Path.is_file, folder.rglob("*")):
        flush_to_disk(path)
    while True:
        taken = [int(name) for name in os.listdir(base) if name.isdecimal()]
        version = base / str(max(taken, default=0) + 1)
        try:
            return folder.rename(version)
        except OSError:
            # A rename never replaces a folder with files in it: another export won this number.
            if not version.exists():
                raise
