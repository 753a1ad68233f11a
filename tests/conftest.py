"""Settings and fixtures shared by all tests.

The fixtures import TensorFlow themselves, so that the process that only hands out tests does not.
"""

import pickle
import random
import signal
import subprocess
import sys
from pathlib import Path

import hypothesis
import pytest

hypothesis.settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=15,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _same_weights_in_every_run():
    """Keras draws the seeds of its initializers from Python's generator."""
    import tensorflow as tf

    random.seed(0)
    # A global seed left by another test would make this process shuffle unlike a fresh one.
    if tf.compat.v1.get_seed(None) != (None, None):
        tf.random.set_seed(None)


@pytest.fixture
def ctrl_c():
    """Lets SIGINT interrupt, which it does not in a process that a shell runs in the background."""
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, usual)


@pytest.fixture
def xla_accepts(monkeypatch):
    """Fails the test if any training step ran uncompiled, which would only show as slow steps."""
    from tf_energy._runtime.steps import Steps

    call, outcomes = Steps.__call__, []

    def watched(self, tables, indices, xla=True):
        results = call(self, tables, indices, xla)
        outcomes.append(xla and self.is_compiled)
        return results

    monkeypatch.setattr(Steps, "__call__", watched)
    yield
    assert outcomes and all(outcomes)


class FreshGraph:
    """Calls the public functions of fresh_graph.py. A failure there is a RuntimeError here."""

    def __init__(self, process):
        self._process = process

    def __getattr__(self, function):
        def call(version, *args, **kwargs):
            pickle.dump((function, (str(version), *args), kwargs), self._process.stdin)
            self._process.stdin.flush()
            result, error = pickle.load(self._process.stdout)
            if error:
                raise RuntimeError(error)
            return result

        return call


@pytest.fixture(scope="session")
def served():
    """Runs exports in one process that never imports tf_energy.

    `served.predict(version, columns)`, `.regress(version, rows)`, `.classify(version, rows)`,
    `.signatures(version)` and `.warm_up(version)`: see fresh_graph.py.
    """
    command = [sys.executable, "-P", Path(__file__).with_name("fresh_graph.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield FreshGraph(process)
