"""Keeps stored weights from a model in which they would mean something else.

Keras compares shapes alone, but keypoints, categories and lattices are in a model's config.
"""

from __future__ import annotations

import json
import os
import zipfile
from collections.abc import Iterator, Mapping
from typing import cast

import h5py
import numpy as np

from tf_energy._checks import brief
from tf_energy.lattice.configs import FeatureConfig, ModelConfig

_ATTRIBUTE = "tf_energy_model_config"
_OF_FEATURES = "pwl_calibration_input_keypoints", "vocabulary_list", "default_value", "lattice_size"
# Worked out from data, so that another machine may round them differently.
_ROUNDED = ("pwl_calibration_input_keypoints", "output_initialization")


def record_config(path: str | os.PathLike[str], config: ModelConfig) -> None:
    """Adds the model's config to a `.weights.h5` file."""
    with h5py.File(path, "r+") as file:
        file.attrs[_ATTRIBUTE] = json.dumps(config.get_config())


def check_config(path: str | os.PathLike[str], config: ModelConfig) -> None:
    """Refuses a file that records other features, keypoints, categories or lattices."""
    if not (stored := _stored_config(path)):
        return
    fields = zip(_fields(config.get_config()), _fields(stored), strict=True)
    for (owner, field, here), (_, _, there) in fields:
        if here != there and not (field in _ROUNDED and _is_close(here, there)):
            raise ValueError(
                f"The weights in {os.fspath(path)!r} are for another model: `{field}` of {owner} "
                f"is {brief(there)} there, and {brief(here)} here. Build this model from the saved "
                "one's `model_config`, or open a `.keras` file with `keras.saving.load_model`."
            )


def _stored_config(path: str | os.PathLike[str]) -> dict[str, object] | None:
    """`None` if the file records none. Keras reports a file that is absent or of another kind."""
    whole_model = "{}"
    if h5py.is_hdf5(path):
        with h5py.File(path, "r") as file:
            if _ATTRIBUTE in file.attrs:
                return json.loads(file.attrs[_ATTRIBUTE])
            whole_model = file.attrs.get("model_config", whole_model)
    elif zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if "config.json" in archive.namelist():
                whole_model = archive.read("config.json").decode()
    return json.loads(whole_model).get("config", {}).get("model_config")


def _fields(described: Mapping[str, object]) -> Iterator[tuple[str, str, object]]:
    """Yields the owner, name and value of each field that gives the weights their meaning."""
    nested = ModelConfig.deserialize_nested_configs(described)["feature_configs"]
    features = [feature.get_config() for feature in cast(list[FeatureConfig], nested)]
    yield "the config", "feature_configs", [feature["name"] for feature in features]
    for feature in features:
        if not isinstance(feature["default_value"], list):  # One value only spells a gap.
            feature["default_value"] = None
        for field in _OF_FEATURES:
            yield f"feature {feature['name']!r}", field, feature[field]
    for field in ("lattices", "output_initialization"):
        yield "the config", field, described.get(field)


def _is_close(here: object, there: object) -> bool:
    if not (isinstance(here, list) and isinstance(there, list) and len(here) == len(there) > 0):
        return False
    return np.allclose(here, there, rtol=0, atol=1e-6 * np.ptp(here))
