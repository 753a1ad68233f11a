"""Configs for smoothness penalties."""

from __future__ import annotations

import dataclasses

from tf_energy.lattice.configs.base import Config


@dataclasses.dataclass(eq=False)
class RegularizerConfig(Config):
    """A penalty `l1 * sum(|t|) + l2 * sum(t ** 2)` on the terms `t` that `name` selects."""

    name: str
    l1: float = 0.0
    l2: float = 0.0


class RegularizedConfig(Config):
    """A config with a `regularizer_configs` list."""

    def regularizer_config_by_name(self, regularizer_name: str) -> RegularizerConfig:
        """Returns the regularizer with that name, adding a default one if there is none."""
        return self._entry_by_name("regularizer_configs", regularizer_name, RegularizerConfig)
