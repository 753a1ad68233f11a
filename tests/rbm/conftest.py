import pytest
import tensorflow as tf


@pytest.fixture
def eager():
    """Skips compilation, for tests that sweep over many model structures."""
    tf.config.run_functions_eagerly(True)
    yield
    tf.config.run_functions_eagerly(False)
