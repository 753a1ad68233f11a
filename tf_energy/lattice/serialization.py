"""Configs of layers, initializers, regularizers and constraints."""

from __future__ import annotations

import enum
import inspect
from collections.abc import Callable, Mapping
from typing import Self, TypeVar

import keras
import numpy as np

from tf_energy._checks import stored_arguments

FORMAT_VERSION = 1

C = TypeVar("C", bound=type)
T = TypeVar("T")


def register(cls: C) -> C:
    """Makes a class loadable from a `.keras` file with no `custom_objects`."""
    return keras.saving.register_keras_serializable(package="tf_energy")(cls)


def plain(value: object) -> object:
    """Returns `value` in JSON's types. Keras objects become their configs."""
    if isinstance(value, enum.Enum):
        return value.value
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, Mapping):
        return {key: plain(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple | range):
        return [plain(entry) for entry in value]
    if callable(value):
        return keras.saving.serialize_keras_object(value)
    return np.asarray(value).tolist()


class Configurable:
    """Gives a Keras object, which keeps each argument as an attribute, a versioned config."""

    def get_config(self) -> dict[str, object]:
        """Returns the arguments of this object as JSON-safe values."""
        config: dict[str, object] = {"format_version": FORMAT_VERSION}
        if isinstance(self, keras.Layer):
            config |= {"name": self.name, "trainable": self.trainable, "dtype": self.dtype}
            if self.activity_regularizer:
                config["activity_regularizer"] = plain(self.activity_regularizer)
        for cls in type(self).__mro__:
            if issubclass(cls, Configurable) and cls.__module__.startswith("tf_energy."):
                parameters = list(inspect.signature(cls.__init__).parameters.values())[1:]
                names = [p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]
                # Our own options are stored only when they are used.
                own = [p for p in parameters if p.kind == p.KEYWORD_ONLY]
                names += [p.name for p in own if self._argument(p.name) != p.default]
                return config | {name: plain(self._argument(name)) for name in names}
        return config

    @classmethod
    def from_config(cls, config: Mapping[str, object]) -> Self:
        """Returns a new object with the arguments that `get_config` gave."""
        return cls(**stored_arguments(cls.__name__, config, FORMAT_VERSION))

    def _argument(self, name: str) -> object:
        return getattr(self, name)

    def _parsed(self, parse: Callable[..., T], **given: object) -> T:
        """Returns `parse(owner, ...)` of those arguments of this object that it names."""
        _, *parameters = inspect.signature(parse).parameters.values()
        names = [p.name for p in parameters if p.kind != p.KEYWORD_ONLY and p.name not in given]
        return parse(type(self).__name__, **{name: getattr(self, name) for name in names}, **given)
