"""A search with default settings that can kill its own process: see test_resuming.py."""

import json
import os
import signal
import sys

from tests.adanet.builders import Dense
from tests.estimator.problems import classification, shuffled
from tf_energy import adanet, estimator
from tf_energy._runtime import records


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def run(folder, kill=None):
    class Generator(adanet.subnetwork.Generator):
        def generate_candidates(self, iteration_number):
            if kill == "between iterations" and iteration_number == 1:
                die()
            return [Dense("narrow", units=2), Dense("wide")][iteration_number:]

    class Killer(estimator.Hook):
        def after_run(self, run_context, run_values):
            if (kill, run_context.global_step) == ("in a step", 8):
                die()
            if (kill, run_context.global_step) == ("in a checkpoint", 22):
                records.write = lambda file, state: (file.write(b"PK" * 999), file.flush(), die())

    ensembler = adanet.ensemble.ComplexityRegularizedEnsembler("adam", "vector", None, True)
    fitted = adanet.Estimator(
        estimator.BinaryClassHead(),
        Generator(),
        15,
        [ensembler],
        force_grow=True,
        config=estimator.RunConfig(folder, 0, save_checkpoints_steps=6, jit_compile=True),
    )
    started_at = fitted.global_step
    print(started_at, flush=True)
    fitted.train(shuffled(*classification(192)).repeat(), [Killer()], steps=30)
    return {
        "weights": [weight.tolist() for weight in fitted.model.get_weights()],
        "history": fitted.history.to_json(double_precision=15),
    }


if __name__ == "__main__":
    print(json.dumps(run(*sys.argv[1:])))
