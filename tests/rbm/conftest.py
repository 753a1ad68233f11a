import pytest
import tensorflow as tf

from tf_energy.rbm.training import engine


@pytest.fixture
def eager():
    """Skips compilation, for tests that sweep over many model structures."""
    tf.config.run_functions_eagerly(True)
    yield
    tf.config.run_functions_eagerly(False)


@pytest.fixture
def eager_updates(eager, monkeypatch):
    """Also skips compiling the training loop, which takes seconds for each structure."""
    monkeypatch.setattr(engine, "program_for", lambda _, *parts: engine._Program(*parts).run)
