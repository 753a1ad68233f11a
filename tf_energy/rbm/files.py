"""Model files, in the HDF5 layout of RestrictedBoltzmannMachines.jl.

Julia's arrays are column-major, so h5py shows their axes reversed. That is this package's order
for a layer, and the mirrored model's order for the weights.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

import h5py
import numpy as np
from numpy.typing import ArrayLike

from tf_energy._checks import check_format_version, invalid
from tf_energy._files import atomic_path
from tf_energy.rbm import layers as units
from tf_energy.rbm.alphabets import Labels, letters_of
from tf_energy.rbm.arrays import float_dtype
from tf_energy.rbm.layers import Layer
from tf_energy.rbm.model import RBM, CenteredRBM, StandardizedRBM, check_model

T = TypeVar("T")
Path = str | os.PathLike[str]

FORMAT_VERSION = "1.0.0"
_VERSION_KEY = "rbm_hdf5_file_format_version"
KINDS = {kind.__name__: kind for kind in (StandardizedRBM, CenteredRBM, RBM)}
UNIT_TYPES: dict[str, type[Layer]] = {
    unit.__name__: unit
    for unit in (
        *(units.Binary, units.Spin, units.Potts, units.PottsGumbel, units.Gaussian),
        *(units.ReLU, units.dReLU, units.pReLU, units.xReLU, units.nsReLU),
    )
}


def save(model: RBM, path: Path, overwrite: bool = False) -> None:
    """Writes a model to an HDF5 file, which appears whole or not at all.

    >>> from tf_energy import rbm
    >>> rbm.save(rbm.BinaryRBM(6, 2), "model.h5")
    >>> rbm.load("model.h5")
    RBM(Binary(shape=(6,)), Binary(shape=(2,)))

    Args:
        model: A model of any kind. A sequence model keeps its alphabet and site numbers.
        path: The file to write.
        overwrite: Whether to replace a file that exists.

    Raises:
        FileExistsError: `path` exists and `overwrite` is false.
        ValueError: A parameter is out of range, so that the file could not be loaded.
    """
    check_model(model, "save")
    with writing(path, overwrite) as file:
        write_model(file, model)


def load(
    path: Path, layer_types: Iterable[type[Layer]] = (), *, alphabet: str | None = None
) -> RBM:
    """Reads a model, in the dtype of the file.

    >>> from tf_energy import rbm
    >>> rbm.save(rbm.RBM(rbm.Potts(shape=(8, 5)), rbm.dReLU(shape=(2,))), "from_julia.h5")
    >>> rbm.load("from_julia.h5", alphabet="ACGU-").alphabet
    'ACGU-'

    Args:
        path: A file from `save`, from the `checkpoint` of `pcd`, or from the Julia package.
        layer_types: Your own unit types, if the file names any.
        alphabet: The letters of a sequence model's colours, in order, for a file that does not
            hold them. Julia's never do, and usually have the gap last.

    Returns:
        An `RBM`, `CenteredRBM` or `StandardizedRBM`, as was stored.

    Raises:
        ValueError: The file is damaged, of another kind, or from a newer version.
    """
    with reading(path) as file:
        model = read_model(file, layer_types)
    if alphabet is not None:
        if model.alphabet not in (None, letters_of(alphabet, "load")):
            raise invalid("alphabet", "load", f"None or the stored {model.alphabet!r}", alphabet)
        model.set_alphabet(alphabet)
    return model


@contextlib.contextmanager
def writing(path: Path, overwrite: bool = True) -> Iterator[h5py.File]:
    """Yields an empty file that replaces `path` once it is complete."""
    with atomic_path(path, overwrite) as partial, h5py.File(partial, "w") as file:
        yield file


@contextlib.contextmanager
def reading(path: Path) -> Iterator[h5py.File]:
    """Yields the open file, and puts its name on whatever is wrong with its contents."""
    with open(path, "rb") as stream:
        try:
            with h5py.File(stream, "r") as file:
                yield file
        except (OSError, KeyError, RuntimeError, OverflowError) as error:
            cause = f"it is truncated, damaged or not HDF5 ({error})"
            raise ValueError(f"Cannot read the RBM file {os.fspath(path)!r}: {cause}.") from error
        except ValueError as error:
            raise ValueError(f"Cannot read the RBM file {os.fspath(path)!r}: {error}") from error


def write_model(file: h5py.Group, model: RBM) -> None:
    """Writes the datasets of the layout."""
    model.check_parameters()
    file[_VERSION_KEY], file["rbm_type"] = FORMAT_VERSION, kind_name(model)
    for side, layer in (("visible", model.visible), ("hidden", model.hidden)):
        check_storable(layer, side, "save")
        if layer.labels:
            file[f"{side}_alphabet"] = layer.labels.alphabet
            if layer.labels.site_numbers:
                write_array(file, f"{side}_site_numbers", layer.labels.site_numbers)
        file[f"{side}_type"] = type(layer).__name__
        write_array(file, f"{side}_par", np.stack(layer.leaves(), -1))
    write_array(file, "weights", model.mirrored().w)
    for name in model.gauge_names:
        write_array(file, name, getattr(model, name))


def kind_name(model: RBM) -> str:
    """Returns the one of `KINDS` as which a model is stored, also if it is of a subclass."""
    return next(name for name, kind in KINDS.items() if isinstance(model, kind))


def check_storable(layer: Layer, argument: str, owner: str) -> None:
    """Refuses a layer that has attributes which no file would hold."""
    if constants := {k: v for k, v in layer.structure().constants if k != "labels"}:
        raise invalid(argument, owner, "a layer that its parameters describe in full", constants)


def read_model(file: h5py.Group, layer_types: Iterable[type[Layer]]) -> RBM:
    """Reads what `write_model` wrote."""
    check_format_version("the model", read_text(file, _VERSION_KEY), FORMAT_VERSION)
    kind = _named(file, "rbm_type", KINDS)
    names = ("visible_par", "hidden_par", "weights", *kind.gauge_names)
    stored = {name: read_array(file, name) for name in names}
    dtype = float_dtype(list(stored.values()))
    known = UNIT_TYPES | {unit.__name__: unit for unit in layer_types}

    def layer(side: str) -> Layer:
        unit, values = _named(file, f"{side}_type", known), stored[f"{side}_par"]
        if values.shape[-1:] != (len(unit.parameters),):
            allowed = f"of shape (..., {len(unit.parameters)}) for {unit.__name__} units"
            raise invalid(f"{side}_par", "the file", allowed, values.shape)
        parameters = zip(unit.parameters, np.moveaxis(values, -1, 0), strict=True)
        result = unit(**dict(parameters), dtype=dtype)
        if f"{side}_alphabet" in file:
            key, letters = f"{side}_site_numbers", read_text(file, f"{side}_alphabet")
            numbers = read_array(file, key) if key in file else None
            result.labels = Labels.checked(letters, numbers, result.shape, "the file")
        return result

    visible, hidden, weights = layer("visible"), layer("hidden"), stored["weights"]
    if weights.shape != (shape := hidden.shape + visible.shape):
        raise invalid("weights", "the file", f"of shape {shape}", weights.shape)
    w = weights.reshape(hidden.size, visible.size).T.reshape(visible.shape + hidden.shape)
    return kind(visible, hidden, w, *(stored[name] for name in kind.gauge_names))


def write_array(file: h5py.Group, name: str, values: ArrayLike) -> None:
    """Writes an array with a checksum, which HDF5 has for all but scalars."""
    array = np.asarray(values)
    file.create_dataset(name, data=array, fletcher32=array.ndim > 0)


def read_array(file: h5py.Group, name: str) -> np.ndarray:
    """Reads a numeric dataset."""
    dataset = _dataset(file, name)
    if dataset.dtype.kind not in "biuf" or dataset.shape is None:
        raise invalid(name, "the file", "numeric", dataset.dtype)
    return np.asarray(dataset[()], dataset.dtype.newbyteorder("="))


def read_text(file: h5py.Group, name: str) -> str:
    """Reads a scalar string of fixed or variable length."""
    dataset = _dataset(file, name)
    if dataset.shape != () or not h5py.check_string_dtype(dataset.dtype):
        raise invalid(name, "the file", "a string", dataset.dtype)
    return dataset.asstr("utf-8")[()]


def _dataset(file: h5py.Group, name: str) -> h5py.Dataset:
    # A link or external storage would have this read some other file.
    dataset = file[name] if isinstance(file.get(name, getlink=True), h5py.HardLink) else None
    if not isinstance(dataset, h5py.Dataset) or dataset.external or dataset.is_virtual:
        raise ValueError(f"it holds no dataset {name!r}, so it is a file of another kind.")
    return dataset


def _named(file: h5py.Group, name: str, by_name: Mapping[str, T]) -> T:
    if (text := read_text(file, name)) not in by_name:
        hint = "" if name == "rbm_type" else ", or a class passed in `layer_types`"
        raise invalid(name, "the file", f"one of {', '.join(by_name)}{hint}", text)
    return by_name[text]
