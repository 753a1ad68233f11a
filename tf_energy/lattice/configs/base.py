"""What all configs share: a JSON-safe round trip and look-ups by name."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Self

import numpy as np

from tf_energy._checks import invalid


@dataclasses.dataclass(eq=False)
class Config:
    """A plain record of options. Models check it, and copy it, when they are built."""

    _classes: ClassVar[dict[str, type[Config]]] = {}

    def __init_subclass__(cls) -> None:
        Config._classes[cls.__name__] = cls

    def get_config(self) -> dict[str, Any]:
        """Returns the options as plain lists, dicts, strings and numbers."""
        return {f.name: _plain(getattr(self, f.name)) for f in dataclasses.fields(self)}

    @classmethod
    def from_config(
        cls, config: Mapping[str, Any], custom_objects: Mapping[str, Any] | None = None
    ) -> Self:
        """Returns the config that `get_config` described."""
        options = cls.deserialize_nested_configs(config, custom_objects)
        known = [field.name for field in dataclasses.fields(cls)]
        if unknown := [name for name in options if name not in known]:
            raise invalid("config", cls.__name__, f"a dict with keys among {known}", unknown)
        return cls(**options)

    @classmethod
    def deserialize_nested_configs(
        cls, config: Mapping[str, Any], custom_objects: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """Returns a copy of `config` in which the nested configs are objects again."""
        classes = {**Config._classes, **(custom_objects or {})}

        def revive(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [revive(item) for item in value]
            if not isinstance(value, Mapping):
                return value
            if (name := value.get("class_name")) not in classes:
                raise invalid("class_name", "a nested config", f"one of {list(classes)}", name)
            return classes[name].from_config(value["config"], custom_objects)

        return {name: revive(value) for name, value in config.items()}

    def copy(self) -> Self:
        """Returns a deep copy, with NumPy values turned into plain ones."""
        return self.from_config(self.get_config())

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self.get_config() == other.get_config()

    def _entry_by_name(self, field: str, name: str, default: type[Any]) -> Any:
        """Returns the entry of a list field with that name, adding a default one if need be."""
        entries = list(getattr(self, field) or ())
        for entry in entries:
            if entry.name == name:
                return entry
        setattr(self, field, [*entries, added := default(name)])
        return added


def _plain(value: Any) -> Any:
    if isinstance(value, Config):
        return {"class_name": type(value).__name__, "config": value.get_config()}
    if hasattr(value, "__array__"):
        return _plain(np.asarray(value).tolist())
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, Iterable) and not isinstance(value, str | Mapping):
        return [_plain(item) for item in value]
    return value
