"""The checkpoint: one versioned file in `model_dir`, replaced atomically."""

from __future__ import annotations

import json
import shutil
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from filelock import FileLock

from tf_energy._checks import brief, check_format_version
from tf_energy._files import atomic_path
from tf_energy._runtime import records
from tf_energy._runtime.records import State
from tf_energy.estimator.inputs import Variable

FILE_NAME = "tf_energy.ckpt"
FORMAT = "tf_energy.estimator"
FORMAT_VERSION = 1
_LOCK_NAME = ".tf_energy.lock"
_OTHER_LIBRARIES_FILES = ("checkpoint", "graph.pbtxt", "saved_model.pb")


class DifferentModelError(ValueError):
    """`model_dir` holds a model other than the one that the estimator describes."""

    def __init__(self, difference: str) -> None:
        super().__init__(
            f"`model_dir` holds a different model: {difference}. Nothing in it was changed. "
            "Use another `model_dir`, or the arguments that it was trained with."
        )


def save(folder: Path, state: State, known: list[int] | None) -> list[int] | None:
    """Replaces the checkpoint that has the checksums `known`, and returns the new ones.

    A crash at any moment leaves the old one or the new one. Of two that save at once, one raises.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / _LOCK_NAME):
        check_unchanged(folder, known)
        for leftover in folder.glob(f".partial-*/{FILE_NAME}"):
            shutil.rmtree(leftover.parent)
        with atomic_path(folder / FILE_NAME) as path, path.open("wb") as file:
            records.write(file, {"format": FORMAT, "format_version": FORMAT_VERSION, **state})
        return checksums(folder)


def checksums(folder: Path | None) -> list[int] | None:
    """Returns the checksums that tell one checkpoint from another, or `None` if there is none."""
    if folder is None or not (folder / FILE_NAME).exists():
        return None
    try:
        with zipfile.ZipFile(folder / FILE_NAME) as archive:
            return [part.CRC for part in archive.infolist()]
    except zipfile.BadZipFile:
        return []


def check_unchanged(folder: Path | None, known: list[int] | None) -> None:
    """Refuses to go on if saving would replace a checkpoint other than the `known` one."""
    if checksums(folder) not in (None, known):
        raise ValueError(
            f"Another estimator has written the checkpoint in {folder} since this one last read "
            "or wrote it. It was not changed. Make a new estimator to go on from it, or use "
            "another `model_dir`."
        )


def load(folder: Path) -> State | None:
    """Returns the stored state, or `None` if training has not started in `folder`."""
    path = folder / FILE_NAME
    if not path.exists():
        for name in _OTHER_LIBRARIES_FILES:
            if (folder / name).is_file():
                raise DifferentModelError(f"another library wrote its file {name!r}")
        return None
    try:
        with path.open("rb") as file:
            state = records.read(file)
    except (zipfile.BadZipFile, KeyError, ValueError, EOFError) as error:
        raise ValueError(
            f"{path} is truncated, damaged or not a tf_energy checkpoint ({error}). "
            "Restore it from a copy, or use another `model_dir`."
        ) from error
    if not isinstance(state, dict) or state.get("format") != FORMAT:
        raise ValueError(f"{path} is not a tf_energy checkpoint. Use another `model_dir`.")
    check_format_version(str(path), state.get("format_version"), FORMAT_VERSION)
    return state


def check_same(what: str, stored: object, current: object) -> None:
    """Refuses a checkpoint whose description of `what` differs, naming the first difference."""
    if isinstance(stored, dict) and isinstance(current, dict):
        # An option that only one release knows must not lock old checkpoints out.
        for key in filter(current.__contains__, stored):
            check_same(f"{what}.{key}", stored[key], current[key])
    elif isinstance(stored, list) and isinstance(current, list) and len(stored) == len(current):
        for index, pair in enumerate(zip(stored, current, strict=True)):
            check_same(f"{what}[{index}]", *pair)
    elif stored != current and json.dumps(stored) != json.dumps(current, default=repr):  # NaN
        raise DifferentModelError(f"its {what} is {brief(stored)}, not {brief(current)}")


def values_of(variables: Sequence[Variable]) -> list[np.ndarray]:
    """Returns a copy of each variable's value."""
    return [np.asarray(variable.numpy()) for variable in variables]


def assign(what: str, variables: Sequence[Variable], values: Sequence[np.ndarray]) -> None:
    """Sets all the variables, or none if their shapes are not those stored."""
    shapes = [list(variable.shape) for variable in variables]
    check_same(f"shapes of {what}", [list(value.shape) for value in values], shapes)
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


class Slots:
    """The variables of train ops, such as an optimizer's moments.

    They are known only once a step is traced, so stored values wait till then.

    Attributes:
        variables: `None` until `find` has been called.
    """

    def __init__(self) -> None:
        self.variables: list[Variable] | None = None
        self._waiting: list[np.ndarray] | None = None
        self._first_values: list[np.ndarray] = []
        self._given_rates: list[float] = []

    def find(self, used: Iterable[Variable], others: Iterable[Variable]) -> None:
        """Takes the `used` variables that are not among `others`, and restores their values."""
        excluded = {id(_bare(variable)) for variable in others}
        slots = [v for key, v in {id(_bare(v)): v for v in used}.items() if key not in excluded]
        self._first_values = values_of(slots)
        rates = [variable for variable in slots if variable.name == "learning_rate"]
        given = [float(rate.numpy()) for rate in rates]
        if self._waiting is not None:
            assign("the optimizers' state", slots, self._waiting)
            # A rate that a hook set is restored, unless the program now asks for another.
            for rate, now, before in zip(rates, given, self._given_rates, strict=True):
                if now != before:
                    rate.assign(now)
        self.variables, self._waiting, self._given_rates = slots, None, given

    def get_state(self) -> State:
        """Returns their values, and the learning rates that the program began with."""
        values = self._waiting if self.variables is None else values_of(self.variables)
        return {"slots": values, "given_rates": self._given_rates}

    def set_state(self, state: State) -> None:
        """Continues from `get_state`."""
        if self.variables is None:
            self._waiting, self._given_rates = state["slots"], state["given_rates"]
        else:
            assign("the optimizers' state", self.variables, state["slots"] or self._first_values)


def _bare(variable: Variable) -> tf.Variable:
    return variable.value if isinstance(variable, keras.Variable) else variable
