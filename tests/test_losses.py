import keras
import numpy as np
import pytest
from sklearn import metrics

from tf_energy import _losses

RANDOM = np.random.default_rng(0)
SCORES = RANDOM.normal(size=(50, 1))
AMOUNTS = RANDOM.gamma(2, size=(50, 1))
CLAIMS = AMOUNTS * (RANDOM.random((50, 1)) < 0.6)
CASES = {
    "squared": (_losses.PointwiseLoss(), AMOUNTS, SCORES, metrics.mean_squared_error),
    "absolute": (_losses.AbsoluteError(), AMOUNTS, SCORES, metrics.mean_absolute_error),
    "poisson": (_losses.Tweedie(1), CLAIMS, SCORES, metrics.mean_poisson_deviance),
    "gamma": (_losses.Tweedie(2), AMOUNTS, SCORES, metrics.mean_gamma_deviance),
    "tweedie": (
        _losses.Tweedie(1.3),
        CLAIMS,
        SCORES,
        lambda *pair: metrics.mean_tweedie_deviance(*pair, power=1.3),
    ),
    "binary": (_losses.LogLoss(), 1.0 * (CLAIMS > 0), SCORES, metrics.log_loss),
    "classes": (
        _losses.SoftmaxLoss(),
        np.eye(3)[np.arange(50) % 3],
        RANDOM.normal(size=(50, 3)),
        metrics.log_loss,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_losses_are_those_of_scikit_learn_on_arrays_and_tensors(case):
    loss, labels, scores, oracle = CASES[case]
    expected = oracle(labels, loss.link.inverse(scores))
    assert loss(labels, scores).mean() == pytest.approx(expected)
    tensors = [keras.ops.convert_to_tensor(each, "float32") for each in (labels, scores)]
    assert np.mean(loss(*tensors, keras.ops)) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("case", [name for name in CASES if name != "absolute"])
def test_gradients_match_finite_differences(case):
    loss, labels, scores, _ = CASES[case]
    step = 1e-6 * np.eye(scores.shape[1])[0]
    slopes = (loss(labels, scores + step) - loss(labels, scores - step)) / 2e-6
    deviance_per_nat = 1 if isinstance(loss, _losses.LogLoss) else 2
    gradient = loss.derivatives(labels, scores)[0][:, :1]
    np.testing.assert_allclose(deviance_per_nat * gradient, slopes, atol=1e-6)
