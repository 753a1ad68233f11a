"""Changing a config from flat key-value pairs, as hyperparameter tuners give them."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterable, Mapping
from typing import Any

from tf_energy._checks import invalid
from tf_energy.lattice.configs.base import Config


def apply_updates(model_config: Config, updates: Iterable[tuple[str, Any]] | Mapping) -> int:
    """Sets fields of a config in place, and returns how many keys matched one.

    A key is a field, `feature__NAME__FIELD`, `regularizer__NAME__FIELD`, or
    `feature__NAME__regularizer__NAME__FIELD`. Other keys are skipped, so a tuner may pass all its
    parameters. Text is read as a number, flag or list where the field holds one.
    """
    pairs = list(updates.items() if isinstance(updates, Mapping) else updates)
    trial = model_config.copy()  # A bad value must not leave the config half updated.
    matching = [(key, value) for key, value in pairs if _apply(trial, key, value)]
    for key, value in matching:
        _apply(model_config, key, value)
    return len(matching)


def _apply(config: Config, key: str, value: Any) -> bool:
    kind, _, rest = key.partition("__")
    name, _, field = rest.partition("__")
    if field and hasattr(config, f"{kind}_config_by_name"):
        return _apply(getattr(config, f"{kind}_config_by_name")(name), field, value)
    if key not in {field.name for field in dataclasses.fields(config)}:
        return False
    if isinstance(value, str) and not isinstance(getattr(config, key), str):
        try:
            value = json.loads(value.lower() if value in ("True", "False") else value)
        except json.JSONDecodeError:
            if key != "monotonicity" and isinstance(getattr(config, key), bool | float):
                raise invalid(key, type(config).__name__, "a number or a flag", value) from None
    setattr(config, key, value)
    return True
