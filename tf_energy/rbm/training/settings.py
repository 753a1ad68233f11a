"""The options of a training run, checked once and remembered by its state."""

from __future__ import annotations

import dataclasses

from tf_energy._checks import check_choice, check_integer, check_number
from tf_energy.rbm.gradients import Penalties


@dataclasses.dataclass(frozen=True)
class Settings(Penalties):
    """The defaults of `pcd`, which describes each field."""

    batch_size: int = 128
    steps: int = 5
    shuffle: bool = True
    zerosum: bool = True
    rescale: bool = True
    damping: float = 0.01
    epsilon_v: float = 0.0
    epsilon_h: float = 0.0
    bfloat16: bool = False

    def __post_init__(self) -> None:
        self.strengths("pcd")
        check_integer("batch_size", "pcd", self.batch_size)
        check_integer("steps", "pcd", self.steps, 0)
        check_number("damping", "pcd", self.damping, 0, 1)
        check_number("epsilon_v", "pcd", self.epsilon_v, 0)
        check_number("epsilon_h", "pcd", self.epsilon_h, 0)
        for flag in ("shuffle", "zerosum", "rescale", "bfloat16", "regularize_unstandardized"):
            check_choice(flag, "pcd", getattr(self, flag), (True, False))
