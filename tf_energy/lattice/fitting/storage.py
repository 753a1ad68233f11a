"""A whole estimator in one `.keras` file: its Keras model, and one more member of JSON."""

from __future__ import annotations

import datetime
import inspect
import json
import os
import zipfile
from collections.abc import Mapping, Sequence
from typing import TypeVar

import keras
import numpy as np
import pandas as pd
from sklearn import base, model_selection

from tf_energy._checks import check_choice, check_format_version, invalid
from tf_energy._files import atomic_path
from tf_energy._tables import canonical
from tf_energy.lattice import configs

FORMAT_VERSION = 1
MEMBER = "estimator.json"
# What the Keras model holds, and what belongs to the training rows.
_NOT_STORED = ("fitted_", "quantiles_", "model_", "held_out_scores_")
_PRIVATE = ("_names", "_ranks", "_arrays")
# A file names one of these, and so cannot have any other code run.
_CONFIGS = {name: kind for name, kind in vars(configs).items() if hasattr(kind, "from_config")}
_SPLITTERS = {
    name: kind
    for name, kind in vars(model_selection).items()
    if hasattr(kind, "get_n_splits") and not inspect.isabstract(kind)
}

Estimator = TypeVar("Estimator", bound=base.BaseEstimator)


def save(estimator: base.BaseEstimator, model: keras.Model, path: str | os.PathLike[str]) -> None:
    """Writes a fitted estimator and its frozen model. A failure leaves an earlier file whole."""
    if not os.fspath(path).endswith(".keras"):
        raise invalid("path", "save", "a file name that ends in .keras", os.fspath(path))
    parameters = estimator.get_params(deep=False)
    learned = {
        name: value
        for name, value in vars(estimator).items()
        if name not in (*parameters, *_NOT_STORED) and (name[-1] == "_" or name in _PRIVATE)
    }
    kind = next(c for c in type(estimator).__mro__ if c.__module__.startswith("tf_energy."))
    described = {
        "format_version": FORMAT_VERSION,
        "class": kind.__name__,
        "parameters": {
            name: _described(parameters[name])
            for name in inspect.signature(kind).parameters
            if name in parameters
        },
        "learned": {name: _described(value) for name, value in learned.items()},
    }
    with atomic_path(path) as partial:
        model.save(partial)
        with zipfile.ZipFile(partial, "a", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(MEMBER, json.dumps(described))


def restore(path: str | os.PathLike[str], kinds: Sequence[type[Estimator]]) -> Estimator:
    """Returns the estimator in a file, which must be of one of these classes."""
    try:
        with zipfile.ZipFile(path) as archive:
            if MEMBER not in archive.namelist():
                allowed = "from an estimator's `save` (`keras.saving.load_model` reads others)"
                raise invalid("path", "load", allowed, os.fspath(path))
            if damaged := archive.testzip():
                raise zipfile.BadZipFile(f"its {damaged} is damaged")
            described = json.loads(archive.read(MEMBER))
    except zipfile.BadZipFile as error:
        raise ValueError(f"{os.fspath(path)!r} is truncated or no .keras file: {error}.") from None
    check_format_version("the estimator's file", described.get("format_version"), FORMAT_VERSION)
    by_name = {kind.__name__: kind for kind in kinds}
    kind = by_name[check_choice("class", "the estimator's file", described["class"], by_name)]
    estimator = kind(**{name: _revived(each) for name, each in described["parameters"].items()})
    learned = {name: _revived(each) for name, each in described["learned"].items()}
    vars(estimator).update(learned)
    estimator._restore(keras.saving.load_model(path, compile=False))
    return estimator


def _described(value: object) -> object:
    """JSON for a parameter or an attribute. A generator or a user's own splitter becomes `None`."""
    name = type(value).__name__
    if isinstance(value, np.generic):
        return _described(value.item())
    if isinstance(value, np.ndarray):
        values = value.view(np.int64) if value.dtype.kind in "mM" else value
        return {"array": _described(values.tolist()), "dtype": value.dtype.str}
    if isinstance(value, pd.DataFrame):
        return {"table": _described(value.to_dict("split"))}
    if isinstance(value, Mapping | pd.Series):
        return {"items": [[_described(key), _described(each)] for key, each in value.items()]}
    if isinstance(value, tuple):
        return {"tuple": _described(list(value))}
    if isinstance(value, list | range | pd.Index):
        return [_described(each) for each in value]
    if type(value) is _CONFIGS.get(name):
        return {"config": name, "arguments": _CONFIGS[name].get_config(value)}
    if type(value) is _SPLITTERS.get(name):
        state = vars(value) | vars(value).get("cvargs", {})
        arguments = {n: state[n] for n in inspect.signature(type(value)).parameters if n in state}
        return {"splitter": name, "arguments": _described(arguments)}
    if isinstance(value, pd.Interval | pd.Period | datetime.date | datetime.timedelta):
        return canonical(value)
    return value if isinstance(value, str | int | float) else None


def _revived(value: object) -> object:
    match value:
        case list():
            return [_revived(each) for each in value]
        case {"array": entries, "dtype": dtype}:
            return np.array(_revived(entries), dtype)
        case {"table": {"items": pairs}}:
            return pd.DataFrame(**{key: _revived(each) for key, each in pairs})
        case {"items": pairs}:
            return {_revived(key): _revived(each) for key, each in pairs}
        case {"tuple": entries}:
            return tuple(map(_revived, entries))
        case {"config": name, "arguments": arguments}:
            return _CONFIGS[name].from_config(arguments)
        case {"splitter": name, "arguments": {"items": pairs}}:
            return _SPLITTERS[name](**{key: _revived(each) for key, each in pairs})
    return value
