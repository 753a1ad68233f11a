import pytest


@pytest.fixture
def eager():
    """Skips compilation, for tests that sweep over many model structures."""
    import tensorflow as tf

    tf.config.run_functions_eagerly(True)
    yield
    tf.config.run_functions_eagerly(False)


@pytest.fixture
def eager_updates(eager, monkeypatch):
    """Also skips compiling the training loop, which takes seconds for each structure."""
    from tf_energy.rbm.training import engine

    monkeypatch.setattr(engine, "program_for", lambda _, *parts: engine._Program(*parts).run)
