"""The file of `checkpoint=`: a model, its training state, and which run they belong to."""

from __future__ import annotations

import dataclasses
import json
import logging
import math
import os
import zlib
from collections.abc import Mapping

import h5py
import keras
import numpy as np

from tf_energy._checks import brief, check_format_version, invalid
from tf_energy.rbm import files
from tf_energy.rbm.data import Data
from tf_energy.rbm.model import RBM
from tf_energy.rbm.training.optimizers import is_default
from tf_energy.rbm.training.reservoir import Checkpoint
from tf_energy.rbm.training.state import PTTState, TrainingState

_logger = logging.getLogger(__name__)

FORMAT_VERSION = "2"
_GROUP = "training_state"
_NOT_VARIABLES = {"format_version", "optimizer_type", "run", "checkpoints"}
_STANDARD_ERRORS = 7  # By which two draws of a random dataset may differ in a unit's mean.


class CheckpointFile:
    """One call's use of a file, which it may resume only if that holds the same run."""

    def __init__(
        self, path: files.Path, state: TrainingState, data: Data, iters: int, seeded: bool
    ) -> None:
        self.path, self._state, self._data, self._seeded = path, state, data, seeded
        config = _config(state.optimizer)
        # The rate, or a schedule that a later call may extend.
        rate = {k: config.pop(k) for k, x in list(config.items()) if isinstance(x, dict)}
        self._rate = rate or config.get("learning_rate")
        config.pop("learning_rate", None)
        if is_default(state.optimizer):  # The caller did not choose it, and a release may.
            del config["beta_1"]
        self._iters, self._calls = iters, [[iters, self._rate]]
        moments = state.weighting.moments
        checksum = None if moments is None else zlib.crc32(moments.numpy().tobytes())
        self._options = _as_json(dataclasses.asdict(state.settings) | {"moments": checksum})
        self._optimizer = config
        summary = data.summary
        self._rows = {
            "rows": summary.rows,
            "checksum": _checksum(data),
            "mean": summary.mean.ravel().tolist(),
            "var": summary.var.ravel().tolist(),
        }

    def write(self, model: RBM) -> None:
        """Replaces the file by a model file that also holds the state."""
        state = self._state
        run = {"method": state.method, "options": self._options, "optimizer": self._optimizer}
        with files.writing(self.path) as file:
            files.write_model(file, model)
            group = file.create_group(_GROUP)
            group["format_version"] = FORMAT_VERSION
            group["optimizer_type"] = type(state.optimizer).__name__
            group["run"] = json.dumps(run | {"data": self._rows, "calls": self._calls})
            group.attrs["given_rate"] = state.given_rate
            for name, variable in state.named_variables().items():
                files.write_array(group, name, variable.numpy())
            if isinstance(state, PTTState):
                for index, each in enumerate(state.reservoir.trajectory.checkpoints):
                    member = group.create_group(f"checkpoints/{index}")
                    files.write_model(member, each.model)
                    files.write_array(member, "iteration", each.iteration)
                    files.write_array(member, "log_partition", each.log_partition)

    def read(self, model: RBM) -> RBM:
        """Fills the new state from the file, and returns the stored model."""
        state, layers = self._state, (type(model.visible), type(model.hidden))
        with files.reading(self.path) as file:
            stored = files.read_model(file, layers)
            if _GROUP not in file:
                raise ValueError(
                    "it holds a model but no training state, and will not be overwritten."
                )
            if (state.layers_of(stored), stored.gauge_names) != (state.layers, model.gauge_names):
                allowed = f"the stored {stored.dtype.name} {stored!r}"
                raise invalid("model", state.method, allowed, model)
            if stored.alphabet and model.alphabet and stored.alphabet != model.alphabet:
                raise _another_run(f"its alphabet is {stored.alphabet!r}, not {model.alphabet!r}")
            group, variables = file[_GROUP], state.named_variables()
            kind = files.read_text(group, "optimizer_type")
            allowed = f"set up like the stored {kind}"
            unlike = invalid("optimizer", state.method, allowed, state.optimizer)
            if kind != type(state.optimizer).__name__:
                raise unlike
            if files.read_text(group, "format_version") != "1":
                self._check_run(group)
            elif state.method != "pcd":
                raise _another_run(f"it was trained by pcd, not {state.method}")
            else:
                variables = {k: x for k, x in variables.items() if not k.startswith("average_")}
                _logger.warning(
                    "%r is from an earlier release, which did not record the data and options of "
                    "a run. Resuming it unchecked.",
                    os.fspath(self.path),
                )
            if set(group) - _NOT_VARIABLES != set(variables):
                raise unlike
            rate_is_new = group.attrs.get("given_rate", state.given_rate) != state.given_rate
            values = {name: files.read_array(group, name) for name in variables}
            for name, value in values.items():
                if value.shape != variables[name].shape:
                    allowed = f"of shape {variables[name].shape}, for this `batch_size`, `chains` "
                    raise invalid(name, "the stored state", allowed + "and optimizer", value.shape)
            if isinstance(state, PTTState):
                members = (group[f"checkpoints/{i}"] for i in range(len(group["checkpoints"])))
                state.reservoir.trajectory.checkpoints.extend(
                    Checkpoint(
                        int(files.read_array(member, "iteration")),
                        model.copy().assign(files.read_model(member, layers)),
                        float(files.read_array(member, "log_partition")),
                    )
                    for member in members
                )
        for name, value in values.items():
            variables[name].assign(value)
        if rate_is_new and state.given_rate:  # As after the advice of a `DivergenceError`.
            state.optimizer.learning_rate = state.given_rate
        return stored

    def _check_run(self, group: h5py.Group) -> None:
        state = self._state
        check_format_version("the run", files.read_text(group, "format_version"), FORMAT_VERSION)
        run = json.loads(files.read_text(group, "run"))
        done = files.read_array(group, "progress")[0]
        if run["method"] != state.method:
            raise _another_run(f"it was trained by {run['method']}, not {state.method}")
        if not self._has_rows(run["data"]):
            raise _another_run("it was trained on other `data` or `sample_weight`")
        for stored, given in ((run["options"], self._options), (run["optimizer"], self._optimizer)):
            for name, value in stored.items():
                if given.get(name, value) != value:
                    raise _another_run(f"its `{name}` is {brief(value)}, not {brief(given[name])}")
        if self._seeded and files.read_array(group, "seed") != state.seed:
            raise _another_run("it has another `seed`")
        # A script that trains in stages repeats its earlier calls after a restart.
        repeated = self._calls[0] in run["calls"]
        if not repeated and self._iters < done:
            raise _another_run(f"it has {done:,} updates, more than `iters` = {self._iters:,}")
        if not repeated and self._iters == done and self._rate != run["calls"][-1][1]:
            raise _another_run(f"it made all {done:,} updates at another learning rate")
        self._calls = [call for call in run["calls"] if call not in self._calls] + self._calls

    def _has_rows(self, stored: Mapping[str, float]) -> bool:
        own, data = self._rows, self._data
        same_count = stored["rows"] == own["rows"]
        if same_count and math.isclose(stored["checksum"], own["checksum"], rel_tol=1e-12):
            return True
        if data.dataset is None or not (data.endless or same_count):
            return False
        if not data.endless and math.isclose(_checksum(data), own["checksum"], rel_tol=1e-12):
            return False
        # The dataset differs from pass to pass, so only its statistics can be compared.
        count = min(stored["rows"], own["rows"])
        error = np.sqrt(np.add(stored["var"], own["var"]) / count) + 1 / count
        gap = abs(np.subtract(stored["mean"], own["mean"]))
        return bool((gap <= _STANDARD_ERRORS * error).all())


def _another_run(difference: str) -> ValueError:
    return ValueError(
        f"it holds another run: {difference}. To start anew, give `checkpoint` another path or "
        "delete the file. To change a run on purpose, resume it as it was and go on with `state=`."
    )


def _checksum(data: Data) -> float:
    """The weighted mean of the rows' checksums, which depends on neither their order nor form."""
    total = weighted = 0.0
    for packed, weights in data.blocks():
        weighted += float(weights @ np.fromiter(map(zlib.crc32, data.canonical(packed)), float))
        total += float(weights.sum())
    return weighted / total


def _config(optimizer: keras.optimizers.Optimizer) -> dict[str, object]:
    try:
        return _as_json(optimizer.get_config())
    except NotImplementedError:  # A schedule need not describe itself.
        return {}


def _as_json(values: Mapping[str, object]) -> dict[str, object]:
    """The values as JSON gives them back, less what names an object within one process."""
    text = json.dumps(
        values, default=lambda x: x.item() if isinstance(x, np.generic) else type(x).__name__
    )
    unstable = ("name", "shared_object_id")
    return json.loads(text, object_hook=lambda d: {k: d[k] for k in d if k not in unstable})
