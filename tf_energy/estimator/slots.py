"""The variables of train ops, such as an optimizer's moments, in checkpoints."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_energy.estimator import checkpoints

_WHAT = "the optimizers' state"


class Slots:
    """They are known only once a step is traced, so stored values wait till then.

    Attributes:
        variables: `None` until `find` has been called.
    """

    def __init__(self) -> None:
        self.variables: list[Any] | None = None
        self._waiting: list[np.ndarray] | None = None
        self._first_values: list[np.ndarray] = []
        self._given_rates: list[float] = []

    def find(self, used: Iterable[Any], others: Iterable[Any]) -> None:
        """Takes the `used` variables that are not among `others`, and restores their values."""
        excluded = {id(_bare(variable)) for variable in others}
        slots = [v for key, v in {id(_bare(v)): v for v in used}.items() if key not in excluded]
        self._first_values = checkpoints.values_of(slots)
        rates = [variable for variable in slots if variable.name == "learning_rate"]
        given = [float(rate.numpy()) for rate in rates]
        if self._waiting is not None:
            checkpoints.assign(_WHAT, slots, self._waiting)
            # A rate that a hook set is restored, unless the program now asks for another.
            for rate, now, before in zip(rates, given, self._given_rates, strict=True):
                if now != before:
                    rate.assign(now)
        self.variables, self._waiting, self._given_rates = slots, None, given

    def get_state(self) -> dict[str, Any]:
        """Returns their values, and the learning rates that the program began with."""
        values = self._waiting if self.variables is None else checkpoints.values_of(self.variables)
        return {"slots": values, "given_rates": self._given_rates}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Continues from `get_state`."""
        if self.variables is None:
            self._waiting, self._given_rates = state["slots"], state["given_rates"]
        else:
            checkpoints.assign(_WHAT, self.variables, state["slots"] or self._first_values)


def _bare(variable: Any) -> tf.Variable:
    return variable.value if isinstance(variable, keras.Variable) else variable
