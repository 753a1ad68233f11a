"""How an estimator runs, as opposed to what it learns."""

from __future__ import annotations

import dataclasses
import os

import tensorflow as tf

from tf_energy._checks import check_integer, check_number


@dataclasses.dataclass(frozen=True)
class RunConfig:
    """Options that all estimators share.

    Attributes:
        model_dir: The local folder for the checkpoint and TensorBoard summaries. `None` keeps
            nothing on disk.
        tf_random_seed: Seeds the weights and dropout of whatever the estimator builds.
        save_summary_steps: The least number of steps between summaries; `None` for none.
        save_checkpoints_steps: Steps between checkpoints.
        save_checkpoints_secs: The longest time between checkpoints. One is also written at the
            end of `train` and of each AdaNet iteration.
        train_distribute: The `tf.distribute` strategy. By default the one in scope when the
            estimator is made, else the workers that `TF_CONFIG` lists, else none.
        jit_compile: Whether XLA compiles the steps. Those that it cannot run as a plain graph.
        progress: Whether to show a progress bar once a job has taken a second.
    """

    model_dir: str | os.PathLike[str] | None = None
    tf_random_seed: int | None = None
    save_summary_steps: int | None = 100
    save_checkpoints_steps: int | None = None
    save_checkpoints_secs: float | None = 60
    train_distribute: tf.distribute.Strategy | None = None
    jit_compile: bool = True
    progress: bool = True

    def __post_init__(self) -> None:
        least = {"tf_random_seed": 0, "save_summary_steps": 0, "save_checkpoints_steps": 1}
        for name, minimum in least.items():
            if getattr(self, name) is not None:
                check_integer(name, "RunConfig", getattr(self, name), minimum)
        if self.save_checkpoints_secs is not None:
            check_number("save_checkpoints_secs", "RunConfig", self.save_checkpoints_secs, 0)
